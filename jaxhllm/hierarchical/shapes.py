"""What makes problems of one shape share a compiled program, whatever their rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from jaxhllm._util.compiling import round_length
from jaxhllm.factors.layout import Layout
from jaxhllm.hierarchical.design import Design
from jaxhllm.losses.rows import Rows

# Rows are padded to at most this many times the distinct ones, or to the second number.
_MOST_PADDING, _FEW_ROWS = 2, 1024


@dataclass(frozen=True, eq=False)
class Structure:
    """What compiled code holds fixed. Two are equal if only their rows differ, so that they share a program."""

    design: Design
    layout: Layout

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        design, encoding = self.design, self.design.encoding
        return (
            encoding.variables,
            encoding.basis,
            encoding.columns.tobytes(),
            self.layout.terms,
            self.layout.size,
            design.constraints.cells,
            design.data.padded_length,
            design.penalty,
            design.options.solver,
            repr(design.options),
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and self._key == other._key)

    def __hash__(self) -> int:
        return hash((self.design.encoding.variables.sizes, len(self.layout.terms)))


def padded_by_shape(design: Design) -> Design:
    data = design.data
    if data.devices.mesh is not None:
        return design
    length = length_by_shape(data.rows, len(data.places), design.encoding.basis.sizes)
    return replace(design, data=replace(data, padded_length=length))


def length_by_shape(rows: Rows, table_rows: int, sizes: tuple[int, ...]) -> int:
    """Room for as many distinct rows as a table of this shape can have, unless that is far more than it has."""
    distinct, most = len(rows.counts), table_rows
    if rows.covariates is None:
        most = min(most, prod(size + rows.has_gaps for size in sizes))
    # Halving from the top gives tables of one shape the same few lengths.
    while most > max(_MOST_PADDING * distinct, _FEW_ROWS):
        most = -(-most // 2)
    return round_length(most)
