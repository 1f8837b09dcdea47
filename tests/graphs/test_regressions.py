"""Greedy selection, node-wise regressions and separators, on a ring whose probabilities are known."""

from functools import partial
from itertools import combinations, pairwise, product

import cvxpy as cp
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import chi2_contingency

import jaxhllm as hllm
from jaxhllm.graphs import neighbours
from jaxhllm.graphs.edges import GraphData
from jaxhllm.graphs.independence import Criterion, MomentTests, TableTests
from jaxhllm.graphs.separation import inseparable

RING = {(0, 1): 0.5, (0, 4): -0.4, (1, 2): -0.5, (2, 3): 0.6, (3, 4): 0.5}
STATES = pd.DataFrame(product([-1, 1], repeat=6))


def probabilities(couplings):
    return softmax(sum(size * STATES[a] * STATES[b] for (a, b), size in couplings.items()) + 0.3 * STATES[2])


def cases_of(table, counts=None):
    data = GraphData.read(table, counts, "use", loss="pseudo", seed=0)
    return data.cases(data.design.data.rows), lambda edges: sorted(map(data.design.encoding.in_table, edges))


@pytest.fixture(scope="module")
def counts():
    return np.random.default_rng(0).multinomial(5000, probabilities(RING))


@pytest.fixture(scope="module")
def survey():
    return hllm.datasets.anes96()


def test_an_orthogonal_design_keeps_exactly_the_large_coefficients():
    rng = np.random.default_rng(0)
    design = np.linalg.qr(rng.normal(size=(60, 20)))[0] * 60**0.5
    response = design @ rng.normal(size=20) + rng.normal(size=60)
    found = hllm.graphs.forward_backward(
        lambda w: jnp.mean((design @ w - response) ** 2) / 2, 20, threshold=0.3
    )
    coefficients = design.T @ response / 60
    np.testing.assert_allclose(found.params, coefficients * (coefficients**2 / 2 > 0.3), atol=1e-6)


def test_a_decoy_enters_first_and_leaves_later():
    first, second, third, noise = np.random.default_rng(0).normal(size=(4, 500))
    response = 7 + first + third + second
    design = np.column_stack([np.ones(500), first, third, second, response - 7 + 0.5 * noise])
    found = hllm.graphs.forward_backward(
        lambda w: jnp.mean((design @ w - response) ** 2), 5, threshold=1e-6, candidates=[[1, 2], 3, 4]
    )
    assert found.history[0] == ("add", 2)
    assert ("drop", 2) in found.history
    np.testing.assert_allclose(found.params, [7, 1, 1, 1, 0], atol=1e-5)


@pytest.mark.parametrize("learner", ["greedy", "nodewise", "separators", "induction"])
def test_defaults_recover_the_ring_with_its_signs(learner, counts, tmp_path):
    model = getattr(hllm.graphs, learner)(STATES, counts=counts)
    assert model.terms == list(RING)
    weights = hllm.graphs.adjacency(model)
    np.testing.assert_allclose([weights.loc[edge] for edge in RING], 4 * np.array([*RING.values()]), atol=0.3)
    model.save(tmp_path / "model")
    assert repr(hllm.load(tmp_path / "model")) == repr(model)
    assert f"by {learner} (" in repr(model)


def test_defaults_recover_a_grid_from_5000_rows():
    rng, edges = (
        np.random.default_rng(0),
        sorted(nx.convert_node_labels_to_integers(nx.grid_2d_graph(6, 6)).edges),
    )
    couplings, spins = np.zeros((36, 36)), rng.choice([-1.0, 1.0], (36, 5000))
    couplings[tuple(np.transpose(edges))] = rng.choice([-0.5, 0.5], len(edges))
    for _, column in product(range(60), range(36)):
        field = (couplings + couplings.T)[column] @ spins
        spins[column] = np.sign(2 * field - rng.logistic(size=5000))
    for learner in (hllm.graphs.greedy, hllm.graphs.nodewise, hllm.graphs.separators):
        assert learner(spins.T).terms == edges


