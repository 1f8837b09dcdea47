"""Models with scores, against published figures, Poisson regressions and plain optimisation."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import jaxhllm as hllm
from jaxhllm.hierarchical.design import Design
from jaxhllm.statistics import choices
from jaxhllm.statistics.sample import Sample
from tests.oracles import expand, pseudo_from_joint, random_counts, states_of

PAIR = [("ses", "mental")]
# Srole et al. (1978): parents' socioeconomic status against mental health, from "well" to "impaired".
COUNTS = [64, 94, 58, 46, 57, 94, 54, 40, 57, 105, 65, 60, 72, 141, 77, 94, 36, 97, 54, 78, 21, 71, 54, 71]
MENTAL = pd.DataFrame(states_of((6, 4)), columns=["ses", "mental"]).assign(count=COUNTS)
THREE = random_counts((4, 3, 5), seed=1, spread=0.3)


def fit(table=MENTAL, terms=PAIR, ordinal=("ses", "mental"), **options):
    return hllm.fit_terms(
        table, terms, counts="count" if "count" in table else None, ordinal=list(ordinal), **options
    )


def slope(model):
    """With equally spaced scores, the log odds ratio of neighbouring levels."""
    return model.effects(coding="reference").query("order == 2").iloc[0]


def poisson_regression(table, products):
    """The deviance, fitted counts and leverages of main effects and these products."""
    mains = pd.get_dummies(table.drop(columns="count").astype(str), drop_first=True).to_numpy(float)
    design, counts = np.column_stack([np.ones(len(table)), mains, *products]), table["count"].to_numpy()
    logs = np.log(counts + 0.5)
    for _ in range(25):
        roots = np.exp(logs / 2)
        logs = design @ np.linalg.lstsq(design * roots[:, None], roots * (logs + counts / roots**2 - 1))[0]
    leverages = np.sum(np.linalg.qr(design * np.exp(logs / 2)[:, None])[0] ** 2, axis=1)
    return 2 * counts @ (np.log(counts.clip(1)) - logs), np.exp(logs), leverages


@pytest.mark.parametrize(
    ("options", "df", "deviance"),
    [
        ({"degree": 1}, 14, 9.8951),
        ({"degree": {"ses": 1}}, 12, 6.2808),
        ({"degree": 1, "ordinal": ["mental"]}, 10, 6.8293),
        ({"degree": 5}, 0, 0),
        ({}, 0, 0),
    ],
)
def test_published_deviances(options, df, deviance):
    report = fit(**options).report
    assert (report.df, round(report.deviance, 4), report.parameters) == (df, deviance, 23 - df)


def test_the_linear_by_linear_coefficient_survives_saving(tmp_path):
    fit(degree=1).save(tmp_path / "model")
    found = slope(hllm.load(tmp_path / "model"))
    assert (round(found["estimate"], 6), round(found["standard_error"], 6)) == (0.090687, 0.015006)


@pytest.mark.parametrize("newton", [True, False])
def test_a_triple_with_an_empty_level_is_a_poisson_regression(newton, monkeypatch):
    monkeypatch.setattr(choices, "MAX_PARAMETERS", 4096 * newton)
    table = THREE[THREE["c"] != 2]
    a, b, c = table["a"], table["b"], table["c"]
    products = [
        a * c,
        a * c**2,
        *(x * (b == level) for level in (1, 2) for x in (a, c, c**2, a * c, a * c**2)),
    ]
    deviance, fitted, leverages = poisson_regression(table, products)
    table = table.assign(c=pd.Categorical(c, range(5), ordered=True))
    model = fit(table, [("a", "b", "c")], ["a"], degree={"a": 1, "c": 2})
    assert model.report.deviance == pytest.approx(deviance, abs=1e-5)
    assert model.report.df == round(len(table) - leverages.sum())
    found = hllm.residuals(model, table, counts="count")
    np.testing.assert_allclose(found["fitted"], fitted, rtol=1e-4)
    if newton:
        expected = (table["count"] - fitted) / np.sqrt(fitted * (1 - leverages))
        np.testing.assert_allclose(found["standardised"], expected, atol=1e-6)


def test_anova_compares_degrees():
    linear, rows, full = fit(degree=1), fit(degree={"ses": 1}), fit()
    tests = [hllm.anova(*pair) for pair in [(fit(terms=[]), linear), (linear, rows), (rows, full)]]
    assert [test.df for test in tests] == [1, 2, 12]
    np.testing.assert_allclose([test.statistic for test in tests], [37.5228, 3.6143, 6.2808], atol=2e-4)
    with pytest.raises(ValueError, match=r"not nested.*'mental' a lower degree"):
        hllm.anova(rows, fit(degree={"mental": 1}))


def test_a_survey_of_equal_weights_has_about_the_plain_errors_and_tests():
    rows = expand(MENTAL)
    none, linear, full = (
        fit(rows, weights=np.ones(len(rows)), **options) for options in ({"terms": []}, {"degree": 1}, {})
    )
    assert slope(linear)["standard_error"] == pytest.approx(0.015006, rel=0.03)
    assert hllm.anova(none, linear).statistic == pytest.approx(37.5, rel=0.1)
    assert hllm.anova(linear, full).p_value == pytest.approx(fit(degree=1).report.p_value, abs=0.05)
    assert linear.report.p_value == pytest.approx(fit(degree=1).report.p_value, abs=0.05)


def log_joint(parameters):
    logs = parameters[:6, None] + parameters[6:10] + parameters[10] * np.outer(range(6), range(4))
    return logs - np.logaddexp.reduce(logs, axis=None)


def test_the_pseudo_likelihood_is_maximised():
    best = minimize(lambda x: -pseudo_from_joint(log_joint(x)).ravel() @ COUNTS, np.zeros(11)).x
    found = slope(fit(degree=1, loss="pseudo"))
    assert found["estimate"] == pytest.approx(best[-1], abs=1e-5)
    assert found["standard_error"] == pytest.approx(0.015, rel=0.03)


def test_gaps_count_through_the_observed_information():
    extra = np.array([90, 10, 10, 10, 10, 90])
    gaps = pd.DataFrame({"ses": range(6), "mental": np.nan, "count": extra})

    def loss(x):
        return -log_joint(x).ravel() @ COUNTS - np.logaddexp.reduce(log_joint(x), axis=1) @ extra

    best, steps = minimize(loss, np.zeros(11)).x, 1e-3 * np.eye(11)
    hessian = [
        [loss(best + a + b) - loss(best + a - b) - loss(best - a + b) + loss(best - a - b) for a in steps]
        for b in steps
    ]
    error = np.sqrt(np.linalg.pinv(np.array(hessian) / 4e-6, rtol=1e-7)[-1, -1])
    found = slope(fit(pd.concat([MENTAL, gaps]), degree=1))
    np.testing.assert_allclose(
        found[["estimate", "standard_error"]].astype(float), [best[-1], error], rtol=1e-3
    )


def test_scores_that_separate_the_rows_have_no_maximum():
    with pytest.warns(hllm.ConvergenceWarning, match="has no maximum"):
        fit(pd.DataFrame({"ses": [0, 1, 2], "mental": [0, 1, 2], "count": 9}), degree=1)


def test_a_refit_keeps_the_degree():
    model = hllm.fit(MENTAL, counts="count", ordinal=["ses", "mental"], degree=1, lam=0.01, refit=True)
    assert (model.report.df, round(model.report.deviance, 4)) == (14, 9.8951)


def test_conditionals_in_a_basis_agree_with_their_design_matrix():
    design = Design.read(THREE, "count", ordinal=["a", "c"], degree=2, loss="pseudo")
    sample, random = Sample.of(design), np.random.default_rng(0)
    coding = sample.coding([(0, 1, 2)], "standardized")
    for block in choices.choices(sample, coding):
        weights, parameters = random.random(block.counts.shape), random.normal(size=coding.count)
        for method, argument in (("energies", parameters), ("total", weights), ("scatter", weights)):
            expected = getattr(choices.Choices, method)(block, argument)
            np.testing.assert_allclose(getattr(block, method)(argument), expected, atol=1e-9)
        np.testing.assert_allclose(
            block.sums(weights).toarray(), choices.Choices.sums(block, weights).toarray(), atol=1e-9
        )
