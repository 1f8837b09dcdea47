"""The null distribution of a deviance where expected counts are small, and chi-squared does not hold.

The counts are taken as independent Poisson variables, conditioned on the model's sufficient statistics. The mean
and variance of the deviance then follow from a few cumulants of each cell (McCullagh, 1986).
"""

from collections.abc import Sequence
from functools import cache, reduce
from math import prod
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.model.coding import orthonormal
from jaxhllm.statistics.choices import Choices
from jaxhllm.statistics.distributions import NullDistribution

type Table = Float[np.ndarray, " *levels"]

# Cumulants are tabulated between these expected counts. Above the second, they fall as one over the count.
_LEAST_TABULATED, _MOST_TABULATED = 1e-6, 100
# Chi-squared is kept while a test at 5% would reject this close to 5%, so that dense tables give the usual figure.
_LEVEL, _LEVEL_ERROR = 0.05, 0.01
# A deviance with a smaller mean than this is made of too few events for any smooth distribution.
_LEAST_MEAN = 5
_SWEEPS = 20
# Bartlett's factor grows without bound as a level gets rare, but a deviance's mean peaks at about this.
_LARGEST_FACTOR = 1.3


class _Cumulants(NamedTuple):
    """Of each cell's deviance d and count y, less their limits at large counts."""

    mean: np.ndarray
    """E(d) - 1."""
    variance: np.ndarray
    """var(d) - 2."""
    slope: np.ndarray
    """cov(d, y) / E(y)."""
    curvature: np.ndarray
    """The joint cumulant of d, y and y, over E(y), less 2."""


def deviance_distribution(
    states: Choices, fitted: Float[np.ndarray, "1 states"], free: Int[np.ndarray, " rank"], df: int
) -> NullDistribution:
    """For the deviance of an exact fit against the saturated model. `free` are the parameters that it determines."""
    used, total = states.allowed & (fitted > 0), fitted.sum()
    cells = _Cumulants(*(used * values for values in _cumulants(fitted)))
    inverse = np.zeros((len(states.parameters),) * 2)
    inverse[np.ix_(free, free)] = np.linalg.inv(states.scatter(fitted)[np.ix_(free, free)])
    centre = states.total(fitted) / total

    def weighted_leverage(weights: np.ndarray) -> float:
        if not weights.any():
            return 0.0
        offset = states.total(weights) / weights.sum() - centre
        return weights.sum() * (1 / total + offset @ inverse @ offset) + np.sum(
            inverse * states.scatter(weights)
        )

    # The part of each cell's deviance that is linear in the sufficient statistics is fixed by them.
    covariances = fitted * cells.slope
    direction = inverse @ (states.total(covariances) - covariances.sum() * centre)
    explained = covariances.sum() / total + states.energies(direction) - centre @ direction
    curvatures = fitted * (cells.curvature - explained)
    shift = weighted_leverage(curvatures.clip(0)) - weighted_leverage((-curvatures).clip(0))
    variance = 2 + (cells.variance.sum() - np.sum(covariances * explained)) / used.sum()
    return _unless_chi_squared_holds(df, df + cells.mean.sum() - shift / 2, df * variance)


def full_table_distribution(fitted: Float[np.ndarray, " states"], df: int) -> NullDistribution:
    """`deviance_distribution` without the design matrix, for a table with no empty cell, where it hardly matters."""
    cells = _cumulants(fitted)
    return _unless_chi_squared_holds(df, df + cells.mean.sum(), df * (2 + cells.variance.mean()))


def terms_distribution(margins: Sequence[Table], df: int, shift: float = 0.0) -> NullDistribution:
    """For the deviance that some terms take off a model, from the counts that it expects in their margins.

    Terms in a basis have no margin here. They add `shift` to the mean, by scaling their own part.
    """
    mean, variance = df + shift, 2.0 * df + 4 * shift
    for expected in margins:
        used = expected > _LEAST_TABULATED
        cells = _Cumulants(*(used * values for values in _cumulants(expected)))
        explained = cells.slope - interaction_part(cells.slope, expected + _LEAST_TABULATED)
        # These are the leverages of independent columns, which are near enough for a small correction.
        shares = [margin / expected.sum() for margin in _one_way_margins(expected)]
        leverages = 1 - reduce(np.multiply.outer, [1 - share for share in shares])
        mean += cells.mean.sum() - np.sum(used * leverages * (cells.curvature - explained)) / 2
        excess = cells.variance.sum() - np.sum(expected * cells.slope * explained)
        variance += excess * prod(size - 1 for size in expected.shape) / expected.size
    return _unless_chi_squared_holds(df, mean, variance)


