"""What can be checked about GPUs and TPUs without one."""

import re
import sys

import jax
import numpy as np
import pytest

import jaxhllm as hllm
from jaxhllm import kernels
from jaxhllm._util import compiling
from tests.oracles import noisy_xor, states_of

FEATURES = np.random.default_rng(0).normal(size=(200, 3))
GROUPS = kernels.Groups.from_lists([[0, 1], [1, 2], [2]])
VARIABLES = np.array([[0, 1], [1, 2]])


def gradient_through_solve(table, **options):
    problem = hllm.Problem(table, max_order=3, **options)
    return jax.grad(lambda x: problem.mean_loss(hllm.solve(problem, x[0]).params))


def factors(x):
    return [kernels.TableFactors(VARIABLES, x[0] * np.ones((2, 3, 3), np.float32))]


PROGRAMS = {
    "exact": lambda: gradient_through_solve(noisy_xor(6, 200)),
    "pseudo": lambda: gradient_through_solve(noisy_xor(6, 200), loss="pseudo", solver="spg"),
    "wide": lambda: gradient_through_solve(noisy_xor(20, 200), solver="accelerated"),
    "conditional": lambda: gradient_through_solve(noisy_xor(4, 200), features=FEATURES),
    "log_partition": lambda: jax.grad(lambda x: kernels.log_partition(factors(x), (2, 3, 3))),
    "pseudo_kernel": lambda: (
        lambda x: kernels.pseudo_log_likelihood(factors(x), states_of((2, 3, 3)), (2, 3, 3))
    ),
    "maps": lambda: (
        lambda x: (
            kernels.prox(x, x, GROUPS),
            kernels.project_cones(x, -x, GROUPS),
            kernels.project_cone(x, x[0]),
        )
    ),
}


def faults(function, *arguments):
    """What in a program would be slow or imprecise on an accelerator. Export raises if it cannot be lowered."""
    export = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])
    text = export(*arguments or [np.full(3, 0.1, np.float32)]).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    rounded = {"rounded product" for line in products if "HIGHEST" not in line}
    return rounded | set(re.findall("callback|infeed|outfeed|xf64", text))


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_lower_with_pinned_precision_and_no_host_calls(name):
    assert faults(PROGRAMS[name]()) == set()


@pytest.fixture
def programs(monkeypatch):
    """The compiled functions that a test calls on what it takes for a TPU, with the shapes of their arguments."""
    calls, wrapper = {}, compiling.jit(len).__code__

    def recorded(function):
        def call(*arguments):
            shapes = jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jax.typeof(leaf).dtype), arguments
            )
            calls[function.__name__] = function.__wrapped__, *shapes
            return function(*arguments)

        return call

    assert hllm.fit
    for module in [module for name, module in sys.modules.items() if name.startswith("jaxhllm.")]:
        for name, value in list(vars(module).items()):
            if getattr(value, "__code__", None) is wrapper:
                monkeypatch.setattr(module, name, recorded(value))
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    return calls


def test_a_default_fit_takes_float32_on_a_tpu_and_its_programs_lower(programs):
    table = noisy_xor(6, 200)
    with jax.enable_x64(True):
        model = hllm.fit(table)
    assert len(programs) >= 3
    assert {name: faults(*call) for name, call in programs.items()} == {name: set() for name in programs}
    wide = hllm.fit(table, **model.options, dtype="float64")
    assert (model.terms, model.lam) == (wide.terms, wide.lam)
    assert model.report.objective == pytest.approx(wide.report.objective, rel=1e-6)
    np.testing.assert_allclose(model.log_prob(table), wide.log_prob(table), atol=2e-3)


def test_the_programs_of_a_wide_path_with_gaps_lower_too(programs):
    table = noisy_xor(24, 200)
    path = hllm.fit_path(table.assign(x5=table["x5"].mask(table.index < 9)), lams=[0.2, 0.1])
    assert ("x0", "x1", "x2") in path[1].terms
    assert len(programs) >= 3
    assert {name: faults(*call) for name, call in programs.items()} == {name: set() for name in programs}


def test_each_fault_is_noticed():
    assert faults(lambda x: x @ x) == {"rounded product"}
    with jax.enable_x64(True):
        assert faults(lambda x: x.astype(float)) == {"xf64"}
    with pytest.raises((NotImplementedError, ValueError), match="callback"):
        faults(lambda x: jax.pure_callback(np.sort, x, x))
