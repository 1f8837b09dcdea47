"""Learn a hierarchical log-linear model at one lam, or along a path."""

import warnings
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxhllm.data.table import CountsLike, TableLike
from jaxhllm.hierarchical.controller import Controller
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.export import to_model
from jaxhllm.hierarchical.options import Options, check_count, check_number
from jaxhllm.model.model import Model
from jaxhllm.model.path import Path
from jaxhllm.model.report import ConvergenceWarning
from jaxhllm.progress import Progress

# Where a path starts on a table with no dependence at all.
_SMALLEST_START = 1e-6


def fit(
    table: TableLike, *, lam: float, counts: CountsLike = None, progress: bool | None = None, **options: Any
) -> Model:
    """Learn which columns interact, by minimising

        mean loss + lam * sum over terms A of 2**(|A| - 2) * sqrt(sum over B ⊇ A of ||w_B||²).

    `table` is a DataFrame, a 2-D array or the path of a CSV file. `counts` names a column of counts, or
    gives one for each row. docs/options.md lists the other keywords.

    >>> rows = [[a, b, a ^ b] for a in (0, 1) for b in (0, 1)]
    >>> fit(rows, lam=0.01).terms
    [(0, 1), (0, 2), (1, 2), (0, 1, 2)]
    """
    return fit_path(table, lams=[lam], counts=counts, progress=progress, **options)[0]


def fit_path(
    table: TableLike,
    *,
    lams: Iterable[float] | None = None,
    n_lams: int = 20,
    lam_ratio: float = 0.01,
    counts: CountsLike = None,
    progress: bool | None = None,
    **options: Any,
) -> Path:
    """Fit at many lams, starting each fit from the one before. `path[i]` is the model at `lams[i]`.

    Without `lams`, there are `n_lams`, evenly spaced on a log scale from the lam where the first term
    enters down to `lam_ratio` times that. The other arguments are those of `fit`.

    >>> rows = [[0, 0]] * 4 + [[1, 1]] * 4 + [[0, 1], [1, 0]]
    >>> [(round(model.lam, 3), model.terms) for model in fit_path(rows, n_lams=2)]
    [(0.3, []), (0.003, [(0, 1)])]
    """
    checked, lams = Options(**options), None if lams is None else _check_lams(lams)
    check_count("n_lams", n_lams)
    if check_number("lam_ratio", lam_ratio, positive=True) >= 1:
        raise ValueError(f"lam_ratio={lam_ratio!r} is the last lam over the first. Pass a number below 1.")
    design = Design.read(table, counts, checked)
    with jax.enable_x64(True), Progress(len(set(lams)) if lams else n_lams, shown=progress) as bar:
        controller = Controller(
            design, on_round=lambda lam, terms: bar.describe(f"lam {lam:.3g}, {terms} terms")
        )
        if lams is None:
            lams = (
                max(controller.scans[0].entry_lam(), _SMALLEST_START) * np.geomspace(1, lam_ratio, n_lams)
            ).tolist()
        models = {}
        for lam in sorted(set(lams), reverse=True):
            models[lam] = to_model(controller.fit([lam])[0])
            bar.advance()
    _warn_unless_converged(list(models.values()))
    return Path(tuple(models[lam] for lam in lams))


def _check_lams(lams: Any) -> list[float]:
    listed = list(lams) if isinstance(lams, Iterable) and getattr(lams, "ndim", 1) == 1 else []
    if not listed:
        raise ValueError(f"lams={lams!r} is not a list of numbers. Pass at least one, or leave it out.")
    return [check_number("lam", lam) for lam in listed]


def _warn_unless_converged(models: list[Model]) -> None:
    failed = [model.report for model in models if not model.report.converged]
    if failed:
        warnings.warn(
            f"The fit did not converge at lam = {', '.join(f'{report.lam:.3g}' for report in failed)} "
            f"(optimality {max(report.optimality for report in failed):.1e}). Raise max_steps, lam or tolerance.",
            ConvergenceWarning,
            stacklevel=3,
        )
