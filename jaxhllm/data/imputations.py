"""Several completions of one table, with what is needed to read each as that table was read."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, overload

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxhllm.data.declarations import Declarations
from jaxhllm.data.frames import as_frame, is_frame
from jaxhllm.data.variables import find_column

SAMPLING = ("counts", "weights", "strata", "clusters")


@dataclass(frozen=True, eq=False, repr=False)
class Imputations(Sequence[pd.DataFrame]):
    """The complete frames that `multiple_impute` returns. Pass them to `fit_terms` in place of a table.

    A number picks one frame, a slice several, and a list of names those columns of every frame.

    >>> rows = pd.DataFrame({"a": [0, 1], "b": [1, 1], "n": [5, 7]})
    >>> imputations = Imputations((rows, rows), {"counts": "n"})
    >>> imputations[["b"]][0].columns.tolist()
    ['b', 'n']
    """

    frames: tuple[pd.DataFrame, ...]
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The counts, weights, strata and clusters. Each is a name, or has a value for each original row."""
    declarations: Mapping[str, Any] = field(default_factory=dict)
    """`ordinal`, `nominal`, `numeric`, `ignore` and `impossible`, as they were given."""
    sources: tuple[Int[np.ndarray, " rows"], ...] = ()
    """Where rows with counts were split, the original row of each row of each frame."""

    def __len__(self) -> int:
        return len(self.frames)

    @overload
    def __getitem__(self, key: int) -> pd.DataFrame: ...
    @overload
    def __getitem__(self, key: slice | list[Hashable]) -> Imputations: ...
    def __getitem__(self, key: int | slice | list[Hashable]) -> pd.DataFrame | Imputations:  # pyright: ignore[reportIncompatibleMethodOverride]
        if isinstance(key, slice):
            return replace(self, frames=self.frames[key], sources=self.sources[key])
        if not isinstance(key, list):
            return self.frames[key]
        names = [*key, *(name for name in self.sampling.values() if np.ndim(name) == 0)]
        return self.map(
            lambda frame: frame[list(dict.fromkeys(find_column(n, frame.columns) for n in names))]
        )

    def map(self, function: Callable[[pd.DataFrame], pd.DataFrame]) -> Imputations:
        """Change every frame alike, such as to derive a column or to choose some rows.

        Args:
            function: Takes a frame, and returns one.

        Returns:
            The new frames, with the same counts and design.

        >>> rows = pd.DataFrame({"age": [17, 40]})
        >>> Imputations((rows, rows)).map(lambda frame: frame.assign(adult=frame["age"] >= 18))[1].shape
        (2, 2)
        """
        return replace(
            self, frames=tuple(as_frame(function(frame.copy(deep=False))) for frame in self.frames)
        )

    def keywords(self, number: int) -> dict[str, Any]:
        """How to read one frame: `hllm.fit(imputations[i], **imputations.keywords(i))`.

        Args:
            number: Which frame.

        Returns:
            Its counts and design, and what was declared of the columns that it has.

        >>> Imputations((pd.DataFrame({"a": [0, 1]}),), declarations={"ordinal": ["a", "b"]}).keywords(0)
        {'ordinal': ['a']}
        """
        columns, keywords = list(self.frames[number].columns), dict(self.sampling)
        for option, values in self.sampling.items():
            if np.ndim(values) and self.sources:
                keywords[option] = values[self.sources[number]]
        for option, given in self.declarations.items():
            if option == "impossible":
                kept = [cell for cell in given if set(cell) <= set(columns)]
            else:
                kept = Declarations(**{option: given}).names(columns)
                kept = {name: given.get(name) for name in kept} if isinstance(given, Mapping) else kept
            keywords |= {option: kept} if kept else {}
        return keywords

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            f"These are {len(self)} imputations, and this takes one table. Pass them to fit_terms, which pools "
            "them, or pass the original table with its gaps."
        )

    def __repr__(self) -> str:
        rows, columns = self.frames[0].shape if self.frames else (0, 0)
        return f"{len(self)} imputations of {rows:,} rows and {columns:,} columns"


def as_imputations(table: Any) -> Imputations | None:
    """The table if it is several: the result of `multiple_impute`, or a list of data frames from anywhere."""
    if isinstance(table, list | tuple) and table and all(map(is_frame, table)):
        return Imputations(tuple(map(as_frame, table)))
    return table if isinstance(table, Imputations) else None
