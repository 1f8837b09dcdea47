"""How a fitted estimator turns examples into networks. Saved files hold these fields, so their names are fixed."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import sparse

from jaxhllm.conditional.structured.cliques import MOST_CELLS
from jaxhllm.conditional.structured.examples import Examples, Names
from jaxhllm.conditional.structured.networks import Networks, States, Template
from jaxhllm.data.variables import Variables, listed


class Scaling(NamedTuple):
    centre: Float[np.ndarray, " features"]
    scale: Float[np.ndarray, " features"]

    @classmethod
    def identity(cls, features: int) -> Self:
        return cls(np.zeros(features), np.ones(features))

    @classmethod
    def standard(cls, features: Any, counts: Float[np.ndarray, " rows"]) -> Self:
        """Columns of zeros and ones stay as they are, since a rare one would grow large and escape the penalty.

        For that reason a sparse column's scale is that of its nonzero entries. It is not centred.
        """
        if sparse.issparse(features):
            squares, nonzero = counts @ features**2, counts @ (features != 0)
            mean_squares = np.divide(squares, nonzero, out=np.ones(len(squares)), where=squares > 0)
            return cls(np.zeros(len(squares)), np.sqrt(mean_squares))
        scaling = cls.identity(features.shape[1])
        numeric = counts @ ((features != 0) & (features != 1)) > 0
        own = features[:, numeric]
        centre = np.average(own, axis=0, weights=counts)
        spread = np.sqrt(np.average((own - centre) ** 2, axis=0, weights=counts))
        scaling.centre[numeric] = centre
        scaling.scale[numeric] = np.where(spread > 1e-12 * np.abs(centre), spread, np.inf)
        return scaling

    def with_columns(self, features: Any, more: Float[np.ndarray, "rows more"]) -> Any:
        """The scaled features, and then more columns."""
        if sparse.issparse(features) and not self.centre.any():
            return sparse.hstack(
                [features @ sparse.diags_array(1 / self.scale), sparse.csr_array(more)], "csr"
            )
        joined = np.hstack([features.toarray() if sparse.issparse(features) else features, more])
        if self.centre.any() or (self.scale != 1).any():
            joined[:, : len(self.scale)] -= self.centre
            joined[:, : len(self.scale)] /= self.scale
        return joined


@dataclass(frozen=True, kw_only=True)
class Coding:
    labels: Variables
    features: int
    names: Names
    indicators: int
    """How many of these columns follow the features: ones, an example's first row, and its last."""
    kinds: tuple[tuple[Hashable, tuple[int, ...]], ...]
    """The name of each kind of factor, and for each of its axes, the position among `labels`."""
    symmetric: bool = False
    hidden_states: int = 1
    form: str = ""
    """The form of a multi-label `y`."""

    @cached_property
    def template(self) -> Template:
        sizes = tuple(size * self.hidden_states for size in self.labels.sizes)
        shapes = tuple(tuple(sizes[place] for place in places) for _, places in self.kinds)
        for (name, _), shape in zip(self.kinds, shapes, strict=True):
            if prod(shape) > MOST_CELLS:
                raise ValueError(
                    f"The factors {name!r} need a table of shape {shape}, and the limit is {MOST_CELLS:,} cells. "
                    "Use factors of lower order, or fewer labels."
                )
        return Template(self.features + self.indicators, sizes, shapes, self.symmetric)

    def networks(self, examples: Examples, scaling: Scaling) -> Networks:
        features, _, rows, factors = examples
        if features.shape[1] != self.features:
            raise ValueError(
                f"X has {features.shape[1]} features, but the fit had {self.features}. Pass the same ones."
            )
        orders = {name: len(places) for name, places in self.kinds}
        if unknown := [name for name, scopes in factors.items() if orders.get(name) != scopes.shape[1]]:
            raise ValueError(
                f"Factors of the kind {listed(unknown)} were absent during fitting, or of another order "
                f"(known: {listed(list(orders))}). Leave them out, or fit with them."
            )
        indicators = np.zeros((features.shape[0], 3))
        indicators[:, 0] = indicators[np.cumsum(rows) - rows, 1] = indicators[np.cumsum(rows) - 1, 2] = 1
        scopes = tuple(factors.get(name, np.zeros((0, order), int)) for name, order in orders.items())
        return Networks(
            self.template, scaling.with_columns(features, indicators[:, : self.indicators]), rows, scopes
        )

    def states(self, labels: pd.DataFrame) -> States:
        """The first state of each node's label."""
        return self.labels.encode(labels).ravel().astype(int) * self.hidden_states
