"""Which terms outside the working set are tested, and so what a converged fit has proved."""

from collections.abc import Set
from dataclasses import dataclass
from itertools import combinations, compress
from math import comb, prod
from typing import Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm._util.messages import approximately
from jaxhllm.factors.layout import Layout
from jaxhllm.factors.term_arrays import Keys, TermArray, among
from jaxhllm.factors.terms import Term, all_terms, closure, in_order, sum_of_products
from jaxhllm.hierarchical.design import Design
from jaxhllm.losses.states import MAX_STATES


class _Limits(NamedTuple):
    """On one pass over a wide table that finds the gradients of all candidates."""

    multiplications: float
    norms_kept: int


# What the default search spends in the standardized basis: on all triples, and on all terms of higher orders.
_TRIPLES, _HIGHER = _Limits(1e10, 2**24), _Limits(2e8, 2**16)
# What it spends otherwise, and what search="global" may.
_AFFORDABLE, _POSSIBLE = _Limits(5e10, 2**24), _Limits(5e12, 2**27)
# The default search goes through all states up to this many.
_AFFORDABLE_STATES = 2**22
# A pass that costs no more than this many evaluations of the loss is affordable at any size.
_AFFORDABLE_EVALUATIONS = 64
# A guess at what enters takes this many multiplications, or as many as these evaluations of the loss if that is more.
_GUESS, _GUESS_EVALUATIONS = 2e9, 4
# In the standardized basis the default search extends no term with more weights than this.
_LARGEST_PARENT = 2**8


