"""Intervals for the probabilities of a marginal, from the covariance of an unpenalised fit (the delta method)."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm._util.checks import check_confidence
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.tensors import Factors, expand, potentials
from jaxhllm.inference.exact import Codes
from jaxhllm.model import queries
from jaxhllm.model.coding import MOST_WITH_WHOLE_COVARIANCE, Coding, bases_of, seen_levels
from jaxhllm.model.evidence import Evidence
from jaxhllm.model.report import Report
from jaxhllm.model.structure import scopes

MAX_CELLS = 2**12
# Slopes are exact up to this many states of the unknown columns. Beyond that they come from this many draws,
# shared among the cells.
_MOST_STATES, _DRAWS, _FEWEST_DRAWS = 2**18, 2**12, 8

type Shares = Float[np.ndarray, " cells"]


def marginal_intervals(
    given: Evidence, columns: queries.Columns, factors: Sequence[Factors], report: Report, confidence: float
) -> pd.DataFrame:
    check_confidence(confidence)
    variables, covariance = given.variables, report.covariance
    seen, codes = seen_levels(variables, report.unseen)
    factors, keep = potentials(factors), queries.kept_positions(variables, columns)
    coding = covariance and Coding.of(
        seen, scopes(factors), report.parameterization, bases_of(factors, variables.sizes, codes)
    )
    if covariance is None or coding is None or (matrix := coding.whole(covariance)) is None:
        raise ValueError(
            f"These intervals need a model from fit_terms with at most {MOST_WITH_WHOLE_COVARIANCE:,} parameters. "
            "For any other, use hllm.bootstrap_marginal(table, columns, given), which allows for the choice of terms."
        )
    if (cells := prod(variables.sizes[column] for column in keep)) > MAX_CELLS:
        raise ValueError(
            f"The marginal has {cells:,} cells, and intervals take {MAX_CELLS:,}. Ask for fewer columns."
        )
    marginal = queries.marginal(given, columns)
    shares = marginal.to_numpy()
    means = [
        _mean_features(coding, codes, states, weights, keep, variables.sizes)
        for states, weights in _weighted_states(given, keep, shares)
    ]
    # Two independent estimates of the slopes, where they are drawn, keep their noise out of the variance.
    left, right = (shares[:, None] * (mean - shares @ mean) for mean in (means[0], means[-1]))
    variances = np.sum(left @ matrix * right, axis=1).clip(0)
    between = np.sum(left @ covariance.between() * right, axis=1) if covariance.estimates else 0.0
    df = covariance.df_of(between / np.where(variances > 0, variances, np.inf))
    errors = np.sqrt(variances + np.square(marginal.attrs.get("standard_error", 0.0)))
    for column, code in report.unseen:
        # Such a level has only its pseudo-count.
        if column in keep:
            errors[
                np.unravel_index(range(cells), [variables.sizes[i] for i in keep])[keep.index(column)] == code
            ] = np.nan
    return with_intervals(marginal, errors, df, confidence)


def with_intervals(marginal: pd.Series, errors: Shares, df: Any, confidence: float) -> pd.DataFrame:
    """The intervals are symmetric in the log odds, which keeps them between zero and one."""
    from scipy.special import expit, logit, stdtrit

    shares = marginal.to_numpy().clip(0, 1)
    spread = shares * (1 - shares)
    reach = stdtrit(df, (1 + confidence) / 2) * errors / np.where(spread > 0, spread, np.inf)
    lower, upper = (expit(logit(shares) + sign * reach) for sign in (-1, 1))
    frame = marginal.to_frame().assign(standard_error=errors, lower=lower, upper=upper)
    frame.attrs.pop("standard_error", None)
    return frame


def _weighted_states(given: Evidence, keep: Sequence[int], shares: Shares) -> list[tuple[Codes, np.ndarray]]:
    """All states with their probabilities or, where those are too many, two sets of draws within each cell."""
    sizes, unknown = given.variables.sizes, np.flatnonzero(given.codes[0] == MISSING).tolist()
    listed = unknown if unknown and prod(sizes[column] for column in unknown) <= _MOST_STATES else keep
    states = given.codes.repeat(prod(sizes[column] for column in listed), axis=0)
    states[:, listed] = np.indices([sizes[column] for column in listed]).reshape(len(listed), -1).T
    if listed is unknown:
        return [(states, given.engine.marginals(given.codes, unknown).values[0])]
    copies = max(_DRAWS // len(states), _FEWEST_DRAWS)
    halves = (given.engine.draws(states[shares > 0], copies).values for _ in range(2))
    return [(half, np.ones(len(half))) for half in halves]


def _mean_features(
    coding: Coding,
    seen: Sequence[Int[np.ndarray, " levels"]],
    states: Codes,
    weights: Float[np.ndarray, " states"],
    keep: Sequence[int],
    sizes: Sequence[int],
) -> Float[np.ndarray, "cells parameters"]:
    """The mean of each parameter's feature within each cell of the marginal."""
    shape = [sizes[column] for column in keep]
    cells, count = np.ravel_multi_index(tuple(states.T[keep]), shape), prod(shape)
    weights = weights / np.bincount(cells, weights, count)[cells].clip(1e-300)
    means = np.zeros((coding.count + 1, count))
    for term, numbers in coding.numbers.items():
        axes = [*(sizes[column] for column in term), count]
        table = np.bincount(np.ravel_multi_index((*states.T[list(term)], cells), axes), weights, prod(axes))
        matrices = [
            matrix.T @ np.eye(sizes[column])[seen[column]]
            for column, matrix in zip(term, coding.matrices(term), strict=True)
        ]
        np.add.at(means, numbers, np.reshape(expand(table.reshape(axes), matrices), (*numbers.shape, count)))
    return means[:-1].T
