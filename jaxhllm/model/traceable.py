"""A model's queries on integer codes, as pure functions for the caller's `jit`, `vmap` and `grad`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxhllm._util.arrays import AnyArray, namespace
from jaxhllm.data.variables import MISSING, Variables
from jaxhllm.factors.tensors import Factors, constraints, potentials
from jaxhllm.inference.elimination import Elimination, Table, eliminate, log_sum, maximum, row_tables
from jaxhllm.inference.gibbs import Chains, schedule, sweep, sweep_in_turn
from jaxhllm.inference.graph import FactorGraph, as_bits
from jaxhllm.inference.joint import merged
from jaxhllm.inference.planning import MAX_CELLS, Plan, plan
from jaxhllm.losses.kernels import pseudo_log_likelihood
from jaxhllm.model.nodes import columns_of
from jaxhllm.model.queries import Columns, check_draws, kept_positions

# One code for each variable, and -1 where it is unknown.
Evidence = Int[AnyArray, " variables"] | None
# A state for each Gibbs chain.
Starts = Int[AnyArray, "count variables"] | None


@dataclass(frozen=True, eq=False)
class Traceable:
    """A model's queries on integer codes, in the dtype of its weights. Get them as `model.traceable`.

    A level's code is its place in `model.levels`. All queries are exact, except `sample` with `sweeps`.
    Compiled code cannot raise, so a code that is out of range or evidence that is impossible gives NaN, or
    states of -1. Evidence in a NumPy array is known while tracing, and makes a wide model narrower; traced
    evidence does so only under `observing`.

    >>> import jaxhllm as hllm
    >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
    >>> shares = jax.jit(lambda model: model.traceable.marginal("vote"))(model)
    >>> bool(np.allclose(shares, model.marginal("vote"), atol=1e-5))
    True
    >>> jax.jit(lambda key: model.traceable.sample(key, 5))(jax.random.key(0)).shape
    (5, 2)
    """

    variables: Variables
    factors: Sequence[Factors]
    observed: Bool[np.ndarray, " variables"] | None = None

    def observing(self, columns: Columns | Bool[np.ndarray, " columns"]) -> Self:
        """The same queries where these columns, and no others, are given. Their codes may then be traced.

        Only the other columns need be eliminated, so this serves models that are too wide as a whole.

        Args:
            columns: Names, or a NumPy array with a boolean for each column.

        Returns:
            Queries that ignore the codes of all other columns, and give NaN for a -1 in these.
        """
        visible, observed = columns_of(self.variables), np.zeros(len(self.variables), bool)
        if isinstance(columns, np.ndarray | jax.Array) and columns.dtype.kind == "b":
            if isinstance(columns, Tracer) or np.shape(columns) != (len(visible),):
                raise ValueError(f"A mask needs {len(visible)} booleans that are known while tracing.")
            observed[: len(visible)] = columns
        else:
            observed[list(kept_positions(visible, columns))] = True
        return replace(self, observed=observed)

    def energy(self, codes: Int[AnyArray, "*rows variables"]) -> Float[Array, "*rows"]:
        """The log-probability of complete rows, up to a constant. It works at any size.

        Args:
            codes: Rows of codes from `model.encode`, with any leading axes.

        Returns:
            A number for each row.
        """
        return self._per_row(self._graph.energy, codes)

    def log_partition(self) -> Float[Array, ""]:
        """The log of the constant that makes the probabilities sum to one."""
        whole = replace(self, observed=None)
        return whole._log_weights(whole._evidence(None))[0]

    def log_prob(
        self, codes: Int[AnyArray, "*rows variables"], *, incomplete: bool = False
    ) -> Float[Array, "*rows"]:
        """The log-probability of rows, in nats.

        Args:
            codes: Rows of codes from `model.encode`, with any leading axes.
            incomplete: Whether to sum over cells of -1, at the cost of one elimination for each row.

        Returns:
            A number for each row.
        """
        weights = (
            self._observed_weights(codes) if incomplete or self.observed is not None else self.energy(codes)
        )
        return weights - self.log_partition()

    def conditional_log_prob(self, codes: Int[AnyArray, "*rows variables"]) -> Float[Array, "*rows"]:
        """The log-probability of the columns that are not observed, given those that are. It needs `observing`.

        Args:
            codes: Complete rows of codes from `model.encode`, with any leading axes.

        Returns:
            A number for each row.
        """
        if self.observed is None:
            raise ValueError("Say which columns are given first: traceable.observing(columns).")
        return self.energy(codes) - self._observed_weights(codes)

    def pseudo_log_prob(self, codes: Int[AnyArray, "*rows variables"]) -> Float[Array, "*rows"]:
        """The sum over columns of `log p(column given all others)`. It works at any size.

        Args:
            codes: Rows of codes from `model.encode`, with any leading axes.

        Returns:
            A number for each row.
        """
        return self._per_row(
            lambda rows: pseudo_log_likelihood(self.factors, rows, self.variables.sizes), codes
        )

    def marginal(self, columns: Columns, given: Evidence = None) -> Float[Array, " *levels"]:
        """The joint distribution of some columns.

        Args:
            columns: A name or a list of names.
            given: One code for each column, and -1 where it is unknown.

        Returns:
            Probabilities, with an axis for each column in the order asked.
        """
        keep, codes = kept_positions(self.variables, columns), self._evidence(given)
        logs = self._eliminate(self._merged, codes, keep)[1].result[..., 0]
        return jnp.where(self._possible(codes, logs), jax.nn.softmax(logs, axis=None), jnp.nan)

    def marginals(self, given: Evidence = None) -> Float[Array, "variables levels"]:
        """Every variable's distribution, for about the cost of one.

        Args:
            given: One code for each column, and -1 where it is unknown.

        Returns:
            A row for each variable, padded with zeros.
        """
        codes, sizes = self._evidence(given), self.variables.sizes
        graph = self._merged
        found = _plan(graph, self._unknown(codes))
        tables = row_tables(graph, found, codes)

        def log_weight(fields: Array) -> Array:
            unary = [
                Table((place,), fields[variable, : sizes[variable], None])
                for place, variable in enumerate(found.order)
            ]
            return eliminate([*tables, *unary], found).result[0]

        total, shares = jax.value_and_grad(log_weight)(
            jnp.zeros((len(sizes), max(sizes)), graph.values.dtype)
        )
        shares = jnp.where(codes.T == MISSING, shares, np.arange(max(sizes))[None] == codes.T)
        return jnp.where(self._possible(codes, total), shares, jnp.nan)

    def entropy(self, given: Evidence = None) -> Float[Array, ""]:
        """The joint entropy of the columns that are not given.

        Args:
            given: One code for each column, and -1 where it is unknown.

        Returns:
            A scalar, in nats.
        """
        codes = self._evidence(given)
        eliminated = self._eliminate(self._merged, codes, keep_cliques=True)[1]
        return jnp.where(self._possible(codes, eliminated.result), eliminated.entropy()[0], jnp.nan)

    def most_probable(self, given: Evidence = None) -> Int[Array, " variables"]:
        """The joint mode.

        Args:
            given: One code for each column, and -1 where it is unknown.

        Returns:
            A code for each column.
        """
        return self._states(self._merged, self._evidence(given), None, 1)[0]

    def sample(
        self,
        key: PRNGKeyArray,
        count: int,
        given: Evidence = None,
        *,
        sweeps: int | None = None,
        start: Starts = None,
    ) -> Int[Array, "count variables"]:
        """Draw rows.

        Args:
            key: A JAX random key.
            count: How many rows. It must be known while tracing.
            given: One code for each column, and -1 where it is unknown.
            sweeps: If given, the rows are the ends of Gibbs chains of this length, the first half of which
                is annealing. That works at any size. By default the draws are exact.
            start: The states from which the chains go on, with no annealing, as in persistent contrastive
                divergence. Cells that are given replace theirs, and cells of -1 start at random.

        Returns:
            A row of codes for each draw.
        """
        check_draws(count, len(self.variables))
        graph, codes = self._graph, self._evidence(given)
        if sweeps is None:
            if start is not None:
                raise ValueError("start is where Gibbs chains begin. Pass sweeps too.")
            return self._states(self._merged, codes, key, count)
        first_key, key = jax.random.split(key)
        dtype, colours = graph.values.dtype, schedule(graph)
        states = self._first_states(codes, first_key, count, start).T
        values, free = jax.lax.stop_gradient(graph.values), (codes.T == MISSING) & (states >= 0)
        base, zeros = jnp.zeros((sum(graph.sizes), 1), dtype), jnp.zeros(count, dtype)

        def advance(step: Array, chains: Chains) -> Chains:
            uniforms = jax.random.uniform(jax.random.fold_in(key, step), states.shape, dtype)
            power = jnp.minimum(1, 2 * (step + 1) / (sweeps if start is None else 1)).astype(dtype)
            if graph.basis_terms:
                return chains._replace(
                    states=sweep_in_turn(graph, jnp.asarray(chains.states), free, power, uniforms)
                )
            return sweep(colours, values, chains, free, base, power, uniforms)

        return jax.lax.fori_loop(0, sweeps, advance, Chains(states, zeros, zeros)).states.T

    def _first_states(self, codes: AnyArray, key: PRNGKeyArray, count: int, start: Starts) -> Array:
        """Possible states that agree with the evidence, or states of -1 if there are none."""
        sizes, dtype = np.array([self.variables.sizes], np.int32), self._graph.values.dtype
        if cells := constraints(self.factors):
            support = FactorGraph.of(cells, self.variables.sizes)
            states = self._states(
                replace(support, values=jnp.asarray(support.values, dtype)), codes, key, count
            )
        else:
            drawn = jax.random.randint(key, (count, sizes.size), 0, sizes, jnp.int32)
            states = jnp.where(
                self._possible(codes, np.zeros(1)), jnp.where(codes < 0, drawn, codes), MISSING
            )
        if start is None:
            return states
        if np.shape(start)[:-1] != (count,):
            raise ValueError(f"start has shape {np.shape(start)}. Give a row for each of the {count} chains.")
        start = self._as_rows(start)
        states = jnp.where((codes == MISSING) & (start != MISSING) & (states >= 0), start, states)
        return jnp.where(self._in_range(start, MISSING)[:, None], states, MISSING)

    # Not cached: a tracer would leak from one of the caller's traces into the next.
    @property
    def _graph(self) -> FactorGraph:
        graph = FactorGraph.of(self.factors, self.variables.sizes)
        dtype = jax.dtypes.canonicalize_dtype(
            jnp.result_type(float, *jax.tree.leaves(potentials(self.factors)))
        )
        return replace(graph, values=jnp.asarray(graph.values, dtype))

    @property
    def _merged(self) -> FactorGraph:
        return merged(self._graph)

    def _unknown(self, codes: Int[AnyArray, "rows variables"]) -> Bool[np.ndarray, " variables"]:
        """The variables that may be missing, as far as is known while tracing."""
        if isinstance(codes, np.ndarray):
            return (codes == MISSING).any(axis=0)
        return np.ones(len(self.variables), bool) if self.observed is None else ~self.observed

    def _masked(self, rows: Int[AnyArray, "rows variables"]) -> Int[AnyArray, "rows variables"]:
        """Without the codes that are not observed. A gap among the others is put out of range."""
        if self.observed is None:
            return rows
        xp = namespace(rows)
        return xp.where(self.observed[None], xp.where(rows == MISSING, MISSING - 1, rows), MISSING)

    def _eliminate(
        self,
        graph: FactorGraph,
        codes: Int[AnyArray, "rows variables"],
        keep: Sequence[int] = (),
        **options: Any,
    ) -> tuple[Plan, Elimination]:
        found = _plan(graph, self._unknown(codes), keep)
        return found, eliminate(row_tables(graph, found, codes), found, **options)

    def _observed_weights(self, codes: Int[AnyArray, "*rows variables"]) -> Float[Array, "*rows"]:
        rows = self._masked(self._as_rows(codes))
        return jnp.where(self._in_range(rows, MISSING), self._log_weights(rows), jnp.nan).reshape(
            codes.shape[:-1]
        )

    def _log_weights(self, codes: Int[AnyArray, "rows variables"]) -> Float[Array, " rows"]:
        graph = self._merged
        found, eliminated = self._eliminate(graph, codes)
        return eliminated.result + graph.energy(_outside(found, codes))

    def _states(self, graph: FactorGraph, codes: AnyArray, key: PRNGKeyArray | None, count: int) -> Array:
        found, eliminated = self._eliminate(
            graph, codes, reduction=maximum if key is None else log_sum, keep_cliques=True
        )
        uniforms = (
            None if key is None else jax.random.uniform(key, (len(found.order), count), graph.values.dtype)
        )
        states = jnp.repeat(jnp.asarray(codes.T, jnp.int32), count, axis=1)
        drawn = eliminated.states(np.zeros(count, np.int32), uniforms).astype(jnp.int32)
        return jnp.where(
            self._possible(codes, eliminated.result), states.at[np.array(found.order)].set(drawn).T, MISSING
        )

    def _possible(self, codes: Int[AnyArray, "1 variables"], logs: AnyArray) -> Array:
        """Whether the evidence is in range and has a positive probability."""
        return self._in_range(codes, MISSING)[0] & (logs.max() + self._graph.energy(codes)[0] > -jnp.inf)

    def _in_range(self, codes: Int[AnyArray, "rows variables"], lowest: int) -> Any:
        return ((codes >= lowest) & (codes < np.array([self.variables.sizes]))).all(axis=1)

    def _per_row(self, score: Any, codes: Int[AnyArray, "*rows variables"]) -> Array:
        """`score` of each row, or NaN where a code is missing or past its column's last level."""
        rows = self._as_rows(codes)
        return jnp.where(self._in_range(rows, 0), score(rows), jnp.nan).reshape(codes.shape[:-1])

    def _evidence(self, given: Evidence) -> Int[AnyArray, "1 variables"]:
        if given is None:
            if self.observed is not None and self.observed.any():
                raise ValueError("Some columns are observed, so pass their codes as given.")
            return np.full((1, len(self.variables)), MISSING, np.int32)
        if np.ndim(given) != 1:
            raise ValueError("given must be an array with one code for each column. Use vmap for several.")
        return self._masked(self._as_rows(given))

    def _as_rows(self, codes: Int[AnyArray, "*rows variables"]) -> Int[AnyArray, "rows variables"]:
        columns = len(columns_of(self.variables))
        if np.shape(codes)[-1:] != (columns,) or not jnp.issubdtype(
            getattr(codes, "dtype", float), jnp.integer
        ):
            raise ValueError(
                f"Expected an integer array with {columns} codes on its last axis, but got a "
                f"{type(codes).__name__} of shape {np.shape(codes)}. Make one with model.encode(rows)."
            )
        return codes.reshape(-1, columns).astype(np.int32)


