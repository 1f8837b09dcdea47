"""The norm of the loss's gradient in the weights of terms that are not in the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, groupby
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm.arrays import pad
from jaxhllm.factors.kronecker import along_axes
from jaxhllm.factors.layout import monomials
from jaxhllm.factors.terms import Term, as_array, faces
from jaxhllm.hierarchical.problem import Problem
from jaxhllm.losses.fields import FieldLoss
from jaxhllm.losses.rows import Rows
from jaxhllm.losses.states import StateLoss

# Monomials that one call extends. The number is fixed, so that the call is compiled once.
_PARENTS_PER_CALL = 1024


class Gradients(Protocol):
    """Gradient norms of many terms. A term may be listed more than once."""

    @property
    def norms(self) -> Float[np.ndarray, " listed"]: ...

    @property
    def orders(self) -> Int[np.ndarray, " listed"]: ...

    def term(self, index: int) -> Term: ...

    def index(self, term: Term) -> int: ...


@dataclass(frozen=True)
class GridGradients:
    """Every term that there is. The bits of an index say which variables it has."""

    norms: Float[np.ndarray, " subsets"]
    variables: int
    loss: float

    @property
    def orders(self) -> Int[np.ndarray, " subsets"]:
        return np.bitwise_count(np.arange(len(self.norms))).astype(np.int16)

    def term(self, index: int) -> Term:
        return tuple(
            variable for variable in range(self.variables) if index >> (self.variables - 1 - variable) & 1
        )

    def index(self, term: Term) -> int:
        return sum(1 << (self.variables - 1 - variable) for variable in term)


@dataclass(frozen=True)
class ExtensionGradients:
    """Every parent with every further variable."""

    table: Float[np.ndarray, "parents variables"]
    parents: Sequence[Term]

    @property
    def norms(self) -> Float[np.ndarray, " listed"]:
        return self.table.ravel()

    @property
    def orders(self) -> Int[np.ndarray, " listed"]:
        return np.repeat(
            np.array([len(parent) + 1 for parent in self.parents], np.int16), self.table.shape[1]
        )

    def term(self, index: int) -> Term:
        parent, variable = divmod(index, self.table.shape[1])
        return tuple(sorted((*self.parents[parent], variable)))

    def index(self, term: Term) -> int:
        rows = (
            (self._rows.get(face), variable)
            for face, variable in zip(faces(term), reversed(term), strict=True)
        )
        return next(row * self.table.shape[1] + variable for row, variable in rows if row is not None)

    @cached_property
    def _rows(self) -> dict[Term, int]:
        return {parent: row for row, parent in enumerate(self.parents)}


def grid_gradients(problem: Problem, params: Float[np.ndarray, " params"]) -> GridGradients:
    """All terms at once, by running the transform from coefficients to states backwards."""
    design, objective = problem.design, problem.objective
    loss = objective.loss
    if not isinstance(loss, StateLoss):
        loss = StateLoss.of(problem.layout, lambda *_: objective.coefficient_count, pseudo=True)
    value, grid = jax.device_get(_grid_gradient(loss, objective.coefficients(params), problem.rows))
    parameterization = design.options.parameterization
    if parameterization == "ising":
        squares = grid.sum(axis=0) ** 2
    elif parameterization == "weighted_ising":
        squares = np.sum(grid**2, axis=0)
    else:
        # Each axis is summed to two cells: the constant alone, and all that a table with this axis has.
        lowest = 0 if parameterization == "full" else 1
        sums = [
            np.array([[np.arange(size) == 0, (np.arange(size) >= lowest) / size]])
            for size in design.basis.sizes
        ]
        squares = along_axes(sums, grid**2)[0]
    return GridGradients(np.sqrt(squares), len(design.columns), float(value))


def extension_gradients(
    problem: Problem, params: Float[np.ndarray, " params"], parents: Sequence[Term], dtype: np.dtype
) -> ExtensionGradients:
    """The terms with one variable more than a parent. `parents` holds all its subsets, lowest order first."""
    design = problem.design
    basis, parameterization = design.basis, design.options.parameterization
    table = np.zeros((len(parents), len(basis.sizes)))
    for parent, channel, gradients in _monomial_gradients(problem, params, parents, dtype):
        gradients = gradients.reshape(len(parent), basis.channels, -1)[np.arange(len(parent)), channel]
        values = gradients if parameterization == "ising" else gradients**2
        first = np.flatnonzero(np.diff(parent, prepend=-1))
        table[parent[first]] += np.add.reduceat(np.add.reduceat(values, basis.first, axis=1), first, axis=0)
    if parameterization == "ising":
        table **= 2
    if parameterization == "full":
        table = _add_sub_terms(table, parents)
    variables = as_array(parents, len(basis.sizes))
    if basis.labels is None:
        table /= np.append(basis.sizes, 1.0)[variables].prod(axis=1, keepdims=True) * basis.sizes
    parent, axis = np.nonzero(variables < len(basis.sizes))
    table[parent, variables[parent, axis]] = 0
    return ExtensionGradients(np.sqrt(table), parents)


def _monomial_gradients(
    problem: Problem, params: np.ndarray, parents: Sequence[Term], dtype: np.dtype
) -> Iterator[
    tuple[
        Int[np.ndarray, " monomials"], Int[np.ndarray, " monomials"], Float[np.ndarray, "monomials features"]
    ]
]:
    """In batches: each monomial's parent and channel, and its gradient when multiplied by each feature."""
    basis, objective = problem.design.basis, problem.objective
    assert isinstance(objective.loss, FieldLoss)
    parent, features, _ = monomials(basis, parents)
    depth = max(features.shape[1], objective.loss.tiles.contexts.shape[1] + 1)
    factors = pad(features.T.astype(np.int32), depth, basis.features).T
    coefficients = objective.coefficients(params).astype(dtype)
    for start in range(0, len(parent), _PARENTS_PER_CALL):
        batch = slice(start, start + _PARENTS_PER_CALL)
        padded = pad(factors[batch], _PARENTS_PER_CALL, basis.features).T
        gradients = np.asarray(_extension_gradients(objective.loss, coefficients, problem.rows, padded))
        yield parent[batch], features[batch, 0] // basis.width, gradients[: len(parent[batch])]


def _add_sub_terms(table: Float[np.ndarray, "parents variables"], parents: Sequence[Term]) -> np.ndarray:
    """A full table has a part for each of its sub-terms, with or without the new variable."""
    position = {parent: index for index, parent in enumerate(parents)}
    own = np.array([table[position[parent[1:]], parent[0]] if len(parent) > 1 else 0.0 for parent in parents])
    parts, sums = table + own[:, None], []
    for order, group in groupby(parents, key=len):
        subsets = [
            [position[subset] for size in range(order) for subset in combinations(parent, size + 1)]
            for parent in group
        ]
        sums.append(sum(parts[column] for column in np.transpose(subsets)))
    return np.concatenate(sums)


@jax.jit
def _grid_gradient(loss: StateLoss, coefficients: Array, rows: Rows) -> tuple[Array, Array]:
    return loss.grid_gradient(coefficients, rows)


@jax.jit
def _extension_gradients(loss: FieldLoss, coefficients: Array, rows: Rows, parents: Array) -> Array:
    """Where a monomial has copies, the norm over them."""
    gradients = loss.extension_gradients(coefficients, rows, parents)
    return gradients[0] if len(gradients) == 1 else jnp.linalg.norm(gradients, axis=0)
