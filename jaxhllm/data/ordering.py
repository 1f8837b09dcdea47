"""What the order of a column's levels is worth: their scores, and the degree that its dependence on others needs."""

from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from jaxhllm.data.variables import Variables

# A value is a spike if it holds this share of the column, and this many times as much as either neighbour.
_SPIKE_SHARE, _SPIKE_RATIO = 0.05, 3
# Products of high powers would be huge in corners that have no rows, and put the model's mass there. So the powers
# of a numeric column are those of tanh of this times its scores.
_LEVELLING = 0.6
# Dependence on a column is looked for in its polynomials up to this degree, or in this many of its commonest levels.
_PROBED_DEGREE, _PROBED_LEVELS = 2, 8


def smoothed_frequencies(counts: Float[np.ndarray, " levels"]) -> Float[np.ndarray, " levels"]:
    """Each level's share, where a level with no rows counts for half as much as the rarest that has some."""
    counts = np.where(counts > 0, counts, np.min(counts, where=counts > 0, initial=np.inf) / 2)
    return counts / counts.sum()


def find_spikes(shares: Float[np.ndarray, " levels"]) -> Bool[np.ndarray, " levels"]:
    """The levels of an ordered column that tower over their neighbours."""
    padded = np.pad(shares, 1)
    return shares >= np.maximum(_SPIKE_SHARE, _SPIKE_RATIO * np.maximum(padded[:-2], padded[2:]))


class Order(NamedTuple):
    """Where the levels of an ordered column lie on a line."""

    scores: Float[np.ndarray, " levels"]
    """Equally spaced for an ordinal column. For a numeric one, the normal score of each bin's middle quantile."""
    apart: Bool[np.ndarray, " levels"]
    """The levels that need not behave like their neighbours: a spike, and the level for gaps."""
    bounded: bool = False
    """Whether degrees above the first are taken in scores that level off in the tails."""

    @classmethod
    def of(cls, variables: Variables, column: int, frequencies: Float[np.ndarray, " levels"]) -> Self:
        apart = np.array([level is None for level in variables.levels[column]])
        if variables.kind(column) == "ordinal":
            return cls(np.arange(len(apart), dtype=float), apart)
        shares = frequencies * ~apart / frequencies[~apart].sum()
        middles = np.where(apart, 0.5, np.cumsum(shares) - shares / 2)
        is_point = variables.bins[variables.names[column]].is_point
        apart[: len(is_point)] = find_spikes(shares)[: len(is_point)] & is_point
        return cls(np.array([NormalDist().inv_cdf(middle) for middle in middles]), apart, bounded=True)

    def polynomials(
        self, frequencies: Float[np.ndarray, " levels"], degree: int
    ) -> Float[np.ndarray, "levels degrees"]:
        """Orthonormal polynomials of degree one and up, as far as the levels allow. They are zero at levels apart.

        >>> Order(np.arange(3.0), np.zeros(3, bool)).polynomials(np.ones(3) / 3, 1).round(2).tolist()
        [[-1.22], [0.0], [1.22]]
        """
        if self.apart.all():
            return np.zeros((len(self.apart), 0))
        bent = np.tanh(_LEVELLING * self.scores) if self.bounded else self.scores
        found = powers = ~self.apart[:, None] / np.sqrt(frequencies[~self.apart].sum())
        for power in range(min(degree, np.count_nonzero(~self.apart) - 1)):
            powers = _extended(powers, bent * powers[:, -1], frequencies)
            found = _extended(found, powers[:, -1] if power else self.scores * ~self.apart, frequencies)
        return found[:, 1:]


def _extended(
    basis: Float[np.ndarray, "levels width"], function: Float[np.ndarray, " levels"], frequencies: np.ndarray
) -> Float[np.ndarray, "levels width+1"]:
    """An orthonormal basis with one more function. One pass of Gram and Schmidt would leave rounding errors."""
    for _ in range(2):
        function = function - basis @ ((frequencies * function) @ basis)
    return np.column_stack([basis, function / np.sqrt(frequencies @ function**2)])


def probes(
    variables: Variables, column: int, frequencies: Float[np.ndarray, " levels"]
) -> Float[np.ndarray, "levels probes"]:
    """A few functions of a column, with mean zero and variance one, in which most dependence on it shows."""
    if variables.kind(column) != "nominal":
        return Order.of(variables, column, frequencies).polynomials(frequencies, _PROBED_DEGREE)
    common = np.argsort(-frequencies, kind="stable")[: min(len(frequencies) - 1, _PROBED_LEVELS)]
    shares = frequencies[common]
    return ((np.arange(len(frequencies))[:, None] == common) - shares) / np.sqrt(shares * (1 - shares))
