"""Variable elimination, for sums and maxima alike: in NumPy on the host, in `jax.numpy` when traced.

To eliminate a variable, add up the tables of log-potentials that have it, which gives its *clique*, and
reduce that over the variable's levels. The result is a new table, its *message*. With `log_sum` as the
reduction this computes sums of probabilities, and with `maximum` it computes modes.

A `Plan` lists the *free* variables in the order of elimination, and may keep its last few in the result. All
other variables are *fixed* at their codes, which are the indices of their observed levels. The *energy* of a
state is the sum of its log-potentials, so a higher energy is more probable.

Here variables are numbered by their position in the plan, and a table's axes are in that order. Its last axis
runs over rows of evidence, and has length one where the table is the same for all of them.

Every query of a model runs on this. The modules `patterns`, `levels` and `forests` are faster forms for
training, which docs/benchmarks.md measures against it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import AnyArray, namespace, take
from jaxhllm.data.variables import MISSING
from jaxhllm.inference import planning
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import Plan


class Table(NamedTuple):
    """Log-potentials with an axis for each plan position in `scope`, which ascends, and one for the rows."""

    scope: tuple[int, ...]
    values: Any


def log_sum(values: AnyArray) -> Any:
    """`logsumexp` over the first axis, with a finite derivative even where all values are minus infinity."""
    xp = namespace(values)
    # The shift by the largest value only prevents overflow. It cancels, so it needs no derivative.
    largest = values.max(axis=0) if xp is np else jax.lax.stop_gradient(values).max(axis=0)
    possible = largest != -np.inf
    total = xp.exp(values - xp.where(possible, largest, 0.0)[None]).sum(axis=0)
    return xp.log(xp.where(possible, total, 1.0)) + largest


def maximum(values: AnyArray) -> Any:
    return values.max(axis=0)


def draw(logits: Float[AnyArray, "levels ..."], uniforms: Float[AnyArray, " ..."]) -> Any:
    """Sample a level from `softmax(logits)` for each uniform number in [0, 1), by inverse transform sampling.

    It is the last level of positive mass whose interval starts at or below the number. So a level at minus
    infinity is never chosen, whatever the rounding.
    """
    xp = namespace(logits, uniforms)
    masses = xp.exp(logits - logits.max(axis=0)[None])
    starts = xp.cumsum(masses, axis=0) - masses
    levels = np.arange(len(logits), dtype=np.int32).reshape(-1, *[1] * uniforms.ndim)
    return xp.where((masses > 0) & (starts <= (uniforms * masses.sum(axis=0))[None]), levels, 0).max(axis=0)


@dataclass(frozen=True, eq=False)
class Elimination:
    """The result of `eliminate`. Its methods pass over the cliques again, so they need `keep_cliques`."""

    result: Any
    """The reduced energy, with an axis for each kept variable and one for the rows."""
    cliques: list[Table]
    """For each eliminated variable, its unnormalised log-probability given the later ones."""

    def states(
        self, rows: Int[np.ndarray, " draws"], uniforms: Float[AnyArray, "free draws"] | None = None
    ) -> Any:
        """The free variables' levels, in the plan's order, for each row of evidence that `rows` indexes.

        After an elimination by `maximum` this is the most probable state. After one by `log_sum`, pass
        `uniforms` to get a random draw. Every variable must have been eliminated.
        """
        chosen: dict[int, Any] = {}
        for (variable, *later), values in reversed(self.cliques):
            # A clique that is the same for all rows has only row zero.
            row_index = np.minimum(rows, values.shape[-1] - 1)
            logits = values[(slice(None), *(chosen[other] for other in later), row_index)]
            chosen[variable] = logits.argmax(axis=0) if uniforms is None else draw(logits, uniforms[variable])
        return namespace(*chosen.values()).stack([chosen[variable] for variable in range(len(chosen))])

    def entropy(self) -> Any:
        """The joint entropy of the free variables in each row, by the chain rule.

        Each clique sends on the entropy of all variables eliminated into it, given its later variables.
        """
        # Messages wait under their first variable, or under () if they have none left.
        messages: dict[tuple[int, ...], list[Table]] = {(): []}
        for scope, values in self.cliques:
            xp = namespace(values)
            possible = values != -np.inf
            # Impossible cells get a finite stand-in, since zero times infinity would be NaN.
            log_probs = xp.where(possible, values, 0.0) - xp.nan_to_num(log_sum(values), neginf=0.0)[None]
            entropies = add([Table(scope, -log_probs), *messages.pop(scope[:1], [])]).values
            probs = xp.exp(xp.where(possible, log_probs, -np.inf))
            messages.setdefault(scope[1:2], []).append(Table(scope[1:], (probs * entropies).sum(axis=0)))
        return add(messages[()]).values

    def beliefs(self) -> list[Table]:
        """For each clique, the log of its joint distribution. Every variable must have been eliminated."""
        beliefs: dict[int, Table] = {}
        marginals: dict[tuple[int, ...], Any] = {(): np.zeros(1)}
        for scope, values in reversed(self.cliques):
            # The joint is the conditional of the clique's first variable times the later ones' marginal.
            if (later := scope[1:]) not in marginals:
                # This clique's message went to the first of them, whose clique therefore has them all.
                marginals[later] = summed_to(beliefs[later[0]], later)
            normaliser = np.nan_to_num(log_sum(values), neginf=0.0)
            beliefs[scope[0]] = Table(scope, values + (marginals[later] - normaliser))
        return [beliefs[position] for position in range(len(beliefs))]


def summed_to(table: Table, scope: Sequence[int]) -> Any:
    """Marginalise a table of logarithms to the variables in `scope`, with their axes in that order."""
    kept = [table.scope.index(variable) for variable in scope]
    others = [axis for axis in range(len(table.scope)) if axis not in kept]
    values = table.values.transpose(*others, *kept, -1)
    return log_sum(values.reshape(-1, *values.shape[len(others) :])) if others else values


def eliminate(
    tables: Sequence[Table],
    plan: Plan,
    reduction: Callable[[AnyArray], Any] = log_sum,
    *,
    keep_cliques: bool = False,
) -> Elimination:
    """Reduce the sum of `tables` over the plan's variables, except the kept ones, by bucket elimination."""
    count = len(plan.order) - plan.kept
    # A table waits in the bucket of its first variable. The last bucket holds what is not eliminated.
    buckets: list[list[Table]] = [[] for _ in range(count + 1)]

    def enqueue(table: Table) -> None:
        buckets[min((*table.scope[:1], count))].append(table)

    for table in tables:
        enqueue(table)
    cliques = []
    for bucket in buckets[:count]:
        clique = add(bucket)
        bucket.clear()
        enqueue(Table(clique.scope[1:], reduction(clique.values)))
        if keep_cliques:
            cliques.append(clique)
    return Elimination(add(buckets[count]).values, cliques)


