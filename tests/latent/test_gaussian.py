"""Gaussian latent trees, against dense linear algebra."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

import jaxhllm as hllm
from benchmarks.latent import planted

PAIRS = [(0, 7), (1, 7), (2, 7), (2, 3), (7, 8), (4, 8), (5, 8), (6, 8)]
TRUTH = planted.topology(7, PAIRS, np.linspace(0.2, 0.5, 8))
SCALES = np.array([1, -2, 0.01, 100, -1, 1, 3])


@pytest.fixture(scope="module")
def table():
    rows = np.random.default_rng(0).multivariate_normal(np.zeros(7), np.exp(-TRUTH.distances()), 8000)
    return pd.DataFrame(rows * SCALES + 50)


@pytest.fixture(scope="module")
def model(table):
    return hllm.latent.tree(table)


def dense(model, correlations=None):
    """The mean and covariance of all nodes, from the tree's precision matrix."""
    precision = np.eye(9)
    for pair, rho in zip(
        model.shape.pairs, model.correlations if correlations is None else correlations, strict=True
    ):
        precision[np.ix_(pair, pair)] += np.array([[rho, -1], [-1, rho]]) * rho / (1 - rho**2)
    scales = np.append(model.scales, [1, 1])
    return np.append(model.means, [0, 0]), np.linalg.inv(precision) * np.outer(scales, scales)


def conditional(model, row):
    (mean, covariance), known = dense(model), np.flatnonzero(~np.isnan(row))
    slopes = np.linalg.solve(covariance[np.ix_(known, known)], covariance[known]).T
    return mean + slopes @ (row[known] - mean[known]), covariance - slopes @ covariance[known]


@pytest.mark.parametrize("method", ["nj", "rg", "clnj", "clrg", "regclnj", "regclrg"])
def test_a_planted_tree_is_found_with_its_signs(table, method):
    model = hllm.latent.gaussian_tree(table, method=method)
    assert planted.same(model.topology(), TRUTH)
    found = model.marginal(list(table)).covariance / np.outer(SCALES, SCALES)
    assert np.allclose(found, np.exp(-TRUTH.distances()), atol=0.05)


def test_the_fit_is_a_maximum(table, model):
    def loss(links):
        mean, covariance = dense(model, np.tanh(links))
        return (
            -multivariate_normal(mean[:7] / SCALES, covariance[:7, :7] / np.outer(SCALES, SCALES))
            .logpdf(table / SCALES)
            .sum()
        )

    start = np.arctanh(model.correlations)
    assert -loss(start) - len(table) * np.log(np.abs(SCALES)).sum() == pytest.approx(
        model.report.log_likelihood
    )
    assert loss(start) - minimize(loss, start, options={"maxiter": 5}).fun < 0.05


def test_queries_with_gaps(table, model):
    rows = table[:12].mask(np.random.default_rng(0).random((12, 7)) < 0.4)
    mean, covariance = dense(model)
    logs, filled, posterior = (
        model.log_prob(rows),
        model.impute(rows),
        model.posterior(rows[rows.columns[::-1]]),
    )
    for place, row in enumerate(rows.to_numpy()):
        known = np.flatnonzero(~np.isnan(row))
        gap, block = (row - mean[:7])[known], covariance[np.ix_(known, known)]
        assert logs[place] == pytest.approx(
            -(gap @ np.linalg.solve(block, gap) + np.linalg.slogdet(2 * np.pi * block)[1]) / 2
        )
        centre, spread = conditional(model, row)
        assert np.allclose(filled.iloc[place], centre[:7])
        assert np.allclose(
            posterior.iloc[place], np.column_stack([centre[7:], np.sqrt(np.diag(spread)[7:])]).ravel()
        )
        normal = model.marginal(model.shape.names, given=rows.iloc[place])
        assert np.allclose(normal.mean, centre)
        assert np.allclose(normal.covariance, spread)
    assert np.allclose(
        model.predict(rows.drop(columns=3), 3),
        model.impute(rows.reindex(columns=[0, 1, 2, 4, 5, 6]).reindex(columns=range(7)))[3],
    )
    assert len(model.posterior(rows[:0])) == len(model.log_prob(rows[:0])) == 0


