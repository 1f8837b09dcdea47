"""The two solvers that work with marginals: maximum likelihood, and the factored dual of the hinge loss."""

import numpy as np

from jaxhllm.conditional.structured.bounds import Bounds, dual_value, penalty
from jaxhllm.conditional.structured.descent import descend
from jaxhllm.conditional.structured.networks import Vector
from jaxhllm.conditional.structured.tasks import NetworkTask

# About the variance of a state's indicator, over its mean, in a model that is mostly right.
_CURVATURE = 0.05
# The dual's first step has this length, and each is longer than the last by this factor, up to a limit.
_FIRST_LENGTH, _GROWTH, _MOST_LENGTH = 6.0, 1.6, 1e5
# A step's own gap is brought down to this share of the whole gap.
_FORCING = 0.15


def likelihood(task: NetworkTask, lam: float, start: Vector, bounds: Bounds) -> None:
    def evaluate(weights: Vector) -> tuple[float, Vector]:
        loss, slope, _ = task.soft_plane(weights, 0.0)
        objective, gradient = loss + penalty(lam, weights), lam * weights - slope
        bounds.offer(weights, objective)
        # This is the dual's value at the marginals.
        bounds.raise_floor(objective - penalty(lam, gradient / lam))
        bounds.passes += 1
        return objective, gradient

    descend(evaluate, start, task.conditioning.inverse(lam, _CURVATURE), lambda _: bounds.finished)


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
        weights = descend(evaluate, weights, task.conditioning.inverse(lam, _CURVATURE * length), solved)
        past, margin = past + length * weights, margin + length
        bounds.try_weights(task, lam, weights)
        # On separable data any margin that falls short costs far more than slightly longer weights do.
        bounds.try_weights(task, lam, past / margin * (1 + bounds.tolerance / 4))
        length = min(length * _GROWTH, _MOST_LENGTH)
