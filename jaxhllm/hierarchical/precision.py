"""How precisely a problem is solved, and in which dtype its rows are worked on."""

import numpy as np
from jaxtyping import ScalarLike

from jaxhllm.arrays import namespace
from jaxhllm.hierarchical.design import Design

# Up to this many states a step is nearly free, so the tolerance is far tighter than the objective needs.
_FEW_STATES = 2**12
_TIGHTEST = 1e-8
# The flattest curvature is about lam / 2, so the objective is within about `tolerance**2 / lam` of its optimum.
_OBJECTIVE_ERROR = 5e-7
_LOOSEST = 1e-4
# The least tolerances for a pseudo-likelihood computed in float32, and for params in float64 and in float32.
_MIXED_FLOOR, _FLOAT64_FLOOR, _FLOAT32_FLOOR = 1e-5, 1e-6, 1e-4
# Below this many cells or states, float32 saves next to nothing.
_MANY_CELLS = 2**16


def default_tolerance(design: Design, lam: ScalarLike, dtype: np.dtype) -> ScalarLike:
    if design.options.tolerance is not None:
        return design.options.tolerance
    if dtype == np.float32:
        return _FLOAT32_FLOOR
    if design.grid_work <= _FEW_STATES:
        return _TIGHTEST
    xp = namespace(lam)
    return xp.clip(xp.sqrt(_OBJECTIVE_ERROR * lam), _FLOAT64_FLOOR, _LOOSEST)


def loss_dtype(design: Design, dtype: np.dtype, tolerance: ScalarLike) -> np.dtype:
    """Float32 for a large pseudo-likelihood, which is then up to three times as fast, if the tolerance allows."""
    reachable = isinstance(tolerance, float) and tolerance >= _MIXED_FLOOR
    cells = design.grid_work if design.uses_states else len(design.rows.counts) * design.basis.features
    return (
        np.dtype(np.float32) if design.loss_name == "pseudo" and cells >= _MANY_CELLS and reachable else dtype
    )
