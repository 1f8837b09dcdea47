"""Observed against fitted counts, cell by cell."""

from collections.abc import Hashable, Sequence
from math import prod

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm._util.arrays import chunks
from jaxhllm._util.messages import approximately
from jaxhllm.data.observations import Observations
from jaxhllm.data.survey import ColumnLike, read_survey
from jaxhllm.data.table import CountsLike, TableLike
from jaxhllm.data.variables import MISSING, Variables, listed
from jaxhllm.factors.components import Component
from jaxhllm.factors.encoding import find_columns
from jaxhllm.factors.tensors import potentials, unpack_tables
from jaxhllm.model.coding import Coding, bases_of, seen_levels
from jaxhllm.model.model import Model
from jaxhllm.model.structure import scopes
from jaxhllm.statistics.choices import Choices, determined, features_fit, information
from jaxhllm.statistics.design_effects import variances_of_total
from jaxhllm.statistics.design_matrix import features
from jaxhllm.statistics.sample import all_states, energies, state_numbers

MAX_CELLS = 2**20
# A limiting fit leaves less than this probability on the cells that vanish.
_VANISHED = 1e-21
# A residual whose variance is below this share of its fitted count is fixed at zero by the terms.
_NO_FREEDOM = 1e-8
# A survey's standardised residuals take a few seconds at this many multiplications.
_MAX_SURVEY_PRODUCTS = 2**35


def residuals(
    model: Model,
    table: TableLike,
    *,
    counts: CountsLike = None,
    weights: ColumnLike = None,
    strata: ColumnLike = None,
    clusters: ColumnLike = None,
    margin: Sequence[Hashable] | None = None,
) -> pd.DataFrame:
    """Observed and fitted counts with their residuals, for each cell of the table or of one margin.

    Args:
        model: Any model.
        table: Rows with the model's columns.
        counts: As for `fit_terms`, and so are `weights`, `strata` and `clusters`.
        margin: The columns whose cells are listed. By default they all are.

    Returns:
        A row for each cell. `pearson` is `(observed - fitted) / sqrt(fitted)`, and the squares of `deviance` add
        up to the deviance. `standardised` divides the difference by its standard error, so it is about standard
        normal if the model holds. It is there only for an unpenalised exact fit to these same complete rows.

    >>> from jaxhllm.statistics.fit_terms import fit_terms
    >>> cells, counts = [[0, 0], [0, 1], [1, 0], [1, 1]], [30, 10, 10, 30]
    >>> residuals(fit_terms(cells, [], counts=counts), cells, counts=counts).loc[0, 0].round(3).to_dict()
    {'observed': 30.0, 'fitted': 20.0, 'pearson': 2.236, 'deviance': 2.08, 'standardised': 4.472}
    """
    report, variables = model.report, model.variables
    columns = list(range(len(variables))) if margin is None else find_columns(variables, margin)
    if not columns:
        raise ValueError("margin is empty. Name at least one column, or leave it out.")
    missing = "drop" if report.missing == "drop" else "use"
    dataset = read_survey(
        table, counts, variables, weights=weights, strata=strata, clusters=clusters, missing=missing
    )
    codes, weights = dataset.codes[dataset.counts > 0].T, dataset.counts[dataset.counts > 0]
    complete = codes.min() != MISSING
    if gaps := [variables.names[column] for column in columns if codes[column].min() == MISSING]:
        raise ValueError(
            f"Column(s) {listed(gaps)} have missing values, so some rows lie in no cell. "
            "Take a margin of other columns, or pass table.dropna()."
        )
    # Levels that the fit left out stay out, unless these rows have them.
    seen, old_codes = seen_levels(variables, [(i, code) for i, code in report.unseen if code not in codes[i]])
    shape = [seen.sizes[column] for column in columns]
    if prod(shape) > MAX_CELLS:
        raise ValueError(
            f"The table has {approximately(prod(shape))} cells, and at most {MAX_CELLS:,} can be listed. "
            "Name a few columns with margin=['a', 'b']."
        )
    codes = np.array([old.searchsorted(row) for old, row in zip(old_codes, codes, strict=True)])
    observed, total = np.bincount(state_numbers(codes[columns], shape), weights, prod(shape)), weights.sum()

    variances = None
    if prod(seen.sizes) <= MAX_CELLS and not model.hidden:
        states = all_states(seen.sizes)
        cells, shares = state_numbers(states[columns], shape), _shares(model, old_codes, states)
        fitted = total * np.bincount(cells, shares, prod(shape))
        if report.covariance and report.deviance is not None and complete:
            mean_loss = -np.average(
                np.log(shares[state_numbers(codes, seen.sizes)] + 1e-300), weights=weights
            )
            same_rows = np.allclose([mean_loss, total], [report.objective, report.observations], rtol=1e-9)
            if same_rows and report.design_df == (dataset.survey and dataset.survey.degrees_of_freedom):
                places = np.zeros(len(dataset.counts), np.int64)
                places[dataset.counts > 0] = state_numbers(codes, seen.sizes)
                survey = dataset.survey and dataset.survey.merged(places, len(shares))
                variances = _variances(model, seen, states, total * shares, cells, survey)
    else:
        fitted = total * _margin(model, old_codes, columns)

    index = pd.MultiIndex.from_product([seen.levels[i] for i in columns], names=seen.named(columns))
    return _as_frame(observed, fitted, variances, index.get_level_values(0) if len(columns) == 1 else index)


