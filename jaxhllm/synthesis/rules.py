"""A table's hard rules: cells that have no rows, though chance would have given them many.

A penalised fit gives such a cell a small probability, which suits the score of a new row but not a synthetic one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm.data.table import Dataset
from jaxhllm.factors.terms import Term
from jaxhllm.inference.elimination import add, conditioned, draw
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import Plan

# An empty cell is a rule if independence would have given it at least this many rows.
_FEWEST_EXPECTED = 5.0
# That number is raised until at most this share of fresh rows would break a rule.
_MOST_BROKEN = 0.02
# One column is a function of others if chance would make it so with a probability below exp(-this).
LEAST_EVIDENCE = 20.0
_MOST_CELLS = 2**18
# A broken rule costs this many nats. Being finite, it gives way to evidence that contradicts it.
_COST = 60.0
_REPAIR_SWEEPS = 6


@dataclass(frozen=True)
class Rule:
    """The cells of one cross-table that synthetic rows avoid."""

    columns: Term
    cells: tuple[int, ...]
    """Their places in the flattened table."""


def find_rules(dataset: Dataset, terms: Iterable[Term]) -> tuple[Rule, ...]:
    """The rules in the cross-tables of these terms."""
    sizes, columns = dataset.variables.sizes, np.ascontiguousarray(dataset.codes.T)
    empty, single = [], [np.zeros(1)]
    for term in terms:
        if prod(shape := [sizes[column] for column in term]) <= _MOST_CELLS:
            counts = _cross_table(columns[list(term)], dataset.counts, shape)
            if counts.min() <= 1 < counts.sum():
                expected = _expected(counts)
                single.append(expected[(counts > 0) & (counts <= 1)])
                expected[(expected > 0) & _is_function(counts)] = np.inf
                cells = np.flatnonzero((counts == 0) & (expected >= _FEWEST_EXPECTED))
                empty.append((term, cells, expected.ravel()[cells]))
    # A row that is alone in its cell would have broken a rule, had it been held out (Good and Turing).
    alone = np.sort(np.concatenate(single))[::-1]
    least = alone[min(int(_MOST_BROKEN * dataset.counts.sum()), len(alone) - 1)]
    rules = (Rule(term, tuple(cells[expected > least].tolist())) for term, cells, expected in empty)
    return tuple(rule for rule in rules if rule.cells)


def as_costs(rules: Sequence[Rule], sizes: Sequence[int]) -> FactorGraph:
    """The graph whose energy is zero for a row that keeps the rules, and far below for any other."""
    scopes = [rule.columns for rule in rules]
    costs = FactorGraph.of_scopes(sizes, scopes)
    values = np.zeros(len(costs.values))
    for rule, start in zip(rules, costs.starts, strict=True):
        values[start + np.array(rule.cells)] = -_COST
    return FactorGraph.of_scopes(sizes, scopes, values)


def repair(
    codes: Int[np.ndarray, "rows variables"],
    graph: FactorGraph,
    costs: FactorGraph,
    free: Bool[np.ndarray, " variables"],
    rng: np.random.Generator,
) -> None:
    """Redraw the free cells that break a rule, from the model given the rest of their row and the rules.

    Columns with few levels go first. So a function follows its argument, whose rare levels keep their shares.
    """
    rows, sizes = np.arange(len(codes)), graph.sizes
    turns = [one for one in np.argsort(sizes, kind="stable").tolist() if free[one] and sizes[one] > 1]
    for _ in range(_REPAIR_SWEEPS):
        rows = rows[costs.energy(codes[rows]) < 0]
        for variable in turns:
            if len(rows) and len(own := costs.factors_of[variable]):
                broken = rows[costs.select(own).energy(codes[rows]) < 0]
                plan, states = Plan((variable,), 1, sizes[variable]), codes[broken].T.astype(np.int32)
                if len(broken):
                    logits = add(
                        [*conditioned(graph, plan, states), *conditioned(costs, plan, states)]
                    ).values
                    logits = np.broadcast_to(logits, (sizes[variable], len(broken)))
                    codes[broken, variable] = draw(logits, rng.random(len(broken)))


def _cross_table(
    columns: Int[np.ndarray, "order rows"], counts: Float[np.ndarray, " rows"], shape: Sequence[int]
) -> Float[np.ndarray, " *levels"]:
    """Of the rows that have all these columns."""
    cells = np.ravel_multi_index(tuple(columns), shape, mode="clip")
    return np.bincount(cells, counts * (columns.min(axis=0) >= 0), prod(shape)).reshape(shape)


def _expected(counts: Float[np.ndarray, " *levels"]) -> Float[np.ndarray, " *levels"]:
    """The least that each cell would hold, if any one column were independent of the others."""
    each = [counts.sum(axis, keepdims=True) * _shares(counts, axis) for axis in range(counts.ndim)]
    return np.min(each, axis=0)


def _is_function(counts: Float[np.ndarray, " *levels"]) -> bool:
    """Whether the other columns determine one of them. Only the rows that repeat their levels are evidence."""
    return any(
        np.count_nonzero(counts, axis=axis).max() == 1
        and -np.sum((counts - 1).clip(0) * np.log(_shares(counts, axis).clip(1e-300))) >= LEAST_EVIDENCE
        for axis in range(counts.ndim)
    )


def _shares(counts: Float[np.ndarray, " *levels"], axis: int) -> Float[np.ndarray, " *levels"]:
    return counts.sum(tuple(set(range(counts.ndim)) - {axis}), keepdims=True) / counts.sum()
