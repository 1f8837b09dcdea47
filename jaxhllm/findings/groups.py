"""Whether the interactions of a table's columns differ between groups of its rows."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from math import ceil, log, sqrt
from typing import Unpack

import numpy as np
import pandas as pd

from jaxhllm._util.checks import check_confidence
from jaxhllm.data.declarations import Declarations, KindKeywords
from jaxhllm.data.survey import ColumnLike
from jaxhllm.data.table import CountsLike, Dataset, MissingPolicy, TableLike, with_frequencies
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.encoding import find_columns
from jaxhllm.factors.terms import Term, closure, highest
from jaxhllm.findings import display
from jaxhllm.findings.rows import described, design_of
from jaxhllm.findings.screening import most_different_pairs
from jaxhllm.findings.sizes import size_of
from jaxhllm.hierarchical.learner.fit import fit
from jaxhllm.hierarchical.options import Options
from jaxhllm.model.display import term_label
from jaxhllm.model.model import Model
from jaxhllm.statistics.column_functions import narrowed
from jaxhllm.statistics.conditionals import terms_by_column
from jaxhllm.statistics.error_rates import benjamini_hochberg
from jaxhllm.statistics.term_tests import Evidence, TermTests

MAX_GROUPS = 60
# All pairs are compared if the rows can bear this many functions of each column.
_FEWEST_FUNCTIONS = 2
_METHOD = (
    "Each term's interaction with {by} is tested by the likelihood ratio in the regressions of its columns on the "
    "others. Where levels have an order, the more significant of the whole term and its trend is shown, and its "
    "p-value is doubled. p_fdr holds the false discovery rate, and its least value is the overall test (Simes). "
    "The odds ratio is that of one group over another's, with a {confidence:.4g}% interval."
)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare_groups`. It prints in a terminal and in a notebook."""

    by: Hashable
    p_value: float
    """Of the hypothesis that no term differs between the groups."""
    terms: pd.DataFrame
    """A row for each term that was compared, the clearest difference first."""
    groups: pd.Series
    """The observations in each group."""
    heading: list[str]
    method: str
    _dataset: Dataset
    _options: dict = field(default_factory=dict)

    @cached_property
    def models(self) -> dict[Hashable, Model]:
        """Each group's own network, at a false discovery rate of 5%. They are fitted on first use."""
        variables = self._dataset.variables
        column = variables.position(self.by)
        return {
            label: fit(
                _rows_of_group(self._dataset, column, code),
                goal="structure",
                correction="fdr",
                **self._options,
            )
            for code, label in enumerate(variables.levels[column])
            if label in self.groups.index
        }

    def __repr__(self) -> str:
        return display.as_text(self.heading, self.terms, self.method)

    def _repr_html_(self) -> str:
        return display.as_html(self.heading, self.terms, self.method)


