"""Make a table fit for fitting: bin its continuous columns and merge its rare levels.

The labels say what was done, so a prepared table, or a model of it, can prepare new rows in the same way.
"""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from jaxhllm._util.messages import warn
from jaxhllm.data.counts import CountsLike, likely_counts, split_counts
from jaxhllm.data.cuts import even_gaps
from jaxhllm.data.frames import TableLike, as_frame, is_frame, with_columns
from jaxhllm.data.identifiers import are_serial_numbers, is_id_name, is_row_names, words_of
from jaxhllm.data.spelling import Lookup
from jaxhllm.data.variables import (
    MAX_LEVELS,
    MAX_NOMINAL_NUMBERS,
    Variables,
    factorize,
    find_column,
    listed,
    plain,
    sorted_labels,
)

# A number of bins, or the cut points between them.
Cuts = int | Sequence[float]
DEFAULT_BINS = 4
_LOWER_EDGE = re.compile(r"(-?[0-9.]+(?:e[+-][0-9]+)?) (?:to under .*|and over)")
# These match a column's name once its words are in lower case and joined by underscores.
_WEIGHT = re.compile(
    r"(?!birth|body)(.*_)?(p?weights?|wts?|i?pt?w)(_?\d+)?|w|weight_.*_(adj|final)|wt(int|mec|ss|fa).*|"
    r".*(wgt|wght).*|(samp|sample|per|hh)(wt|weight)"
)
_BODY_SIZE = re.compile(r"(.*_)?(height|ht|length|bmi)(_.*)?")


def bin_columns(
    table: TableLike,
    columns: Any = None,
    *,
    bins: Cuts | Mapping[Hashable, Cuts] = DEFAULT_BINS,
    counts: CountsLike = None,
    like: Any = None,
) -> Any:
    """A copy of the table with columns of numbers cut into ordered levels. Missing cells stay missing.

    Args:
        table: A data frame, a 2-D array or the path of a CSV file.
        columns: Those to cut. The default is the keys of `bins`, or else the columns with over 15 distinct
            numbers, apart from any that look like IDs, counts or weights. A warning names those.
        bins: A number of bins of about equal size, a list of cut points, or a dict of these by column.
        counts: A column's name or one number for each row, by which the rows are weighted.
        like: A binned table, or a model of one, whose bins are used instead.

    Returns:
        A polars or Arrow table for one of those, and otherwise a pandas DataFrame.

    >>> binned = bin_columns(pd.DataFrame({"age": [19, 34, 35, 71]}), bins={"age": [35, 55]})
    >>> binned["age"].tolist()
    ['under 35', 'under 35', '35 to under 55', '55 and over']
    >>> bin_columns(pd.DataFrame({"age": [103]}), like=binned)["age"].tolist()
    ['55 and over']
    """
    frame, binned = as_frame(table), {}
    if like is not None:
        for name, levels in _levels_like(like, frame, columns).items():
            cuts = _cuts_of(levels)
            if cuts and not _is_binned(frame[name], levels):
                binned[name] = _cut(_numbers(frame[name]), cuts)
        return with_columns(table, frame, binned)
    variables, weights = split_counts(frame, counts)
    by_column = (
        {find_column(name, frame.columns): bins[name] for name in bins} if isinstance(bins, Mapping) else {}
    )
    if columns is None:
        columns = list(bins) if isinstance(bins, Mapping) else _measurements(variables, counts)
    for name in _chosen(columns, variables):
        values = _numbers(frame[name])
        wanted = by_column.get(name, DEFAULT_BINS) if isinstance(bins, Mapping) else bins
        binned[name] = _cut(values, _choose_cuts(values, weights, wanted, name))
    return with_columns(table, frame, binned)


