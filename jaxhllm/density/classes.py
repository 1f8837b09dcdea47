"""A rough latent class model of the rows. Chains jump to its draws, and annealing starts from it.

It has a class in every mode of the rows, so no chain needs to cross between modes one column at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import AnyArray, dot
from jaxhllm._util.compiling import jit
from jaxhllm.data.variables import MISSING
from jaxhllm.density.energy import Codes, Structure, by_group
from jaxhllm.density.noise import Seed, derived, uniforms
from jaxhllm.inference.elimination import draw

_STEPS = 30
# Each class counts this many rows that are spread as the whole table's are.
_SMOOTHING = 1.0


class Classes(NamedTuple):
    log_priors: Float[AnyArray, " classes"]
    tables: tuple[Float[AnyArray, "members levels classes"], ...]
    """For each group, the log-probability of each level."""

    @classmethod
    def of(cls, structure: Structure, codes: Codes, count: int, seed: Seed) -> Classes:
        """By a fixed number of steps of EM. Cells may be missing."""
        return _fit(structure, codes, uniforms(seed, count, codes.shape[1]))

    def joint(self, structure: Structure, codes: Codes) -> Float[Array, "classes rows"]:
        """The log-probability of each class together with each row's observed cells."""
        total = jnp.asarray(self.log_priors)[:, None]
        for table, own in zip(self.tables, by_group(structure, codes), strict=True):
            total += dot(table.reshape(-1, table.shape[2]).T, _indicators(own, table.shape[1]))
        return total

    def at(self, chosen: Float[Array, "classes rows"]) -> list[Float[Array, "members levels rows"]]:
        """The tables of each row's class."""
        return [
            dot(table.reshape(-1, len(chosen)), chosen).reshape(*table.shape[:2], -1) for table in self.tables
        ]

    def complete(self, structure: Structure, codes: Codes, seed: Seed) -> tuple[Array, Array]:
        """Draw each row's class, and its missing cells."""
        chosen = pick(self.joint(structure, codes), derived(seed, 0))
        numbers = by_group(structure, uniforms(derived(seed, 1), *codes.shape))
        drawn = [
            own < jnp.exp(table[:, 1]) if table.shape[1] == 2 else draw(jnp.swapaxes(table, 0, 1), own)
            for table, own in zip(self.at(chosen), numbers, strict=True)
        ]
        return chosen, jnp.where(codes == MISSING, jnp.concatenate(drawn, dtype=codes.dtype), codes)


def pick(logits: Float[Array, "classes rows"], seed: Seed) -> Float[Array, "classes rows"]:
    """The indicators of a class for each row, by the largest of the logits plus Gumbel noise."""
    noisy = logits - jnp.log(-jnp.log(uniforms(seed, *logits.shape) + 2**-26))
    return jax.nn.one_hot(noisy.argmax(axis=0), len(logits), axis=0, dtype=logits.dtype)


def _indicators(codes: Int[Array, "members rows"], levels: int) -> Float[Array, "cells rows"]:
    found = codes[:, None] == jnp.arange(levels)[None, :, None]
    return found.reshape(-1, codes.shape[1]).astype(jnp.float32)


@jit
def _fit(structure: Structure, codes: Codes, noise: Float[Array, "classes rows"]) -> Classes:
    def maximised(shares: Array) -> Classes:
        tables = []
        for group, own in zip(structure.groups, by_group(structure, codes), strict=True):
            counts = dot(_indicators(own, group.log_shares.shape[1]), shares.T)
            counts = (
                counts.reshape(*group.log_shares.shape, -1)
                + _SMOOTHING * jnp.exp(group.log_shares)[..., None]
            )
            tables.append(jnp.log(counts / counts.sum(axis=1, keepdims=True) + 1e-30))
        sizes = shares.sum(axis=1) + _SMOOTHING
        return Classes(jnp.log(sizes / sizes.sum()), tuple(tables))

    def step(_: Array, classes: Classes) -> Classes:
        return maximised(jax.nn.softmax(classes.joint(structure, codes), axis=0))

    return jax.lax.fori_loop(0, _STEPS, step, maximised(jax.nn.softmax(50 * noise, axis=0)))
