"""Mixtures of trees, latent classes and the Cheeseman-Stutz score."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import gammaln, logsumexp

import jaxhllm as hllm
from benchmarks.latent import planted
from jaxhllm.graphs.spanning import best_edges
from jaxhllm.latent.discrete import DiscreteRows, read_rows
from jaxhllm.latent.mixture_em import fit_mixture
from jaxhllm.latent.spectral import spectral_tables
from jaxhllm.solvers.em import EMOptions


def evidence(rows, sizes, families):
    """The log-probability of complete rows under uniform priors, for a last axis of variables."""
    total = 0.0
    for *parents, child in families:
        for state in itertools.product(*(range(sizes[parent]) for parent in parents)):
            within = (rows[..., parents] == state).all(axis=-1)
            counts = np.array(
                [(within & (rows[..., child] == level)).sum(axis=-1) for level in range(sizes[child])]
            )
            total += (
                gammaln(sizes[child])
                - gammaln(sizes[child] + counts.sum(axis=0))
                + gammaln(1 + counts).sum(axis=0)
            )
    return total


@pytest.mark.parametrize("components", [1, 2, 3])
def test_the_score_never_exceeds_the_evidence(components):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        rows = (
            (rng.random((8, 1)) < 0.5) ^ (rng.random((8, 5)) < 0.1 + 0.04 * seed) ^ np.eye(8, 5, dtype=bool)
        )
        table = pd.DataFrame(rows.astype(int)).astype(pd.CategoricalDtype([0, 1]))
        labels = np.array(list(itertools.product(range(components), repeat=8)))
        completed = np.concatenate([np.broadcast_to(rows, (len(labels), 8, 5)), labels[..., None]], axis=2)
        exact = logsumexp(evidence(completed, (2,) * 5 + (components,), [(5,), *((5, i) for i in range(5))]))
        score = dict(hllm.latent.classes(table, components=components).report.details)["cheeseman_stutz"]
        assert score == pytest.approx(exact) if components == 1 else score < exact


def test_the_score_of_a_latent_tree_never_exceeds_its_evidence():
    shape = planted.topology(4, planted.double_star(4), np.full(5, 0.3))
    labels = np.array(list(itertools.product(range(2), repeat=12))).reshape(-1, 6, 2)
    for seed in range(10):
        rows = planted.discrete_rows(shape, 6, np.random.default_rng(seed))
        settings = EMOptions(restarts=2, seed=seed, tolerance=1e-7, max_steps=500)
        fit = DiscreteRows(rows, np.ones(6), (2,) * 4, 1.0).fit(shape, settings)
        completed = np.concatenate([np.broadcast_to(rows, (len(labels), 6, 4)), labels], axis=2)
        assert fit.score.cheeseman_stutz < logsumexp(evidence(completed, (2,) * 6, fit.network.scopes))


def test_the_score_is_the_evidence_of_the_expected_counts_plus_the_entropy():
    table = hllm.datasets.anes96()
    model = hllm.latent.classes(table, components=3)
    shares = model.posterior(table)["component"]
    tables = [shares.sum().to_numpy()[:, None]]
    tables += [shares.groupby(table[name], observed=False).sum().to_numpy() for name in table]
    expected = -(shares * np.log(shares)).sum().sum()
    for counts in tables:
        expected += (gammaln(len(counts)) - gammaln(len(counts) + counts.sum(axis=0))).sum()
        expected += gammaln(1 + counts).sum()
    assert dict(model.report.details)["cheeseman_stutz"] == pytest.approx(expected)


@pytest.mark.parametrize("components", [1, 3, 5])
def test_the_planted_number_of_classes_is_chosen(components):
    rows, _ = planted.mixed_trees(components, 10, 4, 2000, np.random.default_rng(0), edges=False)
    model = hllm.latent.classes(rows, restarts=4)
    assert model.hidden == {"component": tuple(range(components))}
    assert np.allclose(model.marginal("component"), 1 / components, atol=0.05)
    assert model.log_prob(rows).sum() == pytest.approx(model.report.log_likelihood)
    assert hllm.latent.scores(model).loc[components, "bic"] == model.report.bic


def test_one_component_is_the_chow_liu_tree():
    table = hllm.datasets.anes96()
    expected = hllm.graphs.chow_liu(table).log_prob(table)
    assert np.allclose(hllm.latent.mixture(table, components=1).log_prob(table), expected)


@pytest.mark.parametrize(("levels", "gaps"), [(4, 0.0), (4, 0.15), (2, 0.0)])
def test_planted_trees_come_back(levels, gaps):
    rng = np.random.default_rng(2)
    rows, trees = planted.mixed_trees(2, 8, levels, 6000, rng)
    table = pd.DataFrame(rows).mask(rng.random(rows.shape) < gaps)
    model = hllm.latent.mixture(table, components=[1, 2, 3], restarts=2)
    parts = hllm.latent.component_models(model)
    assert len(parts) == 2
    assert model.log_prob(table).sum() == pytest.approx(model.report.log_likelihood)
    mixed = sum(
        share * np.exp(part.log_prob(table))
        for share, part in zip(model.marginal("component"), parts, strict=True)
    )
    assert np.allclose(np.log(mixed), model.log_prob(table))
    # Random binary tables can be all but flat, and so hide their edges.
    assert min(max(len(tree & set(part.terms)) for part in parts) for tree in trees) >= (
        6 if levels > 2 else 4
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_spectral_start_alone_finds_the_trees(seed):
    rng = np.random.default_rng(seed)
    rows, trees = planted.mixed_trees(2, 7, 5, 60_000, rng)
    tables = spectral_tables(read_rows(rows, None, "use", {}, 0.0)[1], 2, rng)
    found = [set(map(tuple, best_edges(part).tolist())) for part in tables]
    assert all(any(tree <= part for part in found) for tree in trees)
    assert [part.margin(1).sum() for part in tables] == pytest.approx([30_000] * 2, rel=0.1)


def test_the_spectral_start_names_the_columns_that_rule_it_out():
    with pytest.raises(ValueError, match=r"column\(s\) 0, 1, 2 have no more"):
        hllm.latent.mixture(np.eye(3, dtype=int), components=2, start="spectral")


def test_queries_stay_exact_where_the_trees_together_are_dense(tmp_path):
    rows, _ = planted.mixed_trees(4, 40, 3, 1200, np.random.default_rng(0))
    hllm.latent.mixture(rows, components=4, restarts=1, tolerance=1e-4).save(tmp_path / "mixture")
    model = hllm.load(tmp_path / "mixture")
    assert model.log_partition(method="exact") == pytest.approx(0, abs=1e-9)
    assert np.allclose(model.marginal(3, method="exact"), np.bincount(rows[:, 3]) / 1200, atol=0.01)
    assert np.allclose(model.posterior(rows, method="exact").sum(axis=1), 1)
    assert model.sample(5, method="exact").shape == (5, 40)


def test_a_mixture_that_grows_finds_the_planted_trees():
    rows, trees = planted.mixed_trees(3, 8, 4, 4000, np.random.default_rng(0))
    options = EMOptions(restarts=2)
    smaller = fit_mixture(read_rows(rows, None, "use", {}, 1.0)[1], "random", 2, options)
    tables = smaller.grown(3, options).tables
    found = [{scope for scope, table in tables.items() if table[part].any()} for part in range(3)]
    assert all(any(tree <= part for part in found) for tree in trees)


@pytest.mark.parametrize("learner", ["classes", "mixture"])
def test_a_search_on_a_long_table_ends_at_a_maximum_for_all_rows(learner):
    rows, _ = planted.mixed_trees(2, 12, 4, 12_000, np.random.default_rng(0), edges=learner == "mixture")
    model = getattr(hllm.latent, learner)(rows, restarts=2)
    assert model.hidden == {"component": (0, 1)}
    assert model.log_prob(rows).sum() == pytest.approx(model.report.log_likelihood)
    np.testing.assert_allclose(model.posterior(rows).mean(), model.marginal("component"), atol=1e-4)
