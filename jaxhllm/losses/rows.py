"""Weighted rows, as the losses see them."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import NOWHERE, AnyArray, sum_by
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.basis import Basis, strides
from jaxhllm.factors.tensors import ImpossibleCells


class Completions(NamedTuple):
    """Every joint state that agrees with the observed cells of an incomplete row."""

    row: Int[AnyArray, " completions"]
    state: Int[AnyArray, " completions"]


class Rows(eqx.Module):
    """Encoded rows, on the last axis. A kernel takes missing cells only together with `completions`."""

    codes: Int[AnyArray, "variables rows"]
    counts: Float[AnyArray, " rows"]
    pseudo_count: Float[AnyArray, ""] | None = None
    """The count given to each level that no counted row has. None promises that there is no such level."""
    impossible: tuple[ImpossibleCells, ...] = ()
    completions: Completions | None = None
    covariates: Float[AnyArray, "covariates rows"] | None = None
    """For a conditional model, the numeric features of each row."""
    mesh: Mesh | None = eqx.field(static=True, default=None)
    """The devices among which a nodewise loss divides the rows."""

    @property
    def has_gaps(self) -> bool:
        """Whether any cell is missing. This cannot be traced."""
        return bool((self.codes == MISSING).any())

    def states(self, basis: Basis) -> Int[Array, " rows"]:
        """Each row's place among all joint states. That of an incomplete row is `NOWHERE`."""
        states = jnp.sum(jnp.asarray(self.codes) * strides(basis.sizes)[:, None], axis=0, dtype=jnp.int32)
        return (
            states
            if self.completions is None
            else jnp.where(jnp.any(self.codes < 0, axis=0), NOWHERE, states)
        )

    @property
    def shares(self) -> Float[Array, " rows"]:
        """The counts, scaled to sum to one."""
        return jnp.asarray(self.counts) / jnp.sum(self.counts)

    def unseen_shares(
        self, sizes: Sequence[int] | AnyArray, most: int | None = None
    ) -> Float[Array, "variables levels"] | None:
        """For each level without rows, the share of every row that is read as having that level instead.

        Traced sizes need `most`, the number of levels to pad to.
        """
        if self.pseudo_count is None:
            return None
        levels = most or int(max(sizes, default=1))

        def level_counts(codes: Array) -> Array:
            return sum_by(jnp.where(codes < 0, levels, codes), jnp.asarray(self.counts), levels)

        exists = np.arange(levels) < jnp.asarray(sizes)[:, None]
        unseen = (jax.lax.map(level_counts, self.codes) == 0) & exists
        counts = self.pseudo_count * unseen
        return counts / (jnp.sum(self.counts) + jnp.sum(counts, axis=1, keepdims=True))
