"""A worksheet as the text of a CSV file, so that one set of rules finds its header and reads its cells."""

import datetime as dt
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

EXCEL = (".xlsx", ".xlsm", ".xls", ".ods")


def worksheet_as_csv(path: Path, sheet: str | None) -> bytes:
    """The named worksheet, or else the first, with a line for each of its rows."""
    # pandas calls calamine in a way that it has deprecated, which users cannot help.
    with path.open("rb") as stream, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            cells = pd.read_excel(
                stream, sheet or 0, header=None, dtype=object, na_filter=False, engine="calamine"
            )
        except ImportError, MemoryError:
            raise
        # Calamine's errors have no base class in common with those of pandas.
        except Exception as error:
            raise ValueError(f"It cannot be read as a workbook ({error}).") from None
    return cells.apply(_without_midnights).to_csv(header=False, index=False, lineterminator="\n").encode()


def _without_midnights(column: pd.Series) -> Any:
    """A workbook gives every date a time of day."""
    moments = [cell for cell in column if isinstance(cell, dt.datetime)]
    if not moments or any(moment.time() != dt.time() for moment in moments):
        return column
    return pd.Series(
        [cell.date() if isinstance(cell, dt.datetime) else cell for cell in column], dtype=object
    )
