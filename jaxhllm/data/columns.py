"""The variables of a table that is read for the first time."""

from collections.abc import Hashable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm._util.messages import warn
from jaxhllm.data.counts import are_whole
from jaxhllm.data.declarations import Declarations
from jaxhllm.data.identifiers import is_row_names
from jaxhllm.data.kinds import Reading, Tally, nominal, read_column
from jaxhllm.data.variables import MANY_LEVELS, Variables, distinct_labels, plain

ASKED, COUNTS = "named in ignore=", "the counts of the rows"


class Column(NamedTuple):
    name: Hashable
    dtype: Any
    cells: Int[np.ndarray, " rows"]
    """Each cell's place among the labels, or -1 where it is missing."""
    labels: Any

    @classmethod
    def of(cls, name: Hashable, column: pd.Series) -> Column:
        name = name.item() if isinstance(name, np.generic) else name
        return cls(name, column.dtype, *distinct_labels(column, name))

    def totals(self, amounts: Float[np.ndarray, " rows"] | None) -> Float[np.ndarray, " labels"]:
        """The sum of the rows' amounts for each label."""
        return np.bincount(self.cells + 1, amounts, len(self.labels) + 1)[1:]


class Readings(NamedTuple):
    """What was made of a table's columns. The first two lists have only those that are kept."""

    columns: list[Column]
    readings: list[Reading]
    as_codes: dict[int, Reading]
    """By position among those, what each column that may hold codes would be if it does."""
    observations: Float[np.ndarray, " rows"]
    """How many each row stands for."""
    ignored: dict[Hashable, str]

    def variables(self, gaps: Sequence[bool]) -> Variables:
        """`gaps` says which columns have a level for their missing cells."""
        named = {column.name: reading for column, reading in zip(self.columns, self.readings, strict=True)}
        return Variables(
            tuple(named),
            tuple(found.levels + (None,) * gap for found, gap in zip(self.readings, gaps, strict=True)),
            kinds=tuple(found.kind for found in self.readings),
            dtypes={name: found.dtype for name, found in named.items()},
            bins={name: found.bins for name, found in named.items() if found.bins is not None},
            rare={name: found.rare for name, found in named.items() if found.rare is not None},
            ignored=self.ignored,
        )


def read_columns(
    frame: pd.DataFrame,
    counts: Float[np.ndarray, " rows"],
    weights: Float[np.ndarray, " rows"] | None,
    declarations: Declarations,
    *,
    is_array: bool,
    few_bins: bool,
    skipped: Mapping[Hashable, str],
) -> Readings:
    """Read each column but the `skipped` from the rows that have a count. One error has every column's fault."""
    keywords, orders = declarations.by_column(list(frame.columns))
    columns, ignored, faults = {}, {}, []
    for place, (name, column) in enumerate(frame.items()):
        if keywords.get(place) == "ignore" or name in skipped:
            ignored[plain(name)] = skipped.get(name, ASKED)
            continue
        try:
            columns[place] = Column.of(name, column)
        except ValueError as error:
            faults += [str(error)] if place in keywords else []
            ignored[plain(name)] = "lists or other values that cannot be labels"
    observations = _observations(counts, [len(column.labels) for column in columns.values()])
    masses = counts if weights is None else counts * weights
    tallies = {place: _tally(column, masses, observations) for place, column in columns.items()}
    if is_array and all(tally.fits_as_codes for tally in tallies.values()):
        keywords = dict.fromkeys(tallies, "nominal") | keywords

    found = Readings([], [], {}, observations, ignored)
    for place, tally in tallies.items():
        try:
            reading = read_column(tally, keywords.get(place), orders.get(place), few_bins=few_bins)
        except ValueError as error:
            faults.append(str(error))
            continue
        if isinstance(reading, str):
            ignored[tally.name] = reading
            continue
        found.columns.append(columns[place])
        found.readings.append(reading)
        if reading.may_be_codes:
            found.as_codes[len(found.columns) - 1] = nominal(tally)
    if faults:
        raise ValueError("\n".join(faults))
    if not found.columns:
        raise ValueError(
            f"No column is left to model: {_with_reasons(ignored)}. Name those to keep in nominal= or numeric=."
        )
    return found._replace(
        ignored={name: ignored[name] for name in map(plain, frame.columns) if name in ignored}
    )


