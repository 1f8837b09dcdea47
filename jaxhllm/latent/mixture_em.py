"""EM for a given number of latent classes, or of trees in a mixture (Meilă and Jordan, 2000)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import log
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxhllm.data.variables import MISSING
from jaxhllm.graphs.bayesian import Cells, Network
from jaxhllm.graphs.pairs import PairTables, pair_tables
from jaxhllm.graphs.spanning import best_edges
from jaxhllm.inference.elimination import log_sum
from jaxhllm.inference.patterns import CompleteRows, PatternElimination
from jaxhllm.latent.discrete import DiscreteRows
from jaxhllm.latent.scoring import Score, score_of
from jaxhllm.latent.spectral import spectral_tables, usable_columns
from jaxhllm.solvers.em import EMOptions, Maximum, Points

Start = Literal["auto", "spectral", "random"]
# The probability that each row comes from each component.
Posteriors = Float[np.ndarray, "components rows"]

# The steps of EM after each of the first choices of trees. The last two stages each drop the worse half of the starts.
_STAGES = (1, 4, 4, 7, 7)
# The steps of EM after each later choice of trees, which are four rounds of extrapolation.
_STEPS = 13
# Rows with under this share of a component's largest posterior are left out of the choice of its tree, to save time.
_NEGLIGIBLE = 1e-3


class MixtureFit(NamedTuple):
    tables: dict[tuple[int, ...], np.ndarray]
    """Log-potentials by their columns. The first axis of each is the component."""
    maximum: Maximum
    score: Score


def fit_classes(rows: DiscreteRows, size: int, options: EMOptions) -> MixtureFit:
    component, rng = len(rows.sizes), np.random.default_rng(options.seed)
    network = Network.of_forest(
        (*rows.sizes, size), {component: -1} | dict.fromkeys(range(component), component)
    )
    starts = [_class_start(rows, network, rng) for _ in range(options.restarts if size > 1 else 1)]
    maximum, score = rows.fit_network(network, np.array(starts), options)
    return MixtureFit({scope[1:]: table for scope, table in network.tables(maximum.point)}, maximum, score)


def _class_start(rows: DiscreteRows, network: Network, rng: np.random.Generator) -> Cells:
    """Each class has the margins, moved towards one row. The rows are picked to be far apart, as in k-means++."""
    centres, distances = [], np.full(len(rows.counts), np.inf)
    for _ in range(network.sizes[-1]):
        weights = rows.counts * (distances + 1e-9 if centres else 1)
        centres.append(rows.values[rng.choice(len(weights), p=weights / weights.sum())])
        distances = np.minimum(distances, (rows.values != centres[-1]).sum(axis=1))
    tables = [np.ones(len(centres))]
    for margin, codes in zip(rows.margins, np.transpose(centres), strict=True):
        one_hot = np.equal.outer(codes, np.arange(len(margin)))
        tables.append((margin / margin.sum() * rng.uniform(0.8, 1.2, one_hot.shape) + 0.3 * one_hot).ravel())
    return network.estimate(np.concatenate(tables), 1e-6)


def fit_mixture(rows: DiscreteRows, size: int, start: Start, options: EMOptions) -> MixtureFit:
    """Alternate between EM on the tables and a new choice of trees, which is kept only if it is better."""
    mixtures, steps = _tree_starts(rows, size, start, options), 0
    for stage, length in enumerate(_STAGES if size > 1 else ()):
        mixtures = [(old.with_new_trees() if stage else old).after_em(options, length) for old in mixtures]
        mixtures.sort(key=lambda mixture: -mixture.maximum.objective)
        if stage >= len(_STAGES) - 2:
            mixtures = mixtures[: (len(mixtures) + 1) // 2]
        steps += length
    best = mixtures[0].after_em(options, _STEPS)
    while steps < options.max_steps:
        new = best.with_new_trees().after_em(options, _STEPS)
        gain, steps = new.maximum.objective - best.maximum.objective, steps + new.maximum.steps
        best = new if gain > 0 else best
        if gain <= _STEPS * options.tolerance * abs(best.maximum.objective):
            break
    best = best.after_em(options, options.max_steps)
    return MixtureFit(best.tables(), best.maximum._replace(steps=steps + best.maximum.steps), best.score())


@dataclass(frozen=True, eq=False)
class _TreeMixture:
    """A mixture with one choice of trees, and the tables that EM has reached for them."""

    rows: DiscreteRows
    trees: list[Network]
    eliminations: list[PatternElimination | CompleteRows]
    network: Network
    """The components' weights, followed by the tables of each tree."""
    maximum: Maximum

    @classmethod
    def of_tables(cls, rows: DiscreteRows, tables: Sequence[PairTables], totals: Cells) -> Self:
        """Each component's Chow-Liu tree, from its tables of all pairs and its number of observations."""
        trees = [Network.of_edges(rows.sizes, best_edges(pairs)) for pairs in tables]
        counts = np.concatenate([totals, *map(Network.counts, trees, tables, strict=True)])
        scopes = [(len(rows.sizes),), *(scope for tree in trees for scope in tree.scopes)]
        network = Network((*rows.sizes, len(trees)), scopes)
        kind = PatternElimination if rows.values.min() == MISSING else CompleteRows
        start = Maximum(network.estimate(counts, rows.smoothing), -np.inf, 0, False)
        return cls(rows, trees, [kind(tree.graph(), rows.values) for tree in trees], network, start)

    @classmethod
    def of_posteriors(cls, rows: DiscreteRows, posteriors: Posteriors) -> Self:
        counted = (posteriors > _NEGLIGIBLE * posteriors.max(axis=1, keepdims=True)) & (posteriors > 0)
        tables = [
            pair_tables(rows.values[kept], rows.sizes, weights[kept])
            for weights, kept in zip(posteriors * rows.counts, counted, strict=True)
        ]
        return cls.of_tables(rows, tables, posteriors @ rows.counts)

    def with_new_trees(self) -> Self:
        return self.of_posteriors(self.rows, self._e_step(self.maximum.point[None])[2])

    def after_em(self, options: EMOptions, steps: int) -> Self:
        options, start = replace(options, max_steps=min(steps, options.max_steps)), self.maximum.point[None]
        maximum = self.network.fit(lambda logs: self._e_step(logs)[:2], start, self.rows.smoothing, options)
        return replace(self, maximum=maximum)

    def score(self) -> Score:
        (log_likelihood,), (counts,), _ = self._e_step(self.maximum.point[None])
        score = score_of(self.network, self.maximum.point, counts, log_likelihood, self.rows.counts.sum())
        # The evidence also pays for the choice of each tree, among the p^(p - 2) trees of p columns.
        columns = sum(size > 1 for size in self.rows.sizes)
        log_prior = -len(self.trees) * max(columns - 2, 0) * log(columns or 1)
        return replace(score, cheeseman_stutz=(score.cheeseman_stutz or 0.0) + log_prior)

    def tables(self) -> dict[tuple[int, ...], np.ndarray]:
        """The log-potentials of each edge in all components, with zeros in those whose tree lacks it."""
        log_weights, *cells = self._split(self.maximum.point)
        tables: dict[tuple[int, ...], Any] = defaultdict(float, {(): log_weights})
        for one_hot, tree, logs in zip(np.eye(len(cells)), self.trees, cells, strict=True):
            for scope, table in tree.tables(logs):
                tables[tuple(sorted(scope))] += np.multiply.outer(
                    one_hot, table.transpose(np.argsort(scope).tolist())
                )
        return dict(tables)

    def _split(self, logs: Cells) -> list[Cells]:
        lengths = [len(self.trees), *(tree.lengths.sum() for tree in self.trees[:-1])]
        return np.split(logs, np.cumsum(lengths), axis=-1)

    def _e_step(self, logs: Points) -> tuple[Float[np.ndarray, " 1"], Points, Posteriors]:
        """For a single start: the log-likelihood, the expected counts and the posteriors."""
        log_weights, *cells = self._split(logs)
        passes = [tree.forward(tables) for tree, tables in zip(self.eliminations, cells, strict=True)]
        joint = log_weights.T + np.concatenate([log_probs for log_probs, _ in passes])
        posteriors = np.exp(joint - (totals := log_sum(joint)))
        counts = posteriors * self.rows.counts
        expected = [backward(weights) for (_, backward), weights in zip(passes, counts, strict=True)]
        return totals[None] @ self.rows.counts, np.hstack([counts.sum(axis=1)[None], *expected]), posteriors


