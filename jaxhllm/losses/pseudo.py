"""The pseudo-likelihood."""

from typing import ClassVar, override

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhllm.factors.basis import Basis
from jaxhllm.losses.base import NodewiseLoss
from jaxhllm.losses.conditionals import Conditionals
from jaxhllm.losses.logistic import logistic_loss
from jaxhllm.losses.rows import Rows


class Pseudo(NodewiseLoss):
    """The sum over columns of `-log p(observed level given the other columns)`."""

    is_likelihood: ClassVar[bool] = True

    @override
    def column_losses(self, conditionals: Conditionals) -> Float[Array, "variables rows"]:
        log_odds, targets, possible = conditionals
        if log_odds.shape[1] == 1 and isinstance(possible, np.ndarray) and possible.all():
            return logistic_loss(log_odds[:, 0], targets[:, 0])
        # This is `multinomial_loss` without a row of zeros for level 0, which would be a copy of all the log-odds.
        first = jnp.where(possible[:, 0], jnp.zeros((), log_odds.dtype), -jnp.inf)
        later = jnp.where(possible[:, 1:], log_odds, -jnp.inf)
        top = jax.lax.stop_gradient(jnp.maximum(first, jnp.max(later, axis=1)))
        total = jnp.exp(first - top) + jnp.sum(jnp.exp(later - top[:, None]), axis=1)
        # Without the `where`, a CPU stores both factors before it multiplies them.
        return jnp.log(total) + (top - jnp.sum(jnp.where(targets != 0, targets * log_odds, 0), axis=1))

    @override
    def prepared(self, basis: Basis, rows: Rows) -> Rows:
        """Missing cells may stay, since the fit imputes them."""
        return rows
