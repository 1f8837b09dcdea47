"""How the values of a numeric column become plain numbers, and those numbers values again."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Real
from pandas.tseries.api import guess_datetime_format

type Numbers = Real[np.ndarray, " values"]
Form = Literal["plain", "decimal", "date", "time", "period", "text"]

_MOST_DECIMALS = 8
_NUMBER_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")
# A short year is a year only between slashes or points. 10-11-12 may be a code.
_DAY_AND_MONTH = re.compile(r"\d\d?([-/.])\d\d?\1(\d{4}|(?<!-)\d\d)(?P<time>[ T]\d\d?:.*)?")
_OTHER_DATE = re.compile(
    r"(\d{4}-\d\d|\d{4}([-/.]\d\d?){2}|\d\d?[ -][A-Za-z]{3,9}[ -]\d{4}|[A-Za-z]{3,9} \d\d?,? \d{4})([ T]\d\d?:.*)?"
)
# pandas guesses none of these.
_DATE_FORMATS = {
    r"\d{4} [A-Z][a-z]{2}": "%Y %b",
    r"[A-Z][a-z]{2} \d{4}": "%b %Y",
    r"\d\d?-[A-Z][a-z]{2}-\d\d": "%d-%b-%y",
    r"\d\d?:\d\d": "%H:%M",
    r"\d\d?:\d\d:\d\d": "%H:%M:%S",
}


@dataclass(frozen=True)
class Scale:
    """The type of a numeric column. Dates and durations are counted in ticks of their own unit.

    >>> from datetime import date
    >>> scale = Scale.of([date(1970, 1, 2), date(1970, 1, 3)])
    >>> scale.numbers(pd.Index(["1970-01-02"])).tolist(), list(scale.values(np.array([0])))
    ([86400], [datetime.date(1970, 1, 1)])
    """

    dtype: str
    """The name of a NumPy dtype: int64, float64, float32, or a datetime64 or timedelta64 with its unit."""
    form: Form = "plain"
    """What the column holds in place of that dtype, if anything."""
    detail: str = ""
    """The frequency of periods, or the format of dates that are written as text."""
    zone: str | None = None
    decimals: int | None = None
    """To how many places all of its floats are rounded, if they are."""

    @classmethod
    def of(cls, labels: Any) -> Scale | None:
        """The scale of a column with these distinct labels, or None if they are not numbers, dates or durations."""
        index = _as_index(labels)
        if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
            return cls._of_ticks(index)
        if isinstance(index, pd.PeriodIndex):
            return replace(cls._of_ticks(index.to_timestamp()), form="period", detail=index.freqstr)
        match index.inferred_type:
            case "integer" | "boolean":
                # Larger ones are hashes, and their differences would overflow.
                return cls("int64") if index.min() > -(2**62) and index.max() < 2**62 else None
            case "decimal":
                exponents = [number.normalize().as_tuple().exponent for number in index if number.is_finite()]
                return cls("float64", "decimal", decimals=-min([0, *exponents]))
            case "floating" | "mixed-integer-float":
                dtype = "float32" if index.dtype == np.float32 else "float64"
                return cls(dtype, decimals=_decimals(index.to_numpy(dtype)))
            case "date":
                return cls("datetime64[s]", "date")
            case "time":
                return cls("timedelta64[us]", "time")
            case "datetime":
                # pandas leaves moments as objects when their zones differ.
                return cls("datetime64[us]", zone="UTC")
            case "string":
                return cls._of_text(index)
        return None

    @classmethod
    def _of_ticks(cls, index: pd.DatetimeIndex | pd.TimedeltaIndex) -> Scale:
        if isinstance(index, pd.TimedeltaIndex):
            return cls(f"timedelta64[{index.unit}]")
        zone = None if index.tz is None else "UTC"
        # Not every zone has a name by which pandas can find it again.
        with suppress(KeyError, ValueError):
            zone = zone and str(index[:1].tz_convert(str(index.tz)).tz)
        return cls(f"datetime64[{index.unit}]", zone=zone)

    @classmethod
    def _of_text(cls, texts: pd.Index) -> Scale | None:
        """Dates that are all written in one format, which leaves no doubt about day and month."""
        fitting = [
            guess
            for guess in _date_formats(max(texts[:100], key=len))
            if pd.to_datetime(texts, format=_to_read(guess), errors="coerce", utc=True).notna().all()
        ]
        if len(fitting) != 1:
            return None
        if fitting[0].startswith("%H"):
            return cls("timedelta64[s]", "text", fitting[0])
        spelled = fitting[0].replace("%z", "Z") if texts.str.endswith("Z").all() else fitting[0]
        return cls("datetime64[us]", "text", spelled, "UTC" if "%z" in fitting[0] else None)

    @property
    def is_time(self) -> bool:
        """Whether the values are dates or durations."""
        return np.dtype(self.dtype).kind in "mM"

    def numbers(self, labels: Any) -> Numbers:
        """Values that are not missing as integers or floats. Text that spells them will do, and else it raises."""
        index = _as_index(labels)
        if self.is_time:
            return self._ticks(index)
        if index.inferred_type not in _NUMBER_TYPES:
            index = pd.Index([float(label) for label in index])
        if self.dtype == "int64" and index.dtype.kind in "iub" and (index < 2**62).all():
            return index.to_numpy(np.int64)
        # A float32 column holds 0.1 as 0.10000000149, which the 0.1 that people type must find.
        with np.errstate(over="ignore"):
            return (
                index.to_numpy(float).astype(np.float32 if self.dtype == "float32" else float).astype(float)
            )

    def values(self, numbers: Numbers) -> pd.Index:
        """The inverse of `numbers`."""
        values: Any = self.comparable(numbers)
        if self.form in ("time", "text") and isinstance(values, pd.TimedeltaIndex):
            values = values + pd.Timestamp(0)
        match self.form:
            case "decimal":
                return pd.Index([Decimal(f"{Decimal(str(number)):.{self.decimals}f}") for number in numbers])
            case "time" | "date":
                return pd.Index(getattr(values, self.form))
            case "period":
                return values.to_period(self.detail)
            case "text":
                return values.strftime(self.detail)
        return values

    def comparable(self, numbers: Numbers) -> pd.Index:
        """Numbers as what a `pd.Interval` can hold: numbers, Timestamps or Timedeltas."""
        index = pd.Index(numbers.astype(self.dtype))
        return index.tz_localize("UTC").tz_convert(self.zone) if self.zone else index  # pyright: ignore

    def means(self, numbers: Float[np.ndarray, " values"]) -> pd.Index:
        """Averages of numbers in the user's units: floats, Timestamps or Timedeltas."""
        return self.comparable(numbers.round().astype(np.int64)) if self.is_time else pd.Index(numbers)

    def _parsed(self, texts: pd.Index) -> pd.Index:
        """Dates in the column's own format, or else in one that leaves no doubt. Other texts stay as they are."""
        with suppress(ValueError):
            if self.form == "text":
                return pd.to_datetime(texts, format=_to_read(self.detail), utc=bool(self.zone))
        own = Scale._of_text(texts)
        return (
            texts if own is None else pd.to_datetime(texts, format=_to_read(own.detail), utc=bool(own.zone))
        )

    def _ticks(self, index: Any) -> Numbers:
        if index.inferred_type in _NUMBER_TYPES:
            raise ValueError("a number is neither a date nor a duration")
        unit: Any = np.datetime_data(self.dtype)[0]
        if self.dtype.startswith("timedelta"):
            if self.form != "plain" and index.inferred_type in ("time", "string"):
                # pandas reads a time of day only with its seconds.
                index = index.map(str).str.replace(r"^(\d+:\d+)$", r"\1:00", regex=True)
            spans = pd.to_timedelta(index)
            return _counted(spans, unit)
        if isinstance(index, pd.PeriodIndex):
            index = index.to_timestamp()
        elif index.inferred_type == "string":
            index = self._parsed(index)
        mixed = bool(self.zone) and index.inferred_type == "datetime"
        moments = pd.to_datetime(index, format="ISO8601", utc=mixed)
        if self.zone is None:
            return _counted(moments.tz_localize(None), unit)
        if moments.tz is None:
            # A time that is given without a zone means the column's own.
            summer = np.ones(len(moments), bool)
            moments = moments.tz_localize(self.zone, ambiguous=summer, nonexistent="shift_forward")
        return _counted(moments.tz_convert(None), unit)


