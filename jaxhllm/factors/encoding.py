"""How a table's columns become the variables of a fit: their order, and the basis of each."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.data.ordering import Order, smoothed_frequencies
from jaxhllm.data.variables import Variables, listed, sorted_labels
from jaxhllm.factors.basis import Basis, ColumnBasis, Contrasts, Indicators
from jaxhllm.factors.layout import Parameterization
from jaxhllm.factors.standardized import Standardized
from jaxhllm.factors.term_arrays import TermArray
from jaxhllm.factors.terms import Term

# One copy of the matrix of all pairs of features then takes at most 1 GB.
MAX_PAIR_CELLS = 2**27


@dataclass(frozen=True, eq=False)
class Encoding:
    """The columns that vary, in a canonical order, with their bases.

    Columns are sorted by what they hold, so the arithmetic is the same however the table was arranged.
    Terms inside a learner count positions in this order.
    """

    variables: Variables
    """All columns, in the table's order."""
    columns: Int[np.ndarray, " varying"]
    """The position in the table of each column that varies."""
    basis: Basis
    parameterization: Parameterization
    covariates: int | None = None
    """For a conditional model, the number of numeric features."""
    copies: int = 1
    """How many copies each weight has: where terms depend on the covariates, one for each and an intercept."""

    @classmethod
    def of(
        cls,
        variables: Variables,
        level_counts: Float[np.ndarray, "variables levels"],
        parameterization: Parameterization,
        tally: Hashable = None,
        degrees: Mapping[int, int] | None = None,
        *,
        by_shape: bool = False,
    ) -> Self:
        """With `by_shape` the order depends on the sizes alone, so that tables of one shape share all programs.

        `degrees` is for the standardized basis. Columns that it does not list are taken as nominal.
        """
        sizes, names = variables.sizes, variables.names
        columns = [column for column, size in enumerate(sizes) if size > 1]
        if not by_shape:
            columns.sort(key=lambda column: (*level_counts[column], repr(names[column])))
        columns.sort(key=lambda column: -sizes[column])
        if parameterization == "standardized":
            bases = [_standardized(variables, c, level_counts[c], (degrees or {}).get(c)) for c in columns]
        else:
            bases = _fixed_bases(variables, columns, parameterization)
        basis = Basis(
            tuple(bases),
            None if tally is None else _tally_levels(variables, columns, tally),
        )
        if basis.features * basis.width > MAX_PAIR_CELLS:
            raise ValueError(
                f"The pairs of these {len(columns):,} columns, with {sum(basis.sizes):,} levels in all, have "
                f"{basis.features * basis.width:,} cells, and the limit is {MAX_PAIR_CELLS:,}. "
                "Use fewer columns, or merge rare levels."
            )
        return cls(variables, np.array(columns, np.int64), basis, parameterization)

    def in_table(self, term: Term) -> Term:
        """A term as positions in the user's table."""
        return tuple(sorted(self.columns[list(term)].tolist()))

    def find(self, names: Iterable[Hashable]) -> Term:
        """A term from its columns' names. Constant columns are left out of it."""
        return tuple(np.flatnonzero(np.isin(self.columns, find_columns(self.variables, names))).tolist())

    def term_array(self, terms: Iterable[Term] | TermArray) -> TermArray:
        return terms if isinstance(terms, TermArray) else TermArray.of(terms, len(self.columns))

    def degrees_of_freedom(self, terms: Iterable[Term] | TermArray) -> Int[np.ndarray, " terms"]:
        """The free parameters that each term adds to its sub-terms. For Ising tables it is a bound."""
        basis, variables = self.basis, self.term_array(terms).variables
        if not basis.is_ising:
            return np.append(basis.widths, 1)[variables].prod(axis=1)
        contrasts = np.append(np.array(basis.sizes) - 1, 1)[variables].prod(axis=1)
        labels = basis.shared_channels(variables).sum(axis=1)
        return np.minimum(labels, 1 if self.parameterization == "ising" else contrasts)

    def cells(self, terms: Iterable[Term]) -> Float[np.ndarray, " terms"]:
        """A bound on the number of weights in each term together with its sub-terms."""
        lengths = np.append(self.basis.widths + 1.0, 1)[self.term_array(terms).variables]
        return self.copies * self.basis.channels * lengths.prod(axis=1)


def find_columns(variables: Variables, term: Any) -> list[int]:
    """The positions in the table of the columns that a user's term names."""
    if isinstance(term, str) or not isinstance(term, Iterable):
        raise ValueError(
            f"The term {term!r} must be a tuple of column names. Pass a list such as [('a', 'b')]."
        )
    positions = [variables.position(name) for name in term]
    if len(set(positions)) < len(positions):
        raise ValueError(f"The term {term!r} names a column twice. Name each once.")
    return positions


def _standardized(
    variables: Variables, column: int, counts: Float[np.ndarray, " levels"], degree: int | None
) -> Standardized:
    frequencies = smoothed_frequencies(counts[: variables.sizes[column]])
    if degree is None:
        return Standardized.nominal(frequencies)
    return Standardized.ordered(Order.of(variables, column, frequencies), frequencies, degree)


def _fixed_bases(
    variables: Variables, columns: Sequence[int], parameterization: Parameterization
) -> tuple[ColumnBasis, ...]:
    """The bases that depend on the levels alone."""
    if "ising" not in parameterization:
        return tuple(Contrasts(variables.sizes[column]) for column in columns)
    uses: Counter[Hashable] = Counter(label for levels in variables.levels for label in levels)
    for column in sorted(columns):
        if len(columns) > 1 and all(uses[label] == 1 for label in variables.levels[column]):
            raise ValueError(
                f"Column {variables.names[column]!r} shares none of its labels "
                f"({listed(variables.levels[column])}) with another column, so "
                f"parameterization={parameterization!r} gives it no terms. "
                "Use parameterization='full', or recode the columns to common labels."
            )
    labels = sorted_labels({label for column in columns for label in variables.levels[column]})
    channel = {label: number for number, label in enumerate(labels)}
    return tuple(
        Indicators(tuple(channel[label] for label in variables.levels[column]), len(labels))
        for column in columns
    )


def _tally_levels(variables: Variables, columns: Sequence[int], label: Hashable) -> tuple[int, ...]:
    """The code of the label in each of these columns, or -1 where a column lacks it."""
    codes = [variables.find_code(column, label) for column in columns]
    if sum(code is not None for code in codes) < 2:
        raise ValueError(
            f"tally={label!r} counts the columns that have this label, but fewer than two that vary have it "
            f"(column {variables.names[0]!r} has {listed(variables.levels[0])}). Pass a label that they share."
        )
    return tuple(-1 if code is None else code for code in codes)
