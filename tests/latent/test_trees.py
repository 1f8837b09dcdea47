"""Latent trees and graphs of categorical columns."""

import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest

import jaxhllm as hllm
from benchmarks.latent import planted
from jaxhllm.graphs.bayesian import Network
from jaxhllm.inference.engine import Engine
from jaxhllm.inference.patterns import ExpectedCounts
from jaxhllm.latent.discrete import read_rows
from jaxhllm.solvers.em import EMOptions

METHODS = ["nj", "rg", "clnj", "clrg", "regclnj", "regclrg"]
# Column 2 lies inside the tree.
PAIRS = [(0, 8), (1, 8), (2, 8), (2, 3), (2, 9), (4, 9), (5, 9), (9, 10), (6, 10), (7, 10)]
TRUTH = planted.topology(8, PAIRS, np.linspace(0.25, 0.45, 10))


@pytest.fixture(scope="module")
def table():
    return pd.DataFrame(planted.discrete_rows(TRUTH, 20_000, np.random.default_rng(0)))


def test_each_repeat_of_a_row_draws_its_hidden_nodes_afresh(table):
    rows = read_rows(table.iloc[:, :3], None, "use", {}, 1.0)[1]
    fit = rows.fit(planted.topology(3, [(0, 3), (1, 3), (2, 3)], np.full(3, 0.3)), EMOptions())
    repeats = replace(rows, values=np.tile([0, 1, 0], (4000, 1)), counts=np.ones(4000))
    drawn = repeats.completed([0, 1, 2], fit, np.random.default_rng(0)).values[:, 3]
    weights = np.exp(fit.network.graph(fit.maximum.point).energy(np.array([[0, 1, 0, 0], [0, 1, 0, 1]])))
    assert 0.05 < drawn.mean() < 0.95
    assert drawn.mean() == pytest.approx(weights[1] / weights.sum(), abs=0.025)


def test_em_never_falls(table):
    network = Network(
        (2,) * 11, [(0,), (0, 8), (8, 1), (8, 2), *PAIRS[3:5], (9, 4), (9, 5), (9, 10), (10, 6), (10, 7)]
    )
    expectation = ExpectedCounts(
        network.graph(), np.hstack([table[:500], np.full((500, 3), -1)]), np.ones(500)
    )
    start = network.normalise(np.random.default_rng(0).normal(size=(1, network.lengths.sum())))
    reached = [
        network.fit(expectation, start, 0.0, EMOptions(tolerance=1e-12, max_steps=n)) for n in range(1, 50, 3)
    ]
    gains = np.diff([maximum.objective for maximum in reached])
    assert gains.min() > -1e-9
    assert gains.sum() > 100


@pytest.mark.parametrize("method", METHODS)
def test_a_planted_tree_is_found(table, method):
    model = hllm.latent.tree(table, method=method)
    assert planted.same(model.topology(), TRUTH, tolerance=0.15)
    assert model.log_prob(table).sum() == pytest.approx(model.report.log_likelihood)
    assert model.report.parameters == 21
    assert "hidden variables 3, method" in repr(model)
    assert "tried" not in repr(model)


@pytest.mark.parametrize("method", ["clnj", "regclrg"])
def test_counts_equal_repeated_rows(table, method):
    merged = table.value_counts().rename("count").reset_index()
    models = hllm.latent.tree(table, method=method), hllm.latent.tree(merged, counts="count", method=method)
    assert models[0].report == models[1].report


def test_every_row_may_have_a_gap(table):
    gaps = np.random.default_rng(0).integers(8, size=(len(table), 1)) == np.arange(8)
    model = hllm.latent.tree(table.mask(gaps))
    assert planted.same(model.topology(), TRUTH, tolerance=0.15)
    assert model.log_prob(table.mask(gaps)).sum() == pytest.approx(model.report.log_likelihood)
    with pytest.raises(ValueError, match="missing values"):
        hllm.latent.tree(table.mask(gaps), missing="refuse")


@pytest.mark.parametrize("noise", [0.02, 0.2])
def test_an_uneven_parent_is_not_stuck_at_halves(noise):
    rng = np.random.default_rng(1)
    parent = rng.random((8000, 1)) < 0.2
    model = hllm.latent.tree(parent ^ (rng.random((8000, 4)) < noise))
    assert model.marginal("h1").min() == pytest.approx(0.2, abs=0.02)
    rare = model.marginal("h1").idxmin()
    assert np.mean((model.posterior(parent.repeat(4, axis=1))["h1", rare] > 0.5) == parent[:, 0]) == 1


