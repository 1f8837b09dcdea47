"""The functions of each column in which its terms are tested, with the most telling first."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from numbers import Real

import numpy as np
from jaxtyping import Float

from jaxhllm.data.ordering import Order, smoothed_frequencies
from jaxhllm.data.variables import Variables
from jaxhllm.factors.standardized import Standardized
from jaxhllm.factors.terms import Term

type Functions = Float[np.ndarray, "levels width"]

# A full table of levels that have an order begins with polynomials up to this degree.
_DEGREE = 4


def has_scores(variables: Variables, column: int) -> bool:
    """Whether a trend can be tested. Numbers as labels may have no order, but then the test only lacks power."""
    numbers = all(isinstance(level, Real) for level in variables.levels[column])
    return variables.kind(column) != "nominal" or numbers


def functions_of(
    variables: Variables, column: int, shares: Float[np.ndarray, " levels"], basis: Functions
) -> Functions:
    """Uncorrelated functions with a variance of one. They span the model's basis, or if it has none all tables."""
    if np.count_nonzero(shares) < 2:
        return np.zeros((len(shares), 0))
    if not 0 < basis.shape[1] < len(basis) - 1:
        frequencies = smoothed_frequencies(shares)
        basis = Standardized.nominal(frequencies).matrix[0, :, 1:]
        if variables.kind(column) != "nominal":
            basis = np.hstack(
                [Order.of(variables, column, frequencies).polynomials(frequencies, _DEGREE), basis]
            )
        elif has_scores(variables, column):
            ranks = np.argsort(np.argsort(np.array(variables.levels[column]))).astype(float)
            basis = np.hstack([Order(ranks, ranks < 0).polynomials(frequencies, _DEGREE), basis])
    found = 1.0 * (shares > 0)[:, None]
    for function in basis.T * (shares > 0):
        rest = function - found @ ((shares * function) @ found)
        rest -= found @ ((shares * rest) @ found)
        if (variance := shares @ rest**2) > 1e-10 * (shares @ function**2):
            found = np.column_stack([found, rest / np.sqrt(variance)])
    return found[:, 1:]


def narrowed(
    functions: Sequence[Functions], terms: Mapping[int, list[Term]], budget: float, spared: Collection[int]
) -> list[Functions]:
    """The first functions of each column, so that no column's `terms` have more parameters than the budget."""
    widths, crowded = [own.shape[1] for own in functions], list(terms.values())
    for most in range(max(widths) - 1, 0, -1):
        crowded = [own for own in crowded if sum(prod(widths[c] for c in term) for term in own) > budget]
        for column in {column for own in crowded for term in own for column in term}.difference(spared):
            widths[column] = min(widths[column], most)
    return [
        own if width == own.shape[1] else own[:, :width] for own, width in zip(functions, widths, strict=True)
    ]
