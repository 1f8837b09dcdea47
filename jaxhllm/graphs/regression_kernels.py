"""The compiled kernels of logistic regression, for a batch of responses on one matrix of features.

Weights have a row for each class of the response. Two classes need one row, which stands for the logits
`(-row, row) / sqrt(2)`, so that norms are the same in either form. The first feature is constant.
"""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxhllm._util.arrays import AnyArray, dot, safe_sqrt, sum_by, take
from jaxhllm._util.compiling import jit
from jaxhllm.losses.logistic import logistic_curvature, logistic_loss, logistic_slope, multinomial_loss
from jaxhllm.solvers.interface import Scalar, Vector
from jaxhllm.solvers.loop import minimize
from jaxhllm.solvers.quasi_newton import QuasiNewton

# Rows are padded to a multiple of this, and summed in blocks of this size.
ROW_BLOCK = 256

# Each regression is small and well scaled, so a short memory costs few steps and makes each step cheaper.
_SOLVER = QuasiNewton(memory=5, inner_steps=10)
_MAX_STEPS = 2000
# The floor of a curvature, relative to the response's entropy. Below it, a weight's unit would be enormous.
_LEAST_CURVATURE = 1e-6


class Predictors(eqx.Module):
    features: Float[AnyArray, "features rows"]
    squares: Float[AnyArray, "features rows"]
    largest: Float[AnyArray, " features"]
    """Each feature's largest magnitude."""
    groups: Int[AnyArray, " features"] | None
    """None if each feature is a group of its own."""
    shares: Float[AnyArray, " rows"]


class Responses(eqx.Module):
    """One regression, or with a leading axis a batch of them."""

    codes: Int[AnyArray, "*batch rows"]
    present: Bool[AnyArray, "*batch classes"]
    """False for the classes that only pad a response."""
    entropy: Float[AnyArray, "*batch"]
    weights: Float[AnyArray, "*batch classes features"]


class _GroupLasso(eqx.Module):
    """Disjoint groups have a closed-form proximal map, so the regressions are spared the sweeps of `GroupNorm`."""

    radii: Float[Array, " features"]
    """The same for all features of a group."""
    groups: Int[AnyArray, " features"] | None

    def group_sums(self, values: Float[Array, " features"]) -> Float[Array, " features"]:
        return values if self.groups is None else take(sum_by(self.groups, values, len(values)), self.groups)

    def value(self, x: Vector) -> Scalar:
        squares = self._squares(x)
        norms = safe_sqrt(self.group_sums(squares))
        return jnp.sum(self.radii * squares / jnp.where(norms > 0, norms, 1))

    def start_prox(self, x: Vector) -> Scalar:
        return jnp.zeros((), x.dtype)

    def prox(self, x: Vector, step: Scalar, memory: Scalar) -> tuple[Vector, Scalar, Scalar]:
        norms, limits = jnp.sqrt(self.group_sums(self._squares(x))), step * self.radii
        scales = jnp.where(norms > limits, 1 - limits / norms, 0)
        return (x.reshape(-1, len(scales)) * scales[None]).ravel(), memory, memory

    def _squares(self, x: Vector) -> Float[Array, " features"]:
        return jnp.sum(x.reshape(-1, len(self.radii)) ** 2, axis=0)


