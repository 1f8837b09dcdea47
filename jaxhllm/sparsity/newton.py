"""Proximal Newton steps for a linear model on a working set of columns.

Each step minimises a quadratic model of the loss plus the penalty. NumPy or SciPy builds the model, reading
the data once or twice. A compiled solver minimises it from its Hessian alone, so the compiled program does
not depend on the number of rows.
"""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import AnyArray, dot, pad
from jaxhllm._util.compiling import jit
from jaxhllm.data.matrices import Matrix, is_sparse
from jaxhllm.penalties.groups import Groups
from jaxhllm.solvers.host import NewtonStep, newton
from jaxhllm.solvers.interface import Scalar, Vector
from jaxhllm.sparsity.losses import DeviceMatrix, SparseMatrix, times
from jaxhllm.sparsity.penalized import Method, minimize_penalized
from jaxhllm.sparsity.regression import PerRow, Regression
from jaxhllm.sparsity.working_set import Support, capacity, restrict, restrict_and_pad

type PerColumn = Float[np.ndarray, " columns"]

# Where classes nearly separate, a logistic model may have no minimum, so its solver gets only this many steps.
_STEPS_PER_MODEL = 1000
# The first logistic model is minimised to this tolerance, and later ones to this share of the optimality reached.
_FIRST_TOLERANCE, _FORCING = 1e-4, 0.02
# The Hessian is kept until its error in the gradient exceeds this share of the optimality before the step.
_STALE = 0.2
# A Hessian is always formed up to the first size, and never past the second.
_ALWAYS_FORMED, _MOST_FORMED = 256, 4096
# A product with a sparse entry costs about as much as this many dense ones.
_SPARSE_COST = 8
# A large logistic Hessian only guides the steps, so it is formed in float32. This ridge keeps it positive.
_FLOAT32_RIDGE = 1e-6


class Fit(NamedTuple):
    """Coefficients, with the predictions and the loss's gradient that they give."""

    coef: PerColumn
    intercept: float
    predictions: PerRow
    gradient: PerColumn
    converged: bool = True
    steps: int = 0


class _ImplicitHessian(eqx.Module):
    """A Hessian that is cheaper to apply through the columns than to form."""

    columns: DeviceMatrix
    means: Float[AnyArray, " capacity"]
    curvatures: Float[AnyArray, " rows"]
    scales: Float[AnyArray, " capacity"]

    def __call__(self, x: Vector) -> Vector:
        def predict(x: Vector) -> Array:
            return times(self.columns, self.scales * x) - jnp.sum(self.means * self.scales * x)

        changes, transposed = jax.vjp(predict, x)
        return transposed(self.curvatures * changes)[0]


class _Curvature(NamedTuple):
    """The Hessian in the coefficients when the intercept is kept optimal, scaled to a unit diagonal."""

    hessian: _ImplicitHessian | Float[Array, "capacity capacity"]
    groups: Groups
    """They act on the scaled coefficients."""
    scales: PerColumn
    means: PerColumn
    """Of the columns, with each row weighed by its curvature."""
    in_intercept: float


