"""The steps of a fit: grow a working set of terms and solve within it, until no candidate would enter."""

from collections.abc import Callable, Iterable, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import inf
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxhllm._util.arrays import pad
from jaxhllm._util.floats import working_dtype
from jaxhllm.factors.terms import Term, all_terms, closure, in_order
from jaxhllm.hierarchical.batches import solve_batch
from jaxhllm.hierarchical.capacity import Capacity, capacity_of_rows
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.devices import padded_rows
from jaxhllm.hierarchical.entering import entering_terms
from jaxhllm.hierarchical.imputer import Imputer
from jaxhllm.hierarchical.iterate import Iterate
from jaxhllm.hierarchical.limits import check_all_terms, check_terms
from jaxhllm.hierarchical.precision import ROUGH, SCORING, fit_tolerance, loss_dtype
from jaxhllm.hierarchical.problem import solve
from jaxhllm.hierarchical.search import Search
from jaxhllm.hierarchical.state import FitState
from jaxhllm.hierarchical.training_data import Counts
from jaxhllm.solvers.working_set import solve_on_working_sets
from jaxhllm.tuning.path import warm_start

# While the entering terms are over `_MANY` of the working set, it is solved only to this share of their moves.
_LOOSENESS, _MANY = 0.05, 0.1
# A solve that comes within this factor of the final tolerance goes on to it, since a new one has no memory.
_NEARLY_FINAL = 3.0
# Terms that would enter at this share of lam are taken along, or each would cost a solve of its own.
_NEARLY = 0.9
# One expansion adds as many cells as are active, or this many, or this share of the capacity if that is more.
_FEWEST_NEW_CELLS, _NEW_SHARE = 2048, 1 / 8
# A term whose first step would be below this share of the tolerance counts as optimal at zero.
_NEGLIGIBLE = 0.1
# Imputation needs only half its rounds after a fit whose lam was within this factor.
_NEARBY = 2.5
# EM goes on from lam to lam of a path that is scored, so each needs few rounds.
_MOST_SCORING_ROUNDS = 2
# Between its searches EM only follows the draws. More steps than this would fit their noise.
_STEPS_PER_ROUND = 8
# A cold start of EM fits poor draws, so each of its early searches has this many times the lam of the next.
_CONTINUATION = 1.6

type Starts = Sequence[Float[np.ndarray, " params"]]


def initial_state(
    design: Design,
    counts: Sequence[Counts] | None = None,
    *,
    on_solve: Callable[[float, int], None] | None = None,
    like: FitState | None = None,
) -> FitState:
    """The fit with no penalised term, for each of these counts of the design's rows or for its own.

    With `like`, an earlier state of the same design, it takes over the programs that were compiled for that.
    """
    data, imputer = design.data, None
    members = [data.rows] if counts is None else data.with_counts(counts)
    if counts is not None or like is not None:
        # Folds often lose a level. A pseudo-count that is not needed changes nothing, and saves a compilation.
        members = [replace(rows, pseudo_count=np.array(data.pseudo_count)) for rows in members]
    if design.imputes:
        imputer, members = Imputer.of(design).first_draws(members)
    length = capacity_of_rows(design, len(members[0].counts))
    if design.imputes:
        members = [padded_rows(rows, length) for rows in members]
    else:
        padded = [pad(np.asarray(rows.counts), length) for rows in members]
        members = data.devices.placed(padded_rows(members[0], length), padded)
    search, dtype = Search.of(design), loss_dtype(design, working_dtype(), fit_tolerance(design, 1.0))
    capacity, problem = (like.capacity if like else Capacity.first(design)).problem(design.layout([]))
    params = np.asarray(problem.objective.independence())[: problem.layout.size]
    iterates = tuple(Iterate(search, problem.with_rows(rows), params, set(), dtype) for rows in members)
    state = FitState(iterates, capacity, capacity, iterates, imputer, on_solve=on_solve)
    if not (data.devices.mesh or jax.default_backend() != "cpu"):
        _compile_ahead(iterates[0], fit_tolerance(design, 1.0))
    # The frequencies of the levels give the best main effects only for a likelihood with nothing else in it.
    constraints = design.constraints
    if (
        constraints.forced
        or constraints.cells
        or design.tally
        or data.rows.completions
        or not design.loss.is_likelihood
    ):
        state = _solve(state, constraints.forced, [1.0] * len(members), fit_tolerance(design, 1.0))
    return forget_path(state)


def _compile_ahead(iterate: Iterate, tolerance: float) -> None:
    """Compile the solver in another thread, while this one compiles and runs the first search."""

    def one_step() -> None:
        with jax.enable_x64(precise):
            solve(iterate.problem, 1.0, start=iterate.padded_params, tolerance=tolerance, max_steps=1)

    precise = jax.dtypes.canonicalize_dtype(float) == np.float64
    pool = ThreadPoolExecutor(1)
    pool.submit(one_step)
    pool.shutdown(wait=False)


