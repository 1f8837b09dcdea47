"""Maximum likelihood by the library's compiled solvers, for incomplete rows and for models too large for Newton."""

from dataclasses import replace

import numpy as np

from jaxhllm.data.table import Dataset
from jaxhllm.factors.components import Component, components
from jaxhllm.factors.standardized import Standardized
from jaxhllm.factors.tensors import potentials, unpack_tables
from jaxhllm.factors.terms import Term
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.refit import fit_unpenalised
from jaxhllm.model.coding import Coding, orthonormal
from jaxhllm.model.model import Model
from jaxhllm.model.report import Report
from jaxhllm.statistics.sample import Sample


def minimise(design: Design, sample: Sample, coding: Coding) -> tuple[dict[Term, Component], Report]:
    """The tables of the coding's terms at the optimum, and the solver's report."""
    design = _of_sample(design, sample) if sample.unseen or sample.bases else design
    varying = (
        design.encoding.find(sample.variables.named(term)) for term in coding.numbers if coding.owned[term]
    )
    model = fit_unpenalised(design, {term for term in varying if len(term) > 1})
    tables = coding.tables(np.zeros(coding.count))
    if coding.bases:
        return tables | _in_coding(model, coding, tables), model.report
    for term, table in unpack_tables(potentials(model.factors), sample.variables.sizes):
        tables[term] = Component(tables[term].weights + table)
    return tables, model.report


def _of_sample(design: Design, sample: Sample) -> Design:
    """The design without the levels that have no rows. Each basis is orthonormal, since no penalty is to be shaped."""
    names, levels = sample.variables.names, sample.variables.levels
    design = design.rebuilt(
        Dataset(sample.variables, sample.codes.T, sample.counts, design.data.incomplete),
        loss=design.loss,
        impossible=[{names[i]: levels[i][code] for i, code in cell.items()} for cell in sample.impossible],
        degree=None,
    )
    encoding, bases = design.encoding, list(design.encoding.basis.columns)
    for place, column in enumerate(encoding.columns.tolist()):
        if (basis := sample.bases.get(column)) is not None:
            functions = orthonormal(basis, design.data.frequencies[place, : len(basis)]) / np.sqrt(
                basis.shape[1]
            )
            bases[place] = Standardized(np.column_stack([np.ones(len(basis)), functions])[None])
    return replace(design, encoding=replace(encoding, basis=replace(encoding.basis, columns=tuple(bases))))


def _in_coding(model: Model, coding: Coding, like: dict[Term, Component]) -> dict[Term, Component]:
    """The model's terms in the coding's functions, which sum to zero, or else are zero at the first level."""
    shares = [
        np.full(size, 1 / size) if column in coding.bases else np.eye(size)[0]
        for column, size in enumerate(model.variables.sizes)
    ]
    tables = {}
    for term, found in components(model.factors, model.variables.sizes, shares).items():
        if (wanted := like[term].matrices) is None:
            tables[term] = Component(found.table())
        else:
            own = found.matrices or [np.eye(len(matrix)) for matrix in wanted]
            changes = [np.linalg.pinv(new) @ old for new, old in zip(wanted, own, strict=True)]
            tables[term] = Component(Component(found.weights, changes).table(), wanted)
    return tables
