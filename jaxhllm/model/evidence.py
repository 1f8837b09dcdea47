"""What a query is conditioned on: users' levels, numbers and intervals as codes and likelihoods."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm._util.arrays import pad
from jaxhllm.data.bins import Bins
from jaxhllm.data.variables import MISSING, Variables, listed, plain
from jaxhllm.inference.engine import Engine, Likelihoods
from jaxhllm.inference.exact import Codes, impossible
from jaxhllm.model.answers import with_values
from jaxhllm.model.nodes import columns_of

# The levels, numbers or intervals of some columns, by name.
Given = Mapping[Any, Any] | pd.Series | None
# A model's engine for one call, given the likelihoods of any intervals.
Engines = Callable[[Likelihoods], Engine]


@dataclass(frozen=True, eq=False)
class Evidence:
    """A `given`, and the engine that answers under it."""

    variables: Variables
    engine: Engine
    codes: Int[np.ndarray, "1 variables"]
    values: dict[int, Any]
    """By variable, what was given where that says more than its code: a number, a rare label or an interval."""

    @classmethod
    def of(cls, engines: Engines, variables: Variables, given: Given, *, density: bool = False) -> Self:
        """Impossible evidence is refused. With `density` the engine weighs a bin per unit of its width."""
        if given is not None and not isinstance(given, Mapping | pd.Series):
            raise ValueError(f"given={given!r} has no levels. Pass a dict such as {{'smoker': 'yes'}}.")
        given = {} if given is None else dict(given.items())
        codes, likelihoods, values = np.full((1, len(variables)), MISSING, np.int16), {}, {}
        for name, label in given.items():
            variable = variables.position(name)
            name = variables.names[variable]
            if not isinstance(label, Hashable):
                raise ValueError(
                    f"given has {label!r} for column {name!r}. Give one level for each column, or a pd.Interval."
                )
            if pd.isna(label) is True:  # pyright: ignore[reportCallIssue, reportArgumentType]
                codes[0, variable] = variables.gap_code(variable)
            elif isinstance(label, pd.Interval) and (
                name in variables.bins or variables.find_code(variable, label) is None
            ):
                shares, values[variable] = _shares_inside(variables, variable, label), label
                if np.count_nonzero(shares) > 1:
                    likelihoods[variable] = shares
                else:
                    codes[0, variable] = shares.argmax()
            else:
                codes[0, variable] = code = variables.code(variable, label)
                rare = variables.rare.get(name)
                if name in variables.bins or (
                    rare and variables.levels[variable][code] == rare.level != label
                ):
                    values[variable] = label
        for name, bins in variables.bins.items() if density else ():
            if codes[0, variable := variables.position(name)] == MISSING:
                likelihoods[variable] = likelihoods.get(variable, 1.0) * _per_unit(
                    bins, variables.sizes[variable]
                )
        engine = engines(likelihoods)
        if impossible(engine.graph, codes)[0]:
            if (codes == MISSING).all() and not values:
                raise ValueError("The model's impossible cells rule out every state. Declare fewer of them.")
            stated = ", ".join(f"{name!r} = {plain(label)!r}" for name, label in given.items())
            raise ValueError(
                f"Cannot condition on {stated}: the model's impossible cells give it probability zero. "
                "Change or leave out one of these levels."
            )
        return cls(variables, engine, codes, values)

    def decode(self, codes: Codes, *, draw: bool, hidden: bool = False) -> pd.DataFrame:
        """Rows in the user's units, which have the given values exactly and lie inside the given intervals."""
        shown = self.variables if hidden else columns_of(self.variables)
        bins, exact = dict(shown.bins), {}
        for variable, value in self.values.items():
            name = self.variables.names[variable]
            if not isinstance(value, pd.Interval):
                exact[name] = value
            elif name in bins:
                bins[name] = bins[name].within(value)
        frame = replace(shown, bins=bins).decode(codes[:, : len(shown)], self.engine.rng if draw else None)
        for name, value in exact.items():
            repeated = pd.Series([_as_stored(shown, name, value)]).repeat(len(frame))
            frame[name] = with_values(frame[name], np.ones(len(frame), bool), repeated)
        return frame


def encode_rows(
    engine: Engine, variables: Variables, frame: pd.DataFrame, unknown: int | None = None
) -> Codes:
    """Rows to condition on, with the variable `unknown` left open. Impossible rows are refused."""
    codes = variables.encode(frame)
    if unknown is not None:
        # Its gaps would otherwise be evidence, in a model that has a level for gaps.
        codes[:, unknown] = MISSING
    ruled_out = np.flatnonzero(impossible(engine.graph, codes))
    if len(ruled_out):
        raise ValueError(
            f"Cannot condition on row(s) {listed(frame.index[ruled_out])}: the model's impossible cells give "
            "them probability zero. Correct or drop those rows."
        )
    return codes


def _shares_inside(
    variables: Variables, variable: int, interval: pd.Interval
) -> Float[np.ndarray, " levels"]:
    """How much of each level lies in the interval."""
    name, shares = variables.names[variable], np.zeros(variables.sizes[variable])
    levels, bins = (
        [level for level in variables.levels[variable] if level is not None],
        variables.bins.get(name),
    )
    try:
        shares[: len(levels)] = (
            [level in interval for level in levels] if bins is None else bins.shares(interval)
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"given has the interval {interval} for column {name!r}, whose values ({listed(levels, 3)}) cannot be "
            "compared with its ends. Give one level, or ends of the column's own type."
        ) from error
    if not shares.any():
        first, last = getattr(levels[0], "left", levels[0]), getattr(levels[-1], "right", levels[-1])
        raise ValueError(
            f"Column {name!r} had no values in {interval} during fitting: they ran from {first} to {last}. "
            "Widen the interval, or give a single value."
        )
    return shares


def _per_unit(bins: Bins, levels: int) -> Float[np.ndarray, " levels"]:
    """One over the spacing of the bins. A level for gaps counts as the narrowest."""
    spacings = np.gradient(bins.means) if len(bins) > 1 else np.zeros(1)
    # The bin of an infinite value repeats its neighbour's mean, and has no density.
    heights = np.where(spacings > 0, 1 / spacings.clip(1e-300), 0) * np.isfinite(bins.least)
    return pad(heights / heights.max(), levels, 1.0).clip(1e-12) if heights.any() else np.ones(levels)


def _as_stored(variables: Variables, name: Hashable, value: Any) -> Any:
    """A given value as its column would hold it, so that the text of a date or of a number becomes one."""
    bins = variables.bins.get(name)
    if bins is None or not (bins.scale.is_time or isinstance(value, str)):
        return value
    return bins.scale.values(bins.scale.numbers([value]))[0] if bins.scale.is_time else plain(float(value))
