"""How precisely a problem is solved, and in which dtype its rows are worked on."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ScalarLike

from jaxhllm.hierarchical.design import Design

# Up to this many states a step is nearly free, so the tolerance is far tighter than the objective needs.
_FEW_STATES = 2**12
_TIGHTEST = 1e-8
# The flattest curvature is about lam / 2, so the objective is within about `tolerance**2 / lam` of its optimum.
_OBJECTIVE_ERROR = 5e-7
_LOOSEST = 1e-4
# What the measure can reach with rows worked on in float32, and with everything in float32.
_MIXED_FLOOR = 1e-5
_FLOAT32_FLOOR = 1e-4
# Below this many cells, float32 saves less than the extra compilation for a float64 objective costs.
_MANY_CELLS = 2**16


def default_tolerance(design: Design, lam: ScalarLike, dtype: np.dtype) -> ScalarLike:
    if design.options.tolerance is not None:
        return design.options.tolerance
    if dtype == np.float32:
        return _FLOAT32_FLOOR
    if design.grid_work <= _FEW_STATES:
        return _TIGHTEST
    floor = _MIXED_FLOOR if loss_dtype(design, dtype) == np.float32 else _MIXED_FLOOR / 10
    if isinstance(lam, jax.Array):
        return jnp.clip(jnp.sqrt(_OBJECTIVE_ERROR * jax.lax.stop_gradient(lam)), floor, _LOOSEST)
    return float(np.clip(np.sqrt(_OBJECTIVE_ERROR * lam), floor, _LOOSEST))


def loss_dtype(design: Design, dtype: np.dtype, tolerance: ScalarLike | None = None) -> np.dtype:
    """Float32 for a large wide table, where it is three times as fast, unless the tolerance needs more."""
    tolerance = design.options.tolerance if tolerance is None else tolerance
    reachable = tolerance is None or (isinstance(tolerance, float) and tolerance >= _MIXED_FLOOR)
    large = not design.uses_states and len(design.rows.counts) * design.basis.features >= _MANY_CELLS
    return np.dtype(np.float32) if large and reachable else dtype