@pytest.mark.parametrize("method", METHODS)
def test_constant_isolated_duplicated_and_unseen(table, method):
    odd = table[:3000].assign(
        same="x", noise=np.random.default_rng(0).integers(3, size=3000), copy=table[0][:3000]
    )
    odd[1] = pd.Categorical(odd[1], [0, 1, 2])
    model = hllm.latent.tree(odd, method=method)
    assert not {"same", "noise"} & {name for term in model.terms for name in term}
    assert model.marginal("copy", given={0: 1})[1] > 0.99
    assert np.isfinite(model.log_prob(odd[:50].assign(copy=1))).all()
    assert 0 < model.marginal(1)[2] < 1e-3
    assert model.to_newick().count(";") == 3


@pytest.mark.parametrize("rough", [False, True])
@pytest.mark.parametrize("states", [2, 3])
def test_unequal_levels_and_singular_tables(states, rough, monkeypatch):
    """The columns have more levels than the hidden nodes have states, so every determinant is zero."""
    if rough:
        monkeypatch.setattr("jaxhllm.latent.tree_search._MANY_CELLS", 0)
    rng = np.random.default_rng(0)
    truth = planted.topology(6, planted.double_star(6), np.full(7, 0.3))
    rows = planted.discrete_rows(truth, 10_000, rng, states)
    rows = rows + states * rng.integers([1, 2, 3, 2, 2, 2], size=rows.shape)
    model = hllm.latent.tree(rows)
    assert planted.same(model.topology(), truth)
    assert set(model.hidden.values()) == {tuple(range(states))}
    assert hllm.latent.scores(model)["cheeseman_stutz"].idxmax() == states
    assert np.allclose(hllm.latent.distances(rows), truth.distances() * (states - 1), atol=0.15)
    with pytest.raises(ValueError, match=r"Column\(s\) 0 have fewer"):
        hllm.latent.distances(rows, states=states + 1)


@pytest.mark.parametrize("learner", ["tree", "loopy_graph", "classes", "mixture"])
@pytest.mark.parametrize(
    "rows", [[["a", 1]], [[0], [1]], [[0, 0], [1, 1]] * 20], ids=["row", "column", "pair"]
)
def test_tiny_tables(learner, rows):
    model = getattr(hllm.latent, learner)(rows)
    states = list(itertools.product(*model.levels.values()))
    assert np.exp(model.log_prob(states)).sum() == pytest.approx(1)


def test_max_hidden(table):
    assert len(hllm.latent.tree(table, method="regclnj", max_hidden=1).hidden) == 1


@pytest.mark.parametrize(
    "options",
    [{"method": "em"}, {"states": 1}, {"states": []}, {"max_hidden": 2}, {"restarts": 0}, {"shortest": -1}],
)
def test_bad_options(table, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        hllm.latent.tree(table, **options)


def test_running_out_of_steps_is_reported(table):
    with pytest.warns(hllm.ConvergenceWarning, match="max_steps"):
        assert not hllm.latent.tree(table, max_steps=2).report.converged


@pytest.fixture(scope="module")
def ring():
    """Draws from a ring of 14 hidden nodes, with the truth and the graph that is learnt."""
    truth = planted.topology(28, planted.hidden_ring(14), np.full(42, 0.3))
    network = Network((2,) * 42, [tuple(pair) for pair in truth.pairs])
    graph = network.graph(np.tile(np.log([0.87, 0.13, 0.13, 0.87]), 42))
    rows = Engine(graph).draws(np.full((1, 42), -1), 12_000).values[:, :28]
    return truth, rows, hllm.latent.loopy_graph(rows, radius=1.3)


def test_a_ring_is_found_and_fitted(ring):
    truth, rows, model = ring
    assert planted.same(model.topology(), truth)
    assert model.log_prob(rows).sum() == pytest.approx(model.report.log_likelihood)
    assert model.report.bic < hllm.latent.tree(rows).report.bic - 100
    assert np.allclose(list(model.topology().edges.values()), -np.log(0.74), atol=0.06)


def test_bic_chooses_between_a_ring_and_a_tree(ring, table):
    assert hllm.latent.loopy_graph(ring[1][:4000], restarts=1).topology().cycles == 1
    assert hllm.latent.loopy_graph(table).terms == hllm.latent.tree(table).terms


def test_plots(ring, table):
    matplotlib.use("agg")
    names = ["$^$", "<b>x</b>", *"cdefgh"]
    model = hllm.latent.tree(table.set_axis(names, axis=1))
    ax = hllm.plots.tree(model, groups={"c": "$^$"})
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.texts] == names
    assert all(
        ax.figure.bbox.contains(*corner) for text in ax.texts for corner in text.get_window_extent().corners()
    )
    assert {"h1", "c"} <= {text.get_text() for text in hllm.plots.graph(model).texts}
    assert {"h1", "c"} <= {text.get_text() for text in hllm.plots.graph(model.topology()).texts}
    assert hllm.plots.term(model, model.terms[0]).get_xlabel() in model.hidden
    lines = hllm.plots.tree(ring[2], name_hidden=True).collections[1:3]
    assert [len(line.get_segments()) for line in lines] == [41, 1]
    matplotlib.pyplot.close("all")


