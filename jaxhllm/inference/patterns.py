"""Elimination for rows that stay the same while the factors change, as they do in EM.

A message depends only on the observed cells that were eliminated into it. So it is computed once for each
distinct *pattern* of those cells, and not once for each row. The expected count of every cell of every factor is
the gradient of the rows' log-weights, and comes from one backward pass.

`elimination.eliminate` gives the same numbers, but is over 15 times slower at this: see docs/benchmarks.md.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm._util.arrays import chunks
from jaxhllm.data.variables import MISSING
from jaxhllm.inference.graph import FactorGraph, as_bits, cell_offsets
from jaxhllm.inference.planning import plan

# Messages are products, and not sums of logarithms. With log-potentials between `LOWEST` and zero, twice
# `_MOST_UNSCALED` factors multiply without underflow, even times two rescaled messages at `_SMALLEST`.
LOWEST, _MOST_UNSCALED, _SMALLEST = -35.0, 8, 1e-140
# A table of merged factors must be cheap beside the rows that read it, and stay in the processor's cache.
_ROWS_PER_CELL, _MOST_MERGED_CELLS = 16, 2048

# The first axis runs over several sets of log-potentials, such as the starts of EM.
Values = Float[np.ndarray, "sets *scope patterns"]
PerRow = Float[np.ndarray, "sets rows"]
PerCell = Float[np.ndarray, "sets cells"]
Codes = Int[np.ndarray, "rows variables"]


class ExpectedCounts:
    """The E-step: for each set of log-potentials, the rows' total log-weight and each cell's expected count.

    >>> graph = FactorGraph.of_scopes((2, 2), [(0, 1)])
    >>> expectation = ExpectedCounts(graph, np.array([[0, MISSING], [1, 1]]), np.array([8.0, 1.0]))
    >>> expectation(np.log([[0.1, 0.3, 0.4, 0.2]]))[1].round(6).tolist()
    [[2.0, 6.0, 0.0, 1.0]]
    """

    def __init__(self, graph: FactorGraph, codes: Codes, counts: Float[np.ndarray, " rows"]) -> None:
        # Rows share patterns only within a chunk, so chunks are four times the usual size.
        parts = chunks(len(codes), sum(graph.sizes) // 4)
        self._chunks = [(PatternElimination(graph, codes[rows]), counts[rows]) for rows in parts]

    def __call__(self, logs: PerCell) -> tuple[Float[np.ndarray, " sets"], PerCell]:
        totals, expected = np.zeros(len(logs)), np.zeros(logs.shape)
        for elimination, counts in self._chunks:
            for sets in chunks(len(logs), elimination.message_cells // 2):
                log_weights, backward = elimination.forward(logs[sets])
                totals[sets] += log_weights @ counts
                expected[sets] += backward(counts)
        return totals, expected


class _Message(NamedTuple):
    slot: int
    """Where a pass keeps its values."""
    scope: tuple[int, ...]
    """Positions in the order of elimination, descending, so that the next variable to go is the last axis."""
    patterns: int
    pattern_of_row: Int[np.ndarray, " rows"]
    unscaled: int
    """How many factors were multiplied into it since it was last rescaled."""


@dataclass
class _Pass:
    """The arrays of one forward and backward pass."""

    tables: PerCell
    """For each variable, the product of the factors that are eliminated with it."""
    table_gradients: PerCell
    log_weights: PerRow
    values: list[Any]
    """Each message's values, by slot."""
    counts: dict[int, Values]
    """By slot, the expected number of observations with each pattern and each state of a message's scope."""


class _Operand(NamedTuple):
    slot: int
    patterns: int
    picks: Int[np.ndarray, " product_patterns"] | None
    """Its pattern within each pattern of the product, or None if the two have the same patterns."""
    absent_axes: tuple[int, ...]


class _Multiply(NamedTuple):
    slot: int
    operands: list[_Operand]

    def forward(self, run: _Pass) -> Values:
        parts = []
        for slot, _, picks, absent_axes in self.operands:
            values = run.values[slot] if picks is None else run.values[slot].take(picks, axis=-1)
            parts.append(np.expand_dims(values, absent_axes) if absent_axes else values)
        return parts[0] * parts[1]

    def backward(self, run: _Pass, counts: Values) -> None:
        for slot, patterns, picks, absent_axes in self.operands:
            margin = counts.sum(axis=absent_axes) if absent_axes else counts
            run.counts[slot] = margin if picks is None else _sum_by(margin, picks, patterns)


