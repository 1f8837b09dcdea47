"""Columns that name a table's rows, and say nothing about them."""

import re
from collections.abc import Hashable

import numpy as np

from jaxhllm.data.scales import Numbers

# These match a column's name as `words_of` spells it.
_ROW_NAMES = re.compile(r"row_?(names?|numbers?|num|no|id)|unnamed_0(_\d+)?|_?index_level_0_?|")
_ID = re.compile(
    r"(.*_)?(ids?|uid|uuid|serial|seqn|identifier)(_\d+)?|id_.*|id(no|nr|num|number|code)|"
    r"(case|user|resp|respondent|hh|p|subj|subject|person|patient|student|record|obs)_?(id|no|nr|num|number)|"
    r"subj|subject|person|patient|participant|respondent"
)
# Measurements have such names too, so they mark an ID only where the values hardly repeat.
_MAYBE_ID = re.compile(r"(.*_)?(idx|key|no|nr|ssn|phone)(_\d+)?|index|case|obs|row|record|number|[a-z]+id")
_TIME = re.compile(
    r"(.*_)?(t|times?|years?|yr|date|days?|weeks?|months?|quarter|qtr|period|hours?|minutes?|seconds?|age|"
    r"season|trend|wave|timestamp)(_.*|\d+)?"
)
# Fewer distinct whole numbers than this may well be measurements, even if they leave no gap.
_FEWEST_SERIAL_NUMBERS = 100
_YEARS = 1400, 2200


def words_of(name: Hashable) -> str:
    """A column's name in lower case, with its words joined by underscores.

    >>> words_of("CaseID"), words_of("Unnamed: 0")
    ('case_id', 'unnamed_0')
    """
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", str(name)).lower()


def is_row_names(name: Hashable) -> bool:
    """Whether R, pandas or a spreadsheet gives this name to the labels of rows."""
    return _ROW_NAMES.fullmatch(words_of(name)) is not None


def is_id_name(name: Hashable, *, distinct: bool) -> bool:
    """Whether this is the name of an ID. More names are if the column's values are nearly all `distinct`."""
    words = words_of(name)
    return bool(_ID.fullmatch(words) or (distinct and _MAYBE_ID.fullmatch(words)))


def are_serial_numbers(name: Hashable, numbers: Numbers) -> bool:
    """Whether these whole numbers, none of which repeats, lie too close for that to be chance. Times may."""
    if _TIME.fullmatch(words_of(name)) or _YEARS[0] <= numbers.min() <= numbers.max() <= _YEARS[1]:
        return False
    if numbers.min() in (0, 1) and np.ptp(numbers) == len(numbers) - 1:
        return True
    # Measurements drawn evenly from this range would have about this many pairs of equal values.
    expected_ties = len(numbers) ** 2 / (2 * float(np.ptp(numbers)))
    return len(numbers) >= _FEWEST_SERIAL_NUMBERS and expected_ties > 10
