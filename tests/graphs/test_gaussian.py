"""Graphs of continuous columns."""

from math import inf

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal
from sklearn.covariance import graphical_lasso

import jaxhllm as hllm

RING = [(0, 1), (0, 7), (1, 2), (2, 3), (3, 4), (4, 5), (5, 6), (6, 7)]
PRECISION, RESIDUAL = np.eye(8), np.zeros((8, 8))
for edge, size in zip(RING, [0.3, -0.2, 0.25, -0.3, 0.2, 0.22, -0.24, 0.21], strict=True):
    PRECISION[edge] = PRECISION[edge[::-1]] = size
    RESIDUAL[edge] = RESIDUAL[edge[::-1]] = size / 2 * (abs(size) == 0.3)
MARKOV = np.linalg.inv(PRECISION)


def draw(covariance, rows):
    return np.random.default_rng(0).multivariate_normal(np.arange(8), covariance, rows)


@pytest.mark.parametrize("test", ["information", "covariance"])
def test_exact_separators_return_the_precision(test):
    found = hllm.graphs.gaussian_separators(MARKOV, observations=100, test=test, threshold=1e-8)
    assert found.edges == RING
    np.testing.assert_allclose(found.precision, PRECISION, atol=1e-6)


def test_sampled_separators_do_not_depend_on_units():
    rows = pd.DataFrame(draw(MARKOV, 3000) * 10.0 ** np.arange(-4, 4), columns=list("abcdefgh"))
    found = hllm.graphs.gaussian_separators(rows)
    assert found.edges == [(rows.columns[a], rows.columns[b]) for a, b in RING]
    scales = rows.std().to_numpy()
    oracle = multivariate_normal(found.mean / scales, found.covariance / np.outer(scales, scales))
    np.testing.assert_allclose(
        found.log_prob(rows.iloc[:, ::-1]), oracle.logpdf(rows / scales) - np.log(scales).sum()
    )


def test_an_exact_covariance_splits_into_its_parts():
    found = hllm.graphs.decompose_covariance(
        MARKOV - RESIDUAL, observations=100, lam=0, bound=0.3, standardize=False
    )
    np.testing.assert_allclose(found.precision, PRECISION, atol=1e-6)
    np.testing.assert_allclose(found.residual, RESIDUAL, atol=1e-6)
    assert found.residual_edges == [(0, 1), (2, 3)]


def test_the_limits_are_the_graphical_lasso_and_soft_thresholding():
    rows = draw(MARKOV, 200)
    correlations, scales = np.corrcoef(rows.T), np.outer(rows.std(axis=0), rows.std(axis=0))
    lasso, soft = (hllm.graphs.decompose_covariance(rows, lam=0.1, bound=bound) for bound in (inf, 1e-7))
    expected = graphical_lasso(correlations, 0.1, tol=1e-9, enet_tol=1e-11)[1]
    np.testing.assert_allclose(lasso.precision * scales, expected, atol=1e-5)
    thresholded = correlations - np.clip(correlations, -0.1, 0.1) + 0.1 * np.eye(8)
    np.testing.assert_allclose(soft.covariance / scales, thresholded, atol=1e-5)


def test_defaults_find_the_residual_edges():
    found = hllm.graphs.decompose_covariance(draw(MARKOV - RESIDUAL, 20_000))
    assert found.edges == RING
    assert found.residual_edges == [(0, 1), (2, 3)]


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        (MARKOV, {}, "Pass observations="),
        ([[1, 2], [3, 4]], {"observations": 9}, "symmetric"),
        ([[1, 2], [2, 1]], {"observations": 9}, "negative eigenvalue"),
        ([[1, 0.1], [2, 0.1], [3, 0.1]], {}, "1 do not vary"),
        ([[1, np.nan], [2, 1], [3, 0]], {}, "NaN in row 0 of column 1"),
        ([[1, "a"], [2, "b"]], {}, "'a', which is not a number"),
    ],
)
def test_bad_input_names_its_cause(table, options, cause):
    with pytest.raises(ValueError, match=cause):
        hllm.graphs.decompose_covariance(table, **options)


def test_a_long_random_walk_gets_the_precision_that_matches_its_edges():
    rows = np.random.default_rng(0).normal(size=(2000, 70)).cumsum(axis=1)
    found = hllm.graphs.gaussian_separators(rows, max_size=1)
    assert found.edges == [(column, column + 1) for column in range(69)]
    np.testing.assert_allclose(np.diag(found.covariance, 1), np.diag(np.cov(rows.T, bias=True), 1), rtol=1e-7)


def test_both_solvers_give_the_same_precision(monkeypatch):
    monkeypatch.setattr("jaxhllm.graphs.gaussian._NEWTON_EDGES", 0)
    monkeypatch.setattr("jaxhllm.graphs.gaussian._NEWTON_EDGES_A_COLUMN", 0)
    found = hllm.graphs.gaussian_separators(MARKOV, observations=100, threshold=1e-8)
    np.testing.assert_allclose(found.precision, PRECISION, atol=1e-6)


def test_a_covariance_may_have_rounding_error_in_place_of_zeros():
    # As from an inversion. Two independent causes have one effect, and the columns are in different units.
    scales = np.outer([1e4, 1, 1e-4], [1e4, 1, 1e-4])
    covariance = np.array([[1, 1e-17, 0.5], [-3e-17, 1, 0.5], [0.5, 0.5, 1]]) * scales
    found = hllm.graphs.decompose_covariance(covariance, observations=500, lam=0, bound=inf)
    np.testing.assert_allclose(found.precision, np.linalg.inv(covariance / scales) / scales, rtol=1e-5)
    with pytest.raises(ValueError, match="Pass observations="):
        hllm.graphs.gaussian_separators(covariance)
