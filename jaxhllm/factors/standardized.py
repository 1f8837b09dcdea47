"""Bases that are fitted to a column: centred and scaled under its own frequencies, and smooth if it is ordered.

A column's features have a total variance of one. So under independence every term's gradient has the same
expected norm, whatever its size and however rare its levels, and one lam means the same for all.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

from jaxhllm.data.ordering import Order

# A polynomial's variance falls with this power of its degree, so that a wiggle costs more than a slope.
_SMOOTHNESS = 2.5


@dataclass(frozen=True, eq=False)
class Standardized:
    """Uncorrelated features with a mean of zero. An ordered column has fewer of them than its levels need."""

    matrix: Float[np.ndarray, "1 levels 1+width"]
    """The value of the constant, and then of each feature, at each level."""

    @classmethod
    def nominal(cls, frequencies: Float[np.ndarray, " levels"]) -> Self:
        """Every level's effect is penalised alike, so a rare level's is shrunk most.

        >>> abs(Standardized.nominal(np.array([0.2, 0.8])).matrix[0, :, 1]).round(2).tolist()
        [2.0, 0.5]
        """
        return cls._scaled(_contrasts(frequencies), frequencies)

    @classmethod
    def ordered(cls, order: Order, frequencies: Float[np.ndarray, " levels"], degree: int) -> Self:
        """Polynomials in the levels' scores, and for each level apart a feature that counts as much as the slope."""
        smooth = order.polynomials(frequencies, degree)
        smooth /= np.arange(1, smooth.shape[1] + 1) ** (_SMOOTHNESS / 2)
        _, groups = np.unique(np.cumsum(order.apart) * order.apart, return_inverse=True)
        apart = _contrasts(np.bincount(groups, frequencies))[groups]
        return cls._scaled(np.hstack([smooth, apart / np.sqrt(frequencies @ apart**2)]), frequencies)

    @classmethod
    def _scaled(
        cls, features: Float[np.ndarray, "levels width"], frequencies: Float[np.ndarray, " levels"]
    ) -> Self:
        features = features / np.sqrt(np.sum(frequencies @ features**2))
        return cls(np.column_stack([np.ones(len(features)), features])[None])


def _contrasts(frequencies: Float[np.ndarray, " levels"]) -> Float[np.ndarray, "levels levels-1"]:
    """The principal components of the levels' indicators, largest first."""
    _, axes = np.linalg.eigh(np.diag(frequencies) - np.outer(frequencies, frequencies))
    return axes[:, :0:-1] - frequencies @ axes[:, :0:-1]
