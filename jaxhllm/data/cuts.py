"""Where a numeric column is cut into bins."""

from bisect import bisect_right
from itertools import pairwise
from statistics import NormalDist

import numpy as np
from jaxtyping import Bool, Float, Int

# From each number of observations on, there are this many bins. Tables of similar size get the same number,
# and so share compiled programs.
_BINS = {0: 4, 60: 8, 220: 12, 450: 16, 1200: 24, 2800: 32, 18_000: 48}
# For a learner that gives every cell of a table its own weight.
_FEW_BINS = {0: 3, 300: 4, 2000: 5, 10_000: 6, 50_000: 8}
# Cuts lie at equal steps of probability under a normal this much wider than the column's normal scores.
# Wide end bins would leave false edges and poor means.
_SPREAD = 1.4
# A table, since importing SciPy's normal distribution takes longer than reading most data.
_NORMAL_SHARES = np.array(
    [[NormalDist(0, sd).cdf(z) for z in np.linspace(-7, 7, 281)] for sd in (1, _SPREAD)]
)
FEWEST_IN_BIN = 3
# A value with this share of the weight, and this many observations, always has a bin to itself.
_SPIKE_SHARE, _FEWEST_IN_SPIKE = 0.05, 8


def number_of_bins(observations: float, *, few: bool = False) -> int:
    """How many bins a column with this many observations gets.

    >>> [number_of_bins(observations) for observations in (100, 500, 3000, 20_000)]
    [8, 16, 32, 48]
    """
    steps = _FEW_BINS if few else _BINS
    return list(steps.values())[bisect_right(list(steps), observations) - 1]


def bin_starts(
    weights: Float[np.ndarray, " values"],
    observations: Float[np.ndarray, " values"],
    infinite: Bool[np.ndarray, " values"],
    bins: int,
    *,
    fine_tails: bool = True,
) -> Int[np.ndarray, " bins"]:
    """The first of the sorted distinct values in each bin. There are fewer bins only if the values are too few.

    >>> counts = np.array([60.0] + [1] * 40)
    >>> bin_starts(counts, counts, counts < 0, 4, fine_tails=False).tolist()
    [0, 1, 14, 27]
    """
    # Rounding lets weights on any scale give the same cuts.
    cumulative = (np.append(0, weights.cumsum()) / weights.sum()).round(12).clip(0, 1)
    shares, seen = np.diff(cumulative), np.append(0, observations.cumsum())
    if fine_tails:
        cumulative = np.interp(cumulative, _NORMAL_SHARES[0], _NORMAL_SHARES[1])
    large = shares >= _SPIKE_SHARE if fine_tails else False
    spikes = np.flatnonzero((large | (np.diff(cumulative) >= 1 / bins)) & (observations >= _FEWEST_IN_SPIKE))
    spikes = spikes[np.argsort(-shares[spikes], kind="stable")[: (bins - 1) // 2]]
    alone = np.append(spikes, np.flatnonzero(infinite))
    borders = np.unique(np.hstack([0, alone, alone + 1, len(weights)]))

    masses, allotted = np.diff(cumulative[borders]), np.ones(len(borders) - 1, int)
    most = np.minimum(np.diff(borders), np.diff(seen[borders]) // FEWEST_IN_BIN)
    while allotted.sum() < bins and (allotted < most).any():
        allotted[np.where(allotted < most, masses / (allotted + 0.5), -1).argmax()] += 1
    starts = []
    for (first, end), count in zip(pairwise(borders), allotted, strict=True):
        inside = cumulative[first + 1 : end + 1] - cumulative[first]
        starts.append(first)
        for gap in even_gaps(inside, count):
            start = max(first + gap + 1, np.searchsorted(seen, seen[starts[-1]] + FEWEST_IN_BIN))
            if start < end and seen[end] - seen[start] >= FEWEST_IN_BIN:
                starts.append(start)
    return np.array(starts)


def even_gaps(cumulative: Float[np.ndarray, " values"], bins: int) -> list[int]:
    """After which distinct values to cut. Each cut shares out what is left, so that ties waste no bins."""
    gaps, start, below = [], 0, 0.0
    for left in range(bins, 1, -1):
        if start < len(cumulative) - 1:
            target = below + (cumulative[-1] - below) / left
            # Each later bin needs a value of its own.
            end = max(len(cumulative) - left + 1, start + 1)
            near = min(max(int(np.searchsorted(cumulative, target)) - 1, start), end - 1)
            gaps.append(near + int(np.abs(cumulative[near : min(near + 2, end)] - target).argmin()))
            start, below = gaps[-1] + 1, cumulative[gaps[-1]]
    return gaps
