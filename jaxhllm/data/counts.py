"""How many observations each row of a table stands for."""

import re
from collections.abc import Hashable
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxhllm.data.identifiers import without_row_numbers
from jaxhllm.data.variables import FEWEST_IDENTIFIERS, MAX_NOMINAL_NUMBERS, listed, plain

# The name of a column, or one number for each row.
type CountsLike = Any

COUNT_NAMES = ("count", "counts", "freq", "frequency", "n")
# What pandas, polars and Arrow call the sizes of groups. Variables have these names too.
_GROUP_SIZE_NAMES = ("0", "size", "proportion", "len", "count_all")
_TOTAL = re.compile(
    r"\s*(all|overall|((grand|sub|row|col|column)[ _-]?)?(totals?|sums?)|totaal|totale|summe|gesamt|insgesamt):?\s*",
    re.IGNORECASE,
)
# Published tables round their cells, so their totals are off by up to this share.
ROUNDING = 0.01


def is_total(label: Any) -> bool:
    """Whether this is a label that pandas, R or a spreadsheet gives to a total."""
    return isinstance(label, str) and _TOTAL.fullmatch(label) is not None


def is_count_name(name: Hashable) -> bool:
    """Whether people or libraries give this name to counts."""
    return str(name).lower() in (*COUNT_NAMES, *_GROUP_SIZE_NAMES)


def likely_counts(frame: pd.DataFrame) -> Hashable:
    """The column that makes this a table of counts, or None. Its cells must not be taken for observations."""
    for name in named_like_counts(frame):
        word, column = str(name).lower(), frame[name]
        others = without_row_numbers(frame.drop(columns=[name]))
        try:
            sizes, distinct = others.nunique(), not others.duplicated().any()
        except TypeError:
            # What cannot be a label is not the side of a table of counts.
            continue
        usual, cells = word in COUNT_NAMES, prod(sizes.tolist())
        varied = usual and column.max() >= 20 and column.nunique() > len(frame) / 4
        # Of columns lettered a, b, c and so on, one is n by chance.
        plausible = word not in ("n", "0", "size", "len") or column.max() >= 10
        # Rows of many columns are all distinct by chance, unless they fill much of the table of all cells.
        listed_once = plausible and distinct and (usual or cells <= 10 * len(frame))
        if len(sizes) and (varied or listed_once) and (word == "freq" or _label_cells(others, sizes, column)):
            return name
    return None


def named_like_counts(frame: pd.DataFrame) -> list[Hashable]:
    """The columns of numbers, none of them negative, that have a name of counts."""
    return [
        name
        for name in (frame.columns if frame.shape[1] > 1 else ())
        if (str(name).lower() in COUNT_NAMES or (is_count_name(name) and name == frame.columns[-1]))
        and frame[name].dtype.kind in "iuf"
        and frame[name].count()
        and frame[name].min() >= 0
    ]


def is_r_table(frame: pd.DataFrame, counts: Hashable) -> bool:
    """Whether this is what R makes of a contingency table: each cell once, with a whole number under Freq."""
    values = frame[counts].to_numpy(float, na_value=np.nan)
    others = without_row_numbers(frame.drop(columns=[counts]))
    return counts == "Freq" and are_whole(values) and not others.duplicated().any()


def _label_cells(others: pd.DataFrame, sizes: pd.Series, counts: pd.Series) -> bool:
    """Whether the other columns are the sides of a table. If they are measurements, the counts are one more."""
    if len(sizes) == 1 or (counts == 1).mean() > 0.5:
        # Rows of measurements that are counted mostly occur once.
        return True
    if sizes.max() >= FEWEST_IDENTIFIERS and sizes.max() > len(others) / 2:
        return False
    numbers = np.array([dtype.kind in "iufmM" for dtype in others.dtypes])
    return bool((sizes[numbers] <= MAX_NOMINAL_NUMBERS).all()) or prod(sizes.tolist()) <= 100 * len(others)


def split_counts(frame: pd.DataFrame, counts: CountsLike) -> tuple[pd.DataFrame, Float[np.ndarray, " rows"]]:
    """The frame without its column of counts, and each row's checked count."""
    if counts is None:
        return frame, np.ones(len(frame))
    column = row_values(frame, "counts", counts)
    return frame if column.name is None else frame.drop(columns=[column.name]), amounts(column, "counts")


