"""A model's energy as a few dense arrays, for weights that change at every step.

A *feature* is one basis function of one column. All pairs of features share one matrix, and so do the links from the
hidden columns to the features. Those columns are binary and have no links to each other, so they sum out exactly.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import AnyArray, dot, take

_FEW_ROWS = 2

type Codes = Int[AnyArray, "columns rows"]
type Features = Float[Array, "features+1 rows"]
type PerLevel = tuple[Float[AnyArray, "members levels"], ...]


class Group(NamedTuple):
    """Neighbouring columns, its *members*, that are padded to the same number of levels and of features."""

    bases: Float[AnyArray, "members levels width"]
    log_shares: Float[AnyArray, "members levels"]
    """Of the training rows. A level that is only padding has a very low one."""
    tallied: Int[AnyArray, " members"]
    """The level that counts for the tally, or -1."""
    first_tiles: Int[AnyArray, " members+1"]
    """The terms above pairs that a member is in lie in *tiles* of equal length, from this one to the next member's."""
    others: Int[AnyArray, "tiles order-1 entries"]
    """For each entry of a tile, the features of the term's other columns."""
    places: Int[AnyArray, "tiles width entries"]
    """The weight that it gives to each of the member's own features."""


class Structure(NamedTuple):
    """What stays fixed while the weights are fitted."""

    groups: tuple[Group, ...]
    monomials: Int[AnyArray, "order higher"]
    """The features that each weight above the pairs multiplies. The last feature is one, and pads low orders."""
    tally_basis: Float[AnyArray, "tallied+1 params"]


class Weights(NamedTuple):
    mains: PerLevel
    pairs: Float[AnyArray, "features features"]
    """Symmetric, and zero within a column."""
    higher: Float[AnyArray, " higher"]
    tally: Float[AnyArray, " params"]
    links: Float[AnyArray, "hidden features"]
    biases: Float[AnyArray, " hidden"]


def thin_dot(left: AnyArray, right: AnyArray) -> Array:
    """A matrix product. With few rows on the left, XLA adds up products ten times as fast as it multiplies matrices."""
    if len(left) > _FEW_ROWS:
        return dot(left, right)
    return jnp.stack([jnp.sum(row[:, None] * right, axis=0) for row in left])


def by_group(structure: Structure, values: AnyArray, *, features: bool = False) -> list[Array]:
    """An array with a row for each column, or for each feature, in a part for each group."""
    parts, first = [], 0
    for group in structure.groups:
        members, _, width = group.bases.shape
        shape = (members, width) if features else (members,)
        last = first + members * (width if features else 1)
        parts.append(jnp.reshape(values[first:last], (*shape, *values.shape[1:])))
        first = last
    return parts


def at_levels(
    tables: Float[AnyArray, "members levels width"], codes: Codes
) -> Float[Array, "members width rows"]:
    """Each member's row of its table at each of its codes."""
    if tables.shape[1] == 2:
        return jnp.where(codes[:, None] == 1, tables[:, 1, :, None], tables[:, 0, :, None])
    indicators = codes[:, None] == jnp.arange(tables.shape[1])[None, :, None]
    return dot(jnp.swapaxes(tables, 1, 2), indicators.astype(tables.dtype))


def features_of(structure: Structure, codes: Codes) -> Features:
    parts = zip(structure.groups, by_group(structure, codes), strict=True)
    rows = codes.shape[1]
    values = [at_levels(group.bases, own).reshape(-1, rows) for group, own in parts]
    return jnp.concatenate([*values, jnp.ones((1, rows), values[0].dtype)])


def tallies_of(structure: Structure, codes: Codes) -> Int[Array, " rows"]:
    levels = jnp.concatenate([group.tallied for group in structure.groups])
    return jnp.sum(codes == levels[:, None], axis=0, dtype=jnp.int32)


def sum_of_levels(structure: Structure, tables: PerLevel, codes: Codes) -> Float[Array, " rows"]:
    parts = zip(tables, by_group(structure, codes), strict=True)
    return sum((at_levels(table[..., None], own).sum(axis=(0, 1)) for table, own in parts), jnp.zeros(()))


def products(features: Features, factors: Int[AnyArray, "order count"]) -> Float[Array, "count rows"]:
    result = take(features, factors[0])
    for more in factors[1:]:
        result *= take(features, more)
    return result


def hidden_logits(weights: Weights, features: Features) -> Float[Array, "hidden rows"]:
    return dot(weights.links, features[:-1]) + weights.biases[:, None]


def visible_energy(structure: Structure, weights: Weights, codes: Codes, features: Features) -> Array:
    """For each row, the sum of the factors that have no hidden column."""
    return (
        sum_of_levels(structure, weights.mains, codes)
        + 0.5 * jnp.sum(features[:-1] * dot(weights.pairs, features[:-1]), axis=0)
        + dot(weights.higher, products(features, structure.monomials))
        + take(dot(structure.tally_basis, weights.tally), tallies_of(structure, codes))
    )


def energy(structure: Structure, weights: Weights, codes: Codes) -> Float[Array, " rows"]:
    """`log p(row) + log Z`, with the hidden columns summed out."""
    features = features_of(structure, codes)
    hidden = jax.nn.softplus(hidden_logits(weights, features)).sum(axis=0)
    return visible_energy(structure, weights, codes, features) + hidden
