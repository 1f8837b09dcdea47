"""Each row's score, which is its gradient of the log-likelihood, and how fast the scores' total changes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import ragged
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.components import Component
from jaxhllm.factors.terms import Term
from jaxhllm.losses.exact import count_completions, list_completions
from jaxhllm.model.coding import Coding
from jaxhllm.statistics.choices import (
    affordable,
    choices,
    fitted_counts,
    gram,
    information,
)
from jaxhllm.statistics.design_effects import variance_of_total
from jaxhllm.statistics.design_matrix import Features, features
from jaxhllm.statistics.sample import Sample, all_states, energies

type Codes = Int[np.ndarray, "variables rows"]
type Matrix = Float[np.ndarray, "parameters parameters"]

_MAX_COMPLETIONS = 2**23
# Where the completions cannot be listed, each incomplete observation is completed by this many draws.
_DRAWS, _MAX_DRAWN_CELLS = 8, 2**26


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


def derivatives(
    sample: Sample,
    coding: Coding,
    tables: Mapping[Term, Component],
    draw: Callable[[Codes], Codes] | None = None,
) -> Derivatives | None:
    """In the parameters of `coding`, at the model that has these tables. None if that is too large a job.

    An incomplete row's score is the mean over its completions, and the information that is lost is their
    covariance with the sufficient statistics (Louis, 1982). `draw` fills in gaps where they cannot be listed.
    """
    if sample.complete:
        return _of_complete_rows(sample, coding, tables)
    completions = _listed(sample, tables) or (draw and _drawn(sample, draw))
    if completions is None:
        return None
    codes, posterior = completions
    completed = replace(sample, codes=codes, counts=sample.counts @ posterior)
    found = _of_complete_rows(completed, coding, tables)
    if found is None:
        return None
    scores = posterior @ found.features
    if sample.loss == "exact":
        lost = gram(found.features, completed.counts) - gram(scores, sample.counts)
    else:
        statistics = _sufficient_statistics(coding, codes)
        lost = _cross(found.features, completed.counts, statistics) - _cross(
            scores, sample.counts, posterior @ statistics
        )
    return replace(found, features=scores, observed=found.information - lost)


def _of_complete_rows(sample: Sample, coding: Coding, tables: Mapping[Term, Component]) -> Derivatives | None:
    from scipy.sparse import eye_array, hstack

    if not affordable(sample, coding):
        return None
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


def _listed(sample: Sample, tables: Mapping[Term, Component]) -> tuple[Codes, Features] | None:
    """The states that the rows may stand for, and the probability of each given each row."""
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
    return states[:, used], csr_array((shares / np.bincount(row, shares)[row], (row, place)), shape)


def _drawn(sample: Sample, draw: Callable[[Codes], Codes]) -> tuple[Codes, Features] | None:
    from scipy.sparse import csr_array

    observations = sample.observations
    numbers = np.bincount(observations.row, observations.number, observations.rows).astype(np.int64)
    copies = np.where(sample.codes.min(axis=0) == MISSING, _DRAWS * numbers, 1)
    if copies.sum() * len(sample.codes) > _MAX_DRAWN_CELLS:
        return None
    row = ragged(copies)[0]
    return draw(sample.codes[:, row]), csr_array((1 / copies[row], (row, np.arange(len(row)))))


def _sufficient_statistics(coding: Coding, codes: Codes) -> Features:
    return features(coding, list(coding.numbers), list(codes[:, None]), (1, codes.shape[1]))


def _cross(left: Features, weights: Float[np.ndarray, " rows"], right: Features) -> Matrix:
    return (left.T @ right.multiply(weights[:, None]).tocsr()).toarray()
