"""What a solver sees: a smooth function, a penalty, and points."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Vector = Float[Array, " size"]
Scalar = Float[Array, ""]

# The value and the gradient at a point. The value's dtype tells how precisely it was computed.
Smooth = Callable[[Vector], tuple[Scalar, Vector]]


# A flat direction must not send a step to infinity.
LONGEST_STEP = 1e8
# A move and its change of the gradient show positive curvature only if the cosine of their angle is above this.
_LEAST_COSINE = 1e-4


class ProximalPenalty(Protocol):
    """A convex penalty whose proximal map may be iterative, and so keeps a memory between calls."""

    def value(self, x: Vector) -> Scalar: ...

    def start_prox(self, x: Vector) -> Any:
        """The memory to start from near `x`."""

    def prox(self, x: Vector, step: Scalar, memory: Any) -> tuple[Vector, Any, Scalar]:
        """The proximal point, the new memory, and how far `(x - point) / step` is from a subgradient."""
        ...


class ConePenalty(ProximalPenalty, Protocol):
    """A penalty `sum(radii * norms(x))`, which can be written with constraints `norms(x) <= bounds`."""

    @property
    def radii(self) -> Float[Array, " groups"]: ...

    def norms(self, x: Vector) -> Float[Array, " groups"]: ...

    def start_projection(self, x: Vector) -> Any: ...

    def project(self, x: Vector, bounds: Array, step: Scalar, memory: Any) -> tuple[Vector, Any, Scalar]:
        """Like `prox`, for the projection of `(x, bounds)` onto the constraints after a gradient step."""
        ...


class Trial(eqx.Module):
    """A point to evaluate next, with a subgradient of the penalty there and that subgradient's error."""

    x: Vector
    subgradient: Vector
    error: Scalar


class Point(eqx.Module):
    """An evaluated point."""

    x: Vector
    gradient: Vector
    objective: Scalar
    noise: Scalar
    """Objectives that differ by less than this cannot be told apart."""
    optimality: Scalar
    """The length of a subgradient of the objective: zero at the optimum."""


@runtime_checkable
class Solver(Protocol):
    """A rule that turns each evaluated point into the next one to try. `minimize` drives it."""

    def init(self, x: Vector, penalty: Any) -> Any:
        """The state before the first step: a pytree whose shapes never change."""

    def step(self, state: Any, point: Point, smooth: Smooth, penalty: Any) -> tuple[Any, Trial]:
        """The next state and the next trial, given the last trial evaluated. `smooth` evaluates other points."""
        ...


def unevaluated(x: Vector) -> Point:
    """A point that any evaluated one improves on."""
    infinity = jnp.array(jnp.inf, x.dtype)
    return Point(x, jnp.zeros_like(x), infinity, jnp.zeros_like(infinity), infinity)


def proximal_step(
    x: Vector, gradient: Vector, step: Scalar, penalty: ProximalPenalty, memory: Any
) -> tuple[Trial, Any]:
    """One proximal gradient step.

    Args:
        x: Where it starts.
        gradient: Of the smooth part at `x`.
        step: Its length.
        penalty: The one that the solver was given.
        memory: From `penalty.start_prox`, or from the last step.

    Returns:
        The trial, and the memory for the next step.

    >>> from jaxhllm.penalties.weighted_norm import L1Norm
    >>> proximal_step(jnp.zeros(2), jnp.array([-3.0, 0.5]), 1.0, L1Norm(jnp.ones(2)), None)[0].x.tolist()
    [2.0, 0.0]
    """
    moved = x - step * gradient
    point, memory, error = penalty.prox(moved, step, memory)
    return Trial(point, (moved - point) / step, error), memory


def shows_curvature(move: Vector, change: Vector) -> Bool[Array, ""]:
    """Whether a move and its change of the gradient can be used to learn the Hessian."""
    return jnp.sum(move * change) > _LEAST_COSINE * jnp.linalg.norm(move) * jnp.linalg.norm(change)


def select[Tree](condition: Bool[Array, ""], chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), chosen, otherwise)
