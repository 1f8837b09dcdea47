"""Scores by which fits at different lams are compared. All are in nats per observation; lower is better."""

from collections.abc import Collection
from math import comb, log

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.factors.terms import Term, in_order
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.state import FitState
from jaxhllm.losses.base import NodewiseLoss


def observed_losses(state: FitState) -> tuple[FitState, list[Float[np.ndarray, " rows"]]]:
    """Each member's loss on the observed cells of every distinct row, whether or not it was trained on the row.

    Scoring incomplete rows takes random draws, so the state is returned too. It has them as a round of EM.
    """
    if state.imputer is None:
        return state, [iterate.row_losses() for iterate in state.iterates]
    imputer, draws = state.imputer.redraw([iterate.parts for iterate in state.iterates], scoring=True)
    completed = [iterate.row_losses() for iterate in state.iterates]
    return state.with_draws(imputer, draws), list(map(imputer.row_losses, completed, draws, strict=True))


def complexity(design: Design, active: Collection[Term], observations: float, *, extended: bool) -> float:
    """What BIC adds to the mean loss. The extended form (Chen and Chen) also pays for naming each term."""
    terms = in_order(active)
    costs = design.encoding.degrees_of_freedom(terms) * log(observations) / 2
    if extended:
        costs += [log(comb(len(design.encoding.columns), len(term))) for term in terms]
    return float(costs @ appearances(design, terms) / observations)


def appearances(design: Design, terms: Collection[Term]) -> Int[np.ndarray, " terms"]:
    """How many times over the loss counts each term: a pseudo-likelihood has it in each of its conditionals."""
    nodewise = isinstance(design.loss, NodewiseLoss)
    return np.array([len(term) if nodewise else 1 for term in terms], np.int64)
