"""Kernels for `p(y | x)`, where the energy of each row depends linearly on its covariates `x`.

The coefficients are the *slopes* of the main effects on the covariates, then one or more *copies* of an
ordinary layout's coefficients. The first copy is the intercept, and each later one is multiplied by a covariate.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import PRECISION, dot, ragged, starts, take
from jaxhllm.factors.basis import strides
from jaxhllm.losses.exact import log_unless_underflow
from jaxhllm.losses.fields import Chunk, FieldKernel, Parents
from jaxhllm.losses.interface import ValueAndGrad
from jaxhllm.losses.rows import Rows
from jaxhllm.losses.states import StateKernel

# Energies that are held at once where they differ from row to row.
_CHUNK_CELLS = 2**20
# Up to this many states, an exponential for each costs less than the check for underflow.
_FEW_STATES = 2**6


class ConditionalFieldKernel(FieldKernel):
    """For nodewise losses. Fields are linear in the coefficients, so each copy adds its own."""

    def operands(self, coefficients: Float[Array, " coefficients"]) -> Any:
        """The slopes, and the operands of each copy."""
        slopes, terms = _split(coefficients, self.feature_count, self.copies, len(self.pair_cells))
        return slopes, jax.vmap(super().operands)(terms)

    def _fields(self, operands: Any, chunk: Chunk) -> Float[Array, "features rows"]:
        slopes, copies = operands
        fields = jax.vmap(lambda copy: FieldKernel._fields(self, copy, chunk))(copies)
        multipliers = _multipliers(chunk.covariates, self.copies)
        return dot(slopes, chunk.covariates) + jnp.sum(fields * multipliers[:, None], axis=0)

    def _extensions(self, residuals: Array, chunk: Chunk, parents: Parents) -> Array:
        def one(multiplier: Array) -> Array:
            return FieldKernel._extensions(self, residuals * multiplier, chunk, parents)[0]

        return jax.lax.map(one, _multipliers(chunk.covariates, self.copies))


class ConditionalStateKernel(StateKernel):
    """For the exact loss alone, with a partition function for each row."""

    def on(self, rows: Rows) -> ValueAndGrad:
        loss = self._of_grids(rows)
        return jax.value_and_grad(lambda coefficients: loss(*self._grids(coefficients)))

    def row_losses(self, coefficients: Float[Array, " coefficients"], rows: Rows) -> Float[Array, " rows"]:
        return self._row_losses(*self._grids(coefficients), rows, None)

    def grid_gradient(
        self, coefficients: Float[Array, " coefficients"], rows: Rows
    ) -> tuple[Float[Array, ""], Float[Array, "channels grid"]]:
        """The loss, and for every monomial the norm of the gradient in its copies, signed if there is one."""
        value, grids = jax.value_and_grad(self._of_grids(rows), argnums=1)(*self._grids(coefficients))
        return value, grids[0] if self.copies == 1 else jnp.linalg.norm(grids, axis=0)

    def _grids(self, coefficients: Array) -> tuple[Array, Float[Array, "copies channels grid"]]:
        slopes, terms = _split(coefficients, self.basis.features, self.copies, len(self.cells))
        return slopes, jax.vmap(self._grid)(terms.astype(float))

    def _of_grids(self, rows: Rows) -> Callable[[Array, Array], Array]:
        unseen, shares = rows.unseen_shares(self.basis.sizes), rows.shares
        return lambda slopes, grids: jnp.sum(self._row_losses(slopes, grids, rows, unseen) * shares).astype(
            slopes.dtype
        )

    def _row_losses(
        self, slopes: Array, grids: Array, rows: Rows, unseen: Array | None
    ) -> Float[Array, " rows"]:
        """Only the sums over states are in the slopes' dtype: the rest cancels too much for float32."""
        dtype, slopes = slopes.dtype, slopes.astype(grids.dtype)
        basis, codes = self.basis, jnp.asarray(rows.codes, jnp.int32)
        covariates, energies = jnp.asarray(rows.covariates, slopes.dtype), jax.vmap(self._polynomial)(grids)
        multipliers = _multipliers(covariates, self.copies)
        variable, level = ragged(np.array(basis.sizes))
        values = basis.values[:, level] * (basis.feature_owners[:, None] == variable)
        mains = dot(dot(values.T.astype(slopes.dtype), slopes), covariates)
        observed_mains = jnp.take_along_axis(mains, codes + starts(np.array(basis.sizes))[:, None], axis=0)
        states = rows.states(basis)

        def terms_at(states: Int[Array, "... rows"]) -> Float[Array, "... rows"]:
            return jnp.einsum("...rc,cr->...r", take(energies.T, states), multipliers, precision=PRECISION)

        losses = (
            log_partitions(energies, multipliers, mains, basis.sizes, dtype)
            - terms_at(states)
            - observed_mains.sum(axis=0)
        )
        if unseen is None:
            return losses
        # Pseudo-counts move a share of each row to the states that have an unseen level in one column.
        neighbours = states + (level[:, None] - codes[variable]) * strides(basis.sizes)[variable, None]
        changes = terms_at(neighbours) - terms_at(states) + mains - observed_mains[variable]
        return losses - dot(unseen[variable, level].astype(changes.dtype), changes)


