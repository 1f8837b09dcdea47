"""Mixtures of trees and latent classes, and the choice of their number of components."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np

from jaxhllm._util.checks import check_choice
from jaxhllm.data.declarations import KindKeywords
from jaxhllm.data.table import CountsLike, Dataset, MissingPolicy, TableLike
from jaxhllm.data.variables import Variables, listed
from jaxhllm.factors.tensors import pack_tables, unpack_tables
from jaxhllm.latent.class_em import MixtureFit, fit_classes
from jaxhllm.latent.discrete import DiscreteRows, read_rows
from jaxhllm.latent.identifiability import most_classes, most_trees
from jaxhllm.latent.mixture_em import Start, fit_mixture
from jaxhllm.latent.scoring import Select, Sizes, check_sizes, choose_size, report, scorer
from jaxhllm.latent.spectral import usable_columns
from jaxhllm.model.model import Model
from jaxhllm.model.nodes import fresh_names, hidden_of, with_hidden
from jaxhllm.model.report import Report
from jaxhllm.solvers.em import MAX_STEPS, RESTARTS, TOLERANCE, EMOptions
from jaxhllm.tuning.choose import Choice

MAX_COMPONENTS = 500
# The search tries these numbers of components first. They grow by about the square root of two.
_SIZES = (1, 2, 3, 4, 6, 8, 11, 16, 22, 32, 45, 64)
# In a table with more cells, sizes are compared at a rough tolerance, and only the best fit goes on.
_MANY_CELLS, _ROUGH_TOLERANCE = 2**16, 2e-5
# There a larger mixture of trees than this starts from a smaller one, which is quicker and fits better.
_LARGEST_FRESH = 6


def classes(
    table: TableLike,
    *,
    components: Sizes = None,
    select: Select = "cs",
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    smoothing: float = 1.0,
    restarts: int = 2 * RESTARTS,
    seed: int | None = 0,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
    **kinds: Unpack[KindKeywords],
) -> Model:
    """A latent class model: the columns are independent given one hidden variable.

    Args:
        table: Rows of categorical columns, in any form that `fit` takes.
        components: The number of classes, or several numbers to choose from. None searches up to 64. Numbers that
            the table cannot identify are left out, and it is a ValueError if none remains.
        select, counts, missing, smoothing, restarts, seed, tolerance, max_steps: As in `tree`.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        A `Model` with the hidden variable "component", whose level 0 is the largest class.

    >>> import jaxhllm as hllm
    >>> model = classes(hllm.datasets.anes96(), components=2)
    >>> model.marginal("component").round(1).tolist()
    [0.6, 0.4]
    """
    options = EMOptions(restarts=restarts, seed=seed, tolerance=tolerance, max_steps=max_steps)
    dataset, rows = read_rows(table, counts, missing, kinds, smoothing)
    most = most_classes(rows.seen_levels)
    choice = _choose(partial(fit_classes, rows), rows, components, most, select, options)
    return _model("latent_classes", dataset, choice, missing)


def mixture(
    table: TableLike,
    *,
    components: Sizes = None,
    select: Select = "cs",
    start: Start = "auto",
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    smoothing: float = 1.0,
    restarts: int = RESTARTS,
    seed: int | None = 0,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
    **kinds: Unpack[KindKeywords],
) -> Model:
    """A mixture in which each component has a different tree over the columns.

    Args:
        table, components: As in `classes`.
        start: "random" starts EM at random, and "spectral" from the moments, which needs three columns with more
            levels than there are components. "auto" uses both where it can.
        select, counts, missing, smoothing, restarts, seed, tolerance, max_steps: As in `tree`.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        A `Model` with the hidden variable "component", whose level 0 is the largest.

    >>> import jaxhllm as hllm
    >>> model = mixture(hllm.datasets.anes96(), components=2)
    >>> [len(tree.terms) for tree in component_models(model)]
    [8, 8]
    """
    check_choice("start", start, Start)
    options = EMOptions(restarts=restarts, seed=seed, tolerance=tolerance, max_steps=max_steps)
    dataset, rows = read_rows(table, counts, missing, kinds, smoothing)
    if start == "spectral":
        largest = max(check_sizes("components", components, 1) or [2])
        if len(usable := usable_columns(rows, largest)) < 3:
            few = dataset.variables.named(np.setdiff1d(np.arange(len(rows.sizes)), usable))
            raise ValueError(
                f"The spectral start needs three columns with more than {largest} levels, and column(s) "
                f"{listed(few)} have no more. Use start='auto'."
            )
    most = most_trees(rows.seen_levels)
    choice = _choose(partial(fit_mixture, rows, start), rows, components, most, select, options)
    return _model("tree_mixture", dataset, choice, missing)


def component_models(model: Model) -> list[Model]:
    """The model of the columns within each component.

    Args:
        model: A result of `mixture` or `classes`.

    Returns:
        A `Model` with no hidden variable for each level of "component", in order.

    >>> import jaxhllm as hllm
    >>> [part.terms for part in component_models(classes(hllm.datasets.anes96(), components=2))]
    [[], []]
    """
    hidden, component = hidden_of(model.nodes), len(model.variables)
    if len(hidden) != 1:
        raise ValueError(
            f"The model has {len(hidden)} hidden variables. Pass one from latent.mixture or classes."
        )
    tables, models = list(unpack_tables(model.factors, model.nodes.sizes)), []
    record = Report(learner="component", objective=np.nan, converged=True, loss="exact", observations=0.0)
    for level in range(hidden.sizes[0]):
        sliced = [
            (scope[:-1], table[..., level]) if scope[-1] == component else (scope, table)
            for scope, table in tables
        ]
        factors = pack_tables((scope, table) for scope, table in sliced if scope and table.any())
        models.append(Model(model.variables, factors, record))
    return models


def _choose(
    fit: Callable[[int, EMOptions], MixtureFit],
    rows: DiscreteRows,
    components: Sizes,
    most: int,
    select: Select,
    options: EMOptions,
) -> Choice[dict[int, MixtureFit]]:
    if components is not None or rows.values.size <= _MANY_CELLS:
        return _compare(lambda size: fit(size, options), rows, components, most, select)
    rough = replace(options, tolerance=max(options.tolerance, _ROUGH_TOLERANCE))
    fits: dict[int, MixtureFit] = {}

    def roughly(size: int) -> MixtureFit:
        grown = fits[max(other for other in fits if other < size)].grown if size > _LARGEST_FRESH else None
        fits[size] = (grown or fit)(size, rough)
        return fits[size]

    choice = _compare(roughly, rows, components, most, select)
    return replace(choice, state=choice.state | {choice.best: choice.state[choice.best].resumed(options)})


def _compare(
    fit: Callable[[int], MixtureFit], rows: DiscreteRows, components: Sizes, most: int, select: Select
) -> Choice[dict[int, MixtureFit]]:
    """Fit the given numbers of components, or search. The columns identify up to `most`."""
    check_choice("select", select, Select)
    # One component for each distinct row would already fit the rows exactly.
    most = min(most, len(rows.counts))
    if sizes := check_sizes("components", components, 1):
        if sizes[-1] > MAX_COMPONENTS:
            raise ValueError(f"components={sizes[-1]} is above the limit of {MAX_COMPONENTS}. Ask for fewer.")
        if sizes[0] > most:
            raise ValueError(
                f"The table cannot identify {sizes[0]} components, so many different fits would be equally good. "
                f"Its {len(rows.sizes)} column(s) and {len(rows.counts):,} distinct row(s) identify at most {most}. "
                "Ask for fewer components, or add columns."
            )
        return choose_size(fit, [size for size in sizes if size <= most], select)
    choice = choose_size(fit, sorted({min(size, most) for size in _SIZES}), select, stop_early=True)
    # Halve the gaps on either side of the best size, until they are under a sixth of it.
    while True:
        best, tried = choice.best, sorted(choice.candidates)
        adjacent = tried[max(tried.index(best) - 1, 0) : tried.index(best) + 2]
        if not (between := [(size + best) // 2 for size in adjacent if abs(size - best) > max(1, best // 6)]):
            return choice
        choice = choice.continued(scorer(fit, select), between)


def _model(learner: str, dataset: Dataset, choice: Choice[dict[int, MixtureFit]], missing: str) -> Model:
    columns, size, best = dataset.variables, choice.best, choice.state[choice.best]
    largest_first = np.argsort(-best.tables[()].round(9), kind="stable")
    nodes = with_hidden(columns, Variables(fresh_names(["component"], columns.names), (tuple(range(size)),)))
    factors = pack_tables(
        ((len(columns), *scope), table[largest_first]) for scope, table in best.tables.items()
    )
    record = report(learner, best, {"components": size}, choice.state, dataset.incomplete, missing)
    return Model(nodes, factors, record)
