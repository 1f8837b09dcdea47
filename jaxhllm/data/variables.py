"""Variables and their levels: the link between users' labels and integer codes."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxhllm.data.spelling import Lookup, folded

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
        position = self._positions.find(name)
        if position is None:
            raise ValueError(f"There is no column {name!r} (columns: {listed(self.names)}). Check the name.")
        return position

    def named(self, positions: Iterable[int]) -> tuple[Hashable, ...]:
        return tuple(self.names[position] for position in positions)

    def encode(self, frame: pd.DataFrame) -> Int[np.ndarray, "rows variables"]:
        """The code of every cell, or `MISSING`. Columns are found by name, and others are ignored."""
        places = self.places_in(frame.columns)
        absent = [name for name, place in zip(self.names, places, strict=True) if place is None]
        if absent:
            raise ValueError(
                f"The rows lack the column(s) {listed(absent)}; they have {listed(frame.columns)}. "
                "Columns are matched by name, so pass a DataFrame with the names used in fitting."
            )
        codes = np.empty((len(self), len(frame)), np.int16)
        for variable, place in enumerate(cast(list[int], places)):
            found, labels = factorize(frame.iloc[:, place], self.names[variable])
            # A model that treats "missing" as a level labels it None.
            gap = self.levels[variable].index(None) if None in self.levels[variable] else MISSING
            codes[variable] = np.array([*self._codes_of(variable, labels), gap])[found]
        return codes.T

    def places_in(self, columns: Sequence[Hashable] | pd.Index) -> list[int | None]:
        """Where each variable is among `columns`. Another spelling of a name will do if it fits no other."""
        lookup = Lookup(columns)
        places = [lookup.find(name) for name in self.names]
        return [
            place if place is not None and self._positions.find(columns[place]) == variable else None
            for variable, place in enumerate(places)
        ]

    def find_code(self, variable: int, label: Hashable) -> int | None:
        """The code of one label, if it has one. Case, spaces and number against text may differ."""
        return self._codes[variable].find(plain(label))

    def code(self, variable: int, label: Hashable) -> int:
        """The code of one label, which must be known."""
        code = self.find_code(variable, label)
        if code is None:
            raise ValueError(
                f"Column {self.names[variable]!r} has level {label!r}, which was absent during fitting "
                f"(known: {listed(self.levels[variable])}). Declare all levels before fitting, by making "
                "the column a pandas Categorical."
            )
        return code

    def _codes_of(self, variable: int, labels: list[Hashable]) -> list[int]:
        codes = [self.code(variable, label) for label in labels]
        first: dict[int, Hashable] = {}
        for code, label in zip(codes, labels, strict=True):
            other = first.setdefault(code, label)
            if other is not label and folded(other) != folded(label):
                raise ValueError(
                    f"Column {self.names[variable]!r} has both {other!r} and {label!r}, but the model has "
                    f"one level for them, {self.levels[variable][code]!r}. Spell them alike."
                )
        return codes

    @cached_property
    def _positions(self) -> Lookup:
        return Lookup(self.names)

    @cached_property
    def _codes(self) -> list[Lookup]:
        return [Lookup(levels) for levels in self.levels]


def find_column(name: Hashable, columns: Sequence[Hashable] | pd.Index) -> Hashable:
    """The column of this name, as `columns` spells it."""
    return columns[Variables(tuple(columns), ()).position(name)]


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
