"""Monomials packed into small dense matrices, so that high orders run as batched matrix products.

A feature's *field* is the derivative of the energy in it. The monomial `w * a * b * c` adds `w * b * c` to the
field of `a`, and `b * c` is its *context* there. A *tile* is a matrix of such `w`, with a line for each of a few
features of one variable, and a column for each of a few contexts. A *slab* is a batch of tiles that fits the cache.
"""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import NOWHERE, PRECISION, AnyArray, ragged, starts, take
from jaxhllm.factors.basis import Basis
from jaxhllm.factors.layout import Layout
from jaxhllm.losses.interface import Padding, no_padding

# The contexts of one slab, over one chunk of rows, fit a core's own cache of 1 MB, or keep an accelerator busy.
_CPU_SLAB, _ACCELERATOR_SLAB = 128, 512
# A tile has a line for each feature of an average variable, up to this many.
_TALLEST = 8


class Tiles(eqx.Module):
    """The monomials from some order upwards."""

    outputs: Int[AnyArray, "slabs tiles height"]
    """The features whose fields each tile adds to."""
    contexts: Int[AnyArray, "slabs depth tiles width"]
    """The features of each context, filled up with the constant."""
    coefficients: Int[AnyArray, "slabs tiles height width"]
    """The index of each cell's coefficient, or `NOWHERE` for padding."""
    used: Int[AnyArray, ""] | None
    """How many slabs are not padding. None if all: only a loop of known length can be differentiated again."""

    @classmethod
    def of(cls, layout: Layout, padding: Padding, *, lowest_order: int) -> Self:
        """Pack the monomials of the terms of order `lowest_order` or more."""
        basis, (term, features, strides) = layout.basis, layout.monomials
        # XLA's products on a CPU are three times as fast with a second line, even one of padding.
        height = padding("tile_height", max(tile_height(basis), 2))
        # A power of two, at least four times the height.
        width = max(8, 1 << (4 * height - 1).bit_length())
        depth = features.shape[1]

        # List every monomial once for each of its features that is the first line of a tile.
        owners = basis.feature_owners
        within_variable = np.tile(np.arange(basis.width), basis.channels) - basis.first[owners]
        features_left = basis.widths[owners] - within_variable
        leads_tile = np.append(within_variable % height == 0, False)
        monomial, axis = np.nonzero(leads_tile[features] & (layout.orders[term] >= lowest_order)[:, None])
        by_output = np.argsort(features[monomial, axis], kind="stable")
        monomial, axis = monomial[by_output], axis[by_output]

        # The monomials of one output fill the columns of as many tiles as they need.
        counts = np.bincount(features[monomial, axis], minlength=basis.features)
        output, rank = ragged(counts)
        tile_counts = -(-counts // width)
        tile, column = starts(tile_counts)[output] + rank // width, rank % width
        slab = _CPU_SLAB if jax.default_backend() == "cpu" else _ACCELERATOR_SLAB
        per_slab = slab // width
        used = -(-int(tile_counts.sum()) // per_slab)
        slabs = used if padding is no_padding else -(-padding("contexts", used * slab) // slab)

        # A tile's further lines are the same contexts with the variable's next features.
        lines = np.arange(height)
        exists = lines < features_left[output, None]
        outputs = np.full((slabs * per_slab, height), NOWHERE, np.int32)
        outputs[tile] = np.where(exists, output[:, None] + lines, NOWHERE)
        coefficients = np.full((slabs * per_slab, height, width), NOWHERE, np.int32)
        # The coefficients of single features come first, and then those of the monomials.
        indices = basis.features + monomial[:, None] + strides[monomial, axis, None] * lines
        coefficients[tile, :, column] = np.where(exists, indices, NOWHERE)
        contexts = np.full((slabs * per_slab, padding("depth", depth) - 1, width), basis.features, np.int32)
        # A context is the monomial without the output's axis.
        others = np.arange(depth - 1) + (np.arange(depth - 1) >= axis[:, None])
        contexts[tile, : depth - 1, column] = features[monomial[:, None], others]
        return cls(
            outputs.reshape(slabs, per_slab, height),
            contexts.reshape(slabs, per_slab, *contexts.shape[1:]).swapaxes(1, 2),
            coefficients.reshape(slabs, per_slab, height, width),
            None if padding is no_padding else np.array(used, np.int32),
        )

    def matrices(
        self, coefficients: Float[Array, " coefficients"]
    ) -> Float[Array, "slabs tiles height width"]:
        """The tiles filled with these coefficients, and with zeros for padding."""
        return jnp.where(self.coefficients < len(coefficients), take(coefficients, self.coefficients), 0.0)

    def add_to(
        self,
        fields: Float[Array, "features rows"],
        matrices: Float[Array, "slabs tiles height width"],
        features: Float[Array, "features+1 rows"],
    ) -> Float[Array, "features rows"]:
        """`fields` plus each tile's matrix times its contexts. `features` ends with the constant."""
        return _added(self, fields, matrices, features) if len(self.outputs) else fields

    def over_slabs(self, work: Callable[..., Array], start: Array, features: Array) -> Array:
        """Fold `work(carry, slab, outputs, contexts)` over the slabs in use."""

        # Contexts are computed again for each derivative, so that memory does not grow with the terms.
        @jax.checkpoint
        def one(slab: Array, carry: Array) -> Array:
            return work(carry, slab, take(self.outputs, slab), products(features, take(self.contexts, slab)))

        return jax.lax.fori_loop(0, len(self.outputs) if self.used is None else self.used, one, start)


def _add(tiles: Tiles, fields: Array, matrices: Array, features: Array) -> tuple[Array, tuple[Tiles, Array]]:
    """The new fields, and what `_backward` needs."""

    def add(fields: Array, slab: Array, outputs: Array, contexts: Array) -> Array:
        added = jnp.einsum("thw,twr->thr", take(matrices, slab), contexts, precision=PRECISION)
        return fields.at[outputs].add(added, mode="drop", wrap_negative_indices=False)

    return tiles.over_slabs(add, fields, features), (tiles, features)


def _backward(kept: tuple[Tiles, Array], residuals: Array) -> tuple[None, Array, Array, None]:
    """The gradients in `_add`'s fields and matrices. `residuals` is the gradient in the new fields."""
    tiles, features = kept

    def fill(gradient: Array, slab: Array, outputs: Array, contexts: Array) -> Array:
        part = jnp.einsum("twr,thr->twh", contexts, take(residuals, outputs), precision=PRECISION)
        return jax.lax.dynamic_update_index_in_dim(gradient, part, slab, 0, allow_negative_indices=False)

    # A CPU repacks the second operand of a product, so the small one must stay in that place.
    empty = jnp.zeros(tiles.coefficients.mT.shape, residuals.dtype)
    return None, residuals, tiles.over_slabs(fill, empty, features).mT, None


# A loop that stops after the slabs in use cannot be differentiated in reverse, so its transpose is given.
_added = jax.custom_vjp(lambda *arguments: _add(*arguments)[0])
_added.defvjp(_add, _backward)


def tile_height(basis: Basis) -> int:
    return int(np.clip(np.ceil(basis.width / len(basis.sizes)), 1, _TALLEST))


def products(features: Float[AnyArray, "features+1 rows"], factors: Int[AnyArray, "depth ..."]) -> Any:
    """The products of the features that are listed along the first axis."""
    product = take(features, factors[0])
    for factor in factors[1:]:
        product *= take(features, factor)
    return product
