"""Optimisers for the params of a `Problem`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, ScalarLike

from jaxhllm._util.arrays import AnyArray
from jaxhllm.hierarchical.objective import Objective
from jaxhllm.hierarchical.problem import Problem, strengths_of
from jaxhllm.optim.proximal import Adam, AdamState, Penalized, at_step
from jaxhllm.penalties.proximal import NormEstimates


class ProxState(NamedTuple):
    step: Int[Array, ""]
    estimates: NormEstimates


def hierarchical_prox(
    problem: Problem,
    lam: ScalarLike,
    learning_rate: optax.ScalarOrSchedule,
    *,
    term_weights: Float[AnyArray, " terms"] | None = None,
) -> optax.GradientTransformation:
    """Apply the problem's penalty after a gradient step of this learning rate on `problem.mean_loss`.

    Chain it after `optax.sgd(learning_rate)`. For momentum, put `optax.ema` before that, which averages
    the gradient without lengthening the step. `sgd(momentum=...)` and `optax.adam` would solve another problem.

    Args:
        problem: Its terms and its penalty are used, and not its rows.
        lam: The strength of the penalty.
        learning_rate: That of the gradient step before it: a number or a schedule.
        term_weights: What multiplies each term's share of the penalty, in the order of `problem.terms`.

    Returns:
        A transformation of the problem's params. In a larger pytree, pick them out with `optax.masked` or
        `optax.multi_transform`.

    >>> problem = Problem([[0, 0], [1, 1], [1, 1], [0, 0], [0, 1]])
    >>> optimizer = optax.chain(optax.sgd(0.5), hierarchical_prox(problem, 0.5, 0.5))
    >>> params = problem.initial_params() + 0.1
    >>> updates, _ = optimizer.update(jax.grad(problem.mean_loss)(params), optimizer.init(params), params)
    >>> problem.term_norms(optax.apply_updates(params, updates)).tolist()
    [0.0]
    """
    penalized = _penalized(problem, lam, term_weights)

    def init(params: Array) -> ProxState:
        return ProxState(jnp.int32(0), penalized.first_estimates(params))

    def update(updates: Array, state: ProxState, params: Array) -> tuple[Array, ProxState]:
        steps = jnp.full_like(params, at_step(learning_rate, state.step))
        new, estimates = penalized.prox(params + updates, steps, state.estimates)
        return new - params, ProxState(optax.safe_increment(state.step), estimates)

    return _on_pytrees(problem.objective, init, update)


def proximal_adam(
    problem: Problem,
    lam: ScalarLike,
    learning_rate: optax.ScalarOrSchedule,
    *,
    term_weights: Float[AnyArray, " terms"] | None = None,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> optax.GradientTransformation:
    """Adam on `problem.mean_loss`, with the problem's penalty applied in Adam's own metric.

    The weights of one term share their second moment, and it never falls (AMSGrad), so that the steps settle.
    A term that is zero is judged by its mean gradient over the last 200 steps, so minibatches leave it there.

    Args:
        problem: Its terms and its penalty are used, and not its rows.
        lam: The strength of the penalty.
        learning_rate: A number or a schedule.
        term_weights: What multiplies each term's share of the penalty, in the order of `problem.terms`.
        b1: The decay of the gradient's mean.
        b2: The decay of its mean square.
        eps: What is added to the root of the mean square.

    Returns:
        A transformation of the problem's params, as `hierarchical_prox` is.

    >>> problem = Problem([[0, 0], [1, 1], [1, 1], [0, 0], [0, 1]])
    >>> optimizer, params = proximal_adam(problem, 0.5, 0.5), {"head": problem.initial_params()}
    >>> gradient = jax.grad(lambda params: problem.mean_loss(params["head"]))(params)
    >>> updates, _ = optimizer.update(gradient, optimizer.init(params), params)
    >>> problem.term_norms(optax.apply_updates(params, updates)["head"]).tolist()
    [0.0]
    """
    penalized, adam = _penalized(problem, lam, term_weights), Adam(learning_rate, b1, b2, eps)
    return _on_pytrees(
        problem.objective, partial(AdamState.first, penalized), partial(adam.update, penalized)
    )


def _penalized(problem: Problem, lam: ScalarLike, term_weights: AnyArray | None) -> Penalized:
    objective, strengths = problem.objective, strengths_of(problem, lam, term_weights)
    return Penalized(
        objective.block, objective.groups, objective.radii(strengths), objective.ridge_weights(strengths)
    )


def _on_pytrees(objective: Objective, init: Callable, update: Callable) -> optax.GradientTransformation:
    """Apply a transformation of one vector to each leaf of a pytree. A leaf that optax has masked out is no leaf."""

    def vectors(params: Any) -> list[Array]:
        if params is None:
            raise ValueError("The proximal step needs the params. Pass them to update.")
        leaves = jax.tree.leaves(params)
        if shapes := [jnp.shape(leaf) for leaf in leaves if jnp.shape(leaf) != objective.block.shape]:
            raise ValueError(
                f"The params hold an array of shape {shapes[0]}, but the problem's have shape "
                f"{objective.block.shape}. Pick those out with optax.masked or optax.multi_transform."
            )
        return leaves

    def update_all(updates: Any, state: Any, params: Any = None) -> tuple[Any, tuple]:
        leaves, structure = jax.tree.flatten(updates)
        results = list(map(update, leaves, state, vectors(params), strict=True))
        return jax.tree.unflatten(structure, [new for new, _ in results]), tuple(
            following for _, following in results
        )

    return optax.GradientTransformation(lambda params: tuple(map(init, vectors(params))), update_all)
