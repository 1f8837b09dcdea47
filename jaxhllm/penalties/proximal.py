"""The proximal map of a sum of overlapping group norms.

Given the norm `n[g]` of every group at the answer, the answer is `x / (1 + sum of radius[g] / n[g])`, over
the groups that hold the coordinate. So the search is over one number per group. In a sweep every group
takes one Newton step on its own equation, all at once. This reaches the point that Dykstra's algorithm
reaches, in far fewer sweeps where small groups are nested, and needs no loop over colours.

NumPy inputs are worked on by NumPy, so that the search for terms can use the map without compiling it.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, ScalarLike

from jaxhllm._util.arrays import AnyArray, namespace, safe_sqrt, take
from jaxhllm.penalties.groups import Groups

# Groups that can only leave or reach zero together are slow: their norms change by a constant factor a sweep.
# So each sweep repeats this share of the last relative change, which is first clipped to the second number.
_MOMENTUM, _LARGEST_MOMENTUM = 0.7, 0.3
# Newton's step can overshoot below zero, so one sweep keeps at least this share of a norm.
_LARGEST_DROP = 0.01
# The least estimate of a norm, as a share of the resolution. Sweeps multiply it, so it could never leave zero.
FLOOR = 1e-3


class NormEstimates(NamedTuple):
    """What the sweeps remember. Passing it to the next call on a nearby point saves most of them."""

    norms: Float[AnyArray, " groups"]
    growth: Float[AnyArray, " groups"]
    """The factor by which the last sweep changed each norm."""

    @classmethod
    def at(cls, norms: Float[AnyArray, " groups"]) -> NormEstimates:
        return cls(norms, namespace(norms).ones_like(norms))


class Sweep(NamedTuple):
    estimates: NormEstimates
    factors: Float[AnyArray, " size"]
    vanishes: Bool[AnyArray, " groups"]
    excess: Float[AnyArray, " groups"]
    """By what share each group's part of the subgradient is longer than its radius. Zero at the answer, or less."""

    @property
    def errors(self) -> Float[AnyArray, " groups"]:
        """A group that vanishes may fall short of its radius, and any other must meet it."""
        xp = namespace(self.excess)
        return xp.where(self.vanishes, xp.maximum(self.excess, 0), xp.abs(self.excess))


def proximal_point(
    x: Float[AnyArray, " size"], groups: Groups, radii: Float[AnyArray, " groups"], sweeps: int
) -> Float[AnyArray, " size"]:
    """The `z` that minimises `||z - x||**2 / 2 + sum(radii * groups.norms(z))`, from a cold start."""
    xp, norms, precision = namespace(x, radii), groups.norms(x), np.finfo(x.dtype)
    resolution = xp.maximum(
        float(precision.eps) ** 0.8 * xp.max(norms, initial=0), float(precision.tiny) ** 0.25
    )
    return x * shrinkage(x, groups, radii, NormEstimates.at(norms), resolution=resolution, sweeps=sweeps)[0]


def shrinkage(
    x: Float[AnyArray, " size"],
    groups: Groups,
    radii: Float[AnyArray, " groups"],
    start: NormEstimates,
    *,
    resolution: ScalarLike,
    sweeps: int,
) -> tuple[Float[Array, " size"], NormEstimates, Float[AnyArray, " groups"]]:
    """The factors in [0, 1] that take `x` to its proximal point, the new estimates, and each group's error.

    A group whose norm is below `resolution` is set to exactly zero. A group's error is the relative amount
    by which its part of the subgradient misses its radius.
    """
    last = sweep_groups(x, groups, radii, start, resolution=resolution, sweeps=sweeps)
    xp = namespace(last.factors)
    return xp.where(groups.covered(last.vanishes, len(x)), 0.0, last.factors), last.estimates, last.errors


def sweep_groups(
    x: Float[AnyArray, " size"],
    groups: Groups,
    radii: Float[AnyArray, " groups"],
    start: NormEstimates,
    *,
    resolution: ArrayLike,
    sweeps: int,
) -> Sweep:
    """The last of `sweeps` sweeps. The factors of a group that vanishes are tiny, but not yet zero."""
    xp, size, floor = namespace(x, radii, groups.weights), len(x), FLOOR * resolution
    squared_weights = groups.weights.astype(x.dtype) ** 2
    squares = squared_weights * take(x, groups.member) ** 2

    def sweep(_: object, last: Sweep) -> Sweep:
        norms = xp.maximum(last.estimates.norms, floor)
        # Each norm is replaced by the quadratic that is tangent at its estimate, whose proximal map only rescales.
        curvatures = squared_weights * take(radii / norms, groups.group)
        factors = 1 / (1 + groups.sum_by_member(curvatures, size))
        factor = take(factors, groups.member)
        # Relative to the norms, since the squares of tiny ones would overflow the derivatives in float32.
        shrunk = squares * (factor / take(norms, groups.group)) ** 2
        # The part of the shrinking that other groups cause. It is at least `factor`, but for rounding.
        others = xp.maximum(1 - curvatures * factor, factor)
        total, sensitivity = groups.sum_by_group(shrunk), groups.sum_by_group(shrunk * others)
        moves = sensitivity > float(np.finfo(x.dtype).tiny) ** 0.45
        ratios = safe_sqrt(total)
        # A group's equation is that its norm after shrinking, over its estimate, is one.
        newton = 1 + (ratios - 1) * xp.where(moves, total, 1.0) / xp.where(moves, sensitivity, 1.0)
        momentum = 1 + _MOMENTUM * xp.clip(last.estimates.growth - 1, -_LARGEST_MOMENTUM, _LARGEST_MOMENTUM)
        new_norms = xp.maximum(norms * xp.maximum(newton, _LARGEST_DROP) * momentum, floor)
        vanishes = (xp.maximum(ratios, 1) * norms <= resolution) & (radii > 0)
        return Sweep(NormEstimates(new_norms, new_norms / norms), factors, vanishes, ratios - 1)

    last = Sweep(start, xp.ones_like(x), xp.zeros(groups.count, bool), xp.zeros_like(start.norms))
    if xp is np or sweeps == 1:
        for count in range(sweeps):
            last = sweep(count, last)
        return last
    return jax.lax.fori_loop(0, sweeps, sweep, last)
