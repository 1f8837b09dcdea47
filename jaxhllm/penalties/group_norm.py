"""A sum of overlapping group norms, in the form that the solvers ask for."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxhllm._util.arrays import AnyArray, safe_sqrt, sum_by, take
from jaxhllm.penalties.dykstra import Corrections, dykstra
from jaxhllm.penalties.groups import Groups
from jaxhllm.penalties.proximal import NormEstimates, shrinkage, sweep_groups

# The solvers call the maps again and again on nearby points, and each call resumes from the last. So few sweeps do.
_PROX_SWEEPS, _CONE_SWEEPS = 1, 30
# The bounds on the sweeps of `cautious_prox`.
_FEWEST_SWEEPS, _MOST_SWEEPS = 2, 30
# Sweeps that have not settled after this many may be swinging, and are damped.
_UNDAMPED_SWEEPS = 4
# The first estimate of a zero group's norm. It is well above zero, since estimates fall faster than they rise.
NEW_NORM = 1e-3


class _Progress(NamedTuple):
    """What the sweeps of `cautious_prox` carry."""

    estimates: NormEstimates
    factors: Float[AnyArray, " blocks"]
    zero: Bool[AnyArray, " groups"]
    error: Float[Array, ""]
    sweeps: Int[Array, ""]


class GroupNorm(eqx.Module):
    """`sum(radii * groups.norms(block norms))`, for coordinates that are gathered into disjoint blocks.

    The penalty sees only each block's norm. So its maps run on one number per block, and rescale the blocks.
    """

    block: Int[AnyArray, " size"]
    """The block of each coordinate. One that is past the end marks a free coordinate."""
    groups: Groups
    radii: Float[Array, " groups"]
    resolution: ArrayLike
    """A group whose norm is below this is set to exactly zero."""
    blocks: int = eqx.field(static=True)
    prox_sweeps: int = eqx.field(static=True, default=_PROX_SWEEPS)

    def value(self, x: Float[Array, " size"]) -> Float[Array, ""]:
        return jnp.sum(self.radii * self.norms(x))

    def norms(self, x: Float[Array, " size"]) -> Float[Array, " groups"]:
        return self.groups.norms(self._block_norms(x))

    def ridge(self, x: Float[Array, " size"]) -> Float[Array, " size"]:
        groups, norms = self.groups, self.norms(x)
        curvatures = groups.weights**2 * take(self.radii / jnp.where(norms > 0, norms, jnp.inf), groups.group)
        return self._spread(groups.sum_by_member(curvatures, self.blocks), 0.0)

    def reversed(self, old: Float[Array, " size"], new: Float[Array, " size"]) -> Bool[Array, " size"]:
        groups = self.groups
        products = groups.weights**2 * take(sum_by(self.block, old * new, self.blocks), groups.member)
        return self._spread(
            groups.covered((groups.sum_by_group(products) < 0) & (self.radii > 0), self.blocks), False
        )

    def start_prox(self, x: Float[Array, " size"]) -> NormEstimates:
        norms = self.norms(x)
        return NormEstimates.at(jnp.where(norms > 0, norms, NEW_NORM))

    def prox(
        self, x: Float[Array, " size"], step: Float[Array, ""], memory: NormEstimates
    ) -> tuple[Float[Array, " size"], NormEstimates, Float[Array, ""]]:
        factors, memory, errors = shrinkage(
            self._block_norms(x),
            self.groups,
            step * self.radii,
            memory,
            resolution=self.resolution,
            sweeps=self.prox_sweeps,
        )
        return self._rescale(x, factors), memory, jnp.linalg.norm(self.radii * errors)

    def cautious_prox(
        self,
        x: Float[Array, " size"],
        step: Float[Array, ""],
        memory: NormEstimates,
        old: Float[Array, " size"],
        accuracy: Float[Array, ""],
    ) -> tuple[Float[Array, " size"], NormEstimates, Float[Array, ""]]:
        """`prox`, with sweeps until its error is within `accuracy`. Nested groups near their thresholds need many.

        A group that is zero in `old` stays so until its new norm is larger than its error.
        """
        groups, radii, norms = self.groups, step * self.radii, self._block_norms(x)
        was_zero, resolution = self.norms(old) == 0, jnp.minimum(step, 1) * self.resolution

        def advance(before: _Progress) -> _Progress:
            last = sweep_groups(norms, groups, radii, before.estimates, resolution=resolution, sweeps=1)
            zero = last.vanishes | (was_zero & (last.estimates.norms < radii * jnp.abs(last.excess)))
            # A group that falls short of its radius is still shrinking, but it cannot go further than to zero.
            distance, short = last.estimates.norms / step, self.radii * jnp.maximum(-last.excess, 0)
            too_long = self.radii * jnp.maximum(last.excess, 0)
            error = jnp.linalg.norm(too_long + jnp.where(zero, distance, jnp.minimum(short, distance)))
            estimates = _damped(last.estimates, before.estimates, before.sweeps >= _UNDAMPED_SWEEPS)
            return _Progress(estimates, last.factors, zero, error, before.sweeps + 1)

        def unfinished(progress: _Progress) -> Array:
            inaccurate = progress.error > jnp.maximum(accuracy, self.resolution)
            return (progress.sweeps < _FEWEST_SWEEPS) | (inaccurate & (progress.sweeps < _MOST_SWEEPS))

        start = _Progress(memory, norms, was_zero, jnp.zeros((), x.dtype), jnp.int32(0))
        memory, factors, zero, error, _ = jax.lax.while_loop(unfinished, advance, start)
        return self._rescale(x, jnp.where(groups.covered(zero, self.blocks), 0.0, factors)), memory, error

    def start_projection(self, x: Float[Array, " size"]) -> Corrections:
        return Corrections.zeros(self.groups, x)

    def project(
        self, x: Float[Array, " size"], bounds: Float[Array, " groups"], step: Array, memory: Corrections
    ) -> tuple[Float[Array, " size"], Corrections, Float[Array, ""]]:
        norms = self._block_norms(x)
        nearest, corrections = dykstra(norms, bounds, self.groups, memory.rescaled(step), sweeps=_CONE_SWEEPS)
        nearest = jnp.maximum(nearest, 0)
        memory = corrections.rescaled(1 / step)
        error = self._subgradient_error(nearest, (norms - nearest) / step, memory)
        return self._rescale(x, nearest / jnp.where(norms > 0, norms, 1.0)), memory, error

    def _subgradient_error(self, norms: Array, subgradient_guess: Array, corrections: Corrections) -> Array:
        """How far `subgradient_guess` is from a true subgradient at these block norms."""
        groups = self.groups
        group_norms = groups.norms(norms)
        nonzero = group_norms > 0
        lengths = safe_sqrt(groups.sum_by_group((corrections.removed / groups.weights) ** 2))
        inside_ball = jnp.minimum(1, self.radii / jnp.where(lengths > 0, lengths, 1.0))
        parts = jnp.where(
            take(nonzero, groups.group),
            groups.weights**2
            * take(norms, groups.member)
            * take(self.radii / jnp.where(nonzero, group_norms, 1.0), groups.group),
            corrections.removed * take(inside_ball, groups.group),
        )
        return jnp.linalg.norm(subgradient_guess - groups.sum_by_member(parts, self.blocks))

    def _block_norms(self, x: Float[Array, " size"]) -> Float[Array, " blocks"]:
        return safe_sqrt(sum_by(self.block, x**2, self.blocks))

    def _rescale(self, x: Float[Array, " size"], factors: Float[Array, " blocks"]) -> Float[Array, " size"]:
        return x * self._spread(factors, 1.0)

    def _spread(self, per_block: Array, free: ArrayLike) -> Array:
        return jnp.where(self.block < self.blocks, take(per_block, self.block), free)


def _damped(new: NormEstimates, old: NormEstimates, wanted: Bool[Array, ""]) -> NormEstimates:
    """A norm that turns round goes back at most halfway.

    Alike groups, such as those of duplicated columns, all make the same correction at once, and would swing for ever.
    """
    change, last_change = jnp.log(new.growth), jnp.log(old.growth)
    most = jnp.where(wanted & (change * last_change < 0), jnp.abs(last_change) / 2, jnp.inf)
    growth = jnp.exp(jnp.clip(change, -most, most))
    return NormEstimates(new.norms * (growth / new.growth), growth)
