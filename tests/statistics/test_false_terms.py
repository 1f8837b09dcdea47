"""Weights, clusters, gaps, sparse margins and resampling must not look like evidence for a term."""

import numpy as np
import pytest

import jaxhllm as hllm
from jaxhllm.data.observations import Observations
from jaxhllm.data.survey import read_survey
from jaxhllm.statistics.critical_values import term_distribution
from jaxhllm.statistics.design_effects import effective_size
from jaxhllm.statistics.sparse_tables import bartlett_factor

ROWS = np.arange(1500)


def one_pair(seed, clusters=ROWS):
    """Only the first two of four columns depend on each other, whatever the clusters share."""
    random = np.random.default_rng(seed)
    cells = random.integers(3, size=(len(ROWS), 4))
    cells = np.where(random.random(cells.shape) < 0.6, cells[clusters], cells)
    cells[:, 1] = np.where(random.random(len(ROWS)) < 0.5, cells[:, 0], cells[:, 1])
    return cells


@pytest.mark.parametrize("keyword", ["weights", "counts"])
@pytest.mark.parametrize("options", [{"goal": "structure"}, {"select": "bic"}])
def test_unequal_weights(keyword, options):
    for seed in range(3):
        weights = np.random.default_rng(seed).lognormal(5, 1.2, len(ROWS))
        assert hllm.fit(one_pair(seed), **{keyword: weights}, **options).terms == [(0, 1)]


def test_clusters():
    cells, clusters = one_pair(0, ROWS % 50), ROWS % 50
    assert len(hllm.fit(cells, goal="structure").terms) > 1
    assert hllm.fit(cells, goal="structure", clusters=clusters).terms == [(0, 1)]


def test_clusters_of_equal_rows_are_worth_one_observation_each():
    dataset = read_survey(one_pair(0)[ROWS % 300], clusters=ROWS % 300)
    assert effective_size(dataset.survey, dataset.codes.T) == pytest.approx(300, rel=0.05)


def test_filled_in_cells():
    for seed in range(2):
        cells = np.where(
            np.random.default_rng(seed + 9).random((len(ROWS), 4)) < 0.45, np.nan, one_pair(seed)
        )
        assert hllm.fit(cells, goal="structure", loss="pseudo", lam=0.005).terms == [(0, 1)]


def test_sparse_margins():
    cells = np.random.default_rng(0).integers(28, size=(len(ROWS), 2))
    assert hllm.fit_terms(cells, []).report.deviance > 1.1 * 27**2
    assert hllm.fit(cells, goal="structure", lam=0.001).terms == []


@pytest.mark.parametrize("goal", ["prediction", "structure"])
def test_noise_is_not_stable(goal):
    noise = np.random.default_rng(0).integers(3, size=(len(ROWS), 4))
    assert not (hllm.bootstrap_terms(noise, goal=goal, resamples=20)["frequency"] >= 0.5).any()
    stable = hllm.bootstrap_terms(one_pair(0), goal=goal, resamples=5, clusters=ROWS // 3)
    assert (stable["term"][0], stable["frequency"][0]) == ((0, 1), 1)


def test_by_default_noise_beside_a_real_term_is_not_stable():
    assert hllm.bootstrap_terms(one_pair(1), resamples=10).to_numpy().tolist() == [[(0, 1), 2, 1.0]]


def test_the_printout_says_which_lam_was_chosen():
    model = hllm.fit(one_pair(0), goal="structure")
    tried = model.report.selection
    assert f"sought at lam {tried.lams[np.argmin(tried.scores)]:.4g}, chosen" in repr(model)
    assert "lam chosen" not in repr(model)


def test_the_correction_in_a_full_basis_is_williamss():
    rows, columns = np.array([20.0, 30, 50]), np.array([10.0, 90])
    williams = 1 + (np.sum(100 / rows) - 1) * (np.sum(100 / columns) - 1) / (6 * 100 * 2)
    assert bartlett_factor([np.eye(3)[:, 1:], np.eye(2)[:, 1:]], [rows, columns]) == pytest.approx(williams)


def test_a_smooth_term_of_a_huge_margin_keeps_its_few_degrees_of_freedom():
    random, line = np.random.default_rng(0), np.arange(500.0)[:, None]
    codes, weights = random.integers(500, size=(5, 4000)), random.uniform(0, 2, 4000)
    plain, weighted = (
        term_distribution(observations, codes, 1, [line] * 5).quantile(0.05)
        for observations in (Observations.of_counts(np.ones(4000)), Observations.of_weights(weights))
    )
    assert plain == pytest.approx(3.84, rel=0.05)
    assert weighted == pytest.approx(3.84 * np.mean(weights**2), rel=0.15)
