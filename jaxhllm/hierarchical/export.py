"""From a layout's params to a model."""

from dataclasses import replace
from math import prod
from typing import Any

import jax
import numpy as np

from jaxhllm._util.floats import working_dtype, working_in
from jaxhllm.hierarchical.conditional import ConditionalObjective
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.factors import to_conditional, to_factors
from jaxhllm.hierarchical.iterate import Iterate
from jaxhllm.hierarchical.optimum import Solution
from jaxhllm.hierarchical.problem import Problem
from jaxhllm.hierarchical.search import Search
from jaxhllm.hierarchical.training_data import level_counts
from jaxhllm.losses.exact import Exact
from jaxhllm.model.conditional import ConditionalModel
from jaxhllm.model.goodness import goodness
from jaxhllm.model.model import Model
from jaxhllm.model.report import Report
from jaxhllm.solvers.catalog import solver_name


def to_model(optimum: Iterate, *, given_terms: bool = False, with_goodness: bool = True) -> Model:
    """The model at an optimum. With `given_terms` its terms were not searched for, and are all kept."""
    design, problem, report = optimum.design, optimum.problem, _report(optimum, given_terms)
    kept = problem.layout.terms if given_terms else design.constraints.forced
    factors = to_factors(design, problem.layout, problem.objective, optimum.padded_params, kept)
    return Model(
        design.encoding.variables, factors, replace(report, **_goodness(optimum)) if with_goodness else report
    )


def to_conditional_model(optimum: Iterate, feature_ridge: Any) -> ConditionalModel:
    """The model at the optimum of a problem with features."""
    layout, objective, report = optimum.problem.layout, optimum.problem.objective, _report(optimum, False)
    assert isinstance(objective, ConditionalObjective)
    ridge = float(np.sum(feature_ridge * objective.split(optimum.params)[0] ** 2))
    report = replace(report, objective=report.objective + ridge)
    return to_conditional(optimum.design, layout, objective, optimum.params, report, optimum.active)


def _report(optimum: Iterate, given_terms: bool) -> Report:
    design, search = optimum.design, optimum.search
    options = design.options
    proved = "the given terms" if given_terms else search.proved
    return Report(
        details=_details(design),
        lam=optimum.lam,
        objective=optimum.mean_loss() + _penalty(optimum),
        converged=optimum.converged,
        optimality=optimum.optimality,
        steps=optimum.steps,
        loss=design.loss.name,
        parameterization=design.encoding.parameterization,
        penalty=design.penalty.name,
        solver=solver_name(options.solver),
        search="none" if given_terms else search.name,
        proved=_qualified(proved, design) if optimum.converged else "no terms",
        observations=design.data.observations,
        pseudo_count=0.0 if design.data.rows.pseudo_count is None else design.data.pseudo_count,
        incomplete=design.data.incomplete,
        missing=options.missing,
        design_df=design.data.design_df,
        **({} if given_terms else keywords_of(design, lam=optimum.lam)),
    )


def keywords_of(design: Design, **others: Any) -> dict[str, Any]:
    """The report's `options` and `extensions`."""
    options = design.options.changed() | {"parameterization": design.encoding.parameterization} | others
    names = {
        "loss": design.loss.name,
        "penalty": design.penalty.name,
        "solver": solver_name(design.options.solver),
    }
    extensions = {key: options[key] for key in names if not isinstance(options.get(key, ""), str)}
    return {"options": options | {key: names[key] for key in ("loss", *extensions)}, "extensions": extensions}


def as_model(problem: Problem, solution: Solution) -> Any:
    """The model of a solution of `solve`, with all its queries. It is built on the host.

    Args:
        problem: The problem that was solved.
        solution: One solution, and not a batch.

    Returns:
        The model, whose report claims optimality over the problem's terms. With features it is a
        `ConditionalModel`, and the report is its `intercept`'s.

    >>> from jaxhllm import solve
    >>> problem = Problem([[0, 0], [1, 1], [1, 1], [0, 0], [0, 1]])
    >>> as_model(problem, solve(problem, 0.05)).terms
    [(0, 1)]
    """
    if np.ndim(solution.params) != 1:
        raise ValueError("as_model takes one solution. For a batch, use jax.vmap(problem.model).")
    design = problem.design
    if design.data.rows.mesh is None:
        # The design may be that of other rows: before `with_data`, or of an equal problem that was traced earlier.
        problem = jax.device_get(problem)
        observations = float(np.sum(problem.rows.counts))
        rows = problem.rows if problem.copies is None else design.data.rows
        design = replace(design, data=replace(design.data, rows=rows, observations=observations))
    with working_in(design.options.dtype):
        optimum = Iterate.of(
            Search(design, "none", design.uses_states, 1), problem, solution, working_dtype()
        )
        if problem.rows.covariates is None:
            return to_model(optimum)
        return to_conditional_model(optimum, problem.feature_ridge)


def _details(design: Design) -> tuple[tuple[str, float | str], ...]:
    ridge = [("ridge", float(design.penalty.ridge))] if design.penalty.ridge and design.penalty.sparse else []
    return *ridge, *([] if design.options.tally is None else [("tally", str(design.options.tally))])


def _penalty(optimum: Iterate) -> float:
    """With the prior of any tally."""
    design, layout, params = optimum.design, optimum.problem.layout, optimum.params
    prior = design.tally.ridge * np.sum(layout.extra_params(params) ** 2) if design.tally else 0
    value = design.penalty.value(layout.array, design.term_weights(layout.array), layout.block_norms(params))
    return float(optimum.lam * value + prior)


def _goodness(optimum: Iterate) -> dict[str, Any]:
    """The deviance and the criteria. Every parameter of an active term counts in full, but for levels with no rows."""
    design, data, rows = optimum.design, optimum.design.data, optimum.design.data.rows
    if not isinstance(design.loss, Exact) or data.devices.across_processes:
        return {}
    counts, terms = np.asarray(rows.counts), design.encoding.term_array(optimum.active)
    by_level = level_counts(np.asarray(rows.codes), counts, data.frequencies.shape[1])
    seen = np.count_nonzero(by_level, axis=1).clip(1)
    contrasts = np.append(seen - 1, 1)[terms.variables].prod(axis=1)
    in_terms = np.minimum(design.encoding.degrees_of_freedom(terms), contrasts).sum()
    cells, parameters = prod(seen.tolist()), int(np.sum(seen - 1) + optimum.problem.layout.extras + in_terms)
    # A pseudo-count is part of what was minimised, but not of the likelihood.
    plain = rows.pseudo_count is None
    return goodness(
        optimum.mean_loss() if plain else float(optimum.problem.mean_loss(optimum.padded_params)),
        counts,
        parameters=None if design.constraints.cells else min(parameters, cells - 1),
        cells=None if rows.completions or design.constraints.cells else cells,
        design_effect=1.0 if data.design_df is None else None,
    )


def _qualified(terms: str, design: Design) -> str:
    terms += ", except those forbidden" if design.constraints.forbidden else ""
    if design.imputes:
        return f"{terms}, given the last imputation of the missing cells"
    return f"{terms}, as a stationary point only" if design.data.rows.completions else terms