class _SumOut(NamedTuple):
    """Multiply a message by a variable's table and sum over that variable, as one matrix product."""

    slot: int
    source: int
    cells: slice
    shape: tuple[int, int, int]
    """The table's numbers of states: of the message's other variables, of new ones, and of the summed one."""
    result_sizes: tuple[int, ...]
    axes: tuple[int, ...] | None
    """The transposition that sorts the result's scope."""

    def forward(self, run: _Pass) -> Values:
        table, source = self._operands(run)
        values = (table @ source).reshape(len(table), *self.result_sizes, -1)
        return values if self.axes is None else values.transpose(self.axes)

    def backward(self, run: _Pass, counts: Values) -> None:
        table, source = self._operands(run)
        gradient = counts / run.values[self.slot]
        gradient = gradient if self.axes is None else gradient.transpose(np.argsort(self.axes))
        gradient = gradient.reshape(*table.shape[:3], -1)
        run.table_gradients[:, self.cells] = (gradient @ source.mT).reshape(len(table), -1)
        source_shape = run.values[self.source].shape[1:]
        run.counts[self.source] = (source * (table.mT @ gradient)).reshape(len(table), *source_shape)

    def _operands(self, run: _Pass) -> tuple[np.ndarray, np.ndarray]:
        source, (others, _, summed) = run.values[self.source], self.shape
        table = run.tables[:, self.cells].reshape(-1, *self.shape)
        return table, source.reshape(len(source), others, summed, -1)


class _Rescale(NamedTuple):
    """Divide each pattern's message by its maximum, whose logarithm goes to the rows' log-weights."""

    slot: int
    source: int
    pattern_of_row: Int[np.ndarray, " rows"]

    def forward(self, run: _Pass) -> Values:
        values = run.values[self.source]
        maxima = values.max(axis=tuple(range(1, values.ndim - 1)), keepdims=True)
        run.log_weights += np.log(maxima.reshape(len(maxima), -1)).take(self.pattern_of_row, axis=1)
        return np.maximum(values / maxima, _SMALLEST)

    def backward(self, run: _Pass, counts: Values) -> None:
        run.counts[self.source] = counts


