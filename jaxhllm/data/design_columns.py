"""A survey's design as further columns, from which to predict its gaps."""

from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm.data.observations import Observations, renumbered
from jaxhllm.data.ordering import probes, smoothed_frequencies
from jaxhllm.data.table import Dataset, with_frequencies
from jaxhllm.data.variables import MANY_LEVELS, MISSING

# Unequal weights enter the model as this many groups, and the means of clusters as so many.
_WEIGHT_GROUPS, _MEAN_GROUPS = 4, 8
_MOST_MEANS = 4
# In standard errors, the likeness within clusters that earns a column a mean.
_SIGNIFICANT = 3.0


def with_design_columns(dataset: Dataset) -> Dataset:
    """With columns for the clusters or else the strata, and for the weights.

    The gaps may depend on the design, and an analysis needs the likeness within clusters to be kept. Given their
    cluster's column the observations are independent, so they are then resampled one by one. Where clusters
    are too many for a column, the means of each one's other rows stand in for it.
    """
    if (survey := dataset.survey) is None:
        return dataset
    groups, columns = np.zeros_like(survey.stratum), {}
    if survey.cluster is not None and survey.cluster.max() < MANY_LEVELS:
        groups, survey = survey.cluster, replace(survey, cluster=None)
    elif survey.stratum.max() < MANY_LEVELS:
        groups = survey.stratum
    columns["design", "group"] = groups
    units = survey.stratum if survey.cluster is None else survey.cluster
    if units.max() >= MANY_LEVELS:
        for number, means in enumerate(_means_of_others(dataset, survey, units)):
            columns["design", f"mean {number}"] = _grouped(means, _MEAN_GROUPS)
    if pd.Series(survey.weight).groupby(groups).nunique().max() > 1:
        columns["design", "weight"] = _grouped(survey.weight, _WEIGHT_GROUPS)
    columns = {name: values for name, values in columns.items() if values.any()}
    codes, old = np.full((len(dataset.counts), len(columns)), MISSING, np.int16), dataset.variables
    for place, values in enumerate(columns.values()):
        codes[survey.row, place] = values
    levels = (*old.levels, *(tuple(range(values.max() + 1)) for values in columns.values()))
    variables = replace(old, names=(*old.names, *columns), levels=levels)
    return with_frequencies(
        replace(dataset, variables=variables, codes=np.hstack([dataset.codes, codes]), survey=survey)
    )


def _means_of_others(
    dataset: Dataset, survey: Observations, units: Int[np.ndarray, " groups"]
) -> list[Float[np.ndarray, " groups"]]:
    """For the incomplete columns whose gaps lose most likeness, what the rest of its unit predicts of each row."""
    variables, found = dataset.variables, []
    for column, name in enumerate(variables.names):
        cells = dataset.codes[survey.row, column]
        seen = survey.number * (cells != MISSING)
        sizes = np.bincount(units, seen)
        if cells.min() != MISSING or variables.sizes[column] < 2 or not (pairs := sizes @ (sizes - 1)):
            continue
        values = probes(variables, column, smoothed_frequencies(variables.frequencies[name]))[cells]
        values = (values - np.average(values, axis=0, weights=seen)) * (seen > 0)[:, None]
        totals = np.column_stack([np.bincount(units, seen * own) for own in values.T])
        # The function of the column in which two rows of one unit are most alike.
        covariances, directions = np.linalg.eigh((totals.T @ totals - values.T * seen @ values) / pairs)
        values, totals = values @ directions[:, -1], totals @ directions[:, -1]
        likeness = min(covariances[-1] / max(np.average(values**2, weights=seen), 1e-12), 0.99)
        if likeness > _SIGNIFICANT * np.sqrt(2 / pairs):
            # The best linear predictor, which trusts a mean of few rows less.
            means = (totals[units] - values) / (sizes[units] - (seen > 0) + 1 / likeness - 1)
            found.append((likeness * (1 - seen.sum() / survey.number.sum()), means))
    return [means for _, means in sorted(found, key=lambda item: -item[0])[:_MOST_MEANS]]


def _grouped(values: Float[np.ndarray, " groups"], count: int) -> Int[np.ndarray, " groups"]:
    return renumbered(np.searchsorted(np.quantile(values, np.arange(1, count) / count), values))
