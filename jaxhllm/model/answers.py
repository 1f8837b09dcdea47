"""Turn the results of inference into what users get: in their own labels, marked as exact or approximate.

Inference gives an `Answer`, which holds plain arrays and, if it sampled, standard errors and diagnostics of
its Markov chains. Users find those in a dictionary `attrs`, as on a pandas object: see `attrs_of`.
"""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxhllm._util.messages import warn
from jaxhllm.data.frames import TableLike, is_frame, series_like, with_columns
from jaxhllm.data.variables import Variables
from jaxhllm.inference.approximate import Answer


class MixingWarning(UserWarning):
    """The Markov chains behind an approximate answer disagree, or a few carry nearly all the weight."""


class Estimate(float):
    """A float that says whether it is exact or was estimated by sampling.

    If it is approximate, `attrs` also has the sampler's diagnostics: `mixed`, `r_hat` and `effective_share`.

    >>> import jaxhllm as hllm
    >>> model = hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])
    >>> entropy = model.entropy()
    >>> entropy.approximate, entropy.standard_error
    (False, 0.0)
    """

    attrs: dict[str, Any]

    @property
    def approximate(self) -> bool:
        """Whether it was estimated by sampling."""
        return self.attrs["approximate"]

    @property
    def standard_error(self) -> float:
        """Zero if it is exact."""
        return self.attrs.get("standard_error", 0.0)

    def __repr__(self) -> str:
        return f"{self:.6g} ± {self.standard_error:.2g} (approximate)" if self.approximate else str(self)

    def __str__(self) -> str:
        return float.__repr__(self)


class ApproximateArray(np.ndarray):
    """An approximate answer for rows that came as an array. A plain array could not hold `attrs`."""

    attrs: dict[str, Any]

    def __array_finalize__(self, source: np.ndarray | None) -> None:
        """Slices and copies keep the `attrs`, as those of a Series do."""
        self.attrs = dict(getattr(source, "attrs", {"approximate": True}))


def as_number(answer: Answer) -> Estimate:
    """The one value of an answer, with its `attrs`."""
    number = Estimate(answer.values[0])
    number.attrs = attrs_of(answer)
    if answer.errors is not None:
        number.attrs["standard_error"] = float(answer.errors[0])
    return number


def labelled[Labelled: (pd.Series, pd.DataFrame)](result: Labelled, answer: Answer) -> Labelled:
    """The result, with `attrs` that say whether it is approximate."""
    result.attrs.clear()
    result.attrs.update(attrs_of(answer))
    return result


def like_rows(answer: pd.Series, rows: TableLike) -> Any:
    """A value for each row, as a Series of the library that `rows` came from, or as an array for an array."""
    return _with_attrs(series_like(answer, rows), answer.attrs)


def filled_in(
    rows: TableLike, frame: pd.DataFrame, columns: Mapping[Hashable, Any], attrs: Mapping[Any, Any]
) -> Any:
    """A copy of the user's `rows` in which `columns`, with their gaps imputed, replace the originals.

    A data frame gives one of the same library, a path gives a pandas DataFrame, and all else gives an array.
    `frame` is `as_frame(rows)`, which the caller has already made.
    """
    filled = with_columns(rows, frame, columns)
    if isinstance(filled, pd.DataFrame):
        filled.attrs = dict(attrs)
    if is_frame(rows) or isinstance(rows, str | os.PathLike):
        return filled
    # A masked array's integers and booleans were read into pandas' nullable dtypes. They go back to
    # NumPy's, or the result could be an array of objects.
    array = (
        filled.astype(object).infer_objects().to_numpy()
        if np.ma.is_masked(rows)
        else filled.to_numpy(copy=True)
    )
    # The array gets the dtype that the user passed, unless that would change a value.
    if isinstance(rows, np.ndarray) and np.can_cast(array.dtype, rows.dtype, "same_kind"):
        cast = array.astype(rows.dtype)
        array = cast if np.array_equal(cast, array) else array
    return _with_attrs(array, attrs)


def with_values(column: pd.Series, places: Bool[np.ndarray, " rows"], values: pd.Series) -> pd.Series:
    """A copy of the column with `values`, in order, where `places` is true.

    The column keeps its dtype if that can hold them. To that end a categorical column gains any new
    categories, and floats are rounded to the column's precision.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.cat.add_categories(
            pd.Index(values.unique()).difference(column.cat.categories, sort=False)
        )
        values = values.astype(object)
    elif column.dtype.kind == values.dtype.kind == "f":
        values = values.astype(column.dtype)
    try:
        changed = column.copy()
        changed.iloc[np.flatnonzero(places)] = values.array
    except TypeError, ValueError, OverflowError:
        # pandas refuses values that the dtype cannot hold, such as fractions in a column of integers.
        changed = column.astype(object)
        changed.iloc[np.flatnonzero(places)] = values.astype(object).array
        return changed.infer_objects()
    return changed


def _with_attrs(result: Any, attrs: Mapping[Any, Any]) -> Any:
    """Attach `attrs` to an approximate array. Anything else is returned as it is."""
    if isinstance(result, np.ndarray) and attrs.get("approximate"):
        result = result.view(ApproximateArray)
        result.attrs = dict(attrs)
    return result


def labels(variables: Variables, variable: int) -> pd.Index:
    """A variable's levels as an index."""
    name = variables.names[variable]
    levels = variables.levels[variable]
    # A float32 level of 0.1 would be 0.10000000149 in an index of float64, where `.loc[0.1]` would miss it.
    is_float32 = str(variables.dtypes.get(name)) == "float32" and not isinstance(levels[0], pd.Interval)
    dtype: Any = np.float32 if is_float32 else None
    # Levels that are tuples must stay single labels, and not become a MultiIndex.
    return pd.Index(levels, dtype, name=name, tupleize_cols=False)


def cells(variables: Variables, positions: Sequence[int]) -> pd.Index:
    """Every combination of these variables' levels, the last one varying fastest."""
    levels: list[Any] = [labels(variables, variable) for variable in positions]
    if len(levels) == 1:
        return levels[0]
    codes: Any = np.indices([len(axis) for axis in levels], np.int16).reshape(len(levels), -1)
    return pd.MultiIndex(levels=levels, codes=codes, names=variables.named(positions))


def attrs_of(answer: Answer) -> dict[str, Any]:
    """The `attrs` that say whether an answer is exact, and how reliable. Warns if chains have not mixed.

    The values are Python numbers and lists, not arrays, because pandas compares `attrs` when it concatenates,
    and saves them as JSON. `Mixing` defines `r_hat` and `effective_share`.
    """
    mixing = answer.mixing
    if mixing is None:
        return {"approximate": False}
    if not mixing.mixed:
        warn(
            f"The sampler's chains have not mixed (R-hat {mixing.r_hat:.3g}; {mixing.effective_share:.0%} of "
            "them count after weighting), so this approximate answer may be further off than its standard "
            "error says. Raise sweeps, and compare answers for several seeds.",
            MixingWarning,
        )
    errors = {} if answer.errors is None else {"standard_error": answer.errors.tolist()}
    checks = {"mixed": mixing.mixed, "r_hat": mixing.r_hat, "effective_share": mixing.effective_share}
    return {"approximate": True, **errors, **checks}
