"""Variable elimination for rows that stay the same while the factors change, as they do in EM.

A message depends only on the cells behind it, so it is worked out once for each pattern of those cells
rather than once for each row. The gradient of the summed log-weights, which is the expected count of every
cell of every factor, comes from one sweep back. Arrays have a first axis for several sets of factors.

`elimination.eliminate` gives the same numbers and serves all queries, but is too slow for EM: see "The expected
counts" in docs/benchmarks.md.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from math import prod
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm.data.variables import MISSING
from jaxhllm.inference.graph import FactorGraph, as_bits
from jaxhllm.inference.planning import plan

# With log-potentials between this and zero, twice `_MOST_UNSCALED` factors multiply without underflow.
LOWEST = -35.0
_MOST_UNSCALED = 8
_SMALLEST_SHARE = 1e-140

Values = Float[np.ndarray, "sets *scope patterns"]
PerRow = Float[np.ndarray, "sets rows"]
PerCell = Float[np.ndarray, "sets cells"]


class _Message(NamedTuple):
    slot: int
    scope: tuple[int, ...]
    """Places in the order of elimination, falling, so that the next to go is the last axis."""
    patterns: int
    of_row: Int[np.ndarray, " rows"]
    unscaled: int
    """How many factors were multiplied into it since it was last scaled."""


class _Input(NamedTuple):
    slot: int
    patterns: int
    picks: Int[np.ndarray, " patterns"] | None
    lacking: tuple[int, ...]
    """The axes of the product that it does not have."""


@dataclass
class _Sweep:
    """A flow is the expected number of observations with each pattern and each state of a message's scope."""

    tables: PerCell
    values: list[Any]
    log_weights: PerRow
    flows: dict[int, Values]
    counts: PerCell


class _Product(NamedTuple):
    slot: int
    inputs: tuple[_Input, _Input]

    def forward(self, sweep: _Sweep) -> Values:
        parts = []
        for slot, _, picks, lacking in self.inputs:
            values = sweep.values[slot] if picks is None else sweep.values[slot].take(picks, axis=-1)
            parts.append(np.expand_dims(values, lacking) if lacking else values)
        return parts[0] * parts[1]

    def backward(self, sweep: _Sweep, flow: Values) -> None:
        for slot, patterns, picks, lacking in self.inputs:
            own = flow.sum(axis=lacking) if lacking else flow
            sweep.flows[slot] = own if picks is None else _add_up(own, picks, patterns)


class _Sum(NamedTuple):
    """Multiply a message by a variable's own factors, and sum that variable out: a matrix product."""

    slot: int
    source: int
    cells: slice
    shape: tuple[int, int, int]
    """The table's states of the message's other variables, of new ones, and of the eliminated one."""
    sizes: tuple[int, ...]
    axes: tuple[int, ...] | None
    """The transposition that sorts the result's scope."""

    def forward(self, sweep: _Sweep) -> Values:
        table, source = self._operands(sweep)
        values = (table @ source).reshape(len(table), *self.sizes, -1)
        return values if self.axes is None else values.transpose(self.axes)

    def backward(self, sweep: _Sweep, flow: Values) -> None:
        table, source = self._operands(sweep)
        ratios = flow / sweep.values[self.slot]
        ratios = ratios if self.axes is None else ratios.transpose(np.argsort(self.axes))
        ratios = ratios.reshape(*table.shape[:3], -1)
        sweep.counts[:, self.cells] = (ratios @ source.mT).reshape(len(table), -1)
        sweep.flows[self.source] = (source * (table.mT @ ratios)).reshape(
            len(table), *sweep.values[self.source].shape[1:]
        )

    def _operands(self, sweep: _Sweep) -> tuple[np.ndarray, np.ndarray]:
        source, (others, _, own) = sweep.values[self.source], self.shape
        table = sweep.tables[:, self.cells].reshape(-1, *self.shape)
        return table, source.reshape(len(source), others, own, -1)


class _Scaling(NamedTuple):
    slot: int
    source: int
    of_row: Int[np.ndarray, " rows"]

    def forward(self, sweep: _Sweep) -> Values:
        values = sweep.values[self.source]
        tops = values.max(axis=tuple(range(1, values.ndim - 1)), keepdims=True)
        sweep.log_weights += np.log(tops.reshape(len(tops), -1)).take(self.of_row, axis=1)
        return np.maximum(values / tops, _SMALLEST_SHARE)

    def backward(self, sweep: _Sweep, flow: Values) -> None:
        sweep.flows[self.source] = flow


