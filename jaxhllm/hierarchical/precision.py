"""How precisely a problem is solved, and in which dtype its rows are worked on."""

import numpy as np
from jaxtyping import ScalarLike

from jaxhllm._util.floats import working_dtype
from jaxhllm.hierarchical.design import Design
from jaxhllm.losses.base import NodewiseLoss

# A rough fit has this many times the tolerance, which leaves its objective right to about four digits.
ROUGH = 25.0
# A fit that is only scored, so that lams can be compared, has this many times the tolerance.
SCORING = 100.0
# Up to this many states a step is nearly free, so the tolerance is far tighter than the objective needs.
FEW_STATES = 2**12
_TIGHTEST = 1e-8
# The flattest curvature is about lam / 2, so the objective is within `tolerance**2 / lam` of its optimum.
_OBJECTIVE_ERROR = 5e-7
_FLOOR, _LOOSEST = 1e-6, 1e-4
# With numeric columns, the tolerance is this share of the sampling noise in a gradient.
_SHARE_OF_NOISE = 0.01
# The tolerance that can be reached with the rows worked on in float32, and with everything in float32.
_MIXED_FLOOR = 1e-5
_FLOAT32_TOLERANCE = 2e-5
# Below this many cells, or states of the exact loss, float32 saves next to nothing.
_MANY_CELLS, _MANY_STATES = 2**16, 2**14
# A state costs about as much as this many multiplications in a matrix product.
_PRODUCTS_PER_STATE = 16


def solve_tolerance(design: Design, dtype: np.dtype) -> float:
    """The default of `solve`, whose params must be good enough to differentiate."""
    return design.options.tolerance or (_FLOAT32_TOLERANCE if dtype == np.float32 else _TIGHTEST)


def fit_tolerance(design: Design, lam: float, slack: float = 1.0) -> float:
    """`slack` times the default of `fit`, which is enough for an objective that is right to about seven digits."""
    if design.options.tolerance is not None:
        return slack * design.options.tolerance
    basis = design.encoding.basis
    many_states = basis.grid_cells > FEW_STATES or _states_of_all_rows(design) >= _MANY_STATES
    has_bins = bool(design.encoding.variables.bins) and basis.is_standardized and lam > 0
    if has_bins and slack == 1:
        # The bins' main effects have long, flat valleys, in which many more steps would gain next to nothing.
        if isinstance(design.loss, NodewiseLoss):
            return _LOOSEST
        # A deviance multiplies the error by the observations.
        least = _FLOAT32_TOLERANCE if many_states or working_dtype() == np.float32 else _TIGHTEST
        return float(np.clip(_SHARE_OF_NOISE / np.sqrt(design.data.observations), least, _LOOSEST))
    # A fit whose rows could not stay in float32 would have to compile all its programs again.
    if working_dtype() == np.float32 or has_bins or (basis.is_standardized and many_states):
        return slack * float(np.clip(np.sqrt(_OBJECTIVE_ERROR * lam), _FLOAT32_TOLERANCE, _LOOSEST))
    if many_states or design.imputes:
        return slack * float(np.clip(np.sqrt(_OBJECTIVE_ERROR * lam), _FLOOR, _LOOSEST))
    if (
        slack == 1
        and design.encoding.covariates
        and basis.grid_cells * design.data.padded_length <= FEW_STATES
    ):
        # Only a weak ridge holds the slopes of so few rows, so they need this to be as precise as other weights.
        return _TIGHTEST / 100
    return _TIGHTEST if slack == 1 else min(slack, ROUGH) * _FLOOR


def loss_dtype(design: Design, dtype: np.dtype, tolerance: ScalarLike) -> np.dtype:
    """Float32 for a large loss, if the tolerance allows: it is up to three times as fast."""
    basis, rows = design.encoding.basis, design.data.rows
    cells = basis.grid_cells if design.uses_states else design.data.padded_length * basis.features
    if isinstance(design.loss, NodewiseLoss):
        # Tables that share a program must not differ in their dtype.
        large = cells >= _MANY_CELLS or (basis.is_standardized and basis.grid_cells > FEW_STATES)
    else:
        # Under a weak penalty, sums over completions would often take their slow path in float32.
        cells = cells if rows.covariates is None else _states_of_all_rows(design)
        large = cells >= _MANY_STATES and (rows.completions is None or basis.is_standardized)
    reachable = isinstance(tolerance, float) and tolerance >= _MIXED_FLOOR
    return np.dtype(np.float32) if large and reachable else dtype


def _states_of_all_rows(design: Design) -> float:
    """With features, each row has its own states. This is what they cost, in states of a model without features."""
    has_own_states = design.encoding.covariates is not None and design.uses_states
    return has_own_states * design.encoding.basis.grid_cells * design.data.padded_length / _PRODUCTS_PER_STATE
