import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer
from sklearn.utils.estimator_checks import estimator_checks_generator

from jaxhllm import LogLinearClassifier, LogLinearModel

# With almost no penalty, a model of two columns is their table of shares.
CELLS = pd.DataFrame({"a": ["x", "x", "y", "y"], "b": [0, 1, 0, 1]})
COUNTS = np.array([40, 10, 20, 30])


@pytest.fixture(scope="module")
def fitted():
    return LogLinearModel(lam=1e-7).fit(CELLS, sample_weight=COUNTS)


def test_scores_are_log_probabilities(fitted):
    shares = COUNTS / 100
    np.testing.assert_allclose(fitted.score_samples(CELLS[["b", "a"]]), np.log(shares), atol=1e-3)
    assert fitted.score(CELLS, sample_weight=COUNTS) == pytest.approx(shares @ np.log(shares), abs=1e-4)
    assert (fitted.n_features_in_, fitted.feature_names_in_.tolist()) == (2, ["a", "b"])


def test_samples(fitted):
    drawn = fitted.sample(4000, random_state=0)
    np.testing.assert_allclose(drawn.value_counts(normalize=True).sort_index(), COUNTS / 100, atol=0.03)
    assert drawn.equals(fitted.sample(4000, random_state=0))
    assert len(fitted.sample(3, random_state=np.random.RandomState(0))) == 3


def test_clone_and_pickle(fitted):
    assert clone(fitted).get_params() == fitted.get_params()
    with pytest.raises(NotFittedError):
        clone(fitted).score(CELLS)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).score(CELLS), fitted.score(CELLS))


def test_an_unseen_level_is_summed_out_at_a_cost_or_refused(fitted):
    rows = pd.DataFrame({"a": ["z", None], "b": [0, 0]})
    np.testing.assert_allclose(np.exp(fitted.score_samples(rows)), [0.6 * 0.5 / 100.5, 0.6], rtol=1e-3)
    assert rows["a"][0] == "z"
    with pytest.raises(ValueError, match="'a' has level 'z'"):
        clone(fitted).set_params(unknown="error").fit(CELLS).score(rows)


def test_grid_search_over_a_pipeline_with_a_level_in_one_fold_only():
    rng = np.random.default_rng(0)
    X = rng.choice([0.0, 2.0], size=(90, 1)) + rng.uniform(0, 0.1, size=(90, 2))
    X[0, 0] = 1.0
    pipeline = make_pipeline(KBinsDiscretizer(3, encode="ordinal", strategy="uniform"), LogLinearModel())
    search = GridSearchCV(pipeline, {"loglinearmodel__lam": [10.0, 0.01]}, cv=3, error_score="raise").fit(X)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    assert search.best_params_ == {"loglinearmodel__lam": 0.01}
    with pytest.raises(ValueError, match="X has 3 features"):
        search.best_estimator_[-1].score(np.zeros((1, 3)))


def test_the_classifier_gives_conditional_shares():
    X = CELLS[["b"]].rename(columns={"b": "y"}).set_axis([3, 2, 1, 0])
    classifier = LogLinearClassifier(lam=1e-7).fit(X, CELLS["a"].to_numpy(), sample_weight=pd.Series(COUNTS))
    rows = pd.DataFrame({"y": [0, 1, 7]})
    np.testing.assert_allclose(classifier.predict_proba(rows)[:, 0], [40 / 60, 10 / 40, 0.5], atol=1e-3)
    assert classifier.predict(rows[:2]).tolist() == ["x", "y"]
    assert classifier.score(X, CELLS["a"], sample_weight=COUNTS) == pytest.approx(0.7)
    assert X.shape == (4, 1)


@pytest.mark.parametrize("estimator", [LogLinearModel(lam=0.1), LogLinearClassifier(lam=0.1)], ids=repr)
def test_scikit_learns_checks_of_input(estimator):
    """The other checks compile a fit for each of many shapes, which takes minutes."""
    wanted = (
        "zero_sample_weights",
        "complex",
        "empty",
        "sparse_tag",
        "predict1d",
        "y_none",
        "unfitted",
        "init",
    )
    checks = [
        check
        for _, check in estimator_checks_generator(estimator)
        if any(word in check.func.__name__ for word in wanted)
    ]
    assert len(checks) >= len(wanted)
    for check in checks:
        check(estimator)


def test_a_cross_table_has_its_variables_as_features_and_an_array_is_always_rows():
    counts = pd.crosstab(CELLS["a"], CELLS["b"], COUNTS, aggfunc="sum")
    assert LogLinearModel(lam=1e-7).fit(counts).feature_names_in_.tolist() == ["a", "b"]
    X = np.array([[11, 40], [12, 50], [13, 60], [11, 60]])
    assert LogLinearModel(lam=0.1).fit(X).model_.report.observations == 4


def test_raw_columns_are_features_even_where_they_are_left_out():
    size = np.random.default_rng(0).normal(size=100)
    X = pd.DataFrame({"id": range(100), "size": size, "note": "none"})
    with pytest.warns(UserWarning, match="Left out 'id'"):
        classifier = LogLinearClassifier(lam=0.01, ignore=["note"]).fit(X, size > 0)
    assert classifier.model_.kinds == {"size": "numeric", "y": "nominal"}
    assert classifier.feature_names_in_.tolist() == list(X)
    assert classifier.predict(np.array([[7, -9.0, "a"], [7, 1.5, "b"]], object)).tolist() == [False, True]


def test_an_array_of_codes_stays_nominal():
    codes = np.arange(100)[:, None] % 20
    assert LogLinearModel(lam=1.0).fit(codes).model_.kinds == {0: "nominal"}
