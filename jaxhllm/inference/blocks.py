"""Moves of whole blocks of variables, for chains in which some variables nearly determine each other.

No such variable can change alone, so Gibbs sampling leaves them where they are. The chains together still show which
states they take jointly. A tree of pairs is fitted to those states, a block is drawn afresh from it, and the
Metropolis-Hastings rule accepts or rejects the draw. So the model's distribution is kept, however poor the tree.
"""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm.inference.basis_terms import BasisTerms
from jaxhllm.inference.graph import FactorGraph

States = Int[np.ndarray, "variables chains"]

# Variables form a block if pairs that share this much of their information connect them. Small blocks are accepted
# more often, and large ones undo more, so there is a set of blocks for each number.
_TIES = (0.6, 0.3, 0.1)
# Each row of a tree's tables gets this many more chains, so that every state can be proposed.
_PRIOR = 0.5


@dataclass(frozen=True, eq=False)
class Block:
    links: list[tuple[int, int]]
    """Each variable after its parent in the tree. The first is its own parent, and does not depend on it."""
    shares: list[Float[np.ndarray, "parent_levels levels"]]
    graph: FactorGraph
    """With only the factors of the block's variables."""

    @classmethod
    def of(cls, graph: FactorGraph, links: list[tuple[int, int]], states: States) -> Self:
        shares, members = [], {variable for _, variable in links}
        for parent, variable in links:
            counts = _cross_table(graph, states, parent, variable)
            overall = (counts.sum(axis=0) + _PRIOR) / (counts.sum() + _PRIOR * counts.shape[1])
            counts = counts * (parent != variable) + _PRIOR * overall
            shares.append(counts / counts.sum(axis=1, keepdims=True))
        tables = graph.select(np.unique(np.concatenate([graph.factors_of[member] for member in members])))
        smooth = graph.basis_terms
        terms = [term for term in smooth.terms if members & set(term[0])] if smooth else []
        smooth = BasisTerms(terms, smooth.matrices) if smooth and terms else None
        return cls(links, shares, replace(tables, tally=graph.tally, basis_terms=smooth))

    def move(self, states: States, rng: np.random.Generator) -> Float[np.ndarray, " chains"]:
        """Change the states in place, and give each chain's change in energy."""
        proposed, odds = states.copy(), np.zeros(states.shape[1])
        for (parent, variable), shares in zip(self.links, self.shares, strict=True):
            # With each row's number added, the rows' distribution functions make one ascending list.
            below = (shares.cumsum(axis=1) + np.arange(len(shares))[:, None]).ravel()
            given = proposed[parent].copy()
            drawn = below.searchsorted(given + rng.random(len(given))) - given * shares.shape[1]
            old, new = states[variable], drawn.clip(0, shares.shape[1] - 1)
            odds += np.log(shares[states[parent], old] / shares[given, new])
            proposed[variable] = new
        change = self.graph.energy(proposed.T) - self.graph.energy(states.T)
        accepted = change + odds > -rng.exponential(size=len(odds))
        np.copyto(states, proposed, where=accepted)
        return np.where(accepted, change, 0)

    def swap(self, states: States, rng: np.random.Generator) -> None:
        """Let random pairs of chains exchange the block, which leaves every margin as it is."""
        order, partners = rng.permutation(states.shape[1]), np.empty(states.shape[1], int)
        partners[order] = order[::-1]
        proposed, members = states.copy(), [variable for _, variable in self.links]
        proposed[members] = states[members][:, partners]
        odds = self.graph.energy(proposed.T) - self.graph.energy(states.T)
        thresholds = -rng.exponential(size=len(odds))[np.minimum(partners, np.arange(len(odds)))]
        np.copyto(states, proposed, where=odds + odds[partners] > thresholds)


def find_blocks(graph: FactorGraph, states: States, slow: Bool[np.ndarray, " variables"]) -> list[Block]:
    """Blocks of the slow variables, each along a tree of its closest pairs (Kruskal's algorithm)."""
    scopes = [*graph.variables.tolist(), *(graph.basis_terms.scopes if graph.basis_terms else ())]
    movable = set(np.flatnonzero(slow & (states.min(axis=1) < states.max(axis=1))).tolist())
    pairs = {pair for scope in scopes for pair in combinations(sorted(movable.intersection(scope)), 2)}
    ties = sorted(((_tie(_cross_table(graph, states, *pair)), pair) for pair in pairs), reverse=True)
    groups = {variable: frozenset([variable]) for variable in movable}
    neighbours: dict[int, list[int]] = {variable: [] for variable in movable}
    found: dict[frozenset[int], Block] = {}
    for least in _TIES:
        for tie, (left, right) in ties:
            if tie >= least and right not in groups[left]:
                merged = groups[left] | groups[right]
                groups |= dict.fromkeys(merged, merged)
                neighbours[left].append(right)
                neighbours[right].append(left)
        for root, group in groups.items():
            if len(group) > 1 and group not in found:
                found[group] = Block.of(graph, _links(root, neighbours), states)
    return list(found.values())


def persistence(before: States, after: States) -> Float[np.ndarray, " variables"]:
    """How much each variable remembers: the correlation of its codes, or Cohen's kappa, beyond chance."""
    spreads = np.sqrt(before.var(axis=1) * after.var(axis=1))
    products = np.mean(before * (after - after.mean(axis=1, keepdims=True)), axis=1)
    changes, by_chance = (np.mean(before != other, axis=1) for other in (after, np.roll(after, 1, axis=1)))
    kappas = (by_chance - changes) / by_chance.clip(0.05)
    return np.maximum(products / spreads.clip(1e-9), kappas) - 3 / np.sqrt(before.shape[1])


def _links(root: int, neighbours: dict[int, list[int]]) -> list[tuple[int, int]]:
    links = [(root, root)]
    for parent, variable in links:
        links.extend((variable, child) for child in neighbours[variable] if child != parent)
    return links


def _cross_table(graph: FactorGraph, states: States, left: int, right: int) -> Int[np.ndarray, "left right"]:
    shape = graph.sizes[left], graph.sizes[right]
    return np.bincount(states[left] * shape[1] + states[right], minlength=shape[0] * shape[1]).reshape(shape)


def _tie(counts: Int[np.ndarray, "left right"]) -> float:
    """The mutual information as a share of the smaller entropy."""
    left, right, both = (
        _entropy(part[part > 0]) for part in (counts.sum(axis=1), counts.sum(axis=0), counts)
    )
    return (left + right - both) / max(min(left, right), 1e-9)


def _entropy(counts: Int[np.ndarray, " cells"]) -> float:
    """With Miller's correction, without which columns of many levels would all seem tied."""
    shares = counts / counts.sum()
    return float(-shares @ np.log(shares) + (len(counts) - 1) / (2 * counts.sum()))
