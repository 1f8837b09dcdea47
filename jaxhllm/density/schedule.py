"""How much work the likelihood stage does. It follows from the model's size, so it is the same on every machine."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxhllm.density.packing import Packing

_ROWS_PER_HIDDEN, _MOST_HIDDEN = 50, 64


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    """Of training, for each candidate."""
    annealing: int
    """The steps of annealing with which a candidate is scored."""
    last_annealing: int
    least_gain: float
    """By how many nats a row the stage must gain to be kept."""
    hidden: int = 0
    hidden_steps: int = 0
    """Hidden columns start from nothing, and so take longer."""
    last_steps: int = 0
    """On all rows, from the best candidate."""
    later_pace: float = 0.7
    changes: tuple[tuple[str, tuple[float, ...]], ...] = ()
    """Each penalty that is varied, with the factors that are tried."""
    most_changes: int = 2
    listable: bool = False

    @classmethod
    def of(cls, packing: Packing, *, thorough: bool) -> Self:
        design = packing.design
        if not thorough:
            return cls(steps=400, annealing=100, last_annealing=300, least_gain=0.1)
        columns = len(design.encoding.columns)
        hidden = int(min(design.data.observations // _ROWS_PER_HIDDEN, 2 * columns, _MOST_HIDDEN))
        return cls(
            steps=600,
            annealing=300,
            last_annealing=2000,
            least_gain=0.0,
            hidden=hidden,
            hidden_steps=2000,
            last_steps=2000,
            changes=(("terms", (2.0, 0.5)), ("links", (0.3, 3.0))),
            listable=bool(np.log2(design.encoding.basis.sizes).sum() <= 20),
        )
