"""Each row's score, which is its gradient of the log-likelihood, and how fast the scores' total changes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import chunks, ragged
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.components import Component
from jaxhllm.factors.constraints import as_factors
from jaxhllm.factors.terms import Term
from jaxhllm.losses.exact import count_completions, list_completions
from jaxhllm.model.coding import Coding
from jaxhllm.statistics.choices import (
    MAX_PARAMETERS,
    affordable,
    choices,
    fitted_counts,
    gram,
    information,
)
from jaxhllm.statistics.conditionals import Codes, Conditionals
from jaxhllm.statistics.design_effects import variance_of_total
from jaxhllm.statistics.design_matrix import Features, features
from jaxhllm.statistics.sample import Sample, all_states, energies

type Matrix = Float[np.ndarray, "parameters parameters"]

_MAX_COMPLETIONS = 2**23
# Where the completions cannot be listed, each incomplete observation is completed by this many draws, or by fewer
# if they would have more cells than this.
_DRAWS, _MOST_DRAWN_CELLS = 8, 2**22
# With so many states, the variances that they give are within about a percent.
_SAMPLED_STATES = 2**17


class _Completions(NamedTuple):
    codes: Codes
    """The states that the rows may stand for."""
    posterior: Features
    """The probability of each state given each row."""
    corrections: Float[np.ndarray, " rows"]
    """Bessel's, for the covariance among a row's draws."""

    def of_rows(self, rows: Int[np.ndarray, " chosen"]) -> _Completions:
        used = np.unique(self.posterior[rows].indices)
        return _Completions(self.codes[:, used], self.posterior[rows][:, used], self.corrections[rows])


@dataclass(frozen=True, eq=False)
class Derivatives:
    """Of a likelihood or pseudo-likelihood at one point. A row's score is its row of `features` less `centre`."""

    features: Features
    centre: Float[np.ndarray, " parameters"]
    information: Matrix
    """Minus the Hessian that complete rows would give."""
    observed: Matrix
    """Minus the derivative of the scores' total. It is smaller than `information` where cells are missing."""

    def variance(self, sample: Sample) -> Matrix:
        """Of the scores' total."""
        from scipy.sparse import hstack

        # The centre is subtracted last, so that the features stay sparse.
        with_ones = hstack([self.features, np.ones((len(sample.counts), 1))], "csr")
        centring = np.vstack([np.eye(len(self.centre)), -self.centre])
        return centring.T @ variance_of_total(sample.observations, with_ones) @ centring


def derivatives(sample: Sample, coding: Coding, tables: Mapping[Term, Component]) -> Derivatives | None:
    """In the parameters of `coding`, at the model that has these tables. None if they are too many.

    An incomplete row's score is the mean over its completions, and the information that is lost is their
    covariance with the sufficient statistics (Louis, 1982). Where they cannot be listed, some are drawn.
    """
    if coding.count > MAX_PARAMETERS:
        return None
    completions = None if sample.complete else _listed(sample, tables) or _drawn(sample, tables)
    return _in_parts(sample, coding, tables, completions)


def _in_parts(
    sample: Sample, coding: Coding, tables: Mapping[Term, Component], completions: _Completions | None
) -> Derivatives:
    """The rows are halved until the design matrix of a pseudo-likelihood is small enough."""
    from scipy.sparse import vstack

    completed = sample
    if completions is not None:
        completed = replace(sample, codes=completions.codes, counts=sample.counts @ completions.posterior)
    if sample.loss == "exact" or len(sample.counts) == 1 or affordable(completed, coding):
        found = _of_complete_rows(completed, coding, tables)
        return found if completions is None else _observed(found, sample, coding, completions)
    first, second = (
        _in_parts(
            replace(sample, codes=sample.codes[:, rows], counts=sample.counts[rows], survey=None),
            coding,
            tables,
            completions and completions.of_rows(rows),
        )
        for rows in np.array_split(np.arange(len(sample.counts)), 2)
    )
    total = first.information + second.information
    observed = total if completions is None else first.observed + second.observed
    return Derivatives(vstack([first.features, second.features], "csr"), first.centre, total, observed)


def _observed(found: Derivatives, sample: Sample, coding: Coding, completions: _Completions) -> Derivatives:
    """From the derivatives of the completed rows."""
    codes, posterior, corrections = completions
    scores, counts = posterior @ found.features, sample.counts * corrections
    if sample.loss == "exact":
        lost = gram(found.features, counts @ posterior) - gram(scores, counts)
    else:
        statistics = _sufficient_statistics(coding, codes)
        lost = _cross(found.features, counts @ posterior, statistics) - _cross(
            scores, counts, posterior @ statistics
        )
    return replace(found, features=scores, observed=found.information - lost)


