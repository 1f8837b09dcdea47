import os
import sys
from dataclasses import replace
from decimal import Decimal
from itertools import product

import networkx as nx
import numpy as np
import pytest

from jaxhllm.data.variables import Variables
from jaxhllm.factors.tensors import AgreementFactors, ImpossibleCells, pack_tables
from jaxhllm.model.exchange import to_networkx, write_uai

NAMES = ("$a_1$", "<b>x</b>", "_x", "=1+1", "a:b", 7)
XOR = (-1.0) ** np.indices((2, 2, 2)).sum(axis=0)


def variables_of(sizes):
    return Variables(NAMES[: len(sizes)], tuple(tuple(range(size)) for size in sizes))


def random_model(seed, scale=1.0):
    """Sizes, factors of every kind, and the log-probability of each state from the definitions."""
    rng = np.random.default_rng(seed)
    sizes = [2, 3, 2, 4, 1, 3]
    scopes = [(0,), (1,), (5,), (1, 0), (3, 1, 2), tuple(rng.permutation(4)[:2].tolist())]
    tables = [(scope, scale * rng.normal(size=[sizes[i] for i in scope])) for scope in scopes]
    weights = scale * rng.normal(size=(1, 4))
    factors = (
        *pack_tables(tables),
        AgreementFactors(np.array([[0, 3]]), weights, np.tile(np.arange(4), (6, 1))),
        ImpossibleCells(np.array([[2, 0]]), np.array([[1, 0]])),
    )
    energy = np.zeros(sizes)
    for state in np.ndindex(*sizes):
        energy[state] = sum(table[tuple(state[i] for i in scope)] for scope, table in tables)
        energy[state] += weights[0, state[0]] * (state[0] == state[3])
    energy[0, :, 1] = -np.inf
    return sizes, factors, normalised(energy)


def normalised(energy):
    return energy - np.logaddexp.reduce(energy.ravel())


def read_uai(file):
    """The log-probability of each state and all the potentials, read in arbitrary precision."""
    words = iter(file.read_text().split())
    assert next(words) == "MARKOV"

    def counted(kind):
        return [kind(next(words)) for _ in range(int(next(words)))]

    sizes = counted(int)
    scopes = [counted(int) for _ in range(int(next(words)))]
    tables = [counted(Decimal) for _ in scopes]
    assert next(words, None) is None
    energy = np.zeros(sizes)
    for scope, table in zip(scopes, tables, strict=True):
        # The last variable of a scope changes fastest.
        cells = dict(zip(product(*(range(sizes[i]) for i in scope)), table, strict=True))
        for state in np.ndindex(*sizes):
            energy[state] += float(cells[tuple(state[i] for i in scope)].ln())
    return normalised(energy), [float(value) for table in tables for value in table]


@pytest.mark.parametrize("scale", [1, 30, 1000])
@pytest.mark.parametrize("seed", range(3))
def test_a_uai_file_holds_the_same_distribution(seed, scale, tmp_path):
    sizes, factors, expected = random_model(seed, scale)
    write_uai(tmp_path / "m", variables_of(sizes), factors)
    found, potentials = read_uai(tmp_path / "m")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-13 * scale)
    assert max(potentials) == 1


def test_large_potentials_that_cancel_stay_within_float64(tmp_path):
    pair = np.log([[1.0, 2.0], [3.0, 4.0]]) - [[5000], [0]]
    write_uai(
        tmp_path / "m", variables_of([2, 2]), pack_tables([((0,), np.array([5000.0, 0])), ((0, 1), pair)])
    )
    np.testing.assert_allclose(read_uai(tmp_path / "m")[1], [0.25, 0.5, 0.75, 1], rtol=1e-11)


def test_one_column_and_no_factors(tmp_path):
    write_uai(tmp_path / "m", variables_of([3]), ())
    assert (tmp_path / "m").read_text() == "MARKOV\n1\n3\n1\n1 0\n\n3\n1 1 1\n"


