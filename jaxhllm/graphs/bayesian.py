"""A Bayesian network's conditional tables, as one vector that EM can fit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import starts
from jaxhllm.graphs.pairs import PairTables
from jaxhllm.graphs.spanning import parents_in
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.patterns import LOWEST
from jaxhllm.solvers.em import EMOptions, Maximum, Points, maximise

# A number for each cell of each table, such as a count or a log-probability. EM has a row for each start.
Cells = Float[np.ndarray, "*starts cells"]
# The E-step: from log-probabilities to the log-likelihood of the data and its expected counts.
Expectation = Callable[[Points], tuple[Float[np.ndarray, " starts"], Points]]


@dataclass(frozen=True, eq=False)
class Network:
    """A table for each scope, which holds the distribution of the scope's last variable given the others.

    >>> network = Network((2, 2), [(0,), (0, 1)])
    >>> np.exp(network.estimate(np.array([3.0, 1, 1, 2, 0, 0]), 0.0)).round(3).tolist(), network.parameters
    ([0.75, 0.25, 0.333, 0.667, 0.5, 0.5], 3)
    """

    sizes: tuple[int, ...]
    scopes: Sequence[tuple[int, ...]]

    @classmethod
    def of_forest(cls, sizes: tuple[int, ...], parents: dict[int, int]) -> Self:
        """A table for each node, in the order of `parents`. A root has the parent -1."""
        return cls(sizes, [(node,) if parent < 0 else (parent, node) for node, parent in parents.items()])

    @classmethod
    def of_edges(cls, sizes: tuple[int, ...], edges: Int[np.ndarray, "edges 2"]) -> Self:
        """A table for each node of an undirected forest, in the order of the nodes."""
        return cls.of_forest(sizes, dict(enumerate(parents_in(edges, len(sizes)).tolist())))

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(self.sizes[variable] for variable in scope) for scope in self.scopes]

    @cached_property
    def lengths(self) -> Int[np.ndarray, " tables"]:
        """The number of cells in each table."""
        return np.array([prod(shape) for shape in self.shapes])

    @cached_property
    def widths(self) -> Int[np.ndarray, " distributions"]:
        """The number of cells in each distribution. A table has a distribution for each state of the parents."""
        last = np.array([shape[-1] for shape in self.shapes])
        return np.repeat(last, self.lengths // last)

    @cached_property
    def prior_counts(self) -> Cells:
        """One observation for each table, spread evenly over its cells."""
        return np.repeat(1 / self.lengths, self.lengths)

    @property
    def parameters(self) -> int:
        return int((self.widths - 1).sum())

    def graph(self, logs: Cells | None = None) -> FactorGraph:
        return FactorGraph.of_scopes(self.sizes, self.scopes, logs)

    def tables(self, cells: Cells) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
        """Each scope with its part of `cells`, which has an axis for each variable."""
        parts = np.split(cells, starts(self.lengths)[1:])
        return zip(self.scopes, map(np.reshape, parts, self.shapes, strict=True), strict=True)

    def counts(self, pairs: PairTables) -> Cells:
        """The count of each cell of a forest, from the tables of all pairs."""
        tables = [pairs.margin(*scope) if len(scope) == 1 else pairs.table(*scope) for scope in self.scopes]
        return np.concatenate(tables, axis=None)

    def totals(self, cells: Cells) -> Float[np.ndarray, "*starts distributions"]:
        return np.add.reduceat(cells, starts(self.widths), axis=-1)

    def estimate(self, counts: Cells, smoothing: float) -> Cells:
        """The log-probabilities for these counts, with `smoothing` observations spread over each table."""
        counts = np.maximum(counts + smoothing * self.prior_counts, 1e-300)
        logs = np.log(counts) - np.repeat(np.log(self.totals(counts)), self.widths, axis=-1)
        return np.maximum(logs, LOWEST)

    def normalise(self, logs: Cells) -> Cells:
        """Log-probabilities in proportion to the exponentials of any numbers."""
        maxima = np.maximum.reduceat(logs, starts(self.widths), axis=-1)
        return self.estimate(np.exp(logs - np.repeat(maxima, self.widths, axis=-1)), 0.0)

    def fit(self, expectation: Expectation, logs: Points, smoothing: float, options: EMOptions) -> Maximum:
        """The log-probabilities that maximise the smoothed likelihood, by EM from each row of `logs`."""

        def step(logs: Points) -> tuple[Float[np.ndarray, " starts"], Points]:
            log_likelihoods, counts = expectation(logs)
            return log_likelihoods + smoothing * logs @ self.prior_counts, self.estimate(counts, smoothing)

        return maximise(step, self.normalise, logs, options)
