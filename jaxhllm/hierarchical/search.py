"""Which terms outside the working set are tested, and which of them fail the test.

A term B passes if the norm of its gradient is at most `lam * order_factor**(|B| - 2)`. If the working set
is solved and every tested term passes, the solution is optimal over both together. A term that fails may
still stay at zero, held there by the groups of its inactive sub-terms. One proximal step on the failing
terms' gradient norms decides that exactly, which keeps the working set close to the active one.
"""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, Self

import numpy as np
from jaxtyping import Float

from jaxhllm.factors.terms import (
    Term,
    all_terms,
    closure,
    faces,
    in_order,
    inclusions,
    sub_terms,
    sum_of_products,
)
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.gradients import Gradients, GridGradients, extension_gradients, grid_gradients
from jaxhllm.hierarchical.problem import Problem, mean_loss
from jaxhllm.losses.kernels import MAX_STATES
from jaxhllm.losses.rows import Rows
from jaxhllm.messages import approximately
from jaxhllm.penalties.groups import Groups
from jaxhllm.penalties.proximal import proximal_point

# The default search goes through all states up to this many.
_AFFORDABLE_STATES = 2**22
# Limits on one scan of a wide table: its multiplications, and the gradient norms that it keeps.
_AFFORDABLE = (5e10, 2**24)
_POSSIBLE = (5e12, 2**27)
# A scan that costs no more than this many evaluations of the loss is affordable at any size.
_AFFORDABLE_EVALUATIONS = 64
_FIRST_SUSPECTS = 200
_SWEEPS = 50
_GUESSING_SWEEPS, _GUESSED_SHARE = 8, 0.01
_BOUND_STEPS, _BOUND_MARGIN = 8, 1e-3


@dataclass(frozen=True)
class Search:
    """The terms that are tested for one table."""

    design: Design
    name: Literal["boundary", "extended", "global", "frozen", "none"]
    on_grid: bool
    complete_order: int
    """Every term up to this order is tested."""
    frozen: frozenset[Term] | None = None
    """If given, the only higher terms that are tested."""

    @classmethod
    def of(cls, design: Design) -> Self:
        asked, top = design.options.search, design.max_order
        # Only the loss over all states knows about covariates, and only the other about shards.
        plain = design.rows.covariates is None and design.rows.mesh is None
        on_grid = design.uses_states or (plain and design.grid_work <= _AFFORDABLE_STATES)
        if asked in ("auto", "global") and (on_grid or _within(design, top, _AFFORDABLE)):
            return cls(design, "global", on_grid, top)
        if asked == "global":
            on_grid = plain and design.grid_work <= MAX_STATES
            if not on_grid and not _within(design, top, _POSSIBLE):
                terms = sum(sum_of_products([1] * len(design.columns), top)[2:])
                raise ValueError(
                    f"search='global' would test {approximately(terms)} terms up to order {top} on "
                    f"{len(design.columns)} columns, which is too many. Lower max_order, or use search='extended'."
                )
            return cls(design, "global", on_grid, top)
        if asked == "boundary":
            return cls(design, "boundary", on_grid, min(top, 2))
        return cls(
            design, "extended", on_grid, min(top, 3 if on_grid or _within(design, 3, _AFFORDABLE) else 2)
        )

    def freeze(self, terms: Set[Term]) -> "Search":
        return Search(
            self.design,
            "frozen",
            self.on_grid,
            min(self.complete_order, 2),
            frozenset(terms) | self.design.forced,
        )

    @property
    def proved(self) -> str:
        """Over which terms a converged fit is optimal, in words."""
        if self.name == "none":
            return "the given terms"
        if self.complete_order >= len(self.design.columns):
            return "all terms"
        complete = f"all terms up to order {self.complete_order}"
        if self.complete_order >= self.design.max_order:
            return complete
        if self.frozen is not None and all(len(term) == 2 for term in self.frozen):
            return complete
        if self.frozen is not None:
            return f"{complete}, and {sum(len(term) > 2 for term in self.frozen)} higher terms found at a larger lam"
        cap = "" if self.design.options.max_order is None else f" up to order {self.design.max_order}"
        if self.name == "boundary":
            return f"{complete}, and those{cap} whose sub-terms are all active"
        return f"{complete}, and those{cap} that add one variable to an active term"

    def tests(self, term: Term, active: Set[Term]) -> bool:
        if not self.design.allows(term):
            return False
        if len(term) <= self.complete_order:
            return True
        if self.frozen is not None:
            return term in self.frozen
        return (all if self.name == "boundary" else any)(face in active for face in faces(term))


