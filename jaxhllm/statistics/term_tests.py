"""Tests of a model's highest terms, from each column's regression on the others.

A term is in the conditional distribution of each of its columns. Each of those gives a likelihood-ratio test of it,
and the tests are averaged. The work grows with a column's terms, and not with the whole model's.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from math import prod, sqrt
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import ragged
from jaxhllm.data.distinct import distinct_rows
from jaxhllm.data.observations import Observations
from jaxhllm.data.survey import observations_of
from jaxhllm.data.table import Dataset
from jaxhllm.data.variables import MISSING, Variables
from jaxhllm.factors.tensors import Factors, expand, unpack_bases
from jaxhllm.factors.terms import Term, highest, in_order
from jaxhllm.hierarchical.training_data import level_counts
from jaxhllm.statistics.column_fits import ColumnFit, Regression
from jaxhllm.statistics.column_functions import Functions, functions_of, has_scores, narrowed
from jaxhllm.statistics.conditionals import Codes, Conditionals, terms_by_column
from jaxhllm.statistics.critical_values import term_distribution
from jaxhllm.statistics.distributions import NullDistribution
from jaxhllm.statistics.error_rates import ErrorRate
from jaxhllm.statistics.sample import margin_of
from jaxhllm.statistics.sparse_tables import without_interaction

# Each incomplete observation is completed up to 8 times over, until the copies number about the first figure.
# Rows that stand for many observations share the second.
_MOST_COPIES_EACH, _WANTED_COPIES, _MOST_COPIES = 8, 2**13, 2**17
# A regression has at most one parameter for five observations, within these bounds.
_OBSERVATIONS_PER_PARAMETER, _FEWEST_PARAMETERS, _MOST_PARAMETERS = 5, 128, 1500
# Its Hessian also takes at most this many multiplications.
_MOST_PRODUCTS = 2**34
# A term is sparse below so many observations for each weight. Noise then leaves up to this deviance for each.
_SPARSE, _NOISE_DEVIANCE = 10, 1.5
# Wald's statistic is as good as the likelihood ratio for a term whose log-potentials are all below this,
# and nothing is lost by using it where it is more than so many times the degrees of freedom plus one.
_SMALL_POTENTIAL, _CLEAR = 0.3, 100
# One column's statistic counts by itself if it is this many times the mean, with so much more to pay for each column.
_DISAGREEMENT, _ONE_COLUMN_FACTOR = 1.2, 20
# A deviance is too large by the share of the observations that the predictors use up. Below this it is ignored.
_MINOR_SHARE = 0.02


@dataclass(frozen=True, eq=False)
class TermTest:
    """A term's weights are those of the products of its columns' functions."""

    term: Term
    functions: list[Functions]
    statistic: float
    estimate: Float[np.ndarray, " df"]
    precision: Float[np.ndarray, "df df"]
    """The inverse of the estimate's covariance, for a simple random sample."""
    trend_widths: tuple[int, ...]
    """How many functions of each column the test for a trend has: only the slope, where levels have an order."""
    largest: float = 0.0
    """The largest of the columns' statistics, of which `statistic` is the mean."""

    @property
    def df(self) -> int:
        return len(self.estimate)

    @cached_property
    def to_trend(self) -> Float[np.ndarray, "df df"]:
        """From the estimate to the one that the term would have if it were nothing but its trend."""
        shape = [functions.shape[1] for functions in self.functions]
        own = np.arange(self.df).reshape(shape)[tuple(map(slice, self.trend_widths))].ravel()
        projection = np.zeros((self.df, self.df))
        projection[own] = np.linalg.solve(self.precision[own[:, None], own], self.precision[own])
        return projection

    @property
    def trend(self) -> Float[np.ndarray, " df"]:
        return self.to_trend @ self.estimate

    @cached_property
    def parts(self) -> list[Part]:
        """The whole term, its trend if that is less, and the whole term at its clearest column."""
        df = prod(self.trend_widths)
        statistic = min(float(self.trend @ self.precision @ self.trend), self.statistic)
        parts = [Part(False, self.statistic, self.df, 1 + (df < self.df))]
        parts += [Part(True, statistic, df, 2)] * (df < self.df)
        # A column that the others nearly determine tells nothing, and must not hide what another column tells.
        hidden = bool(self.largest > _DISAGREEMENT * self.statistic)
        return parts + [Part(False, self.largest, self.df, _ONE_COLUMN_FACTOR * len(self.term))] * hidden


class Part(NamedTuple):
    trend: bool
    statistic: float
    df: int
    factor: int
    """What Bonferroni's correction multiplies its p-value by."""


class Outcome(NamedTuple):
    p_value: float
    trend: bool
    statistic: float
    df: int