def compare_groups(
    table: TableLike,
    by: Hashable,
    *,
    terms: Iterable[Sequence[Hashable]] | None = None,
    counts: CountsLike = None,
    weights: ColumnLike = None,
    strata: ColumnLike = None,
    clusters: ColumnLike = None,
    missing: MissingPolicy = "use",
    confidence: float = 0.95,
    seed: int = 0,
    **kinds: Unpack[KindKeywords],
) -> Comparison:
    """Test whether the columns interact in the same way in all groups. The columns' own frequencies may differ.

    A term differs between the groups exactly if it forms a higher term with `by`, so that term is what is tested.

    Args:
        table: The rows, as for `fit`.
        by: The column that says which group a row is in.
        terms: The terms to compare, as tuples of names. By default all pairs, or where the rows are too few for
            that, the pairs that interact in the groups together and those of the others that differ most.
        counts: As for `fit`, and so are `weights`, `strata`, `clusters` and `missing`.
        confidence: The coverage of the intervals.
        seed: For the draws of missing cells.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `fit`.

    Returns:
        A `Comparison`, with the overall `p_value`, the DataFrame `terms`, and each group's network in `models`.

    >>> cells = [[a, b, group] for a in (0, 1) for b in (0, 1) for group in (0, 1)]
    >>> comparison = compare_groups(cells, by=2, counts=[30, 20, 10, 20, 10, 20, 30, 20])
    >>> round(comparison.p_value, 3), comparison.terms["term"].tolist()
    (0.001, [(0, 1)])
    """
    check_confidence(confidence)
    Declarations.of(kinds)
    if not isinstance(by, Hashable):
        raise ValueError("by must be the name of one column. Add the groups to the table as a column.")
    options = replace(Options.of({**kinds, "missing": missing, "seed": seed}), forced=[(by,)])
    dataset = options.read(table, counts, weights=weights, strata=strata, clusters=clusters)
    variables, evidence = dataset.variables, Evidence.of_dataset(dataset, (), seed)
    group = variables.position(by)
    sizes = np.bincount(dataset.codes[:, group] + 1, dataset.counts, variables.sizes[group] + 1)[1:]
    groups = pd.Series(
        sizes, pd.Index(variables.levels[group], name=by, tupleize_cols=False), name="observations"
    )
    groups = groups[groups > 0]
    others = [column for column, own in enumerate(evidence.functions) if own.size and column != group]
    others = _without_copies(dataset, others) if terms is None else others
    _check_groups(by, len(groups), len(others), is_numeric=variables.kind(group) == "numeric")

    compared = set(combinations(others, 2)) if terms is None else _given(terms, dataset, group)
    widths = [min(evidence.functions[column].shape[1], _FEWEST_FUNCTIONS) for column in others]
    selects = terms is None and max(widths) * (sum(widths) - max(widths)) * len(groups) > evidence.budget
    max_order, factors = max(map(len, compared)), {}
    if selects or evidence.has_gaps or _is_narrowed(evidence, compared, group):
        # One fit to all groups draws the gaps, and stands in for what the regressions leave out.
        lam = 2 * sqrt((log(len(others)) if selects else 1) / evidence.observations.effective_size)
        pooled = fit(
            dataset, lam=lam, loss="pseudo", parameterization="standardized", max_order=max_order, seed=seed
        )
        evidence = Evidence.of_dataset(dataset, pooled.factors, seed)
        if selects:
            absent = compared - evidence.model.tables.keys()
            suspects = most_different_pairs(evidence, absent, group, len(others))
            # They were picked for their differences, so each answers for its share of all the absent pairs.
            factors = dict.fromkeys(suspects, len(absent) / max(len(suspects), 1))
            compared = (compared - absent).union(suspects)

    tests, rows = TermTests.of(evidence, _with_group(compared, group), given=[group]), []
    for term in highest(tests.terms):
        test, own = tests.test(term), tuple(column for column in term if column != group)
        outcome, design = evidence.outcome(test), design_of(evidence, test)
        outcome = outcome._replace(p_value=min(factors.get(own, 1) * outcome.p_value, 1.0))
        rows.append(
            {"term": variables.named(own), "order": len(own), **outcome._asdict()}
            | size_of(
                test,
                variables,
                evidence.model.shares,
                confidence=confidence,
                design=design,
                candidates=ceil(factors.get(own, 1)),
                last=group,
                trend=outcome.trend,
            )
        )
    frame = display.as_frame(rows, ["p_value", "p_fdr"])
    frame["p_fdr"] = benjamini_hochberg(frame["p_value"].to_numpy())
    p_value, name = float(np.min(frame["p_fdr"].to_numpy(), initial=1.0)), term_label((by,))

    listed = ", ".join(f"{term_label((label,))} ({size:,.6g})" for label, size in groups.items())
    heading = [
        *described(dataset, missing),
        f"Groups by {name}: {listed}",
        f"Do the interactions differ? {display.p_equals(p_value)}. At a false discovery rate of 5%, "
        f"{np.sum(frame['p_fdr'] <= 0.05):,} of {len(frame):,} terms do"
        + " (the pairs that interact in the groups together, and of the others those that differ most)"
        * selects,
    ]
    method = _METHOD.format(by=name, confidence=100 * confidence)
    return Comparison(
        by, p_value, frame, groups, heading, method, dataset, {"max_order": max_order, "seed": seed}
    )


def _without_copies(dataset: Dataset, columns: list[int]) -> list[int]:
    """A column that only relabels an earlier one is left out, since each one's terms would stand in for the other's."""
    codes = dataset.codes[dataset.counts > 0]
    firsts = {pd.factorize(codes[:, column])[0].tobytes(): column for column in reversed(columns)}
    return sorted(firsts.values())


def _check_groups(by: Hashable, groups: int, others: int, *, is_numeric: bool) -> None:
    if is_numeric:
        raise ValueError(
            f"Column {by!r} holds measurements, not groups. Cut it with pd.cut, or name it in nominal=."
        )
    if not 2 <= groups <= MAX_GROUPS:
        raise ValueError(f"Column {by!r} has {groups} group(s). Pass one with 2 to {MAX_GROUPS}.")
    if others < 2:
        raise ValueError(
            f"There is no interaction to compare. Pass at least two columns that vary besides {by!r}."
        )


def _given(terms: Iterable[Sequence[Hashable]], dataset: Dataset, group: int) -> set[Term]:
    found = [tuple(sorted(find_columns(dataset.variables, term))) for term in terms]
    if not found or any(len(term) < 2 or group in term for term in found):
        raise ValueError("terms must list tuples of two or more columns, without the column of the groups.")
    return closure(found)


def _with_group(terms: set[Term], group: int) -> set[Term]:
    return closure(tuple(sorted((*term, group))) for term in terms)


def _is_narrowed(evidence: Evidence, terms: set[Term], group: int) -> bool:
    by_column = {c: own for c, own in terms_by_column(_with_group(terms, group)).items() if c != group}
    functions = narrowed(evidence.functions, by_column, evidence.budget, [group])
    return any(own is not whole for own, whole in zip(functions, evidence.functions, strict=True))


def _rows_of_group(dataset: Dataset, column: int, code: int) -> Dataset:
    """Without the column of the groups. The other rows stay with a count of zero, so all groups share one program."""
    inside, others = dataset.codes[:, column] == code, np.delete(np.arange(len(dataset.variables)), column)
    codes, survey, counts = dataset.codes[:, others], dataset.survey, dataset.counts * inside
    if survey is not None:
        survey = survey.select(np.flatnonzero(inside[survey.row]))
        survey = replace(survey, weight=survey.weight / np.average(survey.weight, weights=survey.number))
        counts = survey.counts
    incomplete = float(counts @ (codes.min(axis=1) == MISSING))
    variables = dataset.variables.subset(others.tolist())
    return with_frequencies(
        replace(
            dataset, variables=variables, codes=codes, counts=counts, incomplete=incomplete, survey=survey
        )
    )
