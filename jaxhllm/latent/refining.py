"""Improve a latent tree with all the distances, after grouping has placed each edge by only a few noisy ones."""

import numpy as np

from jaxhllm.latent.information import Distances
from jaxhllm.latent.skeleton import Skeleton, path_lengths

# A Gauss-Newton step costs the cube of the number of edges, so larger forests are not refined.
_NEWTON_STEPS, _MOST_EDGES = 3, 5000
# No column is taken to have less noise variance than this, or duplicated columns would outweigh all others.
_LEAST_NOISE = 0.1
# Interchanges on noisy distances can cycle, so their rounds are limited.
_MOST_ROUNDS = 8


def refine(skeleton: Skeleton, distances: Distances) -> None:
    """Mend the shape and the lengths of a forest in which nothing has been contracted yet."""
    tree = skeleton.topology()
    if tree.cycles or not tree.hidden or len(tree.pairs) > _MOST_EDGES:
        return
    _refit_lengths(skeleton, distances)
    rounds = 0
    while rounds < _MOST_ROUNDS and _interchange(skeleton, distances):
        rounds += 1
    if rounds:
        _refit_lengths(skeleton, distances)


def _interchange(skeleton: Skeleton, distances: Distances) -> bool:
    """One round of nearest-neighbour interchanges. Returns whether any was made.

    An edge between two hidden nodes has four branches around it, which can be paired in three ways. The pairing
    whose branches correlate best wins. A branch is summarised by a weighted sum of its columns, whose weights are
    their slopes in the best linear prediction of the edge's end.
    """
    neighbours = skeleton.neighbours
    inner = [
        (a, b)
        for a, b, _ in skeleton.edges
        if a >= skeleton.observed and len(neighbours[a]) == len(neighbours[b]) == 3
    ]
    if not inner:
        return False
    ends = np.repeat(inner, 2, axis=1)
    branches = np.array(
        [[*sorted(neighbours[a].keys() - {b}), *sorted(neighbours[b].keys() - {a})] for a, b in inner]
    )
    depths, predecessors = path_lengths(
        skeleton.edges, skeleton.next_node, range(skeleton.observed), return_predecessors=True
    )
    fitted = np.exp(-depths)
    slopes = np.linalg.solve(fitted[:, : len(fitted)] + _LEAST_NOISE * np.eye(len(fitted)), fitted)
    # A column lies in a branch if its path to the edge's end arrives through that branch.
    weights = np.maximum(slopes, 0)[:, ends] * (predecessors[:, ends] == branches)
    sums = np.tensordot(np.exp(-distances.matrix), weights, 1)
    log_correlations = np.log(np.maximum(weights.transpose(1, 2, 0) @ sums.transpose(1, 0, 2), 1e-300))
    # The first branch is paired with the second, as it is now, or with the third or the fourth.
    gains = log_correlations[:, 0, 1:] + log_correlations[:, [2, 1, 1], [3, 3, 2]]
    gains = (gains - gains[:, :1]).round(9)
    moved: set[int] = set()
    for edge in np.argsort(-gains.max(axis=1), kind="stable").tolist():
        (a, b), best = inner[edge], int(gains[edge].argmax())
        if best and moved.isdisjoint((a, b)):
            for end, other, branch in [(a, b, branches.item(edge, 1)), (b, a, branches.item(edge, 1 + best))]:
                skeleton.link(other, branch, neighbours[end][branch])
                skeleton.unlink(end, branch)
            skeleton.set_length(a, b, min(gains.item(edge, best) / 2, 1.0))
            moved |= {a, b, *branches[edge].tolist()}
    return bool(moved)


def _refit_lengths(skeleton: Skeleton, distances: Distances) -> None:
    """Fit the lengths to all correlations by weighted least squares, with Gauss-Newton steps."""
    tree = skeleton.topology()
    parents = tree.walk[0]
    children = [node for node, parent in parents.items() if parent >= 0]
    # Whether each node lies below each edge.
    below = np.zeros((len(parents), len(children)))
    for edge, child in enumerate(children):
        below[child] = below[parents[child]]
        below[child, edge] = 1
    nested, below = below[children] > 0, below[: tree.observed]
    lengths = np.array([tree.neighbours[child][parents[child]] for child in children])
    for _ in range(_NEWTON_STEPS):
        # A pair's distance is the sum of its two depths, less twice the length that their paths to the root share.
        common = (below * lengths) @ below.T
        fitted = np.exp(2 * common - common.diagonal() - common.diagonal()[:, None]) * distances.connected
        weights = distances.shares * fitted / np.maximum(1 - fitted**2, _LEAST_NOISE) ** 2
        np.fill_diagonal(weights, 0)
        residuals, outward = weights * (fitted - np.exp(-distances.matrix)), below.T @ (weights * fitted)
        # The curvature of two edges sums over the pairs whose path uses both. Such a pair has a node below each
        # edge, or, if one edge lies below the other, a node below the lower and a node not below the higher.
        curvature = outward @ below
        crossing = outward.sum(axis=1)[:, None] - curvature
        curvature = np.where(nested, crossing, np.where(nested.T, crossing.T, curvature))
        curvature += np.diag(1e-6 * curvature.diagonal() + 1 / (distances.observations or 1))
        descent = np.einsum("ij,ij->j", 1 - below, residuals @ below)
        lengths = np.maximum(lengths + np.linalg.solve(curvature, descent).clip(-0.5, 0.5), 0)
    for child, length in zip(children, lengths.tolist(), strict=True):
        skeleton.set_length(child, parents[child], length)
