"""What a fit did, and what it proved."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from math import nan
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxhllm.synthesis.traits import Traits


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
class Bracket:
    """Where log Z lies, by annealing forwards and in reverse. All three are equal where it is exact."""

    lower: float
    estimate: float
    upper: float


@dataclass(frozen=True, kw_only=True)
class LikelihoodStage:
    """The training of weights by likelihood, after their terms were found. Losses are in nats per observation."""

    kept: bool
    """If not, the model has the weights with which the terms were found."""
    before: float | None = None
    """The negative log-likelihood of held-out rows without the stage. None if no rows were held out."""
    after: float | None = None
    """The same with it."""
    penalties: tuple[tuple[str, float], ...] = ()
    """Those under which the weights were trained."""


@dataclass(frozen=True, kw_only=True)
class Covariance:
    """The sampling covariance of an unpenalised fit's parameters, as `coding.Coding` numbers them.

    Effects depend only on the pairs of parameters that share a column, so a large model keeps no others.
    """

    values: tuple[float, ...]
    """The entries of those pairs."""
    undetermined: tuple[float, ...]
    """The same entries of the projection onto the directions that the data leave open. Empty if none is."""
    df: float | None = None
    """The degrees of freedom of the t distribution that tests and intervals use. None means the normal."""
    remaining: tuple[float, ...] = ()
    """The entries of all other pairs, on which the errors of marginals depend."""
    estimates: tuple[tuple[float, ...], ...] = ()
    """For a pooled fit, the parameters of each imputation. Their scatter is part of the covariance."""

    def between(self) -> Float[np.ndarray, "parameters parameters"]:
        """The part of a pooled fit's covariance that is due to the gaps."""
        return (1 + 1 / len(self.estimates)) * np.atleast_2d(np.cov(np.transpose(self.estimates)))

    def df_of(self, between_shares: Float[np.ndarray, " cells"]) -> Any:
        """Barnard and Rubin's degrees of freedom, for estimates that owe these shares of their variance to gaps."""
        if not self.estimates:
            return self.df or np.inf
        shares = between_shares.clip(1e-9, 1 - 1e-9)
        observed = self.df * (self.df + 1) / (self.df + 3) * (1 - shares) if self.df else np.inf
        return 1 / (shares**2 / (len(self.estimates) - 1) + 1 / observed)


@dataclass(frozen=True, kw_only=True)
class Report:
    """The record of one fit. Fields that do not apply to its learner are zero or empty."""

    learner: str = "hierarchical"
    details: tuple[tuple[str, float | str], ...] = ()
    """The learner's own settings and figures, as pairs of a name and a value."""
    lam: float = 0.0
    objective: float
    """The mean loss plus the penalty, in nats."""
    converged: bool
    optimality: float = 0.0
    """The length of a subgradient of the objective: zero at the optimum."""
    steps: int = 0
    loss: str
    parameterization: str = "full"
    penalty: str = ""
    solver: str = ""
    search: str = ""
    proved: str = ""
    """The terms over which the solution was shown to be optimal."""
    observations: float
    pseudo_count: float = 0.0
    """The count that was given to each level with no rows, or zero if there was none."""
    incomplete: float = 0.0
    """How many of the observations had missing cells."""
    missing: str = "use"
    """What was done with them: "use", "level", "drop" or "refuse"."""
    ignored: Mapping[Hashable, str] = field(default_factory=dict, compare=False, metadata={"saved": True})
    """The columns that were left out, each with the reason."""
    selection: Selection | None = None
    likelihood: LikelihoodStage | None = None
    """If that stage was tried. `objective`, `converged` and `optimality` are those of the fit before it."""
    log_partition: Bracket | None = None
    """It is worked out with that stage, and then serves `log_prob` wherever the exact value is out of reach."""
    options: Mapping[str, Any] = field(
        default_factory=dict, compare=False, repr=False, metadata={"saved": True}
    )
    """The keywords with which `fit` gives the model again. Empty for other learners."""
    traits: Traits | None = field(default=None, compare=False, repr=False, metadata={"saved": True})
    """The table's hard rules and its pattern of gaps, which `sample` keeps. Only `fit` looks for them."""
    extensions: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """A user's own loss, penalty or solver, of which `options` has only the name. They are never saved."""

    # See docs/reference/statistics.md. A figure is None where it has no meaning, or was not worked out.
    log_likelihood: float | None = None
    """The sum of `log p(row)` over the observations, without a multinomial coefficient."""
    parameters: int | None = None
    """How many free parameters the model has, not counting the normalising constant."""
    aic: float | None = None
    bic: float | None = None
    deviance: float | None = None
    """G², twice the log-likelihood ratio of the saturated model to this one."""
    pearson: float | None = None
    df: int | None = None
    p_value: float | None = None
    """Of the test against the saturated model."""
    test: str = ""
    """How `p_value` was found, if not as the chi-squared tail of the deviance, or why it is None."""
    design_df: int | None = None
    """For a survey, its sampling units less its strata."""
    maximum_exists: bool | None = None
    """For an unpenalised fit, whether finite weights maximise the likelihood."""
    unseen: tuple[tuple[int, int], ...] = ()
    """The column position and code of each level with no rows that an unpenalised fit left out."""
    covariance: Covariance | None = field(default=None, repr=False)

    # What `anova` and `summary` need of an unpenalised fit.
    fingerprint: str = field(default="", repr=False)
    """Fits to the same rows have the same."""
    missing_shares: tuple[float, ...] = field(default=(), repr=False)
    """For each column, the share of the observations that lack it."""
    keywords: Mapping[str, Any] = field(
        default_factory=dict, compare=False, repr=False, metadata={"saved": True}
    )
    """Those with which `fit_terms` fits other terms to the same rows."""
    fitted_sample: Any = field(default=None, repr=False, compare=False)
    """The rows themselves, kept only for a survey or the pseudo-likelihood. They are never saved."""


# The report of weights that no fit chose, or that have changed since.
NO_FIT = Report(learner="none", objective=nan, converged=False, loss="none", observations=0.0)
