"""Where each weight of a hierarchical list of terms lives, and what it adds to the energy.

The *params* are one main effect per level, then one block of weights per term. The *coefficients* are the
energy's, as a polynomial: one per feature, then one per *monomial*, a product of features of a term.
A table's weights are its coordinates in an orthonormal basis, so a block's norm is its table's norm.
A full table holds a part for each of its sub-terms. Its parts of order one and zero are left out: the free
main effects can stand in for them, so they are zero at every optimum.
With a standardized basis each weight is simply a monomial's coefficient, and the main effects follow the
monomials as *offsets*, one coefficient per level.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import NOWHERE, AnyArray, ragged, starts, sum_by, take
from jaxhllm.factors.basis import Basis
from jaxhllm.factors.term_arrays import TermArray, places
from jaxhllm.factors.terms import Term

Parameterization = Literal["full", "contrast", "standardized", "weighted_ising", "ising"]


class Entries(NamedTuple):
    """A sparse matrix: `output[target] += scale * input[source]`."""

    source: Int[np.ndarray, " entries"]
    target: Int[np.ndarray, " entries"]
    scale: Float[np.ndarray, " entries"]

    def apply(self, values: Float[AnyArray, " inputs"], outputs: int) -> Any:
        return sum_by(self.target, take(values, self.source) * self.scale.astype(values.dtype), outputs)


class Monomials(NamedTuple):
    """Products of features, term by term, with the last variable's feature changing fastest."""

    term: Int[np.ndarray, " monomials"]
    features: Int[np.ndarray, "monomials order"]
    """Filled up with the constant."""
    strides: Int[np.ndarray, "monomials order"]
    """How far on in this list the monomial with each variable's next feature is."""


def monomials(basis: Basis, terms: TermArray) -> Monomials:
    """For each term and channel, every product of one feature from each of its variables."""
    variables = terms.variables
    widths = np.append(basis.widths, 1)[variables]
    strides = widths.prod(axis=1, keepdims=True) // widths.cumprod(axis=1)
    terms_by_channel, channels = np.nonzero(basis.shared_channels(variables))
    run, place = ragged(widths.prod(axis=1)[terms_by_channel])
    term = terms_by_channel[run]
    features = np.append(basis.first, 0)[variables][term] + place[:, None] // strides[term] % widths[term]
    features += basis.width * channels[run, None]
    return Monomials(term, np.where(terms.real[term], features, basis.features), strides[term])


@dataclass(frozen=True, eq=False)
class Layout:
    """Index tables for one list of terms, which must hold every sub-term of each."""

    basis: Basis
    parameterization: Parameterization
    terms: Sequence[Term]
    extras: int = 0
    """How many more params come between the main effects and the weights."""
    copies: int = 1
    """How many params stand for each weight. All of them lie in the weight's block."""

    @cached_property
    def one_copy(self) -> Layout:
        """The layout of the same terms with no extras and one copy."""
        return Layout(self.basis, self.parameterization, self.terms)

    @cached_property
    def array(self) -> TermArray:
        return TermArray.of(self.terms, len(self.basis.sizes))

    @property
    def orders(self) -> Int[np.ndarray, " terms"]:
        return self.array.orders

    @cached_property
    def monomials(self) -> Monomials:
        return monomials(self.basis, self.array)

    @property
    def mains(self) -> int:
        """How many params lie in no block."""
        return sum(self.basis.sizes) + self.extras

    @cached_property
    def block(self) -> Int[np.ndarray, " weights"]:
        """The term of each weight."""
        return np.repeat(self._weights[0], self.copies)

    @property
    def size(self) -> int:
        """The number of params."""
        return self.mains + len(self.block)

    @cached_property
    def block_sizes(self) -> Int[np.ndarray, " terms"]:
        return np.bincount(self.block, minlength=len(self.terms))

    @property
    def weight_entries(self) -> Entries:
        """From the weights to the monomials."""
        return self._weights[1]

    @property
    def coefficient_count(self) -> int:
        basis = self.basis
        return basis.features + len(self.monomials.term) + basis.is_standardized * sum(basis.sizes)

    @cached_property
    def offset_places(self) -> Int[np.ndarray, "variables levels"] | None:
        """Where each level's offset is among the coefficients, if there are offsets."""
        if not self.basis.is_standardized:
            return None
        sizes = np.array(self.basis.sizes)
        table = np.full((len(sizes), sizes.max()), NOWHERE, np.int32)
        table[ragged(sizes)] = np.arange(self.coefficient_count - sizes.sum(), self.coefficient_count)
        return table

    @cached_property
    def entries(self) -> Entries:
        """From all params to all coefficients."""
        mains, weights = self._main_entries(), self.weight_entries
        return Entries(
            np.concatenate([mains.source, self.mains + weights.source]),
            np.concatenate([mains.target, self.basis.features + weights.target]),
            np.concatenate([mains.scale, weights.scale]),
        )

    def _main_entries(self) -> Entries:
        basis = self.basis
        if basis.is_standardized:
            levels = np.arange(sum(basis.sizes))
            return Entries(levels, self.coefficient_count - len(levels) + levels, np.ones(len(levels)))
        feature, level = np.nonzero(basis.values)
        first = starts(np.array(basis.sizes, np.int64))[basis.feature_owners[feature]]
        return Entries(first + level, feature, basis.projections[feature, level])

    def extra_params(self, params: Float[np.ndarray, " params"]) -> Float[np.ndarray, " extras"]:
        return params[self.mains - self.extras : self.mains]

    def block_norms(self, params: Float[np.ndarray, " params"]) -> Float[np.ndarray, " terms"]:
        weights = params[self.mains : self.size]
        return np.sqrt(np.bincount(self.block, weights**2, len(self.terms)))

    def carry_over(
        self, vectors: Sequence[Float[np.ndarray, " old"]], old: Layout
    ) -> list[Float[np.ndarray, " params"]]:
        """Each vector of another layout's params, moved to this layout. New terms start at zero."""
        term, place = ragged(self.block_sizes)
        known = places(self.array.keys, old.array.keys)[term]
        sources = np.append(
            np.arange(self.mains), old.mains + np.append(starts(old.block_sizes), 0)[known] + place
        )
        kept = np.append(np.ones(self.mains), known >= 0)
        return [params.take(sources, mode="clip") * kept for params in vectors]

    @cached_property
    def _weights(self) -> tuple[Int[np.ndarray, " weights"], Entries]:
        """The term of each weight, and what the weights add to the monomials' coefficients."""
        term = self.monomials.term
        monomial = np.arange(len(term))
        if self.parameterization in ("weighted_ising", "standardized"):
            return term, Entries(monomial, monomial, np.ones(len(term)))
        if self.parameterization == "ising":
            return np.arange(len(self.terms)), Entries(term, monomial, np.ones(len(term)))
        block, targets = term, monomial
        if self.parameterization == "full":
            inner, outer = self.array.inclusions
            counts = np.bincount(term, minlength=len(self.terms))
            part, place = ragged(counts[inner])
            block, targets = outer[part], starts(counts)[inner[part]] + place
        cells = np.append(self.basis.sizes, 1.0)[self.array.variables].prod(axis=1)
        return block, Entries(np.arange(len(block)), targets, cells[block] ** -0.5)
