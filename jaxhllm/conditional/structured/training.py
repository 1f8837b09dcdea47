"""Train on a task: at one lam, at a lam chosen by held-out loss, or with hidden variables."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import numpy as np

from jaxhllm.conditional.structured.bounds import Bounds
from jaxhllm.conditional.structured.networks import Vector
from jaxhllm.conditional.structured.tasks import PerExample, Task
from jaxhllm.model.report import Selection
from jaxhllm.tuning.choose import choose
from jaxhllm.tuning.path import geometric
from jaxhllm.tuning.splits import Folds

# A solver takes a task, a lam and weights to start from, and improves the bounds until they are finished.
Solver = Callable[[Any, float, Vector, Bounds], None]

# The fits that choose lam only rank the lams, so they stop at this relative gap.
_ROUGH_TOLERANCE = 0.03
# Each lam differs from the last by this factor, for at most this many steps each way.
_LAM_STEP, _MOST_STEPS = 3.0, 9
# No more folds are fitted once this many labels are held out. An error rate is then known to 0.7% or better.
_ENOUGH_LABELS = 5000
# A held-out loss must fall by this much for each label to count as better.
_TIE = 1e-4


@dataclass(frozen=True)
class Trainer:
    solver: Solver
    tolerance: float
    max_steps: int

    def solve(self, task: Task, lam: float, start: Vector) -> Bounds:
        bounds = Bounds(start, self.tolerance, self.max_steps)
        self.solver(task, lam, start, bounds)
        return bounds

    def concave_convex(
        self, task: Task, lam: float, start: Vector, max_rounds: int
    ) -> tuple[Bounds, list[float], bool]:
        """The bounds of the last convex problem, the latent objective after each round, and whether it settled.

        A round starts with the last weights as its best so far. At them its objective equals the latent one,
        and elsewhere it is no less. So the latent objective cannot rise, however rough the solver is.
        """
        bounds, objectives = self.solve(task, lam, start), []
        while True:
            task, passes = task.completed(bounds.weights), bounds.passes
            following = Bounds(bounds.weights, self.tolerance, self.max_steps)
            following.try_weights(task, lam, bounds.weights)
            objectives.append(following.objective)
            settled = bounds.objective - following.objective <= self.tolerance / 10 * following.objective
            if settled or len(objectives) == max_rounds:
                return bounds, objectives, settled
            self.solver(task, lam, bounds.weights, following)
            bounds = replace(following, passes=passes + following.passes)

    def choose_lam(
        self,
        task: Task,
        losses: Callable[[Any, Vector], PerExample],
        first: float,
        *,
        labels: int,
        folds: int,
        seed: int | None,
    ) -> tuple[float, Vector, Selection | None]:
        """Search down and then up while the held-out loss falls. Also returns weights to start from.

        The first lam is `first` times the features' squared norm, over the number of examples.
        """
        count = len((units := task.units).repeats)
        first *= (task.squared_norm or 1) / count
        if count < 2:
            return first, np.zeros(task.size), None
        split = Folds.split(units, min(folds, count), seed)
        used = ceil(len(split.tests) * _ENOUGH_LABELS / labels)
        trains, tests = (
            [task.take(np.flatnonzero(counts)) for counts in part[:used]]
            for part in (split.trains, split.tests)
        )
        rough = replace(self, tolerance=max(self.tolerance, _ROUGH_TOLERANCE))

        def evaluate(starts: list[Vector], lam: float) -> tuple[list[Vector], PerExample]:
            # The penalty is held constant against the sum of the losses, of which a fold has fewer.
            fits = [
                rough.solve(train, lam * task.counts.sum() / train.counts.sum(), start).weights
                for train, start in zip(trains, starts, strict=True)
            ]
            return fits, np.concatenate(list(map(losses, tests, fits, strict=True)))

        shares = np.concatenate([test.counts for test in tests])
        shares = shares / shares.sum()
        zeros = [np.zeros(task.size)] * len(tests)
        tie = _TIE * labels / len(task.counts)
        scored = count * len(tests) / len(split.tests)
        choice = choose(evaluate, zeros, [first], weights=shares, observations=scored, tie=tie)
        at_first = choice.state
        for factor in (1 / _LAM_STEP, _LAM_STEP):
            choice, idle = replace(choice, state=at_first), 0
            for lam in geometric(first * factor, factor, _MOST_STEPS):
                best, choice = choice.best_index, choice.continued(evaluate, [lam])
                gain, error = choice.scores[best] - choice.scores[-1], choice.standard_error(against=best)
                # An error rate has plateaus, so one step without a clear gain is forgiven, but not two.
                idle = 0 if gain > max(tie, error) else idle + 1
                if idle == 2 or gain < -error:
                    break
        return (
            choice.best,
            np.mean(choice.best_state, axis=0),
            choice.selection("cv" if len(tests) > 1 else "holdout"),
        )