def _to_read(spelled: str) -> str:
    """ISO dates leave out a time or a fraction of a second that is zero, which a fixed format would refuse."""
    return "ISO8601" if spelled.startswith("%Y-%m-%d") and "%p" not in spelled else spelled


def is_date_text(label: Any) -> bool:
    return isinstance(label, str) and bool(_date_formats(label))


def _date_formats(text: str) -> list[str]:
    """The formats that a date which is written like this may have."""
    if found := _DAY_AND_MONTH.fullmatch(text):
        clock = guess_datetime_format(f"2000-01-01{found['time'] or ''}")
        year = "%Y" if len(found[2]) == 4 else "%y"
        orders = [("%m", "%d", year), ("%d", "%m", year)] + [("%y", "%m", "%d")] * (year == "%y")
        return [found[1].join(order) + clock.removeprefix("%Y-%m-%d") for order in orders] if clock else []
    if _OTHER_DATE.fullmatch(text):
        return list(filter(None, [guess_datetime_format(text)]))
    return [spelled for pattern, spelled in _DATE_FORMATS.items() if re.fullmatch(pattern, text)]


def _as_index(labels: Any) -> pd.Index:
    """Labels without gaps in NumPy's own types, where it has one for them."""
    half = str(getattr(labels, "dtype", "")) == "float16"
    index = pd.Index(np.asarray(labels, np.float32) if half else labels, tupleize_cols=False)
    if isinstance(index, pd.CategoricalIndex):
        index = index.categories.take(index.codes)
    dtype: Any = getattr(index.dtype, "numpy_dtype", None)
    if dtype is not None and dtype.kind in "iufb":
        return pd.Index(index.to_numpy(np.float32 if dtype == np.float16 else dtype))
    return (index.astype(object) if isinstance(index.dtype, pd.ArrowDtype) else index).infer_objects()


def _counted(times: Any, unit: Any) -> Numbers:
    if times.hasnans:
        raise ValueError("it is no date or duration")
    try:
        return times.as_unit(unit).to_numpy().view(np.int64)
    except pd.errors.OutOfBoundsDatetime, pd.errors.OutOfBoundsTimedelta:
        # Nanoseconds end in 2262, and what lies beyond must still find the end bin.
        return times.to_numpy().view(np.int64) * (np.timedelta64(1, times.unit) / np.timedelta64(1, unit))


def _decimals(values: Float[np.ndarray, " values"]) -> int | None:
    wide = values[np.isfinite(values)].astype(float)
    largest = np.abs(wide).max(initial=0)
    for decimals in range(_MOST_DECIMALS + 1):
        if largest > 2**52 / 10**decimals:
            break
        if all((part.round(decimals).astype(values.dtype) == part).all() for part in (wide[:50], wide)):
            return decimals
    return None
