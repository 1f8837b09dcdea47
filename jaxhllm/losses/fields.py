"""The kernel for nodewise losses on wide tables, by matrix products over chunks of rows.

A feature's *field* is the derivative of the energy in that feature. The energy is linear in the features
of any one variable, so their fields give that variable's conditional distribution.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import NOWHERE, AnyArray, dot, pad_indices, sum_by, take
from jaxhllm.factors.basis import Basis
from jaxhllm.factors.layout import Layout
from jaxhllm.losses.base import Loss, NodewiseLoss
from jaxhllm.losses.chunks import in_chunks
from jaxhllm.losses.columns import Columns
from jaxhllm.losses.conditionals import LogOdds
from jaxhllm.losses.interface import Padding, ValueAndGrad
from jaxhllm.losses.rows import Rows
from jaxhllm.losses.sharding import over_shards
from jaxhllm.losses.tiles import Tiles, products, tile_height

# The matrix of pairs is always used up to this width, where it costs no more than the conditionals.
_NARROW = 320
# A tile's work on one context, and on one coefficient, takes as long as this many cells of the matrix of pairs.
_CELLS_PER_CONTEXT, _CELLS_PER_LINE = 24, 3


class Operands(NamedTuple):
    """The coefficients, arranged once for all chunks of rows."""

    mains: Float[Array, " features"] | None
    main_odds: LogOdds | None
    """The main effects are here and not in `mains` if the basis is standardized."""
    pairs: Float[Array, "channels width width"] | None
    tiles: Float[Array, "slabs tiles height contexts"]
    increments: Float[Array, " tallied"] | None
    """If the model has a tally, what the energy gains as each further variable turns on."""


class Parents(NamedTuple):
    """Monomials that are to be extended by one more feature, in batches whose values fit the cache."""

    factors: Int[AnyArray, "batches depth length"]
    """The features of each, filled up with the constant."""
    used: Int[AnyArray, ""]
    """How many batches are not padding."""


class Chunk(NamedTuple):
    """Some rows, in the dtype of the work."""

    codes: Int[Array, "variables rows"]
    features: Float[Array, "features+1 rows"]
    covariates: Any


class TallyLevels(NamedTuple):
    """The level of each variable that counts for a tally, or -1."""

    levels: Int[AnyArray, " variables"]

    @classmethod
    def of(cls, basis: Basis) -> Self | None:
        return None if basis.tally is None else cls(np.array(basis.tally, np.int32))

    def add_to(self, log_odds: LogOdds, increments: Any, codes: Int[Array, "variables rows"]) -> LogOdds:
        """A variable's level that is on gains the increment for the number of other variables that are on."""
        on = codes == self.levels[:, None]
        tallies = jnp.sum(on, axis=0, dtype=jnp.int32)
        gains = jnp.where(
            on, take(increments, jnp.maximum(tallies - 1, 0))[None], take(increments, tallies)[None]
        )
        added, start = [], 0
        for odds in log_odds:
            bucket = slice(start, start := start + len(odds))
            counted = (self.levels[bucket, None] == np.arange(odds.shape[1] + 1)[None]).astype(odds.dtype)
            added.append(odds + (counted[:, 1:] - counted[:, :1])[:, :, None] * gains[bucket, None])
        return added


