"""Trees and graphs from distances and delays."""

import re

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import squareform

import jaxhllm as hllm
from benchmarks.latent import planted
from jaxhllm.latent import from_delays, from_distances
from jaxhllm.latent.information import Distances
from jaxhllm.latent.refining import refine
from jaxhllm.latent.skeleton import Skeleton

METHODS = ["nj", "rg", "clnj", "clrg"]
QUARTET = pd.DataFrame([[0, 3, 7, 8], [3, 0, 8, 9], [7, 8, 0, 5], [8, 9, 5, 0.0]], list("abcd"), list("abcd"))


def random_truth(seed, unit=1.0):
    rng = np.random.default_rng(seed)
    observed, pairs = planted.random_tree(int(rng.integers(2, 40)), rng)
    # Even seeds have nothing but ties.
    lengths = 10 ** rng.uniform(-2, 0.5, len(pairs)) if seed % 2 else np.ones(len(pairs))
    return planted.topology(observed, pairs, unit * lengths)


@pytest.mark.parametrize("method", METHODS)
def test_exact_distances_give_the_tree_and_its_lengths(method):
    for seed in range(18):
        unit = (1e-6, 1, 1e6)[seed % 3]
        truth = random_truth(seed, unit)
        assert planted.same(from_distances(truth.distances(), method=method), truth, tolerance=1e-6 * unit)


@pytest.mark.parametrize("method", ["clnj", "clrg"])
@pytest.mark.parametrize("radius", [4.0, "auto"])
def test_long_rings_come_back(method, radius):
    rng = np.random.default_rng(1)
    hidden = planted.topology(60, planted.hidden_ring(30), rng.uniform(0.4, 0.9, 90))
    observed = planted.topology(40, [(node, (node + 1) % 40) for node in range(40)], np.full(40, 0.6))
    for truth in (hidden, observed):
        assert planted.same(
            from_distances(truth.distances(), method=method, radius=radius), truth, tolerance=1e-6
        )


def test_an_endless_radius_gives_the_tree():
    matrix = -np.log(np.abs(np.corrcoef(np.random.default_rng(0).normal(size=(15, 9)))))
    assert from_distances(matrix, radius=np.inf).edges == from_distances(matrix).edges


@pytest.mark.parametrize("method", METHODS)
def test_noise_is_contracted(method):
    rng = np.random.default_rng(0)
    truth = planted.topology(20, planted.double_star(20), -np.log(rng.uniform(0.4, 0.8, 21)))
    matrix = -np.log(np.abs(planted.correlations(truth, 20_000, rng)))
    assert planted.same(from_distances(matrix, method=method, observations=20_000), truth)
    assert len(from_distances(matrix, method=method).hidden) > 2


@pytest.mark.parametrize("learner", [*METHODS, "delays"])
def test_rounding_makes_no_hidden_nodes(learner):
    rng = np.random.default_rng(0)
    observed, pairs = planted.random_tree(30, rng)
    truth = planted.topology(observed, pairs, rng.uniform(0.2, 1, len(pairs)))
    exact = truth.distances()
    for matrix in (exact.round(2), exact.round(6), exact.astype("float32"), exact.map("{:.4g}".format)):
        found = from_delays(matrix) if learner == "delays" else from_distances(matrix, method=learner)
        assert planted.same(found, truth, tolerance=0.05)


def test_misplaced_leaves_and_wrong_lengths_are_mended():
    pairs = planted.hidden_chain(8)
    truth = planted.topology(8, pairs, np.linspace(0.3, 0.6, 13))
    swapped = {1: 2, 2: 1, 4: 5, 5: 4}
    skeleton = Skeleton(8, [(swapped.get(a, a), b, 0.4) for a, b in pairs])
    between = Distances(truth.distances().to_numpy(), 1e6, np.zeros(8, int))
    refine(skeleton, between)
    assert planted.same(skeleton.topology(), truth)
    # From so far off, the lengths need more steps than one call takes.
    refine(skeleton, between)
    assert planted.same(skeleton.topology(), truth, tolerance=1e-3)


def test_observations_need_information_distances():
    with pytest.raises(ValueError, match="cannot measure a correlation"):
        from_distances(QUARTET * 100, observations=500)


