"""A CSV file as a table: which of its rows and columns are data. docs/reference/tables.md states the rules."""

import os
import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxhllm._util.messages import warn
from jaxhllm.data.counts import is_total
from jaxhllm.data.csv_labels import Column, interpret, is_number
from jaxhllm.data.variables import FEWEST_IDENTIFIERS, find_column, listed
from jaxhllm.io.csv import read_sheet

# A longer list of merged spellings would not be read.
_MOST_MERGES_SHOWN = 20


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
    cross_table: bool = False,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a table as people and spreadsheets save it, or say what in it is ambiguous.

    Spellings such as "Yes" and "yes" become one label, and a warning lists them.

    Args:
        file: A CSV file, which may be compressed as .gz, .bz2 or .xz, or an Excel workbook.
        drop: Columns to leave out, whatever they hold.
        na: The labels that mean a missing value. By default that is worked out from the file.
        decimal: The decimal mark, "." or ",". By default the file's numbers show it.
        header: The line of the column names, counted from 1. The first and last rows then go unchecked.
        encoding: That of the file's text.
        levels: A model's `levels`. A cell that spells one of them is that level.
        row_names: Whether a first column that has no name becomes the index.
        cross_table: Whether the cells are counts, so that numbers may head columns and totals may end them.
        sheet: The name of a workbook's sheet. The default is its first, unless another is larger.

    Returns:
        A DataFrame of text, numbers and booleans, with NaN where a value is missing.

    >>> from importlib.resources import files
    >>> read_csv(str(files("jaxhllm.datasets") / "anes96.csv")).shape
    (944, 9)
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal={decimal!r} is not known. Use '.' or ','.")
    if header is not None and not (isinstance(header, int) and header >= 1):
        raise ValueError(f"header={header!r} is not a line number. The first line is 1.")
    try:
        found = read_sheet(
            Path(file).expanduser(),
            encoding,
            header,
            parse_numbers=na is None and decimal != ",",
            decimal=decimal,
            worksheet=sheet,
        )
        cells, index = (
            _without_empty_rows(list(map(Column.of, found.names, found.columns, strict=True))),
            None,
        )
        first = next((column for column in cells if column.name or column.tally), cells[0])
        if row_names and not first.name:
            cells.remove(first)
            index = pd.Index(first.texts).take(first.codes)
        columns = _named_columns(cells, found.header_line)
        if header is None and index is None and not cross_table:
            _check_header(columns, found.header_line)
            _check_ends(columns, found.header_line)
        names = [column.name for column in columns]
        dropped = {find_column(name, names) for name in ([drop] if isinstance(drop, str) else drop)}
        values, merged = interpret(
            [column for column in columns if column.name not in dropped],
            found,
            na=None if na is None else {na} if isinstance(na, str) else set(map(str, na)),
            decimal=decimal,
            levels=levels or {},
        )
    except ValueError as error:
        raise ValueError(f"{os.fspath(file)}: {error}") from None
    if merged:
        more = f"; and {len(merged) - _MOST_MERGES_SHOWN} more" * (len(merged) > _MOST_MERGES_SHOWN)
        warn(
            f"{os.fspath(file)}: Read {'; '.join(merged[:_MOST_MERGES_SHOWN])}{more}. To keep spellings "
            "apart, rename them, or pass a DataFrame.",
            UserWarning,
        )
    return pd.DataFrame({name: column.array for name, column in values.items()}, index, copy=False)


def _without_empty_rows(columns: list[Column]) -> list[Column]:
    empty = np.arange(len(columns[0].codes))
    for column in columns:
        empty = empty[np.array([not text for text in column.texts])[column.codes[empty]]]
    if len(empty) == 0:
        return columns
    return [column.without(empty) for column in columns]


def _named_columns(columns: list[Column], line: int) -> list[Column]:
    """Leave out empty columns without a name, and the row names that pandas and R write."""
    kept = []
    for place, column in enumerate(columns):
        unnamed = not column.name or re.fullmatch(r"Unnamed: \d+(\.\d+)?", column.name)
        if unnamed and (not column.tally or (not kept and _holds_row_names(column))):
            continue
        if not column.name:
            raise ValueError(
                f"The header on line {line} has no name for column {place + 1}, which holds "
                f"{listed(list(column.tally), 3)}. Name every column on one line, or remove this one."
                + _if_cross_table(columns)
            )
        kept.append(column)
    if not kept:
        raise ValueError("It has no named columns. Add a first line of column names.")
    repeated = [name for name, count in Counter(column.name for column in kept).items() if count > 1]
    if repeated:
        raise ValueError(
            f"Line {line} names more than one column {listed(repeated)}. Give each its own "
            "name, or add a line of names above it if the file has no header."
        )
    return kept


def _holds_row_names(column: Column) -> bool:
    rows = len(column.codes)
    return len(column.tally) == rows and (rows >= FEWEST_IDENTIFIERS or all(map(str.isdigit, column.tally)))


def _check_header(columns: list[Column], line: int) -> None:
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
        raise ValueError(
            f"Line {line} ({listed(names, 3)}) looks like the rows below it, so the header is absent or "
            f"repeated. Keep one line of column names at the top. If line {line} is that, say so: "
            f"hllm.read_csv(file, header={line}), or --header {line} on the command line."
            + _if_cross_table(columns)
        )


def _check_ends(columns: list[Column], line: int) -> None:
    """Refuse units or a second header in the first row, and totals or a note in the last."""
    rows = len(columns[0].codes)
    if rows < 3 or len(columns) < 2:
        return
    for row, where, what in ((0, "first", "units or a second header"), (-1, "last", "totals or a note")):
        cells = [(column, column.cell(row)) for column in columns if column.cell(row) in column.tally]
        words = [(column, text) for column, text in cells if not is_number(text)]
        if not words or any(column.tally[text] > 1 for column, text in words):
            continue
        totals = all(is_total(text) for _, text in words)
        if totals or (len(words) == len(cells) and any(_out_of_place(*word) for word in words)):
            raise ValueError(
                f"The {where} row ({listed([text for _, text in cells], 3)}) looks like {what}. Remove it. "
                f"If it is data, or the header, give the header's line: hllm.read_csv(file, "
                f"header={line}), or --header on the command line." + _if_cross_table(columns)
            )


def _out_of_place(column: Column, text: str) -> bool:
    others = {other: count for other, count in column.tally.items() if other != text}
    rows = sum(others.values())
    return rows >= 4 and (
        all(map(is_number, others)) or (rows >= FEWEST_IDENTIFIERS and min(others.values()) > 1)
    )


def _if_cross_table(columns: list[Column]) -> str:
    """Further advice for a file that has labels down its side and only numbers to the right of them."""
    if len(columns) < 3 or not all(is_number(text) for column in columns[-2:] for text in column.tally):
        return ""
    return " If it is a cross-table of counts, read it with hllm.cross_table(file), or --cross-table NAME."
