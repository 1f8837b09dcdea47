"""Spanning trees and forests that are the same on every machine."""

from math import log
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm._util.arrays import chunks
from jaxhllm.graphs.pairs import PairTables

# Lengths that agree to this many digits of the longest are tied: the rest is rounding error.
_DIGITS = 11
# Mutual information below this is rounding error.
_NO_INFORMATION = 1e-12
# Above the keys of all edges.
_DONE: int = np.iinfo(np.int64).max
_NO_EDGE: int = _DONE - 1


def minimum_spanning_forest(
    lengths: Float[np.ndarray, "nodes nodes"], *, allowed: Bool[np.ndarray, "nodes nodes"] | None = None
) -> Int[np.ndarray, "edges 2"]:
    """The edges `(i, j)`, `i < j`, in lexicographic order. Among tied edges the first in that order wins.

    Only the upper triangle is read. Lengths may be zero or negative. A pair that is not `allowed`, or whose
    length is not finite, is no edge.

    >>> minimum_spanning_forest(np.array([[0, 1, 1], [1, 0, 1], [1, 1, 0.0]])).tolist()
    [[0, 1], [0, 2]]
    """
    return spanning_forests(lengths, np.ones((1, len(lengths)), bool), allowed)[0]


def spanning_forests(
    lengths: Float[np.ndarray, "nodes nodes"],
    subsets: Bool[np.ndarray, "subsets nodes"],
    allowed: Bool[np.ndarray, "nodes nodes"] | None = None,
) -> list[Int[np.ndarray, "edges 2"]]:
    """`minimum_spanning_forest` within each subset of the nodes. Prim's method runs on all of them at once."""
    keys = _keys(lengths, allowed)
    parts = (_prim(keys, subsets[part]) for part in chunks(len(subsets), 32 * len(keys)))
    return [_edges(picked, len(keys)) for part in parts for picked in part]


def _edges(picked: Int[np.ndarray, " steps"], nodes: int) -> Int[np.ndarray, "edges 2"]:
    places: np.ndarray = np.sort(picked[picked < _NO_EDGE] % nodes**2)
    return np.column_stack([places // nodes, places % nodes])


def _prim(
    keys: Int[np.ndarray, "nodes nodes"], subsets: Bool[np.ndarray, "subsets nodes"]
) -> Int[np.ndarray, "subsets steps"]:
    """The key by which each step joins a node. It is at least `_NO_EDGE` where the step adds no edge."""
    # A node that is joined already, or is outside the subset, has a floor that keeps it from being picked.
    floors: Any = np.where(subsets, -_DONE, _DONE)
    nearest: Any = np.maximum(floors, _NO_EDGE)
    each = np.arange(len(subsets))

    def step() -> np.ndarray:
        nodes = nearest.argmin(axis=1)
        picked, floors[each, nodes] = nearest[each, nodes], _DONE
        np.minimum(nearest, keys[nodes], out=nearest)
        np.maximum(nearest, floors, out=nearest)
        return picked

    steps = [step() for _ in range(int(subsets.sum(axis=1).max()))]
    return np.array(steps, np.int64).reshape(-1, len(each)).T


def _keys(
    lengths: Float[np.ndarray, "nodes nodes"], allowed: Bool[np.ndarray, "nodes nodes"] | None
) -> Int[np.ndarray, "nodes nodes"]:
    """Whole numbers that order the edges by rounded length and then by place. The remainder by `size` is the place."""
    usable = np.triu(np.isfinite(lengths) if allowed is None else np.isfinite(lengths) & allowed, 1)
    values, keys = lengths[usable], np.full(lengths.shape, _NO_EDGE)
    steps = min(10**_DIGITS, _NO_EDGE // 2 // max(keys.size, 1))
    rounded = np.rint(values / (np.abs(values).max(initial=0) or 1) * steps).astype(np.int64)
    keys[usable] = rounded * keys.size + np.flatnonzero(usable)
    return np.minimum(keys, keys.T)


def maximum_spanning_forest(weights: Float[np.ndarray, "nodes nodes"]) -> Int[np.ndarray, "edges 2"]:
    """The forest of greatest total weight. It has no edge whose weight is zero or less.

    >>> maximum_spanning_forest(np.array([[0, 2, -1], [2, 0, 0], [-1, 0, 0.0]])).tolist()
    [[0, 1]]
    """
    return minimum_spanning_forest(-weights, allowed=weights > 0)


def best_edges(tables: PairTables, *, price: float = 0.0, inflation: Any = 1.0) -> Int[np.ndarray, "edges 2"]:
    """The forest of greatest log-likelihood, less `price` nats for each free parameter.

    Columns that share few rows show information by chance, so they pay BIC's price for the rows they lack.
    `inflation` is the count that each pair needs for the evidence of one observation. It multiplies the prices.
    """
    information, most = tables.mutual_information(), tables.totals.max()
    free = tables.seen_levels - 1
    scarcity = np.round(most / np.maximum(tables.totals, 1e-12 * most) - 1, 9)
    charges = inflation * (price + scarcity * (price or log(max(most, 1)) / 2))
    gains = most * information - charges * np.outer(free, free)
    return maximum_spanning_forest(np.where(information > _NO_INFORMATION, gains, 0))


def parents_in(edges: Int[np.ndarray, "edges 2"], nodes: int) -> Int[np.ndarray, " nodes"]:
    """Each node's parent in a forest. A tree's lowest node is its root, and has the parent -1.

    >>> parents_in(np.array([[0, 2], [1, 2]]), 4).tolist()
    [-1, 2, 0, -1]
    """
    # Importing SciPy's search would triple the time of a first `chow_liu`.
    neighbours: list[list[int]] = [[] for _ in range(nodes)]
    for a, b in edges.tolist():
        neighbours[a].append(b)
        neighbours[b].append(a)
    parents: dict[int, int] = {}
    waiting: list[tuple[int, int]] = [(root, -1) for root in reversed(range(nodes))]
    while waiting:
        node, parent = waiting.pop()
        if node not in parents:
            parents[node] = parent
            waiting.extend((other, node) for other in neighbours[node])
    return np.array([parents[node] for node in range(nodes)], int)
