"""Latent graphs with long cycles, by local Chow-Liu grouping (Anandkumar and Valluvan, 2013)."""

from dataclasses import replace
from math import prod
from typing import Literal, Unpack

import numpy as np

from jaxhllm._util.arrays import starts
from jaxhllm._util.checks import check_choice
from jaxhllm.data.declarations import KindKeywords
from jaxhllm.data.table import CountsLike, MissingPolicy, TableLike
from jaxhllm.data.variables import MISSING
from jaxhllm.graphs.bayesian import Cells, Network
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.patterns import LOWEST, ExpectedCounts
from jaxhllm.inference.planning import plan
from jaxhllm.latent.discrete import DiscreteFit, DiscreteRows, read_rows
from jaxhllm.latent.grouping import check_radius, learn, radii, shortest_forest
from jaxhllm.latent.scoring import Score, Select, Sizes, check_sizes, report
from jaxhllm.latent.tree_search import TreeSearch
from jaxhllm.model.model import Model
from jaxhllm.model.topology import Topology
from jaxhllm.solvers.em import MAX_STEPS, RESTARTS, TOLERANCE, EMOptions, Maximum, Points
from jaxhllm.solvers.host import lbfgs

LocalMethod = Literal["clrg", "clnj"]

# A graph's elimination may cost this many times a tree's: in the search for a radius, and for a given radius.
_COST_IN_SEARCH, _COST_IF_GIVEN = 4, 100
# The tolerance applies to the gain over this many quasi-Newton steps, as in EM it does to a round.
_STEPS_PER_ROUND = 5


def loopy_graph(
    table: TableLike,
    *,
    radius: float | Literal["auto"] = "auto",
    method: LocalMethod = "clnj",
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    states: Sizes = None,
    select: Select = "cs",
    shortest: float | None = None,
    smoothing: float = 1.0,
    restarts: int = RESTARTS,
    seed: int | None = 0,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
    **kinds: Unpack[KindKeywords],
) -> Model:
    """A graph with hidden variables that is a tree near each column, but may have long cycles.

    Args:
        table: Rows of categorical columns, in any form that `fit` takes.
        radius: The information distance from each column within which there is no cycle. With "auto" BIC chooses
            it, and may choose the latent tree itself.
        method: "clnj" or "clrg", as in `tree`.
        counts, missing, states, select, shortest, smoothing, restarts, seed, tolerance, max_steps: As in `tree`.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        A `Model` whose hidden variables have as many states as those of the latent tree.

    >>> import jaxhllm as hllm
    >>> loopy_graph(hllm.datasets.anes96(), radius=np.inf).topology().cycles
    0
    """
    check_choice("method", method, LocalMethod)
    check_choice("select", select, Select)
    options = EMOptions(restarts=restarts, seed=seed, tolerance=tolerance, max_steps=max_steps)
    search = TreeSearch(method=method, shortest=shortest, max_hidden=None, options=options)
    given, sizes = None if radius == "auto" else check_radius(radius), check_sizes("states", states, 2)
    dataset, rows = read_rows(table, counts, missing, kinds, smoothing)
    trees, details = search.fit(rows, dataset.variables.names, sizes, select)
    rows = rows.with_states(trees.best)
    tree = {np.inf: trees.state[trees.best]} if given in (None, np.inf) else {}
    graphs, distances, seen = {}, rows.distances(), set()
    for tried in radii(distances)[1:] if given is None else {given} - {np.inf}:
        graph = learn(distances, method, shortest=shortest, radius=tried).topology(dataset.variables.names)
        if (tree and not graph.cycles) or graph.pairs.tobytes() in seen:
            continue
        seen.add(graph.pairs.tobytes())
        obstacle = _obstacle(rows, graph, _COST_IN_SEARCH if given is None else _COST_IF_GIVEN)
        if not obstacle:
            graphs[tried] = graph
        elif given is not None:
            raise ValueError(
                f"radius={radius} gives {graph.cycles} cycles, {obstacle}. Pass a larger radius, or 'auto'."
            )
    rough = search.ranking_options(rows)
    if tree and graphs and rough != options:
        rivals = {np.inf: tree[np.inf].topology} | graphs
        winner = min(rivals, key=lambda tried: _fit(rows, rivals[tried], rough, rough).score.loss("bic"))
        graphs = {tried: graph for tried, graph in graphs.items() if tried == winner}
    fits = tree | {tried: _fit(rows, graph, options, rough) for tried, graph in graphs.items()}
    chosen, best = min(fits.items(), key=lambda pair: pair[1].score.loss("bic"))
    details = details if chosen == np.inf else {"method": method}
    details |= {"states": max(best.states, default=rows.states), "radius": float(chosen)}
    details |= {"cycles": best.topology.cycles}
    return best.model(
        dataset.variables, report("latent_graph", best, details, {}, dataset.incomplete, missing)
    )


