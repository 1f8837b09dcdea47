"""One sweep of Gibbs sampling over many chains.

The graph is coloured so that variables of one *colour* share no factor, and can be redrawn together.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhllm._util.arrays import NOWHERE, AnyArray, ragged, starts, take
from jaxhllm._util.compiling import jit
from jaxhllm.inference.elimination import add, conditioned, draw
from jaxhllm.inference.graph import FactorGraph, Tally
from jaxhllm.inference.planning import Plan

# A variable's factors are summed in *tiles* of this many, since scattering each sum to its variable is slow.
_TILE = 4


class Colours(eqx.Module):
    """The index tables of variables with similar numbers of levels, padded to one shape for all colours.

    A colour's variables are its *members*. Each factor of each member is an *entry* in one of that member's tiles.
    """

    members: Int[AnyArray, "colours members"]
    sizes: Int[AnyArray, "colours members"]
    first_levels: Int[AnyArray, "colours members"]
    """Where each member's levels begin in a list of the levels of all variables."""
    tile_members: Int[AnyArray, "colours tiles"]
    """The member that each tile belongs to."""
    starts: Int[AnyArray, "colours entries tiles"]
    variables: Int[AnyArray, "colours order entries tiles"]
    """Of each entry's factor, with the member first."""
    strides: Int[AnyArray, "colours order entries tiles"]
    levels: int = eqx.field(static=True)
    tally: Tally | None
    """It links all the variables that it counts, so a colour has at most one of them."""


class Chains(NamedTuple):
    states: Int[AnyArray, "variables chains"]
    energy: Float[AnyArray, " chains"]
    """The change in energy since the chains began."""
    base_energy: Float[AnyArray, " chains"]


def schedule(graph: FactorGraph) -> tuple[Colours, ...]:
    """Colour the variables, separately for each power of two of levels, so that a long column pads no short one."""
    classes = defaultdict(list)
    for variable in sorted(range(len(graph.sizes)), key=lambda variable: -len(graph.factors_of[variable])):
        if graph.sizes[variable] > 1:
            classes[(graph.sizes[variable] - 1).bit_length()].append(variable)
    # The first round finds how many colours are needed, and the second spreads the work evenly over them.
    return tuple(
        _tabulate(graph, _colour(graph, variables, len(_colour(graph, variables, 0))))
        for _, variables in sorted(classes.items())
    )


@jit
def sweep(
    schedule: Sequence[Colours],
    values: Float[AnyArray, " cells"],
    chains: Chains,
    free: Bool[AnyArray, "variables chains"],
    base: Float[AnyArray, "all_levels chains"],
    power: Float[AnyArray, ""],
    uniforms: Float[AnyArray, "variables chains"],
) -> Chains:
    """Redraw every free cell from `power * energy + max(0, 1 - power) * base`, for a power above zero."""
    redraw = partial(_redraw, jnp.append(values, jnp.zeros(1, values.dtype)), free, base, power, uniforms)
    for colours in schedule:
        tally = colours.tally
        cells = tally and tally.start + jnp.sum(tally.on(chains.states), axis=0, dtype=jnp.int32)
        (chains, _), _ = jax.lax.scan(partial(redraw, tally), (chains, cells), replace(colours, tally=None))
    return chains


def sweep_in_turn(
    graph: FactorGraph,
    states: Int[Array, "variables chains"],
    free: Bool[AnyArray, "variables chains"],
    power: Float[AnyArray, ""],
    uniforms: Float[AnyArray, "variables chains"],
) -> Int[Array, "variables chains"]:
    """A sweep for a graph with terms in a basis, which `sweep` cannot read. Its program grows with the variables."""
    for variable, size in enumerate(graph.sizes):
        if tables := conditioned(graph, Plan((variable,), 1, size), states):
            logits = jnp.broadcast_to(power * add(tables).values, (size, states.shape[1]))
            states = states.at[variable].set(
                jnp.where(free[variable], draw(logits, uniforms[variable]), states[variable])
            )
    return states


