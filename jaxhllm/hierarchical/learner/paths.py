"""Learn hierarchical log-linear models at many lams."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Unpack

import jax

from jaxhllm._util.checks import check_count
from jaxhllm._util.floats import working_in
from jaxhllm._util.progress import Progress
from jaxhllm.data.survey import ColumnLike
from jaxhllm.data.table import CountsLike, TableLike
from jaxhllm.hierarchical.batches import batch_size_that_fits, threads_for
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.devices import Devices
from jaxhllm.hierarchical.export import to_model
from jaxhllm.hierarchical.iterate import Iterate
from jaxhllm.hierarchical.keywords import FitKeywords, lists_keywords
from jaxhllm.hierarchical.learner.convergence import checked
from jaxhllm.hierarchical.options import Options
from jaxhllm.hierarchical.path import first_lam, in_batches, side_by_side
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.working_set import initial_state
from jaxhllm.model.path import Path
from jaxhllm.tuning.path import Grid, descending


@lists_keywords
def fit_path(
    table: TableLike,
    *,
    lams: Iterable[float] | None = None,
    n_lams: int = 20,
    lam_ratio: float = 0.01,
    counts: CountsLike = None,
    weights: ColumnLike = None,
    strata: ColumnLike = None,
    clusters: ColumnLike = None,
    progress: bool | None = None,
    **options: Unpack[FitKeywords],
) -> Path:
    """Fit at many lams, starting each fit from the ones before.

    Args:
        table: The rows, in any form that `fit` takes.
        lams: The strengths of the penalty, in any order.
        n_lams: Without `lams`, how many to take. They are evenly spaced on a log scale, from the lam where the
            first term enters.
        lam_ratio: Without `lams`, the last lam over the first.
        counts: A column's name, or one number for each row.
        weights: Sampling weights, as in `fit`.
        strata: The stratum of each row, as in `fit`.
        clusters: The cluster of each row, as in `fit`.
        progress: Whether to show a progress bar. By default a long fit shows one on a terminal or in a notebook.
        **options: The loss, the penalty and the other keywords of docs/reference/fitting.md.

    Returns:
        The models. `path[i]` is the one at `lams[i]`.

    >>> rows = [[0, 0]] * 4 + [[1, 1]] * 4 + [[0, 1], [1, 0]]
    >>> [(round(model.lam, 3), model.terms) for model in fit_path(rows, n_lams=2)]
    [(0.3, []), (0.003, [(0, 1)])]
    """
    grid = Grid.of(lams, n_lams, lam_ratio)
    dataset = Options.of(options).read(table, counts, weights=weights, strata=strata, clusters=clusters)
    return _path(Design.of(dataset, **options), grid, progress, partial(side_by_side, size=1))


@lists_keywords
def sweep(
    table: TableLike,
    *,
    lams: Iterable[float] | None = None,
    n_lams: int = 20,
    lam_ratio: float = 0.01,
    lanes: int | None = None,
    counts: CountsLike = None,
    weights: ColumnLike = None,
    strata: ColumnLike = None,
    clusters: ColumnLike = None,
    progress: bool | None = None,
    **options: Unpack[FitKeywords],
) -> Path:
    """The answers of `fit_path`, from solves that take a batch of lams at once.

    Args:
        table: The rows, in any form that `fit` takes.
        lams: The strengths of the penalty, in any order.
        n_lams: Without `lams`, how many to take, as in `fit_path`.
        lam_ratio: Without `lams`, the last lam over the first.
        lanes: How many lams go under one `vmap`. By default an accelerator takes as many as fit in memory, and
            a CPU takes one on each core, with no `vmap`.
        counts: A column's name, or one number for each row.
        weights: Sampling weights, as in `fit`.
        strata: The stratum of each row, as in `fit`.
        clusters: The cluster of each row, as in `fit`.
        progress: Whether to show a progress bar.
        **options: The keywords of docs/reference/fitting.md. Here `devices` divides each batch, and not the rows.

    Returns:
        The models. `path[i]` is the one at `lams[i]`.

    >>> rows = [[0, 0]] * 4 + [[1, 1]] * 4 + [[0, 1], [1, 0]]
    >>> [model.terms for model in sweep(rows, lams=[0.5, 0.1])]
    [[], [(0, 1)]]
    """
    grid, devices = Grid.of(lams, n_lams, lam_ratio), Devices(options.pop("devices", None))
    if lanes is not None:
        check_count("lanes", lanes)
    if devices.across_processes:
        raise ValueError("A sweep divides its lams among one process's devices. Pass jax.local_devices().")
    dataset = Options.of(options).read(table, counts, weights=weights, strata=strata, clusters=clusters)
    design = Design.of(dataset, **options)
    if lanes is None and devices.mesh is None and jax.default_backend() == "cpu":
        return _path(design, grid, progress, partial(side_by_side, size=threads_for(design)))
    size = lanes or batch_size_that_fits(design) * devices.count
    return _path(design, grid, progress, partial(in_batches, size=size, devices=devices))


def _path(
    design: Design,
    grid: Grid,
    progress: bool | None,
    follow: Callable[[FitState, list[float]], Iterable[Iterate]],
) -> Path:
    with working_in(design.options.dtype), Progress(grid.count, shown=progress) as bar:
        start, models = initial_state(design, on_solve=bar.describe), []
        lams = grid.lams(lambda: first_lam(start)).tolist()
        falling = descending(lams)
        for iterate in follow(start, falling):
            models.append(to_model(iterate))
            bar.advance()
    by_lam = dict(zip(falling, checked(models, design), strict=True))
    return Path(tuple(by_lam[lam] for lam in lams))
