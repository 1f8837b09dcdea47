"""Columns whose values are a function of another column's, in more detail than bins and levels have.

A band of income may begin in the middle of a bin, and the rare towns that share a level lie in different counties.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxhllm._util.arrays import starts
from jaxhllm.data.bins import Bins
from jaxhllm.data.columns import Column
from jaxhllm.data.distinct import distinct_rows
from jaxhllm.data.table import Dataset
from jaxhllm.data.variables import Variables, plain
from jaxhllm.synthesis.rules import LEAST_EVIDENCE, Rule

# Of an argument with more values than this, about as many are kept, evenly spread.
_MOST_VALUES = 4096
# Repeated values are evidence only if each has this many rows on average. Else a few duplicate rows would do.
_ROWS_PER_VALUE = 3
# Nearly all pairs of columns are ruled out by this many rows.
_SCREENED_ROWS = 300


@dataclass(frozen=True)
class Function:
    """The values of some columns at each value of one other column, the argument."""

    columns: tuple[int, ...]
    """The argument is the first."""
    values: tuple[tuple[Hashable, ...], ...]
    """For each of the columns, in the order of `weights`."""
    weights: tuple[float, ...]


def find_functions(dataset: Dataset) -> tuple[Function, ...]:
    """Each column belongs to at most one. Those with the most values are tried first as arguments."""
    variables, counted = dataset.variables, np.flatnonzero(dataset.counts > 0)
    coarse = np.array([_is_coarse(variables, name) for name in variables.names])
    if len(dataset.columns) != len(variables) or not coarse.any():
        return ()
    ranks = np.array([_ranks(column, variables)[counted] for column in dataset.columns])
    numeric = np.array([name in variables.bins for name in variables.names])
    weights, left, found = dataset.counts[counted], ranks.max(axis=1) > 0, []
    screened = ranks[:, :: max(len(counted) // _SCREENED_ROWS, 1)]
    for argument in np.argsort(-ranks.max(axis=1), kind="stable").tolist():
        if left[argument]:
            left[argument] = False
            tried = np.flatnonzero(left & (coarse | coarse[argument]))
            tried = tried[_may_follow(screened[argument], screened[tried], numeric[argument], numeric[tried])]
            following = [
                other
                for other in tried.tolist()
                if _follows(ranks[argument], ranks[other], weights, numeric[argument], numeric[other])
            ]
            if following:
                left[following] = False
                found.append(_tabulated(dataset, (argument, *following), ranks, counted))
    return tuple(function for function in found if function.weights)


def draw_values(
    function: Function,
    variables: Variables,
    codes: Int[np.ndarray, "rows variables"],
    given: Mapping[int, Any],
    rng: np.random.Generator,
) -> Iterator[tuple[int, Bool[np.ndarray, " rows"], pd.Series]]:
    """For each column that is not given as a value, the rows to change and their values.

    A row gets values that have all its codes, or else the argument's code. All agree with what is `given`: for
    some variables a code or None, with a value or an interval or None.
    """
    columns, (known, weights) = list(function.columns), _codes_and_weights(function, variables, given)
    kept, chosen = np.flatnonzero(weights), np.full(len(codes), -1)
    for width in (len(columns), 1) if len(kept) else ():
        rows = np.flatnonzero(chosen < 0)
        both = np.vstack([known[kept, :width], codes[rows][:, columns[:width]]])
        keys = distinct_rows(both, [variables.sizes[column] for column in columns[:width]])[1]
        picked = _pick(keys[: len(kept)], weights[kept], keys[len(kept) :], rng)
        chosen[rows] = np.where(picked < 0, -1, kept[picked])
    for column, own in zip(columns, map(pd.Series, function.values), strict=True):
        changed = (chosen >= 0) & (codes[:, column] != variables.gap_code(column))
        if changed.any() and (column not in given or isinstance(given[column][1], pd.Interval)):
            yield column, changed, own.iloc[chosen[changed]]


def rules_under(function: Function, variables: Variables, given: Mapping[int, Any]) -> tuple[Rule, ...]:
    """The argument avoids the bins and levels in which no value has the given result."""
    argument, *results = function.columns
    if not given.keys() & results:
        return ()
    known, weights = _codes_and_weights(function, variables, given)
    avoided = set(range(variables.sizes[argument])) - set(known[weights > 0, 0].tolist())
    avoided.discard(variables.gap_code(argument))
    return (Rule((argument,), tuple(sorted(avoided))),) if avoided and weights.any() else ()


def _codes_and_weights(
    function: Function, variables: Variables, given: Mapping[int, Any]
) -> tuple[Int[np.ndarray, "values columns"], Float[np.ndarray, " values"]]:
    """Values that disagree with what is given have no weight."""
    weights, known = np.array(function.weights), []
    for column, values in zip(function.columns, function.values, strict=True):
        known.append(variables.codes_of(column, pd.Series(values))[:-1])
        if column in given:
            weights *= _agree(values, known[-1], variables.bins.get(variables.names[column]), *given[column])
    return np.transpose(known), weights


def _agree(
    values: tuple[Any, ...], codes: Int[np.ndarray, " values"], bins: Bins | None, code: int, value: Any
) -> Bool[np.ndarray, " values"]:
    if isinstance(value, pd.Interval):
        return np.array([own in value for own in values])
    alike = codes == code
    if bins is None or value is None or not alike.any():
        same = np.array([own == value for own in values])
        return same if same.any() else alike
    # A number that never occurred goes with the last before it in its bin, as noon goes with its day.
    numbers, (number,) = bins.scale.numbers(values), bins.scale.numbers([value])
    return numbers == numbers[alike & (numbers <= number)].max(initial=numbers[alike].min())


def _pick(
    keys: Int[np.ndarray, " values"],
    weights: Float[np.ndarray, " values"],
    wanted: Int[np.ndarray, " rows"],
    rng: np.random.Generator,
) -> Int[np.ndarray, " rows"]:
    """For each wanted key, one of the values that have it, by weight, or -1 if there is none."""
    order = np.argsort(keys, kind="stable")
    first, end = (keys[order].searchsorted(wanted, side) for side in ("left", "right"))
    below = np.append(0, weights[order].cumsum())
    places = below.searchsorted(rng.uniform(below[first], below[end]), "right") - 1
    return np.where(end > first, order[places.clip(first, end - 1)], -1)


def _is_coarse(variables: Variables, name: Hashable) -> bool:
    return name in variables.rare or (name in variables.bins and not variables.bins[name].is_point.all())


def _ranks(column: Column, variables: Variables) -> Int[np.ndarray, " rows"]:
    """Each cell's place among the column's values, in their order if they are numeric, or -1 for a gap."""
    bins, places = variables.bins.get(column.name), np.arange(len(column.labels))
    if bins is not None:
        try:
            places = np.unique(bins.scale.numbers(column.labels), return_inverse=True)[1]
        except TypeError, ValueError:
            # Only a row with no count can hold what is no number.
            return np.full(len(column.cells), -1, np.int32)
    return np.append(places, -1).astype(np.int32)[column.cells]


def _may_follow(
    argument: Int[np.ndarray, " rows"],
    others: Int[np.ndarray, "columns rows"],
    ordered: bool,
    numeric: Bool[np.ndarray, " columns"],
) -> Bool[np.ndarray, " columns"]:
    """False for the columns that differ between two rows with the same argument, or that swing as it rises."""
    order = np.argsort(argument, kind="stable")[np.count_nonzero(argument < 0) :]
    others, tied = others[:, order], np.diff(argument[order]) == 0
    steps = np.diff(others) * ((others[:, 1:] >= 0) & (others[:, :-1] >= 0))
    swings = numeric & (steps > 0).any(axis=1) & (steps < 0).any(axis=1)
    return ~steps[:, tied].any(axis=1) & (
        tied.any() | (argument.max() < _SCREENED_ROWS) | (ordered & ~swings)
    )


def _follows(
    argument: Int[np.ndarray, " rows"],
    other: Int[np.ndarray, " rows"],
    weights: Float[np.ndarray, " rows"],
    ordered: bool,
    numeric: bool,
) -> bool:
    """Whether `other` is a function of the argument beyond chance: at its repeated values, or along its order."""
    both = (argument >= 0) & (other >= 0)
    argument, other, weights = argument[both], other[both], weights[both]
    _, first, places = np.unique(argument, return_index=True, return_inverse=True)
    if len(first) < 2 or (other[first][places] != other).any():
        return False
    values, totals = other[first], np.bincount(places, weights)
    surprises = -np.log(np.bincount(values, totals)[values] / totals.sum())
    if totals.mean() >= _ROWS_PER_VALUE and (totals - 1).clip(0) @ surprises >= LEAST_EVIDENCE:
        return True
    steps = np.diff(values)
    in_runs = np.count_nonzero(steps) + 1 == len(np.unique(values))
    monotone = (steps >= 0).all() or (steps <= 0).all()
    # Chance finds one of the orders of a nominal column's levels more easily than the one order of numbers.
    evidence = surprises.sum() / 2 if numeric else surprises[1:] @ (steps == 0)
    return bool(ordered and (monotone if numeric else in_runs) and evidence >= LEAST_EVIDENCE)


def _tabulated(
    dataset: Dataset,
    columns: tuple[int, ...],
    ranks: Int[np.ndarray, "variables counted"],
    counted: Int[np.ndarray, " counted"],
) -> Function:
    complete = ranks[list(columns)].min(axis=0) >= 0
    _, first, places = np.unique(ranks[columns[0], complete], return_index=True, return_inverse=True)
    rows, weights = counted[complete][first], np.bincount(places, dataset.counts[counted][complete])
    if len(rows) > _MOST_VALUES:
        # A value stands for those after it, up to the next that is kept or that has other codes.
        shares = (starts(weights) * _MOST_VALUES / weights.sum()).astype(int)
        changes = np.diff(np.column_stack([shares, dataset.codes[rows, columns[0]]]), axis=0, prepend=-1)
        kept = np.flatnonzero(changes.any(axis=1))
        rows, weights = rows[kept], np.add.reduceat(weights, kept)
    values = tuple(_values(dataset.columns[column], rows, dataset.variables) for column in columns)
    return Function(columns, values, tuple(weights.tolist()))


def _values(column: Column, rows: Int[np.ndarray, " rows"], variables: Variables) -> tuple[Hashable, ...]:
    labels, bins = column.labels[column.cells[rows]], variables.bins.get(column.name)
    return tuple(map(plain, labels if bins is None else bins.scale.values(bins.scale.numbers(labels))))
