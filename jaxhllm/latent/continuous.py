"""Rows of numbers, and the parameters of a Gaussian latent tree for them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxhllm._util.arrays import chunks
from jaxhllm._util.checks import check_choice
from jaxhllm.data.columns import reasons_to_ignore, warn_of_guesses
from jaxhllm.data.counts import split_counts
from jaxhllm.data.declarations import Declarations, KindKeywords
from jaxhllm.data.frames import as_frame
from jaxhllm.data.matrices import is_symmetric, read_matrix
from jaxhllm.data.observations import Observations
from jaxhllm.data.table import CountsLike, MissingPolicy, TableLike
from jaxhllm.data.variables import MANY_LEVELS, MAX_NOMINAL_NUMBERS, listed, plain
from jaxhllm.inference.gaussian import GaussianForest
from jaxhllm.latent.gaussian import GaussianTree, Numbers
from jaxhllm.latent.information import Distances, Square, between_numbers
from jaxhllm.latent.scoring import Score
from jaxhllm.latent.skeleton import nearby_columns
from jaxhllm.model.report import Report
from jaxhllm.model.topology import SMALLEST_CORRELATION, Topology
from jaxhllm.solvers.em import EMOptions, Maximum, Points, maximise

MAX_COLUMNS = 8000
# Duplicated columns would otherwise have an infinite density.
_HIGHEST_CORRELATION = 1 - 1e-8
# EM is stuck at a correlation of one or of zero, so the lengths that it starts from are clipped to this range.
_STARTING_LENGTHS = (0.03, 3.0)


class GaussianFit(NamedTuple):
    topology: Topology
    maximum: Maximum
    score: Score
    correlations: Float[np.ndarray, " edges"]
    means: Float[np.ndarray, " columns"]
    scales: Float[np.ndarray, " columns"]

    def model(self, report: Report) -> GaussianTree:
        lengths = -np.log(np.maximum(np.abs(self.correlations), SMALLEST_CORRELATION))
        shape = replace(self.topology, lengths=lengths)
        return GaussianTree(shape, self.correlations, self.means, self.scales, report)


@dataclass(frozen=True, eq=False)
class GaussianRows:
    """Rows of numbers with their counts. `DiscreteRows` has the same methods for the tree learners."""

    values: Numbers
    counts: Float[np.ndarray, " rows"]

    @cached_property
    def standardised(self) -> tuple[Numbers, Float[np.ndarray, " columns"], Float[np.ndarray, " columns"]]:
        """The values, with a constant column as missing, and the means and scales that were taken out."""
        totals, origins = self.counts @ ~np.isnan(self.values), np.nanmin(self.values, axis=0)
        means = origins + self.counts @ np.nan_to_num(self.values - origins) / totals
        scales = np.sqrt(self.counts @ np.nan_to_num(self.values - means) ** 2 / totals)
        return (self.values - means) / np.where(scales > 0, scales, np.nan), means, scales

    @cached_property
    def pairs(self) -> tuple[Square, Square]:
        """Each pair's correlation over the observations that have both, and the number of those."""
        known, values = 1.0 * ~np.isnan(self.standardised[0]), np.nan_to_num(self.standardised[0])
        weighted = values.T * self.counts
        if known.all():
            return weighted @ values / self.counts.sum(), np.full((len(weighted),) * 2, self.counts.sum())
        totals, sums = (known.T * self.counts) @ known, weighted @ known
        means = sums / np.maximum(totals, 1e-300)
        squares = np.maximum((weighted * values.T) @ known - sums * means, 1e-12)
        return np.clip((weighted @ values - sums * means.T) / np.sqrt(squares * squares.T), -1, 1), totals

    def distances(self) -> Distances:
        return between_numbers(*self.pairs)

    def select(self, columns: Sequence[int]) -> Self:
        return replace(self, values=self.values[:, columns])

    def fit(self, topology: Topology, options: EMOptions) -> GaussianFit:
        """The correlations of a forest by EM, with the means and scales, which missing cells can shift.

        A point of EM holds the edges' correlations as Fisher's z, then the columns' means and the logarithms of
        their scales, both relative to the standardised values.
        """
        (values, means, scales), edges = self.standardised, len(topology.pairs)
        forest, rng = GaussianForest(topology.walk[0], topology.pairs), np.random.default_rng(options.seed)
        batches, limit = _batches(forest, values, self.counts), np.arctanh(_HIGHEST_CORRELATION)

        def project(points: Points) -> Points:
            return np.clip(points, -limit, limit)

        def step(points: Points) -> tuple[Float[np.ndarray, " starts"], Points]:
            totals, moved = zip(*(_em_step(forest, point, batches) for point in points), strict=True)
            return np.array(totals), project(np.array(moved))

        starts = np.zeros((options.restarts if topology.hidden else 1, edges + 2 * len(means)))
        for number, start in enumerate(starts):
            # An edge gets the sign of the correlation between the columns that are nearest to its ends.
            proxies = np.array(nearby_columns(topology, rng))[topology.pairs.T]
            lengths = np.clip(topology.lengths, *_STARTING_LENGTHS) * rng.lognormal(
                0, 0.5 * (number > 0), edges
            )
            start[:edges] = np.copysign(np.arctanh(np.exp(-lengths)), self.pairs[0][*proxies])
        maximum = maximise(step, project, starts, options)
        z, shifts, log_scales = np.split(maximum.point, [edges, edges + len(means)])
        log_jacobian = (self.counts @ ~np.isnan(values)) @ np.log(np.where(scales > 0, scales, 1))
        parameters = edges + 2 * int((scales > 0).sum())
        score = Score(float(maximum.objective - log_jacobian), parameters, float(self.counts.sum()))
        means, scales = means + scales * shifts, scales * np.exp(log_scales)
        return GaussianFit(topology, maximum, score, np.tanh(z), means, scales)

    def completed(self, columns: Sequence[int], fit: GaussianFit, rng: np.random.Generator) -> Self:
        """The rows with a draw of each hidden node of a fit to these columns, as further columns."""
        forest = GaussianForest(fit.topology.walk[0], fit.topology.pairs)
        values = (self.values[:, columns] - fit.means) / fit.scales
        given = forest.condition(fit.correlations, *forest.evidence(values))
        drawn = forest.draw(given, rng, len(values))[len(columns) :]
        return replace(self, values=np.hstack([self.values, drawn.T]))


