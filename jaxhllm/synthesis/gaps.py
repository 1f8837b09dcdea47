"""Where a table has its gaps: for each column, a decision tree of the chance that its cell is missing.

Columns take turns, those with the fewest gaps first. A tree sees the earlier columns, with a gap as one more level.
So it finds questions that are skipped after some answers, and columns that are missing together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm.data.table import Dataset
from jaxhllm.data.variables import MISSING

# A column, and the codes that a row must have in it.
Condition = tuple[int, tuple[int, ...]]

_DEPTH = 6
# A split must gain this many nats, beside those that chance gains by the choice of a column and its levels.
_LEAST_GAIN = 4.0
# Splits are searched for among so many rows that all the trees' roots together read this many cells.
_CELLS, _FEWEST_ROWS = 2**25, 1000


@dataclass(frozen=True)
class GapRate:
    """A leaf of a column's tree."""

    column: int
    conditions: tuple[Condition, ...]
    rate: float


def find_gap_rates(dataset: Dataset) -> tuple[GapRate, ...]:
    """The leaves that have gaps, in the columns' turns."""
    totals = np.array([dataset.counts[column == MISSING].sum() for column in dataset.codes.T])
    turns, rates = np.argsort(totals, kind="stable"), []
    most = max(_CELLS // (len(turns) * max(np.count_nonzero(totals), 1)), _FEWEST_ROWS)
    rows = np.flatnonzero(dataset.counts > 0)
    rows = np.random.default_rng(0).choice(rows, most, replace=False) if len(rows) > most else rows
    for turn in np.flatnonzero(totals[turns]).tolist():
        column = int(turns[turn])
        for conditions in _leaves(dataset, column, turns[:turn], rows, ()):
            counts = dataset.counts * _meet(dataset.codes, conditions)
            if gaps := counts[dataset.codes[:, column] == MISSING].sum():
                rates.append(GapRate(column, conditions, min(float(gaps / counts.sum()), 1.0)))
    return tuple(rates)


def with_gaps(
    codes: Int[np.ndarray, "rows variables"],
    rates: Sequence[GapRate],
    free: Bool[np.ndarray, " variables"],
    rng: np.random.Generator,
) -> Int[np.ndarray, "rows variables"]:
    """The rows with some cells of the free variables missing."""
    codes = np.array(codes, order="F") if rates else codes
    for leaf in rates:
        if free[leaf.column]:
            codes[_meet(codes, leaf.conditions) & (rng.random(len(codes)) < leaf.rate), leaf.column] = MISSING
    return codes


def _meet(
    codes: Int[np.ndarray, "rows variables"], conditions: Sequence[Condition]
) -> Bool[np.ndarray, " rows"]:
    met = np.ones(len(codes), bool)
    for column, levels in conditions:
        met &= np.isin(codes[:, column], levels)
    return met


def _leaves(
    dataset: Dataset,
    column: int,
    earlier: Int[np.ndarray, " earlier"],
    rows: Int[np.ndarray, " rows"],
    conditions: tuple[Condition, ...],
) -> Iterator[tuple[Condition, ...]]:
    sides = _split(dataset, column, earlier, rows) if len(conditions) < _DEPTH and len(earlier) else ()
    if not sides:
        yield conditions
    for side in sides:
        inside = rows[np.isin(dataset.codes[rows, side[0]], side[1])]
        yield from _leaves(dataset, column, earlier, inside, (*conditions, side))


def _split(
    dataset: Dataset, column: int, earlier: Int[np.ndarray, " earlier"], rows: Int[np.ndarray, " rows"]
) -> tuple[Condition, ...]:
    """The two sides of the best split, if one is better than chance."""
    variables, missing, counts = (
        dataset.variables,
        dataset.codes[rows, column] == MISSING,
        dataset.counts[rows],
    )
    if missing.all() or not missing.any():
        return ()
    width = max(variables.sizes) + 1
    cells = dataset.codes.T[np.ix_(earlier, rows)] + 1 + width * np.arange(len(earlier))[:, None]
    totals, gaps = (
        np.bincount(cells.ravel(), np.tile(amounts, len(earlier)), width * len(earlier)).reshape(-1, width)
        for amounts in (counts, counts * missing)
    )
    # The levels are cut once in their own order, and once in the order of their rates, which gives chance more room.
    rates = np.divide(gaps, totals, np.full(gaps.shape, counts @ missing / counts.sum()), where=totals > 0)
    orders = np.stack([np.indices(gaps.shape)[1], np.argsort(rates, axis=1, kind="stable")])
    seen = np.count_nonzero(totals, axis=1)
    costs = np.stack([np.log(seen), np.log(2) * (seen - 1)]) + np.log(len(earlier)) + _LEAST_GAIN
    below, gaps_below = (
        np.take_along_axis(table[None], orders, 2).cumsum(axis=2) for table in (totals, gaps)
    )
    whole, all_gaps = below[..., -1:], gaps_below[..., -1:]
    gains = _log_likelihood(gaps_below, below) + _log_likelihood(all_gaps - gaps_below, whole - below)
    gains -= _log_likelihood(all_gaps, whole) + costs[..., None]
    way, place, cut = np.unravel_index(gains.argmax(), gains.shape)
    if gains.max() <= 0:
        return ()
    parent, codes = int(earlier[place]), orders[way, place] - 1
    sides = np.split(codes, [cut + 1])
    return tuple((parent, tuple(sorted(side[side < variables.sizes[parent]].tolist()))) for side in sides)


def _log_likelihood(gaps: Float[np.ndarray, " *cuts"], totals: Float[np.ndarray, " *cuts"]) -> np.ndarray:
    parts = (gaps, totals - gaps, totals)
    missing, present, whole = (part * np.log(part.clip(1e-300)) for part in parts)
    return missing + present - whole
