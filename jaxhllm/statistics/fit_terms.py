"""Fit given terms by maximum likelihood, with the figures that a statistician reads."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, Unpack

import numpy as np
from jaxtyping import Float

from jaxhllm._util.messages import approximately, warn
from jaxhllm.data.imputations import SAMPLING, Imputations, as_imputations
from jaxhllm.data.survey import ColumnLike, named_columns
from jaxhllm.data.table import CountsLike, Dataset, TableLike, with_frequencies
from jaxhllm.data.variables import MISSING, Variables
from jaxhllm.factors.components import Component
from jaxhllm.factors.encoding import find_columns
from jaxhllm.factors.terms import Term
from jaxhllm.hierarchical.design import Design, observations_in
from jaxhllm.hierarchical.keywords import ModelKeywords, lists_keywords
from jaxhllm.hierarchical.limits import MAX_CELLS
from jaxhllm.hierarchical.options import Options
from jaxhllm.model.coding import Coding
from jaxhllm.model.goodness import goodness
from jaxhllm.model.model import Model
from jaxhllm.model.report import ConvergenceWarning, Report
from jaxhllm.statistics import covariance
from jaxhllm.statistics.choices import affordable, choices, determined
from jaxhllm.statistics.covariance import Uncertainty
from jaxhllm.statistics.existence import Face, find_face, zero_margin
from jaxhllm.statistics.first_order import minimise
from jaxhllm.statistics.goodness_of_fit import with_goodness_of_fit_test
from jaxhllm.statistics.margin_faces import margins_without_maximum
from jaxhllm.statistics.newton import MAX_STEPS, independence, log_likelihood, maximise, score
from jaxhllm.statistics.pooling import pooled
from jaxhllm.statistics.sample import FittedSample, Sample, all_states, energies

_SEARCH_OPTIONS = (
    "lam",
    "goal",
    "penalty",
    "max_order",
    "order_factor",
    "forced",
    "forbidden",
    "search",
    "ridge",
    "tally",
)
# What a fit to the same encoded rows must repeat, and the report does not say.
_MODEL_OPTIONS = ("parameterization", "degree", "impossible")
# With incomplete rows, a fitted count below this share of the smallest count is on its way to zero.
_VANISHING = 1e-3
# A solver that runs towards a limit may not reach its tolerance. This near, the finite effects are settled.
_NEAR_LIMIT = 1e-6
# A Newton step that changes a parameter by more than this is not to be trusted.
_LONGEST_STEP = 2.0

Tables = dict[Term, Component]


@lists_keywords
def fit_terms(
    table: TableLike,
    terms: Iterable[Sequence[Hashable]],
    *,
    counts: CountsLike = None,
    weights: ColumnLike = None,
    strata: ColumnLike = None,
    clusters: ColumnLike = None,
    **options: Unpack[ModelKeywords],
) -> Model:
    """Fit these terms, their sub-terms and all main effects by maximum likelihood, with no penalty.

    Args:
        table: The rows, as for `fit`. For the result of `multiple_impute`, or a list of complete frames, the fits
            are pooled by Rubin's rules.
        terms: Tuples of column names. `[]` is independence.
        counts: How many observations each row stands for: a column's name, or a number for each row.
        weights: Sampling weights, given likewise. Their scale does not matter.
        strata: The stratum in which each row was sampled.
        clusters: The primary sampling unit of each row.
        **options: Those of `fit` that concern neither the penalty nor the search. Terms are full tables,
            unless `degree` is given: ordered columns then enter them through polynomials in their scores.

    Returns:
        A model whose report has the deviance, its degrees of freedom and p-value, AIC and BIC, and whose
        `effects()` have standard errors. If the likelihood has no maximum, a warning says why, and the model is
        the limiting one.

    >>> report = fit_terms([[0, 0], [0, 1], [1, 0], [1, 1]], [], counts=[30, 10, 10, 30]).report
    >>> round(report.deviance, 4), report.df, round(report.pearson, 4)
    (20.9299, 1, 20.0)
    """
    for option in _SEARCH_OPTIONS:
        if option in options:
            raise ValueError(
                f"fit_terms has no penalty or search: {option}= does not apply. Leave it out, or use fit."
            )
    if isinstance(terms, str) or not isinstance(terms, Iterable):
        raise ValueError(f"terms={terms!r} must be a list of tuples of column names, such as [('a', 'b')].")
    terms = list(terms)
    keywords = {"counts": counts, "weights": weights, "strata": strata, "clusters": clusters, **options}
    if (imputations := as_imputations(table)) is not None:
        return _fit_imputations(imputations, terms, keywords)
    design, columns, dataset = _read(table, terms, keywords)
    model = fit_columns(design, columns, dataset)
    keywords = {name: value for name, value in design.options.changed().items() if name in _MODEL_OPTIONS}
    keywords |= named_columns(counts=counts, weights=weights, strata=strata, clusters=clusters)
    return Model(model.variables, model.factors, replace(model.report, keywords=keywords))


def _read(
    table: TableLike,
    terms: list[Sequence[Hashable]],
    keywords: Mapping[str, Any],
    known: Variables | None = None,
) -> tuple[Design, list[Term], Dataset]:
    """The arguments of `fit_columns`."""
    options = {key: value for key, value in keywords.items() if key not in SAMPLING}
    sampling = {key: keywords.get(key) for key in SAMPLING}
    dataset = replace(Options.of(options), forced=terms).read(table, variables=known, **sampling)
    design = Design.of(dataset, **_with_full_tables(options, dataset.variables))
    if not design.loss.is_likelihood:
        raise ValueError(
            f"fit_terms needs a likelihood, which the {design.loss.name} loss is not. Use Problem and solve."
        )
    return design, [tuple(sorted(find_columns(dataset.variables, term))) for term in terms], dataset


def _fit_imputations(
    imputations: Imputations, terms: list[Sequence[Hashable]], keywords: Mapping[str, Any]
) -> Model:
    """All fits take the first one's levels, bins and bases, so that their parameters mean the same."""
    if len(imputations) < 2:
        raise ValueError("Rubin's rules need at least two imputations. Pass more, or one frame alone.")
    given = {key: value for key, value in keywords.items() if value is not None}
    models, frequencies, known, first = [], [], None, None
    for number, frame in enumerate(imputations):
        design, columns, dataset = _read(frame, terms, imputations.keywords(number) | given, known)
        if dataset.incomplete:
            raise ValueError(
                f"Imputation {number} has missing cells. Pass complete frames, or one table with its gaps."
            )
        frequencies.append(with_frequencies(dataset).variables.frequencies)
        models.append(fit_columns(design, columns, dataset, like=first, keeps_rows=True))
        known, first = models[0].variables, models[0].report.fitted_sample.sample
    return pooled(models, frequencies)


