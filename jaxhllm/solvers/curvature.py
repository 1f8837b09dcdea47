"""A limited-memory BFGS model of a Hessian, in the compact form of Byrd, Nocedal and Schnabel."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhllm._util.arrays import dot
from jaxhllm.solvers.interface import Scalar, Vector, shows_curvature


class Curvature(eqx.Module):
    """The matrix `scale * I - pairs.T @ middle @ pairs`, which fits the last few changes of the gradient."""

    pairs: Float[Array, "rows size"]
    """Changes of the gradient, each followed by the move that caused it, oldest first. Reading them takes
    much of an inner step, so they are kept in float32."""
    gram: Float[Array, "memory rows"]
    """The inner product of each move with the rows of `pairs` up to itself. Later entries are zero."""
    middle: Float[Array, "rows rows"]
    scale: Scalar

    @classmethod
    def identity(cls, like: Vector, memory: int) -> Self:
        """The model with no pairs yet, and space for `memory` of them."""
        square = jnp.zeros((2 * memory, 2 * memory), like.dtype)
        pairs = jnp.zeros((2 * memory, len(like)), jnp.float32)
        return cls(pairs, square[:memory], square, jnp.ones((), like.dtype))

    def times(self, x: Vector) -> Vector:
        weights = dot(self.middle, dot(self.pairs, x.astype(jnp.float32)).astype(x.dtype))
        return self.scale * x - dot(weights.astype(jnp.float32), self.pairs).astype(x.dtype)

    def updated(self, move: Vector, change: Vector) -> Curvature:
        """Replace the oldest pair. A new one that shows no positive curvature is stored as zeros."""
        length, change_length = jnp.linalg.norm(move), jnp.linalg.norm(change)
        useful = shows_curvature(move, change)
        pair = jnp.where(useful, jnp.stack([change, move]) / length, 0.0).astype(jnp.float32)
        pairs = jnp.concatenate([self.pairs[2:], pair])
        products = dot(pairs, pair[1]).astype(move.dtype)
        gram = jnp.vstack([jnp.pad(self.gram[1:, 2:], ((0, 0), (0, 2))), products])
        # The geometric mean of the two Barzilai-Borwein curvatures. The larger makes the model hard to minimise.
        scale = jnp.where(useful, change_length / length, self.scale)
        return Curvature(pairs, gram, _middle(gram, scale), scale)


def _middle(gram: Float[Array, "memory rows"], scale: Scalar) -> Float[Array, "rows rows"]:
    """The inverse of `[[-D, L.T], [L, scale * S @ S.T]]`, reordered like `pairs`: moves at the odd indices.

    S holds the moves and Y the changes. D is the diagonal of `S @ Y.T`, and L the part below it.
    """
    row, column = np.indices((gram.shape[1],) * 2)
    move_row, move_column = row % 2 == 1, column % 2 == 1
    by_row = jnp.repeat(gram, 2, axis=0)
    older = jnp.where(move_row & (column // 2 < row // 2), by_row, 0.0)
    # A pair of zeros gets ones on the diagonal, which keeps the matrix invertible.
    diagonal = jnp.where(row == column, jnp.where(by_row > 0, jnp.where(move_row, by_row, -by_row), 1.0), 0.0)
    # The compact form has `scale * S` on both sides. Applying `scale` here spares rescaling the long `pairs`.
    inverse = _invert((older + older.T + diagonal) * jnp.where(move_row & move_column, scale, 1.0))
    return inverse * jnp.where(move_row, scale, 1.0) * jnp.where(move_column, scale, 1.0)


def _invert(matrix: Float[Array, "rows rows"]) -> Float[Array, "rows rows"]:
    """Invert a symmetric matrix by the sweep operator, which leaves minus the inverse after the last pivot.

    The pivots are the denominators of the BFGS updates, so none is zero.
    `jnp.linalg.inv` would load LAPACK, which takes longer than most whole solves.
    """

    def eliminate(index: Array, matrix: Array) -> Array:
        at_pivot = np.arange(len(matrix)) == index
        line = jax.lax.dynamic_index_in_dim(matrix, index, keepdims=False, allow_negative_indices=False)
        pivot = jax.lax.dynamic_index_in_dim(line, index, allow_negative_indices=False)
        line = jnp.where(at_pivot, -1.0, line)
        kept = jnp.where(at_pivot[:, None] | at_pivot[None, :], 0.0, matrix)
        return kept - line[:, None] * (line / pivot)[None, :]

    return -jax.lax.fori_loop(0, len(matrix), eliminate, matrix)
