"""Rows of categorical cells, and the tables of a latent tree for them."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import ragged
from jaxhllm._util.checks import check_choice, check_number
from jaxhllm.data.declarations import KindKeywords
from jaxhllm.data.distinct import distinct_rows
from jaxhllm.data.survey import observations_of, read_coarsely
from jaxhllm.data.table import CountsLike, Dataset, MissingPolicy, TableLike
from jaxhllm.data.variables import MISSING, Variables
from jaxhllm.factors.tensors import pack_tables
from jaxhllm.graphs.bayesian import Cells, Network
from jaxhllm.graphs.pairs import PairTables, pair_tables
from jaxhllm.inference.engine import Engine
from jaxhllm.inference.patterns import ExpectedCounts
from jaxhllm.latent.identifiability import identifiable_states
from jaxhllm.latent.information import Distances, between_tables, correlations
from jaxhllm.latent.scoring import Score, score_of
from jaxhllm.latent.skeleton import nearby_columns
from jaxhllm.model.model import Model
from jaxhllm.model.nodes import with_gaps, with_hidden
from jaxhllm.model.report import Report
from jaxhllm.model.topology import Topology
from jaxhllm.solvers.em import EMOptions, Maximum

# This share of a starting table is random, so that the starts differ and no cell begins at zero.
_NOISE = 0.2
# Indicators come in blocks of so many rows, whose products stay in the processor's cache.
_BLOCK = 2048
# They are sparse matrices past this many levels for each column, or this many cells in all.
_MOST_DENSE_LEVELS, _MOST_DENSE_CELLS = 32, 2**27


class DiscreteFit(NamedTuple):
    """A latent tree, its Bayesian network, the tables that EM found for that (`maximum.point`), and their score."""

    topology: Topology
    network: Network
    maximum: Maximum
    score: Score

    @property
    def states(self) -> tuple[int, ...]:
        """The number of states of each hidden node."""
        return self.network.sizes[self.topology.observed :]

    def model(self, columns: Variables, report: Report) -> Model:
        hidden = Variables(tuple(self.topology.hidden), tuple(tuple(range(size)) for size in self.states))
        return Model(
            with_hidden(columns, hidden), pack_tables(self.network.tables(self.maximum.point)), report
        )


@dataclass(frozen=True, eq=False)
class DiscreteRows:
    """Distinct rows of codes with their counts. `GaussianRows` has the same methods for the tree learners."""

    values: Int[np.ndarray, "rows columns"]
    counts: Float[np.ndarray, " rows"]
    sizes: tuple[int, ...]
    smoothing: float
    """How many observations are spread over each table as a prior."""
    states: int = 2
    """The most states that a hidden node gets."""

    def with_states(self, states: int) -> Self:
        """The same rows with another limit on states. `replace` would lose the cached tables and correlations."""
        rows = copy(self)
        object.__setattr__(rows, "states", states)
        return rows

    def merged(self) -> Self:
        """Equal rows made one, with their counts added."""
        codes, places = distinct_rows(self.values, self.sizes)
        return replace(self, values=codes, counts=np.bincount(places, self.counts))

    def sample(self, draws: int, seed: int | None) -> Self:
        """So many observations, drawn at random, or the rows themselves if they are not many more."""
        if len(self.counts) <= 2 * draws:
            return self
        counts = np.random.default_rng(seed).multinomial(draws, self.counts / self.counts.sum())
        return replace(self, values=self.values[counts > 0], counts=counts[counts > 0].astype(float))

    @cached_property
    def columns(self) -> Int[np.ndarray, "columns rows"]:
        return np.ascontiguousarray(self.values.T)

    @cached_property
    def incomplete(self) -> bool:
        return bool(self.values.min() == MISSING)

    @cached_property
    def indicators(self) -> list[tuple[Float[np.ndarray, " block"], Any]]:
        """For each block of rows, their counts and a matrix: a row of ones, and one for each level of each column."""
        from scipy.sparse import csc_array

        column, level = ragged(np.array(self.sizes))
        dense = len(level) <= min(_MOST_DENSE_LEVELS * len(self.sizes), _MOST_DENSE_CELLS / len(self.counts))
        blocks = []
        for first in range(0, len(self.counts), _BLOCK):
            marked = self.columns[column, first : first + _BLOCK] == level[:, None]
            marked = np.insert(marked, 0, True, axis=0)
            matrix = marked.astype(np.float32) if dense else csc_array(marked, dtype=np.float32)
            blocks.append((self.counts[first : first + _BLOCK], matrix))
        return blocks

    @cached_property
    def margins(self) -> list[Float[np.ndarray, " levels"]]:
        """The count of each level of each column. Missing cells, whose code is -1, are left out."""
        columns = zip(self.values.T, self.sizes, strict=True)
        return [np.bincount(codes + 1, self.counts, size + 1)[1:] for codes, size in columns]

    @cached_property
    def seen_levels(self) -> list[int]:
        """For each column, how many of its levels have rows."""
        return [int(np.count_nonzero(margin)) for margin in self.margins]

    @cached_property
    def tables(self) -> PairTables:
        return pair_tables(self.values, self.sizes, self.counts)

    @cached_property
    def correlations(self) -> Float[np.ndarray, "columns columns rank"]:
        """The canonical correlations of each pair of columns, largest first."""
        return correlations(self.tables)

    def distances(self, states: int | None = None) -> Distances:
        """Information distances between columns. A hidden node with k states carries k - 1 correlations."""
        return between_tables(self.tables, self.correlations[..., : (states or self.states) - 1])

    def select(self, columns: Sequence[int]) -> Self:
        sizes = tuple(self.sizes[column] for column in columns)
        return replace(self, values=self.values[:, columns], sizes=sizes).merged()

    def hidden_states(self, topology: Topology) -> tuple[int, ...]:
        return identifiable_states(topology, self.seen_levels, self.states)

    def expectation(self, network: Network) -> ExpectedCounts:
        """The E-step of a network whose first variables are the columns."""
        return ExpectedCounts(network.graph(), with_gaps(self.values, len(network.sizes)), self.counts)

    def fit(self, topology: Topology, options: EMOptions, states: tuple[int, ...] = ()) -> DiscreteFit:
        """The tables of a forest, by EM. `states` overrules the numbers of states of its hidden nodes."""
        parents, _ = topology.walk
        network = Network.of_forest(self.sizes + (states or self.hidden_states(topology)), parents)
        rng, restarts = np.random.default_rng(options.seed), options.restarts if topology.hidden else 1
        starts = np.array([self._start(topology, network, rng) for _ in range(restarts)])
        expectation = self.expectation(network)
        maximum = network.fit(expectation, starts, self.smoothing, options)
        (log_likelihood,), (counts,) = expectation(maximum.point[None])
        score = score_of(network, maximum.point, counts, log_likelihood, self.counts.sum())
        return DiscreteFit(topology, network, maximum, score)

    def completed(self, columns: Sequence[int], fit: DiscreteFit, rng: np.random.Generator) -> Self:
        """The rows with a draw of each hidden node of a fit to these columns, as further columns."""
        engine = Engine(fit.network.graph(fit.maximum.point), "exact", int(rng.integers(2**63)))
        drawn = engine.draws(with_gaps(self.values[:, columns], len(fit.network.sizes))).values
        values = np.hstack([self.values, drawn[:, len(columns) :]])
        return replace(self, values=values, sizes=self.sizes + fit.states)

    def _start(self, topology: Topology, network: Network, rng: np.random.Generator) -> Cells:
        """The tables that the tree would have if each hidden node were a noisy copy of a column near it."""
        proxies, observed = nearby_columns(topology, rng), len(self.sizes)
        # For each node, the distribution of its state given each level of its proxy, the column that it copies.
        given_proxy = [np.eye(size) for size in self.sizes]
        for states, proxy in zip(network.sizes[observed:], proxies[observed:], strict=True):
            size = self.sizes[proxy]
            larger, table = max(size, states), np.zeros((size, states))
            # Pair levels with states at random, cycling through the fewer, so that every one of both is used.
            table[np.arange(larger) % size, rng.permutation(larger) % states] = rng.uniform(0.5, 1, larger)
            table *= 1 + _NOISE * rng.random(table.shape)
            given_proxy.append(table / table.sum(axis=1, keepdims=True))
        tables = []
        for *parents, node in network.scopes:
            # A root starts from its margin, and any other node from its joint counts with its one parent.
            table = margin = self.margins[proxies[node]] @ given_proxy[node] + 1e-9
            for parent in parents:
                joint = self.tables.table(proxies[parent], proxies[node])
                joint = given_proxy[parent].T @ joint @ given_proxy[node]
                noise = 2 * _NOISE * rng.random(joint.shape) * margin / margin.sum()
                table = joint + noise * (joint.sum(axis=1, keepdims=True) + 1e-9)
            tables.append(table.ravel())
        return network.estimate(np.concatenate(tables), self.smoothing)


def read_rows(
    table: TableLike, counts: CountsLike, missing: MissingPolicy, kinds: KindKeywords, smoothing: float
) -> tuple[Dataset, DiscreteRows]:
    """The table, and its distinct rows. Their counts add up to the effective sample size, as the scores need."""
    check_choice("missing", missing, MissingPolicy)
    smoothing, dataset = check_number("smoothing", smoothing), read_coarsely(table, counts, missing, kinds)
    codes, places = distinct_rows(dataset.codes, dataset.variables.sizes)
    observations = observations_of(dataset, places, len(codes))
    weights = observations.counts * (observations.effective_size / observations.total)
    return dataset, DiscreteRows(codes[weights > 0], weights[weights > 0], dataset.variables.sizes, smoothing)