@dataclass(frozen=True)
class Scan:
    """The gradients of the tested terms at one solution. They serve every lam, and are found on demand."""

    search: Search
    problem: Problem
    params: Float[np.ndarray, " params"]
    active: Set[Term]
    dtype: np.dtype
    """In which a wide table's gradients are computed."""
    _gradients: dict[int, Gradients] = field(default_factory=dict)

    @classmethod
    def at(
        cls, search: Search, problem: Problem, params: Float[np.ndarray, " params"], dtype: np.dtype
    ) -> Self:
        layout = problem.layout
        active = closure(layout.terms[index] for index in np.flatnonzero(layout.block_norms(params)).tolist())
        return cls(search, problem, params, active | search.design.forced, dtype)

    def on(self, rows: Rows) -> "Scan":
        """The same solution on other rows."""
        return Scan(self.search, self.problem.with_rows(rows), self.params, self.active, self.dtype)

    def loss(self) -> float:
        """The loss at this solution, in full precision."""
        gradients = self._up_to(2) if self.search.on_grid else None
        if isinstance(gradients, GridGradients):
            return gradients.loss
        return float(mean_loss(self.problem.objective, self.problem.rows, self.params))

    def entering(
        self, lam: float, working: Set[Term], *, least: float | None, thorough: bool
    ) -> dict[Term, float]:
        """Terms outside `working` that a step would move by more than `least`, with how far, best first.

        With no `least` the answer is a quick guess. Unless `thorough`, a wide table's scan leaves out the
        many terms that have no active sub-term.
        """
        least, sweeps = (_GUESSED_SHARE * lam, _GUESSING_SWEEPS) if least is None else (least, _SWEEPS)
        gradients = self._up_to(self.search.complete_order if thorough else 2)
        failing, suspects = (term for term, _ in self._failing(lam, gradients)), []
        # The worst few usually settle it. Only to prove that nothing enters must all be looked at.
        while batch := list(islice(failing, max(_FIRST_SUSPECTS, 2 * len(self.active), 4 * len(suspects)))):
            suspects += batch
            if all(term in working for term in suspects):
                continue
            terms = in_order(closure(suspects) - self.active)
            norms = gradients.norms[[gradients.index(term) for term in terms]]
            moves = _proximal_step(self.search.design, terms, norms, lam, sweeps)
            moved = (index for index in np.argsort(-moves, kind="stable")[: np.sum(moves > least)])
            if found := {terms[index]: float(moves[index]) for index in moved if terms[index] not in working}:
                return found
        return {}

    def entry_lam(self) -> float:
        """The largest lam at which some tested term would enter."""
        design, gradients = self.search.design, self._up_to(self.search.complete_order)
        worst, lam = next(self._failing(0.0, gradients), ((), 0.0))
        if len(worst) <= 2 or design.options.penalty != "hierarchical":
            return lam
        # A higher term must also lift its sub-terms' groups. For any step, the loss's fall over the
        # penalty's rise bounds the answer from below, and the proximal step at each bound gives a better one.
        lam *= float(design.term_weights([worst]).sum() / design.term_weights(list(sub_terms(worst))).sum())
        terms = in_order(closure(term for term, _ in self._failing(lam, gradients)) - self.active)
        norms = gradients.norms[[gradients.index(term) for term in terms]]
        for _ in range(_BOUND_STEPS):
            moves = _proximal_step(design, terms, norms, lam * (1 - _BOUND_MARGIN), _SWEEPS)
            if moves.any():
                lam = max(lam, float(norms @ moves) / design.penalty(terms, moves))
        return float(lam) * (1 + _BOUND_MARGIN)

    def _failing(self, lam: float, gradients: Gradients) -> Iterator[tuple[Term, float]]:
        """Inactive terms that fail their own test, worst first, with the lam at which each passes."""
        design, orders = self.search.design, gradients.orders
        weights = design.order_weights(np.arange(orders.max(initial=0) + 1))
        passing_lams = gradients.norms / weights[orders]
        failing = np.flatnonzero((passing_lams > lam) & (orders >= 2) & (orders <= design.max_order))
        seen = set(self.active)
        for index in failing[np.argsort(-passing_lams[failing], kind="stable")].tolist():
            term = gradients.term(index)
            if term not in seen and self.search.tests(term, self.active):
                seen.add(term)
                yield term, float(passing_lams[index])

    def _up_to(self, complete_order: int) -> Gradients:
        design = self.search.design
        key = 0 if self.search.on_grid else complete_order
        if key not in self._gradients:
            if self.search.on_grid:
                self._gradients[key] = grid_gradients(self.problem, self.params)
            else:
                singles = [(variable,) for variable in range(len(design.columns))]
                parents = {*singles, *all_terms(len(singles), complete_order - 1)}
                if self.search.frozen is None:
                    parents.update(term for term in self.active if len(term) < design.max_order)
                else:
                    inactive = closure(self.search.frozen - self.active)
                    parents.update(face for term in inactive for face in faces(term))
                self._gradients[key] = extension_gradients(
                    self.problem, self.params, in_order(parents), self.dtype
                )
        return self._gradients[key]


def _proximal_step(
    design: Design, terms: list[Term], norms: np.ndarray, lam: float, sweeps: int
) -> Float[np.ndarray, " terms"]:
    """How far a proximal gradient step of length one takes each of these inactive terms from zero."""
    radii = lam * design.order_weights(np.array([len(term) for term in terms]))
    group, member = inclusions(terms)
    if design.options.penalty == "group" or len(group) == len(terms):
        return np.maximum(norms - radii, 0)
    return np.asarray(
        proximal_point(norms, Groups(group, member, np.ones(len(group)), len(terms)), radii, sweeps)
    )


def _within(design: Design, order: int, limits: tuple[float, float]) -> bool:
    """Whether a wide table's scan of all terms up to `order` stays within these limits."""
    basis, variables = design.basis, len(design.columns)
    parents = sum(sum_of_products([1] * variables, max(order - 1, 1))[1:])
    monomials = basis.channels * sum(sum_of_products(basis.widths, max(order - 1, 1))[1:])
    multiplications = design.copies * monomials * basis.features * len(design.rows.counts)
    quick = multiplications <= limits[0] or monomials <= _AFFORDABLE_EVALUATIONS * basis.width
    return order <= 2 or (quick and max(parents * variables, order * monomials) <= limits[1])