def add(tables: Sequence[Table], depth: int = 0) -> Table:
    """The sum of tables, as one table over all their variables.

    `depth` is for the recursion: it is the number of leading variables that the tables are known to share.
    Tables with the same next variable are summed first, and these sums from the last variable to the
    first. So the work is a small multiple of the result's size, however many tables there are.
    """
    if len(tables) == 1:
        return tables[0]

    def next_variable(table: Table) -> float:
        return table.scope[depth] if len(table.scope) > depth else np.inf

    parts = []
    for variable, members in groupby(sorted(tables, key=next_variable, reverse=True), next_variable):
        group = list(members)
        parts += group if variable == np.inf else [add(group, depth + 1)]
    return reduce(_add_two, parts)


def conditioned(graph: FactorGraph, plan: Plan, columns: Int[AnyArray, "variables rows"]) -> list[Table]:
    """Tables for the factors that have a free variable, with all other variables fixed at their codes.

    A factor's cell for a state is `graph.values[start + sum(strides * levels)]`. The fixed variables' part of
    that index depends on the row, and the free variables' part on the cell of the new table.
    """
    # Fixed variables get the position after the last free one, so they sort last. So does the extra variable
    # with which the graph pads short scopes.
    free_count = len(plan.order)
    positions = np.full(len(graph.sizes) + 1, free_count)
    positions[list(plan.order)] = np.arange(free_count)
    factors = graph.select(np.unique(np.concatenate([graph.factors_of[variable] for variable in plan.order])))
    tables = [*_tally_tables(graph, plan, columns), *_basis_tables(graph, plan, columns)]
    if not len(factors.starts):
        return tables
    # The fixed variables of a factor move its first cell, by a different offset in each row.
    scopes, offsets = positions[factors.variables], factors.starts[:, None]
    fixed_strides = np.where(scopes == free_count, factors.strides, 0)
    for axis in np.flatnonzero(fixed_strides.any(axis=0)):
        offsets = offsets + take(columns, factors.variables[:, axis]) * fixed_strides[:, axis, None]

    # Factors with the same free variables are looked up together, and summed into one table. To bring them
    # side by side, each factor's axes are sorted by position, and then the factors by scope.
    axes = np.argsort(scopes, axis=1)
    scopes, strides = np.take_along_axis(scopes, axes, 1), np.take_along_axis(factors.strides, axes, 1)
    by_scope = np.lexsort(scopes.T[::-1])
    scopes, strides, offsets = scopes[by_scope], strides[by_scope], offsets[by_scope]
    starts, varies_by_row = factors.starts[by_scope, None], fixed_strides.any(axis=1)[by_scope].tolist()
    bounds = 1 + np.flatnonzero((scopes[1:] != scopes[:-1]).any(axis=1))
    for first, end in pairwise([0, *bounds.tolist(), len(scopes)]):
        scope = tuple(position for position in scopes[first].tolist() if position < free_count)
        shape = tuple(graph.sizes[plan.order[position]] for position in scope)
        cells = strides[first:end, : len(scope)] @ _all_states(shape)
        # If none of these factors has a fixed variable, the table is looked up once for all rows.
        shifts = (offsets if any(varies_by_row[first:end]) else starts)[first:end, None]
        values = take(graph.values, cells[:, :, None] + shifts).sum(axis=0)
        tables.append(Table(scope, values.reshape(*shape, -1)))
    return tables


