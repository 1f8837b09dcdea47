"""Gibbs sampling of missing cells, for the pseudo-likelihood of incomplete rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxhllm._util.compiling import jit
from jaxhllm.losses.chunks import in_chunks
from jaxhllm.losses.conditionals import conditional_logits, padded_logits, possible_levels
from jaxhllm.losses.fields import FieldKernel
from jaxhllm.losses.rows import Rows

# In place of minus infinity, so that a row that starts in an impossible cell can leave it.
_RULED_OUT = -1e4


@jit
def resample(
    kernel: FieldKernel,
    coefficients: Float[Array, " coefficients"],
    rows: Rows,
    missing: Bool[Array, "variables rows"],
    seed: UInt32[Array, " 2"],
    steps: Int[Array, ""],
) -> tuple[Int[Array, "variables rows"], Float[Array, " rows"]]:
    """Redraw one missing cell of every row, `steps` times, and estimate each row's pseudo-likelihood loss.

    That loss is the sum over observed cells of `-log p(cell given the other observed cells)`. One over that
    probability is the mean, over draws of the missing cells, of one over the full conditional.
    """
    sizes, operands = kernel.columns.sizes, kernel.operands(coefficients)
    # Naming the generator makes a fit the same whatever JAX's default generator is.
    key, levels = jax.random.wrap_key_data(seed, impl="threefry2x32"), kernel.columns.levels

    def log_conditionals(codes: Array) -> Float[Array, "variables levels rows"]:
        logits = padded_logits(kernel.log_odds(operands, codes), levels)
        if rows.impossible:
            logits += jnp.maximum(conditional_logits(rows.impossible, codes, levels), _RULED_OUT).astype(
                logits.dtype
            )
        return jax.nn.log_softmax(logits, axis=1, where=possible_levels(sizes, (), codes, levels))

    def on_chunk(chunk: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        codes, missing, key = chunk
        # Each row visits its missing cells in turn, from a random first one.
        place, count = jnp.cumsum(missing, axis=0) - 1, jnp.maximum(jnp.sum(missing, axis=0), 1)
        first = jax.random.randint(jax.random.fold_in(key, steps), (), 0, len(sizes))

        def draw(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            codes, log_inverses = carry
            log_p, chosen = log_conditionals(codes), missing & (place == (first + step) % count)
            current = jnp.take_along_axis(log_p, codes[:, None].astype(jnp.int32), axis=1)[:, 0]
            drawn = jax.random.categorical(
                jax.random.fold_in(key, step), jnp.where(chosen[:, None], log_p, 0).sum(axis=0), axis=0
            )
            # The sum starts halfway, when the chain has forgotten the model that it came from.
            log_inverses = jnp.where(step > steps // 2, jnp.logaddexp(log_inverses, -current), -current)
            return jnp.where(chosen, drawn.astype(codes.dtype), codes), log_inverses

        codes, log_inverses = jax.lax.fori_loop(
            0, steps, draw, (codes, jnp.zeros(codes.shape, coefficients.dtype))
        )
        return codes, jnp.where(
            missing, 0, log_inverses - jnp.log(steps - steps // 2).astype(log_inverses.dtype)
        ).sum(axis=0)

    chunks, count = in_chunks(jnp.asarray(rows.codes)), len(rows.counts)
    codes, losses = jax.lax.map(on_chunk, (chunks, in_chunks(missing), jax.random.split(key, len(chunks))))
    return codes.swapaxes(0, 1).reshape(len(sizes), -1)[:, :count], losses.reshape(-1)[:count]
