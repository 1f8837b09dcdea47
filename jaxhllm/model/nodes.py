"""The variables of a model that has hidden ones."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from itertools import count

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxhllm.data.spelling import folded
from jaxhllm.data.variables import MISSING, Variables


@dataclass(frozen=True)
class Nodes(Variables):
    """The columns, followed by the hidden variables. Rows are encoded with every hidden one missing."""

    columns: Variables

    def encode(self, frame: pd.DataFrame) -> Int[np.ndarray, "rows variables"]:
        return with_gaps(self.columns.encode(frame), len(self))


def with_hidden(columns: Variables, hidden: Variables) -> Variables:
    """The columns followed by these hidden variables, if there are any."""
    if not len(hidden):
        return columns
    names, levels = columns.names + hidden.names, columns.levels + hidden.levels
    others = {part.name: getattr(columns, part.name) for part in fields(Variables) if part.kw_only}
    return Nodes(names, levels, columns, **others)


def columns_of(nodes: Variables) -> Variables:
    """The variables that are not hidden."""
    return nodes.columns if isinstance(nodes, Nodes) else nodes


def hidden_of(nodes: Variables) -> Variables:
    """The hidden variables."""
    first = len(columns_of(nodes))
    return Variables(nodes.names[first:], nodes.levels[first:])


def with_gaps(codes: Int[np.ndarray, "rows columns"], nodes: int) -> Int[np.ndarray, "rows nodes"]:
    """Rows of columns, extended by a missing cell for each hidden variable."""
    return np.pad(codes, [(0, 0), (0, nodes - codes.shape[1])], constant_values=MISSING)


def fresh_names(wanted: Sequence[str], taken: Sequence[Hashable]) -> tuple[str, ...]:
    """The wanted names, with as many underscores before them as sets them all apart from the taken ones.

    >>> fresh_names(["h1", "h2"], ["age", "H2"])
    ('_h1', '_h2')
    """
    spellings = set(map(folded, taken))
    tries = (tuple("_" * length + name for name in wanted) for length in count())
    return next(names for names in tries if spellings.isdisjoint(names))