def test_draws(model):
    drawn = model.sample(40_000, seed=0, given={0: 51.0}, hidden=True)
    centre, spread = conditional(model, np.array([51.0, *[np.nan] * 8]))
    assert (drawn[0] == 51).all()
    scales = np.sqrt(np.diag(spread)[1:])
    assert np.allclose((drawn.mean() - centre).iloc[1:] / scales, 0, atol=0.03)
    assert np.allclose((drawn.cov() - spread).iloc[1:, 1:] / np.outer(scales, scales), 0, atol=0.03)


def test_cells_that_are_missing_at_random_bias_nothing(table):
    holed = table.copy()
    holed.loc[table[0] > 50, 5] = np.nan
    model = hllm.latent.gaussian_tree(holed)
    assert abs(holed[5].mean() - 50) > 0.2
    assert model.means[5] == pytest.approx(50, abs=0.06)
    assert model.log_prob(holed).sum() == pytest.approx(model.report.log_likelihood)


def test_counts_equal_repeated_rows(table):
    counts = np.arange(600) % 3
    weighted = hllm.latent.tree(table[:600], counts=counts)
    repeated = hllm.latent.tree(table[:600].loc[np.repeat(np.arange(600), counts)])
    assert weighted.report.bic == pytest.approx(repeated.report.bic)


@pytest.mark.parametrize("method", ["clnj", "rg", "regclnj"])
def test_constant_isolated_and_duplicated_columns(table, method):
    odd = table.assign(same=0.1, noise=np.random.default_rng(1).normal(size=len(table)), copy=table[0])
    model = hllm.latent.tree(odd, method=method)
    assert not {"same", "noise"} & {name for term in model.terms for name in term}
    assert model.log_prob(odd).sum() == pytest.approx(model.report.log_likelihood)
    assert np.allclose(model.predict(odd, "copy"), table[0], atol=1e-4)
    assert (model.sample(3, seed=0)["same"] == 0.1).all()
    assert np.isneginf(model.log_prob(odd[:1].assign(same=0.2))).all()


def test_files_and_exports(table, model, tmp_path):
    model.save(tmp_path / "tree")
    loaded = hllm.load(tmp_path / "tree")
    assert loaded.log_prob(table).equals(model.log_prob(table))
    assert (loaded.report, loaded.to_newick()) == (model.report, model.to_newick())
    assert model.to_networkx().edges[2, 3]["correlation"] == pytest.approx(table[2].corr(table[3]))


def test_whole_numbers_can_be_measurements(table):
    assert planted.same(hllm.latent.tree((table * 10_000).round()).topology(), TRUTH)


def test_bad_input(table, model):
    with pytest.raises(ValueError, match="symmetric matrix"):
        hllm.latent.tree(table.corr())
    with pytest.raises(ValueError, match="Column 'name' holds 'x'"):
        hllm.latent.gaussian_tree(table.assign(name="x"))
    with pytest.raises(ValueError, match="infinity in row 0 of column 'far'"):
        hllm.latent.gaussian_tree(table.assign(far=np.inf))
    with pytest.raises(ValueError, match=r"lacks the column\(s\) 6"):
        model.log_prob(table.drop(columns=6))


def test_draws_are_fresh_unless_a_seed_is_given():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(200, 1)) + rng.normal(size=(200, 3)))
    model, gaps = hllm.latent.gaussian_tree(rows), rows.mask(rows > 0)
    for draw in (partial(model.sample, 5), partial(model.impute, gaps, draw=True)):
        assert not draw().equals(draw())
        assert draw(seed=1).equals(draw(seed=1))
    assert model.report == hllm.latent.gaussian_tree(rows).report
    with pytest.raises(ValueError, match="limit"):
        model.sample(10**11)
