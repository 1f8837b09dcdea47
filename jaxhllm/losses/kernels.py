"""Likelihoods of padded factor tensors, as pure jitted functions. Their gradients come from autodiff."""

from collections.abc import Sequence
from functools import partial
from math import prod

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import PRECISION, AnyArray, sum_by, take
from jaxhllm.factors.basis import helmert, strides
from jaxhllm.factors.kronecker import along_axes
from jaxhllm.factors.tensors import Factors, TableFactors, constraints, potentials, tallies
from jaxhllm.losses.conditionals import Conditionals, conditional_logits, possible_levels
from jaxhllm.losses.pseudo import Pseudo
from jaxhllm.losses.states import MAX_STATES, possible_states, state_tallies


@jax.jit
def energy(factors: Sequence[Factors], codes: Int[AnyArray, "rows variables"]) -> Float[Array, " rows"]:
    """The sum of all log-potentials, which is the log-probability up to a constant.

    Args:
        factors: Batches of terms, such as those of `pack_tables` or a model's `factors`.
        codes: The level of each variable in each row, counted from zero. They are not checked.

    Returns:
        The energy of each row.

    >>> agree = TableFactors(np.array([[0, 1]]), np.eye(2)[None])
    >>> energy([agree], np.array([[0, 0], [0, 1]])).tolist()
    [1.0, 0.0]
    """
    chex.assert_rank(codes, 2)
    values = (batch.log_potentials(take(codes.T, batch.variables)).sum(axis=0) for batch in factors)
    return sum(values, jnp.zeros(len(codes)))


@partial(jax.jit, static_argnames="sizes")
def log_partition(factors: Sequence[Factors], sizes: tuple[int, ...]) -> Float[Array, ""]:
    """The log of the sum of `exp(energy)` over all states of variables with `sizes` levels.

    Its gradient in a table is that table's marginal distribution. The cost grows with the number of
    states, and hardly with the number of factors.

    Args:
        factors: Batches of terms, such as those of `pack_tables` or a model's `factors`.
        sizes: The number of levels of each variable.

    Returns:
        log Z.

    >>> agree = TableFactors(np.array([[0, 1]]), np.log([[[3.0, 1.0], [1.0, 3.0]]]))
    >>> round(float(jnp.exp(log_partition([agree], (2, 2)))), 3)
    8.0
    """
    energies = state_energies(factors, sizes)
    return jax.nn.logsumexp(energies, where=possible_states(sizes, constraints(factors)))


def state_energies(factors: Sequence[Factors], sizes: tuple[int, ...]) -> Float[Array, " states"]:
    """The energy of every state, with the last variable changing fastest. Impossible cells are not counted."""
    if prod(sizes) > MAX_STATES:
        raise ValueError(f"There are {prod(sizes):,} states, and at most {MAX_STATES:,} can be enumerated.")
    grids = (_coefficient_grid(batch.dense(), sizes) for batch in potentials(factors))
    energies = along_axes([helmert(size)[None] for size in sizes], sum(grids, jnp.zeros(prod(sizes)))[None])[
        0
    ]
    for batch in tallies(factors):
        levels = jnp.full(len(sizes), -1).at[batch.variables[0]].set(batch.levels[0])
        energies += take(batch.weights[0], state_tallies(sizes, levels))
    return energies


@partial(jax.jit, static_argnames="sizes")
def pseudo_log_likelihood(
    factors: Sequence[Factors], codes: Int[AnyArray, "rows variables"], sizes: tuple[int, ...]
) -> Float[Array, " rows"]:
    """For each row, the sum over variables of `log p(variable given all others)`.

    Args:
        factors: Batches of terms, such as those of `pack_tables` or a model's `factors`.
        codes: The level of each variable in each row, counted from zero. They are not checked.
        sizes: The number of levels of each variable.

    Returns:
        One number for each row, in nats.

    >>> agree = TableFactors(np.array([[0, 1]]), np.log([[[3.0, 1.0], [1.0, 3.0]]]))
    >>> round(float(jnp.exp(pseudo_log_likelihood([agree], np.array([[0, 0]]), (2, 2))[0])), 4)
    0.5625
    """
    chex.assert_shape(codes, (None, len(sizes)))
    codes = jnp.asarray(codes).T
    logits = conditional_logits([*potentials(factors), *tallies(factors)], codes, max(2, *sizes))
    possible = possible_levels(sizes, constraints(factors), codes)
    losses = (
        Pseudo().column_losses(Conditionals.of(logits[:, 1:] - logits[:, :1], codes, possible)).sum(axis=0)
    )
    return energy(constraints(factors), codes.T) - losses


def _coefficient_grid(batch: TableFactors, sizes: tuple[int, ...]) -> Float[Array, " states"]:
    """The tables in each variable's Helmert basis, added up in one array with an axis per variable."""
    coefficients = jnp.asarray(batch.tables)
    count, *shape = coefficients.shape
    cells = jnp.zeros(count, jnp.int32)
    distinct, size_number = np.unique(sizes, return_inverse=True)
    for axis, length in enumerate(shape):
        variables = batch.variables[:, axis]
        inverses = np.zeros((len(distinct), length, length))
        for inverse, size in zip(inverses, distinct, strict=True):
            inverse[:size, :size] = helmert(int(size))[:length, :length] / size
        matrices = take(inverses.astype(coefficients.dtype), take(size_number, variables))
        real = np.arange(length) < take(np.array(sizes), variables)[:, None]
        coefficients = jnp.where(real.reshape(count, length, *[1] * (len(shape) - 1)), coefficients, 0.0)
        coefficients = jnp.einsum("fl...,flc->f...c", coefficients, matrices, precision=PRECISION)
        offsets = take(strides(sizes), variables)[:, None] * jnp.arange(length, dtype=jnp.int32)
        cells = cells[..., None] + offsets.reshape(count, *[1] * axis, length)
    return sum_by(cells, coefficients, prod(sizes))
