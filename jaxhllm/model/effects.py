"""A model's effects in an identifiable coding, with the standard errors of an unpenalised fit."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, product
from math import prod
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm._util.checks import check_confidence, check_count
from jaxhllm.data.variables import Variables, listed, plain
from jaxhllm.factors.components import Component, components
from jaxhllm.factors.tensors import Factors, expand
from jaxhllm.factors.terms import Term, in_order
from jaxhllm.model.coding import Coding, bases_of, seen_levels
from jaxhllm.model.report import Covariance, Report

# A variance or a squared length below this is rounding error.
_NO_VARIANCE, _NO_LENGTH = 1e-24, 1e-10
# By default, ordered columns are listed at fewer levels until there are at most this many rows.
_MOST_ROWS = 2**17

Weights = Sequence[Float[np.ndarray, " levels"]]
# For each term, the codes at which each of its columns is listed.
Listed = dict[Term, list[Int[np.ndarray, " listed"]]]


def effects(
    variables: Variables,
    factors: Sequence[Factors],
    report: Report,
    *,
    coding: Literal["sum", "reference"] | None = None,
    reference: Mapping[Hashable, Hashable] | None = None,
    confidence: float = 0.95,
    points: int | None = None,
) -> pd.DataFrame:
    """One row for each cell of each main effect and term.

    With `coding="sum"`, the default, effects sum to zero over each column's levels. With "reference" they
    are zero, and not listed, at each column's reference level: the first, unless `reference` names another.
    A pair's effect is then its log odds ratio with all other columns at their reference levels.
    An effect that the data do not determine is NaN. Only unpenalised fits have standard errors.
    """
    check_confidence(confidence)
    seen, codes = seen_levels(variables, report.unseen)
    references = _references(variables, seen, coding, reference)
    weights = [
        np.full(size, 1 / size) if references is None else 1.0 * (np.arange(size) == references[column])
        for column, size in enumerate(seen.sizes)
    ]
    shares = [np.bincount(*parts) for parts in zip(codes, weights, variables.sizes, strict=True)]
    estimates: dict[Term, Component] = {
        (column,): Component(np.zeros(size)) for column, size in enumerate(seen.sizes)
    }
    for term, component in components(factors, variables.sizes, shares).items():
        estimates[term] = component.select([codes[column] for column in term])

    terms = [term for term in in_order(estimates) if min(seen.sizes[column] for column in term) > 1]
    shown = _listed(terms, seen.sizes, variables, points)
    if references is not None:
        shown = {
            term: [levels[levels != references[column]] for column, levels in zip(term, axes, strict=True)]
            for term, axes in shown.items()
        }
    frame = pd.DataFrame(
        {
            "term": [
                name for term, axes in shown.items() for name in [seen.named(term)] * prod(map(len, axes))
            ],
            "levels": _cells(shown, seen.levels),
            **({"values": _cells(shown, _values(variables, codes))} if variables.bins else {}),
            "order": _joined(np.full(prod(map(len, axes)), len(term)) for term, axes in shown.items()).astype(
                np.int64
            ),
            "estimate": _joined(estimates[term].select(axes).table() for term, axes in shown.items()),
        }
    )
    if report.covariance is not None:
        bases = bases_of(factors, variables.sizes, codes)
        numbering = Coding.of(seen, estimates, report.parameterization, bases)
        errors, shares = _standard_errors(numbering, report.covariance, shown, weights)
        frame = _with_tests(frame, errors, float(confidence), df := report.covariance.df_of(shares))
        if report.covariance.estimates:
            frame = frame.assign(df=df, missing_information=shares + (1 - shares) * 2 / (df + 3))
    if references is None:
        return frame
    with np.errstate(over="ignore"):
        names = {"estimate": "odds_ratio", "lower": "odds_ratio_lower", "upper": "odds_ratio_upper"}
        return frame.assign(**{new: np.exp(frame[old]) for old, new in names.items() if old in frame})


def spread_levels(size: int, points: int) -> Int[np.ndarray, " points"]:
    """Evenly spaced codes from the first to the last, or all if there are no more than `points`."""
    return np.linspace(0, size - 1, min(size, points)).round().astype(np.int64)


def _listed(terms: Sequence[Term], sizes: Sequence[int], variables: Variables, points: int | None) -> Listed:
    def lengths(term: Term, points: int) -> list[int]:
        return [
            sizes[column]
            if len(term) == 1 or variables.kind(column) == "nominal"
            else min(sizes[column], points)
            for column in term
        ]

    if points is None:
        points = max(sizes)
        while points > 2 and sum(prod(lengths(term, points)) for term in terms) > _MOST_ROWS:
            points = points * 3 // 4
    check_count("points", points, least=min(2, max(sizes)))
    return {
        term: [
            spread_levels(sizes[column], length)
            for column, length in zip(term, lengths(term, points), strict=True)
        ]
        for term in terms
    }


def _cells(shown: Listed, labels: Sequence[Sequence[Hashable]]) -> list[tuple[Hashable, ...]]:
    return [
        cell
        for term, axes in shown.items()
        for cell in product(
            *([labels[column][code] for code in codes] for column, codes in zip(term, axes, strict=True))
        )
    ]


def _values(variables: Variables, seen: Sequence[Int[np.ndarray, " levels"]]) -> list[list[Hashable]]:
    """The levels, with each bin's mean in place of its interval."""
    values = []
    for name, levels, codes in zip(variables.names, variables.levels, seen, strict=True):
        if (bins := variables.bins.get(name)) is not None:
            levels = (*map(plain, bins.scale.means(bins.means)), None)
        values.append([levels[code] for code in codes])
    return values


