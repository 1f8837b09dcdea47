"""Numbers, dates and durations go into bins, and come out as values that their column could hold."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jaxhllm.data.survey import read_survey
from jaxhllm.data.table import read_table
from jaxhllm.model.saved_variables import decode_variables, encode_variables

RNG = np.random.default_rng(0)
X, K = RNG.normal(size=600), RNG.integers(300, size=600)
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(K, "D")
COLUMNS = {
    "float": pd.Series(X),
    "float32": pd.Series(X.round(1), dtype="float32"),
    "float16": pd.Series(X, dtype="float16"),
    "objects": pd.Series(X, dtype=object),
    "infinite": pd.Series(np.where(abs(X) > 2, np.inf * X, X)),
    "vast": pd.Series(X * 1e300),
    "int": pd.Series(K),
    "uint8": pd.Series(K % 250, dtype="uint8"),
    "beyond floats": pd.Series(K * 10**16 + 7),
    "nullable": pd.Series(K, dtype="Int64").mask(X > 1),
    "decimal": pd.Series([Decimal(int(k)) / 100 for k in K]),
    "nanoseconds": pd.Series(DAYS.as_unit("ns") + pd.to_timedelta(K, "ns")),
    "zone": pd.Series(DAYS.tz_localize("Europe/Oslo")).mask(X > 1),
    "date": pd.Series(DAYS.date),
    "period": pd.Series(DAYS.to_period("W")),
    "duration": pd.Series(pd.to_timedelta(K, "min")),
    "time": pd.Series([dt.time(k // 60, k % 60) for k in K]),
    "ISO text": pd.Series(DAYS.strftime("%Y-%m-%dT%H:%M:%SZ")),
    "mixed ISO text": pd.Series((DAYS + pd.to_timedelta(K % 2, "ms")).map(str)),
    "clock text": pd.Series([f"{k // 60}:{k % 60:02}" for k in K]),
    "day first": pd.Series(DAYS.strftime("%d.%m.%Y")),
    "month first": pd.Series(DAYS.strftime("%m/%d/%Y %H:%M")),
}
COLUMNS |= {
    f"Arrow {name}": pd.Series(cells := pa.array(COLUMNS[name]), dtype=pd.ArrowDtype(cells.type)).mask(X > 1)
    for name in ("float32", "int", "zone", "date", "duration")
}


def bins_of(values, **options):
    dataset = read_survey(pd.DataFrame({"v": values}), **options)
    return dataset.variables.bins["v"], np.bincount(dataset.codes[:, 0])


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_values_come_back_in_their_dtype_and_their_bin(column):
    dataset = read_table(pd.DataFrame({"v": column}))
    variables, codes = dataset.variables, dataset.codes
    assert (variables.kinds, variables.sizes) == (("numeric",), (16,))
    assert [variables.code(0, level) for level in variables.levels[0]] == list(range(16))
    for random in (None, np.random.default_rng(0)):
        values = variables.decode(codes, random)
        assert values["v"].dtype == column.dtype
        np.testing.assert_array_equal(variables.encode(values), codes)
    loaded = decode_variables(encode_variables(variables))
    assert loaded == variables
    pd.testing.assert_frame_equal(loaded.decode(codes, np.random.default_rng(0)), values)


def test_bins_summarise_their_rows():
    dataset = read_table(pd.DataFrame({"v": X}))
    bins, by_bin = dataset.variables.bins["v"], pd.Series(X).groupby(dataset.codes[:, 0])
    np.testing.assert_allclose([bins.least, bins.means, bins.greatest], by_bin.agg(["min", "mean", "max"]).T)
    sizes = by_bin.size()
    assert 3 <= sizes.min() <= max(sizes.iloc[0], sizes.iloc[-1]) < sizes.median() / 3


def test_draws_keep_each_mean_the_decimals_and_the_spikes():
    values = np.where(X < 0, 0, np.exp(2 * X).round(2).clip(max=10))
    bins, _ = bins_of(values)
    assert bins.is_point[[0, -1]].all()
    codes = np.repeat(np.arange(len(bins)), 4000)
    drawn = bins.values(codes, np.random.default_rng(0)).to_numpy().reshape(len(bins), -1)
    assert (abs(drawn.mean(axis=1) - bins.means) <= 0.02 * (bins.greatest - bins.least) + 1e-12).all()
    np.testing.assert_array_equal(drawn, drawn.round(2))
    assert not np.isin(drawn, values).all()
    # A small amount is not the spike at zero, and one beyond the range is in the end bin.
    assert bins.codes([-5, 0, 1e-9, 9.9999, 1e9, np.inf]).tolist() == [0, 0, 1, 14, 15, 15]


def test_a_spike_in_the_middle_has_its_own_bin():
    bins, sizes = bins_of(np.where(RNG.random(600) < 0.07, 0.25, X))
    (code,) = bins.codes([0.25])
    assert (bins.is_point[code], len(sizes)) == (True, 16)


def test_infinite_values_leave_the_means_finite():
    bins, _ = bins_of(COLUMNS["infinite"])
    assert np.isfinite(bins.means).all()
    assert bins.codes([-np.inf, -1e9, 1e9, np.inf]).tolist() == [0, 1, 14, 15]


def test_counts_are_repeated_rows_and_weights_move_the_cuts():
    counts = RNG.integers(4, size=600) * (1 + 4 * (X > 0))
    counted, repeated = bins_of(X, counts=counts)[0], bins_of(np.repeat(X, counts))[0]
    assert counted.levels == repeated.levels
    np.testing.assert_allclose(counted.means, repeated.means)
    weights = np.where(X > 0, 9.5, 0.5)
    weighted = bins_of(X, weights=weights)[0]
    assert (
        weighted.levels == bins_of(X, weights=weights * 1e4)[0].levels == bins_of(X, counts=weights)[0].levels
    )
    assert (weighted.least > 0).sum() >= 12


@pytest.mark.parametrize(("rows", "bins"), [(20, 4), (100, 8), (3000, 32), (20_000, 48)])
def test_more_rows_get_more_bins(rows, bins):
    sizes = bins_of(RNG.lognormal(size=rows))[1]
    assert (len(sizes), sizes.min() >= 3) == (bins, True)


def test_the_share_of_a_bin_in_an_interval_counts_its_whole_numbers():
    bins, _ = bins_of(np.tile(np.arange(100), 6))
    for closed in ("both", "left", "right", "neither"):
        interval = pd.Interval(20, 61, closed)
        expected = [
            np.mean([k in interval for k in range(*ends)])
            for ends in zip(bins.least, bins.greatest + 1, strict=True)
        ]
        np.testing.assert_allclose(bins.shares(interval), expected)


def test_other_spellings_find_their_bin_and_words_do_not():
    variables = read_table(pd.DataFrame({"k": K, "day": COLUMNS["zone"]})).variables
    assert variables.code(0, "150") == variables.code(0, 150.0) == variables.code(0, Decimal(150))
    summer = pd.Timestamp("2020-07-01", tz="Europe/Oslo")
    assert {
        variables.code(1, day) for day in ("2020-07-01", dt.date(2020, 7, 1), summer.tz_convert("UTC"))
    } == {variables.code(1, summer)}
    with pytest.raises(ValueError, match=r"'k' is numeric.*has 'many'"):
        variables.encode(pd.DataFrame({"k": [3, "many"], "day": summer}))
    with pytest.raises(ValueError, match=r"'day' is numeric.*has 5"):
        variables.code(1, 5)


def test_polars_and_arrow_give_the_bins_of_pandas():
    names = ["float", "nullable", "zone", "date", "duration", "decimal", "time"]
    frame = pd.DataFrame({name: COLUMNS[name] for name in names})
    expected = read_table(frame)
    for table in (pa.table(frame), pl.from_arrow(pa.table(frame))):
        found = read_table(table)
        assert found.variables == expected.variables
        np.testing.assert_array_equal(found.codes, expected.codes)
