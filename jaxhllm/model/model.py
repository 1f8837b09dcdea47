"""The one fitted object that every discrete learner returns."""

import os
from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm._util.arrays import AnyArray, namespace
from jaxhllm.data.frames import TableLike, as_frame
from jaxhllm.data.variables import Variables
from jaxhllm.factors.tensors import Factors, potentials, tallies
from jaxhllm.factors.terms import closure, in_order
from jaxhllm.io.archive import Archive
from jaxhllm.model import queries, sampling
from jaxhllm.model.display import as_html, as_text
from jaxhllm.model.distribution import Distribution
from jaxhllm.model.exchange import to_networkx, write_uai
from jaxhllm.model.nodes import columns_of, hidden_of, with_hidden
from jaxhllm.model.queries import Columns
from jaxhllm.model.report import NO_FIT, Report
from jaxhllm.model.signs import signs
from jaxhllm.model.storage import read_parts, write_model
from jaxhllm.model.strengths import strengths
from jaxhllm.model.structure import FixedFactors, scopes, with_table
from jaxhllm.model.topology import Topology, topology_of
from jaxhllm.model.traceable import HiddenTraceable, Traceable


class Model(Distribution):
    """A probability model of a table's columns: `log p(x)` is the sum of its factors, less a constant.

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

    def __init__(
        self,
        variables: Variables,
        factors: Sequence[Factors],
        report: Report | None = None,
        nodes: Variables | None = None,
    ) -> None:
        report = report or (factors.report if isinstance(factors, FixedFactors) else NO_FIT)
        self.variables = columns_of(variables)
        self.nodes = with_hidden(self.variables, hidden_of(nodes or variables))
        self.factors = FixedFactors(factors, replace(report, ignored=dict(variables.ignored)))

    def __hash__(self) -> int:
        return hash(self.nodes)

    @property
    def report(self) -> Report:
        """The record of the fit. Once the weights have been edited or have passed through JAX, it claims nothing."""
        return self.factors.report

    @property
    def lam(self) -> float:
        """The strength of the penalty, or zero if the learner has none."""
        return self.report.lam

    @property
    def options(self) -> dict[str, Any]:
        """The keywords with which `fit` gives this model again from the same table, with nothing to choose.

        Counts, weights, strata and clusters are among them if they were given as the names of columns.
        """
        return deepcopy(dict(self.report.options)) | dict(self.report.extensions)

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
    def signs(self) -> dict[tuple[Hashable, ...], int]:
        """For each active pair, 1 if its columns rise together and -1 if one falls as the other rises.

        It is 0 for a pair that is not monotone, such as a U-shaped one, and for a nominal column of over two levels.

        >>> import jaxhllm as hllm
        >>> hllm.fit_terms([[0, 0], [0, 1], [1, 0], [1, 1]], [(0, 1)], counts=[10, 20, 20, 10]).signs
        {(0, 1): -1}
        """
        return {self.nodes.named(pair): sign for pair, sign in signs(self.nodes, self.factors).items()}

    @property
    def rules(self) -> pd.DataFrame:
        """The hard rules that `fit` found in its table, and that `sample` keeps.

        Each has its `columns`, and either the `levels` that they never have together, or the column that they
        are a `function_of`.

        >>> import jaxhllm as hllm
        >>> rows = [[a, b, a ^ b] for a in (0, 1) for b in (0, 1)] * 20
        >>> hllm.fit(rows).rules["levels"].tolist()
        [(0, 0, 1), (0, 1, 0), (1, 0, 0), (1, 1, 1)]
        """
        return sampling.listed_rules(self.variables, self.report)

    @property
    def tally(self) -> pd.Series | None:
        """For a fit with `tally=`, the log-potential of each number of columns that have the label."""
        for batch in tallies(self.factors):
            return pd.Series(np.asarray(batch.weights[0]), name="log_potential").rename_axis("tally")
        return None

    def effects(
        self,
        *,
        coding: Literal["sum", "reference"] | None = None,
        reference: Mapping[Hashable, Hashable] | None = None,
        confidence: float = 0.95,
        points: int | None = None,
    ) -> pd.DataFrame:
        """One row for each cell of each main effect and term, summing to zero or against reference levels.

        Args:
            coding: With "sum", effects sum to zero over each column's levels. With "reference" they are zero,
                and not listed, at each column's reference level. The default is "sum" unless `reference` is given.
            reference: The reference levels of some columns. The others take their first level.
            confidence: The coverage of the intervals.
            points: At most how many evenly spaced levels of an ordered column a term is listed at. By default all,
                or as many as keep the answer within 131,072 rows.

        Returns:
            The `term`, `levels`, `order` and `estimate` of each cell, and with reference coding its `odds_ratio`.
            With numeric columns, `values` repeats `levels` with each bin's mean in place of its interval.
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
            points=points,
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
        """The interaction graph. docs/reference/models.md lists its attributes.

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
            A new model. Its report claims nothing, since no fit chose its weights.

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
        return Model(self.nodes, with_table(self.factors, positions, table, add=add), NO_FIT)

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
