"""Backward elimination: keep only the terms that the data clearly need, and the sub-terms of those."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress
from math import comb
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float

from jaxhllm._util.arrays import pad
from jaxhllm._util.compiling import jit
from jaxhllm.data.observations import Observations
from jaxhllm.factors.terms import Term, faces, in_order
from jaxhllm.hierarchical.learner.estimates import estimates, smooth_bases
from jaxhllm.hierarchical.objective import Objective
from jaxhllm.hierarchical.precision import ROUGH
from jaxhllm.hierarchical.scores import appearances
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.working_set import optimize_terms
from jaxhllm.losses.rows import Rows
from jaxhllm.statistics.critical_values import critical_value, imputation_effect

# Refits keep this share of lam. That is too little to bias a test, and keeps separated cells finite.
REFIT_SHARE = 0.02
# The chance of any false term of one order. It falls with the observations, so that the search is consistent.
_LARGEST_RISK, _RISK_TIMES_OBSERVATIONS = 0.005, 5
# A term needs no refit of its own if its statistic is this many times its threshold: as estimated from its
# margin, or as its share of a refit without several terms.
_ESTIMATE_MARGIN, _SHARE_MARGIN = 10, 1.1
# One more compiled program takes as long as about this many refits.
_REFITS_PER_COMPILATION = 8
# A smaller capacity is worth compiling only if it has this many times fewer params.
_WORTH_SHRINKING = 10
# The points and weights of Simpson's rule on the interval from zero to one.
_SIMPSON = ((0, 1 / 6), (0.5, 4 / 6), (1, 1 / 6))
# A deviance multiplies a fit's error by the observations. From this many on, refits need the full tolerance.
_MANY_OBSERVATIONS = 10**6


class _Test(NamedTuple):
    term: Term
    threshold: float
    estimate: float
    """Of what dropping the term would add to the deviance."""


@dataclass(frozen=True)
class _Refit:
    """The fit of some terms with almost no penalty."""

    state: FitState
    terms: Set[Term]
    lam: float
    observations: float
    deviance: float
    """Up to a constant."""

    @classmethod
    def of(cls, state: FitState, terms: Set[Term], lam: float, observations: float) -> Self:
        slack = float(np.clip(np.sqrt(_MANY_OBSERVATIONS / observations), 1, ROUGH))
        # After the first refit the imputed cells are held fixed, so that two fits differ by their terms alone.
        state = replace(optimize_terms(state, terms, [lam], slack=slack), imputer=None)
        losses = state.iterates[0].row_losses()
        mean_loss = np.average(losses, weights=state.iterates[0].problem.rows.counts[: len(losses)])
        return cls(state, terms, lam, observations, 2 * observations * float(mean_loss))

    def without(self, terms: Iterable[Term]) -> Self:
        return self.of(self.state, self.terms - set(terms), self.lam, self.observations)


def prune(state: FitState, lam: float, observations: Observations) -> tuple[FitState, Set[Term]]:
    """The active terms of a single fit that pass a likelihood-ratio test.

    Only terms with no super-term are tested, so the result is hierarchical. Terms that look weak are dropped in
    batches, and a refit checks each batch. Terms that look strong share a refit where they lie far apart, and
    those still in doubt get one each.

    Returns:
        The state, with a capacity that suits the terms that are left, and those terms.
    """
    threshold = cache(partial(_threshold, state, observations))
    refit = _Refit.of(state, state.active, lam * REFIT_SHARE, observations.total)
    kept = set(state.design.constraints.forced)
    while terms := in_order(refit.terms - kept - {face for term in refit.terms for face in faces(term)}):
        tests = [
            _Test(term, threshold(term), estimate)
            for term, estimate in zip(
                terms, estimates(refit.state.iterates[0], terms, refit.observations).tolist(), strict=True
            )
        ]
        tests.sort(key=lambda test: test.estimate / test.threshold)
        if weak := [test for test in tests if test.estimate < test.threshold]:
            refit, needed = _try_dropping(refit, weak)
            kept |= needed
            continue
        kept.update(test.term for test in tests if test.estimate > _ESTIMATE_MARGIN * test.threshold)
        doubtful = [test.term for test in tests if test.term not in kept]
        if len(doubtful) >= _REFITS_PER_COMPILATION:
            refit = _with_less_padding(refit)
        for group in _far_apart(doubtful, refit.terms):
            kept.update(_clearly_needed(refit, group, threshold))
        for test in tests:
            if test.term not in kept:
                refit, needed = _try_dropping(refit, [test])
                kept |= needed
    return replace(state, capacity=refit.state.capacity), refit.terms


def _threshold(state: FitState, observations: Observations, term: Term) -> float:
    """The critical value of a term's statistic, with Bonferroni's correction for all terms of its order."""
    design, codes = state.design, np.asarray(state.design.data.rows.codes)[list(term)]
    risk = min(_LARGEST_RISK, _RISK_TIMES_OBSERVATIONS / observations.effective_size)
    risk /= comb(len(design.encoding.columns), len(term))
    df = max(design.encoding.degrees_of_freedom([term])[0], 1)
    inflation = imputation_effect(observations, codes, state.imputer.copies) if state.imputer else 1.0
    return float(
        inflation
        * critical_value(observations, codes, df, risk, smooth_bases(design, term))
        * appearances(design, [term])[0]
    )


def _try_dropping(refit: _Refit, batch: Sequence[_Test]) -> tuple[_Refit, set[Term]]:
    """The fit without those of these terms that prove weak, and the others. A batch that costs too much is halved."""
    trial = refit.without(test.term for test in batch)
    expected = sum(test.estimate for test in batch) if len(batch) > 1 else 0
    if trial.deviance - refit.deviance <= expected + min(test.threshold for test in batch):
        return trial, set()
    if len(batch) == 1:
        return refit, {batch[0].term}
    refit, first = _try_dropping(refit, batch[: len(batch) // 2])
    refit, second = _try_dropping(refit, batch[len(batch) // 2 :])
    return refit, first | second


def _with_less_padding(refit: _Refit) -> _Refit:
    """Give up the padding that the dropped terms needed, if it is most of each refit's work."""
    capacity = refit.state.capacity
    smaller = capacity.shrunk_to(in_order(refit.terms))
    if _WORTH_SHRINKING * smaller.lengths["params"] >= capacity.lengths["params"]:
        return refit
    return _Refit.of(replace(refit.state, capacity=smaller), refit.terms, refit.lam, refit.observations)


