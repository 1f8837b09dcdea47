"""One column's multinomial regression on the others, refitted without the penalty to test a model's terms.

`term_tests` builds a `Regression` for each column, minimises it, and keeps the result as a `ColumnFit`.

A *small* regression is solved to convergence in float64. A *large* one is solved in float32, and only as
accurately as a test needs. The *gain* of a Newton step is the fall in deviance that the quadratic
approximation predicts for it. The *rise* is how much larger the deviance is without a term than with it,
which is the term's likelihood-ratio statistic.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import chunks
from jaxhllm.factors.terms import Term
from jaxhllm.solvers.host import NewtonStep, newton

type Vector = Float[np.ndarray, " parameters"]
type Matrix = Float[np.ndarray, "parameters parameters"]
# The indices of one term's parameters in a `Vector`.
type Places = Int[np.ndarray, " df"]

# A regression is small if its Hessian takes at most this many multiplications: rows times parameters squared.
_MOST_SMALL_COST = 2**21
# Newton's method stops at a gain below these, or after this many steps.
_SMALL_FIT_TOLERANCE, _LARGE_FIT_TOLERANCE = 1e-6, 0.2
_SMALL_FIT_STEPS, _LARGE_FIT_STEPS = 30, 20
# A large fit without a term also stops at a gain below this share of the rise.
_RISE_TOLERANCE = 0.03
# It stops, too, once the rise per degree of freedom is below this. Noise alone gives about one, and further
# steps could only lower it.
_NEGLIGIBLE_RISE = 0.3
# A large fit reuses its Hessian while each gain is below this share of the one before,
_FAST_GAIN_RATIO = 0.25
# or below this, which means that the minimum is near.
_MINOR_GAIN = 2.0
# A Hessian is out of date once the deviance has fallen by this much per observation since it was formed.
_STALE_FALL = 0.01
# The ridge per observation that keeps the Hessian positive definite in spite of rounding errors.
_FLOAT64_DAMPING, _FLOAT32_DAMPING = 1e-9, 2e-6
# A large fit has at least this ridge in all, or it would spend its steps on probabilities that tend to zero.
_LEAST_DAMPING = 0.5
# A large fit is not repeated without a term if the rise is already within this share of Wald's statistic.
_WALD_TOLERANCE = 0.05


@dataclass(frozen=True, eq=False)
class Regression:
    """A multinomial regression with the logits `offsets + intercepts + functions @ slopes @ predictors`.

    A parameter vector holds an intercept for each level, and then the `width` by `predictors` matrix of
    slopes, row by row. The parameters are changes to the penalised model, so zeros stand for that model.
    """

    codes: Int[np.ndarray, " rows"]
    """The response: the column's level in each row."""
    counts: Float[np.ndarray, " rows"]
    offsets: Float[np.ndarray, "levels rows"]
    """The logits under the penalised model."""
    functions: Float[np.ndarray, "levels width"]
    """The contrasts of the response's levels."""
    predictors: Float[np.ndarray, "predictors rows"]
    """For each term, the products of the contrasts of its other columns."""

    @staticmethod
    def dtype_for(rows: int, parameters: int) -> type[np.floating]:
        """The dtype to build `predictors` in, which also marks the regression as small or large."""
        # With 30 added, a long table counts as large even if it has very few parameters.
        return np.float64 if rows * (parameters + 30) ** 2 <= _MOST_SMALL_COST else np.float32

    @property
    def small(self) -> bool:
        return self.predictors.dtype == np.float64

    @property
    def size(self) -> int:
        """The number of parameters."""
        return len(self.functions) + self.functions.shape[1] * len(self.predictors)

    @cached_property
    def damping(self) -> float:
        """The strength of the ridge: `minimise` adds this times `parameters @ parameters` to the deviance."""
        ridge = (_FLOAT64_DAMPING if self.small else _FLOAT32_DAMPING) * float(self.counts.sum())
        return ridge if self.small else max(ridge, _LEAST_DAMPING)

    @cached_property
    def _observed_cells(self) -> Int[np.ndarray, " rows"]:
        """Each row's observed level, as a flat index into an array of levels by rows."""
        return self.codes * np.intp(len(self.codes)) + np.arange(len(self.codes))

    def evaluate(self, parameters: Vector) -> tuple[float, Float[np.ndarray, "levels rows"]]:
        """The deviance, and each level's probability in each row."""
        intercepts, slopes = np.split(parameters.astype(self.predictors.dtype), [len(self.functions)])
        by_contrast = slopes.reshape(self.functions.shape[1], len(self.predictors)) @ self.predictors
        logits = np.dot(self.functions, by_contrast) + self.offsets
        logits += intercepts[:, None]
        logits -= logits.max(axis=0)
        observed = logits.take(self._observed_cells)
        # The floor of exp(-25) keeps products of probabilities clear of subnormal floats, which are slow.
        probabilities = np.exp(np.maximum(logits, -25, out=logits), out=logits)
        totals = probabilities.sum(axis=0)
        probabilities /= totals
        return 2 * float(self.counts @ (np.log(totals) - observed).astype(float)), probabilities

    def score(self, probabilities: Float[np.ndarray, "levels rows"]) -> Vector:
        """The gradient of the log-likelihood, at the point where `evaluate` gave these probabilities."""
        residuals = -probabilities
        residuals.ravel()[self._observed_cells] += 1
        residuals *= self.counts.astype(residuals.dtype)
        slopes = self.functions.T @ residuals @ self.predictors.T
        return np.append(residuals.sum(axis=1, dtype=float), slopes)

    def information(self, probabilities: Float[np.ndarray, "levels rows"]) -> Matrix:
        """Fisher's information, which is the Hessian of half the deviance, plus the ridge."""
        (levels, width), predictor_count = self.functions.shape, len(self.predictors)
        matrix = np.zeros((self.size, self.size))
        # Each row adds the covariance of two contrasts under its probabilities, times two of its predictors.
        # Only the blocks on and above the diagonal are summed, and then mirrored.
        for rows in chunks(len(self.codes), 8 * width * max(predictor_count, levels)):
            shares, predictors = probabilities[:, rows], self.predictors[:, rows]
            expected = shares * self.counts[rows].astype(shares.dtype)
            centred = self.functions.T[:, :, None] - (self.functions.T @ shares)[:, None]
            matrix[:levels, :levels] += np.diag(expected.sum(axis=1)) - expected @ shares.T
            for function in range(width if predictor_count else 0):
                first = levels + function * predictor_count
                weighted = centred[function] * expected
                covariances = self.functions.T[function:] @ weighted
                products = (covariances[:, None] * predictors).reshape(-1, shares.shape[1])
                matrix[:levels, first : first + predictor_count] += weighted @ predictors.T
                matrix[first : first + predictor_count, first:] += predictors @ products.T
        matrix = np.triu(matrix) + np.triu(matrix, 1).T
        # Adding one number to all intercepts changes no probability, which would leave the matrix singular.
        # Curvature in that direction mends this, and does not affect the slopes.
        matrix[:levels, :levels] += self.counts.sum() / levels**2
        return matrix + self.damping * np.eye(self.size)

    def minimise(self, start: Vector, full: Minimum | None = None, fixed: Places | None = None) -> Minimum:
        """Minimise the deviance by Newton's method. A large fit reuses a Hessian while it converges quickly.

        To fit without a term, pass the `full` fit and the term's places as `fixed`. Those parameters keep
        their values in `start`. A large fit then begins with the full fit's Hessian, and stops as soon as the
        rise is known well enough.
        """
        inverse, deviance_at_hessian = full and full.covariance, np.inf
        deviance, probabilities, last_gain = np.inf, self.offsets, np.inf

        def objective(parameters: Vector) -> float:
            # `newton` calls `propose` at the point that it evaluated last, so these are kept for that call.
            nonlocal deviance, probabilities
            deviance, probabilities = self.evaluate(parameters)
            return deviance + self.damping * parameters @ parameters

        def step(inverse: Matrix, score: Vector) -> Vector:
            """The Newton step that leaves the fixed parameters where they are."""
            direction = inverse @ score
            return direction if fixed is None else direction - _joint_change(inverse, fixed, direction[fixed])

        def propose(parameters: Vector, length: float) -> NewtonStep:
            """`length` is the share of the last step that the line search took: zero if it failed."""
            nonlocal inverse, deviance_at_hessian, last_gain, deviance
            score = self.score(probabilities) - self.damping * parameters
            gain = np.inf if inverse is None or self.small else score @ step(inverse, score)
            rise = deviance - full.deviance if full else 0.0
            if fixed is not None and not self.small and rise < _NEGLIGIBLE_RISE * len(fixed):
                return NewtonStep(0.0, "converged")
            # A gain below a tenth of the rise changes the test too little to be worth a new Hessian.
            slow = length < 1 or gain >= max(_FAST_GAIN_RATIO * last_gain, _MINOR_GAIN, rise / 10)
            # The last Hessian gives the covariance, so it must be that of a fit near the minimum.
            stale = (
                full is None
                and gain < _MINOR_GAIN
                and deviance_at_hessian - deviance > _STALE_FALL * self.counts.sum()
            )
            if inverse is None or self.small or slow or stale:
                inverse, deviance_at_hessian = np.linalg.inv(self.information(probabilities)), deviance
            direction = step(inverse, score)
            last_gain = score @ direction
            enough = _SMALL_FIT_TOLERANCE if self.small else max(_LARGE_FIT_TOLERANCE, _RISE_TOLERANCE * rise)
            if last_gain < enough or not length:
                # The last step is not evaluated, so its gain is taken off the deviance here. After a failed
                # line search no step is taken.
                deviance -= last_gain * bool(length)
                return NewtonStep(direction * bool(length), "converged")
            # Rounding in float32 must not fail the line search.
            return NewtonStep(direction, slack=0 if self.small else 1e-7)

        max_steps = _SMALL_FIT_STEPS if self.small else _LARGE_FIT_STEPS
        found = newton(objective, propose, start, max_steps=max_steps)
        assert inverse is not None
        return Minimum(found.x, inverse, deviance)


