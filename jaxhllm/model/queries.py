"""Queries in users' names and labels: check and encode them, ask the engine, and label its answer.

The methods of `Distribution` with the same names document them.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from math import prod
from numbers import Integral
from operator import getitem
from typing import Any

import numpy as np
import pandas as pd

from jaxhllm.data.frames import TableLike, as_frame
from jaxhllm.data.variables import MISSING, Variables, listed, plain
from jaxhllm.inference.approximate import Answer, Mixing
from jaxhllm.inference.engine import Engine
from jaxhllm.inference.graph import FactorGraph, as_bits
from jaxhllm.inference.hidden import HiddenEngine
from jaxhllm.model.answers import Estimate, as_number, cells, labelled, labels, like_rows
from jaxhllm.model.evidence import Evidence, encode_rows
from jaxhllm.model.nodes import columns_of, hidden_of
from jaxhllm.model.report import Bracket

# One column's name, or several.
Columns = Hashable | Iterable[Hashable]

MAX_MARGINAL_CELLS = 2**24
# Drawing takes about 40 bytes for each row and 12 for each cell, so these keep a sample near 10 GB.
MAX_DRAWS, MAX_DRAWN_CELLS = 10**8, 10**9


def log_prob(nothing: Evidence, rows: TableLike, saved: Bracket | None) -> Any:
    engine, variables = nothing.engine, nothing.variables
    frame = as_frame(rows, variables)
    codes = variables.encode(frame)
    blank = (codes == MISSING).all(axis=1)
    # A row with no observed cell is certain, which two separate estimates would only roughly say.
    weights = engine.log_weights(np.where(blank[:, None], 0, codes))
    total = engine.log_partition(_as_answer(saved))
    answer = Answer(np.where(blank, 0.0, weights.values - total.values))
    if estimated := [part for part in (weights, total) if part.errors is not None and part.mixing]:
        errors = np.sqrt(sum(np.square(part.errors) for part in estimated if part.errors is not None))
        mixing = Mixing.worst(part.mixing for part in estimated if part.mixing)
        answer = Answer(answer.values, np.where(blank | np.isneginf(answer.values), 0.0, errors), mixing)
    return like_rows(labelled(pd.Series(answer.values, frame.index, name="log_prob"), answer), rows)


def log_partition(nothing: Evidence, saved: Bracket | None) -> Estimate:
    known = _as_answer(saved)
    number = as_number(answer := nothing.engine.log_partition(known))
    if saved and answer is known:
        number.attrs |= {"lower": saved.lower, "upper": saved.upper}
    return number


def _as_answer(saved: Bracket | None) -> Answer | None:
    """A bracket reaches at least two standard errors to each side."""
    return saved and Answer(np.array([saved.estimate]), np.array([(saved.upper - saved.lower) / 4]), Mixing())


def entropy(given: Evidence) -> Estimate:
    return as_number(given.engine.entropies(given.codes))


def marginal(given: Evidence, columns: Columns) -> pd.Series:
    keep = kept_positions(given.variables, columns)
    answer = given.engine.marginals(given.codes, keep)
    answer = replace(answer, errors=None if answer.errors is None else answer.errors[0])
    return labelled(pd.Series(answer.values[0], cells(given.variables, keep), name="probability"), answer)


def check_draws(count: int, variables: int) -> None:
    """Refuse a number of rows that cannot be drawn, before any memory is taken for them."""
    if not isinstance(count, Integral) or count < 0:
        raise ValueError(f"Cannot draw {count!r} rows. Pass a whole number that is not negative as count.")
    most = min(MAX_DRAWS, MAX_DRAWN_CELLS // variables)
    if count > most:
        raise ValueError(
            f"Cannot draw {count:,} rows at once: with {variables:,} variables the limit is {most:,}. "
            "Draw them in several calls."
        )


def most_probable(given: Evidence) -> pd.Series:
    answer, columns = given.engine.modes(given.codes), columns_of(given.variables)
    row = given.decode(answer.values, draw=False)
    state = [
        plain(row[name].iloc[0])
        if level is not None and (name in columns.bins or name in columns.rare)
        else level
        for name, level in zip(
            columns.names, map(getitem, columns.levels, answer.values[0], strict=False), strict=True
        )
    ]
    return labelled(pd.Series(state, pd.Index(columns.names), dtype=object, name="most_probable"), answer)


def predict_proba(engine: Engine, variables: Variables, rows: TableLike, column: Hashable) -> pd.DataFrame:
    target, frame = variables.position(column), as_frame(rows, variables).copy(deep=False)
    # The column may be absent, or hold labels that the model does not know.
    place = variables.places_in(frame.columns)[target]
    frame[variables.names[target] if place is None else frame.columns[place]] = np.nan
    answer = engine.marginals(encode_rows(engine, variables, frame, unknown=target), [target])
    return labelled(pd.DataFrame(answer.values, frame.index, labels(variables, target)), answer)


def predict(engine: Engine, variables: Variables, rows: TableLike, column: Hashable) -> Any:
    shares, target = predict_proba(engine, variables, rows, column), variables.position(column)
    name, table = variables.names[target], shares.to_numpy(copy=True)
    if (bins := variables.bins.get(name)) is not None:
        # A level for gaps comes last, and has no value.
        table = table[:, : len(bins)] + np.finfo(float).tiny
        cells = bins.scale.means(table / table.sum(axis=1, keepdims=True) @ bins.means).array
    else:
        if (rare := variables.rare.get(name)) is not None:
            table[:, variables.levels[target].index(rare.level)] *= rare.shares.max()
        cells = variables.labels(target, table.argmax(axis=1))
    best = pd.Series(cells, shares.index, None if bins else cells.dtype, name)
    best.attrs = {key: value for key, value in shares.attrs.items() if key != "standard_error"}
    return like_rows(best, rows)


def posterior(engine: Engine, variables: Variables, rows: TableLike) -> pd.DataFrame:
    frame, hidden, axes = as_frame(rows, variables), hidden_of(variables), ["hidden", "level"]
    if not isinstance(engine, HiddenEngine):
        return pd.DataFrame(index=frame.index, columns=pd.MultiIndex.from_tuples([], names=axes))
    answer = engine.conditionals(encode_rows(engine, variables, frame), range(engine.columns, len(variables)))
    labels = [
        (name, level) for name, levels in zip(hidden.names, hidden.levels, strict=True) for level in levels
    ]
    # Levels in order of appearance keep the index sorted, so that pandas selects from it without a warning.
    parts: Any = [pd.factorize(pd.Index(part, tupleize_cols=False)) for part in zip(*labels, strict=True)]
    index = pd.MultiIndex([part[1] for part in parts], [part[0] for part in parts], names=axes)
    return labelled(pd.DataFrame(answer.values, frame.index, index), answer)


def independent(graph: FactorGraph, variables: Variables, a: Columns, b: Columns, given: Columns) -> bool:
    known = as_bits(positions(variables, given))
    left, right = (as_bits(positions(variables, side)) & ~known for side in (a, b))
    varying = as_bits([variable for variable, size in enumerate(variables.sizes) if size > 1])
    return not graph.reach(left & varying, varying & ~known) & right


def positions(variables: Variables, columns: Any) -> list[int]:
    """The places of one column or of several. A tuple is one name if a column has it."""
    single = not pd.api.types.is_list_like(columns) or (
        isinstance(columns, tuple) and columns in variables.names
    )
    found = [variables.position(name) for name in ([columns] if single else columns)]
    # A set's order would depend on the hash seed.
    return sorted(found) if isinstance(columns, set | frozenset) else found


def distinct_positions(variables: Variables, columns: Columns) -> list[int]:
    """The places of the columns of one term: at least one, and none twice."""
    keep = positions(variables, columns)
    if not keep or len(set(keep)) < len(keep):
        raise ValueError(
            f"Got the columns [{listed(variables.named(keep))}]. Name at least one, and none twice."
        )
    return keep


def kept_positions(variables: Variables, columns: Columns) -> list[int]:
    """`distinct_positions` for a table, which must not have too many cells."""
    keep = distinct_positions(variables, columns)
    size = prod(variables.sizes[variable] for variable in keep)
    if size > MAX_MARGINAL_CELLS:
        raise ValueError(
            f"A table of {listed(variables.named(keep))} has {size:,} cells, and the limit is "
            f"{MAX_MARGINAL_CELLS:,}. Ask for fewer columns, or draw rows with sample()."
        )
    return keep
