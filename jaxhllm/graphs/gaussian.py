"""Graphs of continuous columns: by separators, and as a Markov model plus sparse leftover covariances."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import comb, inf, log, pi, sqrt
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float

from jaxhllm._util.checks import check_choice, check_count, check_number
from jaxhllm._util.compiling import jit
from jaxhllm._util.messages import warn
from jaxhllm.data.frames import as_frame, is_frame, series_like
from jaxhllm.data.matrices import is_symmetric, read_matrix
from jaxhllm.data.table import TableLike
from jaxhllm.data.variables import listed
from jaxhllm.graphs.independence import Criterion, MomentTests
from jaxhllm.graphs.separation import Among, check_separation, inseparable
from jaxhllm.model.report import ConvergenceWarning
from jaxhllm.penalties.weighted_norm import L1Norm
from jaxhllm.solvers.host import NewtonStep, newton
from jaxhllm.solvers.interface import Scalar, Vector
from jaxhllm.solvers.loop import minimize
from jaxhllm.solvers.quasi_newton import QuasiNewton
from jaxhllm.tuning.choose import Choice, choose

GaussianTest = Literal["information", "covariance"]
Matrix = Float[np.ndarray, "variables variables"]

MAX_COLUMNS = 2000
# The solver's tolerance for each column, and its limit.
_TOLERANCE, _MAX_STEPS = 1e-8, 5000
# Newton's method is the faster for up to this many edges, or for this many a column. Its steps are cubic in them.
_NEWTON_EDGES, _NEWTON_EDGES_A_COLUMN = 1000, 2
# Bounds that are tried, as shares of the largest entry of the graphical lasso's precision.
_BOUND_SHARES = np.linspace(0.95, 0.3, 14)


@dataclass(frozen=True, eq=False, repr=False)
class GaussianGraph:
    """A normal distribution whose covariance is `inverse(precision) - residual`. Both matrices are sparse.

    `gaussian_separators` and `decompose_covariance` return one.
    """

    mean: pd.Series
    """Of each column. It is zero if only a covariance matrix was given."""
    precision: pd.DataFrame
    """The Markov part, in the units of the data."""
    residual: pd.DataFrame
    """The independence part. It is zero except from `decompose_covariance`."""
    converged: bool
    """Whether the precision reached its tolerance."""
    lam: float = 0.0
    """The lasso on the precision."""
    bound: float = inf
    """The largest size that was allowed for its entries off the diagonal."""

    @property
    def covariance(self) -> pd.DataFrame:
        """Of the two parts together."""
        return -self.residual + np.linalg.inv(self.precision)

    @property
    def edges(self) -> list[tuple[Hashable, Hashable]]:
        """The pairs that the Markov part links."""
        return _pairs(self.precision)

    @property
    def residual_edges(self) -> list[tuple[Hashable, Hashable]]:
        """The pairs with covariance that the Markov part does not explain."""
        return _pairs(self.residual)

    def log_prob(self, rows: TableLike) -> Any:
        """Score rows under the distribution.

        Args:
            rows: A table whose columns are matched by name.

        Returns:
            A Series with the log-density of each row.

        >>> gaussian_separators(np.eye(2), observations=100).log_prob([[0.0, 0.0]]).round(3).tolist()
        [-1.838]
        """
        frame = as_frame(rows)
        values = read_matrix(frame, "The table", columns=self.mean.index.tolist())
        root = np.linalg.cholesky(self.covariance)
        scores = np.linalg.solve(root, (values - self.mean.to_numpy()).T)
        constant = np.log(root.diagonal()).sum() + len(root) * log(2 * pi) / 2
        densities = pd.Series(-(scores**2).sum(axis=0) / 2 - constant, frame.index, name="log_prob")
        return series_like(densities, rows) if is_frame(rows) else densities

    def __repr__(self) -> str:
        counts = f"{len(self.edges)} edges and {len(self.residual_edges)} residual edges"
        return f"Gaussian graph of {len(self.mean)} columns with {counts}"


def gaussian_separators(
    table: TableLike,
    *,
    observations: int | None = None,
    test: GaussianTest = "information",
    max_size: int = 2,
    alpha: float = 0.05,
    threshold: float | None = None,
    among: Among = "auto",
) -> GaussianGraph:
    """`separators` for numeric columns, with the most likely precision matrix on the edges that it keeps.

    Args:
        table: Complete rows of numbers, or a covariance matrix.
        observations: For a covariance matrix, the number of rows that it was estimated from.
        test: What a `threshold` bounds: the conditional mutual "information", or the conditional "covariance".
            Without one, both test partial correlations.
        max_size, alpha, threshold, among: As in `separators`.

    Returns:
        The normal distribution.

    >>> chain = [[1.0, 0.6, 0.36], [0.6, 1.0, 0.6], [0.36, 0.6, 1.0]]
    >>> gaussian_separators(chain, observations=500).edges
    [(0, 1), (1, 2)]
    """
    check_choice("test", test, GaussianTest)
    check_separation(max_size, alpha, threshold, among)
    moments = _Moments.read(table, observations)
    count = len(moments.mean)
    together = np.full((count, count), float(moments.observations))
    criterion = Criterion(test, alpha / max(comb(count, 2), 1), threshold, together)
    edges, _ = inseparable(MomentTests(moments.correlations, np.ones(count, int), criterion), max_size, among)
    free, zeros = np.eye(count, dtype=bool), np.zeros((count, count))
    for a, b in edges:
        free[a, b] = free[b, a] = True
    if len(edges) <= max(_NEWTON_EDGES, _NEWTON_EDGES_A_COLUMN * count):
        precision, converged = _solve_by_newton(moments.correlations, free)
    else:
        precision, converged = _solve(moments.correlations, zeros, np.where(free, inf, 0), np.eye(count))
    return moments.graph(precision, zeros, converged)


def decompose_covariance(
    table: TableLike,
    *,
    observations: int | None = None,
    lam: float | None = None,
    bound: float | None = None,
    standardize: bool = True,
) -> GaussianGraph:
    """Split a covariance into a sparse Markov model and sparse leftovers (Janzamin and Anandkumar, 2014).

    The precision J minimises `trace(S J) - log det J + lam * sum |J_ij|` with every `|J_ij| <= bound`, off the
    diagonal. What the bound holds back is the residual.

    Args:
        table, observations: As in `gaussian_separators`.
        lam: By default `2 sqrt(log(columns) / rows)`.
        bound: By default it is chosen by BIC. `math.inf` gives the graphical lasso.
        standardize: Whether `lam` and `bound` apply to columns of unit variance, or in the data's units.

    Returns:
        The normal distribution, with both parts.

    >>> graph = decompose_covariance([[1.0, 0.6], [0.6, 1.0]], observations=500, lam=0, bound=0.5)
    >>> graph.precision.loc[0, 1].item(), graph.residual_edges
    (-0.5, [(0, 1)])
    """
    moments = _Moments.read(table, observations)
    count, correlations = len(moments.mean), moments.correlations
    units = np.ones((count, count)) if standardize else moments.scales
    if lam is None:
        lam = 2 * sqrt(log(count) / moments.observations) * float(units.diagonal().mean())
    lams = check_number("lam", lam) / units

    def split(last: tuple, bound: float) -> tuple[tuple[Matrix, Matrix, bool], float]:
        precision, converged = _solve(correlations, lams, bound * units, start=last[0])
        at_bound = (np.abs(precision) >= bound * units) & ~np.eye(count, dtype=bool)
        multipliers = np.linalg.inv(precision) - correlations - lams * np.sign(precision)
        residual = np.where(at_bound & (np.abs(multipliers) > count * _TOLERANCE), multipliers, 0.0)
        residual = (residual + residual.T) / 2
        return (precision, residual, converged), moments.bic(precision, residual)

    first = inf if bound in (None, inf) else check_number("bound", bound, positive=True)
    choice: Choice[Any] = choose(split, (np.eye(count),), [first])
    if bound is None and (largest := np.abs(np.triu(choice.state[0] / units, 1)).max()):
        choice = choice.continued(split, _BOUND_SHARES * largest)
    if min(choice.scores) == inf:
        raise ValueError(
            f"With bound={bound!r} the two parts add up to no covariance matrix. Raise the bound."
        )
    return moments.graph(*choice.best_state, lam=float(lam), bound=float(choice.best))


@dataclass(frozen=True, eq=False)
class _Moments:
    mean: pd.Series
    correlations: Matrix
    scales: Matrix
    """The products of the standard deviations."""
    observations: int

    @classmethod
    def read(cls, table: TableLike, observations: int | None) -> Self:
        frame = as_frame(table)
        if not 1 <= frame.shape[1] <= MAX_COLUMNS or frame.empty:
            raise ValueError(f"The table has shape {frame.shape}. Pass rows of 1 to {MAX_COLUMNS:,} columns.")
        values = read_matrix(frame, "The table")
        symmetric = is_symmetric(values)
        if observations is None:
            if symmetric and len(values) > 1:
                raise ValueError(
                    "The table seems to be a covariance matrix. Pass observations=, its number of rows."
                )
            mean, observations = values.mean(axis=0), len(values)
            covariance = np.atleast_2d(np.cov(values.T, bias=True)) * (np.ptp(values, axis=0) > 0)
        else:
            check_count("observations", observations, least=2)
            if not symmetric:
                raise ValueError(
                    "With observations=, the table must be a symmetric matrix. Leave it out for rows."
                )
            mean, covariance = np.zeros(len(values)), (values + values.T) / 2
        if len(constant := frame.columns[covariance.diagonal() <= 0]):
            raise ValueError(f"Column(s) {listed(constant)} do not vary, so they have no density. Drop them.")
        scales = np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
        if symmetric and np.linalg.eigvalsh(covariance / scales)[0] < -1e-11:
            raise ValueError(
                "The matrix has a negative eigenvalue, so it is no covariance. Pass the rows instead."
            )
        return cls(pd.Series(mean, frame.columns), covariance / scales, scales, observations)

    def bic(self, precision: Matrix, residual: Matrix) -> float:
        """Infinite if the parts add up to no covariance. An entry at the bound and its residual count as one."""
        values, vectors = np.linalg.eigh(np.linalg.inv(precision) - residual)
        if values[0] <= 0:
            return inf
        deviance = np.sum(np.log(values) + np.sum(vectors * (self.correlations @ vectors), axis=0) / values)
        return self.observations * deviance + log(self.observations) * np.count_nonzero(np.triu(precision))

    def graph(self, precision: Matrix, residual: Matrix, converged: bool, **settings: float) -> GaussianGraph:
        if not converged:
            warn(
                "The precision matrix did not converge, and may have no optimum. Drop a column that others "
                "determine, or use decompose_covariance with a larger lam.",
                ConvergenceWarning,
            )
        names = self.mean.index
        markov, leftover = (
            pd.DataFrame(part, names, names) for part in (precision / self.scales, residual * self.scales)
        )
        return GaussianGraph(self.mean, markov, leftover, converged, **settings)


def _solve_by_newton(
    correlations: Matrix, free: Bool[np.ndarray, "variables variables"]
) -> tuple[Matrix, bool]:
    """The most likely precision with only these entries. Strong correlations do not slow Newton's method."""
    a, b = np.nonzero(np.triu(free))

    def matrix(entries: np.ndarray) -> Matrix:
        upper = np.zeros(free.shape)
        upper[a, b] = entries
        return upper + upper.T

    def objective(entries: np.ndarray) -> float:
        try:
            root = np.linalg.cholesky(matrix(entries))
        except np.linalg.LinAlgError:
            return inf
        return correlations[a, b] @ entries - np.log(root.diagonal()).sum()

    def propose(entries: np.ndarray, _: float) -> NewtonStep:
        try:
            covariance = np.linalg.inv(matrix(entries))
            gradient, left, right = (correlations - covariance)[a, b], covariance[a], covariance[b]
            step = -np.linalg.solve(left[:, a] * right[:, b] + left[:, b] * right[:, a], gradient)
        except np.linalg.LinAlgError:
            return NewtonStep(0.0, "stuck")
        return NewtonStep(step, "converged" if abs(gradient @ step) < _TOLERANCE else None)

    found = newton(objective, propose, (a == b) / 2)
    return matrix(found.x), found.converged


