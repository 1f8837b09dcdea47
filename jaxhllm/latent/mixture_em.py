"""EM for a given number of trees in a mixture (Meilă and Jordan, 2000)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import log
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Float

from jaxhllm.graphs.bayesian import Cells, Network
from jaxhllm.graphs.pairs import PairTables, pair_tables
from jaxhllm.graphs.spanning import best_edges
from jaxhllm.inference.patterns import CompleteRows, PatternElimination
from jaxhllm.latent.class_em import MixtureFit, class_posteriors, starting_rows, weigh
from jaxhllm.latent.discrete import DiscreteRows
from jaxhllm.latent.scoring import Score, score_of
from jaxhllm.latent.spectral import spectral_tables, usable_columns
from jaxhllm.solvers.em import EMOptions, Maximum, Points

Start = Literal["auto", "spectral", "random"]
# The expected count of each row in each component.
Posteriors = Float[np.ndarray, "components rows"]

# The steps of EM after each of the first choices of trees. The last two stages each drop the worse half of the starts.
_STAGES = (1, 4, 4, 7, 7)
# The steps of EM after each later choice of trees, which are four rounds of extrapolation.
_STEPS = 13
# Rows with under this share of a component's largest posterior are left out of the choice of its tree, to save time.
_NEGLIGIBLE = 1e-3
# A split gives each row this share of its side, since EM would never move a row that a half rules out.
_SPLIT = 0.9


def fit_mixture(rows: DiscreteRows, start: Start, size: int, options: EMOptions) -> MixtureFit:
    sample = starting_rows(rows, size, options)
    mixtures, steps = _tree_starts(sample, size, start, options), 0
    for stage, length in enumerate(_STAGES if size > 1 else ()):
        mixtures = [(old.with_new_trees() if stage else old).after_em(options, length) for old in mixtures]
        mixtures.sort(key=lambda mixture: -mixture.maximum.objective)
        if stage >= len(_STAGES) - 2:
            mixtures = mixtures[: (len(mixtures) + 1) // 2]
        steps += length
    return _fit_from(rows, mixtures[0], steps, options)


def _fit_from(rows: DiscreteRows, start: _TreeMixture, steps: int, options: EMOptions) -> MixtureFit:
    """Alternate between EM on the tables and a new choice of trees, which is kept only if it is better."""
    best = start.on(rows).after_em(options, _STEPS)
    while steps < options.max_steps:
        new = best.with_new_trees().after_em(options, _STEPS)
        gain, steps = new.maximum.objective - best.maximum.objective, steps + new.maximum.steps
        best = new if gain > 0 else best
        if gain <= _STEPS * options.tolerance * abs(best.maximum.objective):
            break
    best = best.after_em(options, options.max_steps)
    steps += best.maximum.steps
    # The eliminations of all the sizes in a search would take much memory.
    kept = replace(best, eliminations=[])
    later = partial(_fit_from, rows, kept, steps), partial(_grown, kept)
    return MixtureFit(best.tables(), best.maximum._replace(steps=steps), best.score(), *later)


def _grown(smaller: _TreeMixture, size: int, options: EMOptions) -> MixtureFit:
    rows, posteriors = smaller.rows, smaller.on(smaller.rows).posteriors()
    largest = np.argsort(-posteriors.sum(axis=1), kind="stable")[: size - len(posteriors)]
    halves = posteriors[largest] * [
        _sides(rows, tables) for tables in _pair_tables(rows, posteriors[largest])
    ]
    posteriors[largest] -= halves
    return _fit_from(rows, _TreeMixture.of_posteriors(rows, np.vstack([posteriors, halves])), 0, options)


def _sides(rows: DiscreteRows, tables: PairTables) -> Float[np.ndarray, " rows"]:
    """A component is split by the column with the most dependence that is on no edge of its tree."""
    information = np.triu(tables.mutual_information(), 1)
    information[*best_edges(tables).T] = 0
    column = int((information.sum(axis=0) + information.sum(axis=1)).argmax())
    return np.where(rows.columns[column] == tables.margin(column).argmax(), _SPLIT, 1 - _SPLIT)


@dataclass(frozen=True, eq=False)
class _TreeMixture:
    """A mixture with one choice of trees, and the tables that EM has reached for them."""

    rows: DiscreteRows
    trees: list[Network]
    network: Network
    """The components' weights, followed by the tables of each tree."""
    maximum: Maximum
    eliminations: list[PatternElimination | CompleteRows]

    @classmethod
    def of_tables(cls, rows: DiscreteRows, tables: Sequence[PairTables], totals: Cells) -> Self:
        """Each component's Chow-Liu tree, from its tables of all pairs and its number of observations."""
        trees = [Network.of_edges(rows.sizes, best_edges(pairs)) for pairs in tables]
        counts = np.concatenate([totals, *map(Network.counts, trees, tables, strict=True)])
        scopes = [(len(rows.sizes),), *(scope for tree in trees for scope in tree.scopes)]
        network = Network((*rows.sizes, len(trees)), scopes)
        start = Maximum(network.estimate(counts, rows.smoothing), -np.inf, 0, False)
        return cls(rows, trees, network, start, _eliminations(rows, trees))

    @classmethod
    def of_posteriors(cls, rows: DiscreteRows, posteriors: Posteriors) -> Self:
        return cls.of_tables(rows, _pair_tables(rows, posteriors), posteriors.sum(axis=1))

    def on(self, rows: DiscreteRows) -> Self:
        """The same trees and tables, ready for EM on these rows."""
        if rows is self.rows and self.eliminations:
            return self
        return replace(self, rows=rows, eliminations=_eliminations(rows, self.trees))

    def posteriors(self) -> Posteriors:
        return self._e_step(self.maximum.point[None])[2]

    def with_new_trees(self) -> Self:
        return self.of_posteriors(self.rows, self.posteriors())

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
        counts = np.concatenate([log_probs for log_probs, _ in passes])
        counts += log_weights.T
        totals = weigh(counts, self.rows.counts)
        expected = [backward(weights) for (_, backward), weights in zip(passes, counts, strict=True)]
        return totals[None] @ self.rows.counts, np.hstack([counts.sum(axis=1)[None], *expected]), counts


def _pair_tables(rows: DiscreteRows, posteriors: Posteriors) -> list[PairTables]:
    shares = posteriors / rows.counts
    counted = shares > _NEGLIGIBLE * shares.max(axis=1, keepdims=True)
    return [
        pair_tables(rows.columns.compress(kept, axis=1).T, rows.sizes, weights[kept])
        for weights, kept in zip(posteriors, counted, strict=True)
    ]


def _eliminations(rows: DiscreteRows, trees: list[Network]) -> list[PatternElimination | CompleteRows]:
    kind = PatternElimination if rows.incomplete else CompleteRows
    return [kind(tree.graph(), rows.columns.T) for tree in trees]


def _tree_starts(rows: DiscreteRows, size: int, start: Start, options: EMOptions) -> list[_TreeMixture]:
    rng, starts = np.random.default_rng(options.seed), []
    if size == 1:
        return [_TreeMixture.of_posteriors(rows, rows.counts[None])]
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
            posteriors = class_posteriors(rows, size, quick)
        starts.append(_TreeMixture.of_posteriors(rows, posteriors * rows.counts))
    return starts
