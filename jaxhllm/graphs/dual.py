"""Maximum entropy through its dual, which is maximum likelihood with a lasso.

It runs on the host: its structure changes from fit to fit, and compiling would take longer than solving.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import Bounds, minimize
from scipy.sparse import csr_array

from jaxhllm.graphs.junction import Cells

Weights = Float[np.ndarray, " features"]

# Weights are put in units of their curvature again after this many steps.
_STEPS_PER_SCALING, _MOST_SCALINGS = 150, 30
_MEMORY = 30
_LEAST_VARIANCE = 1e-14


@dataclass(frozen=True, eq=False)
class DualFit:
    weights: Weights
    objective: float
    """At the optimum it is the entropy. Elsewhere it is more, so below zero no distribution fits the targets."""
    marginals: Cells
    error: float
    """How far a feature's mean is from optimal at most, as a share of the feature's range."""
    steps: int


@dataclass(frozen=True, eq=False)
class Dual:
    """Minimise `log Z(features.T @ weights + offsets) - weights @ targets + slacks @ abs(weights)`."""

    normalise: Callable[[Cells], tuple[float, Cells]]
    features: Any
    """A sparse matrix of each feature's value in each cell."""
    targets: Weights
    slacks: Weights
    offsets: Cells | float = 0.0

    def solve(self, start: Weights, tolerance: float, *, floor: float = -np.inf) -> DualFit:
        """Stop when every gradient is within `tolerance` deviations of optimal, or the objective is below `floor`."""
        squares, transposed = self.features.power(2), self.features.T
        ranges = np.sqrt(squares.max(axis=1).toarray().ravel()) + _LEAST_VARIANCE
        # A penalised weight is the difference of two parts that are not negative.
        penalised = np.flatnonzero(self.slacks > 0)
        owner = np.append(np.arange(len(start)), penalised)
        signs = np.append(np.ones(len(start)), -np.ones(len(penalised)))
        lowest = np.where(self.slacks[owner] > 0, 0, -np.inf)

        def evaluate(weights: Weights) -> tuple[float, Weights, Cells]:
            log_partition, marginals = self.normalise(transposed @ weights + self.offsets)
            return (
                log_partition - float(weights @ self.targets),
                self.features @ marginals - self.targets,
                marginals,
            )

        def objective(parts: np.ndarray, units: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient, _ = evaluate(np.bincount(owner, signs * units * parts))
            return value + float(self.slacks[owner] @ (units * parts)), units * (
                signs * gradient[owner] + self.slacks[owner]
            )

        def check(intermediate_result: Any) -> None:
            if intermediate_result.fun < floor:
                raise StopIteration

        weights, steps, last = start, 0, np.inf
        while True:
            value, gradient, marginals = evaluate(weights)
            value += self.slacks @ np.abs(weights)
            errors = np.where(
                weights == 0,
                np.maximum(np.abs(gradient) - self.slacks, 0),
                np.abs(gradient + self.slacks * np.sign(weights)),
            )
            variances = np.maximum(squares @ marginals - (gradient + self.targets) ** 2, 0)
            # Far from its target, a feature's variance will change by about as much as its mean.
            units = (variances + errors * ranges + _LEAST_VARIANCE * ranges**2) ** -0.5
            spent = steps >= _STEPS_PER_SCALING * _MOST_SCALINGS or not floor <= value < last
            if spent or np.max(errors * units) <= tolerance:
                return DualFit(weights, float(value), marginals, float(np.max(errors / ranges)), steps)
            options = {"maxiter": _STEPS_PER_SCALING, "maxcor": _MEMORY, "ftol": 0, "gtol": tolerance / 2}
            found = minimize(
                objective,
                np.maximum(signs * weights[owner], lowest) / units[owner],
                args=(units[owner],),
                jac=True,
                method="L-BFGS-B",
                bounds=Bounds(lowest, np.inf),  # pyright: ignore[reportArgumentType]
                callback=check,
                options=options,
            )
            weights, steps, last = (
                np.bincount(owner, signs * units[owner] * found.x),
                steps + max(found.nit, 1),
                value,
            )


def indicators(homes: Iterable[tuple[int, Int[np.ndarray, " clique_cells"]]], cells: int) -> Any:
    """A sparse matrix with a row for each cell of each scope, which marks the cliques' cells that lie in it."""
    rows, columns, count = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)], 0
    for first, inner in homes:
        rows.append(count + inner)
        columns.append(np.arange(first, first + len(inner), dtype=np.int32))
        count += int(inner[-1]) + 1
    places = np.concatenate(rows), np.concatenate(columns)
    return csr_array((np.ones(len(places[0])), places), shape=(count, cells))
