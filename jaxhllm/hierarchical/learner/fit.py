"""One call from a table to a model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, Unpack, cast

import numpy as np

from jaxhllm._util.checks import check_choice, check_count, check_number
from jaxhllm._util.floats import working_in
from jaxhllm._util.progress import Progress
from jaxhllm.data.observations import Observations
from jaxhllm.data.survey import ColumnLike, named_columns
from jaxhllm.data.table import CountsLike, Dataset, TableLike
from jaxhllm.density.need import is_worth_trying, obstacle, shared_label
from jaxhllm.factors.tensors import potentials
from jaxhllm.factors.terms import closure, in_order
from jaxhllm.hierarchical.choice import (
    Chosen,
    by_criterion,
    by_held_out_score,
    folds_of,
    keywords_for_choosing,
)
from jaxhllm.hierarchical.design import Design, observations_in
from jaxhllm.hierarchical.devices import Devices
from jaxhllm.hierarchical.export import keywords_of, to_model
from jaxhllm.hierarchical.keywords import FitKeywords, lists_keywords
from jaxhllm.hierarchical.learner.convergence import checked
from jaxhllm.hierarchical.learner.pruning import REFIT_SHARE, prune
from jaxhllm.hierarchical.options import Options
from jaxhllm.hierarchical.precision import ROUGH
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.working_set import initial_state, optimize, optimize_terms
from jaxhllm.losses.catalog import LossName
from jaxhllm.model.model import Model
from jaxhllm.model.structure import scopes
from jaxhllm.statistics.design_effects import effective_size
from jaxhllm.statistics.error_rates import Correction, ErrorRate
from jaxhllm.synthesis.traits import Traits
from jaxhllm.tuning.splits import Folds, read_validation

Goal = Literal["prediction", "structure", "density"]
Refit = bool | Literal["likelihood"] | None
Select = Literal["auto", "cv", "holdout", "bic", "ebic"]


@lists_keywords
def fit(
    table: TableLike,
    *,
    lam: float | None = None,
    goal: Goal = "prediction",
    alpha: float | None = None,
    correction: Correction | None = None,
    counts: CountsLike = None,
    weights: ColumnLike = None,
    strata: ColumnLike = None,
    clusters: ColumnLike = None,
    select: Select = "auto",
    folds: int = 5,
    validation: TableLike = None,
    refit: Refit = None,
    progress: bool | None = None,
    **options: Unpack[FitKeywords],
) -> Model:
    """Learn which columns interact, at any order.

    It minimises `mean loss + lam * sum over terms A of 2**(|A| - 2) * sqrt(sum over B ⊇ A of ||w_B||²)`.

    Args:
        table: A data frame, a labelled cross-table, a 2-D array or the path of a CSV file.
        lam: The strength of the penalty. By default it is chosen as `select` says.
        goal: "prediction" keeps all terms that are active at lam. "structure" keeps only those that pass a test.
            "density" takes minutes to find the best joint distribution, with hidden columns if they help.
        alpha: With goal="structure", the error rate to hold. The default is 0.005 or less for each order.
        correction: What alpha bounds: the chance of any false term ("bonferroni", the default), or the expected
            share of false ones among the terms ("fdr", for which alpha is 0.05 unless given).
        counts: How many observations each row stands for: a column's name, or one number for each row.
        weights: Sampling weights, given in the same way. Their scale does not matter.
        strata: The stratum of each row in a survey's design.
        clusters: The cluster in which each row was sampled.
        select: How to choose lam: on all folds ("cv"), on one ("holdout"), on as many as the score needs
            ("auto"), or by "bic" or "ebic".
        folds: Into how many parts the observations are split.
        validation: A table on which to choose lam, in place of folds.
        refit: How to fit the terms that were found again: with no penalty, as `fit_terms` does (True), by penalised
            likelihood with Gibbs chains ("likelihood"), or not at all (False). By default a pseudo-likelihood fit
            of 50 columns or more gets "likelihood" if held-out rows gain by it.
        progress: Whether to show a progress bar. By default a long fit shows one on a terminal or in a notebook.
        **options: The loss, the penalty and the other keywords of docs/reference/fitting.md.

    Returns:
        The model. Its `report` says what was chosen and what was proved.

    >>> rows = [[a, b, a ^ b] for a in (0, 1) for b in (0, 1)] * 20
    >>> fit(rows).terms
    [(0, 1), (0, 2), (1, 2), (0, 1, 2)]
    """
    settings = Options.of(options)
    check_choice("goal", goal, Goal)
    error_rate = ErrorRate.of(alpha, correction, goal)
    check_choice("select", select, Select)
    check_count("folds", folds, least=2)
    lam = None if lam is None else check_number("lam", lam)
    if isinstance(refit, str):
        check_choice("refit", refit, ["likelihood"])
    if goal == "density" and (lam is not None or select in ("bic", "ebic") or refit):
        raise ValueError("goal='density' chooses everything on held-out rows. Leave out lam, BIC and refit.")
    if (lam is not None) + (select != "auto") + (validation is not None) > 1:
        raise ValueError("lam, select and validation are three ways to set lam. Pass only one of them.")

    dataset = settings.read(table, counts, weights=weights, strata=strata, clusters=clusters)
    held_out, devices, own_rows = None, Devices(settings.devices), dataset
    dataset = devices.pooled(dataset) if lam is None else dataset
    if validation is not None:
        held_out = read_validation(validation, counts, dataset.variables, settings.missing, weights)
        held_out = devices.pooled(held_out)
    if goal == "density" and settings.tally is None and not settings.forbidden:
        options = {**options, "tally": shared_label(dataset.variables)}
    options, tunes_factor = keywords_for_choosing(options) if lam is None else (options, False)
    design, selection = Design.of(_with_uncounted(dataset, held_out), **options), None
    check_supported(design, select=select, goal=goal, refit=refit)

    trial = None
    with working_in(design.options.dtype), Progress(None, shown=progress) as bar:
        if lam is None:
            observations = observations_in(design, _with_uncounted(dataset, held_out))
            (lam, selection, state), split = _choose_lam(
                design, observations, held_out, select, folds, bar.describe, tunes_factor, goal
            )
            if split and (
                goal == "density"
                or (goal == "prediction" and refit is None and is_worth_trying(state.design, selection))
            ):
                trial = state, split
            state = _start_of_last_fit(state, dataset, scored_rows=held_out is not None)
            design = state.design
            if len(design.data.places) > len(dataset.counts):
                dataset = _with_uncounted(dataset, held_out)
        else:
            state = initial_state(design, on_solve=bar.describe)
        if goal == "structure":
            state = optimize(state, [lam], slack=ROUGH)
            state, terms = prune(state, lam, observations_in(design, dataset), error_rate)
        else:
            state = optimize(state, [lam])
            terms = state.active
        if _unpenalised(refit):
            from jaxhllm.statistics.fit_terms import fit_columns

            columns = [design.encoding.in_table(term) for term in in_order(terms)]
            model = fit_columns(design, columns, dataset)
        else:
            if goal == "structure":
                state = optimize_terms(state, terms, [lam * REFIT_SHARE])
            (model,) = checked([to_model(state.iterates[0], given_terms=goal == "structure")], design)
        if (trial or refit == "likelihood") and len(design.encoding.columns) > 1:
            model = _with_likelihood(model, design, trial, bar.advance, thorough=goal == "density")
            refit = "likelihood" if model.report.likelihood and model.report.likelihood.kept else refit
    named = named_columns(counts=counts, weights=weights, strata=strata, clusters=clusters)
    named |= ({"goal": goal} if goal != "prediction" else {}) | ({"refit": refit} if refit else {})
    named |= error_rate.keywords()
    keywords = keywords_of(design, lam=float(lam), **named)
    if goal == "density":
        # Its choices cannot be passed back one by one, so they are made again.
        keywords["options"] = settings.changed() | {name: named[name] for name in named if name != "refit"}
    report = replace(model.report, selection=selection, **keywords)
    if not devices.across_processes:
        terms = in_order(
            term for term in closure(scopes(potentials(model.factors))) if max(term) < len(model.variables)
        )
        # An exact fit has the right margins, and one in another basis was asked for just as it is.
        rakes = report.loss != "exact" and report.parameterization == "standardized"
        report = replace(report, traits=Traits.of(own_rows, terms, rakes=rakes))
    return Model(model.nodes, model.factors, report)


def check_supported(design: Design, *, goal: Goal, select: Select = "auto", refit: Refit = False) -> None:
    """Refuse keywords that the design's loss, penalty or devices cannot serve."""
    by_bic, tests_terms = select in ("bic", "ebic"), goal == "structure" or _unpenalised(refit)
    if (goal == "density" or refit == "likelihood") and (option := obstacle(design)):
        raise ValueError(
            f"goal='density' and refit='likelihood' cannot be had with {option}. Leave one of them out."
        )
    if design.data.devices.spans_processes and tests_terms:
        raise ValueError("Across processes, fit can neither prune nor refit. Leave out goal and refit.")
    if _unpenalised(refit) and design.tally is not None:
        raise ValueError("refit takes every penalty off, and a tally needs its prior. Pass only one of them.")
    if by_bic and not design.penalty.sparse:
        raise ValueError(
            f"select={select!r} counts terms, and penalty={design.penalty.name!r} keeps them all. Use select='cv'."
        )
    if (by_bic or tests_terms) and not design.loss.is_likelihood:
        raise ValueError(
            f"BIC, goal='structure' and refit need a likelihood, which the {design.loss.name} loss is not. "
            "Leave them out, or use loss='pseudo'."
        )


