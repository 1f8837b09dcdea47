"""Spanning trees and forests that are the same on every machine."""

from math import log
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm.graphs.pairs import PairTables

# Lengths that agree to this many digits of the longest are tied: the rest is rounding error.
_DIGITS = 11
# Mutual information below this is rounding error.
_NO_INFORMATION = 1e-12


def minimum_spanning_forest(
    lengths: Float[np.ndarray, "nodes nodes"], *, allowed: Bool[np.ndarray, "nodes nodes"] | None = None
) -> Int[np.ndarray, "edges 2"]:
    """The edges `(i, j)`, `i < j`, in lexicographic order. Among tied edges the first in that order wins.

    Only the upper triangle is read. Lengths may be zero or negative. A pair that is not `allowed`, or whose
    length is not finite, is no edge.

    >>> minimum_spanning_forest(np.array([[0, 1, 1], [1, 0, 1], [1, 1, 0.0]])).tolist()
    [[0, 1], [0, 2]]
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import minimum_spanning_tree

    usable = np.isfinite(lengths) if allowed is None else np.isfinite(lengths) & allowed
    first, second = np.nonzero(np.triu(usable, 1))
    values = lengths[first, second]
    rounded = np.round(values / (np.abs(values).max(initial=0) or 1), _DIGITS)
    # Distinct ranks have one minimum spanning forest, whatever SciPy does with ties.
    ranks = np.empty(len(values))
    ranks[np.argsort(rounded, kind="stable")] = np.arange(1, len(values) + 1)
    graph = csr_array((ranks, (first.astype(np.int32), second.astype(np.int32))), shape=lengths.shape)
    return np.unique(np.sort(np.column_stack(minimum_spanning_tree(graph).nonzero()), axis=1), axis=0)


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
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order, connected_components

    def graph(links: Int[np.ndarray, "links 2"], size: int) -> csr_array:
        return csr_array((np.ones(len(links)), tuple(links.astype(np.int32).T)), shape=(size, size))

    roots = np.unique(connected_components(graph(edges, nodes), directed=False)[1], return_index=True)[1]
    # One more node, above all the roots, lets one search cover the forest.
    above = np.column_stack([np.full(len(roots), nodes), roots])
    _, parents = breadth_first_order(graph(np.vstack([edges, above]), nodes + 1), nodes, directed=False)
    return np.where(parents == nodes, -1, parents)[:nodes]
