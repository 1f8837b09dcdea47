"""What the cells of a CSV file mean: labels, numbers or missing values. Each distinct text is read once."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm.data.scales import is_date_text
from jaxhllm.data.spelling import Lookup, folded, narrow, tidy
from jaxhllm.data.variables import FEWEST_IDENTIFIERS, MAX_NOMINAL_NUMBERS, listed
from jaxhllm.io.csv import Sheet, unguarded

# Only programs write these, and only for a value that they lack.
_NO_VALUE = re.compile(
    r"|NaN|nan|<NA>|NaT|Err:\d{3}|#(N/[AD]|NV|GETTING_DATA|NAME\?|NOM\?|¿NOMBRE\?)"
    r"|#¡?(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD|BLOCKED|BUSY|CONNECT|UNKNOWN|PYTHON|ERROR|WERT|BEZUG|ZAHL"
    r"|ÜBERLAUF|VALEUR|NOMBRE|VALOR)!"
)
# These may be labels too.
_MAYBE_MISSING = {"NA", "N/A", "n/a", "NULL", "?", "."}
_MISSING_AMONG_NUMBERS = {"na", "n/a", "n.a.", "nan", "null", "?", "."}
_SHORT_WORDS = {"no", "ok", "ja", "si", "sí"}
_INITIALS = ({"y", "n"}, {"t", "f"}, {"m", "f"})
_GENOTYPE = re.compile(r"(([a-z])\2)+")
_CODE = re.compile(r"[A-Z]{2,5}")
_UNIT = re.compile("[$€£¥₹%]")
_NEGATIVE = re.compile(r"^\(([\d.,]+)\)$|^([\d.,]+)-$")
# Among more distinct numbers than this, 1.1 and 1.10 are measurements and not codes.
_MOST_CODES = 60


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    """A leading zero, a 16th digit or a bare exponent (1E5) makes a code, which stays text."""
    whole = rf"(?:0|[1-9][0-9]{{0,14}}|[1-9][0-9]{{0,2}}(?:[{thousands} '\u2019][0-9]{{3}}){{1,4}})"
    fraction = rf"(?:{whole}[{decimal}][0-9]*|[{decimal}][0-9]+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[eE][+-][0-9]+)?|{fraction}(?:[eE][+-]?[0-9]+)?|[Ii]nf(?:inity)?)")


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TO_PYTHON = {".": str.maketrans("", "", ", '\u2019"), ",": str.maketrans(",", ".", ". '\u2019")}


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _NUMBERS.values())


@dataclass(frozen=True, eq=False)
class Column:
    """The cells of one column, as places in a list of their distinct texts."""

    name: str
    raw: list[str]
    codes: Int[np.ndarray, " rows"]
    measurements: Float[np.ndarray, " rows"] | None = None
    """The values, if pandas has read them as numbers. One of their texts then stands for them all."""

    @classmethod
    def of(cls, name: str, cells: pd.Series) -> Column:
        name = unguarded(tidy(name))
        if cells.dtype == "category":
            return cls(name, cells.cat.categories.tolist(), cells.cat.codes.to_numpy())
        return cls(name, ["0.5", ""], cells.isna().to_numpy(np.int8), cells.to_numpy())

    @cached_property
    def texts(self) -> list[str]:
        """The raw texts without stray spaces. Line breaks inside them stay."""
        joined = "".join(self.raw)
        if joined.isascii() and joined.isprintable() and " " not in joined and "'" not in joined:
            return self.raw
        return [unguarded("\n".join(map(tidy, text.split("\n"))).strip()) for text in self.raw]

    @cached_property
    def tally(self) -> dict[str, int]:
        """How many rows have each text, apart from those that never stand for a value."""
        tally: dict[str, int] = defaultdict(int)
        for text, count in zip(self.texts, np.bincount(self.codes).tolist(), strict=False):
            if count and not _NO_VALUE.fullmatch(text):
                tally[text] += count
        return dict(tally)

    def cell(self, row: int) -> str:
        return self.texts[self.codes[row]]

    def without(self, rows: Int[np.ndarray, " dropped"]) -> Column:
        measurements = None if self.measurements is None else np.delete(self.measurements, rows)
        return Column(self.name, self.raw, np.delete(self.codes, rows), measurements)


def interpret(
    columns: Sequence[Column],
    sheet: Sheet,
    *,
    na: Collection[str] | None,
    decimal: str | None,
    levels: Mapping[Hashable, Sequence[Hashable]],
) -> tuple[dict[str, pd.Index], list[str]]:
    """Each column's values, and a phrase for each label that stands for several spellings."""
    marks = [decimal] if decimal else ["."] if sheet.separator == "," else [".", ","]
    readings = [_as_numbers(column, marks, na) for column in columns]
    # What one column makes plain holds for the whole file.
    shown_marks = {next(iter(numbers)) for numbers in readings if len(numbers) == 1}
    shown_missing = {
        text
        for column, by_mark in zip(columns, readings, strict=True)
        for numbers in by_mark.values()
        for text in column.tally.keys() - numbers.keys()
    }
    # R quotes every label and leaves a missing value bare, which settles what NA means.
    from_r = na is None and sheet.quotes_words and any("NA" in column.raw for column in columns)

    values, merged, faults, names, known_levels = {}, [], [], Lookup(levels), list(levels.values())
    for column, by_mark in zip(columns, readings, strict=True):
        if column.measurements is not None:
            values[column.name] = pd.Index(column.measurements)
            continue
        place = names.find(column.name)
        known = set() if place is None else {level for level in known_levels[place] if isinstance(level, str)}
        if from_r:
            column = replace(column, raw=["" if raw == "NA" else raw for raw in column.raw])
        doubtful = _MAYBE_MISSING - known - ({"NA"} if from_r else set())
        try:
            if by_mark and known.isdisjoint(column.texts):
                meaning = _choose_numbers(column, by_mark, shown_marks, sheet.separator)
            elif levels and place is None:
                # The model ignores this column, so nothing in it is worth refusing.
                meaning = {text: text for text in column.tally}
            elif _is_dates_or_names(column):
                meaning = {text: text for text in column.tally.keys() - (doubtful if na is None else na)}
            else:
                missing = (
                    na
                    if na is not None
                    else doubtful
                    if levels
                    else _missing(column, doubtful, shown_missing)
                )
                meaning = _as_labels(column, set(missing), known)
                merged += _merged_spellings(column, meaning)
        except ValueError as error:
            faults.append(str(error))
            continue
        # A model's level is kept even if it has stray spaces, or looks like a missing value.
        kept = {level: level for level in known.difference(na or ())}
        meaning = {**meaning, **kept}
        cells = [
            kept.get(unguarded(raw), meaning.get(text))
            for raw, text in zip(column.raw, column.texts, strict=True)
        ]
        values[column.name] = _spread(cells, column.codes)
    if faults:
        raise ValueError("\n".join(faults))
    return values, merged


