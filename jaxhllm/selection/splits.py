"""Folds and resamples of observations, as counts of a design's distinct rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.hierarchical.design import Design

# Up to this many observations are dealt out one by one, so that folds are equal in size.
_MOST_DEALT = 2**22


@dataclass(frozen=True)
class Observations:
    """The independent units of a table, in an order that does not depend on the table's.

    Whole counts are that many observations. So are the fractional counts of a contingency table, rounded
    up. Other fractional counts are weights, and each row of the table is then one observation.
    """

    row: Int[np.ndarray, " entries"]
    number: Int[np.ndarray, " entries"]
    weight: Float[np.ndarray, " entries"]
    distinct: int

    @classmethod
    def of(cls, design: Design, table_counts: Float[np.ndarray, " table_rows"]) -> Self:
        counts = np.asarray(design.rows.counts)
        is_contingency_table = len(table_counts) == len(counts) >= design.basis.states / 2
        if is_contingency_table or np.all(table_counts == np.round(table_counts)):
            row = np.flatnonzero(counts)
            number = np.ceil(counts[row]).astype(np.int64)
            return cls(row, number, counts[row] / number, len(counts))
        order = np.lexsort((table_counts, design.row_places))
        order = order[table_counts[order] > 0]
        return cls(design.row_places[order], np.ones(len(order), np.int64), table_counts[order], len(counts))

    @property
    def total(self) -> int:
        return int(self.number.sum())

    def folds(self, count: int, random: np.random.Generator) -> list[Float[np.ndarray, " distinct"]]:
        """The counts of each of `count` parts into which the observations are split."""
        if self.total > _MOST_DEALT:
            return [self._counts(part) for part in random.multinomial(self.number, [1 / count] * count).T]
        dealt = random.permutation(np.repeat(np.arange(len(self.row)), self.number))
        return [
            self._counts(np.bincount(dealt[fold::count], minlength=len(self.row))) for fold in range(count)
        ]

    def resample(self, random: np.random.Generator) -> Float[np.ndarray, " distinct"]:
        """The counts of one bootstrap resample."""
        return self._counts(random.multinomial(self.total, self.number / self.total))

    def _counts(self, numbers: Int[np.ndarray, " entries"]) -> Float[np.ndarray, " distinct"]:
        return np.bincount(self.row, numbers * self.weight, self.distinct)
