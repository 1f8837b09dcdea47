"""Terms and their lattice. A term is a sorted tuple of two or more variable positions."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

import numpy as np
from jaxtyping import Int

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


def all_terms(variables: int, max_order: int) -> list[Term]:
    return [term for order in range(2, max_order + 1) for term in combinations(range(variables), order)]


def inclusions(
    terms: Sequence[Term],
) -> tuple[Int[np.ndarray, " inclusions"], Int[np.ndarray, " inclusions"]]:
    """The positions of the inner and outer term wherever one lies in another or is it, sorted by the outer."""
    position = {term: index for index, term in enumerate(terms)}
    inner = np.array([position.get(sub_term, -1) for term in terms for sub_term in sub_terms(term)], np.int64)
    outer = np.repeat(np.arange(len(terms)), [2 ** len(term) - len(term) - 1 for term in terms])
    return inner[inner >= 0], outer[inner >= 0]


def as_array(terms: Sequence[Term], fill: int) -> Int[np.ndarray, "terms order"]:
    """One row per term, filled up to the highest order."""
    depth = max(map(len, terms), default=2)
    return np.array([term + (fill,) * (depth - len(term)) for term in terms], np.int64).reshape(-1, depth)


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
