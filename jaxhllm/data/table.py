"""The one place that turns what users pass into checked, encoded rows."""

import os
from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxhllm.data.variables import MISSING, Variables, factorize, listed, plain, sorted_labels

# A DataFrame, a 2-D array or SciPy sparse matrix (its columns are named 0, 1, ...) or the path of a CSV file.
TableLike = Any
# The name of a column, or one number for each row.
CountsLike = Any
MissingPolicy = Literal["use", "level", "drop", "refuse"]

MAX_LEVELS = 500
MAX_SPARSE_CELLS = 2**31
# Without a declaration, more distinct numbers than this are taken for measurements.
MAX_WHOLE_NUMBERS = 60
MAX_FRACTIONS = 15
# Among fewer labels than this, it says nothing that most occur once.
_FEWEST_IDENTIFIERS = 12
_COUNT_NAMES = ("count", "counts", "freq", "frequency", "n")


@dataclass(frozen=True, eq=False)
class Dataset:
    """Encoded rows, each with the number of observations that it stands for."""

    variables: Variables
    codes: Int[np.ndarray, "rows variables"]
    counts: Float[np.ndarray, " rows"]
    incomplete: float = 0.0
    """How many observations had missing cells."""
    features: Float[np.ndarray, "rows covariates"] | None = None
    usable: Bool[np.ndarray, " rows"] | bool = True
    """False for a row with no count that could not be encoded, and holds another row's codes."""


def read_table(
    table: TableLike,
    counts: CountsLike = None,
    variables: Variables | None = None,
    *,
    missing: MissingPolicy = "use",
) -> Dataset:
    """Encode a table. Its levels are found from its rows, unless `variables` gives them."""
    frame, weights = split_counts(*_frame_and_counts(table, counts, variables))
    if variables is None and counts is None and (name := likely_counts(frame)) is not None:
        raise ValueError(
            f"Column {name!r} seems to hold counts. Pass counts={name!r}, or make it a pandas Categorical "
            "if it is a variable."
        )
    if not weights.any():
        cause = "has no rows" if len(frame) == 0 else "has only counts of zero"
        raise ValueError(f"The table {cause}. Pass at least one observation.")
    gaps = frame.isna() if variables is None else frame.isna().loc[:, frame.columns.isin(variables.names)]
    incomplete = gaps.any(axis=1).to_numpy() & (weights > 0)
    count = float(weights[incomplete].sum())
    if count and (missing == "refuse" or (missing == "drop" and count == weights.sum())):
        columns = listed(gaps.columns[gaps.loc[incomplete].any()])
        raise ValueError(
            f"{count:g} of the {weights.sum():g} observations have missing values, in column(s) {columns}. "
            "Use missing='use' or missing='level'."
        )
    weights = weights * ~incomplete if missing == "drop" else weights
    observed = frame if weights.all() else frame.loc[weights > 0]
    variables = variables or _find_variables(observed, max(len(observed), weights.sum()), missing)
    usable = weights > 0
    if observed is not frame:
        # A row with no count is as good as absent, so one with an unknown label becomes a copy of another.
        known = [
            frame.iloc[:, place].isin(levels)
            for place, levels in zip(variables.places_in(frame.columns), variables.levels, strict=True)
            if place is not None
        ]
        usable |= np.all(known, axis=0)
        frame = frame.iloc[np.where(usable, np.arange(len(frame)), np.argmax(weights > 0))]
    return Dataset(variables, variables.encode(frame), weights, count, usable=usable)


def _frame_and_counts(
    table: TableLike, counts: CountsLike, variables: Variables | None
) -> tuple[pd.DataFrame, CountsLike]:
    frame = as_frame(table, variables)
    if counts is None and variables is not None:
        # Held-out rows may come as a table of counts, whose count column is none of the variables.
        name = likely_counts(frame)
        return frame, None if name in variables.names else name
    if counts is not None and np.ndim(counts) == 1:
        # Only a DataFrame has an index to match. A count column that is passed by value is no variable.
        counts = counts if isinstance(table, pd.DataFrame) else np.asarray(counts)
        for name in frame.columns:
            named = str(name).lower() in _COUNT_NAMES or name == getattr(counts, "name", None)
            if named and np.array_equal(frame[name], counts):
                return frame, name
    return frame, counts


