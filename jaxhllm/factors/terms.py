"""Terms and their lattice. A term is a sorted tuple of two or more variable positions."""

from collections.abc import Iterable, Iterator
from itertools import combinations

import numpy as np

Term = tuple[int, ...]


def in_order(terms: Iterable[Term]) -> list[Term]:
    """By order, then by the positions of the variables."""
    return sorted(terms, key=lambda term: (len(term), term))


def sub_terms(term: Term) -> Iterator[Term]:
    """The term and all the terms inside it, lowest order first.

    >>> list(sub_terms((0, 1, 2)))
    [(0, 1), (0, 2), (1, 2), (0, 1, 2)]
    """
    for order in range(2, len(term) + 1):
        yield from combinations(term, order)


def faces(term: Term) -> Iterator[Term]:
    """The subsets with one variable fewer."""
    return combinations(term, len(term) - 1)


def closure(terms: Iterable[Term]) -> set[Term]:
    """The smallest hierarchical set that holds these terms."""
    closed: set[Term] = set()
    for term in sorted(terms, key=len, reverse=True):
        if term not in closed:
            closed.update(sub_terms(term))
    return closed


def highest(terms: Iterable[Term]) -> list[Term]:
    """The terms of a hierarchical set that lie in no other, in order."""
    terms = set(terms)
    return in_order(terms - {face for term in terms for face in faces(term)})


def all_terms(variables: int, max_order: int) -> list[Term]:
    return [term for order in range(2, max_order + 1) for term in combinations(range(variables), order)]


def sum_of_products(values: Iterable[float], most: int) -> list[float]:
    """For each order up to `most`, the sum over all subsets of that order of the product of their values.

    With ones this counts terms, and with level counts their cells, without listing any.

    >>> sum_of_products([2, 2, 3], 2)
    [1.0, 7.0, 16.0]
    """
    sums = np.zeros(most + 1)
    sums[0] = 1
    with np.errstate(over="ignore"):
        for value in values:
            sums[1:] += value * sums[:-1]
    return sums.tolist()
