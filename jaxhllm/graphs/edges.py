"""What the learners of edges share: complete rows to learn from, and the fit of the edges that they find."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import comb, log
from typing import Any, Literal, Self

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.checks import check_choice
from jaxhllm._util.messages import warn
from jaxhllm.data.declarations import Declarations, KindKeywords
from jaxhllm.data.observations import Observations
from jaxhllm.data.survey import observations_of, read_coarsely, read_survey
from jaxhllm.data.table import CountsLike, Dataset, MissingPolicy, TableLike
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.terms import Term
from jaxhllm.graphs.entropy import Method, affordable, far_miss, match
from jaxhllm.graphs.pairs import count_cells, design_effects, pair_tables
from jaxhllm.graphs.spanning import best_edges
from jaxhllm.graphs.targets import Target
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.export import to_model
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.working_set import initial_state, optimize_terms
from jaxhllm.losses.catalog import LossName
from jaxhllm.losses.rows import Rows
from jaxhllm.model.model import Model
from jaxhllm.model.report import ConvergenceWarning, Report

Rule = Literal["and", "or"]

# A ridge of this many nats in all keeps weights finite. It is a prior with deviation 2 on a log odds ratio.
RIDGE = 0.5
# While draws from the model miss the columns' frequencies, the ridge is raised by this factor, up to a limit.
_RIDGE_STEP, _LARGEST_RIDGE = 6, 4000
# Missing cells are drawn from the model of the last edges, and the edges learned again, this often at most.
_MOST_ROUNDS = 4
# The exact likelihood is used if it needs at most this share of its limits, which takes some seconds.
_QUICK_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Cases:
    """Complete rows of the columns that vary, in their design's order."""

    codes: Int[np.ndarray, "variables rows"]
    sizes: Int[np.ndarray, " variables"]
    shares: Float[np.ndarray, " rows"]
    """They sum to one."""
    observations: float
    together: Float[np.ndarray, "variables variables"]
    """How many observations bear on each pair. Drawn cells and weights are no evidence, so tests use this."""
    drawn_by: FitState | None = None
    """The fit that drew the missing cells, if any did."""

    @cached_property
    def frequencies(self) -> list[Float[np.ndarray, " levels"]]:
        return [
            np.bincount(codes, self.shares, size) for codes, size in zip(self.codes, self.sizes, strict=True)
        ]

    @cached_property
    def degrees(self) -> Int[np.ndarray, " variables"]:
        """Each column's degrees of freedom: one fewer than its levels with rows."""
        return np.array([np.count_nonzero(shares) - 1 for shares in self.frequencies], np.int64)

    @property
    def pairs(self) -> int:
        """The number of possible edges, or one if there is none."""
        return max(comb(np.count_nonzero(self.degrees), 2), 1)


