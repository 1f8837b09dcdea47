"""Feature induction (Della Pietra, Della Pietra and Lafferty, 1997): features are conjunctions of levels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress
from math import log, sqrt
from typing import Literal, Self, Unpack

import numpy as np
from jaxtyping import Float
from scipy.cluster.hierarchy import DisjointSet

from jaxhllm._util.arrays import starts
from jaxhllm._util.checks import check_choice, check_count, check_number
from jaxhllm.data.declarations import KindKeywords
from jaxhllm.data.table import CountsLike, MissingPolicy, TableLike
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.tensors import pack_tables
from jaxhllm.factors.terms import Term
from jaxhllm.graphs.clusters import Clusters
from jaxhllm.graphs.dual import Dual, DualFit
from jaxhllm.graphs.edges import GraphData, checked
from jaxhllm.graphs.features import Feature, Features, gains, joint_gains
from jaxhllm.graphs.junction import JunctionTree
from jaxhllm.hierarchical.imputer import Imputer
from jaxhllm.inference.batches import CopiesElimination
from jaxhllm.inference.engine import Engine
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import MAX_CELLS, Plan
from jaxhllm.model.goodness import goodness
from jaxhllm.model.model import Model
from jaxhllm.solvers.working_set import solve_on_working_sets

Score = Literal["gain", "gradient"]

# The default of `max_cells`, unless the columns have so many levels that a tree needs more.
_USUAL_CELLS = 2**14
# In one round, features enter if they gain at least this share of what the best one gains.
_LEAST_GAIN_SHARE = 0.2
# While features still enter, a fit's tolerance is this share of the smallest entering gradient.
_ROUGH_SHARE, _TOLERANCE = 0.05, 1e-6
# After this many features for which no order of elimination was found, only the present order is tried.
_MOST_REFUSALS = 20


def induction(
    table: TableLike,
    *,
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    score: Score = "gain",
    lam: float | None = None,
    threshold: float | None = None,
    max_order: int | None = None,
    max_cells: int | None = None,
    seed: int = 0,
    **kinds: Unpack[KindKeywords],
) -> Model:
    """Grow features such as "a is 1 and b is 2", one condition at a time, under the exact likelihood.

    Args:
        table: Rows of categorical columns, in any form that `fit` takes.
        counts, missing: As in `fit`.
        score: Candidates enter in the order of their "gain" in likelihood, or of their "gradient".
        lam: The lasso on the weights of conjunctions. By default it is half an observation.
        threshold: What a candidate must gain, in nats a row, when the weights of its two parts move too. By default
            it is the penalty of the extended BIC, or zero if `lam` is given.
        max_order: The most conditions in a feature.
        max_cells: A feature is passed over if exact inference would then need more cells.
        seed: Of the draws of missing cells.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        A `Model` with a term for each set of columns that has a feature.

    >>> induction([[a, a, b] for a in (0, 1) for b in (0, 1)] * 20).terms
    [(0, 1)]
    """
    check_choice("score", score, Score)
    for option, value in (("max_order", max_order), ("max_cells", max_cells)):
        check_count(option, 1 if value is None else value)
    data = GraphData.read(table, counts, missing, kinds, loss="pseudo", seed=seed)
    threshold = (None if lam is None else 0.0) if threshold is None else check_number("threshold", threshold)
    lam = 0.5 / data.observations if lam is None else check_number("lam", lam, positive=True)
    encoding, fields = data.design.encoding, {"objective": 0.0, "converged": True}
    tables = {(column,): np.zeros(size) for column, size in enumerate(encoding.variables.sizes)}
    if sizes := encoding.basis.sizes:
        limit = min(max_cells or max(_USUAL_CELLS, 2 * sum(size**2 for size in sizes)), MAX_CELLS)
        search = _Search(data, score, lam, threshold, max_order or len(sizes), limit)
        solve_on_working_sets(search, _Search.expand, _Search.solve, _TOLERANCE)
        for scope, table in search.features.tables(search.weights).items():
            tables[tuple(encoding.columns[list(scope)].tolist())] = table
        fields = search.report_fields()
    report = data.report(learner="induction", lam=lam, loss="exact", **fields)
    return checked(Model(encoding.variables, pack_tables(tables.items()), report))


@dataclass(eq=False)
class _Search:
    """The state of the working-set loop: the features so far with their weights, over the columns that vary."""

    data: GraphData
    score: Score
    lam: float
    threshold: float | None
    max_order: int
    max_cells: int

    def __post_init__(self) -> None:
        design = self.data.design
        self.sizes, self.rows = design.encoding.basis.sizes, design.data.rows
        self.imputer = Imputer.of(design) if design.imputes else None
        completed = self.imputer.first_draws([self.rows])[1][0] if self.imputer else self.rows
        pseudo_count = 0.0 if self.rows.pseudo_count is None else design.data.pseudo_count
        self.features = Features(
            self.data.cases(completed), pseudo_count / (pseudo_count + design.data.observations)
        )
        self.weights = {
            (level,): log(mean) for level, mean in enumerate(self.features.extended_means([()])[0])
        }
        self.junction = JunctionTree.in_order(self.sizes, range(len(self.sizes)))
        self.redraws, self.steps = self.imputer.rounds if self.imputer else 0, 0
        self.refused, self.dropped = set[Term](), set[Feature]()

    def solve(self, tolerance: float) -> Self:
        """Fit the weights, and drop the conjunctions that the lasso sets to zero."""
        active, tables = list(self.weights), self.features.tables(self.weights)
        self.scopes, self.clusters = list(tables), Clusters(self.sizes, tables)
        self.junction = JunctionTree.of(self.sizes, self.scopes, self.junction.cells) or self.junction
        first = dict(zip(tables, starts(np.array([table.size for table in tables.values()])), strict=True))
        cells = [
            first[scope] + np.ravel_multi_index(self.features.cell(feature), tables[scope].shape)
            for feature, scope in zip(active, map(self.features.scope, active), strict=True)
        ]
        matrix = self.clusters.margins(self.scopes)[cells]
        lasso = self.lam * np.array([len(feature) > 1 for feature in active])
        dual = Dual(
            self.clusters.joint_normaliser(self.junction.order), matrix, self.features.means(active), lasso
        )
        self.fit: DualFit = dual.solve(np.array(list(self.weights.values())), tolerance)
        self.energies, self.steps = matrix.T @ self.fit.weights, self.steps + self.fit.steps
        fitted = zip(active, self.fit.weights.tolist(), strict=True)
        self.weights = {feature: weight for feature, weight in fitted if weight or len(feature) == 1}
        return self

    def expand(self, tolerance: float) -> tuple[Self, float] | None:
        """Drop features, or else add some and redraw the missing cells. Returns the tolerance of the next fit."""
        if tolerance == np.inf:
            return None
        if self._prune():
            return self, tolerance
        entering = dict(self._entering())
        if not (entering or self.redraws):
            return None
        self.weights |= dict.fromkeys(entering, 0.0)
        if self.imputer and self.redraws:
            # The rounds of Gibbs EM are counted once the features seem complete.
            self.redraws -= not entering
            codes = self._engine().draws(np.asarray(self.rows.codes).T[self.imputer.source]).values
            completed = replace(
                self.rows, codes=codes.T, counts=self.imputer.spread(np.asarray(self.rows.counts))
            )
            self.features = Features(self.data.cases(completed), self.features.smoothing)
        return self, _ROUGH_SHARE * sqrt(2 * min(entering.values(), default=0))

    def report_fields(self) -> dict:
        penalised = [weight for feature, weight in self.weights.items() if len(feature) > 1]
        codes = np.vstack([np.asarray(self.rows.codes).T, np.full(len(self.sizes), MISSING)])
        *energies, log_partition = self._engine().log_weights(codes).values
        counts = np.asarray(self.rows.counts)
        loss = float(log_partition - np.average(energies, weights=counts))
        return {
            "details": (("score", self.score), ("features", len(penalised)), ("cells", self.junction.cells)),
            "objective": loss + self.lam * float(np.abs(penalised).sum()),
            "converged": self.fit.error <= _TOLERANCE,
            "optimality": self.fit.error,
            "steps": self.steps,
            **goodness(
                loss, counts, parameters=sum(self.sizes) - len(self.sizes) + len(penalised), cells=None
            ),
        }

    def _thresholds(self, parents: list[Feature]) -> Float[np.ndarray, "parents levels"]:
        """What each of these features, with one more level, must gain."""
        cases, columns = self.features.cases, self.features.columns
        if self.threshold is not None:
            return np.full((len(parents), len(columns)), self.threshold)
        # The extended BIC, over the observations in which none of the columns is missing.
        observed = np.array(
            [cases.together[list(self.features.scope(parent))].min(axis=0) for parent in parents]
        )
        nats = log(cases.observations) / 2 + log(len(self.weights) * len(columns))
        return nats / np.maximum(observed, 1)[:, columns]

    def _prune(self) -> bool:
        """Drop the conjunctions that no longer gain their threshold, each once at most. Returns whether any was."""
        tested = [feature for feature in self.weights if len(feature) > 1 and feature not in self.dropped]
        if not tested or self.threshold == 0:
            return False
        weights = np.array([self.weights[feature] for feature in tested])
        fitted = self.features.means(tested) - self.lam * np.sign(weights)
        # What the objective would lose if one weight were set to zero.
        losses = weights * fitted + np.log1p(np.clip(fitted, 0, 1) * np.expm1(-weights))
        thresholds = self._thresholds([feature[:-1] for feature in tested])
        weak = set(
            compress(tested, losses < thresholds[np.arange(len(tested)), [feature[-1] for feature in tested]])
        )
        self.dropped |= weak
        self.weights = {feature: weight for feature, weight in self.weights.items() if feature not in weak}
        return bool(weak)

    def _entering(self) -> Iterator[tuple[Feature, float]]:
        """The best candidates with their gains. They close no cycle, so that few explain the same dependence."""
        linked, least = DisjointSet(range(len(self.sizes))), 0.0
        for feature, gain in self._candidates():
            scope = self.features.scope(feature)
            acyclic = len({linked[column] for column in scope}) == len(scope)
            if gain >= least and acyclic and feature not in self.weights and self._admit(scope):
                least = least or _LEAST_GAIN_SHARE * gain
                for column in scope[1:]:
                    linked.merge(scope[0], column)
                yield feature, gain

    def _candidates(self) -> Iterator[tuple[Feature, float]]:
        """Each present feature with one more level, if that gains its threshold, best first."""
        parents = [feature for feature in self.weights if len(feature) < self.max_order]
        if not parents:
            return
        # The last row has no condition, and so gives the mean of each level.
        conditions = np.full((len(parents) + 1, len(self.sizes)), MISSING, np.int16)
        for row, parent in enumerate(parents):
            conditions[row, list(self.features.scope(parent))] = self.features.cell(parent)
        observed = np.array(self.features.extended_means(parents))
        parent_means, joint = self._model_means(conditions)
        # Only a candidate whose gradient exceeds the lasso would get a weight.
        violated = np.abs(observed - joint[:-1]) > self.lam + 2 * _TOLERANCE
        rows, levels = np.nonzero(violated & (conditions[:-1] == MISSING)[:, self.features.columns])
        observed, expected = observed[rows, levels], joint[rows, levels]
        alone = gains(observed, expected, self.lam)
        reached = np.clip(expected, observed - self.lam, observed + self.lam)
        gain = np.maximum(alone, joint_gains(reached, expected, parent_means[rows], joint[-1, levels]))
        passing = np.flatnonzero(gain > self._thresholds(parents)[rows, levels])
        scores = alone.round(9) if self.score == "gain" else np.abs(observed - expected).round(5)
        # The cells of a binary pair are tied in the gradient. The rarest overlaps least with other features.
        for best in passing[np.lexsort((observed[passing].round(12), -scores[passing]))]:
            yield tuple(sorted((*parents[rows[best]], int(levels[best])))), float(gain[best])

    def _model_means(self, conditions: np.ndarray) -> tuple[np.ndarray, Float[np.ndarray, "rows levels"]]:
        """The probability of each row's conditions, alone and with each level. The last row must have none."""
        allowed = (conditions[..., None] == MISSING) | (conditions[..., None] == np.arange(max(self.sizes)))
        scores = np.where(allowed, 0.0, -np.inf).reshape(conditions.size, -1)
        elimination = CopiesElimination(
            self.clusters.graph, Plan(self.junction.order, 0, self.junction.cells)
        )
        totals, marginals, _ = elimination.marginals(self.energies, scores, np.ones(len(scores)))
        totals = totals.reshape(conditions.shape).sum(axis=1)
        means = np.exp(totals - totals[-1])
        given = marginals.reshape(allowed.shape)[:, self.features.columns, self.features.codes]
        return means, means[:, None] * given

    def _admit(self, scope: Term) -> bool:
        """Add a scope to the junction tree, in a new order if need be, unless inference would cost too much."""
        wider = self.junction.with_scope(scope)
        if wider.cells > self.max_cells:
            if scope in self.refused or len(self.refused) >= _MOST_REFUSALS:
                return False
            if (wider := JunctionTree.of(self.sizes, [*self.scopes, scope], self.max_cells)) is None:
                self.refused.add(scope)
                return False
        self.junction, self.scopes = wider, [*self.scopes, scope]
        return True

    def _engine(self) -> Engine:
        graph = FactorGraph.of(pack_tables(self.features.tables(self.weights).items()), self.sizes)
        return Engine(graph, seed=self.data.design.options.seed + self.steps)
