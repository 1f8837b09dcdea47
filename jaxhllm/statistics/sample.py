"""A table as the statistics see it: distinct rows, and only the levels that have rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from math import prod
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxhllm.data.observations import Observations
from jaxhllm.data.variables import MISSING, Variables
from jaxhllm.factors.components import Component
from jaxhllm.factors.constraints import Cell
from jaxhllm.factors.tensors import Factors, pack_bases, pack_tables
from jaxhllm.factors.terms import Term
from jaxhllm.hierarchical.design import Design
from jaxhllm.model.coding import Bases, Coding, orthonormal, seen_levels


@dataclass(frozen=True, eq=False)
class Sample:
    """All columns, in the table's order. Codes count only the levels that have rows."""

    variables: Variables
    codes: Int[np.ndarray, "variables rows"]
    counts: Float[np.ndarray, " rows"]
    survey: Observations | None
    impossible: list[Cell]
    unseen: tuple[tuple[int, int], ...]
    """The column and the table's code of each level that was left out."""
    loss: str
    bases: Bases
    """Orthonormal, and summing to zero over the levels."""

    @classmethod
    def of(cls, design: Design, survey: Observations | None = None) -> Self:
        """`survey` is the sampling design of the design's distinct rows, if they have one."""
        counts = np.asarray(design.data.rows.counts)
        codes = np.zeros((len(design.encoding.variables), np.count_nonzero(counts)), np.int16)
        codes[design.encoding.columns] = np.asarray(design.data.rows.codes)[:, counts > 0]
        unseen = tuple(
            (column, code)
            for column, size in enumerate(design.encoding.variables.sizes)
            for code in np.flatnonzero(np.bincount(codes[column] + 1, minlength=size + 1)[1:] == 0).tolist()
        )
        variables, seen = seen_levels(design.encoding.variables, unseen)
        for column in {column for column, _ in unseen}:
            codes[column] = np.where(
                codes[column] == MISSING, MISSING, seen[column].searchsorted(codes[column])
            )
        declared = (
            list(zip(columns, levels, strict=True))
            for batch in design.constraints.impossible
            for columns, levels in zip(batch.variables.tolist(), batch.levels.tolist(), strict=True)
        )
        impossible = [
            {column: int(seen[column].searchsorted(code)) for column, code in cell}
            for cell in declared
            if set(cell).isdisjoint(unseen)
        ]
        survey = survey and survey.without_empty_rows()
        bases = _bases(design, seen)
        return cls(variables, codes, counts[counts > 0], survey, impossible, unseen, design.loss.name, bases)

    def coding(self, terms: Iterable[Term], parameterization: str) -> Coding:
        return Coding.of(self.variables, terms, parameterization, self.bases)

    @property
    def observations(self) -> Observations:
        return self.survey or Observations.of_counts(self.counts)

    def fingerprint(self) -> str:
        """A digest of the rows, their design and the impossible cells. It ignores the order of rows and columns."""
        labels = [
            pd.util.hash_array(np.array([repr((name, level)) for level in levels] + [repr(name)], object))
            for name, levels in zip(self.variables.names, self.variables.levels, strict=True)
        ]
        hashed_cells = [hashes[codes] for hashes, codes in zip(labels, self.codes, strict=True)]
        rows = pd.util.hash_array(np.asarray(np.sum(hashed_cells, axis=0)))
        cells = sorted(
            sum(int(labels[column][code]) for column, code in cell.items()) for cell in self.impossible
        )
        # Single precision forgives the rounding of weights that were given on another scale.
        parts = [np.sort(rows + self.counts.astype(np.float32).view(np.uint32))]
        if self.survey:
            for groups in (self.survey.unit, self.survey.stratum):
                totals = np.zeros(groups.max() + 1, np.uint64)
                np.add.at(totals, groups, rows[self.survey.row] * self.survey.number.astype(np.uint64))
                parts.append(np.sort(totals))
        return sha256(np.concatenate(parts).tobytes() + repr(cells).encode()).hexdigest()[:16]

    @property
    def complete(self) -> bool:
        return bool(self.codes.min() != MISSING)

    def possible(self, codes: Sequence[np.ndarray] | np.ndarray) -> Bool[np.ndarray, " ..."]:
        """Whether states avoid every impossible cell. The columns' codes are broadcast together."""
        possible = np.array(True)
        for cell in self.impossible:
            inside = np.array(True)
            for column, code in cell.items():
                inside = inside & (codes[column] == code)
            possible = possible & ~inside
        return possible

    def margin(self, term: Term, *, gaps: bool = True) -> Float[np.ndarray, "*levels"]:
        """For each cell of a term, the observations that are in it and, with `gaps`, those that could be."""
        shape = [self.variables.sizes[column] + 1 for column in term]
        cells = np.ravel_multi_index(tuple(self.codes[list(term)] + 1), shape)
        table = np.bincount(cells, self.counts, prod(shape)).reshape(shape)
        for _ in term:
            table = np.moveaxis(table[1:] + gaps * table[:1], 0, -1)
        return table

    def describe(self, cell: Cell) -> str:
        names, levels = self.variables.names, self.variables.levels
        return repr({names[column]: levels[column][code] for column, code in cell.items()})

    def factors(
        self, tables: Mapping[Term, Component], variables: Variables, pseudo_count: float
    ) -> tuple[Factors, ...]:
        """Tables over the levels with rows, widened to all the levels of `variables`.

        A level with no rows interacts as its column's commonest level does, and its main effect gives it
        the pseudo-count. The model of the other levels stays as it is.
        """
        tables, seen = dict(tables), seen_levels(variables, self.unseen)[1]
        for column in sorted({column for column, _ in self.unseen}):
            counts = self.margin((column,))
            # A table's value on an impossible cell is arbitrary, and must not be copied.
            counts[[cell[column] for cell in self.impossible if column in cell]] = 0
            sources = np.full(variables.sizes[column], len(counts))
            sources[seen[column]] = np.arange(len(counts))
            for term in [term for term in tables if column in term]:
                (table, matrices), axis = tables[term], term.index(column)
                if matrices is not None:
                    widened = np.vstack([matrices[axis], matrices[axis][counts.argmax()]])[sources]
                    tables[term] = Component(table, [*matrices[:axis], widened, *matrices[axis + 1 :]])
                    continue
                copy = table.take([counts.argmax()], axis) if counts.any() else table.min(axis, keepdims=True)
                if len(term) == 1:
                    copy = copy + np.log(pseudo_count / (counts.max() or self.counts.sum()))
                tables[term] = Component(np.concatenate([table, copy], axis).take(sources, axis))
        smooth = {term: part for term, part in tables.items() if part.matrices and part.weights.size}
        bases = {
            column: matrix
            for term, part in smooth.items()
            for column, matrix in zip(term, part.matrices or (), strict=True)
        }
        return (
            *pack_tables((term, part.table()) for term, part in tables.items() if term not in smooth),
            *pack_bases(((term, part.weights) for term, part in smooth.items()), bases),
        )


