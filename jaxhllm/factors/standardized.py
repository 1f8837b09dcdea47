"""Bases that are fitted to a column: centred and scaled under its own frequencies, and smooth if it is ordered.

A column's features have a total variance of one. So a term's gradient under noise has the same expected norm
whatever its size, and a large term needs more evidence than a small one to stand out from that.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxhllm.data.ordering import Order

ALPHA, BETA, DECAY = 0.5, 1.0, 2.0


@dataclass(frozen=True, eq=False)
class Standardized:
    """Uncorrelated features with a mean of zero. An ordered column has fewer of them than its levels need."""

    matrix: Float[np.ndarray, "1 levels 1+width"]
    """The value of the constant, and then of each feature, at each level."""

    @classmethod
    def nominal(cls, frequencies: Float[np.ndarray, " levels"]) -> Standardized:
        features = _contrasts(frequencies)
        return cls._scaled(
            features * (features.shape[1]) ** 0, frequencies, features.shape[1] ** ((1 - BETA) / 2)
        )

    @classmethod
    def ordered(cls, order: Order, frequencies: Float[np.ndarray, " levels"], degree: int) -> Standardized:
        """Polynomials in the levels' scores, of which the higher cost more, and a feature for each level apart."""
        smooth = order.polynomials(frequencies, degree)
        smooth /= np.arange(1, smooth.shape[1] + 1) ** (DECAY / 2)
        groups = np.cumsum(order.apart) * order.apart
        apart = _contrasts(np.bincount(groups, frequencies))[groups]
        apart /= np.sqrt(frequencies @ apart**2)
        features = np.hstack([smooth, apart])
        return cls._scaled(features, frequencies, np.sum(frequencies @ features**2) ** ((1 - BETA) / 2))

    @classmethod
    def _scaled(cls, features: np.ndarray, frequencies: np.ndarray, more: float) -> Standardized:
        features = features / np.sqrt(np.sum(frequencies @ features**2)) * more
        return cls(np.column_stack([np.ones(len(features)), features])[None])


def _contrasts(frequencies: Float[np.ndarray, " levels"]) -> Float[np.ndarray, "levels levels-1"]:
    """The principal components of the levels' indicators."""
    indicators = (np.eye(len(frequencies)) - frequencies) * frequencies ** (-ALPHA / 2)
    _, axes = np.linalg.eigh(indicators.T @ (frequencies[:, None] * indicators))
    return indicators @ axes[:, :0:-1]
