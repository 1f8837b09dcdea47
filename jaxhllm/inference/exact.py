"""Exact answers on the host, for many rows that each lack their own cells.

Each function also says which rows were too wide. Their answers are left for the sampler to fill in.
"""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm.arrays import ragged, starts
from jaxhllm.data.variables import MISSING
from jaxhllm.inference.elimination import eliminate, log_sum, maximum, row_tables
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import Piece, split

Codes = Int[np.ndarray, "rows variables"]
TooWide = Bool[np.ndarray, " rows"]

# Cells that are worked on at once, over all rows of a chunk.
_CHUNK_CELLS = 2**22


def log_weights(graph: FactorGraph, codes: Codes) -> tuple[Float[np.ndarray, " rows"], TooWide]:
    """For each row, the log of the sum of `exp(energy)` over its completions."""
    pieces, too_wide = split(graph, codes == MISSING)
    totals, outside = np.zeros(len(codes)), codes.copy()
    for plan, rows in _chunks(graph, pieces):
        totals[rows] += eliminate(row_tables(graph, plan, codes[rows]), plan).result
        outside[rows[:, None], plan.order] = MISSING
    return totals + graph.energy(outside), too_wide


def marginals(
    graph: FactorGraph, codes: Codes, keep: Sequence[int]
) -> tuple[Float[np.ndarray, "rows cells"], TooWide]:
    """For each row, the joint distribution of the variables in `keep`."""
    pieces, too_wide = split(graph, codes == MISSING, keep)
    shares = np.zeros((len(codes), prod(graph.sizes[variable] for variable in keep)))
    for plan, rows in _chunks(graph, pieces):
        logs = eliminate(row_tables(graph, plan, codes[rows]), plan).result.reshape(shares.shape[1], -1)
        shares[rows] = np.exp(logs - log_sum(logs)).T
    return shares, too_wide


def completions(
    graph: FactorGraph, codes: Codes, repeats: Int[np.ndarray, " rows"], rng: np.random.Generator | None
) -> tuple[Int[np.ndarray, "draws variables"], TooWide]:
    """Each row, `repeats` times over, with its missing cells drawn, or without `rng` at their joint mode."""
    pieces, too_wide = split(graph, codes == MISSING)
    filled, first = np.repeat(codes.T, repeats, axis=1), starts(repeats)
    for plan, rows in _chunks(graph, pieces):
        eliminated = eliminate(
            row_tables(graph, plan, codes[rows]), plan, log_sum if rng else maximum, trace=True
        )
        owners, places = ragged(repeats[rows])
        step = max(1, _CHUNK_CELLS // max(len(plan.order), *graph.sizes))
        for start in range(0, len(owners), step):
            owner, place = owners[start : start + step], places[start : start + step]
            uniforms = rng.random((len(plan.order), len(owner))) if rng else None
            filled[np.array(plan.order)[:, None], first[rows[owner]] + place] = eliminated.states(
                owner, uniforms
            )
    return filled.T, too_wide


def entropies(graph: FactorGraph, codes: Codes) -> tuple[Float[np.ndarray, " rows"], TooWide]:
    """For each row, the joint entropy of its missing cells."""
    pieces, too_wide = split(graph, codes == MISSING)
    totals = np.zeros(len(codes))
    for plan, rows in _chunks(graph, pieces):
        totals[rows] += eliminate(row_tables(graph, plan, codes[rows]), plan, trace=True).entropy()
    return totals, too_wide


def impossible(graph: FactorGraph, codes: Codes) -> Bool[np.ndarray, " rows"]:
    """The rows that no possible state agrees with."""
    support = graph.support
    if not len(support.starts):
        return np.zeros(len(codes), bool)
    constrained = np.isin(np.arange(len(graph.sizes)), support.variables)
    return np.isneginf(log_weights(support, np.where(constrained, codes, 0))[0])


def _chunks(graph: FactorGraph, pieces: list[Piece]) -> Iterator[Piece]:
    for plan, rows in pieces:
        look_ups = sum(len(graph.factors_of[variable]) * graph.sizes[variable] for variable in plan.order)
        step = max(1, _CHUNK_CELLS // (plan.cells + look_ups + len(graph.sizes)))
        for first in range(0, len(rows), step):
            yield Piece(plan, rows[first : first + step])
