"""What a statistician reports of a model: its rows, its fit, and each highest term's test and size."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import comb, inf
from typing import Any

import pandas as pd

from jaxhllm._util.checks import check_confidence
from jaxhllm.data.survey import ColumnLike
from jaxhllm.data.table import CountsLike, Dataset, TableLike
from jaxhllm.factors.encoding import find_columns
from jaxhllm.factors.terms import Term, closure, highest
from jaxhllm.findings import display
from jaxhllm.findings.rows import columns_of, described, design_of, fitted_rows
from jaxhllm.findings.selection import HalfSpace
from jaxhllm.findings.sizes import size_of
from jaxhllm.findings.unpenalised import dropping_tests, wald_tests
from jaxhllm.hierarchical.learner.fit import fit
from jaxhllm.model.display import term_label
from jaxhllm.model.model import Model
from jaxhllm.model.report import NO_FIT, Report
from jaxhllm.statistics.distributions import NullDistribution
from jaxhllm.statistics.error_rates import ErrorRate
from jaxhllm.statistics.hidden_pairs import HIDDEN_SHARE, HiddenPairs
from jaxhllm.statistics.term_tests import Evidence, TermTest, TermTests

_SAMPLING = ("counts", "weights", "strata", "clusters")
_LONGEST_FORMULA = 320
_BY_REGRESSIONS = (
    "Each highest term is tested by the likelihood ratio in the regressions of its columns on the others, "
    "refitted with no penalty."
)
_SIZES = (
    "Each odds ratio is the term's clearest, with other columns fixed. Its {:.4g}% interval allows for that."
)


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """The result of `summary`. It prints in a terminal and in a notebook."""

    model: Model
    terms: pd.DataFrame
    """A row for each highest term, the clearest first. docs/reference/statistics.md explains the columns."""
    columns: pd.DataFrame
    """Each column's `kind`, its number of `levels`, and in how many observations it is `missing`."""
    formula: str
    heading: list[str]
    """The lines that describe the rows and the fit."""
    method: str
    """How the tests and intervals were found."""

    def __repr__(self) -> str:
        return display.as_text(self.heading, self.terms, self.method)

    def _repr_html_(self) -> str:
        return display.as_html(self.heading, self.terms, self.method)


def summary(
    model: Model,
    table: TableLike,
    *,
    counts: CountsLike = None,
    weights: ColumnLike = None,
    strata: ColumnLike = None,
    clusters: ColumnLike = None,
    confidence: float = 0.95,
) -> Summary:
    """Test each highest term of a model, and give its size as an odds ratio and in words.

    Where the terms were selected on the same rows, the p-values and intervals allow for that.

    Args:
        model: From `fit_terms`, `fit` or a learner of `graphs`.
        table: The rows that it was fitted to.
        counts: As in the fit, and so are `weights`, `strata` and `clusters`. Those that `fit` or `fit_terms` was
            given by name can be left out.
        confidence: The coverage of the intervals.

    Returns:
        A `Summary`, whose `terms` is a DataFrame.

    >>> from jaxhllm import fit_terms
    >>> cells = pd.DataFrame({"smoker": ["no", "no", "yes", "yes"], "ill": ["no", "yes"] * 2, "n": [30, 10, 10, 30]})
    >>> summary(fit_terms(cells, [("smoker", "ill")], counts="n"), cells).terms["sentence"][0]
    'The odds of smoker yes against no are 9 times as high with ill yes as with no (3.3 to 25).'
    """
    check_confidence(confidence)
    if not isinstance(model, Model) or model.hidden or model.report.learner == NO_FIT.learner:
        raise ValueError(
            "summary takes a fitted Model without hidden variables, and then its table: summary(fit(table), table)."
        )
    if "imputations" in dict(model.report.details):
        raise ValueError(
            "This model was pooled from imputations. Test its terms with anova, or fit the table with its gaps and "
            "summarise that."
        )
    dataset = fitted_rows(model, table, counts=counts, weights=weights, strata=strata, clusters=clusters)
    report, variables = model.report, model.variables
    terms = closure(tuple(sorted(find_columns(variables, term))) for term in model.terms)
    given = bool(report.fingerprint) and not report.options
    rows, method = (_of_given if given else _of_selected)(model, dataset, terms, confidence)
    for term, row in rows.items():
        row |= {"term": variables.named(term), "order": len(term)}
    if rows:
        method = f"{method} {_SIZES.format(100 * confidence)}"

    alone = [(column,) for column in sorted(set(range(len(variables))).difference(*terms))]
    formula = "~ " + " + ".join(
        "*".join(term_label((name,)) for name in variables.named(term)) for term in [*highest(terms), *alone]
    )
    shown = (
        formula
        if len(formula) <= _LONGEST_FORMULA
        else formula[:_LONGEST_FORMULA].rsplit(" + ", 1)[0] + " + ..."
    )
    heading = [*described(dataset, report.missing), f"Formula: {shown}", *_fit(report)]
    frame = display.as_frame(list(rows.values()), ["p_value", "p_bonferroni"])
    return Summary(
        model, frame, columns_of(dataset), formula, heading, method if rows else "There is no term to test."
    )


type Rows = dict[Term, dict[str, Any]]