def _obstacle(rows: DiscreteRows, graph: Topology, relative_cost: int) -> str:
    """Why the graph cannot be fitted, if it cannot."""
    if not graph.cycles:
        return ""
    states = rows.hidden_states(graph)
    factors = FactorGraph.of_scopes(rows.sizes + states, graph.pairs.tolist())
    # The constant lets small graphs through, whose cost is overhead.
    if not plan(factors, limit=relative_cost * (len(factors.values) + sum(factors.sizes)) + 2**11):
        return "too many for the likelihood to be worked out"
    if _parameters((*rows.seen_levels, *states), graph) >= prod(rows.seen_levels):
        return "and more parameters than the table's cells can identify"
    return ""


def _parameters(sizes: tuple[int, ...], graph: Topology) -> int:
    free = np.array(sizes) - 1
    return int(free.sum() + free[graph.pairs].prod(axis=1).sum())


def _fit(rows: DiscreteRows, graph: Topology, options: EMOptions, rough: EMOptions) -> DiscreteFit:
    """Run EM on the graph's minimum spanning tree, and from there maximise the whole graph's exact likelihood."""
    em = replace(options, tolerance=rough.tolerance) if graph.cycles else options
    tree = rows.fit(shortest_forest(graph), em, rows.hidden_states(graph))
    if not graph.cycles:
        return tree
    closing = sorted(set(map(tuple, graph.pairs.tolist())) - set(map(tuple, tree.topology.pairs.tolist())))
    network = Network(tree.network.sizes, [*tree.network.scopes, *closing])
    start = np.pad(tree.maximum.point, (0, network.lengths.sum() - len(tree.maximum.point)))
    maximum = _maximise_likelihood(rows, network, start, options)
    score = Score(maximum.objective, _parameters(network.sizes, graph), tree.score.observations)
    return DiscreteFit(graph, network, maximum, score)


def _maximise_likelihood(rows: DiscreteRows, network: Network, start: Cells, options: EMOptions) -> Maximum:
    """The tables that maximise the smoothed likelihood, with their plain log-likelihood as the objective.

    With cycles the tables are not conditional distributions, so EM has no closed-form step, and L-BFGS takes over.
    The gradient is the counts that are expected given the rows, less those that are expected given nothing.
    """
    observations, given_rows = rows.counts.sum(), rows.expectation(network)
    given_nothing = ExpectedCounts(network.graph(), np.full((1, len(network.sizes)), MISSING), np.ones(1))
    prior, smoothed = rows.smoothing * network.prior_counts, observations + rows.smoothing

    def in_range(logs: Cells) -> Points:
        maxima = np.maximum.reduceat(logs, starts(network.lengths))
        return np.maximum(logs - maxima.repeat(network.lengths), LOWEST)[None]

    def loss(logs: Cells) -> tuple[float, Cells]:
        logs = in_range(logs)
        ((total,), (counts,)), ((log_partition,), (shares,)) = given_rows(logs), given_nothing(logs)
        return smoothed * log_partition - total - logs[0] @ prior, smoothed * shares - counts - prior

    # A cell's curvature is about its count, and those of rare levels are thousands of times smaller.
    scales, least_gain = 1 / np.sqrt(given_rows(start[None])[1][0] + 1), options.tolerance / _STEPS_PER_ROUND
    found = lbfgs(loss, start, scales=scales, least_gain=least_gain, max_steps=options.max_steps)
    logs = in_range(found.x)
    log_likelihood = float(given_rows(logs)[0][0] - observations * given_nothing(logs)[0][0])
    return Maximum(logs[0], log_likelihood, found.steps, found.converged)
