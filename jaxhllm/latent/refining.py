"""Grouping places each edge by a few noisy distances. Here all of them have their say."""

import numpy as np

from jaxhllm.latent.information import Distances
from jaxhllm.latent.skeleton import Skeleton, path_lengths

# Refitting the lengths costs the cube of their number.
_REFITS, _MOST_REFITTED = 3, 5000
_DAMPING, _LEAST_NOISE = 1e-6, 0.1
_MOST_ROUNDS = 8


def refine(skeleton: Skeleton, distances: Distances) -> None:
    """Mend the shape and the lengths of a forest in which nothing has been contracted yet."""
    tree = skeleton.topology()
    if tree.cycles or not tree.hidden or len(tree.pairs) > _MOST_REFITTED:
        return
    _refit_lengths(skeleton, distances)
    rounds = 0
    while rounds < _MOST_ROUNDS and _interchange(skeleton, distances):
        rounds += 1
    if rounds:
        _refit_lengths(skeleton, distances)


def _interchange(skeleton: Skeleton, distances: Distances) -> bool:
    """Pair off the four branches around each hidden edge as they correlate best, and say if any has moved.

    A branch is measured by its columns' part in the best linear prediction of the edge's end.
    """
    near = skeleton.near
    inner = [
        (a, b) for a, b, _ in skeleton.edges if a >= skeleton.observed and len(near[a]) == len(near[b]) == 3
    ]
    if not inner:
        return False
    ends = np.repeat(inner, 2, axis=1)
    branches = np.array([[*sorted(near[a].keys() - {b}), *sorted(near[b].keys() - {a})] for a, b in inner])
    reach, before = path_lengths(
        skeleton.edges, skeleton.unused, range(skeleton.observed), return_predecessors=True
    )
    fitted = np.exp(-reach)
    slopes = np.linalg.solve(fitted[:, : len(fitted)] + _LEAST_NOISE * np.eye(len(fitted)), fitted)
    weights = np.maximum(slopes, 0)[:, ends] * (before[:, ends] == branches)
    sums = np.tensordot(np.exp(-distances.matrix), weights, 1)
    links = np.log(np.maximum(weights.transpose(1, 2, 0) @ sums.transpose(1, 0, 2), 1e-300))
    # The first branch goes with the second, as it does now, or with the third or the fourth.
    gains = links[:, 0, 1:] + links[:, [2, 1, 1], [3, 3, 2]]
    gains = (gains - gains[:, :1]).round(9)
    moved: set[int] = set()
    for edge in np.argsort(-gains.max(axis=1), kind="stable").tolist():
        (a, b), best = inner[edge], int(gains[edge].argmax())
        if best and moved.isdisjoint((a, b)):
            for end, other, branch in [(a, b, branches.item(edge, 1)), (b, a, branches.item(edge, 1 + best))]:
                skeleton.link(other, branch, near[end][branch])
                skeleton.unlink(end, branch)
            near[a][b] = near[b][a] = min(gains.item(edge, best) / 2, 1.0)
            moved |= {a, b, *branches[edge].tolist()}
    return bool(moved)


def _refit_lengths(skeleton: Skeleton, distances: Distances) -> None:
    """Gauss-Newton steps towards all correlations at once."""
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
    for _ in range(_REFITS):
        common = (below * lengths) @ below.T
        fitted = np.exp(2 * common - common.diagonal() - common.diagonal()[:, None]) * distances.together
        weights = distances.shares * fitted / np.maximum(1 - fitted**2, _LEAST_NOISE) ** 2
        np.fill_diagonal(weights, 0)
        pulls, outward = weights * (fitted - np.exp(-distances.matrix)), below.T @ (weights * fitted)
        # A path crosses two edges from below one to below the other, or to above it if that is the higher.
        curvature = outward @ below
        crossing = outward.sum(axis=1)[:, None] - curvature
        curvature = np.where(nested, crossing, np.where(nested.T, crossing.T, curvature))
        curvature += np.diag(_DAMPING * curvature.diagonal() + 1 / (distances.observations or 1))
        slopes = np.einsum("ij,ij->j", 1 - below, pulls @ below)
        lengths = np.maximum(lengths + np.linalg.solve(curvature, slopes).clip(-0.5, 0.5), 0)
    for child, length in zip(children, lengths.tolist(), strict=True):
        skeleton.near[child][parents[child]] = skeleton.near[parents[child]][child] = length
