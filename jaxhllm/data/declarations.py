"""What users say about their columns: `ordinal=`, `nominal=`, `numeric=` and `ignore=`."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypedDict

from jaxhllm.data.variables import Variables, listed

# One column's name, or several.
type Names = Hashable | Iterable[Hashable]


class KindKeywords(TypedDict, total=False):
    """The keywords of every learner that reads a table."""

    ordinal: Names | Mapping[Hashable, Sequence[Hashable]]
    nominal: Names
    numeric: Names
    ignore: Names


@dataclass(frozen=True)
class Declarations:
    """The columns whose kinds are not left to their types."""

    ordinal: Names | Mapping[Hashable, Sequence[Hashable]] = ()
    """A dict gives each column's levels in their order."""
    nominal: Names = ()
    numeric: Names = ()
    ignore: Names = ()

    def __post_init__(self) -> None:
        for option in fields(self):
            # The names are gone through more than once.
            if isinstance(given := getattr(self, option.name), Iterator):
                object.__setattr__(self, option.name, list(given))

    @classmethod
    def of(cls, options: Any) -> Self:
        """From a learner's `**kinds`, or from an object that has the four as attributes."""
        names = [option.name for option in fields(cls)]
        if not isinstance(options, Mapping):
            return cls(*(getattr(options, name) for name in names))
        for name in options.keys() - names:
            raise TypeError(f"Got an unexpected keyword argument {name!r}.")
        return cls(**options)

    def names(self, columns: Sequence[Hashable]) -> list[Hashable]:
        """Those of these columns that any keyword names."""
        known = Variables(tuple(columns), ())
        places = {place for _, _, place in self._entries(known)}
        return list(known.named(sorted(places - {None})))  # pyright: ignore[reportArgumentType]

    def by_column(self, columns: Sequence[Hashable]) -> tuple[dict[int, str], dict[int, Sequence[Hashable]]]:
        """By position, the keyword that names each declared column, and the levels that `ordinal` lists."""
        known, keywords, orders, faults = Variables(tuple(columns), ()), {}, {}, []
        for keyword, name, place in self._entries(known):
            if place is None:
                faults.append(f"{keyword}= names {name!r}, which is no column (columns: {listed(columns)}).")
            elif keywords.setdefault(place, keyword) != keyword:
                faults.append(f"Column {name!r} is in both {keywords[place]}= and {keyword}=.")
            elif (
                keyword == "ordinal" and isinstance(self.ordinal, Mapping) and self.ordinal[name] is not None
            ):
                orders[place] = list(self.ordinal[name])
        if faults:
            raise ValueError(" ".join([*faults, "Check the names."]))
        return keywords, orders

    def _entries(self, known: Variables) -> Iterator[tuple[str, Any, int | None]]:
        """Each keyword with each name that it gives, and that column's position."""
        for keyword in (option.name for option in fields(self)):
            given = getattr(self, keyword)
            single = isinstance(given, str) or not isinstance(given, Iterable)
            names = [given] if single or (isinstance(given, tuple) and given in known.names) else given
            for name in () if given is None else names:
                yield keyword, name, known.find(name) if isinstance(name, Hashable) else None


NO_DECLARATIONS = Declarations()
