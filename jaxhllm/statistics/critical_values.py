"""How much a false term takes off the deviance."""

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


def term_distribution(
    observations: Observations,
    codes: Int[np.ndarray, "order rows"],
    df: int,
    bases: Sequence[Float[np.ndarray, "levels width"]] | None = None,
) -> NullDistribution:
    """Of the deviance of a false term of these columns.

    It is chi-squared, corrected where the term's margin is sparse or the design changes the precision. A term
    that is not a full table has `bases`: for each column, the functions of its levels that the term multiplies.
    """
    null = NullDistribution.chi_squared(df)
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
    return null
