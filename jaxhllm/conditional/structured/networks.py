"""The Markov networks of many examples, whose scores are linear in weights that they all share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxhllm._util.arrays import ragged, starts
from jaxhllm.inference.batches import GraphBatch, PerGraph, States
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.levels import Scores, Values

Vector = Float[np.ndarray, " size"]


@dataclass(frozen=True, eq=False)
class Layout:
    """What the weights mean: a matrix of slopes, by row, and then a table for each kind of factor."""

    columns: int
    sizes: tuple[int, ...]
    """A row of features scores one node in a chain or a graph, and one for each label in a multi-label model.
    These are their numbers of states."""
    shapes: tuple[tuple[int, ...], ...]
    symmetric: bool = False
    """Whether cells that differ only in the order of their states share a weight."""

    @property
    def states(self) -> int:
        return max(self.sizes)

    @property
    def slopes(self) -> int:
        return self.columns * len(self.sizes) * self.states

    @property
    def size(self) -> int:
        return int(self.cell_weights.max(initial=self.slopes - 1)) + 1

    @cached_property
    def cell_weights(self) -> Int[np.ndarray, " cells"]:
        """For each cell of each table in turn, its position among the weights."""
        cells = [np.zeros(0, int)]
        for shape in self.shapes:
            states = np.indices(shape).reshape(len(shape), -1)
            first = sum(map(len, cells))
            cells.append(
                first + np.ravel_multi_index(np.sort(states, axis=0) if self.symmetric else states, shape)
            )
        return self.slopes + np.unique(np.concatenate(cells), return_inverse=True)[1]

    def tables(self, values: np.ndarray) -> list[np.ndarray]:
        """Views of each table's part of a vector of cells."""
        parts = np.split(values, np.cumsum([prod(shape) for shape in self.shapes], dtype=int))
        return list(map(np.reshape, parts[:-1], self.shapes, strict=True))

    def batch(self, rows: Int[np.ndarray, " examples"], scopes: Sequence[np.ndarray]) -> GraphBatch:
        """The graphs of examples with these numbers of rows. `scopes` has the nodes of the factors of each kind."""
        lengths, tables = rows * len(self.sizes), self.tables(np.arange(len(self.cell_weights)))
        nodes, kinds = lengths.sum(), ragged(np.array([len(scope) for scope in scopes], int))[0]
        order = max(map(len, self.shapes), default=1)
        variables, strides = np.full((len(kinds), order), nodes), np.zeros((len(tables), order), np.int32)
        for kind, first in enumerate(starts(np.bincount(kinds, minlength=len(tables)))):
            shape = self.shapes[kind]
            variables[first : first + len(scopes[kind]), : len(shape)] = scopes[kind]
            strides[kind, : len(shape)] = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        by_example = np.argsort(ragged(lengths)[0][variables[:, 0]], kind="stable")
        kinds, firsts = kinds[by_example], np.array([table.flat[0] for table in tables], np.int32)
        values = np.zeros(len(self.cell_weights))
        graph = FactorGraph(
            self.sizes * rows.sum(), variables[by_example], strides[kinds], firsts[kinds], values
        )
        return GraphBatch(graph, lengths, identical=len(self.sizes) > 1)


@dataclass(frozen=True, eq=False)
class Networks:
    """Examples laid end to end. A labelling's score is the weights times its *joint features*."""

    layout: Layout
    features: Any
    """An array or a sparse matrix, of shape (rows, columns)."""
    graphs: GraphBatch

    @property
    def rows(self) -> Int[np.ndarray, " examples"]:
        return self.graphs.lengths // len(self.layout.sizes)

    def take(self, examples: Int[np.ndarray, " chosen"]) -> Self:
        rows = self.graphs.variables_of(examples)[:: len(self.layout.sizes)] // len(self.layout.sizes)
        return replace(self, features=self.features[rows], graphs=self.graphs.take(examples))

    def without_empty_columns(self) -> tuple[Self, Int[np.ndarray, " size"]]:
        """Smaller networks, and where their weights are among these. Hashed features leave most columns empty."""
        layout = self.layout
        if not sparse.issparse(self.features) or not self.features.nnz:
            return self, np.arange(layout.size)
        used, outputs = np.unique(self.features.indices), layout.slopes // layout.columns
        places = np.append(
            outputs * used[:, None] + np.arange(outputs), np.arange(layout.slopes, layout.size)
        )
        smaller = replace(self, layout=replace(layout, columns=len(used)), features=self.features[:, used])
        return smaller, places

    def potentials(self, weights: Vector) -> tuple[Values, Scores]:
        """The cells of the tables, and the scores of the nodes' states. Inference ignores states that a node lacks."""
        layout = self.layout
        scores = self.features @ weights[: layout.slopes].reshape(layout.columns, -1)
        return weights[layout.cell_weights], scores.reshape(-1, layout.states)

    def expected_features(self, marginals: Scores, counts: Values) -> Vector:
        """The joint features under these marginals of the nodes and of the factors: the transpose of `potentials`."""
        slopes = (marginals.reshape(self.features.shape[0], -1).T @ self.features).T
        return np.append(slopes, np.bincount(self.layout.cell_weights - self.layout.slopes, counts))

    def mean_features(self, states: States, shares: PerGraph) -> Vector:
        """The joint features of a labelling, averaged over the examples with these weights."""
        graphs, one_hot = self.graphs, np.zeros((len(states), self.layout.states))
        one_hot[np.arange(len(states)), states] = shares[graphs.graph_of]
        counts = np.bincount(
            graphs.graph.cells(states), shares[graphs.graph_of_factor], len(graphs.graph.values)
        )
        return self.expected_features(one_hot, counts)

    def differences(self, states: States, others: States) -> sparse.csr_array:
        """For each example, the joint features of `states` less those of `others`."""
        layout, graphs, changed = self.layout, self.graphs, np.flatnonzero(states != others)
        rows, labels = np.divmod(changed, len(layout.sizes))
        features = self._sparse_features[rows]
        node = ragged(np.diff(features.indptr))[0]
        first_slopes = (features.indices.astype(int) * len(layout.sizes) + labels[node]) * layout.states
        entries = []
        for sign, labelling in ((1.0, states), (-1.0, others)):
            cells = layout.cell_weights[graphs.graph.cells(labelling)]
            entries.append(
                (
                    sign * features.data,
                    graphs.graph_of[changed][node],
                    first_slopes + labelling[changed][node],
                )
            )
            entries.append((np.full(len(cells), sign), graphs.graph_of_factor, cells))
        values, *indices = map(np.concatenate, zip(*entries, strict=True))
        return sparse.csr_array((values, tuple(indices)), (len(graphs.lengths), layout.size))

    @cached_property
    def _sparse_features(self) -> Any:
        return sparse.csr_array(self.features)
