"""Every kind of table becomes a pandas DataFrame on the way in, and answers go back in the kind that came."""

import os
from collections.abc import Hashable, Mapping
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from jaxhllm.data.variables import Variables, listed

# A pandas, polars or Arrow data frame, a cross-table, a Series of counts, a 2-D array, a SciPy sparse matrix
# or the path of a CSV, Parquet or Excel file. The columns of an array are named 0, 1, ...
type TableLike = Any

MAX_SPARSE_CELLS = 2**31


def as_frame(table: TableLike, known: Variables | None = None) -> pd.DataFrame:
    """A DataFrame with distinct column names. A file's cells are read as the `known` levels that they spell."""
    if isinstance(table, pd.DataFrame):
        frame = _without_arrow_dictionaries(table)
    elif isinstance(table, pd.Series) and None not in table.index.names:
        frame = table.to_frame("count" if table.name is None else table.name)
    elif isinstance(table, str | os.PathLike):
        from jaxhllm.data.files import read_file

        frame = read_file(table, levels=dict(zip(known.names, known.levels, strict=True)) if known else None)
    elif (foreign := _foreign(table)) is not None:
        frame = pd.DataFrame({column.name: _from_foreign(column) for column in foreign.iter_columns()})
    else:
        frame = _from_array(table)
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()].unique()
        raise ValueError(f"More than one column is named {listed(repeated)}. Give each its own name.")
    return frame


def is_frame(table: Any) -> bool:
    """Whether this is a data frame of any library, so that its columns have names."""
    return isinstance(table, pd.DataFrame) or _foreign(table) is not None


def has_no_names(table: Any) -> bool:
    """Whether this is an array, a sparse matrix or a list of rows."""
    return not (is_frame(table) or isinstance(table, pd.Series | str | os.PathLike))


def series_like(answer: pd.Series, table: TableLike) -> Any:
    """A value for each row of the table: a Series of the table's library, or an array for an array."""
    if isinstance(table, pd.DataFrame | str | os.PathLike):
        return answer
    if (foreign := _foreign(table)) is not None:
        return _to_foreign(answer, str(answer.name), foreign).to_native()
    return answer.to_numpy(copy=True)


def with_columns(table: TableLike, frame: pd.DataFrame, columns: Mapping[Hashable, Any]) -> Any:
    """A copy of `frame`, which is `as_frame(table)`, with some columns replaced.

    A polars or Arrow table gives one of the same kind, whose other columns are untouched.
    """
    if (foreign := _foreign(table)) is not None:
        new = [_to_foreign(pd.Series(values), str(name), foreign) for name, values in columns.items()]
        return foreign.with_columns(new).to_native()
    frame = frame.copy()
    for name, values in columns.items():
        frame[name] = pd.Series(values, frame.index, dtype=values.dtype)
    return frame


def _foreign(table: Any) -> Any:
    """A narwhals DataFrame if this is a data frame of a library other than pandas, or else None."""
    if isinstance(table, pd.DataFrame | list | tuple | str | os.PathLike) or hasattr(table, "dtype"):
        return None
    import narwhals.stable.v2 as nw

    frame = nw.from_native(table, pass_through=True)
    if frame is table:
        # An Arrow record batch is no frame to narwhals, but it offers Arrow's interface for streams.
        return (
            nw.from_arrow(table, backend="pyarrow")
            if hasattr(table, "__arrow_c_stream__") and hasattr(table, "schema")
            else None
        )
    return frame.collect() if isinstance(frame, nw.LazyFrame) else frame


def _from_foreign(column: Any) -> Any:
    """A narwhals Series as a pandas array. Its own `to_pandas` needs pyarrow, which polars users may lack."""
    import narwhals.stable.v2 as nw

    values, dtype = column.drop_nulls().to_numpy(), column.dtype
    if values.ndim != 1:
        values = np.fromiter(map(tuple, values), object, len(values))
    if dtype == nw.Enum:
        values = pd.Categorical(values, dtype.categories, ordered=True)
    elif dtype == nw.Categorical:
        # Only Arrow declares levels. Those of polars are in the order in which they were first seen.
        declared = column.cat.get_categories().to_list() if column.implementation.is_pyarrow() else None
        values = pd.Categorical(values, declared, ordered=nw.is_ordered_categorical(column))
    elif dtype == nw.Datetime and dtype.time_zone:
        values = pd.to_datetime(values, utc=True).tz_convert(dtype.time_zone).array
    return _with_gaps(values, column.is_null().to_numpy())


