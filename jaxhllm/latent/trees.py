"""Latent trees from a table."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, Unpack

import pandas as pd

from jaxhllm._util.checks import check_choice, check_count
from jaxhllm.data.declarations import KindKeywords
from jaxhllm.data.frames import as_frame
from jaxhllm.data.table import CountsLike, MissingPolicy, TableLike
from jaxhllm.data.variables import listed
from jaxhllm.latent.continuous import measured_columns, read_measurements
from jaxhllm.latent.discrete import read_rows
from jaxhllm.latent.gaussian import GaussianTree
from jaxhllm.latent.scoring import Select, Sizes, check_sizes, report
from jaxhllm.latent.tree_search import TreeMethod, TreeSearch
from jaxhllm.solvers.em import MAX_STEPS, RESTARTS, TOLERANCE, EMOptions


def tree(
    table: TableLike,
    *,
    method: TreeMethod = "clnj",
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    states: Sizes = None,
    select: Select = "cs",
    shortest: float | None = None,
    max_hidden: int | None = None,
    smoothing: float = 1.0,
    restarts: int = RESTARTS,
    seed: int | None = 0,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
    **kinds: Unpack[KindKeywords],
) -> Any:
    """A tree over the columns and some hidden variables, whose number and places are learnt (Choi et al., 2011).

    Args:
        table: Rows in any form that `fit` takes. Numbers are binned, unless all columns are continuous.
        method: Neighbour joining ("nj") or recursive grouping ("rg"). After "cl" it works on one neighbourhood of
            the Chow-Liu tree at a time. After "regcl" it also keeps only the subtrees that improve BIC.
        counts: A column's name or an array, with how often each row occurs.
        missing: What to do with missing cells, as in `fit`.
        states: The number of states of the hidden variables, or several numbers to choose from. None searches.
            A hidden variable gets fewer if its neighbours cannot identify so many.
        select: Choose by the Cheeseman-Stutz score ("cs") or by "bic".
        shortest: Edges to hidden variables are contracted up to this length. None derives it from the noise.
        max_hidden: The most hidden variables, for the methods that begin with "reg".
        smoothing: The number of observations that are spread evenly over each table.
        restarts: The number of starts of EM.
        seed: Of the random starts.
        tolerance: EM stops when three steps gain less than this share of the objective.
        max_steps: The most steps of EM.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        A `Model` with hidden variables "h1", "h2" and so on, or a `GaussianTree` if the columns are continuous.

    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> cause = rng.random((2000, 1)) < 0.2
    >>> model = tree(pd.DataFrame(cause ^ (rng.random((2000, 4)) < 0.1), columns=list("abcd")))
    >>> model.terms
    [('a', 'h1'), ('b', 'h1'), ('c', 'h1'), ('d', 'h1')]
    >>> model.marginal("h1").min().round(1).item()
    0.2
    """
    check_choice("select", select, Select)
    options = EMOptions(restarts=restarts, seed=seed, tolerance=tolerance, max_steps=max_steps)
    search = TreeSearch(method=method, shortest=shortest, max_hidden=max_hidden, options=options)
    frame, sizes = as_frame(table), check_sizes("states", states, 2)
    if states is None and (measured := measured_columns(frame, counts, kinds)) is not None:
        return _gaussian_tree(*measured, counts, missing, search)
    dataset, rows = read_rows(table, counts, missing, kinds, smoothing)
    choice, details = search.fit(rows, dataset.variables.names, sizes, select)
    best = choice.state[choice.best]
    details |= {"states": max(best.states, default=choice.best)}
    record = report("latent_tree", best, details, choice.state, dataset.incomplete, missing)
    return best.model(dataset.variables, record)


def gaussian_tree(
    table: TableLike,
    *,
    method: TreeMethod = "clnj",
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    shortest: float | None = None,
    max_hidden: int | None = None,
    restarts: int = RESTARTS,
    seed: int | None = 0,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
) -> GaussianTree:
    """The latent tree of columns of numbers, taken as jointly normal.

    Args:
        table: Rows of numbers, as a frame, an array or a file.
        method, counts, missing, shortest, max_hidden, restarts, seed, tolerance, max_steps: As in `tree`.

    Returns:
        The fitted tree, whose hidden nodes have mean 0 and variance 1.

    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> gaussian_tree(rng.normal(size=(500, 1)) + rng.normal(size=(500, 4))).hidden
    ['h1']
    """
    options = EMOptions(restarts=restarts, seed=seed, tolerance=tolerance, max_steps=max_steps)
    search = TreeSearch(method=method, shortest=shortest, max_hidden=max_hidden, options=options)
    return _gaussian_tree(table, {}, counts, missing, search)


def _gaussian_tree(
    table: TableLike,
    ignored: dict[Hashable, str],
    counts: CountsLike,
    missing: MissingPolicy,
    search: TreeSearch,
) -> GaussianTree:
    names, rows, incomplete = read_measurements(table, counts, missing)
    fit = rows.fit(search.skeleton(rows, rows.distances()).topology(names), search.options)
    record = report("gaussian_tree", fit, {"method": search.method}, {}, incomplete, missing)
    return fit.model(replace(record, ignored=ignored))


def distances(
    table: TableLike,
    *,
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    states: int | None = None,
    **kinds: Unpack[KindKeywords],
) -> pd.DataFrame:
    """The information distance between each pair of columns, which adds up along the paths of a latent tree.

    It is minus the logarithm of the size of their correlation.

    Args:
        table, counts, missing: As in `tree`.
        states: The correlation of categorical columns is the product of their `states - 1` largest canonical
            correlations. By default it is the fewest levels that any column has.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        A symmetric matrix, labelled by the columns.

    >>> distances([[0, 0], [0, 1], [1, 0], [1, 1]], counts=[30, 10, 10, 30]).loc[0, 1].round(4).item()
    0.6931
    """
    if states is None and (measured := measured_columns(as_frame(table), counts, kinds)) is not None:
        names, measurements, _ = read_measurements(measured[0], counts, missing)
        matrix = measurements.distances().matrix
    else:
        check_count("states", 2 if states is None else states, 2)
        dataset, rows = read_rows(table, counts, missing, kinds, 0.0)
        names, most = dataset.variables.names, rows.correlations.shape[2] + 1
        rank: int = states or most
        if rank > most:
            few = [name for name, size in zip(names, rows.seen_levels, strict=True) if 1 < size < rank]
            raise ValueError(
                f"Column(s) {listed(few)} have fewer than {states} levels, so their distances for that many states "
                f"are infinite. Pass states={most}, or drop them."
            )
        matrix = rows.distances(rank).matrix * (rank - 1)
    index = pd.Index(names, tupleize_cols=False)
    return pd.DataFrame(matrix, index, index)
