"""A worksheet as the text of a CSV file, so that one set of rules finds its header and reads its cells."""

import datetime as dt
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

EXCEL = (".xlsx", ".xlsm", ".xls", ".ods")


def worksheet_as_csv(path: Path, sheet: str | None, decimal: str) -> bytes:
    """The named worksheet, or else the first, with a line for each of its rows."""
    # pandas calls calamine in a way that it has deprecated, which users cannot help.
    with path.open("rb") as stream, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            wanted = None if sheet is None else [sheet]
            sheets = pd.read_excel(
                stream, wanted, header=None, dtype=object, na_filter=False, engine="calamine"
            )
        except ImportError, MemoryError:
            raise
        # Calamine's errors have no base class in common with those of pandas.
        except Exception as error:
            raise ValueError(f"It cannot be read as a workbook ({error}).") from None
    first, largest = next(iter(sheets)), max(sheets, key=lambda name: sheets[name].size)
    if sheets[first].size and largest != first:
        raise ValueError(
            f"Its first sheet is {first!r}, but {largest!r} is larger. Name the one with the table: "
            f"hllm.read_csv(file, sheet={largest!r}), or --sheet on the command line."
        )
    cells = sheets[largest].apply(_as_written, decimal=decimal)
    return cells.to_csv(header=False, index=False, lineterminator="\n").encode()


def _as_written(column: pd.Series, decimal: str) -> Any:
    """Numbers with the decimal mark that texts have, and dates without the midnight that a workbook adds."""
    timed = any(cell.time() != dt.time() for cell in column if isinstance(cell, dt.datetime))
    cells = (cell.date() if isinstance(cell, dt.datetime) and not timed else cell for cell in column)
    return pd.Series(
        [str(cell).replace(".", decimal) if isinstance(cell, float) else cell for cell in cells], dtype=object
    )
