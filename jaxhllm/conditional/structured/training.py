"""Train on a task: at one lam, at a lam chosen by held-out loss, or with hidden variables."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxhllm.conditional.structured.bounds import Bounds
from jaxhllm.conditional.structured.networks import Vector
from jaxhllm.conditional.structured.tasks import PerExample, Task
from jaxhllm.model.report import Selection

# The fits that choose lam stop at this relative gap.
_ROUGH = 0.03
# Each lam differs from the last by this factor, for at most this many steps each way.
_LAM_STEP, _MOST_STEPS = 3.0, 9
# No more folds are fitted once this many labels are held out.
_ENOUGH_LABELS = 5000
# A held-out loss must fall by this much for each label to count as better.
_TIE = 1e-4


@dataclass(frozen=True)
class Trainer:
    solver: Callable[[Any, float, Vector, Bounds], None]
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
        """Walk both ways from `first` while the held-out loss falls. Also returns weights to start from."""
        count, zeros = len(task.counts), np.zeros(task.size)
        if count < 2:
            return first, zeros, None
        tests = np.array_split(np.random.default_rng(seed).permutation(count), min(folds, count))
        tests = tests[: -(-len(tests) * _ENOUGH_LABELS // labels)]
        splits = [(task.take(np.setdiff1d(np.arange(count), test)), task.take(test)) for test in tests]
        shares = task.counts[np.concatenate(tests)] / task.counts[np.concatenate(tests)].sum()
        rough, tie = replace(self, tolerance=max(self.tolerance, _ROUGH)), _TIE * labels / count
        held_out: dict[float, PerExample] = {}
        fitted: dict[float, list[Vector]] = {}

        def score(lam: float, starts: list[Vector]) -> float:
            # The penalty is held constant against the sum of the losses, of which a fold has fewer.
            fitted[lam] = [
                rough.solve(train, lam * task.counts.sum() / train.counts.sum(), start).weights
                for (train, _), start in zip(splits, starts, strict=True)
            ]
            held_out[lam] = np.concatenate(
                [losses(test, own) for (_, test), own in zip(splits, fitted[lam], strict=True)]
            )
            return float(shares @ held_out[lam])

        def error(lam: float, other: float) -> float:
            differences = held_out[lam] - held_out[other]
            return float(np.linalg.norm(shares * (differences - shares @ differences)))

        best, lowest = first, score(first, [zeros] * len(splits))
        for factor in (1 / _LAM_STEP, _LAM_STEP):
            lam, idle = first, 0
            for _ in range(_MOST_STEPS):
                lam, trial = lam * factor, score(lam * factor, fitted[lam])
                gain, noise = lowest - trial, error(lam, best)
                if gain > tie:
                    best, lowest = lam, trial
                idle = 0 if gain > max(tie, noise) else idle + 1
                # An error rate has plateaus, so one idle step is forgiven. Small lams are too dear to chase noise.
                if idle == 2 or gain < -noise:
                    break
        lams = sorted(held_out, reverse=True)
        selection = Selection(
            method="cv" if len(tests) > 1 else "holdout",
            lams=tuple(lams),
            scores=tuple(float(shares @ held_out[lam]) for lam in lams),
            errors=tuple(error(lam, best) for lam in lams),
        )
        return best, np.mean(fitted[best], axis=0), selection