def test_coarse_bins_leave_no_false_edge_in_a_chain_of_measurements():
    values = np.random.default_rng(0).normal(size=(3000, 4))
    for column in range(1, 4):
        values[:, column] += 2 * values[:, column - 1] / values[:, column - 1].std()
    assert len(hllm.graphs.separators(values, retest=False).terms) > 3
    assert hllm.graphs.separators(values).terms == list(pairwise(range(4)))


def test_columns_that_nearly_stand_in_for_each_other_stay_linked():
    rng = np.random.default_rng(0)
    rows = (rng.random((300, 1)) < 0.5) ^ (rng.random((300, 8)) < 0.05)
    cut, kept = (hllm.graphs.separators(rows, retest=retest) for retest in (False, True))
    assert not nx.is_connected(cut.to_networkx())
    assert nx.is_connected(kept.to_networkx())


def test_fitted_edges_are_near_the_maximum_of_the_likelihood(counts):
    model, best = hllm.graphs.greedy(STATES, counts=counts), hllm.fit_terms(STATES, RING, counts=counts)
    np.testing.assert_allclose(model.log_prob(STATES), best.log_prob(STATES), atol=0.01)


def test_greedy_on_exact_probabilities_finds_even_a_faint_edge():
    couplings = RING | {(1, 5): 0.001}
    cases, named = cases_of(STATES, 1e9 * probabilities(couplings))
    assert named(neighbours.greedy_edges(cases, rule="and", threshold=1e-8)) == sorted(couplings)


def test_screening_changes_no_choice(survey, monkeypatch):
    cases, _ = cases_of(survey)
    screened = neighbours.greedy_edges(cases)
    monkeypatch.setattr(
        neighbours._Neighbours, "ceilings", lambda self, members, _: np.inf + self.prices[members]
    )
    assert neighbours.greedy_edges(cases) == screened
    assert len(screened) > 5


def test_cells_that_are_missing_at_random_add_no_edges_and_weaken_none():
    rng = np.random.default_rng(1)
    rows = STATES.iloc[rng.choice(64, 3000, p=probabilities(RING))].reset_index(drop=True).astype(float)
    rows.loc[(rows[0] == 1) & (rng.random(3000) < 0.6), 1] = np.nan
    rows.loc[rng.random(3000) < 0.3, 3] = np.nan
    for model in (hllm.graphs.separators(rows, loss="pseudo"), hllm.graphs.induction(rows)):
        assert model.terms == list(RING)
        weights = hllm.graphs.adjacency(model)
        np.testing.assert_allclose(
            [weights.loc[edge] for edge in RING], 4 * np.array([*RING.values()]), atol=0.35
        )


@pytest.mark.parametrize("learner", ["nodewise", "separators"])
def test_drawn_cells_neither_add_edges_to_a_strong_chain_nor_cut_it(learner):
    rng = np.random.default_rng(0)
    cells = rng.integers(3, size=(2000, 8)).astype(float)
    for column in range(1, 8):
        cells[:, column] = np.where(rng.random(2000) < 0.8, cells[:, column - 1], cells[:, column])
    cells[np.random.default_rng(9).random(cells.shape) < 0.4] = np.nan
    assert getattr(hllm.graphs, learner)(cells, loss="pseudo").terms == list(pairwise(range(8)))


@pytest.mark.parametrize("learner", ["greedy", "nodewise", "separators", "induction", "camel", "chow_liu"])
def test_survey_weights_are_no_evidence_whatever_their_scale(learner):
    learn = partial(getattr(hllm.graphs, learner), **({"forest": True} if learner == "chow_liu" else {}))
    found = []
    for seed, scale in enumerate([1, 1e-4, 1e3]):
        rng = np.random.default_rng(seed)
        rows = STATES.iloc[rng.choice(64, 5000, p=probabilities({(0, 1): 0.6}))]
        found += learn(rows, counts=scale * rng.lognormal(0, 1.5, 5000)).terms
    # Plain BIC, as in a forest, keeps a false edge on about one such table in five, with weights or without.
    assert found.count((0, 1)) == 3 >= len(found) - 2 * (learner == "chow_liu")


