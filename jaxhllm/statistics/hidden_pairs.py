"""A second test for a pair whose columns are nearly determined by others, as by copies.

The regressions cannot see such a pair. So it is tested without the neighbours of each column that have no other path
to its partner. Those can be summed out of the model with no change to the pair.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set

import numpy as np

from jaxhllm.factors.tensors import constraints, tallies
from jaxhllm.factors.terms import Term, closure
from jaxhllm.statistics.conditionals import terms_by_column
from jaxhllm.statistics.term_tests import TermTest, TermTests

# A column is nearly determined if its terms leave less than this share of its deviance.
_DETERMINED = 0.5
# A pair that such columns may hide is tested again at this share of its level, which adds little to the error rate.
HIDDEN_SHARE = 0.01


class HiddenPairs:
    """For a model with these terms, whose regressions are those of `tests`."""

    def __init__(self, tests: TermTests, terms: Set[Term]) -> None:
        self._evidence, self._terms, factors = tests.evidence, terms, tests.evidence.model.factors
        self._determined = {column for column in tests.fits if _is_determined(tests, column)}
        batches = (*tallies(factors), *constraints(factors))
        self._links = [*terms, *(own for batch in batches for own in batch.variables.tolist())]
        # For each column, the parts into which the model falls without it. A wide table would search them too often.
        self._parts: dict[int, list[set[int]]] = defaultdict(list)

    def test(self, pair: Term) -> TermTest | None:
        """None unless it is a pair that such neighbours could hide."""
        if len(pair) != 2 or self._determined.isdisjoint(pair):
            return None
        terms = {pair}
        for column, partner in (pair, pair[::-1]):
            if not (reached := next((part for part in self._parts[column] if partner in part), None)):
                self._parts[column].append(reached := _reached(self._links, partner, without=column))
            own = {term for term in self._terms if column in term}
            terms |= (on_paths := {term for term in own if reached.intersection(term)})
            if on_paths == own:
                return None
        return TermTests.of(self._evidence, closure(terms)).test(pair)


def _is_determined(tests: TermTests, column: int) -> bool:
    evidence, shares = tests.evidence, tests.evidence.model.shares[column]
    observations = evidence.observations.total * evidence.observed_share([column])
    return tests.fits[column].deviance < _DETERMINED * -2 * observations * (
        shares @ np.log(shares + (shares == 0))
    )


def _reached(terms: Iterable[Sequence[int]], start: int, *, without: int) -> set[int]:
    """The columns to which these terms lead from one column, by paths that avoid another."""
    by_column, reached, waiting = terms_by_column(map(tuple, terms)), {start}, [start]
    while waiting:
        found = set().union(*by_column[waiting.pop()]) - reached - {without}
        reached |= found
        waiting += found
    return reached
