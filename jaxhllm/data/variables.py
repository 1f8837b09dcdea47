"""Variables and their levels: the link between users' labels and integer codes."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

MISSING = -1


@dataclass(frozen=True)
class Variables:
    """The names of the columns, and the labels of each one's levels. A level's code is its position."""

    names: tuple[Hashable, ...]
    levels: tuple[tuple[Hashable, ...], ...]

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of levels of each variable."""
        return tuple(len(levels) for levels in self.levels)

    def position(self, name: Hashable) -> int:
        if name not in self._positions:
            raise ValueError(f"There is no column {name!r} (columns: {listed(self.names)}). Check the name.")
        return self._positions[name]

    def named(self, positions: Iterable[int]) -> tuple[Hashable, ...]:
        return tuple(self.names[position] for position in positions)

    def encode(self, frame: pd.DataFrame) -> Int[np.ndarray, "rows variables"]:
        """The code of every cell, or `MISSING`. Columns are found by name, and others are ignored."""
        absent = [name for name in self.names if name not in frame.columns]
        if absent:
            raise ValueError(
                f"The rows lack the column(s) {listed(absent)}; they have {listed(frame.columns)}. "
                "Columns are matched by name, so pass a DataFrame with the names used in fitting."
            )
        codes = np.empty((len(self), len(frame)), np.int16)
        for variable, name in enumerate(self.names):
            found, labels = factorize(frame[name], name)
            codes[variable] = np.array([*(self.code(variable, label) for label in labels), MISSING])[found]
        return codes.T

    def code(self, variable: int, label: Hashable) -> int:
        """The code of one label. A number and its text, as a CSV file holds it, are the same label."""
        codes = self._codes[variable]
        code = codes.get(label, codes.get(str(plain(label))))
        if code is None:
            raise ValueError(
                f"Column {self.names[variable]!r} has level {label!r}, which was absent during fitting "
                f"(known: {listed(self.levels[variable])}). Declare all levels before fitting, by making "
                "the column a pandas Categorical."
            )
        return code

    @cached_property
    def _positions(self) -> dict[Hashable, int]:
        return {name: position for position, name in enumerate(self.names)}

    @cached_property
    def _codes(self) -> list[dict[Hashable, int]]:
        return [
            {str(label): code for code, label in enumerate(levels)}
            | {label: code for code, label in enumerate(levels)}
            for levels in self.levels
        ]


def factorize(column: Any, name: Hashable) -> tuple[Int[np.ndarray, " rows"], list[Hashable]]:
    """Each cell's place in the list of distinct labels (-1 where missing), and that list."""
    try:
        found, labels = pd.factorize(column)
    except TypeError as error:
        raise ValueError(
            f"Column {name!r} holds values that cannot be labels ({error}). Use text, numbers or booleans."
        ) from error
    return found, [plain(label) for label in labels]


def plain(label: Any) -> Hashable:
    """A label as a Python value. 1.0 becomes 1, because pandas makes floats of a column with gaps."""
    if isinstance(label, np.generic):
        label = label.item()
    return int(label) if isinstance(label, float) and label.is_integer() else label


def sorted_labels(labels: Iterable[Any]) -> list[Hashable]:
    """Labels in their natural order, or by type and text where they have none."""
    by_text = sorted(labels, key=lambda label: (type(label).__name__, str(label)))
    try:
        return sorted(by_text)
    except TypeError:
        return by_text


def listed(values: Sequence[Any] | pd.Index, most: int = 10) -> str:
    """The first few values, for a message."""
    shown = ", ".join(repr(plain(value)) for value in values[:most])
    return shown if len(values) <= most else f"{shown} and {len(values) - most} more"
