"""Checks of the values that users give for options."""

from math import isfinite
from numbers import Integral, Real
from typing import Any, get_args


def check_choice(option: str, value: Any, choices: Any) -> None:
    """`choices` is a `Literal` type, or a collection of names."""
    names = get_args(choices) or tuple(choices)
    if not isinstance(value, str) or value not in names:
        raise ValueError(f"{option}={value!r} is not known. Use one of {', '.join(map(repr, names))}.")


def check_number(option: str, value: Any, *, positive: bool = False) -> float:
    """The value as a float. It may be a Python, NumPy or JAX scalar."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(number, Real) and not isinstance(number, bool):
        number = float(number)
        if isfinite(number) and (number > 0 or (number == 0 and not positive)):
            return number
    wanted = "above zero" if positive else "that is not negative"
    raise ValueError(f"{option}={value!r} is not allowed. Pass a finite number {wanted}.")


def check_confidence(confidence: Any) -> None:
    if not isinstance(confidence, Real) or not 0 < float(confidence) < 1:
        raise ValueError(f"confidence={confidence!r} is not allowed. Pass a number between 0 and 1.")


def check_count(option: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{option}={value!r} is not allowed. Pass a whole number of at least {least}.")
