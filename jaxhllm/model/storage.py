"""Model files: a zip of one JSON header and the factors' arrays. Reading one runs no code from it.

docs/files.md describes the format. Every release must open the files in tests/data, so the names
below, and the field names of factors and reports, can be added to but never changed.
"""

import dataclasses
import datetime as dt
import io
import json
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple, get_args, get_type_hints
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from jaxhllm.data.variables import Variables
from jaxhllm.factors.tensors import AgreementFactors, Factors, ImpossibleCells, TableFactors
from jaxhllm.model.report import Report

FilePath = str | os.PathLike[str]

VERSION = 1
_FORMAT = "jaxhllm model"
_HEADER = "model.json"
_KINDS = {"tables": TableFactors, "agreements": AgreementFactors, "impossible": ImpossibleCells}


class _NewerFile(Exception):
    """The file holds something that this release does not know."""


def write_model(file: FilePath, variables: Variables, factors: Sequence[Factors], report: Report) -> None:
    """Save a model under exactly this name. If that fails, a file that was there is left as it was."""
    kinds = {kind: name for name, kind in _KINDS.items()}
    batches = [
        type(batch)(**{name: np.asarray(getattr(batch, name)) for name in _fields(type(batch))})
        for batch in factors
    ]
    try:
        _check(variables, batches)
        header = {
            "format": _FORMAT,
            "version": VERSION,
            "variables": list(map(_encode_variable, variables.names, variables.levels)),
            "factors": [{"kind": kinds[type(batch)]} for batch in batches],
            "report": _encode(report),
        }
    except ValueError as error:
        raise ValueError(f"The model cannot be saved: {error}.") from error
    with replacing(file) as stream, zipfile.ZipFile(stream, "w") as archive:
        # A bare ZipInfo has a fixed date, so the same model always gives the same bytes.
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header, allow_nan=False))
        for index, batch in enumerate(batches):
            for name in _fields(type(batch)):
                with archive.open(zipfile.ZipInfo(_member(index, name)), "w", force_zip64=True) as member:
                    np.save(member, np.ascontiguousarray(getattr(batch, name)), allow_pickle=False)


def read_model(file: FilePath) -> tuple[Variables, tuple[Factors, ...], Report]:
    """The parts of a saved model. A file that is not one, whole and consistent, raises `ValueError`."""
    name = repr(os.fspath(file))
    with Path(file).expanduser().open("rb") as stream:
        if stream.read(4) != b"PK\x03\x04":
            cause = "is not a jaxhllm model" if stream.tell() else "is empty"
            raise ValueError(f"{name} {cause}. Pass a file that was written by model.save.")
        try:
            with zipfile.ZipFile(stream) as archive:
                header = json.loads(_read_member(archive, _HEADER)) if _HEADER in archive.namelist() else None
                if isinstance(header, dict) and header.get("format") == _FORMAT:
                    return _read_parts(archive, header)
        except _NewerFile as error:
            raise ValueError(
                f"{name} was saved by a newer release of jaxhllm: it has {error}. Upgrade jaxhllm to open it."
            ) from None
        except MemoryError:
            raise
        # Between them zipfile, json, NumPy and the labels' types raise a dozen kinds of error on bad bytes.
        except Exception as error:
            raise ValueError(
                f"{name} is damaged or incomplete ({error}). Copy it again, or save the model again."
            ) from error
    raise ValueError(f"{name} is a zip, but not a jaxhllm model. Pass a file that was written by model.save.")


@contextmanager
def replacing(file: FilePath) -> Iterator[IO[bytes]]:
    """A stream whose bytes take the file's place only once they are all on disk."""
    target = Path(file).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{os.fspath(file)!r} is a folder or a device. Give the name of a file.")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as stream:
            if target.exists():
                # Renaming would ignore that the file is read-only, and forget that it is private.
                target.open("ab").close()
                shutil.copymode(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(file)) from error
    finally:
        if draft.exists():
            draft.unlink()


def _read_parts(
    archive: zipfile.ZipFile, header: dict[str, Any]
) -> tuple[Variables, tuple[Factors, ...], Report]:
    if header["version"] > VERSION:
        raise _NewerFile(f"format version {header['version']}, and this release reads up to {VERSION}")
    _require_known(header, ("format", "version", "variables", "factors", "report"), "the section")
    for variable in header["variables"]:
        _require_known(variable, ("name", "levels"), "a variable with the property")
    variables = Variables(
        tuple(_decode(variable["name"]) for variable in header["variables"]),
        tuple(tuple(map(_decode, variable["levels"])) for variable in header["variables"]),
    )
    factors = []
    for index, batch in enumerate(header["factors"]):
        _require_known(batch, ("kind",), "factors with the property")
        _require_known([batch["kind"]], _KINDS, "factors of the kind")
        kind = _KINDS[batch["kind"]]
        factors.append(kind(**{name: _read_array(archive, _member(index, name)) for name in _fields(kind)}))
    _check(variables, factors)
    report = _decode(header["report"])
    _require(isinstance(report, Report), "it has no report")
    return variables, tuple(factors), report