def _far_apart(terms: list[Term], model: Set[Term]) -> list[list[Term]]:
    """Groups in which no term of the model links two members, or none if they would save few refits."""
    near: dict[int, set[int]] = defaultdict(set)
    for term in model:
        for variable in term:
            near[variable].update(term)
    groups: list[tuple[list[Term], set[int]]] = []
    for term in terms:
        group = next((group for group in groups if group[1].isdisjoint(term)), None)
        if group is None:
            groups.append(group := ([], set()))
        group[0].append(term)
        group[1].update(*(near[variable] for variable in term))
    worthwhile = len(terms) - len(groups) >= _REFITS_PER_COMPILATION
    return [members for members, _ in groups if worthwhile and len(members) > 1]


def _clearly_needed(refit: _Refit, terms: list[Term], threshold: Callable[[Term], float]) -> Iterable[Term]:
    """Test distant terms with one refit. Each gets the integral of its own weights' gradient on the way there."""
    trial = refit.without(terms)
    (before,), (after,) = refit.state.iterates, trial.state.iterates
    problem, layout, start = before.problem, before.problem.layout, before.padded_params
    (end,) = layout.carry_over([after.params], after.problem.layout)
    move = pad(end, len(start)) - start
    slopes = sum(
        weight * np.asarray(_gradient(problem.objective, problem.rows, start + point * move, before.dtype))
        for point, weight in _SIMPSON
    )
    rises = np.bincount(layout.block, (slopes * move)[layout.mains : layout.size])
    shares = 2 * refit.observations * rises[[layout.terms.index(term) for term in terms]].clip(0)
    shares *= min(1, (trial.deviance - refit.deviance) / max(shares.sum(), 1))
    return compress(terms, shares > _SHARE_MARGIN * np.array([threshold(term) for term in terms]))


@partial(jit, static_argnums=3)
def _gradient(
    objective: Objective, rows: Rows, params: Float[Array, " params"], dtype: np.dtype
) -> Float[Array, " params"]:
    return objective.smooth_part(rows, dtype=dtype)(params)[1]
