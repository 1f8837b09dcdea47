"""From an objective's params to a model's factors. The map is linear, and can be traced."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxhllm._util.arrays import AnyArray, for_each, namespace
from jaxhllm.factors.layout import Layout
from jaxhllm.factors.tensors import Factors, TableFactors, TallyFactors, pack_tables
from jaxhllm.factors.terms import Term
from jaxhllm.factors.weights import main_effects, main_factors, term_factors
from jaxhllm.hierarchical.conditional import ConditionalObjective
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.objective import Objective
from jaxhllm.model.conditional import ConditionalModel
from jaxhllm.model.model import Model
from jaxhllm.model.report import Report
from jaxhllm.model.structure import FixedFactors

type Params = Float[AnyArray, " params"]


def to_factors(
    design: Design, layout: Layout, objective: Objective, params: Params, kept: Collection[Term] | None = None
) -> tuple[Factors, ...]:
    """A table of main effects for every column, and the weights of the terms.

    With `kept`, the params must be on the host, and terms that are zero are left out unless they are kept.
    """
    basis = layout.basis
    mains = (
        params[: layout.mains - layout.extras]
        if basis.is_standardized
        else Objective.coefficients(objective, params)[: basis.features]
    )
    factors = _potentials(design, layout, mains, params, kept)
    return *factors, *_tally(design, objective, params), *design.constraints.impossible


def to_conditional(
    design: Design,
    layout: Layout,
    objective: ConditionalObjective,
    params: Params,
    report: Report,
    kept: Collection[Term] | None = None,
) -> ConditionalModel:
    """The model of labels given features. `kept` must have every term that is not zero."""
    slopes, copies = objective.split(params)

    def of_feature(copy: Params) -> list[Any]:
        # Only the intercept is centred, so these copies have no main effects.
        mains = 0 * copy[: layout.basis.features]
        return jax.tree.leaves(FixedFactors(_potentials(design, layout.one_copy, mains, copy, kept)))

    factors = to_factors(design, layout.one_copy, objective, copies[0], kept)
    return ConditionalModel(
        Model(design.encoding.variables, factors, report),
        for_each(lambda weights: main_effects(design.encoding, weights), slopes.T),
        tuple(for_each(of_feature, copies[1:])) if len(copies) > 1 else (),
    )


def _potentials(
    design: Design, layout: Layout, mains: Any, params: Any, kept: Collection[Term] | None
) -> tuple[Factors, ...]:
    encoding, weights = design.encoding, params[layout.mains :]
    effects = main_effects(encoding, mains)
    if kept is None:
        return main_factors(effects), *term_factors(encoding, layout, weights)
    norms, kept = layout.block_norms(params), set(kept)
    chosen = [index for index, term in enumerate(layout.terms) if norms[index] or term in kept]
    tables = [
        ([column], np.asarray(effects)[column, :size]) for column, size in enumerate(encoding.variables.sizes)
    ]
    others: list[Factors] = []
    for batch in term_factors(encoding, layout, weights, np.array(chosen, np.int64)):
        if isinstance(batch, TableFactors):
            tables += zip(batch.variables.tolist(), np.asarray(batch.tables), strict=True)
        else:
            others.append(batch)
    return *pack_tables(tables), *others


def _tally(design: Design, objective: Objective, params: Params) -> Iterator[TallyFactors]:
    if objective.tally is not None:
        levels, increments = np.array(design.encoding.basis.tally, np.int32), objective.increments(params)
        xp = namespace(increments)
        yield TallyFactors(
            design.encoding.columns[None, levels >= 0].astype(np.int32),
            levels[None, levels >= 0],
            xp.pad(xp.cumsum(increments), (1, 0))[None],
        )
