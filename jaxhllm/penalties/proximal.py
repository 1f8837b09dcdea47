"""The proximal map of a sum of overlapping group norms.

Given the norm `n[g]` of every group at the answer, the answer is `x / (1 + sum of radius[g] / n[g])`, over
the groups that hold the coordinate. So the search is over one number per group. In a sweep every group
takes one Newton step on its own equation, all at once. This reaches the point that Dykstra's algorithm
reaches, in far fewer sweeps where small groups are nested, and needs no loop over colours.
"""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, ScalarLike

from jaxhllm.arrays import take
from jaxhllm.penalties.groups import Groups

# Groups that can only leave or reach zero together do so by a constant factor a sweep. Momentum on the
# logarithm of the norms makes that factor larger.
_MOMENTUM = 0.7
_LARGEST_MOMENTUM = 1.35
_LARGEST_DROP = 0.01
# Norms stay this far below the resolution, and not at zero, which they could never leave.
_FLOOR = 1e-3


class NormEstimates(eqx.Module):
    """What the sweeps remember. Passing it to the next call on a nearby point saves most of them."""

    norms: Float[Array, " groups"]
    growth: Float[Array, " groups"]
    """The factor by which the last sweep changed each norm."""

    @classmethod
    def at(cls, norms: Float[Array, " groups"]) -> Self:
        return cls(norms, jnp.ones_like(norms))


def shrinkage(
    x: Float[Array, " size"],
    groups: Groups,
    radii: Float[Array, " groups"],
    start: NormEstimates,
    *,
    resolution: ScalarLike,
    sweeps: int | Int[Array, ""],
) -> tuple[Float[Array, " size"], NormEstimates, Float[Array, " groups"]]:
    """The factors in [0, 1] that take `x` to its proximal point, the new estimates, and each group's error.

    A group whose norm is below `resolution` is set to exactly zero. A group's error is the relative amount
    by which its part of the subgradient misses its radius.
    """
    size = len(x)
    squared_weights = jnp.asarray(groups.weights, x.dtype) ** 2
    squares = squared_weights * take(x, groups.member) ** 2
    floor = _FLOOR * resolution

    def sweep(_: Array, carry: tuple) -> tuple:
        norms, growth = jnp.maximum(carry[0].norms, floor), carry[0].growth
        pulls = squared_weights * take(radii / norms, groups.group)
        factors = 1 / (1 + groups.sum_by_member(pulls, size))
        factor = take(factors, groups.member)
        shrunk = squares * factor**2
        # How much of the shrinking is not this group's doing; rounding must not take it below its bound.
        others = jnp.maximum(1 - pulls * factor, factor)
        total, sensitivity = groups.sum_by_group(shrunk), groups.sum_by_group(shrunk * others)
        moves = sensitivity > 0
        ratios = jnp.where(moves, jnp.sqrt(jnp.where(moves, total, 1.0)), 0.0) / norms
        newton = 1 + (ratios - 1) * jnp.where(moves, total, 1.0) / jnp.where(moves, sensitivity, 1.0)
        momentum = jnp.clip(growth, 1 / _LARGEST_MOMENTUM, _LARGEST_MOMENTUM) ** _MOMENTUM
        new_norms = jnp.maximum(norms * jnp.maximum(newton, _LARGEST_DROP) * momentum, floor)
        vanishes = (jnp.maximum(ratios, 1) * norms <= resolution) & (radii > 0)
        errors = jnp.where(vanishes, jnp.maximum(ratios - 1, 0), jnp.abs(ratios - 1))
        return NormEstimates(new_norms, new_norms / norms), factors, vanishes, errors

    first = (start, jnp.ones_like(x), jnp.zeros(groups.count, bool), jnp.zeros_like(start.norms))
    estimates, factors, vanishes, errors = jax.lax.fori_loop(0, sweeps, sweep, first)
    return jnp.where(groups.covered(vanishes, size), 0.0, factors), estimates, errors