def _to_foreign(values: pd.Series, name: str, foreign: Any) -> Any:
    """A narwhals Series for the frame `foreign`. It keeps the type of the column of that name, if it can."""
    import narwhals.stable.v2 as nw

    backend, dtype = foreign.implementation, foreign.schema.get(name)
    categorical = isinstance(values.dtype, pd.CategoricalDtype)
    if categorical and dtype != nw.Categorical:
        ordered = values.cat.ordered and values.cat.categories.inferred_type == "string"
        dtype = nw.Enum(values.cat.categories) if ordered and not backend.is_pyarrow() else None
    elif dtype == nw.Unknown or (dtype is not None and dtype.is_integer() and values.dtype.kind == "f"):
        # A column of nulls has no type, and fractions must not be cut off.
        dtype = None
    if not backend.is_pyarrow():
        series = nw.new_series(
            name, values.astype(object).where(values.notna(), None).tolist(), backend=backend
        )
        return series if dtype is None else series.cast(dtype)
    series = nw.new_series(name, values, backend=backend).to_native()
    # Narwhals has one type for several of Arrow's, so the cast is Arrow's own.
    series = series if dtype is None else series.cast(foreign[name].to_native().type)
    return nw.from_native(series, series_only=True).alias(name)


def _without_arrow_dictionaries(frame: pd.DataFrame) -> pd.DataFrame:
    """pandas can hold Arrow dictionaries, but sees the order of their levels only in a Categorical."""
    for place, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, pd.ArrowDtype) and dtype.name.startswith("dictionary"):
            frame = frame.copy(deep=False)
            frame.isetitem(place, frame.iloc[:, place].array.__arrow_array__().to_pandas().array)  # pyright: ignore[reportAttributeAccessIssue]
    return frame


def _from_array(table: Any) -> pd.DataFrame:
    table = _densified(table) if hasattr(table, "tocsc") else table
    array = np.asarray(table, dtype=None if hasattr(table, "dtype") else object)
    if array.ndim != 2:
        raise ValueError(
            "The table must be a data frame, a Series of counts with a named index, a 2-D array or the path of "
            f"a file, but got a {type(table).__name__} with shape {array.shape}. Give one row per observation."
        )
    if np.ma.is_masked(table):
        columns = (_with_gaps(column.compressed(), column.mask) for column in np.ma.array(table).T)
        return pd.DataFrame(dict(enumerate(columns)))
    return pd.DataFrame(array, copy=False).infer_objects()


def _with_gaps(values: Any, gaps: np.ndarray) -> Any:
    """The values spread over the places that are not gaps. Integers and booleans get pandas' nullable types."""
    if not gaps.any():
        return values
    array = pd.array(values) if values.dtype.kind in "iub" else pd.Series(values).array
    return array.take(np.where(gaps, -1, np.cumsum(~gaps) - 1), allow_fill=True)


def _densified(matrix: Any) -> np.ndarray:
    """A sparse matrix with its zeros written out, in one byte a cell where its values allow."""
    if prod(matrix.shape) > MAX_SPARSE_CELLS:
        raise ValueError(
            f"The sparse matrix has shape {matrix.shape}, and the limit is {MAX_SPARSE_CELLS:,} cells, zeros "
            "included. Drop its rarest columns, or take a sample of its rows."
        )
    # Converting adds up entries that are given twice.
    matrix = matrix.tocsr()
    small = matrix.dtype != bool and np.isin(matrix.data, np.arange(-128, 128)).all()
    return (matrix.astype(np.int8) if small else matrix).toarray(order="F")
