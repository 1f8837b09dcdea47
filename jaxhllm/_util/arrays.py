"""Small array helpers that several layers share."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

# Index tables are built with NumPy and handed to compiled code as they are.
AnyArray = Array | np.ndarray

# An index past the end of every array. Scatters drop it, and `take` reads the last value for it.
NOWHERE = np.iinfo(np.int32).max

# Float32 products would otherwise be rounded to TF32 on GPUs and to bfloat16 on TPUs.
PRECISION = jax.lax.Precision.HIGHEST

_CHUNK_CELLS = 2**22


def namespace(*arrays: object) -> Any:
    """NumPy if no argument is a JAX array, else `jax.numpy`. Host code then compiles nothing."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def as_array(value: Any, dtype: np.dtype) -> AnyArray:
    """A host value stays a NumPy array, because each eager JAX operation would be compiled."""
    return value.astype(dtype) if isinstance(value, jax.Array) else np.asarray(value, dtype)


def take(values: AnyArray, indices: AnyArray) -> Any:
    """`values[indices]` along the first axis, for indices that are never negative."""
    if namespace(values, indices) is np:
        return np.take(values, indices, axis=0, mode="clip")
    return jnp.asarray(values).at[indices].get(mode="clip", wrap_negative_indices=False)


def sum_by(indices: AnyArray, values: AnyArray, size: int) -> Any:
    """Add up the values that have the same index. Indices past `size` are padding."""
    if namespace(values, indices) is np:
        return np.bincount(np.minimum(indices, size).ravel(), values.ravel(), size + 1)[:size]
    return jnp.zeros(size, values.dtype).at[indices].add(values, mode="drop", wrap_negative_indices=False)


def for_each(function: Callable[[Any], Any], rows: AnyArray) -> Any:
    """`vmap`, or for a NumPy array a loop that stacks its results."""
    if namespace(rows) is np:
        return jax.tree.map(lambda *results: np.stack(results), *map(function, rows))
    return jax.vmap(function)(rows)


def safe_sqrt(squares: AnyArray) -> Any:
    """The square root, with a derivative of zero at zero."""
    xp = namespace(squares)
    # Mask before the root: its infinite slope at zero would turn gradients into NaN.
    return xp.where(squares > 0, xp.sqrt(xp.where(squares > 0, squares, 1.0)), 0.0)


def dot(left: AnyArray, right: AnyArray) -> Array:
    """The matrix product at the full precision of its inputs."""
    return jnp.matmul(left, right, precision=PRECISION)


def chunks(count: int, width: int) -> Iterator[slice]:
    """Slices of `count` rows of this width, each of a few million cells."""
    step = max(1, _CHUNK_CELLS // max(width, 1))
    return (slice(start, start + step) for start in range(0, count, step))


def pad(values: np.ndarray, length: int, fill: float = 0) -> np.ndarray:
    """Extend the first axis to `length`."""
    padded = np.full((length, *values.shape[1:]), fill, values.dtype)
    padded[: len(values)] = values
    return padded


def pad_indices(indices: AnyArray, length: int) -> Int[np.ndarray, "length ..."]:
    """Extend an index table with entries that point nowhere."""
    return pad(np.asarray(indices, np.int32), length, NOWHERE)


def ragged(lengths: Int[np.ndarray, " runs"]) -> tuple[Int[np.ndarray, " total"], Int[np.ndarray, " total"]]:
    """For runs of the given lengths laid end to end, each element's run and its place in that run.

    >>> ragged(np.array([2, 0, 1]))
    (array([0, 0, 2]), array([0, 1, 0]))
    """
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - starts(lengths)[run]


def starts(lengths: Int[np.ndarray, " runs"]) -> Int[np.ndarray, " runs"]:
    """Where each run begins when they are laid end to end."""
    return np.cumsum(lengths) - lengths


def products_of_others(values: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    """For each entry, the product of the other entries of its row."""
    return np.stack([np.delete(values, axis, axis=1).prod(axis=1) for axis in range(values.shape[1])], axis=1)


def at(values: AnyArray, index: Array) -> Array:
    """`values[index]` for one traced index that is in range. It compiles to a slice."""
    return jax.lax.dynamic_index_in_dim(values, index, keepdims=False, allow_negative_indices=False)
