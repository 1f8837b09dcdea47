"""The distribution of a test statistic under its null hypothesis, matched by its mean and variance."""

from dataclasses import dataclass
from math import exp, inf, log
from typing import Self


@dataclass(frozen=True)
class NullDistribution:
    """A chi-squared distribution, scaled to have this mean (Satterthwaite's approximation).

    Where the scale was estimated from a few clusters, it is an F distribution, scaled likewise.

    >>> round(NullDistribution.chi_squared(1).quantile(0.05), 3)
    3.841
    """

    mean: float
    df: float
    denominator_df: float = inf

    @classmethod
    def chi_squared(cls, df: float) -> Self:
        return cls(df, df)

    @classmethod
    def of_moments(cls, mean: float, variance: float) -> Self:
        return cls(mean, 2 * mean**2 / variance)

    def p_value(self, statistic: float) -> float:
        from scipy.special import chdtrc, fdtrc

        ratio = max(statistic, 0.0) / self.mean
        if self.denominator_df == inf:
            return float(chdtrc(self.df, ratio * self.df))
        return float(fdtrc(self.df, self.denominator_df, ratio))

    def p_value_above(self, statistic: float, threshold: float) -> float:
        """The p-value of a statistic that is known to exceed a threshold."""
        if (tail := self.p_value(threshold)) > 1e-200:
            return min(self.p_value(statistic) / tail, 1.0)
        # This far out, the tail falls as the density does.
        fall = (statistic - threshold) * self.df / self.mean / 2 - (self.df / 2 - 1) * log(
            statistic / threshold
        )
        return exp(-max(fall, 0.0))

    def quantile(self, risk: float) -> float:
        """The value that the statistic exceeds with probability `risk`."""
        from scipy.special import betaincinv, chdtri

        if self.denominator_df == inf:
            return float(self.mean * chdtri(self.df, risk) / self.df)
        # SciPy's quantile of F takes 1 - risk, which rounds a very small risk away.
        share = betaincinv(self.denominator_df / 2, self.df / 2, risk)
        return float(self.mean * self.denominator_df / self.df * (1 / share - 1))
