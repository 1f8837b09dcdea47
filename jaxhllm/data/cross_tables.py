"""Tables whose labels are on their axes and whose cells are counts. docs/reference/tables.md states the rules."""

import os
import re
from collections.abc import Hashable
from math import prod

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxhllm.data.counts import ROUNDING, is_count_name, is_total
from jaxhllm.data.frames import TableLike, as_frame
from jaxhllm.data.identifiers import is_measure_name, is_row_names, without_row_numbers
from jaxhllm.data.variables import FEWEST_IDENTIFIERS, MANY_LEVELS, MAX_LEVELS, Variables

# Rating scales end here, so larger numbers are more likely counts than answers.
_HIGHEST_ANSWER = 10
# Over this many rows, small counts would include zeros and twos, which rating scales and yes/no answers lack.
_MANY_ROWS = 30
# More variables than this down the side would give more rows than a cross-table may have.
_MOST_LABEL_COLUMNS = 9
# A cross-table has a row for at least one in so many combinations of the labels down its side.
_SPARSEST = 20
_RESPONDENTS = re.compile(
    r"(.*[ _.])?id|person|subject|respondent|participant|patient|student|user|case|rater|name", re.IGNORECASE
)


def cross_table(table: TableLike, across: Hashable = None) -> pd.Series:
    """Read a table as a cross-table: its cells are counts, and its rows and columns are levels.

    `fit` recognises a `pd.crosstab` unaided. Use this where that is in doubt, as in a saved file.

    Args:
        table: A data frame, a 2-D array or the path of a file. The levels that run down are in its index,
            or else in its leading columns. Rows and columns of totals are left out, and empty cells count zero.
        across: The name of the variable whose levels head the columns, if the table lacks it.

    Returns:
        The counts, indexed by the levels of all variables. Every learner takes this as its table.

    >>> saved = pd.DataFrame({"sex": ["f", "m"], "yes": [30, 10], "no": [10, 30], "Total": [40, 40]})
    >>> cross_table(saved, across="smoker").to_dict()
    {('f', 'yes'): 30, ('f', 'no'): 10, ('m', 'yes'): 10, ('m', 'no'): 30}
    """
    if isinstance(table, str | os.PathLike):
        from jaxhllm.data.files import read_file

        table = read_file(table, row_names=True, cross_table=True)
    frame = _without_numbering(as_frame(table))
    numbered = isinstance(frame.columns, pd.RangeIndex)
    cells = frame if numbered or _has_labels(frame.index) else _indexed_by_leading_columns(frame)
    if _numbers(cells) is None:
        raise ValueError(
            "The cells of a cross-table must be counts, with the labels in its index or its leading columns. "
            "Remove any other text, and any negative number."
        )
    if cells.index.has_duplicates:
        raise ValueError(
            f"More than one row of the cross-table is labelled {cells.index[cells.index.duplicated()][0]!r}. "
            "Put all its labels in the index with table.set_index([...]), or add up those rows."
        )
    return _stacked(cells, across)


def labelled_counts(frame: pd.DataFrame, known: Variables | None = None) -> pd.Series | None:
    """The counts if this frame is a cross-table, and None if it holds rows. Where that is in doubt it raises.

    With the `known` variables of a model, the names alone decide.
    """
    named = None not in frame.index.names
    if named and frame.shape[1] == 1 and is_count_name(frame.columns[0]):
        return _stacked(frame, None).droplevel(-1) if _numbers(frame) is not None else None
    both_named = named and None not in frame.columns.names
    if known is not None:
        on_axes = both_named and None not in known.places_in([*frame.index.names, *frame.columns.names])
        return cross_table(frame) if on_axes else None
    whole_frame, frame = frame, _without_numbering(frame)
    if not 2 <= len(frame) <= MAX_LEVELS + 1 or _numbers(frame.iloc[:, -2:]) is None:
        return None
    labelled = _has_labels(frame.index) or isinstance(frame.columns, pd.RangeIndex)
    try:
        cells = frame if labelled else _indexed_by_leading_columns(frame)
        values = _numbers(cells) if cells.index.is_unique else None
    except NotImplementedError, TypeError:
        # What cannot be an index, such as a column of lists, is not the side of a cross-table.
        return None
    # A single column beside several labels is what groupby(...).count() gives.
    if values is None or (values.shape[1] < 2 and not (named and frame.index.nlevels > 1)):
        return None
    # Rows of answers may have a column of sums, but only a cross-table has a row of them.
    if values.shape[1] > 1 and len(_without_totals(cells)) < len(cells):
        return _stacked(cells, None)

    few_rows, small = len(values) < FEWEST_IDENTIFIERS, values.max() <= _HIGHEST_ANSWER
    whole = not (values % 1).any()
    # Answers repeat down a column, and counts seldom do.
    varied = not small and np.mean([len(set(column)) for column in values.T]) > len(values) / 2
    if both_named:
        respondents = _RESPONDENTS.fullmatch(str(frame.index.names[0])) or (
            frame.index.dtype.kind in "iuf" and len(frame) > MANY_LEVELS
        )
        if whole and not respondents and (few_rows or varied):
            return _stacked(cells, None)
        scale = small and len(values) >= _MANY_ROWS and (values.max() <= 1 or not frame.eq(0).any(axis=None))
        doubtful = not (scale or (respondents and not (few_rows and varied)))
    else:
        levels = map(cells.index.get_level_values, range(cells.index.nlevels))
        by_text = any(level.dtype.kind == "O" for level in levels) and values.max() > 1
        doubtful = whole and ((varied and (few_rows or by_text)) or (few_rows and by_text))
        numbered = frame is not whole_frame
        doubtful = doubtful and (labelled or _has_sides(cells.index, numbered)) and not _has_measures(cells)
    if doubtful:
        raise ValueError(
            "This may be a cross-table of counts, or a table with a row for each observation. If its cells are "
            "counts, pass hllm.cross_table(table, across='name of the variable along the top'), or --cross-table "
            "NAME on the command line. If not, pass counts=[1] * len(table), or --counts ''."
        )
    return None


