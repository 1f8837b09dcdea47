"""One column's multinomial regression on its terms, refitted without a penalty from where a model left it."""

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
type Places = Int[np.ndarray, " df"]

# A regression is small if its rows times the square of its parameters is below this. It is then solved exactly.
_SMALL = 2**21
# Newton's method ends when a step promises to take less than this off the deviance: in a small and a large fit.
_EXACT_GAIN, _ROUGH_GAIN = 1e-6, 0.2
# Without a term, a large fit also ends when it promises this share of the rise in deviance, or once the rise is
# below this much for each degree of freedom.
_ROUGH_SHARE, _NO_EVIDENCE = 0.03, 0.3
# A large fit keeps its Hessian while each gain is below this share of the last, or below the second figure.
_QUICK_FALL, _MINOR_GAIN = 0.25, 2.0
# A Hessian is out of date once the deviance has fallen by this much for each observation.
_STALE = 0.01
_MOST_STEPS, _MOST_ROUGH_STEPS = 30, 20
# For each observation, the curvature that stands in for rounding errors: in float32 and in float64.
_DAMPING = {True: 1e-9, False: 2e-6}
# A large fit has at least this much, or it would spend its steps on cells that tend to zero.
_LEAST_DAMPING = 0.5
# A deviance is taken without further steps if it is within this share of its quadratic approximation.
_QUADRATIC = 0.05


@dataclass(frozen=True, eq=False)
class Regression:
    """The parameters are changes: to each level's main effect, and then to each function's slopes."""

    codes: Int[np.ndarray, " rows"]
    counts: Float[np.ndarray, " rows"]
    offsets: Float[np.ndarray, "levels rows"]
    functions: Float[np.ndarray, "levels width"]
    predictors: Float[np.ndarray, "predictors rows"]

    @staticmethod
    def dtype_for(rows: int, parameters: int) -> type[np.floating]:
        return np.float64 if rows * (parameters + 30) ** 2 <= _SMALL else np.float32

    @property
    def small(self) -> bool:
        return self.predictors.dtype == np.float64

    @property
    def size(self) -> int:
        return len(self.functions) + self.functions.shape[1] * len(self.predictors)

    @cached_property
    def damping(self) -> float:
        rounding = _DAMPING[self.small] * float(self.counts.sum())
        return rounding if self.small else max(rounding, _LEAST_DAMPING)

    @cached_property
    def _cells(self) -> Int[np.ndarray, " rows"]:
        return self.codes * np.intp(len(self.codes)) + np.arange(len(self.codes))

    def evaluate(self, parameters: Vector) -> tuple[float, Float[np.ndarray, "levels rows"]]:
        """The deviance, and each level's probability in each row."""
        mains, slopes = np.split(parameters.astype(self.predictors.dtype), [len(self.functions)])
        fields = slopes.reshape(self.functions.shape[1], len(self.predictors)) @ self.predictors
        energies = np.dot(self.functions, fields) + self.offsets
        energies += mains[:, None]
        energies -= energies.max(axis=0)
        observed = energies.take(self._cells)
        # Numbers too small to be normal would slow every product down.
        probabilities = np.exp(np.maximum(energies, -25, out=energies), out=energies)
        totals = probabilities.sum(axis=0)
        probabilities /= totals
        return 2 * float(self.counts @ (np.log(totals) - observed).astype(float)), probabilities

    def score(self, probabilities: Float[np.ndarray, "levels rows"]) -> Vector:
        residuals = -probabilities
        residuals.ravel()[self._cells] += 1
        residuals *= self.counts.astype(residuals.dtype)
        slopes = self.functions.T @ residuals @ self.predictors.T
        return np.append(residuals.sum(axis=1, dtype=float), slopes)

    def information(self, probabilities: Float[np.ndarray, "levels rows"]) -> Matrix:
        (levels, width), count = self.functions.shape, len(self.predictors)
        matrix = np.zeros((self.size, self.size))
        for rows in chunks(len(self.codes), 8 * width * max(count, levels)):
            shares, predictors = probabilities[:, rows], self.predictors[:, rows]
            expected = shares * self.counts[rows].astype(shares.dtype)
            centred = self.functions.T[:, :, None] - (self.functions.T @ shares)[:, None]
            matrix[:levels, :levels] += np.diag(expected.sum(axis=1)) - expected @ shares.T
            for function in range(width * bool(count)):
                first = levels + function * count
                weighted = centred[function] * expected
                covariances = self.functions.T[function:] @ weighted
                products = (covariances[:, None] * predictors).reshape(-1, shares.shape[1])
                matrix[:levels, first : first + count] += weighted @ predictors.T
                matrix[first : first + count, first:] += predictors @ products.T
        matrix = np.triu(matrix) + np.triu(matrix, 1).T
        # Adding one number to all main effects changes nothing, so that direction is given a curvature.
        matrix[:levels, :levels] += self.counts.sum() / levels**2
        return matrix + self.damping * np.eye(self.size)

    def minimise(self, start: Vector, full: Minimum | None = None, fixed: Places | None = None) -> Minimum:
        """By Newton's method, in which a large fit keeps a Hessian as long as that serves.

        With some parameters `fixed`, it takes up the Hessian of the `full` fit, and only the rise from that matters.
        """
        inverse, at_hessian = full and full.covariance, np.inf
        deviance, probabilities, last_gain = np.inf, self.offsets, np.inf

        def objective(parameters: Vector) -> float:
            # Newton's method proposes from the point that it evaluated last.
            nonlocal deviance, probabilities
            deviance, probabilities = self.evaluate(parameters)
            return deviance + self.damping * parameters @ parameters

        def step(inverse: Matrix, score: Vector) -> Vector:
            direction = inverse @ score
            return direction if fixed is None else direction - _move(inverse, fixed, direction[fixed])

        def propose(parameters: Vector, length: float) -> NewtonStep:
            nonlocal inverse, at_hessian, last_gain, deviance
            score = self.score(probabilities) - self.damping * parameters
            gain = np.inf if inverse is None or self.small else score @ step(inverse, score)
            rise = deviance - full.deviance if full else 0.0
            if fixed is not None and not self.small and rise < _NO_EVIDENCE * len(fixed):
                return NewtonStep(0.0, "converged")
            slow = length < 1 or gain >= max(_QUICK_FALL * last_gain, _MINOR_GAIN, rise / 10)
            # The last Hessian gives the covariance, so it must be that of a fit near the minimum.
            stale = full is None and gain < _MINOR_GAIN and at_hessian - deviance > _STALE * self.counts.sum()
            if inverse is None or self.small or slow or stale:
                inverse, at_hessian = np.linalg.inv(self.information(probabilities)), deviance
            direction = step(inverse, score)
            last_gain = score @ direction
            if (
                last_gain < (_EXACT_GAIN if self.small else max(_ROUGH_GAIN, _ROUGH_SHARE * rise))
                or not length
            ):
                deviance -= last_gain * bool(length)
                return NewtonStep(direction * bool(length), "converged")
            # Rounding in float32 must not fail the line search.
            return NewtonStep(direction, slack=0 if self.small else 1e-7)

        found = newton(objective, propose, start, max_steps=_MOST_STEPS if self.small else _MOST_ROUGH_STEPS)
        assert inverse is not None
        return Minimum(found.x, inverse, deviance)


