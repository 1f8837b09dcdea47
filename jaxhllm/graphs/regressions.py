"""Each column's regression on all the others, in batches of columns with about as many levels."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, log
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm._util.arrays import chunks, pad, starts
from jaxhllm._util.compiling import in_batches, round_length
from jaxhllm.graphs import regression_kernels
from jaxhllm.graphs.edges import Cases
from jaxhllm.graphs.pairs import x_log_x
from jaxhllm.graphs.regression_kernels import ROW_BLOCK, Predictors, Responses
from jaxhllm.graphs.stepwise import Indices

# The features and their squares then take four gigabytes.
MAX_FEATURE_CELLS = 2**29
# The logits that one call works on. A larger batch makes better matrix products, but waits for its slowest fit.
_BATCH_CELLS = 2**19
# The bounds of a batch: the rows of weights that it has at least, and the regressions that it has at most.
_FEWEST_LOGITS, _LARGEST_BATCH = 32, 128
# Padding responses with this many logits costs about as much as compiling a program that needs none.
_CELLS_PER_COMPILATION = 2**18
# Float32 is twice as fast from this many cells on, but cannot tell losses apart that differ by less than this.
_MANY_CELLS, _FINEST = 2**16, 1e-5

type Weights = Float[np.ndarray, "batch classes features"]


class Features:
    """A constant, then for each column contrasts of its levels that have mean zero and unit covariance.

    `resolution` is the least difference of losses that matters. By default it is about the price of a parameter.
    """

    def __init__(self, cases: Cases, *, resolution: float | None = None) -> None:
        self.cases = cases
        self.contrasts = [whitened_contrasts(shares) for shares in cases.frequencies]
        self.owners = np.repeat(np.arange(len(cases.sizes)), cases.degrees)
        self.first = 1 + starts(cases.degrees)
        rows, count = round_length(len(cases.shares), ROW_BLOCK), 1 + len(self.owners)
        if rows * count > MAX_FEATURE_CELLS:
            raise ValueError(
                f"{len(cases.shares):,} distinct rows of {count:,} features have {rows * count:,} cells, and the "
                f"limit is {MAX_FEATURE_CELLS:,}. Use a sample of the rows, or fewer columns or levels."
            )
        quick = rows * count >= _MANY_CELLS and (resolution or 10 / cases.observations) >= _FINEST
        self.dtype = np.dtype(np.float32 if quick else np.float64)
        values = np.ones((count, rows), self.dtype)
        for column, (contrasts, codes) in enumerate(zip(self.contrasts, cases.codes, strict=True)):
            values[self.of(column), : len(codes)] = contrasts.astype(self.dtype).take(codes, axis=1)
        groups = None if cases.degrees.max(initial=0) <= 1 else np.append(0, 1 + self.owners).astype(np.int32)
        shares = pad(cases.shares, rows).astype(self.dtype)
        with jax.enable_x64(True):
            self.predictors = jax.device_put(
                Predictors(values, values**2, np.abs(values).max(axis=1), groups, shares)
            )

    def of(self, column: int) -> slice:
        """Where the features of a column are."""
        return slice(self.first[column], self.first[column] + self.cases.degrees[column])

    def spread(self, per_column: np.ndarray, constant: float) -> np.ndarray:
        """A value for each feature, from one for each column along the last axis."""
        return np.insert(per_column[..., self.owners], 0, constant, axis=-1)

    def column_sums(self, per_feature: np.ndarray) -> Float[np.ndarray, "... variables"]:
        """Sums along the last axis, without the constant."""
        sums, varying = np.zeros((*per_feature.shape[:-1], len(self.first))), self.cases.degrees > 0
        sums[..., varying] = np.add.reduceat(per_feature, self.first[varying], axis=-1)
        return sums

    def batches(self) -> list[Regressions]:
        """The columns that vary, in groups that are padded to one number of classes."""
        degrees, groups = self.cases.degrees, []
        for degree in np.unique(degrees[degrees > 0])[::-1]:
            alike = np.flatnonzero(degrees == degree)
            padding = degrees[groups[-1][0]] - degree + (degree == 1) if groups else np.inf
            if padding * len(alike) * len(self.cases.shares) > _CELLS_PER_COMPILATION:
                groups.append([])
            groups[-1].extend(alike)
        return [Regressions(self, np.array(columns)) for columns in groups]


@dataclass(frozen=True)
class Fits:
    weights: Weights
    losses: Float[np.ndarray, " batch"]
    penalties: Float[np.ndarray, " batch"]
    converged: Bool[np.ndarray, " batch"]


class Regressions:
    """The regressions of some columns on all the others.

    The methods take `responses`, which are positions in `columns`. One may be listed several times.
    """

    def __init__(self, features: Features, columns: Int[np.ndarray, " responses"]) -> None:
        cases, rows = features.cases, len(features.predictors.shares)
        self.features, self.columns = features, columns
        self.levels = [np.flatnonzero(cases.frequencies[column]) for column in columns]
        classes = max(map(len, self.levels))
        self._codes, shares = np.zeros((len(columns), rows), np.int16), np.zeros((len(columns), classes))
        for response, (column, levels) in enumerate(zip(columns, self.levels, strict=True)):
            self._codes[response, : len(cases.shares)] = levels.searchsorted(cases.codes[column])
            shares[response, : len(levels)] = cases.frequencies[column][levels]
        self._present, self.entropies = shares > 0, -x_log_x(shares).sum(axis=1)
        self._to_logits = np.array([[-1], [1]]) / 2**0.5 if classes == 2 else np.eye(classes)
        # The weights of the model with intercepts alone, whose losses are the entropies.
        self.independent = np.zeros((len(columns), self._to_logits.shape[1], 1 + len(features.owners)))
        self.independent[:, :, 0] = np.log(np.where(self._present, shares, 1)) @ self._to_logits

        logits = self.independent.shape[1]
        most = np.clip(_BATCH_CELLS // (logits * rows), ceil(_FEWEST_LOGITS / logits), _LARGEST_BATCH)
        self._batch_size = ceil(len(columns) / ceil(len(columns) / most))

    @property
    def others(self) -> Bool[np.ndarray, "responses variables"]:
        """The columns that may predict each response."""
        degrees = self.features.cases.degrees
        return (self.columns[:, None] != np.arange(len(degrees))) & (degrees > 0)

    def prices(self, naming: float) -> Float[np.ndarray, "responses variables"]:
        """What BIC charges for each predictor, plus `naming` nats for the choice of it, per observation."""
        cases = self.features.cases
        parameters = np.outer(cases.degrees[self.columns], cases.degrees)
        nats = parameters * log(cases.observations) / 2 + naming
        return nats / np.maximum(cases.together[self.columns], 1)

    def first_gradients(self) -> Weights:
        """Minus the gradients at `independent`, in all weights but the intercepts. Features have mean zero."""
        predictors, classes = self.features.predictors, np.arange(len(self._to_logits))[:, None]
        values, shares = np.asarray(predictors.features), np.asarray(predictors.shares)
        gradients = np.empty_like(self.independent)
        for part in chunks(len(self.columns), len(classes) * len(shares)):
            targets = (self._codes[part, None] == classes) * shares
            sums = (targets.reshape(-1, len(shares)) @ values.T).reshape(*targets.shape[:2], -1)
            gradients[part] = self._to_logits.T @ sums
        return gradients

    def fit(
        self,
        responses: Indices,
        start: Weights,
        free: Bool[np.ndarray, "batch variables"],
        *,
        tolerance: Float[np.ndarray, " batch"],
        radii: Float[np.ndarray, "batch variables"] | None = None,
        ridge: float = 0.0,
    ) -> Fits:
        """Minimise `loss + sum(radii * norms) + ridge * sum(squares)` over the `free` columns' weights."""
        dtype, spread = self.features.dtype, self.features.spread
        radii = np.zeros(free.shape) if radii is None else radii * free

        arguments = spread(radii, 0), np.full(len(responses), ridge), tolerance
        weights, losses, penalties, converged = self._run(
            regression_kernels.regress,
            responses,
            start,
            spread(free, True),
            *(array.astype(dtype) for array in arguments),
        )
        return Fits(weights.astype(float), losses.astype(float), penalties.astype(float), converged)

    def losses(self, responses: Indices, weights: Weights) -> Float[np.ndarray, " batch"]:
        return self._run(regression_kernels.losses, responses, weights).astype(float)

    def score_statistics(self, responses: Indices, weights: Weights) -> Float[np.ndarray, "batch variables"]:
        return self.features.column_sums(self._run(regression_kernels.score_statistics, responses, weights))

    def norms(self, weights: Weights) -> Float[np.ndarray, "batch variables"]:
        """The size of each predictor's weights."""
        return np.sqrt(self.features.column_sums(np.sum(weights**2, axis=1)))

    def logits(self, response: int, weights: Float[np.ndarray, "classes features"]) -> np.ndarray:
        """One response's weights, with a row for each level of its column. A level with no rows gets zeros."""
        table = np.zeros((self.features.cases.sizes[self.columns[response]], weights.shape[1]))
        table[self.levels[response]] = (self._to_logits @ weights)[: len(self.levels[response])]
        return table

    def _run(
        self, kernel: Callable[..., Any], responses: Indices, weights: Weights, *others: np.ndarray
    ) -> Any:
        dtype = self.features.dtype

        def call(batch: Indices, weights: Weights, *others: np.ndarray) -> Any:
            entropies = self.entropies[batch].astype(dtype)
            data = Responses(self._codes[batch], self._present[batch], entropies, weights.astype(dtype))
            return kernel(self.features.predictors, data, *others)

        with jax.enable_x64(True):
            return in_batches(call, self._batch_size, responses, weights, *others)


def whitened_contrasts(frequencies: Float[np.ndarray, " levels"]) -> Float[np.ndarray, "degrees levels"]:
    """Each level against all commoner ones, with mean zero and variance one. Levels with no rows get zero.

    >>> whitened_contrasts(np.array([0.2, 0.0, 0.8])).tolist()
    [[2.0, 0.0, -0.5]]
    """
    order = np.argsort(-frequencies, kind="stable")[: np.count_nonzero(frequencies)]
    shares, so_far = frequencies[order][1:], np.cumsum(frequencies[order])
    rank, row = np.arange(len(order)), np.arange(1, len(order))[:, None]
    contrasts = np.zeros((len(shares), len(frequencies)))
    contrasts[:, order] = np.where(rank < row, -1.0, (rank == row) * (so_far[:-1] / shares)[:, None])
    return contrasts * np.sqrt(shares / (so_far[:-1] * so_far[1:]))[:, None]
