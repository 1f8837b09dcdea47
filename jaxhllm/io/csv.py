"""A CSV file as columns of text. pandas splits the cells; this finds the separator and the header for it."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pandas as pd

from jaxhllm.io.excel import EXCEL, worksheet_as_csv

MAX_BYTES = 2 << 30
# A zero-width space. It is added to a quoted "NA", because pandas does not say which cells were quoted.
QUOTED = "\u200b"

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Where two fit equally well, the earlier is the less likely to be part of a label.
_SEPARATORS = "\t;,|"
_SEPARATOR_LINE = re.compile(rb'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
_QUOTED_NA = re.compile(rb'"NA"(?<!""NA")(?!")')
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_DECIMAL = re.compile(r"[+-]?(0|[1-9]\d{0,14})(?P<fraction>\.\d+)?([eE][+-]\d+)?")
# The layout is found from this many rows at the top of the file, or from fewer if they are very wide.
_SAMPLED_ROWS, _SAMPLED_CELLS = 200, 100_000
# A column with more distinct fractions than this among those rows holds measurements.
_FEWEST_MEASUREMENTS = 60
# Above this size pandas parses in chunks, which saves memory but is several times slower on a wide file.
_CHUNKED_BYTES = 32 << 20


class Sheet(NamedTuple):
    """The cells below a file's header. A column of measurements has floats, and any other is a Categorical."""

    names: list[str]
    columns: list[pd.Series]
    separator: str
    header_line: int
    quotes_words: bool
    """Whether words are quoted even where they need not be, as R does it."""


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> set[int]:
        return {place for place, cell in enumerate(self.cells) if cell.strip()}


def read_sheet(
    path: Path,
    encoding: str,
    header_line: int | None,
    *,
    parse_numbers: bool,
    decimal: str | None,
    worksheet: str | None,
) -> Sheet:
    """Split a file into cells. Its header is the first row that is no title, unless its line is given."""
    is_workbook = path.suffix.lower() in EXCEL
    data = worksheet_as_csv(path, worksheet, decimal or ".") if is_workbook else _read_utf8(path, encoding)
    declared = _SEPARATOR_LINE.match(data)
    samples = {
        separator: _sample(data, separator, header_line or (2 if declared else 1))
        for separator in (declared[1].decode() if declared else "," if is_workbook else _SEPARATORS)
    }
    separator = max(samples, key=lambda separator: _regularity(samples[separator]) or (0, separator == ","))
    if not (sample := samples[separator]):
        raise ValueError("There is no table in it. It needs a line of column names, and rows below that.")
    words = {len(row.cells[0].split()) if len(row.cells) == 1 else 0 for row in sample}
    if not header_line and len(words) == 1 and min(words) > 1 and len(sample) > 2:
        raise ValueError("Its columns seem to be separated by spaces. Use commas, semicolons or tabs.")
    header, *rows = sample[0 if header_line else _titles(sample) :]
    # R's write.table gives the column of row names no cell in the header.
    row_names = {row.cells[0] for row in rows if len(row.cells) == len(header.cells) + 1}
    shifted = len(row_names) == len(rows) > 1 and any(row.cells[-1].strip() for row in rows)
    names = [""] * shifted + header.cells

    body = data[_offset(data, header.last_line + 1) :]
    sampled = islice(zip_longest(*(row.cells for row in rows), fillvalue=""), len(names))
    measured = [place for place, cells in enumerate(sampled) if parse_numbers and _are_measurements(cells)]
    try:
        columns = _split(body, separator, len(names), measured)
    except ValueError as error:
        _check_rows(body, separator, names, header, set())
        raise ValueError(f"It cannot be read ({error}). Look for an unclosed quotation mark.") from None
    texts = {
        text for column in columns if column.dtype == "category" for text in column.cat.categories.tolist()
    }
    # pandas pads or cuts a row of the wrong length in silence. Counting separators rules that out quickly.
    mark, wanted = separator.encode(), len(names) - 1
    if separator in "".join(texts) or any(
        line.count(mark) != wanted and line.strip() for line in io.BytesIO(body)
    ):
        _check_rows(body, separator, names, header, texts)
    word = min(
        (text for text in texts if text.isalpha() and text not in ("NA", "TRUE", "FALSE", "Inf")),
        default="NA",
    )
    return Sheet(names, columns, separator, header.line, f'"{word}"'.encode() in body)


