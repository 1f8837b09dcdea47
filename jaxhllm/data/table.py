"""The one place that turns what users pass into checked, encoded rows."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxhllm.data.columns import COUNTS, Column, read_columns, warn_of_guesses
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
from jaxhllm.data.declarations import NO_DECLARATIONS, Declarations
from jaxhllm.data.frames import TableLike, as_frame, has_no_names
from jaxhllm.data.matrices import read_matrix
from jaxhllm.data.observations import Observations
from jaxhllm.data.variables import MISSING, Variables, listed

MissingPolicy = Literal["use", "level", "drop", "refuse"]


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
    survey: Observations | None = None
    """The sampling design, if the rows have unequal weights, strata or clusters."""
    scale: float = 1.0
    """What the weights were divided by, to give them a mean of one."""
    possible_codes: Mapping[Hashable, tuple[tuple[Hashable, ...], Int[np.ndarray, " rows"]]] = field(
        default_factory=dict
    )
    """For each undeclared numeric column of few whole numbers, the levels and codes that it would have if nominal."""


def read_table(
    table: TableLike,
    counts: CountsLike = None,
    variables: Variables | None = None,
    *,
    missing: MissingPolicy = "use",
    declarations: Declarations = NO_DECLARATIONS,
    few_bins: bool = False,
    weights: Float[np.ndarray, " rows"] | None = None,
    is_array: bool = False,
) -> Dataset:
    """Check and encode a table. Its kinds and levels are found from its rows, unless `variables` gives them.

    Sampling `weights` only place the bins. `few_bins` suits a learner with a weight for every cell of a term, and
    `is_array` marks a frame that was made from an array. A `Dataset` is returned as it is.
    """
    if isinstance(table, Dataset):
        return table
    frame = as_frame(table, variables)
    declared = declarations.names(list(frame.columns))
    guessed = _unnamed_counts(frame, declared, variables) if counts is None else None
    # A column of numbers that is declared a variable is not a column of a cross-table's cells.
    is_rows = any(frame[name].dtype.kind in "iuf" for name in declared if name != frame.columns[0])
    frame, amounts = _rows_and_counts(
        table, frame, counts if guessed is None else guessed, variables, is_rows
    )
    if not amounts.any():
        cause = "has no rows" if len(frame) == 0 else "has only counts of zero"
        raise ValueError(f"The table {cause}. Pass at least one observation.")
    if frame.shape[1] == 0:
        raise ValueError("The table has no columns. Pass at least one.")
    if variables is not None:
        columns = [Column.of(name, column) for name, column in variables.select(frame).items()]
        return _encoded(variables, columns, *_apply_missing_policy(columns, amounts, missing))

    read = partial(
        read_columns,
        frame,
        weights=weights if weights is not None and len(weights) == len(frame) else None,
        declarations=declarations,
        is_array=is_array or has_no_names(table),
        few_bins=few_bins,
    )
    found = read(amounts, skipped={})
    kept, incomplete = _apply_missing_policy(found.columns, amounts, missing)
    if incomplete and missing == "drop":
        # Gaps in a column that is left out drop no row, and the rows that are dropped add no level.
        found = read(kept, skipped=found.ignored)
    gaps = [missing == "level" and bool(kept[column.cells == MISSING].any()) for column in found.columns]
    if guessed is not None:
        found.ignored[guessed] = COUNTS
    variables = found.variables(gaps)
    # The one-byte integers of a sparse matrix are our own, and would overflow in users' hands.
    variables = replace(variables, dtypes={}) if hasattr(table, "tocsc") else variables
    dataset, possible_codes = _encoded(variables, found.columns, kept, incomplete), {}
    for column, gap in zip(found.columns, gaps, strict=True):
        if column.name in found.as_codes:
            alone = Variables((column.name,), (found.as_codes[column.name] + (None,) * gap,))
            possible_codes[column.name] = alone.levels[0], _encoded(alone, [column], kept, 0.0).codes[:, 0]
    doubtful = named_like_counts(frame) if counts is None and guessed is None else []
    doubtful = [
        name
        for name in doubtful
        if name not in declared and name in variables.bins and str(name).lower() in COUNT_NAMES
    ]
    warn_of_guesses(variables.ignored, doubtful)
    return with_frequencies(replace(dataset, possible_codes=possible_codes))


def as_nominal(dataset: Dataset, names: Collection[Hashable]) -> Dataset:
    """The dataset as `nominal=names` would have read it. The names are among its `possible_codes`."""
    if not names:
        return dataset
    old, codes = dataset.variables, dataset.codes.T.copy()
    levels, kinds = list(old.levels), list(old.kinds)
    for name in names:
        place = old.position(name)
        kinds[place], (levels[place], codes[place]) = "nominal", dataset.possible_codes[name]
    bins = {name: bins for name, bins in old.bins.items() if name not in names}
    variables = replace(old, levels=tuple(levels), kinds=tuple(kinds), bins=bins)
    left = {name: found for name, found in dataset.possible_codes.items() if name not in names}
    return with_frequencies(replace(dataset, variables=variables, codes=codes.T, possible_codes=left))


def with_frequencies(dataset: Dataset) -> Dataset:
    """The dataset, with each level's share of its present counts recorded in its variables."""
    variables, frequencies = dataset.variables, {}
    for name, size, codes in zip(variables.names, variables.sizes, dataset.codes.T, strict=True):
        totals = np.bincount(codes + 1, dataset.counts, size + 1)[1:]
        frequencies[name] = totals / totals.sum() if totals.any() else np.full(size, 1 / size)
    return replace(dataset, variables=replace(variables, frequencies=frequencies))


