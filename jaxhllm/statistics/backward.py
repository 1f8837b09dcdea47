"""Backward elimination: keep only the terms that pass a test, and the sub-terms of those."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Set
from dataclasses import replace

from jaxhllm.factors.terms import Term, closure, faces, highest, in_order
from jaxhllm.statistics.error_rates import ErrorRate
from jaxhllm.statistics.hidden_pairs import HIDDEN_SHARE, HiddenPairs
from jaxhllm.statistics.term_tests import Evidence, TermTests

# Dropping some terms was misjudged if a column's deviance rose by this many times the forecast, and so much more.
_OVERRUN, _LEEWAY = 1.5, 10.0
# A model is crowded if a regression has this many parameters for each observation. Its dropped terms are then tried
# again, unless their number times the rows is over the second figure.
_CROWDED, _MOST_RETRIED_ROWS = 0.1, 2**17
# Terms that return change the others' tests, so there are rounds. In each, a term with a p-value below this may take a
# neighbour's place. The last round only brings back what those exchanges have lost.
_RIVALS = (0.05, 0.05, 0.0)

# For a term's order and the number of terms in the model, the largest p-value that keeps the term.
type Level = Callable[[int, int], float]
# The terms in the order in which they were dropped, with what each should add to its columns' deviances.
type Dropped = dict[Term, dict[int, float]]


def eliminate(
    evidence: Evidence, terms: Iterable[Term], forced: Set[Term], error_rate: ErrorRate, max_order: int
) -> set[Term]:
    """Only terms with no super-term are tested, so the result is hierarchical.

    The weakest are dropped one by one from a quadratic approximation of each column's regression. The regressions
    are then fitted again, which checks the drops.
    """

    def level(order: int, kept: int) -> float:
        return evidence.level(error_rate, order, max_order=max_order, kept=kept)

    first = TermTests.of(evidence, terms)
    if not first.terms:
        return set(forced)
    tests = _backward(first, forced, level)
    if any(len(fit.estimates) > _CROWDED * evidence.observations.total for fit in first.fits.values()):
        for rival in _RIVALS:
            before, tests = (
                tests,
                _backward(_with_second_chances(tests, first.terms, level, rival), forced, level),
            )
            if tests.terms == before.terms:
                break
    return _with_hidden_pairs(tests, first.terms, forced, HIDDEN_SHARE * level(2, 1))


def _with_hidden_pairs(
    tests: TermTests, candidates: Set[Term], forced: Set[Term], needed: float
) -> set[Term]:
    """With the dropped pairs that pass their second test."""
    evidence, kept = tests.evidence, tests.terms | forced
    hidden = HiddenPairs(tests, kept)

    def outcome(pair: Term) -> tuple[float, float]:
        if (test := hidden.test(pair)) is None:
            return 1.0, 0.0
        found = evidence.outcome(test, needed)
        return found.p_value, -found.statistic

    for (p_value, _), pair in sorted((outcome(pair), pair) for pair in candidates - kept):
        # A pair that has come back may explain the next.
        if p_value <= needed and outcome(pair)[0] <= needed:
            kept = kept | {pair}
            hidden = HiddenPairs(tests, kept)
    return kept


def _backward(tests: TermTests, forced: Set[Term], level: Level) -> TermTests:
    while dropped := _drop_weak(replace(tests, terms=set(tests.terms), fits=dict(tests.fits)), forced, level):
        tests = _checked(tests, dropped)
    return tests


def _with_second_chances(tests: TermTests, candidates: Set[Term], level: Level, rival: float) -> TermTests:
    """In a crowded model, many weak terms can stand in for a real one. So each is tried beside those that are left.

    It returns if it passes, or if beside it a neighbour is the weaker of the two, and so has been standing in for it.
    """
    evidence, returning, tops = tests.evidence, set(), highest(tests.terms)
    dropped = [term for term in in_order(candidates) if closure([term]) - tests.terms == {term}]
    if len(dropped) * len(evidence.source) > _MOST_RETRIED_ROWS:
        return tests
    for term in dropped:
        trial, needed = (
            TermTests.of(evidence, {*tests.terms, term}, earlier=tests),
            level(len(term), len(tests.terms) + 1),
        )
        p_value = evidence.outcome(trial.test(term), needed).p_value
        rivals = (own for own in tops if len(own) == len(term) and not set(own).isdisjoint(term))
        if p_value <= needed or (
            p_value <= rival
            and any(evidence.outcome(trial.test(own), needed).p_value > p_value for own in rivals)
        ):
            returning.add(term)
    return TermTests.of(evidence, tests.terms | returning, earlier=tests)


def _drop_weak(tests: TermTests, forced: Set[Term], level: Level) -> Dropped:
    """Drop the weakest term until all pass. Under the false discovery rate that is Benjamini and Hochberg's rule."""

    def entry(term: Term) -> tuple[float, Term]:
        needed = level(len(term), len(tests.terms))
        return -tests.evidence.outcome(tests.test(term), needed).p_value / level(len(term), 1), term

    def fails(entry: tuple[float, Term]) -> bool:
        order = len(entry[1])
        return -entry[0] * level(order, 1) > level(order, len(tests.terms))

    dropped: Dropped = {}
    holders = Counter(face for term in tests.terms for face in faces(term))
    while any(
        map(fails, queue := sorted(entry(term) for term in highest(tests.terms) if term not in forced))
    ):
        # A drop changes the tests of its neighbours. Each is brought up to date only when its turn comes.
        while queue and fails(queue[0]):
            _, term = current = entry(heapq.heappop(queue)[1])
            if not fails(current) or (queue and current[0] > queue[0][0] / 2):
                heapq.heappush(queue, current)
                continue
            dropped[term] = tests.drop(term)
            holders.subtract(faces(term))
            for face in faces(term):
                if len(face) > 1 and not holders[face] and face not in forced:
                    heapq.heappush(queue, entry(face))
    return dropped


def _checked(before: TermTests, dropped: Dropped) -> TermTests:
    """The regressions without these terms. Where a column lost more than was forecast, its later drops are undone."""
    after = before
    while True:
        after = TermTests.of(before.evidence, closure(before.terms - dropped.keys()), earlier=after)
        undone = set()
        for column, fit in before.fits.items():
            own = [term for term in dropped if column in term]
            forecast = _OVERRUN * sum(dropped[term][column] for term in own) + _LEEWAY
            if len(own) > 1 and after.deviance(column) - fit.deviance > forecast:
                undone.update(own[len(own) // 2 :])
        if not undone:
            return after
        undone = closure(undone)
        dropped = {term: rises for term, rises in dropped.items() if term not in undone}
