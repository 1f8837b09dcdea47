"""Decide what to eliminate for which rows, and in which order, from the structure alone.

Eliminating a variable makes a table over it and its remaining neighbours, its *clique*. The cost of an order is
the number of cells in all these tables. Sets of variables are the bits of an integer.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxhllm.inference.graph import FactorGraph, as_bits, from_bits

# The most cells that all tables of one elimination may have: about two seconds and a gigabyte.
MAX_CELLS = 2**26
# With up to this many joint states, any order is as quick as the search for a better one.
_FEW_STATES = 2**10
# Python's overhead for eliminating one variable takes as long as the arithmetic on this many cells.
_OVERHEAD_CELLS = 2**13
# Sampling for a row takes longer than eliminating this many cells.
_CHEAP_CELLS = 2**15


class Plan(NamedTuple):
    """Free variables in the order of their elimination. The last `kept` of them are not eliminated."""

    order: tuple[int, ...]
    kept: int
    cells: int


class Budget(NamedTuple):
    """The cells that one row's elimination may have, and those of all rows that are not cheap anyway."""

    each: int = MAX_CELLS
    total: float = np.inf


ANY_TOTAL = Budget()


class SharedPlan(NamedTuple):
    """One elimination, and the rows that need it."""

    plan: Plan
    rows: Int[np.ndarray, " rows"]


def plan(
    graph: FactorGraph, free: int | None = None, keep: Sequence[int] = (), limit: int = MAX_CELLS
) -> Plan | None:
    """A cheap order for the bit set `free`, which is all variables by default. None if it exceeds `limit` cells.

    >>> plan(FactorGraph.of_scopes((20, 20, 20), [(0, 1), (0, 2)]))
    Plan(order=(1, 0, 2), kept=0, cells=821)
    """
    free = (1 << len(graph.sizes)) - 1 if free is None else free
    eliminated = list(from_bits(free & ~as_bits(keep)))
    kept_cells = prod(graph.sizes[variable] for variable in keep)
    states = kept_cells * prod(graph.sizes[variable] for variable in eliminated)
    if states <= min(_FEW_STATES, limit // 2):
        return Plan((*eliminated, *keep), len(keep), 2 * states)
    best = None
    # The min-fill order is best on most graphs, but a lattice is far cheaper in the order of its columns.
    for min_fill in (True, False):
        if found := _greedy_order(graph, free, eliminated, limit - kept_cells, min_fill=min_fill):
            best = Plan((*found[0], *keep), len(keep), found[1] + kept_cells)
            limit = best.cells - 1
            if best.cells <= _FEW_STATES * len(eliminated):
                break
    return best


def plan_rows(
    graph: FactorGraph,
    missing: Bool[np.ndarray, "rows variables"],
    keep: Sequence[int] = (),
    budget: Budget = ANY_TOTAL,
) -> tuple[list[SharedPlan], Bool[np.ndarray, " rows"]]:
    """Eliminations that cover the missing cells, and the rows for which one would be too large.

    Observed cells cut a row's missing ones into independent components, and rows with a component in common
    share its elimination. With `keep`, only the component that holds those variables is covered.
    """
    kept, rows_by_pattern = as_bits(keep), defaultdict(list)
    for row, packed in enumerate(np.packbits(missing, axis=1, bitorder="little")):
        rows_by_pattern[int.from_bytes(packed.tobytes(), "little") | kept].append(row)
    rows_by_pattern.pop(0, None)
    too_wide = np.zeros(len(missing), bool)
    if not rows_by_pattern:
        return [], too_wide

    # In a narrow model, one elimination of every variable that any row lacks beats many small ones.
    rows = np.sort(np.concatenate(list(rows_by_pattern.values())))
    union = as_bits(np.flatnonzero(missing.any(axis=0)).tolist()) | kept
    overhead = _OVERHEAD_CELLS * sum(pattern.bit_count() for pattern in rows_by_pattern) // len(rows)
    if shared := plan(graph, graph.reach(kept, union) if keep else union, keep, min(overhead, budget.each)):
        return [SharedPlan(shared, rows)], too_wide

    rows_by_component, plans = defaultdict(list), []
    for pattern, rows in rows_by_pattern.items():
        for component in [graph.reach(kept, pattern)] if keep else _components(graph, pattern):
            rows_by_component[component] += rows
    for component, rows in rows_by_component.items():
        if found := plan(graph, component, keep, budget.each):
            plans.append(SharedPlan(found, np.array(rows)))
        else:
            too_wide[rows] = True
    spent = 0
    for found, rows in sorted(plans, key=lambda shared: shared.plan.cells):
        spent += found.cells * len(rows)
        too_wide[rows] |= spent > budget.total and found.cells > _CHEAP_CELLS
    plans = [SharedPlan(found, rows[~too_wide[rows]]) for found, rows in plans]
    return [shared for shared in plans if len(shared.rows)], too_wide


def _components(graph: FactorGraph, free: int) -> Iterator[int]:
    while free:
        component = graph.reach(free & -free, free)
        yield component
        free ^= component


def _greedy_order(
    graph: FactorGraph, free: int, eliminated: list[int], limit: int, *, min_fill: bool
) -> tuple[list[int], int] | None:
    """An order and its cells. Next is the variable that adds the fewest edges, or else the lowest variable."""
    links = {variable: graph.neighbours[variable] & free for variable in from_bits(free)}

    def score(variable: int) -> tuple[float, int]:
        """How bad a choice the variable is, and the size of its clique."""
        if links[variable].bit_count() >= limit.bit_length():
            return (np.inf if min_fill else variable), limit + 1
        neighbours = list(from_bits(links[variable]))
        cells = graph.sizes[variable] * prod(graph.sizes[other] for other in neighbours)
        if not min_fill:
            return variable, cells
        fill = sum((links[variable] & ~links[other]).bit_count() - 1 for other in neighbours)
        return (fill if cells <= limit else np.inf), cells

    scores = {variable: score(variable) for variable in eliminated}
    queue = sorted((value, variable) for variable, value in scores.items())
    order, total = [], 0
    while queue:
        value, variable = heapq.heappop(queue)
        # The queue still holds the outdated scores of variables whose neighbours have changed.
        if scores.get(variable) != value:
            continue
        total += scores.pop(variable)[1]
        if total > limit:
            return None
        order.append(variable)
        neighbours = list(from_bits(links[variable]))
        for other in neighbours:
            links[other] = (links[other] | links[variable]) & ~(1 << other | 1 << variable)
        for other in neighbours:
            if other in scores:
                scores[other] = score(other)
                heapq.heappush(queue, (scores[other], other))
    return (order, total) if total <= limit else None
