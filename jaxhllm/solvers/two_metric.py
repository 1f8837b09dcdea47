"""A two-metric method (Gafni and Bertsekas): L-BFGS steps where the penalty is smooth, proximal steps elsewhere."""

from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhllm._util.arrays import dot
from jaxhllm.solvers.interface import (
    LONGEST_STEP,
    Point,
    ProximalPenalty,
    Scalar,
    Smooth,
    Trial,
    Vector,
    select,
    shows_curvature,
    unevaluated,
)
from jaxhllm.solvers.pairs import Pairs
from jaxhllm.solvers.preconditioner import Preconditioner

# A coordinate's curvature is learnt from about the last twenty steps, and stays within this factor of the mean.
_FORGETTING, _WIDEST_SPREAD = 0.95, 30.0
# A group is nearly zero where the penalty has this many times the loss's curvature. An L-BFGS step could turn it
# right round, so it is left to the proximal step.
_NEARLY_ZERO = 10.0
# The error of the proximal step is brought down to this share of the gradient in the other coordinates.
_FORCING = 0.3
# A step that raises the objective is shortened by this factor, and a success lengthens it again.
_BACKTRACK = 0.3
# An estimate of the inverse Hessian is too large in some directions, so only this share of its step is taken.
_TRUST = 0.5


class GroupPenalty(ProximalPenalty, Protocol):
    """A sum of norms, which is smooth wherever none of them is zero."""

    def ridge(self, x: Vector) -> Vector:
        """What `x` is multiplied by to give the gradient of the norms that are not zero."""
        ...

    def cautious_prox(
        self, x: Vector, step: Scalar, memory: Any, old: Vector, accuracy: Scalar
    ) -> tuple[Vector, Any, Scalar]:
        """Like `prox`, for a solver that uses only the zeros, and the groups that leave zero since `old`."""
        ...

    def reversed(self, old: Vector, new: Vector) -> Bool[Array, " size"]:
        """The coordinates of the groups that have passed zero on the way from `old` to `new`."""
        ...


class _State(eqx.Module):
    current: Point
    ridge: Vector
    """The penalty's, at the current point."""
    trial_ridge: Vector
    lowest: Scalar
    """The lowest objective so far."""
    memory: Pairs
    squares: Float[Array, "2 size"]
    """Running sums of the squared moves and of the squared changes of the smooth part's gradient."""
    step: Scalar
    length: Scalar
    """The share of the full step that is tried."""
    prox_memory: Any


