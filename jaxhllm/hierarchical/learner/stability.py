"""How often each term is selected over resamples of the table."""

from collections import Counter
from dataclasses import replace
from math import sqrt
from typing import Literal, Unpack

import numpy as np
import pandas as pd

from jaxhllm._util.checks import check_choice, check_count, check_number
from jaxhllm._util.floats import working_in
from jaxhllm._util.messages import warn
from jaxhllm._util.progress import Progress
from jaxhllm.data.survey import ColumnLike
from jaxhllm.data.table import CountsLike, TableLike
from jaxhllm.factors.terms import Term
from jaxhllm.hierarchical.batches import batch_size_for_resamples
from jaxhllm.hierarchical.choice import by_held_out_score, folds_of, keywords_for_choosing
from jaxhllm.hierarchical.design import Design, observations_in
from jaxhllm.hierarchical.keywords import FitKeywords, lists_keywords
from jaxhllm.hierarchical.learner.fit import check_supported
from jaxhllm.hierarchical.learner.pruning import prune
from jaxhllm.hierarchical.options import Options
from jaxhllm.hierarchical.precision import ROUGH
from jaxhllm.hierarchical.working_set import initial_state, optimize
from jaxhllm.model.report import ConvergenceWarning
from jaxhllm.statistics.error_rates import Correction, ErrorRate
from jaxhllm.tuning.splits import half_sample

_FOLDS = 5


@lists_keywords
def bootstrap_terms(
    table: TableLike,
    *,
    lam: float | None = None,
    goal: Literal["prediction", "structure"] | None = None,
    alpha: float | None = None,
    correction: Correction | None = None,
    resamples: int = 100,
    counts: CountsLike = None,
    weights: ColumnLike = None,
    strata: ColumnLike = None,
    clusters: ColumnLike = None,
    progress: bool | None = None,
    **options: Unpack[FitKeywords],
) -> pd.DataFrame:
    """How stable the selection of each term is, over random halves of the observations.

    The levels and lam are fixed once, from all rows. Halves vary as bootstrap resamples do, but hold no
    duplicates, which would look like evidence.

    Args:
        table: The rows, in any form that `fit` takes.
        lam: The strength of the penalty for the whole table. By default it is chosen as `fit` chooses it.
        goal: With "structure", a term counts as selected only if it passes its test, and with "prediction"
            whenever it is active. The default is "structure" unless `lam` is given, because a lam that was chosen to
            predict keeps the same weak false terms in most halves.
        alpha: The error rate that the tests hold in each half, as in `fit`.
        correction: "bonferroni" or "fdr", as in `fit`.
        resamples: How many halves to fit.
        counts: A column's name, or one number for each row.
        weights: Sampling weights, as in `fit`.
        strata: The stratum of each row. Each is halved separately.
        clusters: The cluster of each row. Clusters stay whole.
        progress: Whether to show a progress bar.
        **options: The loss, the penalty and the other keywords of docs/reference/fitting.md.

    Returns:
        Each `term` with its `order` and the `frequency` of its selection, most frequent first.

    >>> rows = [[0, 0]] * 40 + [[1, 1]] * 40 + [[0, 1], [1, 0]] * 10
    >>> bootstrap_terms(rows, lam=0.05, resamples=10)
         term  order  frequency
    0  (0, 1)      2        1.0
    """
    checked = Options.of(options)
    check_count("resamples", resamples)
    lam = None if lam is None else check_number("lam", lam)
    dataset = checked.read(table, counts, weights=weights, strata=strata, clusters=clusters)
    options, tunes_factor = keywords_for_choosing(options) if lam is None else (options, False)
    design = Design.of(dataset, **options)
    if design.data.devices.spans_processes:
        raise ValueError("Processes cannot share a bootstrap. Pass jax.local_devices().")
    if goal is None:
        tested = (lam is None and design.loss.is_likelihood) or alpha is not None or correction is not None
        goal = "structure" if tested else "prediction"
    check_choice("goal", goal, ["prediction", "structure"])
    error_rate = ErrorRate.of(alpha, correction, goal)
    check_supported(design, goal=goal)
    observations, random = observations_in(design, dataset), np.random.default_rng(checked.seed)

    selected, unconverged = Counter[Term](), 0
    with working_in(design.options.dtype), Progress(resamples, shown=progress) as bar:
        if lam is None:
            folds = folds_of(design, observations, _FOLDS, "auto")
            choice = by_held_out_score(
                initial_state(design, folds.counts),
                folds,
                tunes_factor=tunes_factor,
                for_tests=goal == "structure",
            )
            whole, lam = choice.state.on_all_rows(), choice.lam
        else:
            whole = initial_state(design)
        # The best lam falls with the root of the observations, and a half-sample has half of them.
        half_lam = sqrt(2) * lam
        whole = optimize(whole, [half_lam], slack=ROUGH)
        length = min(batch_size_for_resamples(design), resamples)
        for done in range(0, resamples, length):
            halves = [half_sample(observations, random) for _ in range(length)]
            batch = replace(whole.with_counts([half.counts for half in halves]), batched=design.data.devices)
            batch = optimize(batch, [half_lam] * length)
            whole = replace(whole, capacity=batch.capacity, imputer=batch.imputer)
            for member, optimum in enumerate(batch.iterates[: resamples - done]):
                if goal == "structure":
                    selected.update(prune(batch.select([member]), half_lam, halves[member], error_rate)[1])
                else:
                    selected.update(optimum.active)
                unconverged += not optimum.converged
                bar.advance()
    if unconverged:
        warn(
            f"{unconverged} of {resamples} fits did not converge. Raise max_steps, lam or tolerance.",
            ConvergenceWarning,
        )

    shares = {design.encoding.in_table(term): count / resamples for term, count in selected.items()}
    ranked = sorted(shares, key=lambda term: (-shares[term], len(term), term))
    rows = [(design.encoding.variables.named(term), len(term), shares[term]) for term in ranked]
    frame = pd.DataFrame(rows, columns=["term", "order", "frequency"])
    frame.attrs["lam"] = lam
    return frame
