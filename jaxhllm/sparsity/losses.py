"""Losses of linear models, as pytrees, so that new data of the same shape compiles nothing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxhllm._util.arrays import AnyArray, dot, pad, pad_indices, sum_by, take
from jaxhllm.data.matrices import is_sparse
from jaxhllm.losses.logistic import logistic_loss
from jaxhllm.sparsity.regression import LossName, read_rows

Loss = Callable[[Float[Array, " size"]], Float[Array, ""]]


class SparseMatrix(eqx.Module):
    """A matrix as a list of entries. One whose row is past the end is padding."""

    row: Int[AnyArray, " entries"]
    column: Int[AnyArray, " entries"]
    values: Float[AnyArray, " entries"]
    shape: tuple[int, int] = eqx.field(static=True)

    @classmethod
    def of(cls, matrix: Any, *, entries: int | None = None, columns: int | None = None) -> Self:
        """From a SciPy matrix, padded to this many entries and columns."""
        matrix = matrix.tocsr(copy=True)
        matrix.sum_duplicates()
        matrix = matrix.tocoo()
        length: int = matrix.nnz if entries is None else entries
        row, column = (pad_indices(indices, length) for indices in (matrix.row, matrix.col))
        return cls(row, column, pad(matrix.data, length), (matrix.shape[0], columns or matrix.shape[1]))


type DeviceMatrix = SparseMatrix | Float[AnyArray, "rows columns"]


def times(matrix: DeviceMatrix, x: Float[AnyArray, " columns"]) -> Float[Array, " rows"]:
    if isinstance(matrix, SparseMatrix):
        return sum_by(matrix.row, matrix.values * take(x, matrix.column), matrix.shape[0])
    return dot(matrix, x)


class _LinearLoss(eqx.Module):
    X: DeviceMatrix
    y: Float[AnyArray, " rows"]
    weights: Float[AnyArray, " rows"]
    intercept: bool = eqx.field(static=True)
    _name: ClassVar[LossName]

    def __init__(self, X: Any, y: Any, *, counts: ArrayLike | None = None, intercept: bool = False) -> None:
        X, self.y, weights = read_rows(X, y, counts, self._name)
        self.weights = weights.astype(X.dtype)
        self.X = SparseMatrix.of(X) if is_sparse(X) else X
        self.intercept = intercept

    @property
    def size(self) -> int:
        """The number of params, which are one for each column, and then the intercept if there is one."""
        return self.X.shape[1] + self.intercept

    def predictions(self, params: Float[Array, " size"]) -> Float[Array, " rows"]:
        """`X @ w + b` at these params.

        >>> SquaredLoss([[1.0], [2.0]], [1.0, 4.0], intercept=True).predictions(jnp.array([2.0, 1.0])).tolist()
        [3.0, 5.0]
        """
        if params.shape != (self.size,):
            raise ValueError(
                f"The loss takes {self.size} params, but got shape {params.shape}. Start from np.zeros(loss.size)."
            )
        return times(self.X, params[:-1]) + params[-1] if self.intercept else times(self.X, params)


class SquaredLoss(_LinearLoss):
    """The mean of `(y - X @ w - b)**2 / 2`, as a function of the params.

    Args:
        X: An array or a SciPy sparse matrix.
        y: One value for each row.
        counts: The weight of each row.
        intercept: Whether there is a `b`. It is the last param.

    >>> float(SquaredLoss([[1.0], [2.0]], [1.0, 4.0])(jnp.array([1.0])))
    1.0
    """

    _name = "squared"
    # Type checkers would otherwise make up a constructor from the fields.
    __init__ = _LinearLoss.__init__

    def __call__(self, params: Float[Array, " size"]) -> Float[Array, ""]:
        return jnp.sum(self.weights * (self.predictions(params) - self.y) ** 2) / 2


class LogisticLoss(_LinearLoss):
    """The mean of `log(1 + exp(z)) - y * z`, where `z = X @ w + b` and `y` is 0 or 1.

    It takes the arguments of `SquaredLoss`.

    >>> round(float(LogisticLoss([[1.0], [2.0]], [0, 1])(jnp.zeros(1))), 3)
    0.693
    """

    _name = "logistic"
    __init__ = _LinearLoss.__init__

    def __call__(self, params: Float[Array, " size"]) -> Float[Array, ""]:
        return jnp.sum(self.weights * logistic_loss(self.predictions(params), self.y))


def centered(loss: Loss, size: int, free: Bool[Array, ""]) -> tuple[Loss, Float[Array, " size"]]:
    """A linear loss with its columns centred if its intercept is `free`, and the means that were subtracted.

    A column with a large mean is nearly parallel to the intercept, which slows every solver. Any other loss
    comes back as it is.
    """
    if not isinstance(loss, SquaredLoss | LogisticLoss) or not loss.intercept:
        return loss, jnp.zeros(size)
    # Means are taken about one row, so that a constant column becomes exactly zero.
    X, pivot = loss.X, jnp.argmax(loss.weights)
    if isinstance(X, SparseMatrix):
        first = sum_by(X.column, X.values * (X.row == pivot), size - 1)
        rest = sum_by(X.column, take(loss.weights, X.row) * (X.values - take(first, X.column)), size - 1)
        # Only a column with no zeros can be centred without adding entries.
        full = jnp.bincount(X.column, length=size - 1) == X.shape[0]
        means = jax.lax.stop_gradient((first + rest) * full * free)
        X = replace(X, values=X.values - take(means, X.column))
    else:
        means = jax.lax.stop_gradient((X[pivot] + dot(loss.weights, X - X[pivot])) * free)
        X = X - means
    return eqx.tree_at(lambda loss: loss.X, loss, X), jnp.append(means, 0)


class _Restricted(eqx.Module):
    """Any loss as a function of some of its params."""

    loss: Loss
    indices: Int[np.ndarray, " capacity"]
    size: int = eqx.field(static=True)

    def __call__(self, params: Float[Array, " capacity"]) -> Float[Array, ""]:
        return self.loss(sum_by(self.indices, params, self.size))


def restricted(loss: Loss, indices: Int[np.ndarray, " kept"], size: int, capacity: int) -> Loss:
    """The loss of these params, padded to `capacity`, with the others at zero."""
    if not isinstance(loss, SquaredLoss | LogisticLoss) or isinstance(loss.X, SparseMatrix):
        return _Restricted(loss, pad_indices(indices, capacity), size)
    # Copying the columns makes each evaluation as cheap as the support is small.
    columns = indices[indices < loss.X.shape[1]]
    X = np.zeros((loss.X.shape[0], capacity), loss.X.dtype)
    X[:, : len(columns)] = np.asarray(loss.X)[:, columns]
    X[:, len(columns) : len(indices)] = 1
    return type(loss)(X, loss.y, counts=loss.weights, intercept=False)
