"""Read and write CSV files. docs/data.md states the rules."""

import bz2
import csv
import gzip
import io
import lzma
import os
import re
import zlib
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TextIO, cast

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from jaxhllm.data.csv_labels import Column, are_measurements, interpret, is_number, unguarded
from jaxhllm.data.csv_layout import Layout, check_rows, find_layout
from jaxhllm.data.spelling import tidy
from jaxhllm.data.variables import find_column, listed

MAX_BYTES = 2 << 30
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_BARE_IN_R = ("NA", "TRUE", "FALSE", "Inf")
# With fewer rows than this, it says nothing that a label occurs once.
_ENOUGH_ROWS = 12


def read_csv(
    file: str | os.PathLike,
    *,
    drop: Collection[str] = (),
    na: Collection[str] | None = None,
    decimal: str | None = None,
    header: int | None = None,
    encoding: str = "utf-8-sig",
    levels: Mapping[Hashable, Sequence[Hashable]] | None = None,
    row_names: bool = False,
) -> pd.DataFrame:
    """Read a table as people and spreadsheets save it, or say what in it is ambiguous.

    The columns in `drop` are left out, whatever they hold. The other options settle what a file leaves open.
    `na` lists the labels that mean a missing value, `decimal` is "." or ",", and `header` is the line
    of the column names, counted from 1. With `levels=model.levels`, a cell that spells one of a model's
    levels is that level. With `row_names`, a first column that has no name becomes the index.

    >>> from importlib.resources import files
    >>> read_csv(str(files("jaxhllm.datasets") / "anes96.csv")).shape
    (944, 9)
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal={decimal!r} is not known. Use '.' or ','.")
    if header is not None and not (isinstance(header, int) and header >= 1):
        raise ValueError(f"header={header!r} is not a line number. The first line is 1.")
    try:
        data = _read_text(Path(file).expanduser(), encoding)
        layout = find_layout(data, header)
        cells = _parse(data, layout, plain_numbers=na is None and decimal != ",")
        cells, index = _without_empty_rows(cells), None
        first = next((column for column in cells if column.name or column.tally), cells[0])
        if row_names and not first.name:
            cells.remove(first)
            index = pd.Index(first.texts).take(first.codes)
        columns = _named_columns(cells, layout)
        if header is None and index is None:
            _check_header(columns, layout)
            _check_ends(columns, layout)
        names = [column.name for column in columns]
        dropped = {find_column(name, names) for name in ([drop] if isinstance(drop, str) else drop)}
        values = interpret(
            [column for column in columns if column.name not in dropped],
            separator=layout.separator,
            bare_na=_quotes_all_but_na(data, layout, columns),
            na=None if na is None else {na} if isinstance(na, str) else set(map(str, na)),
            decimal=decimal,
            levels=levels or {},
        )
    except ValueError as error:
        raise ValueError(f"{os.fspath(file)}: {error}") from None
    return pd.DataFrame({name: column.array for name, column in values.items()}, index, copy=False)


def write_csv(table: pd.DataFrame, file: TextIO) -> None:
    """Write a table. Text that a spreadsheet would run gets an apostrophe, which `read_csv` removes."""
    columns = [
        column if is_numeric_dtype(column) else column.astype("category").cat.rename_categories(_guarded)
        for _, column in table.items()
    ]
    names = [str(_guarded(name)) for name in table.columns]
    labels = (label for column in columns if column.dtype == "category" for label in column.cat.categories)
    # Only quotation marks keep the spaces round a label.
    spaced = any(isinstance(label, str) and label != tidy(label) for label in labels)
    quoting = csv.QUOTE_NONNUMERIC if spaced else csv.QUOTE_MINIMAL
    pd.concat(columns, axis=1).to_csv(file, index=False, header=names, quoting=quoting, lineterminator="\n")


def _guarded(label: Hashable) -> Hashable:
    return f"'{label}" if isinstance(label, str) and _FORMULA.match(label) and not is_number(label) else label


def _read_text(path: Path, encoding: str) -> bytes:
    """The file as UTF-8 with Unix line ends. Bytes are what pandas parses fastest."""
    too_large = ValueError(f"It is over the limit of {MAX_BYTES >> 30} GiB. Pass a DataFrame instead.")
    if path.stat().st_size > MAX_BYTES:
        raise too_large
    with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as stream:
        try:
            data = stream.read(MAX_BYTES + 1)
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"It cannot be unpacked ({error}). Copy or save it again.") from None
    if len(data) > MAX_BYTES:
        raise too_large
    try:
        data = data.decode(encoding).encode()
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is not known. Try 'cp1252' or 'utf-16'.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"Line {line} is not {error.encoding.upper()} text. Save the file as 'CSV UTF-8', or name its "
            "encoding: hllm.read_csv(file, encoding='cp1252'), or --encoding on the command line."
        ) from None
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in data:
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        raise ValueError(f"Line {line} has a NUL character. Remove it, or save the file as 'CSV UTF-8'.")
    return data


def _parse(data: bytes, layout: Layout, *, plain_numbers: bool) -> list[Column]:
    """Every column's cells. The C parser numbers distinct texts without making a string of each cell."""
    width, rows = len(layout.names), [row.cells for row in layout.sample]
    sampled = [set(cells) - {""} for cells in islice(zip_longest(*rows, fillvalue=""), width)]
    # Measurements hardly repeat, so it is far faster to have pandas read them as numbers.
    measured = {place for place, texts in enumerate(sampled) if plain_numbers and are_measurements(texts)}
    # An empty first row gives pandas the width, and stops it from taking codes such as 01 for numbers.
    first_row = layout.separator.join(['""'] * width).encode() + b"\n"
    try:
        cells = pd.read_csv(
            io.BytesIO(first_row + memoryview(data)[layout.start :]),
            sep=layout.separator,
            header=None,
            names=range(width),
            usecols=range(width),
            index_col=False,
            dtype={place: "float64" if place in measured else "category" for place in range(width)},
            na_filter=bool(measured),
            na_values=cast(Any, {place: [""] for place in measured}),
            keep_default_na=False,
            skipinitialspace=True,
        )
    except ValueError as error:
        if measured:
            return _parse(data, layout, plain_numbers=False)
        check_rows(data, layout, quoted_separators=True)
        raise ValueError(f"It cannot be read ({error}). Look for an unclosed quotation mark.") from None
    columns = []
    for place, name in enumerate(map(unguarded, layout.names)):
        if place in measured:
            numbers = cells[place].to_numpy()[1:]
            columns.append(Column(name, ["0.5", ""], np.isnan(numbers).astype(np.int8), numbers))
        else:
            texts = cells[place].cat
            columns.append(Column(name, texts.categories.tolist(), texts.codes.to_numpy()[1:]))
    check_rows(data, layout, quoted_separators=any(layout.separator in "".join(c.raw) for c in columns))
    return columns