def _tree_starts(rows: DiscreteRows, size: int, start: Start, options: EMOptions) -> list[_TreeMixture]:
    rng, starts = np.random.default_rng(options.seed), []
    if size == 1:
        return [_TreeMixture.of_posteriors(rows, np.ones((1, len(rows.counts))))]
    if start != "random" and len(usable_columns(rows, size)) >= 3:
        tables = spectral_tables(rows, size, rng)
        starts.append(
            _TreeMixture.of_tables(rows, tables, np.array([pairs.margin(0).sum() for pairs in tables]))
        )
    for number in range(0 if starts and start == "spectral" else options.restarts):
        # Half of the starts are latent classes. The others are random, since components may differ only in their trees.
        if number % 2:
            posteriors = rng.dirichlet(np.ones(size), len(rows.counts)).T
        else:
            quick = replace(options, restarts=1, seed=int(rng.integers(2**63)), max_steps=_STEPS)
            tables = fit_classes(rows, size, quick).tables
            logs = tables.pop(())[:, None]
            for (column,), table in tables.items():
                # A missing cell has the code -1, and so reads the padding.
                logs = logs + np.pad(table, [(0, 0), (0, 1)])[:, rows.values[:, column]]
            posteriors = np.exp(logs - log_sum(logs))
        starts.append(_TreeMixture.of_posteriors(rows, posteriors))
    return starts
