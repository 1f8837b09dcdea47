"""What a loss is. docs/architecture.md shows how to write one.

A loss is a function of the model's energies, and knows nothing of terms or weights. A *kernel* computes those
energies from the weights, and differentiates the loss, both in the weights and in terms that are not yet there.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, override

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import AnyArray, products_of_others, take
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.basis import Basis, strides
from jaxhllm.factors.tensors import ImpossibleCells
from jaxhllm.losses.conditionals import Conditionals, LogOdds, buckets, possible_levels
from jaxhllm.losses.rows import Rows

type OfEnergies = Callable[[Float[Array, " states"]], Array]
type Moments = Float[np.ndarray, "monomials order"]


class Loss(eqx.Module):
    """A smooth, convex loss of each row, from the energies of all joint states. Subclasses give `row_losses`.

    >>> import jax, jaxhllm as hllm
    >>> class Halved(Loss):
    ...     def row_losses(self, basis, rows):
    ...         return lambda energies: -jax.nn.log_softmax(energies)[rows.states(basis)] / 2
    >>> hllm.fit([[0, 0], [1, 1], [1, 1], [0, 0], [0, 1]], lam=0.01, loss=Halved()).report.loss
    'halved'
    """

    is_likelihood: ClassVar[bool] = False
    """True for the exact and the pseudo-likelihood alone. Tests, BIC and standard errors are worked out for those."""

    @property
    def name(self) -> str:
        """What reports call it."""
        return type(self).__name__.lower()

    @abstractmethod
    def row_losses(self, basis: Basis, rows: Rows) -> OfEnergies:
        """The loss of each row, as a function of the energies. Work that needs no energies is done here, once.

        Args:
            basis: Its `sizes` are the numbers of levels. The last variable changes fastest in the energies.
            rows: `rows.states(basis)` is each row's place in the energies.
        """

    def mean(self, basis: Basis, rows: Rows) -> OfEnergies:
        """What a fit minimises, as a function of the energies: the mean of `row_losses` under the counts."""
        row_losses, shares = self.row_losses(basis, rows), rows.shares
        return lambda energies: jnp.sum(row_losses(energies) * shares.astype(energies.dtype))

    def curvatures(self, means: Moments, squares: Moments) -> Float[np.ndarray, " monomials"]:
        """About the second derivative along each product of features. It sets step lengths, not the optimum.

        The default is that of the likelihood, at independent columns and with the main effects taken out.

        Args:
            means: The mean of each feature in each product.
            squares: Their mean squares.
        """
        main_effects = np.sum((squares - means**2) * products_of_others(means) ** 2, axis=1)
        return squares.prod(axis=1) - means.prod(axis=1) ** 2 - main_effects

    def prepared(self, basis: Basis, rows: Rows) -> Rows:
        """The rows with whatever this loss works out on the host. It refuses rows that it cannot take."""
        if (rows.codes == MISSING).any():
            raise ValueError(f"The {self.name} loss takes no missing cells. Use missing='level' or 'drop'.")
        if rows.impossible and not isinstance(self, NodewiseLoss):
            raise ValueError(f"The {self.name} loss takes no impossible cells. Leave that option out.")
        return rows


class NodewiseLoss(Loss):
    """A sum over columns of a loss of each column's distribution given the rest. Subclasses give `column_losses`.

    It needs no sum over all states, so it serves tables of any width.

    >>> import jaxhllm as hllm
    >>> class Exponential(NodewiseLoss):
    ...     def column_losses(self, conditionals):
    ...         return jnp.exp((0.5 - conditionals.targets) * conditionals.log_odds).sum(axis=1)
    >>> hllm.fit([[0, 0], [1, 1], [1, 1], [0, 0], [0, 1]], lam=0.01, loss=Exponential()).terms
    [(0, 1)]
    """

    @abstractmethod
    def column_losses(self, conditionals: Conditionals) -> Float[Array, "variables rows"]:
        """The loss of each of some columns in each of some rows."""

    def of_log_odds(
        self,
        sizes: Sequence[int] | AnyArray,
        log_odds: LogOdds,
        codes: Int[Array, "variables rows"],
        impossible: Sequence[ImpossibleCells],
        unseen: Float[Array, "variables levels"] | None = None,
    ) -> Float[Array, " rows"]:
        """The loss of each row, given the log-odds in each bucket of variables. Every kernel ends here."""
        levels = 1 + max((odds.shape[1] for odds in log_odds), default=1)
        possible, losses, start = possible_levels(sizes, impossible, codes, levels), [], 0
        for odds in log_odds:
            bucket = slice(start, start := start + len(odds))
            # Every variable has two levels, and a loss has a faster form if it knows that while tracing.
            binary = odds.shape[1] == 1 and not impossible
            allowed = np.ones((len(odds), 2, 1), bool) if binary else possible[bucket]
            moved = None if unseen is None else unseen[bucket]
            losses.append(
                self.column_losses(Conditionals.of(odds, codes[bucket], allowed, moved)).sum(axis=0)
            )
        return sum(losses[1:], losses[0]) if losses else jnp.zeros(codes.shape[1])

    @override
    def row_losses(self, basis: Basis, rows: Rows) -> OfEnergies:
        states, codes = rows.states(basis), jnp.asarray(rows.codes)
        unseen = rows.unseen_shares(basis.sizes)

        def neighbours(bucket: slice) -> Int[Array, "variables levels rows"]:
            """The states that each row would have with one variable set to each of its levels."""
            levels = np.arange(basis.sizes[bucket.start], dtype=np.int32)[:, None]
            return states + (levels - codes[bucket, None]) * strides(basis.sizes)[bucket, None, None]

        places = [neighbours(bucket) for bucket in buckets(basis.sizes)]

        def row_losses(energies: Array) -> Array:
            log_odds = [near[:, 1:] - near[:, :1] for near in (take(energies, place) for place in places)]
            return self.of_log_odds(basis.sizes, log_odds, codes, rows.impossible, unseen).astype(
                energies.dtype
            )

        return row_losses

    @override
    def curvatures(self, means: Moments, squares: Moments) -> Float[np.ndarray, " monomials"]:
        """That of the pseudo-likelihood, at independent columns."""
        return np.sum(
            (squares - means**2) * (products_of_others(squares) - products_of_others(means) ** 2), axis=1
        )