def _without_empty_rows(columns: list[Column]) -> list[Column]:
    empty = np.arange(len(columns[0].codes))
    for column in columns:
        empty = empty[np.array([not text for text in column.texts])[column.codes[empty]]]
    if len(empty) == 0:
        return columns
    return [column.without(empty) for column in columns]


def _named_columns(columns: list[Column], layout: Layout) -> list[Column]:
    """Leave out empty columns without a name, and the row names that pandas and R write."""
    kept = []
    for place, column in enumerate(columns):
        unnamed = not column.name or re.fullmatch(r"Unnamed: \d+(\.\d+)?", column.name)
        if unnamed and (not column.tally or (not kept and _holds_row_names(column))):
            continue
        if not column.name:
            raise ValueError(
                f"The header on line {layout.header.line} has no name for column {place + 1}, which holds "
                f"{listed(list(column.tally), 3)}. Name every column on one line, or remove this one."
            )
        kept.append(column)
    if not kept:
        raise ValueError("It has no named columns. Add a first line of column names.")
    repeated = [name for name, count in Counter(column.name for column in kept).items() if count > 1]
    if repeated:
        raise ValueError(
            f"Line {layout.header.line} names more than one column {listed(repeated)}. Give each its own "
            "name, or add a line of names above it if the file has no header."
        )
    return kept


def _holds_row_names(column: Column) -> bool:
    rows = len(column.codes)
    return len(column.tally) == rows and (rows >= _ENOUGH_ROWS or all(map(str.isdigit, column.tally)))


def _check_header(columns: list[Column], layout: Layout) -> None:
    """Refuse a header that looks like a row of data."""
    names = [column.name for column in columns]
    recurring = [column.name in column.tally for column in columns]
    numbered = any(names == [str(first + place) for place in range(len(names))] for first in (0, 1))
    if numbered and not all(recurring):
        return
    measured = [
        is_number(column.name)
        and (column.measurements is not None or 2 * len(column.tally) > len(column.codes))
        and all(map(is_number, column.tally))
        for column in columns
    ]
    if 2 * np.logical_or(recurring, measured).sum() > len(columns):
        line = layout.header.line
        raise ValueError(
            f"Line {line} ({listed(names, 3)}) looks like the rows below it, so the header is absent or "
            f"repeated. Keep one line of column names at the top. If line {line} is that, say so: "
            f"hllm.read_csv(file, header={line}), or --header {line} on the command line."
        )


def _check_ends(columns: list[Column], layout: Layout) -> None:
    """Refuse units or a second header in the first row, and totals or a note in the last."""
    rows = len(columns[0].codes)
    if rows < 3 or len(columns) < 2:
        return
    for row, where, what in ((0, "first", "units or a second header"), (-1, "last", "totals or a note")):
        cells = [(column, column.cell(row)) for column in columns if column.cell(row) in column.tally]
        words = [(column, text) for column, text in cells if not is_number(text)]
        if not words or any(column.tally[text] > 1 for column, text in words):
            continue
        totals = all(_TOTAL.fullmatch(text) for _, text in words)
        if totals or (len(words) == len(cells) and any(_out_of_place(*word) for word in words)):
            raise ValueError(
                f"The {where} row ({listed([text for _, text in cells], 3)}) looks like {what}. Remove it. "
                f"If it is data, or the header, give the header's line: hllm.read_csv(file, "
                f"header={layout.header.line}), or --header on the command line."
            )


def _out_of_place(column: Column, text: str) -> bool:
    others = {other: count for other, count in column.tally.items() if other != text}
    rows = sum(others.values())
    return rows >= 4 and (all(map(is_number, others)) or (rows >= _ENOUGH_ROWS and min(others.values()) > 1))


def _quotes_all_but_na(data: bytes, layout: Layout, columns: list[Column]) -> bool:
    """R quotes every label and leaves NA bare, which settles what NA means."""
    if not any("NA" in column.tally for column in columns) or b'"NA"' in data:
        return False
    # A label of letters alone is quoted only by a program that quotes all text.
    label = next((t for column in columns for t in column.tally if t.isalpha() and t not in _BARE_IN_R), None)
    return label is not None and data.find(f'"{label}"'.encode(), layout.start) >= 0
