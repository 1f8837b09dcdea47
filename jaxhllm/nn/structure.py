"""The static part of a CRF layer: its labels, its terms, and the index tables that follow from them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from math import comb
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from jaxhllm._util.checks import check_count
from jaxhllm._util.messages import approximately
from jaxhllm.data.variables import MAX_LEVELS, Variables
from jaxhllm.factors.encoding import Encoding
from jaxhllm.factors.layout import Layout, Parameterization
from jaxhllm.factors.term_arrays import TermArray
from jaxhllm.factors.terms import Term, all_terms, closure, faces, in_order, sum_of_products
from jaxhllm.hierarchical.limits import MAX_CELLS
from jaxhllm.inference.engine import Method
from jaxhllm.losses.exact import Exact
from jaxhllm.losses.fields import FieldKernel
from jaxhllm.losses.interface import no_padding
from jaxhllm.losses.pseudo import Pseudo
from jaxhllm.losses.states import StateKernel
from jaxhllm.model.conditional import Inference, choose_inference
from jaxhllm.penalties.groups import Groups
from jaxhllm.penalties.terms import Penalty

type Sizes = Sequence[int] | Mapping[Hashable, int | Sequence[Hashable]]

# Beyond all pairs and the terms whose sub-terms are all active, one test takes candidates of this many cells.
_AFFORDABLE_CELLS = 2**17
# Each label and each term of an elimination adds about 80 ms to the compiling of a training step.
_MOST_TABLES = 128


@dataclass(frozen=True)
class Structure:
    """Equal structures share compiled programs. Terms count positions as `variables` does."""

    variables: Variables
    terms: tuple[Term, ...]
    max_order: int
    copies: int
    """How many numbers stand for each weight: an intercept, and perhaps a slope on each feature."""
    parameterization: Parameterization
    penalty: Penalty
    method: Method

    def __hash__(self) -> int:
        return hash((self.variables.sizes, len(self.terms)))

    def with_terms(self, terms: Iterable[Term]) -> Self:
        """With these terms and their sub-terms in place of its own. A label with one level is in no term."""
        varying = [tuple(label for label in term if self.variables.sizes[label] > 1) for term in terms]
        self._check_cells(self._cells(varying))
        structure = replace(self, terms=tuple(in_order(closure(varying))))
        if self.method == "exact" and structure.inference == "gibbs":
            raise ValueError(
                f"These {len(structure.terms):,} terms link the labels too densely for method='exact'. "
                "Use fewer terms, or method='auto' for the pseudo-likelihood and Gibbs sampling."
            )
        return structure

    def with_all_terms(self, order: int) -> Self:
        cells = sum(sum_of_products(self.encoding.basis.widths + 1.0, order)[2:])
        self._check_cells(self.copies * self.encoding.basis.channels * cells)
        return self.with_terms(all_terms(len(self.variables), order))

    def with_candidates(self, active: Set[Term]) -> Self:
        """With the terms that a test of the gradient should try: all of an order while they are few, as in `fit`."""
        labels, terms = range(len(self.variables)), set(self.terms)
        for order in range(2, self.max_order + 1):
            if order > 2 and self._cells(terms) + self._cells_of_all(order) > _AFFORDABLE_CELLS:
                break
            terms.update(combinations(labels, order))
        parents = [term for term in active if len(term) < self.max_order]
        longer = {tuple(sorted({*term, label})) for term in parents for label in labels} - terms
        if self._cells(longer) > _AFFORDABLE_CELLS:
            longer = {term for term in longer if set(faces(term)) <= active}
        # Only a list of all states gives the exact gradient in every candidate at once.
        method = "auto" if self.exact else "approximate"
        return replace(self, method=method).with_terms(terms | longer)

    @cached_property
    def inference(self) -> Inference:
        if self.method == "approximate":
            return "gibbs"
        found = choose_inference(self.variables.sizes, frozenset(self.terms))
        slow = found == "elimination" and len(self.variables) + len(self.terms) > _MOST_TABLES
        return "gibbs" if slow and self.method == "auto" else found

    @property
    def exact(self) -> bool:
        return self.inference != "gibbs"

    @cached_property
    def encoding(self) -> Encoding:
        counts = np.ones((len(self.variables), max(self.variables.sizes)))
        encoding = Encoding.of(self.variables, counts, self.parameterization, by_shape=True)
        return replace(encoding, copies=self.copies)

    @cached_property
    def layout(self) -> Layout:
        """Its terms are in the same order, but count positions as the encoding does."""
        return Layout(self.encoding.basis, self.parameterization, self._encoded(self.terms), 0, self.copies)

    @cached_property
    def state_kernel(self) -> StateKernel:
        return StateKernel.of(Exact(), self.layout.one_copy, no_padding)

    @cached_property
    def field_kernel(self) -> FieldKernel:
        return FieldKernel.of(Pseudo(), self.layout.one_copy, no_padding)

    @cached_property
    def groups(self) -> Groups:
        return self.penalty.groups(self.layout.array)

    def term_weights(self, terms: TermArray) -> Float[np.ndarray, " terms"]:
        """What lam is multiplied by for each term."""
        return self.penalty.weights(terms.orders, np.maximum(self.encoding.degrees_of_freedom(terms), 1))

    def carried_over(self, weights: Any, old: Structure) -> np.ndarray:
        """Numbers that belong to the weights of another structure, moved to these. New terms get zeros."""
        weights, mains = np.asarray(weights), self.layout.mains
        return self.layout.carry_over([np.pad(weights, (mains, 0))], old.layout)[0][mains:].astype(
            weights.dtype
        )

    def _encoded(self, terms: Iterable[Term]) -> list[Term]:
        place = {column: index for index, column in enumerate(self.encoding.columns.tolist())}
        return [tuple(sorted(place[label] for label in term if label in place)) for term in terms]

    def _cells(self, terms: Iterable[Term]) -> float:
        return float(self.encoding.cells(self._encoded(terms)).sum())

    def _cells_of_all(self, order: int) -> float:
        widths = self.encoding.basis.widths + 1.0
        return self.copies * comb(len(widths), order) * float(widths.mean()) ** order

    def _check_cells(self, cells: float) -> None:
        if cells > MAX_CELLS:
            raise ValueError(
                f"The terms have {approximately(cells)} cells, and the limit is {MAX_CELLS:,}. Lower max_order, "
                "or start from terms=[] and let optim.grow find those that matter."
            )


def variables_of(sizes: Sizes) -> Variables:
    """From each label's number of levels, or from a mapping of its name to that or to the levels themselves."""
    if not isinstance(sizes, Iterable) or isinstance(sizes, str):
        raise ValueError(f"sizes={sizes!r} must list each label's number of levels, such as [2] * 6.")
    named = (
        dict(sizes)
        if isinstance(sizes, Mapping)
        else dict(enumerate(np.asarray(sizes).tolist() if hasattr(sizes, "shape") else sizes))
    )
    levels = []
    for name, given in named.items():
        size = len(set(given)) if isinstance(given, Iterable) else given
        check_count(f"sizes[{name!r}]", size)
        levels.append(tuple(given if isinstance(given, Iterable) else range(min(size, MAX_LEVELS + 1))))
        if size > MAX_LEVELS or size != len(levels[-1]):
            raise ValueError(f"Label {name!r} must have at most {MAX_LEVELS} levels, and each only once.")
    if max(map(len, levels), default=1) == 1:
        raise ValueError(f"sizes={sizes!r} has no label with two levels, so there is nothing to model.")
    return Variables(tuple(named), tuple(levels))
