"""A fixed problem and its pure solve: the part of the learner that runs under jit, vmap and grad."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, ScalarLike

from jaxhllm.arrays import AnyArray, namespace, sum_by
from jaxhllm.data.table import CountsLike, TableLike, read_table
from jaxhllm.factors.layout import Layout
from jaxhllm.factors.terms import all_terms, closure
from jaxhllm.hierarchical.conditioning import block_scales, main_scales
from jaxhllm.hierarchical.design import Design, merged_rows
from jaxhllm.hierarchical.limits import check_all_terms, check_terms
from jaxhllm.hierarchical.objective import Objective
from jaxhllm.hierarchical.options import Options, SolverName, check_choice, check_number
from jaxhllm.hierarchical.precision import default_tolerance, loss_dtype
from jaxhllm.losses.interface import Room
from jaxhllm.losses.rows import Rows
from jaxhllm.penalties.group_norm import GroupNorm
from jaxhllm.solvers.accelerated import Accelerated
from jaxhllm.solvers.interface import Solver
from jaxhllm.solvers.loop import minimize
from jaxhllm.solvers.quasi_newton import QuasiNewton
from jaxhllm.solvers.spg import SpectralProjectedGradient

SOLVERS: dict[str, Solver] = {
    "auto": QuasiNewton(),
    "quasi_newton": QuasiNewton(),
    "accelerated": Accelerated(),
    "spg": SpectralProjectedGradient(),
}
# A group is set to zero when that changes the optimality measure by this share of the tolerance.
_RESOLUTION = 1e-2


class Problem(eqx.Module):
    """Rows and a fixed list of candidate terms, as a pytree.

    The candidates are all terms up to `max_order`, or the given `terms` with their sub-terms. The other
    keywords are those of `fit`.

    >>> problem = Problem([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 1]], max_order=2)
    >>> problem.terms
    [(0, 1), (0, 2), (1, 2)]
    """

    objective: Objective
    rows: Rows
    row_places: Int[AnyArray, " table_rows"]
    design: Design = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)

    def __init__(
        self,
        table: TableLike,
        *,
        terms: Iterable[Sequence[Hashable]] | None = None,
        counts: CountsLike = None,
        **options: Any,
    ) -> None:
        design = Design.of(read_table(table, counts), Options(**options))
        if terms is None:
            check_all_terms(design)
            candidates = all_terms(len(design.columns), design.max_order)
        else:
            candidates = [design.find(term) for term in terms]
            check_terms(design, candidates)
        layout = design.layout(
            sorted(closure(candidates), key=lambda term: (len(term), design.in_table(term)))
        )
        self._build(design, layout, lambda _, length: max(length, 1))

    @classmethod
    def padded(cls, design: Design, layout: Layout, room: Room) -> "Problem":
        """The problem over a working set, padded so that it shares its compiled solve with others."""
        problem = object.__new__(cls)
        problem._build(design, layout, room)
        return problem

    def _build(self, design: Design, layout: Layout, room: Room) -> None:
        objective = Objective.of(design, layout, room)
        fields = {"objective": objective, "rows": design.rows, "row_places": design.row_places}
        for name, value in (fields | {"design": design, "layout": layout}).items():
            object.__setattr__(self, name, value)

    @property
    def terms(self) -> list[tuple[Hashable, ...]]:
        """The candidates, in the order that `term_weights`, `mask` and `term_norms` follow."""
        return [self.design.variables.named(self.design.in_table(term)) for term in self.layout.terms]

    def with_data(self, table: TableLike, counts: CountsLike = None) -> "Problem":
        """The same terms and params on other rows, which are encoded on the host."""
        dataset = read_table(table, counts, self.design.variables)
        return self._with_rows(*merged_rows(dataset, self.design.columns, None))

    def with_weights(self, weights: Float[AnyArray, " table_rows"]) -> "Problem":
        """The same rows with new counts, one for each row of the table. This can be traced."""
        if jnp.shape(weights) != self.row_places.shape:
            raise ValueError(
                f"weights has shape {jnp.shape(weights)}. Give one for each of the {len(self.row_places)} rows."
            )
        counts = sum_by(self.row_places, jnp.asarray(weights, float), len(self.rows.counts))
        return self._with_rows(Rows(self.rows.codes, counts), self.row_places)

    def _with_rows(self, rows: Rows, places: AnyArray) -> "Problem":
        rows = replace(rows, pseudo_count=np.array(self.design.pseudo_count))
        return eqx.tree_at(lambda problem: (problem.rows, problem.row_places), self, (rows, places))

    def mean_loss(self, params: Float[AnyArray, " params"]) -> Float[Array, ""]:
        """The loss on these rows, in nats per observation, with no penalty and no pseudo-count."""
        return mean_loss(self.objective, replace(self.rows, pseudo_count=None), params)

    def term_norms(self, params: Float[AnyArray, " params"]) -> Float[Array, " terms"]:
        """The norm of each candidate's weights."""
        return self.objective.block_norms(params)[: len(self.layout.terms)]


