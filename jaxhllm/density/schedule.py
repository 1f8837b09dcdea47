"""How much work the likelihood stage does. It follows from the model's size, so it is the same on every machine."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxhllm.density.packing import Packing

_ROWS_PER_HIDDEN, _MOST_HIDDEN = 50, 64
# What a step costs beyond the least that any does: for each feature, pair of features and higher weight.
_PER_FEATURE, _PER_PAIR, _PER_HIGHER = 0.015, 7e-5, 0.004
# A model whose steps cost more than this gets fewer of them, and a cheaper one more if it has many rows.
_USUAL_COST, _ROWS_PER_LENGTH = 9.0, 5000
_SHORTEST, _LONGEST = 0.3, 2.0
# The search for terms takes longer with more rows, so the default stage may too, by up to this factor.
_LONGEST_DEFAULT = 3.0


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    """Of training, for each candidate."""
    annealing: int
    """The steps of annealing with which a candidate is scored."""
    last_steps: int
    """Of training on all rows."""
    last_annealing: int
    least_gain: float = 0.005
    """By how many nats a row the stage must gain to be kept, beyond one standard error."""
    hidden: int = 0
    hidden_steps: int = 0
    """Hidden columns start from nothing, and so take longer."""
    changes: tuple[tuple[str, tuple[float, ...]], ...] = ()
    """Each penalty that is varied, with the factors that are tried."""

    @classmethod
    def of(cls, packing: Packing, *, thorough: bool) -> Self:
        design, features = packing.design, len(packing.owners)
        cost = (
            1 + _PER_FEATURE * features + _PER_PAIR * features**2 + _PER_HIGHER * len(packing.term_of_higher)
        )
        by_rows = max(design.data.observations / _ROWS_PER_LENGTH, 1)
        longest = min(by_rows, _LONGEST) if thorough else 1

        def scaled(steps: float) -> int:
            return int(steps * np.clip(_USUAL_COST / cost, _SHORTEST, longest))

        if not thorough:
            length = min(by_rows, _LONGEST_DEFAULT)
            return cls(
                steps=scaled(400 * length),
                annealing=scaled(300),
                last_steps=scaled(600 * length),
                # A shorter run leaves the bracket of a very wide model too wide to tell a mode from noise.
                last_annealing=max(scaled(600 * length), 600),
                least_gain=0.05,
            )
        # Hidden columns would link those that the user has forbidden to interact.
        most = 0 if design.constraints.forbidden else min(2 * len(design.encoding.columns), _MOST_HIDDEN)
        return cls(
            steps=scaled(500),
            annealing=scaled(300),
            last_steps=scaled(2000),
            last_annealing=scaled(2500),
            hidden=int(min(design.data.observations // _ROWS_PER_HIDDEN, most)),
            hidden_steps=scaled(2000),
            changes=(("terms", (2.0, 0.5)), ("links", (0.3, 3.0))),
        )