def _of_given(model: Model, dataset: Dataset, terms: set[Term], confidence: float) -> tuple[Rows, str]:
    evidence, covariance = Evidence.of_dataset(dataset, model.factors), model.report.covariance
    tops = [term for term in highest(terms) if all(evidence.functions[column].size for column in term)]
    dropped, walds = dropping_tests(model, dataset, tops), wald_tests(model, evidence, highest(terms))
    regressions = TermTests.of(evidence, terms if walds.keys() < set(tops) else ())
    rows = {}
    for term in tops:
        if test := walds.get(term):
            design = NullDistribution(1, 1, (covariance and covariance.df) or inf)
            null = _hotelling(test.df, design.denominator_df)
        else:
            test = regressions.test(term)
            design, null = design_of(evidence, test), evidence.null(test)
        if refit := dropped.get(term):
            statistic, df, p_value = refit.statistic, refit.df, refit.p_value
        else:
            statistic, df, p_value = test.statistic, test.df, null.p_value(test.statistic)
        rows[term] = {"statistic": statistic, "df": df, "p_value": p_value}
        rows[term] |= {"p_bonferroni": min(len(tops) * p_value, 1.0)}
        rows[term] |= size_of(
            test, model.variables, evidence.model.shares, confidence=confidence, design=design
        )
    if dropped:
        names = "; ".join(sorted({test.method for test in dropped.values()}))
        method = f"Each highest term is tested by fitting the model without it ({names})."
    else:
        method = _BY_REGRESSIONS if regressions.terms else "Each highest term has Wald's test."
    return rows, f"{method} The terms are taken as chosen before the rows were seen."


def _hotelling(df: int, design_df: float) -> NullDistribution:
    """Of Wald's statistic, where its covariance was estimated with so many degrees of freedom."""
    left = max(design_df - df + 1, 1)
    return NullDistribution(df if design_df == inf else df * design_df / left, df, left)


def _of_selected(model: Model, dataset: Dataset, terms: set[Term], confidence: float) -> tuple[Rows, str]:
    report, options, factors = model.report, model.options, model.factors
    pruned = options.get("goal") == "structure"
    by_fit = "lam" in options and report.learner == "hierarchical"
    if by_fit and options.get("refit") and not pruned:
        # The penalised weights tell how narrowly each term was selected.
        factors = fit(
            dataset, **{key: options[key] for key in options.keys() - {"refit", *_SAMPLING}}
        ).factors
    evidence = Evidence.of_dataset(dataset, factors, options.get("seed", 0))
    tests = TermTests.of(evidence, terms)
    forced = closure(tuple(sorted(find_columns(model.variables, term))) for term in options.get("forced", ()))
    keeps_all = by_fit and not pruned and (not options["lam"] or options.get("penalty") == "ridge")

    def region_of(test: TermTest, share: float) -> HalfSpace:
        if not pruned:
            return HalfSpace.of_penalty(test, evidence, report.selection, options["lam"], report.loss)
        error_rate = ErrorRate.of(options.get("alpha"), options.get("correction"))
        level = evidence.level(
            error_rate, len(test.term), max_order=options.get("max_order"), kept=len(terms)
        )
        return HalfSpace.of_test(test, evidence, share * level)

    rows, hidden = {}, HiddenPairs(tests, tests.terms)
    for term in highest(tests.terms):
        test, share, candidates = tests.test(term), 1.0, comb(evidence.columns, len(term))
        second = hidden.test(term)
        if second and evidence.outcome(second).p_value < HIDDEN_SHARE * evidence.outcome(test).p_value:
            test, share = second, HIDDEN_SHARE
        elif pruned and evidence.outcome(test).statistic > test.statistic:
            # It was kept for what one column tells, since the others are nearly determined.
            test, share = replace(test, statistic=test.largest), 1 / test.parts[-1].factor
        null, selected = evidence.null(test), term not in forced and not keeps_all
        region = region_of(test, share) if selected and by_fit else None
        outcome = evidence.outcome(test)
        adjusted = min(candidates * outcome.p_value / share, 1.0)
        p_value = (
            region.p_value(test, null) if region else adjusted if selected else null.p_value(test.statistic)
        )
        rows[term] = {
            "statistic": test.statistic,
            "df": test.df,
            "p_value": p_value,
            "p_bonferroni": adjusted,
        }
        rows[term] |= size_of(
            test,
            model.variables,
            evidence.model.shares,
            confidence=confidence,
            design=design_of(evidence, test),
            region=region,
            trend=outcome.trend,
            candidates=candidates if selected else 1,
        )
    if keeps_all:
        return rows, f"{_BY_REGRESSIONS} The fit selected no terms."
    how = (
        "are conditional on each term's selection: they ask how far it exceeds what "
        + ("its test required" if pruned else "the penalty required")
        + ". p_bonferroni instead allows for all terms of its order."
        if by_fit
        else "have Bonferroni's correction for all terms of each order."
    )
    return (
        rows,
        f"{_BY_REGRESSIONS} The terms were selected on these rows, so p_value and the intervals {how}",
    )


def _fit(report: Report) -> Iterator[str]:
    figures = [f"{report.loss} loss"]
    if report.learner != "hierarchical":
        figures.insert(0, f"by {report.learner}")
    if lam := report.options.get("lam"):
        figures.append(f"terms sought at lam {lam:.4g}")
    if "alpha" in report.options:
        rate = "false discovery rate" if report.options["correction"] == "fdr" else "family-wise error"
        figures.append(f"{rate} {report.options['alpha']:g}")
    named = {"log-likelihood": report.log_likelihood, "AIC": report.aic, "BIC": report.bic}
    figures += [f"{name} {value:,.1f}" for name, value in named.items() if value is not None]
    if report.log_likelihood is None:
        figures.append(f"objective {report.objective:.4f}")
    yield f"Fit: {', '.join(figures)}" + ("" if report.converged else ", NOT CONVERGED")
    if report.fingerprint and report.deviance is not None and report.df is not None:
        test = "" if report.p_value is None else f", {display.p_equals(report.p_value)}"
        yield f"Deviance {report.deviance:,.3f} on {report.df:,} degrees of freedom{test}"
    if report.maximum_exists is False:
        yield "The likelihood has no maximum: some effects grow without bound"
