"""Adam for a network with CRF layers in it."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import Tracer

from jaxhllm._util.arrays import pad
from jaxhllm._util.checks import check_number
from jaxhllm.factors.term_arrays import places
from jaxhllm.nn.crf import CRF, is_crf
from jaxhllm.nn.structure import Structure
from jaxhllm.optim.proximal import Adam, AdamState, Penalized, at_step
from jaxhllm.penalties.group_norm import NEW_NORM


class LayerState(eqx.Module):
    """Adam's state for the terms of one layer, if they are trained."""

    adam: AdamState | None
    structure: Structure = eqx.field(static=True)

    def with_structure(self, structure: Structure) -> LayerState:
        if self.adam is None:
            return LayerState(None, structure)
        # The state's own arrays, without any wrapper that a framework has put around each.
        (count, *moments, norms, growth), tree = jax.tree.flatten(self.adam)
        known = places(structure.layout.array.keys, self.structure.layout.array.keys)
        moments = [structure.carried_over(old, self.structure) for old in moments]
        estimates = (
            pad(np.asarray(old), len(old) + 1, new)[known] for old, new in ((norms, NEW_NORM), (growth, 1))
        )
        arrays = [jnp.asarray(part, norms.dtype) for part in (*moments, *estimates)]
        return LayerState(jax.tree.unflatten(tree, [count, *arrays]), structure)


class NetworkState(NamedTuple):
    """It holds flat lists and no copy of the network's tree, which Flax's optimiser could not write back."""

    plain: optax.OptState
    layers: tuple[LayerState, ...]


def adam(
    learning_rate: optax.ScalarOrSchedule,
    lam: optax.ScalarOrSchedule,
    *,
    term_learning_rate: optax.ScalarOrSchedule | None = None,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> optax.GradientTransformation:
    """Adam for any pytree, which minimises the loss plus `lam * layer.penalty()` for each `nn.CRF` in it.

    The terms of those layers take a proximal step in Adam's own metric, which makes them exactly zero.
    All other weights get the updates of `optax.adam`. Leave the penalty out of the loss.

    Args:
        learning_rate: A number or a schedule.
        lam: The strength of the penalty, beside a loss that is a mean over examples: a number or a schedule.
        term_learning_rate: That of the terms, if they should have their own.
        b1: The decay of the gradient's mean.
        b2: The decay of its mean square.
        eps: What is added to the root of the mean square.

    Returns:
        An optax transformation. Its `update` needs the params.

    >>> head = CRF([2, 2, 2], 1, key=jax.random.key(0))
    >>> labels = jnp.array([[0, 0, 0], [0, 0, 1], [1, 1, 0], [1, 1, 1]])
    >>> loss = lambda head: -jax.vmap(head.log_prob)(jnp.zeros((4, 1)), labels).mean()
    >>> optimizer = adam(0.1, lam=0.05)
    >>> step = jax.jit(lambda head: optimizer.update(jax.grad(loss)(head), optimizer.init(head), head)[0])
    >>> optax.apply_updates(head, step(head)).active_terms
    [(0, 1)]
    """
    if not callable(lam) and not isinstance(lam, Tracer):
        lam = check_number("lam", lam)
    plain = optax.adam(learning_rate, b1, b2, eps)
    proximal = Adam(learning_rate if term_learning_rate is None else term_learning_rate, b1, b2, eps)

    def init(params: Any) -> Any:
        layers, others = _split(params)
        if not layers:
            raise ValueError("The params hold no nn.CRF, so there is nothing to penalise. Use optax.adam.")
        leaves, states = jax.tree.leaves(params), []
        for structure, place in layers:
            first = None if place is None else AdamState.first(_penalized(structure, 0.0), leaves[place])
            states.append(LayerState(first, structure))
        return NetworkState(plain.init([leaves[place] for place in others]), tuple(states))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("The proximal step needs the params. Pass them to update.")
        (layers, others), (leaves, tree), states = _split(updates), jax.tree.flatten(updates), []
        if [structure for structure, _ in layers] != [own.structure for own in state.layers]:
            raise ValueError(
                "The state is that of other terms. Change terms with optim.grow, or call init again."
            )
        changes, plain_state = plain.update([leaves[place] for place in others], state.plain)
        by_place = dict(enumerate(leaves)) | dict(zip(others, jax.tree.leaves(changes), strict=True))
        for (structure, place), own, layer in zip(layers, state.layers, layers_in(params), strict=True):
            if own.adam is not None and place is not None:
                penalized = _penalized(structure, at_step(lam, own.adam.step))
                by_place[place], following = proximal.update(
                    penalized, leaves[place], own.adam, layer.weights
                )
                own = LayerState(following, structure)
            states.append(own)
        return jax.tree.unflatten(tree, list(by_place.values())), NetworkState(plain_state, tuple(states))

    return optax.GradientTransformation(init, update)


def layers_in(tree: Any) -> list[CRF]:
    return list(filter(is_crf, jax.tree.leaves(tree, is_leaf=is_crf)))


def _split(tree: Any) -> tuple[list[tuple[Structure, int | None]], list[int]]:
    """Each layer's structure with the place of its terms' weights among the leaves, and the places of all others.

    Weights that are frozen, or that optax has masked out, are no leaf.
    """
    layers, count = [], 0
    for node in jax.tree.leaves(tree, is_leaf=is_crf):
        count += len(jax.tree.leaves(node))
        if is_crf(node):
            layers.append((node.structure, count - 1 if jax.tree.leaves(node.weights) else None))
    return layers, sorted(set(range(count)) - {place for _, place in layers})


def _penalized(structure: Structure, lam: Any) -> Penalized:
    penalty, block = structure.penalty, structure.layout.block
    strengths = lam * structure.term_weights(structure.layout.array)
    ridge = penalty.ridge * strengths[block] if penalty.ridge else None
    return Penalized(block, structure.groups, strengths * penalty.sparse, ridge)
