"""A graph with hidden nodes, while it is being built."""

import heapq
from collections.abc import Hashable, Iterable, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from jaxhllm.latent.joining import Edge
from jaxhllm.model.nodes import fresh_names
from jaxhllm.model.topology import Topology, shortest_paths


class Skeleton:
    """The observed nodes have the lowest numbers. Numbers of hidden nodes that were merged away stay unused."""

    def __init__(self, observed: int, edges: Iterable[Edge] = ()) -> None:
        self.observed = observed
        self.near: dict[int, dict[int, float]] = {node: {} for node in range(observed)}
        self.unused = observed
        for edge in edges:
            self.link(*edge)

    @property
    def edges(self) -> list[Edge]:
        return [(a, b, length) for a, near in self.near.items() for b, length in near.items() if a < b]

    def link(self, a: int, b: int, length: float) -> None:
        length = min(length, self.near.setdefault(a, {}).get(b, np.inf))
        self.near[a][b] = self.near.setdefault(b, {})[a] = length
        self.unused = max(self.unused, a + 1, b + 1)

    def unlink(self, a: int, b: int) -> None:
        self.near[a].pop(b, None)
        self.near[b].pop(a, None)

    def replace(self, nodes: Sequence[int], edges: Sequence[Edge]) -> None:
        """Put a graph in place of the edges among `nodes`. It numbers them from 0, and its own after them."""
        for a in nodes:
            for b in self.near[a].keys() & set(nodes):
                self.unlink(a, b)
        numbers = [*nodes, *range(self.unused, self.unused + len(edges))]
        for a, b, length in edges:
            self.link(numbers[a], numbers[b], length)

    def contract(self, limits: dict[int, float]) -> None:
        """Merge each hidden node into a neighbour that is within its limit, and drop those that branch nothing."""
        queue = sorted((round(length, 12), a, b) for a, b, length in self.edges)
        while queue:
            _, kept, gone = heapq.heappop(queue)
            if gone < self.observed or gone not in self.near.get(kept, ()):
                continue
            if self.near[kept][gone] <= max(limits.get(kept, 0.0), limits[gone]):
                self.unlink(kept, gone)
                for other, length in list(self.near[gone].items()):
                    self.unlink(gone, other)
                    self.link(kept, other, length)
                    heapq.heappush(queue, (round(length, 12), min(kept, other), max(kept, other)))
                del self.near[gone]
        while idle := [node for node, near in self.near.items() if node >= self.observed and len(near) < 3]:
            near = dict(self.near[idle[0]])
            for other in near:
                self.unlink(idle[0], other)
            for a, b in combinations(near, 2):
                self.link(a, b, near[a] + near[b])
            del self.near[idle[0]]

    def topology(self, names: Sequence[Hashable] | None = None) -> Topology:
        names = range(self.observed) if names is None else names
        numbers = {node: number for number, node in enumerate(sorted(self.near))}
        edges = sorted((numbers[a], numbers[b], length) for a, b, length in self.edges)
        hidden = fresh_names([f"h{n + 1}" for n in range(len(numbers) - self.observed)], names)
        pairs = np.array([edge[:2] for edge in edges], int).reshape(-1, 2)
        return Topology((*names, *hidden), self.observed, pairs, np.array([edge[2] for edge in edges], float))


def path_lengths(edges: Sequence[Edge], nodes: int, sources: Sequence[int], **options: bool) -> Any:
    """`shortest_paths` along a list of edges."""
    table = np.array(edges).reshape(-1, 3)
    return shortest_paths(table[:, :2], table[:, 2], nodes, sources, **options)