@dataclass(frozen=True, eq=False)
class GraphData:
    """A table from which a graph is learned, with the design of its pairwise model."""

    dataset: Dataset
    design: Design
    units: Observations
    read_finely: Callable[[], Dataset]
    """The table with the many bins that `hllm.fit` gives a numeric column."""

    @classmethod
    def read(
        cls,
        table: TableLike,
        counts: CountsLike,
        missing: MissingPolicy,
        kinds: KindKeywords | None = None,
        *,
        loss: LossName,
        seed: int,
    ) -> Self:
        dataset = read_coarsely(table, counts, missing, kinds)
        design = pairwise_design(dataset, missing, loss, seed)
        units = observations_of(dataset, design.data.places, len(design.data.rows.counts))
        declarations = Declarations.of(kinds or {})
        return cls(
            dataset,
            design,
            units,
            partial(read_survey, table, counts, missing=missing, declarations=declarations),
        )

    @property
    def observations(self) -> float:
        """The effective number, which unequal weights reduce."""
        return self.units.effective_size

    def cases(self, completed: Rows, edges: set[Term] | None = None) -> Cases:
        """The cases of these rows, whose missing cells were drawn from a model with these edges, if known."""
        counts, sizes = np.asarray(completed.counts), np.array(self.design.encoding.basis.sizes, np.int64)
        codes, shares = np.asarray(completed.codes)[:, counts > 0], counts[counts > 0] / counts.sum()
        return Cases(codes, sizes, shares, self.observations, self._together(edges))

    def learn[Result](
        self,
        learner: Callable[[Cases], Result],
        edges_of: Callable[[Result], set[Term]],
        first: set[Term] | None = None,
    ) -> tuple[Cases, Result]:
        """Complete rows, and what the learner makes of them.

        Missing cells are drawn from a model of the edges that it found last, until those settle (structural EM).
        The `first` model is by default the Chow-Liu forest.
        """
        design, rows = self.design, self.design.data.rows
        if not self.incomplete:
            return (cases := self.cases(rows)), learner(cases)
        # Drawn cells confirm the model that drew them, so the first edges come from observed cells alone.
        edges = self.forest if first is None else first
        with jax.enable_x64(True):
            state = initial_state(design if design.imputes else design.rebuilt(self.dataset, loss="pseudo"))
            assert state.imputer is not None
            rounds_left = min(state.imputer.rounds, _MOST_ROUNDS)
            while True:
                state = optimize_terms(state, edges, [RIDGE / self.observations])
                cases, rounds_left = self.cases(state.iterates[0].problem.rows, edges), rounds_left - 1
                previous, edges = edges, edges_of(learned := learner(cases))
                if edges == previous or not rounds_left:
                    return replace(cases, drawn_by=state), learned

    def fitted(self, cases: Cases, edges: set[Term], learner: str, **details: float | str) -> Model:
        """The model with these edges, whose weights maximise the likelihood under a weak ridge or smoothing."""
        design, scopes = self.design, sorted(map(self.design.encoding.in_table, edges))
        # With next to no penalty, the pseudo-likelihood can put most of the mass on states far from every row.
        doubtful = design.options.loss == "auto" and design.loss.name == "pseudo"
        if doubtful and affordable(design.encoding.variables.sizes, scopes, _QUICK_SHARE):
            return self.matched(cases, scopes, "exact", learner, **details)
        with jax.enable_x64(True):
            # EM has nearly converged already, unless it had to use another loss.
            state, ridge = (design.imputes and cases.drawn_by) or initial_state(design), RIDGE
            while True:
                state = optimize_terms(state, edges, [ridge / self.observations])
                model, ridge = to_model(state.iterates[0], given_terms=True), ridge * _RIDGE_STEP
                if not (doubtful and ridge <= _LARGEST_RIDGE and far_miss(model, self._marginals(cases, []))):
                    break
        report = replace(model.report, learner=learner, details=tuple(details.items()), search="")
        return checked(Model(model.variables, model.factors, report))

    def matched(
        self, cases: Cases, scopes: list[Term], method: Method, learner: str, **details: float | str
    ) -> Model:
        """The model with the rows' marginals on these scopes, which count positions in the user's table."""
        variables = self.design.encoding.variables
        model = match(variables, self._marginals(cases, scopes), 0.0, method)
        kept = ("objective", "converged", "optimality", "steps", "loss")
        fields = {name: getattr(model.report, name) for name in kept}
        report = self.report(learner=learner, details=tuple(details.items()), **fields)
        return Model(variables, model.factors, report)

    def report(self, **fields: Any) -> Report:
        """A report with these fields, and those that describe the table."""
        design = self.design
        return Report(
            observations=design.data.observations,
            incomplete=design.data.incomplete,
            missing=design.options.missing,
            pseudo_count=0.0 if design.data.rows.pseudo_count is None else design.data.pseudo_count,
            **fields,
        )

    def _marginals(self, cases: Cases, scopes: list[Term]) -> list[Target]:
        """Of these scopes and each column in none. One observation spread over each keeps their weights finite."""
        variables = self.design.encoding.variables
        codes = np.zeros((len(variables), len(cases.shares)), np.int16)
        codes[self.design.encoding.columns] = cases.codes
        alone = [(column,) for column in sorted(set(range(len(variables))).difference(*scopes))]
        targets = []
        for scope in dict.fromkeys(scopes + alone):
            counts = count_cells(codes, cases.shares * cases.observations, scope, variables.sizes)
            name = f"the marginal of {variables.named(scope)!r}"
            targets.append(Target(name, scope, (counts + 1 / len(counts)) / (counts.sum() + 1)))
        return targets

    @cached_property
    def incomplete(self) -> bool:
        """Whether a row that counts has a missing cell."""
        rows = self.design.data.rows
        return bool((np.asarray(rows.codes)[:, np.asarray(rows.counts) > 0] == MISSING).any())

    @property
    def binned(self) -> list[int]:
        """The places in the table of its numeric columns."""
        variables = self.dataset.variables
        return [column for column in range(len(variables)) if variables.kind(column) == "numeric"]

    @cached_property
    def forest(self) -> set[Term]:
        """The edges of the Chow-Liu tree that pay their BIC price, each on the rows that have both ends."""
        rows, sizes = self.design.data.rows, self.design.encoding.basis.sizes
        tables = pair_tables(np.asarray(rows.codes).T, sizes, np.asarray(rows.counts))
        forest = best_edges(tables, price=log(self.observations) / 2, inflation=self._inflation)
        return {(a, b) for a, b in forest.tolist()}

    @cached_property
    def _inflation(self) -> Float[np.ndarray, "variables variables"]:
        """For each pair, the count that holds the evidence of one observation."""
        columns = np.ix_(self.design.encoding.columns, self.design.encoding.columns)
        return design_effects(self.dataset)[columns] * self.design.data.observations / self.units.total

    def _together(self, edges: set[Term] | None) -> Float[np.ndarray, "variables variables"]:
        """For each pair, the observations that a test may count, when a model with these edges drew the gaps.

        Drawn cells repeat an edge of that model, so for it only the rows that have both ends count. To any other
        pair they add only noise, as real rows without the edge would, so all rows count.
        """
        rows = self.design.data.rows
        together = np.full((len(rows.codes),) * 2, self.design.data.observations)
        if self.incomplete:
            observed, in_model = np.asarray(rows.codes) != MISSING, np.full(together.shape, edges is None)
            for a, b in (term for term in edges or () if len(term) == 2):
                in_model[a, b] = in_model[b, a] = True
            together = np.where(in_model, (observed * np.asarray(rows.counts)) @ observed.T, together)
        return together / self._inflation


def pairwise_design(dataset: Dataset, missing: MissingPolicy, loss: LossName, seed: int) -> Design:
    return Design.of(
        dataset,
        penalty="ridge",
        max_order=2,
        parameterization="contrast",
        missing=missing,
        loss=loss,
        seed=seed,
    )


def joined(neighbours: np.ndarray, rule: Rule) -> set[Term]:
    """The edges on which both ends agree, or that either end wants."""
    check_choice("rule", rule, Rule)
    both = neighbours & neighbours.T if rule == "and" else neighbours | neighbours.T
    return {(a, b) for a, b in np.argwhere(np.triu(both, 1)).tolist()}


def checked(model: Model) -> Model:
    """The model, after a warning if its weights did not converge."""
    if not model.report.converged:
        warn(
            f"The weights that {model.report.learner} found did not converge, so the model's probabilities "
            "may be a little off. Merge rare levels, or drop a column that others determine.",
            ConvergenceWarning,
        )
    return model
