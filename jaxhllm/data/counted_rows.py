"""A table's rows and their counts, wherever the table keeps them. docs/reference/tables.md states the rules."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxhllm.data.columns import COUNTS
from jaxhllm.data.counts import (
    COUNT_NAMES,
    CountsLike,
    is_count_name,
    is_r_table,
    likely_counts,
    named_like_counts,
    refuse_last_row_of_totals,
    split_counts,
    without_totals,
)
from jaxhllm.data.cross_tables import labelled_counts
from jaxhllm.data.declarations import Declarations
from jaxhllm.data.frames import TableLike, as_frame
from jaxhllm.data.variables import Variables


class CountedRows(NamedTuple):
    frame: pd.DataFrame
    counts: Float[np.ndarray, " rows"]
    guessed: Hashable
    """The column that was taken for the counts unasked, or None."""
    doubtful: list[Hashable]
    """The columns that were taken for variables unasked, although they have a name of counts."""


def read_rows(
    table: TableLike, counts: CountsLike, known: Variables | None, declarations: Declarations
) -> CountedRows:
    """The columns of labels and each row's count. There is at least one column, and one observation."""
    frame = as_frame(table, known)
    declared = declarations.names(list(frame.columns))
    guessed = _unnamed_counts(frame, declared, known) if counts is None else None
    counts = counts if guessed is None else guessed
    # A column of numbers that is declared a variable is not a column of a cross-table's cells.
    is_rows = any(frame[name].dtype.kind in "iuf" for name in declared if name != frame.columns[0])
    frame, amounts = _rows_and_counts(table, frame, counts, known, is_rows)
    if not amounts.any():
        cause = "has no rows" if len(frame) == 0 else "has only counts of zero"
        raise ValueError(f"The table {cause}. Pass at least one observation.")
    if frame.shape[1] == 0:
        raise ValueError("The table has no columns. Pass at least one.")
    named = named_like_counts(frame) if counts is None else []
    doubtful = [name for name in named if name not in declared and str(name).lower() in COUNT_NAMES]
    return CountedRows(frame, amounts, guessed, doubtful)


def _unnamed_counts(frame: pd.DataFrame, declared: list[Hashable], known: Variables | None) -> Hashable:
    """The column of counts where `counts=` names none, or None. Where that is in doubt it raises."""
    if known is not None:
        # Held-out rows may come as a table of counts, whose count column is none of the variables.
        taken = [name for name, reason in known.ignored.items() if reason == COUNTS and name in frame.columns]
        name = taken[0] if taken else likely_counts(frame)
        return name if taken or (name not in known.names and name not in known.ignored) else None
    name = likely_counts(frame.drop(columns=[name for name in declared if is_count_name(name)]))
    if name is None or is_r_table(frame, name):
        return name
    raise ValueError(
        f"Column {name!r} seems to hold counts. Pass counts={name!r}, or name it in numeric= or nominal= if it "
        "is a variable."
    )


def _rows_and_counts(
    table: TableLike, frame: pd.DataFrame, counts: CountsLike, known: Variables | None, is_rows: bool
) -> tuple[pd.DataFrame, Float[np.ndarray, " rows"]]:
    """`frame` is the table as it came."""
    if np.ndim(counts) == 1:
        # Only a DataFrame has an index to match.
        counts = counts if isinstance(table, pd.DataFrame) else np.asanyarray(counts)
        counts = column_that_holds(frame, counts)
    if (
        isinstance(table, pd.Series)
        and not is_count_name(frame.columns[0])
        and (table.index.nlevels == 1 or table.index.has_duplicates)
    ):
        raise ValueError(
            f"The Series {table.name!r} may be a column of labels, or counts of its index. Pass "
            "series.to_frame() for the first, or series.rename('count') for the second."
        )
    only_counts = np.ndim(counts) == 0 and list(frame.columns) == [counts] and None not in frame.index.names
    if only_counts or isinstance(table, pd.Series):
        frame, counts = frame.set_axis(["count"], axis=1), None
    if counts is None and not is_rows and (cells := labelled_counts(frame, known)) is not None:
        frame, counts = as_frame(cells.index.to_frame(index=False)), cells.to_numpy()
    frame, weights = split_counts(frame, counts)
    frame, weights = without_totals(frame, weights)
    refuse_last_row_of_totals(frame, weights)
    return frame, weights


def column_that_holds(frame: pd.DataFrame, counts: Any) -> CountsLike:
    """The name of the column that these counts were taken from, which is then no variable; else the counts."""
    for name in frame.columns:
        named = str(name).lower() in COUNT_NAMES or name == getattr(counts, "name", None)
        if named and np.array_equal(frame[name], counts):
            return name
    return counts
