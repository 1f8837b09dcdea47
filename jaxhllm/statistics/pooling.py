"""Rubin's rules: one model from the fits to several imputations of a table, and the test between two such models."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from math import inf

import numpy as np
from jaxtyping import Float

from jaxhllm.factors.components import Component
from jaxhllm.factors.tensors import ImpossibleCells
from jaxhllm.model.coding import Coding
from jaxhllm.model.model import Model
from jaxhllm.model.report import Covariance, Report
from jaxhllm.statistics.distributions import NullDistribution
from jaxhllm.statistics.sample import FittedSample


def pooled(models: Sequence[Model], frequencies: Sequence[Mapping[Hashable, np.ndarray]]) -> Model:
    """The model with the mean of these models' weights. They share their terms and bases, and keep their rows."""
    first, reports = models[0], [model.report for model in models]
    fits: list[FittedSample] = [report.fitted_sample for report in reports]
    if len({report.unseen for report in reports}) > 1:
        raise ValueError(
            "Some levels occur in only some of the imputations, so their effects cannot be pooled. Merge rare levels."
        )
    sample, tables = fits[0].sample, fits[0].tables
    means = {
        term: Component(np.mean([fit.tables[term].weights for fit in fits], axis=0), table.matrices)
        for term, table in tables.items()
    }
    coding = sample.coding([term for term in tables if len(term) > 1], first.report.parameterization)
    converged = all(report.converged for report in reports)
    report = Report(
        details=(("imputations", len(models)),),
        objective=float(np.mean([report.objective for report in reports])),
        converged=converged,
        optimality=max(report.optimality for report in reports),
        steps=sum(report.steps for report in reports),
        loss=first.report.loss,
        parameterization=first.report.parameterization,
        penalty=first.report.penalty,
        solver=first.report.solver,
        search="none",
        proved="the given terms, in each imputation" if converged else "no terms",
        observations=float(np.mean([report.observations for report in reports])),
        pseudo_count=first.report.pseudo_count,
        parameters=first.report.parameters,
        design_df=first.report.design_df,
        maximum_exists=False
        if any(r.maximum_exists is False for r in reports)
        else first.report.maximum_exists,
        unseen=first.report.unseen,
        covariance=_total_covariance(coding, reports),
        fingerprint=sha256("".join(sorted(report.fingerprint for report in reports)).encode()).hexdigest()[
            :16
        ],
    )
    factors = sample.factors(means, first.variables, report.pseudo_count)
    impossible = [batch for batch in first.factors if isinstance(batch, ImpossibleCells)]
    # A wide model's queries hold its margins at these.
    shares = {name: np.mean([own[name] for own in frequencies], axis=0) for name in first.variables.names}
    return Model(replace(first.variables, frequencies=shares), (*factors, *impossible), report)


def _total_covariance(coding: Coding, reports: Sequence[Report]) -> Covariance | None:
    """The mean covariance within the imputations, plus that between them."""
    within = [report.covariance for report in reports if report.covariance and report.solver == "newton"]
    if len(within) < len(reports):
        return None
    estimates = tuple(tuple(coding.parameters(report.fitted_sample.tables).tolist()) for report in reports)
    total = replace(within[0], estimates=estimates)
    between = coding.pack(total.between(), np.zeros((coding.count, 0)), None)
    undetermined = [part.undetermined for part in within if part.undetermined]
    return replace(
        total,
        values=tuple((np.mean([part.values for part in within], axis=0) + between.values).tolist()),
        remaining=tuple((np.mean([part.remaining for part in within], axis=0) + between.remaining).tolist()),
        undetermined=tuple(np.sum(undetermined, axis=0).tolist()) if undetermined else (),
    )


def wald_test(
    coding: Coding, covariance: Covariance, contrasts: Float[np.ndarray, "df parameters"]
) -> tuple[float, NullDistribution]:
    """The F statistic for these contrasts' being zero: D1 of Li, Raghunathan and Rubin (1991)."""
    total, count, df = coding.whole(covariance), len(covariance.estimates), len(contrasts)
    if total is None:
        raise ValueError("The larger model has too many parameters for this test. Choose fewer columns.")
    if (
        covariance.undetermined
        and np.abs(coding.unpack(covariance.undetermined).diagonal() @ contrasts.T**2).max() > 1e-10
    ):
        raise ValueError(
            "Some added effects are infinite in some imputations. Merge rare levels, or test fewer terms."
        )
    between = contrasts @ covariance.between() @ contrasts.T
    within = contrasts @ total @ contrasts.T - between
    complete_df = covariance.df or inf
    if df > complete_df:
        raise ValueError(
            f"The design has {complete_df:.4g} degrees of freedom, too few to test {df} parameters. Test fewer terms."
        )
    # So few imputations cannot estimate a matrix, so all contrasts are taken to lose the same share of information.
    increase = max(float(np.trace(np.linalg.solve(within, between))) / df, 1e-12)
    mean, freedom = contrasts @ np.mean(covariance.estimates, axis=0), df * (count - 1)
    statistic = float(mean @ np.linalg.solve(within, mean)) / df / (1 + increase)
    if freedom > 4:
        denominator = 4 + (freedom - 4) * (1 + (1 - 2 / freedom) / increase) ** 2
    else:
        denominator = freedom * (1 + 1 / df) * (1 + 1 / increase) ** 2 / 2
    if complete_df < inf:
        # Hotelling's correction, for a covariance that was estimated from few clusters.
        left = complete_df - df + 1
        statistic, denominator = statistic * left / complete_df, 1 / (1 / denominator + (1 + increase) / left)
    return statistic, NullDistribution(1.0, df, denominator)
