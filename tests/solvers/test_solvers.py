"""The solvers on a problem that has nothing to do with log-linear models: an overlapping group lasso."""

from dataclasses import replace

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhllm._util.arrays import NOWHERE
from jaxhllm.penalties.group_norm import GroupNorm
from jaxhllm.penalties.groups import Groups
from jaxhllm.solvers.accelerated import Accelerated
from jaxhllm.solvers.loop import minimize
from jaxhllm.solvers.quasi_newton import QuasiNewton
from jaxhllm.solvers.spg import SpectralProjectedGradient
from jaxhllm.solvers.two_metric import TwoMetric

pytestmark = pytest.mark.usefixtures("x64")

SOLVERS = [TwoMetric(), QuasiNewton(), Accelerated(), SpectralProjectedGradient()]
MEMBERS = [list(range(start, start + 3)) for start in range(10)]


@jax.jit(static_argnames="solver")
def regress(X, y, lam, max_steps, solver):
    """The last coefficient is free."""
    block = jnp.append(jnp.arange(12), NOWHERE)
    penalty = GroupNorm(block, Groups.from_lists(MEMBERS), jnp.full(10, lam), jnp.array(1e-11), 12)
    smooth = jax.value_and_grad(lambda w: jnp.mean((X @ w - y) ** 2) / 2)
    return minimize(smooth, penalty, jnp.zeros(13), solver=solver, tolerance=1e-8, max_steps=max_steps)


def regression(seed):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(40, 13)) + rng.normal(size=(40, 1))) * 10.0 ** rng.uniform(-0.5, 1)
    return X, X[:, :4] @ rng.normal(size=4) + rng.normal(size=40)


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: type(solver).__name__)
@pytest.mark.parametrize("seed", range(4))
def test_solvers_reach_the_optimum_of_cvxpy(solver, seed):
    (X, y), w = regression(seed), cp.Variable(13)
    objective = cp.sum_squares(X @ w - y) / 80 + 0.4 * sum(cp.norm(w[members]) for members in MEMBERS)
    best = cp.Problem(cp.Minimize(objective)).solve()
    found = regress(X, y, 0.4, 20_000, solver)
    assert found.converged
    assert found.objective == pytest.approx(best, rel=1e-7)
    assert (np.asarray(found.x)[np.abs(w.value) < 1e-10] == 0).all()


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: type(solver).__name__)
def test_running_out_of_steps_is_reported(solver):
    X, y = regression(0)
    found = regress(X, y, 0.4, 4, solver)
    assert (found.converged, found.steps) == (False, 4)
    assert found.objective <= np.mean(y**2) / 2 + 1e-12


def test_the_cautious_proximal_map_matches_cvxpy():
    groups = Groups.from_lists([*([own, 8] for own in range(8)), [8]])
    groups = replace(groups, weights=groups.weights.astype(float))
    penalty = GroupNorm(np.arange(9), groups, jnp.full(9, 0.1), 1e-9, 9)
    x, zero = jnp.append(jnp.full(8, 0.01), 1.0), jnp.zeros(9)
    memory = penalty.start_prox(zero)
    for _ in range(5):
        point, memory, error = penalty.cautious_prox(x, jnp.array(1.0), memory, zero, jnp.array(1e-8))
    variable = cp.Variable(9)
    norms = sum(cp.norm(variable[[own, 8]]) for own in range(8)) + cp.abs(variable[8])
    cp.Problem(cp.Minimize(cp.sum_squares(variable - np.array(x)) / 2 + 0.1 * norms)).solve(
        solver=cp.CLARABEL
    )
    assert error < 1e-7
    np.testing.assert_allclose(point, variable.value, atol=1e-4)
