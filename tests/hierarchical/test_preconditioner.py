"""A preconditioner saves steps, and leaves the optimum where it is."""

import jax
import numpy as np
import pandas as pd
import pytest

from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.problem import solve
from jaxhllm.hierarchical.working_set import initial_state, optimize
from jaxhllm.solvers.preconditioner import TILE, Preconditioner


@pytest.mark.parametrize("covered", [1, TILE, TILE + 44])
def test_the_tiles_apply_the_inverse(covered):
    random = np.random.default_rng(covered)
    factors = random.normal(size=(covered, 2 * covered + 5)) * random.uniform(0.1, 10, (covered, 1))
    hessian, (vector, elsewhere, units) = factors @ factors.T, random.uniform(0.5, 2, (3, 700))
    places = random.permutation(700)[:covered].astype(np.int32)
    preconditioner = Preconditioner.of(places, hessian.astype(np.float32), 3 * TILE).in_units(units)
    expected = elsewhere.copy()
    expected[places] = np.linalg.solve(hessian * np.outer(units[places], units[places]), vector[places])
    found = jax.jit(Preconditioner.applied)(preconditioner, vector, elsewhere)
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected[places])


@pytest.mark.usefixtures("x64")
def test_nearly_equal_measurements_take_far_fewer_steps_to_the_same_optimum():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(300, 1)) + 0.05 * random.normal(size=(300, 7)))
    design = Design.read(table, None, parameterization="standardized", max_order=2)
    (rough,) = optimize(initial_state(design), [0.003], slack=100).iterates
    problem, start = rough.problem, rough.padded_params
    plain, helped = (
        solve(each, 0.003, start=start, tolerance=2e-5)
        for each in (problem, problem.preconditioned_at(start, 0.003))
    )
    assert (plain.converged, helped.converged) == (True, True)
    assert float(helped.objective) == pytest.approx(float(plain.objective), rel=1e-6)
    assert helped.steps < plain.steps / 2
