"""Chow-Liu trees and forests."""

from math import log

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.data.table import CountsLike, MissingPolicy, TableLike, read_table
from jaxhllm.factors.tensors import Factors, ImpossibleCells, pack_tables
from jaxhllm.graphs.pairs import PairTables, pair_tables
from jaxhllm.graphs.spanning import maximum_spanning_forest, rooted
from jaxhllm.hierarchical.options import check_choice, check_number
from jaxhllm.model.model import Model
from jaxhllm.model.report import Report

# Mutual information below this is rounding error.
_NO_INFORMATION = 1e-12


def chow_liu(
    table: TableLike,
    *,
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    forest: bool = False,
    smoothing: float = 1.0,
) -> Model:
    """The tree of greatest likelihood (Chow and Liu, 1968), or with `forest` the forest of least BIC.

    >>> chow_liu([[0, 0, 0], [0, 0, 1], [1, 1, 1], [0, 1, 1]]).terms
    [(0, 1), (1, 2)]
    """
    check_choice("missing", missing, MissingPolicy)
    smoothing = check_number("smoothing", smoothing)
    dataset = read_table(table, counts, missing=missing)
    tables = pair_tables(dataset.codes, dataset.variables.sizes, dataset.counts)
    total = float(dataset.counts.sum())
    edges = best_edges(tables, price=log(total) / 2 if forest else 0.0)
    parents = rooted(edges, len(tables.sizes))[1]
    probabilities = conditionals(tables, parents, smoothing)
    loss = -sum(
        float((_family(tables, child, parent) * np.log(np.where(table > 0, table, 1))).sum())
        for child, (parent, table) in enumerate(zip(parents, probabilities, strict=True))
    )
    report = Report(
        learner="chow_liu", objective=loss / total, converged=True, loss="exact", observations=total
    )
    return Model(dataset.variables, tree_factors(parents, probabilities), report)


def best_edges(tables: PairTables, *, price: float = 0.0) -> Int[np.ndarray, "edges 2"]:
    """The forest of greatest log-likelihood, less `price` nats for each free parameter."""
    information = tables.mutual_information()
    gains = tables.totals * np.where(information > _NO_INFORMATION, information, 0.0)
    free = np.add.reduceat(np.diag(tables.counts) > 0, tables.first, dtype=int) - 1
    return maximum_spanning_forest(gains - price * np.outer(free, free))


def conditionals(
    tables: PairTables, parents: Int[np.ndarray, " variables"], smoothing: float
) -> list[Float[np.ndarray, "*parent_levels levels"]]:
    """Each column's distribution given its parent, with `smoothing` observations spread over each table."""
    found = []
    for child, parent in enumerate(parents):
        family = _family(tables, child, parent)
        family = family + smoothing / family.size
        family = np.where(family.any(axis=-1, keepdims=True), family, 1.0)
        found.append(family / family.sum(axis=-1, keepdims=True))
    return found


def tree_factors(
    parents: Int[np.ndarray, " variables"], probabilities: list[Float[np.ndarray, "*parent_levels levels"]]
) -> tuple[Factors, ...]:
    """The factors of a tree of conditional tables. A probability of zero becomes an impossible cell."""
    scopes = [(child,) if parent < 0 else (parent, child) for child, parent in enumerate(parents.tolist())]
    pairs = list(zip(scopes, probabilities, strict=True))
    factors: list[Factors] = [
        *pack_tables((scope, np.log(np.where(table > 0, table, 1.0))) for scope, table in pairs)
    ]
    for order in (1, 2):
        empty = [
            (scope, cell)
            for scope, table in pairs
            if len(scope) == order and not table.all()
            for cell in np.argwhere(table == 0)
        ]
        if empty:
            factors.append(ImpossibleCells(*(np.array(part, np.int32) for part in zip(*empty, strict=True))))
    return tuple(factors)


def _family(tables: PairTables, child: int, parent: int) -> Float[np.ndarray, "*parent_levels levels"]:
    return tables.margin(child) if parent < 0 else tables.table(parent, child)