def _references(
    variables: Variables, seen: Variables, coding: str | None, reference: Mapping[Hashable, Hashable] | None
) -> list[int] | None:
    """The code of each column's reference level, or None for sum-to-zero coding."""
    if coding not in (None, "sum", "reference"):
        raise ValueError(f"coding={coding!r} is not known. Use 'sum' or 'reference'.")
    if reference is None:
        return [0] * len(seen) if coding == "reference" else None
    if coding == "sum":
        raise ValueError("coding='sum' has no reference levels. Leave out one of the two.")
    if not isinstance(reference, Mapping):
        raise ValueError(f"reference={reference!r} must map columns to levels, as in {{'smoker': 'no'}}.")
    codes = [0] * len(seen)
    for name, label in reference.items():
        column = seen.position(name)
        try:
            codes[column] = seen.levels[column].index(variables.levels[column][variables.code(column, label)])
        except ValueError:
            raise ValueError(
                f"Column {name!r} has no rows with level {label!r}, so that cannot be its reference. "
                f"Use one of {listed(seen.levels[column])}."
            ) from None
    return codes


def _standard_errors(
    coding: Coding, covariance: Covariance, shown: Listed, weights: Weights
) -> tuple[Float[np.ndarray, " cells"], Float[np.ndarray, " cells"]]:
    """For every listed cell, with the share of its variance that lies between imputations.

    An effect is linear in the parameters of its super-terms.
    """
    parameters, slopes = defaultdict(list), defaultdict(list)
    for term, owned in coding.owned.items():
        marked = 1.0 * (coding.numbers[term][..., None] == np.array(owned))
        matrices = dict(zip(term, coding.matrices(term), strict=True))
        means = {column: weights[column][None] @ matrix for column, matrix in matrices.items()}
        parts = (part for order in range(len(term)) for part in combinations(term, order + 1))
        for part in filter(shown.__contains__, parts):
            # An effect is centred along its own columns, and averaged over the others.
            own = {
                column: (matrices[column] - means[column])[codes]
                for column, codes in zip(part, shown[part], strict=True)
            }
            parameters[part].extend(owned)
            if owned:
                slopes[part].append(expand(marked, list((means | own).values())).reshape(-1, len(owned)))

    def quadratic_forms(matrix: np.ndarray) -> Iterator[np.ndarray]:
        for term, axes in shown.items():
            slope = np.hstack([np.zeros((prod(map(len, axes)), 0)), *slopes[term]])
            yield np.sum(slope @ matrix[np.ix_(parameters[term], parameters[term])] * slope, axis=1)

    variances = _joined(quadratic_forms(coding.unpack(covariance.values)))
    errors = np.sqrt(np.where(variances > _NO_VARIANCE, variances, 0.0))
    if covariance.undetermined:
        errors[_joined(quadratic_forms(coding.unpack(covariance.undetermined))) > _NO_LENGTH] = np.nan
    between = _joined(quadratic_forms(covariance.between())) if covariance.estimates else 0.0
    return errors, between / np.where(errors == 0, np.inf, errors**2)


def _with_tests(
    frame: pd.DataFrame, errors: Float[np.ndarray, " cells"], confidence: float, df: Any
) -> pd.DataFrame:
    """Wald tests and intervals. An effect that the parameterization fixes has no error, and no test."""
    from scipy.special import stdtr, stdtrit

    estimates = np.where(np.isnan(errors), np.nan, frame["estimate"])
    z = estimates / np.where(errors > 0, errors, np.nan)
    reach = stdtrit(df, (1 + confidence) / 2) * errors
    return frame.assign(
        estimate=estimates,
        standard_error=errors,
        z=z,
        p_value=2 * stdtr(df, -np.abs(z)),
        lower=estimates - reach,
        upper=estimates + reach,
    )


def _joined(tables: Iterable[np.ndarray]) -> Float[np.ndarray, " cells"]:
    return np.concatenate([np.zeros(0), *(table.ravel() for table in tables)])