class FieldKernel(eqx.Module):
    """Pairs are one matrix product per channel, unless they are few. Other terms are batched products of tiles."""

    loss: NodewiseLoss
    pair_cells: Int[AnyArray, " coefficients"]
    """Where each coefficient of a pair lies in the upper triangle of the matrix of pairs."""
    tiles: Tiles
    columns: Columns
    tally: TallyLevels | None
    channels: int = eqx.field(static=True)
    dense_pairs: bool = eqx.field(static=True)
    copies: int = eqx.field(static=True)

    @classmethod
    def of(cls, loss: Loss, layout: Layout, padding: Padding) -> Self:
        assert isinstance(loss, NodewiseLoss)
        basis, (term, features, _) = layout.basis, layout.monomials
        of_pair = layout.orders[term] == 2
        columns = Columns.of(layout, padding)
        cells = features[:, 0] * ((len(columns.owners) - 1) // basis.channels) + features[:, 1] % basis.width
        cells = np.append(np.full(basis.features, NOWHERE), np.where(of_pair, cells, NOWHERE))
        tile_cost = 2 * of_pair.sum() * (_CELLS_PER_CONTEXT / tile_height(basis) + _CELLS_PER_LINE)
        # Padding treats this choice as an axis of length one or two. Axes never shrink, so a path switches once.
        dense = (
            basis.width <= _NARROW
            or padding("pair_matrix", 1 + int(tile_cost > basis.features * basis.width)) > 1
        )
        tiles = Tiles.of(layout, padding, lowest_order=3 if dense else 2)
        cells = pad_indices(cells, padding("coefficients", layout.coefficient_count))
        return cls(loss, cells, tiles, columns, TallyLevels.of(basis), basis.channels, dense, layout.copies)

    @property
    def feature_count(self) -> int:
        """With padding, but without the constant."""
        return len(self.columns.owners) - 1

    def on(self, rows: Rows) -> ValueAndGrad:
        sum_over_rows = self._summed(rows)

        def on_chunk(operands: Operands, chunk: Chunk, loss: Callable) -> tuple[Array, Operands]:
            return jax.value_and_grad(lambda operands: loss(self._log_odds(operands, chunk)))(operands)

        def value_and_grad(coefficients: Array) -> tuple[Array, Array]:
            operands, backward = jax.vjp(self.operands, coefficients)
            value, gradient = sum_over_rows(on_chunk, operands)
            return value, backward(gradient)[0]

        return value_and_grad

    def row_losses(self, coefficients: Float[Array, " coefficients"], rows: Rows) -> Float[Array, " rows"]:
        def on_shard(operands: Operands, per_row: tuple) -> Array:
            def on_chunk(chunk: tuple) -> Array:
                return self.loss.of_log_odds(
                    self.columns.sizes, self.log_odds(operands, *chunk), chunk[0], rows.impossible
                )

            return jax.lax.map(on_chunk, jax.tree.map(in_chunks, per_row)).reshape(-1)[: per_row[0].shape[1]]

        per_row = rows.codes, rows.covariates
        losses = over_shards(on_shard, self.operands(coefficients), per_row, rows.mesh, summed=False)
        return losses[: len(rows.counts)]

    def log_odds(
        self, operands: Operands, codes: Int[Array, "variables rows"], covariates: Any = None
    ) -> LogOdds:
        """Of each variable given the others, in these rows."""
        return self._log_odds(operands, self._chunk(operands, codes, covariates))

    def extension_gradients(
        self, coefficients: Float[Array, " coefficients"], rows: Rows, parents: Parents
    ) -> Float[Array, "copies parents features"]:
        """The gradient in the coefficient of each parent monomial times each feature."""

        def on_chunk(operands: Operands, chunk: Chunk, loss: Callable) -> Array:
            of_fields = jax.grad(lambda fields: loss(self._log_odds(operands, chunk, fields)))
            return self._extensions(of_fields(self._fields(operands, chunk)), chunk, parents)

        return self._summed(rows)(on_chunk, self.operands(coefficients))

    def _extensions(self, residuals: Array, chunk: Chunk, parents: Parents) -> Array:
        """A new monomial adds to the field of its new feature, and to those of its parent's features."""
        features, tangents = chunk.features, jnp.concatenate([residuals, jnp.zeros_like(residuals[:1])])

        def fill(batch: Array, gradients: Array) -> Array:
            factors = take(parents.factors, batch)
            # By the product rule, this tangent sums each parent feature's residual times the parent's other features.
            values, changes = jax.jvp(lambda features: products(features, factors), (features,), (tangents,))
            part = dot(values, residuals.T) + dot(changes, features[:-1].T)
            return jax.lax.dynamic_update_index_in_dim(
                gradients, part, batch, 0, allow_negative_indices=False
            )

        batches, _, length = parents.factors.shape
        empty = jnp.zeros((batches, length, len(residuals)), residuals.dtype)
        return jax.lax.fori_loop(0, parents.used, fill, empty).reshape(1, batches * length, -1)

    def _summed(self, rows: Rows) -> Callable[[Callable, Operands], Any]:
        """A function that adds up `on_chunk(operands, chunk, loss of the log-odds)` over all rows."""
        per_row, sizes = (rows.codes, rows.covariates, rows.shares), self.columns.sizes
        unseen = rows.unseen_shares(sizes, self.columns.levels)

        def sum_over_rows(on_chunk: Callable, operands: Operands) -> Any:
            @jax.jit
            def one(operands: Operands, codes: Array, covariates: Any, shares: Array) -> Any:
                def loss(log_odds: LogOdds) -> Array:
                    losses = self.loss.of_log_odds(sizes, log_odds, codes, rows.impossible, unseen)
                    return jnp.sum(losses * shares.astype(losses.dtype))

                return on_chunk(operands, self._chunk(operands, codes, covariates), loss)

            def on_shard(operands: Operands, per_row: tuple) -> Any:
                chunks = jax.tree.map(in_chunks, per_row)
                used = len(chunks[2])
                if self.tiles.used is not None:
                    # Chunks of padding are skipped. Like padded tiles, that rules out second derivatives.
                    used = jnp.max(chunks[2].any(axis=1) * np.arange(1, used + 1, dtype=np.int32))

                # Differentiating the sum works each chunk again, so memory does not grow with the rows.
                @jax.checkpoint
                def add(index: Array, total: Any) -> Any:
                    chunk = jax.tree.map(lambda values: take(values, index), chunks)
                    return jax.tree.map(jnp.add, total, one(operands, *chunk))

                shapes = one.eval_shape(operands, *jax.tree.map(lambda values: values[0], chunks))
                return jax.lax.fori_loop(0, used, add, jax.tree.map(jnp.zeros_like, shapes))

            return over_shards(on_shard, operands, per_row, rows.mesh, summed=True)

        return sum_over_rows

    def _chunk(self, operands: Operands, codes: Array, covariates: Any) -> Chunk:
        dtype = jax.tree.leaves(operands)[0].dtype
        return Chunk(
            codes,
            self.columns.features_at(codes, dtype),
            None if covariates is None else covariates.astype(dtype),
        )

    def operands(self, coefficients: Float[Array, " coefficients"]) -> Operands:
        features, pairs, increments = self.feature_count, None, None
        if self.tally is not None:
            coefficients, increments = jnp.split(coefficients, [len(self.pair_cells)])
        if self.dense_pairs:
            width = features // self.channels
            upper = sum_by(self.pair_cells, coefficients, features * width).reshape(-1, width, width)
            pairs = upper + upper.swapaxes(1, 2)
        main_odds = self.columns.main_odds(coefficients)
        mains = coefficients[:features] if main_odds is None else None
        return Operands(mains, main_odds, pairs, self.tiles.matrices(coefficients), increments)

    def _fields(self, operands: Operands, chunk: Chunk) -> Float[Array, "features rows"]:
        pairs, features = operands.pairs, chunk.features
        if pairs is None:
            fields = jnp.zeros_like(features[:-1])
        elif self.channels == 1:
            fields = dot(pairs[0], features[:-1])
        else:
            fields = dot(pairs, features[:-1].reshape(*pairs.shape[:2], -1)).reshape(self.feature_count, -1)
        if operands.mains is not None:
            fields += operands.mains[:, None]
        return self.tiles.add_to(fields, operands.tiles, features)

    def _log_odds(self, operands: Operands, chunk: Chunk, fields: Array | None = None) -> LogOdds:
        fields = self._fields(operands, chunk) if fields is None else fields
        # A conditional model's operands have no offsets and no tally.
        if not isinstance(operands, Operands):
            return self.columns.log_odds(fields, None)
        log_odds = self.columns.log_odds(fields, operands.main_odds)
        return (
            log_odds if self.tally is None else self.tally.add_to(log_odds, operands.increments, chunk.codes)
        )
