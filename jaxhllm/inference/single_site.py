"""Gibbs chains on the host that redraw one variable at a time, for graphs with terms in a basis.

`gibbs.sweep` looks up every level of every table in every chain. Here a variable's terms are one matrix product,
only the chains in which it is free do any work, and nothing is compiled.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm.inference.basis_terms import Features, Slice
from jaxhllm.inference.blocks import Block, States
from jaxhllm.inference.graph import FactorGraph

PerLevel = Float[np.ndarray, "levels chains"]

# Smaller exponentials would be subnormal, which is slow. This one is still far too small to be drawn.
_LOWEST = -70.0


@dataclass(frozen=True, eq=False)
class Conditional:
    """The part of a graph's energy that depends on one variable, in single precision."""

    variable: int
    graph: FactorGraph
    main_effect: Float[np.ndarray, "levels 1"]
    cells: Int[np.ndarray, "tables levels 1"]
    """In each of its other tables, where its levels lie while all other variables are at their first."""
    neighbours: list[tuple[Int[np.ndarray, " tables"], Int[np.ndarray, "tables 1"]]]
    """For each axis of those tables, the other variables and their strides."""
    smooth: Slice | None
    basis: Float[np.ndarray, "levels width"]

    @classmethod
    def of(cls, graph: FactorGraph, variable: int) -> Self:
        assert graph.basis_terms is not None
        tables, basis = graph.select(graph.factors_of[variable]), graph.basis_terms.matrices[variable]
        own = np.where(tables.variables == variable, tables.strides, 0)
        cells = tables.starts[:, None] + own.sum(axis=1)[:, None] * np.arange(graph.sizes[variable])
        joint = (strides := tables.strides - own).any(axis=1)
        axes = zip(tables.variables[joint].T, strides[joint].T[..., None], strict=True)
        return cls(
            variable,
            graph,
            np.asarray(graph.values)[cells[~joint]].sum(axis=0)[:, None],
            cells[joint, :, None],
            [(np.where(steps[:, 0] > 0, others, 0), steps) for others, steps in axes if steps.any()],
            graph.basis_terms.slice((variable,)) if basis.size else None,
            basis,
        )

    def energies(self, states: States, features: Features) -> PerLevel:
        """At each of its levels, with the other variables as they are."""
        if self.smooth is None:
            energies = self.main_effect.repeat(states.shape[1], axis=1)
        else:
            energies = self.basis[:, : self.smooth.widths[0]] @ self.smooth.weights(features)
            energies += self.main_effect
        if self.neighbours:
            offsets = sum(states[others] * steps for others, steps in self.neighbours)
            energies += self.graph.values.take(self.cells + np.expand_dims(offsets, 1)).sum(axis=0)
        if tally := self.graph.tally:
            on, level = tally.on(states), np.arange(len(energies))[:, None] == tally.levels[self.variable]
            energies += self.graph.values.take(tally.start + on.sum(axis=0) - on[self.variable] + level)
        return energies


class Update(NamedTuple):
    """One variable's turn in a sweep."""

    variable: int
    chains: Int[np.ndarray, " free"] | slice
    energies: PerLevel


class SingleSiteChains:
    """The chains' states, with their features kept up to date."""

    adjustments: Sequence[Float[np.ndarray, " levels"]] = ()
    """If their margins are held, what is added to each main effect for that."""

    def __init__(
        self,
        conditionals: list[Conditional],
        states: States,
        free: Bool[np.ndarray, "variables chains"],
        rng: np.random.Generator,
    ) -> None:
        terms = conditionals[0].graph.basis_terms
        assert terms is not None
        self.states, self.free = np.array(states, np.int32, order="C"), free
        self._conditionals, self._first, self._rng = conditionals, terms.first, rng
        self._terms, self._features = terms, terms.features(self.states)
        self._turns = [
            (conditional, slice(None) if mask.all() else np.flatnonzero(mask))
            for conditional, mask in zip(conditionals, free, strict=True)
            if mask.any() and len(conditional.basis) > 1
        ]

    def sweep(self) -> Iterator[Update]:
        """Each free variable in turn. The caller decides on its masses, and passes them to `redraw`."""
        for conditional, chains in self._turns:
            if isinstance(chains, slice):
                energies = conditional.energies(self.states, self._features)
            else:
                energies = conditional.energies(self.states.take(chains, 1), self._features.take(chains, 1))
            yield Update(conditional.variable, chains, energies)

    def move(self, blocks: Sequence[Block]) -> None:
        """One move of each block, whose variables must be free in all chains. Held margins stay as they are."""
        for block in blocks:
            (block.swap if self.adjustments else block.move)(self.states, self._rng)
        self._features = self._terms.features(self.states)

    def redraw(self, update: Update, masses: PerLevel) -> None:
        """Give the variable new levels, in proportion to these masses."""
        variable, chains, basis = update.variable, update.chains, self._conditionals[update.variable].basis
        # A product with a triangle of ones is several times faster than `cumsum`.
        below = np.tri(len(masses), dtype=masses.dtype) @ masses
        targets = below[-1] * (1 - self._rng.random(masses.shape[1], np.float32))
        levels = (below < targets).sum(axis=0, dtype=np.int16)
        self.states[variable, chains] = levels
        first = self._first[variable]
        self._features[first : first + basis.shape[1], chains] = basis.T.take(levels, axis=1)


def masses_of(logits: PerLevel) -> PerLevel:
    """The exponentials, scaled so that each chain's largest is one."""
    masses = logits - logits.max(axis=0)
    return np.exp(np.maximum(masses, _LOWEST, out=masses), out=masses)
