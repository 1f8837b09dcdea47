"""The degree of each ordered column's polynomials. It grows as far as the gradient at independence asks."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxhllm._util.arrays import chunks
from jaxhllm.data.ordering import Order, probes, smoothed_frequencies
from jaxhllm.data.table import Dataset

# Every column gets the first degree, and none more than the second.
_LEAST, _MOST = 3, 8
# A higher degree must explain this share of some other column's variance, however significant it is.
_LEAST_SHARE = 1e-3


def find_degrees(
    dataset: Dataset,
    level_counts: Float[np.ndarray, "variables levels"],
    asked: int | Mapping[Hashable, int] | None,
    total: Callable[[Any], Any],
) -> dict[int, int]:
    """The degree of each ordered column that varies, by its position. `total` sums over processes."""
    variables = dataset.variables
    ordered = [c for c, size in enumerate(variables.sizes) if variables.kind(c) != "nominal" and size > 1]
    if asked is not None and not isinstance(asked, Mapping):
        if set(variables.kinds) == {"nominal"}:
            raise ValueError(
                "degree= applies to ordered columns, and there is none. Name them with ordinal=."
            )
        return dict.fromkeys(ordered, asked)
    given = {variables.position(name): degree for name, degree in (asked or {}).items()}
    for column in given:
        if variables.kind(column) == "nominal":
            raise ValueError(
                f"degree= names {variables.names[column]!r}, which is nominal. Declare it with ordinal=."
            )
    needed = _needed(dataset, level_counts, [column for column in ordered if column not in given], total)
    return {column: (needed | given)[column] for column in ordered}


def _needed(
    dataset: Dataset, level_counts: np.ndarray, columns: list[int], total: Callable[[Any], Any]
) -> dict[int, int]:
    """The highest degree at which a score test finds each column related to another."""
    if not columns:
        return {}
    variables = dataset.variables
    frequencies = [
        smoothed_frequencies(counts[:size])
        for counts, size in zip(level_counts, variables.sizes, strict=True)
    ]
    tested = {
        column: Order.of(variables, column, frequencies[column]).polynomials(frequencies[column], _MOST)[
            :, _LEAST:
        ]
        for column in columns
    }
    others = {column: probes(variables, column, shares) for column, shares in enumerate(frequencies)}
    codes, counts = dataset.codes, dataset.counts
    own, other = (np.repeat(list(part), [m.shape[1] for m in part.values()]) for part in (tested, others))
    sums, squares = np.zeros((2, len(own), len(other)))
    for rows in chunks(len(counts), len(own) + len(other)):
        left, right = _at(tested, codes[rows]), _at(others, codes[rows])
        sums += (left.T * counts[rows]) @ right
        squares += (left.T**2 * counts[rows]) @ right**2
    sums, squares, observations = total(sums), total(squares), total(counts.sum())
    # Few of so many chi-squared statistics pass twice the logarithm of their number by chance.
    significant = sums**2 > (2 * np.log(max(sums.size, 1) / len(columns) + 1) + 4) * squares
    asks = (significant & (sums**2 > _LEAST_SHARE * observations**2) & (own[:, None] != other)).any(axis=1)
    return {
        column: _LEAST + int(np.flatnonzero(asks[own == column]).max(initial=-1)) + 1 for column in columns
    }


def _at(functions: Mapping[int, np.ndarray], codes: np.ndarray) -> Float[np.ndarray, "rows functions"]:
    """Each column's functions in these rows. They are zero where a cell is missing."""
    return np.hstack([np.pad(values, ((0, 1), (0, 0)))[codes[:, c]] for c, values in functions.items()])
