"""Solve one working set for a batch of lams, folds or resamples. Each member has its own rows and start."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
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
from jaxhllm.hierarchical.preconditioner import affordable_size
from jaxhllm.hierarchical.problem import Problem, solve
from jaxhllm.losses.chunks import chunk_rows
from jaxhllm.losses.rows import Rows
from jaxhllm.losses.sharding import AXIS

# On a CPU a larger batch only leaves the cache, and every member runs as long as the slowest.
_LARGEST_CPU_BATCH, _LARGEST_BATCH = 8, 128
# The memory that a batch may take on a CPU, which does not report its own.
_CPU_BYTES = 2**31
# A member holds about 16 arrays of doubles with a cell for each state or each feature in a chunk, and its solver.
_BYTES_PER_CELL, _SOLVER_BYTES = 16 * 8, 2**26
# A preconditioner takes about as long to make as steps over this many rows for each of its params.
_ROWS_OF_PATIENCE, _PATIENCE = 64, (8, 50)
_FEWEST_PRECONDITIONED_STEPS = 30


def batch_size_that_fits(design: Design) -> int:
    """How many members to solve at once on the default device."""
    memory, basis = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"), design.encoding.basis
    cells = basis.grid_cells if design.uses_states else basis.features * (basis.width + chunk_rows())
    fitting = (memory / 2 if memory else _CPU_BYTES) // (_BYTES_PER_CELL * cells + _SOLVER_BYTES)
    return int(np.clip(fitting, 1, _LARGEST_BATCH if memory else _LARGEST_CPU_BATCH))


def batch_size_for_resamples(design: Design) -> int:
    """A CPU solves folds and resamples faster one by one, since none then waits for the slowest."""
    return 1 if jax.default_backend() == "cpu" or design.data.devices.mesh else batch_size_that_fits(design)


def threads_for(design: Design) -> int:
    """How many members to solve side by side, each on a core of its own. One solve cannot keep several busy."""
    if jax.default_backend() != "cpu" or design.data.devices.mesh:
        return 1
    return min(os.process_cpu_count() or 1, batch_size_that_fits(design))


def solve_batch(
    problems: Sequence[Problem],
    lams: Sequence[float],
    starts: Sequence[np.ndarray],
    tolerance: float,
    max_steps: int,
    feature_ridge: float,
    batched: Devices | None,
) -> list[Solution]:
    """Each member's solution, on the host. They go to a CPU's cores, or under one vmap on the `batched` devices."""
    one = partial(solve, tolerance=tolerance, max_steps=max_steps, feature_ridge=feature_ridge)
    if batched is None or len(problems) == 1:
        members = zip(problems, lams, starts, strict=True)
        jobs = [partial(_solve_member, one, *member, max_steps) for member in members]
        solutions = _in_threads(jobs, threads_for(problems[0].design))
    else:
        solutions = _under_vmap(one, problems, lams, starts, batched)
    # Float32 would round the lams.
    return [replace(solution, lam=lam) for solution, lam in zip(solutions, lams, strict=True)]


def _under_vmap(
    one: Callable[..., Solution],
    problems: Sequence[Problem],
    lams: Sequence[float],
    starts: Sequence[np.ndarray],
    batched: Devices,
) -> list[Solution]:
    # What all members share is passed once, so that the work on it is not repeated.
    rows = [problem.rows for problem in problems]
    shared, separate = jax.tree.map(_shared, *rows), jax.tree.map(_separate, *rows)

    def of_member(separate: Rows, lam: Array, start: Array) -> Solution:
        return one(problems[0].with_rows(eqx.combine(shared, separate)), lam, start=start)

    stacked: Any = separate, np.array(lams), np.stack(starts)
    if batched.mesh is not None:
        stacked = jax.device_put(stacked, NamedSharding(batched.mesh, PartitionSpec(AXIS)))
    leaves, structure = jax.tree.flatten(jax.device_get(jax.vmap(of_member)(*stacked)))
    return [jax.tree.unflatten(structure, member) for member in zip(*leaves, strict=True)]


def _solve_member(
    one: Callable[..., Solution], problem: Problem, lam: float, start: np.ndarray, max_steps: int
) -> Solution:
    """A solve that turns out slow gets a preconditioner, and a new one each time that its steps have doubled."""
    if problem.preconditioner is None:
        return one(problem, lam, start=start)
    rows = int(np.count_nonzero(problem.rows.counts))
    size = affordable_size(rows, problem.layout.size, len(problem.layout.basis.sizes))
    patience = int(np.clip(_ROWS_OF_PATIENCE * size / rows, *_PATIENCE))
    steps = 0
    while True:
        allowed = min(patience, max_steps - steps)
        solution = jax.device_get(one(problem, lam, start=start, max_steps=allowed))
        steps, start = steps + int(solution.steps), np.asarray(solution.params)
        if solution.converged or solution.steps < allowed or steps >= max_steps:
            return replace(solution, steps=np.array(steps))
        problem = problem.preconditioned_at(start, lam)
        patience = max(2 * patience, _FEWEST_PRECONDITIONED_STEPS)


def _in_threads(jobs: Sequence[Callable[[], Solution]], threads: int) -> list[Solution]:
    if min(threads, len(jobs)) == 1:
        return jax.device_get([job() for job in jobs])
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run(job: Callable[[], Solution]) -> Solution:
        # JAX's contexts belong to the thread that entered them.
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.device_get(job())

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(run, jobs))


def _shared(*values: np.ndarray) -> np.ndarray | None:
    return values[0] if all(value is values[0] for value in values) else None


def _separate(*values: np.ndarray) -> np.ndarray | None:
    return np.stack(values) if _shared(*values) is None else None
