"""The two solvers that work with marginals: maximum likelihood, and the factored dual of the hinge loss."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

from jaxhllm.conditional.structured.bounds import Bounds, dual_value, penalty
from jaxhllm.conditional.structured.networks import Vector
from jaxhllm.conditional.structured.tasks import NetworkTask

# About the variance of a state's indicator, over its mean, in a model that is mostly right.
_CURVATURE = 0.05
# The dual's first step has this length, and each is longer than the last by this factor.
_FIRST_LENGTH, _GROWTH = 6.0, 1.6
# A step's own gap is brought down to this share of the whole gap.
_FORCING = 0.15
# L-BFGS remembers 20 steps, or fewer if they would be more than this many numbers.
_MEMORY_CELLS = 2**24


def likelihood(task: NetworkTask, lam: float, start: Vector, bounds: Bounds) -> None:
    def evaluate(weights: Vector) -> tuple[float, Vector]:
        loss, slope, _ = task.soft_plane(weights, 0.0)
        objective, gradient = loss + penalty(lam, weights), lam * weights - slope
        bounds.offer(weights, objective)
        # This is the dual's value at the marginals.
        bounds.raise_floor(objective - penalty(lam, gradient / lam))
        bounds.passes += 1
        return objective, gradient

    _descend(evaluate, start, task.conditioning.inverse_root(lam, _CURVATURE), lambda _: bounds.finished)


def factored_dual(task: NetworkTask, lam: float, start: Vector, bounds: Bounds) -> None:
    """Climb the dual over the factors' marginals, by proximal steps in the Kullback-Leibler divergence.

    A step multiplies each labelling's probability by `exp(length * its plane)`, at weights that minimise a
    smooth function. So the marginals are those of one network, and only its weights and margin are stored.
    """
    past, margin, length, weights = np.zeros(task.size), 0.0, _FIRST_LENGTH, start
    bounds.try_weights(task, lam, weights)

    def evaluate(weights: Vector) -> tuple[float, Vector]:
        total, slope, loss = task.soft_plane(past + length * weights, margin + length)
        bounds.raise_floor(dual_value(lam, slope, loss))
        bounds.passes += 1
        return total / length + penalty(lam, weights), lam * weights - slope

    def solved(gradient: Vector) -> bool:
        return bounds.finished or penalty(lam, gradient / lam) <= _FORCING * bounds.gap

    while not bounds.finished:
        weights = _descend(
            evaluate, weights, task.conditioning.inverse_root(lam, _CURVATURE * length), solved
        )
        past, margin = past + length * weights, margin + length
        bounds.try_weights(task, lam, weights)
        bounds.try_weights(task, lam, past / margin)
        length *= _GROWTH


def _descend(
    evaluate: Callable[[Vector], tuple[float, Vector]],
    start: Vector,
    precondition: Callable[[Vector], Vector],
    solved: Callable[[Vector], bool],
) -> Vector:
    """L-BFGS, until `solved(gradient)` or until rounding hides all progress."""
    gradient = start

    def scaled(move: Vector) -> tuple[float, Vector]:
        nonlocal gradient
        value, gradient = evaluate(start + precondition(move))
        return value, precondition(gradient)

    def stop(_: Vector) -> None:
        if solved(gradient):
            raise StopIteration

    memory = min(20, 4 + _MEMORY_CELLS // len(start))
    options = {"maxcor": memory, "ftol": 0, "gtol": 0, "maxiter": 2**30, "maxfun": 2**30}
    found = minimize(
        scaled, np.zeros(len(start)), jac=True, method="L-BFGS-B", callback=stop, options=options
    )
    return start + precondition(found.x)
