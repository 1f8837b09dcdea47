"""A model's effects in an identifiable coding, with the standard errors of an unpenalised fit."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from numbers import Real
from typing import Literal, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxhllm.data.variables import Variables, listed
from jaxhllm.factors.components import components
from jaxhllm.factors.tensors import Factors
from jaxhllm.factors.terms import Term, closure, in_order
from jaxhllm.model.report import Covariance, Report

# A variance or a squared length below this is rounding error.
_NO_VARIANCE, _NO_LENGTH = 1e-24, 1e-10

Weights = Sequence[Float[np.ndarray, " levels"]]


@dataclass(frozen=True, eq=False)
class Coding:
    """A numbering of the parameters of some terms. Each parameter is added to a few cells of one table.

    Main effects and full tables have a parameter for each cell with no first level in it. Ising tables
    have theirs where the labels agree. Saved covariances rely on this numbering, so it must not change.

    >>> Coding.of(Variables(("a", "b"), ((0, 1), (0, 1, 2))), [(0, 1)], "full").numbers[0, 1].tolist()
    [[-1, -1, -1], [-1, 3, 4]]
    """

    numbers: dict[Term, Int[np.ndarray, "*levels"]]
    """For each column and each term, the parameter of every cell, or -1."""
    owned: dict[Term, range]
    ising: bool

    @classmethod
    def of(cls, variables: Variables, terms: Iterable[Term], parameterization: str) -> Self:
        ising, numbers, owned, count = "ising" in parameterization, {}, {}, 0
        for term in [*((column,) for column in range(len(variables))), *in_order(closure(terms))]:
            levels = [variables.levels[column] for column in term]
            table = np.full([len(labels) for labels in levels], -1, np.int32)
            if not ising or len(term) == 1:
                inner = table[(slice(1, None),) * len(term)]
                inner[...] = count + np.arange(inner.size).reshape(inner.shape)
            elif min(table.shape) > 1:
                shared = [label for label in levels[0] if all(label in labels for labels in levels)]
                for place, label in enumerate(shared):
                    cell = tuple(labels.index(label) for labels in levels)
                    table[cell] = count + place * (parameterization == "weighted_ising")
            numbers[term], owned[term] = table, range(count, max(count, table.max() + 1))
            count = owned[term].stop
        return cls(numbers, owned, ising)

    @cached_property
    def count(self) -> int:
        return sum(map(len, self.owned.values()))

    def tables(self, parameters: Float[np.ndarray, " parameters"]) -> dict[Term, np.ndarray]:
        padded = np.append(parameters, 0.0)
        return {term: padded[numbers] for term, numbers in self.numbers.items()}

    def pack(
        self,
        covariance: Float[np.ndarray, "parameters parameters"],
        undetermined: Float[np.ndarray, "parameters directions"],
        df: float | None,
    ) -> Covariance:
        """The entries that effects depend on, in the form in which they are saved."""
        basis = np.linalg.qr(undetermined)[0]
        return Covariance(
            values=tuple(covariance[self._kept].tolist()),
            undetermined=tuple((basis @ basis.T)[self._kept].tolist()) if basis.size else (),
            df=df,
        )

    def unpack(self, entries: Sequence[float]) -> Float[np.ndarray, "parameters parameters"]:
        """A symmetric matrix from the entries that `pack` kept."""
        matrix = np.zeros((self.count, self.count))
        matrix[self._kept] = matrix.T[self._kept] = entries
        return matrix

    @cached_property
    def _kept(self) -> Bool[np.ndarray, "parameters parameters"]:
        involved = defaultdict(list)
        for term, owned in self.owned.items():
            for column in term:
                involved[column].extend(owned)
        kept = np.zeros((self.count, self.count), bool)
        for parameters in involved.values():
            kept[np.ix_(parameters, parameters)] = True
        return np.triu(kept)


def seen_levels(
    variables: Variables, unseen: Iterable[tuple[int, int]]
) -> tuple[Variables, list[Int[np.ndarray, " levels"]]]:
    """The variables without these levels, and the old codes of the levels that are left."""
    left_out = set(unseen)
    codes = [
        np.array([code for code in range(size) if (column, code) not in left_out], np.int64)
        for column, size in enumerate(variables.sizes)
    ]
    levels = (
        tuple(labels[code] for code in kept) for labels, kept in zip(variables.levels, codes, strict=True)
    )
    return Variables(variables.names, tuple(levels)), codes


def effects(
    variables: Variables,
    factors: Sequence[Factors],
    report: Report,
    *,
    coding: Literal["sum", "reference"] | None = None,
    reference: Mapping[Hashable, Hashable] | None = None,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """One row for each cell of each main effect and term.

    With `coding="sum"`, the default, effects sum to zero over each column's levels. With "reference" they
    are zero, and not listed, at each column's reference level: the first, unless `reference` names another.
    A pair's effect is then its log odds ratio with all other columns at their reference levels.
    An effect that the data do not determine is NaN. Only unpenalised fits have standard errors.
    """
    if not isinstance(confidence, Real) or not 0 < confidence < 1:
        raise ValueError(f"confidence={confidence!r} is not allowed. Pass a number between 0 and 1.")
    seen, codes = seen_levels(variables, report.unseen)
    references = _references(seen, coding, reference)
    weights = [
        np.full(size, 1 / size) if references is None else 1.0 * (np.arange(size) == references[column])
        for column, size in enumerate(seen.sizes)
    ]
    estimates: dict[Term, np.ndarray] = {(column,): np.zeros(size) for column, size in enumerate(seen.sizes)}
    shares = [np.bincount(*parts) for parts in zip(codes, weights, variables.sizes, strict=True)]
    for term, component in components(factors, variables.sizes, shares).items():
        estimates[term] = component.table([codes[column] for column in term])

    terms = [term for term in in_order(estimates) if min(estimates[term].shape) > 1]
    cells = [(term, cell) for term in terms for cell in product(*map(range, estimates[term].shape))]
    frame = pd.DataFrame(
        {
            "term": [seen.named(term) for term, _ in cells],
            "levels": [tuple(seen.levels[i][code] for i, code in zip(*cell, strict=True)) for cell in cells],
            "order": np.array([len(term) for term, _ in cells], np.int64),
            "estimate": _joined(estimates[term] for term in terms),
        }
    )
    if report.covariance is not None:
        numbering = Coding.of(seen, estimates, report.parameterization)
        errors = _standard_errors(numbering, report.covariance, terms, weights)
        frame = _with_tests(frame, errors, float(confidence), report.covariance.df or np.inf)
    if references is None:
        return frame
    listed_cells = [all(code != references[i] for i, code in zip(*cell, strict=True)) for cell in cells]
    with np.errstate(over="ignore"):
        names = {"estimate": "odds_ratio", "lower": "odds_ratio_lower", "upper": "odds_ratio_upper"}
        frame = frame.assign(**{new: np.exp(frame[old]) for old, new in names.items() if old in frame})
    return frame.loc[np.array(listed_cells, bool)].reset_index(drop=True)


def _references(
    seen: Variables, coding: str | None, reference: Mapping[Hashable, Hashable] | None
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
            codes[column] = seen.code(column, label)
        except ValueError:
            raise ValueError(
                f"Column {name!r} has no rows with level {label!r}, so that cannot be its reference. "
                f"Use one of {listed(seen.levels[column])}."
            ) from None
    return codes


def _split(term: Term, table: np.ndarray, weights: Weights) -> Iterator[tuple[Term, np.ndarray]]:
    """What a table adds to the effect of each subset of its columns. Axes after the term's pass through.

    Each axis is split into its weighted mean and the rest.
    """
    parts: list[tuple[Term, np.ndarray]] = [((), table)]
    for column in term:
        before, parts = parts, []
        for kept, values in before:
            mean = np.moveaxis(values, len(kept), -1) @ weights[column]
            parts += [(kept, mean), ((*kept, column), values - np.expand_dims(mean, len(kept)))]
    return iter(parts[1:])


def _standard_errors(
    coding: Coding, covariance: Covariance, terms: Sequence[Term], weights: Weights
) -> Float[np.ndarray, " cells"]:
    """For every cell of these terms. An effect is linear in the parameters of its super-terms."""
    parameters, slopes = defaultdict(list), defaultdict(list)
    for term, owned in coding.owned.items():
        for part, slope in _split(term, 1.0 * (coding.numbers[term][..., None] == np.array(owned)), weights):
            parameters[part].extend(owned)
            slopes[part].append(slope.reshape(prod(slope.shape[:-1]), len(owned)))

    def quadratic_forms(entries: Sequence[float]) -> Iterator[np.ndarray]:
        matrix = coding.unpack(entries)
        for term in terms:
            slope = np.hstack(slopes[term])
            yield np.sum(slope @ matrix[np.ix_(parameters[term], parameters[term])] * slope, axis=1)

    variances = _joined(quadratic_forms(covariance.values))
    errors = np.sqrt(np.where(variances > _NO_VARIANCE, variances, 0.0))
    if covariance.undetermined:
        errors[_joined(quadratic_forms(covariance.undetermined)) > _NO_LENGTH] = np.nan
    return errors


def _with_tests(
    frame: pd.DataFrame, errors: Float[np.ndarray, " cells"], confidence: float, df: float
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
