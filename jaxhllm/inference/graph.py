"""Factors of every kind as one flat array of log-potentials, with the index tables that read it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm._util.arrays import NOWHERE, AnyArray, namespace, starts, take
from jaxhllm.factors.tensors import (
    AgreementFactors,
    Factors,
    ImpossibleCells,
    TableFactors,
    potentials,
    tallies,
    unpack_bases,
)
from jaxhllm.inference.basis_terms import BasisTerms

# On the host, rows are scored in chunks of this many table look-ups, which fit in the processor's cache.
_LOOK_UPS = 2**17


class Tally(NamedTuple):
    """A factor of how many variables are *on*, as in a sum score. Its value is `values[start + that number]`."""

    levels: Int[AnyArray, " variables"]
    """The level of each variable that is on. One that is not counted has a level that no code equals."""
    start: Int[AnyArray, ""]

    def on(self, columns: Int[AnyArray, "variables rows"]) -> Bool[AnyArray, "variables rows"]:
        return columns == self.levels[:, None]

    @property
    def counted(self) -> Int[np.ndarray, " counted"]:
        return np.flatnonzero(self.levels != NOWHERE)


@dataclass(frozen=True, eq=False)
class FactorGraph:
    """A factor's value at a state is `values[start + sum(strides * state[variables])]`.

    Terms in a basis are not among these tables. Only `values` and their weights may be traced. Unused axes, and
    those of constant variables, have the variable `len(sizes)` and the stride zero.
    """

    sizes: tuple[int, ...]
    variables: Int[np.ndarray, "factors order"]
    strides: Int[np.ndarray, "factors order"]
    starts: Int[np.ndarray, " factors"]
    values: Float[AnyArray, " cells"]
    tally: Tally | None = None
    basis_terms: BasisTerms | None = None

    @classmethod
    def of(cls, factors: Sequence[Factors], sizes: tuple[int, ...]) -> FactorGraph:
        """The graph of a model's factors, whose variables have these numbers of levels."""
        batches = [dense for batch in factors for dense in _as_tables(batch, np.array(sizes))]
        count = sum(len(batch.variables) for batch in batches)
        order = max((batch.variables.shape[1] for batch in batches), default=1)
        variables, strides = np.full((count, order), len(sizes), np.int32), np.zeros((count, order), np.int32)
        lengths, first = np.zeros(count, np.int64), 0
        for batch in batches:
            length, *shape = batch.tables.shape
            rows, products = slice(first, first + length), np.cumprod([1, *shape[::-1]])[::-1]
            variables[rows, : len(shape)], strides[rows, : len(shape)] = batch.variables, products[1:]
            lengths[rows], first = products[0], first + length
        unused = np.array([*sizes, 1])[variables] == 1
        variables[unused], strides[unused] = len(sizes), 0

        weights = [
            batch.tables if isinstance(batch, TableFactors) else batch.weights
            for batch in potentials(factors)
        ]
        tally, counted = None, tallies(factors)
        xp = namespace(*weights, *(batch.weights for batch in counted))
        dtype = np.float64 if xp is np else xp.result_type(float, *weights)
        tables = [batch.tables for batch in batches]
        if counted:
            (batch,), levels = counted, np.full(len(sizes), NOWHERE, np.int32)
            levels[batch.variables] = batch.levels
            tally, tables = Tally(levels, np.array(lengths.sum(), np.int32)), [*tables, batch.weights]
        values = xp.concatenate([xp.zeros(0, dtype), *(xp.asarray(table, dtype).ravel() for table in tables)])
        terms, matrices = unpack_bases(factors, sizes)
        basis_terms = BasisTerms(terms, matrices) if terms else None
        return cls(sizes, variables, strides, starts(lengths).astype(np.int32), values, tally, basis_terms)

    @classmethod
    def of_scopes(
        cls, sizes: Sequence[int], scopes: Iterable[Sequence[int]], values: AnyArray | None = None
    ) -> FactorGraph:
        """A factor for each scope. Their tables lie one after another in `values`, which are zero by default.

        >>> FactorGraph.of_scopes((2, 3), [(0,), (0, 1)]).factors
        [([0], [1], 0), ([0, 1], [3, 1], 2)]
        """
        scopes, unused = list(scopes), len(sizes)
        order = max([1, *map(len, scopes)])
        padded = [(*scope, *[unused] * (order - len(scope))) for scope in scopes]
        variables = np.array(padded, np.int32).reshape(-1, order)
        shapes = np.array([*sizes, 1])[variables]
        lengths = shapes.prod(axis=1)
        strides = np.where(shapes > 1, lengths[:, None] // shapes.cumprod(axis=1), 0).astype(np.int32)
        variables[shapes == 1] = unused
        values = np.broadcast_to(0.0, lengths.sum()) if values is None else values
        return cls(tuple(sizes), variables, strides, starts(lengths).astype(np.int32), values)

    @property
    def factors(self) -> list[tuple[list[int], list[int], int]]:
        """Each factor's variables, their strides and its start, without the unused axes."""
        rows = zip(self.variables.tolist(), self.strides.tolist(), self.starts.tolist(), strict=True)
        return [([*compress(scope, steps)], [*filter(None, steps)], start) for scope, steps, start in rows]

    @cached_property
    def neighbours(self) -> list[int]:
        """For each variable, the others that share a factor with it, as the bits of an integer."""
        masks = [0] * (len(self.sizes) + 1)
        tallied = self.tally.counted.tolist() if self.tally else []
        for scope in [
            *self.variables.tolist(),
            tallied,
            *(self.basis_terms.scopes if self.basis_terms else ()),
        ]:
            mask = as_bits(scope)
            for variable in scope:
                masks[variable] |= mask
        return [mask & ~as_bits([variable, len(self.sizes)]) for variable, mask in enumerate(masks[:-1])]

    @cached_property
    def factors_of(self) -> list[Int[np.ndarray, " degree"]]:
        """For each variable, the factors that it is in."""
        ends = np.cumsum(np.bincount(self.variables.ravel(), minlength=len(self.sizes) + 1))
        by_variable = np.argsort(self.variables, axis=None, kind="stable") // self.variables.shape[1]
        return np.split(by_variable, ends[:-1])[:-1]

    @cached_property
    def support(self) -> FactorGraph:
        """The graph that gives every possible state an energy of zero. It needs values on the host."""
        impossible = np.isneginf(self.values)
        kept = np.unique(np.searchsorted(self.starts, np.flatnonzero(impossible), side="right") - 1)
        return replace(self.select(kept), values=np.where(impossible, -np.inf, 0.0))

    def select(self, factors: Int[np.ndarray, " chosen"]) -> FactorGraph:
        """The graph with only these tables, and no other factors."""
        variables, strides, firsts = self.variables[factors], self.strides[factors], self.starts[factors]
        return FactorGraph(self.sizes, variables, strides, firsts, self.values)

    def with_likelihoods(self, likelihoods: Mapping[int, Float[np.ndarray, " levels"]]) -> FactorGraph:
        """The graph given uncertain evidence, whose probability at each level of some variables is this."""
        if not likelihoods:
            return self
        with np.errstate(divide="ignore"):
            logs = np.log(np.concatenate(list(likelihoods.values()))).astype(self.values.dtype)
        added = FactorGraph.of_scopes(self.sizes, [(variable,) for variable in likelihoods])
        padding = [(0, 0), (0, self.variables.shape[1] - 1)]
        return replace(
            self,
            variables=np.vstack(
                [self.variables, np.pad(added.variables, padding, constant_values=len(self.sizes))]
            ),
            strides=np.vstack([self.strides, np.pad(added.strides, padding)]),
            starts=np.append(self.starts, len(self.values) + added.starts),
            values=np.append(self.values, logs),
        )

    def reach(self, sources: int, within: int) -> int:
        """The variables that paths from `sources` arrive at without leaving `within`. All are bit sets."""
        reached = frontier = sources
        while frontier and within & ~reached:
            near = 0
            for variable in from_bits(frontier):
                near |= self.neighbours[variable]
            frontier = near & within & ~reached
            reached |= frontier
        return reached

    def cells(self, codes: Int[np.ndarray, "*rows variables"]) -> Int[np.ndarray, "*rows factors"]:
        """For complete rows, the position in `values` of each factor's cell."""
        cells = self.starts
        for variables, strides in zip(self.variables.T, self.strides.T, strict=True):
            cells = cells + codes.take(variables, axis=-1, mode="clip") * strides
        return cells

    def energy(self, codes: Int[AnyArray, "rows variables"]) -> Any:
        """For each row, the sum of the factors that have no missing cell in it."""
        energies = self._tally_energy(codes.T)
        if self.basis_terms:
            energies = energies + self.basis_terms.energy(codes.T)
        if namespace(self.values, codes) is not np:
            return energies + self._energy(codes.T)
        # Factors are grouped by order, so that one large term does not pad the look-ups of all others.
        orders = np.where(self.strides > 0, 1 + np.arange(self.strides.shape[1]), 1).max(axis=1)
        columns = np.ascontiguousarray(codes.T, np.int32)
        for order in np.unique(orders):
            group = self.select(np.flatnonzero(orders == order))
            group = replace(group, variables=group.variables[:, :order], strides=group.strides[:, :order])
            step = max(16, _LOOK_UPS // len(group.starts))
            for first in range(0, len(codes), step):
                energies[first : first + step] += group._energy(columns[:, first : first + step])
        return energies

    def _tally_energy(self, columns: Int[AnyArray, "variables rows"]) -> Any:
        if self.tally is None:
            return np.zeros(columns.shape[1], self.values.dtype)
        values = take(self.values, self.tally.start + self.tally.on(columns).sum(axis=0))
        return namespace(values).where(columns[self.tally.counted].min(axis=0) >= 0, values, 0.0)

    def _energy(self, columns: Int[AnyArray, "variables rows"]) -> Any:
        steps = take(columns, self.variables.T) * self.strides.T[:, :, None]
        values = take(self.values, self.starts[:, None] + steps.sum(axis=0, dtype=np.int32))
        return namespace(values).where(steps.min(axis=0) >= 0, values, 0.0).sum(axis=0)


def cell_offsets(shape: Sequence[int], strides: Sequence[int]) -> Int[np.ndarray, " cells"]:
    """For each cell of a table of this shape, in order, the sum of its levels times the strides.

    With a stride of zero for each axis that a smaller table lacks, this is the cell of the smaller table.

    >>> cell_offsets((2, 3), (0, 1)).tolist()
    [0, 1, 2, 0, 1, 2]
    """
    offsets = np.zeros(1, np.int32)
    for size, stride in zip(shape, strides, strict=True):
        offsets = (offsets[:, None] + stride * np.arange(size, dtype=np.int32)).ravel()
    return offsets


def as_bits(variables: Sequence[int]) -> int:
    """A set of variables as the bits of an integer, on which set operations are quick.

    >>> list(from_bits(as_bits([3, 0]) | as_bits([70])))
    [0, 3, 70]
    """
    bits = 0
    for variable in variables:
        bits |= 1 << variable
    return bits


def from_bits(bits: int) -> Iterator[int]:
    """The variables of a bit set, in ascending order."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def _as_tables(batch: Factors, sizes: Int[np.ndarray, " variables"]) -> Iterator[TableFactors]:
    if isinstance(batch, TableFactors):
        yield batch
    elif isinstance(batch, AgreementFactors):
        # One many-levelled column must not enlarge the tables of all other terms.
        longest = sizes[batch.variables].max(axis=1)
        for length in np.unique(longest):
            group = np.flatnonzero(longest == length)
            yield AgreementFactors(
                batch.variables[group], batch.weights[group], batch.labels[:, :length]
            ).dense()
    elif isinstance(batch, ImpossibleCells):
        for index, variables in enumerate(np.asarray(batch.variables)):
            yield TableFactors(variables[None], batch.table(index, sizes[variables].tolist())[None])