def _is_dates_or_names(column: Column) -> bool:
    """Whether the texts are dates, or nearly all distinct. Their spellings then need no merging, and NA is a gap."""
    texts = column.tally.keys() - _MAYBE_MISSING
    if len(texts) >= FEWEST_IDENTIFIERS and len(texts) > 0.9 * sum(column.tally[text] for text in texts):
        return True
    return len(texts) > MAX_NOMINAL_NUMBERS and all(map(is_date_text, sorted(texts)[:: len(texts) // 10]))


def _merged_spellings(column: Column, labels: Mapping[str, Hashable]) -> list[str]:
    others = defaultdict(list)
    for text, label in labels.items():
        if isinstance(label, str) and text != label:
            others[label].append(text)
    return [f"{listed(texts, 3)} as {label!r} in column {column.name!r}" for label, texts in others.items()]


def _spread(cells: Sequence[Hashable], codes: Int[np.ndarray, " rows"]) -> pd.Index:
    """One value for each row, with the type that pandas would give the rows' values."""
    used = np.bincount(codes, minlength=len(cells)) > 0
    distinct = pd.Index(
        [np.nan if cell is None else cell for cell, keep in zip(cells, used, strict=True) if keep]
    )
    return distinct.take(codes if used.all() else (np.cumsum(used) - 1)[codes])


def _as_numbers(
    column: Column, marks: Sequence[str], na: Collection[str] | None
) -> dict[str, dict[str, float]]:
    """For each decimal mark under which the column holds only numbers, the value of each text."""
    if na is None:
        texts = [text for text in column.tally if text.lower() not in _MISSING_AMONG_NUMBERS]
    else:
        texts = [text for text in column.tally if text not in na]
    plain = texts if all(map(str.isascii, texts)) else list(map(narrow, texts))
    # A few amounts may be labels, which keep their signs.
    plain = _without_accounting(plain) if len(texts) > MAX_NOMINAL_NUMBERS else plain
    return {
        mark: dict(zip(texts, map(float, "\n".join(plain).translate(_TO_PYTHON[mark]).split()), strict=True))
        for mark in marks
        if texts and all(map(_NUMBERS[mark].fullmatch, plain))
    }


def _without_accounting(texts: list[str]) -> list[str]:
    """Amounts without the sign of a currency or of percent that all share, and with any minus in front."""
    if (unit := _UNIT.search(texts[0])) and all(unit[0] in text for text in texts):
        texts = [re.sub(f" ?{re.escape(unit[0])} ?", "", text, count=1) for text in texts]
    if any(text.endswith((")", "-")) for text in texts):
        texts = [_NEGATIVE.sub(r"-\1\2", text) for text in texts]
    return texts


def _choose_numbers(
    column: Column, readings: dict[str, dict[str, float]], shown_marks: set[str], separator: str
) -> Mapping[str, float]:
    numbers = next(iter(readings.values()))
    if len(readings) > 1 and readings["."] != readings[","]:
        text = next(text for text in numbers if readings["."][text] != readings[","][text])
        if len(shown_marks) == 1:
            numbers = readings[min(shown_marks)]
        elif separator == ";" or "," in text:
            raise ValueError(
                f"Column {column.name!r} has {text!r}, which may be {readings['.'][text]:g} or "
                f"{readings[','][text]:g}. Give the decimal mark: decimal=',' or decimal='.' in "
                "hllm.read_csv, or --decimal on the command line."
            )
    if len(numbers) <= _MOST_CODES:
        _refuse_merging_codes(column.name, numbers)
    if all(value.is_integer() and abs(value) < 2**53 for value in numbers.values()):
        return {text: int(value) for text, value in numbers.items()}
    return numbers


def _refuse_merging_codes(name: str, numbers: Mapping[str, float]) -> None:
    for text, value in numbers.items():
        if not value.is_integer() and numbers.get(text + "0") == value:
            raise ValueError(
                f"Column {name!r} has both {text} and {text}0, which may be one number or two codes. "
                "Spell them alike, or put a letter before each code."
            )


def _missing(column: Column, marks: set[str], shown_missing: set[str]) -> set[str]:
    """Which of NA, ? and their like stand for a missing value in a column of text."""
    doubtful = marks & column.tally.keys()
    others = column.tally.keys() - doubtful
    if {text.lower() for text in others} <= {"true", "false"}:
        return doubtful
    missing = doubtful & shown_missing
    if "NA" in doubtful and all(map(_CODE.fullmatch, others)):
        # Among codes it is Namibia or North America, unless this file also writes it for missing values.
        missing -= {"NA"}
        doubtful -= {"NA"} - shown_missing
    if doubtful - missing:
        text = min(doubtful - missing)
        raise ValueError(
            f"Column {column.name!r} has {text!r}, which may be a label or a missing value. Say which: "
            f"hllm.read_csv(file, na=[{text!r}]) or --na {text!r} makes it missing, and na=[] or --na '' "
            "keeps it as a label."
        )
    return missing


def _as_labels(column: Column, missing: set[str], known: set[str]) -> Mapping[str, Hashable]:
    """The label of each text: the most common of its spellings."""
    spellings = defaultdict(list)
    for text in sorted(column.tally.keys() - missing - known):
        spellings["\n".join(map(folded, text.split("\n")))].append(text)
    if spellings.keys() <= {"true", "false"} and not known:
        return {text: key == "true" for key, texts in spellings.items() for text in texts}
    initials = any(spellings.keys() <= pair for pair in _INITIALS)
    genotypes = all(map(_GENOTYPE.fullmatch, spellings))
    labels = {}
    for key, texts in spellings.items():
        if genotypes or known:
            # Case tells AA from Aa. And a model's levels are a better guide than frequency.
            labels |= {text: text for text in texts}
            continue
        differ_in_case = len({narrow(text).rstrip(".") for text in texts}) > 1 and key.islower()
        if differ_in_case and len(key) <= 2 and not (initials or key in _SHORT_WORDS):
            raise ValueError(
                f"Column {column.name!r} has both {texts[0]!r} and {texts[-1]!r}, which may be one level or "
                "two. Spell them alike, rename one, or pass a DataFrame, whose labels are kept as they are."
            )
        labels |= dict.fromkeys(texts, max(texts, key=lambda text: (column.tally[text], -len(text))))
    return labels
