"""The columns' bases as arrays, so that tables of a similar shape share one compiled program."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import NOWHERE, PRECISION, AnyArray, pad, take
from jaxhllm.factors.basis import Basis
from jaxhllm.factors.layout import Layout
from jaxhllm.losses.conditionals import LogOdds, buckets
from jaxhllm.losses.interface import Padding

# The softmax costs each level about as much as this many features do.
_SOFTMAX_COST = 16


class Bucket(eqx.Module):
    """Variables that are padded to one number of levels and of features."""

    features: Int[AnyArray, "variables width"] | None
    """The numbers of each one's features. None if they simply follow one another from `first` on."""
    odds: Float[AnyArray, "variables width levels-1"]
    """Each feature's value at each later level, less that at level 0. Padding is zero."""
    offsets: Int[AnyArray, "variables levels"] | None
    """Where each level's main effect is among the coefficients, if the features do not carry it."""
    first: int = eqx.field(static=True)

    @classmethod
    def of(cls, layout: Layout, variables: slice, levels: int, least_width: int) -> Self:
        basis = layout.basis
        first, widths = basis.first[variables], basis.widths[variables]
        place = np.arange(max(widths.max(), least_width))
        features = np.minimum(place, widths[:, None] - 1) + first[:, None]
        features = features[:, None, :] + basis.width * np.arange(basis.channels)[:, None]
        values = (
            pad(basis.values.T[:levels], levels).T[features] * (place < widths[:, None])[:, None, :, None]
        )
        odds = (values[..., 1:] - values[..., :1]).reshape(len(first), -1, levels - 1)
        in_a_row = basis.channels == 1 and (widths == len(place)).all() and (least_width == 1)
        offsets = layout.offset_places
        return cls(
            None if in_a_row else features.reshape(len(first), -1).astype(np.int32),
            odds,
            None if offsets is None else pad(offsets.T[:levels], levels, NOWHERE).T[variables],
            int(first[0]) if in_a_row else 0,
        )

    def log_odds(self, fields: Float[Array, "features rows"]) -> Float[Array, "variables levels-1 rows"]:
        """They are linear in a variable's fields, with the differences of its features as weights."""
        odds, (variables, width, _) = jnp.asarray(self.odds, fields.dtype), self.odds.shape
        if self.features is None:
            gathered = fields[self.first : self.first + variables * width].reshape(variables, width, -1)
        else:
            gathered = take(fields, self.features)
        if width == 1:
            return odds.swapaxes(1, 2) * gathered
        return jnp.einsum("vfl,vfr->vlr", odds, gathered, precision=PRECISION)


class Columns(eqx.Module):
    """From a row's codes to its features, and from the features' fields to each variable's log-odds."""

    sizes: Int[AnyArray, " variables"]
    values: Float[AnyArray, "features+1 levels"]
    """Of each feature at each level of its variable. The rows past the last feature are the constant."""
    owners: Int[AnyArray, " features+1"]
    buckets: list[Bucket]

    @classmethod
    def of(cls, layout: Layout, padding: Padding) -> Self:
        basis: Basis = layout.basis
        least_levels, least_width = padding("levels", 2), padding("width", 1)
        sizes = tuple(max(size, least_levels) for size in basis.sizes)
        costs = (1 + np.maximum(basis.widths, least_width) // _SOFTMAX_COST).tolist()
        length, levels = padding("features", basis.features) + 1, max(sizes, default=2)
        return cls(
            np.array(basis.sizes, np.int32),
            pad(pad(basis.values.T, levels).T, length, 1),
            pad(basis.feature_owners.astype(np.int32), length),
            [Bucket.of(layout, bucket, sizes[bucket.start], least_width) for bucket in buckets(sizes, costs)],
        )

    @property
    def levels(self) -> int:
        """The most levels that a variable is padded to."""
        return self.values.shape[1]

    def features_at(self, codes: Int[Array, "variables rows"], dtype: Any) -> Float[Array, "features+1 rows"]:
        """The value of every feature, and then of the constant, in each row."""
        values, observed = jnp.asarray(self.values, dtype), take(codes, self.owners)
        if self.levels <= 4:
            # A few comparisons are vectorised, and a lookup is not.
            features = values[:, :1]
            for level in range(1, self.levels):
                features = jnp.where(observed == level, values[:, level, None], features)
            return features
        return take(values.ravel(), observed + self.levels * np.arange(len(values), dtype=np.int32)[:, None])

    def main_odds(self, coefficients: Float[Array, " coefficients"]) -> LogOdds | None:
        """The main effects' part of the log-odds, if the features do not carry it."""
        effects = [
            take(coefficients, bucket.offsets) for bucket in self.buckets if bucket.offsets is not None
        ]
        return [(effect[:, 1:] - effect[:, :1])[:, :, None] for effect in effects] or None

    def log_odds(self, fields: Float[Array, "features rows"], main_odds: LogOdds | None) -> LogOdds:
        odds = [bucket.log_odds(fields) for bucket in self.buckets]
        return (
            odds if main_odds is None else [part + main for part, main in zip(odds, main_odds, strict=True)]
        )
