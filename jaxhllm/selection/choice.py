"""Choose lam: walk down the path until the score has turned."""

from collections.abc import Callable
from dataclasses import dataclass
from math import sqrt

import numpy as np
from jaxtyping import Float

from jaxhllm.factors.terms import in_order
from jaxhllm.hierarchical.controller import ROUGH, Controller
from jaxhllm.hierarchical.lanes import lanes_worth_batching
from jaxhllm.hierarchical.path import first_lam
from jaxhllm.model.report import Selection
from jaxhllm.selection.scores import information_criterion, row_losses
from jaxhllm.selection.splits import Folds

_LAM_STEP = 0.6
_MOST_LAMS = 30
# The walk ends after this many lams in a row that are worse than the best, or one that is clearly worse.
_PATIENCE = 2
_CRITERION_PATIENCE = 3
_CLEARLY = 2.0
# It also ends when the next lam promises less than this share of the score's standard error.
# The bar is higher once steps are dear.
_SMALL_GAIN, _SMALL_DEAR_GAIN = 0.05, 0.5
# Rough nanoseconds in one step of the solver: for a weight; for a feature of a row, and for its product with
# each other feature; and for a row of each feature of a higher-order monomial. They are the same everywhere,
# so that the result does not depend on the machine.
_WEIGHT_COST, _FEATURE_COST, _PAIR_COST, _MONOMIAL_COST = 500, 3, 0.01, 0.2
# No more higher-order terms are sought if at the next lam they would cost this much a step, and this many
# times the pairs' cost. Their cost is taken to grow as it last did.
_AFFORDABLE_COST, _AFFORDABLE_RATIO, _MOST_GROWTH = 12e6, 8, 3
DEBUG = False


@dataclass(frozen=True)
class Choice:
    selection: Selection
    lam: float
    lanes: Controller
    """As it stood at `lam`."""


def by_held_out_score(controller: Controller, folds: Folds) -> Choice:
    """`controller` has a lane for each of `folds.counts`: all training rows, and then each fold's."""
    lanes = controller.branch(range(1, len(controller.scans)))
    lanes.batched = (
        lanes.design.devices if 1 < len(folds.tests) <= lanes_worth_batching(lanes.design) else None
    )
    # The best lam falls with the root of the rows, so a fold gets the lam that stands for the table's.
    stretch = sqrt(folds.counts[0].sum() / np.mean([counts.sum() for counts in folds.counts[1:]]))
    weights = np.concatenate(folds.tests) / np.sum(folds.tests)

    def losses_at(lam: float) -> Float[np.ndarray, " scored"]:
        optima = lanes.fit([lam * stretch] * len(folds.tests), slack=ROUGH)
        return np.concatenate([row_losses(lanes, optimum.scan) for optimum in optima])[weights > 0]

    return _walk(lanes, first_lam(controller), losses_at, weights[weights > 0], folds.scored, folds.method)


def by_criterion(controller: Controller, method: str, observations: int) -> Choice:
    def criterion_at(lam: float) -> Float[np.ndarray, "1"]:
        (optimum,) = controller.fit([lam], slack=ROUGH)
        return np.array(
            [information_criterion(controller, optimum.scan, observations, extended=method == "ebic")]
        )

    return _walk(controller, first_lam(controller), criterion_at, np.ones(1), observations, method)


def _walk(
    lanes: Controller,
    lam: float,
    losses_at: Callable[[float], Float[np.ndarray, " scored"]],
    weights: Float[np.ndarray, " scored"],
    observations: float,
    method: str,
) -> Choice:
    def standard_error(values: np.ndarray) -> float:
        return sqrt(weights @ (values - weights @ values) ** 2 / observations)

    lams, losses, scores, best, at_best = [], [], [], 0, lanes
    held_out, cost = method not in ("bic", "ebic"), 0.0
    for step in range(_MOST_LAMS):
        lams.append(lam * _LAM_STEP**step)
        losses.append(losses_at(lams[-1]))
        scores.append(float(weights @ losses[-1]))
        if DEBUG:
            print(
                f"{__import__('time').perf_counter() % 1000:.1f} {lams[-1]:.2g} {scores[-1]:.4f} se {standard_error(losses[-1]):.4f} terms {len(lanes.scans[0].active)} params {len(lanes.scans[0].problem.layout.block)}/{len(lanes.scans[0].params)} {lanes.search.name}"
            )
        if step == 0 or scores[-1] < scores[best]:
            best, at_best = step, lanes.branch(range(len(lanes.scans)))
            if (
                held_out
                and step > 2
                and _next_gain(scores)
                < (_SMALL_GAIN if lanes.search.frozen is None else _SMALL_DEAR_GAIN)
                * standard_error(losses[-1])
            ):
                break
        elif lanes.active > lanes.design.forced:
            margin = _CLEARLY * standard_error(losses[-1] - losses[best]) if held_out else np.inf
            if scores[-1] > scores[best] + margin or step - best >= (
                _PATIENCE if held_out else _CRITERION_PATIENCE
            ):
                break
        if lanes.search.frozen is None:
            last_cost, cost = cost, _higher_order_cost(lanes)
            if cost * np.clip(cost / max(last_cost, 1), 1, _MOST_GROWTH) > _budget(lanes):
                lanes.freeze()
    errors = tuple(standard_error(each - losses[best]) for each in losses)
    return Choice(
        Selection(method=method, lams=tuple(lams), scores=tuple(scores), errors=errors), lams[best], at_best
    )


def _next_gain(scores: list[float]) -> float:
    """The gain of one more step, if gains keep shrinking as they did. No end is in sight while they grow."""
    before, last = -np.diff(scores[-3:])
    return last**2 / before if last < before else np.inf


def _higher_order_cost(lanes: Controller) -> float:
    design, layout = lanes.design, lanes.design.layout(in_order(lanes.active))
    higher = layout.orders > 2
    products = (
        0 if design.uses_states else (higher * layout.orders)[layout.monomials.term].sum() * design.copies
    )
    return _WEIGHT_COST * layout.block_sizes[higher].sum() + _MONOMIAL_COST * products * _rows(lanes)


def _budget(lanes: Controller) -> float:
    design, basis = lanes.design, lanes.design.basis
    each = basis.features * (_FEATURE_COST + _PAIR_COST * basis.width * design.copies)
    pairs = _FEATURE_COST * design.grid_work if design.uses_states else each * _rows(lanes)
    return max(_AFFORDABLE_COST, _AFFORDABLE_RATIO * pairs)


def _rows(lanes: Controller) -> int:
    return len(lanes.scans[0].problem.rows.counts)
