"""Solve one working set for several lanes: lams, folds or resamples, each with its own rows and start."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.devices import Devices
from jaxhllm.hierarchical.optimum import Solution
from jaxhllm.hierarchical.problem import Problem, solve
from jaxhllm.losses.chunks import chunk_rows
from jaxhllm.losses.rows import Rows
from jaxhllm.losses.sharding import AXIS

# On a CPU more lanes only leave the cache, and each runs as long as the slowest.
_CPU_LANES = 8
_MOST_LANES = 128
_CPU_BYTES = 2**31
# Arrays that one lane holds for each state, and for each feature of each row in a chunk; and its solver.
_ARRAYS_PER_CELL = 16
_SOLVER_BYTES = 2**26


def lanes_that_fit(design: Design) -> int:
    """How many lanes to solve at once on the default device."""
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    basis = design.basis
    cells = design.grid_work if design.uses_states else basis.features * (basis.width + chunk_rows())
    fitting = (memory / 2 if memory else _CPU_BYTES) // (8 * _ARRAYS_PER_CELL * cells + _SOLVER_BYTES)
    return int(np.clip(fitting, 1, _MOST_LANES if memory else _CPU_LANES))


def lanes_worth_batching(design: Design) -> int:
    """A CPU solves folds and resamples faster one by one, since none then waits for the slowest."""
    return 1 if jax.default_backend() == "cpu" or design.devices.mesh else lanes_that_fit(design)


def solve_lanes(
    problems: Sequence[Problem],
    lams: Sequence[float],
    starts: Sequence[np.ndarray],
    tolerance: float,
    feature_ridge: float,
    *,
    batched: Devices | None,
) -> list[Solution]:
    """Each lane's solution, on the host. Lanes go one by one, or under one vmap on the `batched` devices."""
    one = partial(solve, tolerance=tolerance, feature_ridge=feature_ridge)
    if batched is None or len(problems) == 1:
        lanes = zip(problems, lams, starts, strict=True)
        return jax.device_get([one(problem, lam, start=start) for problem, lam, start in lanes])
    # What all lanes share is passed once, so that the work on it is not repeated.
    rows = [problem.rows for problem in problems]
    shared, own = jax.tree.map(_shared, *rows), jax.tree.map(_own, *rows)

    def in_lane(own: Rows, lam: Array, start: Array) -> Solution:
        return one(problems[0].with_rows(eqx.combine(shared, own)), lam, start=start)

    stacked: Any = own, np.array(lams), np.stack(starts)
    if batched.mesh is not None:
        stacked = jax.device_put(stacked, NamedSharding(batched.mesh, PartitionSpec(AXIS)))
    leaves, structure = jax.tree.flatten(jax.device_get(jax.vmap(in_lane)(*stacked)))
    return [jax.tree.unflatten(structure, lane) for lane in zip(*leaves, strict=True)]


def _shared(*values: np.ndarray) -> np.ndarray | None:
    return values[0] if all(value is values[0] for value in values) else None


def _own(*values: np.ndarray) -> np.ndarray | None:
    return np.stack(values) if _shared(*values) is None else None