class HiddenTraceable(Traceable):
    """Codes and states are those of the columns alone. In `marginals` the hidden variables follow them."""

    def energy(self, codes: Int[AnyArray, "*rows variables"]) -> Float[Array, "*rows"]:
        return self._per_row(self._summed, codes)

    def pseudo_log_prob(self, codes: Int[AnyArray, "*rows variables"]) -> Float[Array, "*rows"]:
        sizes = np.array(self._columns.sizes)
        places, levels = np.arange(len(self.variables)), np.arange(sizes.max())

        def score(rows: Int[AnyArray, "rows variables"]) -> Array:
            def log_total(column: Array) -> Array:
                size = jnp.asarray(sizes)[column]
                changed = jnp.where(
                    (places == column)[None, None], jnp.minimum(levels, size - 1)[:, None, None], rows[None]
                )
                logs = self._summed(changed.reshape(-1, len(places))).reshape(len(levels), -1)
                return log_sum(jnp.where((levels < size)[:, None], logs, -jnp.inf))

            return len(sizes) * self._summed(rows) - jax.lax.map(log_total, np.arange(len(sizes))).sum(axis=0)

        return self._per_row(score, codes)

    def entropy(self, given: Evidence = None) -> Float[Array, ""]:
        """It lists all states of the columns, as `most_probable` does, so both need a small model."""
        shares = self.marginal(list(self._columns.names), given)
        return -(shares * jnp.log(jnp.where(shares > 0, shares, 1.0))).sum()

    def most_probable(self, given: Evidence = None) -> Int[Array, " variables"]:
        shares = self.marginal(list(self._columns.names), given)
        state = jnp.stack(jnp.unravel_index(shares.argmax(), shares.shape))
        return jnp.where(jnp.isnan(shares).any(), MISSING, state)

    def sample(
        self,
        key: PRNGKeyArray,
        count: int,
        given: Evidence = None,
        *,
        sweeps: int | None = None,
        start: Starts = None,
    ) -> Int[Array, "count variables"]:
        return super().sample(key, count, given, sweeps=sweeps, start=start)[:, : len(self._columns)]

    @property
    def _columns(self) -> Variables:
        return columns_of(self.variables)

    def _summed(self, codes: Int[AnyArray, "rows variables"]) -> Array:
        """The energy of rows with all their columns. Only the hidden variables need be eliminated."""
        graph = self._graph
        found = _plan(graph, np.arange(len(graph.sizes)) >= len(self._columns))
        return eliminate(row_tables(graph, found, codes), found).result + graph.energy(codes)

    def _in_range(self, codes: Int[AnyArray, "rows variables"], lowest: int) -> Any:
        return Traceable(self._columns, ())._in_range(codes[:, : len(self._columns)], lowest)

    def _as_rows(self, codes: Int[AnyArray, "*rows variables"]) -> Int[AnyArray, "rows variables"]:
        rows = super()._as_rows(codes)
        widths = [(0, 0), (0, len(self.variables) - len(self._columns))]
        return namespace(rows).pad(rows, widths, constant_values=MISSING)


def _plan(graph: FactorGraph, unknown: Bool[np.ndarray, " variables"], keep: Sequence[int] = ()) -> Plan:
    # An observed variable may stay free, and one must if all are observed.
    free = as_bits([*np.flatnonzero(unknown).tolist(), *keep]) or 1
    found = plan(graph, free, keep)
    if found is None:
        raise ValueError(
            f"An exact answer needs tables of more than {MAX_CELLS:,} cells, because the columns are "
            "too densely linked. Use observing(columns), pseudo_log_prob or sample(..., sweeps=200), or "
            "the model's own methods outside jit."
        )
    return found


def _outside(found: Plan, codes: Int[AnyArray, "rows variables"]) -> Array:
    """The codes without the eliminated variables, whose factors the elimination has already counted."""
    return jnp.asarray(codes).at[:, np.array(found.order)].set(MISSING)
