"""The sum-to-zero components of an energy: the one way to split it into terms that needs no convention."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from jaxhllm.factors.tensors import Factors, potentials, unpack_tables
from jaxhllm.factors.terms import Term


def components(factors: Sequence[Factors], sizes: Sequence[int]) -> Iterator[tuple[Term, np.ndarray]]:
    """Each variable's and each active term's table, which sums to zero along every axis."""
    means: dict[Term, np.ndarray] = defaultdict(lambda: np.zeros(()))
    for term, table in unpack_tables(potentials(factors), sizes):
        for order in range(1, len(term) + 1):
            for kept in combinations(range(len(term)), order):
                part = tuple(term[axis] for axis in kept)
                means[part] = means[part] + table.mean(axis=tuple(set(range(len(term))) - set(kept)))
    for term, table in means.items():
        for axis in range(table.ndim):
            table = table - table.mean(axis=axis, keepdims=True)
        yield term, table
