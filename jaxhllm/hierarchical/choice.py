"""Choose the lam of a hierarchical fit: go down the path until the score has turned."""

from dataclasses import replace
from math import comb, log, sqrt
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxhllm.data.observations import Observations
from jaxhllm.hierarchical.batches import batch_size_for_resamples
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.keywords import FitKeywords
from jaxhllm.hierarchical.order_factor import LEAST_FACTOR, noise_level, order_factor
from jaxhllm.hierarchical.path import first_lam
from jaxhllm.hierarchical.precision import FEW_STATES, SCORING
from jaxhllm.hierarchical.scores import complexity, observed_losses
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.working_set import optimize
from jaxhllm.model.report import Selection
from jaxhllm.tuning.choose import Choice, Evaluate, Losses, patience
from jaxhllm.tuning.splits import Folds

# The scores of two lams can be told apart on this many held-out cells, in at least this many observations.
_ENOUGH_CELLS, _FEWEST_SCORED = 2000, 100
# Each lam is this share of the one before. Thirty of them span six powers of ten.
_LAM_STEP, _MOST_LAMS = 0.6, 30
# After its first lam, a path skips to at least this many times the lam at which independent pairs enter.
_ABOVE_NOISE = 1.5
# Where one column is a function of others, the score gains a little without end, by ever steeper weights that take
# ever more steps to fit. So a path ends at this share of the noise.
_LEAST_SHARE_OF_NOISE = 0.02
# Among measurements those weights only tell neighbouring bins apart. So on a long table with numeric columns a path
# ends at this lam already, as long as that is below the given share of the noise.
_LEAST_NUMERIC_LAM, _BELOW_NOISE = 3e-3, 0.3
# A term that enters below this share of the noise would not pass a test.
_LEAST_SHARE_FOR_TESTS = 0.5
# An information criterion jumps whenever a term enters, so it is given one more lam to recover.
_HELD_OUT_TURNED, _CRITERION_TURNED = patience(2, errors=1.0), patience(3)
# The path also ends when the next lam promises less than this share of the score's standard error.
_SMALL_GAIN = 0.1
# A gain is clear at this many of its standard errors, and steady at this share of the gain before it.
_CLEAR_GAIN, _STEADY_GAIN = 3.0, 0.75


class Chosen(NamedTuple):
    lam: float
    selection: Selection
    state: FitState
    """The rough fits at `lam`, from which to go on."""


def keywords_for_choosing(keywords: FitKeywords) -> tuple[FitKeywords, bool]:
    """With no lam given, the basis and the order factor are chosen too, unless the caller has set the problem."""
    own_loss = not isinstance(keywords.get("loss") or "", str)
    named_basis = keywords.get("parameterization") not in (None, "auto", "standardized")
    if own_loss or named_basis or keywords.get("penalty") not in (None, "hierarchical"):
        return keywords, False
    chosen: FitKeywords = {**keywords, "parameterization": "standardized"}
    tunes_factor = keywords.get("order_factor") is None
    return ({**chosen, "order_factor": LEAST_FACTOR} if tunes_factor else chosen), tunes_factor


def folds_of(design: Design, observations: Observations, folds: int, select: str) -> Folds:
    if _is_cheap(design):
        return Folds.split(observations, folds, design.options.seed, select)
    enough = max(_FEWEST_SCORED, _ENOUGH_CELLS / max(len(design.encoding.columns), 1))
    return Folds.split(observations, folds, design.options.seed, select, enough)


def _is_cheap(design: Design) -> bool:
    """Where a step is nearly free, more folds are scored, and every lam is tried until the score turns."""
    return design.encoding.basis.grid_cells <= FEW_STATES and design.encoding.covariates is None


def by_held_out_score(
    state: FitState, folds: Folds, *, tunes_factor: bool = False, for_tests: bool = False
) -> Chosen:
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
            state = with_order_factor(state, lam * stretch, observations / stretch**2)
        state, losses = observed_losses(optimize(state, [lam * stretch] * count, slack=SCORING))
        return state, np.concatenate(losses)[weights > 0]

    start = replace(state.select(range(1, count + 1)), batched=batched)
    first = first_lam(state)
    # The best lam lets in some pairs that are only noise, so those far above that are left out.
    second = min(first * _LAM_STEP, _above_noise(design, observations) if tunes_factor else np.inf)
    choice = Choice(start, weights[weights > 0], folds.scored)
    return _descend(
        choice, evaluate, (first, second), _least_lam(design, observations, for_tests), folds.method
    )


def by_criterion(state: FitState, method: str, observations: float, *, tunes_factor: bool) -> Chosen:
    """`state` is initial, and `method` is "bic" or "ebic"."""
    design = state.design

    def evaluate(state: FitState, lam: float) -> tuple[FitState, float]:
        state = with_order_factor(state, lam, observations) if tunes_factor else state
        state, (losses,) = observed_losses(optimize(state, [lam], slack=SCORING))
        cost = complexity(design, state.active, observations, extended=method == "ebic")
        return state, float(np.average(losses, weights=design.data.rows.counts)) + cost

    first = first_lam(state)
    return _descend(
        Choice(state), evaluate, (first, first * _LAM_STEP), _least_lam(design, observations, False), method
    )