def _member(index: int, field: str) -> str:
    return f"factors/{index}/{field}.npy"


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    # With nothing compressed, a file cannot ask for much more memory than its own size.
    stored = archive.getinfo(name).compress_type == zipfile.ZIP_STORED
    _require(stored, f"{name} was compressed by another program")
    return archive.read(name)


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # np.load would allocate whatever the array's header claims, before it has seen the data.
    stream = io.BytesIO(_read_member(archive, name))
    np.lib.format.read_magic(stream)
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    array = np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if fortran_order else "C")
    return array.astype(dtype.newbyteorder("="))


def _check(variables: Variables, factors: Sequence[Factors]) -> None:
    """JAX clamps a bad index in silence, so arrays that do not fit the variables must be caught here."""
    _require(0 < len(variables) == len(set(variables.names)), "it has no columns, or two with one name")
    for name, levels in zip(variables.names, variables.levels, strict=True):
        _require(0 < len(levels) == len(set(levels)), f"column {name!r} has no levels, or one twice")
    for batch in factors:
        scopes = np.asarray(batch.variables)
        _require(
            scopes.ndim == 2 and scopes.shape[1] > 0 and _are_indices(scopes, len(variables)),
            "a factor refers to a column that the model lacks",
        )
        _require(np.diff(np.sort(scopes)).all(), "a factor has the same column twice")
        _require(_fits(batch, np.array(variables.sizes)), "a factor does not fit the levels of its columns")


def _fits(batch: Factors, all_sizes: np.ndarray) -> Any:
    sizes = all_sizes[np.asarray(batch.variables)]
    count, order = sizes.shape
    match batch:
        case TableFactors(tables=tables):
            return _are_potentials(tables, count, order + 1) and (sizes <= tables.shape[1:]).all()
        case AgreementFactors(weights=weights, labels=labels):
            return (
                _are_potentials(weights, count, 2)
                and labels.ndim == 2
                and len(labels) == len(all_sizes)
                and (sizes <= labels.shape[1]).all()
                and _are_indices(labels, weights.shape[1])
            )
        case ImpossibleCells(levels=levels):
            return levels.shape == sizes.shape and _are_indices(levels, sizes)


def _are_indices(array: Any, limit: int | np.ndarray) -> bool:
    return array.dtype.kind in "iu" and ((array >= 0) & (array < limit)).all()


def _are_potentials(array: Any, count: int, axes: int) -> bool:
    _require(array.dtype.kind == "f" and (array < np.inf).all(), "a factor's values are not all real numbers")
    return array.ndim == axes and len(array) == count


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _require_known(names: Any, known: Any, what: str) -> None:
    for name in names:
        if name not in known:
            raise _NewerFile(f"{what} {name!r}")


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


def _encode_variable(name: Any, levels: Sequence[Any]) -> dict[str, Any]:
    try:
        return {"name": _encode(name), "levels": list(map(_encode, levels))}
    except ValueError as error:
        raise ValueError(
            f"in column {name!r}, {error}. Convert it to text or a number before fitting"
        ) from None


def _encode(value: Any) -> Any:
    """A value as JSON: itself if JSON has its type, else `{tag: parts}`, or `{class name: fields}`."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
        value = value.item()
    # Subclasses, such as enums, are refused: they would come back as something else.
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind in _TAGS:
        return {_TAGS[kind]: list(map(_encode, _CODECS[_TAGS[kind]].split(value)))}
    if kind in _records().values():
        return {kind.__name__: {name: _encode(getattr(value, name)) for name in _fields(kind)}}
    raise ValueError(f"{value!r} is of type {kind.__name__}, which a model file cannot hold")


def _decode(value: Any) -> Any:
    _require(not isinstance(value, list), "it has a list in place of a value")
    if not isinstance(value, dict):
        return value
    ((tag, parts),) = value.items()
    if tag in _CODECS:
        return _CODECS[tag].join(*map(_decode, parts))
    _require_known([tag], _records(), "a value of the type")
    # Fields that were added after the file was written take their defaults.
    _require_known(parts, _fields(_records()[tag]), "a report with the field")
    return _records()[tag](**{name: _decode(part) for name, part in parts.items()})


@cache
def _records() -> dict[str, type]:
    """Report, and the dataclasses that its fields can hold."""
    records, hints = {}, [Report]
    while hints:
        hint = hints.pop()
        hints.extend(get_args(hint))
        if isinstance(hint, type) and dataclasses.is_dataclass(hint) and hint.__name__ not in records:
            records[hint.__name__] = hint
            hints.extend(get_type_hints(hint).values())
    return records


def _fields(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]