def test_tests_hold_their_level_when_a_small_group_has_heavy_weights():
    rng, rejected = np.random.default_rng(0), 0
    for _ in range(200):
        rows = np.column_stack([np.arange(1000) < 50, rng.random(1000) < 0.5])
        cases, _ = cases_of(rows, np.where(rows[:, 0], 30.5, 1))
        tests = TableTests(cases, Criterion("information", 0.05, None, cases.together))
        rejected += len(inseparable(tests, 0, "all")[0])
    assert 4 <= rejected <= 18


def test_a_comparison_hands_weights_on_as_weights():
    rng = np.random.default_rng(0)
    rows, weights = rng.integers(2, size=(2000, 3)), rng.lognormal(0, 2, 2000)
    found = hllm.graphs.compare(rows, {"forest": partial(hllm.graphs.chow_liu, forest=True)}, counts=weights)
    assert found.models["forest"].report.observations == pytest.approx(1600)
    assert found.scores.terms.item() == 0


def test_more_states_than_a_float_can_count():
    rows = np.random.default_rng(0).integers(2, size=(60, 1100))
    rows[:, 1] = rows[:, 0]
    cases, named = cases_of(rows)
    tests = TableTests(cases, Criterion("information", 0.05 / cases.pairs, None, cases.together))
    assert named(inseparable(tests, 0, "all")[0]) == [(0, 1)]


def test_binary_paths_match_cvxpy(counts):
    path = hllm.graphs.nodewise_path(STATES, counts=counts, lams=[0.002, 0.05])
    shares = counts / counts.sum()
    centred = STATES - shares @ STATES
    standard = centred / np.sqrt(shares @ centred**2)
    for (step, lam), column in product(enumerate([0.002, 0.05]), [0, 2, 5]):
        others, weights = standard.drop(columns=column), cp.Variable(5)
        margins = cp.multiply(STATES[column].to_numpy(), others.to_numpy() @ weights + cp.Variable())
        best = cp.Problem(cp.Minimize(shares @ cp.logistic(-margins) + lam * cp.norm1(weights))).solve(
            "CLARABEL"
        )
        assert path.objectives.loc[step, column] == pytest.approx(best, abs=1e-6)
        assert path.neighbours(column, step) == others.columns[np.abs(weights.value) > 1e-5].tolist()


def test_the_lasso_gives_a_signed_matrix_whose_false_edges_are_faint(counts):
    expected = np.zeros((6, 6))
    expected[tuple(np.transpose([*RING]))] = 4 * np.array([*RING.values()])
    for refit in (False, True):
        weights = hllm.graphs.adjacency(
            hllm.graphs.nodewise(STATES, counts=counts, retest=False, refit=refit)
        )
        np.testing.assert_allclose(weights, expected + expected.T, atol=0.3)


def test_by_default_camel_keeps_the_marginals_of_a_ring(counts):
    model = hllm.graphs.camel(STATES, counts=counts)
    for a, b in RING:
        shares = (pd.crosstab(STATES[a], STATES[b], counts, aggfunc="sum") + 0.25) / 5001
        np.testing.assert_allclose(model.marginal([a, b]), shares.to_numpy().ravel(), atol=1e-6)


def test_a_narrow_graph_on_a_wide_table_keeps_its_marginals():
    table = pd.DataFrame((np.random.default_rng(0).random((1000, 24)) < 0.15).cumsum(axis=1) % 2)
    model = hllm.graphs.separators(table)
    assert model.report.loss == "exact"
    assert (10, 11) in model.terms
    shares = (pd.crosstab(table[10], table[11]) + 0.25) / 1001
    np.testing.assert_allclose(model.marginal([10, 11]), shares.to_numpy().ravel(), atol=1e-6)


