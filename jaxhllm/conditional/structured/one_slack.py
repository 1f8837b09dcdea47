"""The 1-slack cutting-plane method: one plane for the whole training set in each pass."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxhllm.conditional.structured.bounds import Bounds, dual_value
from jaxhllm.conditional.structured.networks import Vector
from jaxhllm.conditional.structured.tasks import Task

# The minimum under the planes so far oscillates, so the next cut is only this share of the way from the best weights.
_DAMPING = 0.2
# A plane is dropped after this many passes with no weight.
_PATIENCE = 50


def one_slack(task: Task, lam: float, start: Vector, bounds: Bounds) -> None:
    """Add the mean plane at the trial weights, and find the best mixture of all planes, until the gap closes."""
    # The first plane is that of the truths, which is zero.
    planes = _Planes(np.zeros((1, task.size)), np.zeros(1), np.zeros((1, 1)), np.ones(1), np.zeros(1))
    trial = start
    while not bounds.finished:
        planes = _with_plane(planes, *bounds.try_weights(task, lam, trial), lam)
        slope = planes.mixture @ planes.slopes
        bounds.raise_dual(dual_value(lam, slope, planes.mixture.dot(planes.losses)))
        trial = bounds.weights + _DAMPING * (slope / lam - bounds.weights)


class _Planes(NamedTuple):
    slopes: Float[np.ndarray, "planes size"]
    losses: Float[np.ndarray, " planes"]
    gram: Float[np.ndarray, "planes planes"]
    """The inner products of the slopes, over lam."""
    mixture: Float[np.ndarray, " planes"]
    idle: Float[np.ndarray, " planes"]
    """For how many passes each has had no weight."""


def _with_plane(planes: _Planes, slope: Vector, loss: float, lam: float) -> _Planes:
    """The best mixture of the planes that are still in use and one more."""
    kept = np.flatnonzero(planes.idle < _PATIENCE)
    slopes, losses = np.vstack([planes.slopes[kept], slope]), np.append(planes.losses[kept], loss)
    gram = np.pad(planes.gram[np.ix_(kept, kept)], (0, 1))
    gram[-1] = gram[:, -1] = slopes @ slope / lam
    mixture = best_mixture(gram, losses, np.append(planes.mixture[kept], 0))
    return _Planes(
        slopes, losses, gram, mixture, np.where(mixture > 0, 0, np.append(planes.idle[kept], 0) + 1)
    )


def best_mixture(
    gram: Float[np.ndarray, "planes planes"],
    losses: Float[np.ndarray, " planes"],
    start: Float[np.ndarray, " planes"],
) -> Float[np.ndarray, " planes"]:
    """Maximise `losses @ a - a @ gram @ a / 2` over the simplex, by an active-set method from `start`.

    >>> best_mixture(np.eye(3), np.array([1.0, 0.5, -1.0]), np.array([0.0, 0.0, 1.0])).round(6).tolist()
    [0.75, 0.25, 0.0]
    """
    mixture, active = start.copy(), start > 0
    # Planes can be linearly dependent. Damping the moves, not the mixture, leaves the optimum where it is.
    damping = 1e-13 * np.diag(gram) + 1e-300
    for _ in range(4 * len(losses)):
        heights, members = losses - gram @ mixture, np.flatnonzero(active)
        system = np.pad(gram[np.ix_(members, members)] + np.diag(damping[members]), (0, 1), constant_values=1)
        system[-1, -1] = 0
        # Step to the maximum over the active planes, or as far as their weights stay positive.
        move = np.linalg.solve(system, np.append(heights[members], 0))[:-1]
        limits = np.divide(mixture[members], -move, out=np.full(len(move), np.inf), where=move < 0)
        mixture[members] = np.maximum(mixture[members] + min(1, limits.min()) * move, 0)
        if limits.min() < 1:
            blocking = members[limits.argmin()]
            mixture[blocking], active[blocking] = 0, False
            continue
        heights = losses - gram @ mixture
        if active[highest := heights.argmax()]:
            break
        active[highest] = True
    return mixture / mixture.sum()
