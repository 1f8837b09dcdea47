"""Contingency tables: that of some columns, and those of all pairs at once with their mutual information."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from math import prod

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import chunks, ragged, starts
from jaxhllm.data.table import Dataset
from jaxhllm.data.variables import MISSING

# The tables of all pairs then take two gigabytes.
MAX_TOTAL_LEVELS = 16_000
# Matrix products cost a multiplication a row for each cell of a table. Past this many levels, counting is quicker.
_MOST_DEGREES = 14


@dataclass(frozen=True, eq=False)
class PairTables:
    """Block `(i, j)` of `counts` is the table of columns i and j, over the rows that have both.

    >>> tables = pair_tables(np.array([[0, 0], [1, 1], [1, -1]]), [2, 2])
    >>> tables.table(0, 1).tolist(), tables.margin(0).tolist()
    ([[1.0, 0.0], [0.0, 1.0]], [1.0, 2.0])
    >>> tables.mutual_information()[0, 1].round(4).item()
    0.6931
    """

    counts: Float[np.ndarray, "levels levels"]
    sizes: Int[np.ndarray, " variables"]

    @cached_property
    def first(self) -> Int[np.ndarray, " variables"]:
        """Where each column's levels begin."""
        return starts(self.sizes)

    @cached_property
    def totals(self) -> Float[np.ndarray, "variables variables"]:
        """How many observations have both columns."""
        return self.block_sums(self.counts)

    @cached_property
    def seen_levels(self) -> Int[np.ndarray, " variables"]:
        """For each column, how many of its levels have rows."""
        return np.add.reduceat(np.diag(self.counts) > 0, self.first, dtype=int)

    def levels(self, variable: int) -> slice:
        return slice(self.first[variable], self.first[variable] + self.sizes[variable])

    def table(self, a: int, b: int) -> Float[np.ndarray, "levels_a levels_b"]:
        return self.counts[self.levels(a), self.levels(b)]

    def margin(self, variable: int) -> Float[np.ndarray, " levels"]:
        """The counts of one column, over the rows that have it."""
        return np.diag(self.table(variable, variable))

    def block_sums(
        self, cells: Float[np.ndarray, "levels levels"]
    ) -> Float[np.ndarray, "variables variables"]:
        return np.add.reduceat(np.add.reduceat(cells, self.first, axis=1), self.first, axis=0)

    def mutual_information(self) -> Float[np.ndarray, "variables variables"]:
        """In nats, and zero for columns that share no row. The diagonal holds the entropies."""
        joint = np.concatenate(
            [
                np.add.reduceat(x_log_x(self.counts[rows]), self.first, axis=1)
                for rows in chunks(len(self.counts), len(self.counts))
            ]
        )
        margins = x_log_x(np.add.reduceat(self.counts, self.first, axis=1))
        half = np.add.reduceat(joint / 2 - margins, self.first, axis=0)
        scaled = np.maximum(half + half.T + x_log_x(self.totals), 0.0)
        return np.divide(scaled, self.totals, out=np.zeros_like(scaled), where=self.totals > 0)


def pair_tables(
    codes: Int[np.ndarray, "rows variables"],
    sizes: Sequence[int],
    weights: Float[np.ndarray, " rows"] | None = None,
) -> PairTables:
    """Count every pair of levels. A row with a missing cell counts for the pairs that it has."""
    lengths = np.asarray(sizes, np.int64)
    if lengths.sum() > MAX_TOTAL_LEVELS:
        raise ValueError(
            f"The columns have {lengths.sum():,} levels in all, and the limit for tables of all pairs is "
            f"{MAX_TOTAL_LEVELS:,}. Use fewer columns, or merge rare levels."
        )
    weights = np.ones(len(codes)) if weights is None else np.asarray(weights, float)
    # A gap is counted as one more level, before the others, and then left out.
    gaps = codes.min(axis=0, initial=0) == MISSING
    shifted, extended = (codes + gaps if gaps.any() else codes).T, lengths + gaps
    count = _by_products if (extended - 1).sum() <= _MOST_DEGREES * len(extended) else _by_counting
    counts = count(shifted, extended, weights)
    if gaps.any():
        kept = np.delete(np.arange(len(counts)), starts(extended)[gaps])
        counts = counts[np.ix_(kept, kept)]
    return PairTables(counts, lengths)


