"""Losses that work on the energies of all joint states. Their cost does not depend on the terms."""

from collections.abc import Callable
from math import prod
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm.arrays import AnyArray, pad_indices, sum_by, take
from jaxhllm.factors.basis import Basis
from jaxhllm.factors.kronecker import along_axes
from jaxhllm.factors.layout import Layout
from jaxhllm.losses.interface import Room, ValueAndGrad
from jaxhllm.losses.rows import Rows, conditional_loss

EnergyLoss = Callable[[Float[Array, " states"]], Float[Array, ""]]


class StateLoss(eqx.Module):
    """The exact loss or the pseudo-likelihood, by a transform of the grid that holds every coefficient."""

    cells: Int[AnyArray, " coefficients"]
    """Where each coefficient lies in the grid."""
    basis: Basis = eqx.field(static=True)
    pseudo: bool = eqx.field(static=True)

    @classmethod
    def of(cls, layout: Layout, room: Room, *, pseudo: bool) -> Self:
        basis = layout.basis
        lengths = tuple(basis.widths + 1)
        place = np.arange(basis.width) - basis.first[basis.owners] + 1
        offsets = np.append(np.tile(place * strides(lengths)[basis.owners], basis.channels), 0)
        channels = prod(lengths) * np.repeat(np.arange(basis.channels), basis.width)
        features = layout.monomials.features
        cells = np.append(channels + offsets[:-1], channels[features[:, 0]] + offsets[features].sum(axis=1))
        return cls(pad_indices(cells, room("coefficients", len(cells))), basis, pseudo)

    def on(self, rows: Rows) -> ValueAndGrad:
        loss = self._of_grid(rows)
        return jax.value_and_grad(lambda coefficients: loss(self._grid(coefficients)))

    def grid_gradient(
        self, coefficients: Float[Array, " coefficients"], rows: Rows
    ) -> tuple[Float[Array, ""], Float[Array, "channels grid"]]:
        """The loss, and its gradient in the coefficient of every monomial that there is."""
        return jax.value_and_grad(self._of_grid(rows))(self._grid(coefficients))

    def _grid(self, coefficients: Float[Array, " coefficients"]) -> Float[Array, "channels grid"]:
        channels = self.basis.channels
        return sum_by(self.cells, coefficients, channels * prod(self.basis.widths + 1)).reshape(channels, -1)

    def _of_grid(self, rows: Rows) -> Callable[[Float[Array, "channels grid"]], Float[Array, ""]]:
        loss = (_pseudo_loss if self.pseudo else _exact_loss)(self.basis, rows)
        return lambda grid: loss(along_axes(self.basis.matrices, grid).sum(axis=0))


def strides(sizes: tuple[int, ...]) -> Int[np.ndarray, " variables"]:
    """How far apart neighbouring levels of each variable lie in a flattened table."""
    return (prod(sizes) // np.cumprod(sizes, dtype=np.int64)).astype(np.int32)


def _states(basis: Basis, rows: Rows) -> Int[Array, " rows"]:
    return jnp.sum(jnp.asarray(rows.codes) * strides(basis.sizes)[:, None], axis=0, dtype=jnp.int32)


def _exact_loss(basis: Basis, rows: Rows) -> EnergyLoss:
    observed = sum_by(_states(basis, rows), rows.shares, basis.states)
    unseen = rows.unseen_shares(basis.sizes)
    if unseen is not None:
        moves = [
            (1 - jnp.sum(shares)) * np.eye(size) + shares[:size, None]
            for shares, size in zip(unseen, basis.sizes, strict=True)
        ]
        observed = along_axes([move[None] for move in moves], observed[None])[0]

    def loss(energies: Array) -> Array:
        energies -= jax.lax.stop_gradient(jnp.max(energies))
        return jnp.log(jnp.sum(jnp.exp(energies))) - jnp.sum(observed.astype(energies.dtype) * energies)

    return loss


def _pseudo_loss(basis: Basis, rows: Rows) -> EnergyLoss:
    states, shares, unseen = _states(basis, rows), rows.shares, rows.unseen_shares(basis.sizes)
    codes = jnp.asarray(rows.codes)

    def neighbours(bucket: slice) -> Int[Array, "variables levels rows"]:
        levels = np.arange(basis.sizes[bucket.start], dtype=np.int32)[:, None]
        return states + (levels - codes[bucket, None]) * strides(basis.sizes)[bucket, None, None]

    places = [neighbours(bucket) for bucket in basis.buckets]

    def loss(energies: Array) -> Array:
        total = jnp.zeros((), energies.dtype)
        for bucket, place in zip(basis.buckets, places, strict=True):
            near = take(energies, place)
            smoothing = None if unseen is None else unseen[bucket]
            losses = conditional_loss(
                near[:, 1:] - near[:, :1], basis.sizes[bucket], codes[bucket], smoothing
            )
            total += jnp.sum(losses * shares.astype(energies.dtype))
        return total

    return loss
