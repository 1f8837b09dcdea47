"""Edges by search for small vertex separators (Anandkumar, Tan, Huang and Willsky, 2012)."""

from math import comb
from typing import Literal, Protocol, Unpack

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm._util.checks import check_choice, check_count, check_number
from jaxhllm._util.messages import approximately
from jaxhllm.data.declarations import KindKeywords
from jaxhllm.data.table import CountsLike, MissingPolicy, TableLike
from jaxhllm.factors.terms import Term
from jaxhllm.graphs.edges import Cases, GraphData, joined
from jaxhllm.graphs.independence import Criterion, MomentTests, Others, Pools, TableTests
from jaxhllm.graphs.retesting import retested, screening_level
from jaxhllm.losses.catalog import LossName
from jaxhllm.model.model import Model
from jaxhllm.statistics.error_rates import ErrorRate

TestName = Literal["information", "variation", "covariance"]
Among = Literal["auto", "all", "neighbours"]

# The cells in all tables for one size of separator that take about ten seconds, and about an hour.
_QUICK_WORK, MAX_WORK = 2**28, 2**37


class Tests(Protocol):
    @property
    def widths(self) -> Int[np.ndarray, " variables"]:
        """How much each column multiplies the work of a test by. Zero for one that does not vary."""
        ...

    def separated(self, a: int, others: Others, size: int, pools: Pools) -> Bool[np.ndarray, " others"]:
        """For each of `others`, whether some `size` columns of its pool make it independent of `a`."""
        ...


def separators(
    table: TableLike,
    *,
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    test: TestName = "information",
    max_size: int = 2,
    alpha: float = 0.05,
    threshold: float | None = None,
    among: Among = "auto",
    retest: bool = True,
    loss: LossName = "auto",
    seed: int = 0,
    **kinds: Unpack[KindKeywords],
) -> Model:
    """Join two columns unless some set of at most `max_size` others makes them look independent.

    Args:
        table, counts, missing: As in `hllm.fit`.
        test: "information" (G²), "covariance" (Bartlett's test) or "variation".
        max_size: The most columns in a separator.
        alpha: The level of the tests, which is divided by the number of pairs.
        threshold: With this, two columns count as independent if the statistic is at most this large.
        among: Whether separators come from "all" columns, or from the "neighbours" that smaller sets left.
            "auto" is all where that is quick.
        retest: Whether, without `threshold`, the search only proposes edges, at a laxer level. Those and the edges
            of the Chow-Liu forest must then pass a test given all the other neighbours of their ends.
        loss: How the edges' weights are fitted together at the end: "auto", "exact" or "pseudo".
        seed: For the draws of missing cells.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        The pairwise `Model`.

    >>> separators([[a, a, b] for a in (0, 1) for b in (0, 1)] * 20).terms
    [(0, 1)]
    """
    check_choice("test", test, TestName)
    check_separation(max_size, alpha, threshold, among)
    retest = retest and threshold is None

    def learn(cases: Cases) -> tuple[set[Term], str]:
        level = screening_level(alpha / cases.pairs) if retest else alpha / cases.pairs
        criterion = Criterion(test, level, threshold, cases.together)
        tests = MomentTests.of(cases, criterion) if test == "covariance" else TableTests(cases, criterion)
        edges, searched = inseparable(tests, max_size, among)
        # Where columns nearly stand in for each other, each of their edges is cut by a set whose own edges go too.
        return edges | data.forest if retest else edges, searched

    data = GraphData.read(table, counts, missing, kinds, loss=loss, seed=seed)
    cases, (edges, searched) = data.learn(learn, lambda found: found[0])
    if retest:
        edges = retested(data, cases, edges, ErrorRate(alpha))
    level = {"alpha": alpha} if threshold is None else {"threshold": threshold}
    return data.fitted(cases, edges, "separators", test=test, max_size=max_size, among=searched, **level)


def check_separation(max_size: int, alpha: float, threshold: float | None, among: Among) -> None:
    check_count("max_size", max_size, least=0)
    check_choice("among", among, Among)
    if check_number("alpha", alpha, positive=True) >= 1:
        raise ValueError(f"alpha={alpha!r} is a significance level. Pass a number below 1, such as 0.05.")
    if threshold is not None:
        check_number("threshold", threshold)


def inseparable(tests: Tests, max_size: int, among: Among) -> tuple[set[Term], str]:
    """The pairs that no small set separates, and whether the sets came from "all" columns or "neighbours".

    Neighbours are those that smaller sets left, so the order of the columns does not matter.
    """
    varying = tests.widths > 0
    others = np.outer(varying, varying) & ~np.eye(len(varying), dtype=bool)
    linked, searched = others.copy(), "all"
    for size in range(min(max_size, np.count_nonzero(varying) - 2) + 1 if others.any() else 0):
        pools = others
        if size > 1:
            if among == "neighbours" or (
                among == "auto" and _work(tests, linked, others, size) > _QUICK_WORK
            ):
                pools, searched = linked.copy(), "neighbours"
            if (work := _work(tests, linked, pools, size)) > MAX_WORK:
                raise ValueError(
                    f"Separators of {size} columns need tables of {approximately(work)} cells, and the limit is "
                    f"{MAX_WORK:,}. Lower max_size, use among='neighbours', or use fewer columns."
                )
        for a in range(len(linked)):
            if len(later := a + 1 + np.flatnonzero(linked[a, a + 1 :])):
                allowed = (pools[a] | pools[later]) & others[a] & others[later]
                cut = later[tests.separated(a, later, size, allowed)]
                linked[a, cut] = linked[cut, a] = False
    return joined(linked, "and"), searched


def _work(tests: Tests, linked: np.ndarray, pools: np.ndarray, size: int) -> float:
    """About how many cells the tests of this size go through."""
    widths: Float[np.ndarray, " variables"] = tests.widths.astype(float)
    a, b = np.nonzero(np.triu(linked))
    lengths = np.minimum(pools.sum(axis=1)[a] + pools.sum(axis=1)[b], np.count_nonzero(widths)) - 2
    sets = np.array([min(comb(max(length, 0), size), 1e300) for length in lengths.tolist()], float)
    return float(2 * widths[a] * widths[b] @ sets * widths[widths > 0].mean() ** size)
