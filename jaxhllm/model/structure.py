"""Keep a model's structure static and its weights as the only leaves, and edit its tables."""

import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxhllm._util.arrays import AnyArray
from jaxhllm.data.variables import Variables
from jaxhllm.factors.tensors import Factors, Potentials, TableFactors
from jaxhllm.factors.terms import Term
from jaxhllm.model.report import NO_FIT, Report

_WEIGHTS = ("tables", "weights")


@dataclass(frozen=True)
class _Origin:
    """A report and the weights that it is about. All are equal, so that `jit` does not tell models apart by them."""

    report: Report = field(compare=False)
    weights: list[weakref.ref] = field(compare=False)

    def report_of(self, weights: Sequence[Any]) -> Report:
        same = [id(own()) for own in self.weights if own() is not None] == list(map(id, weights))
        return self.report if same and self.weights else NO_FIT


@jax.tree_util.register_pytree_node_class
class FixedFactors(tuple[Factors, ...]):
    """A tuple of factors whose only leaves are their weights.

    Elimination needs the factors' variables while it is traced, and `grad` takes only floats. So all other
    arrays travel in the pytree's definition, as shapes and bytes that `jit` can hash.

    The report stays with the very arrays that it is about. A tree that is rebuilt from others has `NO_FIT`.
    """

    report: Report

    def __new__(cls, factors: Iterable[Factors], report: Report = NO_FIT) -> Self:
        fixed = super().__new__(cls, factors)
        fixed.report = report
        return fixed

    def tree_flatten(self) -> tuple[list[Any], Hashable]:
        weights, structure = [], []
        for batch in self:
            parts = {part.name: getattr(batch, part.name) for part in fields(batch)}
            weights += [part for name, part in parts.items() if name in _WEIGHTS]
            indices = [None if name in _WEIGHTS else _hashable(part) for name, part in parts.items()]
            structure.append((type(batch), *indices))
        described = [] if self.report.learner == NO_FIT.learner else list(map(weakref.ref, weights))
        return weights, (tuple(structure), _Origin(self.report, described))

    @classmethod
    def tree_unflatten(cls, definition: Any, weights: Sequence[Any]) -> FixedFactors:
        (structure, origin), unused = definition, iter(weights)

        def part(index: tuple[tuple[int, ...], bytes, type] | None) -> Any:
            return next(unused) if index is None else np.frombuffer(*index[1:]).reshape(index[0])

        return cls((kind(*map(part, indices)) for kind, *indices in structure), origin.report_of(weights))


def training_frequencies(nodes: Variables, factors: Sequence[Factors]) -> Mapping[Hashable, np.ndarray]:
    """None are known for weights that were replaced. After `jit` the nodes may even be those of another model."""
    replaced = isinstance(factors, FixedFactors) and factors.report.learner == NO_FIT.learner
    return {} if replaced else nodes.frequencies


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
