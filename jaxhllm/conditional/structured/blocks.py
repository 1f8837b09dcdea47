"""The solvers that keep a mixture of planes for each example: Frank-Wolfe and n-slack cutting planes."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxhllm.conditional.structured.bounds import Bounds, dual_value, penalty
from jaxhllm.conditional.structured.networks import Vector
from jaxhllm.conditional.structured.tasks import Task

# The oracle answers for this many examples at once. Frank-Wolfe converges slowly if the answers are outdated.
_FRANK_WOLFE_BATCH, _N_SLACK_BATCH = 16, 128
# Frank-Wolfe measures its gap once in this many passes.
_PASSES_PER_CHECK = 4
# The quadratic program of n-slack is solved to this share of the whole gap, or for this many sweeps.
_FORCING, _MOST_SWEEPS = 0.3, 20


def frank_wolfe(task: Task, lam: float, start: Vector, bounds: Bounds) -> None:
    """Block-coordinate Frank-Wolfe with weighted averaging. A pairwise step after each makes it converge linearly."""
    batches, random = _batches(task, lam, _FRANK_WOLFE_BATCH), np.random.default_rng(0)
    weights, average, steps = np.zeros(task.size), np.zeros(task.size), 0
    while not bounds.finished:
        for _ in range(_PASSES_PER_CHECK):
            for index in random.permutation(len(batches)):
                batches[index].add(weights, *batches[index].task.planes(weights))
                batches[index].ascend(weights, random, pairwise=False)
                batches[index].ascend(weights, random, pairwise=True)
                average += 4 / (steps + 4) * (weights - average)
                steps += 1
            bounds.passes += 1
        weights = _record_dual(batches, lam, bounds)
        bounds.try_weights(task, lam, weights)
        bounds.try_weights(task, lam, average)


def n_slack(task: Task, lam: float, start: Vector, bounds: Bounds) -> None:
    """Add each example's most violated constraint, and solve the program of all working sets again."""
    batches, random = _batches(task, lam, _N_SLACK_BATCH), np.random.default_rng(0)
    weights = np.zeros(task.size)
    while True:
        hinge = sum(batch.add(weights, *batch.task.planes(weights)) for batch in batches)
        objective = hinge + penalty(lam, weights)
        bounds.offer(weights, objective)
        bounds.passes += 1
        if bounds.finished:
            return
        for _ in range(_MOST_SWEEPS):
            remaining_gap = sum(
                batches[index].ascend(weights, random, pairwise=True)
                for index in random.permutation(len(batches))
            )
            if remaining_gap <= _FORCING * bounds.gap:
                break
        weights = _record_dual(batches, lam, bounds)


class _WorkingSets:
    """The working sets of some examples. Each example's planes have masses that sum to its share.

    The weights are the sum of all planes' slopes, times their masses, over lam.
    """

    def __init__(self, task: Task, shares: Float[np.ndarray, " examples"], lam: float) -> None:
        self.task, self.shares, self.lam = task, shares, lam
        # At first each example has the plane of its truth, which is zero.
        self.slopes: Any = sparse.csr_array((len(shares), task.size))
        self.losses = np.zeros(len(shares))
        self.masses = shares.copy()
        self.example_of = np.arange(len(shares))

    def add(self, weights: Vector, slopes: sparse.csr_array, losses: Float[np.ndarray, " examples"]) -> float:
        """Add the planes that are above their working sets, and drop unused ones. Returns the mean hinge loss."""
        heights, known = losses - slopes @ weights, self.losses - self.slopes @ weights
        highest = self._highest(known)
        new = np.flatnonzero(heights > known[highest] + 1e-13 * (1 + losses))
        kept = self.masses > 0
        kept[highest] = True
        self.slopes = sparse.vstack([self.slopes[kept], slopes[new]], "csr")
        self.losses = np.append(self.losses[kept], losses[new])
        self.example_of = np.append(self.example_of[kept], new)
        self.masses = np.append(self.masses[kept], np.zeros(len(new)))
        return float(self.shares @ heights)

    def ascend(self, weights: Vector, random: np.random.Generator, *, pairwise: bool) -> float:
        """For each example in turn, move mass to its highest plane: from its lowest if `pairwise`, else from all.

        Each move has the best length, and updates `weights` in place. Returns the working sets' earlier gap.
        """
        heights = self.losses - self.slopes @ weights
        highest = self._highest(heights)
        deficits = heights[highest][self.example_of] - heights
        donors = deficits > 0
        if pairwise:
            donors &= self._highest(deficits * (self.masses > 0))[self.example_of] == np.arange(len(heights))
        given = self.masses * donors
        changes = -given
        changes[highest] = np.bincount(self.example_of, given)
        moving = np.flatnonzero(changes)
        transfers: Any = sparse.csr_array(
            (changes[moving], (self.example_of[moving], moving)), (len(highest), len(heights))
        )
        # For a full step of each example, the change in the sum of the slopes and in that of the losses.
        moves, gains = transfers @ self.slopes, (transfers @ self.losses).tolist()
        steps = np.zeros(len(highest))
        ends, all_columns = moves.indptr.tolist(), moves.indices.astype(np.intp)
        for example in random.permutation(np.flatnonzero(changes[highest])).tolist():
            span = slice(ends[example], ends[example + 1])
            columns, values = all_columns[span], moves.data[span]
            current = weights[columns]
            slope, curvature = max(gains[example] - current.dot(values), 0.0), values.dot(values) / self.lam
            steps[example] = step = 1.0 if slope >= curvature else slope / curvature
            weights[columns] = current + step / self.lam * values
        gap = self.masses @ deficits
        self.masses += steps[self.example_of] * changes
        return float(gap)

    def _highest(self, heights: Float[np.ndarray, " planes"]) -> Int[np.ndarray, " examples"]:
        """Each example's plane with the greatest height."""
        return np.lexsort((heights, self.example_of))[np.cumsum(np.bincount(self.example_of)) - 1]


def _batches(task: Task, lam: float, size: int) -> list[_WorkingSets]:
    # Adjacent examples are often alike, and would all be answered at the same outdated weights, so they are shuffled.
    order, shares = np.random.default_rng(0).permutation(len(task.counts)), task.counts / task.counts.sum()
    return [
        _WorkingSets(task.take(part), shares[part], lam)
        for part in np.array_split(order, -(-len(order) // size))
    ]


def _record_dual(batches: list[_WorkingSets], lam: float, bounds: Bounds) -> Vector:
    """Record the dual value, and return the weights. Both are summed afresh, free of drift from rounding."""
    slope: Any = sum(batch.masses @ batch.slopes for batch in batches)
    bounds.raise_dual(dual_value(lam, slope, sum(batch.masses.dot(batch.losses) for batch in batches)))
    return slope / lam
