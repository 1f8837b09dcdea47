"""Awkward tables give sound fits, and bad input a ValueError that names the cause."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxhllm as hllm
from jaxhllm.data.table import read_table
from tests.oracles import expand, random_counts

COUNTS = random_counts((2, 3, 2), seed=0, rows=300)
ROWS = expand(COUNTS)
WIDE = np.random.default_rng(0).integers(2, size=(50, 100))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (ROWS.iloc[:0], {}, "no rows"),
        (ROWS[[]], {}, "no columns"),
        ([1, 2, 3], {}, "2-D array"),
        (ROWS.set_axis(["a", "a", "b"], axis=1), {}, "More than one column is named 'a'"),
        (ROWS[[]].assign(id=range(300)), {}, "No column is left.*'id' .an ID"),
        (ROWS.assign(x=np.nan), {"nominal": "x"}, "'x' has only missing values"),
        (ROWS.assign(x=[[1]] * 300), {"nominal": "x"}, "'x'.*cannot be labels"),
        (ROWS, {"ordinal": ["a", "z"], "ignore": ["a"]}, "names 'z'.*'a' is in both"),
        (COUNTS, {}, "'count' seems to hold counts"),
        (COUNTS.drop(columns="c"), {}, "'count' seems to hold counts"),
        (ROWS, {"lams": [0.1]}, "lams= is not an option"),
        (ROWS, {"lam": None, "penalty": "ridge", "max_order": 2, "select": "bic"}, "keeps them all"),
        (COUNTS, {"counts": "n"}, "counts='n' is not a column"),
        (COUNTS.assign(count=-1), {"counts": "count"}, "'count'.*not negative"),
        (COUNTS.assign(count=np.nan), {"counts": "count"}, "'count'.*finite"),
        (COUNTS.assign(count="many"), {"counts": "count"}, "'count'.*one number for each row"),
        (COUNTS.assign(count=0), {"counts": "count"}, "only counts of zero"),
        (ROWS, {"counts": [1, 2]}, "2 numbers for 300 rows"),
        (ROWS, {"lam": -1}, "lam=-1"),
        (ROWS, {"lam": np.nan}, "lam=nan"),
        (ROWS, {"lam": "small"}, "lam='small'"),
        (ROWS, {"loss": "exakt"}, "loss='exakt'.*'exact'"),
        (ROWS, {"max_order": 0}, "max_order=0"),
        (ROWS, {"penalty": "group"}, "max_order"),
        (ROWS, {"select": "bic"}, "only one"),
        (ROWS, {"forced": ("a", "b")}, "tuple of column names"),
        (ROWS, {"forced": [("a", "z")]}, "no column 'z'"),
        (ROWS, {"forced": [("a", "b", "c")], "forbidden": [("b", "a")]}, "forbidden, but is forced"),
        (ROWS, {"impossible": [{"a": 0, "b": 1}]}, "declared impossible, but"),
        (ROWS.assign(b=ROWS["b"] + 7), {"parameterization": "ising"}, "'b' shares none of its labels"),
        (WIDE[:, :40], {"loss": "exact"}, "1,099,511,627,776 joint states.*loss='pseudo'"),
        (WIDE, {"search": "global"}, "search='global'.*max_order"),
        (WIDE, {"penalty": "ridge", "max_order": 4}, "4,087,875 terms.*Lower max_order"),
        (ROWS.mask(ROWS == 2), {"missing": "refuse"}, "missing values, in column.s. 'b'"),
    ],
)
def test_bad_input_is_refused_before_any_compiling(table, options, message, compilations):
    with pytest.raises(ValueError, match=message):
        hllm.fit(table, **{"lam": 0.1, **options})
    assert compilations == []


@pytest.mark.parametrize(
    "options", [{"lams": []}, {"lams": 0.1}, {"lams": [0.1, -1]}, {"lam_ratio": 2}, {"n_lams": 0}]
)
def test_bad_lams_are_refused(options):
    with pytest.raises(ValueError, match="lam"):
        hllm.fit_path(ROWS, **options)


@pytest.mark.parametrize("level", [7, -1])
def test_an_unknown_level_is_named(level):
    model = hllm.fit(ROWS, lam=0.01)
    for score in (model.log_prob, model.pseudo_log_prob):
        with pytest.raises(ValueError, match=f"Column 'a' has level {level}"):
            score(ROWS.assign(a=level))


def test_labels_of_any_type_are_matched_by_name():
    labels = {"a": {0: True, 1: False}, "b": {0: "None", 1: 1001, 2: 2.5}, "c": {0: "n", 1: "y"}}
    named = pd.DataFrame({name: ROWS[name].map(labels[name]) for name in ROWS}).set_axis(range(900, 600, -1))
    scores = hllm.fit(named, lam=0.01).log_prob(named[["c", "a", "b"]].assign(other=1))
    assert scores.index.equals(named.index)
    np.testing.assert_allclose(
        scores, hllm.fit(ROWS.to_numpy(), lam=0.01).log_prob(ROWS.to_numpy()), atol=1e-6
    )


def test_counts_in_a_series_follow_its_index():
    cells, shuffled = COUNTS.drop(columns="count"), COUNTS["count"].sample(frac=1, random_state=0)
    assert hllm.fit(cells, counts=shuffled, lam=0.01).report == hllm.fit(ROWS, lam=0.01).report


def test_a_zero_count_is_an_absent_row():
    extra = pd.concat([COUNTS, pd.DataFrame({"a": [9], "b": [0], "c": [0], "count": [0]})])
    model = hllm.fit(extra, counts="count", lam=0.01)
    assert model.levels["a"] == (0, 1)
    assert model.report == hllm.fit(ROWS, lam=0.01).report


@pytest.mark.parametrize(
    "options", [{"loss": "exact"}, {"loss": "pseudo", "parameterization": "weighted_ising"}]
)
def test_a_constant_column_stays_and_changes_nothing(options):
    model = hllm.fit(ROWS.assign(k="same"), lam=0.01, **options)
    assert model.marginal("k").to_dict() == {"same": 1.0}
    np.testing.assert_allclose(
        model.log_prob(ROWS.assign(k="same")), hllm.fit(ROWS, lam=0.01, **options).log_prob(ROWS)
    )


@pytest.mark.parametrize("lam", [0.1, None])
@pytest.mark.parametrize("loss", ["exact", "pseudo"])
def test_tables_with_nothing_to_learn(lam, loss):
    assert hllm.fit([[1, "x"]] * 9, lam=lam, loss=loss).log_prob([[1, "x"]]) == pytest.approx(0)
    assert hllm.fit([[0]] * 3 + [[1]] * 9, lam=lam, loss=loss).log_prob([[0]]) == pytest.approx(np.log(0.25))


@pytest.mark.parametrize("loss", ["exact", "pseudo"])
def test_a_declared_level_with_no_rows_gets_half_a_count(loss):
    table = ROWS.assign(a=pd.Categorical(ROWS["a"], categories=[0, 1, 2]))
    model = hllm.fit(table, lam=0.01, loss=loss)
    assert model.report.pseudo_count == 0.5
    assert model.marginal("a")[2] == pytest.approx(0.5 / 300.5, rel=1e-5 if loss == "exact" else 0.01)
    assert np.isfinite(model.log_prob(ROWS.assign(a=2))).all()


@pytest.mark.parametrize("loss", ["exact", "pseudo"])
def test_duplicated_columns_and_a_rare_level_give_finite_fits(loss):
    table = pd.DataFrame(np.random.default_rng(1).integers(2, size=(500, 5))).assign(
        copy=lambda table: table[0]
    )
    table.loc[7, 1] = 2
    model = hllm.fit(table, lam=0.001, loss=loss)
    assert max(model.strengths, key=model.strengths.get) == (0, "copy")
    assert np.isfinite(model.log_prob(table.assign(copy=1 - table[0]))).all()


def test_a_csv_path_equals_its_frame(tmp_path):
    COUNTS.to_csv(tmp_path / "counts.csv", index=False)
    assert (
        hllm.fit(tmp_path / "counts.csv", counts="count", lam=0.01).report == hllm.fit(ROWS, lam=0.01).report
    )


def test_counts_passed_by_value():
    expected, shuffled = hllm.fit(ROWS, lam=0.01).report, COUNTS.sample(frac=1, random_state=0)
    assert (
        hllm.fit(shuffled[["a", "b", "c"]].to_numpy(), counts=shuffled["count"], lam=0.01).report == expected
    )
    assert hllm.fit(COUNTS, counts=COUNTS["count"].to_numpy(), lam=0.01).report == expected


def test_a_held_out_count_table_is_read_as_one():
    assert hllm.fit(ROWS, validation=COUNTS).report == hllm.fit(ROWS, validation=ROWS).report


def test_proportions_need_a_lam():
    shares = COUNTS.assign(count=COUNTS["count"] / 300)
    assert hllm.fit(shares, counts="count", lam=0.01).terms == hllm.fit(ROWS, lam=0.01).terms
    with pytest.raises(ValueError, match="proportions"):
        hllm.fit(shares, counts="count")


@pytest.mark.parametrize("options", [{"lam": 0}, {"lam": 0.1, "forced": [("a", "c")]}])
def test_unpenalised_terms_with_no_maximum_say_so(options):
    with pytest.warns(hllm.ConvergenceWarning, match="no maximum"):
        assert not hllm.fit(ROWS.assign(c=ROWS["a"]), **options).report.converged


def test_new_weights_neither_revive_dropped_rows_nor_inflate_the_pseudo_count():
    table = ROWS.assign(
        a=pd.Categorical(ROWS["a"], categories=[0, 1, 2]), b=ROWS["b"].mask(ROWS.index % 5 == 0)
    )
    problem = hllm.Problem(table, missing="drop")
    reweighted = problem.with_weights(np.full(300, 1 / 300))
    assert hllm.solve(reweighted, 0.01).objective == pytest.approx(
        float(hllm.solve(problem, 0.01).objective), rel=1e-5
    )


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array, scipy.sparse.lil_array])
@pytest.mark.parametrize("scale", [1, 1.0, 1000, 0.5])
def test_a_sparse_matrix_is_read_as_its_dense_form(kind, scale):
    dense = np.random.default_rng(0).choice([0, 0, 0, 1, 2], size=(50, 4)) * scale
    got, expected = read_table(kind(dense)), read_table(dense)
    assert got.variables == expected.variables
    np.testing.assert_array_equal(got.codes, expected.codes)


def test_a_vast_sparse_matrix_is_refused():
    with pytest.raises(ValueError, match="zeros included"):
        hllm.fit(scipy.sparse.coo_array((10**7, 10**4)))
