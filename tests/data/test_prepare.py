import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jaxhllm.data.frames import as_frame
from jaxhllm.data.prepare import bin_columns, merge_rare


@pytest.mark.parametrize("seed", range(8))
def test_bins_are_quantiles_and_their_labels_reproduce_them(seed):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=120) + rng.choice([0, 1e6])) * 10.0 ** rng.integers(-20, 20)
    table = pd.DataFrame({"x": values, "few": rng.integers(5, size=120)}, index=rng.permutation(120))
    table.iloc[:20, 0] = np.nan
    before = table.copy()
    binned = bin_columns(table, bins=5)
    assert binned["x"].cat.ordered
    assert binned["x"].cat.codes.equals(pd.qcut(table["x"], 5).cat.codes)
    assert binned["few"].equals(table["few"])
    pd.testing.assert_frame_equal(table, before)
    for like in (binned, binned.astype({"x": object})):
        pd.testing.assert_frame_equal(bin_columns(table[30:37], like=like), binned[30:37])
    pd.testing.assert_frame_equal(bin_columns(binned, like=binned), binned)


def test_cut_points_belong_to_the_bin_above():
    table = pd.DataFrame({"x": np.array([-np.inf, 0.69, 0.7, 2, np.inf], np.float32)})
    binned = bin_columns(table, "x", bins=[-np.inf, 0.7, 2, np.inf])["x"]
    assert binned.tolist() == ["under 0.7", "under 0.7", "0.7 to under 2", "2 and over", "2 and over"]


def test_ties_waste_no_bins():
    binned = bin_columns(pd.DataFrame({"x": [0] * 90 + list(range(1, 31))}))
    assert binned["x"].value_counts(sort=False).tolist() == [90, 10, 10, 10]


def test_counts_act_as_repeated_rows_and_are_left_alone():
    table = pd.DataFrame({"x": np.arange(20), "pet": list("abcdefghij") * 2, "n": np.arange(20) ** 2})
    repeated = table.loc[table.index.repeat(table["n"])].drop(columns="n")
    prepared = merge_rare(bin_columns(table, counts="n"), min_count=200, counts="n")
    expected = merge_rare(bin_columns(repeated), min_count=200)
    assert prepared["n"].equals(table["n"])
    pd.testing.assert_frame_equal(prepared.loc[repeated.index, ["x", "pet"]], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "text"}, "'text' cannot be binned: it holds 'about 3'"),
        ({"columns": "y"}, "no column 'y'"),
        ({"columns": "constant"}, "under two distinct"),
        ({"columns": "x", "bins": 1}, "whole number from 2"),
        ({"bins": {"x": [2, 1]}}, "increasing cut points"),
        ({"like": "model.npz"}, "prepared DataFrame"),
    ],
)
def test_bad_requests_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        bin_columns(pd.DataFrame({"x": [1, 2], "text": ["1", "about 3"], "constant": 1}), **options)


def test_rare_levels_are_merged_and_new_rows_follow():
    table = pd.DataFrame({"a": [10, 10, 2, 2, 3, 4, None], "b": ["no"] * 6 + ["yes"]})
    before = table.copy()
    merged = merge_rare(table, min_count=2)
    assert merged["a"].cat.categories.tolist() == ["2", "10", "other"]
    assert merged["a"].cat.codes.tolist() == [1, 1, 0, 0, 2, 2, -1]
    assert merged["b"].equals(table["b"])
    pd.testing.assert_frame_equal(table, before)
    new = merge_rare(pd.DataFrame({"a": [99, 2, 3, None]}), like=merged)
    assert new["a"].cat.codes.tolist() == [2, 0, 2, -1]


def test_an_existing_other_level_takes_in_the_rare_ones():
    merged = merge_rare(pd.DataFrame({"a": ["other", "other", "x", "x", "y"]}), min_count=2)
    assert merged["a"].tolist() == ["other", "other", "x", "x", "other"]


@pytest.mark.parametrize("name", ["id", "CaseID", "person_id", "weight", "pw", "WTMEC2YR", "fnlwgt", "Freq"])
def test_ids_and_weights_are_binned_only_when_named(name):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.integers(1, 999, 200), "paid": rng.integers(99, size=200)})
    table["X"], table["y"] = np.arange(200) + 1, rng.choice(np.arange(5000, 5600), 200, replace=False)
    with pytest.warns(UserWarning, match=f"Not binned: '{name}'.*'X'.*'y'"):
        binned = bin_columns(table)
    assert list(binned.select_dtypes("category")) == ["paid"]
    assert bin_columns(table, name)[name].nunique() == 4


def test_a_weight_beside_a_height_is_a_measurement():
    table = pd.DataFrame({"height": range(150, 190), "weight": range(50, 90)})
    assert bin_columns(table).nunique().tolist() == [4, 4]


@pytest.mark.parametrize("convert", [pl.DataFrame, pa.table])
def test_other_libraries_get_their_own_kind_back(convert):
    cells = {"height": list(range(150, 190)), "pet": ["cat", "dog"] * 19 + ["eel", "yak"]}
    prepared = merge_rare(bin_columns(convert(cells)))
    assert type(prepared) is type(convert(cells))
    expected = merge_rare(bin_columns(pd.DataFrame(cells)))
    pd.testing.assert_frame_equal(as_frame(prepared).astype({"pet": "category"}), expected)
    pd.testing.assert_frame_equal(
        as_frame(bin_columns(convert(cells), like=prepared))[["height"]], expected[["height"]]
    )


def test_measurements_named_like_ids_or_weights_are_binned():
    values = np.linspace(0.5, 9, 40)
    table = pd.DataFrame(
        {
            "price_index": values,
            "birth_weight": values,
            "w": values,
            "ipw": values,
            "order_no": np.arange(40) ** 3,
        }
    )
    with pytest.warns(UserWarning, match="Not binned"):
        assert list(bin_columns(table).select_dtypes("category")) == ["price_index", "birth_weight"]
