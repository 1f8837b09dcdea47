"""Where a path of lams starts, and how it is followed in batches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from jaxhllm.factors.terms import in_order
from jaxhllm.hierarchical.capacity import Capacity
from jaxhllm.hierarchical.devices import Devices
from jaxhllm.hierarchical.entering import entry_lam
from jaxhllm.hierarchical.iterate import Iterate
from jaxhllm.hierarchical.precision import ROUGH
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.working_set import optimize

# Where a path starts on a table with no dependence at all.
_SMALLEST_START = 1e-6
# No term is ever zero under the ridge, so its path starts where the largest has about this norm.
_SMALL_NORM = 0.05
# Every member of a batch pays for padding, so its capacity is only this share above what is known to be needed.
_SPARE_CAPACITY = 0.3


def first_lam(state: FitState) -> float:
    """The lam where the first term enters, from an initial state."""
    lam = max(entry_lam(state.iterates[0]), _SMALLEST_START)
    return lam if state.design.penalty.sparse else lam / (2 * _SMALL_NORM)


def side_by_side(state: FitState, lams: Sequence[float], size: int) -> Iterator[Iterate]:
    """The optimum at each of these falling lams, from `size` paths that take them in turn and share a working set.

    This is for a CPU, where `vmap` saves no work and would compile a second program.
    """
    state = state.select([0] * size)
    for batch in batched(lams, size, strict=False):
        state = optimize(state.select(range(len(batch))), batch)
        yield from state.iterates


def in_batches(state: FitState, lams: Sequence[float], size: int, devices: Devices) -> Iterator[Iterate]:
    """The optimum at each of these falling lams, solved up to `size` at a time under `vmap`.

    A rough fit at the last lam of each batch comes first. The batch then knows its terms, and starts near its answers.
    """
    if min(size, len(lams)) == 1:
        yield from side_by_side(state, lams, 1)
        return
    batches = np.array_split(lams, -(-len(lams) // size))
    state, starts = optimize(state, lams[:1], slack=ROUGH), []
    for batch in batches:
        starts.append(state := optimize(state, [float(batch[-1])], slack=ROUGH))
    terms = in_order({term for start in starts for term in start.iterates[0].problem.layout.terms})
    capacity = Capacity.just_for(state.design, terms, spare=_SPARE_CAPACITY)
    # Every batch has the same length, so that they share one compiled solve.
    length = len(batches[0]) + -len(batches[0]) % devices.count
    for batch in batches:
        state = replace(starts.pop(0).select([0] * length), capacity=capacity, batched=devices)
        state = optimize(state, np.pad(batch, (0, length - len(batch)), mode="edge").tolist())
        capacity = state.capacity
        yield from state.iterates[: len(batch)]
