"""A term's size as an odds ratio with its interval, and as a sentence."""

from collections.abc import Sequence
from functools import reduce
from math import inf, log, nan, sqrt
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxhllm.data.variables import Variables, plain
from jaxhllm.factors.components import Shares
from jaxhllm.findings.selection import HalfSpace, interval
from jaxhllm.statistics.column_functions import has_scores
from jaxhllm.statistics.distributions import NullDistribution
from jaxhllm.statistics.term_tests import TermTest

# The odds ratio is chosen from about this many at most.
_MOST_CONTRASTS = 256
# Up to this many numbers as labels are compared as any labels are, and more by their quartiles.
_FEW_NUMBERS = 3
# The quartiles give way to other quantiles whose statistic is this many times theirs.
_CLEARER, _QUANTILES = 4, (0.25, 0.75, 0.05, 0.95, 0.4, 0.6)
# A log odds ratio with a larger standard error than this rests on an empty cell.
_LARGEST_ERROR = 20.0
# An odds ratio further from one than this factor, whose interval spans as much, rests on a few rows or on none.
_EXTREME = 100.0

# A level and the one that it is compared with.
type Pair = tuple[int, int]


class _Contrast(NamedTuple):
    """A log odds ratio, which was the clearest `among` so many."""

    pairs: list[Pair]
    contrast: Float[np.ndarray, " df"]
    estimate: float
    variance: float
    among: int

    @property
    def statistic(self) -> float:
        return self.estimate**2 / self.variance


def size_of(
    test: TermTest,
    variables: Variables,
    shares: Shares,
    *,
    confidence: float,
    design: NullDistribution,
    region: HalfSpace | None = None,
    candidates: int = 1,
    last: int | None = None,
    trend: bool = False,
) -> dict[str, Any]:
    """The clearest of the term's odds ratios. Its interval allows for that choice, and for the term's selection.

    `design` is the null distribution of one degree of freedom. The term was selected from so many `candidates`,
    within `region` if that is known. The sentence compares the levels of the column `last`.
    With `trend`, the odds ratio is that of the term's trend, which all levels help to estimate.
    """
    found = _clearest(test, variables, shares, trend=trend, spread=False)
    if not trend:
        # The quartiles miss an effect that lies in the middle of an order, or at one end.
        other = _clearest(test, variables, shares, trend=False, spread=True)
        if other.statistic > max(_CLEARER * found.statistic, design.quantile((1 - confidence) / other.among)):
            found = other
    risk, estimate, variance = (1 - confidence) / found.among, found.estimate, found.variance
    if region is None:
        ends = sqrt(variance * design.quantile(risk / candidates)) * np.array([-1, 1])
    else:
        error = sqrt(variance * design.quantile(risk) / NullDistribution.chi_squared(1).quantile(risk))
        room = region.room(found.contrast, variance) / error
        ends = error * np.array(interval(room, risk, candidates))
    with np.errstate(over="ignore"):
        ratio, lower, upper = np.exp(estimate + np.append(0, ends)).tolist()
    if not variance < _LARGEST_ERROR**2:
        ratio, lower, upper = nan, nan, nan
    elif abs(estimate) > log(_EXTREME) and np.ptp(ends) > log(_EXTREME):
        ratio = nan
        lower, upper = (lower, inf) if lower > 1 else (0.0, upper) if upper < 1 else (nan, nan)

    columns = sorted(zip(test.term, found.pairs, strict=True), key=lambda item: item[0] == last)
    compared = [_described(variables, column, pair) for column, pair in columns]
    return {
        "odds_ratio": ratio,
        "odds_ratio_lower": lower,
        "odds_ratio_upper": upper,
        "contrast": ", ".join(f"{level} vs {reference}" for _, level, reference in compared),
        "sentence": _sentence(compared, ratio, lower, upper),
    }


def _clearest(
    test: TermTest, variables: Variables, shares: Shares, *, trend: bool, spread: bool
) -> _Contrast:
    most = max(int(_MOST_CONTRASTS ** (1 / len(test.term))), 1)
    pairs = [_pairs(variables, column, shares[column], spread=spread)[:most] for column in test.term]
    differences = [
        np.array([functions[level] - functions[reference] for level, reference in own])
        for functions, own in zip(test.functions, pairs, strict=True)
    ]
    contrasts = reduce(np.kron, differences)
    contrasts = contrasts @ test.to_trend if trend else contrasts
    estimates = contrasts @ test.estimate
    variances = np.sum(contrasts.T * np.linalg.solve(test.precision, contrasts.T), axis=0).clip(1e-300)
    best = int(np.argmax(estimates**2 / variances))
    places = np.unravel_index(best, list(map(len, pairs)))
    chosen = [own[place] for own, place in zip(pairs, places, strict=True)]
    return _Contrast(chosen, contrasts[best], estimates[best], variances[best], len(contrasts))