class Subproblem:
    """The problem on the columns in `support`, with the other coefficients at zero.

    It works on standardised columns, and keeps its last Hessian for later solves.
    """

    def __init__(
        self, data: Regression, groups: Groups, pruned: Groups, support: Support, method: Method
    ) -> None:
        """`pruned` are the `groups` without their negligible weights."""
        self.data, self.method, self.indices = data, method, np.flatnonzero(support)
        self.length = capacity(len(self.indices), len(support))
        self.groups = restrict(groups, support)
        self.padded_groups = restrict_and_pad(pruned, support, self.length)
        self.columns, self.centres, self.spreads = _standardized(data, self.indices)
        # Tolerances are relative to this, which for the squared loss is the standard deviation of y.
        self.unit = np.sqrt(2 * data.loss(data.null_predictions())) or 1.0
        self.curvature: _Curvature | None = None

    def solve(self, start: Fit, lam: float, tolerance: float, max_steps: int) -> Fit:
        """The optimum within the support. Its steps are added to those of `start`."""
        data, indices, coef = self.data, self.indices, start.coef[self.indices]
        search = _Search(self, start, lam, tolerance, max_steps)
        first = np.hstack([coef * self.spreads, start.intercept + self.centres @ coef, start.predictions])
        point, converged, _ = newton(search.objective, search.propose, first)
        scaled, intercept, predictions = search.split(point)
        if not converged:
            search.differentiate(predictions)
        coef = np.zeros(len(start.coef))
        gradient = coef.copy() if len(indices) == len(coef) else data.gradient(search.slopes)
        coef[indices], gradient[indices] = scaled / self.spreads, search.gradient * self.spreads
        intercept -= self.centres @ coef[indices]
        return Fit(coef, float(intercept), predictions, gradient, converged, start.steps + search.steps)

    def curvature_at(self, predictions: PerRow) -> _Curvature:
        data, columns, length = self.data, self.columns, self.length
        curvatures = data.curvatures(predictions)
        total, sparse = curvatures.sum(), is_sparse(columns)
        means = curvatures @ columns / total * data.intercept
        implicit_cost = 2 * (_SPARSE_COST * columns.nnz if sparse else len(curvatures) * length)
        if length <= _ALWAYS_FORMED or (length <= _MOST_FORMED and length**2 <= implicit_cost):
            rough = data.logistic and not sparse and length > _ALWAYS_FORMED
            matrix = _gram(columns, curvatures, np.float32 if rough else float) - total * np.outer(
                means, means
            )
            scales = _unit_scales(matrix.diagonal(), total)
            hessian = np.zeros((length, length))
            hessian[: len(scales), : len(scales)] = matrix * np.outer(scales, scales)
            hessian[np.diag_indices(length)] += _FLOAT32_RIDGE * rough
        else:
            scales = _unit_scales(_squares(columns, curvatures) - total * means**2, total)
            if sparse:
                padded = SparseMatrix.of(columns, entries=capacity(columns.nnz, data.X.nnz), columns=length)
            else:
                padded = np.pad(columns, ((0, 0), (0, length - len(scales))))
            hessian = _ImplicitHessian(padded, pad(means, length), curvatures, pad(scales, length))
        groups = self.padded_groups.scaled(pad(scales / self.spreads, length))
        return _Curvature(jax.device_put(hessian), jax.device_put(groups), scales, means, total)


class _Search:
    """The two functions that `newton` asks for, and what each step leaves for the next.

    A point holds the coefficients, the intercept and the predictions, so that the line search reads no data.
    """

    def __init__(self, problem: Subproblem, start: Fit, lam: float, tolerance: float, max_steps: int) -> None:
        self.problem, self.lam, self.tolerance, self.max_steps = problem, lam, tolerance, max_steps
        self.slopes = problem.data.slopes(start.predictions)
        self.gradient = start.gradient[problem.indices] / problem.spreads
        self.model_tolerance = max(_FIRST_TOLERANCE * problem.data.logistic, tolerance / 2)
        self.optimality, self.steps = np.inf, 0

    def split(self, point: np.ndarray) -> tuple[PerColumn, float, PerRow]:
        size = len(self.gradient)
        return point[:size], point[size], point[size + 1 :]

    def differentiate(self, predictions: PerRow) -> None:
        self.slopes = self.problem.data.slopes(predictions)
        self.gradient = self.slopes @ self.problem.columns

    def objective(self, point: np.ndarray) -> float:
        problem, (coef, _, predictions) = self.problem, self.split(point)
        norm = problem.groups.norms(coef / problem.spreads).sum()
        return problem.data.loss(predictions) + float(problem.method.penalty(norm, self.lam))

    def propose(self, point: np.ndarray, last_length: float) -> NewtonStep:
        problem, data, (coef, _, predictions) = self.problem, self.problem.data, self.split(point)
        if self.steps:
            self.differentiate(predictions)
            self._judge_last_step(whole=last_length == 1)
            if self.optimality <= self.tolerance:
                return NewtonStep(0.0, "converged")
            # The squared loss is its own model, so another step would fall short in the same way.
            fell_short = self.model_optimality > self.model_tolerance and not data.logistic
            if fell_short or self.steps >= self.max_steps:
                return NewtonStep(0.0, "stuck")
            self.model_tolerance = max(
                min(self.model_tolerance, _FORCING * self.optimality), self.tolerance / 2
            )
        self.curvature = problem.curvature = problem.curvature or problem.curvature_at(predictions)
        move = self._model_minimiser(coef) - coef
        shift = (
            -(self.slopes.sum() / self.curvature.in_intercept + self.curvature.means @ move) * data.intercept
        )
        direction = np.hstack([move, shift, problem.columns @ move + shift])
        return NewtonStep(direction, slack=self.model_tolerance**2 if data.logistic else np.inf)

    def _judge_last_step(self, *, whole: bool) -> None:
        """The model's minimiser is as optimal for the loss itself, but for the model's errors in the gradient."""
        problem = self.problem
        error = np.linalg.norm(self._scaled_gradient() - self.model_gradient)
        intercept_error = abs(self.slopes.sum()) / np.sqrt(self.curvature.in_intercept) / problem.unit
        if problem.data.logistic and (not whole or error > _STALE * self.optimality):
            problem.curvature = None
        total = self.model_optimality + error + intercept_error * problem.data.intercept
        self.optimality = float(total) if whole else np.inf

    def _scaled_gradient(self) -> PerColumn:
        """The gradient in the model's coordinates."""
        curvature = self.curvature
        return (self.gradient - curvature.means * self.slopes.sum()) * curvature.scales / self.problem.unit

    def _model_minimiser(self, coef: PerColumn) -> PerColumn:
        problem, units = self.problem, self.curvature.scales * self.problem.unit
        allowed = min(self.max_steps - self.steps, _STEPS_PER_MODEL if problem.data.logistic else 2**30)
        found = _minimize_model(
            self.curvature.hessian,
            self.curvature.groups,
            pad(coef / np.where(units > 0, units, np.inf), problem.length),
            pad(self._scaled_gradient(), problem.length),
            np.float64(self.lam if problem.method.squared else self.lam / problem.unit),
            np.float64(self.model_tolerance),
            np.int32(allowed),
            method=problem.method,
        )
        x, gradient, optimality, steps = map(np.asarray, found)
        self.model_gradient, self.model_optimality = gradient[: len(coef)], float(optimality)
        self.steps += int(steps)
        # Making the zeros exact must not cost the tolerance.
        return np.asarray(problem.groups.snapped(x[: len(coef)], self.model_tolerance / 20)) * units


