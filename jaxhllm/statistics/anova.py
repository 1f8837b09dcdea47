"""Test a model against a larger one that contains it."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import reduce
from math import inf, prod

import numpy as np
from jaxtyping import Float

from jaxhllm.data.variables import Variables, listed
from jaxhllm.model.coding import Bases, Coding, bases_of, orthonormal, seen_levels
from jaxhllm.model.model import Model
from jaxhllm.model.report import Report
from jaxhllm.statistics.design_effects import MOST_CLASSICAL_DF, rao_scott
from jaxhllm.statistics.distributions import NullDistribution
from jaxhllm.statistics.pooling import wald_test
from jaxhllm.statistics.sample import FittedSample
from jaxhllm.statistics.scores import Derivatives, derivatives
from jaxhllm.statistics.sparse_tables import bartlett_factor, terms_distribution

# Each parameterization can express every model of those before it.
_RICHNESS = {"ising": 0, "weighted_ising": 1, "contrast": 2, "full": 2, "standardized": 2}
# The score test holds a number for each distinct row and added parameter, in at most 1 GB.
_MAX_SCORES = 2**27
# A direction with less than this share of its parameters' own information is not determined by the data.
_LEAST_INFORMATION = 1e-9


@dataclass(frozen=True, repr=False)
class Anova:
    """The result of `anova`."""

    statistic: float
    """The difference in deviance. An F for a survey or imputations, and a scaled score for a pseudo-likelihood."""
    df: float
    """The number of added parameters. For a survey, the degrees of freedom of the numerator of F."""
    p_value: float
    method: str
    denominator_df: float = inf

    def __repr__(self) -> str:
        df = f"{self.df:.4g}" + (f" and {self.denominator_df:.4g}" if self.denominator_df < inf else "")
        return f"{self.method}: {self.statistic:.4f} on {df} degrees of freedom, p = {self.p_value:.3g}"


def anova(smaller: Model, larger: Model) -> Anova:
    """Test whether the terms that `larger` adds to `smaller` are needed.

    Exact fits get a likelihood-ratio test, which is corrected where expected counts are small. Fits to a survey
    and pseudo-likelihood fits get a score test with Rao and Scott's correction. Pooled fits to imputations get a
    Wald test.

    Args:
        smaller: A model from `fit_terms`.
        larger: Another, of the same rows and with the same options, that has all the terms of `smaller`.
            It may give their columns a higher `degree`.

    Returns:
        The test's `statistic`, `df`, `p_value` and `method`.

    >>> from jaxhllm import fit_terms
    >>> cells, counts = [[0, 0], [0, 1], [1, 0], [1, 1]], [30, 10, 10, 30]
    >>> anova(fit_terms(cells, [], counts=counts), fit_terms(cells, [(0, 1)], counts=counts))
    Likelihood-ratio test: 20.9299 on 1 degrees of freedom, p = 4.76e-06
    """
    added = _added_terms(smaller, larger)
    if "imputations" in dict(larger.report.details):
        return _pooled_test(smaller, larger)
    if larger.report.loss == "exact" and larger.report.design_df is None:
        return _likelihood_ratio_test(smaller, larger, added)
    return _score_test(smaller, larger, added)


def _added_terms(smaller: Model, larger: Model) -> list[tuple]:
    """The terms that only `larger` has, or gives a higher degree. Models that cannot be compared are refused."""
    for name, model in (("smaller", smaller), ("larger", larger)):
        if not isinstance(model, Model) or not model.report.fingerprint:
            raise ValueError(
                f"anova compares unpenalised fits, and {name} has no record of one. Fit it with "
                "fit_terms(table, model.terms)."
            )
        if not model.report.converged and model.report.maximum_exists is not False:
            raise ValueError(f"The fit of {name} did not converge, so it cannot be tested. Raise max_steps.")
    first, second = smaller.report, larger.report
    if differing := set(smaller.variables.names) ^ set(larger.variables.names):
        raise ValueError(
            f"The models were not fitted to the same rows: only one has {listed(sorted(differing, key=repr))}. "
            "Give both the same columns. To keep a column of strata in both, pass strata=table[name].to_numpy()."
        )
    if first.fingerprint != second.fingerprint:
        raise ValueError(
            "The two models were not fitted to the same rows. Give both the same table, and the "
            "same counts, weights, strata, clusters, missing and impossible."
        )
    if first.loss != second.loss:
        raise ValueError(
            f"The models have the losses {first.loss!r} and {second.loss!r}. Give both the same loss."
        )
    few, many = ({frozenset(term) for term in model.terms} for model in (smaller, larger))
    if lost := [term for term in smaller.terms if frozenset(term) not in many]:
        remedy = "Pass the smaller model first." if many < few else "Add those terms to it."
        raise ValueError(f"The models are not nested: the second lacks the term(s) {listed(lost)}. {remedy}")
    if few and _RICHNESS[first.parameterization] > _RICHNESS[second.parameterization]:
        raise ValueError(
            f"The models are not nested: parameterization={second.parameterization!r} cannot express "
            f"{first.parameterization!r}. Give both the same."
        )
    raised = _raised_degrees(smaller, larger)
    return [term for term in larger.terms if frozenset(term) not in few or raised.intersection(term)]


def _bases(model: Model, like: Variables) -> Bases:
    """The model's bases, for the same columns and levels in the order of `like`."""
    variables, codes = model.variables, []
    for name, levels in zip(variables.names, variables.levels, strict=True):
        codes.append(np.array([levels.index(level) for level in like.levels[like.position(name)]]))
    found = bases_of(model.factors, variables.sizes, codes)
    return {like.position(variables.names[column]): basis for column, basis in found.items()}


