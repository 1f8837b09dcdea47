"""Queries speak in the units of numeric columns."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import jaxhllm as hllm
from jaxhllm.data.table import read_table
from jaxhllm.factors.tensors import pack_bases, pack_tables
from jaxhllm.model.report import Report

REPORT = Report(objective=0.0, converged=True, loss="exact", observations=100)
START = pd.Timestamp("2020-01-01")


def standardised(values, shares):
    centred = values - shares @ values
    return centred / np.sqrt(shares @ centred**2)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": [f"person {number}" for number in range(2000)],
            "age": rng.integers(18, 200, 2000),
            "pay": np.where(rng.random(2000) < 0.3, 0, rng.lognormal(3, 0.5, 2000).round(2)),
            "day": START + pd.to_timedelta(rng.integers(900, size=2000), unit="D"),
            "kids": rng.integers(4, size=2000),
        }
    )


@pytest.fixture(scope="module")
def model(table):
    """Pay rises with age, and falls with the day. The number of children is U-shaped in age."""
    with pytest.warns(UserWarning, match="'id'"):
        variables = read_table(table, None).variables
    shares = [variables.frequencies[name] for name in variables.names]
    lines = [standardised(np.arange(len(share)), share) for share in shares]
    bases = [
        np.column_stack([line, standardised(line**2, share)])
        for line, share in zip(lines, shares, strict=True)
    ]
    terms = [((0, 1), np.array([[0.8]])), ((1, 2), np.array([[-0.5]])), ((0, 3), np.array([[0], [0.5]]))]
    mains = pack_tables(((place,), np.log(share)) for place, share in enumerate(shares))
    return hllm.Model(variables, [*mains, *pack_bases(terms, bases)], REPORT)


@pytest.fixture(scope="module")
def joint(model):
    return model.marginal(["age", "pay"]).to_numpy().reshape(len(model.levels["age"]), -1)


def test_a_number_is_conditioned_on_as_its_bin(model, joint):
    row = joint[pd.IntervalIndex(model.levels["age"]).get_loc(40)]
    shares = model.marginal("pay", {"age": 40})
    np.testing.assert_allclose(shares, row / row.sum())
    assert shares[0.0] == shares.iloc[0]
    rows = pd.DataFrame({"age": [40], "pay": None, "day": None, "kids": None})
    assert model.log_prob(rows)[0] == pytest.approx(np.log(row.sum()))
    assert model.predict(rows, "pay")[0] == pytest.approx(shares @ model.variables.bins["pay"].means)


@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-9), ("approximate", 0.01)])
def test_a_bin_counts_by_its_share_of_an_interval(model, joint, method, tolerance):
    interval = pd.Interval(30, 61, "left")
    inside = [np.mean([age in interval for age in range(b.left, b.right + 1)]) for b in model.levels["age"]]
    found = model.marginal("pay", {"age": interval}, method=method)
    np.testing.assert_allclose(found, inside @ joint / (inside @ joint).sum(), atol=tolerance)
    given = {"age": interval, "pay": pd.Interval(10.005, 20.0), "kids": pd.Interval(1, 3)}
    given["day"] = pd.Interval(START + pd.Timedelta(days=100.5), START + pd.Timedelta(days=200))
    drawn = model.sample(2000, given=given, seed=0, method=method)
    assert all(value in given[name] for name in given for value in drawn[name])
    assert set(drawn["age"]) == set(range(30, 61))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"age": pd.Interval(300, 400)}, "ran from 18 to 199"),
        ({"day": pd.Interval(1, 2)}, "cannot be compared"),
    ],
)
def test_a_useless_interval_is_refused(model, given, message):
    with pytest.raises(ValueError, match=message):
        model.marginal("pay", given)


def test_draws_look_like_the_table(model, table):
    drawn, table = model.sample(3000, seed=0), table.drop(columns="id")
    pd.testing.assert_series_equal(drawn.dtypes, table.dtypes)
    assert ((drawn.min() >= table.min()) & (drawn.max() <= table.max())).all()
    assert (drawn["pay"] == 0).mean() == pytest.approx(model.marginal("pay").iloc[0], abs=0.03)
    assert drawn["age"].nunique() > 170
    assert (drawn["day"] == drawn["day"].dt.normalize()).all()


def test_given_values_are_kept_exactly(model, table):
    given = {"age": 41, "pay": 1234.567, "day": "2020-03-01"}
    drawn = model.sample(3, given=given)
    assert drawn.iloc[2, :3].tolist() == [41, 1234.567, pd.Timestamp("2020-03-01")]
    pd.testing.assert_series_equal(drawn.dtypes, table.dtypes[1:])
    assert model.sample(1, given={"age": 40.5})["age"][0] == 40.5
    mode = model.most_probable({"age": 41})
    assert mode["age"] == 41
    assert isinstance(mode["day"], pd.Timestamp)


@pytest.mark.parametrize("draw", [False, True])
def test_imputing_changes_only_the_gaps(model, table, draw):
    gaps = (np.random.default_rng(0).random((100, 5)) < 0.3) & (table.columns != "id")
    filled = model.impute(table[:100].mask(gaps), draw=draw, seed=0)
    pd.testing.assert_frame_equal(filled.mask(gaps), table[:100].mask(gaps))
    pd.testing.assert_series_equal(filled.dtypes, table.dtypes)
    assert filled.notna().all(axis=None)
    assert (filled["day"] == filled["day"].dt.normalize()).all()


@pytest.mark.parametrize(("method", "tolerance"), [("exact", 0.5), ("approximate", 6)])
def test_a_missing_number_gets_its_conditional_mean(model, table, method, tolerance):
    rows = table[:8].assign(age=None, pay=None)
    np.testing.assert_allclose(
        model.impute(rows, method=method)["age"], model.predict(rows, "age"), atol=tolerance
    )


def test_only_monotone_pairs_have_signs(model):
    ordered = replace(model.variables, kinds=("numeric",) * 3 + ("ordinal",))
    model = hllm.Model(ordered, model.factors, REPORT)
    assert model.signs == {("age", "pay"): 1, ("age", "kids"): 0, ("pay", "day"): -1}
    assert (
        hllm.graphs.adjacency(model).loc["pay", "day"] < 0 < hllm.graphs.adjacency(model).loc["age", "kids"]
    )
    assert model.to_networkx().edges["pay", "day"]["sign"] == -1
    assert "negative" in [
        text.get_text() for text in hllm.plots.graph(model, ax=Figure().subplots()).get_legend().texts
    ]


def test_terms_are_drawn_over_their_own_units(model):
    ages, pays = (model.variables.bins[name].means for name in ("age", "pay"))
    curves = hllm.plots.term(model, ("kids", "age"), ax=Figure().subplots())
    assert [text.get_text() for text in curves.get_legend().texts] == list("0123")
    effects = model.effects().loc[lambda frame: frame["term"] == ("age", "kids"), "estimate"].to_numpy()
    np.testing.assert_allclose(curves.lines[1].get_xydata(), np.column_stack([ages, effects[1::4]]))
    surface = hllm.plots.term(model, ("pay", "age"), ax=Figure().subplots())
    np.testing.assert_allclose([surface.get_xlim(), surface.get_ylim()], [ages[[0, -1]], pays[[0, -1]]])
    for term in ("day", ("pay", "day")):
        hllm.plots.term(model, term, ax=Figure().subplots()).figure.savefig(io.BytesIO())


def test_the_mode_is_that_of_the_density():
    values = np.random.default_rng(0).lognormal(0, 0.5, 20_000)
    mode = hllm.fit_terms(pd.DataFrame({"x": values}), []).most_probable()["x"]
    assert mode == pytest.approx(np.exp(-0.25), abs=0.15)


def test_dates_are_imputed_in_the_form_of_the_rows(table):
    model = hllm.fit_terms(table[["day"]].assign(day=table["day"].dt.date), [])
    rows = table[["day"]][:3].shift()
    assert model.impute(rows)["day"].dtype == rows["day"].dtype
