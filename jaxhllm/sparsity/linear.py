"""Paths of linear and logistic regressions, on working sets that grow until the rest is proved to be zero."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm._util.checks import check_choice, check_count, check_number
from jaxhllm._util.messages import warn
from jaxhllm.data.matrices import is_sparse
from jaxhllm.model.report import ConvergenceWarning
from jaxhllm.penalties.groups import Groups
from jaxhllm.solvers.working_set import solve_on_working_sets
from jaxhllm.sparsity.duality import are_disjoint, disjoint_dual_norms, dual_norm, gap_bound
from jaxhllm.sparsity.groups import GroupsLike, as_groups
from jaxhllm.sparsity.newton import Fit, Subproblem
from jaxhllm.sparsity.penalized import Form, Method, SolverName
from jaxhllm.sparsity.regression import LossName, Regression
from jaxhllm.sparsity.walk import Lattice
from jaxhllm.sparsity.working_set import ROUGH_TOLERANCE, Support, without_negligible_weights
from jaxhllm.tuning.path import check_lams, follow

LinearSolverName = Literal[SolverName, "active_set"]
type Lams = Float[np.ndarray, " lams"]

MAX_STEPS = 100_000
# A working set starts with this many columns, and aims at this many times the nonzeros, since each size compiles.
_FIRST_COLUMNS, _SPARE = 128, 3
# With so few columns, or so few left out, a working set would save less than its compiling and copying cost.
_FEW_COLUMNS, _NEARLY_ALL = 256, 0.8
# A walk that has reached this share of the columns would cost more than one solve over all of them.
_DENSE = 0.25
# A logistic objective this small means that the classes are separated, and the coefficients have no limit.
_SEPARATED = 1e-9


@dataclass(frozen=True)
class LinearPath:
    """The result of `linear_path`: one linear model for each lam."""

    lams: Lams
    coefs: Float[np.ndarray, "lams columns"]
    intercepts: Float[np.ndarray, " lams"]
    objectives: Float[np.ndarray, " lams"]
    gaps: Float[np.ndarray, " lams"]
    """Each objective is at most this far above its minimum."""
    converged: Bool[np.ndarray, " lams"]
    steps: Int[np.ndarray, " lams"]


def linear_path(
    X: Any,
    y: Any,
    groups: GroupsLike = None,
    *,
    loss: LossName = "squared",
    lams: Sequence[float] | Lams | int = 50,
    form: Form = "plain",
    intercept: bool = True,
    counts: Any = None,
    solver: LinearSolverName = "auto",
    tolerance: float = 1e-8,
    max_steps: int = MAX_STEPS,
) -> LinearPath:
    """Penalised regressions of `y` on `X` along a path of lams, in float64.

    Args:
        X, y, counts: As in `SquaredLoss` or `LogisticLoss`.
        groups: Of the columns, as in `as_groups`. Without groups it is the lasso.
        loss: "squared" or "logistic".
        lams: A list, or a count of lams from the one at which every group is zero down to a thousandth of it,
            or a hundredth for wide data.
        intercept: Whether to fit one. It is not penalised.
        solver: One of `solve`'s, or "active_set" for the walk, which is faster when few columns are nonzero.
        form, tolerance, max_steps: As in `solve`, for each lam.

    Returns:
        The models, in the order of `lams`.

    >>> linear_path([[1.0], [-1.0]], [3.0, -3.0], lams=[4.0, 1.0]).coefs.round(6).tolist()
    [[0.0], [2.0]]
    """
    data = Regression.read(X, y, counts, loss, intercept)
    problem = LinearProblem(data, as_groups(groups, data.X.shape[1]), form, solver, tolerance, max_steps)
    path = problem.path(problem.grid(lams) if isinstance(lams, int | np.integer) else check_lams(lams))
    warn_unless_converged(path)
    return path


def warn_unless_converged(path: LinearPath) -> None:
    if not path.converged.all():
        warn(
            f"The fit at lam={path.lams[~path.converged].max():.3g} did not converge. Raise lam, the tolerance "
            "or the number of steps. If unpenalised columns separate two classes, no optimum exists.",
            ConvergenceWarning,
        )


class State(NamedTuple):
    """A working set with a solution within it, from which the fit at the next lam starts."""

    fit: Fit
    support: Support
    subproblem: Subproblem | None = None
    """That of this support, once it has been needed."""


class LinearProblem:
    """A regression with its groups and options, to be solved at any lams."""

    def __init__(
        self,
        data: Regression,
        groups: Groups,
        form: Form,
        solver: LinearSolverName,
        tolerance: float,
        max_steps: int,
    ) -> None:
        check_choice("solver", solver, LinearSolverName)
        check_count("max_steps", max_steps)
        self.data, self.groups, self.max_steps = data, jax.device_get(groups), max_steps
        self.tolerance = check_number("tolerance", tolerance, positive=True)
        self.solver: LinearSolverName = solver
        self.method = Method.of(groups, form, "auto" if solver == "active_set" else solver)
        self._pruned, size = without_negligible_weights(self.groups), data.X.shape[1]
        self._lattice = Lattice(self.groups, size) if solver == "active_set" else None
        self._screens = size > _FEW_COLUMNS and are_disjoint(self.groups)
        # The lam from which every group is zero. `grid` finds it.
        self._largest_lam = np.inf
        predictions = data.null_predictions()
        empty = Fit(np.zeros(size), predictions[0], predictions, data.gradient(data.slopes(predictions)))
        unpenalised = np.asarray(self.groups.hull(np.zeros(size, bool)))
        self.null = self._solve(State(empty, unpenalised), 0.0, self.tolerance)

    def grid(self, count: int | np.integer) -> Lams:
        """Falling lams, evenly spaced in the logarithm of the plain form's lam."""
        check_count("lams", count)
        if are_disjoint(self.groups):
            largest = disjoint_dual_norms(self.null.fit.gradient, self.groups).max()
        else:
            with jax.enable_x64(True):
                largest = float(dual_norm(self.null.fit.gradient, self._pruned).upper)
        wide = np.count_nonzero(self.data.weights) <= self.data.X.shape[1]
        lams = (largest or 1.0) * np.geomspace(1, 1e-2 if wide else 1e-3, count + self.method.squared)
        if not self.method.squared:
            self._largest_lam = largest
            return lams
        # The squared form is zero at no lam, so its lams are those with the same solutions as the plain ones.
        plain = LinearProblem(self.data, self.groups, "plain", self.solver, ROUGH_TOLERANCE, self.max_steps)
        norms = np.array([self._pruned.norms(coef).sum() for coef in plain.path(lams[1:], gaps=False).coefs])
        return lams[1:] / np.maximum(norms, 1e-4 * norms.max() or 1.0)

    def path(self, lams: Lams, *, gaps: bool = True) -> LinearPath:
        """The optima at these lams. Without `gaps`, which cost time, they are reported as infinite."""

        def step(state: State, lam: float) -> tuple[State, tuple]:
            state = self.optimum(state, lam)
            fit, loss = state.fit, self.data.loss(state.fit.predictions)
            objective = loss + self.method.penalty(self.groups.norms(fit.coef).sum(), lam)
            gap = gap_bound(fit.coef, loss, fit.gradient, self.groups, lam, self.method) if gaps else np.inf
            converged = fit.converged and not (self.data.logistic and objective < _SEPARATED)
            return state, (fit.coef, fit.intercept + self.data.offset, objective, gap, converged, fit.steps)

        with jax.enable_x64(True):
            return LinearPath(lams, *map(np.array, zip(*follow(step, self.null, lams), strict=True)))

    def optimum(self, state: State, lam: float) -> State:
        """The optimum at `lam` over all columns, starting from this state."""

        def expand(state: State, last_tolerance: float) -> tuple[State, float] | None:
            # The walk's conditions hold only at an optimum. A screen may as well run before the first solve.
            if state.support.all() or (self._lattice and last_tolerance == np.inf):
                return None
            larger = self._larger_support(state, lam)
            return (
                None if larger is None else (State(state.fit, larger), ROUGH_TOLERANCE * (not larger.all()))
            )

        state = state._replace(fit=state.fit._replace(steps=0))
        # Solving would be slowest just here, where the first group is about to enter.
        if lam >= self._largest_lam:
            return state
        return solve_on_working_sets(
            state, expand, lambda state, tolerance: self._solve(state, lam, tolerance), self.tolerance
        )

    def _solve(self, state: State, lam: float, tolerance: float) -> State:
        if not state.support.any():
            return state
        subproblem = state.subproblem or Subproblem(
            self.data, self.groups, self._pruned, state.support, self.method
        )
        with jax.enable_x64(True):
            return State(
                subproblem.solve(state.fit, lam, tolerance, self.max_steps), state.support, subproblem
            )

    def _larger_support(self, state: State, lam: float) -> Support | None:
        """The next working set, or None if the gradient shows that the other coefficients are zero."""
        fit, everything = state.fit, np.ones_like(state.support)
        threshold = self.method.plain_lam(self._pruned.norms(fit.coef).sum(), lam) * (1 + self.tolerance)
        if self._lattice:
            larger = self._lattice.step(state.support, fit.gradient, float(threshold))
            most = max(_FEW_COLUMNS, _DENSE * len(everything))
        else:
            larger = _screen(self.groups, state, threshold) if self._screens else everything
            most = _NEARLY_ALL * len(everything)
        return everything if larger is not None and larger.sum() > most else larger