class Minimum(NamedTuple):
    parameters: Vector
    covariance: Matrix
    deviance: float


@dataclass(frozen=True, eq=False)
class ColumnFit:
    """The estimates of a column's terms with their covariance, from which terms can be dropped without the rows."""

    places: Mapping[Term, Places]
    estimates: Vector
    covariance: Matrix
    deviance: float
    corrections: dict[Term, float]
    """For some terms, by how much the likelihood ratio exceeds Wald's statistic."""

    def precision(self, term: Term) -> Float[np.ndarray, "df df"]:
        places = self.places[term]
        return np.linalg.inv(self.covariance[places[:, None], places])

    def wald(self, term: Term) -> float:
        estimate = self.estimates[self.places[term]]
        return float(estimate @ self.precision(term) @ estimate)

    def correction(self, term: Term, regression: Regression, minimum: Minimum) -> float:
        """Wald's statistic fails where cells are nearly empty, so the deviance without the term is found."""
        places, wald = self.places[term], self.wald(term)
        projected = minimum.parameters - _move(self.covariance, places, self.estimates[places])
        deviance = regression.evaluate(projected)[0]
        if regression.small or abs(deviance - self.deviance - wald) > _QUADRATIC * wald + _ROUGH_GAIN:
            zeroed = minimum.parameters.copy()
            zeroed[places] = projected[places]
            start = projected if deviance <= regression.evaluate(zeroed)[0] else zeroed
            deviance = regression.minimise(start, minimum, places).deviance
        return max(deviance - self.deviance, 0.0) - wald

    def without(self, term: Term) -> Self:
        """By the quadratic approximation. The deviance stays that of the last real fit."""
        places = self.places[term]
        gain = self.covariance[:, places] @ self.precision(term)
        estimates = self.estimates - gain @ self.estimates[places]
        covariance = self.covariance - gain @ self.covariance[places]
        return type(self)(self.places, estimates, covariance, self.deviance, self.corrections)


def _move(covariance: Matrix, places: Places, change: Float[np.ndarray, " df"]) -> Vector:
    """How all parameters follow when some are changed and the others are fitted again."""
    return covariance[:, places] @ np.linalg.solve(covariance[places[:, None], places], change)
