"""The rows behind a finding: reading them again, and saying what they were."""

from collections.abc import Iterator
from math import inf, isclose

import numpy as np
import pandas as pd

from jaxhllm.data.survey import ColumnLike, read_survey
from jaxhllm.data.table import Dataset, TableLike, with_frequencies
from jaxhllm.data.variables import MISSING
from jaxhllm.model.model import Model
from jaxhllm.statistics.distributions import NullDistribution
from jaxhllm.statistics.term_tests import Evidence, TermTest

_GAPS = {"use": "used", "level": "used with 'missing' as a level", "drop": "dropped"}
_MOST_NAMES = 12


def fitted_rows(model: Model, table: TableLike, **sampling: ColumnLike) -> Dataset:
    """The rows that the model was fitted to. The columns of their design need not be named again."""
    report, variables = model.report, model.variables
    known = {**report.keywords, **report.options}
    sampling = {key: known.get(key) if value is None else value for key, value in sampling.items()}
    missing = "drop" if report.missing == "drop" else "use"
    dataset = read_survey(table, variables=variables, missing=missing, **sampling)
    found = with_frequencies(dataset).variables.frequencies
    same = (
        isclose(dataset.counts.sum(), report.observations, rel_tol=1e-6)
        and all(np.allclose(shares, found[name], atol=1e-6) for name, shares in variables.frequencies.items())
        and (
            report.design_df is None
            or (dataset.survey and dataset.survey.degrees_of_freedom) == report.design_df
        )
    )
    if not same:
        raise ValueError(
            f"These are not the {report.observations:,.10g} observations that the model was fitted to. Pass the "
            "same table, with the same counts, weights, strata and clusters. To test the model's terms on other "
            "rows, summarise fit_terms(rows, model.terms)."
        )
    return dataset


def columns_of(dataset: Dataset) -> pd.DataFrame:
    variables = dataset.variables
    missing = [dataset.counts @ (codes == MISSING) for codes in dataset.codes.T]
    index = pd.Index(variables.names, name="column", tupleize_cols=False)
    return pd.DataFrame({"kind": variables.kinds, "levels": variables.sizes, "missing": missing}, index)


def described(dataset: Dataset, missing: str) -> Iterator[str]:
    variables = dataset.variables
    kinds = ", ".join(f"{variables.kinds.count(kind)} {kind}" for kind in dict.fromkeys(variables.kinds))
    gaps = f"; {dataset.incomplete:,.10g} with missing cells were {_GAPS.get(missing, 'used')}"
    yield (
        f"{dataset.counts.sum():,.10g} observations of {len(variables)} columns ({kinds})"
        + gaps * bool(dataset.incomplete)
    )
    if dataset.survey:
        yield f"A survey with {dataset.survey.degrees_of_freedom:,} design degrees of freedom"
    if ignored := [f"{name!r} ({reason})" for name, reason in variables.ignored.items()]:
        more = f" and {len(ignored) - _MOST_NAMES:,} more" * (len(ignored) > _MOST_NAMES)
        yield f"Left out: {', '.join(ignored[:_MOST_NAMES])}{more}"


def design_of(evidence: Evidence, test: TermTest) -> NullDistribution:
    """Of the square of one of the term's contrasts, over its variance in a simple random sample."""
    if not evidence.observations.is_survey:
        return NullDistribution(1, 1, inf)
    null = evidence.null(test)
    return NullDistribution(null.mean / test.df, 1, null.denominator_df / null.df)
