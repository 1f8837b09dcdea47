"""Fill the gaps of a user's rows, and leave their other cells as they are."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxhllm.data.frames import TableLike, as_frame
from jaxhllm.data.scales import Scale
from jaxhllm.data.variables import MISSING, Variables
from jaxhllm.inference.approximate import Answer, Mixing
from jaxhllm.inference.engine import Engine
from jaxhllm.inference.exact import Codes, impossible
from jaxhllm.model.answers import attrs_of, filled_in, with_values
from jaxhllm.model.evidence import encode_rows
from jaxhllm.model.nodes import columns_of


def impute(engine: Engine, variables: Variables, rows: TableLike, *, draw: bool) -> Any:
    frame, columns = as_frame(rows, variables), columns_of(variables)
    codes = encode_rows(engine, variables, frame)
    answer, means = (engine.draws(codes), {}) if draw else _best_guesses(engine, variables, codes)
    gaps = codes[:, : len(columns)] == MISSING
    complete = complete_columns(columns, frame, gaps, answer.values, engine.rng if draw else None, means)
    return filled_in(rows, frame, complete, attrs_of(answer))


def complete_columns(
    columns: Variables,
    frame: pd.DataFrame,
    gaps: Bool[np.ndarray, "rows variables"],
    codes: Codes,
    random: np.random.Generator | None,
    means: Mapping[Hashable, Any],
) -> dict[Hashable, Any]:
    """The frame's columns that have gaps, filled from `codes`, or from `means` for the columns that it has."""
    complete = {}
    for variable, (spelled, column) in enumerate(columns.select(frame).items()):
        name, own, filled = columns.names[variable], gaps[:, variable], codes[:, variable]
        if not own.any():
            continue
        if name in columns.bins or name in columns.rare or filled.min() == MISSING:
            # Their codes say less than their cells.
            values = means[name] if name in means else columns.labels(variable, filled[own], random)
            values = _in_form_of(column, values, columns.bins[name].scale) if name in columns.bins else values
            complete[spelled] = _with_observed(column, own, pd.Series(values, dtype=values.dtype)).array
        else:
            complete[spelled] = _in_dtype_of(column, columns.labels(variable, filled)).array
    return complete


def _best_guesses(engine: Engine, variables: Variables, codes: Codes) -> tuple[Answer, dict[Hashable, Any]]:
    """The conditional means of the missing numbers, by column, and the joint mode of the other gaps given those."""
    numeric = np.array([name in variables.bins for name in variables.names])
    gaps = (codes == MISSING) & numeric
    if not len(rows := np.flatnonzero(gaps.any(axis=1))):
        return engine.modes(codes), {}
    values = [
        np.resize(variables.bins[name].means, size) if name in variables.bins else np.zeros(size)
        for name, size in zip(variables.names, variables.sizes, strict=True)
    ]
    expected, guessed, means = engine.means(codes[rows], values), codes.copy(), {}
    for variable in np.flatnonzero(gaps.any(axis=0)).tolist():
        name = variables.names[variable]
        nearest = variables.bins[name].nearest(expected.values[gaps[rows, variable], variable])
        guessed[gaps[:, variable], variable] = variables.bins[name].codes(nearest)
        means[name] = pd.Series(nearest.array, dtype=variables.dtypes.get(name)).array
    modes = engine.modes(np.where(impossible(engine.graph, guessed)[:, None], codes, guessed))
    checks = [answer.mixing for answer in (expected, modes) if answer.mixing]
    return Answer(modes.values, None, Mixing.worst(checks) if checks else None), means


def _in_form_of(original: pd.Series, values: Any, scale: Scale) -> Any:
    """Rows may hold plain numbers or moments where the fitted ones held text or objects."""
    is_plain = original.dtype.kind in ("mM" if scale.is_time else "f") and original.count()
    return scale.comparable(scale.numbers(values)).array if is_plain and scale.form != "plain" else values


def _with_observed(original: pd.Series, gaps: Bool[np.ndarray, " rows"], values: pd.Series) -> pd.Series:
    """The original with these values in its gaps. Integers that only its gaps had made floats turn back."""
    if gaps.all():
        return _in_dtype_of(original, values)
    complete = with_values(original, gaps, values)
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "iu" and complete.dtype in (float, object):
        return _if_unchanged(complete, values.dtype)
    return complete


def _if_unchanged(column: pd.Series, dtype: Any) -> pd.Series:
    """The column in this dtype, unless that would change a value."""
    with suppress(TypeError, ValueError, OverflowError):
        cast = column.astype(dtype)
        if dtype == column.dtype or (cast.astype(object) == column.astype(object)).all():
            return cast
    return column


def _in_dtype_of(original: pd.Series, cells: Any) -> pd.Series:
    """The complete column in the original's dtype, unless only its gaps gave it that dtype."""
    dtype, complete = original.dtype, pd.Series(cells, dtype=cells.dtype)
    if isinstance(dtype, pd.CategoricalDtype):
        labels = pd.Index(complete.astype(object).unique(), tupleize_cols=False).infer_objects()
        added = labels.difference(dtype.categories, sort=False)
        categories = dtype.categories.append(added) if len(added) else dtype.categories
        return complete.astype(object).astype(pd.CategoricalDtype(categories, dtype.ordered))
    holds_no_gaps = isinstance(complete.dtype, np.dtype) and complete.dtype.kind in "iub"
    if dtype in (np.dtype(float), np.dtype(object)) and (holds_no_gaps or not original.count()):
        return complete
    return _if_unchanged(complete, dtype)
