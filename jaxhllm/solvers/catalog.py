"""The solvers that have names."""

from typing import Literal

from jaxhllm._util.checks import check_choice
from jaxhllm.solvers.accelerated import Accelerated
from jaxhllm.solvers.interface import Solver
from jaxhllm.solvers.quasi_newton import QuasiNewton
from jaxhllm.solvers.spg import SpectralProjectedGradient
from jaxhllm.solvers.two_metric import TwoMetric

SOLVERS: dict[str, Solver] = {
    "auto": TwoMetric(),
    "spg": SpectralProjectedGradient(),
    "accelerated": Accelerated(),
    "quasi_newton": QuasiNewton(),
    "two_metric": TwoMetric(),
}
SolverName = Literal["auto", "spg", "accelerated", "quasi_newton", "two_metric"]


def check_solver(solver: str | Solver) -> Solver:
    """The solver of this name, or a user's own."""
    if isinstance(solver, Solver) and not isinstance(solver, type):
        return solver
    check_choice("solver", solver, SOLVERS)
    return SOLVERS[str(solver)]


def solver_name(solver: str | Solver) -> str:
    """What reports call it."""
    if isinstance(solver, str):
        return "two_metric" if solver == "auto" else solver
    return type(solver).__name__.lower()
