"""The one fitted object that every discrete learner returns."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm._util.arrays import AnyArray, namespace
from jaxhllm.data.frames import TableLike, as_frame
from jaxhllm.data.variables import Variables
from jaxhllm.factors.tensors import Factors, potentials, tallies
from jaxhllm.factors.terms import closure, in_order
from jaxhllm.inference.engine import SWEEPS, Engine, Method
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.hidden import engine_for
from jaxhllm.io.archive import Archive
from jaxhllm.model import queries
from jaxhllm.model.answers import Estimate, like_rows
from jaxhllm.model.display import as_html, as_text
from jaxhllm.model.exchange import to_networkx, write_uai
from jaxhllm.model.nodes import columns_of, hidden_of, with_hidden
from jaxhllm.model.queries import Columns, Given
from jaxhllm.model.report import Report
from jaxhllm.model.scoring import pseudo_log_prob
from jaxhllm.model.storage import read_parts, write_model
from jaxhllm.model.strengths import strengths
from jaxhllm.model.structure import FixedFactors, scopes, with_table
from jaxhllm.model.topology import Topology, topology_of
from jaxhllm.model.traceable import HiddenTraceable, Traceable


class Model(eqx.Module):
    """A probability model of categorical variables: `log p(x)` is the sum of its factors, less a constant.

    Learners such as `fit` make one. Its queries are exact wherever the evidence leaves it narrow enough.
    Otherwise they are estimated by Gibbs chains, and the answer's `attrs` say so, with a standard error and
    a check of mixing. Most queries share three keywords: `method` is "auto", or "exact" or "approximate" to
    insist on one way; `seed` starts the chains; and `sweeps` is their length.

    >>> import jaxhllm as hllm
    >>> table = hllm.datasets.anes96()[["party", "vote"]]
    >>> model = hllm.graphs.chow_liu(table)
    >>> model.terms, model.levels["vote"]
    ([('party', 'vote')], ('Clinton', 'Dole'))
    """

    variables: Variables = eqx.field(static=True)
    """The columns."""
    nodes: Variables = eqx.field(static=True)
    """All that the factors refer to: the columns, and then any hidden variables."""
    factors: tuple[Factors, ...]
    report: Report = eqx.field(static=True)

    def __init__(
        self, variables: Variables, factors: Sequence[Factors], report: Report, nodes: Variables | None = None
    ) -> None:
        self.variables = columns_of(variables)
        self.nodes = with_hidden(self.variables, hidden_of(nodes or variables))
        self.factors, self.report = FixedFactors(factors), replace(report, ignored=dict(variables.ignored))

    @property
    def lam(self) -> float:
        """The strength of the penalty, or zero if the learner has none."""
        return self.report.lam

    @property
    def levels(self) -> dict[Hashable, tuple[Hashable, ...]]:
        """Each column's levels."""
        return dict(zip(self.variables.names, self.variables.levels, strict=True))

    @property
    def kinds(self) -> dict[Hashable, str]:
        """Whether each column was taken as "nominal", "ordinal" or "numeric"."""
        return dict(zip(self.variables.names, self.variables.kinds, strict=True))

    @property
    def hidden(self) -> dict[Hashable, tuple[Hashable, ...]]:
        """Each hidden variable's levels. Queries sum over them, unless they are asked for or given by name."""
        hidden = hidden_of(self.nodes)
        return dict(zip(hidden.names, hidden.levels, strict=True))

    @property
    def terms(self) -> list[tuple[Hashable, ...]]:
        """The terms with a factor, and their sub-terms: by order, then by column position."""
        return [self.nodes.named(term) for term in in_order(closure(scopes(potentials(self.factors))))]

    @property
    def strengths(self) -> dict[tuple[Hashable, ...], float]:
        """Each active term's size, with its cells weighed by how often they occur.

        For a weak term it is the root mean square of the term's own log-potentials. For an unpenalised pair
        in a tree, its square times the number of observations is G².

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> round(model.strengths["party", "vote"], 2)
        0.82
        """
        return {self.nodes.named(term): value for term, value in strengths(self.nodes, self.factors).items()}

    @property
    def tally(self) -> pd.Series | None:
        """For a fit with `tally=`, the log-potential of each number of columns that have the label."""
        for batch in tallies(self.factors):
            return pd.Series(np.asarray(batch.weights[0]), name="log_potential").rename_axis("tally")
        return None

    def log_prob(
        self, rows: TableLike, *, method: Method = "auto", seed: int | None = 0, sweeps: int = SWEEPS
    ) -> Any:
        """The log-probability of each row's observed cells, in nats.

        Args:
            rows: A table with the model's columns. Cells may be missing.
            method, seed, sweeps: How to approximate, as the class describes.

        Returns:
            A number for each row: a Series of the rows' own library, or an array for an array.

        >>> import jaxhllm as hllm
        >>> table = hllm.datasets.anes96()[["party", "vote"]]
        >>> model = hllm.graphs.chow_liu(table)
        >>> model.log_prob(table[:2]).round(2).tolist()
        [-1.18, -0.95]
        """
        return queries.log_prob(self._engine(method, seed, sweeps), self.nodes, rows)

    def pseudo_log_prob(self, rows: TableLike) -> Any:
        """For each row, the sum of `log p(column given all others)`. It is exact at any size.

        Args:
            rows: A table with the model's columns, and no missing cell.

        Returns:
            A number for each row, in the form of `log_prob`.

        >>> import jaxhllm as hllm
        >>> table = hllm.datasets.anes96()[["party", "vote"]]
        >>> model = hllm.graphs.chow_liu(table)
        >>> model.pseudo_log_prob(table).shape
        (944,)
        """
        frame = as_frame(rows, self.nodes)
        scores = pseudo_log_prob(self.factors, self.nodes, self.nodes.encode(frame))
        return like_rows(pd.Series(scores, frame.index, name="pseudo_log_prob"), rows)

    def marginal(
        self,
        columns: Columns,
        given: Given = None,
        *,
        method: Method = "auto",
        seed: int | None = 0,
        sweeps: int = SWEEPS,
    ) -> pd.Series:
        """The joint distribution of one or more columns.

        Args:
            columns: A name or a list of names, of columns or hidden variables.
            given: The levels to condition on, by column.
            method, seed, sweeps: How to approximate, as the class describes.

        Returns:
            Probabilities, indexed by the levels of `columns` in the order asked.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> votes = model.marginal("vote", given={"party": "Republican"})
        >>> votes.idxmax(), votes.attrs
        ('Dole', {'approximate': False})
        """
        return queries.marginal(self._engine(method, seed, sweeps), self.nodes, columns, given)

    def sample(
        self,
        count: int,
        *,
        given: Given = None,
        hidden: bool = False,
        method: Method = "auto",
        seed: int | None = None,
        sweeps: int = SWEEPS,
    ) -> pd.DataFrame:
        """Draw rows.

        Args:
            count: How many, up to 10^8 rows and 10^9 cells.
            given: The levels to condition on, by column.
            hidden: Whether to return the hidden variables too.
            seed: Makes the draws repeatable. Without it, each call draws afresh.
            method, sweeps: How to approximate, as the class describes.

        Returns:
            A DataFrame whose columns have the dtypes that they were fitted with.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> model.sample(2, given={"vote": "Dole"})["vote"].tolist()
        ['Dole', 'Dole']
        """
        return queries.sample(self._engine(method, seed, sweeps), self.nodes, count, given, hidden=hidden)

    def most_probable(
        self, given: Given = None, *, method: Method = "auto", seed: int | None = 0, sweeps: int = SWEEPS
    ) -> pd.Series:
        """The joint mode. One column's own mode is `marginal(name).idxmax()`, and can differ.

        Args:
            given: The levels to condition on, by column.
            method, seed, sweeps: How to approximate, as the class describes.

        Returns:
            A level for each column.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> model.most_probable().tolist()
        ['Democrat', 'Clinton']
        """
        return queries.most_probable(self._engine(method, seed, sweeps), self.nodes, given)

    def impute(
        self,
        rows: TableLike,
        *,
        draw: bool = False,
        method: Method = "auto",
        seed: int | None = None,
        sweeps: int = SWEEPS,
    ) -> Any:
        """Fill missing cells, given the other cells of their row.

        Args:
            rows: A table with the model's columns. Cells may be missing.
            draw: Whether to draw each row's gaps. By default they get their joint mode.
            seed: Makes the draws repeatable. Without it, each call draws afresh; modes always repeat.
            method, sweeps: How to approximate, as the class describes.

        Returns:
            A copy of `rows` with no gaps in the model's columns, of the same kind and dtypes.

        >>> import jaxhllm as hllm
        >>> table = hllm.datasets.anes96()[["party", "vote"]]
        >>> model = hllm.graphs.chow_liu(table)
        >>> model.impute(table[:2].assign(vote=None))["vote"].tolist()
        ['Dole', 'Clinton']
        """
        seed = seed if draw else seed or 0
        return queries.impute(self._engine(method, seed, sweeps), self.nodes, rows, draw=draw)

    def predict_proba(
        self,
        rows: TableLike,
        column: Hashable,
        *,
        method: Method = "auto",
        seed: int | None = 0,
        sweeps: int = SWEEPS,
    ) -> pd.DataFrame:
        """The distribution of one column given each row's other observed cells.

        Args:
            rows: A table with the other columns. Any values of `column` in it are ignored.
            column: The name of a column or of a hidden variable.
            method, seed, sweeps: How to approximate, as the class describes.

        Returns:
            A DataFrame with a row for each row, and a column for each level.

        >>> import jaxhllm as hllm
        >>> table = hllm.datasets.anes96()[["party", "vote"]]
        >>> model = hllm.graphs.chow_liu(table)
        >>> model.predict_proba(table, "vote").columns.tolist()
        ['Clinton', 'Dole']
        """
        return queries.predict_proba(self._engine(method, seed, sweeps), self.nodes, rows, column)

    def predict(
        self,
        rows: TableLike,
        column: Hashable,
        *,
        method: Method = "auto",
        seed: int | None = 0,
        sweeps: int = SWEEPS,
    ) -> Any:
        """The most probable level of one column given each row's other observed cells. Ties go to the first.

        Args:
            rows, column, method, seed, sweeps: As in `predict_proba`.

        Returns:
            A level for each row, in the form of `log_prob`.

        >>> import jaxhllm as hllm
        >>> table = hllm.datasets.anes96()[["party", "vote"]]
        >>> model = hllm.graphs.chow_liu(table)
        >>> model.predict(table[:2], "vote").tolist()
        ['Dole', 'Clinton']
        """
        return queries.predict(self._engine(method, seed, sweeps), self.nodes, rows, column)

    def posterior(
        self, rows: TableLike, *, method: Method = "auto", seed: int | None = 0, sweeps: int = SWEEPS
    ) -> pd.DataFrame:
        """Each hidden variable's distribution given each row.

        Args:
            rows: A table with the model's columns. Cells may be missing.
            method, seed, sweeps: How to approximate, as the class describes.

        Returns:
            A DataFrame with a column for each hidden (name, level), and so none if nothing is hidden.

        >>> import jaxhllm as hllm
        >>> table = hllm.datasets.anes96()[["party", "vote"]]
        >>> model = hllm.graphs.chow_liu(table)
        >>> model.posterior(table).shape
        (944, 0)
        """
        return queries.posterior(self._engine(method, seed, sweeps), self.nodes, rows)

    def entropy(
        self, given: Given = None, *, method: Method = "auto", seed: int | None = 0, sweeps: int = SWEEPS
    ) -> Estimate:
        """The joint entropy of the columns that are not given.

        Args:
            given: The levels to condition on, by column.
            method, seed, sweeps: How to approximate, as the class describes.

        Returns:
            A float, in nats, that knows its standard error.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> model.entropy({"party": "Democrat"}) < model.entropy({"party": "Independent"})
        True
        """
        return queries.entropy(self._engine(method, seed, sweeps), self.nodes, given)

    def log_partition(
        self, *, method: Method = "auto", seed: int | None = 0, sweeps: int = SWEEPS
    ) -> Estimate:
        """The log of the constant that makes the probabilities sum to one.

        Args:
            method, seed, sweeps: How to approximate, as the class describes.

        Returns:
            A float that knows its standard error.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> model.log_partition().standard_error
        0.0
        """
        return queries.log_partition(self._engine(method, seed, sweeps), self.nodes)

    def independent(self, a: Columns, b: Columns, given: Columns = ()) -> bool:
        """Whether the given columns cut every path from `a` to `b`. Terms and impossible cells are links.

        Args:
            a, b, given: Each is a name or a list of names.

        Returns:
            True proves independence in the model. False means only that its structure does not imply it.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> model.independent("party", "vote")
        False
        """
        return queries.independent(self._graph(), self.nodes, a, b, given)

    def effects(
        self,
        *,
        coding: Literal["sum", "reference"] | None = None,
        reference: Mapping[Hashable, Hashable] | None = None,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """One row for each cell of each main effect and term, summing to zero or against reference levels.

        Args:
            coding: With "sum", effects sum to zero over each column's levels. With "reference" they are zero,
                and not listed, at each column's reference level. The default is "sum" unless `reference` is given.
            reference: The reference levels of some columns. The others take their first level.
            confidence: The coverage of the intervals.

        Returns:
            The `term`, `levels`, `order` and `estimate` of each cell, and with reference coding its `odds_ratio`.
            An unpenalised fit's effects come with standard errors, tests and intervals.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> model.effects()["term"].unique().tolist()
        [('party',), ('vote',), ('party', 'vote')]
        """
        from jaxhllm.model.effects import effects

        return effects(
            self.nodes,
            self.factors,
            self.report,
            coding=coding,
            reference=reference,
            confidence=confidence,
        )

    def save(self, file: str | os.PathLike) -> None:
        """Write the model to a file that `load` opens. An existing file survives a failed write.

        Args:
            file: Its path, which is used exactly as given.

        >>> import tempfile
        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save(f"{folder}/voters.hllm")
        """
        write_model(file, self.nodes, self.factors, self.report)

    def to_networkx(self, *, factor_nodes: bool = False) -> Any:
        """The interaction graph. docs/files.md lists its attributes.

        Args:
            factor_nodes: Whether each term is a node, joined to its columns. By default columns are joined.

        Returns:
            A `networkx.Graph`.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> list(model.to_networkx().edges)
        [('party', 'vote')]
        """
        return to_networkx(self.nodes, self.factors, factor_nodes=factor_nodes)

    def topology(self) -> Topology:
        """The graph of a model of pairs, with the information distance across each edge as its length.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> list(model.topology().edges)
        [('party', 'vote')]
        """
        return topology_of(self.nodes, self._graph(), self.factors)

    def to_newick(self) -> str:
        """A tree as Newick text, with information distances as its lengths.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> model.to_newick()[:6]
        '(vote:'
        """
        return self.topology().to_newick()

    def to_uai(self, file: str | os.PathLike) -> None:
        """Write the model as a Markov network in the UAI format, which pgmpy and many solvers read.

        Args:
            file: Its path. Columns and levels are numbered in the order of `levels`.

        >>> import tempfile
        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.to_uai(f"{folder}/voters.uai")
        """
        write_uai(file, self.nodes, self.factors)

    @property
    def traceable(self) -> Traceable:
        """The queries on integer codes, for use under `jit`, `vmap` and `grad`."""
        return (HiddenTraceable if self.hidden else Traceable)(self.nodes, self.factors)

    def with_table(self, term: Columns, table: Float[AnyArray, " *levels"], *, add: bool = False) -> Model:
        """A model with other log-potentials for one term or one column. It works under `jit` and `grad`.

        Args:
            term: A name or a list of names. The term may be new.
            table: Log-potentials with an axis for each of those columns, in the order named.
            add: Whether to add the table to the term's own. By default it replaces that.

        Returns:
            A new model. Its report is this model's, unchanged.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> model.with_table("vote", np.array([0.0, 9.0]), add=True).marginal("vote").idxmax()
        'Dole'
        """
        positions, table = queries.kept_positions(self.nodes, term), namespace(table).asarray(table)
        shape = tuple(self.nodes.sizes[variable] for variable in positions)
        if table.shape != shape:
            raise ValueError(
                f"The table for {term!r} has shape {table.shape}, but the levels call for {shape}. "
                "Give one axis for each column, in the order named, and use vmap for a table per row."
            )
        return Model(self.nodes, with_table(self.factors, positions, table, add=add), self.report)

    def encode(self, rows: TableLike) -> Int[np.ndarray, "rows variables"]:
        """Rows as the integer codes that `traceable` takes.

        Args:
            rows: A table with the model's columns. Cells may be missing.

        Returns:
            Each cell's place among its column's levels, or -1 where it is missing.

        >>> import jaxhllm as hllm
        >>> table = hllm.datasets.anes96()[["party", "vote"]]
        >>> model = hllm.graphs.chow_liu(table)
        >>> model.encode(table[:1].assign(vote=None)).tolist()
        [[2, -1]]
        """
        return self.variables.encode(as_frame(rows, self.variables))

    def decode(self, codes: Int[AnyArray, "rows variables"]) -> pd.DataFrame:
        """The inverse of `encode`.

        Args:
            codes: One row of codes or several, with -1 for a missing cell.

        Returns:
            A DataFrame whose columns have the dtypes that they were fitted with.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> model.decode(np.array([2, 1])).to_numpy().tolist()
        [['Republican', 'Dole']]
        """
        return self.variables.decode(np.atleast_2d(np.asarray(codes)))

    def _graph(self) -> FactorGraph:
        return FactorGraph.of(jax.device_get(self.factors), self.nodes.sizes)

    def _engine(self, method: Method, seed: int | None, sweeps: int) -> Engine:
        known = self.nodes.frequencies
        shares = [known[name] for name in self.nodes.names] if len(known) == len(self.nodes) else None
        return engine_for(self._graph(), len(self.variables), method, seed, sweeps, shares)

    def _brief_report(self) -> Report:
        """With the number of hidden variables in place of the scores of each size, which `latent.scores` lists."""
        details = [detail for detail in self.report.details if not detail[0].startswith("tried/")]
        hidden = [("hidden variables", len(self.hidden))] if self.hidden else []
        return replace(self.report, details=(*hidden, *details))

    def __repr__(self) -> str:
        return as_text(self.variables, self.strengths, self._brief_report())

    def _repr_html_(self) -> str:
        return as_html(self.variables, self.strengths, self._brief_report())


def restore(archive: Archive) -> Model:
    return Model(*read_parts(archive))