class Circuit:
    """The elimination of a graph's structure for some rows. It raises a ValueError if that is too wide.

    >>> from jaxhllm.factors.tensors import TableFactors
    >>> graph = FactorGraph.of([TableFactors(np.array([[0, 1]]), np.zeros((1, 2, 2)))], (2, 2))
    >>> logs, expected = Circuit(graph, np.array([[0, -1], [1, 1]])).run(np.log([[0.1, 0.3, 0.4, 0.2]]))
    >>> np.exp(logs).round(6).tolist(), expected(np.array([8.0, 1.0])).round(6).tolist()
    ([[0.4, 0.2]], [[2.0, 6.0, 0.0, 1.0]])
    """

    def __init__(self, graph: FactorGraph, codes: Int[np.ndarray, "rows variables"]) -> None:
        self._rows, self._cells, self.size = len(codes), len(graph.values), 0
        self._steps: list[_Product | _Sum | _Scaling] = []
        self._constants: list[Values | None] = []
        self._entries: list[Int[np.ndarray, "2 entries"]] = [np.zeros((2, 0), int)]
        self._table_cells = 0
        columns = np.ascontiguousarray(codes.T)
        graph, originals = _cut(graph, (columns != MISSING).all(axis=1))
        order = _order(graph)
        places = dict(zip(order, count()))
        self._sizes = [graph.sizes[variable] for variable in order]
        factors, waiting = defaultdict(list), defaultdict(list)
        for scope, strides, start in zip(*(part.tolist() for part in _indices(graph)), strict=True):
            axes = {
                places[variable]: stride for variable, stride in zip(scope, strides, strict=True) if stride
            }
            factors[min(axes, default=len(order))].append((start, axes))
        # One more variable, of one level, takes the factors that have none.
        self._sizes.append(1)
        for place, variable in enumerate([*order, None]):
            own = np.full(self._rows, MISSING) if variable is None else columns[originals[variable]]
            if not waiting[place] or (own != MISSING).any():
                waiting[place].append(self._evidence(place, own))
            message = self._scaled(self._sum(self._product(waiting.pop(place)), factors[place]))
            waiting[message.scope[-1] if message.scope else None].append(message)
        self._last = self._scaled(self._product(waiting[None]), always=True)
        self._sources, self._targets = np.hstack(self._entries)

    def run(self, logs: PerCell) -> tuple[PerRow, Callable[[np.ndarray], PerCell]]:
        """Each row's log-weight, and a function from the rows' counts to the expected count of every cell.

        The log-potentials must lie between `LOWEST` and zero. Counts may differ between the sets.
        """
        tables = np.exp(_add_up(logs[:, self._sources], self._targets, self._table_cells))
        sweep = _Sweep(tables, list(self._constants), np.zeros((len(logs), self._rows)), {}, tables.copy())
        for step in self._steps:
            sweep.values[step.slot] = step.forward(sweep)

        def expected(counts: np.ndarray) -> PerCell:
            counts = np.broadcast_to(counts, sweep.log_weights.shape)
            sweep.flows[self._last.slot] = _add_up(counts, self._last.of_row, self._last.patterns)
            for step in reversed(self._steps):
                step.backward(sweep, sweep.flows.pop(step.slot))
            return _add_up((sweep.counts * tables)[:, self._targets], self._sources, self._cells)

        return sweep.log_weights, expected

    def _slot(self, scope: Sequence[int], patterns: int, constant: Values | None = None) -> int:
        self._constants.append(constant)
        self.size += patterns * prod(self._sizes[place] for place in scope)
        return len(self._constants) - 1

    def _evidence(self, place: int, codes: Int[np.ndarray, " rows"]) -> _Message:
        of_row, seen = pd.factorize(codes)
        allowed = (seen == MISSING) | (seen == np.arange(self._sizes[place])[:, None])
        return _Message(self._slot([place], len(seen), 1.0 * allowed[None]), (place,), len(seen), of_row, 0)

    def _product(self, messages: list[_Message]) -> _Message:
        """Multiply the two with the fewest patterns until one is left."""
        queue = sorted((message.patterns, message.slot, message) for message in messages)
        while len(queue) > 1:
            left, right = heapq.heappop(queue)[2], heapq.heappop(queue)[2]
            of_row, keys = pd.factorize(left.of_row * right.patterns + right.of_row)
            scope = tuple(sorted({*left.scope, *right.scope}, reverse=True))
            first, second = (
                _Input(
                    part.slot,
                    part.patterns,
                    # Patterns are numbered as they first appear, so as many patterns are the same patterns.
                    None if part.patterns == len(keys) else picks,
                    tuple(axis for axis, place in enumerate(scope, 1) if place not in part.scope),
                )
                for part, picks in zip((left, right), np.divmod(keys, right.patterns), strict=True)
            )
            self._steps.append(step := _Product(self._slot(scope, len(keys)), (first, second)))
            both = self._scaled(_Message(step.slot, scope, len(keys), of_row, left.unscaled + right.unscaled))
            heapq.heappush(queue, (both.patterns, both.slot, both))
        return queue[0][2]

    def _sum(self, message: _Message, factors: list[tuple[int, dict[int, int]]]) -> _Message:
        *others, own = message.scope
        new = sorted({place for _, axes in factors for place in axes} - {*message.scope}, reverse=True)
        sizes = [self._sizes[place] for place in (*others, *new, own)]
        states, first = np.indices(sizes).reshape(len(sizes), -1), self._table_cells
        self._table_cells += prod(sizes)
        for start, axes in factors:
            cells = start + np.array([axes.get(place, 0) for place in (*others, *new, own)]) @ states
            self._entries.append(np.stack([cells, np.arange(first, self._table_cells)]))
        scope = sorted(unsorted := [*others, *new], reverse=True)
        axes = None if scope == unsorted else (0, *(1 + unsorted.index(place) for place in scope), len(sizes))
        shape = prod(sizes[: len(others)]), prod(sizes[len(others) : -1]), sizes[-1]
        slot = self._slot(scope, message.patterns)
        self._steps.append(
            _Sum(slot, message.slot, slice(first, self._table_cells), shape, tuple(sizes[:-1]), axes)
        )
        return message._replace(slot=slot, scope=tuple(scope), unscaled=message.unscaled + len(factors))

    def _scaled(self, message: _Message, *, always: bool = False) -> _Message:
        if message.unscaled <= _MOST_UNSCALED and not always:
            return message
        self._steps.append(
            _Scaling(self._slot(message.scope, message.patterns), message.slot, message.of_row)
        )
        return message._replace(slot=self._steps[-1].slot, unscaled=0)


