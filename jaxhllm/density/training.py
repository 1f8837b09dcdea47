"""Steps on the penalised likelihood, whose gradient compares rows with persistent chains (Tieleman, 2008)."""

from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import AnyArray, dot, sum_by, take
from jaxhllm._util.compiling import jit
from jaxhllm.density.chains import advance, jump
from jaxhllm.density.classes import Classes
from jaxhllm.density.energy import (
    Codes,
    PerLevel,
    Structure,
    Weights,
    by_group,
    energy,
    features_of,
    hidden_logits,
)
from jaxhllm.density.noise import Seed, derived

# How much of the mean gradient, and of its mean square, is kept from step to step.
_MOMENTUM, _MEMORY = 0.8, 0.99
# A gradient with a smaller root mean square is not scaled up any further. A tally's is whitened already.
_FLOOR, _TALLY_FLOOR = 1e-3, 0.1
# How far steps are shortened along directions in which the hidden columns move together.
_HIDDEN_WHITENING = 0.3
# A norm is rounded off within this distance of zero.
_ROUNDING = 1e-3
_STEPS_PER_JUMP = 3


class Setting(NamedTuple):
    """How the weights are penalised, and how fast each moves."""

    rates: Weights
    """Zero for a weight that stays as it is."""
    pairs: Float[AnyArray, ""] | float
    """What multiplies the norm of each pair's weights."""
    higher: Float[AnyArray, " higher"]
    """The same for the term that each higher weight is in."""
    links: Float[AnyArray, ""]
    tally: Float[AnyArray, "params params"]
    """The Hessian of the tally's prior."""
    unseen: PerLevel
    """What the pseudo-counts of levels with no rows add to each level's share."""


class Geometry(NamedTuple):
    """Which weights form a term, and in which directions the features move together."""

    owners: Float[AnyArray, "features columns"] | None
    """Whether a feature is a column's. None if each column has one."""
    terms: Int[AnyArray, " higher"]
    axes: Float[AnyArray, "features axes"]
    """The features' first principal axes."""
    shortening: Float[AnyArray, " axes"]
    """The share that is taken off a step along each."""


class State(NamedTuple):
    weights: Weights
    average: Weights
    """Of the latest steps' weights. It has far less of their noise."""
    mean: Weights
    square: Weights
    chains: Codes
    rows: Int[AnyArray, "rows columns"]
    """The table's distinct rows, with the latest draws in their gaps."""
    steps: Int[AnyArray, ""]

    @classmethod
    def at(cls, weights: Weights, chains: Codes, rows: AnyArray) -> Self:
        zeros = jax.tree.map(np.zeros_like, weights)
        return cls(weights, weights, zeros, zeros, chains, rows, np.zeros((), np.int32))


@jit
def train(
    structure: Structure,
    geometry: Geometry,
    classes: Classes,
    gaps: AnyArray | None,
    setting: Setting,
    state: State,
    batches: Int[AnyArray, "steps batch"],
    paces: Float[AnyArray, " steps"],
    averaging: Float[AnyArray, ""],
    seed: Seed,
) -> State:
    """One step for each batch of rows. `paces` multiply the rates, and `gaps` marks the rows' missing cells."""

    def step(state: State, own: tuple[AnyArray, AnyArray]) -> tuple[State, None]:
        (places, pace), now = own, derived(seed, state.steps)
        batch, count = take(state.rows, places).T.astype(jnp.int32), state.chains.shape[1]
        # Chains take turns to restart at a row, so that no mode of the rows can grow where no chain sees it.
        chains = jnp.where(
            jnp.arange(2 * count)[None, ::2] == state.steps % (2 * count), batch[:, :1], state.chains
        )
        jumped = partial(jump, structure, state.weights, classes, seed=derived(now, 0))
        chains = jax.lax.cond(state.steps % _STEPS_PER_JUMP == 0, jumped, lambda chains: chains, chains)
        if gaps is None:
            both = jnp.hstack([advance(structure, state.weights, chains, derived(now, 1)), batch])
        else:
            free = jnp.hstack([jnp.ones(chains.shape, bool), take(gaps, places).T])
            both = advance(structure, state.weights, jnp.hstack([chains, batch]), derived(now, 1), free)
            state = state._replace(
                rows=jnp.asarray(state.rows).at[places].set(both[:, count:].T.astype(state.rows.dtype))
            )
        state = _descend(structure, geometry, setting, state._replace(chains=both[:, :count]), both, pace)
        average = jax.tree.map(lambda old, new: old + averaging * (new - old), state.average, state.weights)
        return state._replace(average=average), None

    return jax.lax.scan(step, state, (batches, paces))[0]