def _redraw(
    values: Array,
    free: AnyArray,
    base: AnyArray,
    power: AnyArray,
    uniforms: AnyArray,
    tally: Tally | None,
    carry: tuple[Chains, Any],
    colour: Colours,
) -> tuple[tuple[Chains, Any], None]:
    """Redraw the members of one colour. The carry has the chains, and the cell of each one's tally."""
    chains, tally_cells = carry
    old = take(chains.states, colour.members)
    levels = jnp.arange(colour.levels, dtype=jnp.int32)[:, None, None]
    # The energy of each level of each member is the sum of its factors, with all other variables as they are.
    tiles = jnp.zeros((), values.dtype)
    for entry in range(_TILE):
        cells = colour.starts[entry][:, None]
        for variables, strides in zip(colour.variables[1:, entry], colour.strides[1:, entry], strict=True):
            cells = cells + take(chains.states, variables) * strides[:, None]
        tiles = tiles + take(values, cells[None] + levels * colour.strides[0, entry][None, :, None])
    energies = jnp.zeros((colour.levels, len(colour.members), len(chains.energy)), values.dtype)
    energies = energies.at[:, colour.tile_members].add(tiles, mode="drop", indices_are_sorted=True)
    on = tally and jnp.where(colour.sizes > 1, take(tally.levels, colour.members), NOWHERE)[:, None]
    if on is not None:
        energies += take(values, (tally_cells[None] - (old == on))[None] + (levels == on[None]))
    bases = take(base, colour.first_levels[None] + levels[..., 0])

    logits = power * energies + jnp.maximum(0, 1 - power) * bases
    drawn = draw(
        jnp.where(levels < colour.sizes[None, :, None], logits, -jnp.inf), take(uniforms, colour.members)
    )
    new = jnp.where(take(free, colour.members) & (colour.sizes > 1)[:, None], drawn, old)

    def change(table: Array) -> Array:
        moved = jnp.where(levels == new[None], table, 0) - jnp.where(levels == old[None], table, 0)
        return moved.sum(axis=(0, 1))

    states = jnp.asarray(chains.states).at[colour.members].set(new, mode="drop")
    if on is not None:
        tally_cells += jnp.sum((new == on).astype(jnp.int32) - (old == on), axis=0, dtype=jnp.int32)
    chains = Chains(states, chains.energy + change(energies), chains.base_energy + change(bases))
    return (chains, tally_cells), None


def _colour(graph: FactorGraph, variables: list[int], count: int) -> list[list[int]]:
    """Give each variable the colour with the least work that no neighbour has, starting from `count` colours."""
    members: list[list[int]] = [[] for _ in range(count)]
    barred, loads = [0] * count, [0] * count
    for variable in variables:
        allowed = [colour for colour, bits in enumerate(barred) if not bits >> variable & 1]
        if not allowed:
            allowed, members, barred, loads = [len(members)], [*members, []], [*barred, 0], [*loads, 0]
        colour = min(allowed, key=loads.__getitem__)
        members[colour].append(variable)
        barred[colour] |= graph.neighbours[variable]
        loads[colour] += len(graph.factors_of[variable]) + _TILE
    return members


def _tabulate(graph: FactorGraph, colours: list[list[int]]) -> Colours:
    """Lay out the factors of each colour's members as index tables."""
    degrees = [np.array([len(graph.factors_of[variable]) for variable in colour]) for colour in colours]
    tile_counts = [-(-degree // _TILE) for degree in degrees]
    count, tiles, order = len(colours), max(1, *(int(n.sum()) for n in tile_counts)), graph.variables.shape[1]
    members = np.full((count, max(map(len, colours))), NOWHERE, np.int32)
    tile_members = np.full((count, tiles), NOWHERE, np.int32)
    # Padding reads the zero that follows the values.
    first_cells = np.full((count, _TILE, tiles), len(graph.values), np.int32)
    variables, strides = np.zeros((2, count, order, _TILE, tiles), np.int32)
    for index, (colour, degree, tile_count) in enumerate(zip(colours, degrees, tile_counts, strict=True)):
        members[index, : len(colour)] = colour
        tile_members[index, : tile_count.sum()] = ragged(tile_count)[0]
        member, place = ragged(degree)
        entry, tile = place % _TILE, starts(tile_count)[member] + place // _TILE
        factors = graph.select(np.concatenate([graph.factors_of[variable] for variable in colour]))
        axes = np.argsort(factors.variables != np.array(colour)[member, None], axis=1, kind="stable")
        first_cells[index, entry, tile] = factors.starts
        variables[index, :, entry, tile] = np.take_along_axis(factors.variables, axes, 1)
        strides[index, :, entry, tile] = np.take_along_axis(factors.strides, axes, 1)
    all_sizes = np.array([*graph.sizes, 1], np.int32)
    sizes, first_levels = take(all_sizes, members), take(starts(all_sizes).astype(np.int32), members)
    return Colours(
        members,
        sizes,
        first_levels,
        tile_members,
        first_cells,
        variables,
        strides,
        int(sizes.max()),
        graph.tally,
    )
