"""A dense estimate of the inverse Hessian in some of the coordinates."""

from functools import lru_cache
from math import isqrt
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import NOWHERE, AnyArray, at, pad, take
from jaxhllm.solvers.interface import Vector

# The matrix is kept in square tiles that fit the cache. Those of its padding are skipped.
TILE = 256
# This share of the diagonal is added, so that rounding in float32 leaves the Hessian positive definite.
_JITTER = 2e-5


class Preconditioner(NamedTuple):
    """The inverse is a lower triangle plus its transpose."""

    coordinates: Int[AnyArray, " covered"]
    """Padding is past the end."""
    tiles: Float[AnyArray, "tiles tile tile"]
    """Of the triangle, row by row."""
    used: Int[AnyArray, ""]
    """How many tiles are not padding."""
    scales: Float[AnyArray, " covered"]
    """What the rows and columns of the inverse are multiplied by."""

    @classmethod
    def of(
        cls,
        coordinates: Int[np.ndarray, " covered"],
        hessian: Float[np.ndarray, "covered covered"],
        size: int,
    ) -> Preconditioner:
        """Padded to `size`, a multiple of `TILE`. The Hessian is float32, and is overwritten."""
        # SciPy's linear algebra is slow to import, and most fits never get here.
        from scipy.linalg import get_lapack_funcs

        routines: Any = get_lapack_funcs(("potrf", "potri"), (hessian,))
        cholesky, inverse = routines
        scales, empty = hessian.diagonal() ** -0.5, no_preconditioner(size)
        hessian *= scales[:, None]
        hessian *= scales
        np.fill_diagonal(hessian, 1 + _JITTER)
        factor, failed = cholesky(hessian.T, overwrite_a=True)
        if failed:
            return empty
        triangle, tiles = inverse(factor, overwrite_c=True)[0].T, np.zeros(empty.tiles.shape, np.float32)
        np.fill_diagonal(triangle, triangle.diagonal() / 2)
        rows, columns = TILE * np.array(np.tril_indices(-(-len(scales) // TILE)))
        for tile, row, column in zip(tiles, rows, columns, strict=False):
            part = triangle[row : row + TILE, column : column + TILE]
            tile[: len(part), : part.shape[1]] = part
        return cls(pad(coordinates, size, NOWHERE), tiles, np.array(len(rows), np.int32), pad(scales, size))

    def in_units(self, units: Vector) -> Preconditioner:
        """For a solver that works on `x / units`."""
        units = take(units, self.coordinates)
        return self._replace(scales=jnp.where(units > 0, self.scales / units, 0))

    def applied(self, vector: Vector, elsewhere: Vector) -> Vector:
        """The inverse times `vector` in the covered coordinates, and `elsewhere` in the others."""
        parts = (self.scales * take(vector, self.coordinates)).astype(self.tiles.dtype).reshape(-1, TILE)
        places = np.array(np.tril_indices(isqrt(2 * len(self.tiles))), np.int32).T

        def add(index: Array, total: Array) -> Array:
            tile, place = at(self.tiles, index), at(places, index)
            by_row, by_column = take(parts, place)
            # On a CPU these sums are three times as fast as matrix products.
            products = jnp.stack([(tile * by_column[None]).sum(axis=1), (tile * by_row[:, None]).sum(axis=0)])
            return total.at[place].add(products, mode="promise_in_bounds", wrap_negative_indices=False)

        product = jax.lax.fori_loop(0, self.used, add, jnp.zeros_like(parts))
        return self.replaced(elsewhere, self.scales * product.ravel().astype(vector.dtype))

    def replaced(self, vector: Vector, values: Any) -> Vector:
        """`vector` with these values in the covered coordinates."""
        return vector.at[self.coordinates].set(values, mode="drop", wrap_negative_indices=False)


@lru_cache(maxsize=2)
def no_preconditioner(size: int) -> Preconditioner:
    """One that covers nothing, so that solves with and without one share a program."""
    rows = size // TILE
    tiles = jax.device_put(np.zeros((rows * (rows + 1) // 2, TILE, TILE), np.float32))
    return Preconditioner(
        np.full(size, NOWHERE, np.int32), tiles, np.array(0, np.int32), np.zeros(size, np.float32)
    )
