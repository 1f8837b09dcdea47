"""The kernel that computes the energies of all joint states. Its cost does not depend on the terms."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhllm._util.arrays import AnyArray, pad_indices, sum_by, take
from jaxhllm.factors.basis import Basis, strides
from jaxhllm.factors.kronecker import along_axes, merged
from jaxhllm.factors.layout import Layout
from jaxhllm.factors.tensors import ImpossibleCells
from jaxhllm.losses.base import Loss
from jaxhllm.losses.interface import Padding, ValueAndGrad
from jaxhllm.losses.rows import Rows

MAX_STATES = 2**24


class StateKernel(eqx.Module):
    """The coefficients are put in a *grid* with an axis per variable, and a transform along each gives the energies."""

    loss: Loss
    cells: Int[AnyArray, " coefficients"]
    """Where each coefficient lies in the grid."""
    matrices: list[Float[AnyArray, "channels levels 1+width"]]
    """The transform along each axis of the grid, with small neighbouring axes merged."""
    offsets: Sequence[Int[AnyArray, "variables states"]] | None
    """If the main effects are offsets, their places in each state of the first variables, and of the others."""
    basis: Basis = eqx.field(static=True)
    copies: int = eqx.field(static=True)

    @classmethod
    def of(cls, loss: Loss, layout: Layout, padding: Padding) -> Self:
        basis = layout.basis
        lengths = tuple(basis.widths + 1)
        # Each axis has the constant at 0 and then the variable's features. A monomial's cell adds up their offsets.
        place = np.arange(basis.width) - basis.first[basis.owners] + 1
        offsets = np.append(np.tile(place * strides(lengths)[basis.owners], basis.channels), 0)
        channels = prod(lengths) * np.repeat(np.arange(basis.channels), basis.width)
        features = layout.monomials.features
        cells = np.append(channels + offsets[:-1], channels[features[:, 0]] + offsets[features].sum(axis=1))
        cells = pad_indices(cells, padding("coefficients", layout.coefficient_count))
        matrices, offsets = merged(basis.matrices), _offsets_by_half(layout)
        return cls(loss, cells, matrices, offsets, basis.without_frequencies, layout.copies)

    def on(self, rows: Rows) -> ValueAndGrad:
        mean = self.loss.mean(self.basis, rows)
        return jax.value_and_grad(lambda coefficients: mean(self.energies(coefficients)))

    def row_losses(self, coefficients: Float[Array, " coefficients"], rows: Rows) -> Float[Array, " rows"]:
        row_losses = self.loss.row_losses(self.basis, replace(rows, pseudo_count=None))
        return row_losses(self.energies(coefficients))

    def grid_gradient(
        self, coefficients: Float[Array, " coefficients"], rows: Rows
    ) -> tuple[Float[Array, ""], Float[Array, "channels grid"]]:
        """The loss, and its gradient in the coefficient of every monomial that there is."""
        mean = self.loss.mean(self.basis, rows)
        return jax.value_and_grad(lambda grid: mean(self._energies(grid, coefficients)))(
            self._grid(coefficients)
        )

    def energies(self, coefficients: Float[Array, " coefficients"]) -> Float[Array, " states"]:
        return self._energies(self._grid(coefficients), coefficients)

    def _energies(self, grid: Array, coefficients: Array) -> Float[Array, " states"]:
        """The polynomial plus any offsets and tally. The tally's increments are the last of the coefficients."""
        energies = self._polynomial(grid)
        if self.offsets is not None:
            first, second = (take(coefficients, places).sum(axis=0) for places in self.offsets)
            energies += (first[:, None] + second[None]).ravel()
        if self.basis.tally is None:
            return energies
        weights = jnp.cumsum(jnp.pad(coefficients[len(self.cells) :], (1, 0)))
        return energies + take(weights, state_tallies(self.basis.sizes, self.basis.tally))

    def _grid(self, coefficients: Float[Array, " coefficients"]) -> Float[Array, "channels grid"]:
        channels, length = self.basis.channels, prod(matrix.shape[2] for matrix in self.matrices)
        return sum_by(self.cells, coefficients[: len(self.cells)], channels * length).reshape(channels, -1)

    def _polynomial(self, grid: Float[Array, "channels grid"]) -> Float[Array, " states"]:
        return along_axes(self.matrices, grid).sum(axis=0)


def _offsets_by_half(layout: Layout) -> list[Int[np.ndarray, "variables states"]] | None:
    """The states form a matrix that is about square, so the sum of the offsets takes one pass over them."""
    if layout.offset_places is None:
        return None
    sizes = layout.basis.sizes
    half = min(range(len(sizes) + 1), key=lambda cut: prod(sizes[:cut]) + prod(sizes[cut:]))
    return [
        np.take_along_axis(
            layout.offset_places[part], np.indices(sizes[part]).reshape(-1, prod(sizes[part])), 1
        )
        for part in (slice(half), slice(half, None))
    ]


def state_tallies(sizes: tuple[int, ...], levels: Sequence[int] | Array) -> Int[Array, " states"]:
    """How many variables each state has at these levels."""
    on = (np.arange(size) == level for size, level in zip(sizes, levels, strict=True))
    return reduce(lambda sums, added: (sums[:, None] + added[None]).ravel(), on, jnp.zeros(1, jnp.int8))


def possible_states(
    sizes: tuple[int, ...], impossible: Sequence[ImpossibleCells]
) -> Bool[Array, " states"] | None:
    """Whether each state lies outside all the impossible cells, or None if there are none."""
    if not impossible:
        return None
    states, possible = jnp.arange(prod(sizes), dtype=jnp.int32), jnp.ones(prod(sizes), bool)

    def rule_out(possible: Array, cell: ImpossibleCells) -> tuple[Array, None]:
        codes = (
            states
            // take(strides(sizes), cell.variables)[:, None]
            % take(np.array(sizes), cell.variables)[:, None]
        )
        return possible & jnp.any(codes != cell.levels[:, None], axis=0), None

    for batch in impossible:
        possible, _ = jax.lax.scan(rule_out, possible, batch)
    return possible