def evidence(
    graph: FactorGraph, plan: Plan, columns: Int[AnyArray, "variables rows"], cost: float = np.inf
) -> Iterator[Table]:
    """For each free variable, a table that is `-cost` at levels that contradict its code, and zero elsewhere.

    Rows share a plan, so a variable that is free because one row lacks it may be observed in another.
    """
    xp = namespace(columns)
    for position, variable in enumerate(plan.order):
        codes, size = columns[variable], graph.sizes[variable]
        if xp is np and codes.max() < 0:
            # It is missing in every row. The zeros still give it a clique, in case it is in no factor.
            yield Table((position,), np.zeros((size, 1), graph.values.dtype))
        else:
            allowed = (codes[None] == MISSING) | (codes[None] == np.arange(size)[:, None])
            yield Table((position,), xp.where(allowed, 0.0, -cost).astype(graph.values.dtype))


def row_tables(graph: FactorGraph, plan: Plan, codes: Int[AnyArray, "rows variables"]) -> list[Table]:
    """Tables that sum to the energy of the plan's variables, given the observed cells of each row."""
    return [*conditioned(graph, plan, codes.T), *evidence(graph, plan, codes.T)]


def possible_draws(
    graph: FactorGraph,
    codes: Int[np.ndarray, "rows variables"],
    base: Sequence[Float[np.ndarray, "levels rows"]],
    rows: Int[np.ndarray, " draws"],
    rng: np.random.Generator,
) -> tuple[Int[np.ndarray, "variables draws"], Float[np.ndarray, " draws"]]:
    """Starting states for Markov chains, which keep the observed cells and avoid the impossible ones.

    Each entry of `rows` indexes `codes`, and gets one draw of that row's missing cells. `base` has the logits
    of each variable, which are independent but for the impossible cells. The graph's finite log-potentials
    play no part. Returns the states, and the log of the normalising constant behind each draw.
    """
    plan = planning.plan(graph.support)
    if plan is None:
        raise ValueError(
            "The impossible cells link too many columns for a possible state to be drawn. "
            "Declare fewer of them, or merge columns that exclude each other into one."
        )
    tables = [Table((position,), base[variable]) for position, variable in enumerate(plan.order)]
    eliminated = eliminate([*row_tables(graph.support, plan, codes), *tables], plan, keep_cliques=True)
    states = np.empty((len(base), len(rows)), np.int32)
    states[list(plan.order)] = eliminated.states(rows, rng.random(states.shape))
    return states, take(eliminated.result, rows)


def _tally_tables(
    graph: FactorGraph, plan: Plan, columns: Int[AnyArray, "variables rows"]
) -> Iterator[Table]:
    """The graph's tally, if it has one, as a table over the free variables that it counts.

    A tally is a factor that depends only on how many variables are *on*, that is, at their `tally.levels`.
    """
    if (tally := graph.tally) and (scope := np.flatnonzero(np.isin(plan.order, tally.counted)).tolist()):
        free = [plan.order[position] for position in scope]
        on = (np.arange(graph.sizes[variable]) == tally.levels[variable] for variable in free)
        fixed = np.setdiff1d(tally.counted, free)
        # How many are on: of the fixed variables in each row, and of the free ones in each of their states.
        fixed_on = (
            (columns[fixed] == tally.levels[fixed, None]).sum(axis=0) if len(fixed) else np.zeros(1, int)
        )
        free_on = reduce(np.add.outer, on, np.zeros((), np.int16))[..., None]
        total_on = free_on + fixed_on.reshape(*[1] * len(free), -1)
        yield Table(tuple(scope), take(graph.values, tally.start + total_on))


def _basis_tables(
    graph: FactorGraph, plan: Plan, columns: Int[AnyArray, "variables rows"]
) -> Iterator[Table]:
    """The terms that the graph stores as weights of basis functions, as tables over their free variables."""
    if graph.basis_terms:
        for scope, table in graph.basis_terms.tables(plan.order, columns):
            positions = [plan.order.index(variable) for variable in scope]
            yield Table(tuple(sorted(positions)), table.transpose(*np.argsort(positions).tolist(), -1))


def _add_two(left: Table, right: Table) -> Table:
    if left.scope == right.scope:
        return Table(left.scope, left.values + right.values)
    scope = tuple(sorted({*left.scope, *right.scope}))

    def broadcast(table: Table) -> AnyArray:
        lengths = dict(zip(table.scope, table.values.shape, strict=False))
        return table.values.reshape(*[lengths.get(variable, 1) for variable in scope], -1)

    return Table(scope, broadcast(left) + broadcast(right))


@lru_cache(maxsize=256)
def _all_states(shape: tuple[int, ...]) -> Int[np.ndarray, "axes cells"]:
    """The level on each axis for every cell of a table of this shape, the last axis varying fastest."""
    return np.indices(shape, np.int16).reshape(len(shape), -1)
