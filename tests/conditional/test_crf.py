import pickle
from functools import partial
from itertools import combinations

import cvxpy as cp
import jax
import numpy as np
import pandas as pd
import pytest
from scipy.linalg import helmert
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

import jaxhllm as hllm
from jaxhllm.conditional import HierarchicalCRF
from tests.oracles import states_of

SIZES = (2, 3, 2)
STATES = states_of(SIZES)


def labelled(rows, seed=0):
    """The first two labels agree or not depending on the last feature, and the third follows the first."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 2))
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    a, b, c = STATES.T
    energy = X[:, :1] * (a - 0.7 * (b == 2)) + (0.5 + 1.5 * X[:, 1:]) * (a == b) + 1.5 * (a == c)
    return X, STATES[np.argmax(energy + rng.gumbel(size=energy.shape), axis=1)]


def conditional_optimum(X, Y, lam, ridge, loss, feature_terms):
    """By cvxpy, with one weight for each cell of each table."""
    ones, weights, penalty, energy = np.ones((len(X), 1)), {}, 0, 0
    for column, size in enumerate(SIZES):
        slopes, indicators = cp.Variable((2, size - 1)), np.eye(size)[STATES[:, column]].T
        energy += (ones @ cp.Variable((1, size)) + X @ slopes @ (helmert(size) * size**0.5)) @ indicators
        penalty += ridge * cp.sum_squares(slopes)
    inputs = np.hstack([ones, X]) if feature_terms else ones
    for term in [*combinations(range(3), 2), (0, 1, 2)]:
        shape = [SIZES[i] for i in term]
        cells = np.eye(np.prod(shape))[np.ravel_multi_index(STATES[:, term].T, shape)].T
        basis = helmert(shape[0])
        for size in shape[1:]:
            basis = np.kron(basis, helmert(size))
        weights[term] = cp.Variable((inputs.shape[1], len(basis)))
        energy += inputs @ weights[term] @ (basis @ cells)
    for term in weights:
        group = [cp.vec(table, order="C") for other, table in weights.items() if set(term) <= set(other)]
        penalty += lam * 2 ** (len(term) - 2) * cp.norm(cp.hstack(group))
    rows, truth = np.arange(len(X)), np.ravel_multi_index(Y.T, SIZES)
    rivals = [np.tile(np.arange(len(STATES)), (len(X), 1))]
    if loss == "pseudo":
        rivals = [
            truth[:, None] + (np.arange(size) - Y[:, [i]]) * np.prod(SIZES[i + 1 :], dtype=int)
            for i, size in enumerate(SIZES)
        ]
    flat, first = cp.vec(energy, order="C"), rows * len(STATES)
    losses = sum(
        cp.log_sum_exp(flat[first[:, None] + cells], axis=1) - flat[first + truth] for cells in rivals
    )
    return cp.Problem(cp.Minimize(cp.sum(losses) / len(X) + penalty)).solve(
        solver="CLARABEL", canon_backend="SCIPY"
    )


# Compiling takes most of the time, so the tests share their sizes and options.
X, Y = labelled(200)
# Repeating rows changes no mean, and cvxpy is much quicker on the few.
FEW = labelled(40)
REPEATED = tuple(np.tile(part, (5, 1)) for part in FEW)
FIXED = {"lam": 0.01, "feature_ridge": 0.02, "parameterization": "contrast"}


@pytest.mark.parametrize("loss", ["exact", "pseudo"])
def test_objective_matches_cvxpy(loss):
    model = HierarchicalCRF(loss=loss, **FIXED).fit(*REPEATED)
    assert model.report_.objective == pytest.approx(
        conditional_optimum(*FEW, 0.01, 0.02, loss, False), rel=1e-7
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("loss", ["exact", "pseudo"])
def test_feature_terms_match_cvxpy_and_have_gradients_in_upstream_features(loss):
    (X, Y), (X_test, Y_test) = REPEATED, labelled(60, seed=1)
    model = HierarchicalCRF(loss=loss, feature_terms=True, **FIXED).fit(X, Y)
    problem = hllm.Problem(Y, features=X, loss=loss, feature_terms=True, parameterization="contrast")
    held_out = problem.with_data(Y_test, features=X_test)

    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def score(inputs):
        bend, ridge = inputs
        solution = hllm.solve(
            problem.with_features(X + bend * np.tanh(X)), 0.01, feature_ridge=ridge, tolerance=1e-11
        )
        mean_loss = held_out.with_features(X_test + bend * np.tanh(X_test)).mean_loss(solution.params)
        return mean_loss, solution.objective

    (mean_loss, objective), gradient = score(inputs := np.array([0.0, 0.02]))
    best = conditional_optimum(*FEW, 0.01, 0.02, loss, True)
    np.testing.assert_allclose([model.report_.objective, objective], best, rtol=1e-7)
    scores = (model.log_prob if loss == "exact" else model.pseudo_log_prob)(X_test, Y_test)
    assert -scores.mean() == pytest.approx(float(mean_loss), rel=1e-6)
    differences = [
        (float(score(inputs + move)[0][0]) - float(score(inputs - move)[0][0])) / (2 * move.sum())
        for move in np.diag([1e-4, 1e-5])
    ]
    np.testing.assert_allclose(gradient, differences, rtol=1e-5)


def test_with_no_terms_it_is_logistic_regression():
    model = HierarchicalCRF(lam=10, feature_ridge=0.05).fit(X, Y[:, 0])
    assert model.classes_.tolist() == [0, 1]
    # A slope is half a change in log-odds, so the ridge on those is a quarter as strong.
    theirs = LogisticRegression(C=1 / (2 * 200 * 0.05 / 4), tol=1e-10).fit(X, Y[:, 0]).predict_proba(X)
    np.testing.assert_allclose(model.predict_proba(X), theirs, atol=1e-6)


def test_chosen_penalties_beat_independent_labels_and_feature_terms_help():
    test = labelled(3000, seed=1)
    independent, plain, full = (
        HierarchicalCRF(parameterization="contrast", **options).fit(X, Y)
        for options in ({"max_order": 1}, {}, {"feature_terms": True})
    )
    assert (0, 2) in plain.terms_
    assert (
        independent.log_prob(*test).mean() + 0.1
        < plain.log_prob(*test).mean()
        < full.log_prob(*test).mean() - 0.05
    )
    assert full.score(*test) > independent.score(*test)


def test_predictions_are_the_joint_mode_and_the_marginals():
    model = HierarchicalCRF(feature_terms=True, **FIXED).fit(X, Y)
    joint = np.exp([model.model_at(row).log_prob(STATES) for row in X[:20]])
    np.testing.assert_array_equal(model.predict(X[:20]), STATES[joint.argmax(axis=1)])
    marginal = joint.reshape(-1, *SIZES).sum(axis=(1, 3))
    np.testing.assert_allclose(model.predict_proba(X[:20])[1], marginal)


def test_names_labels_and_awkward_columns(tmp_path):
    X, Y = labelled(150)
    frame = pd.DataFrame({"u": 1e6 * X[:, 0] + 5, "v": X[:, 1], "flat": 0.1}, index=range(200, 350))
    labels = pd.DataFrame(
        {"a": np.array(["no", "yes"])[Y[:, 0]], "b": Y[:, 1], "never": 0, "once": np.arange(150) == 3}
    )
    model = pickle.loads(pickle.dumps(HierarchicalCRF().fit(frame, labels)))
    predicted = model.predict(frame[["v", "flat", "u"]])
    assert predicted.index.equals(frame.index)
    assert (predicted["a"].to_numpy() == labels["a"]).mean() > 0.6
    assert np.isfinite(model.log_prob(frame, labels[["once", "never", "b", "a"]])).all()
    assert model.score(frame, labels.assign(never=1)) == 0

    model.save(tmp_path / "m")
    loaded = hllm.load(tmp_path / "m")
    assert vars(loaded).keys() == vars(model).keys()
    assert (loaded.get_params(), loaded.report_, loaded.lam_) == (
        model.get_params(),
        model.report_,
        model.lam_,
    )
    assert loaded.predict(frame[["v", "flat", "u"]]).equals(predicted)
    np.testing.assert_array_equal(loaded.log_prob(frame, labels), model.log_prob(frame, labels))
    assert cross_val_score(HierarchicalCRF(**FIXED), *labelled(400), cv=2).min() > 1 / len(STATES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, Y: (X[1:], Y), "X has 49 rows and y has 50"),
        (lambda X, Y: (X * np.nan, Y), "NaN"),
        (lambda X, Y: (X, np.where(Y == 2, np.nan, Y)), "Label 1 of row 0 is missing"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        HierarchicalCRF().fit(*change(*labelled(50)))