class Minimum(NamedTuple):
    parameters: Vector
    covariance: Matrix
    """The inverse of the last information matrix that was formed."""
    deviance: float


@dataclass(frozen=True, eq=False)
class ColumnFit:
    """The estimates of a column's terms and their covariance, which suffice to drop terms with no refit."""

    places: Mapping[Term, Places]
    estimates: Vector
    """The terms' whole weights, whereas `Minimum.parameters` are changes to the penalised model's."""
    covariance: Matrix
    deviance: float
    corrections: dict[Term, float]
    """The `correction` of each term for which Wald's statistic alone is not trusted."""

    def precision(self, term: Term) -> Float[np.ndarray, "df df"]:
        """The inverse of the covariance of the term's estimates."""
        places = self.places[term]
        return np.linalg.inv(self.covariance[places[:, None], places])

    def wald(self, term: Term) -> float:
        """Wald's statistic for the hypothesis that all of the term's weights are zero."""
        estimate = self.estimates[self.places[term]]
        return float(estimate @ self.precision(term) @ estimate)

    def correction(self, term: Term, regression: Regression, minimum: Minimum) -> float:
        """The term's likelihood-ratio statistic minus Wald's, which fails where cells are nearly empty."""
        places, wald = self.places[term], self.wald(term)
        # Under the quadratic approximation, this is the best fit in which the term's weights are zero.
        projected = minimum.parameters - _joint_change(self.covariance, places, self.estimates[places])
        deviance = regression.evaluate(projected)[0]
        allowed_gap = _WALD_TOLERANCE * wald + _LARGE_FIT_TOLERANCE
        if regression.small or abs(deviance - self.deviance - wald) > allowed_gap:
            # Where the approximation is poor, removing the term and changing nothing else may start closer.
            zeroed = minimum.parameters.copy()
            zeroed[places] = projected[places]
            start = projected if deviance <= regression.evaluate(zeroed)[0] else zeroed
            deviance = regression.minimise(start, minimum, places).deviance
        return max(deviance - self.deviance, 0.0) - wald

    def without(self, term: Term) -> Self:
        """The fit with the term dropped, by conditioning the normal estimates on its weights being zero.

        No rows are read, so `deviance` and `corrections` stay those of the fit that had the term.
        """
        places = self.places[term]
        coefficients = self.covariance[:, places] @ self.precision(term)
        estimates = self.estimates - coefficients @ self.estimates[places]
        covariance = self.covariance - coefficients @ self.covariance[places]
        return type(self)(self.places, estimates, covariance, self.deviance, self.corrections)


def _joint_change(covariance: Matrix, places: Places, change: Float[np.ndarray, " df"]) -> Vector:
    """To first order, how all parameters move when those at `places` change and the rest are refitted."""
    return covariance[:, places] @ np.linalg.solve(covariance[places[:, None], places], change)