def measured_columns(
    frame: pd.DataFrame, counts: CountsLike, kinds: KindKeywords
) -> tuple[pd.DataFrame, dict[Hashable, str]] | None:
    """The frame without its IDs, and why those are left out. None unless all other columns hold measurements."""
    declarations, columns = Declarations.of(kinds), split_counts(frame, counts)[0]
    keywords = declarations.by_column(list(columns))[0]
    ignored, measured = reasons_to_ignore(columns, declarations), False
    for place, (name, column) in enumerate(columns.items()):
        if name in ignored:
            continue
        values, keyword = pd.Series(column.dropna().unique()).infer_objects(), keywords.get(place)
        few = keyword is None and 1 < len(values) <= min(MAX_NOMINAL_NUMBERS, column.count() - 1)
        if values.dtype.kind not in "iuf" or few or keyword in ("nominal", "ordinal"):
            return None
        measured |= keyword == "numeric" or len(values) > (2 if (values % 1).any() else MANY_LEVELS)
    if not measured:
        return None
    warn_of_guesses(ignored, [])
    return frame.drop(columns=list(ignored)), ignored


def read_measurements(
    table: TableLike, counts: CountsLike, missing: MissingPolicy
) -> tuple[tuple[Hashable, ...], GaussianRows, float]:
    """The names of the columns, the rows, and how many observations have missing cells."""
    check_choice("missing", missing, MissingPolicy)
    frame, weights = split_counts(as_frame(table), counts)
    if not 0 < frame.shape[1] <= MAX_COLUMNS:
        raise ValueError(f"The table has {frame.shape[1]:,} columns. Pass from 1 to {MAX_COLUMNS:,}.")
    values, weights = read_matrix(frame.loc[weights > 0], "The table", missing=True), weights[weights > 0]
    if not np.allclose(weights, weights.round(), rtol=1e-9, atol=0):
        # Fractional counts are weights. Whatever their scale, they stand for their effective sample size.
        weights = weights * Observations.of_weights(weights).effective_size / weights.sum()
    if len(values) > 2 and is_symmetric(values):
        raise ValueError(
            "The table is a symmetric matrix, not rows of observations. Pass distances to from_distances, "
            "and correlations as -log(abs(correlations))."
        )
    gaps = np.isnan(values)
    incomplete = gaps.any(axis=1)
    if incomplete.any() and missing in ("refuse", "level"):
        columns = listed(frame.columns[np.flatnonzero(gaps.any(axis=0))])
        raise ValueError(f"Column(s) {columns} have missing values. Use missing='use' or missing='drop'.")
    kept = ~incomplete if missing == "drop" else np.ones(len(values), bool)
    if not kept.any():
        raise ValueError("The table has no rows to use. Pass at least one observation.")
    if len(empty := np.flatnonzero(gaps[kept].all(axis=0))):
        raise ValueError(f"Column(s) {listed(frame.columns[empty])} have only missing values. Drop them.")
    return (
        tuple(map(plain, frame)),
        GaussianRows(values[kept], weights[kept]),
        float(weights[incomplete].sum()),
    )