class TwoMetric(eqx.Module):
    """The groups that are not zero take an L-BFGS step, and a proximal step decides which are zero.

    There is no inner problem to solve, so a long memory is cheap. That is what strongly dependent columns need.
    The first guess at the inverse Hessian is a diagonal that is learnt from the same steps, except in the
    coordinates that a preconditioner covers.
    """

    memory: int = eqx.field(static=True, default=96)
    preconditioner: Preconditioner | None = None

    def init(self, x: Vector, penalty: GroupPenalty) -> _State:
        start, zeros, one = unevaluated(x), jnp.zeros_like(x), jnp.ones((), x.dtype)
        memory = Pairs.empty(self.memory, x)
        ridge, squares = penalty.ridge(x), jnp.stack([zeros, zeros])
        return _State(
            start, ridge, ridge, start.objective, memory, squares, one / 2, one, penalty.start_prox(x)
        )

    def step(
        self, state: _State, point: Point, smooth: Smooth, penalty: GroupPenalty
    ) -> tuple[_State, Trial]:
        uncovered = jnp.ones_like(point.x)
        if self.preconditioner is not None:
            uncovered = self.preconditioner.replaced(uncovered, 0)
        memory, squares, spread, step = _learn(state, point, uncovered)
        accepted = point.objective <= state.lowest + point.noise
        current, ridge = select(accepted, (point, state.trial_ridge), (state.current, state.ridge))
        length = jnp.where(accepted, jnp.minimum(state.length / _BACKTRACK, 1), state.length * _BACKTRACK)
        x, smooth_here = current.x, _is_smooth(current.x, ridge, step)

        # The two loops of L-BFGS, with the proximal step taken between them, where the gradient is smallest.
        slope = smooth_here * (current.gradient + ridge * x)
        first = dot(memory.inverse, memory.along(memory.moves, slope))
        explained = smooth_here * memory.combined(first, memory.changes)
        stepped = x - step * (current.gradient - explained)
        accuracy = _FORCING * jnp.linalg.norm(slope)
        proximal, prox_memory, error = penalty.cautious_prox(stepped, step, state.prox_memory, x, accuracy)
        direction = (slope - explained) / (1 / (step * spread) + ridge)
        if self.preconditioner is not None:
            direction = smooth_here * self.preconditioner.applied(_TRUST * (slope - explained), direction)
        second = dot(first - memory.along(memory.changes, direction), memory.inverse)
        direction += memory.combined(second, memory.moves)

        moved = x + length * jnp.where(smooth_here, -direction, proximal - x)
        moved = jnp.where(penalty.reversed(x, moved) | ((proximal == 0) & (length == 1)), 0.0, moved)
        trial_ridge = penalty.ridge(moved)
        # Near zero the penalty's gradient swings with the least move, so the proximal step's subgradient is taken.
        # That holds as far as the trial is the proximal point.
        near_zero = ~smooth_here | (moved == 0)
        subgradient = jnp.where(near_zero, (stepped - proximal) / step, trial_ridge * moved)
        error += jnp.linalg.norm(near_zero * (proximal - moved)) / step
        lowest = jnp.minimum(state.lowest, current.objective)
        prox_memory = select(jnp.isfinite(error), prox_memory, state.prox_memory)
        return (
            _State(current, ridge, trial_ridge, lowest, memory, squares, step, length, prox_memory),
            Trial(moved, subgradient, error),
        )


def _is_smooth(x: Vector, ridge: Vector, step: Scalar) -> Bool[Array, " size"]:
    return (x != 0) & (ridge * step < _NEARLY_ZERO)


def _learn(
    state: _State, point: Point, uncovered: Vector
) -> tuple[Pairs, Float[Array, "2 size"], Vector, Scalar]:
    """From the move to `point`: the memory, the running squares, each coordinate's share of the step, and the step."""
    old, new = state.current.x, point.x
    move, gradient_change = new - old, point.gradient - state.current.gradient
    smooth_change = ((move != 0) | (new != 0)) * gradient_change
    both = _is_smooth(old, state.ridge, state.step) & _is_smooth(new, state.trial_ridge, state.step)
    change = smooth_change + both * (state.trial_ridge * new - state.ridge * old)
    useful, product = shows_curvature(move, change), jnp.sum(move * change)
    # Each pair is scaled to a product of one, so that the short late steps count as much as the early ones.
    scale = jax.lax.rsqrt(jnp.where(useful, product, 1.0))
    move, change, smooth_change = (
        jnp.where(useful, part * scale, 0.0) for part in (move, change, smooth_change)
    )
    memory = state.memory.updated(move, change)
    # A preconditioner's long moves say nothing of the curvature in the other coordinates.
    move, smooth_change = uncovered * move, uncovered * smooth_change
    squares = _FORGETTING * state.squares + jnp.stack([move, smooth_change]) ** 2
    totals = jnp.sum(squares, axis=1)
    spread = jnp.sqrt(squares[0] * totals[1] / (squares[1] * totals[0]))
    spread = jnp.where(spread > 0, jnp.clip(spread, 1 / _WIDEST_SPREAD, _WIDEST_SPREAD), 1.0)
    # The shorter of the two Barzilai-Borwein steps.
    step = jnp.sum(move * smooth_change) / jnp.sum(spread * smooth_change**2)
    step = jnp.where(step > 0, jnp.clip(step, state.step / _WIDEST_SPREAD, LONGEST_STEP), state.step)
    return memory, squares, spread, step