class LookUps:
    """What a `Circuit` does, for rows in which nothing is unknown: a product with a sparse matrix."""

    # The matrices' values would be two thirds of a mixture's memory, so those of one size share them.
    _ones: ClassVar[WeakValueDictionary[int, np.ndarray]] = WeakValueDictionary()

    def __init__(self, graph: FactorGraph, codes: Int[np.ndarray, "rows variables"]) -> None:
        from scipy.sparse import csr_array

        cells = graph.starts[None]
        for variables, strides in zip(graph.variables.T, graph.strides.T, strict=True):
            cells = cells + codes.take(variables, axis=1, mode="clip") * strides
        bounds = np.arange(len(codes) + 1, dtype=np.int32) * cells.shape[1]
        if (ones := self._ones.get(cells.size)) is None:
            ones = self._ones[cells.size] = np.ones(cells.size)
        self._uses = csr_array((ones, cells.ravel(), bounds), (len(codes), len(graph.values)))

    def run(self, logs: PerCell) -> tuple[PerRow, Callable[[np.ndarray], PerCell]]:
        return (self._uses @ logs.T).T, lambda counts: np.broadcast_to(counts @ self._uses, logs.shape)


def _add_up(values: np.ndarray, groups: Int[np.ndarray, " last"], size: int) -> np.ndarray:
    """Sum the last axis by group."""
    lines = values.reshape(prod(values.shape[:-1]), len(groups))
    if len(groups) > 256 or len(lines) <= 2:
        sums = np.array([np.bincount(groups, line, size) for line in lines])
    else:
        cells = np.arange(0, len(lines) * size, size)[:, None] + groups
        sums = np.bincount(cells.ravel(), lines.ravel(), len(lines) * size)
    return sums.reshape(*values.shape[:-1], size)


def _indices(graph: FactorGraph) -> tuple[np.ndarray, ...]:
    return graph.variables, graph.strides, graph.starts


def _cut(graph: FactorGraph, known: np.ndarray) -> tuple[FactorGraph, Int[np.ndarray, " variables"]]:
    """Give each factor its own copy of a variable that every row has, and say what each variable copies."""
    copied = np.append(known, False)[graph.variables]
    originals = np.append(np.arange(len(known)), graph.variables[copied])
    variables = np.where(graph.strides > 0, graph.variables, len(originals))
    variables[copied] = np.arange(len(known), len(originals))
    sizes = tuple(graph.sizes[variable] for variable in originals)
    return FactorGraph(sizes, variables, graph.strides, graph.starts, graph.values), originals


def _order(graph: FactorGraph) -> list[int]:
    """Leaves first, those with the least behind them before others: small parts have few patterns."""
    near: dict[int, set[int]] = defaultdict(set)
    for scope in graph.variables.tolist():
        for variable in (used := set(scope) - {len(graph.sizes)}):
            near[variable] |= used - {variable}
    behind, order = dict.fromkeys(near, 1), []
    queue = sorted((1, variable) for variable in near if len(near[variable]) <= 1)
    while queue:
        order.append(variable := heapq.heappop(queue)[1])
        for other in near.pop(variable):
            near[other].remove(variable)
            behind[other] += behind[variable]
            if len(near[other]) == 1:
                heapq.heappush(queue, (behind[other], other))
    core = plan(graph, as_bits(list(near)))
    if core is None:
        raise ValueError("The graph has too many cycles for its likelihood to be worked out exactly.")
    return [*order, *core.order]
