"""Elimination and sampling against enumeration, on models that are built from tables."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest

from jaxhllm import Model, Report
from jaxhllm.data.variables import Variables
from jaxhllm.factors.tensors import AgreementFactors, ImpossibleCells, pack_tables
from jaxhllm.inference import planning
from jaxhllm.inference.elimination import draw
from jaxhllm.model import scoring
from jaxhllm.model.answers import MixingWarning

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::jaxhllm.model.answers.MixingWarning")

REPORT = Report(
    **dict.fromkeys(["loss", "parameterization", "penalty", "solver", "search", "proved"], ""),
    **dict.fromkeys(["lam", "objective", "optimality", "steps", "observations", "pseudo_count"], 0),
    converged=True,
)


def build(sizes, tables, *others, names=None, levels=None):
    variables = Variables(tuple(names or range(len(sizes))), levels or tuple(tuple(range(k)) for k in sizes))
    return Model(variables, (*pack_tables(tables), *others), REPORT)


def random_tables(sizes, terms, seed, spread=0.7):
    rng = np.random.default_rng(seed)
    terms = [*((variable,) for variable in range(len(sizes))), *terms]
    return [(term, rng.normal(0, spread, [sizes[i] for i in term])) for term in terms]


def energies(sizes, tables):
    states = np.indices(sizes)
    return sum(table[tuple(states[list(term)])] for term, table in tables)


def random_model(seed):
    """A model with every kind of factor and a constant column, and the energy of all its states."""
    rng = np.random.default_rng(seed)
    sizes = (2, 3, 2, *rng.permutation([1, 2, 4, 3]).tolist())
    terms = [tuple(rng.permutation(7)[: rng.integers(2, 5)].tolist()) for _ in range(rng.integers(1, 7))]
    tables, weights = random_tables(sizes, terms, seed), rng.normal(size=4)
    ising = AgreementFactors(np.array([[2, 0, 1]]), weights[None], np.tile(np.arange(4), (7, 1)))
    model = build(sizes, tables, ising, ImpossibleCells(np.array([[1, 0]]), np.array([[2, 1]])))
    energy = energies(sizes, tables)
    energy[0, 0, 0] += weights[0]
    energy[1, 1, 1] += weights[1]
    energy[1, 2] = -np.inf
    return model, energy


def conditional(energy, row):
    """The distribution of all states given a row's observed cells, and their probability."""
    joint = np.exp(energy - np.logaddexp.reduce(energy, axis=None))
    for axis, code in enumerate(row):
        if code >= 0:
            joint = joint * (np.indices(joint.shape)[axis] == code)
    return joint / max(joint.sum(), 1e-300), joint.sum()


def margin(joint, keep):
    return np.einsum(joint, range(joint.ndim), keep)


def entropy_of(joint):
    return -(joint[joint > 0] * np.log(joint[joint > 0])).sum()


def gappy_rows(model, count, seed, share=0.4):
    codes = model.sample(count, seed=seed).to_numpy()
    codes = np.where(np.random.default_rng(seed).random(codes.shape) < share, -1, codes)
    return codes, model.decode(codes)


def dense_model(columns, seed=0, spread=0.1):
    sizes = (2,) * columns
    tables = random_tables(sizes, list(combinations(range(columns), 2)), seed, spread)
    return build(sizes, tables), tables


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_queries_on_rows_match_enumeration(seed, shared, monkeypatch):
    if not shared:
        monkeypatch.setattr(planning, "_FEW_STATES", 0)
        monkeypatch.setattr(planning, "_OVERHEAD_CELLS", 0)
        monkeypatch.setattr("jaxhllm._util.arrays._CHUNK_CELLS", 200)
    model, energy = random_model(seed)
    codes, rows = gappy_rows(model, 30, seed)
    joints, masses = zip(*(conditional(energy, row) for row in codes), strict=True)
    np.testing.assert_allclose(model.log_prob(rows), np.log(masses), atol=1e-10)
    modes = [np.unravel_index(joint.argmax(), joint.shape) for joint in joints]
    np.testing.assert_array_equal(model.impute(rows), modes)
    codes[:, 1] = -1
    expected = [margin(conditional(energy, row)[0], [1]) for row in codes]
    np.testing.assert_allclose(model.predict_proba(rows, 1), expected, atol=1e-12)
    np.testing.assert_array_equal(model.predict(rows, 1), np.argmax(expected, axis=1))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("given", [{}, {0: 1}, {1: 2, 5: 0}])
def test_queries_given_levels_match_enumeration(seed, given):
    model, energy = random_model(seed)
    joint, _ = conditional(energy, [given.get(column, -1) for column in range(7)])
    for keep in ([3], [4, 1], [6, 0, 2]):
        np.testing.assert_allclose(model.marginal(keep, given), margin(joint, keep).ravel(), atol=1e-12)
    assert model.entropy(given) == pytest.approx(entropy_of(joint), abs=1e-10)
    assert model.log_partition() == pytest.approx(np.logaddexp.reduce(energy, axis=None), abs=1e-10)
    assert tuple(model.most_probable(given)) == np.unravel_index(joint.argmax(), joint.shape)