@dataclass(frozen=True, eq=False)
class Search:
    """The *candidates* of one fit: the terms whose gradients are tested to see whether they should enter."""

    design: Design
    name: Literal["boundary", "extended", "global", "none"]
    on_grid: bool
    """Whether the gradients come from the energies of all states, which give those of every term at once."""
    complete_order: int
    """Every term up to this order is a candidate."""

    @classmethod
    def of(cls, design: Design) -> Self:
        """The search that the options ask for, or else the strongest that is affordable."""
        asked, top, rows = design.options.search, design.max_order, design.data.rows
        # The grid of a fit that otherwise uses fields can take neither covariates nor rows on several devices.
        grid_cells = (
            design.encoding.basis.grid_cells if rows.covariates is None and rows.mesh is None else np.inf
        )
        # The standardized basis serves the fits that choose their lam, which test the candidates many times over.
        quick = design.encoding.basis.is_standardized
        on_grid = design.uses_states or (grid_cells <= _AFFORDABLE_STATES and not quick)
        triples, higher = (_TRIPLES, _HIGHER) if quick else (_AFFORDABLE, _AFFORDABLE)
        if asked in ("auto", "global") and (on_grid or _within(design, top, higher if top > 3 else triples)):
            return cls(design, "global", on_grid, top)
        if asked == "global":
            on_grid, columns = grid_cells <= MAX_STATES, len(design.encoding.columns)
            if not on_grid and not _within(design, top, _POSSIBLE):
                terms = sum(sum_of_products([1] * columns, top)[2:])
                raise ValueError(
                    f"search='global' would test {approximately(terms)} terms up to order {top} on "
                    f"{columns} columns, which is too many. Lower max_order, or use search='extended'."
                )
            return cls(design, "global", on_grid, top)
        if asked == "boundary":
            return cls(design, "boundary", on_grid, min(top, 2))
        return cls(design, "extended", on_grid, min(top, 3 if on_grid or _within(design, 3, triples) else 2))

    @property
    def proved(self) -> str:
        """Over which terms a converged fit is optimal, in words."""
        if self.name == "none":
            return "the given terms"
        if self.complete_order >= len(self.design.encoding.columns):
            return "all terms"
        complete = f"all terms up to order {self.complete_order}"
        if self.complete_order >= self.design.max_order:
            return complete
        cap = "" if self.design.options.max_order is None else f" up to order {self.design.max_order}"
        if self.name == "boundary":
            return f"{complete}, and those{cap} whose sub-terms are all active"
        limited = self._limits_parents and prod(self.design.encoding.basis.widths.tolist()) > _LARGEST_PARENT
        small = f" of up to {_LARGEST_PARENT:,} weights" if limited else ""
        return f"{complete}, and those{cap} that add one variable to an active term{small}"

    @property
    def _limits_parents(self) -> bool:
        return (
            self.name == "extended"
            and self.design.options.search == "auto"
            and self.design.encoding.basis.is_standardized
        )

    def is_candidate(self, terms: TermArray, active: Keys) -> Bool[np.ndarray, " terms"]:
        faces, real = among(terms.face_keys(), active), terms.real
        reached = (faces | ~real).all(axis=1) if self.name == "boundary" else (faces & real).any(axis=1)
        candidate = reached | (terms.orders <= self.complete_order)
        for forbidden in self.design.constraints.forbidden:
            candidate &= np.isin(terms.variables, list(forbidden)).sum(axis=1) < len(forbidden)
        return candidate

    def order_to_scan(self, active: Set[Term], wanted: int) -> int:
        """The complete order in place of the wanted one, where the gradients of that cost little more."""
        pairs = comb(len(self.design.encoding.columns), 2)
        most_are_parents = self.complete_order <= 3 and 2 * len(active) > pairs
        return max(self.complete_order if self.on_grid or most_are_parents else wanted, 1)

    def strongest(self, layout: Layout, params: Float[np.ndarray, " params"]) -> Set[Term] | None:
        """The largest terms with their sub-terms, as many as are quick to extend. None if that is about all.

        On a wide table most active terms are barely above the noise, and seldom have a super-term that enters.
        """
        if self.on_grid:
            return None
        norms = layout.block_norms(params) * (layout.orders < self.design.max_order)
        ranked = np.argsort(-norms, kind="stable")[: np.count_nonzero(norms)]
        monomials = np.cumsum(np.bincount(layout.monomials[0], minlength=len(norms))[ranked])
        affordable = max(_GUESS / _multiplications(self.design, 1), _GUESS_EVALUATIONS * layout.basis.width)
        if monomials.max(initial=0) <= 2 * affordable:
            return None
        return closure(layout.terms[index] for index in ranked[monomials <= affordable].tolist())

    def parents(self, active: Set[Term], complete_order: int) -> TermArray:
        """Variables and terms such that every candidate is one of them with one more variable."""
        encoding = self.design.encoding
        singles = [(variable,) for variable in range(len(encoding.columns))]
        listed = (
            _covering_pairs(encoding.basis.widths)
            if complete_order == 3
            else all_terms(len(singles), complete_order - 1)
        )
        lower = [term for term in active if complete_order <= len(term) < self.design.max_order]
        if self._limits_parents:
            lower = list(compress(lower, encoding.degrees_of_freedom(lower) <= _LARGEST_PARENT))
        # The norm of a full table is summed from those of its sub-terms.
        extended = closure(lower) if encoding.parameterization == "full" else lower
        return encoding.term_array(in_order({*singles, *listed, *extended}))


def _covering_pairs(widths: Int[np.ndarray, " variables"]) -> list[Term]:
    """Pairs of which every triple holds one: those within either of two halves with equally many features."""
    halves: tuple[list[int], list[int]] = ([], [])
    for variable in np.argsort(-widths, kind="stable").tolist():
        min(halves, key=lambda half: widths[half].sum()).append(variable)
    return [pair for half in halves for pair in combinations(sorted(half), 2)]


def _within(design: Design, order: int, limits: _Limits) -> bool:
    """Whether the gradients of all terms of a wide table up to `order` can be found within these limits."""
    basis, variables = design.encoding.basis, len(design.encoding.columns)
    parents = sum(sum_of_products([1] * variables, max(order - 1, 1))[1:])
    monomials = basis.channels * sum(sum_of_products(basis.widths, max(order - 1, 1))[1:])
    multiplications = _multiplications(design, monomials)
    quick = multiplications <= limits.multiplications or monomials <= _AFFORDABLE_EVALUATIONS * basis.width
    return order <= 2 or (quick and max(parents * variables, order * monomials) <= limits.norms_kept)


def _multiplications(design: Design, monomials: float) -> float:
    """To extend so many monomials by every feature."""
    return design.encoding.copies * monomials * design.encoding.basis.features * design.data.padded_length
