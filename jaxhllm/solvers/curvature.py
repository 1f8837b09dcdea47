"""A limited-memory BFGS model of a Hessian, in the compact form of Byrd, Nocedal and Schnabel."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxhllm.arrays import dot
from jaxhllm.solvers.interface import Scalar, Vector

_LEAST_COSINE = 1e-4


class Curvature(eqx.Module):
    """The matrix `scale * I - pairs.T @ middle @ pairs`, which fits the last few changes of the gradient."""

    pairs: Float[Array, "2*memory size"]
    """A ring of moves (even rows), each followed by the change of gradient that it caused.
    Reading it takes most of an inner step, so it is kept in float32."""
    gram: Float[Array, "2*memory 2*memory"]
    middle: Float[Array, "2*memory 2*memory"]
    scale: Scalar
    count: Int[Array, ""]

    @classmethod
    def identity(cls, like: Vector, memory: int) -> Self:
        square = jnp.zeros((2 * memory, 2 * memory), like.dtype)
        pairs = jnp.zeros((2 * memory, len(like)), jnp.float32)
        return cls(pairs, square, square, jnp.ones((), like.dtype), jnp.int32(0))

    def times(self, x: Vector) -> Vector:
        weights = dot(self.middle, dot(self.pairs, x.astype(self.pairs.dtype)))
        return self.scale * x - dot(weights.astype(self.pairs.dtype), self.pairs)

    def updated(self, move: Vector, change: Vector) -> "Curvature":
        """Take in one more pair. One that shows no positive curvature only pushes out the oldest."""
        memory = len(self.pairs) // 2
        length, inner, change_length = jnp.sum(move**2), jnp.sum(move * change), jnp.sum(change**2)
        useful = inner > _LEAST_COSINE * jnp.sqrt(length) * jnp.sqrt(change_length)
        pair = jnp.where(useful, jnp.stack([move, change]) * jax.lax.rsqrt(length), 0.0).astype(
            self.pairs.dtype
        )
        row, zero = 2 * (self.count % memory), jnp.int32(0)
        pairs = jax.lax.dynamic_update_slice(self.pairs, pair, (row, zero))
        products = dot(pairs, pair[0]).astype(move.dtype)[None, :]
        gram = jax.lax.dynamic_update_slice(self.gram, products, (row, zero))
        # The geometric mean of the two usual choices: the larger one makes the model itself hard to minimise.
        scale = jnp.where(useful, jnp.sqrt(change_length / length), self.scale)
        return Curvature(pairs, gram, _middle(gram, scale, self.count), scale, self.count + 1)


def _middle(gram: Float[Array, "rows rows"], scale: Scalar, newest: Array) -> Float[Array, "rows rows"]:
    """The small matrix of the compact form, from each move's products with the pairs before it."""
    rows = jnp.arange(len(gram), dtype=newest.dtype)
    is_move = rows % 2 == 0
    age = (newest - rows // 2) % (len(gram) // 2)
    lower = jnp.where(is_move[:, None] & (age[:, None] < age[None, :]), gram, 0.0)
    own = gram[rows - rows % 2, rows]
    diagonal = jnp.where(own > 0, jnp.where(is_move, own, -own), 1.0)
    # Moves count `scale` times over in the model, which is folded in here so that `pairs` never changes.
    factors = jnp.where(is_move, scale, 1.0)
    matrix = lower + lower.T + jnp.diag(diagonal)
    matrix *= jnp.where(is_move[:, None] & is_move[None, :], scale, 1.0)
    return _invert(matrix) * factors[:, None] * factors[None, :]


def _invert(matrix: Float[Array, "rows rows"]) -> Float[Array, "rows rows"]:
    """Gauss-Jordan elimination, changes before moves, in which order no pivot is zero.

    `jnp.linalg.inv` would load LAPACK, which takes longer than most whole solves.
    """
    size = len(matrix)
    rows = jnp.arange(size)

    def sweep(step: Array, matrix: Array) -> Array:
        index = (2 * step + 1 - step // (size // 2)) % size
        at_pivot = rows == index
        column = jnp.where(at_pivot, -1.0, matrix[index])
        kept = jnp.where(at_pivot[:, None] | at_pivot[None, :], 0.0, matrix)
        return kept - column[:, None] * column[None, :] / matrix[index, index]

    return -jax.lax.fori_loop(0, size, sweep, matrix)
