"""Gibbs chains on the dense energy, at any power between independent columns and the model."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxhllm._util.arrays import AnyArray, dot, take
from jaxhllm.data.variables import MISSING
from jaxhllm.density.classes import Classes
from jaxhllm.density.energy import (
    Codes,
    Features,
    Group,
    Structure,
    Weights,
    at_levels,
    by_group,
    energy,
    features_of,
    hidden_logits,
    products,
    tallies_of,
    thin_dot,
)
from jaxhllm.density.noise import Seed, derived, uniforms
from jaxhllm.inference.elimination import draw

type Free = Bool[AnyArray, "columns chains"] | None


class Tempered(NamedTuple):
    """Each chain's energy is `power` times the model's, and `1 - power` times that of independent columns."""

    powers: Float[Array, " chains"]
    base: list[Float[Array, "members levels chains"]]
    """For each group, those columns' log-probabilities."""


def advance(structure: Structure, weights: Weights, codes: Codes, seed: Seed, free: Free = None) -> Codes:
    """Draw all hidden columns at once, and then each column in turn."""
    hidden = draw_hidden(hidden_logits(weights, features_of(structure, codes)), derived(seed, 0))
    return sweep(structure, weights, codes, hidden, derived(seed, 1), free=free)


def jump(structure: Structure, weights: Weights, classes: Classes, codes: Codes, seed: Seed) -> Codes:
    """Offer each chain a whole new row from the classes, which it takes by the Metropolis-Hastings rule."""
    _, offered = classes.complete(structure, jnp.full_like(codes, MISSING), derived(seed, 0))
    both = jnp.hstack([codes, offered])
    ratios = energy(structure, weights, both) - jax.nn.logsumexp(classes.joint(structure, both), axis=0)
    return accepted(ratios, derived(seed, 1), both)[0]


def accepted(ratios: Float[Array, " 2*chains"], seed: Seed, *arrays: Array) -> list[Array]:
    """From each array a chain's own values, or those of its offer. `ratios` is the log of target over proposal."""
    chains = len(ratios) // 2
    taken = jnp.log(uniforms(seed, chains) + 2**-26) < ratios[chains:] - ratios[:chains]
    return [jnp.where(taken[None], array[:, chains:], array[:, :chains]) for array in arrays]


def draw_hidden(logits: Float[Array, "hidden chains"], seed: Seed) -> Float[Array, "hidden chains"]:
    return (uniforms(seed, *logits.shape) < jax.nn.sigmoid(logits)).astype(logits.dtype)


def sweep(
    structure: Structure,
    weights: Weights,
    codes: Codes,
    hidden: Float[Array, "hidden chains"],
    seed: Seed,
    *,
    tempered: Tempered | None = None,
    free: Free = None,
) -> Int[Array, "columns chains"]:
    """Draw each column in turn, given the hidden ones. Cells that are not `free` stay as they are."""
    features, choices = features_of(structure, codes), uniforms(seed, *codes.shape)
    choices = choices if free is None else jnp.where(free, choices, -1.0)
    powers, bases = tempered or (None, [None] * len(structure.groups))
    from_hidden = by_group(structure, dot(weights.links.T, hidden), features=True)
    pairs = by_group(structure, jnp.pad(weights.pairs, [(0, 0), (0, 1)]), features=True)
    steps = jnp.diff(dot(structure.tally_basis, weights.tally), append=0.0)
    carry, first, drawn = (features, tallies_of(structure, codes)), 0, []
    parts = (
        structure.groups,
        weights.mains,
        bases,
        pairs,
        from_hidden,
        by_group(structure, codes),
        by_group(structure, choices),
    )
    for group, *per_member in zip(*parts, strict=True):
        members, _, width = group.bases.shape
        higher = take(jnp.append(weights.higher, 0.0), group.places)
        redraw = partial(_redraw, group, first, higher, steps, powers)
        carry, own = jax.lax.scan(redraw, carry, (jnp.arange(members), *per_member))
        drawn.append(own)
        first += members * width
    return jnp.concatenate(drawn)


def _redraw(
    group: Group,
    first: int,
    higher: Float[Array, "tiles width entries"],
    steps: Float[Array, " tallied+1"],
    powers: Any,
    carry: tuple[Features, Array],
    own: tuple[Array, ...],
) -> tuple[tuple[Features, Array], Array]:
    """One member's turn. The carry has the chains' features and tallies."""
    (features, tallies), (member, mains, base, pairs, fields, old, choices) = carry, own
    basis, tallied = take(group.bases, member), take(group.tallied, member)
    fields += thin_dot(pairs, features)
    if len(group.others):

        def with_tile(tile: Array, fields: Array) -> Array:
            return fields + thin_dot(take(higher, tile), products(features, take(group.others, tile)))

        bounds = take(group.first_tiles, member), take(group.first_tiles, member + 1)
        fields = jax.lax.fori_loop(*bounds, with_tile, fields)

    tallies -= old == tallied
    levels = jnp.arange(len(basis))
    if len(basis) == 2:
        # Only the difference between two levels matters, which halves the work on the widest tables.
        mains, base, slope, on = jax.tree.map(
            lambda part: part[1:] - part[:1], (mains, base, basis, 1.0 * (levels == tallied))
        )
        logits = slope * fields
    else:
        logits, on = dot(basis, fields), levels == tallied
    logits += mains[:, None] + on[:, None] * take(steps, tallies)[None]
    if powers is not None:
        logits = powers[None] * logits + (1 - powers[None]) * base
    new = choices < jax.nn.sigmoid(logits[0]) if len(basis) == 2 else draw(logits, choices)
    new = jnp.where(choices < 0, old, new.astype(old.dtype))
    values = at_levels(basis[None], new[None])[0]
    features = jax.lax.dynamic_update_slice_in_dim(features, values, first + member * basis.shape[1], 0)
    return (features, tallies + (new == tallied)), new