def test_matrices_as_people_write_them(tmp_path):
    edges = from_distances(QUARTET).edges
    assert sorted(edges.values()) == [1, 2, 2, 3, 4]
    QUARTET.to_csv(tmp_path / "named.csv")
    QUARTET.to_csv(tmp_path / "bare.csv", index=False)
    lower = QUARTET.where(np.tri(4, k=-1, dtype=bool))
    (QUARTET.iloc[::-1] + 0.0).to_csv(tmp_path / "excel.csv", sep=";", decimal=",", encoding="utf-8-sig")
    lower.rename_axis("name").to_csv(tmp_path / "lower.csv")
    assert from_distances(squareform(QUARTET)).lengths.tolist() == list(edges.values())
    for matrix in (QUARTET.iloc[::-1], lower, QUARTET.reset_index(), *tmp_path.iterdir()):
        assert from_distances(matrix).edges == edges
    assert from_distances([[0]]).to_newick() == "0;"
    assert from_distances([[0, 1, np.inf], [1, 0, np.inf], [np.inf, np.inf, 0]]).edges == {(0, 1): 1.0}


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (-QUARTET, "negative"),
        (QUARTET + 1, "not zero"),
        (QUARTET * np.tri(4), "'a' to 'b'.*differs"),
        (QUARTET[:3], "shape"),
        (QUARTET.rename(index={"a": "z"}), "no row for 'a'"),
        (QUARTET.replace(9.0, np.nan), "'b' and 'd' is missing"),
        (QUARTET.replace(9.0, "far"), "must be numbers"),
    ],
)
def test_bad_matrices(matrix, message):
    with pytest.raises(ValueError, match=message):
        from_distances(matrix)


def read_newick(text):
    graph, stack, children = nx.Graph(), [], []
    for mark, name, length in re.findall(r"([(),])|('(?:[^']|'')*'|[^(),:;']+)(?::([^(),;]+))?", text):
        if mark == "(":
            stack.append([])
        elif mark == ")":
            children = stack.pop()
        elif name:
            name = name[1:-1].replace("''", "'") if name[0] == "'" else name
            graph.add_weighted_edges_from((name, child, span) for child, span in children)
            children = []
            if length:
                stack[-1].append((name, float(length)))
    return graph


def test_newick_keeps_names_and_lengths(tmp_path):
    names = ["a b", "it's", "x:(y),z;", "h1"]
    found = from_distances(pd.DataFrame(QUARTET.to_numpy(), names, names))
    lengths = dict(nx.all_pairs_dijkstra_path_length(read_newick(found.to_newick())))
    assert np.allclose([[lengths[a][b] for a in names] for b in names], QUARTET)
    found.save(tmp_path / "tree")
    assert hllm.load(tmp_path / "tree").edges == found.edges


def test_a_deep_tree_needs_no_recursion():
    chain = planted.topology(3000, [(node, node + 1) for node in range(2999)], np.ones(2999))
    assert chain.to_newick().count(":1") == 2999


def test_delays_on_trees_agree_with_neighbour_joining():
    for seed in range(10):
        matrix = random_truth(seed).distances()
        assert planted.same(from_delays(matrix), from_distances(matrix, method="nj"), tolerance=1e-6)


def test_delays_on_a_ring_of_routers():
    truth = planted.topology(16, planted.hidden_ring(8), np.random.default_rng(0).uniform(1, 2, 24))
    assert planted.same(from_delays(truth.distances()), truth, tolerance=1e-6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_infinite_variance_is_an_unmeasured_pair():
    variances = QUARTET.astype(float)
    variances.loc["a", "d"] = variances.loc["d", "a"] = np.inf
    np.testing.assert_allclose(from_delays(variances).distances(), QUARTET)


def test_delays_from_probes():
    rng = np.random.default_rng(0)
    truth = planted.topology(8, planted.hidden_chain(8), rng.uniform(1, 2, 13))
    graph, probes = truth.to_networkx(), []
    for a, b in zip(*np.triu_indices(8, 1), strict=True):
        if (a, b) != (0, 7):
            links = nx.utils.pairwise(nx.shortest_path(graph, a, b))
            delays = sum(rng.exponential(np.sqrt(graph.edges[link]["length"]), 8000) for link in links)
            probes.append(pd.DataFrame({"source": a, "target": b, "delay": delays}))
    assert planted.same(from_delays(pd.concat(probes)), truth, tolerance=0.6)
    with pytest.raises(ValueError, match="not their mean"):
        from_delays(pd.concat(probes).groupby(["source", "target"], as_index=False).mean())


def test_recursive_grouping_finds_a_large_double_star_from_few_rows():
    rng, right = np.random.default_rng(0), 0
    for _ in range(10):
        truth = planted.topology(80, planted.double_star(), -np.log(rng.uniform(0.2, 0.8, 81)))
        matrix = -np.log(np.abs(planted.correlations(truth, 1000, rng)))
        right += planted.same(from_distances(matrix, method="rg", observations=1000), truth)
    assert right >= 8


def test_variances_that_fit_no_sparse_network_are_refused(monkeypatch):
    monkeypatch.setattr("jaxhllm.latent.delays._MOST_LINKS", 3)
    points = np.random.default_rng(0).random((12, 2))
    with pytest.raises(ValueError, match="pass observations="):
        from_delays(np.hypot(*(points[:, None] - points).T))
