"""Forward-backward greedy selection (Jalali, Johnson and Ravikumar, 2011), for many problems at once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhllm._util.checks import check_count, check_number
from jaxhllm._util.compiling import in_batches
from jaxhllm._util.messages import warn
from jaxhllm.model.report import ConvergenceWarning
from jaxhllm.penalties.weighted_norm import L1Norm
from jaxhllm.solvers.interface import Scalar, Vector
from jaxhllm.solvers.loop import minimize
from jaxhllm.solvers.quasi_newton import QuasiNewton

# The problems that a call works on, by their numbers.
type Indices = Int[np.ndarray, " batch"]
type Params = Float[np.ndarray, "batch ..."]
type Losses = Float[np.ndarray, " batch"]

# Gains that agree to this many digits of the price are tied, and the first block wins.
_DIGITS = 6
# Candidates are fitted one at first, then in doubling numbers up to this, until none of the rest can win.
_MOST_TRIED_AT_ONCE = 128
# For the fits of a user's function.
_BATCH_SIZE, _TOLERANCE, _MAX_STEPS = 16, 1e-8, 5000


class Problems(Protocol):
    """Several losses whose params fall into the same blocks. In the methods, `which` lists losses by number."""

    @property
    def prices(self) -> Float[np.ndarray, "problems blocks"]:
        """What a block must gain to be added. It is infinite for one that may not be."""
        ...

    def fit(
        self, which: Indices, start: Params, free: Bool[np.ndarray, "batch blocks"]
    ) -> tuple[Params, Losses]:
        """Minimise over these blocks and the params in no block, with all others frozen."""
        ...

    def without(self, which: Indices, params: Params, blocks: Indices) -> tuple[Params, Losses]:
        """Set one block to zero, and refit nothing."""
        ...

    def ceilings(self, which: Indices, params: Params) -> Float[np.ndarray, "batch blocks"]:
        """An upper bound on each block's gain, so that blocks that cannot win are never fitted."""
        ...


class Stepwise:
    """The search, which runs when it is made. A drop costs less than the last addition gained, so it cannot cycle."""

    def __init__(self, problems: Problems, start: Params, *, backward: float, most: int | None) -> None:
        self.problems, self.backward = problems, backward
        self.support: Bool[np.ndarray, "problems blocks"] = np.zeros(problems.prices.shape, bool)
        which = np.arange(len(start))
        self.params, self.losses = problems.fit(which, start, self.support)
        self.history: list[list[tuple[str, int]]] = [[] for _ in which]
        self._gains: list[list[float]] = [[] for _ in which]
        while len(which := self._add(which[self.support[which].sum(axis=1) < (most or np.inf)])):
            dropping = which
            while len(dropping):
                dropping = self._drop(dropping)

    def _add(self, which: Indices) -> Indices:
        """Add the best block to each of these problems. Returns those in which one was worth its price."""
        if not len(which):
            return which
        prices = np.where(self.support[which], np.inf, self.problems.prices[which])
        unit = 10.0**-_DIGITS * prices.min(initial=1)
        best_cases = np.full(prices.shape, -np.inf)
        np.subtract(
            self.problems.ceilings(which, self.params[which]), prices, out=best_cases, where=prices < np.inf
        )
        # A profit is a gain less its price, in multiples of `unit`.
        profits, blocks = np.zeros(len(which)), np.full(len(which), -1)
        gains, params, count = np.zeros(len(which)), self.params[which], 1
        while (best_cases > unit * profits[:, None]).any():
            next_best = np.argsort(-best_cases, axis=1, kind="stable")[:, :count]
            rows, places = np.nonzero(np.take_along_axis(best_cases, next_best, 1) > unit * profits[:, None])
            tried, repeated = next_best[rows, places], which[rows]
            best_cases[rows, tried], count = -np.inf, min(2 * count, _MOST_TRIED_AT_ONCE)
            moved, losses = self.problems.fit(
                repeated, self.params[repeated], tried[:, None] == np.arange(self.support.shape[1])
            )
            for row, block, point, gain in zip(
                rows, tried, moved, self.losses[repeated] - losses, strict=True
            ):
                profit = np.round((gain - prices[row, block]) / unit)
                if (profit, -block) > (profits[row], -blocks[row]):
                    profits[row], blocks[row], gains[row], params[row] = profit, block, gain, point
        added = blocks >= 0
        for problem, gain in zip(which[added], gains[added], strict=True):
            self._gains[problem].append(gain)
        return self._refit("add", which[added], blocks[added], params[added])

    def _drop(self, which: Indices) -> Indices:
        """Drop the cheapest block of each problem where it costs under a share of the last gain. Returns those."""
        which = which[self.support[which].sum(axis=1) > 1]
        if not len(which):
            return which
        rows, blocks = np.nonzero(self.support[which])
        repeated, costs = which[rows], np.full((len(which), self.support.shape[1]), np.inf)
        costs[rows, blocks] = (
            self.problems.without(repeated, self.params[repeated], blocks)[1] - self.losses[repeated]
        )
        cheap = costs.min(axis=1) <= [self.backward * self._gains[problem][-1] for problem in which]
        which, blocks = which[cheap], costs[cheap].argmin(axis=1)
        if not len(which):
            return which
        for problem in which:
            self._gains[problem].pop()
        return self._refit("drop", which, blocks, self.problems.without(which, self.params[which], blocks)[0])

    def _refit(self, move: str, which: Indices, blocks: Indices, start: Params) -> Indices:
        if len(which):
            self.support[which, blocks] = move == "add"
            self.params[which], self.losses[which] = self.problems.fit(which, start, self.support[which])
        for problem, block in zip(which, blocks.tolist(), strict=True):
            self.history[problem].append((move, block))
        return which