def merge_rare(
    table: TableLike,
    columns: Any = None,
    *,
    min_count: float = 5,
    other: str = "other",
    counts: CountsLike = None,
    like: Any = None,
) -> Any:
    """A copy of the table in which rare levels share one level. A column changes only if it has two to merge.

    Args:
        table: A data frame, a 2-D array or the path of a CSV file.
        columns: Those to change. The default is all but the continuous ones, and any column of counts.
        min_count: A level is rare if it is seen fewer times than this.
        other: The label of the shared level.
        counts: A column's name or one number for each row, by which the rows are weighted.
        like: A merged table, or a model of one. Where it has `other`, that takes every label that it lacks.

    Returns:
        A polars or Arrow table for one of those, and otherwise a pandas DataFrame.

    >>> merged = merge_rare(pd.DataFrame({"pet": ["cat", "cat", "eel", "yak"]}), min_count=2)
    >>> merged["pet"].tolist()
    ['cat', 'cat', 'other', 'other']
    >>> merge_rare(pd.DataFrame({"pet": ["emu", "cat"]}), like=merged)["pet"].tolist()
    ['other', 'cat']
    """
    frame, merged = as_frame(table), {}
    if like is not None:
        for name, levels in _levels_like(like, frame, columns).items():
            if other in levels:
                merged[name] = _merge(frame[name], levels, other, Lookup(levels).find)
        return with_columns(table, frame, merged)
    if not (isinstance(min_count, Real) and min_count >= 0):
        raise ValueError(f"min_count={min_count!r} is not allowed. Pass a number that is not negative.")
    variables, weights = split_counts(frame, counts)
    if columns is None:
        of_counts = likely_counts(variables)
        columns = [name for name in variables if name != of_counts and not _is_continuous(variables[name])]
    for name in _chosen(columns, variables):
        found, labels = factorize(frame[name], name)
        seen = dict(zip(labels, np.bincount(found + 1, weights)[1:], strict=True))
        levels = _levels(frame[name])
        kept = [level for level in levels if seen.get(level, 0) >= min_count and level != other]
        if len(levels) - len(kept) >= 2:
            places = {level: place for place, level in enumerate(kept)}
            texts = list(map(str, kept))
            names = texts if len(set(texts)) == len(kept) else kept
            merged[name] = _merge(frame[name], [*names, other], other, places.get)
    return with_columns(table, frame, merged)


def _measurements(frame: pd.DataFrame, counts: CountsLike) -> list[Hashable]:
    """The columns to bin when none is named. Binning an ID or a weight would pass it off as a variable."""
    continuous = [name for name, column in frame.items() if _is_continuous(column)]
    words = {name: words_of(name) for name in frame}
    bodies, of_counts = any(map(_BODY_SIZE.fullmatch, words.values())), likely_counts(frame)
    reasons = {}
    for name in continuous:
        values = _numbers(frame[name])
        # Beside a height, a plain "weight" is in kilograms.
        weight = _WEIGHT.fullmatch(words[name]) and not (bodies and words[name] in ("weight", "wt", "w"))
        if name == of_counts or (counts is not None and np.array_equal(values, counts)):
            reasons[name] = "counts"
        elif weight and np.nanmin(values) >= 0:
            reasons[name] = "weights"
        elif _is_id(name, values, counted=counts is not None):
            reasons[name] = "an ID"
    if reasons:
        shown = ", ".join(f"{name!r} ({reason}?)" for name, reason in reasons.items())
        warn(f"Not binned: {shown}. To bin a column anyway, name it in columns=.", UserWarning)
    return [name for name in continuous if name not in reasons]


def _is_id(name: Hashable, values: Float[np.ndarray, " rows"], *, counted: bool) -> bool:
    if (values[np.isfinite(values)] % 1).any():
        return False
    distinct = np.isfinite(values).all() and len(np.unique(values)) == len(values)
    named = is_row_names(name) or is_id_name(name, distinct=bool(distinct))
    return named or bool(distinct and not counted and are_serial_numbers(name, values))


def _chosen(columns: Any, frame: pd.DataFrame) -> list[Hashable]:
    names = columns if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
    return list(dict.fromkeys(find_column(name, frame.columns) for name in names))


def _levels(column: pd.Series) -> list[Hashable]:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return [plain(label) for label in column.cat.categories]
    return sorted_labels(factorize(column, column.name)[1])


def _levels_like(like: Any, frame: pd.DataFrame, columns: Any) -> dict[Hashable, Sequence[Hashable]]:
    """The levels that `like` has for each of the frame's columns."""
    if is_frame(like):
        like = as_frame(like)
        known = Variables(tuple(like.columns), tuple(tuple(_levels(column)) for _, column in like.items()))
    elif isinstance(getattr(like, "variables", None), Variables):
        known = like.variables
    else:
        raise ValueError(f"like is a {type(like).__name__}. Pass the prepared DataFrame, or a model of it.")
    wanted = set(frame.columns if columns is None else _chosen(columns, frame))
    return {
        frame.columns[place]: [level for level in levels if level is not None]
        for place, levels in zip(known.places_in(frame.columns), known.levels, strict=True)
        if place is not None and frame.columns[place] in wanted
    }


