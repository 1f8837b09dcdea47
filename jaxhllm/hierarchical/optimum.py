"""The compiled solve of one objective."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, ScalarLike

from jaxhllm.arrays import AnyArray, as_array
from jaxhllm.hierarchical.conditioning import block_scales, main_scales
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.objective import Objective
from jaxhllm.hierarchical.options import SolverName
from jaxhllm.hierarchical.precision import loss_dtype
from jaxhllm.losses.rows import Rows
from jaxhllm.penalties.group_norm import GroupNorm
from jaxhllm.solvers.accelerated import Accelerated
from jaxhllm.solvers.interface import Solver
from jaxhllm.solvers.loop import minimize
from jaxhllm.solvers.quasi_newton import QuasiNewton
from jaxhllm.solvers.spg import SpectralProjectedGradient

SOLVERS: dict[str, Solver] = {
    "auto": QuasiNewton(),
    "quasi_newton": QuasiNewton(),
    "accelerated": Accelerated(),
    "spg": SpectralProjectedGradient(),
}
# A group is set to zero when that changes the optimality measure by this share of the tolerance.
_RESOLUTION = 1e-2


class Settings(eqx.Module):
    """How to solve. The numbers are traced, so changing them compiles nothing."""

    tolerance: Float[AnyArray, ""]
    max_steps: Int[AnyArray, ""]
    solver: Solver = eqx.field(static=True)
    loss_dtype: np.dtype = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        design: Design,
        tolerance: ScalarLike,
        dtype: np.dtype,
        solver: SolverName | None = None,
        max_steps: int | None = None,
    ) -> Self:
        options = design.options
        steps = np.array(max_steps or options.max_steps, np.int32)
        return cls(
            as_array(tolerance, dtype),
            steps,
            SOLVERS[solver or options.solver],
            loss_dtype(design, dtype, tolerance),
        )


class Solution(eqx.Module):
    """The result of `solve`."""

    params: Float[Array, " params"]
    objective: Float[Array, ""]
    optimality: Float[Array, ""]
    """The length of a subgradient, in units where the loss has a curvature near one. Zero at the optimum."""
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


@jax.jit
def find_optimum(
    objective: Objective,
    rows: Rows,
    lam: Float[Array, ""],
    term_weights: Float[Array, " terms"],
    allowed: Bool[Array, " terms"],
    start: Float[Array, " params"],
    settings: Settings,
) -> Solution:
    """Minimise the loss on `rows` plus the penalty."""
    groups, strengths = objective.groups, lam * objective.term_weights * term_weights
    # The solver works on `params / scales`. A scale of zero holds a weight at zero.
    term_scales = block_scales(objective.curvatures, objective.orders, strengths, ridge=objective.ridge)
    scales = objective.spread(
        term_scales * ~groups.covered(~allowed, groups.count), main_scales(objective.main_frequencies)
    )
    smooth_part = objective.smooth_part(rows, strengths, settings.loss_dtype)

    def smooth(x: Array) -> tuple[Array, Array]:
        value, gradient = smooth_part(x * scales)
        return value, gradient * scales

    radii = jnp.zeros_like(strengths) if objective.ridge else strengths
    penalty = GroupNorm(
        objective.block, groups.scaled(term_scales), radii, _RESOLUTION * settings.tolerance, groups.count
    )
    first = jnp.where(scales > 0, start / scales, 0.0)
    found = minimize(
        smooth,
        penalty,
        first,
        solver=settings.solver,
        tolerance=settings.tolerance,
        max_steps=settings.max_steps,
    )
    return Solution(found.x * scales, found.objective, found.optimality, found.converged, found.steps)
