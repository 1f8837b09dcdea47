"""A model's distribution of each column given the others, at a table's rows. It is worked out on the host."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import ragged
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.components import Component, Shares, components
from jaxhllm.factors.tensors import Factors, constraints, tallies
from jaxhllm.factors.terms import Term
from jaxhllm.statistics.sample import energies

type Codes = Int[np.ndarray, "variables rows"]

# Gibbs sweeps over the gaps: the fewest, and how many more for each gap of a row that has many.
_FEWEST_SWEEPS, _SWEEPS_PER_GAP, _MOST_SWEEPS = 2, 2, 12


@dataclass(frozen=True, eq=False)
class Conditionals:
    shares: Shares
    """The frequencies of each column's levels. A level with none is ruled out."""
    tables: dict[Term, Component]
    """Each main effect's and each term's own part of the energy."""
    factors: Sequence[Factors] = ()
    """Of these, only a tally and impossible cells count."""

    @classmethod
    def of(cls, factors: Sequence[Factors], shares: Shares) -> Self:
        """With no factors, the columns are independent."""
        mains = {(column,): Component(np.log(share + (share == 0))) for column, share in enumerate(shares)}
        found = components(factors, list(map(len, shares)), shares)
        return cls(shares, mains | found, factors)

    @cached_property
    def terms_of(self) -> dict[int, list[Term]]:
        return terms_by_column(self.tables)

    def energies(self, column: int, codes: Codes, terms: Iterable[Term]) -> Float[np.ndarray, "rows levels"]:
        """Of each level in each complete row, from the main effect and those of these terms that the model has."""
        levels = np.arange(len(self.shares[column]))
        varied = list(codes[:, :, None])
        varied[column] = levels[None]
        own = ((term, self.tables[term]) for term in [(column,), *terms] if term in self.tables)
        total = np.where(self.shares[column] > 0, energies(own, varied), -np.inf)
        for batch in tallies(self.factors):
            on = zip(batch.variables[0].tolist(), batch.levels[0].tolist(), strict=True)
            total += np.asarray(batch.weights)[0][sum(varied[other] == level for other, level in on)]
        for batch in constraints(self.factors):
            for cell in zip(batch.variables.tolist(), batch.levels.tolist(), strict=True):
                matches = sum(varied[other] == level for other, level in zip(*cell, strict=True))
                # A chain that starts in an impossible cell must still have a level to go to.
                total -= 1e3 * (matches == len(cell[0]))
        return total

    def completed(
        self, codes: Codes, copies: Int[np.ndarray, " rows"], random: np.random.Generator
    ) -> Int[np.ndarray, "variables copies"]:
        """Each row so many times, with its gaps drawn by Gibbs sampling."""
        row = ragged(copies)[0]
        codes = codes[:, row]
        gaps = {column: np.flatnonzero(cells == MISSING) for column, cells in enumerate(codes)}
        gaps = {column: rows for column, rows in gaps.items() if len(rows)}
        most = np.sum(codes == MISSING, axis=0).max()
        for column, rows in gaps.items():
            codes[column, rows] = random.choice(len(self.shares[column]), len(rows), p=self.shares[column])
        for _ in range(min(_FEWEST_SWEEPS + _SWEEPS_PER_GAP * (most - 1), _MOST_SWEEPS)):
            for column, rows in gaps.items():
                energy = self.energies(column, codes[:, rows], self.terms_of[column])
                steps = np.exp(energy - energy.max(axis=1, keepdims=True)).cumsum(axis=1)
                drawn = _stratified(row[rows], random)[:, None] * steps[:, -1:]
                codes[column, rows] = np.sum(steps < drawn, axis=1)
        return codes


def terms_by_column(terms: Iterable[Term]) -> dict[int, list[Term]]:
    found = defaultdict(list)
    for term in terms:
        for column in term if len(term) > 1 else ():
            found[column].append(term)
    return found


def _stratified(row: Int[np.ndarray, " copies"], random: np.random.Generator) -> Float[np.ndarray, " copies"]:
    """Uniform numbers, evenly spread among the copies of each row. The rows come in order."""
    lengths = np.unique(row, return_counts=True)[1]
    run, place = ragged(lengths)
    shuffled = place[np.argsort(run + random.random(len(run)))]
    return (shuffled + 1 - random.random(len(run))) / lengths[run]
