"""The sampling covariance of unpenalised estimates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxhllm.factors.components import Component
from jaxhllm.factors.terms import Term
from jaxhllm.model.coding import Coding
from jaxhllm.model.report import Covariance
from jaxhllm.statistics.choices import Choices, determined, information, split_rank
from jaxhllm.statistics.design_effects import variance_df
from jaxhllm.statistics.existence import Face, open_directions
from jaxhllm.statistics.sample import Sample
from jaxhllm.statistics.scores import Derivatives, Matrix, derivatives

# With incomplete rows, a direction is undetermined if less than this share of its information is left.
_LEAST_SHARE = 1e-4


@dataclass(frozen=True, eq=False)
class Uncertainty:
    covariance: Matrix
    undetermined: Float[np.ndarray, "parameters directions"]
    design_effect: float = 1.0
    """The mean factor by which the variances exceed the inverse of the information."""
    df: float | None = None

    def packed(self, coding: Coding) -> Covariance:
        return coding.pack(self.covariance, self.undetermined, self.df)


def of_complete_rows(
    sample: Sample, face: Face, coding: Coding, parameters: Float[np.ndarray, " parameters"]
) -> Uncertainty:
    """The inverse of Fisher's information or, for a survey or the pseudo-likelihood, the sandwich."""
    fitted, free = [block.fitted(parameters) for block in face.blocks], np.ix_(face.free, face.free)
    inverse = np.zeros((coding.count, coding.count))
    inverse[free] = np.linalg.inv(information(face.blocks, fitted, coding.count)[free])
    if not (len(face.free) and (sample.survey or sample.loss == "pseudo")):
        return Uncertainty(inverse, face.undetermined)
    found = derivatives(sample, coding, coding.tables(face.limit(parameters)))
    assert found is not None, "a model that Newton's method fitted is small enough"
    return _sandwich(sample, found, inverse, face.undetermined)


def of_incomplete_rows(
    sample: Sample, states: Choices, coding: Coding, tables: Mapping[Term, Component]
) -> Uncertainty | None:
    """From the observed information. None if the parameters are too many."""
    from scipy.linalg import eigh

    found = derivatives(sample, coding, tables)
    if found is None:
        return None
    free, undetermined = determined([states], coding.count)
    kept_shares, vectors = eigh(found.observed[np.ix_(free, free)], found.information[np.ix_(free, free)])
    directions, known = np.zeros((coding.count, len(free))), kept_shares > _LEAST_SHARE
    directions[free] = vectors
    inverse = directions[:, known] / kept_shares[known] @ directions[:, known].T
    undetermined = np.hstack([undetermined, directions[:, ~known]])
    return (
        _sandwich(sample, found, inverse, undetermined)
        if sample.survey
        else Uncertainty(inverse, undetermined)
    )


def of_large_fit(
    sample: Sample, coding: Coding, tables: Mapping[Term, Component], left_open: Sequence[np.ndarray]
) -> tuple[Uncertainty, Float[np.ndarray, " parameters"]] | None:
    """For a fit whose face was not found. Undetermined are the directions `left_open`, and empty cells of terms.

    It also gives the Newton step to the root of the scores, which is the estimate that has this covariance.
    """
    from scipy.linalg import orth, qr

    found = derivatives(sample, coding, tables)
    if found is None:
        return None
    undetermined = np.hstack([split_rank(found.information)[1], open_directions(sample, coding), *left_open])
    free = np.arange(coding.count)
    if undetermined.size:
        # One parameter is held fixed for each direction.
        undetermined = orth(undetermined)
        pivots = qr(undetermined.T, mode="r", pivoting=True)[-1]
        free = np.setdiff1d(free, pivots[: undetermined.shape[1]])
    inverse = np.zeros((coding.count, coding.count))
    inverse[np.ix_(free, free)] = np.linalg.inv(found.observed[np.ix_(free, free)])
    step = inverse @ (found.features.T @ sample.counts - sample.counts.sum() * found.centre)
    if sample.survey or sample.loss == "pseudo":
        return _sandwich(sample, found, inverse, undetermined), step
    return Uncertainty(inverse, undetermined), step


def _sandwich(sample: Sample, found: Derivatives, inverse: Matrix, undetermined: np.ndarray) -> Uncertainty:
    ratio = inverse @ found.variance(sample)
    rank = len(inverse) - undetermined.shape[1]
    return Uncertainty(
        ratio @ inverse.T,
        undetermined,
        float(np.trace(ratio)) / max(rank, 1),
        None if sample.survey is None else variance_df(sample.survey),
    )
