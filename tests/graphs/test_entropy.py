"""Maximum entropy, its local forms and feature induction, against enumeration and cvxpy."""

import warnings
from itertools import combinations, product

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp, softmax
from scipy.stats import entropy

import jaxhllm as hllm
from jaxhllm.graphs.clusters import Clusters
from jaxhllm.graphs.features import gains

STATES = pd.DataFrame(product(range(2), range(3), range(2), range(2)), columns=list("abcd"))
SPINS = pd.DataFrame(product([-1, 1], repeat=4), columns=list("abcd"))
CHAIN = [("a", "b", "c"), ("b", "c", "d")]


@pytest.fixture(scope="module")
def counts():
    return np.random.default_rng(0).integers(1, 25, len(STATES)) ** 2


def marks(term):
    """The indicator of each cell of a term, over all states."""
    return pd.get_dummies(STATES.groupby(list(term)).ngroup()).to_numpy(float).T


def most_entropy(features, targets, slack=0.0):
    shares = cp.Variable(features.shape[1])
    limits = [cp.sum(shares) == 1, cp.abs(features @ shares - targets) <= slack]
    cp.Problem(cp.Maximize(cp.sum(cp.entr(shares))), limits).solve(solver="CLARABEL")
    return shares.value


@pytest.mark.parametrize("seed", range(4))
def test_normalised_clusters_match_enumeration(seed):
    rng, sizes = np.random.default_rng(seed), (2, 3, 1, 2, 2, 3)
    scopes = [tuple(sorted(rng.choice(6, rng.integers(1, 4), replace=False).tolist())) for _ in range(5)]
    clusters, states = Clusters(sizes, scopes), np.indices(sizes).reshape(6, -1)
    tables = [rng.normal(size=[sizes[column] for column in scope]) for scope in scopes]
    cells = [
        np.ravel_multi_index(states[list(scope)], table.shape)
        for scope, table in zip(scopes, tables, strict=True)
    ]
    total, margins = sum(map(np.take, tables, cells, strict=True)), clusters.margins(scopes)
    log_partition, marginals = clusters.joint_normaliser(rng.permutation(6))(
        np.concatenate(tables, None) @ margins
    )
    assert log_partition == pytest.approx(logsumexp(total))
    expected = np.concatenate([np.bincount(cell, softmax(total)) for cell in cells])
    np.testing.assert_allclose(margins @ marginals, expected)


def test_pair_marginals_give_the_fit_of_all_pairs(counts):
    model = hllm.graphs.maximum_entropy(hllm.graphs.marginals(STATES, counts=counts))
    best = hllm.fit_terms(STATES, combinations("abcd", 2), counts=counts)
    assert model.terms == best.terms
    np.testing.assert_allclose(model.log_prob(STATES), best.log_prob(STATES), atol=1e-6)
    assert model.report.objective == pytest.approx(float(model.entropy()))


@pytest.mark.parametrize("slack", [0.005, 0.05])
def test_slack_matches_cvxpy(counts, slack):
    model = hllm.graphs.maximum_entropy(hllm.graphs.marginals(STATES, counts=counts), slack=slack)
    features = np.vstack([marks(pair) for pair in combinations("abcd", 2)])
    expected = most_entropy(features, features @ counts / counts.sum(), slack)
    np.testing.assert_allclose(np.exp(model.log_prob(STATES)), expected, atol=1e-5)


def test_moments_match_cvxpy():
    moments = {("a",): 0.2, ("a", "b"): 0.5, ("b", "c"): -0.3, ("a", "c"): 0.1, ("b", "c", "d"): 0.4}
    model = hllm.graphs.maximum_entropy(moments=moments, levels=[-1, 1])
    features = np.array([SPINS[list(term)].prod(axis=1) for term in moments])
    np.testing.assert_allclose(
        np.exp(model.log_prob(SPINS)), most_entropy(features, [*moments.values()]), atol=1e-5
    )


def test_every_form_of_a_marginal_gives_the_same_model():
    rows = hllm.datasets.anes96()
    crossed = pd.crosstab(rows.party, rows.vote)
    levels = {"party": crossed.index.tolist(), "vote": crossed.columns.tolist()}
    forms = [
        {"marginals": crossed},
        {"marginals": [rows.value_counts(["vote", "party"], normalize=True), rows.party.value_counts()]},
        {"marginals": {("party", "vote"): crossed.to_numpy()}, "levels": levels},
    ]
    for form in forms:
        found = hllm.graphs.maximum_entropy(**form).marginal(["party", "vote"])
        assert found.to_dict() == pytest.approx((crossed.stack() / len(rows)).to_dict(), abs=1e-7)