@pytest.mark.parametrize("method", ["exact", "approximate"])
def test_samples_follow_the_distribution(method):
    model, energy = random_model(0)
    joint, _ = conditional(energy, [-1, -1, 1])
    counts = np.zeros(joint.shape)
    np.add.at(counts, tuple(model.sample(20_000, seed=0, given={2: 1}, method=method).to_numpy().T), 1)
    assert counts[joint == 0].sum() == 0
    expected = 20_000 * joint[joint > 5e-4]
    scores = (counts[joint > 5e-4] - expected) / np.sqrt(expected)
    assert np.mean(scores**2) < 1 + 4 * np.sqrt(2 / len(scores))


@pytest.mark.parametrize("method", ["exact", "approximate"])
def test_equal_rows_get_their_own_draws(method):
    model, energy = random_model(0)
    codes = np.tile([[1, -1, 0, 0, 0, 0, 0], [0, -1, 1, 0, 0, 0, 0]], (2000, 1))
    filled = model.impute(model.decode(codes), draw=True, seed=0, method=method).to_numpy()
    np.testing.assert_array_equal(filled[codes >= 0], codes[codes >= 0])
    for kind in (0, 1):
        shares = np.bincount(filled[kind::2, 1], minlength=3) / 2000
        np.testing.assert_allclose(shares, margin(conditional(energy, codes[kind])[0], [1]), atol=0.04)


def test_a_draw_never_lands_on_an_impossible_level():
    logits = np.array([-np.inf, 0, -np.inf, 0, -np.inf], np.float32)[:, None]
    assert draw(logits, np.array([0, 0.49, 0.5, np.nextafter(1, 0)], np.float32)).tolist() == [1, 1, 3, 3]


@pytest.mark.parametrize("compiled", [False, True])
def test_pseudo_log_prob_matches_enumeration(compiled, monkeypatch):
    monkeypatch.setattr(scoring, "_WORTH_COMPILING", 0 if compiled else np.inf)
    sizes = (2, 3, 1, 4)
    tables = random_tables(sizes, [(0, 1), (3, 1, 0), (2, 3)], 0)
    energy = energies(sizes, tables)
    expected = sum(energy - np.logaddexp.reduce(energy, axis=axis, keepdims=True) for axis in range(4))
    scores = build(sizes, tables).pseudo_log_prob(list(product(*map(range, sizes))))
    np.testing.assert_allclose(scores, expected.ravel(), atol=1e-12)


def test_a_long_chain_of_triples_is_exact(compilations):
    sizes, shuffled = (2,) * 500, np.random.default_rng(0).permutation(500).tolist()
    tables = random_tables(sizes, [tuple(shuffled[i : i + 3]) for i in range(498)], 0)[500:]
    model = build(sizes, tables)
    forward = best = np.zeros((2, 2))
    for _, table in tables:
        forward = np.logaddexp.reduce(forward[:, :, None] + table, axis=0)
        best = (best[:, :, None] + table).max(axis=0)
    total = np.logaddexp.reduce(forward, axis=None)
    assert model.log_partition(method="exact") == pytest.approx(total, abs=1e-9)
    np.testing.assert_allclose(model.marginal(shuffled[-2:], method="exact"), np.exp(forward - total).ravel())
    assert model.log_prob([model.most_probable(method="exact")])[0] == pytest.approx(best.max() - total)
    assert model.impute(gappy_rows(model, 50, 0)[1], method="exact").notna().all(axis=None)
    assert compilations == []


def test_a_dense_model_matches_enumeration():
    sizes = (2,) * 12
    tables = random_tables(sizes, [*combinations(range(12), 2), *combinations(range(12), 3)], 0, 0.1)
    joint, _ = conditional(energies(sizes, tables), [])
    model = build(sizes, tables)
    np.testing.assert_allclose(model.marginal([7, 2]), margin(joint, [7, 2]).ravel())
    assert model.entropy() == pytest.approx(entropy_of(joint))


def test_a_lattice_is_eliminated_row_by_row():
    sides = [(i, i + 1) for i in range(400) if i % 20 < 19] + [(i, i + 20) for i in range(380)]
    graph = build((2,) * 400, random_tables((2,) * 400, sides, 0))._graph()
    assert planning.plan(graph, 2**400 - 1, limit=2**40).cells <= 400 * 2**21


