"""Uniform numbers from an integer hash. On a CPU, JAX's generators take as long as the rest of a sweep."""

from math import prod

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from jaxhllm._util.arrays import AnyArray

type Seed = UInt32[AnyArray, ""]


def new_seed(rng: np.random.Generator) -> Seed:
    return rng.integers(2**32, size=(), dtype=np.uint32)


def derived(seed: Seed, number: AnyArray | int) -> Array:
    """Another seed for each number."""
    return _mixed(_mixed(jnp.asarray(number).astype(jnp.uint32) + 1) ^ seed)


def uniforms(seed: Seed, *shape: int) -> Float[Array, " ..."]:
    """Numbers in [0, 1), with 24 bits each."""
    bits = derived(seed, jnp.arange(prod(shape), dtype=jnp.uint32).reshape(shape))
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) / 2**24


def _mixed(bits: Array) -> Array:
    """The last step of MurmurHash3, after which each bit depends on all others."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16