def are_codes(frame: pd.DataFrame) -> bool:
    """Whether an array with these columns would be read as integer codes."""
    ones = np.ones(len(frame))
    return all(_tally(Column.of(name, column), ones, ones).fits_as_codes for name, column in frame.items())


def reasons_to_ignore(frame: pd.DataFrame, declarations: Declarations) -> dict[Hashable, str]:
    """Why `read_columns` would leave each column out, without the work of binning the floats."""
    keywords, ones, ignored = declarations.by_column(list(frame.columns))[0], np.ones(len(frame)), {}
    for place, (name, column) in enumerate(frame.items()):
        if keywords.get(place) == "ignore":
            ignored[name] = ASKED
        elif place not in keywords and (column.dtype.kind != "f" or is_row_names(name) or not column.count()):
            reading = read_column(_tally(Column.of(name, column), ones, ones), None, few_bins=True)
            ignored |= {name: reading} if isinstance(reading, str) else {}
    return ignored


def warn_of_guesses(ignored: Mapping[Hashable, str], like_counts: Sequence[Hashable]) -> None:
    """One warning for the columns that were left out unasked, and for variables that have a name of counts."""
    notes = [
        f"Took {name!r} as the counts of the rows. If it is a variable, name it in numeric=."
        for name, reason in ignored.items()
        if reason == COUNTS
    ]
    if unasked := {name: reason for name, reason in ignored.items() if reason not in (ASKED, COUNTS)}:
        notes.append(
            f"Left out {_with_reasons(unasked)}. To keep a column, name it in nominal= or numeric=. To leave it "
            "out without this warning, name it in ignore=."
        )
    notes += [
        f"Took {name!r} as a variable. If it says how often each row occurs, pass counts={name!r}."
        for name in like_counts
    ]
    if notes:
        warn(" ".join(notes), UserWarning)


def _with_reasons(ignored: Mapping[Hashable, str]) -> str:
    return ", ".join(f"{name!r} ({reason})" for name, reason in ignored.items())


def _observations(counts: Float[np.ndarray, " rows"], sizes: Sequence[int]) -> Float[np.ndarray, " rows"]:
    """How many observations each row is. Fractional counts are weights, unless the rows list most cells."""
    if are_whole(counts):
        return counts.round()
    rows = np.count_nonzero(counts)
    are_cells = 2 * len(counts) >= prod(sizes) and max(sizes, default=0) <= max(MANY_LEVELS, len(counts) / 2)
    return counts * max(rows / counts.sum(), 1) if are_cells else np.sign(counts)


def _tally(
    column: Column, masses: Float[np.ndarray, " rows"], observations: Float[np.ndarray, " rows"]
) -> Tally:
    weights = column.totals(masses)
    seen = slice(None) if weights.all() else weights > 0
    rows = int(np.count_nonzero((column.cells >= 0) & (masses > 0)))
    in_turn = observations.max() > 1 and _comes_in_turn(column.cells, len(column.labels))
    return Tally(
        column.name,
        column.dtype,
        column.labels[seen],
        weights[seen],
        column.totals(observations)[seen],
        rows,
        in_turn,
    )


def _comes_in_turn(cells: Int[np.ndarray, " rows"], labels: int) -> bool:
    """Whether these are the cells of one side of a complete table of several columns."""
    run = max(int(np.argmax(cells > 0)), 1)
    return len(cells) > labels > 0 and np.array_equal(cells, np.arange(len(cells)) // run % labels)
