"""Variances under a sampling design, by linearisation, and Rao and Scott's correction of tests.

A *score* is a vector for each row of a table. Its total over the rows, each times its weight, is what varies.
Clusters are taken as drawn with replacement within their strata, as R's survey package takes them by default.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import chunks
from jaxhllm.data.observations import Observations
from jaxhllm.data.variables import MISSING
from jaxhllm.model.coding import orthonormal
from jaxhllm.statistics.choices import gram, row_products
from jaxhllm.statistics.distributions import NullDistribution
from jaxhllm.statistics.sparse_tables import without_interaction

# A NumPy array or a sparse one of SciPy, with a row for each row of the table.
type Scores = Any

# Up to this many degrees of freedom, design effects are estimated at the observed shares, as R's svychisq does.
# With more, that rejects up to a third of true hypotheses, so they are estimated under the hypothesis.
MOST_CLASSICAL_DF = 2
# The design effect of a larger margin is taken from one with its levels pooled to this many cells.
_MOST_CELLS = 256
# That of a term in a basis is taken from this many products of its first functions and the constant.
_MOST_PRODUCTS = 65
# A design effect for the whole table is the mean over this many pairs of columns.
_MOST_PAIRS = 30


def variance_of_total(observations: Observations, scores: Scores) -> Float[np.ndarray, "scores scores"]:
    """The covariance matrix of the weighted total of the scores."""
    if not observations.is_survey:
        return gram(scores, observations.counts)
    to_units, corrections = _to_units(observations), _corrections(observations)
    factors = observations.repeats * corrections[observations.unit_stratum]
    if observations.cluster is None:
        scatter = gram(scores, to_units.power(2).T @ factors)
    else:
        scatter = gram(to_units @ scores, factors)
    return scatter - gram(_to_stratum_means(observations) @ scores, observations.stratum_sizes * corrections)


def variances_of_total(
    observations: Observations, scores: Float[np.ndarray, "rows scores"]
) -> Float[np.ndarray, " scores"]:
    """The diagonal of `variance_of_total`, for a survey."""
    corrections = _corrections(observations)
    factors = observations.repeats * corrections[observations.unit_stratum]
    return sum(
        (factors[units] @ totals**2 for units, totals in _centred_totals(observations, scores)),
        np.zeros(scores.shape[1]),
    )


def variance_df(observations: Observations) -> float:
    """The degrees of freedom of an estimated variance. A few large weights leave it fewer (Satterthwaite)."""
    if observations.cluster is not None:
        return float(observations.degrees_of_freedom)
    squares, fourth_powers = (observations.number @ observations.weight**power for power in (2, 4))
    return float(min(observations.degrees_of_freedom, squares**2 / fourth_powers))


def rao_scott(
    observations: Observations, scores: Float[np.ndarray, "rows df"], *, unbiased: bool = True
) -> NullDistribution | None:
    """The null distribution of the squared length of the scores' total. None if the design cannot tell it.

    The mean is the trace of the total's variance V, and the variance is twice the trace of V². The estimate of V²
    holds the square of each sampling unit's own share, which makes a test with many degrees of freedom far too
    cautious. `unbiased` takes those squares out.
    """
    variance, df = variance_of_total(observations, scores), observations.degrees_of_freedom
    mean, squares = float(np.trace(variance)), float(np.sum(variance**2))
    if unbiased and df > 1:
        corrections = _corrections(observations)[observations.unit_stratum]
        unit_squares = sum(
            (observations.repeats * corrections**3)[units] @ np.sum(totals**2, axis=1) ** 2
            for units, totals in _centred_totals(observations, scores)
        )
        # The trace of V² is never below what equal eigenvalues would give, but its estimate scatters about that.
        squares = max((squares - unit_squares) * df / (df - 1), mean**2 / scores.shape[1] / 2)
    if not mean > 1e-12:
        return None
    matched = NullDistribution.of_moments(mean, 2 * squares)
    return replace(matched, denominator_df=matched.df * df) if observations.is_survey else matched


def margin_design_effect(
    observations: Observations, codes: Int[np.ndarray, "order rows"]
) -> NullDistribution:
    """How a design scales the test of the highest term in the margin of these columns.

    The mean is the design effect, and `df` and `denominator_df` are for each degree of freedom of the term.
    """
    codes = np.where(codes == MISSING, MISSING, codes % max(2, int(_MOST_CELLS ** (1 / len(codes)))))
    shape, complete = tuple((codes.max(axis=1) + 1).clip(1).tolist()), codes.min(axis=0) != MISSING
    cells = np.where(complete, np.ravel_multi_index(tuple(codes.clip(0)), shape), prod(shape))
    pooled = replace(observations, rows=prod(shape) + 1, row=cells[observations.row])
    expected = without_interaction(pooled.counts[:-1].reshape(shape)).ravel()
    used = expected > 1e-9 * expected.sum()
    contrasts = reduce(np.kron, [np.eye(size)[:, 1:] - np.eye(size)[:, :1] for size in shape])
    # Only contrasts that keep out of the empty cells can be estimated.
    contrasts = contrasts @ _null_space(contrasts[~used])
    roots = np.sqrt(np.where(used, expected, np.inf))[:, None]
    scores = np.linalg.qr(contrasts / roots)[0] / roots
    return _design_effect(pooled, np.pad(scores, ((0, 1), (0, 0))))


def basis_design_effect(
    observations: Observations,
    codes: Int[np.ndarray, "order rows"],
    bases: Sequence[Float[np.ndarray, "levels width"]],
) -> NullDistribution:
    """`margin_design_effect` for a term in these bases, from the scores of their first few functions."""
    weights = observations.counts * (codes.min(axis=0) != MISSING)
    products, highest = np.ones((len(weights), 1)), np.array([True])
    for column, basis in zip(codes.clip(0), bases, strict=True):
        shares = np.bincount(column, weights, len(basis)) / max(weights.sum(), 1e-300)
        functions = orthonormal(basis[:, : max(1, int(_MOST_PRODUCTS ** (1 / len(codes))) - 1)], shares)
        features = np.column_stack([np.ones(len(basis)), functions])[column]
        products = row_products(products, features)
        highest = np.outer(highest, np.arange(features.shape[1]) > 0).ravel()
    products[weights == 0] = 0
    own, lower = products[:, highest], products[:, ~highest]
    own -= lower @ np.linalg.lstsq(gram(lower, weights), lower.T * weights @ own)[0]
    values, vectors = np.linalg.eigh(gram(own, weights))
    kept = values > 1e-9 * weights.sum()
    return _design_effect(observations, own @ vectors[:, kept] / np.sqrt(values[kept]))


def _design_effect(observations: Observations, scores: Float[np.ndarray, "rows df"]) -> NullDistribution:
    df = scores.shape[1]
    found = rao_scott(observations, scores) if df else None
    if found is None:
        return NullDistribution(
            observations.total / observations.effective_size, 1, observations.degrees_of_freedom
        )
    return NullDistribution(found.mean / df, found.df / df, found.denominator_df / df)


def effective_size(observations: Observations, codes: Int[np.ndarray, "variables rows"]) -> float:
    """How many independent observations would tell as much about a typical pair of columns."""
    if observations.cluster is None or len(codes) < 2:
        return observations.effective_size
    random = np.random.default_rng(0)
    pairs = {tuple(sorted(random.choice(len(codes), 2, replace=False))) for _ in range(_MOST_PAIRS)}
    effects = [margin_design_effect(observations, codes[list(pair)]).mean for pair in sorted(pairs)]
    return max(observations.total / float(np.mean(effects)), 2.0)


def _null_space(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix.T @ matrix)
    return vectors[:, values < 1e-9]


def _corrections(observations: Observations) -> Float[np.ndarray, " strata"]:
    """Bessel's correction for each stratum."""
    return observations.stratum_sizes / np.maximum(observations.stratum_sizes - 1, 1)


def _to_units(observations: Observations) -> Scores:
    """The matrix that takes the rows' scores to each sampling unit's weighted total."""
    from scipy.sparse import csr_array

    weights = observations.weight * (1 if observations.cluster is None else observations.number)
    shape = (len(observations.repeats), observations.rows)
    return csr_array((weights, (observations.unit, observations.row)), shape)


def _to_stratum_means(observations: Observations) -> Scores:
    """A stratum with one unit has no scatter about its own mean, so it is centred at zero, which is cautious."""
    from scipy.sparse import csr_array

    sizes = observations.stratum_sizes[observations.stratum]
    weights = observations.weight * observations.number * (sizes > 1) / sizes
    shape = (len(observations.stratum_sizes), observations.rows)
    return csr_array((weights, (observations.stratum, observations.row)), shape)


def _centred_totals(observations: Observations, scores: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Some units at a time, with each one's total less the mean of its stratum."""
    to_units, means = _to_units(observations), _to_stratum_means(observations) @ scores
    for units in chunks(len(observations.repeats), scores.shape[1]):
        yield units, to_units[units] @ scores - means[observations.unit_stratum[units]]
