"""What a fit did, and what it proved."""

from dataclasses import dataclass


class ConvergenceWarning(UserWarning):
    """A fit stopped before it reached its tolerance."""


@dataclass(frozen=True, kw_only=True)
class Selection:
    """How lam was chosen. The tuples have one entry for each lam that was tried, largest first."""

    method: str
    """One of "cv", "holdout", "validation", "bic" and "ebic"."""
    lams: tuple[float, ...]
    scores: tuple[float, ...]
    """In nats per observation. Lower is better."""
    errors: tuple[float, ...]
    """The standard error of each score's difference from the best one. Zero for "bic" and "ebic"."""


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
    incomplete: float = 0.0
    """How many of the observations had missing cells."""
    missing: str = "use"
    """What was done with them: "use", "level", "drop" or "refuse"."""
    selection: Selection | None = None
