"""The observations behind a table's rows, and how they were sampled."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int


@dataclass(frozen=True, eq=False)
class Observations:
    """Groups of equal observations: each group lies in one row, one stratum and one cluster, and has one weight.

    The *sampling units* are what was drawn independently: the clusters if there are any, and else the
    observations. Folds keep a unit whole, and variances come from the scatter between units.
    """

    rows: int
    """How many rows there are, with or without observations."""
    row: Int[np.ndarray, " groups"]
    number: Int[np.ndarray, " groups"]
    weight: Float[np.ndarray, " groups"]
    stratum: Int[np.ndarray, " groups"]
    cluster: Int[np.ndarray, " groups"] | None = None
    """Strata and clusters are numbered from zero without gaps, and no cluster lies in two strata."""
    is_survey: bool = False
    """Whether variances must allow for the design. If not, the counts are multinomial."""

    @classmethod
    def of_counts(cls, counts: Float[np.ndarray, " rows"]) -> Self:
        """Each row stands for as many observations as its count, rounded up."""
        row = np.flatnonzero(counts)
        number = np.ceil(counts[row] * (1 - 1e-12)).astype(np.int64)
        return cls(len(counts), row, number, counts[row] / number, np.zeros_like(row))

    @classmethod
    def of_weights(cls, weights: Float[np.ndarray, " rows"], strata: Any = None) -> Self:
        """Each row with a positive weight is one observation. `strata` may give each row a label."""
        row = np.flatnonzero(weights)
        stratum = np.zeros_like(row) if strata is None else renumbered(np.asarray(strata)[row])
        return cls(len(weights), row, np.ones_like(row), weights[row], stratum, is_survey=True)

    def merged(self, places: Int[np.ndarray, " table_rows"], rows: int) -> Self:
        """The same observations in the distinct rows at `places`, in an order that ignores the table's."""
        moved = replace(self, rows=rows, row=places[self.row])
        cluster = self.stratum if self.cluster is None else self.cluster
        return moved.select(np.lexsort((self.weight, moved.row, cluster)))

    def without_empty_rows(self) -> Self:
        """The same observations, with only the rows that have some numbered."""
        return self.merged(np.cumsum(self.counts > 0) - 1, int(np.count_nonzero(self.counts)))

    def select(self, groups: Int[np.ndarray, " chosen"]) -> Self:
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
        return int(self.number.sum())

    @cached_property
    def effective_size(self) -> float:
        """Kish's effective sample size: how many equally weighted observations would give the same precision."""
        if not self.is_survey:
            return self.total
        return float((self.number @ self.weight) ** 2 / (self.number @ self.weight**2))

    @cached_property
    def unit(self) -> Int[np.ndarray, " groups"]:
        """Each group's sampling unit. Equal unclustered observations share a number, and `repeats` counts them."""
        return np.arange(len(self.row)) if self.cluster is None else self.cluster

    @cached_property
    def repeats(self) -> Int[np.ndarray, " units"]:
        return self.number if self.cluster is None else np.ones(self.cluster.max() + 1, np.int64)

    @cached_property
    def unit_stratum(self) -> Int[np.ndarray, " units"]:
        strata = np.empty(len(self.repeats), np.int64)
        strata[self.unit] = self.stratum
        return strata

    @cached_property
    def stratum_sizes(self) -> Int[np.ndarray, " strata"]:
        """The number of sampling units in each stratum."""
        return np.bincount(self.unit_stratum, self.repeats).astype(np.int64)

    @property
    def degrees_of_freedom(self) -> int:
        """Of a variance that is estimated from the design: the sampling units less the strata."""
        return int(np.maximum(self.stratum_sizes - 1, 1).sum())


def renumbered(labels: np.ndarray) -> Int[np.ndarray, " labels"]:
    """Each label's place among the distinct labels."""
    return np.unique(labels, return_inverse=True)[1]
