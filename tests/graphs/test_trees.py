"""Pair tables, spanning forests and Chow-Liu trees."""

from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mutual_info_score

import jaxhllm as hllm
from jaxhllm.graphs.pairs import pair_tables
from jaxhllm.graphs.spanning import (
    maximum_spanning_forest,
    minimum_spanning_forest,
    parents_in,
    spanning_forests,
)


@pytest.mark.parametrize("sizes", [(2, 3, 1, 5), (40, 30, 2)])
@pytest.mark.parametrize("whole", [True, False])
def test_pair_tables_match_counting_row_by_row(sizes, whole):
    rng = np.random.default_rng(0)
    codes = rng.integers([-1] + [0] * (len(sizes) - 2) + [-1], sizes, (300, len(sizes))).astype(np.int16)
    weights = rng.integers(0, 4, 300) if whole else rng.random(300)
    tables = pair_tables(codes, sizes, weights)
    for a, b in combinations(range(len(sizes)), 2):
        both, expected = (codes[:, [a, b]] >= 0).all(axis=1), np.zeros((sizes[a], sizes[b]))
        np.add.at(expected, (codes[both, a], codes[both, b]), weights[both])
        np.testing.assert_allclose(tables.table(a, b), expected, rtol=1e-9)
        np.testing.assert_allclose(tables.table(b, a), expected.T, rtol=1e-9)
        if whole:
            information = mutual_info_score(None, None, contingency=expected)
            assert tables.mutual_information()[a, b] == pytest.approx(information, abs=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_spanning_forests_match_networkx(seed):
    weights = np.triu(np.random.default_rng(seed).normal(-0.5, 1, (9, 9)), 1)
    expected = nx.maximum_spanning_tree(nx.from_numpy_array(np.maximum(weights, 0)))
    edges = maximum_spanning_forest(weights)
    assert list(map(tuple, edges.tolist())) == sorted(expected.edges)
    parents = parents_in(edges, 9)
    assert {(min(pair), max(pair)) for pair in enumerate(parents) if pair[1] >= 0} == set(expected.edges)
    assert np.flatnonzero(parents < 0).tolist() == sorted(map(min, nx.connected_components(expected)))


def test_ties_go_to_the_first_edge_whatever_the_rounding():
    lengths = 1 + 1e-15 * np.random.default_rng(0).normal(size=(5, 5))
    assert minimum_spanning_forest(lengths).tolist() == [[0, 1], [0, 2], [0, 3], [0, 4]]
    assert maximum_spanning_forest(np.zeros((3, 3))).shape == (0, 2)


def test_an_unsmoothed_tree_has_the_greatest_likelihood_of_all_trees():
    table = hllm.datasets.anes96().iloc[:120, :5]
    information = {pair: mutual_info_score(table[pair[0]], table[pair[1]]) for pair in combinations(table, 2)}
    trees = [edges for edges in combinations(information, 4) if nx.is_forest(nx.Graph(edges))]
    best = max(trees, key=lambda edges: sum(map(information.get, edges)))
    entropy = sum(mutual_info_score(column, column) for _, column in table.items())
    model = hllm.graphs.chow_liu(table, smoothing=0)
    assert model.terms == list(best)
    assert model.log_prob(table).mean() == pytest.approx(sum(map(information.get, best)) - entropy)
    assert model.report.objective == pytest.approx(-model.log_prob(table).mean())


def test_a_forest_leaves_noise_out_for_rows_counts_and_weights():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(0, 3, (600, 4)))
    rows[1] = rows[1].where(rng.random(600) < 0.5, rows[0])
    assert len(hllm.graphs.chow_liu(rows).terms) == 3
    for table, counts in (
        (rows, None),
        (rows.value_counts().reset_index(), "count"),
        (rows, 1e3 + rng.random(600)),
    ):
        assert hllm.graphs.chow_liu(table, counts=counts, forest=True).terms == [(0, 1)]


def test_em_reaches_the_maximum_for_incomplete_rows():
    rng = np.random.default_rng(0)
    first = rng.integers(0, 2, 400)
    rows = pd.DataFrame(
        {"a": first, "b": first + rng.integers(0, 2, 400) * (rng.random(400) < 0.7), "same": 1}
    )
    rows.loc[::7, "b"] = rng.integers(0, 3, 58)
    rows.loc[(rows.b == 0) & (rng.random(400) < 0.7), "a"] = np.nan
    # With gaps in one column alone, the maximum has a closed form.
    expected = pd.crosstab(rows.b, rows.a, normalize="index").mul(rows.b.value_counts(normalize=True), axis=0)
    model = hllm.graphs.chow_liu(rows, smoothing=0)
    np.testing.assert_allclose(model.marginal(["b", "a"]), expected.to_numpy().ravel(), atol=3e-4)
    assert model.report.log_likelihood == pytest.approx(model.log_prob(rows).sum())


def test_only_smoothing_allows_an_empty_cell():
    rows = [[0, 0], [1, 1], [1, 0]]
    assert hllm.graphs.chow_liu(rows, smoothing=0).marginal([0, 1])[0, 1] == 0
    assert hllm.graphs.chow_liu(rows).marginal([0, 1]).tolist() == pytest.approx(
        [5 / 16, 1 / 16, 5 / 16, 5 / 16]
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("smoothing", [0, 1])
def test_a_sparse_tree_reports_the_likelihood_of_its_incomplete_rows(seed, smoothing):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.integers(0, 4, (25, 5))).mask(rng.random((25, 5)) < 0.1 * (seed + 1))
    model = hllm.graphs.chow_liu(rows, smoothing=smoothing)
    assert model.log_partition() == pytest.approx(0, abs=1e-9)
    assert model.report.log_likelihood == pytest.approx(model.log_prob(rows).sum())


def test_forests_within_subsets_are_those_of_networkx():
    rng = np.random.default_rng(0)
    lengths, subsets = np.triu(rng.normal(size=(12, 12)), 1), rng.random((6, 12)) < 0.7
    allowed = (rng.random((12, 12)) < 0.4) & (lengths != 0)
    graph = nx.from_numpy_array(lengths * allowed)
    for subset, forest in zip(subsets, spanning_forests(lengths, subsets, allowed), strict=True):
        expected = nx.minimum_spanning_tree(graph.subgraph(np.flatnonzero(subset).tolist())).edges
        assert forest.tolist() == sorted(map(sorted, expected))