def test_evidence_makes_a_wide_model_exact():
    model, tables = dense_model(40)
    with pytest.raises(ValueError, match=r"too densely linked.*method='auto'"):
        model.marginal(0, method="exact")
    states = np.c_[list(product(range(2), repeat=5)), np.ones((32, 35), int)]
    weights = np.exp(sum(table[tuple(states[:, term].T)] for term, table in tables))
    shares = model.marginal(range(5), dict.fromkeys(range(5, 40), 1))
    assert shares.attrs == {"approximate": False}
    np.testing.assert_allclose(shares, weights / weights.sum())


def test_a_wide_model_is_estimated_where_it_must_be():
    """All 40 columns attract each other equally, so the answers follow from the number of ones."""
    field, coupling = 0.1, 0.03
    tables = [((i,), np.array([0, field])) for i in range(40)] + [((40,), np.log([0.25, 0.75]))]
    model = build((2,) * 41, tables + [(pair, coupling * np.eye(2)) for pair in combinations(range(40), 2)])
    ones = np.arange(41)
    energy = field * ones + coupling * (ones * (ones - 1) + (40 - ones) * (39 - ones)) / 2
    logs = energy + np.r_[0, np.cumsum(np.log((41 - ones[1:]) / ones[1:]))]
    total = np.logaddexp.reduce(logs)
    share = np.exp(logs - total) @ ones / 40

    rows = pd.DataFrame([[1] * 41, [1] + [None] * 40, [None] * 41])
    scores = model.log_prob(rows)
    errors = np.array(scores.attrs["standard_error"])
    assert scores.attrs["approximate"]
    assert errors.max() < 0.05
    assert (abs(scores - [energy[-1] - total + np.log(0.75), np.log(share), 0]) <= 4 * errors).all()
    assert model.most_probable().tolist() == [1] * 41
    assert model.marginal(40).attrs == {"approximate": False}
    assert model.log_prob(rows.to_numpy())[:2].copy().attrs == scores.attrs


def test_estimates_lie_within_their_standard_errors(compilations):
    model, _ = random_model(0)
    rows, scores = gappy_rows(model, 6, 0)[1], {"log Z": [], "entropy": [], "marginal": [], "predicted": []}
    for seed in range(12):
        options = {"method": "approximate", "seed": seed, "sweeps": 40}
        for name, query in (("log Z", model.log_partition), ("entropy", model.entropy)):
            estimate = query(**options)
            scores[name].append((estimate - query()) / estimate.standard_error)
        for name, query, arguments in (
            ("marginal", model.marginal, ([1, 2], {0: 0})),
            ("predicted", model.predict_proba, (rows, 2)),
        ):
            estimate = query(*arguments, **options)
            scores[name] += list(
                ((estimate - query(*arguments)).to_numpy() / estimate.attrs["standard_error"]).flat
            )
    for name, values in scores.items():
        assert np.abs(values).max() < 4, name
        assert 0.5 < np.sqrt(np.mean(np.square(values))) < 1.6, name
    assert len(compilations) <= 1


def test_chains_that_cannot_cross_alone_move_in_blocks_or_are_reported():
    """Two columns must agree, so neither can ever change alone."""
    unequal = ImpossibleCells(np.array([[0, 1], [0, 1]]), np.array([[0, 1], [1, 0]]))
    model = build((2, 2, 2), [((0,), np.log([0.2, 0.8]))], unequal)
    rows = model.sample(2000, seed=0, method="approximate", sweeps=40)
    assert rows.attrs["mixed"]
    assert (rows[0] == rows[1]).all()
    assert rows[0].mean() == pytest.approx(0.8, abs=0.03)
    # The chains of several rows have only their weights.
    with pytest.warns(MixingWarning, match="Raise sweeps") as caught:
        shares = model.predict_proba([[None, None, 0], [None, None, 1]], 1, method="approximate", sweeps=20)
    assert caught[0].filename == __file__
    assert not shares.attrs["mixed"]
    assert abs(shares[1][0] - 0.8) < 4 * shares.attrs["standard_error"][0][1] < 0.09


def test_two_far_modes_get_their_shares():
    """A strongly coupled lattice is nearly all zeros or nearly all ones."""
    sides = [(i, i + 1) for i in range(64) if i % 8 < 7] + [(i, i + 8) for i in range(56)]
    fields = [((i,), np.array([0, 0.005])) for i in range(64)]
    model = build((2,) * 64, fields + [(side, 1.5 * np.eye(2)) for side in sides])
    for seed in range(2):
        shares = model.marginal(27, method="approximate", seed=seed, sweeps=100)
        assert shares.attrs["mixed"]
        assert abs(shares[1] - model.marginal(27)[1]) < 3 * shares.attrs["standard_error"][1] < 0.15


def test_approximate_answers_depend_on_the_seed_alone():
    model, _ = random_model(0)
    first, again, other = (model.sample(50, seed=seed, method="approximate", sweeps=50) for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)
    assert model.most_probable(method="approximate").equals(model.most_probable())