def test_camel_gives_edges_their_own_odds_ratios(counts):
    model = hllm.graphs.camel(STATES, RING, counts=counts)
    table = pd.crosstab(STATES[0], STATES[4], counts, aggfunc="sum").to_numpy() + 0.25
    assert model.terms == list(RING)
    assert hllm.graphs.adjacency(model).loc[0, 4] == pytest.approx(
        [1, -1] @ np.log(table) @ [1, -1], abs=1e-5
    )


def test_a_path_starts_where_the_first_neighbour_enters(counts):
    path = hllm.graphs.nodewise_path(STATES, counts=counts, n_lams=2, lam_ratio=0.95)
    assert not path.norms[0].any()
    assert path.norms[1].any(axis=1).all()


@pytest.mark.parametrize("column", ["vote", "party"])
def test_group_paths_match_cvxpy(survey, column):
    rows = survey.groupby(list(survey), observed=True).size().reset_index(name="count")
    shares, lam = rows.pop("count").to_numpy() / len(survey), 0.03
    response = pd.get_dummies(rows.pop(column)).to_numpy(float)
    logits, penalty = np.ones((len(rows), 1)) @ cp.Variable((1, response.shape[1])), 0
    for _, values in rows.items():
        dummies = pd.get_dummies(values).to_numpy(float)
        weights = cp.Variable((dummies.shape[1], response.shape[1]))
        logits += dummies @ weights
        penalty += np.sqrt(2 * dummies.shape[1] - 2) * cp.norm(
            np.diag(np.sqrt(shares @ dummies)) @ weights, "fro"
        )
    loss = shares @ (cp.log_sum_exp(logits, axis=1) - cp.sum(cp.multiply(response, logits), axis=1))
    best = cp.Problem(cp.Minimize(loss + lam * penalty)).solve(solver="SCS", eps=1e-8, canon_backend="SCIPY")
    assert hllm.graphs.nodewise_path(survey, lams=[lam]).objectives[column][0] == pytest.approx(
        best, abs=2e-6
    )


def test_rules_and_the_reported_loss(survey):
    both, either = (hllm.graphs.nodewise(survey, rule=rule, retest=False) for rule in ("and", "or"))
    assert set(both.terms) < set(either.terms)
    assert both.report.objective == pytest.approx(-both.pseudo_log_prob(survey).mean())
    for column in ("vote", "party"):
        expected = survey[column].value_counts(normalize=True).to_dict()
        assert both.predict_proba(survey, column).mean().to_dict() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("test", ["information", "variation", "covariance"])
def test_exact_statistics_need_one_column_to_cut_a_chain_and_two_for_a_ring(test):
    def found(couplings, size):
        cases, named = cases_of(STATES, 1e9 * probabilities(couplings))
        criterion = Criterion(
            test, 0.05, {"information": 1e-9, "variation": 1e-5}.get(test, 0.01), cases.together
        )
        tests = MomentTests.of(cases, criterion) if test == "covariance" else TableTests(cases, criterion)
        return named(inseparable(tests, size, "all")[0])

    chain = {edge: size for edge, size in RING.items() if edge != (0, 4)}
    assert found(chain, 1) == list(chain)
    assert found(RING, 1) == list(combinations(range(5), 2))
    assert found(RING, 2) == found(RING, 3) == list(RING)


@pytest.mark.parametrize("size", [0, 1, 2, 3])
def test_conditional_information_matches_tests_of_each_stratum(size):
    rng = np.random.default_rng(size)
    rows = pd.DataFrame(rng.integers(0, [3, 2, 4, 2, 3], (4000, 5)))
    cases, _ = cases_of(rows)
    rows = pd.DataFrame(np.repeat(cases.codes.T, np.rint(4000 * cases.shares).astype(int), axis=0))
    pool = np.array([[False, True, False, True, True]])
    least = min(
        sum(
            chi2_contingency(pd.crosstab(own[0], own[2]), correction=False, lambda_=0).statistic
            for _, own in rows.groupby([*given, np.zeros(len(rows))])
        )
        for given in combinations([1, 3, 4], size)
    )
    for factor in (0.999, 1.001):
        tests = TableTests(cases, Criterion("information", 0.05, factor * least / 8000, cases.together))
        assert tests.separated(0, np.array([2]), size, pool).tolist() == [factor > 1]