def _with_full_tables(options: Mapping[str, Any], variables: Variables) -> dict[str, Any]:
    """Whatever `degree` does not speak of is a full table, where `fit` would choose a degree."""
    degree, options = options.get("degree"), dict(options)
    if isinstance(degree, Mapping) and degree:
        full = {
            name: size
            for name, size, kind in zip(variables.names, variables.sizes, variables.kinds, strict=True)
            if kind != "nominal"
        }
        options["degree"] = full | {
            variables.names[variables.position(name)]: value for name, value in degree.items()
        }
    elif not degree and options.get("parameterization") in (None, "auto"):
        options |= {"degree": None, "parameterization": "full"}
    return options


def fit_columns(
    design: Design,
    terms: Sequence[Term],
    dataset: Dataset,
    *,
    like: Sample | None = None,
    keeps_rows: bool = False,
) -> Model:
    """`fit_terms` for a design and the dataset that it was made of. The terms count positions in the user's table.

    It takes the bases of `like`, if that has the same levels.
    """
    survey = dataset.survey and observations_in(design, dataset)
    sample = Sample.of(design, survey)
    if like is not None and like.unseen == sample.unseen:
        sample = replace(sample, bases=like.bases)
    _check_size(design, sample, terms)
    coding = sample.coding(terms, design.options.parameterization)
    by_newton = sample.complete and affordable(sample, coding)
    tables, report, cause = (_by_newton if by_newton else _by_solver)(design, sample, coding)
    report = replace(
        report,
        converged=report.converged and cause is None,
        proved=report.proved if report.converged and cause is None else "no terms",
        unseen=sample.unseen,
        pseudo_count=design.data.pseudo_count if sample.unseen else 0.0,
        design_df=survey and survey.degrees_of_freedom,
        missing_shares=tuple(np.average(sample.codes == MISSING, axis=1, weights=sample.counts).tolist()),
        fingerprint=sample.fingerprint(),
        fitted_sample=FittedSample(sample, tables)
        if keeps_rows or survey or sample.loss == "pseudo"
        else None,
    )
    _warn(report, cause)
    factors = sample.factors(tables, design.encoding.variables, design.data.pseudo_count)
    return Model(design.encoding.variables, (*factors, *design.constraints.impossible), report)


