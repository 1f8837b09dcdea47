"""From distances to a graph with hidden nodes: Chow-Liu grouping, its local form, and contraction."""

from dataclasses import replace
from math import log, sinh, sqrt
from typing import Any, Literal

import numpy as np

from jaxhllm._util.checks import check_number
from jaxhllm.graphs.spanning import minimum_spanning_forest, spanning_forests
from jaxhllm.latent.information import Distances, Square
from jaxhllm.latent.joining import Edge, Vector, neighbour_joining, recursive_grouping
from jaxhllm.latent.refining import refine
from jaxhllm.latent.skeleton import Skeleton, path_lengths
from jaxhllm.model.topology import Topology

Method = Literal["clnj", "clrg", "nj", "rg"]

# By default an edge is kept if its correlation is under 0.9, or if its length is over five standard errors.
_LONG_ENOUGH, _ERRORS = -log(0.9), 5.0
# Among exact distances, this share of the longest is rounding error.
_ROUNDING = 1e-9
# The radii to try: quantiles of the lengths in the spanning tree, and multiples of the longest.
_RADIUS_QUANTILES, _RADIUS_MULTIPLES = (0.7, 0.85, 0.95), (1.05, 1.25, 1.6, 2.2, 3)


def learn(
    distances: Distances, method: Method, *, shortest: float | None = None, radius: float = np.inf
) -> Skeleton:
    """A latent tree for each component. With a `radius`, a graph that is a tree within that distance of each node."""
    if method in ("clnj", "clrg"):
        skeleton = spanning(distances, radius)
        _group_neighbourhoods(skeleton, distances, method)
    else:
        skeleton = Skeleton(len(distances.matrix))
        for component in np.unique(distances.components):
            nodes = np.flatnonzero(distances.components == component)
            matrix = distances.matrix[np.ix_(nodes, nodes)]
            skeleton.replace(nodes.tolist(), _join(method, matrix, distances, np.ones(len(nodes))))
    if distances.observations is not None:
        refine(skeleton, distances)
    skeleton.contract(_contraction_limits(skeleton, distances, shortest))
    return skeleton


def spanning(distances: Distances, radius: float = np.inf) -> Skeleton:
    """The minimum spanning forest, and with a `radius` also the edges of the local ones that close long cycles.

    A node's *ball* holds the nodes within `radius` of it.
    """
    matrix = distances.matrix
    pairs = set(map(tuple, minimum_spanning_forest(matrix, allowed=distances.connected).tolist()))
    balls = (matrix <= radius * (1 + _ROUNDING)) & distances.connected
    if (balls != distances.connected).any():
        forests = spanning_forests(matrix, np.unique(balls, axis=0))
        closing = np.array(sorted(set(map(tuple, np.vstack(forests).tolist())) - pairs), int).reshape(-1, 2)
        # An edge at the rim of a ball may only bridge a path just outside it, so the balls of its ends must agree.
        for pair, forest in zip(closing, spanning_forests(matrix, balls[closing].any(axis=1)), strict=True):
            if (forest == pair).all(axis=1).any():
                pairs.add(tuple(pair.tolist()))
    return Skeleton(len(matrix), ((a, b, float(matrix[a, b])) for a, b in sorted(pairs)))


def shortest_forest(graph: Topology) -> Topology:
    """The graph without the longest edge of each cycle."""
    if not graph.cycles:
        return graph
    lengths = np.full((len(graph.names),) * 2, np.inf)
    lengths[*np.sort(graph.pairs).T] = graph.lengths
    kept = minimum_spanning_forest(lengths)
    return replace(graph, pairs=kept, lengths=lengths[*kept.T])


def radii(distances: Distances) -> list[float]:
    """Radii worth trying, largest first. The edge that closes a cycle is about as long as those of the tree."""
    lengths = [length for *_, length in spanning(distances).edges] or [0.0]
    tried = {*np.quantile(lengths, _RADIUS_QUANTILES), *np.multiply(max(lengths), _RADIUS_MULTIPLES)}
    return [np.inf, *sorted(map(float, tried), reverse=True)]


def check_radius(radius: Any) -> float:
    return np.inf if radius == np.inf else check_number("radius", radius)


def _group_neighbourhoods(skeleton: Skeleton, distances: Distances, method: Method) -> None:
    """Replace each observed node's star of neighbours by a latent subtree."""
    # A hidden node has no measured distances. It has those of an observed proxy, less its distance from that proxy.
    proxy_of = {node: (node, 0.0) for node in skeleton.neighbours}
    for centre in sorted(skeleton.neighbours, key=lambda node: -len(skeleton.neighbours[node])):
        nodes = [centre, *sorted(skeleton.neighbours[centre])]
        if len(nodes) < 3:
            continue
        proxies, offsets = map(np.array, zip(*(proxy_of[node] for node in nodes), strict=True))
        matrix = np.maximum(distances.matrix[np.ix_(proxies, proxies)] - offsets - offsets[:, None], 0)
        edges, first = _join(method, matrix, distances, np.exp(-offsets)), skeleton.next_node
        skeleton.replace(nodes, edges)
        distance = path_lengths(edges, len(edges) + 1, [0])[0, len(nodes) :]
        proxy_of |= {first + number: (centre, length) for number, length in enumerate(distance.tolist())}


def _join(method: Method, matrix: Square, distances: Distances, loadings: Vector) -> list[Edge]:
    if method.endswith("nj"):
        return neighbour_joining(matrix)
    return recursive_grouping(matrix, distances.observations, loadings)


def _contraction_limits(skeleton: Skeleton, distances: Distances, shortest: float | None) -> dict[int, float]:
    """For each hidden node, the length up to which its edges cannot be told from zero."""
    hidden = [node for node in skeleton.neighbours if node >= skeleton.observed]
    if shortest is not None or distances.observations is None or not hidden:
        rounding = _ROUNDING * distances.matrix[distances.connected].max()
        return dict.fromkeys(hidden, max(shortest or 0.0, rounding))
    nearest = path_lengths(skeleton.edges, skeleton.next_node, range(skeleton.observed), min_only=True)
    limits = {}
    for node in hidden:
        # The nearest observed nodes in three directions locate it, and the furthest of them adds the most noise.
        through = sorted(length + nearest[other] for other, length in skeleton.neighbours[node].items())
        distance = max(through[:3])
        error = 2 * sinh(min(2 * distance, 30)) / sqrt(distances.observations)
        limits[node] = min(_LONG_ENOUGH, _ERRORS * error + _ROUNDING)
    return limits
