"""Exact inference in a Gaussian tree whose nodes all have mean 0 and variance 1, for many rows at once.

The core's elimination works on tables of levels. Here a message is a quadratic, of two numbers.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm.model.topology import Topology

# The last axis has length one where all rows are alike.
PerNode = Float[np.ndarray, "nodes rows"]


class Conditioned(NamedTuple):
    """Given a row, each node is `slope * parent + offset`, plus independent noise of variance `noise`."""

    log_densities: Float[np.ndarray, " rows"]
    slopes: PerNode
    offsets: PerNode
    noise: PerNode


@dataclass(frozen=True, eq=False)
class Forest:
    topology: Topology

    @cached_property
    def parents(self) -> Int[np.ndarray, " nodes"]:
        """A root has -1."""
        return np.array([parent for _, parent in sorted(self.topology.walk[0].items())])

    @cached_property
    def children(self) -> Int[np.ndarray, " edges"]:
        """The end of each edge that is further from the root."""
        a, b = self.topology.pairs.T
        return np.where(self.parents[a] == b, a, b)

    def condition(
        self,
        correlations: Float[np.ndarray, " edges"],
        values: PerNode,
        known: Bool[np.ndarray, "nodes rows"],
    ) -> Conditioned:
        """One pass from the leaves to the roots. `values` must be zero where they are not known."""
        links = np.zeros((len(values), 1))
        links[self.children, 0] = correlations
        free = 1 - links**2
        # What lies below a node has the log-density `pull * x - precision * x² / 2`, and a constant.
        precisions, pulls = np.zeros(known.shape), np.zeros(values.shape)
        gains, offsets = np.empty(known.shape), np.empty(values.shape)
        for nodes, firsts in reversed(self._levels):
            gains[nodes] = gain = ~known[nodes] / (1 + free[nodes] * precisions[nodes])
            offsets[nodes] = offset = values[nodes] + gain * free[nodes] * pulls[nodes]
            if (parents := self.parents[nodes[firsts]])[0] >= 0:
                scaled = links[nodes] / free[nodes]
                precisions[parents] = np.add.reduceat(scaled * links[nodes] * (1 - gain), firsts)
                pulls[parents] = np.add.reduceat(scaled * offset, firsts)
        spreads = np.log(np.where(known, 2 * np.pi * free, 1 + free * precisions)).sum(axis=0)
        fits = np.einsum("ij,ij->j", offsets, pulls - offsets * ((1 / free + precisions) / 2))
        return Conditioned(fits - spreads / 2, gains * links, offsets, gains * free)

    def descend(self, slopes: PerNode, offsets: PerNode) -> PerNode:
        """Each node as its slope times its parent, plus its offset."""
        values = offsets.copy()
        for nodes, _ in self._levels[1:]:
            values[nodes] += slopes[nodes] * values[self.parents[nodes]]
        return values

    def moments(self, given: Conditioned) -> tuple[PerNode, PerNode]:
        """The means and the variances."""
        return self.descend(given.slopes, given.offsets), self.descend(given.slopes**2, given.noise)

    def draw(self, given: Conditioned, rng: np.random.Generator, rows: int) -> PerNode:
        noise = np.sqrt(given.noise) * rng.standard_normal((len(self.parents), rows))
        return self.descend(given.slopes, given.offsets + noise)

    @cached_property
    def _levels(self) -> list[tuple[Int[np.ndarray, " nodes"], Int[np.ndarray, " families"]]]:
        """The nodes at each depth, and where each run of siblings begins among them."""
        depths, levels = {-1: -1}, {}
        for node, parent in self.topology.walk[0].items():
            depths[node] = depths[parent] + 1
            levels.setdefault(depths[node], []).append(node)
        return [
            (np.array(nodes), np.flatnonzero(np.diff(self.parents[nodes], prepend=-2)))
            for nodes in levels.values()
        ]
