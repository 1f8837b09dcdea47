"""Read a table together with its sampling design: weights, strata and clusters."""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm.data.counts import amounts, are_whole, row_values, split_counts
from jaxhllm.data.declarations import NO_DECLARATIONS, Declarations, KindKeywords
from jaxhllm.data.distinct import distinct_rows
from jaxhllm.data.frames import as_frame, has_no_names
from jaxhllm.data.observations import Observations, renumbered
from jaxhllm.data.table import CountsLike, Dataset, MissingPolicy, TableLike, read_table, with_frequencies
from jaxhllm.data.variables import Variables, distinct_labels, plain, sorted_labels

# The name of a column, or one value for each row.
type ColumnLike = Any


def read_survey(
    table: TableLike,
    counts: CountsLike = None,
    variables: Variables | None = None,
    *,
    weights: ColumnLike = None,
    strata: ColumnLike = None,
    clusters: ColumnLike = None,
    missing: MissingPolicy = "use",
    modelled: Collection[Hashable] = (),
    declarations: Declarations = NO_DECLARATIONS,
    few_bins: bool = False,
) -> Dataset:
    """`read_table` for a learner that weighs evidence. The counts then add up to the number of observations.

    Weights are scaled to a mean of one. Fractional counts are taken for weights too, unless the table is a
    contingency table: one that lists at least half of all cells, and none of them twice. The design's
    columns are no variables, but the strata stay one if they are among the `modelled` columns.

    >>> read_survey([[0, 0], [0, 0], [1, 1]], weights=[100, 200, 300]).counts.tolist()
    [0.5, 1.0, 1.5]
    """
    given = {"weights": weights, "strata": strata, "clusters": clusters}
    columns, row_weights, is_array = {}, None, has_no_names(table)
    if design := {option: value for option, value in given.items() if value is not None}:
        frame = as_frame(table, variables)
        columns = {option: row_values(frame, option, value) for option, value in design.items()}
        table = _without_design(frame, columns, counts, modelled if variables is None else variables.names)
    if weights is not None and not (row_weights := amounts(columns["weights"], "weights")).all():
        # Rows of no weight must not add levels, which is how `read_table` treats rows of no count.
        table, counts = split_counts(table, counts)
        counts = counts * (row_weights > 0)
    dataset = read_table(
        table,
        counts,
        variables,
        missing=missing,
        declarations=declarations,
        few_bins=few_bins,
        weights=row_weights,
        is_array=is_array,
    )
    if dataset.survey is not None:
        return dataset

    if are_whole(dataset.counts) or (not design and _is_contingency_table(dataset)):
        if not design:
            return dataset
        observations = Observations.of_counts(dataset.counts)
    elif row_weights is None:
        observations = Observations.of_weights(dataset.counts)
    else:
        raise ValueError(
            "Beside weights, counts must be whole numbers of observations. Fractional counts are weights "
            "themselves, so multiply the two and pass weights alone."
        )
    if any(len(column) != len(dataset.counts) for column in columns.values()):
        raise ValueError(
            "weights, strata and clusters need a table with one row for each observation or cell."
        )
    return _with_design(dataset, observations, row_weights, columns.get("strata"), columns.get("clusters"))


def named_columns(**sampling: ColumnLike) -> dict[str, Hashable]:
    """Those of the counts, weights, strata and clusters that were given as the names of columns."""
    return {key: plain(name) for key, name in sampling.items() if name is not None and np.ndim(name) == 0}


def read_coarsely(
    table: TableLike, counts: CountsLike, missing: MissingPolicy, kinds: KindKeywords | None = None
) -> Dataset:
    """`read_survey` with few bins, for a learner that gives every cell of a term its own weight."""
    return read_survey(
        table, counts, missing=missing, declarations=Declarations.of(kinds or {}), few_bins=True
    )


def observations_of(dataset: Dataset, places: Int[np.ndarray, " table_rows"], rows: int) -> Observations:
    """The observations of a table whose rows were merged into `rows` distinct ones, each at its place."""
    if dataset.survey is not None:
        return dataset.survey.merged(places, rows)
    if not are_whole(dataset.counts) and np.count_nonzero(dataset.counts) > 1 and dataset.counts.sum() < 1.01:
        raise ValueError(
            "The counts are proportions, which do not tell how much evidence there is. "
            "Multiply them by the number of observations."
        )
    return Observations.of_counts(np.bincount(places, dataset.counts, rows))


