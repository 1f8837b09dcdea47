"""Penalties on the terms of a log-linear model. docs/architecture.md shows how to write one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, override

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.checks import check_number
from jaxhllm.factors.term_arrays import TermArray
from jaxhllm.factors.terms import all_terms
from jaxhllm.penalties.groups import Groups
from jaxhllm.penalties.proximal import proximal_point

type PerTerm = Float[np.ndarray, " terms"]


@dataclass(frozen=True, kw_only=True)
class Penalty(ABC):
    """The sum over terms of `weight * (norm of the term's group + ridge * squared norm of the term)`.

    A subclass says which terms each group holds, and may weigh terms in another way. The solvers, the search,
    the proof of optimality and the derivatives all follow from that.

    Args:
        order_factor: How much more a term is penalised than one of an order lower.
        ridge: The share of a ridge penalty that is added, as in the elastic net.

    >>> import jaxhllm as hllm
    >>> class BySize(Hierarchical):
    ...     def weights(self, orders, degrees):
    ...         return np.sqrt(degrees)
    >>> hllm.fit([[0, 0], [1, 1], [1, 1], [0, 0], [0, 1]], lam=0.01, penalty=BySize()).report.penalty
    'bysize'
    """

    order_factor: float = 2.0
    ridge: float = 0.0

    sparse: ClassVar[bool] = True
    """Whether the groups' norms count. If not, only the ridge is left, and no term is ever zero."""
    needs_max_order: ClassVar[bool] = True
    """Whether terms of any order may enter alone, so that the order must be capped."""

    def __post_init__(self) -> None:
        check_number("order_factor", self.order_factor, positive=True)
        check_number("ridge", self.ridge)

    @property
    def name(self) -> str:
        """What reports call it."""
        return type(self).__name__.lower()

    def weights(self, orders: Int[np.ndarray, " terms"], degrees: Int[np.ndarray, " terms"]) -> PerTerm:
        """What lam is multiplied by for each term. It must be positive, and not fall as `degrees` rises.

        Args:
            orders: The number of columns in each term.
            degrees: Each term's degrees of freedom, at least one.
        """
        return float(self.order_factor) ** (orders - 2)

    @abstractmethod
    def groups(self, terms: TermArray) -> Groups:
        """One group for each term: the term itself with weight one, and any of the terms that contain it."""

    def norm(self, terms: TermArray, weights: PerTerm, norms: PerTerm) -> float:
        """The weighted sum of the groups' norms, given the norm of each term."""
        return float(weights @ self.groups(terms).norms(norms))

    def value(self, terms: TermArray, weights: PerTerm, norms: PerTerm) -> float:
        """The whole penalty at lam = 1."""
        return self.sparse * self.norm(terms, weights, norms) + self.ridge * float(weights @ norms**2)

    def step_from_zero(
        self, terms: TermArray, radii: PerTerm, gradient_norms: PerTerm, sweeps: int
    ) -> PerTerm:
        """How far a proximal gradient step of length one moves terms that are zero. `radii` is lam times weights."""
        groups = self.groups(terms)
        if len(groups.member) == len(terms):
            return np.maximum(gradient_norms - radii, 0)
        return np.asarray(proximal_point(gradient_norms, groups, radii, sweeps))

    def check(self) -> None:
        """Try a subclass on a few terms for the two properties on which the proof of optimality rests."""
        terms = TermArray.of(all_terms(4, 4), 4)
        groups, (inner, outer) = self.groups(terms), terms.inclusions
        allowed, matrix = np.zeros((2, len(terms), len(terms)))
        allowed[inner, outer], matrix[groups.group, groups.member] = 1, groups.weights
        if (matrix.diagonal() != 1).any() or (matrix * (1 - allowed)).any():
            raise ValueError(
                f"Each group of the {self.name} penalty must hold its own term with weight one, and besides it "
                "only terms that contain it."
            )
        weights = [self.weights(terms.orders, np.full(len(terms), degrees)) for degrees in (1, 2, 100)]
        if not (np.min(weights) > 0 and (np.diff(weights, axis=0) >= 0).all()):
            raise ValueError(
                f"The weights of the {self.name} penalty must be positive, and not fall as the degrees rise."
            )


class Hierarchical(Penalty):
    """Schmidt and Murphy's: a term's group holds all terms that contain it, so they vanish when it does."""

    needs_max_order = False

    @override
    def groups(self, terms: TermArray) -> Groups:
        inner, outer = terms.inclusions
        return Groups(inner, outer, np.ones(len(inner)), len(terms))


class Group(Penalty):
    """The group lasso: each term is a group by itself."""

    @override
    def groups(self, terms: TermArray) -> Groups:
        return Groups(np.arange(len(terms)), np.arange(len(terms)), np.ones(len(terms)), len(terms))


@dataclass(frozen=True, kw_only=True)
class Ridge(Group):
    """The squared norm of each term."""

    ridge: float = 1.0
    sparse = False


PENALTIES: dict[str, type[Penalty]] = {"hierarchical": Hierarchical, "group": Group, "ridge": Ridge}
PenaltyName = Literal["hierarchical", "group", "ridge"]
