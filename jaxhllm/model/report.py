"""What a fit did, and what it proved."""

from dataclasses import dataclass


class ConvergenceWarning(UserWarning):
    """A fit stopped before it reached its tolerance."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """The record of one fit."""

    lam: float
    objective: float
    """The mean loss plus the penalty, in nats."""
    converged: bool
    optimality: float
    """The length of a subgradient of the objective: zero at the optimum."""
    steps: int
    loss: str
    parameterization: str
    penalty: str
    solver: str
    search: str
    proved: str
    """The terms over which the solution was shown to be optimal."""
    observations: float
    pseudo_count: float
    """The count that was given to each level with no rows, or zero if there was none."""
