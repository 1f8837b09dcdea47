"""The compiled solve of one objective, and its derivatives."""

from dataclasses import replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, ScalarLike

from jaxhllm._util.arrays import AnyArray, as_array, take
from jaxhllm._util.compiling import jit
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.objective import Objective, Strengths
from jaxhllm.hierarchical.precision import loss_dtype
from jaxhllm.losses.rows import Rows
from jaxhllm.penalties.group_norm import GroupNorm
from jaxhllm.solvers.implicit import differentiable_minimum
from jaxhllm.solvers.interface import Solver
from jaxhllm.solvers.loop import Minimum, minimize
from jaxhllm.solvers.preconditioner import Preconditioner
from jaxhllm.solvers.two_metric import TwoMetric

# A group is set to zero when that changes the optimality measure by this share of the tolerance.
_RESOLUTION = 1e-2


class Settings(eqx.Module):
    """How to solve. The numbers are traced, so changing them compiles nothing."""

    tolerance: Float[AnyArray, ""]
    max_steps: Int[AnyArray, ""]
    solver: Solver = eqx.field(static=True)
    loss_dtype: np.dtype = eqx.field(static=True)
    preconditioner: Preconditioner | None

    @classmethod
    def of(
        cls,
        design: Design,
        tolerance: ScalarLike,
        dtype: np.dtype,
        solver: Solver,
        max_steps: int,
        preconditioner: Preconditioner | None,
    ) -> Self:
        steps = np.array(min(max_steps, 2**30), np.int32)
        return cls(
            as_array(tolerance, dtype), steps, solver, loss_dtype(design, dtype, tolerance), preconditioner
        )


class Solution(eqx.Module):
    """The result of `solve`. Its params and objective can be differentiated.

    >>> from jaxhllm import Problem, solve
    >>> bool(solve(Problem([[0, 0], [1, 1], [1, 1], [0, 0], [0, 1]]), 0.05).converged)
    True
    """

    params: Float[Array, " params"]
    """The weights, in a basis that belongs to the problem. `as_model` turns them into tables."""
    objective: Float[Array, ""]
    """The mean loss plus the penalty."""
    lam: Float[Array, ""]
    """The strength of the penalty."""
    optimality: Float[Array, ""]
    """The length of a subgradient, in units where the loss has a curvature near one. Zero at the optimum."""
    converged: Bool[Array, ""]
    """Whether `optimality` reached the tolerance. Compiled code cannot warn, so check this."""
    steps: Int[Array, ""]
    """How many steps the solver took."""


@jit
def find_optimum(
    objective: Objective,
    rows: Rows,
    lam: Float[Array, ""],
    term_weights: Float[Array, " terms"],
    feature_ridge: Float[Array, " ..."],
    allowed: Bool[Array, " terms"] | None,
    start: Float[Array, " params"],
    settings: Settings,
) -> Solution:
    """Minimise the loss on `rows` plus the penalty."""
    strengths = Strengths(lam * objective.term_weights * term_weights, feature_ridge)
    found = differentiable_minimum(_Penalized(objective, rows, strengths, allowed, start, settings))
    return Solution(found.x, found.objective, lam, found.optimality, found.converged, found.steps)


@jit
def nan_if_negative(solution: Solution, *inputs: Array) -> Solution:
    """Compiled code cannot raise, so this is what a traced negative strength or count gives."""
    valid = jnp.min(jnp.concatenate([jnp.ravel(values) for values in inputs])) >= 0
    poison = jnp.where(valid, 0, jnp.nan).astype(solution.params.dtype)
    return replace(
        solution,
        params=solution.params + poison,
        objective=solution.objective + poison,
        converged=solution.converged & valid,
    )


class _Penalized(eqx.Module):
    """One objective with all its numbers, in the form that `differentiable_minimum` asks for."""

    objective: Objective
    rows: Rows
    strengths: Strengths
    allowed: Bool[Array, " terms"] | None
    start: Float[Array, " params"]
    settings: Settings

    def minimize(self) -> Minimum:
        objective, strengths, settings = self.objective, self.strengths, self.settings
        groups, term_scales = objective.groups, objective.term_scales(strengths)
        # The solver works on `params / scales`. A scale of zero holds a weight at zero.
        scales = objective.spread(
            term_scales
            if self.allowed is None
            else term_scales * ~groups.covered(~self.allowed, groups.count),
            objective.free_scales(strengths),
        )
        smooth_part = objective.smooth_part(self.rows, strengths, settings.loss_dtype)

        def smooth(x: Array) -> tuple[Array, Array]:
            value, gradient = smooth_part(x * scales)
            return value, gradient * scales

        resolution = _RESOLUTION * settings.tolerance
        penalty = GroupNorm(
            objective.block, groups.scaled(term_scales), objective.radii(strengths), resolution, groups.count
        )
        solver = settings.solver
        if isinstance(solver, TwoMetric) and settings.preconditioner is not None:
            solver = replace(solver, preconditioner=settings.preconditioner.in_units(scales))
        found = minimize(
            smooth,
            penalty,
            jnp.where(scales > 0, self.start / scales, 0.0),
            solver=solver,
            tolerance=settings.tolerance,
            max_steps=settings.max_steps,
        )
        return replace(found, x=found.x * scales)

    def value_and_gradient(self, x: Float[Array, " params"]) -> tuple[Array, Array]:
        objective, radii = self.objective, self.objective.radii(self.strengths)
        value, gradient = objective.smooth_part(self.rows, self.strengths)(x)
        penalty, slope = jax.value_and_grad(lambda x: jnp.sum(radii * objective.group_norms(x)))(x)
        return value + penalty, gradient + slope

    def tangent_scales(self, x: Float[Array, " params"]) -> Float[Array, " params"]:
        objective, groups = self.objective, self.objective.groups
        norms, radii = objective.group_norms(x), objective.radii(self.strengths)
        vanishes = (norms == 0) & (radii > 0)
        held = groups.covered(vanishes if self.allowed is None else vanishes | ~self.allowed, groups.count)
        # Adding the penalty's curvature keeps the system well conditioned beside a tiny group.
        curvatures = groups.weights**2 * take(radii / jnp.where(norms > 0, norms, 1), groups.group)
        term_scales = jax.lax.rsqrt(
            objective.term_scales(self.strengths) ** -2 + groups.sum_by_member(curvatures, groups.count)
        )
        return objective.spread(term_scales * ~held, objective.free_scales(self.strengths))
