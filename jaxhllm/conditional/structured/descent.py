"""Preconditioned L-BFGS on the host, for strongly convex functions whose every evaluation is a pass over the data.

SciPy's takes no preconditioner, costs more than a pass when the weights are many, and gives up once the values
are tied, long before the gradient is as small as a tight gap needs.
"""

from collections import deque
from collections.abc import Callable, Sequence

from jaxhllm.conditional.structured.networks import Vector

# It remembers 20 steps, but beyond the first 6, only as many as fit in this many numbers.
_MEMORY_CELLS = 2**21
# Values that differ by less than this share cannot be told apart.
_NOISE = 1e-12

# A move, the change of the gradient along it, and their product.
_Pair = tuple[Vector, Vector, float]


def descend(
    evaluate: Callable[[Vector], tuple[float, Vector]],
    start: Vector,
    precondition: Callable[[Vector], Vector],
    solved: Callable[[Vector], bool],
) -> Vector:
    """Step until `solved(gradient)`. `precondition` is about the inverse of the Hessian.

    >>> import numpy as np
    >>> bowl = lambda x: (x @ ([1, 100] * x) / 2 - x.sum(), [1, 100] * x - 1)
    >>> descend(bowl, np.zeros(2), lambda x: x, lambda gradient: abs(gradient).max() < 1e-9).round(6).tolist()
    [1.0, 0.01]
    """
    pairs: deque[_Pair] = deque(maxlen=min(20, 6 + _MEMORY_CELLS // len(start)))
    point, (value, gradient) = start, evaluate(start)
    bent, scale = precondition(gradient), 1.0
    while not solved(gradient):
        move = _direction(gradient, pairs, scale, precondition) if pairs else -bent
        while True:
            new_value, new_gradient = evaluate(point + move)
            slope, new_slope = gradient.dot(move), new_gradient.dot(move)
            tied = new_value <= value + _NOISE * abs(value) and new_slope <= -0.8 * slope
            if new_value <= value + 1e-4 * slope or tied:
                break
            if solved(gradient):
                return point
            move *= min(max(slope / (slope - new_slope or 1), 0.1), 0.5)
        change, new_bent = new_gradient - gradient, precondition(new_gradient)
        if (product := change.dot(move)) > 0 and (squared := change.dot(new_bent - bent)) > 0:
            pairs.append((move, change, product))
            scale = product / squared
        point, value, gradient, bent = point + move, new_value, new_gradient, new_bent
    return point


def _direction(
    gradient: Vector, pairs: Sequence[_Pair], scale: float, precondition: Callable[[Vector], Vector]
) -> Vector:
    direction, shares = -gradient, []
    for move, change, product in reversed(pairs):
        shares.append(move.dot(direction) / product)
        direction -= shares[-1] * change
    direction = scale * precondition(direction)
    for (move, change, product), share in zip(pairs, reversed(shares), strict=True):
        direction += (share - change.dot(direction) / product) * move
    return direction
