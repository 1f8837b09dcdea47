"""The dtype in which a call from the host works on the device."""

from contextlib import AbstractContextManager
from typing import Any, Literal

import jax
import numpy as np

FloatName = Literal["auto", "float32", "float64"]

# NVIDIA's data-centre cards do float64 at half speed, and its others at a thirty-second or less.
_FAST_CAPABILITIES = {"6.0", "7.0", "8.0", "9.0", "10.0"}


def has_fast_float64() -> bool:
    if jax.default_backend() != "gpu":
        return jax.default_backend() == "cpu"
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    # AMD's data-centre cards are the family gfx9.
    return capability in _FAST_CAPABILITIES or capability.startswith("gfx9")


def working_in(dtype: FloatName = "auto") -> AbstractContextManager[Any]:
    """Switch JAX to this dtype, or to float64 wherever that is fast, whatever the user's own setting is."""
    return jax.enable_x64(has_fast_float64() if dtype == "auto" else dtype == "float64")


def working_dtype() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(float))