@pytest.mark.parametrize("method", ["exact", "bethe"])
def test_an_empty_cell_is_impossible(method):
    tables = {("a", "b"): [[2, 0], [1, 1]], ("b", "c"): [[3, 0], [0.5, 0.5]]}
    shares = hllm.graphs.maximum_entropy(tables, method=method).marginal(["a", "b", "c"])
    assert shares.tolist() == pytest.approx([0.5, 0, 0, 0, 0.25, 0, 0.125, 0.125], abs=1e-6)
    assert shares[0, 1, 0] == 0


def test_a_long_chain_is_exact_and_a_dense_graph_is_refused():
    chain = hllm.graphs.maximum_entropy(moments={(i, i + 1): 0.6 for i in range(59)}, levels=[-1, 1])
    assert hllm.graphs.adjacency(chain).loc[30, 31] == pytest.approx(4 * np.arctanh(0.6))
    with pytest.raises(ValueError, match="method='bethe' if"):
        hllm.graphs.maximum_entropy(moments=dict.fromkeys(combinations(range(40), 2), 0.1), levels=[-1, 1])


def test_contradictions_are_named():
    differ, agree = [[1, 9], [9, 1]], [[9, 1], [1, 9]]
    triangle = {
        ("x", "a"): agree,
        ("a", "b"): differ,
        ("b", "c"): differ,
        ("c", "y"): agree,
        ("a", "c"): differ,
    }
    with pytest.raises(ValueError, match="contradict") as error:
        hllm.graphs.maximum_entropy(triangle)
    assert [term for term in triangle if repr(term) in str(error.value)] == [
        ("a", "b"),
        ("b", "c"),
        ("a", "c"),
    ]
    overlap = {("a", "b"): agree, ("b", "c"): [[5, 1], [1, 3]]}
    with pytest.raises(ValueError, match=r"\('a', 'b'\) and .*\('b', 'c'\) give \{'b': \d\}.*above 0.025"):
        hllm.graphs.maximum_entropy(overlap)
    assert hllm.graphs.maximum_entropy(overlap, slack=0.026).report.converged
    with pytest.raises(ValueError, match=r"\('b', 'c'\) and .*\('b', 'd'\).*above 0.075"):
        hllm.graphs.maximum_entropy(overlap | {("b", "d"): [[2, 1], [3, 4]]})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "nothing to fit"),
        ({"marginals": [pd.Series([1, 2])]}, "axes name its columns"),
        ({"marginals": {"a": [1, -1]}}, "count or share"),
        ({"marginals": {("a", "b"): [1, 2]}}, "axis for each column"),
        ({"marginals": pd.crosstab(STATES.a, STATES.b, margins=True)}, "totals"),
        ({"moments": {"a": 0.5}}, "Pass levels="),
        ({"moments": {"a": 2}, "levels": [0, 1]}, "from 0 to 1"),
        ({"moments": {"a": 0.5}, "levels": ["no", "yes"]}, "must be numbers"),
    ],
)
def test_bad_targets_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        hllm.graphs.maximum_entropy(**options)