def _merge(column: pd.Series, levels: Sequence[Hashable], other: str, find: Any) -> pd.Categorical:
    found, labels = factorize(column, column.name)
    codes = [levels.index(other) if code is None else code for code in map(find, labels)]
    return pd.Categorical.from_codes(np.array([*codes, -1])[found], pd.Index(list(levels)))


def _is_binned(column: pd.Series, levels: Sequence[Hashable]) -> bool:
    return any(Lookup(levels).find(label) is not None for label in column.dropna().head(1))


def _is_continuous(column: pd.Series) -> bool:
    column = column.infer_objects()
    return is_numeric_dtype(column) and not is_bool_dtype(column) and column.nunique() > MAX_NOMINAL_NUMBERS


def _numbers(column: pd.Series) -> Float[np.ndarray, " rows"]:
    if column.dtype == np.float32:
        # Widened as it is, 0.7 would fall just below a cut point of 0.7.
        return column.to_numpy().astype(str).astype(float)
    numbers = column if is_numeric_dtype(column) else pd.to_numeric(column.astype(object), errors="coerce")
    others = column[numbers.isna() & column.notna()]
    if len(others):
        raise ValueError(
            f"Column {column.name!r} cannot be binned: it holds {listed(others.unique().tolist(), 3)}. "
            "Replace what is not a number, or leave those cells empty."
        )
    return numbers.to_numpy(float, na_value=np.nan)


def _choose_cuts(values: np.ndarray, weights: np.ndarray, bins: Any, name: Hashable) -> list[float]:
    if isinstance(bins, Integral) and 2 <= int(bins) <= MAX_LEVELS:
        usable = np.isfinite(values) & (weights > 0)
        distinct, places = np.unique(values[usable], return_inverse=True)
        if len(distinct) < 2:
            raise ValueError(f"Column {name!r} has under two distinct numbers. Drop it, or give cut points.")
        gaps = even_gaps(np.bincount(places, weights[usable]).cumsum(), int(bins))
        return [_roundest(float(distinct[gap]), float(distinct[gap + 1])) for gap in gaps]
    cuts = list(bins) if isinstance(bins, Iterable) else []
    increasing = all(isinstance(cut, Real) for cut in cuts) and all(a < b for a, b in pairwise(cuts))
    # The outer bins are open, so pandas' infinite ends add nothing.
    if increasing and (finite := [float(cut) for cut in cuts if np.isfinite(cut)]):
        return finite
    raise ValueError(
        f"bins={bins!r} is not allowed for column {name!r}. Pass a whole number from 2 to {MAX_LEVELS}, "
        "or a list of increasing cut points."
    )


def _roundest(low: float, high: float) -> float:
    """A number with few digits that is above `low` and not above `high`."""
    rounded = (
        float(f"{value:.{digits}g}") for digits in range(1, 18) for value in (high, low / 2 + high / 2)
    )
    return next(value for value in rounded if low < value <= high)


def _labels(cuts: Sequence[float]) -> list[str]:
    edges = [repr(cut + 0.0).removesuffix(".0") for cut in cuts]
    between = (f"{low} to under {high}" for low, high in pairwise(edges))
    return [f"under {edges[0]}", *between, f"{edges[-1]} and over"]


def _cuts_of(levels: Sequence[Hashable]) -> list[float]:
    """The cut points that these labels spell out, if they are bins."""
    cuts = sorted(float(edge[1]) for level in levels if (edge := _LOWER_EDGE.fullmatch(str(level))))
    return cuts if cuts and set(_labels(cuts)) <= set(levels) else []


def _cut(values: Float[np.ndarray, " rows"], cuts: Sequence[float]) -> pd.Categorical[str]:
    codes = np.where(np.isnan(values), -1, np.searchsorted(cuts, values, side="right"))
    return pd.Categorical.from_codes(codes, pd.Index(_labels(cuts)), ordered=True)
