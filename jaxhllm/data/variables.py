"""Variables and their levels: the link between users' labels and integer codes."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxhllm.data.bins import Bins
from jaxhllm.data.spelling import Lookup, folded

MISSING = -1

MAX_LEVELS, MOST_UNDECLARED_LEVELS = 500, 250
# Above this many, rare labels are merged, and whole numbers share bins.
MANY_LEVELS = 60
# Without a declaration, more distinct numbers than this are taken for measurements.
MAX_NOMINAL_NUMBERS = 15
# Among fewer labels than this, it says nothing that most occur once.
FEWEST_IDENTIFIERS = 12

Kind = Literal["nominal", "ordinal", "numeric"]


@dataclass(frozen=True, eq=False)
class RareLabels:
    """The labels that share one level of a column. A label that was never seen joins them."""

    level: str
    labels: tuple[Hashable, ...]
    shares: Float[np.ndarray, " labels"]

    def __contains__(self, label: Hashable) -> bool:
        return label in self._set

    @cached_property
    def _set(self) -> frozenset[Hashable]:
        return frozenset(self.labels)


@dataclass(frozen=True)
class Variables:
    """The names of the columns, and the labels of each one's levels. A level's code is its position."""

    names: tuple[Hashable, ...]
    levels: tuple[tuple[Hashable, ...], ...]
    kinds: tuple[Kind, ...] = field(default=(), kw_only=True, repr=False)
    """Those that are not given are nominal. A numeric column's levels are its bins, in order."""
    # The rest take no part in equality, so tables with the same levels still share compiled programs.
    dtypes: Mapping[Hashable, Any] = field(default_factory=dict, kw_only=True, compare=False, repr=False)
    """The pandas dtype that each column had, by name, where it is known."""
    frequencies: Mapping[Hashable, Float[np.ndarray, " levels"]] = field(
        default_factory=dict, kw_only=True, compare=False, repr=False
    )
    """Each level's share of its column's observations, by the column's name, where it is known."""
    bins: Mapping[Hashable, Bins] = field(default_factory=dict, kw_only=True, compare=False, repr=False)
    """Those of each numeric column, by name."""
    rare: Mapping[Hashable, RareLabels] = field(default_factory=dict, kw_only=True, compare=False, repr=False)
    """Those of each column that has a level for them, by name."""
    ignored: Mapping[Hashable, str] = field(default_factory=dict, kw_only=True, compare=False, repr=False)
    """Why each of the table's other columns was left out."""
    _contents: frozenset[Any] = field(init=False, hash=False, repr=False)
    """What the bins and the rare labels hold. It is compared, or `jit` would hand back those of another table."""

    def __post_init__(self) -> None:
        contents = [(name, bins.means.tobytes(), bins.steps.tobytes()) for name, bins in self.bins.items()]
        contents += [(name, rare.labels, rare.shares.tobytes()) for name, rare in self.rare.items()]
        object.__setattr__(self, "_contents", frozenset(contents))
        object.__setattr__(self, "kinds", self.kinds + ("nominal",) * (len(self.names) - len(self.kinds)))

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of levels of each variable."""
        return tuple(len(levels) for levels in self.levels)

    def kind(self, variable: int) -> Kind:
        return self.kinds[variable]

    def find(self, name: Hashable) -> int | None:
        """The position of a variable, if there is one of this name."""
        return self._positions.find(name)

    def position(self, name: Hashable) -> int:
        position = self.find(name)
        if position is None and name in self.ignored:
            raise ValueError(
                f"Column {name!r} was left out ({self.ignored[name]}). To keep it, name it in nominal= or "
                "numeric= when fitting."
            )
        if position is None:
            raise ValueError(f"There is no column {name!r} (columns: {listed(self.names)}). Check the name.")
        return position

    def subset(self, positions: Sequence[int]) -> Variables:
        """These variables alone, in this order."""
        names = self.named(positions)
        by_name: dict[str, Any] = {
            part: {name: getattr(self, part)[name] for name in names if name in getattr(self, part)}
            for part in ("dtypes", "frequencies", "bins", "rare")
        }
        levels, kinds = (tuple(every[place] for place in positions) for every in (self.levels, self.kinds))
        return Variables(names, levels, kinds=kinds, ignored=self.ignored, **by_name)  # pyright: ignore

    def named(self, positions: Iterable[int]) -> tuple[Hashable, ...]:
        return tuple(self.names[position] for position in positions)

    def encode(self, frame: pd.DataFrame) -> Int[np.ndarray, "rows variables"]:
        """The code of every cell, or `MISSING`. Columns are found by name, and others are ignored."""
        codes = np.empty((len(self), len(frame)), np.int16)
        for variable, (name, column) in enumerate(self.select(frame).items()):
            cells, labels = distinct_labels(column, name)
            codes[variable] = self.codes_of(variable, labels)[cells]
        return codes.T

    def decode(
        self, codes: Int[np.ndarray, "rows variables"], random: np.random.Generator | None = None
    ) -> pd.DataFrame:
        """The `labels` of rows of codes, with gaps where the codes are `MISSING`."""
        if codes.shape[1:] != (len(self),) or ((codes < MISSING) | (codes >= self.sizes)).any():
            raise ValueError(
                f"Codes need one column for each of the {len(self)} variables, with values from -1 up to "
                "its last level. Make them with model.encode or model.traceable.sample."
            )
        columns = {name: self.labels(place, codes[:, place], random) for place, name in enumerate(self.names)}
        # Outside a Series, pandas would take objects that are all text for its string dtype.
        objects = {
            name: pd.Series(cells, dtype=object) for name, cells in columns.items() if cells.dtype == object
        }
        return pd.DataFrame(columns | objects)

    def labels(
        self, variable: int, codes: Int[np.ndarray, " rows"], random: np.random.Generator | None = None
    ) -> Any:
        """The labels of one variable's codes, as a NumPy or pandas array of the dtype that its column had.

        A bin, or the level of rare labels, gives its most typical value, or with `random` a draw from its values.
        """
        name, codes = self.names[variable], np.asarray(codes, np.intp)
        if (bins := self.bins.get(name)) is not None:
            known = (codes >= 0) & (codes < len(bins))
            values = _typed(bins.values(codes[known], random).array, self.dtypes.get(name))
            return pd.api.extensions.take(values, np.where(known, known.cumsum() - 1, -1), allow_fill=True)
        if (rare := self.rare.get(name)) is not None:
            merged = np.flatnonzero(codes == self.levels[variable].index(rare.level))
            chosen = (
                random.choice(len(rare.shares), len(merged), p=rare.shares)
                if random
                else rare.shares.argmax()
            )
            codes = codes.copy()
            codes[merged] = self.sizes[variable] + chosen
        return pd.api.extensions.take(self._typed_labels[variable], codes, allow_fill=True)

    def select(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The frame's column for each variable, in the variables' order."""
        places = self.places_in(frame.columns)
        absent = [name for name, place in zip(self.names, places, strict=True) if place is None]
        if absent:
            raise ValueError(
                f"The rows lack the column(s) {listed(absent)}; they have {listed(frame.columns)}. "
                "Columns are matched by name, so pass a DataFrame with the names used in fitting."
            )
        return frame if places == list(range(frame.shape[1])) else frame.iloc[:, np.array(places, int)]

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
        label, name = plain(label), self.names[variable]
        if (bins := self.bins.get(name)) is not None and label is not None:
            if isinstance(label, pd.Interval):
                return self.levels[variable].index(label) if label in self.levels[variable] else None
            with suppress(TypeError, ValueError, OverflowError):
                return int(bins.codes([label])[0])
            # A file spells a bin as text.
            return self._codes[variable].find(label)
        rare = self.rare.get(name)
        code = None if rare is not None and label in rare else self._codes[variable].find(label)
        return self._codes[variable].find(rare.level) if rare is not None and code is None else code

    def code(self, variable: int, label: Hashable) -> int:
        """The code of one label, which must be known."""
        code = self.find_code(variable, label)
        if code is None and (bins := self.bins.get(self.names[variable])) is not None:
            raise ValueError(
                f"Column {self.names[variable]!r} is numeric, with values such as {bins.values(np.array([0]))[0]}, "
                f"but has {label!r}. Correct that value, or leave the cell empty."
            )
        if code is None:
            raise ValueError(
                f"Column {self.names[variable]!r} has level {label!r}, which was absent during fitting "
                f"(known: {listed(self.levels[variable])}). Declare all levels before fitting, by making "
                "the column a pandas Categorical."
            )
        return code

    def gap_code(self, variable: int) -> int:
        """The code of a missing cell. A fit with `missing="level"` has a level for them, labelled None."""
        return self.levels[variable].index(None) if None in self.levels[variable] else MISSING

    def codes_of(
        self, variable: int, labels: Iterable[Hashable], required: Bool[np.ndarray, " labels"] | bool = True
    ) -> Int[np.ndarray, " labels+1"]:
        """The codes of a column's distinct labels, followed by the code of a missing cell.

        An unknown label is an error if it is `required`, and otherwise gets `MISSING`.
        """
        name, codes, spellings = self.names[variable], [], {}
        if name in self.bins:
            # Only to name the value at fault, or where bins stand for values, is each label looked at in turn.
            with suppress(TypeError, ValueError, OverflowError):
                return np.append(self.bins[name].codes(labels), self.gap_code(variable)).astype(np.int16)
        shared = self.find_code(variable, self.rare[name].level) if name in self.rare else None
        for place, label in enumerate(map(plain, labels)):
            if not (required if isinstance(required, bool) else required[place]):
                code = self.find_code(variable, label)
                codes.append(MISSING if code is None else code)
                continue
            codes.append(self.code(variable, label))
            if name in self.bins or codes[-1] == shared:
                continue
            other = spellings.setdefault(codes[-1], label)
            if other is not label and folded(other) != folded(label):
                raise ValueError(
                    f"Column {self.names[variable]!r} has both {other!r} and {label!r}, but the model has "
                    f"one level for them, {self.levels[variable][codes[-1]]!r}. Spell them alike."
                )
        return np.array([*codes, self.gap_code(variable)], np.int16)

    @cached_property
    def _typed_labels(self) -> list[Any]:
        """Each column's levels, followed by its rare labels. One of those stands in for their own level."""
        typed = []
        for name, levels in zip(self.names, self.levels, strict=True):
            if (rare := self.rare.get(name)) is not None:
                levels = [rare.labels[0] if level == rare.level else level for level in levels + rare.labels]
            typed.append(None if name in self.bins else _typed(list(levels), self.dtypes.get(name)))
        return typed

    @cached_property
    def _positions(self) -> Lookup:
        return Lookup(self.names)

    @cached_property
    def _codes(self) -> list[Lookup]:
        return [Lookup(levels) for levels in self.levels]


