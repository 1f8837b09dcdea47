"""The active-set controller: grow a working set and solve it, until no tested term would enter."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Float

from jaxhllm.arrays import pad
from jaxhllm.factors.layout import Layout
from jaxhllm.factors.terms import Term, all_terms, closure, in_order
from jaxhllm.hierarchical.capacity import Capacity
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.limits import check_all_terms, check_terms, term_cells
from jaxhllm.hierarchical.precision import default_tolerance, loss_dtype
from jaxhllm.hierarchical.problem import Solution, solve
from jaxhllm.hierarchical.search import Scan, Search

# While many terms are entering, a round is solved only until its error is this share of their pull.
_LOOSENESS = 0.05
_MANY = 0.1
# Terms that would enter at this share of lam are taken along, or each would cost a round of its own.
_NEARLY = 0.9
# A round adds as many cells as are active, or this many.
_FEWEST_NEW_CELLS = 2048
# A term whose first step would be below this share of the tolerance counts as optimal at zero.
_NEGLIGIBLE = 0.1


@dataclass(frozen=True)
class Optimum:
    """Where the controller stopped for one lam."""

    layout: Layout
    params: Float[np.ndarray, " params"]
    lam: float
    objective: float
    optimality: float
    converged: bool
    steps: int


class Controller:
    """Follows the solution from one lam to the next. Use it with float64 switched on."""

    def __init__(
        self, design: Design, on_round: Callable[[float, int], None] = lambda lam, terms: None
    ) -> None:
        self.design, self.on_round = design, on_round
        self.search = Search.of(design)
        self.capacity = Capacity(design)
        problem = self.capacity.problem(design.layout([]))
        self.scan = Scan(
            self.search, problem, np.asarray(problem.objective.independence()), set(), self._dtype(1.0)
        )

    def fit(self, lam: float) -> Optimum:
        tolerance = self._tolerance(lam)
        if lam == 0 or self.design.options.penalty == "ridge":
            check_all_terms(self.design)
            solutions = [
                self._solve(all_terms(len(self.design.columns), self.design.max_order), lam, tolerance)
            ]
        else:
            solutions = self._search(lam, tolerance)
        layout, params, last = self.scan.problem.layout, self.scan.params, solutions[-1]
        objective = self.scan.loss() + lam * self.design.penalty(layout.terms, layout.block_norms(params))
        steps = sum(int(solution.steps) for solution in solutions)
        return Optimum(layout, params, lam, objective, float(last.optimality), bool(last.converged), steps)

    def _tolerance(self, lam: float) -> float:
        return float(default_tolerance(self.design, lam, np.dtype(float)))

    def _dtype(self, lam: float) -> np.dtype:
        return loss_dtype(self.design, np.dtype(float), self._tolerance(lam))

    def _search(self, lam: float, final: float) -> list[Solution]:
        working, tolerance, solutions = self.scan.active, np.inf, []
        while True:
            settled, thorough = tolerance <= final, False
            if settled and not solutions[-1].converged:
                return solutions
            least = _NEGLIGIBLE * final if settled else None
            entering = self.scan.entering(
                lam, working if settled else self.scan.active, least=least, thorough=False
            )
            if settled and not entering:
                thorough = True
                entering = self.scan.entering(lam, working, least=least, thorough=True)
                if not entering:
                    return solutions
            # Once the tolerance is final the set only grows, so the search ends.
            kept = working if settled else self.scan.active
            nearly = (
                self.scan.entering(_NEARLY * lam, kept, least=None, thorough=thorough) if solutions else {}
            )
            needed = closure({*kept, *self._affordable(list(entering))})
            working = closure({*kept, *self._affordable(list(entering | nearly))})
            if not self.capacity.holds(working):
                working = needed
            loose = min(_LOOSENESS * float(np.linalg.norm(list(entering.values()))), tolerance / 2)
            tolerance = max(loose, final) if len(entering) > _MANY * len(working) else final
            solutions.append(self._solve(working, lam, tolerance))

    def _affordable(self, terms: list[Term]) -> list[Term]:
        """The first of these terms, as many as one round may add."""
        budget = max(_FEWEST_NEW_CELLS, term_cells(self.design, self.scan.active).sum())
        return terms[: 1 + np.searchsorted(np.cumsum(term_cells(self.design, terms)), budget)]

    def _solve(self, working: Iterable[Term], lam: float, tolerance: float) -> Solution:
        terms, problem, params = in_order(working), self.scan.problem, self.scan.params
        if terms != problem.layout.terms:
            check_terms(self.design, terms, f"Use a lam above {lam:.3g}, or a lower max_order.")
            old, problem = problem.layout, self.capacity.problem(self.design.layout(terms))
            params = pad(problem.layout.carry_over(params, old), len(problem.objective.block))
        solution = jax.device_get(solve(problem, lam, start=params, tolerance=tolerance))
        active = closure(
            terms[index] for index in np.flatnonzero(problem.layout.block_norms(solution.params))
        )
        self.scan = Scan(self.search, problem, solution.params, active, self._dtype(lam))
        self.on_round(lam, len(active))
        return solution
