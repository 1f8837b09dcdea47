"""Whether a model that is too large for `find_face` has a maximum, judged from small margins.

If the terms within a few columns have none on those columns' margin, the whole model has none. The smallest
such sets are no terms, although all their subsets are.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, islice
from math import prod

import numpy as np
from jaxtyping import Float

from jaxhllm.factors.terms import Term, faces
from jaxhllm.model.coding import Coding
from jaxhllm.statistics.choices import choices
from jaxhllm.statistics.existence import find_face
from jaxhllm.statistics.sample import Sample

# Margins are counted until they have taken this many rows in all, each as if it had at least the second figure.
_MOST_ROWS, _FEWEST_ROWS = 2**27, 2**11
# Of those with at most so many cells, the emptiest are solved.
_MOST_CELLS, _MOST_SOLVED = 2**10, 128


def margins_without_maximum(
    sample: Sample, coding: Coding
) -> dict[Term, Float[np.ndarray, "parameters directions"]]:
    """For each, the directions that it leaves open. Only the rows that have all its columns count."""
    if coding.ising:
        return {}
    most, filled = _MOST_ROWS // max(len(sample.counts), _FEWEST_ROWS), {}
    for columns in islice(_unfilled_sets(sample, coding), most):
        seen = sample.margin(columns, gaps=False) > 0
        # One empty cell cannot be lowered by itself without the term of all these columns.
        if np.count_nonzero(~seen) > 1 and seen.any():
            filled[columns] = seen
    found = {}
    for columns in sorted(filled, key=lambda columns: filled[columns].mean())[:_MOST_SOLVED]:
        codes = np.argwhere(filled[columns]).T
        margin = Sample(
            sample.variables.subset(columns), codes, np.ones(codes.shape[1]), None, [], (), "exact", {}
        )
        own = margin.coding(combinations(range(len(columns)), len(columns) - 1), "full")
        face = find_face(margin, own, choices(margin, own))
        if face.recessions:
            found[columns] = np.zeros((coding.count, face.undetermined.shape[1]))
            for term, numbers in own.owned.items():
                found[columns][coding.owned[tuple(columns[place] for place in term)]] = face.undetermined[
                    numbers
                ]
    return found


def _unfilled_sets(sample: Sample, coding: Coding) -> Iterator[Term]:
    """Sets of columns that are no term, but whose subsets are all full tables with no impossible cell."""
    barred, sizes = {column for cell in sample.impossible for column in cell}, sample.variables.sizes
    terms = {term for term in coding.numbers if not coding.in_basis(term) and barred.isdisjoint(term)}
    endings = defaultdict(list)
    for term in sorted(term for term in terms if len(term) > 1):
        endings[term[:-1]].append(term[-1])
    for start, ends in endings.items():
        for columns in (start + pair for pair in combinations(ends, 2)):
            small = prod(sizes[column] for column in columns) <= _MOST_CELLS
            if small and columns not in terms and terms.issuperset(faces(columns)):
                yield columns
