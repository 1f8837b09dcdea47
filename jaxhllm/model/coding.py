"""The parameters of an unpenalised fit, numbered so that its covariance can be saved."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm.data.variables import Variables
from jaxhllm.factors.components import Component
from jaxhllm.factors.tensors import Factors, unpack_bases
from jaxhllm.factors.terms import Term, closure, in_order
from jaxhllm.model.report import Covariance

# By column, the functions of its levels through which it enters terms, where those are not full tables.
Bases = Mapping[int, Float[np.ndarray, "levels width"]]

MOST_WITH_WHOLE_COVARIANCE = 2**10


@dataclass(frozen=True, eq=False)
class Coding:
    """A numbering of the parameters of some terms. Each parameter is added to a few cells of one table.

    Main effects and full tables have a parameter for each cell with no first level in it. Ising tables
    have theirs where the labels agree. In a term, a column with a basis has the constant in place of its first level,
    and its functions in place of the others. Saved covariances rely on this numbering, so it must not change.

    >>> Coding.of(Variables(("a", "b"), ((0, 1), (0, 1, 2))), [(0, 1)], "full").numbers[0, 1].tolist()
    [[-1, -1, -1], [-1, 3, 4]]
    """

    numbers: dict[Term, Int[np.ndarray, "*levels"]]
    """For each column and each term, the parameter of every cell, or -1."""
    owned: dict[Term, range]
    ising: bool
    bases: Bases

    @classmethod
    def of(
        cls, variables: Variables, terms: Iterable[Term], parameterization: str, bases: Bases | None = None
    ) -> Self:
        terms = in_order(closure(terms))
        bases = {column: bases[column] for term in terms for column in term if bases and column in bases}
        ising, numbers, owned, count = "ising" in parameterization, {}, {}, 0
        for term in [*((column,) for column in range(len(variables))), *terms]:
            levels = [variables.levels[column] for column in term]
            shape = [
                1 + bases[column].shape[1] if column in bases and len(term) > 1 else variables.sizes[column]
                for column in term
            ]
            table = np.full(shape, -1, np.int32)
            if not ising or len(term) == 1:
                inner = table[(slice(1, None),) * len(term)]
                inner[...] = count + np.arange(inner.size).reshape(inner.shape)
            elif min(table.shape) > 1:
                shared = [label for label in levels[0] if all(label in labels for labels in levels)]
                for place, label in enumerate(shared):
                    cell = tuple(labels.index(label) for labels in levels)
                    table[cell] = count + place * (parameterization == "weighted_ising")
            numbers[term], owned[term] = table, range(count, max(count, table.max() + 1))
            count = owned[term].stop
        return cls(numbers, owned, ising, bases)

    @cached_property
    def count(self) -> int:
        return sum(map(len, self.owned.values()))

    def in_basis(self, term: Term) -> bool:
        """Whether the term is less than a full table."""
        return len(term) > 1 and not self.bases.keys().isdisjoint(term)

    def matrices(self, term: Term) -> list[Float[np.ndarray, "levels numbered"]]:
        """For each axis of the term's numbers, what each place along it is multiplied by at each level."""
        return [
            np.pad(self.bases[column], [(0, 0), (1, 0)])
            if column in self.bases and len(term) > 1
            else np.eye(length)
            for column, length in zip(term, self.numbers[term].shape, strict=True)
        ]

    def tables(self, parameters: Float[np.ndarray, " parameters"]) -> dict[Term, Component]:
        padded = np.append(parameters, 0.0)
        return {
            term: Component(
                padded[numbers[(slice(1, None),) * len(term)]],
                [matrix[:, 1:] for matrix in self.matrices(term)],
            )
            if self.in_basis(term)
            else Component(padded[numbers])
            for term, numbers in self.numbers.items()
        }

    def parameters(self, tables: Mapping[Term, Component]) -> Float[np.ndarray, " parameters"]:
        """The inverse of `tables`."""
        padded = np.zeros(self.count + 1)
        for term, numbers in self.numbers.items():
            padded[numbers[(slice(1 if self.in_basis(term) else 0, None),) * len(term)]] = tables[
                term
            ].weights
        return padded[:-1]

    def pack(
        self,
        covariance: Float[np.ndarray, "parameters parameters"],
        undetermined: Float[np.ndarray, "parameters directions"],
        df: float | None,
    ) -> Covariance:
        """The entries in the form in which they are saved."""
        basis = np.linalg.qr(undetermined)[0]
        return Covariance(
            values=tuple(covariance[self._kept].tolist()),
            undetermined=tuple((basis @ basis.T)[self._kept].tolist()) if basis.size else (),
            df=df,
            remaining=tuple(covariance[np.triu(~self._kept)].tolist())
            if self.count <= MOST_WITH_WHOLE_COVARIANCE
            else (),
        )

    def unpack(self, entries: Sequence[float]) -> Float[np.ndarray, "parameters parameters"]:
        """A symmetric matrix from the entries that `pack` kept."""
        matrix = np.zeros((self.count, self.count))
        matrix[self._kept] = matrix.T[self._kept] = entries
        return matrix

    def whole(self, covariance: Covariance) -> Float[np.ndarray, "parameters parameters"] | None:
        """The whole matrix, if it was kept."""
        matrix, remaining = self.unpack(covariance.values), np.triu(~self._kept)
        if np.count_nonzero(remaining) != len(covariance.remaining):
            return None
        matrix[remaining] = matrix.T[remaining] = covariance.remaining
        return matrix

    @cached_property
    def _kept(self) -> Bool[np.ndarray, "parameters parameters"]:
        involved = defaultdict(list)
        for term, owned in self.owned.items():
            for column in term:
                involved[column].extend(owned)
        kept = np.zeros((self.count, self.count), bool)
        for parameters in involved.values():
            kept[np.ix_(parameters, parameters)] = True
        return np.triu(kept)


def seen_levels(
    variables: Variables, unseen: Iterable[tuple[int, int]]
) -> tuple[Variables, list[Int[np.ndarray, " levels"]]]:
    """The variables without these levels, and the old codes of the levels that are left."""
    left_out = set(unseen)
    codes = [
        np.array([code for code in range(size) if (column, code) not in left_out], np.int64)
        for column, size in enumerate(variables.sizes)
    ]
    levels = (
        tuple(labels[code] for code in kept) for labels, kept in zip(variables.levels, codes, strict=True)
    )
    return Variables(variables.names, tuple(levels)), codes


def bases_of(
    factors: Sequence[Factors], sizes: Sequence[int], seen: Sequence[Int[np.ndarray, " levels"]]
) -> Bases:
    """A model's bases at these levels, for the columns in which they are narrower than a full table."""
    matrices = (matrix[codes] for matrix, codes in zip(unpack_bases(factors, sizes)[1], seen, strict=True))
    return {column: matrix for column, matrix in enumerate(matrices) if 0 < matrix.shape[1] < len(matrix) - 1}


def orthonormal(
    basis: Float[np.ndarray, "levels width"], shares: Float[np.ndarray, " levels"]
) -> Float[np.ndarray, "levels rank"]:
    """Uncorrelated functions with a mean of zero and a variance of one that span what the basis adds to a constant."""
    centred = basis - shares @ basis
    values, vectors = np.linalg.eigh(centred.T * shares @ centred)
    kept = values > 1e-10 * np.mean(basis**2)
    return centred @ vectors[:, kept] / np.sqrt(values[kept])