def _bases(design: Design, seen: Sequence[Int[np.ndarray, " levels"]]) -> Bases:
    """The design's bases at the levels with rows, for the columns in which they are narrower than a full table."""
    basis, bases = design.encoding.basis, {}
    for column, matrix in zip(design.encoding.columns.tolist(), basis.matrices, strict=True):
        if not basis.is_ising and matrix.shape[2] < matrix.shape[1]:
            functions = orthonormal(
                matrix[0, seen[column], 1:], np.full(len(seen[column]), 1 / len(seen[column]))
            )
            if functions.shape[1] < len(functions) - 1:
                bases[column] = functions
    return bases


@dataclass(frozen=True, eq=False)
class FittedSample:
    """A sample with the tables of log-potentials that were fitted to it."""

    sample: Sample
    tables: Mapping[Term, Component]

    def tables_for(self, variables: Variables) -> dict[Term, Component]:
        """The tables for the same columns and levels in the order of `variables`."""
        fitted, tables = self.sample.variables, {}
        places = [variables.position(name) for name in fitted.names]
        codes = [
            [levels.index(level) for level in variables.levels[place]]
            for levels, place in zip(fitted.levels, places, strict=True)
        ]
        for term, table in self.tables.items():
            moved = [places[column] for column in term]
            recoded = table.select([np.array(codes[column]) for column in term])
            tables[tuple(sorted(moved))] = recoded.transpose(np.argsort(moved).tolist())
        return tables


def all_states(sizes: Sequence[int]) -> Int[np.ndarray, "variables states"]:
    """Every joint state, with the last column changing fastest."""
    states = np.empty((len(sizes), prod(sizes)), np.int16)
    for column, size in enumerate(sizes):
        states[column].reshape(prod(sizes[:column]), size, -1)[...] = np.arange(size)[:, None]
    return states


def margin_of(
    codes: Int[np.ndarray, "order rows"],
    counts: Float[np.ndarray, " rows"],
    sizes: Sequence[int] | None = None,
) -> Float[np.ndarray, " *levels"]:
    """The table of counts of the rows that have all these columns. Without `sizes`, it ends at the last codes."""
    shape = (codes.max(axis=1).clip(0) + 1).tolist() if sizes is None else list(sizes)
    complete = codes.min(axis=0) != MISSING
    return np.bincount(state_numbers(codes.clip(0), shape), counts * complete, prod(shape)).reshape(shape)


def state_numbers(codes: Int[np.ndarray, "variables rows"], sizes: Sequence[int]) -> Int[np.ndarray, " rows"]:
    """Each row's place in `all_states`."""
    return np.array([prod(sizes[column + 1 :]) for column in range(len(sizes))], np.int64) @ codes


def energies(
    tables: Iterable[tuple[Term, Component]], codes: Sequence[np.ndarray] | np.ndarray
) -> Float[np.ndarray, " ..."]:
    """The sum of the tables at these states. The columns' codes are broadcast together."""
    zeros = np.zeros(np.broadcast_shapes(*(column.shape for column in codes)))
    return sum((table.at([codes[column] for column in term]) for term, table in tables), zeros)
