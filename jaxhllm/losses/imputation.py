"""Draw missing cells from a solver's weights: by Gibbs sampling, or among completions that are listed."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhllm._util.arrays import AnyArray, pad
from jaxhllm._util.compiling import jit
from jaxhllm.factors.tensors import ImpossibleCells
from jaxhllm.losses.chunks import chunk_rows
from jaxhllm.losses.conditionals import conditional_logits, possible_levels
from jaxhllm.losses.fields import FieldKernel
from jaxhllm.losses.rows import Completions, Rows
from jaxhllm.losses.states import StateKernel

# In place of minus infinity, so that a row that starts in an impossible cell can leave it.
_RULED_OUT = -1e4


class _Drawn(NamedTuple):
    levels: Int[Array, " rows"]
    """A new one for the chosen variable of each row."""
    current: Float[Array, "variables rows"]
    """The log conditional probability of every present cell."""
    log_probs: list[Float[Array, "variables levels rows"]]
    """Those of all levels, for each bucket of variables."""


def draw_states(
    kernel: StateKernel,
    coefficients: Float[np.ndarray, " coefficients"],
    completions: Completions,
    rows: Int[np.ndarray, " draws"],
    random: np.random.Generator,
) -> Int[np.ndarray, " draws"]:
    """One of its completions for each of these rows. The completions are in the order of their rows."""
    energies = np.asarray(_energies(kernel, coefficients), float)[completions.state]
    first = np.flatnonzero(np.diff(completions.row, prepend=-1))
    lengths = np.diff(first, append=len(energies))
    masses = np.exp(energies - np.maximum.reduceat(energies, first).repeat(lengths))
    # Each row's shares add up to one, so those of the row in place `i` take up the stretch from `i` to `i + 1`.
    totals = np.cumsum(masses / np.add.reduceat(masses, first).repeat(lengths))
    place = np.searchsorted(completions.row[first], rows).clip(max=len(first) - 1)
    chosen = np.searchsorted(totals, place + random.random(len(rows)))
    return np.asarray(completions.state)[chosen.clip(first[place], (first + lengths - 1)[place])]


@jit
def _energies(kernel: StateKernel, coefficients: Float[Array, " coefficients"]) -> Float[Array, " states"]:
    return kernel.energies(coefficients)


def resample(
    kernel: FieldKernel,
    coefficients: Float[np.ndarray, " coefficients"],
    codes: Int[np.ndarray, "variables rows"],
    missing: Bool[np.ndarray, "variables rows"],
    among: Rows,
    random: np.random.Generator,
    steps: int,
) -> tuple[Int[np.ndarray, "variables rows"], Float[np.ndarray, " rows"]]:
    """Redraw one missing cell of every row, `steps` times, and estimate each row's pseudo-likelihood loss.

    That loss is the sum over observed cells of `-log p(cell given the other observed cells)`. One over that
    probability is the mean, over draws of the missing cells, of one over the full conditional. `among` are the
    rows of the fit, which give the impossible cells and the length of a chunk.
    """
    rows = codes.shape[1]
    kernel, coefficients, codes = *jax.device_put((kernel, coefficients)), codes.copy()
    # Each row visits its missing cells in turn, from a random first one.
    place, count, first = missing.cumsum(axis=0) - 1, missing.sum(axis=0), random.integers(len(codes))
    log_inverses = np.full(codes.shape, -np.inf)
    for step in range(steps):
        chosen = np.argmax(missing & (place == (first + step) % count), axis=0).astype(np.int32)
        # The random numbers come from the host, since a generator takes longer to compile than all the rest.
        parts = _in_chunks(kernel, coefficients, among, codes.T, chosen, random.random(rows, np.float32))
        drawn, current = (
            np.concatenate([part[place] for part in parts], axis=-1)[..., :rows] for place in (0, 1)
        )
        codes[chosen, np.arange(rows)] = drawn
        # The sum starts halfway, when the chain has forgotten the model that it came from.
        if step >= steps // 2:
            log_inverses = np.logaddexp(log_inverses, -current)
    return codes, np.where(missing, 0, log_inverses - np.log(steps - steps // 2)).sum(axis=0)


def conditional_log_probs(
    kernel: FieldKernel,
    coefficients: Float[np.ndarray, " coefficients"],
    codes: Int[np.ndarray, "variables rows"],
    among: Rows,
) -> list[Float[np.ndarray, "levels rows"]]:
    """For each variable, of its levels given the rest of each row. This shares the program of `resample`."""
    rows, (kernel, coefficients) = codes.shape[1], jax.device_put((kernel, coefficients.astype(np.float32)))
    parts = _in_chunks(
        kernel, coefficients, among, codes.T, np.zeros(rows, np.int32), np.zeros(rows, np.float32)
    )
    buckets = zip(*(part[2] for part in parts), strict=True)
    return [variable for bucket in buckets for variable in np.concatenate(bucket, axis=-1)[..., :rows]]


def _in_chunks(
    kernel: FieldKernel, coefficients: AnyArray, among: Rows, *per_row: np.ndarray
) -> list[_Drawn]:
    length = chunk_rows(len(among.counts))
    return [
        _draw(
            kernel, coefficients, among.impossible, *(pad(part[start:][:length], length) for part in per_row)
        )
        for start in range(0, len(per_row[0]), length)
    ]


@jit
def _draw(
    kernel: FieldKernel,
    coefficients: Float[Array, " coefficients"],
    impossible: Sequence[ImpossibleCells],
    rows: Int[Array, "rows variables"],
    chosen: Int[Array, " rows"],
    uniforms: Float[Array, " rows"],
) -> _Drawn:
    codes, levels = rows.T, kernel.columns.levels
    allowed = jnp.where(possible_levels(kernel.columns.sizes, (), codes, levels), 0, -jnp.inf)
    if impossible:
        allowed += jnp.maximum(conditional_logits(impossible, codes, levels), _RULED_OUT)
    current, log_probs, of_chosen, start = [], [], jnp.zeros((levels, len(rows)), coefficients.dtype), 0
    for odds in kernel.log_odds(kernel.operands(coefficients), codes):
        bucket, size = slice(start, start := start + len(odds)), odds.shape[1] + 1
        logits = jnp.pad(odds, ((0, 0), (1, 0), (0, 0))) + allowed[bucket, :size].astype(odds.dtype)
        log_p = jax.nn.log_softmax(logits, axis=1)
        log_probs.append(log_p)
        current.append(jnp.where(codes[bucket, None] == np.arange(size)[None, :, None], log_p, 0).sum(axis=1))
        is_chosen = np.arange(bucket.start, bucket.stop)[:, None, None] == chosen[None, None]
        of_chosen += jnp.pad(
            jnp.where(is_chosen, jnp.exp(log_p), 0).sum(axis=0), ((0, levels - size), (0, 0))
        )
    cumulative = jnp.cumsum(of_chosen, axis=0)
    drawn = jnp.sum(cumulative <= uniforms[None] * cumulative[-1:], axis=0)
    return _Drawn(drawn, jnp.concatenate(current), log_probs)
