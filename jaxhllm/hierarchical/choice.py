"""Choose the lam of a hierarchical fit: go down the path until the score has turned."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from math import comb, log, sqrt
from typing import NamedTuple

import numpy as np

from jaxhllm.data.observations import Observations
from jaxhllm.hierarchical.batches import batch_size_for_resamples
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.keywords import FitKeywords
from jaxhllm.hierarchical.order_factor import LEAST_FACTOR, noise_level, order_factor
from jaxhllm.hierarchical.path import first_lam
from jaxhllm.hierarchical.precision import SCORING
from jaxhllm.hierarchical.scores import complexity, observed_losses
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.working_set import optimize
from jaxhllm.model.report import Selection
from jaxhllm.tuning.choose import Choice, Evaluate, Losses, patience
from jaxhllm.tuning.path import geometric
from jaxhllm.tuning.splits import Folds

# The scores of two lams can be told apart on this many held-out cells, in at least this many observations.
_ENOUGH_CELLS, _FEWEST_SCORED = 2000, 100
# Each lam is this share of the one before. Thirty of them span six powers of ten.
_LAM_STEP, _MOST_LAMS = 0.6, 30
# After its first lam, a path skips to at least this many times the lam at which independent pairs enter.
_ABOVE_NOISE = 1.5
# Where one measurement is a function of another, the score gains without end, by ever steeper weights that only
# tell neighbouring bins apart. So with ordered columns, a path ends at this share of the noise.
_LEAST_SHARE_OF_NOISE = 0.02
# An information criterion jumps whenever a term enters, so it is given one more lam to recover.
_HELD_OUT_TURNED, _CRITERION_TURNED = patience(2, errors=1.0), patience(3)
# The path also ends when the next lam promises less than this share of the score's standard error.
_SMALL_GAIN = 0.1


class Chosen(NamedTuple):
    lam: float
    selection: Selection
    state: FitState
    """The rough fits at `lam`, from which to go on."""


def keywords_for_choosing(keywords: FitKeywords) -> tuple[FitKeywords, bool]:
    """With no lam given, the basis is ours to choose too, unless the caller has. So may the order factor be."""
    if keywords.get("parameterization") not in (None, "auto", "standardized"):
        return keywords, False
    chosen: FitKeywords = {**keywords, "parameterization": "standardized"}
    tunes_factor = keywords.get("order_factor") is None and keywords.get("penalty") in (None, "hierarchical")
    return ({**chosen, "order_factor": LEAST_FACTOR} if tunes_factor else chosen), tunes_factor


def folds_of(design: Design, observations: Observations, folds: int, select: str) -> Folds:
    enough = max(_FEWEST_SCORED, _ENOUGH_CELLS / max(len(design.encoding.columns), 1))
    return Folds.split(observations, folds, design.options.seed, select, enough)


def by_held_out_score(state: FitState, folds: Folds, *, tunes_factor: bool = False) -> Chosen:
    """`state` is initial, with a member for each of `folds.counts`: all training rows, and then each fold's."""
    design, count = state.design, len(folds.tests)
    batched = design.data.devices if count <= batch_size_for_resamples(design) else None
    # The best lam falls with the root of the rows, so a fold gets the lam that stands for the table's.
    stretch = sqrt(folds.counts[0].sum() / np.mean([counts.sum() for counts in folds.counts[1:]]))
    weights = np.concatenate(folds.tests) / np.sum(folds.tests)
    # Where the observations are clustered or weighted, the folds know how many they are worth.
    observations = folds.scored * folds.whole.sum() / np.sum(folds.tests)

    def evaluate(state: FitState, lam: float) -> tuple[FitState, Losses]:
        if tunes_factor:
            state = _with_factor(state, lam * stretch, observations / stretch**2)
        state, losses = observed_losses(optimize(state, [lam * stretch] * count, slack=SCORING))
        return state, np.concatenate(losses)[weights > 0]

    start = replace(state.select(range(1, count + 1)), batched=batched)
    lams = _lams(first_lam(state), design, observations, skips=tunes_factor and design.loss.is_likelihood)
    return _descend(Choice(start, weights[weights > 0], folds.scored), evaluate, lams, folds.method)


def by_criterion(state: FitState, method: str, observations: float, *, tunes_factor: bool) -> Chosen:
    """`state` is initial, and `method` is "bic" or "ebic"."""
    design = state.design

    def evaluate(state: FitState, lam: float) -> tuple[FitState, float]:
        state = _with_factor(state, lam, observations) if tunes_factor else state
        state, (losses,) = observed_losses(optimize(state, [lam], slack=SCORING))
        cost = complexity(design, state.active, observations, extended=method == "ebic")
        return state, float(np.average(losses, weights=design.data.rows.counts)) + cost

    return _descend(
        Choice(state), evaluate, _lams(first_lam(state), design, observations, skips=False), method
    )


def _with_factor(state: FitState, lam: float, observations: float) -> FitState:
    factor = order_factor(state.iterates[0], lam, observations)
    same = factor == state.design.penalty.order_factor
    return state if same else state.with_design(state.design.with_order_factor(factor))


def _above_noise(design: Design, observations: float) -> float:
    """A lam at which few independent pairs enter. The largest gradient of many small pairs is far above the mean."""
    widths = np.sort(design.encoding.basis.widths)
    extreme = sqrt(2 * log(max(comb(len(widths), 2), 1)) / widths[:2].prod())
    return max(_ABOVE_NOISE, extreme) * noise_level(design, observations, 2)


def _lams(first: float, design: Design, observations: float, *, skips: bool) -> Iterator[float]:
    """The best lam lets in some pairs that are only noise, so with `skips` those far above that are left out."""
    yield first
    second = min(first * _LAM_STEP, _above_noise(design, observations) if skips else np.inf)
    least = _LEAST_SHARE_OF_NOISE * noise_level(design, observations, 2) if design.options.degree else 0
    yield from takewhile(lambda lam: lam >= least, geometric(second, _LAM_STEP, _MOST_LAMS - 1))


def _descend(
    choice: Choice[FitState], evaluate: Evaluate[FitState], lams: Iterator[float], method: str
) -> Chosen:
    design, held_out = choice.state.design, method not in ("bic", "ebic")

    def finished(choice: Choice[FitState]) -> bool:
        # Until a term has entered, the scores differ only by rounding.
        worse = choice.since_best > 0 and choice.state.active > design.constraints.forced
        turned = _HELD_OUT_TURNED if held_out else _CRITERION_TURNED
        if worse and (turned(choice) or _saturated(choice.state)):
            return True
        return held_out and _next_gain(choice) < _SMALL_GAIN

    choice = choice.continued(evaluate, lams, finished)
    # Go back to the best lam, but keep the latest capacity, which is compiled, and do not repeat any random draws.
    best = replace(choice.best_state, capacity=choice.state.capacity, imputer=choice.state.imputer)
    return Chosen(choice.best, choice.selection(method), best.with_design(best.design))


def _saturated(state: FitState) -> bool:
    """With more parameters than observations, a score that has turned does not turn back."""
    design = state.design
    parameters = design.encoding.degrees_of_freedom(state.iterates[0].active).sum()
    return parameters > max(design.data.observations, len(design.data.rows.counts))


def _next_gain(choice: Choice) -> float:
    """What the next lam promises, in standard errors, if the gains go on shrinking as they last did."""
    if len(choice.candidates) < 4:
        return np.inf
    (before, last), error = -np.diff(choice.scores[-3:]), choice.standard_error()
    return last**2 / before / error if 0 < last < before and error > 0 else np.inf
