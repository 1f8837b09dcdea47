"""Each column's kind and levels, or why it is left out. docs/reference/tables.md states the rules."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxhllm.data.bins import Bins
from jaxhllm.data.codes import may_be_codes, skips_numbers
from jaxhllm.data.cuts import FEWEST_IN_BIN, bin_starts, number_of_bins
from jaxhllm.data.identifiers import are_serial_numbers, is_id_name, is_row_names
from jaxhllm.data.label_order import plain_order
from jaxhllm.data.scales import Numbers, Scale, is_date_text
from jaxhllm.data.spelling import Lookup
from jaxhllm.data.variables import (
    FEWEST_IDENTIFIERS,
    MANY_LEVELS,
    MAX_LEVELS,
    MAX_NOMINAL_NUMBERS,
    MOST_UNDECLARED_LEVELS,
    Kind,
    RareLabels,
    listed,
    plain,
    sorted_labels,
)

# Among many levels, one is rare with fewer observations than this, or a smaller share.
_RARE_COUNT, _RARE_SHARE = 5, 0.002
# A column is left out if its common levels would hold less than this share.
_LEAST_COMMON_SHARE = 0.2
# Numbers with no more words among them than this, such as "unknown", are still a measurement.
_MOST_WORDS = 5
# A few whole numbers get a bin each if they have this many observations on average.
_FEWEST_FOR_EACH_POINT = 20


class Reading(NamedTuple):
    """What is made of one column."""

    kind: Kind
    levels: tuple[Hashable, ...]
    dtype: Any
    bins: Bins | None = None
    rare: RareLabels | None = None
    may_be_codes: bool = False
    skips_numbers: bool = False


@dataclass(frozen=True, eq=False)
class Tally:
    """The distinct labels of one column, in the order in which they first occur."""

    name: Hashable
    dtype: Any
    labels: Any
    weights: Float[np.ndarray, " labels"]
    observations: Float[np.ndarray, " labels"]
    rows: int
    """How many rows have a label. In a table of counts they are fewer than the observations."""
    in_turn: bool = False
    """Whether a table of counts runs through the labels again and again, which shows their order."""

    @cached_property
    def total(self) -> float:
        return round(float(self.observations.sum()), 6)

    @cached_property
    def scale(self) -> Scale | None:
        return Scale.of(self.labels)

    @cached_property
    def numbers(self) -> Numbers:
        assert self.scale is not None
        return self.scale.numbers(self.labels)

    @property
    def is_categorical(self) -> bool:
        return isinstance(self.dtype, pd.CategoricalDtype)

    @cached_property
    def is_whole(self) -> bool:
        """Whether the labels are whole numbers."""
        if self.is_categorical or self.scale is None or self.scale.is_time:
            return False
        return self.scale.dtype == "int64" or bool(
            (np.isfinite(self.numbers) & (self.numbers == self.numbers.round())).all()
        )

    @property
    def hardly_repeats(self) -> bool:
        return len(self.labels) >= FEWEST_IDENTIFIERS and len(self.labels) > self.total / 2

    @property
    def has_many_labels(self) -> bool:
        """Whether they are too many for a level each. Categories were declared, so they may be more."""
        return (
            len(self.dtype.categories) > MAX_LEVELS if self.is_categorical else len(self.labels) > MANY_LEVELS
        )

    @property
    def fits_as_codes(self) -> bool:
        """Whether the labels are whole numbers, and few enough to be levels."""
        return 0 < len(self.labels) <= MANY_LEVELS and not self.hardly_repeats and self.is_whole


def read_column(
    tally: Tally, declared: str | None, order: Sequence[Hashable] | None = None, *, few_bins: bool = False
) -> Reading | str:
    """The column as the `declared` kind, or as its type says, or else the reason to leave it out.

    It raises where only the user can help.
    """
    if len(tally.labels) == 0:
        if declared:
            raise ValueError(f"Column {tally.name!r} has only missing values. Take it out of {declared}=.")
        return "only missing values"
    match declared:
        case "nominal":
            return nominal(tally)
        case "ordinal":
            return _ordinal(tally, order)
        case "numeric":
            return _numeric(_as_numbers(tally), few_bins)
    if reason := _identifier(tally):
        return reason
    if tally.is_categorical and tally.dtype.ordered and not (tally.hardly_repeats or tally.has_many_labels):
        return _ordinal(tally, None)
    many = len(tally.labels) > MAX_NOMINAL_NUMBERS or tally.hardly_repeats
    if many and not tally.is_categorical and tally.scale is not None:
        doubtful = tally.is_whole and may_be_codes(tally.name, tally.numbers, tally.observations)
        return _numeric(tally, few_bins)._replace(
            may_be_codes=doubtful, skips_numbers=doubtful and skips_numbers(tally.numbers, tally.observations)
        )
    return _merged(tally) if tally.has_many_labels or tally.hardly_repeats else nominal(tally)


def nominal(tally: Tally) -> Reading:
    """The column with a level for every label."""
    labels = tally.dtype.categories if tally.is_categorical else tally.labels
    if len(labels) > MAX_LEVELS:
        raise ValueError(
            f"Column {tally.name!r} has {len(labels):,} levels, and the limit is {MAX_LEVELS}. Merge its rare "
            "levels with hllm.merge_rare, or name it in numeric= or ignore=."
        )
    levels = [plain(label) for label in labels]
    return Reading("nominal", tuple(levels if tally.is_categorical else sorted_labels(levels)), tally.dtype)


def _identifier(tally: Tally) -> str | None:
    """Why the column only names its rows, if its name or its numbers say that."""
    count = len(tally.labels)
    distinct = count > 0.9 * tally.rows
    if is_row_names(tally.name) and count > max(tally.rows / 2, 1):
        return "row numbers" if tally.is_whole else "row names"
    if count < FEWEST_IDENTIFIERS:
        return None
    if is_id_name(tally.name, distinct=distinct) and (distinct or count > MANY_LEVELS) and tally.is_whole:
        return "an ID"
    if (
        count == tally.total == tally.rows
        and tally.is_whole
        and are_serial_numbers(tally.name, tally.numbers)
    ):
        return "row numbers" if (np.diff(tally.numbers) == 1).all() else "an ID"
    return None


def _ordinal(tally: Tally, order: Sequence[Hashable] | None) -> Reading:
    reading = nominal(tally)._replace(kind="ordinal")
    levels: Any = reading.levels
    if order is not None:
        return _in_given_order(tally, reading, [plain(label) for label in order])
    if not all(isinstance(level, str) for level in levels):
        return reading
    # Categories that are not in the alphabet's order were put in theirs on purpose.
    if tally.is_categorical and (tally.dtype.ordered or list(levels) != sorted(levels)):
        return reading
    order = plain_order(levels)
    if order is None and tally.in_turn and list(tally.labels) != sorted(levels):
        order = list(tally.labels) if len(tally.labels) == len(levels) else None
    if order is None:
        raise ValueError(
            f"Column {tally.name!r} is ordinal, but its labels ({listed(levels, 5)}) do not show their order. "
            f"Give it as ordinal={{{tally.name!r}: [lowest, ..., highest]}}, or as an ordered Categorical."
        )
    return reading._replace(levels=tuple(order))


def _in_given_order(tally: Tally, reading: Reading, order: list[Hashable]) -> Reading:
    lookup = Lookup(order)
    seen = {label: lookup.find(label) for label in map(plain, tally.labels)}
    absent = [label for label, place in seen.items() if place is None]
    if absent or len(set(order)) < len(order):
        fault = f"lacks {listed(absent)}" if absent else "has a level twice"
        raise ValueError(
            f"The order that ordinal= gives for column {tally.name!r} {fault}. List each level once."
        )
    spellings = {place: label for label, place in seen.items()}
    levels = tuple(spellings.get(place, label) for place, label in enumerate(order))
    if set(levels) <= set(reading.levels):
        return reading._replace(levels=levels)
    dtype = pd.CategoricalDtype(pd.Index(levels), True) if tally.is_categorical else pd.Index(levels).dtype
    return reading._replace(levels=levels, dtype=dtype)


def _as_numbers(tally: Tally) -> Tally:
    """The tally of a column that is declared numeric. Its labels may be text that spells numbers."""
    labels = pd.Index(tally.labels.astype(tally.dtype.categories.dtype)) if tally.is_categorical else None
    if tally.scale is not None:
        return tally if labels is None else replace(tally, labels=labels, dtype=labels.dtype)
    labels = pd.Index(np.asarray(tally.labels, object), tupleize_cols=False)
    numbers = pd.Index(pd.to_numeric(pd.Series(labels).map(str), errors="coerce"))
    if numbers.hasnans:
        raise ValueError(
            f"Column {tally.name!r} is in numeric=, but holds {listed(labels[numbers.isna()], 3)}. Replace what "
            "is not a number, leave those cells empty, or convert dates with pd.to_datetime."
        )
    return replace(tally, labels=numbers, dtype=numbers.dtype)


def _numeric(tally: Tally, few_bins: bool) -> Reading:
    assert tally.scale is not None
    numbers, places = np.unique(tally.numbers, return_inverse=True)
    weights, observations = (np.bincount(places, amounts) for amounts in (tally.weights, tally.observations))
    count = number_of_bins(tally.total, few=few_bins)
    most_points = max(
        count, min(MANY_LEVELS, tally.total / _FEWEST_FOR_EACH_POINT) * (tally.is_whole and not few_bins)
    )
    if len(numbers) <= min(most_points, max(tally.total / FEWEST_IN_BIN, 2)):
        starts = np.arange(len(numbers))
    else:
        starts = bin_starts(weights, observations, np.isinf(numbers), count, fine_tails=not few_bins)
    bins = Bins.of(tally.scale, numbers, weights, starts, observations)
    return Reading("numeric", tuple(map(plain, bins.levels)), tally.dtype, bins)


def _numbers_in_text(tally: Tally) -> str | None:
    """Why a measurement that came as text is left out. Taken for labels, its values would lose their order."""
    texts = pd.Series(np.asarray(tally.labels, object)).map(str).str.replace(",", ".")
    if tally.is_categorical or pd.to_numeric(texts[:50], errors="coerce").isna().sum() > _MOST_WORDS:
        return None
    is_word = pd.to_numeric(texts, errors="coerce").isna()
    words = list(np.asarray(tally.labels, object)[is_word])
    # Codes, such as those of the post, have no fractions, and keep their length with leading zeros.
    lengths = set(texts[~is_word].str.len())
    if len(words) > _MOST_WORDS or not (
        texts.str.contains(r"\d\.\d").any() or (len(words) and len(lengths) > 1)
    ):
        return None
    return (
        f"numbers mixed with {listed(words)}; empty those cells" if len(words) else "numbers written as text"
    )


def _merged(tally: Tally) -> Reading | str:
    """A column of very many labels, with one level for its rare ones."""
    if reason := _numbers_in_text(tally):
        return reason
    common = tally.observations >= max(_RARE_COUNT, _RARE_SHARE * tally.total)
    common[np.argsort(-tally.observations, kind="stable")[MOST_UNDECLARED_LEVELS:]] = False
    if tally.observations[common].sum() < _LEAST_COMMON_SHARE * tally.total:
        if np.mean([len(str(label).split()) for label in tally.labels[:100]]) >= 4:
            return "free text"
        if is_date_text(tally.labels[0]):
            return "dates or times whose format is in doubt; convert them with pd.to_datetime"
        return "an ID" if len(tally.labels) == tally.rows else "labels that hardly repeat"
    declared = len(tally.dtype.categories) if tally.is_categorical else 0
    if np.count_nonzero(~common) < 2 and max(declared, len(tally.labels)) <= MAX_LEVELS:
        return nominal(tally)
    labels = [plain(label) for label in tally.labels]
    kept = {label for label, is_common in zip(labels, common, strict=True) if is_common}
    in_order = map(plain, tally.dtype.categories) if tally.is_categorical else sorted_labels(kept)
    levels = [label for label in in_order if label in kept]
    if common.all():
        return Reading("nominal", tuple(levels), tally.dtype)
    weights = dict(zip(labels, tally.weights, strict=True))
    rare = sorted_labels(weights.keys() - kept)
    shares = np.array([weights[label] for label in rare]) / tally.weights[~common].sum()
    level = "(other)"
    while level in weights:
        level = f"({level})"
    return Reading("nominal", (*levels, level), tally.dtype, rare=RareLabels(level, tuple(rare), shares))
