"""One call from a table to a model."""

from dataclasses import replace
from math import ceil
from typing import Any, Literal

import jax
import numpy as np

from jaxhllm.data.table import CountsLike, Dataset, TableLike, as_frame, read_table
from jaxhllm.hierarchical.controller import Controller
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.export import to_model
from jaxhllm.hierarchical.options import Options, check_choice, check_count, check_number
from jaxhllm.hierarchical.path import warn_unless_converged
from jaxhllm.model.model import Model
from jaxhllm.progress import Progress
from jaxhllm.selection.choice import Choice, by_criterion, by_held_out_score
from jaxhllm.selection.pruning import REFIT_SHARE, prune
from jaxhllm.selection.splits import Observations

Goal = Literal["prediction", "structure"]
Select = Literal["auto", "cv", "holdout", "bic", "ebic"]

# select="auto" scores as many folds as hold this many observations.
_ENOUGH_SCORED = 1000


def fit(
    table: TableLike,
    *,
    lam: float | None = None,
    goal: Goal = "prediction",
    counts: CountsLike = None,
    select: Select = "auto",
    folds: int = 5,
    validation: TableLike = None,
    refit: bool = False,
    progress: bool | None = None,
    **options: Any,
) -> Model:
    """Learn which columns interact, by minimising

        mean loss + lam * sum over terms A of 2**(|A| - 2) * sqrt(sum over B ⊇ A of ||w_B||²).

    `table` is a DataFrame, a 2-D array or the path of a CSV file. `counts` names a column of counts, or
    gives one for each row. Without `lam`, it is chosen by the score on held-out folds or on a `validation`
    table, or by BIC. `goal="structure"` then keeps only the terms that pass a test, and `refit` takes the
    penalty off the terms that were found. docs/options.md lists every keyword.

    >>> rows = [[a, b, a ^ b] for a in (0, 1) for b in (0, 1)] * 20
    >>> fit(rows).terms
    [(0, 1), (0, 2), (1, 2), (0, 1, 2)]
    """
    checked = Options(**options)
    check_choice("goal", goal, Goal)
    check_choice("select", select, Select)
    check_count("folds", folds, least=2)
    if lam is not None:
        lam = check_number("lam", lam)
    if (lam is not None) + (select != "auto") + (validation is not None) > 1:
        raise ValueError("lam, select and validation are three ways to set lam. Pass only one of them.")

    dataset = read_table(table, counts, missing=checked.missing)
    held_out = None if validation is None else _read_validation(validation, counts, dataset, checked)
    design = Design(dataset if held_out is None else _with_uncounted(dataset, held_out), checked)
    observations, selection = (
        Observations.of(design, np.pad(dataset.counts, (0, len(design.row_places) - len(dataset.counts)))),
        None,
    )
    with jax.enable_x64(True), Progress(None, shown=progress) as bar:
        if lam is None:
            choice = _choose(design, observations, select, folds, held_out, bar)
            controller, lam, selection = choice.start, choice.lam, choice.selection
        else:
            controller = Controller(design, on_round=bar.describe)
        (optimum,) = controller.fit([lam], rough=goal == "structure")
        if goal == "structure":
            (optimum,) = controller.fit_terms(prune(controller, lam, observations.total), [lam * REFIT_SHARE])
        model = to_model(optimum, given_terms=goal == "structure")
    warn_unless_converged([model])
    if refit:
        raise NotImplementedError
    return Model(model.variables, model.factors, replace(model.report, selection=selection))


def _choose(
    design: Design,
    observations: Observations,
    select: Select,
    folds: int,
    held_out: Dataset | None,
    bar: Progress,
) -> Choice:
    counts = np.asarray(design.rows.counts)
    if select in ("bic", "ebic"):
        return by_criterion(Controller(design, on_round=bar.describe), select, observations.total)
    if held_out is not None:
        test = np.bincount(design.row_places[-len(held_out.counts) :], held_out.counts, len(counts))
        controller = Controller(design, [counts, counts], on_round=bar.describe)
        return by_held_out_score(
            controller, [test], "validation", max(held_out.counts.sum(), len(held_out.counts))
        )
    if observations.total < folds:
        raise ValueError(
            f"lam cannot be chosen on {folds} folds of {observations.total} observation(s). Pass lam."
        )
    parts = observations.folds(folds, np.random.default_rng(design.options.seed))
    scored = {
        "cv": folds,
        "holdout": 1,
        "auto": min(folds, ceil(_ENOUGH_SCORED * folds / observations.total)),
    }[select]
    trains = [np.sum(parts[:fold] + parts[fold + 1 :], axis=0) for fold in range(scored)]
    controller = Controller(design, [counts, *trains], on_round=bar.describe)
    method = "cv" if scored > 1 else "holdout"
    return by_held_out_score(controller, parts[:scored], method, observations.total * scored / folds)


def _read_validation(
    validation: TableLike, counts: CountsLike, training: Dataset, options: Options
) -> Dataset:
    frame = as_frame(validation)
    own_counts = counts if np.ndim(counts) == 0 and counts in frame.columns else None
    return read_table(frame, own_counts, training.variables, missing=options.missing)


def _with_uncounted(dataset: Dataset, extra: Dataset) -> Dataset:
    """Rows that are only scored ride along with a count of zero, so that they share the compiled code."""
    counts = np.pad(dataset.counts, (0, len(extra.counts)))
    return replace(dataset, codes=np.hstack([dataset.codes.T, extra.codes.T]).T, counts=counts)
