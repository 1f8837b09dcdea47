"""Add terms to the CRF layers of a network between epochs, by the test of the gradient that `fit` uses."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxhllm._util.checks import check_number
from jaxhllm.factors.terms import Term
from jaxhllm.nn.crf import CRF, active_in, is_crf
from jaxhllm.nn.structure import Structure
from jaxhllm.optim.networks import LayerState, layers_in

# One call adds at most as many terms as are active, or this many: early in training nearly all would pass.
_FEWEST_NEW_TERMS = 256
# Sweeps of the proximal map that decides which terms enter.
_SWEEPS = 50


def grow[Network, State](
    loss: Callable[..., Any], network: Network, state: State, *arguments: Any, lam: float, prune: bool = False
) -> tuple[Network, State]:
    """Give each `nn.CRF` in a network the terms that a proximal step would move away from zero.

    It tests all pairs, all terms of the next orders while they are few, and terms that add a label to an
    active one, up to each layer's `max_order`. New terms start at zero, so the loss does not change. Call it
    between epochs and outside `jit`. If any term is added, the training step is compiled again.

    Args:
        loss: The mean loss with no penalty, as `loss(network, *arguments)`. Give it many examples.
        network: Any pytree.
        state: That of any optax optimiser of the network. The moments of all existing weights are kept.
        *arguments: Passed on to `loss`.
        lam: The strength of the penalty.
        prune: Whether to drop the inactive terms that would stay at zero.

    Returns:
        The new network and the new state.

    >>> head = CRF([2, 2, 2], 0, terms=[], key=jax.random.key(0))
    >>> labels = np.array([[0, 0, 0], [0, 0, 1], [1, 1, 0], [1, 1, 1]])
    >>> loss = lambda head: -jax.vmap(head.log_prob)(np.zeros((4, 0)), labels).mean()
    >>> grow(loss, head, (), lam=0.3)[0].terms
    [(0, 1)]
    """
    lam = check_number("lam", lam)
    layers = layers_in(network)
    if not layers:
        raise ValueError("The network holds no nn.CRF, so there is nothing to grow.")
    old, active = [layer.structure for layer in layers], list(map(active_in, layers))
    trial = _changed(network, old, list(map(Structure.with_candidates, old, active, strict=True)))
    gradients = layers_in(_gradient(trial, loss, arguments))
    new = [
        structure.with_terms([*(terms if prune else structure.terms), *_entering(gradient, terms, lam)])
        for structure, terms, gradient in zip(old, active, gradients, strict=True)
    ]
    return (network, state) if new == old else (_changed(network, old, new), _changed(state, old, new))


@eqx.filter_jit
def _gradient(network: Any, loss: Callable[..., Any], arguments: tuple) -> Any:
    """In the layers alone, so that nothing is passed back through the rest."""
    layers, rest = eqx.partition(network, is_crf, is_leaf=is_crf)
    return jax.grad(lambda layers: loss(eqx.combine(layers, rest, is_leaf=is_crf), *arguments))(layers)


def _entering(gradient: CRF, active: set[Term], lam: float) -> list[Term]:
    """The inactive terms that move, furthest first."""
    structure = gradient.structure
    outside = np.flatnonzero([term not in active for term in structure.terms])
    if not len(outside):
        return []
    squares = np.bincount(
        structure.layout.block, np.asarray(gradient.weights, float) ** 2, len(structure.terms)
    )
    if not np.isfinite(squares).all():
        raise ValueError("The gradient of the loss is not finite. Check the features and the labels.")
    terms = structure.layout.array[outside]
    radii = lam * structure.term_weights(terms) * structure.penalty.sparse
    moves = structure.penalty.step_from_zero(terms, radii, np.sqrt(squares[outside]), _SWEEPS)
    furthest = np.argsort(-moves, kind="stable")[: max(_FEWEST_NEW_TERMS, len(active))]
    return [structure.terms[index] for index in outside[furthest[moves[furthest] > 0]]]


def _changed(tree: Any, old: Sequence[Structure], new: Sequence[Structure]) -> Any:
    """A state holds several copies of the network's tree, so layers of one structure recur in their order."""
    seen: Counter[tuple[type, Structure]] = Counter()

    def has_terms(node: Any) -> bool:
        return isinstance(node, CRF | LayerState)

    def change(node: Any) -> Any:
        if not has_terms(node):
            return node
        following = [after for before, after in zip(old, new, strict=True) if before == node.structure]
        if not following:
            raise ValueError(
                "The state has a layer with other terms than the network's. Pass the network's own."
            )
        seen[kind := (type(node), node.structure)] += 1
        return node.with_structure(following[(seen[kind] - 1) % len(following)])

    return jax.tree.map(change, tree, is_leaf=has_terms)
