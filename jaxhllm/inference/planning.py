"""Decide what to eliminate for which rows, and in which order, from the structure alone."""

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
# Up to this many states, any order is as quick as finding a better one.
_FEW_STATES = 2**10
# Python's share of one small elimination takes as long as this many cells.
_OVERHEAD_CELLS = 2**13


class Plan(NamedTuple):
    """Free variables in the order of their elimination. The last `kept` of them are not eliminated."""

    order: tuple[int, ...]
    kept: int
    cells: int


class Piece(NamedTuple):
    """One elimination, shared by some rows."""

    plan: Plan
    rows: Int[np.ndarray, " rows"]


def plan(graph: FactorGraph, free: int, keep: Sequence[int] = (), limit: int = MAX_CELLS) -> Plan | None:
    """A cheap order for the bit set `free`, or None if none was found with at most `limit` cells."""
    eliminated = list(from_bits(free & ~as_bits(keep)))
    result = prod(graph.sizes[variable] for variable in keep)
    states = result * prod(graph.sizes[variable] for variable in eliminated)
    if states <= min(_FEW_STATES, limit // 2):
        return Plan((*eliminated, *keep), len(keep), 2 * states)
    best = None
    # Least fill is best on most graphs, but a lattice is far cheaper in the order of its columns.
    for by_fill in (True, False):
        found = _greedy_order(graph, free, eliminated, limit - result, by_fill=by_fill)
        if found is not None:
            best, limit = Plan((*found[0], *keep), len(keep), found[1] + result), found[1] + result - 1
            if best.cells <= _FEW_STATES * len(eliminated):
                break
    return best


def split(
    graph: FactorGraph, missing: Bool[np.ndarray, "rows variables"], keep: Sequence[int] = ()
) -> tuple[list[Piece], Bool[np.ndarray, " rows"]]:
    """Eliminations that cover the missing cells, and the rows for which one would be too large.

    Observed cells cut a row's missing ones into independent parts, and rows with a part in common share
    its elimination. With `keep`, only the part that holds those variables is covered.
    """
    wanted, patterns = as_bits(keep), defaultdict(list)
    for row, packed in enumerate(np.packbits(missing, axis=1, bitorder="little")):
        patterns[int.from_bytes(packed.tobytes(), "little") | wanted].append(row)
    patterns.pop(0, None)
    too_wide = np.zeros(len(missing), bool)
    if not patterns:
        return [], too_wide

    # In a narrow model, one elimination of all that any row lacks beats many small ones.
    rows = np.sort(np.concatenate(list(patterns.values())))
    union = as_bits(np.flatnonzero(missing.any(axis=0)).tolist()) | wanted
    budget = _OVERHEAD_CELLS * sum(pattern.bit_count() for pattern in patterns) // len(rows)
    shared = plan(graph, graph.reach(wanted, union) if keep else union, keep, min(budget, MAX_CELLS))
    if shared is not None:
        return [Piece(shared, rows)], too_wide

    parts, pieces = defaultdict(list), []
    for pattern, rows in patterns.items():
        for part in [graph.reach(wanted, pattern)] if keep else _components(graph, pattern):
            parts[part] += rows
    for part, rows in parts.items():
        if (found := plan(graph, part, keep)) is None:
            too_wide[rows] = True
        else:
            pieces.append(Piece(found, np.array(rows)))
    pieces = [Piece(found, rows[~too_wide[rows]]) for found, rows in pieces]
    return [piece for piece in pieces if len(piece.rows)], too_wide


def _components(graph: FactorGraph, free: int) -> Iterator[int]:
    while free:
        part = graph.reach(free & -free, free)
        yield part
        free ^= part


def _greedy_order(
    graph: FactorGraph, free: int, eliminated: list[int], limit: int, *, by_fill: bool
) -> tuple[list[int], int] | None:
    links = {variable: graph.neighbours[variable] & free for variable in from_bits(free)}

    def score(variable: int) -> tuple[float, int]:
        """How bad a choice the variable is, and the size of its table."""
        if links[variable].bit_count() >= limit.bit_length():
            return (np.inf if by_fill else variable), limit + 1
        near = list(from_bits(links[variable]))
        cells = graph.sizes[variable] * prod(graph.sizes[other] for other in near)
        if not by_fill:
            return variable, cells
        fill = sum((links[variable] & ~links[other]).bit_count() - 1 for other in near)
        return (fill if cells <= limit else np.inf), cells

    scores = {variable: score(variable) for variable in eliminated}
    queue = sorted((value, variable) for variable, value in scores.items())
    order, total = [], 0
    while queue:
        value, variable = heapq.heappop(queue)
        if scores.get(variable) != value:
            continue
        total += scores.pop(variable)[1]
        if total > limit:
            return None
        order.append(variable)
        near = list(from_bits(links[variable]))
        for other in near:
            links[other] = (links[other] | links[variable]) & ~(1 << other | 1 << variable)
        for other in near:
            if other in scores:
                scores[other] = score(other)
                heapq.heappush(queue, (scores[other], other))
    return (order, total) if total <= limit else None