def _screen(groups: Groups, state: State, threshold: float) -> Support | None:
    """The working set with the disjoint groups whose gradients are steepest, if any exceeds the threshold."""
    scores = np.where(groups.meeting(state.support), -1, disjoint_dual_norms(state.fit.gradient, groups))
    if scores.max() <= threshold:
        return None
    size, sizes, order = state.support.sum(), np.bincount(groups.group), np.argsort(-scores, kind="stable")
    wanted = max(_SPARE * np.count_nonzero(state.fit.coef) - size, _SPARE * sizes[scores > threshold].sum())
    # The set grows by at least a quarter, and at most doubles.
    added = max(min(wanted, size), size // 4, _FIRST_COLUMNS - size)
    chosen = np.zeros(groups.count, bool)
    chosen[order[: max(np.searchsorted(np.cumsum(sizes[order]), added, "right"), 1)]] = True
    return state.support | np.asarray(groups.covered(chosen, len(state.support)))


def intersected_path(problems: Sequence[LinearProblem], lams: Lams) -> LinearPath:
    """Least squares on the columns that every problem keeps. The objectives are the losses, with no gap."""
    paths, data = [problem.path(lams, gaps=False) for problem in problems], problems[0].data
    supports = np.all([path.coefs != 0 for path in paths], axis=0)
    coefs, means = np.zeros(supports.shape), data.weights @ data.X * data.intercept
    used, mean = np.flatnonzero(supports.any(axis=0)), data.null_predictions()[0]
    columns = data.X[:, used].toarray() if is_sparse(data.X) else data.X[:, used]
    # The triangular factor has the same least squares as the rows, and serves every lam.
    centred = np.sqrt(data.weights)[:, None] * np.column_stack([columns - means[used], data.y - mean])
    factor = np.linalg.qr(centred, mode="r")
    lengths = np.linalg.norm(factor, axis=0)
    for coef, support in zip(coefs, supports, strict=True):
        own = np.flatnonzero(support[used])
        coef[support] = np.linalg.lstsq(factor[:, own] / lengths[own], factor[:, -1])[0] / lengths[own]
    intercepts = mean - coefs @ means
    losses = np.array([data.loss(predictions) for predictions in (data.X @ coefs.T + intercepts).T])
    converged = np.all([path.converged for path in paths], axis=0)
    steps = np.sum([path.steps for path in paths], axis=0)
    return LinearPath(lams, coefs, intercepts + data.offset, losses, np.zeros(len(lams)), converged, steps)
