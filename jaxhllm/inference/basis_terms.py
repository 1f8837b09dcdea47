"""Terms that are weights in each variable's basis, worked on without writing them as tables.

The value of a basis function in a row is a *feature*. With some variables free and the others fixed, the weights
of the free ones are a matrix times products of the others' features. A missing cell's features are zero, which
drops the terms that have it. So one matrix serves for a set of variables, whichever others are free.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from math import prod
from operator import imul
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import NOWHERE, AnyArray, chunks, dot, namespace, ragged, starts, take
from jaxhllm.factors.tensors import expand
from jaxhllm.factors.terms import Term

Features = Float[AnyArray, "features rows"]

# On the host, products are formed this many at a time. They then stay in the cache, which is several times faster.
_PRODUCTS = 2**16


class Slice(NamedTuple):
    """The sum of some terms as a function of the variables that they share, with all others fixed."""

    widths: tuple[int, ...]
    parts: list[tuple[Float[AnyArray, "weights products"], Int[np.ndarray, "others products"]]]
    """For each number of other variables, a matrix, and the features whose products it multiplies."""

    def weights(self, features: Features) -> Float[AnyArray, "*widths rows"]:
        """Each row's weights for the shared variables. The last axis has length one if all rows have the same."""
        total: Any = 0
        on_host = namespace(features, self.parts[0][0]) is np
        multiply, step = (
            (np.matmul, max(16, _PRODUCTS // max(features.shape[1], 1))) if on_host else (dot, NOWHERE)
        )
        for matrix, others in self.parts:
            if not len(others):
                total = total + matrix.sum(axis=1, keepdims=True)
                continue
            for first in range(0, matrix.shape[1], step):
                part = slice(first, first + step)
                products = reduce(imul, (take(features, numbers) for numbers in others[:, part]))
                total = total + multiply(matrix[:, part], products)
        return total.reshape(*self.widths, -1)


@dataclass(frozen=True, eq=False)
class BasisTerms:
    """What `unpack_bases` returns. Only the weights may be traced."""

    terms: Sequence[tuple[Term, AnyArray]]
    matrices: Sequence[Float[np.ndarray, "levels width"]]
    _slices: dict[Term, Slice] = field(default_factory=dict, init=False, repr=False)

    @property
    def scopes(self) -> list[Term]:
        return [scope for scope, _ in self.terms]

    @cached_property
    def first(self) -> Int[np.ndarray, " variables"]:
        """The number of each variable's first feature."""
        return starts(self._widths)

    @cached_property
    def widest(self) -> int:
        """The most features and products that one variable's slice needs for a row."""
        products = (
            sum(self.terms[index][1].size for index in indices) // max(width, 1)
            for indices, width in zip(self._terms_of, self._widths, strict=True)
        )
        return int(self._widths.sum() + max(products))

    def features(self, columns: Int[AnyArray, "variables rows"]) -> Features:
        values, owners, firsts = self._values
        return take(values, firsts + 1 + take(columns, owners))

    def slice(self, shared: Term) -> Slice:
        """Of all terms that have these variables, which are in ascending order."""
        if shared not in self._slices:
            indices = set.intersection(*(self._terms_of[variable] for variable in shared))
            self._slices[shared] = self._slice(shared, sorted(indices))
        return self._slices[shared]

    def tables(
        self, free: Sequence[int], columns: Int[AnyArray, "variables rows"]
    ) -> Iterator[tuple[Term, Float[AnyArray, "*levels rows"]]]:
        """The terms of the free variables as tables over those alone, with all others fixed at their codes."""
        is_free = np.zeros(len(self.matrices), bool)
        is_free[list(free)] = True
        features = self.features(namespace(columns).where(is_free[:, None], -1, columns))
        places = sorted(free)
        for shared in sorted({tuple(row.nonzero()[0].tolist()) for row in self._distinct(places)} - {()}):
            shared = tuple(places[axis] for axis in shared)
            matrices = [self.matrices[variable] for variable in shared]
            yield shared, expand(self.slice(shared).weights(features), matrices)

    def energy(self, columns: Int[AnyArray, "variables rows"]) -> Float[AnyArray, " rows"]:
        """For each row, the sum of the terms that have no missing cell in it."""
        xp = namespace(columns, self.terms[0][1])
        parts = chunks(max(columns.shape[1], 1), 16 * self.widest) if xp is np else [slice(None)]
        return xp.concatenate([self.energy_at(self.features(columns[:, rows])) for rows in parts])

    def energy_at(self, features: Features) -> Float[AnyArray, " rows"]:
        total: Any = 0
        for variable, part in self._each_once.items():
            first = self.first[variable]
            total = total + (part.weights(features) * features[first : first + part.widths[0]]).sum(axis=0)
        return total

    def astype(self, dtype: Any) -> BasisTerms:
        terms = [(scope, weights.astype(dtype)) for scope, weights in self.terms]
        return BasisTerms(terms, [matrix.astype(dtype) for matrix in self.matrices])

    def _distinct(self, free: list[int]) -> list[np.ndarray]:
        """The different ways in which the terms overlap these variables."""
        overlaps = np.ascontiguousarray(self._members[:, free])
        rows = set(overlaps.view(f"V{len(free)}").ravel().tolist())
        return [np.frombuffer(row, bool) for row in rows]

    def _slice(self, shared: Term, indices: Sequence[int]) -> Slice:
        terms = [self.terms[index] for index in indices]
        widths = tuple(max(weights.shape[scope.index(one)] for scope, weights in terms) for one in shared)
        xp, by_count = namespace(terms[0][1]), defaultdict(list)
        for scope, weights in terms:
            others = [variable for variable in scope if variable not in shared]
            weights = weights.transpose([scope.index(variable) for variable in (*shared, *others)])
            own, rest = weights.shape[: len(shared)], weights.shape[len(shared) :]
            if own != widths:
                padding = [(0, width - length) for width, length in zip(widths, own, strict=True)]
                weights = xp.pad(weights, padding + [(0, 0)] * len(rest))
            features = self.first[others, None] + np.indices(rest).reshape(len(rest), prod(rest))
            by_count[len(others)].append((weights.reshape(prod(widths), -1), features))
        parts = []
        for blocks in by_count.values():
            matrix, features = (
                xp.hstack([block[0] for block in blocks]),
                np.hstack([block[1] for block in blocks]),
            )
            # The padding of a batch would only be multiplied by zero.
            used = matrix.any(axis=0) | (np.arange(matrix.shape[1]) == 0) if xp is np else slice(None)
            parts.append((matrix[:, used], features[:, used]))
        return Slice(widths, parts)

    @cached_property
    def _each_once(self) -> dict[int, Slice]:
        """Slices that have every term once, at its widest variable, which leaves the fewest products."""
        by_variable = defaultdict(list)
        for index, (scope, weights) in enumerate(self.terms):
            by_variable[scope[int(np.argmax(weights.shape))]].append(index)
        return {variable: self._slice((variable,), indices) for variable, indices in by_variable.items()}

    @cached_property
    def _widths(self) -> Int[np.ndarray, " variables"]:
        return np.array([matrix.shape[1] for matrix in self.matrices])

    @cached_property
    def _members(self) -> np.ndarray:
        members = np.zeros((len(self.terms), len(self.matrices)), bool)
        for row, scope in zip(members, self.scopes, strict=True):
            row[list(scope)] = True
        return members

    @cached_property
    def _terms_of(self) -> list[set[int]]:
        return [set(np.flatnonzero(column).tolist()) for column in self._members.T]

    @cached_property
    def _values(self) -> tuple[np.ndarray, Int[np.ndarray, " features"], Int[np.ndarray, "features 1"]]:
        """Every feature at a missing cell and at each level, in one array; its variable; and where it begins."""
        values = np.concatenate([np.pad(matrix.T, [(0, 0), (1, 0)]).ravel() for matrix in self.matrices])
        owners = ragged(self._widths)[0]
        lengths = np.array([1 + len(matrix) for matrix in self.matrices])[owners]
        return values.astype(self.terms[0][1].dtype), owners, starts(lengths)[:, None].astype(np.int32)
