"""Learn hierarchical log-linear models at many lams."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxhllm.data.table import CountsLike, TableLike
from jaxhllm.factors.terms import in_order
from jaxhllm.hierarchical.capacity import Capacity
from jaxhllm.hierarchical.controller import ROUGH, Controller, Optimum
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.devices import Devices
from jaxhllm.hierarchical.export import to_model
from jaxhllm.hierarchical.lanes import lanes_that_fit
from jaxhllm.hierarchical.options import Options, check_count, check_number
from jaxhllm.messages import warn
from jaxhllm.model.model import Model
from jaxhllm.model.path import Path
from jaxhllm.model.report import ConvergenceWarning
from jaxhllm.progress import Progress

# Where a path starts on a table with no dependence at all.
_SMALLEST_START = 1e-6
_SMALL_WEIGHT = 0.05
_SPARE_ROOM = 0.3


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
    grid = _Grid(lams, n_lams, lam_ratio)
    return _follow(Design.read(table, counts, Options.of(options)), grid, progress, 1, None)


def sweep(
    table: TableLike,
    *,
    lams: Iterable[float] | None = None,
    n_lams: int = 20,
    lam_ratio: float = 0.01,
    lanes: int | None = None,
    devices: Sequence[Any] | None = None,
    counts: CountsLike = None,
    progress: bool | None = None,
    **options: Any,
) -> Path:
    """The answers of `fit_path`, from solves that take many lams at once under `vmap`.

    `lanes` lams share one solve and one working set. By default that is 8 on a CPU, and on an accelerator
    as many as fit in its memory. With `devices`, the lanes are divided among them.

    >>> rows = [[0, 0]] * 4 + [[1, 1]] * 4 + [[0, 1], [1, 0]]
    >>> [model.terms for model in sweep(rows, lams=[0.5, 0.1])]
    [[], [(0, 1)]]
    """
    grid = _Grid(lams, n_lams, lam_ratio)
    if lanes is not None:
        check_count("lanes", lanes)
    spread = Devices(devices)
    if spread.across_processes:
        raise ValueError("A sweep spreads its lanes over one process's devices. Pass jax.local_devices().")
    design = Design.read(table, counts, Options.of(options))
    return _follow(design, grid, progress, lanes or lanes_that_fit(design) * spread.count, spread)


def first_lam(controller: Controller) -> float:
    """The lam where the first term enters, for a controller that has not yet fitted any."""
    lam = max(controller.scans[0].entry_lam(), _SMALLEST_START)
    # No term ever leaves under the ridge. It starts where its weights would be as small as this.
    return lam / (2 * _SMALL_WEIGHT) if controller.design.options.penalty == "ridge" else lam


def warn_unless_converged(models: Iterable[Model]) -> None:
    failed = [model.report for model in models if not model.report.converged]
    if failed:
        warn(
            f"The fit did not converge at lam = {', '.join(f'{report.lam:.3g}' for report in failed)} "
            f"(optimality {max(report.optimality for report in failed):.1e}). "
            "Raise max_steps, lam or tolerance.",
            ConvergenceWarning,
        )


class _Grid:
    """The lams of a path, checked before any work is done."""

    def __init__(self, lams: Any, count: int, ratio: float) -> None:
        check_count("n_lams", count)
        if check_number("lam_ratio", ratio, positive=True) >= 1:
            raise ValueError(f"lam_ratio={ratio!r} is the last lam over the first. Pass a number below 1.")
        self.given, self.shares = None if lams is None else _check_lams(lams), np.geomspace(1, ratio, count)

    def __len__(self) -> int:
        return len(set(self.given or self.shares))

    def lams(self, controller: Controller) -> list[float]:
        return self.given or (first_lam(controller) * self.shares).tolist()


def _follow(design: Design, grid: _Grid, progress: bool | None, lanes: int, batched: Devices | None) -> Path:
    """Fit from the largest lam down, `lanes` at a time."""
    models = {}
    with jax.enable_x64(True), Progress(len(grid), shown=progress) as bar:
        controller = Controller(design, batched=batched, on_round=bar.describe)
        lams = grid.lams(controller)
        descending = sorted(set(lams), reverse=True)
        one_by_one = (optimum for lam in descending for optimum in controller.fit([lam]))
        for optimum in (
            _in_lanes(controller, descending, lanes) if min(lanes, len(descending)) > 1 else one_by_one
        ):
            models[optimum.lam] = to_model(optimum)
            bar.advance()
    warn_unless_converged(models.values())
    return Path(tuple(models[lam] for lam in lams))


def _in_lanes(scout: Controller, lams: list[float], lanes: int) -> Iterator[Optimum]:
    """One lane goes ahead to the end of each batch, so the batch knows its terms and starts near its answers."""
    batches = np.array_split(lams, -(-len(lams) // lanes))
    # Every batch has the same length, so that they share one compiled solve.
    length = len(batches[0]) + -len(batches[0]) % (scout.batched.count if scout.batched else 1)
    scout.fit(lams[:1], slack=ROUGH)
    starts = []
    for batch in batches:
        scout.fit([float(batch[-1])], slack=ROUGH)
        starts.append(scout.branch([0] * length))
    # Every lane pays for padding, so there is only a little more room than the scout needed.
    terms = in_order({term for start in starts for term in start.scans[0].problem.layout.terms})
    capacity = Capacity.just_for(scout.design, terms, spare=_SPARE_ROOM)
    for batch in batches:
        controller = starts.pop(0)
        controller.capacity = capacity
        yield from controller.fit(np.pad(batch, (0, length - len(batch)), mode="edge").tolist())[: len(batch)]


def _check_lams(lams: Any) -> list[float]:
    listed = list(lams) if isinstance(lams, Iterable) and getattr(lams, "ndim", 1) == 1 else []
    if not listed:
        raise ValueError(f"lams={lams!r} is not a list of numbers. Pass at least one, or leave it out.")
    return [check_number("lam", lam) for lam in listed]