class _Batch(NamedTuple):
    values: Float[np.ndarray, "nodes rows"]
    known: np.ndarray
    counts: Float[np.ndarray, " rows"]


def _batches(forest: GaussianForest, values: Numbers, counts: Float[np.ndarray, " rows"]) -> list[_Batch]:
    """The rows in chunks. Many complete rows are replaced by a few with the same mean and covariance."""
    constant = np.isnan(values).all(axis=0)
    complete = (np.isnan(values) == constant).all(axis=1)
    parts = [(values[~complete], counts[~complete]), (values[complete], counts[complete])]
    if complete.sum() > 2 * values.shape[1]:
        rows, weights = np.nan_to_num(values[complete]), counts[complete]
        mean = np.average(rows, axis=0, weights=weights)
        variances, axes = np.linalg.eigh(((rows - mean).T * weights) @ (rows - mean) / weights.sum())
        steps = (axes * np.sqrt(np.maximum(variances, 0) * len(mean))).T
        points = np.where(constant, np.nan, mean + np.vstack([steps, -steps]))
        parts[1] = points, np.full(len(points), weights.sum() / len(points))
    return [
        _Batch(*forest.evidence(rows[chunk]), weights[chunk])
        for rows, weights in parts
        for chunk in chunks(len(rows), 8 * len(forest.parents))
    ]


def _em_step(
    forest: GaussianForest, point: np.ndarray, batches: Sequence[_Batch]
) -> tuple[float, np.ndarray]:
    """The log-likelihood of a point, and the next point. Hidden nodes are rescaled to variance 1."""
    children, parents = forest.children, forest.parents[forest.children]
    z, shifts, log_scales = np.split(point, [len(children), (len(point) + len(children)) // 2])
    columns, total = slice(len(shifts)), 0.0
    sums = np.zeros(len(forest.parents))
    squares = np.zeros(len(forest.parents))
    products = np.zeros(len(children))
    for values, known, counts in batches:
        values = values.copy()
        values[columns] = (values[columns] - shifts[:, None]) * (
            known[columns] * np.exp(-log_scales)[:, None]
        )
        given = forest.condition(np.tanh(z), values, known)
        means, variances = forest.moments(given)
        # Where all rows have the same cells, they share one set of variances.
        merged = counts if known.shape[1] > 1 else counts.sum(keepdims=True)
        total += given.log_densities @ counts - log_scales @ known[columns] @ merged
        sums += means @ counts
        squares += means**2 @ counts + variances @ merged
        products += (means[children] * means[parents]) @ counts
        products += (given.slopes[children] * variances[parents]) @ merged
    observations = sum(batch.counts.sum() for batch in batches)
    centres: np.ndarray = sums / observations
    deviations = np.sqrt(squares / observations - centres**2)
    covariances = products / observations - centres[children] * centres[parents]
    correlations = covariances / (deviations[children] * deviations[parents])
    z = np.arctanh(correlations.clip(-_HIGHEST_CORRELATION, _HIGHEST_CORRELATION))
    shifts = shifts + np.exp(log_scales) * centres[columns]
    return float(total), np.concatenate([z, shifts, log_scales + np.log(deviations[columns])])
