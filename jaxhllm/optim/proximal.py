"""The proximal step of the penalty, after a gradient step in which each term has a length of its own.

A proximal step must use the metric of the gradient step before it, or the two settle on the wrong point.
So `hierarchical_prox` follows plain gradient steps only, and Adam comes with its prox built in.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import AnyArray, safe_sqrt, sum_by, take
from jaxhllm.penalties.group_norm import NEW_NORM, GroupNorm
from jaxhllm.penalties.groups import Groups
from jaxhllm.penalties.proximal import NormEstimates

# Sweeps of the proximal map in each update. It resumes from the last update's norms, so a few keep up.
_SWEEPS = 5
# Adam averages the gradient of a term that is zero over all steps so far, up to about this many.
_MEMORY = 200

type Params = Float[Array, " params"]


class Penalized(NamedTuple):
    """The penalty on a vector of params, at one lam."""

    block: Int[AnyArray, " params"]
    """The term of each param. One that is past the end marks a param in no term."""
    groups: Groups
    radii: Float[AnyArray, " terms"]
    ridge: Float[AnyArray, " params"] | None

    def first_estimates(self, params: Params) -> NormEstimates:
        norms = self.groups.norms(safe_sqrt(sum_by(self.block, jnp.asarray(params) ** 2, self.groups.count)))
        return NormEstimates.at(jnp.maximum(norms, NEW_NORM).astype(params.dtype))

    def block_means(self, values: Params) -> Float[Array, " terms"]:
        sizes = sum_by(self.block, 0 * self.block + 1, self.groups.count).clip(1)
        return sum_by(self.block, values, self.groups.count) / sizes.astype(values.dtype)

    def shared_by_blocks(self, values: Params) -> Params:
        return jnp.where(self.block < self.groups.count, take(self.block_means(values), self.block), values)

    def prox(self, moved: Params, steps: Params, estimates: NormEstimates) -> tuple[Params, NormEstimates]:
        """The proximal point when each param took a step of its own length, the same throughout a block."""
        scales, dtype = jnp.sqrt(jnp.maximum(steps, jnp.finfo(steps.dtype).tiny ** 0.5)), moved.dtype
        penalty = GroupNorm(
            self.block,
            self.groups.scaled(self.block_means(scales)),
            jnp.asarray(self.radii, dtype),
            jnp.finfo(dtype).eps ** 0.8,
            self.groups.count,
            _SWEEPS,
        )
        point, estimates, _ = penalty.prox(moved / scales, jnp.ones((), dtype), estimates)
        new = point * scales if self.ridge is None else point * scales / (1 + 2 * steps * self.ridge)
        return new.astype(dtype), estimates


class AdamState(NamedTuple):
    step: Int[Array, ""]
    age: Params
    """The steps since each weight's term was added."""
    mean: Params
    square: Params
    largest_square: Params
    subgradient: Params
    """Of the penalty. At a term that is zero it is the running mean of the loss's gradient, negated."""
    estimates: NormEstimates

    @classmethod
    def first(cls, penalized: Penalized, params: Params) -> AdamState:
        age, mean, square, largest, subgradient = (jnp.zeros_like(params) for _ in range(5))
        return cls(jnp.int32(0), age, mean, square, largest, subgradient, penalized.first_estimates(params))


class Adam(NamedTuple):
    """The weights of a term share their second moment, and it never falls (AMSGrad), so that the steps settle.

    After a plain proximal step a term stays at zero only if that one gradient is within its threshold, which a
    minibatch's seldom is. So this takes a long step along a running mean, which has the same fixed points. A term
    that is not zero moves as under Adam, and one that is zero is judged by many minibatches.
    """

    learning_rate: optax.ScalarOrSchedule
    b1: float
    b2: float
    eps: float

    def update(
        self, penalized: Penalized, gradient: Params, state: AdamState, params: Params
    ) -> tuple[Params, AdamState]:
        count = jnp.asarray(optax.safe_increment(state.step))
        if not len(params):
            return gradient, state._replace(step=count)
        age = state.age + 1
        mean, square = (
            decay * moment + (1 - decay) * value
            for decay, moment, value in (
                (self.b1, state.mean, gradient),
                (self.b2, state.square, gradient**2),
            )
        )
        largest = jnp.maximum(state.largest_square, penalized.shared_by_blocks(square / (1 - self.b2**age)))
        rate, memory = at_step(self.learning_rate, state.step), jnp.minimum(age, _MEMORY)
        steps = (rate * memory / (jnp.sqrt(largest) + self.eps)).astype(params.dtype)
        residual = mean / (1 - self.b1**age) + state.subgradient
        moved = params + steps * (state.subgradient - residual / memory)
        new, estimates = penalized.prox(moved, steps, state.estimates)
        subgradient = jnp.where(steps > 0, (moved - new) / jnp.where(steps > 0, steps, 1), state.subgradient)
        return new - params, AdamState(count, age, mean, square, largest, subgradient, estimates)


def at_step(value: optax.ScalarOrSchedule, count: Int[Array, ""]) -> Any:
    return value(count) if callable(value) else value
