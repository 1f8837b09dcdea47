"""The long memory of an L-BFGS inverse Hessian, in the compact form of Byrd, Nocedal and Schnabel."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import at, dot
from jaxhllm.solvers.interface import Vector

type Rows = Float[Array, "blocks block size"]

# A CPU reads the pairs in blocks of this many, and skips those that are still empty. Most solves fill few.
_BLOCK = 8
# The pairs take no more numbers than this, unless that would leave fewer than two blocks.
_MOST_CELLS = 2**22


class Pairs(NamedTuple):
    """The last moves with their changes of the gradient, in a ring. Each pair is scaled to a product of one."""

    moves: Rows
    changes: Rows
    """Reading these two takes much of a step, so they are float32."""
    inverse: Float[Array, "pairs pairs"]
    """Of the triangular matrix of the products of each move with its own change and all later ones."""
    added: Int[Array, ""]

    @classmethod
    def empty(cls, most: int, like: Vector) -> Self:
        blocks = max(min(most, _MOST_CELLS // (2 * len(like))) // _BLOCK, 2)
        shape = (blocks, _BLOCK) if jax.default_backend() == "cpu" else (1, blocks * _BLOCK)
        rows = jnp.zeros((*shape, len(like)), jnp.float32)
        return cls(rows, rows, jnp.zeros((blocks * _BLOCK,) * 2, like.dtype), jnp.int32(0))

    def updated(self, move: Vector, change: Vector) -> Pairs:
        """With the oldest pair replaced. A pair of zeros has no effect."""
        place = jax.lax.rem(self.added, np.int32(len(self.inverse)))

        def put(rows: Rows, row: Vector) -> Rows:
            flat, row = rows.reshape(-1, len(row)), row.astype(rows.dtype)
            flat = jax.lax.dynamic_update_index_in_dim(flat, row, place, 0, allow_negative_indices=False)
            return flat.reshape(rows.shape)

        pairs = Pairs(put(self.moves, move), put(self.changes, change), self.inverse, self.added + 1)
        new = np.arange(len(self.inverse), dtype=np.int32) == place
        kept = jnp.where(new[:, None] | new[None], 0.0, self.inverse)
        column = new - dot(kept, pairs.along(pairs.moves, change))
        return pairs._replace(inverse=jnp.where(new[None], column[:, None], kept))

    def along(self, rows: Rows, vector: Vector) -> Float[Array, " pairs"]:
        """The product of each of the moves, or of the changes, with a vector."""
        short = vector.astype(rows.dtype)

        def fill(block: Array, products: Array) -> Array:
            part = (at(rows, block) * short[None]).sum(axis=1)
            return jax.lax.dynamic_update_index_in_dim(products, part, block, 0, allow_negative_indices=False)

        return self._over_blocks(fill, jnp.zeros(rows.shape[:2], rows.dtype)).ravel().astype(vector.dtype)

    def combined(self, weights: Float[Array, " pairs"], rows: Rows) -> Vector:
        """A weighted sum of the moves, or of the changes."""
        short = weights.astype(rows.dtype).reshape(rows.shape[:2])

        def add(block: Array, total: Array) -> Array:
            if len(rows) == 1:
                return dot(short[0], rows[0])
            # A CPU runs this sum in one pass, three times as fast as a matrix product.
            return sum(map(jnp.multiply, at(short, block), at(rows, block), strict=True), total)

        return self._over_blocks(add, jnp.zeros(rows.shape[2], rows.dtype)).astype(weights.dtype)

    def _over_blocks(self, work: Callable[[Array, Array], Array], start: Array) -> Array:
        blocks, length, _ = self.moves.shape
        if blocks == 1:
            return work(jnp.int32(0), start)
        return jax.lax.fori_loop(
            0, jnp.minimum(jax.lax.div(self.added + length - 1, np.int32(length)), blocks), work, start
        )