def _raised_degrees(smaller: Model, larger: Model) -> set[Hashable]:
    """The columns of the smaller model's terms that have a wider basis in the larger. A narrower one is refused."""
    seen = seen_levels(smaller.variables, smaller.report.unseen)[0]
    few, many, raised = _bases(smaller, seen), _bases(larger, seen), set()
    for name in {name for term in smaller.terms for name in term}:
        column = seen.position(name)
        first, second = (bases.get(column, np.eye(seen.sizes[column])[:, 1:]) for bases in (few, many))
        if _beyond(first, second).size:
            raise ValueError(
                f"The models are not nested: the second gives {name!r} a lower degree or another order of levels. "
                "Pass the smaller model first, and give both the same ordinal=."
            )
        if second.shape[1] > first.shape[1]:
            raised.add(name)
    return raised


def _beyond(basis: Float[np.ndarray, "levels width"], other: Float[np.ndarray, "levels other"]) -> np.ndarray:
    """Orthonormal functions for what a basis adds to another one and the constant."""
    shares = np.full(len(basis), 1 / len(basis))
    other = orthonormal(other, shares)
    rest = orthonormal(basis, shares)
    vectors, lengths, _ = np.linalg.svd(rest - other @ (other.T * shares @ rest), full_matrices=False)
    return vectors[:, lengths > 1e-6] * np.sqrt(len(basis))


def _likelihood_ratio_test(smaller: Model, larger: Model, added: list[tuple]) -> Anova:
    first, second = smaller.report, larger.report
    if first.parameters is None or second.parameters is None:
        raise ValueError("The models are too large for their parameters to be counted. Test fewer terms.")
    df = _require_added(second.parameters - first.parameters)
    statistic = max(2 * second.observations * (first.objective - second.objective), 0.0)
    # An Ising weight pools many cells, so that small counts in single cells do no harm.
    seen = seen_levels(larger.variables, second.unseen)[0]
    bases, margins, shift = _bases(larger, seen), [], 0.0
    for term in [] if "ising" in second.parameterization else added:
        columns = [seen.position(name) for name in term]
        if bases.keys().isdisjoint(columns):
            margins.append(_expected_margin(smaller, term))
        elif set(term) not in map(set, smaller.terms):
            own = [bases.get(column, np.eye(seen.sizes[column])[:, 1:]) for column in columns]
            factor = bartlett_factor(own, [_expected_margin(larger, (name,)) for name in term])
            shift += (factor - 1) * prod(basis.shape[1] for basis in own)
    null = terms_distribution(margins, df, shift)
    correction = "" if null == NullDistribution.chi_squared(df) else ", corrected for small expected counts"
    return Anova(statistic, df, null.p_value(statistic), f"Likelihood-ratio test{correction}")


def _pooled_test(smaller: Model, larger: Model) -> Anova:
    """Whether the larger model's parameters lie in the space that the smaller one's span."""
    from scipy.linalg import block_diag, null_space

    report = larger.report
    if report.covariance is None:
        raise ValueError("The larger model has no standard errors, so it cannot be tested. Test fewer terms.")
    if smaller.terms and _RICHNESS[smaller.report.parameterization] != _RICHNESS[report.parameterization]:
        raise ValueError("With imputations, give both models the same parameterization.")
    seen = seen_levels(larger.variables, report.unseen)[0]
    few, many = _bases(smaller, seen), _bases(larger, seen)
    coding = Coding.of(
        seen, [tuple(map(seen.position, term)) for term in larger.terms], report.parameterization, many
    )
    kept, blocks = set(map(frozenset, smaller.terms)), []

    def spanned(column: int, matrix: np.ndarray) -> np.ndarray:
        """The smaller model's functions of a column, as parameters of the larger."""
        functions = np.column_stack([np.ones(len(matrix)), matrix[:, 1:]])
        return np.linalg.lstsq(functions, few.get(column, matrix[:, 1:]))[0][1:]

    for term, owned in coding.owned.items():
        if len(term) > 1 and frozenset(seen.named(term)) not in kept:
            blocks.append(np.eye(len(owned)))
        elif len(term) > 1 and owned and not few.keys().isdisjoint(term):
            blocks.append(
                null_space(reduce(np.kron, map(spanned, term, coding.matrices(term), strict=True)).T).T
            )
        else:
            blocks.append(np.zeros((0, len(owned))))
    _require_added(len(contrasts := np.asarray(block_diag(*blocks))))
    statistic, null = wald_test(coding, report.covariance, contrasts)
    return Anova(statistic, null.df, null.p_value(statistic), "Pooled Wald F test", null.denominator_df)


