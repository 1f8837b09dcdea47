"""Columns that name a table's rows, and say nothing about them."""

import re
from collections.abc import Hashable

import numpy as np
import pandas as pd

from jaxhllm.data.scales import Numbers

# These match a column's name as `words_of` spells it.
_ROW_NAMES = re.compile(r"row_?(names?|numbers?|num|no|id)|unnamed_0(_\d+)?|_?index_level_0_?|")
_ID = re.compile(
    r"(.*_)?(ids?|uid|uuid|serial|seqn|identifier)(_\d+)?|id_.*|id(no|nr|num|number|code)|"
    r"(case|user|resp|respondent|hh|p|subj|subject|person|patient|student|record|obs)_?(id|no|nr|num|number)|"
    r"subj|subject|person|patient|participant|respondent|(.*_)?nr|"
    r"(?!.*(acid|aid|bid|[ck]id|grid|mid|oid|pid|uid|lid|vid|brid)$)(.*_)?[a-z]+id"
)
# Measurements have such names too, so they mark an ID only where the values hardly repeat.
_MAYBE_ID = re.compile(
    r"(.*_)?(idx|key|no|ssn|phone)(_\d+)?|index|case|obs|row|record|number|user|customer|client|member|account|[a-z]id"
)
_MEASURE = re.compile(
    r"(.*_)?(times?|years?|yr|date|days?|weeks?|months?|quarter|qtr|period|hours?|minutes?|seconds?|age|season|"
    r"trend|wave|timestamp|weight|wt|height|length|width|depth|elevation|area|volume|dist|distance|speed|temp|"
    r"temperature|dose|score|rate|income|price|cost|gdp|pop|population)(_.*|\d+)?|t"
)
# Fewer distinct whole numbers than this may well be measurements, even if they leave no gap.
_FEWEST_SERIAL_NUMBERS = 100
_LONG_NUMBER = 10**5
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


def is_code_name(name: Hashable) -> bool:
    """Whether this is the name of an ID or of other numbered labels."""
    return is_id_name(name, distinct=False) or re.search(r"(code|zip|fips?)$", words_of(name)) is not None


def is_measure_name(name: Hashable) -> bool:
    """Whether this is the name of a time or of another usual measurement."""
    # R calls unnamed row numbers X, and people call an axis x.
    return name == "x" or _MEASURE.fullmatch(words_of(name)) is not None


def without_row_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame without the columns whose names and distinct numbers show that they only number its rows."""
    numbering = [
        name
        for name, dtype in frame.dtypes.items()
        if dtype.kind in "iu"
        and (is_row_names(name) or is_id_name(name, distinct=False))
        and frame[name].is_unique
    ]
    return frame.drop(columns=numbering) if numbering else frame


def are_serial_numbers(name: Hashable, numbers: Numbers) -> bool:
    """Whether these whole numbers, none of which repeats, were dealt out as IDs are. Times are not."""
    if is_measure_name(name) or _YEARS[0] <= numbers.min() <= numbers.max() <= _YEARS[1]:
        return False
    if numbers.min() in (0, 1) and np.ptp(numbers) == len(numbers) - 1:
        return True
    first = 10 ** (len(str(int(numbers.max()))) - 1)
    if (
        len(numbers) >= _FEWEST_SERIAL_NUMBERS
        and _LONG_NUMBER <= first <= numbers.min() < np.median(numbers) - 3 * first
    ):
        # Long numbers of one length that begin with any digit alike were dealt out at random.
        return True
    # Measurements drawn evenly from this range would have about this many pairs of equal values.
    expected_ties = len(numbers) ** 2 / (2 * float(np.ptp(numbers)))
    return len(numbers) >= _FEWEST_SERIAL_NUMBERS and expected_ties > 10
