"""Tests and estimates for the terms of `fit_terms`, from the same likelihood that it maximised."""

import warnings
from collections.abc import Sequence
from math import prod

import numpy as np

from jaxhllm.data.table import Dataset
from jaxhllm.data.variables import MISSING
from jaxhllm.factors.terms import Term, closure
from jaxhllm.model.coding import Coding, bases_of, seen_levels
from jaxhllm.model.model import Model
from jaxhllm.model.report import ConvergenceWarning
from jaxhllm.statistics.anova import Anova, anova
from jaxhllm.statistics.fit_terms import fit_terms
from jaxhllm.statistics.term_tests import Evidence, TermTest

# Refitting without each term may take this many multiplications for each step of Newton's method in all.
_MOST_PRODUCTS = 2**31
# What a refit costs besides, in the same units, and what a state of the exact loss costs for each column.
_PRODUCTS_PER_FIT, _PRODUCTS_PER_STATE = 2**24, 50


def dropping_tests(model: Model, dataset: Dataset, terms: Sequence[Term]) -> dict[Term, Anova]:
    """`anova` of the model without each of its highest terms, or nothing if so many refits would be slow."""
    report, variables = model.report, model.variables
    if report.solver != "newton" or dataset.codes[dataset.counts > 0].min() == MISSING:
        return {}
    if not report.converged and report.maximum_exists is not False:
        return {}
    count = _coding(model, terms).count
    work = (
        prod(variables.sizes) * len(variables) * _PRODUCTS_PER_STATE
        if report.loss == "exact"
        else 4 * len(dataset.counts) * count**2 / len(variables)
    )
    if len(terms) * (count**3 + work + _PRODUCTS_PER_FIT) > _MOST_PRODUCTS:
        return {}
    options = {
        key: report.keywords[key]
        for key in report.keywords.keys() & {"parameterization", "degree", "impossible"}
    }

    def fitted(terms: set[Term]) -> Model:
        return fit_terms(dataset, map(variables.named, terms), loss=report.loss, **options)  # pyright: ignore

    # The user was warned of a missing maximum by the fit itself.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        larger, tests = fitted(closure(terms)), {}
        for term in terms:
            try:
                tests[term] = anova(fitted(closure(terms) - {term}), larger)
            except ValueError:
                tests[term] = Anova(0.0, 0, 1.0, "The term adds no parameter")
        return tests


def wald_tests(model: Model, evidence: Evidence, terms: Sequence[Term]) -> dict[Term, TermTest]:
    """For the terms whose weights the model's own covariance determines."""
    report, sizes = model.report, model.variables.sizes
    if report.covariance is None or "ising" in report.parameterization:
        return {}
    coding, codes, tests = _coding(model, terms), seen_levels(model.variables, report.unseen)[1], {}
    covariance = coding.unpack(report.covariance.values)
    left_open = coding.unpack(report.covariance.undetermined or 0).diagonal() > 1e-10  # pyright: ignore
    for term in terms:
        owned, functions, duals = np.array(coding.owned[term], np.int64), [], []
        for column, matrix in zip(term, coding.matrices(term), strict=True):
            shares, own = evidence.model.shares[column], np.zeros((sizes[column], matrix.shape[1] - 1))
            own[codes[column]] = matrix[:, 1:]
            centred = own - shares @ own
            functions.append(own)
            duals.append(centred @ np.linalg.pinv(centred.T * shares @ centred))
        own = covariance[np.ix_(owned, owned)]
        # With fewer clusters than weights, a survey's covariance has no inverse.
        if len(owned) and not left_open[owned].any() and np.linalg.cond(own) < 1e12:
            estimate, precision = evidence.weights(term, duals).ravel(), np.linalg.inv(own)
            widths = tuple(dual.shape[1] for dual in duals)
            tests[term] = TermTest(
                term, functions, estimate @ precision @ estimate, estimate, precision, widths
            )
    return tests


def _coding(model: Model, terms: Sequence[Term]) -> Coding:
    seen, codes = seen_levels(model.variables, model.report.unseen)
    bases = bases_of(model.factors, model.variables.sizes, codes)
    return Coding.of(seen, terms, model.report.parameterization, bases)
