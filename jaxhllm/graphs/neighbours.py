"""Each column's neighbours by forward-backward selection in its regression on the others."""

from functools import partial
from math import log
from typing import Unpack

import numpy as np
from jaxtyping import Bool, Float

from jaxhllm._util.checks import check_choice, check_number
from jaxhllm.data.declarations import KindKeywords
from jaxhllm.data.table import CountsLike, MissingPolicy, TableLike
from jaxhllm.factors.terms import Term
from jaxhllm.graphs.edges import Cases, GraphData, Rule, joined
from jaxhllm.graphs.regressions import Features, Regressions
from jaxhllm.graphs.retesting import retested
from jaxhllm.graphs.stepwise import Indices, Losses, Params, Stepwise, check_search
from jaxhllm.losses.catalog import LossName
from jaxhllm.model.model import Model
from jaxhllm.statistics.error_rates import ErrorRate

# A ridge of this many nats in all, which only keeps the weights finite where rows are separable.
_RIDGE = 0.01
# Fits are right to about this share of the price of a neighbour.
_ACCURACY = 1e-3
# Beside numeric columns, edges are tested again at this error rate, since coarse bins leave false ones.
_ALPHA = 0.05
# The smallest tolerance that each precision can reach.
_TIGHTEST = {np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-8}


def greedy(
    table: TableLike,
    *,
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    rule: Rule = "or",
    threshold: float | None = None,
    backward: float = 0.5,
    max_degree: int | None = None,
    loss: LossName = "auto",
    seed: int = 0,
    **kinds: Unpack[KindKeywords],
) -> Model:
    """Find each column's neighbours by forward-backward selection, and join those that either, or both, keep.

    Args:
        table, counts, missing: As in `hllm.fit`.
        rule: "or" keeps an edge that either end chose, and "and" one that both did.
        threshold: By how much a neighbour must improve the column's mean conditional log-likelihood. The
            default is its price under the extended BIC.
        backward: A neighbour is dropped if that costs at most this share of the last gain.
        max_degree: The most neighbours that a column may choose.
        loss: How the edges' weights are fitted together at the end: "auto", "exact" or "pseudo".
        seed: For the draws of missing cells.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        The pairwise `Model`.

    >>> greedy([[a, a, b] for a in (0, 1) for b in (0, 1)] * 20).terms
    [(0, 1)]
    """
    check_choice("rule", rule, Rule)
    check_search(backward, "max_degree", max_degree)
    threshold = None if threshold is None else check_number("threshold", threshold, positive=True)
    data = GraphData.read(table, counts, missing, kinds, loss=loss, seed=seed)
    learner = partial(greedy_edges, rule=rule, threshold=threshold, backward=backward, max_degree=max_degree)
    cases, edges = data.learn(learner, set)
    if data.binned and threshold is None:
        edges = retested(data, cases, edges, ErrorRate(_ALPHA))
    return data.fitted(cases, edges, "greedy", rule=rule, threshold=threshold or "extended BIC")


def greedy_edges(
    cases: Cases,
    *,
    rule: Rule = "or",
    threshold: float | None = None,
    backward: float = 0.5,
    max_degree: int | None = None,
) -> set[Term]:
    """The edges that `greedy` finds, without their weights."""
    neighbours = np.zeros((len(cases.sizes),) * 2, bool)
    for batch in Features(cases, resolution=threshold).batches():
        search = Stepwise(
            _Neighbours(batch, threshold), batch.independent, backward=backward, most=max_degree
        )
        neighbours[batch.columns] = search.support
    return joined(neighbours, rule)


class _Neighbours:
    """Regressions as `Problems`, with one block for each predictor."""

    def __init__(self, batch: Regressions, threshold: float | None) -> None:
        cases = batch.features.cases
        prices = batch.prices(log(cases.pairs)) if threshold is None else threshold
        self.batch, self.prices = batch, np.where(batch.others, prices, np.inf)
        self.ridge = _RIDGE / cases.observations
        wanted = np.sqrt(_ACCURACY * self.prices.min(axis=1, initial=1) / batch.entropies)
        self.tolerances = np.maximum(wanted, _TIGHTEST[batch.features.dtype])

    def fit(
        self, which: Indices, start: Params, free: Bool[np.ndarray, "batch blocks"]
    ) -> tuple[Params, Losses]:
        fits = self.batch.fit(which, start, free, tolerance=self.tolerances[which], ridge=self.ridge)
        return fits.weights, fits.losses

    def without(self, which: Indices, params: Params, blocks: Indices) -> tuple[Params, Losses]:
        params = params * (np.append(-1, self.batch.features.owners) != blocks[:, None, None])
        return params, self.batch.losses(which, params) + self.ridge * np.sum(
            params[..., 1:] ** 2, axis=(1, 2)
        )

    def ceilings(self, which: Indices, params: Params) -> Float[np.ndarray, "batch blocks"]:
        """By duality a gain is at most the score statistic, wherever Newton's step leaves probabilities in [0, 1]."""
        return self.batch.score_statistics(which, params)