@jit
@partial(jax.vmap, in_axes=(None, 0, 0, 0, 0, 0))
def regress(
    predictors: Predictors,
    response: Responses,
    free: Bool[AnyArray, " features"],
    radii: Float[AnyArray, " features"],
    ridge: Float[AnyArray, ""],
    tolerance: Float[AnyArray, ""],
) -> tuple[Float[Array, "classes features"], Scalar, Scalar, Bool[Array, ""]]:
    """Minimise over the `free` weights, starting from the response's. Returns weights, loss, penalty, success.

    The solver works on the loss over the response's entropy, and on weights in units of their curvature
    at the start, with features centred under that curvature. So one tolerance suits every response.
    """
    start, unit = jnp.asarray(response.weights), 1 / jnp.asarray(response.entropy)
    ridges = jnp.where(jnp.arange(len(free)) > 0, ridge, 0)[None]
    gradient, centres, curvatures = _local_model(predictors, response)
    # A weight with a steep gradient will move far, and its curvature may then grow by about this much.
    growth = jnp.maximum(jnp.abs(gradient) - radii[None], 0) * predictors.largest[None] / 2
    curvatures = unit * (curvatures + growth + 2 * ridges) + _LEAST_CURVATURE
    # The proximal map needs one unit for all the weights of a penalised group.
    sums = _GroupLasso(jnp.asarray(radii), predictors.groups).group_sums
    present = response.present[: len(start), None]
    means = sums(jnp.sum(curvatures * present, axis=0)) / sums(jnp.ones_like(radii) * jnp.sum(present))
    units = jax.lax.rsqrt(jnp.where(radii[None] > 0, means[None], curvatures))

    def weights_at(x: Vector) -> Float[Array, "classes features"]:
        weights = jnp.where(free[None], x.reshape(start.shape) * units, start)
        return weights.at[:, 0].add(-jnp.sum(centres * (weights - start), axis=1))

    def smooth(x: Vector) -> tuple[Scalar, Vector]:
        weights = weights_at(x)
        losses, residuals, _ = _rows(predictors, response, weights)
        gradient = dot(residuals, predictors.features.T) + 2 * ridges * weights
        gradient = jnp.where(free[None], units * (gradient - centres * gradient[:, :1]), 0)
        return unit * (_mean(losses, predictors) + jnp.sum(ridges * weights**2)), unit * gradient.ravel()

    penalty = _GroupLasso(unit * radii * jax.lax.rsqrt(means), predictors.groups)
    first = jnp.where(free[None], start / units, 0).ravel()
    found = minimize(smooth, penalty, first, solver=_SOLVER, tolerance=tolerance, max_steps=_MAX_STEPS)
    size = penalty.value(found.x)
    return weights_at(found.x), (found.objective - size) / unit, size / unit, found.converged


@jit
@partial(jax.vmap, in_axes=(None, 0))
def losses(predictors: Predictors, response: Responses) -> Scalar:
    return _mean(_rows(predictors, response, response.weights)[0], predictors)


@jit
@partial(jax.vmap, in_axes=(None, 0))
def score_statistics(predictors: Predictors, response: Responses) -> Float[Array, " features"]:
    """Twice the gain that Newton's method promises for each feature, if the intercepts are optimal."""
    gradient, _, curvatures = _local_model(predictors, response)
    return jnp.sum(gradient**2 / (curvatures + _LEAST_CURVATURE * response.entropy), axis=0)


def _mean(losses: Float[Array, " rows"], predictors: Predictors) -> Scalar:
    """A long float32 sum of nearly equal terms drifts by more than a late step gains, so it is done in stages."""
    blocks = jnp.sum((losses * predictors.shares).reshape(-1, ROW_BLOCK // 16, 16), axis=1)
    return jnp.sum(blocks.astype(float)).astype(losses.dtype)


def _local_model(predictors: Predictors, response: Responses) -> tuple[Array, Array, Array]:
    """The gradient, the features' means under the curvature, and the centred features' curvatures."""
    _, residuals, variances = _rows(predictors, response, response.weights)
    sums = dot(variances, predictors.features.T)
    centres = jnp.where(sums[:, :1] > 0, sums / sums[:, :1], 0).at[:, 0].set(0)
    curvatures = jnp.maximum(dot(variances, predictors.squares.T) - centres * sums, 0)
    return dot(residuals, predictors.features.T), centres, curvatures


def _rows(
    predictors: Predictors, response: Responses, weights: Float[AnyArray, "classes features"]
) -> tuple[Float[Array, " rows"], Float[Array, "classes rows"], Float[Array, "classes rows"]]:
    """Each row's loss, and its share of the first and second derivatives in the logits."""
    shares = jnp.asarray(predictors.shares)[None]
    if len(weights) == 1:
        log_odds = dot(2**0.5 * weights, predictors.features)
        targets = response.codes[None].astype(weights.dtype)
        slopes, curvatures = 2**0.5 * logistic_slope(log_odds, targets), 2 * logistic_curvature(log_odds)
        return logistic_loss(log_odds, targets)[0], shares * slopes, shares * curvatures
    logits = jnp.where(response.present[:, None], dot(weights, predictors.features), -jnp.inf)
    targets = (jnp.arange(len(weights))[:, None] == response.codes[None]).astype(weights.dtype)
    losses, fitted = multinomial_loss(logits, targets)
    return losses, shares * (fitted - targets), shares * fitted * (1 - fitted)
