"""Edges between columns of ordered levels that a lasso on whole tables misses."""

from collections.abc import Sequence

import numpy as np

from jaxhllm.data.table import Dataset
from jaxhllm.factors.tensors import Factors
from jaxhllm.factors.terms import Term
from jaxhllm.statistics.backward import eliminate
from jaxhllm.statistics.column_functions import has_scores
from jaxhllm.statistics.distributions import NullDistribution
from jaxhllm.statistics.error_rates import ErrorRate
from jaxhllm.statistics.term_tests import Evidence

# A pair is tested if its partial correlation has a p-value below this many times what its test must reach.
_SCREENING = 30


def has_trends(dataset: Dataset) -> bool:
    """Whether some column has over two levels in an order, so that a trend is less than a table."""
    variables = dataset.variables
    return any(size > 2 and has_scores(variables, column) for column, size in enumerate(variables.sizes))


def with_trends(
    dataset: Dataset, factors: Sequence[Factors], edges: set[Term], error_rate: ErrorRate, seed: int
) -> set[Term]:
    """A model's edges, with the pairs that pass a test beside them. Both count positions in the table.

    The extended BIC charges an edge between two six-point items for 25 parameters, where one would nearly do.
    Partial correlations of the scores propose such edges, and the tests of `goal="structure"` decide.
    """
    evidence = Evidence.of_dataset(dataset, factors, seed)
    varying = [column for column, own in enumerate(evidence.functions) if own.size]
    scores = np.array([evidence.functions[column][evidence.completed[column], 0] for column in varying])
    observations = evidence.observations.effective_size
    if len(varying) < 2 or observations <= len(varying):
        return edges
    correlations = scores * (evidence.counts / evidence.counts.sum()) @ scores.T
    precision = np.linalg.inv(correlations + np.eye(len(varying)) / observations)
    statistics = observations * precision**2 / np.outer(precision.diagonal(), precision.diagonal())
    level = evidence.level(error_rate, 2, max_order=2, kept=len(varying))
    least = NullDistribution.chi_squared(1).quantile(min(_SCREENING * level, 0.2))
    ordered = {c for c in varying if evidence.functions[c].shape[1] > 1 and evidence.scored[c]}
    pairs = ((varying[a], varying[b]) for a, b in np.argwhere(np.triu(statistics > least, 1)).tolist())
    proposed = {pair for pair in pairs if ordered.intersection(pair)} - edges
    return eliminate(evidence, edges | proposed, edges, error_rate, 2) if proposed else edges