def _expected_margin(model: Model, term: tuple) -> Float[np.ndarray, " *levels"]:
    """The counts that the model expects of the rows in which all the term's columns are observed."""
    report, variables = model.report, model.variables
    columns, seen = [variables.position(name) for name in term], seen_levels(variables, report.unseen)[1]
    shares = model.marginal(list(term)).to_numpy().reshape([variables.sizes[column] for column in columns])
    observed = np.prod([1 - report.missing_shares[column] for column in columns])
    return report.observations * observed * shares[np.ix_(*(seen[column] for column in columns))]


def _score_test(smaller: Model, larger: Model, added: list[tuple]) -> Anova:
    """The scores of the added parameters at the smaller fit, weighed by their information there."""
    null_fit, other_fit = _fitted_sample(smaller.report), _fitted_sample(larger.report)
    sample, parameterization = null_fit.sample, larger.report.parameterization
    if smaller.terms and _RICHNESS[smaller.report.parameterization] != _RICHNESS[parameterization]:
        raise ValueError("With weights or the pseudo-likelihood, give both models the same parameterization.")
    terms = {term: tuple(sorted(map(sample.variables.position, term))) for term in larger.terms}
    few, bases = _bases(smaller, sample.variables), dict(_bases(larger, sample.variables))
    # The larger model's functions are renumbered so that those of the smaller come first.
    for column, basis in few.items():
        bases[column] = np.hstack([basis, _beyond(bases.get(column, np.eye(len(basis))), basis)])
    coding, kept = (
        Coding.of(sample.variables, terms.values(), parameterization, bases),
        set(map(frozenset, smaller.terms)),
    )
    tested = np.array([number for term in added for number in coding.owned[terms[term]]], np.int64)
    for term in (terms[term] for term in added if frozenset(term) in kept):
        shared = tuple(slice(1 + few[column].shape[1] if column in few else None) for column in term)
        tested = np.setdiff1d(tested, coding.numbers[term][shared])
    _require_added(len(tested))
    found = derivatives(sample, coding, null_fit.tables)
    if found is None or len(sample.counts) * len(tested) > _MAX_SCORES:
        raise ValueError("The larger model has too many parameters and rows for this test. Test fewer terms.")
    scores = _efficient_scores(found, tested)
    df, statistic = scores.shape[1], float(np.sum((sample.counts @ scores) ** 2))

    classical = (
        df <= MOST_CLASSICAL_DF
        and sample.loss == "exact"
        and sample.complete
        and larger.report.maximum_exists
    )
    if classical and (at_larger := derivatives(sample, coding, other_fit.tables_for(sample.variables))):
        scores = _efficient_scores(at_larger, tested)
    null = rao_scott(sample.observations, scores, unbiased=not classical) if df else None
    if null is None:
        raise ValueError("The rows hold no information on the added terms, so they cannot be tested.")
    if sample.survey:
        return Anova(
            statistic / null.mean, null.df, null.p_value(statistic), "Rao-Scott F test", null.denominator_df
        )
    return Anova(df * statistic / null.mean, df, null.p_value(statistic), "Adjusted score test")


def _efficient_scores(found: Derivatives, tested: np.ndarray) -> Float[np.ndarray, "rows df"]:
    """Each row's score for the tested parameters, less what fitting the others takes up, with unit information."""
    others = np.setdiff1d(np.arange(len(found.centre)), tested)

    def residual_map(matrix: np.ndarray) -> np.ndarray:
        basis = _inverse_root(found.information[np.ix_(others, others)], found.information.diagonal()[others])
        inverse = (
            basis @ np.linalg.pinv(basis.T @ matrix[np.ix_(others, others)] @ basis, rtol=1e-6) @ basis.T
        )
        mapping = np.eye(len(matrix))[:, tested]
        mapping[others] = -(matrix[np.ix_(tested, others)] @ inverse).T
        return mapping

    complete = residual_map(found.information)
    observed = complete if found.observed is found.information else residual_map(found.observed)
    mapping = observed @ _inverse_root(
        complete.T @ found.information @ complete, found.information.diagonal()[tested]
    )
    return found.features @ mapping - found.centre @ mapping


def _inverse_root(information: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A basis of the determined directions, in which the information is the identity."""
    scales = 1 / np.sqrt(np.maximum(sizes, _LEAST_INFORMATION))
    values, vectors = np.linalg.eigh(information * np.outer(scales, scales))
    kept = values > _LEAST_INFORMATION
    return scales[:, None] * vectors[:, kept] / np.sqrt(values[kept])


def _fitted_sample(report: Report) -> FittedSample:
    if report.fitted_sample is None:
        raise ValueError(
            "With weights or the pseudo-likelihood the test needs the rows, which a saved model does not hold. "
            "Fit both models again with fit_terms."
        )
    return report.fitted_sample


def _require_added(parameters: int) -> int:
    if parameters < 1:
        raise ValueError(
            "The larger model has no more parameters than the smaller, so there is nothing to test."
        )
    return parameters
