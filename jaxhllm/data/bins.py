"""The ordered bins of a numeric column: which bin a value is in, and which values a bin stands for."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Real

from jaxhllm.data.scales import Numbers, Scale

# A value is common from this many observations on. A column keeps at most this many, the most frequent.
_FEWEST_IN_COMMON, _MOST_COMMON = 3, 1024


@dataclass(frozen=True, eq=False)
class Bins:
    """A summary of the values that were seen in each bin, as numbers on the column's `scale`.

    >>> ages = np.array([18, 20, 22, 40, 50])
    >>> bins = Bins.of(Scale("int64"), ages, np.ones(5), starts=np.array([0, 3]))
    >>> bins.levels
    (Interval(18, 22, closed='both'), Interval(40, 50, closed='both'))
    >>> bins.codes([5, 30.5, 32, 99]).tolist(), bins.means.tolist()
    ([0, 0, 1, 1], [20.0, 45.0])
    """

    scale: Scale
    least: Real[np.ndarray, " bins"]
    greatest: Real[np.ndarray, " bins"]
    means: Float[np.ndarray, " bins"]
    """They are finite: the bin of an infinite value has the nearest finite one."""
    steps: Int[np.ndarray, " bins"]
    """The values lie on an even grid with this many steps from least to greatest. Zero if they lie on none."""
    common: Real[np.ndarray, " common"] = field(default_factory=lambda: np.zeros(0))
    """The values that recur, such as round prices, in ascending order. Bins of a single value have none."""
    common_shares: Float[np.ndarray, " common"] = field(default_factory=lambda: np.zeros(0))
    """Each one's share of its bin."""

    @classmethod
    def of(
        cls,
        scale: Scale,
        numbers: Numbers,
        weights: Float[np.ndarray, " values"],
        starts: Int[np.ndarray, " bins"],
        observations: Float[np.ndarray, " values"] | float = 0.0,
    ) -> Self:
        """From the sorted distinct numbers with their total weights, and the place at which each bin starts."""
        lengths = np.diff(starts, append=len(numbers))
        finite = numbers[np.isfinite(numbers)]
        bounded = numbers.clip(*finite[[0, -1]]) if len(finite) else np.zeros(len(numbers))
        above = bounded - np.repeat(bounded[starts], lengths)
        means = bounded[starts] + np.add.reduceat(above * weights, starts) / np.add.reduceat(weights, starts)
        steps = np.zeros(len(starts), np.int64)
        if numbers.dtype.kind == "i" or (
            scale.decimals is not None and above.max() * 10**scale.decimals < 2**52
        ):
            whole = above if scale.decimals is None else (above * 10**scale.decimals).round()
            steps = whole[starts + lengths - 1].astype(np.int64) // np.gcd.reduceat(
                whole.astype(np.int64), starts
            ).clip(min=1)
        repeats = observations * np.repeat(lengths > 1, lengths)
        common = np.flatnonzero(repeats >= _FEWEST_IN_COMMON)
        common = np.sort(common[np.argsort(-repeats[common], kind="stable")[:_MOST_COMMON]])
        shares = weights / np.repeat(np.add.reduceat(weights, starts), lengths)
        ends = numbers[starts], numbers[starts + lengths - 1]
        return cls(scale, *ends, means, steps, numbers[common], shares[common])

    def __len__(self) -> int:
        return len(self.means)

    @property
    def is_point(self) -> Bool[np.ndarray, " bins"]:
        """Whether each bin holds a single value."""
        return self.least == self.greatest

    @property
    def levels(self) -> tuple[Hashable, ...]:
        """The closed interval of each bin, or just the values if every bin holds one."""
        if self.is_point.all():
            return tuple(self.scale.values(self.least))
        ends = (self.scale.comparable(end) for end in (self.least, self.greatest))
        if self.scale.dtype == "float32":
            ends = (end.to_numpy().astype(str).astype(float).tolist() for end in ends)
        return tuple(pd.Interval(low, high, "both") for low, high in zip(*ends, strict=True))

    def codes(self, values: Any) -> Int[np.ndarray, " values"]:
        """The bin of each value. Between two bins it is the nearer, unless only that one is a single value."""
        numbers, point = self.scale.numbers(values), self.is_point
        if np.isnan(numbers).any():
            raise ValueError("NaN is in no bin")
        below = (np.searchsorted(self.least, numbers, side="right") - 1).clip(min=0)
        above = (below + 1).clip(max=len(self) - 1)
        with np.errstate(invalid="ignore"):
            past, short = numbers - self.greatest[below], self.least[above] - numbers
        goes_up = np.where(point[below] == point[above], short < past, point[below])
        return np.where((past > 0) & goes_up, above, below)

    def shares(self, interval: pd.Interval) -> Float[np.ndarray, " bins"]:
        """How much of each bin lies inside the interval, if its values are spread evenly."""
        start, end = self._span(interval)
        return end - start

    def within(self, interval: pd.Interval) -> Bins:
        """The bins, with those that the interval cuts narrowed to what lies inside it."""
        start, end = self._span(interval)
        cut, on_grid = (end > start) & (end - start < 1), self.steps > 0
        first, last = (start * (self.steps + 1)).round(), (end * (self.steps + 1)).round() - 1
        least, greatest, means = self.least.copy(), self.greatest.copy(), self.means.copy()
        for ends, taken, place in ((least, first, start), (greatest, last, end)):
            if ends.dtype.kind == "i":
                ends[cut] = (self.least + taken.astype(np.int64) * (self._widths // self.steps.clip(min=1)))[
                    cut
                ]
            else:
                moved = (
                    self.least + self._widths * np.where(on_grid, taken / self.steps.clip(min=1), place)
                )[cut]
                ends[cut] = moved if self.scale.decimals is None else moved.round(self.scale.decimals)
        means[cut] = least[cut] / 2 + greatest[cut] / 2
        steps = np.where(cut & on_grid, last - first, self.steps).astype(np.int64)
        owners, inside = (
            self._owners,
            (least[self._owners] <= self.common) & (self.common <= greatest[self._owners]),
        )
        # The other values are taken as evenly spread, so a cut bin keeps its part of them.
        totals = np.bincount(owners, self.common_shares * inside, len(self)) + self._other_shares * (
            end - start
        )
        shares = np.where(cut[owners], self.common_shares / totals[owners].clip(1e-300), self.common_shares)
        # So far a cut bin's mean is that of the other values alone.
        means[cut] += np.bincount(owners, shares * inside * (self.common - means[owners]), len(self))[cut]
        return Bins(self.scale, least, greatest, means, steps, self.common[inside], shares[inside])

    def nearest(self, numbers: Float[np.ndarray, " values"]) -> pd.Index:
        """Averages of numbers, rounded as the column's own values are: to whole numbers, decimals or days."""
        if self.least.dtype.kind == "i":
            spacings = np.append(self.least - self.least[0], self._widths // self.steps.clip(min=1))
            step = max(np.gcd.reduce(spacings), 1) if self.scale.is_time else 1
            numbers = self.least[0] + step * ((numbers - self.least[0]) / step).round().astype(np.int64)
        elif self.scale.decimals is not None:
            numbers = numbers.round(self.scale.decimals)
        return self.scale.values(numbers.clip(self.least[0], self.greatest[-1]))

    def values(self, codes: Int[np.ndarray, " rows"], random: np.random.Generator | None = None) -> pd.Index:
        """For each code the value nearest its bin's mean, or with `random` a draw that has this mean.

        A draw is each of the common values as often as it occurred, and otherwise lies anywhere in the bin.
        """
        least, greatest, steps = self.least[codes], self.greatest[codes], self.steps[codes]
        width = self._widths[codes]
        means = self.means if random is None else self._other_means
        place = np.divide(means[codes] - least, width, np.zeros(len(codes)), where=width > 0).clip(0, 1)
        if random is not None:
            # A beta density with one parameter at 1 only rises or falls, as a density does within a narrow bin.
            odds = place.clip(1e-9, None) / (1 - place).clip(1e-9, None)
            place = random.beta(odds.clip(min=1), (1 / odds).clip(min=1))
        taken = (place * steps).round().astype(np.int64) if random is None else random.binomial(steps, place)
        if least.dtype.kind == "i":
            numbers = least + taken * (width // steps.clip(min=1))
        else:
            numbers = least + width * np.where(steps > 0, taken / steps.clip(min=1), place)
            numbers = numbers if self.scale.decimals is None else numbers.round(self.scale.decimals)
        if random is not None and len(self.common):
            below = np.append(0, self.common_shares.cumsum())
            first, end = self._owners.searchsorted(codes), self._owners.searchsorted(codes, "right")
            picked = below.searchsorted(below[first] + random.random(len(codes)), "right") - 1
            numbers[picked < end] = self.common[picked[picked < end]]
        return self.scale.values(numbers.clip(least, greatest))

    @property
    def _owners(self) -> Int[np.ndarray, " common"]:
        """The bin of each common value."""
        return self.least.searchsorted(self.common, "right") - 1

    @property
    def _other_shares(self) -> Float[np.ndarray, " bins"]:
        return (1 - np.bincount(self._owners, self.common_shares, len(self))).clip(0)

    @property
    def _other_means(self) -> Float[np.ndarray, " bins"]:
        """Those of the values that are not common."""
        above = np.bincount(
            self._owners, self.common_shares * (self.common - self.means[self._owners]), len(self)
        )
        return self.means - above / self._other_shares.clip(1e-9)

    @property
    def _widths(self) -> Real[np.ndarray, " bins"]:
        return np.subtract(self.greatest, self.least, np.zeros_like(self.least), where=~self.is_point)

    def _span(self, interval: pd.Interval) -> tuple[Float[np.ndarray, " bins"], Float[np.ndarray, " bins"]]:
        """The share of each bin that lies before the interval, and before its end."""
        ends = (interval.left, interval.right)
        low, high = (end if end in (-np.inf, np.inf) else self.scale.numbers([end])[0] for end in ends)
        return self._share_below(low, not interval.closed_left), self._share_below(
            high, interval.closed_right
        )

    def _share_below(self, number: float, inclusive: bool) -> Float[np.ndarray, " bins"]:
        reached = (np.less_equal if inclusive else np.less)(self.least, number)
        with np.errstate(invalid="ignore", divide="ignore"):
            place = (number - self.least) / self._widths
            taken = (place * self.steps).round(9)
            on_grid = (np.floor(taken) + 1 if inclusive else np.ceil(taken)) / (self.steps + 1)
        return np.where(self.is_point, reached, np.where(self.steps > 0, on_grid, place).clip(0, 1))
