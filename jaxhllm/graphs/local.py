"""Piecewise training and CAMEL, as learners from rows."""

from bisect import bisect
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import Unpack

import numpy as np

from jaxhllm.data.declarations import KindKeywords
from jaxhllm.data.table import CountsLike, MissingPolicy, TableLike
from jaxhllm.factors.terms import Term, closure
from jaxhllm.graphs.edges import Cases, GraphData
from jaxhllm.graphs.entropy import Method
from jaxhllm.graphs.junction import JunctionTree
from jaxhllm.graphs.neighbours import greedy_edges
from jaxhllm.graphs.pairs import pair_tables
from jaxhllm.graphs.spanning import maximum_spanning_forest
from jaxhllm.graphs.targets import find_scopes
from jaxhllm.model.model import Model

Terms = Iterable[Sequence[Hashable]] | int | None

# A clique's table is fitted cell by cell, so each cell needs this many observations on average.
_OBSERVATIONS_PER_CELL, _MOST_CELLS = 40, 2**12


def piecewise(
    table: TableLike,
    terms: Terms = None,
    *,
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    seed: int = 0,
    **kinds: Unpack[KindKeywords],
) -> Model:
    """Fit each term to its counts, as if there were no other term.

    A column in several terms is counted in each, so the model is too sure of its commonest level.

    Args:
        table: Rows of categorical columns, in any form that `fit` takes.
        terms: Tuples of names, or an order for all terms of that order. By default they are the small cliques of a
            junction tree over the strongest edges that `greedy` finds.
        counts, missing: As in `fit`.
        seed: Of the draws of missing cells.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        A `Model` with these terms.

    >>> piecewise([[0, 0], [0, 1], [1, 1]], [(0, 1)]).terms
    [(0, 1)]
    """
    return _from_rows(
        GraphData.read(table, counts, missing, kinds, loss="pseudo", seed=seed), terms, "piecewise"
    )


def camel(
    table: TableLike,
    terms: Terms = None,
    *,
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    bethe: bool = True,
    seed: int = 0,
    **kinds: Unpack[KindKeywords],
) -> Model:
    """`piecewise`, with terms that agree where they overlap.

    Args:
        table, terms, counts, missing, seed: As in `piecewise`.
        bethe: Whether to count each overlap once. That is exact if the terms form a junction tree, as the default
            ones do. Short, strong cycles spoil it, and it then warns.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        A `Model` with these terms.

    >>> model = camel([[0, 0, 1], [0, 1, 1], [1, 1, 0]] * 1000, [(0, 1), (1, 2)])
    >>> model.marginal(1).round(3).tolist()
    [0.333, 0.667]
    """
    data = GraphData.read(table, counts, missing, kinds, loss="pseudo", seed=seed)
    return _from_rows(data, terms, "bethe" if bethe else "camel")


def _from_rows(data: GraphData, terms: Terms, method: Method) -> Model:
    design, variables = data.design, data.design.encoding.variables
    if terms is None:
        cases, edges = data.learn(greedy_edges, set)
        scopes = [design.encoding.in_table(clique) for clique in _small_cliques(cases, edges)]
    else:
        scopes = [tuple(sorted(scope)) for scope in find_scopes(variables, terms)]
        closed = closure(design.encoding.find(variables.named(scope)) for scope in scopes)
        if data.incomplete and (order := max(map(len, closed), default=0)) > 2:
            # Missing cells that were drawn from pairs alone would weaken every higher term.
            data = replace(data, design=design.rebuilt(data.dataset, max_order=order))
        cases, _ = data.learn(lambda _: closed, set, first=closed)
    return data.matched(cases, scopes, method, "piecewise" if method == "piecewise" else "camel")


def _small_cliques(cases: Cases, edges: set[Term]) -> list[Term]:
    """Triangulate the edges' Chow-Liu forest with as many further edges, strongest first, as keep the cliques small."""
    sizes, strengths = cases.sizes.tolist(), np.zeros((len(cases.sizes),) * 2)
    information = pair_tables(cases.codes.T, sizes, cases.shares).mutual_information()
    for edge in edges:
        strengths[edge] = information[edge]
    forest = [tuple(edge) for edge in maximum_spanning_forest(strengths).tolist()]
    others = sorted(edges.difference(forest), key=lambda edge: (-strengths[edge], edge))
    most = min(cases.observations / _OBSERVATIONS_PER_CELL, _MOST_CELLS)

    def cliques(count: int) -> list[Term] | None:
        junction = JunctionTree.of(sizes, forest + others[:count], len(sizes) * _MOST_CELLS)
        if junction is None:
            return None
        found = [clique for clique in junction.cliques if len(clique) > 1]
        small = all(len(clique) == 2 or prod(sizes[column] for column in clique) <= most for clique in found)
        return found if small else None

    count = bisect(range(1, len(others) + 1), False, key=lambda count: cliques(count) is None)
    return (count and cliques(count)) or forest
