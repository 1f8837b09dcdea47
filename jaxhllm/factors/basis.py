"""The functions of one variable from which all terms are built.

An energy is a polynomial in these *features*. Full and contrast tables use each variable's Helmert
contrasts. Ising tables use the indicator of each label, and multiply only indicators of the same label,
so the features fall into one *channel* per label. Contrasts have a single channel, and so have the
standardized features of `standardized.py`.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm._util.arrays import AnyArray, ragged, starts
from jaxhllm.factors.standardized import Standardized


@cache
def helmert(size: int) -> Float[np.ndarray, "size size"]:
    """Orthogonal columns with a mean square of one. The first is constant; the others sum to zero.

    >>> helmert(2).tolist()
    [[1.0, -1.0], [1.0, 1.0]]
    """
    level, column = np.ogrid[:size, :size]
    matrix = np.where(column == 0, 1.0, (level == column) * column - (level < column))
    return matrix / np.sqrt(np.mean(matrix**2, axis=0))


def strides(sizes: tuple[int, ...]) -> Int[np.ndarray, " variables"]:
    """How far apart neighbouring levels of each variable lie in a flattened table."""
    return (prod(sizes) // np.cumprod(sizes, dtype=np.int64)).astype(np.int32)


class Contrasts(NamedTuple):
    """The basis of a nominal column in full and contrast tables."""

    size: int

    @property
    def matrix(self) -> Float[np.ndarray, "channels levels 1+width"]:
        """The value of the constant, and then of each feature, at each level."""
        return helmert(self.size)[None]


class Indicators(NamedTuple):
    """The basis of a column in Ising tables: in each label's channel, whether the column has that label."""

    labels: tuple[int, ...]
    """The channel of each level."""
    channels: int

    @property
    def matrix(self) -> Float[np.ndarray, "channels levels 1+width"]:
        indicators = np.arange(self.channels)[:, None] == self.labels
        return np.stack([np.ones(indicators.shape), indicators], axis=2)


# `Basis` asks only for their `matrix`. Compiled programs are looked up by the hash of the first two.
type ColumnBasis = Contrasts | Indicators | Standardized


@dataclass(frozen=True)
class Basis:
    """The features of some variables, numbered by channel and then by variable.

    Feature `a` of variable `i` in channel `c` has the number `c * width + first[i] + a`. The constant has the
    number `features`.
    """

    columns: tuple[ColumnBasis, ...]
    tally: tuple[int, ...] | None = None
    """If the energy depends on how many variables are *on*, the level that counts for each, or -1."""

    @cached_property
    def matrices(self) -> list[Float[np.ndarray, "channels levels 1+width"]]:
        """For each variable, the value of the constant and of its features at each level."""
        return [column.matrix for column in self.columns]

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of levels of each variable."""
        return tuple(matrix.shape[1] for matrix in self.matrices)

    @cached_property
    def is_ising(self) -> bool:
        return any(isinstance(column, Indicators) for column in self.columns)

    @cached_property
    def is_standardized(self) -> bool:
        """If so, the features may be too few to carry the main effects, which get a coefficient for each level."""
        return any(isinstance(column, Standardized) for column in self.columns)

    @cached_property
    def without_frequencies(self) -> Basis:
        """A basis for the same levels that tables with other rows share, to be held fixed in compiled code."""
        return Basis(tuple(map(Contrasts, self.sizes)), self.tally) if self.is_standardized else self

    @cached_property
    def tallied(self) -> int:
        """How many variables can be on."""
        return sum(level >= 0 for level in self.tally or ())

    def on(self, codes: Int[AnyArray, "variables rows"]) -> Bool[AnyArray, "variables rows"]:
        """Whether each cell counts for the tally."""
        levels = np.array(self.tally, codes.dtype)[:, None]
        return (codes == levels) & (levels >= 0)

    @cached_property
    def channels(self) -> int:
        return max(map(len, self.matrices), default=1)

    @cached_property
    def widths(self) -> Int[np.ndarray, " variables"]:
        """How many features each variable has in a channel."""
        return np.array([matrix.shape[2] - 1 for matrix in self.matrices], np.int64)

    @cached_property
    def first(self) -> Int[np.ndarray, " variables"]:
        """The number of each variable's first feature in a channel."""
        return starts(self.widths)

    @cached_property
    def width(self) -> int:
        return int(self.widths.sum())

    @cached_property
    def features(self) -> int:
        return self.channels * self.width

    @cached_property
    def owners(self) -> Int[np.ndarray, " width"]:
        """The variable of each feature of a channel."""
        return ragged(self.widths)[0]

    @cached_property
    def states(self) -> int:
        """The number of joint states. It can be too large for a float."""
        return prod(self.sizes)

    @property
    def grid_cells(self) -> int:
        """The size of the arrays that a loss over all states goes through."""
        return self.states * self.channels

    @cached_property
    def feature_owners(self) -> Int[np.ndarray, " features"]:
        """The variable of each feature of all channels."""
        return np.tile(self.owners, self.channels)

    @cached_property
    def values(self) -> Float[np.ndarray, "features levels"]:
        """The value of every feature at each level of its variable, padded with zeros."""
        values = np.zeros((self.channels, self.width, max(self.sizes, default=1)))
        for matrix, first, width, size in zip(
            self.matrices, self.first, self.widths, self.sizes, strict=True
        ):
            values[:, first : first + width, :size] = matrix[:, :, 1:].swapaxes(1, 2)
        return values.reshape(self.features, values.shape[2])

    @cached_property
    def projections(self) -> Float[np.ndarray, "features levels"]:
        """What each level's main effect adds to each feature's coefficient, unless the basis is standardized."""
        return self.values / np.maximum(np.sum(self.values**2, axis=1, keepdims=True), 1)

    def shared_channels(self, terms: Int[np.ndarray, "terms depth"]) -> Bool[np.ndarray, "terms channels"]:
        """Whether all variables of each term have the label of each channel."""
        return self._present[terms].all(axis=1)

    @cached_property
    def _present(self) -> Bool[np.ndarray, "variables+1 channels"]:
        present = self.values.any(axis=1).reshape(self.channels, self.width)[:, self.first].T
        return np.vstack([present, np.ones(self.channels, bool)])

    def moments(
        self, frequencies: Float[np.ndarray, "variables levels"], power: int
    ) -> Float[np.ndarray, " features"]:
        """The mean of a power of each feature, when the levels have these frequencies."""
        return np.sum(frequencies[self.feature_owners, : self.values.shape[1]] * self.values**power, axis=1)
