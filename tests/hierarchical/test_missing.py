import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import jaxhllm as hllm
from tests.oracles import expand, random_counts, states_of

pytestmark = pytest.mark.usefixtures("optimized")
TRUTH = random_counts((2, 3, 2, 2), seed=7, rows=20_000, spread=0.8)
ROWS = expand(TRUTH)


def largest_error(model):
    """Of all pair marginals, against the table before any cell was removed."""
    pairs = [["a", "b"], ["a", "c"], ["a", "d"], ["b", "c"], ["b", "d"], ["c", "d"]]
    return max((model.marginal(pair) - ROWS.value_counts(pair, normalize=True)).abs().max() for pair in pairs)


def at_random():
    return ROWS.mask(np.random.default_rng(0).random(ROWS.shape) < 0.2)


def depending_on_a():
    chance = np.where(ROWS[["a"]] == 1, 0.55, 0.05) * [0, 1, 1, 1]
    return ROWS.mask(np.random.default_rng(0).random(ROWS.shape) < chance)


@pytest.mark.parametrize("loss", ["exact", "pseudo"])
@pytest.mark.parametrize("remove", [at_random, depending_on_a])
@pytest.mark.parametrize("lam", [1e-4, None])
def test_marginals_stay_right(loss, remove, lam):
    table = remove()
    model = hllm.fit(table, lam=lam, loss=loss)
    assert (model.report.observations, model.report.incomplete) == (20_000, table.isna().any(axis=1).sum())
    assert largest_error(model) < 0.012


def test_dropping_rows_is_biased_where_using_them_is_not():
    model = hllm.fit(depending_on_a(), lam=1e-4, missing="drop")
    assert largest_error(model) > 0.1
    assert "dropped" in repr(model)


def test_the_exact_loss_is_the_observed_data_likelihood():
    table = at_random().iloc[::40][["a", "b"]]
    states = states_of((2, 3))
    agrees = (table.isna().to_numpy()[:, None] | (table.to_numpy()[:, None] == states)).all(axis=2)

    def objective(weights):
        energy = weights[:2, None] + weights[2:5] + weights[5:].reshape(2, 3)
        shares = np.exp(energy.ravel() - np.logaddexp.reduce(energy.ravel()))
        return -np.log(agrees @ shares).mean() + 0.01 * np.linalg.norm(weights[5:])

    model = hllm.fit(table, lam=0.01)
    assert model.report.objective == pytest.approx(minimize(objective, np.linspace(0, 1, 11)).fun, rel=1e-7)
    assert "stationary" in model.report.proved


@pytest.mark.parametrize("loss", ["exact", "pseudo"])
def test_every_row_may_lack_a_value(loss):
    table = ROWS.iloc[::20].astype(object).reset_index(drop=True)
    table.iloc[::2] = table.iloc[::2].astype(float)
    for row in range(len(table)):
        table.iloc[row, row % 4] = [np.nan, None, pd.NA][row % 3]
    model = hllm.fit(table, loss=loss)
    assert model.levels == {"a": (0, 1), "b": (0, 1, 2), "c": (0, 1), "d": (0, 1)}
    assert model.report.observations == 1000
    assert largest_error(model) < 0.04
    with pytest.raises(ValueError, match="missing='use'"):
        hllm.fit(table, missing="drop")


def test_missing_as_a_level():
    table = depending_on_a()
    model = hllm.fit(table, lam=0.001, missing="level")
    assert model.levels["c"] == (0, 1, None)
    np.testing.assert_allclose(
        model.log_prob(table), hllm.fit(table.fillna(9), lam=0.001).log_prob(table.fillna(9)), atol=1e-5
    )


def test_imputation_does_not_depend_on_the_order_of_rows_or_columns():
    table = at_random().iloc[::10]
    first, second = (hllm.fit(each, lam=0.01, loss="pseudo") for each in (table, table.iloc[::-1, ::-1]))
    assert first.report == second.report
