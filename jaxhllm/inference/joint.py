"""Merge a small, dense model's factors into one table, so that a traced program does not grow with them."""

from dataclasses import replace
from math import prod

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxhllm._util.arrays import dot, ragged, sum_by, take
from jaxhllm.data.distinct import distinct_rows
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.tensors import TableFactors
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import plan

# No array of the merge may have more cells than this.
_MOST_CELLS = 2**22
# Each factor adds some 20 ms of compiling to a gradient, so merging pays from about this many on.
_FEWEST_FACTORS = 64
# Stands for minus infinity in matrix products, where that would make NaN.
_IMPOSSIBLE = -1e30


def merged(graph: FactorGraph) -> FactorGraph:
    """The same model as one factor, if it has many and its elimination comes close to enumeration anyway.

    Split the variables in two halves. A factor's cell applies to the states that match a pattern of levels in each
    half. So put the cells in a matrix indexed by those two patterns, and multiply it on both sides by the matrices
    of which states match which patterns. A change of basis would be cheaper, but one huge log-potential, such as
    a network's mask, would then round all others away.
    """
    sizes, states = graph.sizes, prod(graph.sizes)
    if states > _MOST_CELLS or len(graph.starts) < _FEWEST_FACTORS or len(graph.values) > _MOST_CELLS:
        return graph
    if graph.basis_terms or plan(graph, limit=states // 8) is not None:
        return graph
    cells, levels = _cells(graph)
    half = int(np.searchsorted(np.cumprod(sizes) ** 2, states))
    (left, rows), (right, columns) = (
        distinct_rows(levels[:, part], sizes[part]) for part in (slice(half), slice(half, None))
    )
    if len(left) * len(right) > _MOST_CELLS:
        return graph
    values = jnp.maximum(take(graph.values, cells), _IMPOSSIBLE)
    sums = sum_by(rows * len(right) + columns, values, len(left) * len(right)).reshape(len(left), len(right))
    first, second = (
        jnp.asarray(_matches(*side), sums.dtype) for side in ((left, sizes[:half]), (right, sizes[half:]))
    )
    energies = dot(dot(first, sums), second.T).reshape(1, *sizes)
    table = jnp.where(energies > _IMPOSSIBLE / 2, energies, -jnp.inf)
    whole = FactorGraph.of([TableFactors(np.arange(len(sizes))[None], table)], sizes)
    if graph.tally is None:
        return whole
    tally = graph.tally._replace(start=np.array(states, np.int32))
    values = jnp.append(whole.values, graph.values[int(graph.tally.start) :])
    return replace(whole, values=values, tally=tally)


def _cells(graph: FactorGraph) -> tuple[Int[np.ndarray, " cells"], Int[np.ndarray, "cells variables"]]:
    """Where each cell that is not padding lies among the values, and its levels."""
    shapes = np.array([*graph.sizes, 1])[graph.variables]
    factor, rest = ragged(shapes.prod(axis=1))
    cells, levels = graph.starts[factor], np.full((len(factor), len(graph.sizes) + 1), MISSING, np.int16)
    for axis in range(shapes.shape[1]):
        rest, level = np.divmod(rest, shapes[factor, axis])
        cells = cells + level * graph.strides[factor, axis]
        levels[np.arange(len(factor)), graph.variables[factor, axis]] = level
    return cells, levels[:, :-1]


def _matches(
    patterns: Int[np.ndarray, "patterns variables"], sizes: tuple[int, ...]
) -> Bool[np.ndarray, "states patterns"]:
    states = np.indices(sizes).reshape(len(sizes), prod(sizes)).T
    return ((patterns == MISSING) | (patterns == states[:, None])).all(axis=2)