class _BoundedLasso(L1Norm):
    bounds: Float[Array, " size"]

    def prox(self, x: Vector, step: Scalar, memory: None) -> tuple[Vector, None, Scalar]:
        shrunk, _, error = super().prox(x, step, memory)
        return jnp.clip(shrunk, -self.bounds, self.bounds), None, error


def _solve(correlations: Matrix, lams: Matrix, bounds: Matrix, start: Matrix) -> tuple[Matrix, bool]:
    """The precision matrix under these lams and bounds on its entries, and whether it converged."""
    diagonal = np.eye(len(start), dtype=bool)
    bounds = np.where(diagonal, inf, bounds)
    start = np.clip(start, -bounds, bounds)
    start = start if np.linalg.eigvalsh(start)[0] > 1e-6 else np.eye(len(start))
    with jax.enable_x64(True):
        penalty = _BoundedLasso(*jax.device_put((np.where(diagonal, 0, lams).ravel(), bounds.ravel())))
        precision, converged = jax.device_get(_most_likely(correlations, penalty, start))
    return (precision + precision.T) / 2, bool(converged)


@jit
def _most_likely(correlations: Any, penalty: _BoundedLasso, start: Any) -> tuple[Array, Bool[Array, ""]]:
    def smooth(x: Vector) -> tuple[Scalar, Vector]:
        # A matrix that is not positive definite gives NaN, from which the solver steps back.
        root = jnp.linalg.cholesky(x.reshape(start.shape))
        gradient = correlations - jax.scipy.linalg.cho_solve((root, True), jnp.eye(len(root)))
        value = jnp.sum(correlations.ravel() * x) - 2 * jnp.sum(jnp.log(jnp.diagonal(root)))
        return value, ((gradient + gradient.T) / 2).ravel()

    tolerance = _TOLERANCE * len(start)
    found = minimize(
        smooth, penalty, start.ravel(), solver=QuasiNewton(), tolerance=tolerance, max_steps=_MAX_STEPS
    )
    return found.x.reshape(start.shape), found.converged


def _pairs(matrix: pd.DataFrame) -> list[tuple[Hashable, Hashable]]:
    names = matrix.columns.tolist()
    return [(names[a], names[b]) for a, b in np.argwhere(np.triu(matrix, 1))]
