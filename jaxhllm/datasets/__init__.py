"""A small real table to try the library on."""

from importlib.resources import files

import pandas as pd


def anes96() -> pd.DataFrame:
    """944 voters of the 1996 American National Election Study, with nine categorical answers each.

    The survey is by the American National Election Studies. This extract is in the public domain, and
    comes from statsmodels. docs/reference/tables.md says how its codes were grouped into levels.

    >>> anes96().shape
    (944, 9)
    """
    with files(__name__).joinpath("anes96.csv").open(encoding="utf-8") as file:
        return pd.read_csv(file)