@pytest.mark.parametrize("test", ["information", "variation", "covariance"])
@pytest.mark.parametrize("among", ["all", "neighbours"])
def test_an_edge_stays_when_no_separator_can_be_tried(test, among):
    rows = np.array([[a, a, b, c] for a in range(3) for b in range(3) for c in range(3)] * 2)
    cases, named = cases_of(rows)
    criterion = Criterion(test, 0.01, None, cases.together)
    tests = MomentTests.of(cases, criterion) if test == "covariance" else TableTests(cases, criterion)
    assert named(inseparable(tests, 2, among)[0]) == [(0, 1)]


@pytest.mark.parametrize("learner", ["chow_liu", "nodewise", "induction", "camel", "piecewise"])
def test_constant_duplicated_and_unseen(learner):
    rows = pd.DataFrame([[a, a, b] for a in (0, 1) for b in (0, 1)] * 20, columns=["a", "twin", "b"])
    rows = rows.assign(same="x", b=pd.Categorical(rows.b, categories=[0, 1, 2]))
    model = getattr(hllm.graphs, learner)(rows)
    assert model.terms == [("a", "twin")]
    assert model.marginal("twin", given={"a": 1, "same": "x"})[1] > 0.9
    assert 0 < model.marginal("b")[2] < 0.01
    assert getattr(hllm.graphs, learner)(rows[:1]).terms == []


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: hllm.graphs.greedy(STATES, rule="both"), "rule="),
        (lambda: hllm.graphs.greedy(STATES, backward=1), "cycle"),
        (lambda: hllm.graphs.greedy(STATES, counts=probabilities(RING)), "proportions"),
        (lambda: hllm.graphs.nodewise(STATES, lam=0), "above zero"),
        (lambda: hllm.graphs.nodewise_path(STATES, lams=0.1), "list of numbers"),
        (lambda: hllm.graphs.separators(STATES, alpha=5), "significance level"),
        (lambda: hllm.graphs.forward_backward(jnp.sum, 2, threshold=1, candidates=[0, [0, 1]]), "overlaps"),
        (lambda: hllm.graphs.forward_backward(jnp.sum, 2, threshold=1, candidates=[2]), "from 0 to 1"),
        (lambda: hllm.graphs.forward_backward(lambda w: w, 2, threshold=1), "one finite number"),
        (lambda: hllm.graphs.compare(STATES, ["lasso"]), "'nodewise'"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_a_comparison_scores_held_out_rows(survey):
    training, test = survey[:700], survey[700:]
    found = hllm.graphs.compare(training, ["chow_liu", "induction"], validation=test)
    scores = {name: getattr(hllm.graphs, name)(training).log_prob(test) for name in found.scores.index}
    best, other = scores.values()
    assert found.scores.log_prob.tolist() == pytest.approx([best.mean(), other.mean()])
    assert found.scores.standard_error.tolist() == pytest.approx([0, (best - other).sem()])
    assert best.mean() > other.mean()


def test_a_comparison_splits_observations_and_not_cells(counts):
    rows, seen = STATES.loc[STATES.index.repeat(counts)], []

    def learner(table, counts, missing):
        seen.append(counts.sum())
        return hllm.graphs.chow_liu(table, counts=counts)

    tables = (
        hllm.graphs.compare(table, {"tree": learner}, counts=own, cross_validate=True).scores
        for table, own in ((rows, None), (STATES, counts))
    )
    assert next(tables).log_prob.item() == pytest.approx(next(tables).log_prob.item())
    assert seen == [4000] * 10
