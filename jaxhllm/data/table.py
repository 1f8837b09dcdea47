"""The one place that turns what users pass into checked, encoded rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm.data.codes import find_codes
from jaxhllm.data.columns import COUNTS, Column, read_columns, warn_of_guesses
from jaxhllm.data.counted_rows import read_rows
from jaxhllm.data.counts import CountsLike
from jaxhllm.data.declarations import NO_DECLARATIONS, Declarations
from jaxhllm.data.frames import TableLike, has_no_names
from jaxhllm.data.matrices import read_matrix
from jaxhllm.data.observations import Observations, renumbered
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
    pooled: bool = False
    """Whether these are the rows of all processes, and not of this one alone."""
    columns: Sequence[Column] = ()
    """The cells behind the codes, for a table that was read for the first time."""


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
    frame, amounts, guessed, doubtful = read_rows(table, counts, variables, declarations)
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
    dataset = with_frequencies(_encoded(found.variables(gaps), found.columns, kept, incomplete))
    ranks = {place: _ranks(found.columns[place], kept) for place in found.as_codes}
    skipping = [place for place in ranks if found.readings[place].skips_numbers]
    if codes := list(find_codes(dataset.variables, dataset.codes, found.observations, ranks, skipping)):
        for place in codes:
            found.readings[place] = found.as_codes[place]
        dataset = with_frequencies(_encoded(found.variables(gaps), found.columns, kept, incomplete))
    warn_of_guesses(found.ignored, [name for name in doubtful if name in dataset.variables.bins])
    dataset = replace(dataset, columns=found.columns)
    # The one-byte integers of a sparse matrix are our own, and would overflow in users' hands.
    return (
        replace(dataset, variables=replace(dataset.variables, dtypes={}))
        if hasattr(table, "tocsc")
        else dataset
    )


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


def _ranks(column: Column, counts: Float[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """Each cell's place among the sorted numbers that have a count, or `MISSING`."""
    seen = column.totals(counts) > 0
    ranks = np.full(len(seen) + 1, MISSING, np.int16)
    ranks[:-1][seen] = renumbered(np.asarray(column.labels[seen], float))
    return ranks[column.cells]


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