def write_csv(table: pd.DataFrame, file: TextIO) -> None:
    """Write a table. Text that a spreadsheet would run gets an apostrophe, which `unguarded` removes."""
    columns = [
        column if column.dtype.kind in "biuf" else column.astype("category").cat.rename_categories(_guarded)
        for _, column in table.items()
    ]
    labels = (label for column in columns if column.dtype == "category" for label in column.cat.categories)
    # Only quotation marks keep the spaces round a label.
    spaced = any(isinstance(label, str) and label != label.strip() for label in labels)
    pd.concat(columns, axis=1).to_csv(
        file,
        index=False,
        header=[str(_guarded(name)) for name in table.columns],
        quoting=csv.QUOTE_NONNUMERIC if spaced else csv.QUOTE_MINIMAL,
        # Levels that are whole numbers are floats in a column that had gaps.
        float_format=lambda number: str(number).removesuffix(".0"),
        lineterminator="\n",
    )


def unguarded(text: str) -> str:
    """The text without the apostrophe that stops a spreadsheet from running it as a formula."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _guarded(label: Any) -> Any:
    return (
        f"'{label}"
        if isinstance(label, str) and _FORMULA.match(label) and not _DECIMAL.fullmatch(label)
        else label
    )


def _read_utf8(path: Path, encoding: str) -> bytes:
    """The file's text with Unix line ends, as the UTF-8 bytes that pandas parses fastest."""
    data = io.BytesIO()
    try:
        stream = _OPENERS.get(path.suffix.lower(), open)(
            path, "rt", encoding=encoding, errors="surrogateescape"
        )
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is not known. Try 'cp1252' or 'utf-16'.") from None
    with stream:
        try:
            while (fits := max(data.tell(), path.stat().st_size) <= MAX_BYTES) and (
                text := stream.read(1 << 20)
            ):
                data.write(text.encode())
        except UnicodeError as error:
            # Bytes that cannot be decoded have become surrogates, which cannot be encoded.
            before = error.object[: error.start] if isinstance(error, UnicodeEncodeError) else ""
            raise ValueError(
                f"Line {data.getvalue().count(b'\n') + before.count('\n') + 1} is not "
                f"{encoding.upper().removesuffix('-SIG')} text. Save the file as 'CSV UTF-8', or name its "
                "encoding: hllm.read_csv(file, encoding='cp1252'), or --encoding on the command line."
            ) from None
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"It cannot be unpacked ({error}). Copy or save it again.") from None
    if not fits:
        raise ValueError(f"It is over the limit of {MAX_BYTES >> 30} GiB. Pass a DataFrame instead.")
    if (place := (text := data.getvalue()).find(b"\0")) >= 0:
        line = text.count(b"\n", 0, place) + 1
        raise ValueError(f"Line {line} has a NUL character. Remove it, or save the file as 'CSV UTF-8'.")
    return text


def _split(body: bytes, separator: str, width: int, measured: list[int]) -> list[pd.Series]:
    """As categories, pandas numbers each column's distinct texts without making a string of every cell."""
    # An empty first row gives pandas the width, and stops it from taking codes such as 01 for numbers.
    first_row = separator.join(['""'] * width).encode() + b"\n"
    gaps: Any = {place: [""] for place in measured}
    try:
        cells = pd.read_csv(
            io.BytesIO(first_row + _QUOTED_NA.sub(f'"NA{QUOTED}"'.encode(), body)),
            sep=separator,
            names=range(width),
            usecols=range(width),
            index_col=False,
            dtype={place: "float64" if place in gaps else "category" for place in range(width)},
            na_filter=bool(gaps),
            na_values=gaps,
            keep_default_na=False,
            skipinitialspace=True,
            low_memory=len(body) > _CHUNKED_BYTES,
        )
    except ValueError:
        if not measured:
            raise
        # Further down, a column of measurements has a cell that is no plain number.
        return _split(body, separator, width, [])
    return [column for _, column in cells.iloc[1:].items()]


