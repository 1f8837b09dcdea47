"""A change of variables that makes the objective rounder. It does not change the optimum.

*Centring* takes out of each monomial what the free main effects can stand in for. *Scales* even out the
curvature across main effects and blocks. Both are worked out as if the columns were independent.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import AnyArray, products_of_others
from jaxhllm.factors.layout import Entries, Layout
from jaxhllm.losses.base import Loss

# Real columns are not independent, so the many terms of high order act on the same few states, and have more
# curvature than is computed here. Assuming this much more for each order, up to the fourth, halves the steps.
_STIFFNESS_PER_ORDER, _STIFFEST_ORDER = 6.0, 4
# That does not help under a penalty that is weaker than this.
_FAINT_PENALTY = 1e-3
# The curvature of a main effect is taken to be this times its level's frequency.
_MAIN_STIFFNESS = 2.0


def centring(layout: Layout, frequencies: Float[np.ndarray, "variables levels"]) -> Entries:
    """What the monomials' coefficients add to the main coefficients."""
    features = layout.monomials.features
    other_means = products_of_others(_moments(layout, frequencies, 1))
    monomial, axis = np.nonzero(features < layout.basis.features)
    return Entries(layout.basis.features + monomial, features[monomial, axis], -other_means[monomial, axis])


def curvatures(
    layout: Layout, frequencies: Float[np.ndarray, "variables levels"], loss: Loss
) -> Float[np.ndarray, " terms"]:
    """The mean second derivative of the loss along each term's centred weights."""
    by_monomial = loss.curvatures(_moments(layout, frequencies, 1), _moments(layout, frequencies, 2))
    source, target, scale = layout.weight_entries
    totals = np.bincount(layout.block[source], scale**2 * by_monomial[target], len(layout.terms))
    return np.maximum(totals / np.maximum(layout.block_sizes, 1), np.finfo(np.float32).eps ** 2)


def main_scales(frequencies: Float[AnyArray, " mains"]) -> Float[Array, " mains"]:
    return jnp.where(frequencies > 0, jax.lax.rsqrt(_MAIN_STIFFNESS * frequencies), 0.0)


def block_scales(
    curvatures: Float[AnyArray, " terms"],
    orders: Int[AnyArray, " terms"],
    strengths: Float[Array, " terms"],
    ridge: Float[AnyArray, ""] | None,
    *,
    sparse: bool,
) -> Float[Array, " terms"]:
    """The unit in which the solver measures each block, when its penalty has this strength."""
    # Dependence lifts the small curvatures most, so they are trusted only halfway, on a log scale.
    metric = jnp.sqrt(curvatures)
    if sparse:
        stiffness = _STIFFNESS_PER_ORDER ** (jnp.minimum(orders, _STIFFEST_ORDER) - 2).astype(metric.dtype)
        metric *= 1 + (stiffness - 1) * strengths / (strengths + _FAINT_PENALTY)
        metric += strengths
    return jax.lax.rsqrt(metric if ridge is None else metric + 2 * ridge * strengths)


def _moments(layout: Layout, frequencies: np.ndarray, power: int) -> Float[np.ndarray, "monomials order"]:
    """The mean of a power of each feature of each monomial."""
    return np.append(layout.basis.moments(frequencies, power), 1.0)[layout.monomials.features]