def _unpenalised(refit: Refit) -> bool:
    return bool(refit) and refit != "likelihood"


def _choose_lam(
    design: Design,
    observations: Observations,
    held_out: Dataset | None,
    select: Select,
    folds: int,
    on_solve: Callable[[float, int], None],
    tunes_factor: bool,
    goal: Goal,
) -> tuple[Chosen, Folds | None]:
    rows = design.data.rows
    if select in ("bic", "ebic"):
        size = effective_size(observations, np.asarray(rows.codes))
        return by_criterion(
            initial_state(design, on_solve=on_solve), select, size, tunes_factor=tunes_factor
        ), None
    if held_out is None:
        split = folds_of(design, observations, folds, select)
    else:
        places = design.data.places[-len(held_out.counts) :]
        split = Folds.validation(
            np.asarray(rows.counts), np.bincount(places, held_out.counts, len(rows.counts))
        )
    return by_held_out_score(
        initial_state(design, split.counts, on_solve=on_solve),
        split,
        tunes_factor=tunes_factor,
        for_tests=goal == "structure",
    ), split


def _with_likelihood(
    model: Model,
    design: Design,
    trial: tuple[FitState, Folds] | None,
    on_block: Callable[[], None],
    *,
    thorough: bool,
) -> Model:
    """The `trial` has the folds and their fits at the chosen lam. The first fold decides whether the stage is kept."""
    from jaxhllm.density.stage import Fold, with_likelihood

    if trial is None:
        return with_likelihood(design, model, None, on_block, thorough=False)
    (first, *_), folds = trial[0].iterates, trial[1]
    fold = Fold(first.lam, folds.trains[0], folds.tests[0]), to_model(first, with_goodness=False)
    return with_likelihood(first.design, model, fold, on_block, thorough=thorough)


def _start_of_last_fit(chosen: FitState, dataset: Dataset, *, scored_rows: bool) -> FitState:
    """Where to go on from on all training rows, so that the result is the one that `model.options` would give."""
    design = chosen.design
    if scored_rows and design.data.rows.has_gaps:
        # The gaps of rows that were only scored must not shape the fit.
        loss = design.loss.name if isinstance(design.options.loss, str) else design.loss
        return initial_state(design.rebuilt(dataset, loss=cast(LossName, loss)), on_solve=chosen.on_solve)
    # Drawn cells depend on the way there, so such a fit starts anew.
    return (
        initial_state(design, on_solve=chosen.on_solve, like=chosen)
        if design.imputes
        else chosen.on_all_rows()
    )


def _with_uncounted(dataset: Dataset, extra: Dataset | None) -> Dataset:
    """Rows that are only scored are appended with a count of zero, so that they share the compiled code."""
    if extra is None:
        return dataset
    counts = np.pad(dataset.counts, (0, len(extra.counts)))
    return replace(dataset, codes=np.hstack([dataset.codes.T, extra.codes.T]).T, counts=counts, usable=True)
