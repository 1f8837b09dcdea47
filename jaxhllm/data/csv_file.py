"""Read a CSV file."""

import os

import pandas as pd


def read_csv(file: str | os.PathLike) -> pd.DataFrame:
    """Only an empty cell is missing: a label such as "None" is a level."""
    return pd.read_csv(file, keep_default_na=False, na_values=[""])
