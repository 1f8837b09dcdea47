"""`goal="density"` as users call it."""

import numpy as np
import pandas as pd
import pytest

import jaxhllm as hllm
from jaxhllm.density.stage import with_likelihood

pytestmark = pytest.mark.usefixtures("optimized")
COLUMNS = 28


@pytest.fixture(scope="module")
def tables():
    """Three hidden causes, each of which switches on its own columns."""
    rng = np.random.default_rng(0)
    causes, loadings = rng.random((4000, 3)) < 0.3, 3.0 * (rng.random((3, COLUMNS)) < 0.5)
    table = pd.DataFrame(1 * (rng.logistic(size=(4000, COLUMNS)) < causes @ loadings - 2)).add_prefix("x")
    return table[:2000], table[2000:], loadings


@pytest.fixture(scope="module")
def model(tables):
    return hllm.fit(tables[0], goal="density")


def test_it_nears_the_true_likelihood_by_hidden_columns(tables, model):
    _, test, loadings = tables
    causes = np.indices((2, 2, 2)).reshape(3, -1).T
    logits, priors = causes @ loadings - 2, np.where(causes, 0.3, 0.7).prod(axis=1)
    truth = np.log(np.exp(test.to_numpy() @ logits.T - np.logaddexp(0, logits).sum(axis=1)) @ priors).mean()
    stage = model.report.likelihood
    assert stage.kept
    assert stage.after < stage.before
    assert model.hidden
    assert model.tally is not None
    assert truth - 0.2 < model.log_prob(test).mean() < truth + 0.03
    assert "held-out loss" in repr(model)


def test_the_bracket_serves_log_prob_and_survives_saving(tables, model, tmp_path):
    saved, constant = model.report.log_partition, model.log_partition()
    assert constant.attrs["lower"] == saved.lower < constant < saved.upper < saved.lower + 0.2
    fresh = model.log_partition(method="approximate")
    assert abs(fresh - constant) < 4 * fresh.standard_error + 0.05

    model.save(tmp_path / "model.hllm")
    loaded = hllm.load(tmp_path / "model.hllm")
    assert loaded.report == model.report
    assert loaded.options == {"goal": "density"}
    np.testing.assert_array_equal(loaded.log_prob(tables[1][:50]), model.log_prob(tables[1][:50]))
    assert model.with_table("x0", np.array([0.0, 1.0]), add=True).report.log_partition is None


def test_queries_agree_with_the_rows(tables, model):
    train, test, _ = tables
    assert np.abs(model.sample(2000, seed=0).mean() - train.mean()).max() < 0.06
    rows = test[:20]
    both = np.exp([model.log_prob(rows.assign(x0=level)) for level in (0, 1)])
    np.testing.assert_allclose(model.predict_proba(rows, "x0").T, both / both.sum(axis=0), rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"lam": 0.1},
        {"select": "bic"},
        {"refit": True},
        {"parameterization": "ising"},
        {"impossible": [{0: 1, 1: 0}]},
    ],
)
def test_options_that_it_cannot_honour_are_refused(options):
    with pytest.raises(ValueError, match="goal='density'"):
        hllm.fit([[0, 0], [1, 1], [0, 1]] * 5, goal="density", **options)


def test_one_column_needs_no_stage():
    model = hllm.fit(pd.DataFrame({"a": list("xxxy") * 5, "b": "same"}), goal="density")
    assert model.marginal("a").tolist() == pytest.approx([0.75, 0.25])


def test_a_default_fit_of_nearly_equal_measurements_gains_by_the_stage(monkeypatch):
    monkeypatch.setattr("jaxhllm.density.need._WIDE", 6)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        rng.normal(size=(2500, 1)) + rng.normal(size=(2500, 6)) * [0.05, 0.05, 0.1, 0.1, 0.03, 1]
    )
    train, test = table[:2000], table[2000:]
    model = hllm.fit(train)
    plain, again = (hllm.fit(train, **model.options | change) for change in ({"refit": False}, {}))
    assert model.report.likelihood.kept
    assert model.terms == plain.terms
    assert plain.report.likelihood is None
    score = model.log_prob(test).mean()
    assert model.report.log_partition.estimate == pytest.approx(model.log_partition(method="exact"), abs=1e-3)
    assert score > plain.log_prob(test, method="exact").mean() + 0.2
    assert again.log_prob(test).mean() == pytest.approx(score, abs=0.2)


def test_a_spurious_mode_of_the_fit_on_all_rows_is_trained_away(monkeypatch):
    def spoiled(design, model, *rest, **options):
        return with_likelihood(design, model.with_table(0, np.array([0.0, 9.0]), add=True), *rest, **options)

    monkeypatch.setattr("jaxhllm.density.stage.with_likelihood", spoiled)
    table = np.random.default_rng(0).integers(2, size=(400, 2))
    model = hllm.fit(table, goal="density")
    assert model.report.likelihood.before > 4
    assert model.log_prob(table).mean() == pytest.approx(-np.log(4), abs=0.02)
