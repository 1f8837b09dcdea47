"""What a term's estimate had to be for the term to be selected, and tests and intervals that are conditional on it.

Near the data, selection confines a term's estimate to a half-space (Lee, Sun, Sun and Taylor, 2016; Taylor and
Tibshirani, 2018). Given the estimate's direction, its test statistic is then a truncated chi-squared variable.
"""

from math import inf, log, sqrt
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxhllm.model.report import Selection
from jaxhllm.statistics.distributions import NullDistribution
from jaxhllm.statistics.term_tests import Evidence, TermTest

# The share of an interval's risk that goes to the simultaneous interval which bounds it.
_SIMULTANEOUS_SHARE = 0.1
_STEPS, _BISECTIONS = 200, 30


class HalfSpace(NamedTuple):
    """The term stays selected while `normal @ precision @ estimate` falls by less than `slack`."""

    normal: Float[np.ndarray, " df"]
    slack: float

    @classmethod
    def of_penalty(
        cls, test: TermTest, evidence: Evidence, tried: Selection | None, lam: float, loss: str
    ) -> Self:
        """Shrinkage takes a fixed length off the estimate, so the penalised weights are what it had to spare."""
        weights = evidence.weights(test.term, test.functions).ravel()
        region = cls(weights, float(weights @ test.precision @ weights))
        if tried is None or tried.method == "validation":
            return region
        least = region.shares(test)[0]
        if not 0 < least < 1:
            return region
        least = _with_lam_chosen(least, test, evidence, tried, lam, loss)
        return cls(weights, (1 - least) * float(weights @ test.precision @ test.estimate))

    @classmethod
    def of_test(cls, test: TermTest, evidence: Evidence, level: float) -> Self:
        """For a term that was kept because the test of all of it, or of its trend, had a p-value below `level`."""
        regions = []
        for trend, statistic, df, factor in test.parts:
            nulls = NullDistribution.chi_squared(df), evidence.null(test, trend=trend)
            critical = max(null.quantile(level / factor) for null in nulls)
            regions.append((sqrt(critical / max(statistic, critical)), trend))
        least, trend = min(regions)
        normal = test.trend if trend else test.estimate
        return cls(normal, (1 - least) * float(normal @ test.precision @ test.estimate))

    def shares(self, test: TermTest) -> tuple[float, float]:
        """The least and the greatest multiple of the estimate with which the term is selected."""
        along = float(self.normal @ test.precision @ test.estimate)
        if along < 0:
            return 0.0, 1 - self.slack / along
        return 1 - self.slack / along if along > self.slack else 0.0, inf

    def p_value(self, test: TermTest, null: NullDistribution) -> float:
        least, greatest = self.shares(test)
        if greatest == inf:
            return null.p_value_above(test.statistic, least**2 * test.statistic)
        beyond = null.p_value(greatest**2 * test.statistic)
        return (null.p_value(test.statistic) - beyond) / (1 - beyond) if beyond < 1 else 1.0

    def room(self, contrast: Float[np.ndarray, " df"], variance: float) -> float:
        """By how much a contrast could fall with the term still selected. It is negative if that bounds a rise."""
        slope = float(self.normal @ contrast) / variance
        return max(self.slack, 1e-12) / slope if slope else inf


def _with_lam_chosen(
    least: float, test: TermTest, evidence: Evidence, tried: Selection, lam: float, loss: str
) -> float:
    """A term's own evidence helps to choose a lam at which it enters, so it needs more than that lam asks.

    The term's part in the score of each lam is known in expectation (Stein). So the scores can be shifted to what
    they would be with a shorter estimate, and lam chosen again.
    """
    df = test.df
    effect, total = evidence.null(test).mean / df, evidence.observations.total
    length = sqrt(test.statistic / effect)
    thresholds = least * length * np.array(tried.lams) / lam
    lengths = length * np.linspace(1, 0, _STEPS, endpoint=False)[:, None]
    if tried.method in ("bic", "ebic"):
        charge = df * log(total)
    else:
        charge = 2 * (df - (df - 1) * thresholds / np.maximum(lengths, 1e-12))
    gains = np.where(lengths > thresholds, lengths**2 - thresholds**2 - charge, 0.0)
    appearances = 1 if loss == "exact" else len(test.term)
    deviances = 2 * total * np.array(tried.scores) / appearances / effect + gains[0] - gains
    lost = lengths[:, 0] <= thresholds[deviances.argmin(axis=1)]
    return 1 - (lost.argmax() - 0.5) / _STEPS if lost.any() else 0.0


def interval(room: float, risk: float, candidates: int) -> tuple[float, float]:
    """The ends of an interval less the estimate, in standard errors, for an estimate with so much room to fall.

    A conditional interval is endless for a term that was barely selected. So it is also kept within an interval that
    holds for all candidates at once, which is the hybrid of Andrews, Kitagawa and McCloskey (2024).
    """
    from scipy.special import ndtr, ndtri

    if room < 0:
        lower, upper = interval(-room, risk, candidates)
        return -upper, -lower
    reach = -ndtri(_SIMULTANEOUS_SHARE * risk / candidates / 2)
    tail = (1 - _SIMULTANEOUS_SHARE) * risk / (1 - _SIMULTANEOUS_SHARE * risk) / 2
    means, step = np.zeros(2), reach / 2
    for _ in range(_BISECTIONS):
        above = (ndtr(means) - ndtr(-reach)) / (ndtr(np.minimum(means + room, reach)) - ndtr(-reach))
        means, step = means + np.where(above < [tail, 1 - tail], step, -step), step / 2
    return float(means[0]), float(max(means[1], 0.0))