@partial(jit, static_argnames="method")
def _minimize_model(
    hessian: _ImplicitHessian | Float[Array, "capacity capacity"],
    groups: Groups,
    centre: Vector,
    gradient: Vector,
    lam: Scalar,
    tolerance: Scalar,
    max_steps: Int[Array, ""],
    *,
    method: Method,
) -> tuple[Vector, Vector, Scalar, Int[Array, ""]]:
    """The minimiser, the model's gradient there, the optimality reached and the steps taken."""

    def model(x: Vector) -> tuple[Scalar, Vector]:
        move = x - centre
        change = hessian(move) if isinstance(hessian, _ImplicitHessian) else dot(hessian, move)
        return jnp.sum(move * (gradient + change / 2)), gradient + change

    found = minimize_penalized(model, groups, lam, centre, method, tolerance, max_steps)
    return found.x, model(found.x)[1], found.optimality, found.steps


def _standardized(
    data: Regression, indices: Int[np.ndarray, " columns"]
) -> tuple[Matrix, PerColumn, PerColumn]:
    """These columns with a mean square of one, their centres and their spreads. Mostly zero ones stay sparse."""
    sparse = is_sparse(data.X)
    # `take` is the quicker way through a row-major table, but would copy any other one whole.
    columns: Any = data.X[:, indices] if sparse or not data.X.flags.c_contiguous else data.X.take(indices, 1)
    centres = data.weights @ columns * data.intercept
    if sparse:
        from scipy.sparse import csc_array

        centres *= np.diff(data.X.indptr)[indices] > len(data.y) / 2
        columns = (columns - csc_array(np.ones((len(data.y), 1))) @ csc_array(centres[None])).tocsc()
    else:
        columns -= centres
    spreads = np.sqrt(_squares(columns, data.weights))
    # What centring leaves of a constant column is rounding error.
    varies = spreads > 1e-13 * np.abs(centres)
    spreads = np.where(varies, spreads, 1.0)
    # Dense columns are scaled in place, as they may fill most of the memory.
    factors = varies / spreads
    return (
        (columns * factors).tocsc() if sparse else np.multiply(columns, factors, out=columns),
        centres,
        spreads,
    )


def _unit_scales(diagonal: PerColumn, total: float) -> PerColumn:
    """The inverse roots of a Hessian's diagonal. A constant column gets zero, which holds its coefficient at zero."""
    return np.where(diagonal > 1e-12 * total, np.maximum(diagonal, 1e-4 * total), np.inf) ** -0.5


def _squares(columns: Matrix, weights: PerRow) -> PerColumn:
    return weights @ columns**2 if is_sparse(columns) else np.einsum("i,ij,ij->j", weights, columns, columns)


def _gram(columns: Matrix, weights: PerRow, dtype: type) -> Float[np.ndarray, "columns columns"]:
    roots = np.sqrt(weights)[:, None]
    if is_sparse(columns):
        weighted = (columns * roots).tocsr()
        return (weighted.T @ weighted).toarray()
    weighted = np.multiply(columns, roots, out=np.empty(columns.shape, dtype), casting="same_kind")
    return weighted.T @ weighted
