"""Which pairs differ most between groups, where the pairs are too many for one regression to test them all."""

from collections.abc import Set

import numpy as np
from jaxtyping import Float

from jaxhllm.data.variables import MISSING
from jaxhllm.factors.terms import Term
from jaxhllm.statistics.term_tests import Evidence

# Each column is represented by this many of its functions at most.
_MOST_FUNCTIONS = 4


def most_different_pairs(evidence: Evidence, pairs: Set[Term], group: int, count: int) -> list[Term]:
    """So many of these pairs, by how far the correlations of their columns' residuals differ between the groups.

    A pair with opposite signs in two groups is in no model of the groups together, but shows in its residuals.
    """
    from scipy.special import chdtrc

    if not pairs:
        return []
    listed = sorted(pairs)
    columns, places = np.unique(listed, return_inverse=True)
    widths = np.array([min(evidence.functions[column].shape[1], _MOST_FUNCTIONS) for column in columns])
    residuals = np.vstack([_residuals(evidence, column) for column in columns.tolist()])
    labels, sums, squares = np.unique(evidence.completed[group]), 0.0, 0.0
    for label in labels:
        inside = evidence.completed[group] == label
        counts, own = evidence.counts[inside], residuals[:, inside]
        own = (own - np.average(own, axis=1, weights=counts)[:, None]) * np.sqrt(counts)
        own /= np.linalg.norm(own, axis=1, keepdims=True).clip(1e-9)
        correlations = own @ own.T
        sums, squares = sums + counts.sum() * correlations, squares + counts.sum() * correlations**2
    starts, (first, second) = np.cumsum(widths) - widths, places.reshape(-1, 2).T
    scatter = np.asarray(squares - sums**2 / evidence.counts.sum())
    statistics = np.add.reduceat(np.add.reduceat(scatter, starts, axis=0), starts, axis=1)[first, second]
    p_values = chdtrc((len(labels) - 1) * widths[first] * widths[second], statistics.clip(0))
    return [listed[place] for place in np.lexsort((-statistics, p_values))[:count]]


def _residuals(evidence: Evidence, column: int) -> Float[np.ndarray, "functions copies"]:
    """The column's functions less what the model expects from the rest of the row, or zero in a gap."""
    from scipy.special import softmax

    model, codes = evidence.model, evidence.completed
    functions = evidence.functions[column][:, :_MOST_FUNCTIONS]
    expected = softmax(model.energies(column, codes, model.terms_of[column]), axis=1) @ functions
    return (functions[codes[column]] - expected).T * (evidence.codes[column, evidence.source] != MISSING)
