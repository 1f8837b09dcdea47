"""Exact answers on the host, for many rows with different missing cells.

A row is *too wide* if its elimination would need too many cells. Functions return a mask of those rows, whose
answers are left for the sampler to fill in.
"""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm._util.arrays import chunks, ragged, starts
from jaxhllm.data.variables import MISSING
from jaxhllm.inference.elimination import (
    conditioned,
    eliminate,
    evidence,
    log_sum,
    maximum,
    row_tables,
    summed_to,
)
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import ANY_TOTAL, Budget, Plan, SharedPlan, plan, plan_rows

Codes = Int[np.ndarray, "rows variables"]
TooWide = Bool[np.ndarray, " rows"]

# This many nats rule a level out, yet can be added back with a rounding error of only 1e-12.
_COST_OF_CONTRADICTION = 4096.0


def log_weights(
    graph: FactorGraph, codes: Codes, budget: Budget = ANY_TOTAL
) -> tuple[Float[np.ndarray, " rows"], TooWide]:
    """For each row, the log of the sum of `exp(energy)` over its completions."""
    plans, too_wide = plan_rows(graph, codes == MISSING, budget=budget)
    totals, outside = np.zeros(len(codes)), codes.copy()
    for found, rows in _chunks(graph, plans):
        totals[rows] += eliminate(row_tables(graph, found, codes[rows]), found).result
        outside[rows[:, None], found.order] = MISSING
    # The factors that touch no eliminated variable are simply looked up.
    return totals + graph.energy(outside), too_wide


def marginals(
    graph: FactorGraph, codes: Codes, keep: Sequence[int], budget: Budget
) -> tuple[Float[np.ndarray, "rows cells"], TooWide]:
    """For each row, the joint distribution of the variables in `keep`."""
    plans, too_wide = plan_rows(graph, codes == MISSING, keep, budget)
    shares = np.zeros((len(codes), prod(graph.sizes[variable] for variable in keep)))
    for found, rows in _chunks(graph, plans):
        logs = eliminate(row_tables(graph, found, codes[rows]), found).result.reshape(shares.shape[1], -1)
        shares[rows] = np.exp(logs - log_sum(logs)).T
    return shares, too_wide


def completions(
    graph: FactorGraph,
    codes: Codes,
    repeats: Int[np.ndarray, " rows"],
    rng: np.random.Generator | None,
    budget: Budget,
) -> tuple[Int[np.ndarray, "draws variables"], TooWide]:
    """Each row, `repeats` times over, with its missing cells drawn, or without `rng` at their joint mode."""
    plans, too_wide = plan_rows(graph, codes == MISSING, budget=budget)
    filled, first = np.repeat(codes.T, repeats, axis=1), starts(repeats)
    for found, rows in _chunks(graph, plans):
        tables = row_tables(graph, found, codes[rows])
        eliminated = eliminate(tables, found, log_sum if rng else maximum, keep_cliques=True)
        row_of_draw, copy_of_draw = ragged(repeats[rows])
        for part in chunks(len(row_of_draw), max(len(found.order), *graph.sizes)):
            row, copy = row_of_draw[part], copy_of_draw[part]
            uniforms = rng.random((len(found.order), len(row))) if rng else None
            filled[np.array(found.order)[:, None], first[rows[row]] + copy] = eliminated.states(row, uniforms)
    return filled.T, too_wide


def entropies(
    graph: FactorGraph, codes: Codes, budget: Budget = ANY_TOTAL
) -> tuple[Float[np.ndarray, " rows"], TooWide]:
    """For each row, the joint entropy of its missing cells."""
    plans, too_wide = plan_rows(graph, codes == MISSING, budget=budget)
    totals = np.zeros(len(codes))
    for found, rows in _chunks(graph, plans):
        totals[rows] += eliminate(row_tables(graph, found, codes[rows]), found, keep_cliques=True).entropy()
    return totals, too_wide


def means(
    graph: FactorGraph, codes: Codes, values: Sequence[Float[np.ndarray, " levels"]], budget: Budget
) -> tuple[Float[np.ndarray, "rows variables"], TooWide]:
    """For each missing cell, the mean of its variable's `values` given the row's observed cells."""
    plans, too_wide = plan_rows(graph, codes == MISSING, budget=budget)
    found_means = np.zeros(codes.shape)
    for found, rows in _chunks(graph, plans):
        beliefs = eliminate(row_tables(graph, found, codes[rows]), found, keep_cliques=True).beliefs()
        for variable, belief in zip(found.order, beliefs, strict=True):
            shares = np.exp(belief.values).sum(axis=tuple(range(1, len(belief.scope))))
            found_means[rows, variable] = values[variable] @ shares
    return found_means, too_wide


def log_beliefs(graph: FactorGraph, whole: Plan, codes: Codes) -> list[Float[np.ndarray, "levels rows"]]:
    """For every variable at once, the log-weight of each row with that one cell set to each of its levels.

    `whole` eliminates all variables. A level that contradicts a row gets a high but finite cost, which can then be
    taken off again for one cell at a time.
    """
    logs = [np.empty((size, len(codes))) for size in graph.sizes]
    tables = conditioned(graph, whole, codes[:1].T)
    for _, rows in _chunks(graph, [SharedPlan(whole, np.arange(len(codes)))]):
        costs = list(evidence(graph, whole, np.ascontiguousarray(codes[rows].T), _COST_OF_CONTRADICTION))
        eliminated = eliminate([*tables, *costs], whole, keep_cliques=True)
        for variable, belief, cost in zip(whole.order, eliminated.beliefs(), costs, strict=True):
            logs[variable][:, rows] = summed_to(belief, cost.scope) - cost.values + eliminated.result
    return logs


def pair_marginals(graph: FactorGraph, pairs: Sequence[Sequence[int]]) -> Iterator[Float[np.ndarray, "a b"]]:
    """The joint distribution of each of these pairs, which must share a factor, from one elimination."""
    whole = plan(graph)
    if whole is None:
        raise ValueError("The model is too densely linked to measure its edges exactly. Use to_networkx().")
    blank, places = np.full((1, len(graph.sizes)), MISSING), np.argsort(whole.order)
    beliefs = eliminate(row_tables(graph, whole, blank), whole, keep_cliques=True).beliefs()
    for pair in pairs:
        scope = places[list(pair)].tolist()
        if min(graph.sizes[variable] for variable in pair) == 1:
            yield np.ones((1, 1))
        else:
            yield np.exp(summed_to(beliefs[min(scope)], scope)[..., 0])


def impossible(graph: FactorGraph, codes: Codes) -> Bool[np.ndarray, " rows"]:
    """The rows that no possible state agrees with."""
    support = graph.support
    if not len(support.starts):
        return np.zeros(len(codes), bool)
    constrained = np.isin(np.arange(len(graph.sizes)), support.variables)
    return np.isneginf(log_weights(support, np.where(constrained, codes, 0))[0])


def _chunks(graph: FactorGraph, plans: list[SharedPlan]) -> Iterator[SharedPlan]:
    """The same plans, each with few enough rows to bound the memory."""
    for found, rows in plans:
        look_ups = sum(len(graph.factors_of[variable]) * graph.sizes[variable] for variable in found.order)
        look_ups += graph.basis_terms.widest if graph.basis_terms else 0
        for part in chunks(len(rows), found.cells + look_ups + len(graph.sizes)):
            yield SharedPlan(found, rows[part])
