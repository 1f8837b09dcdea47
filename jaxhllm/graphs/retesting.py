"""A second test of a learner's edges, each given all the other neighbours of its ends."""

from dataclasses import replace

import jax
import numpy as np

from jaxhllm.factors.tensors import Factors
from jaxhllm.factors.terms import Term
from jaxhllm.graphs.edges import RIDGE, Cases, GraphData, pairwise_design
from jaxhllm.hierarchical.export import to_model
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.working_set import initial_state, optimize_terms
from jaxhllm.statistics.backward import eliminate
from jaxhllm.statistics.distributions import NullDistribution
from jaxhllm.statistics.error_rates import ErrorRate
from jaxhllm.statistics.term_tests import Evidence

# A pair is tested if a quicker test gave it a p-value below this many times what it must reach.
_SCREENING = 30
# The edges of a numeric column are tested in its polynomials up to this degree.
_DEGREE = 4


def screening_level(level: float) -> float:
    """The level of a test that only proposes edges to one at `level`."""
    return max(min(_SCREENING * level, 0.2), level)


def retested(
    data: GraphData, cases: Cases, edges: set[Term], error_rate: ErrorRate, *, trends: bool = False
) -> set[Term]:
    """The edges that pass the tests of `goal="structure"`. With `trends`, those of ordered columns may join them."""
    encoding = data.design.encoding
    candidates = set(map(encoding.in_table, edges))
    if data.binned:
        evidence = _in_fine_bins(data, candidates)
    else:
        evidence = Evidence.of_dataset(data.dataset, _factors(cases.drawn_by), data.design.options.seed)
    candidates |= _trends(evidence, error_rate) if trends else set()
    kept = eliminate(evidence, candidates, set(), error_rate, 2)
    if data.binned and data.incomplete and kept != candidates:
        # The drawn cells still hold the dropped edges, and a false edge can pass by standing in for those.
        kept = eliminate(_in_fine_bins(data, kept), kept, set(), error_rate, 2)
    return {encoding.find(encoding.variables.named(edge)) for edge in kept}


def _factors(drawn_by: FitState | None) -> tuple[Factors, ...]:
    """A fit with next to no penalty draws the gaps, so that they lack none of the edges' dependence."""
    return to_model(drawn_by.iterates[0], given_terms=True, with_goodness=False).factors if drawn_by else ()


def _in_fine_bins(data: GraphData, edges: set[Term]) -> Evidence:
    """A coarse bin leaves much of a measurement unknown, so it does not separate the measurement's neighbours."""
    dataset, options, drawn_by = data.read_finely(), data.design.options, None
    if data.incomplete:
        design = pairwise_design(dataset, options.missing, "pseudo", options.seed)
        terms = {design.encoding.find(dataset.variables.named(edge)) for edge in edges}
        with jax.enable_x64(True):
            drawn_by = optimize_terms(initial_state(design), terms, [RIDGE / data.observations])
    evidence = Evidence.of_dataset(dataset, _factors(drawn_by), options.seed)
    functions = list(evidence.functions)
    for column in data.binned:
        functions[column] = functions[column][:, :_DEGREE]
    return replace(evidence, functions=functions)


def _trends(evidence: Evidence, error_rate: ErrorRate) -> set[Term]:
    """The pairs with an ordered column whose scores have a large partial correlation.

    A lasso on whole tables misses them: BIC charges two six-point items for 25 parameters, where one would nearly do.
    """
    varying = [column for column, own in enumerate(evidence.functions) if own.size]
    ordered = {c for c in varying if evidence.functions[c].shape[1] > 1 and evidence.scored[c]}
    observations = evidence.observations.effective_size
    if not ordered or not 2 <= len(varying) < observations:
        return set()
    scores = np.array([evidence.functions[column][evidence.completed[column], 0] for column in varying])
    correlations = scores * (evidence.counts / evidence.counts.sum()) @ scores.T
    precision = np.linalg.inv(correlations + np.eye(len(varying)) / observations)
    statistics = observations * precision**2 / np.outer(precision.diagonal(), precision.diagonal())
    level = evidence.level(error_rate, 2, max_order=2, kept=len(varying))
    least = NullDistribution.chi_squared(1).quantile(screening_level(level))
    pairs = ((varying[a], varying[b]) for a, b in np.argwhere(np.triu(statistics > least, 1)).tolist())
    return {pair for pair in pairs if ordered.intersection(pair)}
