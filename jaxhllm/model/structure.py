"""Keep a model's structure static and its weights as the only leaves, and edit its tables."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxhllm._util.arrays import AnyArray
from jaxhllm.factors.tensors import Factors, Potentials, TableFactors
from jaxhllm.factors.terms import Term

_WEIGHTS = ("tables", "weights")


@jax.tree_util.register_pytree_node_class
class FixedFactors(tuple[Factors, ...]):
    """A tuple of factors whose only leaves are their weights.

    Elimination needs the factors' variables while it is traced, and `grad` takes only floats. So all other
    arrays travel in the pytree's definition, as shapes and bytes that `jit` can hash.
    """

    def tree_flatten(self) -> tuple[list[Any], Hashable]:
        weights, structure = [], []
        for batch in self:
            parts = {field.name: getattr(batch, field.name) for field in fields(batch)}
            weights += [part for name, part in parts.items() if name in _WEIGHTS]
            indices = [None if name in _WEIGHTS else _hashable(part) for name, part in parts.items()]
            structure.append((type(batch), *indices))
        return weights, tuple(structure)

    @classmethod
    def tree_unflatten(cls, structure: Any, weights: Sequence[Any]) -> FixedFactors:
        unused = iter(weights)

        def part(index: tuple[tuple[int, ...], bytes, type] | None) -> Any:
            return next(unused) if index is None else np.frombuffer(*index[1:]).reshape(index[0])

        return cls(kind(*map(part, indices)) for kind, *indices in structure)


def _hashable(array: AnyArray) -> tuple[tuple[int, ...], bytes, type]:
    dtype = np.float64 if jnp.issubdtype(array.dtype, jnp.floating) else np.int32
    return array.shape, np.asarray(array, dtype).tobytes(), dtype


def scopes(factors: Iterable[Factors]) -> set[Term]:
    """The sets of variables that these factors join."""
    return {tuple(sorted(scope)) for batch in factors for scope in batch.variables.tolist()}


def with_table(
    factors: Sequence[Factors], term: Sequence[int], table: Float[AnyArray, " *levels"], *, add: bool
) -> tuple[Factors, ...]:
    """The factors with a table for `term`, beside those that it has or in their place."""
    kept = list(factors) if add else [_without(batch, sorted(term)) for batch in factors]
    table = table if jnp.issubdtype(table.dtype, jnp.floating) else table * 1.0
    return *(batch for batch in kept if len(batch.variables)), TableFactors(np.array([term]), table[None])


def _without(batch: Factors, term: list[int]) -> Factors:
    if not isinstance(batch, Potentials) or batch.variables.shape[1] != len(term):
        return batch
    others = np.flatnonzero((np.sort(batch.variables, axis=1) != term).any(axis=1))
    if isinstance(batch, TableFactors):
        return TableFactors(batch.variables[others], batch.tables[others])
    return replace(batch, variables=batch.variables[others], weights=batch.weights[others])
