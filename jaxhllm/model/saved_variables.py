"""Variables as JSON. Every release must open the files in tests/io/saved, so these names can never change."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, get_args

import numpy as np
import pandas as pd

from jaxhllm.data.bins import Bins
from jaxhllm.data.scales import Form, Scale
from jaxhllm.data.variables import Kind, RareLabels, Variables
from jaxhllm.io.archive import require, require_known
from jaxhllm.io.codecs import decode, encode

_PROPERTIES = ("name", "levels", "dtype", "ordered", "categories", "frequencies", "kind", "bins", "rare")
_BIN_ARRAYS = ("least", "greatest", "means", "steps", "common", "common_shares")


def encode_variables(variables: Variables) -> list[dict[str, Any]]:
    """Each variable as a JSON object."""
    _check_variables(variables)
    entries = []
    for variable, name in enumerate(variables.names):
        try:
            entries.append(_encode_variable(variables, variable))
        except ValueError as error:
            raise ValueError(
                f"in column {name!r}, {error}. Convert it to text or a number before fitting"
            ) from None
    return entries


def decode_variables(entries: Sequence[dict[str, Any]]) -> Variables:
    """The inverse of `encode_variables`. Format version 1 has no kinds, and all its columns are nominal."""
    names = tuple(decode(entry["name"]) for entry in entries)
    levels = tuple(tuple(map(decode, entry["levels"])) for entry in entries)
    kinds = tuple(entry.get("kind", "nominal") for entry in entries)
    require_known(kinds, get_args(Kind), "a column of the kind")
    dtypes, frequencies, bins, rare = {}, {}, {}, {}
    for name, labels, kind, entry in zip(names, levels, kinds, entries, strict=True):
        require_known(entry, _PROPERTIES, "a variable with the property")
        require(("bins" in entry) == (kind == "numeric"), f"the bins of column {name!r} do not fit its kind")
        values = [label for label in labels if label is not None]
        if "bins" in entry:
            bins[name] = _decode_bins(entry["bins"], name, len(values))
            values = bins[name].values(np.arange(len(values))).array
        if "rare" in entry:
            rare[name] = _decode_rare(entry["rare"], name, labels)
            values = [label for label in values if label != rare[name].level] + list(rare[name].labels)
        dtypes[name] = _decode_dtype(entry, values)
        if "frequencies" in entry:
            frequencies[name] = _shares(entry["frequencies"], len(labels), name)
    variables = Variables(
        names, levels, kinds=kinds, dtypes=dtypes, frequencies=frequencies, bins=bins, rare=rare
    )
    _check_variables(variables)
    return variables


def _check_variables(variables: Variables) -> None:
    require(0 < len(variables) == len(set(variables.names)), "it has no columns, or two with one name")
    for name, levels in zip(variables.names, variables.levels, strict=True):
        require(0 < len(levels) == len(set(levels)), f"column {name!r} has no levels, or one twice")


def _encode_variable(variables: Variables, variable: int) -> dict[str, Any]:
    name, levels = variables.names[variable], variables.levels[variable]
    entry = {"name": encode(name), "levels": list(map(encode, levels)), "kind": variables.kind(variable)}
    if isinstance(dtype := variables.dtypes.get(name), pd.CategoricalDtype):
        entry |= {"dtype": str(dtype.categories.dtype), "ordered": bool(dtype.ordered)}
        if list(dtype.categories) != [level for level in levels if level is not None]:
            entry["categories"] = list(map(encode, dtype.categories))
    elif dtype is not None:
        entry["dtype"] = str(dtype)
    if name in variables.frequencies:
        entry["frequencies"] = variables.frequencies[name].tolist()
    if (bins := variables.bins.get(name)) is not None:
        entry["bins"] = {part: list(map(encode, getattr(bins, part))) for part in _BIN_ARRAYS}
        entry["bins"]["scale"] = encode(bins.scale, Scale)
    if (rare := variables.rare.get(name)) is not None:
        labels = list(map(encode, rare.labels))
        entry["rare"] = {"level": rare.level, "labels": labels, "shares": rare.shares.tolist()}
    return entry


def _decode_bins(entry: dict[str, Any], name: Hashable, count: int) -> Bins:
    require_known(entry, (*_BIN_ARRAYS, "scale"), "bins with the property")
    scale = decode(entry["scale"], Scale)
    require_known([scale.form], get_args(Form), "numbers of the form")
    kind = np.dtype(scale.dtype).kind
    number = float if kind == "f" else np.int64
    least, greatest, means, steps, common, shares = (
        np.array(list(map(decode, entry.get(part, ()))), dtype)
        for part, dtype in zip(_BIN_ARRAYS, [number, number, float, np.int64, number, float], strict=True)
    )
    require(
        kind in "ifmM"
        and least.shape == greatest.shape == means.shape == steps.shape == (count,)
        and (least <= greatest).all()
        and (greatest[:-1] < least[1:]).all()
        and np.isfinite(means).all()
        and steps.min() >= 0
        and common.shape == shares.shape
        and (np.append(least[0], common)[:-1] <= common).all()
        and (shares >= 0).all(),
        f"the bins of column {name!r} do not fit its levels",
    )
    return Bins(scale, least, greatest, means, steps, common, shares)


def _decode_rare(entry: dict[str, Any], name: Hashable, levels: Sequence[Hashable]) -> RareLabels:
    require_known(entry, ("level", "labels", "shares"), "rare labels with the property")
    require(entry["level"] in levels, f"column {name!r} has no level for its rare labels")
    labels = tuple(map(decode, entry["labels"]))
    return RareLabels(entry["level"], labels, _shares(entry["shares"], len(labels), name))


def _shares(numbers: Any, count: int, name: Hashable) -> np.ndarray:
    shares = np.array(numbers, float)
    fits = shares.shape == (count,) and shares.min() >= 0 and np.isclose(shares.sum(), 1)
    require(fits, f"the frequencies of column {name!r} do not fit its levels")
    return shares


def _decode_dtype(entry: dict[str, Any], values: Any) -> Any:
    """A Categorical is saved as the dtype of its categories, and whether they are `ordered`."""
    values, dtype = list(map(decode, entry["categories"])) if "categories" in entry else values, None
    # Some dtypes need pyarrow, or cannot be made from their names. The values still have their own types.
    with suppress(KeyError, ImportError, NotImplementedError, TypeError, ValueError):
        named = pd.api.types.pandas_dtype(entry["dtype"])
        # The name of a fixed-width dtype could ask for any amount of memory.
        if not isinstance(named, np.dtype) or named.kind not in "SUV":
            dtype = pd.Series(values, dtype=named).dtype
    if "ordered" in entry:
        return pd.CategoricalDtype(pd.Index(pd.Series(values, dtype=dtype)), entry["ordered"])
    return dtype
