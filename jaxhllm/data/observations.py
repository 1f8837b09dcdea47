"""The observations behind a table's rows, and how they were sampled."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int


@dataclass(frozen=True, eq=False)
class Observations:
    """Which observations each row of a table stands for, with their survey weights, strata and clusters.

    One row may stand for many observations, because it has a count or because equal rows were merged.
    Observations with the same row, weight, stratum and cluster can be stored as one *group*, and each array
    has an entry for each group.

    The *sampling units* are what was drawn independently: the clusters if there are any, and else the
    observations. Cross-validation never splits a unit, and variances are estimated between units.
    """

    rows: int
    """How many rows there are, with or without observations."""
    row: Int[np.ndarray, " groups"]
    """The index of the row that each group belongs to."""
    number: Int[np.ndarray, " groups"]
    """How many observations each group has."""
    weight: Float[np.ndarray, " groups"]
    """The weight of each single observation in the group."""
    stratum: Int[np.ndarray, " groups"]
    cluster: Int[np.ndarray, " groups"] | None = None
    """Strata and clusters are numbered from zero without gaps, and no cluster lies in two strata."""
    is_survey: bool = False
    """Whether variances must allow for weights, strata and clusters. If not, the counts are multinomial."""

    @classmethod
    def of_counts(cls, counts: Float[np.ndarray, " rows"]) -> Self:
        """Each row stands for as many observations as its count, rounded up, whose weights sum to it."""
        row = np.flatnonzero(counts)
        # The factor keeps a count such as 3.0000000000000004 from being rounded up to four.
        number = np.ceil(counts[row] * (1 - 1e-12)).astype(np.int64)
        return cls(len(counts), row, number, counts[row] / number, np.zeros_like(row))

    @classmethod
    def of_weights(cls, weights: Float[np.ndarray, " rows"], strata: Any = None) -> Self:
        """Each row with a positive weight is one observation. `strata` may give each row a label."""
        row = np.flatnonzero(weights)
        stratum = np.zeros_like(row) if strata is None else renumbered(np.asarray(strata)[row])
        return cls(len(weights), row, np.ones_like(row), weights[row], stratum, is_survey=True)

    def merged(self, places: Int[np.ndarray, " table_rows"], rows: int) -> Self:
        """The same observations in a new table of `rows` rows, where the old row `i` is row `places[i]`.

        The groups are sorted by cluster or stratum, then by row, weight and number, so that seeded folds and
        resamples do not follow the order in which the table listed its rows.
        """
        moved = replace(self, rows=rows, row=places[self.row])
        first_key = self.stratum if self.cluster is None else self.cluster
        return moved.select(np.lexsort((self.number, self.weight, moved.row, first_key)))

    def without_empty_rows(self) -> Self:
        """The same observations, renumbered for the table without its rows whose count is zero."""
        return self.merged(np.cumsum(self.counts > 0) - 1, int(np.count_nonzero(self.counts)))

    def select(self, groups: Int[np.ndarray, " chosen"]) -> Self:
        """Only these groups, in this order. Strata and clusters are renumbered, but rows are not."""
        return replace(
            self,
            row=self.row[groups],
            number=self.number[groups],
            weight=self.weight[groups],
            stratum=renumbered(self.stratum[groups]),
            cluster=None if self.cluster is None else renumbered(self.cluster[groups]),
        )

    @cached_property
    def counts(self) -> Float[np.ndarray, " rows"]:
        """The total weight of each row."""
        return np.bincount(self.row, self.number * self.weight, self.rows)

    @property
    def total(self) -> int:
        """The number of observations, whatever their weights."""
        return int(self.number.sum())

    @cached_property
    def effective_size(self) -> float:
        """Kish's effective sample size: how many equally weighted observations would be as precise."""
        if not self.is_survey:
            return self.total
        return float((self.number @ self.weight) ** 2 / (self.number @ self.weight**2))

    @cached_property
    def unit(self) -> Int[np.ndarray, " groups"]:
        """The index of each group's sampling unit.

        Without clusters each observation is a unit. Those of one group are alike, so they share one index.
        """
        return np.arange(len(self.row)) if self.cluster is None else self.cluster

    @cached_property
    def repeats(self) -> Int[np.ndarray, " units"]:
        """How many sampling units each index in `unit` stands for: a group's observations, or one cluster."""
        return self.number if self.cluster is None else np.ones(self.cluster.max() + 1, np.int64)

    @cached_property
    def unit_stratum(self) -> Int[np.ndarray, " units"]:
        """The stratum of each index in `unit`."""
        strata = np.empty(len(self.repeats), np.int64)
        strata[self.unit] = self.stratum
        return strata

    @cached_property
    def stratum_sizes(self) -> Int[np.ndarray, " strata"]:
        """The number of sampling units in each stratum."""
        return np.bincount(self.unit_stratum, self.repeats).astype(np.int64)

    @property
    def degrees_of_freedom(self) -> int:
        """The design degrees of freedom: sampling units minus strata, but at least one for each stratum."""
        return int(np.maximum(self.stratum_sizes - 1, 1).sum())


def renumbered(labels: np.ndarray) -> Int[np.ndarray, " labels"]:
    """The labels as 0, 1, 2, ... by their sorted order, so that [7, 3, 7] becomes [1, 0, 1]."""
    return np.unique(labels, return_inverse=True)[1]
