"""Choose a conditional model's two penalties by held-out score."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from jaxhllm.hierarchical.choice import by_held_out_score
from jaxhllm.hierarchical.iterate import Iterate
from jaxhllm.hierarchical.precision import SCORING
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.working_set import optimize, optimize_terms
from jaxhllm.model.report import Selection
from jaxhllm.tuning.choose import choose, patience
from jaxhllm.tuning.path import geometric
from jaxhllm.tuning.splits import Folds

# The search for the ridge starts here, and moves by factors of two. Beyond these limits the fit no longer changes.
_FIRST_RIDGE, _RIDGE_STEP, _LEAST_RIDGE, _MOST_RIDGE = 0.03, 2.0, 1e-6, 1e3


def tune(
    state: FitState, folds: Folds, lam: float | None, ridge: float | None
) -> tuple[Iterate, float, Selection | None]:
    """The fit on all rows, its ridge, and the record of the choice of lam. A penalty that is given is kept.

    The ridge is tuned with no terms, then lam with that ridge, then the ridge again beside the terms.
    """
    selection, forced = None, state.design.constraints.forced
    on_folds = replace(
        state.select(range(1, len(state.iterates))), feature_ridge=_FIRST_RIDGE if ridge is None else ridge
    )
    if ridge is None:
        on_folds = _tune_ridge(on_folds, folds.tests, None)
    if lam is None:
        state = replace(state, feature_ridge=on_folds.feature_ridge)
        lam, selection, on_folds = by_held_out_score(
            optimize_terms(state, forced, [1.0] * len(state.iterates), slack=SCORING), folds
        )
    if ridge is None:
        on_folds = _tune_ridge(on_folds, folds.tests, lam)
    (optimum,) = optimize(on_folds.on_all_rows(), [lam]).iterates
    return optimum, on_folds.feature_ridge, selection


def _tune_ridge(state: FitState, tests: Sequence[np.ndarray], lam: float | None) -> FitState:
    """Step up or down from the state's ridge while the score improves. With no `lam` there are no terms."""

    def evaluate(state: FitState, ridge: float) -> tuple[FitState, float]:
        state, lams = replace(state, feature_ridge=ridge), [lam or 1.0] * len(tests)
        if lam is None:
            state = optimize_terms(state, state.design.constraints.forced, lams, slack=SCORING)
        else:
            state = optimize(state, lams, slack=SCORING)
        return state, sum(fit.row_losses() @ test for fit, test in zip(state.iterates, tests, strict=True))

    def ridges(first: float, factor: float) -> Iterator[float]:
        return takewhile(lambda ridge: _LEAST_RIDGE <= ridge <= _MOST_RIDGE, geometric(first, factor, 100))

    first = state.feature_ridge
    choice = choose(evaluate, state, ridges(first, _RIDGE_STEP), stop=patience(1))
    if choice.best == first:
        choice = choice.continued(evaluate, ridges(first / _RIDGE_STEP, 1 / _RIDGE_STEP), patience(1))
    return replace(choice.state, feature_ridge=choice.best)
