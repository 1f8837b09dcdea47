"""Refuse a list of terms that would not fit in memory, before any of it is built."""

from collections.abc import Iterable

import numpy as np

from jaxhllm._util.messages import approximately
from jaxhllm.factors.terms import Term, sum_of_products
from jaxhllm.hierarchical.design import Design

# Each cell takes about half a kilobyte, in index tables and the solver's memory.
MAX_CELLS = 2**23
# More weights above the pairs seldom add to a held-out score: so many for each observation, between these
# bounds, and a few for each column.
_PER_OBSERVATION, _USEFUL_BOUNDS, _PER_COLUMN = 2, (2**8, 2**12), 16


def useful_size(design: Design) -> float:
    """How many weights the terms above pairs get when no lam is given, unless they are clearly needed."""
    by_rows = np.clip(_PER_OBSERVATION * design.data.observations, *_USEFUL_BOUNDS)
    return design.options.effort * float(by_rows + _PER_COLUMN * len(design.encoding.columns))


def all_cells(design: Design) -> float:
    """The cells of all terms up to the highest order allowed."""
    basis = design.encoding.basis
    return basis.channels * sum(sum_of_products(basis.widths + 1.0, design.max_order)[2:])


def check_all_terms(design: Design) -> None:
    cells, columns = design.encoding.copies * all_cells(design), len(design.encoding.columns)
    if cells > MAX_CELLS:
        terms = sum(sum_of_products([1] * columns, design.max_order)[2:])
        raise ValueError(
            f"All terms up to order {design.max_order} on {columns} columns are {approximately(terms)} "
            f"terms with {approximately(cells)} cells, and the limit is {MAX_CELLS:,} cells. Lower max_order, "
            "or use fit with the hierarchical penalty and a positive lam, which lists only the terms it needs."
        )


def check_terms(design: Design, terms: Iterable[Term], remedy: str = "Use fewer or smaller terms.") -> None:
    cells = design.encoding.cells(terms).sum()
    if cells > MAX_CELLS:
        raise ValueError(
            f"The terms have {approximately(cells)} cells, and the limit is {MAX_CELLS:,}. {remedy}"
        )