def with_features(dataset: Dataset, features: Any) -> Dataset:
    """The rows with numeric features to condition on, matched by position."""
    values = read_matrix(features, "features")
    if len(values) != len(dataset.counts):
        raise ValueError(
            f"The features have shape {values.shape}. Give a row of them for each of the {len(dataset.counts)} rows."
        )
    return replace(dataset, features=values)


def require_complete(codes: Int[np.ndarray, "rows variables"], variables: Variables) -> None:
    incomplete = np.flatnonzero(codes.min(axis=0, initial=0) == MISSING)
    if len(incomplete):
        raise ValueError(
            f"Column(s) {listed(variables.named(incomplete))} have missing values. Drop those rows with "
            "table.dropna(), or make the gaps a level with table.fillna('missing')."
        )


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
    """The columns of labels and each row's count, wherever the table keeps its counts. `frame` is the table's."""
    if np.ndim(counts) == 1:
        # Only a DataFrame has an index to match.
        counts = counts if isinstance(table, pd.DataFrame) else np.asanyarray(counts)
        counts = _column_that_holds(frame, counts)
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


def _column_that_holds(frame: pd.DataFrame, counts: Any) -> CountsLike:
    """The name of the column that these counts were taken from, which is then no variable; else the counts."""
    for name in frame.columns:
        named = str(name).lower() in COUNT_NAMES or name == getattr(counts, "name", None)
        if named and np.array_equal(frame[name], counts):
            return name
    return counts


def _apply_missing_policy(
    columns: list[Column], counts: Float[np.ndarray, " rows"], missing: MissingPolicy
) -> tuple[Float[np.ndarray, " rows"], float]:
    """The counts after any rows are dropped, and how many observations have missing cells."""
    incomplete = np.zeros(len(counts), bool)
    for column in columns:
        incomplete |= column.cells == MISSING
    count = float(counts[incomplete].sum())
    if count and (missing == "refuse" or (missing == "drop" and not counts[~incomplete].any())):
        names = listed([column.name for column in columns if counts[column.cells == MISSING].any()])
        raise ValueError(
            f"{count:g} of the {counts.sum():g} observations have missing values, in column(s) {names}. "
            "Use missing='use' or missing='level'."
        )
    return counts * ~incomplete if missing == "drop" else counts, count


def _encoded(
    variables: Variables, columns: list[Column], counts: Float[np.ndarray, " rows"], incomplete: float
) -> Dataset:
    counted = counts > 0
    codes = np.empty((len(variables), len(counts)), np.int16)
    for variable, column in enumerate(columns):
        required = True if counted.all() else column.totals(counted) > 0
        codes[variable] = variables.codes_of(variable, column.labels, required)[column.cells]
    # A row with no count is as good as absent, so one that cannot be encoded becomes a copy of another.
    usable = counted | (codes.min(axis=0) >= 0)
    codes[:, ~usable] = codes[:, [counted.argmax()]]
    return Dataset(variables, codes.T, counts, incomplete, usable=usable)
