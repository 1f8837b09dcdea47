"""From a fit to the terms of it that the data clearly need."""

from collections.abc import Mapping, Set
from functools import cache
from itertools import compress
from math import prod, sqrt

import numpy as np

from jaxhllm.data.observations import Observations
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.terms import Term, closure
from jaxhllm.hierarchical.factors import to_factors
from jaxhllm.hierarchical.order_factor import noise_level
from jaxhllm.hierarchical.precision import ROUGH
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.working_set import optimize_terms
from jaxhllm.statistics.backward import eliminate
from jaxhllm.statistics.distributions import NullDistribution
from jaxhllm.statistics.error_rates import ErrorRate
from jaxhllm.statistics.term_tests import Evidence

# The last fit keeps this share of lam. That is too little to bias it, and keeps separated cells finite.
REFIT_SHARE = 0.02
# Where a column lacks more than the first share of its cells, they are drawn from a fit at the second share of lam.
# They then lack little of any dependence, which other terms would make up for.
_FEW_GAPS, _DRAWING_SHARE = 0.03, 0.1
# A term is tested unless this many times its estimated statistic would still fail.
_SAFETY = 2.0


def prune(
    state: FitState, lam: float, observations: Observations, error_rate: ErrorRate
) -> tuple[FitState, Set[Term]]:
    """The active terms of a single fit that pass a likelihood-ratio test.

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

    forced = set(map(encoding.in_table, design.constraints.forced))
    evidence = _evidence(state, observations)
    candidates = _without_hopeless(state, evidence, terms, error_rate) | forced
    kept = eliminate(evidence, candidates, forced, error_rate, design.max_order)
    if gaps.max() > _FEW_GAPS and 0 < len(kept) < len(terms):
        # The drawn cells still hold the dropped terms, and a false term can pass by standing in for those.
        state = optimize_terms(state, {terms[term] for term in kept}, [lam * _DRAWING_SHARE], slack=ROUGH)
        kept = eliminate(_evidence(state, observations), kept, forced, error_rate, design.max_order)
    return state, {terms[term] for term in kept}


def _without_hopeless(
    state: FitState, evidence: Evidence, terms: Mapping[Term, Term], error_rate: ErrorRate
) -> set[Term]:
    """Most active terms have barely passed a threshold near the noise, and cannot pass a test. They need none.

    In the standardized basis, the root of a term's statistic is about its size plus its threshold, in units of noise.
    """
    design, observations = state.design, evidence.observations.total
    if not (design.encoding.basis.is_standardized and design.penalty.sparse):
        return set(terms)
    thresholds = state.iterates[0].lam * design.term_weights(design.encoding.term_array(terms.values()))

    @cache
    def critical(order: int, df: int) -> float:
        level = evidence.level(error_rate, order, max_order=design.max_order, kept=len(terms))
        return NullDistribution.chi_squared(df).quantile(level)

    def hopeful(term: Term, threshold: float) -> bool:
        weights = evidence.weights(term, [evidence.functions[column] for column in term])
        root = sqrt(observations * np.sum(weights**2))
        root += sqrt(weights.size) * threshold / noise_level(design, observations, len(term))
        df = prod(1 if evidence.scored[c] else width for c, width in zip(term, weights.shape, strict=True))
        return weights.size > 0 and _SAFETY * root**2 > critical(len(term), df)

    return closure(compress(terms, map(hopeful, terms, thresholds.tolist(), strict=True)))


def _evidence(state: FitState, observations: Observations) -> Evidence:
    design, (iterate,) = state.design, state.iterates
    codes = np.zeros((len(design.encoding.variables), observations.rows), np.int16)
    codes[design.encoding.columns] = design.data.rows.codes
    factors = to_factors(design, iterate.problem.layout, iterate.problem.objective, iterate.params, ())
    return Evidence.of(design.encoding.variables, factors, codes, observations, design.options.seed)
