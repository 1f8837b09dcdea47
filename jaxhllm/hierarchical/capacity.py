"""Lengths to pad a growing working set to, so that a whole path compiles its solver once or twice."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np

from jaxhllm._util.compiling import round_length
from jaxhllm.factors.layout import Layout
from jaxhllm.factors.terms import Term, sum_of_products
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.limits import all_cells, useful_size
from jaxhllm.hierarchical.problem import Problem
from jaxhllm.losses.base import NodewiseLoss
from jaxhllm.losses.chunks import SHORT_TABLE

# An outgrown capacity is multiplied by this, but gains no more spare entries than the second number.
_GROWTH, _MOST_SPARE = 3, 2**21
# The first capacity in params lies between these.
_FEWEST_PARAMS, _MOST_PARAMS = 2**9, 2**17
# Padding to the usual number costs a path about as much as one more compilation would.
_USUAL_PARAMS = 2**14
# Useful fits have at most about this many params for each observation, or else little more than all pairs.
_PARAMS_PER_OBSERVATION = 4
# A param costs the solver about as much as this many cells of the table cost the loss.
_CELLS_PER_PARAM = 64
# And as much as this many multiplications in a matrix product.
_PRODUCTS_PER_PARAM = 1024
# These axes depend on the table alone.
_TABLE_AXES = ("levels", "width", "features", "tile_height", "mains")
# All columns are padded alike while their log-odds then take at most this many multiplications.
_CHEAP_LOG_ODDS = 2**22
# A fit with features pads its rows to at least this many.
FEW_ROWS = 256


def capacity_of_rows(design: Design, rows: int) -> int:
    """The length that a fit pads its rows to. Short tables get one of two, unless the kernel pays for padding."""
    skips_padding = design.encoding.covariates is None and design.data.devices.mesh is None
    if (
        rows > SHORT_TABLE
        or not skips_padding
        or (design.uses_states and isinstance(design.loss, NodewiseLoss))
    ):
        return design.data.devices.padded_length(max(rows, FEW_ROWS) if design.encoding.covariates else rows)
    return SHORT_TABLE if rows > SHORT_TABLE // 4 else SHORT_TABLE // 4


@dataclass(frozen=True, eq=False)
class Capacity:
    """The padded length of every axis of a `Problem`. When one is outgrown, all grow."""

    design: Design
    lengths: Mapping[str, int]

    @classmethod
    def first(cls, design: Design) -> Self:
        """A guess at what a path will need. A wrong one costs time, and never changes the optimum."""
        encoding, basis, variables = design.encoding, design.encoding.basis, len(design.encoding.columns)
        one_weight = encoding.parameterization == "ising"
        pair_size = 1 if one_weight else max(basis.channels * (basis.width / max(variables, 1)) ** 2, 1)
        pairs = basis.channels * sum_of_products(basis.widths, 2)[2]
        if basis.is_standardized:
            # A working set holds candidates that do not enter, so it needs about twice the active weights.
            higher = 2 * useful_size(design) * (design.max_order > 2)
            # A default fit lets in most pairs, unless they are very many.
            weights = min(pairs, _MOST_PARAMS / (1 + 3 / pair_size)) + higher
        else:
            # A membership of a term in a group costs the solver about as much as a param, so they share the budget.
            weights = higher = 0.75 * _affordable_params(design, pairs) / (1 + 1 / pair_size)
        params = _rounded(max(min(weights, all_cells(design)) + sum(basis.sizes), _FEWEST_PARAMS))
        counts = sum_of_products([1] * variables, max(design.max_order, 2))
        # The other lengths are the shares of the params that paths on real tables have needed.
        memberships = params // (1 if pair_size < 3 else 2 if pair_size < 12 else 4)
        lengths = {
            "params": params + basis.tallied,
            "entries": params * (basis.channels if one_weight else 1)
            + (not basis.is_standardized) * np.count_nonzero(basis.values),
            "coefficients": params + _power_of_two(max(basis.features, params / 16)),
            "centring": params * (2.5 if encoding.parameterization == "full" else 4),
            "terms": min(
                max(memberships / 4, min(memberships, counts[2] + memberships / 8)), sum(counts[2:])
            ),
            "memberships": min(memberships, sum(count * 2**order for order, count in enumerate(counts[:12]))),
            "contexts": _power_of_two(512 + 1.5 * min(higher, params)) if basis.is_standardized else params,
            "pair_matrix": 2 if basis.is_standardized and pairs <= _MOST_PARAMS else 1,
            "depth": max(min(4, design.max_order), 2),
        }
        lengths |= _table_lengths(design)
        lengths["mains"] = min(lengths["mains"], params)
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

    def holds(self, terms: Iterable[Term]) -> bool:
        """Whether these terms are likely to fit with no new compilation."""
        layout = self.design.layout(terms)
        needs = {
            "terms": len(layout.terms),
            "memberships": len(layout.array.inclusions[0]),
            "entries": len(layout.entries.source),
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


def _affordable_params(design: Design, pairs: float) -> float:
    """As many as a useful fit can have, as far as padding to them costs little beside the loss."""
    encoding, basis, rows = design.encoding, design.encoding.basis, design.data.padded_length
    useful = max(_PARAMS_PER_OBSERVATION * design.data.observations, 2 * pairs)
    params = min(useful, max(_USUAL_PARAMS, rows * basis.features / _CELLS_PER_PARAM))
    if encoding.covariates is not None and design.uses_states:
        # Each row sums over all states.
        params = max(params, rows * basis.grid_cells / _PRODUCTS_PER_PARAM)
    return min(params, _MOST_PARAMS) / encoding.copies


def _table_lengths(design: Design) -> dict[str, int]:
    """A small table's columns are padded to round sizes, so that tables with other levels share its programs."""
    basis = design.encoding.basis
    lengths: dict[str, int] = dict.fromkeys(_TABLE_AXES, 1)
    if not basis.is_standardized or design.tally:
        return lengths
    levels, width = _power_of_two(max(basis.sizes)), _power_of_two(basis.widths.max())
    lengths["mains"] = _power_of_two(len(basis.sizes) * levels)
    if len(basis.sizes) * levels * width * design.data.padded_length > _CHEAP_LOG_ODDS:
        return lengths | {"mains": 1}
    features = _power_of_two(max(basis.features, len(basis.sizes) * min(width, 4)))
    return lengths | {"levels": levels, "width": width, "features": features, "tile_height": min(width, 4)}


def _rounded(params: float) -> int:
    """Sharing a program is worth some padding only while the solver's steps are quick."""
    return _power_of_two(params) if params <= _USUAL_PARAMS / 2 else round_length(ceil(params))


def _power_of_two(least: float) -> int:
    return 1 << (ceil(least) - 1).bit_length()