def with_features(dataset: Dataset, features: Any) -> Dataset:
    """The rows with numeric features to condition on, matched by position."""
    try:
        values = np.asarray(features, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The features must be numbers ({error}). Encode categorical ones first.") from error
    if values.ndim != 2 or len(values) != len(dataset.counts) or values.shape[1] == 0:
        raise ValueError(
            f"The features have shape {values.shape}. Give a row of them for each of the {len(dataset.counts)} rows."
        )
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(
            f"Feature {column} of row {row} is {values[row, column]}. Fill it in, or drop the row."
        )
    return replace(dataset, features=values)


def as_frame(table: TableLike, known: Variables | None = None) -> pd.DataFrame:
    """A DataFrame with distinct column names. A file's cells are read as the `known` levels that they spell."""
    if isinstance(table, str | os.PathLike):
        from jaxhllm.data.csv_file import read_csv

        table = read_csv(
            table, levels=None if known is None else dict(zip(known.names, known.levels, strict=True))
        )
    elif not isinstance(table, pd.DataFrame):
        table = _densified(table) if hasattr(table, "tocsc") else table
        array = np.asarray(table, dtype=None if hasattr(table, "dtype") else object)
        if array.ndim != 2:
            raise ValueError(
                f"The table must be a DataFrame, a 2-D array or the path of a CSV file, but got a "
                f"{type(table).__name__} with shape {array.shape}. Give one row per observation."
            )
        table = pd.DataFrame(array, copy=False)
    if table.columns.has_duplicates:
        repeated = table.columns[table.columns.duplicated()].unique()
        raise ValueError(f"More than one column is named {listed(repeated)}. Give each its own name.")
    return table


def _densified(matrix: Any) -> np.ndarray:
    """A sparse matrix with its zeros written out, in one byte a cell where its values allow."""
    if prod(matrix.shape) > MAX_SPARSE_CELLS:
        raise ValueError(
            f"The sparse matrix has shape {matrix.shape}, and the limit is {MAX_SPARSE_CELLS:,} cells, zeros "
            "included. Drop its rarest columns, or take a sample of its rows."
        )
    # Converting adds up entries that are given twice.
    matrix = matrix.tocsr()
    small = matrix.dtype != bool and np.isin(matrix.data, np.arange(-128, 128)).all()
    return (matrix.astype(np.int8) if small else matrix).toarray(order="F")


def require_complete(codes: Int[np.ndarray, "rows variables"], variables: Variables) -> None:
    incomplete = np.flatnonzero(codes.min(axis=0, initial=0) == MISSING)
    if len(incomplete):
        raise ValueError(
            f"Column(s) {listed(variables.named(incomplete))} have missing values. Drop those rows with "
            "table.dropna(), or make the gaps a level with table.fillna('missing')."
        )


def likely_counts(frame: pd.DataFrame) -> Hashable:
    """The column that makes this a table of counts, or None. Its cells must not be taken for observations."""
    for name in frame.columns:
        if str(name).lower() in _COUNT_NAMES and frame[name].dtype.kind in "iuf" and frame.shape[1] > 1:
            # Of columns lettered a, b, c and so on, one is n by chance.
            plausible = str(name).lower() != "n" or frame[name].max() >= 10
            varied = frame[name].max() >= 20 and frame[name].nunique() > len(frame) / 4
            if varied or (plausible and not frame.drop(columns=name).duplicated().any()):
                return name
    return None


def split_counts(frame: pd.DataFrame, counts: CountsLike) -> tuple[pd.DataFrame, Float[np.ndarray, " rows"]]:
    if counts is None:
        return frame, np.ones(len(frame))
    source = "counts"
    if np.ndim(counts) == 0:
        if counts not in frame.columns:
            raise ValueError(
                f"counts={counts!r} is not a column (columns: {listed(frame.columns)}). "
                "Name a column, or pass one number for each row."
            )
        frame, counts, source = frame.drop(columns=counts), frame[counts], f"The counts in column {counts!r}"
    elif isinstance(counts, pd.Series) and not counts.index.equals(frame.index):
        counts = _aligned(counts, frame.index)
    try:
        weights = pd.Series(np.asarray(counts)).astype("Float64").to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source} must be one number for each row ({error}).") from error
    if len(weights) != len(frame):
        raise ValueError(f"counts has {len(weights)} numbers for {len(frame)} rows. Give one for each row.")
    bad = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(bad):
        raise ValueError(
            f"{source} must be finite and not negative, but row {plain(frame.index[bad[0]])!r} has "
            f"{weights[bad[0]]}. Correct or drop that row."
        )
    return frame, weights


def _aligned(counts: pd.Series, index: pd.Index) -> pd.Series:
    if not (counts.index.is_unique and index.isin(counts.index).all()):
        raise ValueError(
            "counts is a Series whose index does not match the table's. Give it the table's index, "
            "or pass counts.to_numpy() to match by position."
        )
    return counts.reindex(index)


def _find_variables(frame: pd.DataFrame, observations: float, missing: MissingPolicy) -> Variables:
    if frame.shape[1] == 0:
        raise ValueError("The table has no columns. Pass at least one categorical column.")
    levels = tuple(
        _find_levels(column, name, observations) + ((None,) if missing == "level" and column.hasnans else ())
        for name, column in frame.items()
    )
    return Variables(tuple(name.item() if isinstance(name, np.generic) else name for name in frame), levels)


def _find_levels(column: pd.Series, name: Hashable, observations: float) -> tuple[Hashable, ...]:
    distinct = column.nunique() if column.dtype != object else len(factorize(column, name)[1])
    if distinct == 0:
        raise ValueError(f"Column {name!r} has only missing values. Drop it.")
    observations *= column.count() / len(column)
    if distinct >= _FEWEST_IDENTIFIERS and distinct > observations / 2:
        raise ValueError(
            f"Column {name!r} has {distinct} distinct values in {observations:.0f} rows, so it looks like an "
            "ID or a continuous measurement. Drop it, or bin it into a few levels."
        )
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    size = len(column.cat.categories) if declared else distinct
    if size > MAX_LEVELS:
        raise ValueError(
            f"Column {name!r} has {size} levels, and the limit is {MAX_LEVELS}. Drop it if it is an ID, "
            "bin it if it is continuous, or merge its rare levels."
        )
    if declared:
        return tuple(plain(label) for label in column.cat.categories)
    labels = sorted_labels(factorize(column, name)[1])
    if all(isinstance(label, int | float) for label in labels):
        whole = all(isinstance(label, int) for label in labels)
        if size > (MAX_WHOLE_NUMBERS if whole else MAX_FRACTIONS):
            raise ValueError(
                f"Column {name!r} has {size} distinct numbers, so it looks continuous. Bin it into a few "
                "levels, or declare it with .astype('category') if each number is a level."
            )
    return tuple(labels)
