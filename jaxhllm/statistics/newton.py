"""Maximum likelihood by Newton's method on the host. It needs no compiling, and takes few steps."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.model.coding import Coding
from jaxhllm.solvers.host import HostMinimum, NewtonStep, newton
from jaxhllm.statistics.choices import Choices, information, log_likelihood
from jaxhllm.statistics.sample import Sample

MAX_STEPS = 100
# Convergence is quadratic, so a step that changes no log-probability by this much leaves about its square.
_SETTLED = 1e-5
# A longer step could make fitted counts vanish, and the information with them.
_LONGEST_CHANGE = 10.0
_ROUNDING = 1e-13


def independence(sample: Sample, coding: Coding) -> Float[np.ndarray, " parameters"]:
    parameters = np.zeros(coding.count)
    for column in range(len(sample.variables)):
        counts = sample.margin((column,))
        parameters[coding.owned[column,]] = np.log(counts[1:] / counts[0])
    return parameters


def score(
    blocks: Sequence[Choices], fitted: Sequence[np.ndarray], count: int
) -> Float[np.ndarray, " parameters"]:
    """The gradient of the log-likelihood."""
    gradient = np.zeros(count)
    for block, expected in zip(blocks, fitted, strict=True):
        gradient[block.parameters] += block.total(block.counts - expected)
    return gradient


def maximise(
    blocks: Sequence[Choices],
    start: Float[np.ndarray, " parameters"],
    free: Int[np.ndarray, " rank"],
    *,
    max_steps: int = MAX_STEPS,
    least_gain: float = -np.inf,
) -> HostMinimum:
    """Move the `free` parameters until the likelihood is greatest, or a step promises under `least_gain`.

    If it converges the maximum exists, since the last step gives positive counts with the observed margins.
    """

    def propose(parameters: np.ndarray, _: float) -> NewtonStep:
        fitted = [block.fitted(parameters) for block in blocks]
        gradient, direction = score(blocks, fitted, len(start)), np.zeros(len(start))
        curvature = information(blocks, fitted, len(start))[np.ix_(free, free)]
        curvature[np.diag_indices(len(free))] += _ROUNDING * np.abs(curvature.diagonal()) + 1e-300
        direction[free] = np.linalg.solve(curvature, gradient[free])
        change = max((np.abs(block.changes(direction)[block.allowed]).max() for block in blocks), default=0.0)
        if change < _SETTLED:
            return NewtonStep(direction, "converged")
        if not gradient @ direction > least_gain:
            return NewtonStep(0.0, "stuck")
        return NewtonStep(min(1.0, _LONGEST_CHANGE / change) * direction)

    return newton(lambda parameters: -log_likelihood(blocks, parameters), propose, start, max_steps=max_steps)
