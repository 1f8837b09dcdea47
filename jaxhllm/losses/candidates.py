"""The norm of the loss's gradient in the weights of terms that are not in the model.

Such a term can enter only if this norm is above lam times its weight in the penalty. The norms come from
the gradients in the monomials' coefficients, which `factors/layout.py` relates to the weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import pad
from jaxhllm._util.compiling import jit
from jaxhllm.factors.basis import Basis
from jaxhllm.factors.kronecker import along_axes
from jaxhllm.factors.layout import Layout, monomials
from jaxhllm.factors.term_arrays import TermArray, places
from jaxhllm.losses.fields import FieldKernel, Parents
from jaxhllm.losses.rows import Rows
from jaxhllm.losses.states import StateKernel

# One call extends this many batches of so many monomials. The numbers are fixed, so that it is compiled once.
_BATCHES, _BATCH = 16, 128
_PARENTS_PER_CALL = _BATCHES * _BATCH

# The indices of the terms that could enter, and for each the lam above which it could not.
type Excess = tuple[Int[np.ndarray, " failing"], Float[np.ndarray, " failing"]]


class Gradients(Protocol):
    """Gradient norms of many terms. A term may be listed more than once."""

    def above(self, weights: Float[np.ndarray, " orders"], lam: float) -> Excess:
        """The listed terms whose norm is above `lam * weights[order]`, the penalty on their order."""
        ...

    def terms(self, indices: Int[np.ndarray, " chosen"]) -> TermArray: ...

    def norms(self, terms: TermArray) -> Float[np.ndarray, " terms"]: ...


@dataclass(frozen=True)
class GridGradients:
    """The squared norms of all subsets of the variables. The bits of an index say which variables it has."""

    squares: Float[np.ndarray, " subsets"]
    variables: int
    loss: float

    def above(self, weights: Float[np.ndarray, " orders"], lam: float) -> Excess:
        ratios = (
            np.sqrt(self.squares) / weights[np.bitwise_count(np.arange(len(self.squares), dtype=np.int32))]
        )
        indices = np.flatnonzero(ratios > lam)
        return indices, ratios[indices]

    def terms(self, indices: Int[np.ndarray, " chosen"]) -> TermArray:
        terms = np.sort(
            np.where(indices[:, None] & self._bits[:-1], np.arange(self.variables), self.variables)
        )
        return TermArray(terms[:, : np.bitwise_count(indices).max(initial=2)], self.variables)

    def norms(self, terms: TermArray) -> Float[np.ndarray, " terms"]:
        return np.sqrt(self.squares[self._bits[terms.variables].sum(axis=1)])

    @property
    def _bits(self) -> Int[np.ndarray, " variables+1"]:
        """Each variable's bit, highest first, and then a zero for the padding of a `TermArray`."""
        return 2**self.variables >> np.arange(1, self.variables + 2)


