"""Losses of linear models, as pytrees, so that new data of the same shape compiles nothing."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxhllm.arrays import AnyArray, dot, pad, pad_indices, sum_by, take
from jaxhllm.sparsity.inputs import check_data, is_sparse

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
        matrix = matrix.tocsr().tocoo()
        length: int = matrix.nnz if entries is None else entries
        row, column = (pad_indices(indices, length) for indices in (matrix.row, matrix.col))
        return cls(row, column, pad(matrix.data, length), (matrix.shape[0], columns or matrix.shape[1]))


Matrix = SparseMatrix | Float[AnyArray, "rows columns"]


def times(matrix: Matrix, x: Float[AnyArray, " columns"]) -> Float[Array, " rows"]:
    if isinstance(matrix, SparseMatrix):
        return sum_by(matrix.row, matrix.values * take(x, matrix.column), matrix.shape[0])
    return dot(matrix, x)


class _LinearLoss(eqx.Module):
    X: Matrix
    y: Float[AnyArray, " rows"]
    weights: Float[AnyArray, " rows"]
    intercept: bool = eqx.field(static=True)

    def __init__(self, X: Any, y: Any, *, weights: ArrayLike | None = None, intercept: bool = False) -> None:
        X, self.y, self.weights = check_data(X, y, weights, labels=isinstance(self, LogisticLoss))
        self.X = SparseMatrix.of(X) if is_sparse(X) else X
        self.intercept = intercept

    @property
    def size(self) -> int:
        """The number of params: one for each column, and then the intercept if there is one."""
        return self.X.shape[1] + self.intercept

    def predictions(self, params: Float[Array, " size"]) -> Float[Array, " rows"]:
        if params.shape != (self.size,):
            raise ValueError(
                f"The loss takes {self.size} params, but got shape {params.shape}. Start from np.zeros(loss.size)."
            )
        return times(self.X, params[:-1]) + params[-1] if self.intercept else times(self.X, params)


class SquaredLoss(_LinearLoss):
    """The weighted mean of `(y - X @ w - b)**2 / 2`. `X` is an array or a SciPy sparse matrix.

    >>> float(SquaredLoss([[1.0], [2.0]], [1.0, 4.0])(jnp.array([1.0])))
    1.0
    """

    def __call__(self, params: Float[Array, " size"]) -> Float[Array, ""]:
        return jnp.sum(self.weights * (self.predictions(params) - self.y) ** 2) / 2


class LogisticLoss(_LinearLoss):
    """The weighted mean of `log(1 + exp(z)) - y * z`, where `z = X @ w + b` and `y` is 0 or 1.

    >>> round(float(LogisticLoss([[1.0], [2.0]], [0, 1])(jnp.zeros(1))), 3)
    0.693
    """

    def __call__(self, params: Float[Array, " size"]) -> Float[Array, ""]:
        return jnp.sum(self.weights * jax.nn.softplus((1 - 2 * self.y) * self.predictions(params)))


class _Embedded(eqx.Module):
    loss: Loss
    indices: Int[np.ndarray, " capacity"]
    size: int = eqx.field(static=True)

    def __call__(self, params: Float[Array, " capacity"]) -> Float[Array, ""]:
        return self.loss(sum_by(self.indices, params, self.size))


def restricted(loss: Loss, indices: Int[np.ndarray, " kept"], size: int, capacity: int) -> Loss:
    """The loss of these params, padded to `capacity`, with the others at zero."""
    if not isinstance(loss, SquaredLoss | LogisticLoss) or isinstance(loss.X, SparseMatrix):
        return _Embedded(loss, pad_indices(indices, capacity), size)
    columns = indices[indices < loss.X.shape[1]]
    X = np.zeros((loss.X.shape[0], capacity), loss.X.dtype)
    X[:, : len(columns)] = np.asarray(loss.X)[:, columns]
    X[:, len(columns) : len(indices)] = 1
    return type(loss)(X, loss.y, weights=loss.weights, intercept=False)
