"""Folds and resamples of observations, as counts of a design's distinct rows."""

from dataclasses import dataclass
from math import ceil
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.data.table import CountsLike, Dataset, MissingPolicy, TableLike, as_frame, read_table
from jaxhllm.data.variables import Variables
from jaxhllm.hierarchical.design import Design

# Up to this many observations are dealt out one by one, so that folds are equal in size.
_MOST_DEALT = 2**22
# select="auto" scores as many folds as hold this many observations.
_ENOUGH_SCORED = 1000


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
        is_contingency_table = len(table_counts) == design.row_places.max() + 1 >= design.basis.states / 2
        if is_contingency_table and len(table_counts) > 1 and counts.sum() < 1.01:
            raise ValueError(
                "The counts are proportions, which do not tell how much evidence there is. "
                "Multiply them by the number of observations, or pass lam alone."
            )
        if is_contingency_table or np.all(table_counts == np.round(table_counts)):
            row = np.flatnonzero(counts)
            number = np.ceil(counts[row]).astype(np.int64)
            return cls(row, number, counts[row] / number, len(counts))
        return cls.of_rows(design, table_counts)

    @classmethod
    def of_rows(cls, design: Design, table_counts: Float[np.ndarray, " table_rows"]) -> Self:
        """Each row of the table is one observation, with its count as a weight."""
        order = np.lexsort((table_counts, design.row_places))
        order = order[table_counts[order] > 0]
        return cls(
            design.row_places[order],
            np.ones(len(order), np.int64),
            table_counts[order],
            len(design.rows.counts),
        )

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


@dataclass(frozen=True)
class Folds:
    """Training and test counts of a design's distinct rows."""

    method: str
    counts: list[Float[np.ndarray, " distinct"]]
    """Of all training rows, and then of those outside each test."""
    tests: list[Float[np.ndarray, " distinct"]]
    scored: float
    """The observations in all tests."""

    @classmethod
    def split(cls, design: Design, observations: Observations, folds: int, select: str) -> Self:
        """`select="cv"` scores every fold, "holdout" one, and "auto" as many as the score needs."""
        if observations.total < folds:
            raise ValueError(
                f"lam cannot be chosen on {folds} folds of {observations.total} row(s). Pass lam."
            )
        parts = observations.folds(folds, np.random.default_rng(design.options.seed))
        enough = min(folds, ceil(_ENOUGH_SCORED * folds / observations.total))
        used = {"cv": folds, "holdout": 1, "auto": enough}[select]
        trains = [np.sum(parts[:fold] + parts[fold + 1 :], axis=0) for fold in range(used)]
        method = "cv" if used > 1 else "holdout"
        return cls(
            method, [np.asarray(design.rows.counts), *trains], parts[:used], observations.total * used / folds
        )

    @classmethod
    def validation(cls, design: Design, counts: Float[np.ndarray, " last_rows"]) -> Self:
        """The test is the last rows of the design's table, which have no training count."""
        training = np.asarray(design.rows.counts)
        test = np.bincount(design.row_places[-len(counts) :], counts, len(training))
        return cls("validation", [training, training], [test], max(counts.sum(), len(counts)))


def read_validation(
    table: TableLike, counts: CountsLike, variables: Variables, missing: MissingPolicy
) -> Dataset:
    """Rows to score on. They are weighted only if they have the training table's column of `counts`."""
    frame = as_frame(table, variables)
    own_counts = counts if np.ndim(counts) == 0 and counts in frame.columns else None
    return read_table(frame, own_counts, variables, missing=missing)
