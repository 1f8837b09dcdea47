"""Split a table's observations into folds, half-samples and resamples. A split is a new count for each row."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.data.frames import as_frame
from jaxhllm.data.observations import Observations
from jaxhllm.data.survey import ColumnLike, read_survey
from jaxhllm.data.table import CountsLike, Dataset, MissingPolicy, TableLike
from jaxhllm.data.variables import Variables

# Up to this many sampling units are dealt out one by one, so that folds are equal in size.
_MOST_DEALT = 2**22
# select="auto" scores as many folds as hold this many sampling units.
_ENOUGH_SCORED = 1000
# A stratum of two units would have a shape of zero, which gives one of them all the weight.
_LEAST_SHAPE, _LEAST_NUMBER = 0.05, 1e-3


@dataclass(frozen=True)
class Folds:
    """The counts of each row in the training and test parts of each fold."""

    method: str
    whole: Float[np.ndarray, " rows"]
    """The counts that the final model is fitted to."""
    trains: list[Float[np.ndarray, " rows"]]
    tests: list[Float[np.ndarray, " rows"]]
    scored: float
    """The effective number of observations in all tests."""

    @property
    def counts(self) -> list[Float[np.ndarray, " rows"]]:
        """Of the whole table, and then of each fold's training part."""
        return [self.whole, *self.trains]

    @classmethod
    def split(
        cls,
        observations: Observations,
        folds: int,
        seed: int | None,
        select: str = "cv",
        enough: float = _ENOUGH_SCORED,
    ) -> Self:
        """Deal the sampling units of each stratum evenly to the folds.

        `select="cv"` scores every fold, "holdout" one, and "auto" as many as hold `enough` units.

        >>> folds = Folds.split(Observations.of_counts(np.array([4.0, 2.0])), folds=2, seed=0)
        >>> sum(folds.tests).tolist(), folds.tests[0].sum().item()
        ([4.0, 2.0], 3.0)
        """
        units = int(observations.repeats.sum())
        if observations.cluster is not None:
            folds = min(folds, units)
        if units < folds:
            raise ValueError(f"lam cannot be chosen on {folds} folds of {units} row(s). Pass lam.")
        parts = [
            np.bincount(observations.row, numbers * observations.weight, observations.rows)
            for numbers in _deal(observations, folds, np.random.default_rng(seed))
        ]
        needed = ceil(enough * folds / min(units, observations.effective_size))
        used = {"cv": folds, "holdout": 1, "auto": min(folds, needed)}[select]
        trains = [np.sum(parts[:fold] + parts[fold + 1 :], axis=0) for fold in range(used)]
        scored = observations.effective_size * used / folds
        return cls("cv" if used > 1 else "holdout", observations.counts, trains, parts[:used], scored)

    @classmethod
    def validation(cls, training: Float[np.ndarray, " rows"], test: Float[np.ndarray, " rows"]) -> Self:
        """One split that the user made."""
        return cls("validation", training, [training], [test], max(test.sum(), np.count_nonzero(test)))


def half_sample(observations: Observations, random: np.random.Generator) -> Observations:
    """Half of each stratum's sampling units, drawn without replacement.

    Its estimates scatter about the whole sample's as those of a bootstrap resample do. But it has no duplicates,
    which a test would take for evidence.
    """
    if observations.repeats.sum() < 2:
        raise ValueError("A table of one observation cannot be resampled. Pass more rows.")
    half = replace(observations, number=_deal(observations, 2, random)[random.integers(2)])
    groups = np.flatnonzero(half.number)
    half = half.select(groups)
    # An odd stratum gives a little more or less than half of its units, but must keep its share of the weight.
    shares = half.stratum_sizes[half.stratum] / observations.stratum_sizes[observations.stratum[groups]]
    weight = half.weight / shares
    return replace(half, weight=weight / np.average(weight, weights=half.number))


def bootstrap_counts(observations: Observations, random: np.random.Generator) -> Float[np.ndarray, " rows"]:
    """A Bayesian bootstrap: each stratum's sampling units get Dirichlet weights, so that no row is ever lost.

    With the shape `(n - 2) / n` for `n` units, a total varies as the design says, even where `n` is small.
    """
    sizes, strata = observations.stratum_sizes, observations.unit_stratum
    shapes = np.maximum(sizes - 2, _LEAST_SHAPE) / sizes
    draws = random.gamma(observations.repeats * shapes[strata]) + np.finfo(float).tiny
    draws *= (sizes / np.bincount(strata, draws))[strata]
    numbers = draws if observations.cluster is None else draws[observations.cluster] * observations.number
    # A weight that rounds to nothing beside the others would lose the levels of its rows.
    numbers = np.maximum(numbers, _LEAST_NUMBER)
    return np.bincount(observations.row, numbers * observations.weight, observations.rows)


def read_validation(
    table: TableLike,
    counts: CountsLike,
    variables: Variables,
    missing: MissingPolicy,
    weights: ColumnLike = None,
) -> Dataset:
    """Rows to score on. They take their `counts` and `weights` from columns named as the training table's were."""
    frame = as_frame(table, variables)
    names = (value if np.ndim(value) == 0 else getattr(value, "name", None) for value in (counts, weights))
    counts, weights = (
        name if name in frame.columns and name not in variables.names else None for name in names
    )
    return read_survey(frame, counts, variables, weights=weights, missing=missing)


def _deal(
    observations: Observations, parts: int, random: np.random.Generator
) -> list[Int[np.ndarray, " groups"]]:
    """How many observations of each group go to each part."""
    repeats = observations.repeats
    if repeats.sum() > _MOST_DEALT:
        dealt = list(random.multinomial(repeats, [1 / parts] * parts).T)
    else:
        deck = random.permutation(np.repeat(np.arange(len(repeats)), repeats))
        if len(observations.stratum_sizes) > 1:
            deck = deck[np.argsort(observations.unit_stratum[deck], kind="stable")]
        dealt = [np.bincount(deck[part::parts], minlength=len(repeats)) for part in range(parts)]
    if observations.cluster is None:
        return dealt
    return [units[observations.cluster] * observations.number for units in dealt]