def _check_size(design: Design, sample: Sample, terms: Sequence[Term]) -> None:
    """Count each term's cells with those of its sub-terms, without listing any."""
    lengths = dict(enumerate(design.encoding.variables.sizes))
    lengths |= {column: basis.shape[1] for column, basis in sample.bases.items()}
    cells = sum(prod(lengths[column] + 1 for column in term) for term in set(terms))
    if cells > MAX_CELLS:
        raise ValueError(
            f"The terms and their sub-terms have {approximately(cells)} cells, and the limit is "
            f"{MAX_CELLS:,}. Use fewer or smaller terms."
        )


def _by_newton(design: Design, sample: Sample, coding: Coding) -> tuple[Tables, Report, str | None]:
    """The tables, the report, and why there is no maximum if there is none."""
    blocks, observations = choices(sample, coding), float(sample.counts.sum())
    face = find_face(sample, coding, blocks)
    start = independence(sample, coding) if face.start is None else face.start
    parameters, converged, steps = maximise(
        face.blocks, start, face.free, max_steps=min(design.options.max_steps, MAX_STEPS)
    )
    fitted = [block.fitted(parameters) for block in face.blocks]
    uncertainty = covariance.of_complete_rows(sample, face, coding, parameters) if converged else None
    report = Report(
        lam=0.0,
        objective=-log_likelihood(face.blocks, parameters) / observations,
        converged=converged,
        optimality=float(np.linalg.norm(score(face.blocks, fitted, coding.count))) / observations,
        steps=steps,
        loss=sample.loss,
        parameterization=design.options.parameterization,
        penalty=design.penalty.name,
        solver="newton",
        search="none",
        proved="the given terms",
        observations=observations,
        incomplete=design.data.incomplete,
        missing=design.options.missing,
        maximum_exists=face.maximum_exists,
        covariance=uncertainty and uncertainty.packed(coding),
    )
    if sample.loss == "exact":
        (states,), counted = blocks, blocks[0].counts > 0
        rank = len(determined(blocks, coding.count)[0] if face.recessions else face.free)
        figures = _goodness(sample, report, rank, int(states.allowed.sum()), uncertainty)
        report = replace(report, **figures, pearson=_pearson(states.counts[counted], fitted[0][counted]))
        report = with_goodness_of_fit_test(report, sample, face, fitted[0])
    cause = _cause(sample, coding, face) if face.recessions else None
    return coding.tables(face.limit(parameters)), report, cause


def _by_solver(design: Design, sample: Sample, coding: Coding) -> tuple[Tables, Report, str | None]:
    """For incomplete rows and large models, with the library's first-order solvers."""
    (tables, report), sizes = minimise(design, sample, coding), sample.variables.sizes
    by_face = sample.loss == "exact" and affordable(sample, coding)
    margins = {} if by_face else margins_without_maximum(sample, coding)
    cause = _zero_margin_cause(sample, coding) or (
        _margin_cause(sample, margins) if sample.complete else None
    )
    full_table = len(sample.counts) == prod(sizes) and sample.complete
    report = replace(report, maximum_exists=False if cause else (full_table or None))
    # Without a rank, the number of parameters is known only where nothing can be redundant.
    parameters, uncertainty = None if coding.ising or sample.impossible else coding.count, None
    if not by_face and (report.converged or report.optimality < _NEAR_LIMIT):
        tables, uncertainty = _with_uncertainty(sample, coding, tables, list(margins.values()))
        report = replace(report, covariance=uncertainty and uncertainty.packed(coding))
    if sample.loss == "exact" and sample.complete:
        energy = energies(tables.items(), sample.codes)
        fitted = report.observations * np.exp(
            energy - np.average(energy, weights=sample.counts) - report.objective
        )
        figures = _goodness(sample, report, parameters, prod(sizes), uncertainty)
        report = replace(report, **figures, pearson=_pearson(sample.counts, fitted))
        return tables, with_goodness_of_fit_test(report, sample, None, fitted[None]), cause
    if by_face:
        report, parameters, uncertainty = _with_observed_information(sample, coding, tables, report)
        if report.maximum_exists is False:
            cause = cause or "the fitted counts of some cells without complete rows tend to zero"
    elif not cause and not sample.complete:
        cause = _zero_margin_cause(sample, coding, gaps=False) or _margin_cause(sample, margins)
    if sample.loss == "exact":
        report = replace(report, **_goodness(sample, report, parameters, None, uncertainty))
    return tables, report, cause