class PatternElimination:
    """The steps that eliminate a graph for some rows, planned once. It raises a ValueError if that is too wide."""

    def __init__(self, graph: FactorGraph, codes: Codes) -> None:
        self._rows, self._cells, self._table_cells, self.message_cells = len(codes), len(graph.values), 0, 0
        self._steps: list[_Multiply | _SumOut | _Rescale] = []
        self._evidence: list[Values | None] = []
        # Pairs of a factor's cell and a cell of the table that it is multiplied into.
        self._cell_pairs: list[Int[np.ndarray, "2 pairs"]] = [np.zeros((2, 0), int)]
        columns = np.ascontiguousarray(codes.T)
        graph, originals = _copy_observed(graph, (columns != MISSING).all(axis=1))
        order = _leaves_first(graph)
        positions = dict(zip(order, count()))
        # A last variable with one level takes the factors that have no variable.
        self._sizes = [*(graph.sizes[variable] for variable in order), 1]
        factors, inbox = defaultdict(list), defaultdict(list)
        for scope, strides, start in graph.factors:
            axes = {positions[variable]: stride for variable, stride in zip(scope, strides, strict=True)}
            factors[min(axes, default=len(order))].append((start, axes))
        for position, variable in enumerate([*order, None]):
            column = np.full(self._rows, MISSING) if variable is None else columns[originals[variable]]
            if not inbox[position] or (column != MISSING).any():
                inbox[position].append(self._observe(position, column))
            message = self._rescale(self._sum_out(self._multiply(inbox.pop(position)), factors[position]))
            inbox[message.scope[-1] if message.scope else None].append(message)
        self._last = self._rescale(self._multiply(inbox[None]), always=True)
        self._factor_cells, self._target_cells = np.hstack(self._cell_pairs)

    def forward(self, logs: PerCell) -> tuple[PerRow, Callable[[np.ndarray], PerCell]]:
        """Each row's log-weight, and a function from the rows' counts to the expected count of every cell.

        The log-potentials must lie between `LOWEST` and zero.
        """
        tables = np.exp(_sum_by(logs[:, self._factor_cells], self._target_cells, self._table_cells))
        run = _Pass(tables, np.empty_like(tables), np.zeros((len(logs), self._rows)), [*self._evidence], {})
        for step in self._steps:
            run.values[step.slot] = step.forward(run)

        def backward(counts: np.ndarray) -> PerCell:
            counts = np.broadcast_to(counts, run.log_weights.shape)
            run.counts[self._last.slot] = _sum_by(counts, self._last.pattern_of_row, self._last.patterns)
            for step in reversed(self._steps):
                step.backward(run, run.counts.pop(step.slot))
            expected = run.table_gradients * tables
            return _sum_by(expected[:, self._target_cells], self._factor_cells, self._cells)

        return run.log_weights, backward

    def _new_slot(self, scope: Sequence[int], patterns: int, evidence: Values | None = None) -> int:
        self._evidence.append(evidence)
        self.message_cells += patterns * prod(self._sizes[position] for position in scope)
        return len(self._evidence) - 1

    def _observe(self, position: int, column: Int[np.ndarray, " rows"]) -> _Message:
        """A message that is one at the levels that a row allows, and zero at the others."""
        pattern_of_row, codes = pd.factorize(column)
        allowed = (codes == MISSING) | (codes == np.arange(self._sizes[position])[:, None])
        slot = self._new_slot([position], len(codes), 1.0 * allowed[None])
        return _Message(slot, (position,), len(codes), pattern_of_row, 0)

    def _multiply(self, messages: list[_Message]) -> _Message:
        """Multiply the two messages with the fewest patterns, until one is left."""
        queue = sorted((message.patterns, message.slot, message) for message in messages)
        while len(queue) > 1:
            left, right = heapq.heappop(queue)[2], heapq.heappop(queue)[2]
            pattern_of_row, pairs = pd.factorize(left.pattern_of_row * right.patterns + right.pattern_of_row)
            scope, operands = tuple(sorted({*left.scope, *right.scope}, reverse=True)), []
            for part, picks in zip((left, right), np.divmod(pairs, right.patterns), strict=True):
                absent = tuple(axis for axis, position in enumerate(scope, 1) if position not in part.scope)
                # Patterns are numbered by first appearance, so an equal number means the same patterns.
                picks = None if part.patterns == len(pairs) else picks
                operands.append(_Operand(part.slot, part.patterns, picks, absent))
            slot, unscaled = self._new_slot(scope, len(pairs)), left.unscaled + right.unscaled
            self._steps.append(_Multiply(slot, operands))
            product = self._rescale(_Message(slot, scope, len(pairs), pattern_of_row, unscaled))
            heapq.heappush(queue, (product.patterns, product.slot, product))
        return queue[0][2]

    def _sum_out(self, message: _Message, factors: list[tuple[int, dict[int, int]]]) -> _Message:
        """Eliminate the message's last variable. A factor is its first cell, and its stride for each position."""
        *others, summed = message.scope
        new = sorted({position for _, axes in factors for position in axes} - {*message.scope}, reverse=True)
        result = [*others, *new]
        sizes = [self._sizes[position] for position in (*result, summed)]
        first = self._table_cells
        self._table_cells += prod(sizes)
        for start, axes in factors:
            cells = start + cell_offsets(sizes, [axes.get(position, 0) for position in (*result, summed)])
            self._cell_pairs.append(np.stack([cells, np.arange(first, self._table_cells)]))
        scope = sorted(result, reverse=True)
        axes = (
            None if scope == result else (0, *(1 + result.index(position) for position in scope), len(sizes))
        )
        shape = prod(sizes[: len(others)]), prod(sizes[len(others) : -1]), sizes[-1]
        slot, cells = self._new_slot(scope, message.patterns), slice(first, self._table_cells)
        self._steps.append(_SumOut(slot, message.slot, cells, shape, tuple(sizes[:-1]), axes))
        return message._replace(slot=slot, scope=tuple(scope), unscaled=message.unscaled + len(factors))

    def _rescale(self, message: _Message, *, always: bool = False) -> _Message:
        if message.unscaled <= _MOST_UNSCALED and not always:
            return message
        slot = self._new_slot(message.scope, message.patterns)
        self._steps.append(_Rescale(slot, message.slot, message.pattern_of_row))
        return message._replace(slot=slot, unscaled=0)