@dataclass(frozen=True, eq=False)
class Evidence:
    """A model, and the rows on which its terms are tested."""

    variables: Variables
    codes: Codes
    """The distinct rows, with their gaps."""
    observations: Observations
    model: Conditionals
    functions: list[Functions]
    completed: Int[np.ndarray, "variables copies"]
    source: Int[np.ndarray, " copies"]
    """The distinct row that each completed row stands for."""
    copies: float
    """How many times over each incomplete observation is completed."""
    _nulls: dict[tuple, NullDistribution] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        variables: Variables,
        factors: Sequence[Factors],
        codes: Codes,
        observations: Observations,
        seed: int = 0,
    ) -> Self:
        counts = observations.counts
        totals = level_counts(codes, counts, max(variables.sizes))
        shares = [own[:size] / own.sum() for own, size in zip(totals, variables.sizes, strict=True)]
        model, bases = Conditionals.of(factors, shares), unpack_bases(factors, variables.sizes)[1]
        functions = [functions_of(variables, c, shares[c], bases[c]) for c in range(len(variables))]

        numbers = np.bincount(observations.row, observations.number, observations.rows)
        incomplete = numbers * (codes.min(axis=0) == MISSING)
        total = max(incomplete.sum(), 1)
        each = min(np.clip(_WANTED_COPIES // total, 1, _MOST_COPIES_EACH), _MOST_COPIES / total)
        copies = np.maximum(np.round(each * incomplete), counts > 0).astype(np.int64)
        completed = model.completed(codes, copies, np.random.default_rng(seed))
        return cls(
            variables, codes, observations, model, functions, completed, ragged(copies)[0], max(each, 1)
        )

    @classmethod
    def of_dataset(cls, dataset: Dataset, factors: Sequence[Factors], seed: int = 0) -> Self:
        distinct, places = distinct_rows(dataset.codes, dataset.variables.sizes)
        observations = observations_of(dataset, places, len(distinct))
        return cls.of(dataset.variables, factors, distinct.T, observations, seed)

    @cached_property
    def counts(self) -> Float[np.ndarray, " copies"]:
        return self.observations.counts[self.source] / np.bincount(self.source)[self.source]

    @property
    def budget(self) -> float:
        """How many parameters a column's regression may have."""
        affordable = self.observations.effective_size / _OBSERVATIONS_PER_PARAMETER
        affordable = min(affordable, sqrt(_MOST_PRODUCTS / len(self.source)))
        return float(np.clip(affordable, _FEWEST_PARAMETERS, _MOST_PARAMETERS))

    @cached_property
    def columns(self) -> int:
        """How many columns vary."""
        return sum(own.size > 0 for own in self.functions)

    def level(self, error_rate: ErrorRate, order: int, *, max_order: int | None, kept: int) -> float:
        """The largest p-value with which a term of this order stays in a model of `kept` terms."""
        return error_rate.level(
            order,
            columns=self.columns,
            max_order=min(max_order or self.columns, self.columns),
            observations=self.observations.effective_size,
            kept=kept,
        )

    @cached_property
    def scored(self) -> list[bool]:
        """Whether each column has a trend."""
        return [has_scores(self.variables, column) for column in range(len(self.variables))]

    @cached_property
    def has_gaps(self) -> bool:
        return bool(self.codes.min() == MISSING)

    def weights(self, term: Term, functions: Sequence[Functions]) -> Float[np.ndarray, " *widths"]:
        """The model's own weights for the products of these functions of the term's columns."""
        if (part := self.model.tables.get(term)) is None:
            return np.zeros([own.shape[1] for own in functions])
        maps = [own.T * self.model.shares[column] for column, own in zip(term, functions, strict=True)]
        if part.matrices is not None:
            maps = [own @ matrix for own, matrix in zip(maps, part.matrices, strict=True)]
        return np.asarray(expand(part.weights, maps))

    def null(self, test: TermTest, *, trend: bool = False) -> NullDistribution:
        """Of the statistic, with the corrections for a sparse margin and for a survey's design."""
        widths = test.trend_widths if trend else tuple(own.shape[1] for own in test.functions)
        if (test.term, widths) not in self._nulls:
            bases = [own[:, :width] for own, width in zip(test.functions, widths, strict=True)]
            full = widths == tuple(np.count_nonzero(self.model.shares[column]) - 1 for column in test.term)
            codes = self.codes[list(test.term)]
            if full:
                # A margin must count only the levels that have rows.
                ranks = (np.cumsum(self.model.shares[column] > 0) - 1 for column in test.term)
                codes = np.array(
                    [np.append(own, MISSING)[row] for own, row in zip(ranks, codes, strict=True)]
                )
            null = term_distribution(self.observations, codes, prod(widths), None if full else bases)
            self._nulls[test.term, widths] = null
        return self._nulls[test.term, widths]

    def outcome(self, test: TermTest, level: float = 1.0) -> Outcome:
        """The most significant of the test's parts.

        The corrections of `null` are judged from the margin alone, so they are not trusted to lower a p-value.
        They are left out where they cannot carry it across `level`.
        """
        outcomes = []
        for trend, statistic, df, factor in test.parts:
            usual = NullDistribution.chi_squared(df)
            p_value = usual.p_value(statistic)
            clear = level < 1 and not self.observations.is_survey and usual.p_value(statistic / 2) < level / 2
            if p_value <= level and not clear:
                p_value = max(p_value, self.null(test, trend=trend).p_value(statistic))
            outcomes.append(Outcome(min(factor * p_value, 1.0), trend, statistic, df))
        return min(outcomes)

    def is_sparse_noise(self, term: Term) -> bool:
        """Whether the term has few observations for each weight, and its margin shows no sign of it.

        Its weights then fit empty cells together, so those that are not tested must not stay in the model.
        """
        df = prod(self.functions[column].shape[1] for column in term)
        if _SPARSE * df < self.observations.total or prod(self.variables.sizes[c] for c in term) > 8 * df:
            return False
        margin = margin_of(self.codes[list(term)], self.observations.counts)
        ratios = margin[margin > 0] / without_interaction(margin)[margin > 0]
        return bool(2 * margin[margin > 0] @ np.log(ratios) < _NOISE_DEVIANCE * df)

    def observed_share(self, columns: Iterable[int]) -> float:
        """Of the observations, those that have all these columns."""
        if not self.has_gaps:
            return 1.0
        seen = self.codes[list(columns)].min(axis=0) != MISSING
        return max(float(np.average(seen, weights=self.observations.counts)), 1e-9)


@dataclass(eq=False)
class TermTests:
    """The regressions of one hierarchical set of terms."""

    evidence: Evidence
    terms: set[Term]
    functions: list[Functions]
    fits: dict[int, ColumnFit]
    _real_fits: dict[tuple, ColumnFit]
    """By their columns and terms, for later sets of terms to take up."""

    @classmethod
    def of(
        cls,
        evidence: Evidence,
        terms: Iterable[Term],
        *,
        given: Collection[int] = (),
        earlier: TermTests | None = None,
    ) -> Self:
        """The `given` columns are only conditioned on. Terms with a constant column are left out."""
        terms = {term for term in terms if all(evidence.functions[column].size for column in term)}
        by_column = {c: own for c, own in terms_by_column(in_order(terms)).items() if c not in given}
        functions = narrowed(evidence.functions, by_column, evidence.budget, given)
        known, real_fits, features = earlier._real_fits if earlier else {}, {}, {}
        for column, own in by_column.items():
            key = (column, *((term, *(functions[c].shape[1] for c in term)) for term in own))
            real_fits[key] = known.get(key) or _fit(evidence, column, own, functions, features)
        return cls(evidence, terms, functions, {key[0]: fit for key, fit in real_fits.items()}, real_fits)

    def test(self, term: Term) -> TermTest:
        """The mean over the term's columns, each weighed by its information."""
        evidence, functions = self.evidence, [self.functions[column] for column in term]
        ends = [self._at_column(term, column) for column in term if column in self.fits]
        weights = np.array([precision.trace() for _, _, precision in ends]) + 1e-300
        weights /= weights.sum()
        precision = sum(weight * end[2] for weight, end in zip(weights, ends, strict=True))
        score = sum(weight * end[2] @ end[1] for weight, end in zip(weights, ends, strict=True))
        return TermTest(
            term,
            functions,
            float(weights @ [statistic for statistic, _, _ in ends]),
            np.linalg.solve(precision, score),
            np.asarray(precision),
            tuple(1 if evidence.scored[c] else self.functions[c].shape[1] for c in term),
            max(statistic for statistic, _, _ in ends),
        )

    def deviance(self, column: int) -> float:
        """Of a column's regression, which may have no term."""
        return (self.fits.get(column) or _fit(self.evidence, column, [], self.functions, {})).deviance

    def drop(self, term: Term) -> dict[int, float]:
        """Take a highest term out with no refit, and return what that should add to each column's deviance."""
        self.terms.remove(term)
        fits = {column: self.fits[column] for column in term}
        self.fits |= {column: fit.without(term) for column, fit in fits.items()}
        whole, tested = (
            prod(own[c].shape[1] for c in term) for own in (self.evidence.functions, self.functions)
        )
        # Each weight that was not tested has fitted about as much noise as one degree of freedom.
        return {
            c: fit.wald(term) + fit.corrections.get(term, 0.0) + whole - tested for c, fit in fits.items()
        }

    def _at_column(self, term: Term, column: int) -> tuple[float, np.ndarray, np.ndarray]:
        evidence, fit = self.evidence, self.fits[column]
        estimate, precision = fit.estimates[fit.places[term]], fit.precision(term)
        rows = evidence.observed_share([column])
        used = len(fit.estimates) / self.functions[column].shape[1] / evidence.observations.total / rows
        scale = max(1 - used, 0.5) if used > _MINOR_SHARE else 1.0
        if (kept := evidence.observed_share(term) / rows) < 1:
            # Drawn cells repeat the model's weights with some noise, so only the other rows move the estimate.
            start = evidence.weights(term, [self.functions[c] for c in term]).ravel()
            estimate = start + (estimate - start) / kept
            scale /= 1 / kept + (1 - kept) / kept**2 / evidence.copies
        statistic = max(estimate @ precision @ estimate + fit.corrections.get(term, 0.0), 0.0)
        return scale * statistic, estimate, scale * precision


def _fit(
    evidence: Evidence,
    column: int,
    terms: list[Term],
    functions: list[Functions],
    features: dict[tuple[int, type], Float[np.ndarray, "width copies"]],
) -> ColumnFit:
    """`features` keeps the columns' functions at the rows."""
    regression, places, start = _regression(evidence, column, terms, functions, features)
    # Terms that the model balanced with others, now dropped, can make a worse start than none.
    shares, independence = evidence.model.shares[column], -start
    independence[: len(shares)] = np.log(shares + (shares == 0)) - evidence.model.tables[column,].table()
    minimum = regression.minimise(min(0 * start, independence, key=lambda x: regression.evaluate(x)[0]))
    fit = ColumnFit(places, start + minimum.parameters, minimum.covariance, minimum.deviance, {})
    for term in highest(terms):
        bases = [functions[other] for other in term]
        weights = fit.estimates[places[term]].reshape([basis.shape[1] for basis in bases])
        # The extremes of each column's functions bound the table, which may be too large to form.
        if prod(map(len, bases)) <= 2**12:
            largest = np.abs(expand(weights, bases)).max()
        else:
            largest = expand(np.abs(weights), [np.abs(basis).max(axis=0)[None] for basis in bases]).item()
        if regression.small or (largest > _SMALL_POTENTIAL and fit.wald(term) < _CLEAR * (weights.size + 1)):
            fit.corrections[term] = fit.correction(term, regression, minimum)
    return fit


def _regression(
    evidence: Evidence,
    column: int,
    terms: list[Term],
    functions: list[Functions],
    features: dict[tuple[int, type], Float[np.ndarray, "width copies"]],
) -> tuple[Regression, Mapping[Term, Int[np.ndarray, " df"]], Float[np.ndarray, " parameters"]]:
    """The regression, the places of each term's parameters, and the model's values of them."""
    own, codes = functions[column], evidence.completed
    (levels, width), others = own.shape, [[c for c in term if c != column] for term in terms]
    ends = np.cumsum([0, *(prod(functions[c].shape[1] for c in columns) for columns in others)])
    dtype = Regression.dtype_for(codes.shape[1], width * ends[-1])
    numbers = levels + np.arange(width * ends[-1]).reshape(width, ends[-1])
    predictors, places = np.empty((ends[-1], codes.shape[1]), dtype), {}
    start, whole = np.zeros((2, levels + numbers.size))
    in_part = []
    for term, columns, first, last in zip(terms, others, ends, ends[1:], strict=False):
        for other in (other for other in columns if (other, dtype) not in features):
            features[other, dtype] = functions[other].T.astype(dtype).take(codes[other], axis=1)
        predictors[first:last] = reduce(
            lambda left, right: (left[:, None] * right).reshape(-1, right.shape[1]),
            (features[other, dtype] for other in columns),
        )
        block = numbers[:, first:last].reshape(width, *(functions[c].shape[1] for c in columns))
        places[term] = np.moveaxis(block, 0, term.index(column)).ravel()
        start[places[term]] = evidence.weights(term, [functions[c] for c in term]).ravel()
        if all(functions[c] is evidence.functions[c] for c in term) or evidence.is_sparse_noise(term):
            whole[places[term]] = start[places[term]]
        else:
            in_part.append(term)
    # One product gives the energy of all the terms that the predictors span.
    offsets = (own @ whole[levels:].reshape(width, ends[-1])).astype(dtype) @ predictors
    offsets += evidence.model.energies(column, codes, in_part).T
    counts = evidence.counts * (evidence.codes[column, evidence.source] != MISSING)
    return Regression(codes[column], counts, offsets, own.astype(dtype), predictors), places, start
