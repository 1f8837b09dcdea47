"""Bases that are fitted to a column: centred and scaled under its own frequencies, and smooth if it is ordered.

A column's features have a total variance of one, or less if nearly all its rows have one level. So under independence
a term's gradient has an expected norm that does not grow with its size, and one lam means the same for all terms.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

from jaxhllm.data.ordering import Order

# A polynomial's variance falls with this power of its degree, so that a wiggle costs more than a slope.
_SMOOTHNESS = 2.5
# No column's indicators are scaled up more than a fair coin's are. Otherwise the products of rare levels would be
# huge, and terms of high order would enter to fit single rows.
_LEAST_VARIANCE = 0.5


@dataclass(frozen=True, eq=False)
class Standardized:
    """Uncorrelated features with a mean of zero. An ordered column has fewer of them than its levels need."""

    matrix: Float[np.ndarray, "1 levels 1+width"]
    """The value of the constant, and then of each feature, at each level."""

    @classmethod
    def nominal(cls, frequencies: Float[np.ndarray, " levels"]) -> Self:
        """Every level's effect is penalised alike, so a rare level's is shrunk most.

        >>> abs(Standardized.nominal(np.array([0.2, 0.8])).matrix[0, :, 1]).round(2).tolist()
        [1.6, 0.4]
        """
        return cls._of(_contrasts(frequencies))

    @classmethod
    def ordered(cls, order: Order, frequencies: Float[np.ndarray, " levels"], degree: int) -> Self:
        """Polynomials in the levels' scores, and for each level apart a feature that counts as much as the slope."""
        smooth = order.polynomials(frequencies, degree)
        smooth /= np.arange(1, smooth.shape[1] + 1) ** (_SMOOTHNESS / 2)
        # Each level apart is a group of its own, and all others form one more.
        _, groups = np.unique(np.cumsum(order.apart) * order.apart, return_inverse=True)
        features = np.hstack([smooth, _contrasts(np.bincount(groups, frequencies))[groups]])
        return cls._of(features / np.sqrt(max(np.sum(frequencies @ features**2), 1)))

    @classmethod
    def _of(cls, features: Float[np.ndarray, "levels width"]) -> Self:
        return cls(np.column_stack([np.ones(len(features)), features])[None])


def _contrasts(frequencies: Float[np.ndarray, " levels"]) -> Float[np.ndarray, "levels levels-1"]:
    """The principal components of the levels' indicators, largest first, scaled to a total variance of up to one."""
    variances, axes = np.linalg.eigh(np.diag(frequencies) - np.outer(frequencies, frequencies))
    return (axes[:, :0:-1] - frequencies @ axes[:, :0:-1]) / np.sqrt(max(variances.sum(), _LEAST_VARIANCE))
