"""Weighted rows as the losses see them, and the conditional loss of one variable."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm.arrays import AnyArray, sum_by


class Rows(eqx.Module):
    """Encoded rows, on the last axis. Padding rows have a count of zero."""

    codes: Int[AnyArray, "variables rows"]
    counts: Float[AnyArray, " rows"]
    pseudo_count: Float[AnyArray, ""] | None = None
    """The count given to each level that no counted row has. None promises that there is no such level."""

    @property
    def shares(self) -> Float[Array, " rows"]:
        return self.counts / jnp.sum(self.counts)

    def unseen_shares(self, sizes: tuple[int, ...]) -> Float[Array, "variables levels"] | None:
        """For each level without rows, the share of every row that is read as having that level instead."""
        if self.pseudo_count is None:
            return None
        levels = max(sizes, default=1)
        counts = jax.lax.map(lambda codes: sum_by(codes, jnp.asarray(self.counts), levels), self.codes)
        unseen = self.pseudo_count * ((counts == 0) & (np.arange(levels) < np.array(sizes)[:, None]))
        return unseen / (jnp.sum(self.counts) + jnp.sum(unseen, axis=1, keepdims=True))


def conditional_loss(
    logits: Float[Array, "variables levels-1 rows"],
    sizes: tuple[int, ...],
    codes: Int[Array, "variables rows"],
    unseen: Float[Array, "variables most_levels"] | None,
) -> Float[Array, "variables rows"]:
    """`-log p(observed level)`, from the log-odds of each later level against level 0."""
    levels = np.arange(1, logits.shape[1] + 1)[:, None]
    targets = (codes[:, None, :] == levels.astype(codes.dtype)).astype(logits.dtype)
    if unseen is not None:
        unseen = unseen.astype(logits.dtype)[:, :, None]
        targets = targets * (1 - jnp.sum(unseen, axis=1, keepdims=True)) + unseen[:, 1 : len(levels) + 1]
    if len(levels) == 1:
        return _softplus(logits[:, 0]) - targets[:, 0] * logits[:, 0]
    possible = jnp.where(levels < np.array(sizes)[:, None, None], logits, -jnp.inf)
    top = jax.lax.stop_gradient(jnp.max(possible, axis=1, initial=0))
    total = jnp.exp(-top) + jnp.sum(jnp.exp(possible - top[:, None]), axis=1)
    return jnp.log(total) + (top - jnp.sum(targets * logits, axis=1))


def _softplus(x: Array) -> Array:
    """`jax.nn.softplus` with one exponential for both value and gradient, which halves its time."""
    return jnp.where(x > 0, x, 0.0) + jnp.log(1 + jnp.exp(jnp.where(x > 0, -x, x)))
