"""Run a kernel over any number of rows, with bounded memory and few compilations."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm.arrays import pad
from jaxhllm.data.distinct import distinct_rows
from jaxhllm.factors.tensors import Factors

# Table look-ups per call. Their results then stay in the cache.
_LOOK_UPS = 2**20


def score_rows(
    kernel: Callable[[Sequence[Factors], Int[np.ndarray, "rows variables"]], Float[Array, " rows"]],
    factors: Sequence[Factors],
    codes: Int[np.ndarray, "rows variables"],
    sizes: Sequence[int],
) -> Float[np.ndarray, " rows"]:
    codes, places = distinct_rows(codes, sizes)
    look_ups = max(batch.variables.size for batch in factors) * max(sizes)
    length = 1 << int(np.clip(_LOOK_UPS // look_ups, 16, 4096)).bit_length()
    with jax.enable_x64(True):
        factors = jax.device_put(factors)
        chunks = [
            kernel(factors, pad(codes[start : start + length], length))
            for start in range(0, len(codes), length)
        ]
        return np.concatenate([np.empty(0), *chunks])[places]
