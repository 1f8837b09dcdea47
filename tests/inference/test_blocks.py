"""Draws from models in which no variable can change alone, against enumeration."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from jaxhllm._util.arrays import NOWHERE
from jaxhllm.inference.annealing import Run
from jaxhllm.inference.basis_terms import BasisTerms
from jaxhllm.inference.blocks import find_blocks
from jaxhllm.inference.engine import Engine
from jaxhllm.inference.graph import FactorGraph, Tally
from jaxhllm.inference.hidden import engine_for
from jaxhllm.inference.population import Population

GROUPS = [range(4), range(4, 8)]
STATES = np.indices([3] * 8).reshape(8, -1).T
BLANK = np.full((1, 8), -1)


def copies(in_basis=False):
    """Two groups of near copies, with a weak link between the groups."""
    rng = np.random.default_rng(0)
    terms = [(pair, 4 * np.eye(3)) for group in GROUPS for pair in combinations(group, 2)]
    terms.append(((0, 4), rng.normal(size=(3, 3))))
    tables = [((variable,), 0.3 * rng.normal(size=3)) for variable in range(8)] + terms * (not in_basis)
    values = np.concatenate([table.ravel() for _, table in tables])
    graph = FactorGraph.of_scopes([3] * 8, [scope for scope, _ in tables], values)
    smooth = BasisTerms(terms, [np.eye(3)] * 8) if in_basis else None
    return FactorGraph(graph.sizes, graph.variables, graph.strides, graph.starts, values, None, smooth)


def probabilities(graph):
    masses = np.exp(graph.energy(STATES))
    return masses / masses.sum()


def distance(graph, rows):
    exact = np.bincount(3 * STATES[:, 1] + STATES[:, 6], probabilities(graph))
    return np.abs(np.bincount(3 * rows[:, 1] + rows[:, 6], minlength=9) / len(rows) - exact).sum() / 2


def test_block_moves_find_the_groups_and_reach_the_model_from_wrong_shares():
    graph, rng = copies(), np.random.default_rng(0)
    states = rng.integers(3, size=(2, 20_000)).repeat(4, axis=0)
    blocks = find_blocks(graph, states, np.ones(8, bool))
    assert sorted(sorted(variable for _, variable in block.links) for block in blocks) == list(
        map(list, GROUPS)
    )
    assert distance(graph, states.T) > 0.2
    energy = graph.energy(states.T)
    for block in blocks * 30:
        energy += block.move(states, rng)
    assert distance(graph, states.T) < 0.015
    np.testing.assert_allclose(energy, graph.energy(states.T))


def test_swaps_keep_the_margins_and_restore_the_link_between_the_groups():
    graph, rng = copies(), np.random.default_rng(0)
    states = rng.choice(STATES, 20_000, p=probabilities(graph)).T.copy()
    states[4:] = rng.permutation(states[4:], axis=1)
    assert distance(graph, states.T) > 0.05
    before = np.sort(states, axis=1)
    for block in find_blocks(graph, states, np.ones(8, bool)) * 10:
        block.swap(states, rng)
    assert distance(graph, states.T) < 0.015
    np.testing.assert_array_equal(np.sort(states, axis=1), before)


def test_draws_with_hidden_variables_bases_and_a_tally():
    graph = copies(in_basis=True)
    tally = Tally(np.array([0] * 6 + [NOWHERE] * 2, np.int32), np.array(len(graph.values), np.int32))
    graph = replace(graph, values=np.append(graph.values, np.linspace(0, 1, 7) ** 2), tally=tally)
    assert distance(graph, engine_for(graph, 6, "approximate", 0, 200).draws(BLANK, 8000).values) < 0.03


@pytest.mark.parametrize(("in_basis", "chains"), [(False, 1024), (True, 4096)])
def test_many_draws_are_right_and_independent(in_basis, chains):
    graph = copies(in_basis)
    answer = Engine(graph, "approximate")._estimator.draws(BLANK, np.array([24_576]))
    assert answer.mixing.mixed
    assert distance(graph, answer.values) < 0.02
    # Batches from frozen chains would all have the same counts, where independent ones vary as a binomial does.
    shares = (answer.values[:, [0, 5]] == 0).reshape(-1, chains, 2).mean(axis=1)
    ratio = np.mean(shares.var(axis=0, ddof=1) * chains / (shares.mean(axis=0) * (1 - shares.mean(axis=0))))
    assert 0.25 < ratio < 3


@pytest.mark.parametrize(
    ("in_basis", "owner", "start"), [(False, Run, "restart"), (True, Population, "near")]
)
def test_further_draws_go_on_with_the_same_chains(in_basis, owner, start, monkeypatch):
    engine = Engine(graph := copies(in_basis), "approximate")
    first = engine.draws(BLANK, 4000).values
    monkeypatch.delattr(owner, start)
    second = engine.draws(BLANK, 4000).values
    assert distance(graph, second) < 0.04
    assert np.mean((first == second).all(axis=1)) < np.sum(probabilities(graph) ** 2) + 0.03


def test_resampled_chains_follow_their_weights_and_keep_their_energies():
    graph = copies()
    ((_, run),) = Engine(graph, "approximate")._estimator.runs(BLANK, 8)
    run.log_weights = np.where(run.states[0] == 1, 0.0, -50.0)
    run.resample(np.array([True]))
    assert (run.states[0] == 1).all()
    np.testing.assert_allclose(run.shares, 1 / run.shares.size)
    np.testing.assert_allclose(run.energy[0], graph.energy(run.states[:, 0].T), atol=1e-3)