def bartlett_factor(
    bases: Sequence[Float[np.ndarray, "levels width"]], counts: Sequence[Float[np.ndarray, " levels"]]
) -> float:
    """The mean deviance of a false term in these bases, over its degrees of freedom (Cordeiro, 1983).

    The columns are taken as independent, with these counts. Every sum over the term's cells is then a product of
    sums over one column's levels, so the term's margin is never formed.
    """
    sums, df, total = [], 1, min(float(count.sum()) for count in counts)
    for basis, count in zip(bases, counts, strict=True):
        shares = count[count > 0] / count.sum()
        functions = orthonormal(basis[count > 0], shares)
        # Two kinds of leverage: of the column's functions with the constant, and without it.
        kernels = np.stack([1 + functions @ functions.T, functions @ functions.T])
        own, df = kernels.diagonal(axis1=1, axis2=2) * shares, df * functions.shape[1]
        weighted = kernels * np.outer(shares, shares)
        sums.append(
            (
                own @ (own / shares).T,
                np.einsum("aij,bij,cij->abc", weighted, kernels, kernels),
                np.einsum("ai,bij,cj->abc", own, kernels, own),
            )
        )
    fourth, cubes, chains = (np.prod(parts, axis=0) for parts in zip(*sums, strict=True))

    def excess(kinds: np.ndarray) -> float:
        return (cubes / 6 + chains / 4) @ kinds @ kinds @ kinds - fourth @ kinds @ kinds / 4

    # The model without the term has the first product of leverages less the second.
    shift = (excess(np.array([1.0, 0.0])) - excess(np.array([1.0, -1.0]))) / total
    return float(np.clip(1 + shift / max(df, 1), 1, _LARGEST_FACTOR))


def interaction_part(table: Table, weights: Table) -> Table:
    """What is left of a table after a weighted least-squares fit of all its sub-terms, by backfitting."""
    for _ in range(_SWEEPS):
        for axis in range(table.ndim):
            table = table - np.sum(weights * table, axis, keepdims=True) / weights.sum(axis, keepdims=True)
    return table


def without_interaction(margin: Table) -> Table:
    """The counts that all the sub-terms of a margin expect in it, by iterative proportional fitting."""
    fitted = np.ones(margin.shape)
    for _ in range(1 if margin.ndim == 2 else _SWEEPS):
        for axis in range(margin.ndim):
            fitted *= margin.sum(axis, keepdims=True) / np.maximum(fitted.sum(axis, keepdims=True), 1e-300)
    return fitted


def _one_way_margins(table: Table) -> list[Float[np.ndarray, " levels"]]:
    return [
        np.moveaxis(table, axis, 0).reshape(size, -1).sum(axis=1) for axis, size in enumerate(table.shape)
    ]


def _unless_chi_squared_holds(df: int, mean: float, variance: float) -> NullDistribution:
    usual = NullDistribution.chi_squared(df)
    if variance <= 0 or mean < min(df, _LEAST_MEAN):
        return usual
    corrected = NullDistribution.of_moments(mean, variance)
    return usual if abs(corrected.p_value(usual.quantile(_LEVEL)) - _LEVEL) <= _LEVEL_ERROR else corrected


def _cumulants(expected: np.ndarray) -> _Cumulants:
    logs, tabulated = _tabulated()
    places, decay = (
        np.log(np.maximum(expected, _LEAST_TABULATED)),
        1 / np.maximum(expected / _MOST_TABULATED, 1),
    )
    # The slope and the curvature were divided by the expected count, so they fall with its square.
    return _Cumulants(
        *(
            np.interp(places, logs, values) * decay**power
            for values, power in zip(tabulated, (1, 1, 2, 2), strict=True)
        )
    )


@cache
def _tabulated() -> tuple[Float[np.ndarray, " points"], _Cumulants]:
    logs = np.linspace(np.log(_LEAST_TABULATED), np.log(_MOST_TABULATED), 1000)
    means, counts = np.exp(logs), np.arange(2.0 * _MOST_TABULATED)[:, None]
    log_counts = np.log(np.maximum(counts, 1))
    probabilities = np.exp(counts * logs - means - np.cumsum(log_counts, axis=0))
    errors = counts - means
    deviances = 2 * (counts * (log_counts - logs) - errors)
    mean = np.sum(probabilities * deviances, axis=0)
    weighted = probabilities * (deviances - mean)
    variance, slope, curvature = (
        np.sum(weighted * factor, axis=0) for factor in (deviances, errors, errors**2)
    )
    return logs, _Cumulants(mean - 1, variance - 2, slope / means, curvature / means - 2)
