"""Latent trees from a table."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
import pandas as pd

from jaxhllm.data.table import CountsLike, MissingPolicy, TableLike, as_frame, split_counts
from jaxhllm.data.variables import listed
from jaxhllm.graphs.trees import best_edges
from jaxhllm.hierarchical.options import check_choice, check_count, check_number
from jaxhllm.latent.continuous import read_numbers
from jaxhllm.latent.discrete import DiscreteFit, DiscreteRows, read_rows
from jaxhllm.latent.em import MAX_STEPS, RESTARTS, TOLERANCE, Settings
from jaxhllm.latent.gaussian import GaussianTree
from jaxhllm.latent.grouping import Method, learn, spanning
from jaxhllm.latent.information import Distances, seen_levels
from jaxhllm.latent.regularised import Rows, regularised
from jaxhllm.latent.scoring import Select, Sizes, best_of, candidates, report, search
from jaxhllm.latent.skeleton import Skeleton
from jaxhllm.model.topology import Topology

TreeMethod = Literal["clnj", "clrg", "nj", "rg", "regclnj", "regclrg"]

# Unless told otherwise, hidden nodes get at most this many states.
_MOST_STATES = 10
# With no more distinct fractions than this, a column is categorical.
_MOST_FRACTIONS = 15
# In nats: a Bayes factor of 20.
_CLEARLY = 3.0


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
) -> Any:
    """A tree over the columns and some hidden variables, whose number and places are learnt.

    It is a `Model`, or a `GaussianTree` if the columns are continuous. `states` is the number of states of
    every hidden variable, or several numbers for `select` to choose from. docs/latent.md has the options.

    >>> rng = np.random.default_rng(0)
    >>> cause = rng.random((2000, 1)) < 0.2
    >>> model = tree(pd.DataFrame(cause ^ (rng.random((2000, 4)) < 0.1), columns=list("abcd")))
    >>> model.terms
    [('a', 'h1'), ('b', 'h1'), ('c', 'h1'), ('d', 'h1')]
    >>> model.marginal("h1").min().round(1).item()
    0.2
    """
    shape: dict[str, Any] = {"method": method, "shortest": shortest, "max_hidden": max_hidden}
    fitting: dict[str, Any] = {
        "restarts": restarts,
        "seed": seed,
        "tolerance": tolerance,
        "max_steps": max_steps,
    }
    frame = as_frame(table)
    if states is None and _is_continuous(frame, counts):
        return gaussian_tree(frame, counts=counts, missing=missing, **shape, **fitting)
    check_choice("select", select, Select)
    learner, sizes = _Learner(settings=Settings(**fitting), **shape), candidates("states", states, 2)
    dataset, rows = read_rows(table, counts, missing, smoothing)
    names = dataset.variables.names
    fits, details = _fit_states(rows, names, learner, sizes, select), {"method": method}
    plain = rows.fit(_chow_liu(rows).topology(names), learner.settings)
    if plain.score.merit(select) > max(fit.score.merit(select) for fit in fits.values()) + _CLEARLY:
        # Then the distances are far from adding up, as where levels differ in number and tables are singular.
        fits = {
            size: _grown(rows.with_states(size), learner, plain, select)
            for size in sizes or {2, best_of(fits, select)}
        }
        details |= {"grown_from": "chow_liu"}
    best = fits[size := best_of(fits, select)]
    fields = {"incomplete": dataset.incomplete, "missing": missing, **best.maximum.record}
    return best.model(
        dataset.variables, report("latent_tree", best.score, details | {"states": size}, fits, **fields)
    )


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
    """The latent tree of columns of numbers, taken as jointly normal. The options are those of `tree`.

    >>> rng = np.random.default_rng(0)
    >>> gaussian_tree(rng.normal(size=(500, 1)) + rng.normal(size=(500, 4))).hidden
    ['h1']
    """
    check_choice("missing", missing, MissingPolicy)
    settings = Settings(restarts=restarts, seed=seed, tolerance=tolerance, max_steps=max_steps)
    learner = _Learner(method=method, shortest=shortest, max_hidden=max_hidden, settings=settings)
    names, rows, incomplete = read_numbers(table, counts, missing)
    fit = rows.fit(learner.skeleton(rows, rows.distances()).topology(names), settings)
    fields = {"incomplete": incomplete, "missing": missing, **fit.maximum.record}
    return fit.model(report("gaussian_tree", fit.score, {"method": method}, **fields))


def distances(
    table: TableLike, *, counts: CountsLike = None, missing: MissingPolicy = "use", states: int | None = None
) -> pd.DataFrame:
    """The information distance between each pair of columns, which adds up along the paths of a latent tree.

    It is minus the log of the size of the correlation. For categorical columns that is the product of the
    largest `states - 1` canonical correlations: by default as many as the column of fewest levels has.

    >>> distances([[0, 0], [0, 1], [1, 0], [1, 1]], counts=[30, 10, 10, 30]).loc[0, 1].round(4).item()
    0.6931
    """
    frame = as_frame(table)
    if states is None and _is_continuous(frame, counts):
        names, numbers, _ = read_numbers(frame, counts, missing)
        matrix = numbers.distances().matrix
    else:
        check_count("states", 2 if states is None else states, 2)
        dataset, rows = read_rows(frame, counts, missing, 0.0)
        names, states = dataset.variables.names, _identifiable(rows, dataset.variables.names, states)
        matrix = rows.distances(states).matrix * (states - 1)
    index = pd.Index(names, tupleize_cols=False)
    return pd.DataFrame(matrix, index, index)


def _identifiable(rows: DiscreteRows, names: Sequence[Hashable], states: int | None) -> int:
    most, seen = rows.correlations.shape[2] + 1, seen_levels(rows.tables)
    if states is not None and states > most:
        few = [name for name, size in zip(names, seen, strict=True) if 1 < size < states]
        raise ValueError(
            f"Column(s) {listed(few)} have fewer than {states} levels, so their distances for that many states "
            f"are infinite. Pass states={most}, or drop them."
        )
    return states or most


@dataclass(frozen=True, kw_only=True)
class _Learner:
    method: TreeMethod
    shortest: float | None
    max_hidden: int | None
    settings: Settings

    def __post_init__(self) -> None:
        check_choice("method", self.method, TreeMethod)
        if self.shortest is not None:
            check_number("shortest", self.shortest)
        if self.max_hidden is not None:
            check_count("max_hidden", self.max_hidden, 0)
            if self.method == self.grouping:
                raise ValueError(
                    f"method={self.method!r} cannot keep to max_hidden. Use 'regclnj' or 'regclrg'."
                )

    @property
    def grouping(self) -> Method:
        return cast(Method, self.method.removeprefix("reg"))

    def skeleton(self, rows: Rows, between: Distances) -> Skeleton:
        if self.method == self.grouping:
            return learn(between, self.grouping, shortest=self.shortest)
        return self.regularised(rows, spanning(between))

    def regularised(self, rows: Rows, start: Skeleton) -> Skeleton:
        most = np.inf if self.max_hidden is None else self.max_hidden
        return regularised(rows, start, self.grouping, self.settings, shortest=self.shortest, max_hidden=most)


def _fit_states(
    rows: DiscreteRows, names: Sequence[Hashable], learner: _Learner, sizes: list[int] | None, select: Select
) -> dict[int, DiscreteFit]:
    """Distances of full rank are exact for a true tree, but those of a lower rank have far less noise.

    So each number of states is fitted on the tree of its own rank, and on the best tree so far.
    """
    shapes: dict[int, Topology] = {}
    full_rank, best_rank = rows.correlations.shape[2] + 1, 2

    def fit(size: int) -> DiscreteFit:
        nonlocal best_rank
        own, ranks = rows.with_states(size), {best_rank, min(size, full_rank)}
        for rank in ranks - shapes.keys():
            shapes[rank] = learner.skeleton(own, rows.distances(rank)).topology(names)
        fits = {rank: own.fit(shapes[rank], learner.settings) for rank in ranks}
        best_rank = best_of(fits, select)
        return fits[best_rank]

    most = int(np.clip(seen_levels(rows.tables).max(), 2, _MOST_STATES))
    return search(fit, sizes or range(2, most + 1), select, patience=len(sizes) if sizes else 2)


def _grown(rows: DiscreteRows, learner: _Learner, plain: DiscreteFit, select: Select) -> DiscreteFit:
    """The Chow-Liu tree, with the hidden nodes that improve it."""
    fit = rows.fit(
        learner.regularised(rows, _chow_liu(rows)).topology(plain.topology.names), learner.settings
    )
    return max(plain, fit, key=lambda own: own.score.merit(select))


def _chow_liu(rows: DiscreteRows) -> Skeleton:
    between = rows.distances(2)
    edges = (
        (a, b, between.matrix.item(a, b))
        for a, b in best_edges(rows.tables).tolist()
        if between.parts[a] == between.parts[b]
    )
    return Skeleton(len(rows.sizes), edges)


def _is_continuous(frame: pd.DataFrame, counts: CountsLike) -> bool:
    """Whether all columns that vary hold many numbers, and not only whole ones."""
    found = False
    for _, column in split_counts(frame, counts)[0].items():
        column = column.infer_objects().dropna()
        if column.dtype.kind not in "iuf":
            return False
        distinct = column.nunique()
        if 1 < distinct <= min(_MOST_FRACTIONS, len(column) - 1):
            return False
        found |= distinct > 2 and bool((column % 1).any())
    return found
