"""Exact inference on examples that have the same factor graph, by one elimination for all of them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.factors.tensors import TableFactors
from jaxhllm.inference.elimination import Elimination, Table, eliminate, log_sum, maximum
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import Plan, plan

# Training makes hundreds of passes, so one example gets less than a single query would.
MOST_CELLS = 2**22
_CHUNK_CELLS = 2**20


def find_plan(
    sizes: Sequence[int], scopes: Sequence[Int[np.ndarray, "factors order"]], limit: int = MOST_CELLS
) -> Plan | None:
    # Planning reads only which variables are linked, so tables of one cell will do.
    links = [TableFactors(own, np.zeros((len(own), *[1] * own.shape[1]))) for own in scopes]
    return plan(FactorGraph.of(links, tuple(sizes)), 2 ** len(sizes) - 1, limit=limit)


def require_plan(sizes: Sequence[int], scopes: Sequence[Int[np.ndarray, "factors order"]]) -> Plan:
    found = find_plan(sizes, scopes)
    if found is None:
        raise ValueError(
            f"A graph of {len(sizes):,} nodes is too densely linked: exact inference needs tables of more "
            f"than {MOST_CELLS:,} cells. Use fewer factors, or StructuredSVM with an oracle of your own."
        )
    return found


class Cliques:
    """Copies of one graph, with the methods of a `Forest`. `scopes` has the factors of each kind."""

    def __init__(
        self, sizes: Sequence[int], scopes: Sequence[Int[np.ndarray, "factors order"]], found: Plan
    ) -> None:
        self._plan, self._sizes, self._places = found, sizes, np.argsort(found.order)
        self._factors = [
            (kind, tuple(sorted(places)), np.argsort(places))
            for kind, own in enumerate(scopes)
            for places in self._places[own].tolist()
        ]

    def best(self, scores: Float[np.ndarray, "nodes states"], tables: Sequence[np.ndarray]) -> np.ndarray:
        states = np.empty((len(scores) // len(self._sizes), len(self._sizes)), np.int32)
        for rows, eliminated in self._eliminate(scores, tables, maximum):
            states[rows] = eliminated.states(np.arange(len(states[rows])))[self._places].T
        return states.ravel()

    def marginals(
        self,
        scores: Float[np.ndarray, "nodes states"],
        tables: Sequence[np.ndarray],
        shares: Float[np.ndarray, " nodes"],
        sums: Sequence[np.ndarray],
    ) -> tuple[Float[np.ndarray, " nodes"], Float[np.ndarray, "nodes states"]]:
        shares = shares.reshape(-1, len(self._sizes))
        totals, marginals = np.zeros(shares.shape), np.zeros((*shares.shape, scores.shape[1]))
        for rows, eliminated in self._eliminate(scores, tables, log_sum):
            totals[rows, 0] = eliminated.result
            beliefs = [Table(scope, np.exp(logs) * shares[rows, 0]) for scope, logs in eliminated.beliefs()]
            for node, belief in zip(self._plan.order, beliefs, strict=True):
                marginals[rows, node, : self._sizes[node]] = _onto(belief, belief.scope[:1]).T
            summed = [Table(scope, values.sum(axis=-1)) for scope, values in beliefs]
            for kind, scope, axes in self._factors:
                sums[kind].transpose(axes)[...] += _onto(summed[scope[0]], scope)
        return totals.ravel(), marginals.reshape(scores.shape)

    def _eliminate(
        self, scores: np.ndarray, tables: Sequence[np.ndarray], reduction: Callable
    ) -> Iterator[tuple[slice, Elimination]]:
        shared = [
            Table(scope, tables[kind].transpose(axes)[..., None]) for kind, scope, axes in self._factors
        ]
        scores = scores.reshape(-1, len(self._sizes), scores.shape[1])
        step = max(1, _CHUNK_CELLS // self._plan.cells)
        for first in range(0, len(scores), step):
            rows = slice(first, first + step)
            by_node = np.ascontiguousarray(scores[rows].transpose(1, 2, 0))
            own = [
                Table((place,), by_node[node, : self._sizes[node]])
                for place, node in enumerate(self._plan.order)
            ]
            yield rows, eliminate([*shared, *own], self._plan, reduction, trace=True)


def _onto(table: Table, scope: Sequence[int]) -> np.ndarray:
    return table.values.sum(axis=tuple(axis for axis, place in enumerate(table.scope) if place not in scope))
