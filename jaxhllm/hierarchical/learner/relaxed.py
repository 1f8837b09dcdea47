"""Relaxed fits to bootstrap resamples, which stand for draws from the posterior of a table's distribution.

A penalty that predicts well pulls every term towards independence. A *relaxed* fit takes nearly all of it off the
terms that the rows can afford or clearly show, and keeps it for the others, which come and go between resamples.
"""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from itertools import combinations
from math import sqrt
from typing import Self

import numpy as np
from jaxtyping import Float

from jaxhllm.data.observations import Observations
from jaxhllm.data.table import Dataset
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.term_arrays import TermArray, among
from jaxhllm.factors.terms import Term, closure, sum_of_products
from jaxhllm.hierarchical.choice import by_held_out_score, folds_of, keywords_for_choosing
from jaxhllm.hierarchical.design import Design, observations_in
from jaxhllm.hierarchical.iterate import Iterate
from jaxhllm.hierarchical.keywords import FitKeywords
from jaxhllm.hierarchical.learner.pruning import REFIT_SHARE
from jaxhllm.hierarchical.order_factor import noise_level
from jaxhllm.hierarchical.precision import ROUGH
from jaxhllm.hierarchical.scores import appearances
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.working_set import forget_path, initial_state, optimize, optimize_terms
from jaxhllm.tuning.splits import bootstrap_counts

_FOLDS = 5
# All terms of an order are relaxed while each of their weights has this many observations without gaps.
_OBSERVATIONS_PER_WEIGHT = 5
# But they have no more weights than this, which keeps a long table quick.
_MOST_WEIGHTS = 2**11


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
        if not (design.loss.is_likelihood and design.penalty.sparse):
            raise ValueError("This needs a likelihood and a sparse penalty. Leave out loss= and penalty=.")
        observations = observations_in(design, dataset)
        relaxed = _affordable(design, observations.effective_size, columns or len(dataset.variables))
        if _are_all(design, relaxed):
            # No term is left for a lam to decide on.
            state, lam = initial_state(design), noise_level(design, observations.effective_size, 2)
        else:
            folds = folds_of(design, observations, _FOLDS, "auto")
            choice = by_held_out_score(initial_state(design, folds.counts), folds, tunes_factor=tunes_factor)
            state, lam = choice.state.on_all_rows(), choice.lam
            relaxed |= _strong(choice.state.iterates[0])
            design = state.design
        if tunes_factor:
            # A resample has twice the variance in its gradients, which would let in thousands of higher terms.
            design = design.with_order_factor(sqrt(2) * design.penalty.order_factor)
        state = state.with_design(_RelaxedDesign.around(design, relaxed))
        state = optimize_terms(forget_path(state), state.active | relaxed, [lam], slack=ROUGH)
        return cls(state, lam, observations)

    def resamples(self, count: int, random: np.random.Generator) -> Iterator[FitState]:
        """The fit to each of so many resamples. They share one compiled solve."""
        whole, relaxed = self.state, self.state.design.constraints.forced
        for _ in range(count):
            # As the start of a new path it gets more rounds of EM. One that stopped short would vary too little.
            state = forget_path(whole.with_counts([bootstrap_counts(self.observations, random)]))
            if _are_all(whole.design, relaxed):
                state = optimize_terms(state, relaxed, [self.lam], slack=ROUGH)
            else:
                state = optimize(state, [self.lam], slack=ROUGH)
            whole = replace(whole, capacity=state.capacity, imputer=state.imputer)
            yield state


def _are_all(design: Design, terms: Set[Term]) -> bool:
    return len(terms) == sum(sum_of_products([1] * len(design.encoding.columns), design.max_order)[2:])


def _affordable(design: Design, observations: float, columns: int) -> set[Term]:
    """All terms among the table's first columns, up to the highest order that the observations can estimate."""
    own, rows = np.flatnonzero(design.encoding.columns < columns), design.data.rows
    if len(own) < 2:
        return set()
    observed = np.average(np.asarray(rows.codes)[own] != MISSING, axis=1, weights=rows.counts).mean()
    weights = np.cumsum(sum_of_products(design.encoding.basis.widths[own], design.max_order)[2:])
    orders = np.arange(2, 2 + len(weights))
    limits = np.minimum(observations * observed**orders / _OBSERVATIONS_PER_WEIGHT, _MOST_WEIGHTS)
    terms = (term for order in orders[weights <= limits] for term in combinations(own.tolist(), order))
    return set(filter(design.constraints.allows, terms))


def _strong(optimum: Iterate) -> set[Term]:
    """The terms that the penalty has shrunk by less than about half, with their sub-terms."""
    design, layout = optimum.design, optimum.problem.layout
    shrinkage = optimum.lam * design.term_weights(layout.array) / appearances(design, layout.terms)
    return closure(
        layout.terms[place] for place in np.flatnonzero(layout.block_norms(optimum.params) > shrinkage)
    )
