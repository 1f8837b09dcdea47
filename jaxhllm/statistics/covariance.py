"""The sampling covariance of unpenalised estimates."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.losses.completions import count_completions, list_completions
from jaxhllm.model.effects import Coding
from jaxhllm.model.report import Covariance
from jaxhllm.statistics.choices import Choices, determined, gram, information
from jaxhllm.statistics.existence import Face
from jaxhllm.statistics.sample import Sample

_MAX_COMPLETIONS = 2**23
# With incomplete rows, a direction is undetermined if less than this share of its information is left.
_LEAST_SHARE = 1e-4


def of_complete_rows(
    face: Face, coding: Coding, parameters: Float[np.ndarray, " parameters"], loss: str
) -> Covariance:
    """The inverse of Fisher's information or, for the pseudo-likelihood, the sandwich."""
    fitted, free = [block.fitted(parameters) for block in face.blocks], np.ix_(face.free, face.free)
    inverse = np.linalg.inv(information(face.blocks, fitted, coding.count)[free])
    if loss == "pseudo" and face.blocks:
        inverse = inverse @ _scatter_of_scores(face.blocks, fitted, coding.count)[free] @ inverse
    covariance = np.zeros((coding.count, coding.count))
    covariance[free] = inverse
    return coding.pack(covariance, face.undetermined)


def of_incomplete_rows(
    sample: Sample, states: Choices, coding: Coding, shares: Float[np.ndarray, " states"]
) -> tuple[Covariance, int] | None:
    """The inverse of the observed information, and its rank. None if the rows have too many completions.

    The observed information is that of complete rows, less the scatter among each row's completions.
    """
    from scipy.linalg import eigh
    from scipy.sparse import csr_array

    if count_completions(sample.codes, sample.variables.sizes) > _MAX_COMPLETIONS:
        return None
    completions = list_completions(sample.codes, sample.variables.sizes, ())
    row, state = np.asarray(completions.row), np.asarray(completions.state)
    shares = shares * states.allowed[0]
    totals = np.bincount(row, shares[state], len(sample.counts))
    posterior = csr_array(
        (shares[state] / np.maximum(totals[row], 1e-300), (row, state)), (len(totals), len(shares))
    )
    lost = gram(states.features, sample.counts @ posterior) - gram(posterior @ states.features, sample.counts)
    complete = information([states], [sample.counts.sum() * shares[None]], coding.count)

    free, undetermined = determined([states], coding.count)
    block = np.ix_(free, free)
    kept_shares, directions = eigh((complete - lost)[block], complete[block])
    directions, known = _spread(directions, free, coding.count), kept_shares > _LEAST_SHARE
    covariance = directions[:, known] / kept_shares[known] @ directions[:, known].T
    return coding.pack(covariance, np.hstack([undetermined, directions[:, ~known]])), int(known.sum())


def _scatter_of_scores(
    blocks: Sequence[Choices], fitted: Sequence[np.ndarray], count: int
) -> Float[np.ndarray, "parameters parameters"]:
    """The sum over observations of the outer product of each one's gradient, all conditionals together."""
    from scipy.sparse import eye_array, hstack

    counts = blocks[0].counts.sum(axis=1)
    scores = hstack(
        [b.sums((b.counts - own) / counts[:, None]) for b, own in zip(blocks, fitted, strict=True)], "csr"
    )
    places = eye_array(count, format="csr")[np.concatenate([block.parameters for block in blocks])]  # pyright: ignore[reportIndexIssue]
    return gram(scores @ places, counts)


def _spread(rows: np.ndarray, places: Int[np.ndarray, " rank"], count: int) -> np.ndarray:
    matrix = np.zeros((count, rows.shape[1]))
    matrix[places] = rows
    return matrix