def row_values(frame: pd.DataFrame, option: str, value: Any) -> pd.Series:
    """An option's value for each row. The result has a name only if the option stands for that column."""
    if np.ndim(value) == 0:
        if value not in frame.columns:
            raise ValueError(
                f"{option}={value!r} is not a column (columns: {listed(frame.columns)}). "
                "Name a column, or pass one value for each row."
            )
        return frame[value]
    if isinstance(value, pd.Series) and not value.index.equals(frame.index):
        if not (value.index.is_unique and frame.index.isin(value.index).all()):
            raise ValueError(
                f"{option} is a Series whose index does not match the table's. Give it the table's index, "
                f"or pass {option}.to_numpy() to match by position."
            )
        value = value.reindex(frame.index)
    if np.ndim(value) != 1:
        raise ValueError(f"{option} has shape {np.shape(value)}, but must be one number for each row.")
    if len(value) != len(frame):
        raise ValueError(f"{option} has {len(value)} numbers for {len(frame)} rows. Give one for each row.")
    column, name = pd.Series(np.asanyarray(value), frame.index), getattr(value, "name", None)
    return column.rename(name if name in frame.columns and np.array_equal(frame[name], column) else None)


def amounts(column: pd.Series, option: str) -> Float[np.ndarray, " rows"]:
    """Counts or weights as floats, which must be finite and not negative."""
    source = option if column.name is None else f"The {option} in column {column.name!r}"
    try:
        values = pd.Series(np.asarray(column)).astype("Float64").to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source} must be one number for each row ({error}).") from error
    if bad := np.flatnonzero(~(np.isfinite(values) & (values >= 0))).tolist():
        raise ValueError(
            f"{source} must be finite and not negative, but row {plain(column.index[bad[0]])!r} has "
            f"{values[bad[0]]}. Correct or drop that row."
        )
    return values


def are_whole(counts: Float[np.ndarray, " rows"]) -> bool:
    # Counts that were worked out from shares may be off in their last digits.
    return bool(np.all(np.abs(counts - counts.round()) <= 1e-9 * counts))


def without_totals(
    frame: pd.DataFrame, counts: Float[np.ndarray, " rows"]
) -> tuple[pd.DataFrame, Float[np.ndarray, " rows"]]:
    """Give a count of zero to the rows of a table of counts that are totals of other rows.

    A label such as "All" or "total" may be a level, so its rows are totals only if their counts add up.
    """
    if (counts == 1).all():
        return frame, counts
    labels = {
        name: found
        for name, column in frame.items()
        if column.dtype.kind == "O" and (found := _total_labels(column))
    }
    if not labels:
        return frame, counts
    marked = np.column_stack([frame[name].isin(labels.get(name, ())) for name in frame])
    totals = marked.any(axis=1)
    # A row of totals often has its label in one column and leaves the others empty.
    summed = (marked | frame.isna().to_numpy()) & totals[:, None]
    if not all(_adds_up(frame, counts, summed, over) for over in np.unique(summed[totals], axis=0)):
        return frame, counts
    frame = frame.copy(deep=False)
    for name, found in labels.items():
        if isinstance(frame[name].dtype, pd.CategoricalDtype):
            frame[name] = frame[name].cat.remove_categories(found)
    return frame, np.where(totals, 0.0, counts)


def refuse_last_row_of_totals(frame: pd.DataFrame, counts: Float[np.ndarray, " rows"]) -> None:
    """Refuse a last row that has a label such as "Total", which no other row has, and otherwise only sums."""
    if len(frame) < 3 or frame.shape[1] < 2 or not counts[-1]:
        return
    if all(dtype.kind != "O" for dtype in frame.dtypes):
        return
    last = frame.iloc[-1]
    labelled = [name for name, cell in last.items() if is_total(cell) and (frame[name] == cell).sum() == 1]
    if labelled and all(
        frame[name].dtype.kind in "iuf" and 0 < cell == frame[name].iloc[:-1].sum()
        for name, cell in last.drop(labelled).dropna().items()
    ):
        raise ValueError(
            f"The last row ({listed(last.tolist(), 3)}) looks like totals, not an observation. Drop it, "
            "or rename that level."
        )


def _total_labels(column: pd.Series) -> list[str]:
    try:
        labels = column.dropna().unique()
    except TypeError:
        # Cells that cannot be labels get their message when the column is encoded.
        return []
    # The total of a single level could not be told from a second level with the same counts.
    return [label for label in labels if is_total(label)] if len(labels) > 2 else []


def _adds_up(
    frame: pd.DataFrame,
    counts: Float[np.ndarray, " rows"],
    summed: Bool[np.ndarray, "rows columns"],
    over: Bool[np.ndarray, " columns"],
) -> bool:
    """Whether the rows that claim to be sums over these columns have the counts of the cells they cover."""
    claims, cells = (summed == over).all(axis=1), ~summed.any(axis=1)
    kept = list(frame.columns[~over])
    groups = frame.groupby(kept, dropna=False).ngroup().to_numpy() if kept else np.zeros(len(frame), int)
    sums = np.bincount(groups, counts * cells)
    return np.allclose(counts[claims], sums[groups[claims]], rtol=ROUNDING, atol=0)