class Solution(eqx.Module):
    """The result of `solve`."""

    params: Float[Array, " params"]
    objective: Float[Array, ""]
    optimality: Float[Array, ""]
    """The length of a subgradient, in units where the loss has a curvature near one. Zero at the optimum."""
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


def solve(
    problem: Problem,
    lam: ScalarLike,
    *,
    start: Float[AnyArray, " params"] | None = None,
    term_weights: Float[AnyArray, " terms"] | None = None,
    mask: Bool[AnyArray, " terms"] | None = None,
    solver: SolverName | None = None,
    tolerance: ScalarLike | None = None,
    max_steps: int | None = None,
) -> Solution:
    """Minimise the objective over the problem's candidate terms. Pure, and compiled once for each shape.

    `term_weights` multiply each term's share of the penalty. Terms where `mask` is false are held at zero,
    and so are their super-terms under the hierarchical penalty. `start` is the params of an earlier
    solution. The other keywords replace the problem's own options.

    >>> problem = Problem([[0, 0], [1, 1], [1, 1], [0, 0], [0, 1]])
    >>> solution = solve(problem, 0.05)
    >>> bool(solution.converged), round(float(solution.objective), 3)
    (True, 1.187)
    """
    options, objective = problem.design.options, problem.objective
    check_choice("solver", solver := solver or options.solver, SolverName)
    if not isinstance(lam, jax.core.Tracer):
        lam = check_number("lam", lam)
    dtype = jax.dtypes.canonicalize_dtype(objective.curvatures.dtype)
    tolerance = default_tolerance(problem.design, lam, dtype) if tolerance is None else tolerance
    terms = len(objective.order_weights)
    return _solve(
        objective,
        problem.rows,
        _as_array(lam, dtype),
        _as_array(objective.independence() if start is None else start, dtype),
        _per_term("term_weights", term_weights, len(problem.layout.terms), terms, dtype),
        _per_term("mask", mask, len(problem.layout.terms), terms, np.dtype(bool)),
        _as_array(tolerance, dtype),
        np.int32(max_steps or options.max_steps),
        solver=SOLVERS[solver],
        loss_dtype=loss_dtype(problem.design, dtype, tolerance),
    )


@jax.jit
def mean_loss(objective: Objective, rows: Rows, params: Float[AnyArray, " params"]) -> Float[Array, ""]:
    return objective.loss_on(rows)(jnp.asarray(params))[0]


@partial(jax.jit, static_argnames=("solver", "loss_dtype"))
def _solve(
    objective: Objective,
    rows: Rows,
    lam: Array,
    start: Array,
    term_weights: Array,
    mask: Array,
    tolerance: Array,
    max_steps: Array,
    *,
    solver: Solver,
    loss_dtype: np.dtype,
) -> Solution:
    groups = objective.groups
    strengths = lam * objective.order_weights * term_weights
    ridge = objective.spread(strengths, 0.0) if objective.ridge else 0.0
    # The solver works on `params / scales`. A scale of zero holds a weight at zero.
    term_scales = block_scales(objective.curvatures, objective.orders, strengths, ridge=objective.ridge)
    allowed = ~groups.covered(~mask, groups.count)
    scales = objective.spread(term_scales * allowed, main_scales(objective.main_frequencies))
    loss = objective.loss_on(rows, loss_dtype)

    def smooth(x: Array) -> tuple[Array, Array]:
        params = x * scales
        value, gradient = loss(params)
        if objective.ridge:
            value, gradient = (
                value + jnp.sum(ridge * params**2).astype(value.dtype),
                gradient + 2 * ridge * params,
            )
        return value, gradient * scales

    radii = jnp.zeros_like(strengths) if objective.ridge else strengths
    penalty = GroupNorm(
        objective.block, groups.scaled(term_scales), radii, _RESOLUTION * tolerance, groups.count
    )
    first = jnp.where(scales > 0, start / scales, 0.0)
    found = minimize(smooth, penalty, first, solver=solver, tolerance=tolerance, max_steps=max_steps)
    return Solution(found.x * scales, found.objective, found.optimality, found.converged, found.steps)


def _as_array(value: Any, dtype: np.dtype) -> AnyArray:
    """Host values stay NumPy arrays, because each eager JAX operation would be compiled."""
    return value.astype(dtype) if isinstance(value, jax.Array) else np.asarray(value, dtype)


def _per_term(name: str, values: AnyArray | None, terms: int, padded: int, dtype: np.dtype) -> AnyArray:
    if values is None:
        return np.ones(padded, dtype)
    if np.shape(values) != (terms,):
        raise ValueError(
            f"{name} has shape {np.shape(values)}. Give one value for each of the {terms} terms."
        )
    values = _as_array(values, dtype)
    return namespace(values).pad(values, (0, padded - terms), constant_values=1)
