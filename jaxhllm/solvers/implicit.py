"""How a minimiser moves when its problem does, by the implicit function theorem."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxhllm.solvers.interface import Vector

_MOST_STEPS = 5000


def root_tangent(
    gradient: Callable[[Vector], Vector], x: Vector, gradient_change: Vector, scales: Vector
) -> Vector:
    """The change of `x` that keeps `gradient(x)` at zero when the gradient changes by `gradient_change`.

    `scales` are the units in which the Hessian is about round. A coordinate whose scale is zero is held.
    The result is linear in `gradient_change`, and can be transposed for reverse mode.
    """
    from jax.scipy.sparse.linalg import cg

    precision = float(jnp.finfo(x.dtype).eps)
    # Some directions are flat, such as a constant added to a table. A trace of curvature keeps them finite.
    damping = 4 * max(precision, 1e-11)

    def hessian_times(direction: Vector) -> Vector:
        return scales * jax.jvp(gradient, (x,), (scales * direction,))[1] + damping * direction

    def solve(matrix: Callable[[Vector], Vector], target: Vector) -> Vector:
        return cg(matrix, target, tol=precision**0.65, maxiter=_MOST_STEPS)[0]

    # `cg` alone cannot be transposed, because its starting point counts as depending on the target.
    return -scales * jax.lax.custom_linear_solve(
        hessian_times, scales * gradient_change, solve, symmetric=True
    )
