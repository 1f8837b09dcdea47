"""The state of a fit between two steps. Steps return a new state, so any earlier one can be taken up again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxhllm._util.arrays import pad
from jaxhllm.factors.terms import Term
from jaxhllm.hierarchical.capacity import Capacity
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.devices import Devices
from jaxhllm.hierarchical.imputer import Draw, Imputer
from jaxhllm.hierarchical.iterate import Iterate
from jaxhllm.hierarchical.search import Search
from jaxhllm.hierarchical.training_data import Counts


@dataclass(frozen=True, eq=False)
class FitState:
    """A *batch* of fits that share one working set and one compiled solve: folds, resamples or lams.

    Each member of the batch has its own counts of the rows, its own lam and its own solution. `initial_state`
    makes the first state, and `optimize` and `optimize_terms` the next ones. All run under `working_in`.
    """

    iterates: tuple[Iterate, ...]
    """One for each member."""
    capacity: Capacity
    """What the next working set is padded to."""
    padded_to: Capacity
    """What the present one is padded to."""
    earlier: tuple[Iterate, ...]
    """The solutions at the lams before the present ones, from which a warm start is extrapolated."""
    imputer: Imputer | None = None
    """If there is one, every fit draws the missing cells anew."""
    batched: Devices | None = None
    """The devices on which the members are solved under one `vmap`. With None they are solved one by one."""
    feature_ridge: float = 0.0
    """The second penalty of a conditional model."""
    on_solve: Callable[[float, int], None] | None = None
    """It is told the lam and the number of active terms, for a progress bar."""

    @property
    def design(self) -> Design:
        return self.iterates[0].design

    @property
    def search(self) -> Search:
        return self.iterates[0].search

    @property
    def active(self) -> set[Term]:
        """The terms that are active in any member."""
        return set().union(*(iterate.active for iterate in self.iterates))

    def select(self, members: Sequence[int]) -> Self:
        """A batch of these members. One that is named several times is copied."""
        iterates = tuple(self.iterates[member] for member in members)
        return replace(self, iterates=iterates, earlier=tuple(self.earlier[member] for member in members))

    def with_counts(self, counts: Sequence[Counts]) -> Self:
        """One member for each of these counts of the design's rows. All start where the first member is."""
        state, rows = self.select([0] * len(counts)), self.iterates[0].problem.rows
        iterates = []
        for counted in self.design.data.with_counts(counts):
            values = np.asarray(counted.counts)
            values = pad(self.imputer.spread(values) if self.imputer else values, len(rows.counts))
            # Keeping a pseudo-count that is no longer needed changes nothing, and saves a compilation.
            pseudo_count = counted.pseudo_count if rows.pseudo_count is None else rows.pseudo_count
            iterates.append(self.iterates[0].on(replace(rows, counts=values, pseudo_count=pseudo_count)))
        return replace(state, iterates=tuple(iterates))

    def on_all_rows(self) -> Self:
        """One member with the design's own counts, which starts where the first member is."""
        return self.with_counts([np.asarray(self.design.data.rows.counts)])

    def with_draws(self, imputer: Imputer, draws: Sequence[Draw]) -> Self:
        """The same weights on newly completed rows."""
        iterates = (iterate.redrawn(draw.rows) for iterate, draw in zip(self.iterates, draws, strict=True))
        return replace(self, iterates=tuple(iterates), imputer=imputer)

    def with_design(self, design: Design) -> Self:
        """The same weights under a design with another penalty, which the next solve takes up."""
        iterates = tuple(
            replace(iterate, search=replace(self.search, design=design)) for iterate in self.iterates
        )
        return replace(self, iterates=iterates, capacity=replace(self.capacity, design=design))
