"""A fixed problem and its pure solve: the part of the learner that runs under jit, vmap and grad."""

from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int, ScalarLike

from jaxhllm._util.arrays import NOWHERE, AnyArray, as_array, namespace, sum_by, take
from jaxhllm._util.checks import check_number
from jaxhllm._util.compiling import jit
from jaxhllm.data.frames import as_frame
from jaxhllm.data.table import CountsLike, TableLike, read_table, with_features
from jaxhllm.factors.layout import Layout
from jaxhllm.factors.terms import all_terms, closure
from jaxhllm.hierarchical.conditional import ConditionalObjective
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.devices import padded_rows
from jaxhllm.hierarchical.factors import to_conditional, to_factors
from jaxhllm.hierarchical.imputer import Imputer
from jaxhllm.hierarchical.keywords import FitKeywords, lists_keywords
from jaxhllm.hierarchical.limits import check_all_terms, check_terms
from jaxhllm.hierarchical.objective import Objective, Strengths
from jaxhllm.hierarchical.optimum import Settings, Solution, find_optimum, nan_if_negative
from jaxhllm.hierarchical.options import Options
from jaxhllm.hierarchical.precision import solve_tolerance
from jaxhllm.hierarchical.preconditioner import first_preconditioner, preconditioner_at
from jaxhllm.hierarchical.shapes import Structure, length_by_shape, padded_by_shape
from jaxhllm.hierarchical.training_data import PSEUDO_COUNT, encode_rows
from jaxhllm.losses.fields import FieldKernel
from jaxhllm.losses.interface import Padding, no_padding
from jaxhllm.losses.rows import Rows
from jaxhllm.model.model import Model
from jaxhllm.model.report import NO_FIT
from jaxhllm.solvers.catalog import SolverName, check_solver
from jaxhllm.solvers.interface import Solver
from jaxhllm.solvers.preconditioner import Preconditioner

# Missing cells are drawn from a fit to this tolerance, and those of new rows with this many runs of their chains.
_IMPUTING_TOLERANCE, _NEW_ROWS_ROUNDS = 1e-3, 3