def with_order_factor(state: FitState, lam: float, observations: float) -> FitState:
    factor = order_factor(state.iterates[0], lam, observations)
    same = factor == state.design.penalty.order_factor
    return state if same else state.with_design(state.design.with_order_factor(factor))


def _noise_of_pairs(design: Design, observations: float) -> float:
    """The lam at which a typical pair of independent columns enters. Skewed columns have less variance."""
    basis = design.encoding.basis
    variance = basis.moments(design.data.frequencies, 2).sum() / max(len(basis.sizes), 1)
    return variance * noise_level(design, observations, 2)


def _above_noise(design: Design, observations: float) -> float:
    """A lam at which few independent pairs enter. The largest gradient of many small pairs is far above the mean."""
    widths = np.sort(design.encoding.basis.widths)
    extreme = sqrt(2 * log(max(comb(len(widths), 2), 1)) / widths[:2].prod())
    return max(_ABOVE_NOISE, extreme) * _noise_of_pairs(design, observations)


def _least_lam(design: Design, observations: float, for_tests: bool) -> float:
    """Where a path ends at the latest."""
    if not design.encoding.basis.is_standardized:
        return 0.0
    noise = _noise_of_pairs(design, observations)
    numeric = min(_LEAST_NUMERIC_LAM, _BELOW_NOISE * noise) if design.encoding.variables.bins else 0.0
    return max((_LEAST_SHARE_FOR_TESTS if for_tests else _LEAST_SHARE_OF_NOISE) * noise, numeric)


def _descend(
    choice: Choice[FitState],
    evaluate: Evaluate[FitState],
    first_lams: tuple[float, float],
    least: float,
    method: str,
) -> Chosen:
    held_out = method not in ("bic", "ebic")
    choice = choice.continued(evaluate, first_lams)
    while not _finished(choice, held_out) and (lam := choice.candidates[-1] * _LAM_STEP) >= least:
        skips = (
            held_out
            and not _is_cheap(choice.state.design)
            and lam * _LAM_STEP >= least
            and _is_far_from_best(choice)
        )
        choice = choice.continued(evaluate, [lam * _LAM_STEP if skips else lam])
        if skips and choice.since_best:
            # The score has turned, so the skipped lam is the last that could be better.
            choice = replace(choice, state=_back_at_best(choice)).continued(evaluate, [lam])
            break
    return Chosen(choice.best, choice.selection(method), _back_at_best(choice))


def _finished(choice: Choice[FitState], held_out: bool) -> bool:
    # Until a term has entered, the scores differ only by rounding.
    worse = choice.since_best > 0 and choice.state.active > choice.state.design.constraints.forced
    turned = _HELD_OUT_TURNED if held_out else _CRITERION_TURNED
    if len(choice.candidates) >= _MOST_LAMS or (worse and (turned(choice) or _saturated(choice.state))):
        return True
    return held_out and not _is_cheap(choice.state.design) and _next_gain(choice) < _SMALL_GAIN


def _back_at_best(choice: Choice[FitState]) -> FitState:
    """It keeps the latest capacity, which is compiled, and does not repeat any random draws."""
    best = replace(choice.best_state, capacity=choice.state.capacity, imputer=choice.state.imputer)
    return best.with_design(best.design)


def _saturated(state: FitState) -> bool:
    """With more parameters than observations, a score that has turned does not turn back."""
    design = state.design
    parameters = design.encoding.degrees_of_freedom(state.iterates[0].active).sum()
    return parameters > max(design.data.observations, len(design.data.rows.counts))


def _gains(choice: Choice) -> Float[np.ndarray, " 2"]:
    """What the last two lams gained, each scaled to one step of lam."""
    return -np.diff(choice.scores[-3:]) * log(_LAM_STEP) / np.diff(np.log(choice.candidates[-3:]))


def _is_far_from_best(choice: Choice) -> bool:
    """Whether the next lam can be skipped, since the score still gains much, or hardly less than before."""
    if len(choice.candidates) < 3 or choice.since_best:
        return False
    before, last = _gains(choice)
    clear = choice.scores[-2] - choice.scores[-1] > _CLEAR_GAIN * choice.standard_error(against=-2)
    return bool(clear and last > before / 2 and last > min(choice.standard_error(), _STEADY_GAIN * before))


def _next_gain(choice: Choice) -> float:
    """What the next lam promises, in standard errors, if the gains go on shrinking as they last did."""
    if len(choice.candidates) < 4:
        return np.inf
    (before, last), error = _gains(choice), choice.standard_error()
    return last**2 / before / error if 0 < last < before and error > 0 else np.inf