@pytest.mark.filterwarnings("ignore:.*approximation is poor")
def test_on_a_junction_tree_bethe_is_exact_and_pieces_count_their_overlap_twice(counts):
    tables = hllm.graphs.marginals(STATES, CHAIN, counts=counts)
    first, second, overlap = (marks(term).T @ marks(term) @ counts / counts.sum() for term in [*CHAIN, "bc"])
    pieces = first * second / (first * second).sum()
    for method, expected in (("bethe", first * second / overlap), ("piecewise", pieces), ("camel", pieces)):
        model = hllm.graphs.maximum_entropy(tables, method=method)
        np.testing.assert_allclose(np.exp(model.log_prob(STATES)), expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*approximation is poor")
def test_local_forms_of_moments_match_cvxpy_and_the_exact_fit():
    options = {"moments": {("a", "b"): 0.5, ("b", "c"): -0.3, ("b",): 0.4, ("c",): 0.2}, "levels": [-1, 1]}
    left, right, spin = cp.Variable((2, 2)), cp.Variable((2, 2)), np.array([-1, 1])
    limits = [cp.sum(left) == 1, cp.sum(right) == 1, spin @ left @ spin == 0.5, spin @ right @ spin == -0.3]
    limits += [cp.sum(left @ spin) == 0.4, cp.sum(right @ spin) == 0.2]
    total = cp.Maximize(cp.sum(cp.entr(left)) + cp.sum(cp.entr(right)))
    for method, extra in (("piecewise", []), ("camel", [cp.sum(left, axis=0) == cp.sum(right, axis=1)])):
        found = hllm.graphs.maximum_entropy(**options, method=method).report.objective
        assert found == pytest.approx(cp.Problem(total, limits + extra).solve(solver="CLARABEL"), abs=1e-6)
    bethe, exact = (hllm.graphs.maximum_entropy(**options, method=method) for method in ("bethe", "exact"))
    np.testing.assert_allclose(bethe.log_prob(SPINS), exact.log_prob(SPINS), atol=1e-5)


def test_a_local_form_says_when_its_model_is_far_off():
    def fit(agreement, method):
        table = [[9 * agreement, 1], [1, agreement]]
        return hllm.graphs.maximum_entropy(dict.fromkeys(combinations(range(8), 2), table), method=method)

    with pytest.warns(UserWarning, match=r"'bethe' approximation is poor.*marginal of \(\d, \d\)"):
        assert abs(fit(2, "bethe").marginal(0)[1] - 3 / 22) > 0.1
    assert fit(2, "exact").marginal(0)[1] == pytest.approx(3 / 22)
    with warnings.catch_warnings(action="error"):
        assert fit(0.35, "bethe").marginal(0)[1] == pytest.approx(1.35 / 5.5, abs=0.01)
    with pytest.raises(ValueError, match="contradict"):
        hllm.graphs.maximum_entropy(dict.fromkeys(combinations("abc", 2), 1 - np.eye(2)), method="bethe")


def test_each_order_explains_the_fall_of_the_entropy(counts):
    found = hllm.graphs.dependence_by_order(STATES, counts=counts, max_order=2)
    shares, features = counts / counts.sum(), np.vstack([marks(pair) for pair in combinations("abcd", 2)])
    singles = sum(entropy(marks(column) @ shares) for column in "abcd")
    expected = [singles, entropy(most_entropy(features, features @ shares, 1e-9)), entropy(shares)]
    assert found.index.tolist() == [1, 2, "higher"]
    np.testing.assert_allclose(found.entropy, expected, atol=1e-6)
    assert found.share.sum() == pytest.approx(1)
    np.testing.assert_allclose(found.by_chance * 2 * counts.sum(), [0, 9, 9])


@pytest.mark.parametrize(
    ("wanted", "expected", "lam"), [(0.5, 0.2, 0), (0.01, 0.3, 0.05), (1, 0.9, 0.02), (0.3, 0.31, 0.1)]
)
def test_the_gain_matches_a_line_search(wanted, expected, lam):
    def loss(weight):
        return np.log(1 - expected + expected * np.exp(weight)) - weight * wanted + lam * abs(weight)

    assert gains(np.array(wanted), np.array(expected), lam) == pytest.approx(
        -minimize_scalar(loss).fun, abs=1e-8
    )


@pytest.mark.parametrize("score", ["gain", "gradient"])
def test_grafting_reaches_the_lasso_over_all_pairs(counts, score):
    model = hllm.graphs.induction(STATES, counts=counts, score=score, lam=0.01, max_order=2)
    singles, pairs = (np.vstack([marks(term) for term in combinations("abcd", order)]) for order in (1, 2))
    mains, weights = cp.Variable(len(singles)), cp.Variable(len(pairs))
    energies = mains @ singles + weights @ pairs
    objective = cp.log_sum_exp(energies) - energies @ counts / counts.sum() + 0.01 * cp.norm1(weights)
    assert model.report.objective == pytest.approx(
        cp.Problem(cp.Minimize(objective)).solve("CLARABEL"), abs=1e-6
    )


def test_induction_takes_an_edge_that_pays_only_with_its_main_effects():
    counts, price = np.array([70, 30, 30, 70]), np.log(200) / 2 + np.log(16)
    assert 200 * gains(np.array(0.35), np.array(0.25), 0) < price < 200 * entropy(counts, np.ones(4))
    assert hllm.graphs.induction(list(product(range(2), repeat=2)), counts=counts).terms == [(0, 1)]


def test_induction_finds_a_triple_and_keeps_to_its_cells():
    rows = pd.DataFrame(product(range(2), repeat=5))
    counts = np.round(1000 * np.exp(2 * rows[0] * rows[1] * rows[2] + rows[3] * rows[4]))
    assert {(0, 1, 2), (3, 4)} < set(hllm.graphs.induction(rows, counts=counts).terms)
    narrow = hllm.graphs.induction(rows, counts=counts, max_cells=16)
    assert max(map(len, narrow.terms)) == 2
    assert dict(narrow.report.details)["cells"] <= 16


def test_camel_keeps_a_term_of_three_columns_through_gaps():
    # No pair of these columns is dependent, so gaps drawn from pairs would be noise.
    rng = np.random.default_rng(0)
    rows = rng.integers(2, size=(6000, 3)).astype(float)
    rows[:, 2] = (rows[:, 0] + rows[:, 1] + (rng.random(len(rows)) < 0.1)) % 2
    rows[rng.random(rows.shape) < 0.2] = np.nan
    model = hllm.graphs.camel(pd.DataFrame(rows).astype("Int64"), [(0, 1, 2)])
    expected = np.where(np.indices((2, 2, 2)).sum(axis=0) % 2, 0.1, 0.9).ravel() / 4
    np.testing.assert_allclose(model.marginal([0, 1, 2]), expected, atol=0.02)