def _without_design(
    frame: pd.DataFrame, columns: dict[str, pd.Series], counts: CountsLike, modelled: Collection[Hashable]
) -> pd.DataFrame:
    names = {column.name for column in columns.values()} - {None}
    if "weights" in columns and columns["weights"].name is None:
        names |= set(_columns_of_weights(frame, amounts(columns["weights"], "weights"))) - set(modelled)
    if "strata" in columns:
        # A single other column could only be compared between the strata.
        others = set(frame.columns) - names - {counts if np.ndim(counts) == 0 else None}
        if len(others) < 2 or columns["strata"].name in modelled:
            names.discard(columns["strata"].name)
    return frame.drop(columns=list(names))


def _columns_of_weights(frame: pd.DataFrame, weights: Float[np.ndarray, " rows"]) -> Iterator[Hashable]:
    """The columns of fractions that these weights were taken from, on whatever scale."""
    for name, column in frame.items():
        values = column.to_numpy(float, na_value=np.nan) if column.dtype.kind == "f" else None
        if (
            values is not None
            and not are_whole(values)
            and np.allclose(values * weights.sum(), weights * values.sum(), atol=0)
        ):
            yield name


def _with_design(
    dataset: Dataset,
    observations: Observations,
    weights: Float[np.ndarray, " rows"] | None,
    strata: pd.Series | None,
    clusters: pd.Series | None,
) -> Dataset:
    row, number = observations.row, observations.number
    weight = observations.weight if weights is None else weights[row]
    scale = float(np.average(weight, weights=number))
    weight = np.ones(len(row)) if np.ptp(weight) == 0 else weight / scale
    stratum = np.zeros_like(row) if strata is None else _codes(strata, row, "strata")
    # Surveys often number the clusters afresh in each stratum.
    cluster = None if clusters is None else renumbered(stratum * len(row) + _codes(clusters, row, "clusters"))
    survey = Observations(observations.rows, row, number, weight, stratum, cluster, is_survey=True)
    if survey.repeats.sum() == len(survey.stratum_sizes) and (clusters is not None or strata is not None):
        raise ValueError(
            f"{'The sample' if strata is None else 'Each stratum'} has only one "
            f"{'observation' if clusters is None else 'cluster'}, so no variance can be estimated. "
            "Check the columns that are given as strata and clusters."
        )
    is_plain = strata is None and clusters is None and np.ptp(weight) == 0
    incomplete = dataset.incomplete and _incomplete(dataset, survey, scale if weights is None else 1.0)
    dataset = replace(dataset, counts=survey.counts, incomplete=incomplete, scale=scale)
    return with_frequencies(dataset if is_plain else replace(dataset, survey=survey))


def _incomplete(dataset: Dataset, survey: Observations, scale: float) -> float:
    """How many observations have gaps. Where those rows were dropped, only their total count is known."""
    gaps = np.zeros(len(dataset.counts), bool)
    for codes, levels in zip(dataset.codes.T, dataset.variables.levels, strict=True):
        gaps |= codes == (levels.index(None) if None in levels else -1)
    return float(survey.number[gaps[survey.row]].sum() or round(dataset.incomplete / scale))


def _codes(column: pd.Series, rows: Int[np.ndarray, " counted"], option: str) -> Int[np.ndarray, " counted"]:
    """Labels are numbered in their natural order, so that the order of the rows does not matter."""
    found, labels = distinct_labels(column.iloc[rows], option)
    labels = [plain(label) for label in labels]
    if found.min() < 0:
        raise ValueError(
            f"{option} is missing in row {plain(column.index[rows[found.argmin()]])!r}. Fill it in, or drop that row."
        )
    places = {label: place for place, label in enumerate(sorted_labels(labels))}
    return np.array([places[label] for label in labels])[found]


def _is_contingency_table(dataset: Dataset) -> bool:
    # Rows that were left out, such as totals, hold another row's codes.
    codes = dataset.codes[np.broadcast_to(dataset.usable, len(dataset.counts))]
    sizes = dataset.variables.sizes
    return 2 * len(codes) >= prod(sizes) and len(distinct_rows(codes, sizes)[0]) == len(codes)
