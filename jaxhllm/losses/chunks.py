"""Rows are worked on in chunks, so that memory does not grow with them."""

from math import inf

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

from jaxhllm._util.arrays import AnyArray

# A chunk fits the cache of a CPU, or keeps an accelerator busy.
_CPU_CHUNK_ROWS, _ACCELERATOR_CHUNK_ROWS = 2**10, 2**15
# A short table has shorter chunks, so that those of its padding can be skipped.
SHORT_TABLE, _SHORT_CHUNK_ROWS = 2**11, 2**8


def chunk_rows(rows: float = inf) -> int:
    """The most rows in a chunk of a table with so many."""
    if jax.default_backend() != "cpu":
        return SHORT_TABLE if rows <= SHORT_TABLE else _ACCELERATOR_CHUNK_ROWS
    return _SHORT_CHUNK_ROWS if rows <= SHORT_TABLE else _CPU_CHUNK_ROWS


def in_chunks(values: Shaped[AnyArray, "... rows"]) -> Shaped[Array, "chunks ... length"]:
    """The rows in chunks of equal length, padded with zeros."""
    chunks = -(-values.shape[-1] // chunk_rows(values.shape[-1]))
    # A multiple of 16 fills the processor's vectors.
    length = 16 * -(-values.shape[-1] // (16 * chunks))
    padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, chunks * length - values.shape[-1])])
    return jnp.moveaxis(padded.reshape(*values.shape[:-1], chunks, length), -2, 0)
