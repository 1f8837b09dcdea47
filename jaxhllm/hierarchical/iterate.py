"""The current weights of one fit, and what can be computed from them."""

from collections.abc import Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from typing import Self

import numpy as np
from jaxtyping import Float

from jaxhllm._util.arrays import pad
from jaxhllm.factors.term_arrays import Keys
from jaxhllm.factors.terms import Term, closure
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.optimum import Solution
from jaxhllm.hierarchical.problem import Problem, mean_loss
from jaxhllm.hierarchical.search import Search
from jaxhllm.losses.candidates import (
    Gradients,
    GridGradients,
    extension_gradients,
    field_row_losses,
    grid_gradients,
    grid_row_losses,
)
from jaxhllm.losses.fields import FieldKernel
from jaxhllm.losses.interface import Kernel
from jaxhllm.losses.rows import Rows
from jaxhllm.losses.states import StateKernel


@dataclass(frozen=True, eq=False)
class Iterate:
    """The solution of one working set, on one weighting of the rows."""

    search: Search
    problem: Problem
    """The working set and the rows, padded for compiled code."""
    params: Float[np.ndarray, " params"]
    """As `problem.layout` lists them, with no padding."""
    active: Set[Term]
    dtype: np.dtype
    """The precision in which the rows are worked on."""
    lam: float = inf
    """Infinite before the first fit, when only the terms without a penalty are present."""
    optimality: float = 0.0
    converged: bool = True
    steps: int = 0
    """Of the solver, in all working sets at this lam."""
    _gradients: dict[int, Gradients] = field(default_factory=dict, repr=False)
    """A cache by complete order, or by zero for a quick guess. The gradients that end one lam also begin the next."""

    @classmethod
    def of(
        cls, search: Search, problem: Problem, solution: Solution, dtype: np.dtype, earlier_steps: int = 0
    ) -> Self:
        layout = problem.layout
        params = np.asarray(solution.params, float)[: layout.size]
        nonzero = (layout.terms[index] for index in np.flatnonzero(layout.block_norms(params)).tolist())
        return cls(
            search,
            problem,
            params,
            closure(nonzero) | search.design.constraints.forced,
            dtype,
            lam=float(solution.lam),
            optimality=float(solution.optimality),
            converged=bool(solution.converged),
            steps=earlier_steps + int(solution.steps),
        )

    @property
    def design(self) -> Design:
        return self.search.design

    @property
    def padded_params(self) -> Float[np.ndarray, " padded"]:
        """As `problem.objective` takes them."""
        return pad(self.params, len(self.problem.objective.block))

    @property
    def coefficients(self) -> Float[np.ndarray, " coefficients"]:
        """As the problem's kernel takes them."""
        return self.problem.objective.coefficients(self.padded_params)

    @property
    def parts(self) -> tuple[Kernel, Float[np.ndarray, " coefficients"], Rows]:
        """What the loss is computed from."""
        return self.problem.objective.kernel, self.coefficients, self.problem.rows

    @cached_property
    def active_keys(self) -> Keys:
        return self.design.encoding.term_array(self.active).keys

    def on(self, rows: Rows) -> Iterate:
        """The same weights on other rows."""
        return replace(self, problem=self.problem.with_rows(rows), _gradients={})

    def redrawn(self, rows: Rows) -> Iterate:
        """Like `on`, for new draws of the missing cells. The old gradients will do to guess the next working set."""
        return replace(self, problem=self.problem.with_rows(rows))

    def mean_loss(self) -> float:
        """The loss that was minimised."""
        design, rows = self.design, self.problem.rows
        if self.search.on_grid:
            gradients = self.gradients(2)
            assert isinstance(gradients, GridGradients)
            return gradients.loss
        if design.encoding.basis.is_standardized and design.data.rows.pseudo_count is None and not rows.mesh:
            # This spares a default fit a program. Rows in float32 still give a mean that is right to eight digits.
            return float(np.average(self._row_losses, weights=rows.counts))
        return float(mean_loss(self.problem.objective, rows, self.padded_params))

    def row_losses(self) -> Float[np.ndarray, " rows"]:
        """The loss of each distinct row, counted or not. Where cells are imputed, of each completed row."""
        return (
            self._row_losses if self.design.imputes else self._row_losses[: len(self.design.data.rows.counts)]
        )

    @cached_property
    def _row_losses(self) -> Float[np.ndarray, " padded"]:
        kernel, coefficients, rows = self.problem.objective.kernel, self.coefficients, self.problem.rows
        if isinstance(kernel, StateKernel):
            return grid_row_losses(kernel, coefficients, rows)
        return field_row_losses(kernel, coefficients.astype(self.dtype), rows)

    def gradients(self, complete_order: int) -> Gradients:
        """Of all terms up to this order, and of those that add a variable to an active term. Perhaps of more."""
        order = self.search.order_to_scan(self.active, complete_order)
        known = max(self._gradients, default=0)
        if known < order:
            self._gradients[known := order] = self._find_gradients(order, self.active)
        return self._gradients[known]

    def quick_gradients(self) -> Gradients:
        """Of all pairs, and at least of the terms that add a variable to one of the strongest terms."""
        if not self._gradients:
            strongest = self.search.strongest(self.problem.layout, self.params)
            if strongest is None:
                return self.gradients(2)
            self._gradients[0] = self._find_gradients(2, strongest)
        return self._gradients[max(self._gradients)]

    def _find_gradients(self, complete_order: int, extended: Set[Term]) -> Gradients:
        objective, layout, rows = self.problem.objective, self.problem.layout, self.problem.rows
        kernel = objective.kernel
        if isinstance(kernel, FieldKernel):
            if not self.search.on_grid:
                parents = self.search.parents(extended, complete_order)
                coefficients = self.coefficients.astype(self.dtype)
                return extension_gradients(kernel, layout, coefficients, rows, parents)
            kernel = StateKernel.of(kernel.loss, layout, lambda *_: objective.coefficient_count)
        return grid_gradients(kernel, layout, self.coefficients, rows)