def _without_numbering(frame: pd.DataFrame) -> pd.DataFrame:
    """A first column of row numbers is not the side of a cross-table."""
    first = frame.iloc[:, :1]
    numbered = frame.shape[1] > 2 and is_row_names(frame.columns[0]) and without_row_numbers(first).empty
    return frame.iloc[:, 1:] if numbered and first.iloc[0, 0] in (0, 1) else frame


def _has_sides(labels: pd.Index, numbered: bool) -> bool:
    """Whether leading columns label the rows as a cross-table's do: crossed with each other, and numbers in order."""
    levels = [labels.get_level_values(level) for level in range(labels.nlevels)]
    if len(levels) > 1:
        sizes = [level.nunique() for level in levels]
        return max(sizes) < len(labels) and prod(sizes) <= _SPARSEST * len(labels)
    return labels.dtype.kind == "O" or (
        not numbered and (labels.is_monotonic_increasing or labels.is_monotonic_decreasing)
    )


def _has_measures(cells: pd.DataFrame) -> bool:
    """Whether some column cannot be the counts of a level: it is named like a measurement, or it counts up by one."""
    return any(
        (len(str(name)) > 1 and is_measure_name(name))
        or (len(column) > 4 and (column.diff().iloc[1:] == 1).all())
        for name, column in cells.items()
    )


def _has_labels(index: pd.Index) -> bool:
    return None not in index.names or index.dtype.kind == "O"


def _indexed_by_leading_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """A saved cross-table has its labels in its first column, and in any columns of text that follow.

    Where those repeat, columns of numbers are labels too, if with them most combinations occur and none twice.
    """
    leading = 1 + np.cumprod([dtype.kind not in "iuf" for dtype in frame.dtypes.iloc[1:]]).sum(dtype=int)
    for width in range(leading, min(_MOST_LABEL_COLUMNS + 1, frame.shape[1] - 1)):
        labels = frame.iloc[:, :width]
        if prod(labels.nunique()) >= 2 * len(frame):
            break
        if not labels.duplicated().any():
            leading = width
            break
    return frame.set_index(list(frame.columns[:leading]))


def _numbers(cells: pd.DataFrame) -> Float[np.ndarray, "rows columns"] | None:
    """The cells, with zeros where they are empty, or None if they cannot be counts."""
    if cells.empty or any(dtype.kind not in "iuf" for dtype in cells.dtypes):
        return None
    values = cells.to_numpy(float, na_value=0.0)
    return values if (np.isfinite(values) & (values >= 0)).all() else None


def _without_totals(cells: pd.DataFrame) -> pd.DataFrame:
    """Leave out the rows and columns that are labelled as totals and add up.

    Any label will do if it ends both axes and both sums are exact, as with pandas' `margins_name`.
    """
    kept, values = [], cells.to_numpy(float, na_value=0.0)
    down, across = (labels.get_level_values(0)[-1] for labels in cells.axes)
    if (
        min(values.shape) > 2
        and isinstance(down, str)
        and isinstance(across, str)
        and down == across
        and all(np.allclose(lines[-1], lines[:-1].sum(axis=0), 1e-9, atol=0) for lines in (values, values.T))
    ):
        return cells.iloc[:-1, :-1]
    for labels, lines in zip(cells.axes, (values, values.T), strict=True):
        totals = np.array([is_total(label) for label in labels.get_level_values(0)])
        add_up = totals.sum() == 1 and np.allclose(
            lines[totals], lines[~totals].sum(axis=0), ROUNDING, atol=0
        )
        kept.append(np.flatnonzero(~(totals & add_up)))
    return cells.take(kept[0]).take(kept[1], axis=1)


def _stacked(cells: pd.DataFrame, across: Hashable) -> pd.Series:
    """One count for each cell, with an index that has a named level for each variable."""
    cells = _without_totals(cells)
    labels = [
        _levels(axis, level, saved=None in cells.columns.names, in_order=cells.shape[1] > 1).take(places)
        for axis, places in zip(cells.axes, np.indices(cells.shape).reshape(2, -1), strict=True)
        for level in range(axis.nlevels)
    ]
    names = [*_names(cells.index, "row"), *_names(cells.columns, "column")]
    names[-1] = names[-1] if across is None else across
    index = pd.MultiIndex.from_arrays(labels, names=names)
    return pd.Series(cells.fillna(0).to_numpy().ravel(), index, name="count")


def _names(axis: pd.Index, default: str) -> list[Hashable]:
    numbered = [default] if axis.nlevels == 1 else [f"{default} {level + 1}" for level in range(axis.nlevels)]
    return [fallback if name is None else name for name, fallback in zip(axis.names, numbered, strict=True)]


def _levels(axis: pd.Index, level: int, *, saved: bool, in_order: bool) -> pd.Index:
    """One variable's labels along an axis, with the type and order that totals or saving took from them."""
    labels = axis.get_level_values(level).infer_objects()
    if labels.inferred_type != "string":
        return labels
    if saved and labels.astype(str).str.fullmatch(r"0|-?[1-9]\d{0,14}").all():
        return labels.astype(int)
    # Headings such as low, mid, high are in the order of their levels. A list of counts is sorted by count.
    declared = in_order and axis.nlevels == 1 and not labels.is_monotonic_increasing
    return pd.CategoricalIndex(labels, labels.dropna().unique()) if declared else labels