class Problem(eqx.Module):
    """Rows and a fixed list of candidate terms, as a pytree.

    Args:
        table: The rows, in any form that `fit` takes.
        terms: The candidates, as tuples of column names. Their sub-terms are added. By default they are all
            terms up to `max_order`.
        counts: A column's name, or one number for each row.
        features: Numbers for each row. The table's columns are then labels, whose main effects are linear in them.
        feature_terms: Whether the terms too are linear in the features.
        feature_ridge: The ridge on the main effects' slopes.
        **options: The loss, the penalty and the other keywords of docs/reference/fitting.md.

    >>> problem = Problem([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 1]], max_order=2)
    >>> problem.terms
    [(0, 1), (0, 2), (1, 2)]
    """

    objective: Objective
    rows: Rows
    row_places: Int[AnyArray, " table_rows"]
    copies: Int[AnyArray, " completed"] | None
    """Where missing cells are imputed, the distinct row that each of the rows completes."""
    feature_ridge: Float[AnyArray, ""]
    preconditioner: Preconditioner | None
    structure: Structure = eqx.field(static=True)

    # `jax.jit` hashes a bound method together with its object, and arrays have no hash.
    __hash__ = object.__hash__

    @lists_keywords
    def __init__(
        self,
        table: TableLike,
        *,
        terms: Iterable[Sequence[Hashable]] | None = None,
        counts: CountsLike = None,
        features: Float[AnyArray, "rows covariates"] | None = None,
        feature_terms: bool = False,
        feature_ridge: float = 0.01,
        **options: Unpack[FitKeywords],
    ) -> None:
        if Options.of(options).dtype != "auto":
            raise ValueError("A Problem follows JAX's own setting, and takes no dtype=. Use jax.enable_x64.")
        dataset = Options.of(options).read_rows(table, counts)
        dataset = dataset if features is None else with_features(dataset, features)
        design = Design.of(dataset, feature_terms=feature_terms, by_shape=True, **options)
        design = padded_by_shape(design)
        if terms is None:
            check_all_terms(design)
            candidates = all_terms(len(design.encoding.columns), design.max_order)
        else:
            candidates = [design.encoding.find(term) for term in terms]
            check_terms(design, candidates)
        allowed = filter(design.constraints.allows, closure([*candidates, *design.constraints.forced]))
        layout = design.layout(sorted(allowed, key=lambda term: (len(term), design.encoding.in_table(term))))
        rows = padded_rows(design.data.rows, design.data.padded_length)
        if rows.mesh is not None:
            (rows,) = design.data.devices.placed(rows, [np.asarray(rows.counts)])
        self._build(design, layout, no_padding, rows, check_number("feature_ridge", feature_ridge))
        if design.imputes:
            for name, value in self._completed(design.data.rows, fitted=False).items():
                object.__setattr__(self, name, value)

    @classmethod
    def padded(cls, design: Design, layout: Layout, padding: Padding) -> Problem:
        """The problem over a working set, padded so that it shares its compiled solve with others."""
        problem = object.__new__(cls)
        problem._build(design, layout, padding, design.data.rows, 0.0)
        # Each member of a batch asks the kernel for its gradients, so its index tables go to the device only once.
        objective = problem.objective
        kernel = objective.kernel if design.data.devices.mesh else jax.device_put(objective.kernel)
        objective = replace(objective, kernel=kernel)
        return problem._with(objective=objective, preconditioner=first_preconditioner(design, objective))

    def _build(
        self, design: Design, layout: Layout, padding: Padding, rows: Rows, feature_ridge: float
    ) -> None:
        kind = Objective if design.encoding.covariates is None else ConditionalObjective
        fields = {
            "objective": kind.of(design, layout, padding),
            "rows": rows,
            "row_places": np.where(design.data.usable, design.data.places, NOWHERE),
            "copies": None,
            "preconditioner": None,
            "feature_ridge": np.array(feature_ridge),
        }
        for name, value in (fields | {"structure": Structure(design, layout)}).items():
            object.__setattr__(self, name, value)

    def _completed(self, rows: Rows, *, fitted: bool) -> dict[str, Any]:
        """The fields for rows whose missing cells are drawn several times, once and for all, as by `fit`.

        They come from a fit of the candidates: to this problem's own rows if `fitted`, and otherwise to these by
        Gibbs EM, with rounds to spare for higher terms. Its lam is the noise of the gradient,
        or less where the rows outnumber the params.
        """
        imputer = Imputer.of(replace(self.design, data=replace(self.design.data, rows=rows)))
        kernel, params = FieldKernel.of(self.design.loss, self.layout, no_padding), None
        imputer, (rows,) = imputer.first_draws([rows])
        with jax.ensure_compile_time_eval():
            for _ in range(_NEW_ROWS_ROUNDS if fitted else 2 * imputer.rounds):
                problem = self if fitted else self.with_rows(rows)
                count = max(float(np.sum(problem.rows.counts)), len(self.row_places))
                lam = (min(self.layout.size / count, 1) / count) ** 0.5
                params = np.asarray(solve(problem, lam, start=params, tolerance=_IMPUTING_TOLERANCE).params)
                imputer, (draw,) = imputer.redraw([(kernel, self.objective.coefficients(params), rows)])
                rows = draw.rows
        return {"rows": rows, "copies": imputer.source}

    @property
    def design(self) -> Design:
        return self.structure.design

    @property
    def layout(self) -> Layout:
        return self.structure.layout

    @property
    def terms(self) -> list[tuple[Hashable, ...]]:
        """The candidates, in the order that `term_weights`, `mask` and `term_norms` follow."""
        encoding = self.design.encoding
        return [encoding.variables.named(encoding.in_table(term)) for term in self.layout.terms]

    @property
    def orders(self) -> Int[np.ndarray, " terms"]:
        """The order of each candidate."""
        return self.layout.orders

    def initial_params(self) -> Float[Array, " params"]:
        """A start for training.

        Returns:
            The params of the model in which the columns are independent.

        >>> Problem([[0, 0], [1, 1]]).initial_params().shape
        (5,)
        """
        return jnp.asarray(self.objective.independence())

    def with_data(
        self,
        table: TableLike,
        counts: CountsLike = None,
        *,
        features: Float[AnyArray, "rows covariates"] | None = None,
    ) -> Problem:
        """The same terms on other rows, which are encoded on the host.

        Args:
            table: Rows with the same columns, and no new levels.
            counts: A column's name, or one number for each row.
            features: Those of the new rows, if the problem has features.

        Returns:
            A problem that takes the same params.

        >>> problem = Problem([[0, 0], [1, 1]])
        >>> round(float(problem.with_data([[0, 1]]).mean_loss(problem.initial_params())), 4)
        1.3863
        """
        design, encoding = self.design, self.design.encoding
        dataset = read_table(table, counts, encoding.variables, missing=design.options.missing)
        dataset = dataset if features is None else with_features(dataset, features)
        rows, places = encode_rows(dataset, encoding, design.constraints)
        rows = design.loss.prepared(encoding.basis, rows)
        (rows,) = replace(design.data, rows=rows).with_counts([np.asarray(rows.counts)])
        places = np.where(dataset.usable, places, NOWHERE)
        if rows.completions is None and rows.has_gaps:
            return self._with(row_places=places, **self._completed(rows, fitted=True))
        rows = padded_rows(rows, length_by_shape(rows, len(places), encoding.basis.sizes))
        return self._with(rows=rows, row_places=places, copies=None)

    def encode(self, table: TableLike) -> Int[np.ndarray, "rows columns"]:
        """Rows as the integer codes that `with_codes` takes.

        Args:
            table: Rows with the same columns, and no new levels.

        Returns:
            Each cell's place among its column's levels, or -1 where it is missing.

        >>> Problem([["a", "x"], ["b", "y"]]).encode([["b", "x"]]).tolist()
        [[1, 0]]
        """
        variables = self.design.encoding.variables
        return variables.encode(as_frame(table, variables))

    def with_codes(
        self,
        codes: Int[AnyArray, "rows columns"],
        weights: Float[AnyArray, " rows"] | None = None,
        *,
        features: Float[AnyArray, "rows covariates"] | None = None,
    ) -> Problem:
        """The same terms on any number of complete rows, such as a minibatch. This can be traced.

        Args:
            codes: Rows from `encode`. A traced code that is missing or out of range makes the loss NaN.
            weights: One count for each row.
            features: Those of the new rows, if the problem has features.

        Returns:
            A problem that takes the same params.

        >>> problem = Problem([[0, 0], [1, 1]])
        >>> loss = jax.jit(lambda codes: problem.with_codes(codes).mean_loss(problem.initial_params()))
        >>> round(float(loss(np.array([[0, 1]]))), 4)
        1.3863
        """
        encoding, sizes = self.design.encoding, np.array(self.design.encoding.variables.sizes)
        if np.shape(codes)[1:] != sizes.shape or getattr(codes, "dtype", np.dtype(float)).kind not in "iub":
            raise ValueError(
                f"Expected an integer array with {len(sizes)} codes in each row, but got a "
                f"{type(codes).__name__} of shape {np.shape(codes)}. Make one with problem.encode(rows)."
            )
        if (features is None) != (encoding.covariates is None):
            raise ValueError(f"These rows need {encoding.covariates or 'no'} features each.")
        codes, count = codes.astype(np.int32), len(codes)
        valid = ((codes >= 0) & (codes < sizes[None])).all()
        if isinstance(codes, np.ndarray) and not valid:
            raise ValueError(
                "A code is missing or past its column's last level. with_data takes incomplete rows."
            )
        covariates = None if features is None else np.zeros((encoding.covariates or 0, count))
        rows = Rows(codes.T[encoding.columns], np.ones(count), None, self.rows.impossible, None, covariates)
        problem = self._with(rows=rows, row_places=np.arange(count), copies=None)
        problem = problem.with_weights(
            jnp.where(valid, np.ones(count) if weights is None else weights, jnp.nan)
        )
        return problem if features is None else problem.with_features(features)

    def with_weights(self, weights: Float[AnyArray, " table_rows"]) -> Problem:
        """The same rows with new counts, for folds and resamples. This can be traced.

        Args:
            weights: One count for each row of the table.

        Returns:
            A problem that takes the same params.

        >>> problem = Problem([[0, 0], [1, 1], [1, 1]])
        >>> round(float(problem.with_weights(np.array([1, 0, 0])).mean_loss(problem.initial_params())), 4)
        2.1972
        """
        if jnp.shape(weights) != self.row_places.shape:
            raise ValueError(
                f"weights has shape {jnp.shape(weights)}. Give one for each of the {len(self.row_places)} rows."
            )
        weights = jnp.asarray(weights, float)
        counts = sum_by(self.row_places, weights, len(self.rows.counts))
        if self.copies is not None:
            repeats = sum_by(self.copies, jnp.ones_like(counts), len(counts))
            counts = take(counts, self.copies) / take(repeats, self.copies)
        smallest = jax.lax.stop_gradient(jnp.min(weights, where=weights > 0, initial=1))
        return self.with_rows(replace(self.rows, counts=counts, pseudo_count=PSEUDO_COUNT * smallest))

    def with_features(self, features: Float[AnyArray, "rows covariates"]) -> Problem:
        """The same rows with new features, such as a network's output. This can be traced.

        Args:
            features: Of the shape that the problem was made with.

        Returns:
            A problem that takes the same params.

        >>> Problem([[0, 0], [1, 1]], features=np.zeros((2, 3))).with_features(np.ones((2, 3))).terms
        [(0, 1)]
        """
        shape = (len(self.row_places), 0 if self.rows.covariates is None else len(self.rows.covariates))
        if jnp.shape(features) != shape or not shape[1]:
            raise ValueError(
                f"features has shape {jnp.shape(features)}, but the problem was made with {shape}."
            )
        padding = ((0, 0), (0, len(self.rows.counts) - shape[0]))
        return self.with_rows(replace(self.rows, covariates=jnp.pad(jnp.asarray(features, float).T, padding)))

    def with_rows(self, rows: Rows) -> Problem:
        """The same terms on rows that are already encoded."""
        return self._with(rows=rows)

    def preconditioned_at(self, params: Float[np.ndarray, " params"], lam: float) -> Problem:
        """The same problem, for a solve that goes on from these params. It must have a preconditioner."""
        assert self.preconditioner is not None
        size = len(self.preconditioner.coordinates)
        return self._with(
            preconditioner=preconditioner_at(params, lam, self.objective, self.layout, self.rows, size)
        )

    def _with(self, **fields: Any) -> Problem:
        problem = copy(self)
        for name, value in fields.items():
            object.__setattr__(problem, name, value)
        return problem

    def model(self, params: Float[AnyArray, " params"]) -> Any:
        """The model with these params. It is pure, so `jit`, `vmap` and `grad` pass through.

        Args:
            params: Those of a solution, or any others.

        Returns:
            A `Model` with a table for every candidate, zero or not, and a report that claims nothing. With
            features it is a `ConditionalModel`, which has the queries of `nn.CRF`.

        >>> problem = Problem([[0, 0], [1, 1], [1, 1], [0, 0], [0, 1]])
        >>> both = lambda lam: problem.model(solve(problem, lam).params).traceable.marginal([0, 1])[1, 1]
        >>> round(float(jax.grad(both)(0.05)), 2)
        -0.5
        """
        if np.shape(params) != self.objective.block.shape:
            raise ValueError(
                f"params has shape {np.shape(params)}, but the problem's have shape "
                f"{self.objective.block.shape}. Use jax.vmap(problem.model) for a batch."
            )
        design, layout, objective, params = self.design, self.layout, self.objective, jnp.asarray(params)
        if isinstance(objective, ConditionalObjective):
            return to_conditional(design, layout, objective, params, NO_FIT)
        return Model(design.encoding.variables, to_factors(design, layout, objective, params), NO_FIT)

    def mean_loss(self, params: Float[AnyArray, " params"]) -> Float[Array, ""]:
        """The loss on these rows, with no penalty and no pseudo-count. It can be differentiated.

        Args:
            params: Those of a solution, or `initial_params()`.

        Returns:
            The mean over observations, in nats.

        >>> problem = Problem([[0, 0], [1, 1]])
        >>> round(float(problem.mean_loss(problem.initial_params())), 4)
        1.3863
        """
        return mean_loss(self.objective, replace(self.rows, pseudo_count=None), params)

    def term_norms(self, params: Float[AnyArray, " params"]) -> Float[Array, " terms"]:
        """The size of each candidate's weights.

        Args:
            params: Those of a solution, or `initial_params()`.

        Returns:
            One norm for each of `terms`.

        >>> problem = Problem([[0, 0], [1, 1]])
        >>> problem.term_norms(problem.initial_params()).tolist()
        [0.0]
        """
        return self.objective.block_norms(params)[: len(self.layout.terms)]