def forget_path(state: FitState) -> FitState:
    """The same weights, as the start of a new path."""
    iterates = tuple(replace(iterate, lam=inf) for iterate in state.iterates)
    return replace(state, iterates=iterates, earlier=iterates)


def optimize(state: FitState, lams: Sequence[float], *, slack: float = 1.0) -> FitState:
    """The optimum of each member at its lam, over all candidates, to `slack` times the tolerance."""
    design = state.design
    if min(lams) == 0 or not design.penalty.sparse:
        check_all_terms(design)
        terms = filter(design.constraints.allows, all_terms(len(design.encoding.columns), design.max_order))
        return optimize_terms(state, {*terms, *design.constraints.forced}, lams, slack=slack)

    def search(state: FitState, lams: Sequence[float], tolerance: float, starts: Starts | None) -> FitState:
        return solve_on_working_sets(
            _Progress(state, set(), starts, solved=False),
            lambda progress, reached: _expand(progress, lams, reached, tolerance, slack=tolerance / final),
            lambda progress, wanted: _solve_working_set(progress, lams, wanted),
            tolerance,
        ).state

    final = fit_tolerance(design, min(lams))
    return _fit(state, search, lams, slack, _warm_starts(state, lams))


def optimize_terms(
    state: FitState, terms: Set[Term], lams: Sequence[float], *, slack: float = 1.0
) -> FitState:
    """The optimum of each member at its lam, over these terms alone."""
    return _fit(
        state, lambda state, lams, tolerance, _: _solve(state, terms, lams, tolerance), lams, slack, None
    )


