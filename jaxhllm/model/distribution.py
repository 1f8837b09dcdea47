"""The questions about probabilities that every model answers."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import pandas as pd

from jaxhllm.data.frames import TableLike, as_frame
from jaxhllm.data.variables import Variables
from jaxhllm.inference.engine import SWEEPS, Engine, Likelihoods, Method
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.hidden import engine_for
from jaxhllm.inference.population import Margins
from jaxhllm.model import imputation, queries, sampling
from jaxhllm.model.answers import Estimate, like_rows
from jaxhllm.model.evidence import Evidence, Given
from jaxhllm.model.intervals import marginal_intervals
from jaxhllm.model.queries import Columns
from jaxhllm.model.scoring import pseudo_log_prob
from jaxhllm.model.structure import FixedFactors, training_frequencies


class Distribution(eqx.Module):
    """Factors over some variables, with their queries. `Model` adds what a fit found, and describes the keywords."""

    variables: Variables = eqx.field(static=True)
    """The columns."""
    nodes: Variables = eqx.field(static=True)
    """All that the factors refer to: the columns, and then any hidden variables."""
    factors: FixedFactors

    def log_prob(
        self, rows: TableLike, *, method: Method = "auto", seed: int | None = 0, sweeps: int = SWEEPS
    ) -> Any:
        """The log-probability of each row's observed cells, in nats. A number counts as its bin.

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
        return queries.log_prob(
            self._given(None, method, seed, sweeps), rows, self.factors.report.log_partition
        )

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
        confidence: float | None = None,
        method: Method = "auto",
        seed: int | None = 0,
        sweeps: int = SWEEPS,
    ) -> Any:
        """The joint distribution of one or more columns.

        Args:
            columns: A name or a list of names, of columns or hidden variables.
            given: What to condition on, by column: a level, a number, a date or a `pd.Interval`.
            confidence: Asks for intervals of this coverage, such as 0.95. The model must be from `fit_terms`;
                for any other, see `bootstrap_marginal`.
            method, seed, sweeps: How to approximate, as the class describes.

        Returns:
            A Series of probabilities, indexed by the levels or bins of `columns` in the order asked. With
            `confidence` it is a DataFrame of `probability`, `standard_error`, `lower` and `upper`.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> votes = model.marginal("vote", given={"party": "Republican"})
        >>> votes.idxmax(), votes.attrs
        ('Dole', {'approximate': False})
        """
        evidence = self._given(given, method, seed, sweeps)
        if confidence is None:
            return queries.marginal(evidence, columns)
        return marginal_intervals(evidence, columns, self.factors, self.factors.report, confidence)

    def sample(
        self,
        count: int,
        *,
        given: Given = None,
        rules: bool = True,
        gaps: bool = False,
        hidden: bool = False,
        method: Method = "auto",
        seed: int | None = None,
        sweeps: int = SWEEPS,
    ) -> pd.DataFrame:
        """Draw synthetic rows. docs/synthetic.md says what they keep of the table.

        Args:
            count: How many, up to 10^8 rows and 10^9 cells.
            given: What to condition on, by column: a level, a number, a date or a `pd.Interval`.
            rules: Whether the rows keep the hard rules that `fit` found in its table, which `model.rules` lists,
                and agree with its two-way tables. Without that the rows follow `log_prob` exactly.
            gaps: Whether cells are left missing, as often and in such rows as they were in that table.
            hidden: Whether to return the hidden variables too.
            seed: Makes the draws repeatable. Without it, each call draws afresh.
            method, sweeps: How to approximate, as the class describes.

        Returns:
            A DataFrame whose columns have the dtypes that they were fitted with. A number is drawn within its
            bin, and a given value is kept exactly.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> model.sample(2, given={"vote": "Dole"})["vote"].tolist()
        ['Dole', 'Dole']
        """
        evidence = self._given(given, method, seed, sweeps)
        return sampling.sample(evidence, count, self.factors.report, rules=rules, gaps=gaps, hidden=hidden)

    def most_probable(
        self, given: Given = None, *, method: Method = "auto", seed: int | None = 0, sweeps: int = SWEEPS
    ) -> pd.Series:
        """The joint mode. One column's own mode is `marginal(name).idxmax()`, and can differ.

        Args:
            given: What to condition on, by column: a level, a number, a date or a `pd.Interval`.
            method, seed, sweeps: How to approximate, as the class describes.

        Returns:
            A level for each column. A numeric one gets the mean of the bin where the density is highest.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> model.most_probable().tolist()
        ['Democrat', 'Clinton']
        """
        return queries.most_probable(self._given(given, method, seed, sweeps, density=True))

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
            draw: Whether to draw each row's gaps. By default a number gets its conditional mean, and the other
                gaps their joint mode. Those are the best guesses, but they shrink rare levels and variances: to
                analyse the result, use `multiple_impute`.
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
        return imputation.impute(self._engine(method, seed, sweeps), self.nodes, rows, draw=draw)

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
            A DataFrame with a row for each row, and a column for each level or bin.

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
        """One column given each row's other observed cells: the mean of a number, or else the most probable level.

        Args:
            rows, column, method, seed, sweeps: As in `predict_proba`.

        Returns:
            A value for each row, in the form of `log_prob`. Of equally probable levels it is the first.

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
            given: What to condition on, by column: a level, a number, a date or a `pd.Interval`.
            method, seed, sweeps: How to approximate, as the class describes.

        Returns:
            A float, in nats, that knows its standard error.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> model.entropy({"party": "Democrat"}) < model.entropy({"party": "Independent"})
        True
        """
        return queries.entropy(self._given(given, method, seed, sweeps))

    def log_partition(
        self, *, method: Method = "auto", seed: int | None = 0, sweeps: int = SWEEPS
    ) -> Estimate:
        """The log of the constant that makes the probabilities sum to one.

        Args:
            method, seed, sweeps: How to approximate, as the class describes.

        Returns:
            A float that knows its standard error. Where the fit has bracketed it, `attrs` has `lower` and `upper`.

        >>> import jaxhllm as hllm
        >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
        >>> model.log_partition().standard_error
        0.0
        """
        return queries.log_partition(
            self._given(None, method, seed, sweeps), self.factors.report.log_partition
        )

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

    def _graph(self) -> FactorGraph:
        return FactorGraph.of(jax.device_get(self.factors), self.nodes.sizes)

    def _engine(
        self, method: Method, seed: int | None, sweeps: int, likelihoods: Likelihoods = None
    ) -> Engine:
        known, margins = training_frequencies(self.nodes, self.factors), None
        if len(known) == len(self.nodes):
            # A pseudo-likelihood hardly constrains the margins of columns that nearly determine each other.
            held = method == "auto" and self.factors.report.loss == "pseudo"
            margins = Margins([known[name] for name in self.nodes.names], held)
        return engine_for(self._graph(), len(self.variables), method, seed, sweeps, margins, likelihoods)

    def _given(
        self, given: Given, method: Method, seed: int | None, sweeps: int, *, density: bool = False
    ) -> Evidence:
        return Evidence.of(partial(self._engine, method, seed, sweeps), self.nodes, given, density=density)