def _split(
    coefficients: Array, features: int, copies: int, length: int
) -> tuple[Array, Float[Array, "copies length"]]:
    """The slopes, and the copies of the layout's coefficients."""
    slopes, terms = jnp.split(coefficients, [len(coefficients) - copies * length])
    return slopes.reshape(features, -1), terms.reshape(copies, length)


def _multipliers(covariates: Float[Array, "covariates rows"], copies: int) -> Float[Array, "copies rows"]:
    """What each copy is multiplied by in each row: one, and then the covariates."""
    return jnp.concatenate([jnp.ones_like(covariates[:1]), covariates[: copies - 1]])


def log_partitions(
    energies: Float[Array, "copies states"],
    multipliers: Float[Array, "copies rows"],
    mains: Float[Array, "levels rows"],
    sizes: tuple[int, ...],
    dtype: Any = None,
) -> Float[Array, " rows"]:
    """Each row's log partition function. The states form a matrix, with about half the variables on each side.

    Products with that matrix are in `dtype`, which may be narrower than that of the energies.
    """
    dtype = dtype if dtype and len(energies) == 1 else energies.dtype
    half = int(np.argmin([prod(sizes[:cut]) + prod(sizes[cut:]) for cut in range(len(sizes) + 1)]))
    parts = jnp.split(mains, [sum(sizes[:half])])
    left, right = (
        dot(part.T.astype(dtype), _indicators(side).astype(dtype))
        for part, side in zip(parts, (sizes[:half], sizes[half:]), strict=True)
    )
    energies = energies.reshape(len(energies), left.shape[1], right.shape[1])

    @jax.checkpoint
    def of_row(row: tuple[Array, Array, Array]) -> Array:
        terms = jnp.tensordot(row[0], energies, 1, precision=PRECISION)
        return jax.nn.logsumexp(terms + row[1][:, None] + row[2][None, :])

    def row_by_row(batch_size: int | None) -> Array:
        return jax.lax.map(of_row, (multipliers.T, left, right), batch_size=batch_size)

    if len(energies) > 1 or prod(sizes) <= _FEW_STATES:
        return row_by_row(max(_CHUNK_CELLS // prod(sizes), 1))
    # Where only the main effects differ between rows, all partition functions are one matrix product.
    tops = jax.lax.stop_gradient((left.max(axis=1), jnp.max(energies), right.max(axis=1)))
    totals = dot(jnp.exp(left - tops[0][:, None]), jnp.exp(energies[0] - tops[1]).astype(dtype))
    totals = jnp.sum(totals * jnp.exp(right - tops[2][:, None]), axis=1)
    shift = tops[1] + tops[0] + tops[2]

    @jax.checkpoint
    def in_float64(energies: Array, mains: Array) -> Array:
        """The range of float64 is enough for nearly all that float32 cannot hold."""
        wide = log_partitions(energies.reshape(1, -1), multipliers, mains, sizes)
        return (wide - shift).astype(dtype)

    if dtype == energies.dtype:
        return log_unless_underflow(totals, lambda: row_by_row(None) - shift) + shift
    return log_unless_underflow(totals, lambda: in_float64(energies, mains)) + shift


def _indicators(sizes: tuple[int, ...]) -> Float[np.ndarray, "levels states"]:
    """Whether each state of these variables has each level of each."""
    variable, level = ragged(np.array(sizes, np.int64))
    return np.indices(sizes).reshape(len(sizes), prod(sizes))[variable] == level[:, None]