def _are_measurements(cells: tuple[str, ...]) -> bool:
    """Whether pandas may read these as numbers, which is far faster where cells hardly repeat."""
    texts = set(cells) - {""}
    numbers = [_DECIMAL.fullmatch(text) for text in texts] if len(texts) > _FEWEST_MEASUREMENTS else []
    # A point before three digits may be a thousands separator.
    return all(numbers) and any(number and len(number["fraction"] or "") not in (0, 4) for number in numbers)


def _check_rows(body: bytes, separator: str, names: list[str], header: _Row, texts: set[str]) -> None:
    """Name the first row with too few or too many cells. `texts` has those of all cells, if they could be split."""
    named = max(place for place, name in enumerate(names) if name.strip()) + 1
    for line, last_line, cells in _rows(io.BytesIO(body), separator, header.last_line + 1):
        for cell in cells if last_line > line else ():
            # A quoted line break is fine, unless what the quotation marks enclose are cells of the table.
            parts = cell.replace("\n", separator).split(separator)
            if len(parts) > len(names) > 1 and (
                not texts or 2 * sum(part in texts for part in parts) > len(parts)
            ):
                raise ValueError(
                    f"Line {line} opens a quotation mark that runs on over the rows below. Close or remove it."
                )
        if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
            remedy = f"Put quotation marks around any label that contains {separator!r}."
        elif len(cells) < named and "".join(cells).strip():
            remedy = "Give it a cell for each column, empty if the value is missing, or remove the line."
        else:
            continue
        raise ValueError(
            f"Line {line} has {len(cells)} cell(s), but the header on line {header.line} has {named}. {remedy}"
        )


def _rows(lines: Iterator[bytes], separator: str, first_line: int) -> Iterator[_Row]:
    """Rows with their line numbers, which pandas does not give. A quoted line break makes a row span lines."""
    reader, line = (
        csv.reader(map(bytes.decode, lines), delimiter=separator, skipinitialspace=True),
        first_line,
    )
    try:
        for cells in reader:
            yield _Row(line, first_line + reader.line_num - 1, cells)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"Line {line} cannot be read ({error}). Look for an unclosed quotation mark."
        ) from None


def _offset(data: bytes, line: int) -> int:
    return sum(map(len, islice(io.BytesIO(data), line - 1)))


def _sample(data: bytes, separator: str, first_line: int) -> list[_Row]:
    """The first rows that are not empty. With the wrong separator a long line is one overlong cell, and ends them."""
    sample, cells = [], 0
    with suppress(ValueError):
        for row in _rows(islice(io.BytesIO(data), first_line - 1, None), separator, first_line):
            sample += [row] if "".join(row.cells).strip() else []
            cells += len(row.cells)
            if len(sample) == _SAMPLED_ROWS or (len(sample) > 20 and cells > _SAMPLED_CELLS):
                break
    return sample


def _regularity(sample: list[_Row]) -> tuple[float, bool] | None:
    """How many rows have the usual number of cells, and whether no quotes were cut. None if few rows split."""
    widths = Counter(len(row.cells) for row in sample if len(row.cells) > 1)
    if 4 * widths.total() <= len(sample):
        return None
    whole = not any(cell.count('"') % 2 for row in sample for cell in row.cells)
    return (max(widths.values()) + widths.total()) / len(sample), whole


def _titles(sample: list[_Row]) -> int:
    """How many rows come before the header. Titles and notes leave most columns empty, or stand apart."""
    used = set().union(*(row.filled for row in sample[len(sample) // 2 :]))
    for place, (row, following) in enumerate(pairwise(sample)):
        unnamed, apart = used - row.filled, following.line > row.last_line + 1
        if unnamed <= {0} or (2 * len(unnamed) < len(used) and not apart):
            return place
        # A header with gaps must not give way to a row of data, whose cells recur below it.
        below = {cell for other in sample[place + 2 :] for cell in enumerate(other.cells)}
        recurring = sum((column, following.cells[column]) in below for column in following.filled)
        if 2 * len(following.filled) > len(used) and 2 * recurring >= len(used):
            return place
    return len(sample) - 1