@pytest.mark.parametrize("scale", [1, 20])
def test_pgmpy_reads_the_same_distribution(scale, tmp_path):
    readwrite = pytest.importorskip("pgmpy.readwrite")
    from pgmpy.factors import factor_product

    sizes, factors, expected = random_model(0, scale)
    write_uai(tmp_path / "m.uai", variables_of(sizes), factors)
    network = readwrite.UAIReader(str(tmp_path / "m.uai")).get_model()
    assert network.check_model()
    joint = factor_product(*network.get_factors())
    values = joint.values.transpose([joint.variables.index(f"var_{i}") for i in range(len(sizes))])
    np.testing.assert_allclose(values / values.sum(), np.exp(expected), rtol=1e-11, atol=0)


def test_what_uai_cannot_hold_is_refused_and_the_old_file_stays(tmp_path):
    (tmp_path / "m").write_text("old")
    with pytest.raises(ValueError, match="span more than"):
        write_uai(tmp_path / "m", variables_of([2]), pack_tables([((0,), np.array([0, 1e6]))]))
    huge = ImpossibleCells(np.arange(6)[None], np.zeros((1, 6), int))
    with pytest.raises(ValueError, match="1,000,000,000,000 here"):
        write_uai(tmp_path / "m", variables_of([100] * 6), [huge])
    assert os.listdir(tmp_path) == ["m"]
    assert (tmp_path / "m").read_text() == "old"


@pytest.fixture
def xor_model():
    """An XOR of columns 0 to 2, a pair (1, 2), an impossible cell on (0, 3), and an isolated column."""
    tables = pack_tables([((2, 0, 1), XOR), ((1, 2), 0.5 * XOR[0])])
    variables = replace(variables_of([2] * 5), frequencies=dict.fromkeys(NAMES, np.full(2, 0.5)))
    return variables, (*tables, ImpossibleCells(np.array([[3, 0]]), np.array([[0, 1]])))


def strength(size):
    """That of a table of ±size among balanced binary columns."""
    return np.sqrt(2 * (size * np.tanh(size) - np.log(np.cosh(size))))


def test_the_markov_graph(xor_model):
    graph = to_networkx(*xor_model)
    a, b, c, d, e = NAMES[:5]
    assert list(graph) == [a, b, c, d, e]
    assert set(graph.edges) == {(a, b), (a, c), (b, c), (a, d)}
    assert graph.edges[a, b] == pytest.approx(
        {"strength": 0, "weight": strength(1), "order": 3, "impossible": False, "sign": 0}
    )
    assert graph.edges[b, c] == pytest.approx(
        {
            "strength": strength(0.5),
            "weight": np.hypot(strength(0.5), strength(1)),
            "order": 3,
            "impossible": False,
            "sign": 1,
        }
    )
    assert graph.edges[a, d] == {"strength": 0, "weight": 0, "order": 2, "impossible": True, "sign": 0}


def test_the_factor_graph(xor_model):
    graph = to_networkx(*xor_model, factor_nodes=True)
    terms = [node for node, kind in graph.nodes(data="kind") if kind == "term"]
    a, b, c, d = NAMES[:4]
    assert terms == [(a, b), (a, c), (a, d), (b, c), (a, b, c)]
    assert all(tuple(graph[term]) == term for term in terms)
    assert graph.nodes[a, b, c]["strength"] == pytest.approx(strength(1))


def test_a_term_never_takes_a_columns_node():
    variables = Variables(("a", "b", ("a", "b")), ((0, 1),) * 3)
    with pytest.raises(ValueError, match="Rename"):
        to_networkx(variables, pack_tables([((0, 1), np.eye(2))]), factor_nodes=True)


@pytest.mark.parametrize("factor_nodes", [False, True])
def test_names_stay_text_through_graphml(factor_nodes, xor_model, tmp_path):
    graph = to_networkx(*xor_model, factor_nodes=factor_nodes)
    nx.write_graphml(graph, tmp_path / "g.graphml")
    assert list(nx.read_graphml(tmp_path / "g.graphml")) == [str(node) for node in graph]


def test_without_networkx_the_message_names_the_extra(xor_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "networkx", None)
    with pytest.raises(ImportError, match="pip install networkx"):
        to_networkx(*xor_model)
