"""Synthetic rows keep their table's rules, values and gaps."""

import numpy as np
import pandas as pd
import pytest

import jaxhllm as hllm
from jaxhllm.cli import main
from jaxhllm.data.bins import Bins
from jaxhllm.data.scales import Scale
from jaxhllm.data.table import read_table
from jaxhllm.synthesis.functions import find_functions
from jaxhllm.synthesis.gaps import find_gap_rates
from jaxhllm.synthesis.rules import as_costs, find_rules

BANDS = [0, 1234.5, 2345.5, np.inf]


def people(count, seed):
    """Children are never married, a town has one county, a band follows the income, and only owners have a mortgage."""
    rng = np.random.default_rng(seed)
    child, town = rng.random(count) < 0.3, rng.choice(6, count, p=[0.4, 0.3, 0.2, 0.08, 0.01, 0.01])
    income = np.where(rng.random(count) < 0.03, 2000, rng.lognormal(7.5, 0.5, count).round())
    return pd.DataFrame(
        {
            "child": child,
            "married": ~child & (rng.random(count) < 0.6),
            "town": np.array(list("abcdef"))[town],
            "county": np.array(["north", "south", "west"])[town % 3],
            "income": income,
            "band": np.asarray(pd.cut(income, BANDS, labels=["low", "middle", "high"])),
            "job": pd.Series(rng.choice(["office", "field"], count)).mask(child),
        }
    )


@pytest.fixture(scope="module")
def table():
    return people(1500, 0)


@pytest.fixture(scope="module")
def model(table):
    return hllm.fit(table, lam=0.02, max_order=2)


def broken(rows):
    county = rows["town"].map(dict(zip("abcdef", ["north", "south", "west"] * 2, strict=True)))
    band = pd.cut(rows["income"], BANDS, labels=["low", "middle", "high"]).astype(str)
    return [
        (rows["child"] & rows["married"]).sum(),
        (rows["county"] != county).sum(),
        (rows["band"] != band).sum(),
    ]


def test_rules_are_kept_and_the_model_alone_breaks_them(model, table):
    rows = model.sample(5000, seed=0)
    assert broken(rows) == [0, 0, 0]
    assert min(broken(model.sample(5000, seed=0, rules=False))) > 20
    assert rows.dtypes.equals(table.dtypes)
    for name in ["town", "married", "child", "band"]:
        shares = [part[name].value_counts(normalize=True) for part in (rows, table)]
        assert (shares[0] - shares[1]).abs().max() < 0.03
    listed = model.rules.to_numpy().tolist()
    assert [("child", "married"), (True, True), None] in listed
    assert [("band",), None, "income"] in listed


@pytest.mark.parametrize(
    "given", [{"county": "west"}, {"band": "middle"}, {"income": 2000}, {"income": pd.Interval(1200, 1300)}]
)
def test_rules_are_kept_under_a_given(model, given):
    rows, ((name, value),) = model.sample(500, seed=0, given=given), given.items()
    assert broken(rows) == [0, 0, 0]
    assert all(own in value if isinstance(value, pd.Interval) else own == value for own in rows[name])


def test_a_given_may_break_a_rule(model):
    rows = model.sample(50, seed=0, given={"child": True, "married": True})
    assert broken(rows) == [50, 0, 0]


def test_gaps_come_when_asked_and_in_the_right_rows(model):
    assert model.sample(200, seed=0).notna().all(axis=None)
    rows = model.sample(2000, seed=0, gaps=True)
    assert rows["job"].isna().equals(rows["child"])
    assert rows.drop(columns="job").notna().all(axis=None)
    assert model.sample(200, seed=0, gaps=True, given={"job": "field"})["job"].eq("field").all()


def test_raking_mends_a_link_that_the_penalty_weakened(table):
    table = table.assign(rich=np.random.default_rng(1).random(len(table)) < 0.3 + 0.4 * table["married"])
    table = table[["married", "rich", "town"]]
    model = hllm.fit(table, lam=0.25, loss="pseudo", parameterization="standardized")
    real = pd.crosstab(table["married"], table["rich"], normalize=True)
    plain, raked = (model.sample(20_000, seed=0, rules=rules) for rules in (False, True))
    errors = [
        (pd.crosstab(rows["married"], rows["rich"], normalize=True) - real).abs().max(axis=None)
        for rows in (plain, raked)
    ]
    # The smallest cell comes within one standard error of the table's, and the draws add up to three of their own.
    allowed = np.sqrt(real.min(axis=None) / len(table)) + 3 * np.sqrt(real.min(axis=None) / 20_000)
    assert errors[1] < allowed < errors[0] / 1.5
    assert len(raked) == 20_000


