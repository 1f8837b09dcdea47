"""Follow the solution from the lam where the first term enters downwards."""

from collections.abc import Iterator

import numpy as np

from jaxhllm.factors.terms import in_order
from jaxhllm.hierarchical.capacity import Capacity
from jaxhllm.hierarchical.controller import ROUGH, Controller, Optimum

# Where a path starts on a table with no dependence at all.
_SMALLEST_START = 1e-6
_SMALL_WEIGHT = 0.05
_SPARE_ROOM = 0.3


def first_lam(controller: Controller) -> float:
    """The lam where the first term enters, for a controller that has not yet fitted any."""
    lam = max(controller.scans[0].entry_lam(), _SMALLEST_START)
    # No term ever leaves under the ridge. It starts where its weights would be as small as this.
    return lam / (2 * _SMALL_WEIGHT) if controller.design.options.penalty == "ridge" else lam


def descend(controller: Controller, lams: list[float], lanes: int) -> Iterator[Optimum]:
    """The optimum at each of these falling lams, solved `lanes` at a time."""
    if min(lanes, len(lams)) > 1:
        return _in_lanes(controller, lams, lanes)
    return (optimum for lam in lams for optimum in controller.fit([lam]))


def _in_lanes(scout: Controller, lams: list[float], lanes: int) -> Iterator[Optimum]:
    """One lane goes ahead to the end of each batch, so the batch knows its terms and starts near its answers."""
    batches = np.array_split(lams, -(-len(lams) // lanes))
    # Every batch has the same length, so that they share one compiled solve.
    length = len(batches[0]) + -len(batches[0]) % (scout.batched.count if scout.batched else 1)
    scout.fit(lams[:1], slack=ROUGH)
    starts = []
    for batch in batches:
        scout.fit([float(batch[-1])], slack=ROUGH)
        starts.append(scout.branch([0] * length))
    # Every lane pays for padding, so there is only a little more room than the scout needed.
    terms = in_order({term for start in starts for term in start.scans[0].problem.layout.terms})
    capacity = Capacity.just_for(scout.design, terms, spare=_SPARE_ROOM)
    for batch in batches:
        controller = starts.pop(0)
        controller.capacity = capacity
        yield from controller.fit(np.pad(batch, (0, length - len(batch)), mode="edge").tolist())[: len(batch)]
