"""Relaxed fits to bootstrap resamples, which stand for draws from the posterior of a table's distribution.

A penalty that predicts well pulls every term towards independence. A *relaxed* fit takes nearly all of it off the
terms that the rows can afford or clearly show, and keeps it for the others, which come and go between resamples.
"""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from itertools import combinations, compress
from math import comb, sqrt
from typing import Self

import numpy as np
from jaxtyping import Float

from jaxhllm.data.observations import Observations
from jaxhllm.data.table import Dataset
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.term_arrays import TermArray, among
from jaxhllm.factors.terms import Term, closure, sum_of_products
from jaxhllm.hierarchical.choice import keywords_for_choosing, with_order_factor
from jaxhllm.hierarchical.design import Design, observations_in
from jaxhllm.hierarchical.iterate import Iterate
from jaxhllm.hierarchical.keywords import FitKeywords
from jaxhllm.hierarchical.learner.pruning import REFIT_SHARE
from jaxhllm.hierarchical.order_factor import noise_level
from jaxhllm.hierarchical.precision import ROUGH, SCORING
from jaxhllm.hierarchical.scores import appearances
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.working_set import forget_path, initial_state, optimize, optimize_terms
from jaxhllm.tuning.splits import bootstrap_counts

# The best lam for prediction is about this share of the gradient of a pair that is only noise, unless some terms are
# very strong. Those are relaxed here, so no score need choose it. It is reached through these multiples.
_SHARE_OF_NOISE, _PATH = 0.6, (5, 2, 1)
# Terms are relaxed without evidence while each of their weights has this many observations without gaps.
_OBSERVATIONS_PER_WEIGHT = 5
# But they have no more weights than this, which keeps a long table quick.
_MOST_WEIGHTS, _MOST_LISTED = 2**11, 2**16
# Any other term is relaxed if it is significant at this level.
_RISK = 0.01


@dataclass(frozen=True, eq=False)
class _RelaxedDesign(Design):
    """It counts the relaxed terms among the forced, but leaves them enough penalty to stay finite."""

    relaxed: frozenset[Term]

    @classmethod
    def around(cls, design: Design, terms: Set[Term]) -> Self:
        constraints = replace(design.constraints, forced=design.constraints.forced | terms)
        parts = design.encoding, design.data, constraints, design.loss, design.penalty, design.options
        return cls(*parts, frozenset(constraints.forced))

    def term_weights(self, terms: TermArray) -> Float[np.ndarray, " terms"]:
        is_relaxed = among(terms.keys, self.encoding.term_array(self.relaxed).keys)
        return super().term_weights(terms) + REFIT_SHARE * is_relaxed


@dataclass(frozen=True, eq=False)
class RelaxedFit:
    """The relaxed fit to all rows, from which those to the resamples start. Use it under `working_in`."""

    state: FitState
    lam: float
    observations: Observations

    @classmethod
    def of(cls, dataset: Dataset, options: FitKeywords, columns: int | None = None) -> Self:
        """Only terms among the first `columns` of the table are relaxed without evidence."""
        options, tunes_factor = keywords_for_choosing(options)
        design = Design.of(dataset, **options)
        if design.data.devices.spans_processes:
            raise ValueError("Processes cannot share a bootstrap. Pass jax.local_devices().")
        if not (
            design.loss.is_likelihood and design.penalty.sparse and design.encoding.basis.is_standardized
        ):
            raise ValueError(
                "This needs a likelihood, a sparse penalty and the standardized basis. Leave out loss=, penalty= and "
                "parameterization=."
            )
        observations = observations_in(design, dataset)
        size = observations.effective_size
        relaxed = _affordable(design, size, columns or len(dataset.variables))
        state, lam = initial_state(design), _SHARE_OF_NOISE * noise_level(design, size, 2)
        if not _are_all(design, relaxed):
            for multiple in _PATH:
                if tunes_factor:
                    state = with_order_factor(state, multiple * lam, size)
                state = optimize(state, [multiple * lam], slack=SCORING)
            design, relaxed = state.design, relaxed | _significant(state.iterates[0], size)
        if tunes_factor:
            # A resample has twice the variance in its gradients, which would let in thousands of higher terms.
            design = design.with_order_factor(sqrt(2) * design.penalty.order_factor)
        state = state.with_design(_RelaxedDesign.around(design, relaxed))
        # A rough fit runs only half the rounds of EM.
        for _ in range(1 if state.imputer is None else 2):
            state = optimize_terms(forget_path(state), state.active | relaxed, [lam], slack=ROUGH)
        return cls(state, lam, observations)

    def resamples(self, count: int, random: np.random.Generator) -> Iterator[FitState]:
        """The fit to each of so many resamples. Each starts from the last, so that any Gibbs chains go on mixing."""
        state, relaxed = self.state, self.state.design.constraints.forced
        for _ in range(count):
            # As the start of a new path it gets more rounds of EM. One that stopped short would vary too little.
            state = forget_path(state.with_counts([bootstrap_counts(self.observations, random)]))
            if _are_all(state.design, relaxed):
                state = optimize_terms(state, relaxed, [self.lam], slack=ROUGH)
            else:
                state = optimize(state, [self.lam], slack=ROUGH)
            yield state


def _are_all(design: Design, terms: Set[Term]) -> bool:
    return len(terms) == sum(sum_of_products([1] * len(design.encoding.columns), design.max_order)[2:])


def _observed_share(design: Design) -> float:
    rows = design.data.rows
    return float(np.average(np.asarray(rows.codes) != MISSING, axis=1, weights=rows.counts).mean())


def _affordable(design: Design, observations: float, columns: int) -> set[Term]:
    """As many terms among the table's first columns as the observations can estimate: by order, and then by size."""
    own, terms, spent = np.flatnonzero(design.encoding.columns < columns).tolist(), set(), 0
    for order in range(2, min(design.max_order, len(own)) + 1):
        if comb(len(own), order) > _MOST_LISTED:
            break
        limit = min(observations * _observed_share(design) ** order / _OBSERVATIONS_PER_WEIGHT, _MOST_WEIGHTS)
        listed = list(filter(design.constraints.allows, combinations(own, order)))
        sizes = design.encoding.degrees_of_freedom(listed)
        # Terms of one size are taken together or not at all.
        ranked = np.sort(sizes)
        too_large = ranked[spent + np.cumsum(ranked) > limit].min(initial=np.iinfo(int).max)
        terms.update(compress(listed, sizes < too_large))
        if (spent := spent + sizes.sum()) > limit:
            break
    return terms


def _significant(optimum: Iterate, observations: float) -> set[Term]:
    """The active terms that would pass a rough test once their shrinkage is undone, with their sub-terms."""
    from scipy.special import chdtri

    design, layout = optimum.design, optimum.problem.layout
    if not layout.terms:
        return set()
    sizes, norms = design.encoding.degrees_of_freedom(layout.array), layout.block_norms(optimum.params)
    # In the standardized basis, the curvature along a term's weights is about one over their number.
    information = _observed_share(design) ** layout.orders / sizes
    thresholds = optimum.lam * design.term_weights(layout.array) / appearances(design, layout.terms)
    statistics = observations * (thresholds + information * norms) ** 2 / information
    return closure(compress(layout.terms, (norms > 0) & (statistics > chdtri(sizes, _RISK))))
