"""EM for a given number of latent classes. Both halves of its E-step are products with the rows' indicators."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxhllm._util.arrays import starts
from jaxhllm.graphs.bayesian import Cells, Network
from jaxhllm.latent.discrete import DiscreteRows
from jaxhllm.latent.scoring import Score, score_of
from jaxhllm.solvers.em import TOLERANCE, EMOptions, Maximum, Points

# From this many cells on, float32 is twice as fast. Its error in a log-likelihood is a thirtieth of `TOLERANCE`.
_MANY_CELLS = 2**16
# Smaller log-posteriors are raised to this, since products of subnormal numbers are very slow.
_LEAST_LOG = -60.0
# The starts of a long table compete on a sample of so many observations. The winner goes on with all rows.
_FEWEST_DRAWS, _DRAWS_PER_COMPONENT = 2**12, 2**7
# On that sample EM stops at this tolerance, since the sample's own maximum is of no use.
_SAMPLE_TOLERANCE = 1e-4


class MixtureFit(NamedTuple):
    tables: dict[tuple[int, ...], np.ndarray]
    """Log-potentials by their columns. The first axis of each is the component."""
    maximum: Maximum
    score: Score
    resumed: Callable[[EMOptions], MixtureFit]
    """The fit that EM reaches from this one, with a tighter tolerance."""
    grown: Callable[[int, EMOptions], MixtureFit] | None = None
    """The fit of a larger size, at most twice this one's, that starts by splitting its largest components."""


def fit_classes(rows: DiscreteRows, size: int, options: EMOptions) -> MixtureFit:
    return _fit_from(rows, *_starts(rows, size, options), options)


def class_posteriors(rows: DiscreteRows, size: int, options: EMOptions) -> Float[np.ndarray, "classes rows"]:
    """Of the classes that EM finds."""
    network, points = _starts(rows, size, options)
    logs = _maximised(rows, network, points, options).point[_places(network)]
    posteriors = np.hstack([logs @ indicators for _, indicators in rows.indicators])
    weigh(posteriors, 1.0)
    return posteriors


def starting_rows(rows: DiscreteRows, size: int, options: EMOptions) -> DiscreteRows:
    """The rows on which the starts of a mixture of this size compete."""
    return rows.sample(max(_FEWEST_DRAWS, _DRAWS_PER_COMPONENT * size), options.seed) if size > 1 else rows


def weigh(joint: Float[np.ndarray, "*starts components rows"], counts: np.ndarray | float) -> np.ndarray:
    """Overwrite joint log-probabilities with each row's expected counts. Returns the rows' log-probabilities."""
    largest = joint.max(axis=-2, keepdims=True)
    joint -= largest
    np.exp(np.maximum(joint, _LEAST_LOG, out=joint), out=joint)
    totals = joint.sum(axis=-2, keepdims=True)
    joint *= (counts / totals).astype(joint.dtype)
    return (largest + np.log(totals))[..., 0, :]


def _starts(rows: DiscreteRows, size: int, options: EMOptions) -> tuple[Network, Points]:
    component, rng = len(rows.sizes), np.random.default_rng(options.seed)
    network = Network((*rows.sizes, size), [(component,), *((component, c) for c in range(component))])
    sample = starting_rows(rows, size, options)
    points = np.array([_start(sample, network, rng) for _ in range(options.restarts if size > 1 else 1)])
    if sample is not rows:
        points = _maximised(sample, network, points, replace(options, tolerance=_SAMPLE_TOLERANCE)).point[
            None
        ]
    return network, points


def _fit_from(rows: DiscreteRows, network: Network, points: Points, options: EMOptions) -> MixtureFit:
    maximum = _maximised(rows, network, points, options)
    (log_likelihood,), (counts,) = _e_step(rows, _places(network), np.float64, maximum.point[None])
    score = score_of(network, maximum.point, counts, log_likelihood, rows.counts.sum())
    tables = {scope[1:]: table for scope, table in network.tables(maximum.point)}
    return MixtureFit(tables, maximum, score, partial(_fit_from, rows, network, maximum.point[None]))


def _maximised(rows: DiscreteRows, network: Network, points: Points, options: EMOptions) -> Maximum:
    quick = network.sizes[-1] > 1 and rows.values.size >= _MANY_CELLS and options.tolerance >= TOLERANCE
    e_step = partial(_e_step, rows, _places(network), np.float32 if quick else np.float64)
    return network.fit(e_step, points, rows.smoothing, options)


def _places(network: Network) -> np.ndarray:
    """For each class and each of `DiscreteRows.indicators`, its cell in the network."""
    tables = network.tables(np.arange(network.lengths.sum()))
    return np.column_stack([cells for _, cells in tables])


def _e_step(
    rows: DiscreteRows, places: np.ndarray, dtype: type, logs: Points
) -> tuple[Float[np.ndarray, " starts"], Points]:
    weights = logs[:, places].reshape(-1, places.shape[1]).astype(dtype)

    def of_block(counts: np.ndarray, indicators: Any) -> tuple[np.ndarray, np.ndarray]:
        joint = (weights @ indicators).reshape(len(logs), len(places), -1)
        return weigh(joint, counts) @ counts, joint.reshape(len(weights), -1) @ indicators.T

    blocks = list(starmap(of_block, rows.indicators))
    log_likelihoods = np.sum([own for own, _ in blocks], axis=0)
    sums: np.ndarray = np.sum([own for _, own in blocks], axis=0, dtype=float).reshape(-1, *places.shape)
    if rows.incomplete:
        # A missing cell is spread over its column's levels as its class would have it.
        lacking = sums[..., :1] - np.add.reduceat(sums[..., 1:], starts(np.array(rows.sizes)), axis=-1)
        sums[..., 1:] += np.maximum(lacking, 0).repeat(rows.sizes, axis=-1) * np.exp(logs[:, places[:, 1:]])
    expected = np.empty(logs.shape)
    expected[:, places] = sums
    return log_likelihoods, expected


def _start(rows: DiscreteRows, network: Network, rng: np.random.Generator) -> Cells:
    """Each class has the margins, moved towards one row. The rows are picked to be far apart, as in k-means++."""
    centres, distances = [], np.full(len(rows.counts), np.inf)
    for _ in range(network.sizes[-1]):
        weights = rows.counts * (distances + 1e-9 if centres else 1)
        centres.append(rows.values[rng.choice(len(weights), p=weights / weights.sum())])
        distances = np.minimum(distances, (rows.columns != centres[-1][:, None]).sum(axis=0, dtype=np.uint16))
    tables = [np.ones(len(centres))]
    for margin, codes in zip(rows.margins, np.transpose(centres), strict=True):
        one_hot = np.equal.outer(codes, np.arange(len(margin)))
        tables.append((margin / margin.sum() * rng.uniform(0.8, 1.2, one_hot.shape) + 0.3 * one_hot).ravel())
    return network.estimate(np.concatenate(tables), 1e-6)
