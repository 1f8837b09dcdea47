"""How much a term must take off the deviance to count as real."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.data.observations import Observations
from jaxhllm.data.variables import MISSING
from jaxhllm.statistics.design_effects import basis_design_effect, margin_design_effect
from jaxhllm.statistics.distributions import NullDistribution
from jaxhllm.statistics.sample import margin_of
from jaxhllm.statistics.sparse_tables import bartlett_factor, terms_distribution, without_interaction

# With this many observations in every cell, the deviance is chi-squared to within half a percent.
_DENSE = 40


def critical_value(
    observations: Observations,
    codes: Int[np.ndarray, "order rows"],
    df: int,
    risk: float,
    bases: Sequence[Float[np.ndarray, "levels width"]] | None = None,
) -> float:
    """The deviance that a false term of these columns exceeds with probability `risk`.

    It is the chi-squared quantile, raised where the term's margin is sparse or the design loses precision. Both
    corrections are judged from the margin alone, so neither is trusted to lower it. A term that is not a full
    table has `bases`: for each column, the functions of its levels that the term multiplies.
    """
    usual = null = NullDistribution.chi_squared(df)
    counts = observations.counts * observations.effective_size / observations.counts.sum()
    if bases is None:
        margin = margin_of(codes, counts)
        if margin.any() and margin.min() < _DENSE and df > 1:
            null = terms_distribution([without_interaction(margin)], df)
    elif (counts := counts * (codes.min(axis=0) != MISSING)).any():
        margins = [
            np.bincount(column, counts, len(basis))
            for column, basis in zip(codes.clip(0), bases, strict=True)
        ]
        null = NullDistribution(df * bartlett_factor(bases, margins), df)
    if observations.is_survey:
        effect = (
            margin_design_effect(observations, codes)
            if bases is None
            else basis_design_effect(observations, codes, bases)
        )
        null = NullDistribution(null.mean * effect.mean, null.df * effect.df, null.df * effect.denominator_df)
    return max(usual.quantile(risk), null.quantile(risk))


def imputation_effect(
    observations: Observations, codes: Int[np.ndarray, "order rows"], copies: float
) -> float:
    """The factor by which filling in gaps, `copies` times each, inflates a false term's deviance.

    Only the rows that have all the term's columns tell of it, and the others repeat what the model made of those.
    The draws add their own noise, whose variance is that of stochastic EM at its fixed point (Nielsen, 2000).
    """
    lost = min(np.average(codes.min(axis=0) == MISSING, weights=observations.counts), 1 - 1e-9)
    return float((1 + lost / (1 + lost) / copies) / (1 - lost))
