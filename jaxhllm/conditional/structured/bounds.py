"""The duality gap, on which every solver stops."""

from dataclasses import dataclass

import numpy as np

from jaxhllm.conditional.structured.networks import Vector
from jaxhllm.conditional.structured.tasks import Task

# An objective of zero has no relative gap.
_ROUNDING = 1e-14


@dataclass
class Bounds:
    """The best weights that a solver has tried, and the highest dual value that it has reached."""

    weights: Vector
    tolerance: float
    max_steps: int
    objective: float = np.inf
    floor: float = 0.0
    passes: int = 0

    @property
    def gap(self) -> float:
        return max(self.objective - self.floor, 0.0)

    @property
    def converged(self) -> bool:
        return self.gap <= self.tolerance * self.floor + _ROUNDING

    @property
    def consistent(self) -> bool:
        """An exact oracle keeps the objective above every dual value."""
        return self.floor <= self.objective * (1 + 1e-5) + _ROUNDING

    @property
    def finished(self) -> bool:
        return self.converged or self.passes >= self.max_steps

    def offer(self, weights: Vector, objective: float) -> None:
        if objective < self.objective:
            self.weights, self.objective = weights.copy(), float(objective)

    def raise_floor(self, value: float) -> None:
        self.floor = max(self.floor, float(value))

    def try_weights(self, task: Task, lam: float, weights: Vector) -> tuple[Vector, float]:
        """Offer the hinge objective from a full pass of the oracle, and return the mean plane."""
        slope, loss = task.mean_plane(weights)
        self.offer(weights, loss - weights.dot(slope) + penalty(lam, weights))
        self.passes += 1
        return slope, loss


def penalty(lam: float, weights: Vector) -> float:
    return lam / 2 * float(weights @ weights)


def dual_value(lam: float, slope: Vector, loss: float) -> float:
    """The least objective if any one mixture of planes took the hinge's place. It is at `slope / lam`."""
    return float(loss) - penalty(lam, slope / lam)
