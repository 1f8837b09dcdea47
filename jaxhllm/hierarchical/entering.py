"""The test of optimality: which terms outside the working set would enter the model, and at which lam.

A term passes if the norm of its gradient is at most lam times its weight in the penalty. If the working set
is solved and every candidate passes, the solution is optimal over both together. A term that fails may still
stay at zero, held there by the groups of its inactive sub-terms. One proximal step on the failing terms'
gradient norms decides that exactly, which keeps the working set close to the active one.
"""

import sys
from collections.abc import Iterator, Set

import numpy as np
from jaxtyping import Float

from jaxhllm.factors.term_arrays import TermArray, among
from jaxhllm.factors.terms import Term
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.iterate import Iterate
from jaxhllm.losses.candidates import Gradients

# How many failing terms are looked at first, and by what factor that grows while none of them enters.
_FIRST_FAILING, _GROWTH = 200, 5
# A higher term has more cells than any limit allows, and its weight could overflow.
_HIGHEST_ORDER = 32
# Sweeps of the proximal map for a proof, and for a guess. A guess ignores moves below the given share of lam.
_SWEEPS, _GUESS_SWEEPS, _GUESS_SHARE = 50, 8, 0.01
# The lam at which a higher term enters is found by this many improvements of a bound, to this relative error.
_BOUND_STEPS, _BOUND_ERROR = 8, 1e-3


def entering_terms(
    iterate: Iterate, lam: float, working: Set[Term], *, least_move: float | None, thorough: bool
) -> dict[Term, float]:
    """Terms outside `working` that a proximal step would move away from zero, with how far, furthest first.

    Args:
        iterate: The solution at which to test.
        lam: The strength of the penalty.
        working: Terms that need no test.
        least_move: Smaller moves count as none. With None, the answer is only a quick guess.
        thorough: Whether to test a wide table's many candidates that have no strong sub-term.
    """
    least, sweeps = (_GUESS_SHARE * lam, _GUESS_SWEEPS) if least_move is None else (least_move, _SWEEPS)
    design = iterate.design
    gradients = iterate.gradients(iterate.search.complete_order) if thorough else iterate.quick_gradients()
    known = design.encoding.term_array(working).keys
    for failing in _failing(iterate, gradients, lam, max(_FIRST_FAILING, 2 * len(iterate.active))):
        if among(failing.keys, known).all():
            continue
        terms = failing.with_sub_terms(without=iterate.active_keys)
        moves = design.penalty.step_from_zero(
            terms, lam * design.term_weights(terms), gradients.norms(terms), sweeps
        )
        moved = np.flatnonzero((moves > least) & ~among(terms.keys, known))
        if len(moved):
            moved = moved[np.argsort(-moves[moved], kind="stable")]
            return dict(zip(terms[moved].tuples(), moves[moved].tolist(), strict=True))
    return {}


def entry_lam(iterate: Iterate) -> float:
    """The largest lam at which some candidate would enter."""
    design, gradients = iterate.design, iterate.gradients(iterate.search.complete_order)
    worst = next(_failing(iterate, gradients, 0.0, 1))
    if not len(worst):
        return 0.0
    # For any step away from zero, the loss's fall over the penalty's rise bounds the answer from below.
    parts, weight = worst.with_sub_terms(), design.term_weights(worst)[0]
    rise = design.penalty.norm(parts, design.term_weights(parts), 1.0 * (parts.keys == worst.keys))
    lam = float(gradients.norms(worst)[0]) / rise
    if rise == weight == _least_weights(design)[worst.orders[0]]:
        return lam
    # The worst term is held back by other groups or by its size. The proximal step at each bound gives a better one.
    terms = next(_failing(iterate, gradients, lam, sys.maxsize)).with_sub_terms(without=iterate.active_keys)
    norms, weights = gradients.norms(terms), design.term_weights(terms)
    for _ in range(_BOUND_STEPS):
        moves = design.penalty.step_from_zero(terms, lam * (1 - _BOUND_ERROR) * weights, norms, _SWEEPS)
        if moves.any():
            lam = max(lam, float(norms @ moves) / design.penalty.norm(terms, weights, moves))
    return lam * (1 + _BOUND_ERROR)


def steepest_triples(
    iterate: Iterate, least: float, most: int
) -> tuple[TermArray, Float[np.ndarray, " terms"]]:
    """Up to `most` inactive triples whose gradients' norms are above `least`, with those norms, largest first."""
    gradients, weights = iterate.gradients(2), np.full(len(iterate.design.encoding.columns) + 2, np.inf)
    weights[3] = 1
    triples = next(_failing(iterate, gradients, least, most, weights))
    return triples, gradients.norms(triples)


def _least_weights(design: Design) -> Float[np.ndarray, " orders"]:
    """The smallest weight that a term of each order can have. It is infinite for orders that are not allowed."""
    weights = np.full(len(design.encoding.columns) + 2, np.inf)
    orders = np.arange(2, min(design.max_order, _HIGHEST_ORDER) + 1)
    weights[orders] = design.penalty.weights(orders, np.ones_like(orders))
    return weights


def _failing(
    iterate: Iterate,
    gradients: Gradients,
    lam: float,
    wanted: int,
    weights: Float[np.ndarray, " orders"] | None = None,
) -> Iterator[TermArray]:
    """The inactive candidates that fail the test by most: as many as `wanted`, then more and more, then all.

    The worst few usually show what enters. All must be looked at only to prove that nothing does.
    """
    indices, ratios = gradients.above(_least_weights(iterate.design) if weights is None else weights, lam)
    # Active terms are among the worst, and a term can be listed twice.
    listed = 2 * wanted + len(iterate.active)
    while True:
        every = listed >= len(indices)
        worst = np.arange(len(indices)) if every else np.sort(np.argpartition(-ratios, listed)[:listed])
        terms = gradients.terms(indices[worst[np.argsort(-ratios[worst], kind="stable")]])
        distinct, first = np.unique(terms.keys, return_index=True)
        terms = terms[np.sort(first[~among(distinct, iterate.active_keys)])]
        terms = terms[iterate.search.is_candidate(terms, iterate.active_keys)]
        while len(terms) > wanted:
            yield terms[:wanted]
            wanted *= _GROWTH
        if every:
            yield terms
            return
        listed *= _GROWTH
