"""A file as a table, by the ending of its name."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from jaxhllm.data.csv_file import read_csv
from jaxhllm.data.variables import find_column

PARQUET = (".parquet", ".pq")


def read_file(file: str | os.PathLike, *, drop: Collection[str] = (), **options: Any) -> pd.DataFrame:
    """A Parquet file as its types say. Any other goes to `read_csv`, with these options."""
    path = Path(file).expanduser()
    if path.suffix.lower() not in PARQUET:
        return read_csv(file, drop=drop, **options)
    # An open file, since pandas would fetch a name that looks like a URL.
    with path.open("rb") as stream:
        try:
            frame = pd.read_parquet(stream)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"{os.fspath(file)}: It cannot be read as Parquet ({error}). Save it again."
            ) from None
    return frame.drop(columns=[find_column(name, frame.columns) for name in drop])
