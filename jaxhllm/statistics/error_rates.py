"""How small a p-value must be for its term to be kept, among all the terms that might have been."""

from dataclasses import dataclass
from math import comb
from typing import Literal, Self

import numpy as np
from jaxtyping import Float

from jaxhllm._util.checks import check_choice, check_number

Correction = Literal["bonferroni", "fdr"]

# With no alpha, the chance of any false term of one order. It falls with the observations, so that the search is
# consistent.
_LARGEST_RISK, _RISK_TIMES_OBSERVATIONS = 0.005, 5
_USUAL_ALPHA = 0.05
# Each order has this share of the alpha of the order below it, since a false term brings its sub-terms along.
_NEXT_ORDER = 0.1


@dataclass(frozen=True)
class ErrorRate:
    """The family-wise error by Bonferroni's correction, or the false discovery rate by Benjamini and Hochberg's.

    >>> ErrorRate.of(0.05, "fdr").level(2, columns=5, max_order=2, observations=100, kept=4)
    0.02
    """

    alpha: float | None = None
    correction: Correction = "bonferroni"

    @classmethod
    def of(cls, alpha: float | None, correction: Correction | None, goal: str = "structure") -> Self:
        """From a caller's keywords."""
        if goal != "structure" and (alpha is not None or correction is not None):
            raise ValueError("alpha and correction set the tests of goal='structure'. Pass that too.")
        check_choice(
            "correction", correction := "bonferroni" if correction is None else correction, Correction
        )
        if alpha is not None and check_number("alpha", alpha, positive=True) >= 1:
            raise ValueError(f"alpha={alpha!r} is not allowed. Pass a probability below 1, such as 0.05.")
        usual = _USUAL_ALPHA if correction == "fdr" else None
        return cls(usual if alpha is None else float(alpha), correction)

    def keywords(self) -> dict[str, float | str]:
        return {} if self.alpha is None else {"alpha": self.alpha, "correction": self.correction}

    def level(self, order: int, *, columns: int, max_order: int, observations: float, kept: int) -> float:
        """The largest p-value with which a term of this order stays in a model of `kept` terms."""
        if self.alpha is None:
            risk = min(_LARGEST_RISK, _RISK_TIMES_OBSERVATIONS / observations)
        else:
            shares = (1 - _NEXT_ORDER ** max(max_order - 1, 1)) / (1 - _NEXT_ORDER)
            risk = self.alpha * _NEXT_ORDER ** (order - 2) / shares
        return min(risk / comb(columns, order) * (kept if self.correction == "fdr" else 1), self.alpha or 1)


def benjamini_hochberg(p_values: Float[np.ndarray, " tests"]) -> Float[np.ndarray, " tests"]:
    """For each test, the least false discovery rate at which it is rejected.

    >>> benjamini_hochberg(np.array([0.04, 0.01, 0.5])).round(2).tolist()
    [0.06, 0.03, 0.5]
    """
    falling, adjusted = np.argsort(-p_values), np.empty(len(p_values))
    adjusted[falling] = np.minimum.accumulate(
        p_values[falling] * len(p_values) / np.arange(len(p_values), 0, -1)
    )
    return adjusted