def _with_uncertainty(
    sample: Sample, coding: Coding, tables: Tables, left_open: Sequence[np.ndarray]
) -> tuple[Tables, Uncertainty | None]:
    """Gibbs EM leaves the noise of its last draws in the tables, so a Newton step with more draws takes it out."""
    uncertainty, step = covariance.of_large_fit(sample, coding, tables, left_open) or (None, None)
    if step is None or sample.complete or sample.loss == "exact" or np.abs(step).max() > _LONGEST_STEP:
        return tables, uncertainty
    changes = coding.tables(step)
    return {
        term: part._replace(weights=part.weights + changes[term].weights) for term, part in tables.items()
    }, uncertainty


def _with_observed_information(
    sample: Sample, coding: Coding, tables: Tables, report: Report
) -> tuple[Report, int, Uncertainty | None]:
    """With incomplete rows the loss is not convex, so existence is judged at the point that was reached."""
    (states,) = choices(sample, coding)
    shares = np.exp(states.log_probs(energies(tables.items(), all_states(sample.variables.sizes))[None]))
    least = _VANISHING * min(sample.counts.min() / report.observations, 1 / shares.size)
    face = states.only(states.allowed & ((shares > least) | (states.counts > 0)))
    rank, rank_on_face = (len(determined([block], coding.count)[0]) for block in (states, face))
    settled = report.converged or report.optimality < _NEAR_LIMIT
    found = (
        covariance.of_incomplete_rows(sample, face if rank_on_face < rank else states, coding, tables)
        if settled
        else None
    )
    report = replace(
        report,
        maximum_exists=report.maximum_exists is not False and rank_on_face == rank,
        covariance=found and found.packed(coding),
    )
    hidden_by_gaps = rank_on_face + found.undetermined.shape[1] - coding.count if found else 0
    return report, rank - hidden_by_gaps, found


def _goodness(
    sample: Sample, report: Report, parameters: int | None, cells: int | None, uncertainty: Uncertainty | None
) -> dict[str, Any]:
    design_effect = 1.0 if sample.survey is None else uncertainty and uncertainty.design_effect
    return goodness(
        report.objective, sample.counts, parameters=parameters, cells=cells, design_effect=design_effect
    )


def _pearson(counts: Float[np.ndarray, " distinct"], fitted: Float[np.ndarray, " distinct"]) -> float:
    """Each cell without observations adds its fitted count, so they need not be listed."""
    return float(np.sum((counts - fitted) ** 2 / fitted) + max(counts.sum() - fitted.sum(), 0.0))


def _zero_margin_cause(sample: Sample, coding: Coding, *, gaps: bool = True) -> str | None:
    cell = zero_margin(sample, coding, gaps=gaps)
    return None if cell is None else f"no row has {sample.describe(cell)}, which is a cell of a term"


def _margin_cause(sample: Sample, margins: Iterable[Term]) -> str | None:
    names = next(map(sample.variables.named, margins), None)
    return f"the terms can drive empty cells in the margin of {names} to zero" if names else None


def _cause(sample: Sample, coding: Coding, face: Face) -> str:
    if cause := _zero_margin_cause(sample, coding):
        return cause
    removed, sizes = face.recessions[0][1], sample.variables.sizes
    if sample.loss == "exact":
        state = all_states(sizes)[:, removed[0].argmax()].tolist()
        return (
            f"the terms can drive the fitted counts of {removed[0].sum():,} empty cell(s) to zero, "
            f"such as {sample.describe(dict(enumerate(state)))}"
        )
    varying = [name for name, size in zip(sample.variables.names, sizes, strict=True) if size > 1]
    name = next(name for name, mask in zip(varying, removed, strict=True) if mask.any())
    return f"in some rows the other columns rule out a level of {name!r} without error (separation)"


def _warn(report: Report, cause: str | None) -> None:
    if cause:
        likelihood = "likelihood" if report.loss == "exact" else "pseudo-likelihood"
        has = "has" if report.maximum_exists is False else "seems to have"
        message = (
            f"The {likelihood} {has} no maximum: {cause}. Some effects are infinite, and the fit is close to "
            "their limit. Drop a term or a duplicated column, merge rare levels, declare cells that cannot "
            "occur with impossible=[{column: level, ...}], or use fit with a positive lam."
        )
    elif report.converged:
        return
    else:
        message = (
            f"The fit did not converge (optimality {report.optimality:.1e}), and may have no maximum. "
            "Raise max_steps, drop a term, or use fit with a positive lam."
        )
    warn(message, ConvergenceWarning)
