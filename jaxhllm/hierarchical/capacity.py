"""Lengths to pad a growing working set to, so that a whole path compiles its solver once or twice."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np

from jaxhllm.factors.layout import Layout
from jaxhllm.factors.terms import Term, sum_of_products
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.limits import all_cells
from jaxhllm.hierarchical.problem import Problem

# An outgrown capacity is multiplied by this, but gains no more spare entries than the second number.
_GROWTH, _MOST_SPARE = 3, 2**21
# The first capacity in params: for a table of few rows, for most tables, and for the largest.
# Padding to the usual number costs a path about as much as one more compilation would.
_FEWEST_PARAMS, _USUAL_PARAMS, _MOST_PARAMS = 2**13, 2**14, 2**17
# A table has few rows up to this many, since useful fits have at most about four params for each.
_FEW_ROWS = _FEWEST_PARAMS // 4
# A param costs the solver about as much as this many cells of the table cost the loss.
_CELLS_PER_PARAM = 64
# These axes depend on the table alone.
_TABLE_AXES = ("levels", "width", "features", "tile_height", "mains")


@dataclass(frozen=True, eq=False)
class Capacity:
    """The padded length of every axis of a `Problem`. When one is outgrown, all grow."""

    design: Design
    lengths: Mapping[str, int]

    @classmethod
    def first(cls, design: Design) -> Self:
        """A guess at what a path will need. A wrong one costs time, and never changes the optimum."""
        encoding, basis, variables = design.encoding, design.encoding.basis, len(design.encoding.columns)
        usual = _FEWEST_PARAMS if _has_few_rows(design) else _USUAL_PARAMS
        budget = min(max(usual, design.data.padded_length * basis.features / _CELLS_PER_PARAM), _MOST_PARAMS)
        budget = max(budget / encoding.copies, 256)
        one_weight = encoding.parameterization == "ising"
        pair_size = 1 if one_weight else max(basis.channels * (basis.width / max(variables, 1)) ** 2, 1)
        # A membership of a term in a group costs the solver about as much as a param, so they share the budget.
        params = min(budget / (1 + 1 / pair_size), all_cells(design))
        memberships = min(max(params / pair_size, budget / 8), all_cells(design))
        counts = sum_of_products([1] * variables, max(design.max_order, 2))
        lengths = {
            "params": params + sum(basis.sizes) + basis.tallied,
            "entries": params * (basis.channels if one_weight else 1) + np.count_nonzero(basis.values),
            "coefficients": params + basis.features + sum(basis.sizes),
            "centring": params * (2.5 if encoding.parameterization == "full" else 4),
            "terms": min(max(memberships / 4, min(memberships, counts[2])), sum(counts[2:])),
            "memberships": memberships,
            "slabs": params / 512,
            "pair_matrix": 1,
            "depth": max(min(4, design.max_order), 2),
        }
        lengths |= dict.fromkeys(_TABLE_AXES, 1)
        return cls(design, {axis: max(int(length), 1) for axis, length in lengths.items()})

    @classmethod
    def just_for(cls, design: Design, terms: Iterable[Term], spare: float = 0) -> Self:
        """What these terms need, and a `spare` share on top."""
        lengths = dict(cls.first(design).lengths)

        def padding(axis: str, length: int) -> int:
            fixed = axis in ("depth", "pair_matrix", *_TABLE_AXES)
            lengths[axis] = max(length if fixed else ceil((1 + spare) * length), 1)
            return lengths[axis]

        Problem.padded(design, design.layout(terms), padding)
        return cls(design, lengths)

    def shrunk_to(self, terms: Sequence[Term]) -> Capacity:
        """For many more solves of these terms. On few rows, only a capacity that is already compiled pays."""
        if _has_few_rows(self.design):
            first = Capacity.first(self.design)
            return first if first.holds(terms) else self
        return min(
            Capacity.just_for(self.design, terms), self, key=lambda capacity: capacity.lengths["params"]
        )

    def holds(self, terms: Iterable[Term]) -> bool:
        """Whether these terms are likely to fit with no new compilation."""
        layout = self.design.layout(terms)
        needs = {
            "terms": len(layout.terms),
            "memberships": len(layout.array.inclusions[0]),
            "entries": len(layout.weight_entries.source) + np.count_nonzero(layout.basis.values),
            "depth": layout.orders.max(initial=2) * (not self.design.uses_states),
        }
        return all(length <= self.lengths[axis] for axis, length in needs.items())

    def problem(self, layout: Layout) -> tuple[Capacity, Problem]:
        """The padded problem of a layout, after this capacity or a larger one that holds it."""
        needs: dict[str, int] = {}

        def padding(axis: str, length: int) -> int:
            if axis not in _TABLE_AXES:
                needs[axis] = length
            return max(length, self.lengths[axis])

        problem = Problem.padded(self.design, layout, padding)
        if all(length <= self.lengths[axis] for axis, length in needs.items()):
            return self, problem
        grown = {axis: max(self.lengths[axis], self._grown(axis, length)) for axis, length in needs.items()}
        return replace(self, lengths={**self.lengths, **grown}).problem(layout)

    def _grown(self, axis: str, length: int) -> int:
        if axis == "depth":
            return max(min(length + 1, self.design.max_order), length)
        return length if axis == "pair_matrix" else min(_GROWTH * length, length + _MOST_SPARE)


def _has_few_rows(design: Design) -> bool:
    return max(design.data.observations, design.data.padded_length) <= _FEW_ROWS