def test_files_of_the_first_release_open():
    folder = Path(__file__).parents[1] / "io" / "saved"
    model = hllm.load(folder / "hidden1.hllm")
    assert model.hidden == {"h1": (0, 1)}
    assert model.marginal("a", given={"b": "yes"})["yes"] == pytest.approx((0.8 * 0.01 + 0.2 * 0.81) / 0.26)
    assert hllm.load(folder / "topology1.hllm").to_newick() == "(0:1,1:2,2:3)h1;"
    covariance = hllm.load(folder / "gaussian1.hllm").marginal(["a", "b"]).covariance
    assert np.allclose(covariance, [[4, -1.5], [-1.5, 9]])


def test_a_tree_whose_distances_do_not_add_up_is_grown_from_chow_liu():
    """Each column copies one of the two digits of its parent, so its tables with others are singular."""
    rng = np.random.default_rng(0)
    columns = [rng.integers(4, size=4000)]
    for _ in range(7):
        columns.append(2 * (columns[-1] % 2) + rng.integers(2, size=4000))
    rows = np.column_stack([*columns, columns[0] // 2, rng.random(4000) < 0.2 + 0.2 * columns[5]])
    for model in (hllm.latent.tree(rows), hllm.latent.loopy_graph(rows)):
        assert model.log_prob(rows).mean() > hllm.graphs.chow_liu(rows).log_prob(rows).mean() - 0.002


def test_dependence_is_seen_in_tables_with_more_cells_than_rows():
    rng = np.random.default_rng(0)
    rows = (rng.integers(100, size=(900, 1)) + rng.integers(2, size=(900, 3))) % 100
    table = pd.DataFrame(rows).assign(noise=rng.integers(100, size=900)).astype("category")
    assert {name for term in hllm.latent.tree(table).terms for name in term} - {"h1"} == {0, 1, 2}


def test_independent_columns_of_many_levels_stay_apart():
    assert hllm.latent.tree(np.random.default_rng(0).integers(50, size=(4000, 4)), states=2).terms == []


def test_columns_that_share_no_row_keep_their_common_parent():
    rng = np.random.default_rng(0)
    rows = 1.0 * ((rng.random((6000, 1)) < 0.4) ^ (rng.random((6000, 7)) < 0.12))
    rows[:3000, :2] = rows[3000:, 2:4] = np.nan
    assert hllm.latent.tree(rows).terms == [(column, "h1") for column in range(7)]


@pytest.mark.parametrize("learner", ["tree", "classes", "mixture", "gaussian_tree"])
def test_the_scale_of_weights_changes_nothing(table, learner):
    rows, weights = table[:500], np.random.default_rng(0).lognormal(size=500)
    fit = partial(getattr(hllm.latent, learner), rows, restarts=1, tolerance=1e-4)
    small, large = fit(counts=weights / weights.sum()), fit(counts=1000 * weights)
    assert small.report.observations == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert small.report.bic == pytest.approx(large.report.bic)
    assert np.allclose(small.log_prob(rows), large.log_prob(rows))


def test_unequal_weights_invent_no_hidden_structure():
    rng = np.random.default_rng(0)
    fits = [
        hllm.latent.tree(rng.integers(3, size=(2000, 5)), counts=rng.lognormal(0, 1.2, 2000), states=2)
        for _ in range(40)
    ]
    # The test of dependence expects a false link in 5% of tables.
    assert sum(bool(model.terms) for model in fits) <= 5


def test_a_table_of_shares_is_refused(table):
    with pytest.raises(ValueError, match="proportions"):
        hllm.latent.tree(table[[0, 1, 2]].value_counts(normalize=True).reset_index(), counts="proportion")
