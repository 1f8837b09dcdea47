"""Where the table lies in a CSV file: its separator, its header, and whether its rows line up."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from jaxhllm.data.spelling import tidy

# Where two fit equally well, the earlier is the less likely to be part of a label.
_SEPARATORS = "\t;,|"
_SEPARATOR_LINE = re.compile(rb'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
_SAMPLED_RECORDS = 200
_SAMPLED_BYTES = 1 << 18


class Record(NamedTuple):
    """One row of the file. A quoted line break makes it span several lines."""

    line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> set[int]:
        return {place for place, cell in enumerate(self.cells) if cell.strip()}


@dataclass(frozen=True)
class Layout:
    separator: str
    header: Record
    names: list[str]
    """One for each cell of a row. Empty where the header gives none."""
    start: int
    """The offset of the first byte below the header."""
    sample: list[Record]
    """The first rows below the header."""


def find_layout(data: bytes, header_line: int | None) -> Layout:
    """The layout of UTF-8 text with Unix line ends. The header is found unless its line is given."""
    declared = _SEPARATOR_LINE.match(data)
    first_line = header_line or (2 if declared else 1)
    samples = {
        separator: _sample(data, separator, first_line)
        for separator in (declared[1].decode() if declared else _SEPARATORS)
    }
    separator = max(samples, key=lambda separator: _regularity(samples[separator]))
    if not _regularity(samples[separator])[0] and not declared:
        separator = ","
    sample = samples[separator]
    if not sample:
        raise ValueError("There is no table in it. It needs a line of column names, and rows below that.")
    place = 0 if header_line else _header_place(sample)
    header, rows = sample[place], sample[place + 1 :]
    if not header_line:
        _refuse_spaces_as_separator(sample)
    return Layout(separator, header, _names(header, rows), _offset(data, header.last_line + 1), rows)


def check_rows(data: bytes, layout: Layout, *, quoted_separators: bool) -> None:
    """Refuse rows with too few or too many cells, which pandas would pad or cut in silence."""
    lines, separator, width = io.BytesIO(data), layout.separator.encode(), len(layout.names)
    lines.seek(layout.start)
    if not quoted_separators and all(line.count(separator) == width - 1 or line.isspace() for line in lines):
        return
    named = max(place for place, name in enumerate(layout.names) if name) + 1
    for record in _records(data, layout.separator, layout.header.last_line + 1):
        cells = record.cells
        if record.last_line > record.line and any(
            "\n" in cell and cell.count(layout.separator) >= width - 1 for cell in cells
        ):
            raise ValueError(
                f"Line {record.line} opens a quotation mark that runs on over the rows below. "
                "Close or remove it."
            )
        if len(cells) > width and "".join(cells[width:]).strip():
            remedy = f"Put quotation marks around any label that contains {layout.separator!r}."
        elif len(cells) < named and record.filled:
            remedy = "Give it a cell for each column, empty if the value is missing, or remove the line."
        else:
            continue
        raise ValueError(
            f"Line {record.line} has {len(cells)} cell(s), but the header on line {layout.header.line} "
            f"has {named}. {remedy}"
        )


def _records(data: bytes, separator: str, first_line: int) -> Iterator[Record]:
    lines = io.BytesIO(data)
    lines.seek(_offset(data, first_line))
    reader = csv.reader(map(bytes.decode, lines), delimiter=separator, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            yield Record(line, first_line + reader.line_num - 1, cells)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"Line {line} cannot be read ({error}). Look for an unclosed quotation mark."
        ) from None


def _offset(data: bytes, line: int) -> int:
    return sum(map(len, islice(io.BytesIO(data), line - 1)))


def _sample(data: bytes, separator: str, first_line: int) -> list[Record]:
    """The first records that are not empty."""
    sample, size = [], 0
    try:
        for record in _records(data, separator, first_line):
            if record.filled:
                sample.append(record)
                size += sum(map(len, record.cells))
            if len(sample) == _SAMPLED_RECORDS or (size > _SAMPLED_BYTES and len(sample) > 20):
                break
    except ValueError:
        # With the wrong separator, a long line is one overlong cell. check_rows reports real faults.
        pass
    return sample


def _regularity(sample: list[Record]) -> tuple[float, bool]:
    """The share of records that have the usual number of cells, and whether no quotes were cut through."""
    widths = Counter(len(record.cells) for record in sample if len(record.cells) > 1)
    if 4 * widths.total() <= len(sample):
        return 0.0, False
    whole = not any(cell.count('"') % 2 for record in sample for cell in record.cells)
    return (max(widths.values()) + widths.total()) / len(sample), whole


def _header_place(sample: list[Record]) -> int:
    """The first record that is not a title or a note: those leave most columns empty, or stand apart."""
    used = set().union(*(record.filled for record in sample[len(sample) // 2 :]))
    for place, record in enumerate(sample[:-1]):
        unnamed = used - record.filled
        apart = sample[place + 1].line > record.last_line + 1
        if unnamed <= {0} or (2 * len(unnamed) < len(used) and not apart):
            return place
        # A header without its separators, or with gaps, must not give way to a row of data.
        below = sample[place + 2 :]
        if _looks_like_data(sample[place + 1], below, len(used)):
            return place
    return len(sample) - 1


def _looks_like_data(record: Record, below: list[Record], width: int) -> bool:
    repeated = sum(
        any(row.cells[place : place + 1] == [record.cells[place]] for row in below) for place in record.filled
    )
    return 2 * len(record.filled) > width and 2 * repeated >= width


def _names(header: Record, rows: list[Record]) -> list[str]:
    names = [tidy(cell) for cell in header.cells]
    one_longer = [row for row in rows if len(row.cells) == len(names) + 1]
    if len({row.cells[0] for row in one_longer}) == len(rows) > 1 and any(
        row.cells[-1].strip() for row in rows
    ):
        # R's write.table gives the column of row names no cell in the header.
        return ["", *names]
    return names


def _refuse_spaces_as_separator(sample: list[Record]) -> None:
    words = {len(record.cells[0].split()) if len(record.cells) == 1 else 0 for record in sample}
    if len(words) == 1 and min(words) > 1 and len(sample) > 2:
        raise ValueError("Its columns seem to be separated by spaces. Use commas, semicolons or tabs.")