class CompleteRows:
    """`PatternElimination` for rows with nothing to eliminate.

    Factors are added up into a few larger tables, and a sparse matrix marks each row's cell in each of those.
    """

    def __init__(self, graph: FactorGraph, codes: Codes) -> None:
        from scipy.sparse import csr_array

        marks, pairs, size = [], [], 0
        for variables, factors in _merged(graph, min(len(codes) // _ROWS_PER_CELL, _MOST_MERGED_CELLS)):
            sizes, cells = [graph.sizes[variable] for variable in variables], np.zeros(len(codes), np.int32)
            for variable, levels in zip(variables, sizes, strict=True):
                cells *= levels
                cells += codes[:, variable]
            marks.append(cells + size)
            states = np.indices(sizes).reshape(len(sizes), prod(sizes))
            strides = [[axes.get(variable, 0) for variable in variables] for _, axes in factors]
            pairs.append(states.T @ np.array(strides, int).T + [start for start, _ in factors])
            size += prod(sizes)
        bounds = np.cumsum(np.repeat([0, *(own.shape[1] for own in pairs)], [1, *map(len, pairs)]))
        self._sums = csr_array(
            (np.ones(bounds[-1]), np.concatenate(pairs, axis=None), bounds), (size, len(graph.values))
        )
        cells, bounds = np.column_stack(marks).ravel(), np.arange(len(codes) + 1, dtype=np.int32) * len(marks)
        self._marks = csr_array((np.ones(len(cells)), cells, bounds), (len(codes), size))
        # SciPy would otherwise transpose at each product.
        self._transposed = self._sums.T, self._marks.T

    def forward(self, logs: PerCell) -> tuple[PerRow, Callable[[np.ndarray], PerCell]]:
        def backward(counts: np.ndarray) -> PerCell:
            sums, marks = self._transposed
            return np.broadcast_to(sums @ (marks @ counts), logs.shape)

        return (self._marks @ (self._sums @ logs.T)).T, backward


def _merged(graph: FactorGraph, most_cells: int) -> list[tuple[set[int], list[tuple[int, dict[int, int]]]]]:
    """Groups of factors, with their variables. A factor is its first cell, and its stride for each variable."""
    groups, group_of = [], {}
    for scope, strides, start in graph.factors:
        near = [*(group_of[variable] for variable in scope if variable in group_of), *groups[-1:]]
        fitting = (own for own in near if prod(graph.sizes[v] for v in own[0].union(scope)) <= most_cells)
        if (group := next(fitting, None)) is None:
            groups.append(group := (set(), []))
        group[0].update(scope)
        group[1].append((start, dict(zip(scope, strides, strict=True))))
        group_of |= dict.fromkeys(scope, group)
    return groups


def _sum_by(values: np.ndarray, groups: Int[np.ndarray, " last"], size: int) -> np.ndarray:
    """Sum the last axis by group."""
    rows = values.reshape(prod(values.shape[:-1]), len(groups))
    if len(groups) > 256 or len(rows) <= 2:
        sums = np.array([np.bincount(groups, row, size) for row in rows])
    else:
        # With many short rows, a call for each would be mostly overhead.
        cells = np.arange(0, len(rows) * size, size)[:, None] + groups
        sums = np.bincount(cells.ravel(), rows.ravel(), len(rows) * size)
    return sums.reshape(*values.shape[:-1], size)


def _copy_observed(
    graph: FactorGraph, observed: np.ndarray
) -> tuple[FactorGraph, Int[np.ndarray, " copies"]]:
    """Give each factor a separate copy of a variable that every row has, which breaks the cycles through it.

    Also returns the original of each variable of the new graph.
    """
    copied = np.append(observed, False)[graph.variables]
    originals = np.append(np.arange(len(observed)), graph.variables[copied])
    variables = np.where(graph.strides > 0, graph.variables, len(originals))
    variables[copied] = np.arange(len(observed), len(originals))
    sizes = tuple(graph.sizes[variable] for variable in originals)
    return FactorGraph(sizes, variables, graph.strides, graph.starts, graph.values), originals


def _leaves_first(graph: FactorGraph) -> list[int]:
    """An order of elimination that takes small subtrees first, since they have few patterns, and cycles last."""
    neighbours: dict[int, set[int]] = defaultdict(set)
    for scope, _, _ in graph.factors:
        for variable in scope:
            neighbours[variable] |= set(scope) - {variable}
    subtree_sizes, order = dict.fromkeys(neighbours, 1), []
    queue = sorted((1, variable) for variable in neighbours if len(neighbours[variable]) <= 1)
    while queue:
        order.append(leaf := heapq.heappop(queue)[1])
        for parent in neighbours.pop(leaf):
            neighbours[parent].remove(leaf)
            subtree_sizes[parent] += subtree_sizes[leaf]
            if len(neighbours[parent]) == 1:
                heapq.heappush(queue, (subtree_sizes[parent], parent))
    cycles = plan(graph, as_bits(list(neighbours)))
    if cycles is None:
        raise ValueError("The graph has too many cycles for its likelihood to be worked out exactly.")
    return [*order, *cycles.order]
