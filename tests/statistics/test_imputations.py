"""Multiple imputation, Rubin's rules and the intervals of marginals."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxhllm as hllm
from jaxhllm.data.observations import Observations
from jaxhllm.model import intervals
from jaxhllm.tuning.splits import bootstrap_counts

COLUMNS = ["ideology", "vote", "age"]
TERMS = [("ideology", "vote"), ("vote", "age")]


@pytest.fixture(scope="module")
def whole():
    return hllm.datasets.anes96()[COLUMNS]


@pytest.fixture(scope="module")
def table(whole):
    """Votes are missing far more often among the young."""
    chance = np.outer(np.where(whole["age"] == "under 35", 0.6, 0.2), [0.5, 1, 0])
    return whole.mask(np.random.default_rng(0).random(whole.shape) < chance)


@pytest.fixture(scope="module")
def imputations(table):
    return hllm.multiple_impute(table, m=40, seed=0)


def test_frames_are_complete_keep_observed_cells_and_repeat(table, imputations):
    assert len(imputations) == 40
    for frame in imputations:
        assert frame.notna().all(axis=None)
        pd.testing.assert_frame_equal(frame.where(table.notna()), table)
    assert not imputations[0].equals(imputations[1])
    pd.testing.assert_frame_equal(hllm.multiple_impute(table, m=2, seed=0)[1], imputations[1])


@pytest.mark.parametrize("loss", ["exact", "pseudo"])
def test_pooled_effects_and_errors_are_those_of_the_observed_likelihood(table, imputations, loss):
    drawn = imputations if loss == "exact" else hllm.multiple_impute(table, m=20, loss=loss)
    pooled, direct = (hllm.fit_terms(rows, combinations(COLUMNS, 2)).effects() for rows in (drawn, table))
    assert ((pooled["estimate"] - direct["estimate"]).abs() < 0.5 * direct["standard_error"]).all()
    assert (pooled["standard_error"] / direct["standard_error"]).mean() == pytest.approx(1, abs=0.1)


def test_rubins_rules_by_hand(imputations, tmp_path):
    frames = [frame[["vote", "age"]] for frame in imputations[:5]]
    tables = np.array([pd.crosstab(frame["vote"], frame["age"]).to_numpy()[:, [0, 2]] for frame in frames])
    estimates, within = np.log(tables).reshape(5, 4) @ [1, -1, -1, 1], (1 / tables).sum(axis=(1, 2)).mean()
    total = within + 1.2 * estimates.var(ddof=1)
    df = 4 * (total / (total - within)) ** 2
    hllm.fit_terms(frames, [("vote", "age")]).save(tmp_path / "pooled")
    effect = hllm.load(tmp_path / "pooled").effects(coding="reference").iloc[-1]
    upper = estimates.mean() + stats.t(df).ppf(0.975) * total**0.5
    assert effect[["estimate", "standard_error", "df", "upper"]].tolist() == pytest.approx(
        [estimates.mean(), total**0.5, df, upper], rel=1e-6
    )


def test_a_pooled_test_of_one_parameter_is_its_t_test(imputations):
    pair, orders = ("ideology", "vote"), {"ideology": ["liberal", "moderate", "conservative"]}
    chosen = imputations[:5][list(pair)]
    none, linear, full = (
        hllm.fit_terms(chosen, terms, ordinal=orders, degree=degree)
        for terms, degree in [([], None), ([pair], 1), ([pair], None)]
    )
    assert hllm.anova(none, linear).statistic == pytest.approx(
        linear.effects(coding="reference")["z"].iloc[-1] ** 2
    )
    assert (hllm.anova(linear, full).df, hllm.anova(none, full).df) == (1, 2)
    # With equal frames nothing is added, and Wald's test of the curvature is near the likelihood ratio.
    fits = [
        [hllm.fit_terms(rows, [pair], ordinal=orders, degree=degree) for degree in (1, None)]
        for rows in ([chosen[0]] * 2, chosen[0])
    ]
    assert hllm.anova(*fits[0]).p_value == pytest.approx(hllm.anova(*fits[1]).p_value, abs=0.02)


@pytest.mark.parametrize("form", ["column", "array", "series"])
def test_rows_with_counts_are_split_among_their_completions(table, imputations, form):
    series = table.value_counts(dropna=False)
    cells = series.reset_index()
    rows, counts = {
        "column": (cells, "count"),
        "array": (cells[COLUMNS], series.to_numpy()),
        "series": (series, None),
    }[form]
    drawn = hllm.multiple_impute(rows, m=10, counts=counts)
    assert (
        drawn[0].groupby("age")["count"].sum().tolist() == table["age"].value_counts().sort_index().tolist()
    )
    assert len(drawn[0]) > len(cells)
    found, expected = (hllm.fit_terms(own, TERMS).marginal("vote")["Dole"] for own in (drawn, imputations))
    assert found == pytest.approx(expected, abs=0.015)


def test_the_design_informs_the_draws_and_goes_on_to_the_fit(whole):
    random = np.random.default_rng(0)
    table = whole[["vote", "age"]].assign(region=(whole["ideology"] == "conservative") * 1, weight=1.0)
    table.loc[table["region"] == 1, "weight"], table.loc[0, "weight"] = 3.0, 0.0
    truth = np.average(table["vote"] == "Dole", weights=table["weight"])
    table["vote"] = table["vote"].mask(random.random(len(table)) < 0.1 + 0.6 * table["region"])
    table.loc[0, ["vote", "age"]] = None, "unborn"
    drawn = hllm.multiple_impute(table, m=5, weights="weight", strata="region")
    assert drawn[0].notna().all(axis=None)
    assert drawn[0].loc[0, "age"] == "unborn"
    model = hllm.fit_terms(drawn, [])
    assert (model.report.design_df, list(model.levels)) == (len(table) - 3, ["vote", "age"])
    assert model.marginal("vote")["Dole"] == pytest.approx(truth, abs=0.03)


def test_drawn_cells_are_as_alike_within_many_clusters_as_observed_ones():
    random, town = np.random.default_rng(0), np.arange(1500) // 15
    y = random.normal(size=100)[town] + random.normal(size=1500) > 0
    whole = pd.DataFrame({"x": random.integers(2, size=1500), "y": y, "town": town})
    drawn = hllm.multiple_impute(
        whole.assign(y=whole["y"].mask(random.random(1500) < 0.4)), 5, clusters="town"
    )
    spreads = [frame["y"].astype(float).groupby(town).mean().var() for frame in (whole, *drawn)]
    # Draws that ignored the towns would leave about half.
    assert np.mean(spreads[1:]) == pytest.approx(spreads[0], rel=0.12)


def test_numbers_keep_their_spread_and_unused_levels_stay_unused():
    random = np.random.default_rng(0)
    x = random.normal(size=500)
    grade = pd.cut(x + random.normal(size=500), [-9, -1, 0, 1, 9, 10], labels=list("abcde"))
    table = pd.DataFrame({"x": x.round(2), "grade": grade}).mask(random.random((500, 2)) < 0.3)
    drawn = hllm.multiple_impute(table, m=10)
    filled = pd.concat([frame[table.isna().any(axis=1)] for frame in drawn])
    assert filled.dtypes.equals(table.dtypes)
    assert "e" not in set(filled["grade"])
    assert filled["x"].std() == pytest.approx(1, abs=0.12)
    assert filled["x"].corr(filled["grade"].cat.codes) == pytest.approx(0.66, abs=0.08)
    assert hllm.fit_terms(drawn, [("x", "grade")], degree=1).effects(points=2)["p_value"].iloc[-1] < 1e-4


def test_what_cannot_be_imputed_or_pooled_is_refused(whole, table, imputations):
    assert hllm.multiple_impute(whole, m=2)[1].equals(whole)
    for call, message in [
        (lambda: hllm.multiple_impute(table, m=0), "m=0"),
        (lambda: hllm.multiple_impute(table, missing="drop"), "no gaps"),
        (lambda: hllm.fit(imputations), "40 imputations"),
        (lambda: hllm.fit_terms(imputations[:1], TERMS), "at least two"),
        (lambda: hllm.fit_terms([whole, table], TERMS), "missing cells"),
        (lambda: hllm.graphs.chow_liu(whole).marginal("vote", confidence=0.95), "bootstrap_marginal"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_bootstrap_of_few_clusters_has_the_designs_variance():
    values, places = np.array([1.0, 4.0, 2.0, 3.0, 9.0]), np.arange(5)
    sample = Observations(5, places, np.ones(5, int), np.ones(5), np.array([0, 0, 1, 1, 1]), places, True)
    random = np.random.default_rng(0)
    totals = [bootstrap_counts(sample, random) @ values for _ in range(4000)]
    assert np.var(totals) == pytest.approx(2 * values[:2].var(ddof=1) + 3 * values[2:].var(ddof=1), rel=0.06)


@pytest.mark.parametrize("drawn", [False, True])
def test_a_conditional_share_has_the_binomial_error(whole, drawn, monkeypatch, tmp_path):
    monkeypatch.setattr(intervals, "_MOST_STATES", 1 if drawn else 100)
    hllm.fit_terms(whole, TERMS).save(tmp_path / "model")
    found = hllm.load(tmp_path / "model").marginal("vote", {"age": "under 35"}, confidence=0.9).loc["Dole"]
    counts = whole.loc[whole["age"] == "under 35", "vote"].value_counts()
    share, reach = counts["Dole"] / counts.sum(), stats.norm.ppf(0.95) * np.sqrt((1 / counts).sum())
    odds = counts["Dole"] / counts["Clinton"] * np.exp([-reach, reach])
    expected = [share, np.sqrt(share * (1 - share) / counts.sum()), *odds / (1 + odds)]
    assert found.tolist() == pytest.approx(expected, rel=0.02 if drawn else 1e-6)


def test_errors_in_a_basis_match_finite_differences():
    cells, counts = list(product(range(4), range(3))), np.random.default_rng(0).integers(20, 90, 12)

    def fitted(counts):
        return hllm.fit_terms(cells, [(0, 1)], counts=counts, ordinal=[0, 1], degree=1)

    # A statistic that ignores the total has this variance under the fitted multinomial.
    expected = counts.sum() * fitted(counts).marginal([0, 1]).to_numpy()
    base = fitted(expected).marginal(1, {0: 2}).to_numpy()
    slopes = (
        np.array([fitted(expected + 1e-3 * step).marginal(1, {0: 2}) - base for step in np.eye(12)]) / 1e-3
    )
    found = fitted(counts).marginal(1, {0: 2}, confidence=0.95)["standard_error"]
    assert found.tolist() == pytest.approx(np.sqrt(expected @ slopes**2), rel=1e-3)


def test_the_bootstrap_of_a_marginal_agrees_with_the_delta_method(table):
    given = {"age": "under 35"}
    expected = hllm.fit_terms(table, combinations(COLUMNS, 2)).marginal("vote", given, confidence=0.95)
    found = hllm.bootstrap_marginal(table, "vote", given, resamples=100)
    assert found["standard_error"].tolist() == pytest.approx(expected["standard_error"].tolist(), rel=0.2)
    assert found.to_numpy() == pytest.approx(expected.to_numpy(), abs=0.02)