@dataclass(frozen=True, eq=False)
class Selected:
    """The result of `forward_backward`."""

    params: Float[np.ndarray, " size"]
    """They are zero in every candidate that was not kept."""
    support: list[int]
    """The candidates that were kept, by their place in the list."""
    loss: float
    """At `params`."""
    history: list[tuple[str, int]]
    """Each step, as "add" or "drop" and a candidate."""


def forward_backward(
    loss: Callable[[Vector], Scalar],
    size: int,
    *,
    threshold: float,
    candidates: Iterable[int | Sequence[int]] | None = None,
    backward: float = 0.5,
    max_support: int | None = None,
) -> Selected:
    """Minimise a smooth convex JAX function with few nonzero params, by adding and dropping them greedily.

    Args:
        loss: The function of a vector.
        size: The length of that vector.
        threshold: The candidate that gains most is added for as long as it gains more than this.
        candidates: Indices, or lists of indices that enter together. By default each param is one. Params in
            no candidate are always fitted.
        backward: A candidate is dropped if that costs at most this share of the last gain.
        max_support: The most candidates to keep.

    Returns:
        The params, the candidates that were kept, and the steps of the search.

    >>> target = np.array([3.0, 0.1, -2.0])
    >>> forward_backward(lambda w: ((w - target) ** 2).sum(), 3, threshold=0.5).history
    [('add', 0), ('add', 2)]
    """
    check_count("size", size)
    threshold = check_number("threshold", threshold, positive=True)
    check_search(backward, "max_support", max_support)
    with jax.enable_x64(True):
        problem = _Function(loss, _blocks(range(size) if candidates is None else candidates, size), threshold)
        search = Stepwise(problem, np.zeros((1, size)), backward=backward, most=max_support)
    if not problem.converged:
        warn(
            "A fit did not converge, so the loss may have no minimum. Add a small ridge to it, "
            "and put its params on like scales.",
            ConvergenceWarning,
        )
    support = np.flatnonzero(search.support[0]).tolist()
    return Selected(search.params[0], support, float(search.losses[0]), search.history[0])


def check_search(backward: float, option: str, most: int | None) -> None:
    if check_number("backward", backward) >= 1:
        raise ValueError(f"backward={backward!r} could make the search cycle. Pass a number below 1.")
    if most is not None:
        check_count(option, most)


def _blocks(candidates: Iterable[int | Sequence[int]], size: int) -> Int[np.ndarray, " size"]:
    """The candidate that each param is in, or -1."""
    blocks = np.full(size, -1)
    for block, members in enumerate(candidates):
        indices = np.atleast_1d(members)
        if indices.dtype.kind not in "iu" or not len(indices) or ((indices < 0) | (indices >= size)).any():
            raise ValueError(f"Candidate {members!r} must be one or more indices from 0 to {size - 1}.")
        if (blocks[indices] >= 0).any():
            raise ValueError(f"Candidate {members!r} overlaps an earlier one. Put each param in one at most.")
        blocks[indices] = block
    if blocks.max() < 0:
        raise ValueError("There are no candidates. Name at least one param.")
    return blocks


class _Function:
    """One loss as `Problems`. Nothing is known of its form, so every candidate is fitted at every step."""

    def __init__(
        self, loss: Callable[[Vector], Scalar], blocks: Int[np.ndarray, " size"], price: float
    ) -> None:
        first = np.asarray(loss(jnp.zeros(len(blocks))))
        if first.shape != () or not np.isfinite(first):
            raise ValueError(f"The loss must give one finite number, but at zero it gives {first}.")
        self.blocks, self.prices, self.converged = blocks, np.full((1, blocks.max() + 1), price), True

        def fit(start: Vector, free: Array) -> tuple[Vector, Scalar, Array]:
            smooth = jax.value_and_grad(lambda x: loss(jnp.where(free, x, start)))
            tolerance = _TOLERANCE * max(abs(float(first)), price)
            found = minimize(
                smooth,
                L1Norm(jnp.zeros_like(start)),
                start,
                solver=QuasiNewton(),
                tolerance=tolerance,
                max_steps=_MAX_STEPS,
            )
            return found.x, found.objective, found.converged

        self._fit = jax.jit(jax.vmap(fit))

    def fit(
        self, which: Indices, start: Params, free: Bool[np.ndarray, "batch blocks"]
    ) -> tuple[Params, Losses]:
        return self._minimise(start, free[:, self.blocks] | (self.blocks < 0))

    def without(self, which: Indices, params: Params, blocks: Indices) -> tuple[Params, Losses]:
        return self._minimise(params * (self.blocks != blocks[:, None]), np.zeros(params.shape, bool))

    def ceilings(self, which: Indices, params: Params) -> Float[np.ndarray, "batch blocks"]:
        return np.full(self.prices.shape, np.inf)

    def _minimise(self, start: Params, free: Bool[np.ndarray, "batch size"]) -> tuple[Params, Losses]:
        params, losses, converged = in_batches(self._fit, _BATCH_SIZE, start, free)
        self.converged &= bool(converged.all())
        return params, losses