@dataclass(frozen=True)
class ExtensionGradients:
    """Every term that adds one variable to a *parent*: a listed term or single variable."""

    squares: Float[np.ndarray, "parents variables"]
    parents: TermArray

    def above(self, weights: Float[np.ndarray, " orders"], lam: float) -> Excess:
        by_parent = weights[self.parents.orders + 1]
        limits = (max(lam, np.finfo(float).tiny) * by_parent) ** 2
        indices = np.flatnonzero(self.squares > limits.astype(self.squares.dtype)[:, None])
        return indices, np.sqrt(self.squares.ravel()[indices]) / by_parent[indices // self.squares.shape[1]]

    def terms(self, indices: Int[np.ndarray, " chosen"]) -> TermArray:
        parent, variable = np.divmod(indices, self.squares.shape[1])
        return TermArray(
            np.sort(np.column_stack([self.parents.variables[parent], variable])), self.squares.shape[1]
        )

    def norms(self, terms: TermArray) -> Float[np.ndarray, " terms"]:
        # A term is listed under each parent that is the term less one variable. Any of them will do.
        rows = np.where(terms.real, places(terms.face_keys(), self.parents.keys), -1)
        chosen = np.arange(len(terms)), rows.argmax(axis=1)
        return np.sqrt(self.squares[rows[chosen], terms.variables[chosen]].astype(float))


def grid_gradients(
    kernel: StateKernel,
    layout: Layout,
    coefficients: Float[np.ndarray, " coefficients"],
    rows: Rows,
) -> GridGradients:
    """All terms at once, by running the transform from coefficients to states backwards."""
    basis, parameterization = layout.basis, layout.parameterization
    value, grid, _ = jax.device_get(_on_grid(kernel, coefficients, rows))
    # An Ising term has one weight for all labels, so their gradients are added before squaring.
    if parameterization == "ising":
        squares = grid.sum(axis=0) ** 2
    elif parameterization == "weighted_ising":
        squares = np.sum(grid**2, axis=0)
    else:
        # Each axis is summed to two cells. Terms without the variable take its constant. Terms with it take its
        # features, and in full tables the constant too.
        lowest = 0 if parameterization == "full" else 1
        sums = [
            np.array([[np.arange(width + 1) == 0, (np.arange(width + 1) >= lowest) / divisor]])
            for width, divisor in zip(basis.widths, _divisors(basis), strict=True)
        ]
        squares = along_axes(sums, grid**2)[0]
    return GridGradients(squares, len(kernel.basis.sizes), float(value))


def extension_gradients(
    kernel: FieldKernel,
    layout: Layout,
    coefficients: Float[np.ndarray, " coefficients"],
    rows: Rows,
    parents: TermArray,
) -> ExtensionGradients:
    """The terms with one variable more than a parent. `parents` has the lowest order first.

    For full tables it must hold all its own subsets.
    """
    basis, parameterization, dtype = layout.basis, layout.parameterization, coefficients.dtype
    table = np.zeros((len(parents), parents.variable_count), dtype)
    for parent, channel, gradients in _monomial_gradients(kernel, basis, coefficients, rows, parents):
        gradients = gradients.reshape(len(parent), basis.channels, -1)[np.arange(len(parent)), channel]
        values = gradients if parameterization == "ising" else gradients**2
        # Sum over the monomials of each parent, and over the features of each new variable.
        first = np.flatnonzero(np.diff(parent, prepend=-1))
        table[parent[first]] += _sum_runs(_sum_runs(values, first, axis=0), basis.first, axis=1)
    if parameterization == "ising":
        table **= 2
    if parameterization == "full":
        _add_sub_terms(table, parents)
    table /= np.append(_divisors(basis), 1).astype(dtype)[parents.variables].prod(axis=1, keepdims=True)
    table /= _divisors(basis).astype(dtype)
    # A variable that the parent already has makes no new term.
    parent, axis = np.nonzero(parents.real)
    table[parent, parents.variables[parent, axis]] = 0
    return ExtensionGradients(table, parents)


def _divisors(basis: Basis) -> Int[np.ndarray, " variables"]:
    """A coefficient is its weight over the root of the product of these, over the term's variables."""
    return np.ones_like(basis.widths) if basis.is_ising or basis.is_standardized else np.array(basis.sizes)


def _sum_runs(values: np.ndarray, firsts: Int[np.ndarray, " runs"], axis: int) -> np.ndarray:
    return values if len(firsts) == values.shape[axis] else np.add.reduceat(values, firsts, axis=axis)


def _monomial_gradients(
    kernel: FieldKernel, basis: Basis, coefficients: np.ndarray, rows: Rows, parents: TermArray
) -> Iterator[
    tuple[
        Int[np.ndarray, " monomials"], Int[np.ndarray, " monomials"], Float[np.ndarray, "monomials features"]
    ]
]:
    """In batches: each monomial's parent and channel, and its gradient when multiplied by each feature."""
    parent, features, _ = monomials(basis, parents)
    depth = max(features.shape[1], _depth(kernel))
    factors = pad(features.T.astype(np.int32), depth, basis.features).T
    for start in range(0, len(parent), _PARENTS_PER_CALL):
        batch = slice(start, start + _PARENTS_PER_CALL)
        gradients = np.asarray(
            _on_fields(kernel, coefficients, rows, _in_batches(factors[batch], basis.features))[0]
        )
        yield (
            parent[batch],
            features[batch, 0] // basis.width,
            gradients[: len(parent[batch]), : basis.features],
        )


def _add_sub_terms(table: Float[np.ndarray, "parents variables"], parents: TermArray) -> None:
    """Add to each term's squared norm those of its sub-terms, in place, since a full table holds them all."""
    orders, faces = parents.orders, places(parents.face_keys(), parents.keys)
    higher = np.flatnonzero(orders > 1)
    # The parent's entry, which stands under its first face, covers the sub-terms without the new variable.
    table[higher] += table[faces[higher, 0], parents.variables[higher, 0], None]
    # After each pass, a row is the sum over the subsets that lack only variables up to that axis.
    for axis in range(faces.shape[1]):
        for order in range(orders.max(), max(axis, 1), -1):
            chosen = np.flatnonzero(orders == order)
            for batch in np.array_split(chosen, 1 + len(chosen) // _PARENTS_PER_CALL):
                table[batch] += table[faces[batch, axis]]


def grid_row_losses(kernel: StateKernel, coefficients: np.ndarray, rows: Rows) -> Float[np.ndarray, " rows"]:
    """The loss of each row, from the program that finds the gradients, so that no other is compiled."""
    return np.array(_on_grid(kernel, coefficients, rows)[2], float)


def field_row_losses(kernel: FieldKernel, coefficients: np.ndarray, rows: Rows) -> Float[np.ndarray, " rows"]:
    """Likewise for the kernel of fields."""
    none = _in_batches(np.zeros((0, _depth(kernel)), np.int32), 0)
    return np.array(_on_fields(kernel, coefficients, rows, none)[1], float)


def _in_batches(factors: Int[np.ndarray, "monomials depth"], constant: int) -> Parents:
    padded = pad(factors, _PARENTS_PER_CALL, constant).reshape(_BATCHES, _BATCH, -1)
    return Parents(padded.swapaxes(1, 2), np.array(-(-len(factors) // _BATCH), np.int32))


def _depth(kernel: FieldKernel) -> int:
    return kernel.tiles.contexts.shape[1] + 1


@jit
def _on_grid(kernel: StateKernel, coefficients: Array, rows: Rows) -> tuple[Array, Array, Array]:
    return *kernel.grid_gradient(coefficients, rows), kernel.row_losses(coefficients, rows)


@jit
def _on_fields(kernel: FieldKernel, coefficients: Array, rows: Rows, parents: Parents) -> tuple[Array, Array]:
    """The gradients of the parents' extensions, or with no parents the rows' losses. The other result is zero."""

    def gradients() -> Array:
        found = kernel.extension_gradients(coefficients, rows, parents)
        # In a conditional model a monomial has a coefficient for each covariate.
        return found[0] if len(found) == 1 else jnp.linalg.norm(found, axis=0)

    losses, dtype = jnp.zeros(len(rows.counts), coefficients.dtype), coefficients.dtype
    return jax.lax.cond(
        parents.used > 0,
        lambda: (gradients(), losses),
        lambda: (
            jnp.zeros((_PARENTS_PER_CALL, kernel.feature_count), dtype),
            kernel.row_losses(coefficients, rows),
        ),
    )