def test_a_saved_model_and_the_command_line_draw_the_same(model, tmp_path):
    model.save(file := tmp_path / "people.hllm")
    rows = model.sample(300, seed=1, gaps=True)
    pd.testing.assert_frame_equal(hllm.load(file).sample(300, seed=1, gaps=True), rows)
    main(["sample", str(file), "-n", "300", "--seed", "1", "--gaps", "--output", str(tmp_path / "rows.csv")])
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "rows.csv"), rows, check_dtype=False)
    main(["sample", str(file), "--seed", "1", "--no-rules", "--output", str(tmp_path / "rows.csv")])
    assert broken(pd.read_csv(tmp_path / "rows.csv"))[0] > 0


def test_other_learners_have_no_record_of_gaps(table):
    with pytest.raises(ValueError, match="no record of where its table had gaps"):
        hllm.graphs.chow_liu(table[["child", "job"]]).sample(5, gaps=True)


def test_common_values_recur_and_bins_keep_their_means(table):
    dataset = read_table(table[["income"]])
    bins, rng = dataset.variables.bins["income"], np.random.default_rng(0)
    codes = np.tile(dataset.codes[:, 0], 100)
    drawn = bins.values(codes, rng).to_numpy()
    assert np.mean(drawn == 2000) == pytest.approx(np.mean(table["income"] == 2000), abs=0.002)
    assert np.isin(drawn, table["income"]).mean() < 0.8
    np.testing.assert_allclose(np.bincount(codes, drawn) / np.bincount(codes), bins.means, rtol=0.01)
    inside = bins.within(pd.Interval(2000, 2020)).values(bins.codes([2010] * 500), rng)
    assert 2000 < inside.min() < inside.max() <= 2020


def test_functions_of_rare_labels_of_dates_and_of_numbers_are_found():
    rng = np.random.default_rng(0)
    town, day = (
        rng.zipf(1.3, 3000) % 200,
        pd.Timestamp("2020") + pd.to_timedelta(rng.integers(700, size=3000), "D"),
    )
    celsius = rng.normal(15, 8, 3000)
    frame = pd.DataFrame(
        {"town": [f"t{one}" for one in town], "county": town % 7, "day": day, "weekday": day.day_name()}
        | {"celsius": celsius, "fahrenheit": 32 + 1.8 * celsius, "noisy": celsius + rng.normal(0, 0.1, 3000)}
    )
    dataset = read_table(frame)
    found = {dataset.variables.named(function.columns) for function in find_functions(dataset)}
    assert found == {("town", "county"), ("day", "weekday"), ("celsius", "fahrenheit")}


def test_chance_makes_no_functions_or_patterns_and_few_rules():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2000, 1)) + 0.3 * rng.normal(size=(2000, 6))).add_prefix("x")
    train = frame[:1000].mask(rng.random((1000, 6)) < 0.05)
    dataset = read_table(pd.concat([train, train[:50]]))
    assert find_functions(dataset) == ()
    assert [leaf.conditions for leaf in find_gap_rates(read_table(train))] == [()] * 6
    rules = find_rules(dataset, [(left, right) for right in range(6) for left in range(right)])
    fresh = dataset.variables.encode(frame[1000:])
    assert rules
    assert np.mean(as_costs(rules, dataset.variables.sizes).energy(fresh) < 0) < 0.04


def test_rare_values_are_drawn_in_a_bin_that_an_interval_cuts():
    bins = Bins.of(
        Scale("int64"), np.arange(10), counts := np.array([30, 2, 2, 2] + [10] * 6), np.array([0]), counts
    )
    drawn = bins.within(pd.Interval(0, 3, "both")).values(np.zeros(2000, int), np.random.default_rng(0))
    assert set(drawn) == {0, 1, 2, 3}


def test_a_given_day_or_weekday_agrees_with_the_other():
    day = pd.Timestamp("2020") + pd.to_timedelta(np.arange(600) % 60, "D")
    model = hllm.fit(pd.DataFrame({"day": day, "weekday": day.day_name()}), lam=0.02)
    for given in [{"weekday": "Monday"}, {"day": "2020-01-15"}, {"day": pd.Timestamp("2020-01-15 18:00")}]:
        rows = model.sample(300, seed=0, given=given)
        assert (rows["day"].dt.day_name() == rows["weekday"]).all()
