"""Bracket log Z by annealing forwards (Neal, 2001) and in reverse (Burda, Grosse and Salakhutdinov, 2015).

Forward chains go from independent columns to the model. They err low, since they can miss a mode. Reverse chains go
from real rows back to independent columns. They err high, and start in every mode that the rows are in.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhllm._util.arrays import AnyArray, dot
from jaxhllm._util.compiling import jit
from jaxhllm.data.variables import MISSING
from jaxhllm.density.chains import Tempered, accepted, draw_hidden, sweep
from jaxhllm.density.classes import Classes, pick
from jaxhllm.density.energy import (
    Codes,
    Structure,
    Weights,
    features_of,
    hidden_logits,
    visible_energy,
)
from jaxhllm.density.noise import Seed, derived
from jaxhllm.inference.elimination import log_sum
from jaxhllm.model.report import Bracket

_CURVE, _SETTLING, _SURE = 1.5, 10, 4.0


@jit
def anneal(
    structure: Structure, weights: Weights, classes: Classes, codes: Codes, steps: AnyArray, seed: Seed
) -> Float[Array, " chains"]:
    """The log of an estimate from each chain.

    A row with gaps goes forwards, and estimates the sum of `exp(energy)` over its completions. A complete row first
    settles in the model, and then goes in reverse, which estimates one over Z.
    """
    reverse = jnp.all(codes != MISSING, axis=0)
    free, count = (codes == MISSING) | reverse[None], len(classes.log_priors)
    # Within each class, the hidden columns start as they would be at its mean row.
    means = [
        dot(jnp.swapaxes(group.bases, 1, 2), jnp.exp(table)).reshape(-1, count)
        for group, table in zip(structure.groups, classes.tables, strict=True)
    ]
    hidden_base = hidden_logits(weights, jnp.concatenate([*means, jnp.ones((1, count))])).clip(-_SURE, _SURE)
    constants = jax.nn.softplus(hidden_base).sum(axis=0)[:, None]

    def power(step: Array) -> Array:
        share = jnp.clip(step / steps, 0, 1)
        return 1 - jnp.where(reverse, share, 1 - share) ** _CURVE

    given = jnp.where(free, MISSING, codes)

    def advance(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (chosen, codes, total), now, then = carry, power(step), power(step + 1)
        own, chains = partial(derived, derived(seed, step)), len(now)
        # Each chain is offered a new row, which stands in the second half of these arrays.
        both = jnp.hstack([codes, classes.complete(structure, given, own(0))[1]])
        features, joint = features_of(structure, both), classes.joint(structure, both)
        powers, offered, joint = jnp.tile(then, 2), jax.nn.logsumexp(joint, axis=0), joint - constants
        weakened = (1 - powers[None]) * joint
        chosen = jnp.hstack([chosen, pick(weakened[:, chains:], own(1))])
        base, visible = dot(hidden_base, chosen), visible_energy(structure, weights, both, features)
        excess = hidden_logits(weights, features) - base
        logits = base + powers[None] * excess
        summed = jax.nn.softplus(logits).sum(axis=0)

        before = jax.nn.softplus(base[:, :chains] + now[None] * excess[:, :chains]).sum(axis=0)
        total += (
            (then - now) * (visible - jnp.sum(joint * chosen, axis=0))[:chains] + summed[:chains] - before
        )

        ratios = powers * visible + summed + jax.nn.logsumexp(weakened, axis=0) - offered
        codes, logits, joint = accepted(ratios, own(2), both, logits, joint)
        hidden = draw_hidden(logits, own(3))
        chosen = pick((1 - then[None]) * (joint + dot(hidden_base.T, hidden)), own(4))
        tempered = Tempered(then, classes.at(chosen))
        return chosen, sweep(structure, weights, codes, hidden, own(5), tempered=tempered, free=free), total

    # At the full power every class is as likely as any other, so there the sum is `count` times too large.
    first = jnp.where(
        reverse, jnp.log(count), jax.nn.logsumexp(classes.joint(structure, codes), axis=0) - jnp.log(count)
    )
    start = *classes.complete(structure, codes, seed), first
    return jax.lax.fori_loop(-1 - steps // _SETTLING, steps, advance, start)[2]


def bracket(
    forward: Float[np.ndarray, " chains"],
    backward: Float[np.ndarray, " chains"],
    from_suspects: Float[np.ndarray, " suspects"],
) -> Bracket:
    """From the logs of the chains' estimates: of Z going forwards, and of one over Z in reverse.

    The upper end averages the reverse chains' Z, and not its inverse. That errs further upwards, and it lets a single
    chain that started in a mode which the others missed raise the bound. The chains that were started in search of
    such a mode are no random sample, so they count for that end alone.
    """
    (low, low_error), (high, high_error) = _log_mean(forward), _log_mean(-np.append(backward, from_suspects))
    lower, upper = low - 2 * low_error, max(high + 2 * high_error, low + 2 * low_error)
    middle = (low - _log_mean(backward)[0]) / 2
    return Bracket(lower=float(min(lower, middle)), estimate=float(middle), upper=float(max(upper, middle)))


def _log_mean(logs: Float[np.ndarray, " chains"]) -> tuple[float, float]:
    """The log of the mean weight, and its standard error."""
    mean = float(log_sum(logs)) - np.log(len(logs))
    return mean, float(np.exp(logs - mean).std(ddof=1) / np.sqrt(len(logs)))
