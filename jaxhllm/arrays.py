"""Small array helpers that several layers share."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

# Index tables are built with NumPy and handed to compiled code as they are.
AnyArray = Array | np.ndarray

# An index past the end of every array. Scatters drop it, and `take` reads the last value for it.
NOWHERE = np.iinfo(np.int32).max

# Float32 products would otherwise be rounded to TF32 on GPUs and to bfloat16 on TPUs.
PRECISION = jax.lax.Precision.HIGHEST


def take(values: AnyArray, indices: AnyArray) -> Array:
    """`values[indices]` along the first axis, for indices that are never negative."""
    return jnp.asarray(values).at[indices].get(mode="clip", wrap_negative_indices=False)


def sum_by(indices: AnyArray, values: Array, size: int) -> Array:
    """Add up the values that have the same index. Indices past `size` are padding."""
    sums = jnp.zeros((size, *values.shape[indices.ndim :]), values.dtype)
    return sums.at[indices].add(values, mode="drop", wrap_negative_indices=False)


def safe_sqrt(squares: Array) -> Array:
    """The square root, with a derivative of zero at zero."""
    # Mask before the root: its infinite slope at zero would turn gradients into NaN.
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1.0)), 0.0)


def dot(left: AnyArray, right: AnyArray) -> Array:
    """The matrix product at the full precision of its inputs."""
    return jnp.matmul(left, right, precision=PRECISION)


def pad(values: np.ndarray, length: int, fill: float = 0) -> np.ndarray:
    """Extend the first axis to `length`."""
    padded = np.full((length, *values.shape[1:]), fill, values.dtype)
    padded[: len(values)] = values
    return padded


def pad_indices(indices: np.ndarray, length: int) -> Int[np.ndarray, "length ..."]:
    """Extend an index table with entries that point nowhere."""
    return pad(indices.astype(np.int32), length, NOWHERE)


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