def count_cells(
    codes: Int[np.ndarray, "variables rows"], weights: np.ndarray, scope: Sequence[int], sizes: Sequence[int]
) -> Float[np.ndarray, " cells"]:
    """The flattened table of the columns in `scope`, none of which may have a missing cell."""
    shape = [sizes[column] for column in scope]
    return np.bincount(np.ravel_multi_index(tuple(codes[list(scope)]), shape), weights, prod(shape))


def design_effects(dataset: Dataset) -> Float[np.ndarray, "variables variables"]:
    """By how much unequal weights inflate each pair's statistic of independence. It is one without weights.

    This is the first-order correction of Rao and Scott: the mean weight of an observation, where each counts
    by its share of the statistic's variance. So a heavy row in a rare cell makes it large.
    """
    survey, columns = dataset.survey, len(dataset.variables)
    if survey is None:
        return np.ones((columns, columns))
    counts, leverages = survey.number * survey.weight, np.zeros((columns, len(survey.row)))
    for leverage, codes in zip(leverages, dataset.codes[survey.row].T, strict=True):
        seen = codes != MISSING
        totals = np.bincount(codes[seen], counts[seen])
        leverage[seen] = totals.sum() / totals[codes[seen]] - 1
    plain, weighted = (leverages * counts) @ leverages.T, (leverages * counts * survey.weight) @ leverages.T
    return np.divide(weighted, plain, out=np.ones_like(plain), where=plain > 0)


def x_log_x(values: Float[np.ndarray, " *shape"]) -> Float[np.ndarray, " *shape"]:
    """`x log x`, which is zero at zero. SciPy's `xlogy` is several times slower, and this is most of a test's time."""
    return values * np.log(np.maximum(values, np.finfo(values.dtype).tiny))


def _by_products(
    codes: Int[np.ndarray, "variables rows"],
    sizes: Int[np.ndarray, " variables"],
    weights: Float[np.ndarray, " rows"],
) -> Float[np.ndarray, "levels levels"]:
    """Multiply the indicators of all levels but each column's first, which follows by subtraction."""
    variable, level = ragged(sizes)
    later = level > 0
    variable, level = variable[later], level[later].astype(codes.dtype)
    # Sums of small whole numbers are exact in float32, which is twice as fast.
    whole = bool((weights == np.rint(weights)).all())
    products = np.zeros((len(level) + 1,) * 2)
    # A chunk is short enough for the processor's cache, unless the columns are many.
    for rows in chunks(len(weights), 2048):
        chunk = weights[rows]
        dtype = np.float32 if whole and chunk.sum() < 2**24 else np.float64
        indicators = np.ones((len(products), len(chunk)), dtype)
        np.equal(codes[variable, rows], level[:, None], out=indicators[1:], casting="unsafe")
        products += (indicators if (chunk == 1).all() else indicators * chunk.astype(dtype)) @ indicators.T

    def with_first_levels(sums: np.ndarray) -> np.ndarray:
        full = np.zeros((len(later), sums.shape[1]))
        full[later] = sums[1:]
        full[~later] = sums[0] - np.add.reduceat(full, starts(sizes), axis=0)
        return full

    counts = with_first_levels(with_first_levels(products).T)
    if not whole:
        # Subtraction leaves rounding error in cells that no row is in.
        counts[counts < 1e-14 * weights.sum()] = 0.0
    return counts


def _by_counting(
    codes: Int[np.ndarray, "variables rows"],
    sizes: Int[np.ndarray, " variables"],
    weights: Float[np.ndarray, " rows"],
) -> Float[np.ndarray, "levels levels"]:
    tables = PairTables(np.zeros((sizes.sum(),) * 2), sizes)
    for a, b in combinations_with_replacement(range(len(sizes)), 2):
        table = np.bincount(codes[a] * sizes[b] + codes[b], weights, sizes[a] * sizes[b]).reshape(
            sizes[a], -1
        )
        tables.table(a, b)[:], tables.table(b, a)[:] = table, table.T
    return tables.counts