def _typed(values: Any, dtype: Any) -> Any:
    column = pd.Series(values, dtype=dtype)
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def find_column(name: Hashable, columns: Sequence[Hashable] | pd.Index) -> Hashable:
    """The column of this name, as `columns` spells it."""
    return columns[Variables(tuple(columns), ()).position(name)]


def distinct_labels(column: Any, name: Hashable) -> tuple[Int[np.ndarray, " rows"], Any]:
    """Each cell's place among the column's distinct labels (-1 where it is missing), and those labels."""
    try:
        # The bare array is several times quicker than its Series on a short column.
        cells, labels = pd.factorize(getattr(column, "array", column))
    except TypeError as error:
        raise ValueError(
            f"Column {name!r} holds values that cannot be labels ({error}). Use text, numbers or booleans."
        ) from error
    # A whole table of these is kept at once, so each takes the smallest type with a value to spare.
    return cells.astype(np.min_scalar_type(-len(labels) - 2)), labels


def factorize(column: Any, name: Hashable) -> tuple[Int[np.ndarray, " rows"], list[Hashable]]:
    """`distinct_labels`, with the labels as Python values."""
    cells, labels = distinct_labels(column, name)
    return cells.astype(np.intp), [plain(label) for label in labels]


def plain(label: Any) -> Hashable:
    """A label as a Python value. 1.0 becomes 1, because pandas makes floats of a column with gaps."""
    if isinstance(label, np.datetime64 | np.timedelta64):
        # In nanoseconds, item() would give an integer.
        return pd.Timestamp(label) if isinstance(label, np.datetime64) else pd.Timedelta(label)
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
