"""The rows that a pseudo-likelihood is fitted to when cells are missing: the E-step of Gibbs EM."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm.data.variables import MISSING
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.training_data import Counts
from jaxhllm.losses.fields import FieldKernel
from jaxhllm.losses.imputation import resample
from jaxhllm.losses.interface import Kernel
from jaxhllm.losses.rows import Rows

# To lower the noise of the draws, each incomplete observation is completed up to 8 times over, until the
# copies number about 1,024. To bound the work, rows that stand for many observations share 65,536 copies.
_MOST_COPIES_EACH, _WANTED_COPIES, _MOST_COPIES = 8, 1024, 2**16
# A chain takes two steps for each missing cell of nine rows in ten, and to score them at least this many.
_FEWEST_SCORING_STEPS = 8
# EM is run until this share of its first error is left, or for this many rounds.
_REMAINING_ERROR, _MOST_ROUNDS = 0.02, 40


class Draw(NamedTuple):
    rows: Rows
    """With newly drawn cells."""
    losses: Float[np.ndarray, " copies"]
    """Each copy's loss on its observed cells."""


@dataclass(frozen=True, eq=False)
class Imputer:
    """*Completed rows* are the complete rows, then copies of the incomplete ones. Each copy is a Gibbs chain."""

    frequencies: Float[np.ndarray, "variables levels"]
    source: Int[np.ndarray, " completed"]
    """The distinct row that each completed row stands for."""
    missing: Bool[np.ndarray, "variables copies"]
    copies: float
    """How many times over each incomplete observation is completed."""
    rounds: int
    """How many rounds of EM a fit from scratch needs."""
    random: np.random.Generator
    """It is never advanced: a method that draws returns an imputer with the next generator."""

    @classmethod
    def of(cls, design: Design) -> Self:
        gaps, counts = np.asarray(design.data.rows.codes) == MISSING, np.asarray(design.data.rows.counts)
        incomplete = gaps.any(axis=0)
        # Proportions are scaled up until the rows count for one observation each on average.
        observations = np.maximum(counts[incomplete] / min(1, counts[counts > 0].mean()), 1)
        total = observations.sum()
        repeats = min(np.clip(_WANTED_COPIES / total, 1, _MOST_COPIES_EACH), _MOST_COPIES / total)
        copies = np.flatnonzero(incomplete).repeat(
            np.maximum(np.round(repeats * observations), 1).astype(int)
        )
        complete = np.flatnonzero(~incomplete)

        # Each round of EM leaves the share of the error that is missing information, for the worst pair of columns.
        lost = np.clip(1 - np.prod(1 - np.sort(gaps @ counts / counts.sum())[-2:]), 1e-3, 0.99)
        rounds = int(np.clip(np.ceil(np.log(_REMAINING_ERROR) / np.log(lost)), 2, _MOST_ROUNDS))
        source = np.append(complete, copies)
        random = np.random.default_rng(design.options.seed)
        return cls(design.data.frequencies, source, gaps[:, copies], len(copies) / total, rounds, random)

    @property
    def complete(self) -> int:
        """How many rows have no missing cell."""
        return len(self.source) - self.missing.shape[1]

    def spread(self, counts: Counts) -> Float[np.ndarray, " completed"]:
        """Each distinct row's count, shared among its copies."""
        return counts[self.source] * (1 / np.bincount(self.source)[self.source])

    def row_losses(
        self, completed: Float[np.ndarray, " completed"], draw: Draw
    ) -> Float[np.ndarray, " rows"]:
        """The loss of each distinct row on its observed cells. Drawn cells are not scored."""
        losses = np.append(completed[: self.complete], draw.losses)
        return np.bincount(self.source, losses) / np.bincount(self.source)

    def first_draws(self, batch: Sequence[Rows]) -> tuple[Self, list[Rows]]:
        """Completed rows for each member, with each missing cell drawn from its column's frequencies."""
        random, completed = deepcopy(self.random), []
        for rows in batch:
            codes = np.asarray(rows.codes)[:, self.source]
            for column, frequencies in zip(codes, self.frequencies, strict=True):
                gaps = column == MISSING
                column[gaps] = random.choice(len(frequencies), gaps.sum(), p=frequencies)
            completed.append(replace(rows, codes=codes, counts=self.spread(np.asarray(rows.counts))))
        return replace(self, random=random), completed

    def redraw(
        self, members: Sequence[tuple[Kernel, np.ndarray, Rows]], *, scoring: bool = False
    ) -> tuple[Self, list[Draw]]:
        """Continue every chain under each member's kernel and coefficients. With `scoring` the losses are precise."""
        random, draws, copies = deepcopy(self.random), [], slice(self.complete, len(self.source))
        steps = int(max(scoring * _FEWEST_SCORING_STEPS, 2 * np.quantile(self.missing.sum(axis=0), 0.9)))
        for kernel, coefficients, rows in members:
            assert isinstance(kernel, FieldKernel)
            codes, coefficients = np.array(rows.codes), coefficients.astype(np.float32)
            codes[:, copies], losses = resample(
                kernel, coefficients, codes[:, copies], self.missing, rows, random, steps
            )
            draws.append(Draw(replace(rows, codes=codes), losses))
        return replace(self, random=random), draws