def solve(
    problem: Problem,
    lam: ScalarLike,
    *,
    start: Float[AnyArray, " params"] | None = None,
    term_weights: Float[AnyArray, " terms"] | None = None,
    mask: Bool[AnyArray, " terms"] | None = None,
    feature_ridge: Any = None,
    solver: SolverName | Solver | None = None,
    tolerance: ScalarLike | None = None,
    max_steps: int | None = None,
) -> Solution:
    """Minimise the objective over the problem's candidate terms. Pure, and compiled once for each shape.

    Args:
        problem: The rows, the candidates and the options.
        lam: The strength of the penalty.
        start: The params of an earlier solution. By default the columns start independent.
        term_weights: What multiplies each term's share of the penalty, in the order of `problem.terms`.
        mask: Terms where it is false are held at zero, and under the hierarchical penalty so are their super-terms.
        feature_ridge: In place of the problem's: one number, or one for each feature.
        solver: In place of the problem's.
        tolerance: On the optimality measure, in place of the problem's.
        max_steps: In place of the problem's.

    Returns:
        The solution. It can be differentiated in `lam`, `term_weights`, `feature_ridge`, and the problem's
        weights and features. A traced negative lam or weight gives NaN.

    >>> problem = Problem([[0, 0], [1, 1], [1, 1], [0, 0], [0, 1]])
    >>> solution = solve(problem, 0.05)
    >>> bool(solution.converged), round(float(solution.objective), 3)
    (True, 1.163)
    """
    design, objective = problem.design, problem.objective
    method = check_solver(solver or design.options.solver)
    lam = lam if isinstance(lam, Tracer) else check_number("lam", lam)
    dtype = _dtype(problem)
    tolerance = solve_tolerance(design, dtype) if tolerance is None else tolerance
    strengths = (
        as_array(lam, dtype),
        _per_term("term_weights", term_weights, problem, dtype),
        as_array(problem.feature_ridge if feature_ridge is None else feature_ridge, dtype),
    )
    solution = find_optimum(
        objective,
        problem.rows,
        *strengths,
        None if mask is None else _per_term("mask", mask, problem, np.dtype(bool)),
        as_array(objective.independence() if start is None else start, dtype),
        Settings.of(
            design, tolerance, dtype, method, max_steps or design.options.max_steps, problem.preconditioner
        ),
    )
    inputs = (*strengths, problem.rows.counts)
    if namespace(*inputs) is np and all(values.min(initial=0) >= 0 for values in inputs):
        return solution
    return nan_if_negative(solution, *inputs)


def strengths_of(
    problem: Problem, lam: ScalarLike, term_weights: Float[AnyArray, " terms"] | None
) -> Strengths:
    weights = problem.objective.term_weights * _per_term(
        "term_weights", term_weights, problem, _dtype(problem)
    )
    return Strengths(jnp.asarray(lam * weights), jnp.asarray(problem.feature_ridge))


def _dtype(problem: Problem) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(problem.objective.curvatures.dtype))


@jit
def mean_loss(objective: Objective, rows: Rows, params: Float[AnyArray, " params"]) -> Float[Array, ""]:
    return objective.smooth_part(rows)(jnp.asarray(params))[0]


def _per_term(name: str, values: AnyArray | None, problem: Problem, dtype: np.dtype) -> AnyArray:
    terms, padded = len(problem.layout.terms), len(problem.objective.term_weights)
    if values is None:
        return np.ones(padded, dtype)
    if np.shape(values) != (terms,):
        raise ValueError(
            f"{name} has shape {np.shape(values)}. Give one value for each of the {terms} terms."
        )
    values = as_array(values, dtype)
    return namespace(values).pad(values, (0, padded - terms), constant_values=1)
