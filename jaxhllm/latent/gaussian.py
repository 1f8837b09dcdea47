"""The fitted latent tree of continuous columns."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxhllm._util.arrays import chunks
from jaxhllm.data.frames import as_frame
from jaxhllm.data.matrices import read_matrix
from jaxhllm.data.table import TableLike
from jaxhllm.data.variables import Variables
from jaxhllm.inference.gaussian import Conditionals, GaussianForest, PerNode
from jaxhllm.io.archive import Archive, FilePath, require, write_archive
from jaxhllm.io.codecs import decode, encode
from jaxhllm.model import topology
from jaxhllm.model.answers import filled_in, like_rows
from jaxhllm.model.evidence import Given
from jaxhllm.model.queries import Columns, check_draws, positions
from jaxhllm.model.report import Report
from jaxhllm.model.topology import Topology

Numbers = Float[np.ndarray, "rows columns"]

_ARRAYS = ("correlations", "means", "scales")


class Normal(NamedTuple):
    """A normal distribution, labelled by the names of its variables."""

    mean: pd.Series
    covariance: pd.DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class GaussianTree:
    """A normal distribution that is Markov on a forest. Hidden nodes have mean 0 and variance 1.

    `gaussian_tree` fits one. Every query is exact, and missing cells are integrated out.

    Attributes:
        shape: The nodes and the edges.
        correlations: Across each edge, in the order of `terms`.
        means: Of the columns.
        scales: The columns' standard deviations. A constant column has zero.
        report: The record of the fit.

    >>> import jaxhllm as hllm
    >>> rng = np.random.default_rng(0)
    >>> model = hllm.latent.gaussian_tree(rng.normal(size=(500, 1)) + rng.normal(size=(500, 4)))
    >>> model.terms
    [(0, 'h1'), (1, 'h1'), (2, 'h1'), (3, 'h1')]
    >>> model.marginal(0, given={1: 2.0}).mean.round().tolist()
    [1.0]
    """

    shape: Topology
    correlations: Float[np.ndarray, " edges"]
    means: Float[np.ndarray, " columns"]
    scales: Float[np.ndarray, " columns"]
    report: Report

    @property
    def columns(self) -> list[Hashable]:
        """The names of the observed nodes."""
        return list(self.shape.names[: self.shape.observed])

    @property
    def hidden(self) -> list[Hashable]:
        """The names of the hidden nodes."""
        return self.shape.hidden

    @property
    def terms(self) -> list[tuple[Hashable, Hashable]]:
        """The edges."""
        return list(self.shape.edges)

    def log_prob(self, rows: TableLike) -> Any:
        """The log-density of each row's observed cells, in nats.

        Args:
            rows: A table with the model's columns. Cells may be missing.

        Returns:
            A number for each row: a Series for a DataFrame, and otherwise an array.

        >>> from jaxhllm.latent import gaussian_tree
        >>> model = gaussian_tree([[-2.0, -1.0], [-1.0, -2.0], [1.0, 2.0], [2.0, 1.0]] * 25)
        >>> model.log_prob([[0.0, 0.0], [0.0, None]]).round(2).tolist()
        [-2.24, -1.38]
        """
        frame = as_frame(rows)
        values, varying = self._read(frame), self.scales > 0
        logs = np.concatenate([given.log_densities for given in self._conditioned(values)])
        logs -= ~np.isnan(values[:, varying]) @ np.log(self.scales[varying])
        logs[(np.abs(values - self.means)[:, ~varying] > 0).any(axis=1)] = -np.inf
        return like_rows(pd.Series(logs, frame.index, name="log_prob"), rows)

    def marginal(self, columns: Columns, given: Given = None) -> Normal:
        """The joint distribution of some columns or hidden nodes.

        Args:
            columns: One name or several.
            given: Values to condition on, by name.

        Returns:
            Their `mean` and `covariance`.

        >>> from jaxhllm.latent import gaussian_tree
        >>> model = gaussian_tree([[-2.0, -1.0], [-1.0, -2.0], [1.0, 2.0], [2.0, 1.0]] * 25)
        >>> model.marginal(1, given={0: 1.0}).mean.round(2).tolist()
        [0.8]
        """
        keep, (conditioned,) = positions(self._nodes, columns), self._conditioned(self._evidence(given))
        means = self._in_units(self._forest.moments(conditioned)[0])[0, keep]
        loadings = self._forest.descend(conditioned.slopes, np.diag(np.sqrt(conditioned.noise[:, 0])))
        loadings = loadings[keep] * self._units[1][keep, None]
        index = pd.Index(self._nodes.named(keep), tupleize_cols=False)
        return Normal(pd.Series(means, index, name="mean"), pd.DataFrame(loadings @ loadings.T, index, index))

    def sample(
        self, count: int, *, given: Given = None, hidden: bool = False, seed: int | None = None
    ) -> pd.DataFrame:
        """Draw independent rows.

        Args:
            count: How many.
            given: Values to condition on, by name.
            hidden: Whether to return the hidden nodes too.
            seed: Makes the draws repeatable. Without it, each call draws afresh.

        Returns:
            A DataFrame with `count` rows.

        >>> from jaxhllm.latent import gaussian_tree
        >>> model = gaussian_tree([[-2.0, -1.0], [-1.0, -2.0], [1.0, 2.0], [2.0, 1.0]] * 25)
        >>> model.sample(2, given={0: 1.0}, seed=0)[0].tolist()
        [1.0, 1.0]
        """
        check_draws(count, len(self._nodes))
        evidence = self._evidence(given)
        (conditioned,) = self._conditioned(evidence)
        drawn = self._in_units(self._forest.draw(conditioned, np.random.default_rng(seed), count))
        names = pd.Index(self.shape.names if hidden else self.columns, tupleize_cols=False)
        return pd.DataFrame(np.where(np.isnan(evidence), drawn, evidence)[:, : len(names)], columns=names)

    def posterior(self, rows: TableLike) -> pd.DataFrame:
        """Each hidden node's normal distribution given each row.

        Args:
            rows: A table with the model's columns. Cells may be missing.

        Returns:
            A DataFrame with the columns `(name, "mean")` and `(name, "sd")` for each hidden node.

        >>> from jaxhllm.latent import gaussian_tree
        >>> rng = np.random.default_rng(0)
        >>> model = gaussian_tree(rng.normal(size=(500, 1)) + rng.normal(size=(500, 4)))
        >>> model.posterior([[None] * 4]).round(2)["h1", "sd"].tolist()
        [1.0]
        """
        frame, parts = as_frame(rows), []
        for given in self._conditioned(self._read(frame)):
            means, variances = (part[self.shape.observed :].T for part in self._forest.moments(given))
            both = np.stack(np.broadcast_arrays(means, np.sqrt(variances)), axis=2)
            parts.append(both.reshape(len(means), 2 * len(self.hidden)))
        index = pd.MultiIndex.from_product([self.hidden, ["mean", "sd"]], names=["hidden", "moment"])
        return pd.DataFrame(np.concatenate(parts), frame.index, index)

    def impute(self, rows: TableLike, *, draw: bool = False, seed: int | None = None) -> Any:
        """Fill missing cells, given the other cells of their row.

        Args:
            rows: A table with the model's columns.
            draw: Whether to draw the values. By default they are the conditional means.
            seed: Makes the draws repeatable. Without it, each call draws afresh.

        Returns:
            A copy of `rows` with no missing cell.

        >>> from jaxhllm.latent import gaussian_tree
        >>> model = gaussian_tree([[-2.0, -1.0], [-1.0, -2.0], [1.0, 2.0], [2.0, 1.0]] * 25)
        >>> model.impute(pd.DataFrame([[1.0, np.nan]])).round(2).to_numpy().tolist()
        [[1.0, 0.8]]
        """
        frame, complete = as_frame(rows), {}
        values = self._read(frame)
        guesses = self._completed(values, np.random.default_rng(seed) if draw else None)
        for place, (name, column) in enumerate(Variables(tuple(self.columns), ()).select(frame).items()):
            if (gaps := np.isnan(values[:, place])).any():
                dtype: Any = column.dtype if column.dtype.kind == "f" else float
                complete[name] = pd.array(np.where(gaps, guesses[:, place], values[:, place]), dtype)
        return filled_in(rows, frame, complete, frame.attrs)

    def predict(self, rows: TableLike, column: Hashable) -> Any:
        """The mean of one column, given each row's other observed cells.

        Args:
            rows: A table with the other columns. Any values of `column` in it are ignored.
            column: The name of a column or of a hidden node.

        Returns:
            A number for each row: a Series for a DataFrame, and otherwise an array.

        >>> from jaxhllm.latent import gaussian_tree
        >>> model = gaussian_tree([[-2.0, -1.0], [-1.0, -2.0], [1.0, 2.0], [2.0, 1.0]] * 25)
        >>> model.predict([[1.0, 0.0]], 1).round(2).tolist()
        [0.8]
        """
        target, frame = self._nodes.position(column), as_frame(rows).copy(deep=False)
        frame[self._nodes.names[target]] = np.nan
        return like_rows(
            pd.Series(self._completed(self._read(frame), None)[:, target], frame.index, name=column), rows
        )

    def topology(self) -> Topology:
        """The tree, with the information distance `-log |correlation|` as each edge's length.

        >>> from jaxhllm.latent import gaussian_tree
        >>> model = gaussian_tree([[-2.0, -1.0], [-1.0, -2.0], [1.0, 2.0], [2.0, 1.0]] * 25)
        >>> round(model.topology().edges[0, 1], 2)
        0.22
        """
        return self.shape

    def to_newick(self) -> str:
        """The tree as Newick text, with information distances as its lengths.

        >>> from jaxhllm.latent import gaussian_tree
        >>> rng = np.random.default_rng(0)
        >>> model = gaussian_tree(rng.normal(size=(500, 1)) + rng.normal(size=(500, 4)))
        >>> model.to_newick().endswith(")h1;")
        True
        """
        return self.shape.to_newick()

    def to_networkx(self) -> Any:
        """A `networkx.Graph`. Nodes have a `kind`, "column" or "hidden", and edges a `length` and a `correlation`.

        >>> from jaxhllm.latent import gaussian_tree
        >>> model = gaussian_tree([[-2.0, -1.0], [-1.0, -2.0], [1.0, 2.0], [2.0, 1.0]] * 25)
        >>> round(model.to_networkx().edges[0, 1]["correlation"], 2)
        0.8
        """
        graph = self.shape.to_networkx()
        for ends, correlation in zip(self.terms, self.correlations.tolist(), strict=True):
            graph.edges[ends]["correlation"] = correlation
        return graph

    def save(self, file: FilePath) -> None:
        """Write the model to the path `file`, which `load` opens. An existing file survives a failed write.

        >>> from jaxhllm.latent import gaussian_tree
        >>> model = gaussian_tree([[-2.0, -1.0], [-1.0, -2.0], [1.0, 2.0], [2.0, 1.0]] * 25)
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save(f"{folder}/tree.hllm")
        """
        sections, arrays = self.shape.parts()
        arrays |= {name: getattr(self, name) for name in _ARRAYS}
        write_archive(file, "GaussianTree", sections | {"report": encode(self.report, Report)}, arrays)

    def __repr__(self) -> str:
        return (
            f"Gaussian latent tree of {len(self.columns)} columns and {len(self.hidden)} hidden nodes\n"
            f"log-likelihood {self.report.log_likelihood:.1f}, BIC {self.report.bic:.1f}"
        )

    @cached_property
    def _forest(self) -> GaussianForest:
        return GaussianForest(self.shape.walk[0], self.shape.pairs)

    @cached_property
    def _nodes(self) -> Variables:
        return Variables(self.shape.names, ())

    @cached_property
    def _units(self) -> tuple[Float[np.ndarray, " nodes"], Float[np.ndarray, " nodes"]]:
        """The mean and the standard deviation of every node."""
        hidden = np.zeros(len(self.hidden))
        return np.append(self.means, hidden), np.append(self.scales, hidden + 1)

    def _in_units(self, standard: PerNode) -> Float[np.ndarray, "rows nodes"]:
        return self._units[0] + standard.T * self._units[1]

    def _read(self, frame: pd.DataFrame) -> Numbers:
        if not len(frame):
            return np.empty((0, len(self.columns)))
        return read_matrix(frame, "The table", columns=self.columns, missing=True)

    def _evidence(self, given: Given) -> Float[np.ndarray, "1 nodes"]:
        if given is not None and not isinstance(given, Mapping | pd.Series):
            raise ValueError(f"given={given!r} has no values. Pass a dict such as {{'height': 1.8}}.")
        values = np.full((1, len(self._nodes)), np.nan)
        if given is not None and len(given):
            frame = pd.DataFrame([dict(given)])
            values[:, positions(self._nodes, list(frame))] = read_matrix(frame, "given", missing=True)
        return values

    def _conditioned(self, values: Numbers) -> Iterator[Conditionals]:
        """Condition on a chunk of the rows at a time. They may have hidden nodes after their columns."""
        means, scales = (part[: values.shape[1]] for part in self._units)
        for rows in chunks(max(len(values), 1), len(self._nodes)):
            standard = (values[rows] - means) / np.where(scales > 0, scales, np.nan)
            yield self._forest.condition(self.correlations, *self._forest.evidence(standard))

    def _completed(self, values: Numbers, rng: np.random.Generator | None) -> Float[np.ndarray, "rows nodes"]:
        """Every node's conditional mean, or with `rng` a draw."""
        parts = [
            self._forest.draw(given, rng, len(given.log_densities)) if rng else self._forest.moments(given)[0]
            for given in self._conditioned(values)
        ]
        return self._in_units(np.hstack(parts))


def restore(archive: Archive) -> GaussianTree:
    shape, report = (
        topology.restore(archive, ["report"]),
        decode(archive.sections["report"], Report),
    )
    correlations, means, scales = map(archive.array, _ARRAYS)
    require(isinstance(report, Report), "it has no report")
    require(
        not shape.cycles
        and correlations.shape == shape.lengths.shape
        and means.shape == scales.shape == (shape.observed,)
        and (np.abs(correlations) < 1).all()
        and (np.isfinite(means + scales) & (scales >= 0)).all(),
        "its parameters do not fit its tree",
    )
    return GaussianTree(shape, correlations, means, scales, report)
