"""Labels, and records such as reports, as JSON that keeps their types."""

import dataclasses
import datetime as dt
import math
import uuid
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple, get_args, get_type_hints
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from jaxhllm.io.archive import require, require_known


class _Codec(NamedTuple):
    """How a type that JSON lacks is taken apart into simpler values, and put together again."""

    kind: type
    split: Callable[[Any], Sequence[Any]]
    join: Callable[..., Any]


def _zone(moment: dt.datetime) -> str | None:
    """The name of the time zone, from zoneinfo or pytz. The ISO text holds only its offset."""
    return getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)


def _in_zone(moment: dt.datetime, zone: str | None) -> dt.datetime:
    return moment.astimezone(ZoneInfo(zone)) if zone else moment


_CODECS = {
    "tuple": _Codec(tuple, list, lambda *items: items),
    "list": _Codec(list, list, lambda *items: list(items)),
    "dict": _Codec(dict, lambda mapping: list(mapping.items()), lambda *items: dict(items)),
    "frozenset": _Codec(frozenset, lambda items: sorted(items, key=repr), lambda *items: frozenset(items)),
    "float": _Codec(float, lambda number: [repr(number)], float),
    "complex": _Codec(complex, lambda number: [number.real, number.imag], complex),
    "decimal": _Codec(Decimal, lambda number: [str(number)], Decimal),
    "fraction": _Codec(Fraction, lambda number: [number.numerator, number.denominator], Fraction),
    "bytes": _Codec(bytes, lambda data: [data.hex()], bytes.fromhex),
    "uuid": _Codec(uuid.UUID, lambda key: [str(key)], uuid.UUID),
    "date": _Codec(dt.date, lambda day: [day.isoformat()], dt.date.fromisoformat),
    "time": _Codec(dt.time, lambda time: [time.isoformat()], dt.time.fromisoformat),
    "datetime": _Codec(
        dt.datetime,
        lambda moment: [moment.isoformat(), _zone(moment)],
        lambda text, zone: _in_zone(dt.datetime.fromisoformat(text), zone),
    ),
    "timedelta": _Codec(
        dt.timedelta, lambda span: [span.days, span.seconds, span.microseconds], dt.timedelta
    ),
    "pandas.Timestamp": _Codec(
        pd.Timestamp,
        lambda moment: [moment.isoformat(), _zone(moment), moment.unit],
        lambda text, zone, unit: _in_zone(pd.Timestamp(text).as_unit(unit), zone),
    ),
    "pandas.Timedelta": _Codec(
        pd.Timedelta,
        lambda span: [span.asm8.astype(np.int64), span.unit],
        lambda ticks, unit: pd.Timedelta(np.timedelta64(ticks, unit)),
    ),
    "pandas.Period": _Codec(
        pd.Period,
        lambda period: [period.ordinal, period.freqstr],
        lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    ),
    "pandas.Interval": _Codec(pd.Interval, lambda span: [span.left, span.right, span.closed], pd.Interval),
}
_TAGS = {codec.kind: tag for tag, codec in _CODECS.items()}


def encode(value: Any, record: type | None = None) -> Any:
    """A value as JSON: itself if JSON has its type, else `{tag: parts}`, or `{class name: fields}`.

    The only dataclasses allowed are `record` and those that its fields can hold.
    """
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
        value = value.item()
    # Subclasses, such as enums, are refused: they would come back as something else.
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind in _TAGS:
        return {_TAGS[kind]: [encode(part, record) for part in _CODECS[_TAGS[kind]].split(value)]}
    if kind in _records(record).values():
        return {kind.__name__: {name: encode(getattr(value, name), record) for name in field_names(kind)}}
    raise ValueError(f"{value!r} is of type {kind.__name__}, which a model file cannot hold")


def decode(value: Any, record: type | None = None) -> Any:
    """The inverse of `encode`. Fields that were added after the file was written take their defaults."""
    require(not isinstance(value, list), "it has a list in place of a value")
    if not isinstance(value, dict):
        return value
    ((tag, parts),) = value.items()
    if tag in _CODECS:
        return _CODECS[tag].join(*(decode(part, record) for part in parts))
    require_known([tag], _records(record), "a value of the type")
    kind = _records(record)[tag]
    require_known(parts, field_names(kind), "a record with the field")
    return kind(**{name: decode(part, record) for name, part in parts.items()})


def field_names(kind: type) -> list[str]:
    """A field that takes no part in comparisons is not saved, unless it says so."""
    return [field.name for field in dataclasses.fields(kind) if field.metadata.get("saved", field.compare)]


@cache
def _records(record: type | None) -> dict[str, type]:
    """A dataclass, and those that its fields can hold."""
    records, hints = {}, [record]
    while hints:
        hint = hints.pop()
        hints.extend(get_args(hint))
        if isinstance(hint, type) and dataclasses.is_dataclass(hint) and hint.__name__ not in records:
            records[hint.__name__] = hint
            hints.extend(get_type_hints(hint).values())
    return records
