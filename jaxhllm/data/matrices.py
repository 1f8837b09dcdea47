"""The one place that turns what users pass as numbers into checked arrays of floats.

Several messages contain a phrase that scikit-learn's checks of estimators look for.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Float

# A NumPy array, a SciPy sparse array in CSR or CSC form, or a JAX array that came in as one.
type Matrix = Any

# Two correlations that differ by this much are equal up to rounding, also in single precision.
_ASYMMETRY = 1e-6


def read_matrix(
    X: Any,
    name: str = "X",
    *,
    columns: Sequence[Hashable] | None = None,
    sparse: bool = False,
    missing: bool = False,
    dtype: type | None = float,
) -> Matrix:
    """A table of finite numbers with at least one row and one column. It may share its memory with `X`.

    Args:
        X: A pandas, polars or Arrow frame, an array, nested lists or a SciPy sparse matrix.
        name: What messages call it.
        columns: The columns to take from a frame, in this order. An array is taken as it is.
        sparse: Whether a sparse matrix is allowed. It then stays sparse.
        missing: Whether cells may be missing. They become NaN.
        dtype: That of the result. With None, floats keep their precision and a JAX array stays one.

    >>> read_matrix([[1, None]], missing=True)
    array([[ 1., nan]])
    """
    names = column_names(X)
    if names is not None:
        X, names = _from_frame(X, name, columns), names if columns is None else columns
    if is_sparse(X) and not sparse:
        raise ValueError(f"{name} is sparse, and a dense table is needed here. Pass {name}.toarray().")
    values = _as_floats(X, name, dtype)
    check_shape(values.shape, name)
    if (cell := _first_bad_cell(values, missing)) is not None:
        row, column = cell
        raise ValueError(
            f"{name} has {_describe(values[row, column])} in row {row} of column "
            f"{column if names is None else names[column]!r}. Fill it in, or drop the row."
        )
    return values


def read_numbers(values: Any, name: str, *, dtype: type | None = None) -> Any:
    """An array of finite floats, of any shape. `name` and `dtype` are as in `read_matrix`."""
    array = _as_floats(values, name, dtype)
    if (cell := _first_bad_cell(array, missing=False)) is not None:
        raise ValueError(f"{name} has {_describe(array[cell])} at {list(cell)}. Fill it in, or remove it.")
    return array


def read_weights(weights: Any, rows: int, name: str = "sample_weight") -> Float[np.ndarray, " rows"]:
    """One weight for each row, by position: none negative, and not all zero. None gives ones."""
    if weights is None:
        return np.ones(rows)
    weights = read_numbers(weights, name, dtype=float)
    if weights.shape != (rows,):
        raise ValueError(f"{name} has shape {weights.shape}. Give one weight for each of the {rows} rows.")
    if not is_traced(weights) and (weights.min() < 0 or not weights.any()):
        raise ValueError(f"The weights in {name} must not be negative, nor all zero.")
    return weights


def check_shape(shape: tuple[int, ...], name: str) -> None:
    """Refuse anything but a table with at least one row and one column."""
    if len(shape) != 2:
        raise ValueError(
            f"{name} has shape {shape}. Reshape your data to one row for each observation and one column "
            "for each feature."
        )
    if 0 in shape:
        lacking = "feature(s)" if shape[0] else "sample(s)"
        raise ValueError(f"{name} has 0 {lacking} (shape={shape}) while a minimum of 1 is required.")


def column_names(X: Any) -> tuple[Hashable, ...] | None:
    """The names of a frame's columns, or None for anything that is not a frame."""
    names = getattr(X, "column_names" if hasattr(type(X), "column_names") else "columns", None)
    return None if names is None else tuple(names)


def is_sparse(X: Any) -> bool:
    # Asking SciPy would import it.
    return hasattr(type(X), "tocsc")


def is_symmetric(values: Float[np.ndarray, "rows columns"]) -> bool:
    """Up to rounding. An entry near zero can be nothing else, so it is measured against the diagonal."""
    if values.shape[0] != values.shape[1]:
        return False
    deviations = np.sqrt(np.abs(np.nan_to_num(values.diagonal())))
    return np.allclose(values, values.T, atol=_ASYMMETRY * np.outer(deviations, deviations))


def is_traced(*values: Any) -> bool:
    """Whether any value is being traced by JAX, so that its numbers cannot be looked at."""
    return any(isinstance(value, Tracer) for value in values)


def _from_frame(frame: Any, name: str, columns: Sequence[Hashable] | None) -> np.ndarray:
    # Whoever passes only arrays does not wait for pandas to load.
    import pandas as pd

    from jaxhllm.data.variables import Variables, listed, plain

    if not isinstance(frame, pd.DataFrame):
        frame = pd.DataFrame({column: np.asarray(frame[column]) for column in column_names(frame) or ()})
    if columns is not None and tuple(frame.columns) != tuple(columns):
        places = Variables(tuple(columns), ()).places_in(frame.columns)
        if absent := [column for column, place in zip(columns, places, strict=True) if place is None]:
            raise ValueError(f"{name} lacks the column(s) {listed(absent)}. Columns are matched by name.")
        frame = frame.iloc[:, np.array(places)]
    if all(dtype.kind in "biuf" for dtype in frame.dtypes):
        return frame.to_numpy(float, na_value=np.nan)
    # Going through objects keeps dates from being read as nanoseconds.
    numbers = frame.astype(object).apply(pd.to_numeric, errors="coerce")
    for row, column in np.argwhere(numbers.isna().to_numpy() & frame.notna().to_numpy())[:1].tolist():
        raise ValueError(
            f"Column {plain(frame.columns[column])!r} holds {frame.iloc[row, column]!r}, which is not a "
            "number. Encode or drop the column, or leave such cells empty."
        )
    return numbers.to_numpy(na_value=np.nan)


def _as_floats(values: Any, name: str, dtype: type | None) -> Any:
    if is_traced(values) or (isinstance(values, jax.Array) and dtype is None and values.dtype.kind == "f"):
        return values.astype(jnp.result_type(values, float))
    if isinstance(values, np.ma.MaskedArray):
        values = values.astype(float).filled(np.nan)
    try:
        array: Any = _compressed(values) if is_sparse(values) else np.asarray(values)
        if array.dtype.kind in "cmM":
            raise ValueError(
                f"{'Complex' if array.dtype.kind == 'c' else 'Date and time'} data not supported"
            )
        return array.astype(dtype or (array.dtype if array.dtype.kind == "f" else float), copy=False)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{name} must hold real numbers ({error}). Encode text or dictionaries first, as with "
            "scikit-learn's OneHotEncoder or DictVectorizer."
        ) from error


def _compressed(matrix: Any) -> Any:
    from scipy.sparse import csc_array, csr_array

    return csc_array(matrix) if matrix.format == "csc" else csr_array(matrix)


def _first_bad_cell(values: Any, missing: bool) -> tuple[int, ...] | None:
    """The index of an infinite cell, or of a NaN unless cells may be `missing`."""
    if is_traced(values):
        return None
    cells = values.data if is_sparse(values) else np.asarray(values)
    good = ~np.isinf(cells) if missing else np.isfinite(cells)
    if good.all():
        return None
    first = np.argmin(good)
    if is_sparse(values):
        return tuple(int(axis[first]) for axis in values.tocoo().coords)
    return tuple(map(int, np.unravel_index(first, cells.shape)))


def _describe(value: Any) -> str:
    return "NaN" if np.isnan(value) else "infinity"