def _descend(
    structure: Structure, geometry: Geometry, setting: Setting, state: State, both: Codes, pace: AnyArray
) -> State:
    """A step of Adam (Kingma and Ba, 2015), whitened. `both` has the chains and then a batch of rows."""
    weights, count, steps = state.weights, state.chains.shape[1], state.steps + 1
    size = both.shape[1] - count
    signs = np.repeat(np.float32([1 / count, -1 / size]), [count, size])
    gradient = jax.grad(lambda weights: dot(energy(structure, weights, both), signs))(weights)
    # Links are moved as if the hidden columns were centred, which keeps them from fighting the main effects.
    features = features_of(structure, both)
    hidden = jax.nn.sigmoid(hidden_logits(weights, features))[:, count:]
    shares = hidden.mean(axis=1, keepdims=True)
    gradient = gradient._replace(
        pairs=2 * gradient.pairs,
        links=gradient.links - shares * jnp.sum(features[:-1] * signs[None], axis=1)[None],
    )
    square = jax.tree.map(lambda old, new: old + (1 - _MEMORY) * (new**2 - old), state.square, gradient)
    gradient = jax.tree.map(jnp.add, gradient, _penalty_gradient(geometry, setting, weights))
    mean = jax.tree.map(lambda old, new: old + (1 - _MOMENTUM) * (new - old), state.mean, gradient)

    # The scaling stands on both sides of the whitening, so that together they are positive definite.
    correction = jax.lax.optimization_barrier(1 / (1 - _MEMORY**steps))
    floors = jax.tree.map(lambda _: _FLOOR, weights)._replace(tally=_TALLY_FLOOR)
    scales = jax.tree.map(
        lambda rate, square, floor: jnp.sqrt(rate / (jnp.sqrt(square * correction) + floor)),
        setting.rates,
        square,
        floors,
    )
    change = _whitened(
        geometry,
        jax.tree.map(jnp.multiply, mean, scales),
        (hidden - shares) * jax.lax.rsqrt(shares * (1 - shares) + _FLOOR),
    )
    change = jax.tree.map(lambda part, scale: pace * scale * part, change, scales)
    shifts = by_group(structure, (shares * change.links).sum(axis=0), features=True)
    mains = tuple(
        own - (group.bases * shift[:, None]).sum(axis=2)
        for own, group, shift in zip(change.mains, structure.groups, shifts, strict=True)
    )
    weights = jax.tree.map(jnp.subtract, weights, change._replace(mains=mains))
    return state._replace(weights=weights, mean=mean, square=square, steps=steps)


def _whitened(geometry: Geometry, change: Weights, hidden: Float[Array, "hidden rows"]) -> Weights:
    def along_features(matrix: AnyArray) -> Array:
        return jnp.asarray(matrix) - dot(
            dot(matrix, geometry.axes) * geometry.shortening[None], geometry.axes.T
        )

    links = change.links
    if len(links):
        together = jnp.eye(len(links)) + _HIDDEN_WHITENING * dot(hidden, hidden.T) / hidden.shape[1]
        links = jnp.linalg.solve(together, along_features(links))
    pairs = along_features(along_features(change.pairs).T)
    # Rounding errors that are not symmetric would grow from step to step.
    return change._replace(pairs=(pairs + pairs.T) / 2, links=links)


def _penalty_gradient(geometry: Geometry, setting: Setting, weights: Weights) -> Weights:
    def by_column(squares: Array) -> Array:
        return squares if geometry.owners is None else dot(dot(squares, geometry.owners), geometry.owners.T)

    def shrinkage(values: Array, squares: Array, strength: AnyArray | float) -> Array:
        return values * strength * jax.lax.rsqrt(squares + _ROUNDING**2)

    pairs, higher, links = map(jnp.asarray, (weights.pairs, weights.higher, weights.links))
    in_terms = take(sum_by(geometry.terms, higher**2, len(higher)), geometry.terms) if len(higher) else higher
    return Weights(
        tuple(-part for part in setting.unseen),
        shrinkage(
            pairs, pairs**2 if geometry.owners is None else by_column(by_column(pairs**2).T), setting.pairs
        ),
        shrinkage(higher, in_terms, setting.higher),
        dot(setting.tally, weights.tally),
        shrinkage(links, by_column(links**2), setting.links),
        jnp.zeros_like(weights.biases),
    )