def _of_complete_rows(sample: Sample, coding: Coding, tables: Mapping[Term, Component]) -> Derivatives:
    from scipy.sparse import eye_array, hstack

    if sample.loss == "exact" and not affordable(sample, coding):
        centre, matrix = _moments_on_a_large_grid(sample, coding, tables)
        return Derivatives(_sufficient_statistics(coding, sample.codes), centre, matrix, matrix)
    blocks = choices(sample, coding)
    fitted = fitted_counts(sample, blocks, tables)
    matrix = information(blocks, fitted, coding.count)
    if sample.loss == "exact":
        centre = blocks[0].total(fitted[0]) / sample.counts.sum()
        return Derivatives(_sufficient_statistics(coding, sample.codes), centre, matrix, matrix)
    residuals = (
        block.sums((block.counts - expected) / sample.counts[:, None])
        for block, expected in zip(blocks, fitted, strict=True)
    )
    places = eye_array(coding.count, format="csr")[np.concatenate([block.parameters for block in blocks])]  # pyright: ignore[reportIndexIssue]
    return Derivatives(hstack(list(residuals), "csr") @ places, np.zeros(coding.count), matrix, matrix)


def _moments_on_a_large_grid(
    sample: Sample, coding: Coding, tables: Mapping[Term, Component]
) -> tuple[Float[np.ndarray, " parameters"], Matrix]:
    """The features' mean and Fisher's information, from a weighted systematic sample of the states.

    A state's chance rises with the root of its probability, so that rare cells are met too.
    """
    sizes = sample.variables.sizes
    grid = np.ogrid[tuple(map(slice, sizes))]
    energy = np.where(sample.possible(grid), energies(tables.items(), grid), -np.inf).ravel()
    roots = np.exp((energy - energy.max()) / 2)
    # A fixed order of the states could fall in step with the sample.
    order = np.random.default_rng(0).permutation(len(roots))
    steps = np.cumsum(roots[order])
    points = (np.arange(_SAMPLED_STATES) + 0.5) * steps[-1] / _SAMPLED_STATES
    states, hits = np.unique(order[steps.searchsorted(points)], return_counts=True)
    shares = hits * roots[states] / (hits @ roots[states])
    statistics = _sufficient_statistics(coding, np.array(np.unravel_index(states, sizes)))
    centre = statistics.T @ shares
    return centre, sample.counts.sum() * (gram(statistics, shares) - np.outer(centre, centre))


def _listed(sample: Sample, tables: Mapping[Term, Component]) -> _Completions | None:
    from scipy.sparse import csr_array

    sizes, complete = sample.variables.sizes, np.flatnonzero(sample.codes.min(axis=0) != MISSING)
    if max(prod(sizes) * len(sizes) / 4, count_completions(sample.codes, sizes)) > _MAX_COMPLETIONS:
        return None
    completions = list_completions(sample.codes, sizes, ())
    row = np.append(completions.row, complete)
    state = np.append(completions.state, np.ravel_multi_index(tuple(sample.codes[:, complete]), sizes))
    states = all_states(sizes)
    energy = np.where(sample.possible(states), energies(tables.items(), states), -np.inf)
    shares = np.exp(energy - energy.max())[state]
    row, state, shares = row[shares > 0], state[shares > 0], shares[shares > 0]
    used, place = np.unique(state, return_inverse=True)
    shape = (len(sample.counts), len(used))
    posterior = csr_array((shares / np.bincount(row, shares)[row], (row, place)), shape)
    return _Completions(states[:, used], posterior, np.ones(len(sample.counts)))


def _drawn(sample: Sample, tables: Mapping[Term, Component]) -> _Completions:
    from scipy.sparse import csr_array

    observations, incomplete = sample.observations, sample.codes.min(axis=0) == MISSING
    numbers = np.bincount(observations.row, observations.number, observations.rows) * incomplete
    draws = min(_DRAWS, _MOST_DRAWN_CELLS / len(sample.codes) / numbers.sum())
    copies = np.maximum(draws * numbers, 1 + incomplete).astype(np.int64)
    row, columns = ragged(copies)[0], list(range(len(sample.codes)))
    shares = [(margin := sample.margin((column,), gaps=False)) / margin.sum() for column in columns]
    model = Conditionals(shares, dict(tables), as_factors(sample.impossible, columns))
    codes = model.completed(sample.codes[:, row], np.ones_like(row), np.random.default_rng(0))
    posterior = csr_array((1 / copies[row], (row, np.arange(len(row)))))
    return _Completions(codes, posterior, copies / np.maximum(copies - 1, 1))


def _sufficient_statistics(coding: Coding, codes: Codes) -> Features:
    return features(coding, list(coding.numbers), list(codes[:, None]), (1, codes.shape[1]))


def _cross(left: Features, weights: Float[np.ndarray, " rows"], right: Features) -> Matrix:
    """The scores are nearly dense, so dense products are the quicker."""
    total = np.zeros((left.shape[1], right.shape[1]))
    for rows in chunks(len(weights), left.shape[1]):
        total += left[rows].toarray().T * weights[rows] @ right[rows].toarray()
    return total