def _shares(
    model: Model, old_codes: Sequence[np.ndarray], states: Int[np.ndarray, "variables states"]
) -> Float[np.ndarray, " states"]:
    tables = unpack_tables(model.factors, model.variables.sizes)
    energy = energies(
        ((term, Component(table).select([old_codes[i] for i in term])) for term, table in tables), states
    )
    shares = np.exp(energy - np.logaddexp.reduce(energy))
    return shares * (shares > _VANISHED) if model.report.maximum_exists is False else shares


def _margin(model: Model, old_codes: Sequence[np.ndarray], columns: list[int]) -> Float[np.ndarray, " cells"]:
    sizes = model.variables.sizes
    shares = (
        model.marginal(list(model.variables.named(columns))).to_numpy().reshape([sizes[i] for i in columns])
    )
    shares = shares[np.ix_(*(old_codes[column] for column in columns))].ravel()
    return shares / shares.sum()


def _variances(
    model: Model,
    seen: Variables,
    states: Int[np.ndarray, "variables states"],
    fitted: Float[np.ndarray, " states"],
    cells: Int[np.ndarray, " states"],
    survey: Observations | None,
) -> Float[np.ndarray, " cells"] | None:
    """The variance of observed less fitted counts: that of the counts, less what the fit takes up."""
    from scipy.sparse import csr_array

    sizes, factors = model.variables.sizes, potentials(model.factors)
    bases = bases_of(factors, sizes, seen_levels(model.variables, model.report.unseen)[1])
    coding = Coding.of(seen, scopes(factors), model.report.parameterization, bases)
    if not features_fit(seen.sizes, 0, coding, "exact"):
        return None
    design = features(coding, list(coding.numbers), list(states[:, None]), (1, len(fitted)))
    block = Choices(np.arange(coding.count), lambda: design, fitted[None], fitted[None] > 0)
    free = determined([block], coding.count)[0]
    inverse = np.linalg.inv(information([block], [block.counts], coding.count)[np.ix_(free, free)])
    sums, totals = csr_array((fitted, (cells, np.arange(len(cells))))) @ design, np.bincount(cells, fitted)
    means, variances = (fitted @ design)[free] / fitted.sum(), totals * (1 - totals / fitted.sum())

    def slopes(chunk: slice) -> Float[np.ndarray, "chunk rank"]:
        """The derivatives of these cells' fitted counts in the free parameters."""
        return sums[chunk].toarray()[:, free] - totals[chunk, None] * means

    if survey is None:
        for chunk in chunks(len(totals), coding.count):
            variances[chunk] -= np.sum((slope := slopes(chunk)) @ inverse * slope, axis=1)
        return variances
    occupied = np.flatnonzero(survey.counts)
    if len(occupied) * len(totals) * len(free) > _MAX_SURVEY_PRODUCTS:
        return None
    survey = survey.without_empty_rows()
    # An observation moves the residual of its cell, and through the parameters those of all cells.
    influence = design[occupied][:, free] @ inverse - means @ inverse
    for chunk in chunks(len(totals), max(coding.count, survey.rows)):
        inside = cells[occupied, None] == np.arange(len(totals))[chunk]
        scores = inside - totals[chunk] / fitted.sum() - influence @ slopes(chunk).T
        variances[chunk] = variances_of_total(survey, scores)
    return variances


def _as_frame(
    observed: Float[np.ndarray, " cells"],
    fitted: Float[np.ndarray, " cells"],
    variances: Float[np.ndarray, " cells"] | None,
    index: pd.Index,
) -> pd.DataFrame:
    difference = observed - fitted
    with np.errstate(divide="ignore", invalid="ignore"):
        log_ratios = np.where(observed > 0, observed * np.log(observed / fitted), 0.0)
        columns = {
            "observed": observed,
            "fitted": fitted,
            "pearson": np.where(difference == 0, 0.0, difference / np.sqrt(fitted)),
            "deviance": np.sign(difference) * np.sqrt(2 * np.maximum(log_ratios - difference, 0)),
        }
        if variances is not None:
            free = variances > _NO_FREEDOM * fitted
            columns["standardised"] = np.where(free, difference / np.sqrt(variances), np.nan)
    return pd.DataFrame(columns, index=index)
