"""Compile few programs, and keep only so many."""

from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

import equinox as eqx
import jax
import numpy as np

# On a CPU a solver's program takes about 500 memory maps, and Linux ends a process that wants over 65,530.
MOST_PROGRAMS = 24
# A long round length is at most a sixteenth above the true one.
_STEPS_TO_DOUBLE = 16

# How many programs each function holds.
program_counts: Counter[Callable] = Counter()


def jit[Result](function: Callable[..., Result], **options: Any) -> Callable[..., Result]:
    """`jax.jit` for a large program that meets a new shape with every table. It keeps `MOST_PROGRAMS` at most."""

    @wraps(function)
    def counted(*arguments: Any, **keywords: Any) -> Result:
        program_counts[function] += 1
        return function(*arguments, **keywords)

    compiled: Any = jax.jit(counted, **options)

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Result:
        if program_counts[function] >= MOST_PROGRAMS:
            compiled.clear_cache()
            del program_counts[function]
        return compiled(*arguments, **keywords)

    return call


def filter_jit[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """`jit` that holds fixed whatever is not an array, such as a user's function."""

    def joined(arrays: Any, others: tuple, structure: Any) -> Result:
        return function(*eqx.combine(arrays, jax.tree.unflatten(structure, others)))

    joined.__name__ = function.__name__
    compiled = jit(joined, static_argnums=(1, 2))

    @wraps(function)
    def call(*arguments: Any) -> Result:
        arrays, rest = eqx.partition(arguments, eqx.is_array)
        others, structure = jax.tree.flatten(rest)
        return compiled(arrays, tuple(others), structure)

    return call


def in_batches(kernel: Callable[..., Any], length: int, *arrays: np.ndarray) -> Any:
    """Call a kernel on `length` rows of the arrays at a time, so that it is compiled once, and join the results.

    >>> in_batches(lambda values: 2 * values, 2, np.arange(3)).tolist()
    [0, 2, 4]
    """
    count = len(arrays[0])
    parts = (np.minimum(np.arange(first, first + length), count - 1) for first in range(0, count, length))
    results = [kernel(*(array[part] for array in arrays)) for part in parts]
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *results)


def round_length(length: int, smallest_step: int = 64) -> int:
    """A slightly larger length that others nearby share, so that their arrays share a program.

    >>> [round_length(length) for length in (1, 700, 704, 10_000)]
    [64, 704, 704, 10240]
    """
    step = max(smallest_step, 2 ** (length.bit_length() - 1) // _STEPS_TO_DOUBLE)
    return step * -(-length // step)
