"""How much of the dependence among the columns each order of interaction explains."""

from math import prod
from typing import Unpack

import numpy as np
import pandas as pd

from jaxhllm._util.checks import check_count
from jaxhllm._util.messages import approximately, warn
from jaxhllm.data.declarations import KindKeywords
from jaxhllm.data.survey import read_coarsely
from jaxhllm.data.table import CountsLike, Dataset, MissingPolicy, TableLike, require_complete
from jaxhllm.factors.terms import all_terms, sum_of_products
from jaxhllm.graphs.pairs import x_log_x
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.limits import check_all_terms
from jaxhllm.hierarchical.refit import fit_unpenalised
from jaxhllm.model.report import ConvergenceWarning
from jaxhllm.statistics.sample import Sample

MAX_STATES = 2**22
# Only the entropy is wanted, and it settles long before the weights do, which may have no limit.
_TOLERANCE = 1e-5


def dependence_by_order(
    table: TableLike,
    *,
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    max_order: int = 3,
    **kinds: Unpack[KindKeywords],
) -> pd.DataFrame:
    """The connected information of Schneidman, Still, Berry and Bialek (2003), in nats, for each order.

    Args:
        table, counts, missing: As in `hllm.fit`. The rows that count must be complete.
        max_order: The last order with a row to itself. One more row, "higher", holds any others.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        A row for each order. `entropy` is the most that the table's marginals of that order allow. `information`
        is its fall from the order before, and `share` is that as a part of the whole fall. `by_chance` is about
        what sampling noise alone would give.

    >>> dependence_by_order([[a, b, a ^ b] for a in (0, 1) for b in (0, 1)] * 50).share.round(3).to_dict()
    {1: 0.0, 2: 0.0, 3: 1.0}
    """
    check_count("max_order", max_order)
    dataset = read_coarsely(table, counts, missing, kinds)
    require_complete(dataset.codes[dataset.counts > 0], dataset.variables)
    if (states := prod(dataset.variables.sizes)) > MAX_STATES:
        raise ValueError(
            f"The columns have {approximately(states)} joint states, and the limit is {MAX_STATES:,}. Use fewer."
        )
    design = Design.of(
        _without_unseen_levels(dataset),
        loss="exact",
        parameterization="contrast",
        missing=missing,
        max_order=max_order,
        tolerance=_TOLERANCE,
    )
    check_all_terms(design)
    columns = len(design.encoding.columns)
    shares = np.asarray(design.data.rows.counts) / design.data.observations
    entropies: dict[int | str, float] = {1: -float(x_log_x(design.data.frequencies).sum())}
    for order in range(2, min(max_order, columns - 1) + 1):
        report = fit_unpenalised(design, all_terms(columns, order)).report
        entropies[order] = report.objective
        if not report.converged:
            warn(
                f"The entropy of order {order} did not converge, and is too high. Lower max_order.",
                ConvergenceWarning,
            )
    if columns > 1:
        entropies[columns if len(entropies) == columns - 1 else "higher"] = -float(x_log_x(shares).sum())

    # Rounding must not let an entropy rise with the order, or fall below the table's own.
    values = np.maximum(np.minimum.accumulate(list(entropies.values())), list(entropies.values())[-1])
    information = np.append(0, values[:-1] - values[1:])
    parameters = np.array([0, *sum_of_products(np.array(design.encoding.basis.sizes) - 1, columns)[2:]])
    observations = design.data.observations if dataset.survey is None else dataset.survey.effective_size
    chance = np.add.reduceat(parameters, np.arange(len(values))) / (2 * observations)
    total = information.sum()
    figures = {
        "entropy": np.abs(values),
        "information": information,
        "share": information / total if total > 1e-12 else 0.0,
        "by_chance": chance,
    }
    return pd.DataFrame(figures, pd.Index(list(entropies), name="order"))


def _without_unseen_levels(dataset: Dataset) -> Dataset:
    """They change no entropy, but would bring a pseudo-count."""
    sample = Sample.of(Design.of(dataset, loss="pseudo"))
    return Dataset(sample.variables, sample.codes.T, sample.counts)