def _pairs(
    variables: Variables, column: int, shares: Float[np.ndarray, " levels"], *, spread: bool
) -> list[Pair]:
    """The second of two levels against the first, each label against the commonest, or the quartiles of an order.

    With `spread`, an order has levels from all along it against the median.
    """
    levels, seen = variables.levels[column], np.flatnonzero(shares).tolist()
    if len(seen) == 2:
        return [(seen[1], seen[0])]
    line = [code for code in seen if levels[code] is not None]
    if variables.kind(column) == "nominal":
        if not has_scores(variables, column) or len(seen) <= _FEW_NUMBERS:
            commonest, *others = sorted(seen, key=lambda code: -shares[code])
            return [(level, commonest) for level in others]
        line.sort(key=lambda code: levels[code])  # pyright: ignore
    places = np.cumsum(shares[line] / shares[line].sum()).searchsorted([0.5, *_QUANTILES]).tolist()
    median, low, high, *_ = places
    if spread:
        apart = [code for code in seen if code not in line]
        others = dict.fromkeys([*apart, *(line[place] for place in places if place != median)])
        if others:
            return [(level, line[median]) for level in others]
    if low == high:
        low, high = max(low - 1, 0), min(high + 1, len(line) - 1)
    return [(line[high], line[low])]


def _described(variables: Variables, column: int, pair: Pair) -> tuple[str, str, str]:
    """The column's name and the two levels. A bin is given by its typical value."""
    name = variables.names[column]
    labels = [variables.levels[column][code] for code in pair]
    if name in variables.bins:
        values = map(plain, variables.labels(column, np.array(pair)))
        labels = [None if label is None else value for label, value in zip(labels, values, strict=True)]
    level, reference = (
        "missing" if label is None else f"{label:.6g}" if isinstance(label, float) else _printable(label)
        for label in labels
    )
    return _printable(name), level, reference


def _printable(label: object) -> str:
    text = str(label)
    return text if text.isprintable() and text.strip() else repr(text)


def _sentence(compared: Sequence[tuple[str, str, str]], ratio: float, lower: float, upper: float) -> str:
    *firsts, (name, level, reference) = compared
    if len(firsts) == 1:
        subject = "The odds of {} {} against {} are".format(*firsts[0])
    else:
        listed = [f"{column} ({one} against {other})" for column, one, other in firsts]
        measure = "odds ratio" if len(firsts) == 2 else "ratio of odds ratios"
        subject = f"The {measure} of {', '.join(listed[:-1])} and {listed[-1]} is"
    if np.isnan(lower):
        return f"{subject} not comparable between {name} {level} and {reference}, since a cell is empty or nearly so."
    comparison, ends = (
        f"times as high with {name} {level} as with {reference}",
        interval_text(ratio, lower, upper),
    )
    if np.isnan(ratio):
        return f"{subject} {ends} {comparison}; too few rows overlap to say more."
    return f"{subject} {rounded(ratio)} {comparison} ({ends})."


def interval_text(ratio: float, lower: float, upper: float) -> str:
    """Both ends, or the one bound that stands for a ratio which the rows leave open.

    >>> interval_text(2.94, 1.052, 8.2), interval_text(nan, 168.2, inf)
    ('1.05 to 8.2', 'at least 168')
    """
    if not np.isnan(ratio):
        return f"{rounded(lower)} to {rounded(upper)}"
    return "" if np.isnan(lower) else f"at least {rounded(lower)}" if lower else f"at most {rounded(upper)}"


def rounded(ratio: float) -> str:
    """With two digits, or three near one, where the difference from one is what matters.

    >>> rounded(2.94), rounded(1.052), rounded(1234.0)
    ('2.9', '1.05', '1,234')
    """
    if 100 <= ratio < 1e6:
        return f"{ratio:,.0f}"
    return (
        f"{ratio:.2f}" if 0.1 <= ratio < 2 else "infinity" if ratio == inf else f"{float(f'{ratio:.2g}'):g}"
    )