def _fit(
    state: FitState,
    on_completed_rows: Callable[[FitState, Sequence[float], float, Starts | None], FitState],
    lams: Sequence[float],
    slack: float,
    starts: Starts | None,
) -> FitState:
    """Run a fit to a tolerance. With missing cells, first alternate rough fits with new draws (Gibbs EM)."""
    design, earlier = state.design, state.iterates
    state = replace(state, iterates=tuple(replace(iterate, steps=0) for iterate in earlier))
    if state.imputer is not None:
        last_lam = max(iterate.lam for iterate in earlier)
        nearby = last_lam <= _NEARBY * max(lams)
        rounds = _rounds_of_em(state.imputer, slack, nearby=nearby)
        for count in range(rounds):
            # The terms change little from round to round, so new ones are sought in the rounds 0, 1, 3, 7 and so on.
            seeks_terms = (count + 1).bit_count() == 1 and (slack < SCORING or count == 0)
            searches_left = max((rounds // 2 + 1).bit_length() - (count + 1).bit_length(), 0)
            now = [lam * _CONTINUATION ** (searches_left * (last_lam == inf)) for lam in lams]
            rough = fit_tolerance(design, min(now), SCORING)
            if not seeks_terms:
                terms = state.iterates[0].problem.layout.terms
                state, starts = _solve(state, terms, now, rough, max_steps=_STEPS_PER_ROUND), None
            # The last lam's solution is as good a start for EM as one more solve would give.
            elif count or not nearby:
                state, starts = on_completed_rows(state, now, rough, starts), None
            assert state.imputer is not None
            state = state.with_draws(*state.imputer.redraw([iterate.parts for iterate in state.iterates]))
    tolerance = fit_tolerance(design, min(lams), slack)
    return replace(on_completed_rows(state, lams, tolerance, starts), earlier=earlier)


def _rounds_of_em(imputer: Imputer, slack: float, *, nearby: bool) -> int:
    """A nearby start halves them, and so does a rough fit. The draws for a fit's score are one more round."""
    rounds = imputer.rounds // 2 if nearby else imputer.rounds
    return (
        min(rounds // 4, _MOST_SCORING_ROUNDS)
        if slack >= SCORING
        else max(rounds // 2 if slack > 1 else rounds, 1)
    )


def _warm_starts(state: FitState, lams: Sequence[float]) -> Starts | None:
    if state.earlier[0].lam == inf:
        return None
    layout = state.iterates[0].problem.layout
    moved = layout.carry_over([older.params for older in state.earlier], state.earlier[0].problem.layout)
    return [
        warm_start(params, last.params, (older.lam, last.lam, lam))
        for params, older, last, lam in zip(moved, state.earlier, state.iterates, lams, strict=True)
    ]


class _Progress(NamedTuple):
    """What the working-set loop carries."""

    state: FitState
    working: Set[Term]
    starts: Starts | None
    solved: bool
    """Whether there has been a solve at these lams."""


def _solve_working_set(progress: _Progress, lams: Sequence[float], tolerance: float) -> _Progress:
    state = _solve(progress.state, progress.working, lams, tolerance, progress.starts)
    return _Progress(state, progress.working, None, solved=True)


def _expand(
    progress: _Progress, lams: Sequence[float], reached: float, final: float, *, slack: float
) -> tuple[_Progress, float] | None:
    """The next working set and the tolerance to solve it to, or None if the fit is over."""
    state, precise, thorough, tested = progress.state, reached <= final, False, lams
    rough = slack > 1
    if precise and not any(iterate.converged for iterate in state.iterates):
        return None
    # Once the solves are precise the set only grows, so the search ends. Until then, zero terms are dropped.
    kept, least_move = (progress.working, _NEGLIGIBLE * final) if precise else (state.active, None)
    entering = _entering(state, tested, kept, least_move, thorough)
    # A rough fit leaves out terms whose moves together are within its tolerance.
    if precise and _length(entering) <= rough * final:
        # A fit that is only scored need not extend its weakest terms.
        if slack > 2 * ROUGH and state.search.complete_order <= 2:
            return None
        # For a rough fit of folds, one is enough to show a strong term that has no active sub-term.
        thorough, tested = True, lams[:1] if rough and min(lams) == max(lams) else lams
        entering = _entering(state, tested, kept, least_move, thorough)
        if _length(entering) <= rough * final:
            return None
    nearly = (
        _entering(state, [_NEARLY * lam for lam in tested], kept, None, thorough) if progress.solved else {}
    )
    working = _enlarged(state, kept, list(entering), list(entering | nearly), precise)
    loose = min(_LOOSENESS * _length(entering), reached / 2)
    worth_stopping = len(entering) > _MANY * len(working) and loose > _NEARLY_FINAL * final
    return progress._replace(working=working), loose if worth_stopping else final


def _entering(
    state: FitState, lams: Sequence[float], kept: Set[Term], least_move: float | None, thorough: bool
) -> dict[Term, float]:
    """What enters in the first members, one for each lam, furthest first. A guess tries only the smallest lam."""
    moves: dict[Term, float] = {}
    for iterate, lam in zip(state.iterates, lams, strict=False):
        if least_move is not None or lam == min(lams):
            for term, move in entering_terms(
                iterate, lam, kept, least_move=least_move, thorough=thorough
            ).items():
                moves[term] = max(move, moves.get(term, 0))
    return dict(sorted(moves.items(), key=lambda item: -item[1]))


def _length(moves: dict[Term, float]) -> float:
    return float(np.linalg.norm(list(moves.values())))


def _enlarged(
    state: FitState, kept: Set[Term], entering: list[Term], wanted: list[Term], precise: bool
) -> set[Term]:
    """`kept` with the wanted terms, or with fewer of them where that saves a compilation."""
    cells = state.design.encoding.cells
    budget = max(_FEWEST_NEW_CELLS, _NEW_SHARE * state.capacity.lengths["params"], cells(state.active).sum())
    entering, wanted = (
        terms[: 1 + np.searchsorted(np.cumsum(cells(terms)), budget)] for terms in (entering, wanted)
    )
    # After a rough solve, about half of what seems to enter does not.
    fewer = [] if precise else [entering[: len(entering) // 2 + 1], entering[: len(entering) // 4 + 1]]
    options = (closure({*kept, *added}) for added in [wanted, entering, *fewer])
    return next(filter(state.capacity.holds, options), None) or closure({*kept, *entering})


def _solve(
    state: FitState,
    working: Iterable[Term],
    lams: Sequence[float],
    tolerance: float,
    starts: Starts | None = None,
    max_steps: int | None = None,
) -> FitState:
    """One compiled solve of these terms for every member."""
    design, capacity, problem = state.design, state.capacity, state.iterates[0].problem
    terms = in_order(working)
    starts = starts or [iterate.params for iterate in state.iterates]
    if terms != problem.layout.terms or capacity is not state.padded_to:
        check_terms(design, terms, f"Use a lam above {min(lams):.3g}, or a lower max_order.")
        layout = design.layout(terms)
        starts = layout.carry_over(starts, problem.layout)
        capacity, problem = capacity.problem(layout)
    problems = [problem.with_rows(iterate.problem.rows) for iterate in state.iterates]
    padded = [pad(start, len(problem.objective.block)) for start in starts]
    max_steps = min(max_steps or design.options.max_steps, design.options.max_steps)
    solutions = solve_batch(problems, lams, padded, tolerance, max_steps, state.feature_ridge, state.batched)
    dtype = loss_dtype(design, working_dtype(), fit_tolerance(design, min(lams)))
    iterates = tuple(
        Iterate.of(state.search, problem, solution, dtype, last.steps)
        for problem, solution, last in zip(problems, solutions, state.iterates, strict=True)
    )
    if state.on_solve:
        state.on_solve(min(lams), len(iterates[-1].active))
    return replace(state, iterates=iterates, capacity=capacity, padded_to=capacity)
