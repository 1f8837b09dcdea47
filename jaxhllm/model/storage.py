"""A Model's parts in an archive: its variables, factors and report.

Every release must open the files in tests/io/saved, so the names below, and the field names of factors and
reports, can be added to but never changed.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxhllm.data.variables import Variables
from jaxhllm.factors.tensors import (
    AgreementFactors,
    BasisFactors,
    Factors,
    ImpossibleCells,
    TableFactors,
    TallyFactors,
    tallies,
)
from jaxhllm.io.archive import Archive, FilePath, require, require_known, saving, write_archive
from jaxhllm.io.codecs import decode, encode, field_names
from jaxhllm.model.nodes import columns_of, hidden_of, with_hidden
from jaxhllm.model.report import Report
from jaxhllm.model.saved_variables import decode_variables, encode_variables

_KINDS = {
    "tables": TableFactors,
    "bases": BasisFactors,
    "agreements": AgreementFactors,
    "impossible": ImpossibleCells,
    "tally": TallyFactors,
}


def write_model(file: FilePath, variables: Variables, factors: Sequence[Factors], report: Report) -> None:
    """Save a model under exactly this name. If that fails, a file that was there is left as it was."""
    write_archive(file, "Model", *model_parts(variables, factors, report))


def model_parts(
    variables: Variables, factors: Sequence[Factors], report: Report
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The sections and arrays that `read_parts` reads."""
    kinds = {kind: name for name, kind in _KINDS.items()}
    batches = [
        type(batch)(**{name: np.asarray(getattr(batch, name)) for name in field_names(type(batch))})
        for batch in factors
    ]
    with saving():
        sections = {
            "variables": encode_variables(columns_of(variables)),
            "factors": [{"kind": kinds[type(batch)]} for batch in batches],
            "report": encode(report, Report),
        }
        if len(hidden := hidden_of(variables)):
            sections["hidden"] = encode_variables(hidden)
        _check(variables, batches)
    arrays = {
        _member(index, name): getattr(batch, name)
        for index, batch in enumerate(batches)
        for name in field_names(type(batch))
    }
    return sections, arrays


def read_parts(archive: Archive) -> tuple[Variables, tuple[Factors, ...], Report]:
    """The parts of a saved model, whole and consistent."""
    require_known(archive.sections, ("variables", "hidden", "factors", "report"), "the section")
    report = decode(archive.sections["report"], Report)
    require(isinstance(report, Report), "it has no report")
    variables = replace(decode_variables(archive.sections["variables"]), ignored=dict(report.ignored))
    require(not report.traits or report.traits.fit(variables.sizes), "its rules do not fit its columns")
    if "hidden" in archive.sections:
        variables = with_hidden(variables, decode_variables(archive.sections["hidden"]))
        require(len(set(variables.names)) == len(variables), "a hidden variable has the name of a column")
    factors = []
    for index, batch in enumerate(archive.sections["factors"]):
        require_known(batch, ("kind",), "factors with the property")
        require_known([batch["kind"]], _KINDS, "factors of the kind")
        kind = _KINDS[batch["kind"]]
        factors.append(kind(**{name: archive.array(_member(index, name)) for name in field_names(kind)}))
    _check(variables, factors)
    return variables, tuple(factors), report


def _member(index: int, field: str) -> str:
    return f"factors/{index}/{field}"


def _check(variables: Variables, factors: Sequence[Factors]) -> None:
    """JAX clamps a bad index in silence, so arrays that do not fit the variables must be caught here."""
    require(sum(len(batch.variables) for batch in tallies(factors)) <= 1, "it has more than one tally")
    bases = [(batch.bases, batch.bounds) for batch in factors if isinstance(batch, BasisFactors)]
    require(
        all(all(map(np.array_equal, own, bases[0], strict=True)) for own in bases),
        "its factors' bases differ",
    )
    for batch in factors:
        scopes = np.asarray(batch.variables)
        require(
            scopes.ndim == 2 and scopes.shape[1] > 0 and _are_indices(scopes, len(variables)),
            "a factor refers to a column that the model lacks",
        )
        require(np.diff(np.sort(scopes)).all(), "a factor has the same column twice")
        require(_fits(batch, np.array(variables.sizes)), "a factor does not fit the levels of its columns")


def _fits(batch: Factors, all_sizes: np.ndarray) -> Any:
    sizes = all_sizes[np.asarray(batch.variables)]
    count, order = sizes.shape
    match batch:
        case TableFactors(tables=tables):
            return _are_potentials(tables, count, order + 1) and (sizes <= tables.shape[1:]).all()
        case BasisFactors(variables=scopes, weights=weights, bases=bases, bounds=bounds):
            return (
                _are_potentials(weights, count, order + 1)
                and _are_potentials(bases, len(bases), 2)
                and all(np.isfinite(np.asarray(part)).all() for part in (weights, bases))
                and (sizes <= bases.shape[1]).all()
                and bounds.ndim == 1
                and _are_indices(scopes, len(bounds) - 1)
                and _are_indices(bounds, len(bases) + 1)
                and (bounds[:-1] <= bounds[1:]).all()
            )
        case AgreementFactors(weights=weights, labels=labels):
            return (
                _are_potentials(weights, count, 2)
                and labels.ndim == 2
                and len(labels) == len(all_sizes)
                and (sizes <= labels.shape[1]).all()
                and _are_indices(labels, weights.shape[1])
            )
        case TallyFactors(levels=levels, weights=weights):
            fits = levels.shape == sizes.shape and _are_indices(levels, sizes)
            return fits and _are_potentials(weights, count, 2) and weights.shape[1] == order + 1
        case ImpossibleCells(levels=levels):
            return levels.shape == sizes.shape and _are_indices(levels, sizes)


def _are_indices(array: Any, limit: int | np.ndarray) -> bool:
    return array.dtype.kind in "iu" and ((array >= 0) & (array < limit)).all()


def _are_potentials(array: Any, count: int, axes: int) -> bool:
    require(array.dtype.kind == "f" and (array < np.inf).all(), "a factor's values are not all real numbers")
    return array.ndim == axes and len(array) == count
