"""Backward elimination: keep only the terms that the data clearly need, and the sub-terms of those."""

import heapq
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import replace

import numpy as np

from jaxhllm.data.observations import Observations
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.terms import Term, closure, faces, highest
from jaxhllm.hierarchical.factors import to_factors
from jaxhllm.hierarchical.precision import ROUGH
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.working_set import optimize_terms
from jaxhllm.statistics.error_rates import ErrorRate
from jaxhllm.statistics.term_tests import Evidence, TermTests

# The last fit keeps this share of lam. That is too little to bias it, and keeps separated cells finite.
REFIT_SHARE = 0.02
# Where a column lacks more than the first share of its cells, they are drawn from a fit at the second share of lam.
# They then lack little of any dependence, which other terms would make up for.
_FEW_GAPS, _DRAWING_SHARE = 0.03, 0.1
# Dropping some terms was misjudged if a column's deviance rose by this many times the forecast, and so much more.
_OVERRUN, _LEEWAY = 1.5, 10.0

# For a term's order and the number of terms in the model, the largest p-value that keeps the term.
type Level = Callable[[int, int], float]
# The terms in the order in which they were dropped, with what each should add to its columns' deviances.
type Dropped = dict[Term, dict[int, float]]


def prune(
    state: FitState, lam: float, observations: Observations, error_rate: ErrorRate
) -> tuple[FitState, Set[Term]]:
    """The active terms of a single fit that pass a likelihood-ratio test.

    Only terms with no super-term are tested, so the result is hierarchical. The weakest are dropped one by one from a
    quadratic approximation of each column's regression. The regressions are then fitted again, which checks the drops.

    Returns:
        The state from which to fit the terms that are left, and those terms.
    """
    design, encoding = state.design, state.design.encoding
    terms = {encoding.in_table(term): term for term in state.active}
    if not terms:
        return state, set()
    gaps = np.average(np.asarray(design.data.rows.codes) == MISSING, axis=1, weights=observations.counts)
    if gaps.max() > _FEW_GAPS:
        state = optimize_terms(state, state.active, [lam * _DRAWING_SHARE], slack=ROUGH)

    def level(order: int, kept: int) -> float:
        size, columns = observations.effective_size, len(encoding.columns)
        return error_rate.level(
            order, columns=columns, max_order=design.max_order, observations=size, kept=kept
        )

    forced = set(map(encoding.in_table, design.constraints.forced))
    tests = TermTests.of(_evidence(state, observations), terms)
    while dropped := _drop_weak(replace(tests, terms=set(tests.terms), fits=dict(tests.fits)), forced, level):
        tests = _checked(tests, dropped)
    return state, {terms[term] for term in tests.terms | forced}


def _evidence(state: FitState, observations: Observations) -> Evidence:
    design, (iterate,) = state.design, state.iterates
    codes = np.zeros((len(design.encoding.variables), observations.rows), np.int16)
    codes[design.encoding.columns] = design.data.rows.codes
    factors = to_factors(design, iterate.problem.layout, iterate.problem.objective, iterate.params, ())
    return Evidence.of(design.encoding.variables, factors, codes, observations, design.options.seed)


def _drop_weak(tests: TermTests, forced: Set[Term], level: Level) -> Dropped:
    """Drop the weakest term until all pass. Under the false discovery rate that is Benjamini and Hochberg's rule."""

    def entry(term: Term) -> tuple[float, Term]:
        needed = level(len(term), len(tests.terms))
        return -tests.evidence.outcome(tests.test(term), needed).p_value / level(len(term), 1), term

    def fails(entry: tuple[float, Term]) -> bool:
        order = len(entry[1])
        return -entry[0] * level(order, 1) > level(order, len(tests.terms))

    dropped: Dropped = {}
    holders = Counter(face for term in tests.terms for face in faces(term))
    while any(
        map(fails, queue := sorted(entry(term) for term in highest(tests.terms) if term not in forced))
    ):
        # A drop changes the tests of its neighbours. Each is brought up to date only when its turn comes.
        while queue and fails(queue[0]):
            _, term = current = entry(heapq.heappop(queue)[1])
            if not fails(current) or (queue and current[0] > queue[0][0] / 2):
                heapq.heappush(queue, current)
                continue
            dropped[term] = tests.drop(term)
            holders.subtract(faces(term))
            for face in faces(term):
                if len(face) > 1 and not holders[face] and face not in forced:
                    heapq.heappush(queue, entry(face))
    return dropped


def _checked(before: TermTests, dropped: Dropped) -> TermTests:
    """The regressions without these terms. Where a column lost more than was forecast, its later drops are undone."""
    after = before
    while True:
        after = TermTests.of(before.evidence, closure(before.terms - dropped.keys()), earlier=after)
        undone = set()
        for column, fit in before.fits.items():
            own = [term for term in dropped if column in term]
            forecast = _OVERRUN * sum(dropped[term][column] for term in own) + _LEEWAY
            if len(own) > 1 and after.deviance(column) - fit.deviance > forecast:
                undone.update(own[len(own) // 2 :])
        if not undone:
            return after
        undone = closure(undone)
        dropped = {term: rises for term, rises in dropped.items() if term not in undone}
