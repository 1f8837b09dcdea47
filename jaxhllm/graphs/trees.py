"""Chow-Liu trees and forests."""

from math import log
from typing import Unpack

import numpy as np
from jaxtyping import Bool, Float

from jaxhllm._util.checks import check_choice, check_number
from jaxhllm._util.messages import warn
from jaxhllm.data.declarations import KindKeywords
from jaxhllm.data.distinct import distinct_rows
from jaxhllm.data.survey import observations_of, read_coarsely
from jaxhllm.data.table import CountsLike, Dataset, MissingPolicy, TableLike
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.constraints import as_factors
from jaxhllm.factors.tensors import Factors, pack_tables
from jaxhllm.graphs.bayesian import Cells, Network
from jaxhllm.graphs.pairs import design_effects, pair_tables
from jaxhllm.graphs.spanning import best_edges
from jaxhllm.inference.patterns import LOWEST, ExpectedCounts
from jaxhllm.model.goodness import goodness
from jaxhllm.model.model import Model
from jaxhllm.model.report import ConvergenceWarning, Report
from jaxhllm.solvers.em import EMOptions, Points


def chow_liu(
    table: TableLike,
    *,
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    forest: bool = False,
    smoothing: float = 1.0,
    **kinds: Unpack[KindKeywords],
) -> Model:
    """The tree of greatest likelihood (Chow and Liu, 1968), or with `forest` the forest of least BIC.

    Args:
        table, counts, missing: As in `hllm.fit`.
        forest: Whether to drop the edges that do not pay their price under BIC.
        smoothing: This many observations are spread evenly over each table. With none, an empty cell is
            impossible.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        The `Model`.

    >>> chow_liu([[0, 0, 0], [0, 0, 1], [1, 1, 1], [0, 1, 1]]).terms
    [(0, 1), (1, 2)]
    """
    check_choice("missing", missing, MissingPolicy)
    smoothing = check_number("smoothing", smoothing)
    dataset = read_coarsely(table, counts, missing, kinds)
    weights, total = dataset.counts, float(dataset.counts.sum())
    # As in `fit`, a pseudo-count is in units of one row, or of the smallest count if that is less.
    unit = min(1.0, weights[weights > 0].min())
    tables = pair_tables(dataset.codes, dataset.variables.sizes, weights)
    price = 0.0
    if forest:
        units = observations_of(dataset, np.arange(len(weights)), len(weights))
        price = log(units.effective_size) / 2 * total / units.total
    inflation = design_effects(dataset) if forest or dataset.incomplete else 1.0
    network = Network.of_edges(dataset.variables.sizes, best_edges(tables, price=price, inflation=inflation))

    cells = network.counts(tables)
    if dataset.incomplete and missing == "use":
        logs, log_likelihood, converged = _by_em(dataset, network, cells, smoothing * unit)
    else:
        logs, converged = network.estimate(cells, smoothing * unit), True
        log_likelihood = float(cells @ logs)
    loss = abs(log_likelihood) / total
    if not converged:
        warn(
            "EM did not converge: the rows say little about some edges. Drop sparse columns.",
            ConvergenceWarning,
        )
    report = Report(
        learner="chow_liu",
        details=(("shape", "forest" if forest else "tree"), ("smoothing", smoothing)),
        objective=loss,
        converged=converged,
        loss="exact",
        observations=total,
        incomplete=dataset.incomplete,
        missing=missing,
        **goodness(loss, weights, parameters=network.parameters, cells=None),
    )
    return Model(dataset.variables, _factors(network, logs, (logs <= LOWEST) & (smoothing == 0)), report)


def _by_em(dataset: Dataset, network: Network, counts: Cells, smoothing: float) -> tuple[Cells, float, bool]:
    """For incomplete rows: the best log-probabilities, their log-likelihood, and whether EM converged."""
    codes, places = distinct_rows(dataset.codes, network.sizes)
    weights = np.bincount(places, dataset.counts)
    gaps = (codes == MISSING).any(axis=1) & (weights > 0)
    known = network.counts(pair_tables(codes[~gaps], network.sizes, weights[~gaps]))
    of_gaps = ExpectedCounts(network.graph(), codes[gaps], weights[gaps])

    def expectation(logs: Points) -> tuple[Float[np.ndarray, " starts"], Points]:
        log_likelihoods, expected = of_gaps(logs)
        return log_likelihoods + logs @ known, expected + known

    # EM never leaves a probability of zero, so the start is smoothed.
    start = network.estimate(counts[None], smoothing or weights[weights > 0].min())
    logs, objective, _, converged = network.fit(expectation, start, smoothing, EMOptions())
    return logs, objective - smoothing * float(logs @ network.prior_counts), converged


def _factors(network: Network, logs: Cells, impossible: Bool[np.ndarray, " cells"]) -> tuple[Factors, ...]:
    cells = [
        dict(zip(scope, cell, strict=True))
        for scope, table in network.tables(impossible)
        if table.any()
        for cell in np.argwhere(table).tolist()
    ]
    tables = pack_tables(network.tables(np.where(impossible, 0.0, logs)))
    return *tables, *as_factors(cells, range(len(network.sizes)))
