"""Splitting an energy into terms, in a way that does not depend on how its tables were parameterized."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxhllm.factors.tensors import BasisFactors, Factors, expand, potentials, unpack_bases, unpack_tables
from jaxhllm.factors.terms import Term

Shares = Sequence[Float[np.ndarray, " levels"]]


class Component(NamedTuple):
    """A table, or weights whose axes are still to be multiplied by these matrices."""

    weights: Float[np.ndarray, " ..."]
    matrices: list[Float[np.ndarray, "levels width"]] | None = None

    def table(self) -> Float[np.ndarray, " *levels"]:
        return self.weights if self.matrices is None else np.asarray(expand(self.weights, self.matrices))

    def select(self, levels: Sequence[Int[np.ndarray, " chosen"]]) -> Component:
        """The same with only these levels of each variable."""
        if self.matrices is None:
            return Component(self.weights[np.ix_(*levels)])
        return Component(
            self.weights, [matrix[rows] for matrix, rows in zip(self.matrices, levels, strict=True)]
        )

    def transpose(self, axes: Sequence[int]) -> Component:
        return Component(
            self.weights.transpose(axes), self.matrices and [self.matrices[axis] for axis in axes]
        )

    def at(self, codes: Sequence[Int[np.ndarray, " ..."]]) -> Float[np.ndarray, " ..."]:
        """Its values where the variables have these codes, which are broadcast together."""
        shape = np.broadcast_shapes(*(column.shape for column in codes))
        if self.matrices is None or prod(map(len, self.matrices)) <= prod(shape):
            return self.table()[tuple(codes)]
        # Codes that vary along the last axis go last, since they multiply the size of all that follows.
        axes = sorted(range(len(codes)), key=lambda axis: codes[axis].shape[-1])
        values = self.weights.transpose(axes).ravel()
        for axis in axes:
            features = self.matrices[axis][codes[axis]]
            values = np.vecmat(features, values.reshape(*values.shape[:-1], features.shape[-1], -1))
        return values[..., 0]


def components(
    factors: Sequence[Factors], sizes: Sequence[int], shares: Shares | None = None
) -> dict[Term, Component]:
    """Each active term's and each variable's part of the energy, whose mean along every axis is zero.

    The means weigh each variable's levels by its `shares`, or else alike, which is sum-to-zero coding.
    """
    shares = shares or [np.full(size, 1 / size) for size in sizes]
    factors = potentials(jax.device_get(list(factors)))
    tables = unpack_tables([batch for batch in factors if not isinstance(batch, BasisFactors)], sizes)
    # A table is its own weights, in the basis of each level's indicator.
    found = {}
    for term, table in _gathered(tables, shares).items():
        for axis, variable in enumerate(term):
            table = table - np.expand_dims(_mean(table, axis, shares[variable]), axis)
        found[term] = Component(table)

    terms, matrices = unpack_bases(factors, sizes)
    means = [share @ matrix for share, matrix in zip(shares, matrices, strict=True)]
    matrices = [matrix - mean for matrix, mean in zip(matrices, means, strict=True)]
    for term, weights in _gathered(((term, np.asarray(weights)) for term, weights in terms), means).items():
        own = [matrices[variable][:, :width] for variable, width in zip(term, weights.shape, strict=True)]
        part = Component(weights, own)
        found[term] = Component(found[term].weights + part.table()) if term in found else part
    return found


def _gathered(terms: Iterable[tuple[Term, np.ndarray]], means: Shares) -> dict[Term, np.ndarray]:
    """Each term's weights, plus the mean of each of its super-terms over their other variables."""
    found: dict[Term, np.ndarray] = {}
    holders = defaultdict(set)

    def add(term: Term, weights: np.ndarray) -> None:
        found[term] = _padded_sum(found[term], weights) if term in found else weights
        for variable in term:
            holders[variable].add(term)

    for term, weights in terms:
        add(term, weights)
    # Taking one variable at a time reaches every sub-term by exactly one way.
    for variable in sorted(holders):
        for term in sorted(holders[variable] - {(variable,)}):
            axis = term.index(variable)
            add(term[:axis] + term[axis + 1 :], _mean(found[term], axis, means[variable]))
    return found


def _mean(weights: np.ndarray, axis: int, means: Float[np.ndarray, " width"]) -> np.ndarray:
    return np.moveaxis(weights, axis, -1) @ means[: weights.shape[axis]]


def _padded_sum(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if left.shape == right.shape:
        return left + right
    total = np.zeros(tuple(map(max, left.shape, right.shape, strict=True)))
    for part in (left, right):
        total[tuple(map(slice, part.shape))] += part
    return total
