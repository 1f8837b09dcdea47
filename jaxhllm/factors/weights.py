"""From a layout's weights to factor tensors: in NumPy on the host, in `jax.numpy` when traced."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import AnyArray, namespace, pad, ragged, starts, sum_by, take
from jaxhllm.factors.basis import Indicators
from jaxhllm.factors.encoding import Encoding
from jaxhllm.factors.layout import Layout
from jaxhllm.factors.tensors import AgreementFactors, Potentials, TableFactors, expand, pack_bases
from jaxhllm.factors.terms import sub_terms

type Chosen = Int[np.ndarray, " chosen"]


def main_effects(
    encoding: Encoding, coefficients: Float[AnyArray, " mains"]
) -> Float[AnyArray, "columns levels"]:
    """Each column's table, padded with zeros, from the coefficients of the features, or from the offsets."""
    basis, shape = encoding.basis, (len(encoding.variables), max(encoding.variables.sizes))
    if basis.is_standardized:
        variable, level = ragged(np.array(basis.sizes))
        return sum_by(encoding.columns[variable] * shape[1] + level, coefficients, prod(shape)).reshape(shape)
    cells = encoding.columns[basis.feature_owners, None] * shape[1] + np.arange(basis.values.shape[1])[None]
    effects = coefficients[:, None] * basis.values.astype(coefficients.dtype)
    return sum_by(cells, effects, prod(shape)).reshape(shape)


def main_factors(effects: Float[AnyArray, "columns levels"]) -> TableFactors:
    return TableFactors(np.arange(len(effects), dtype=np.int32)[:, None], effects)


def term_factors(
    encoding: Encoding, layout: Layout, weights: Float[AnyArray, " weights"], chosen: Chosen | None = None
) -> tuple[Potentials, ...]:
    """The chosen terms, or all, with the variables numbered as in the table. No table is padded."""
    chosen = np.arange(len(layout.terms)) if chosen is None else chosen
    if layout.basis.is_standardized:
        return _standardized(encoding, layout, chosen, weights)
    return tuple((_agreements if layout.basis.is_ising else _tables)(encoding, layout, chosen, weights))


def _standardized(encoding: Encoding, layout: Layout, chosen: Chosen, weights: Any) -> tuple[Potentials, ...]:
    """A term becomes a table, unless one of its columns has fewer features than a table would need."""
    basis, first, xp = layout.basis, starts(layout.block_sizes), namespace(weights)
    smooth, tables, in_bases = basis.widths < np.array(basis.sizes) - 1, [], []
    functions = [matrix[0, :, 1:] for matrix in basis.matrices]
    for index in chosen.tolist():
        term = list(layout.terms[index])
        places = first[index] + np.arange(int(layout.block_sizes[index])).reshape(basis.widths[term])
        if smooth[term].any():
            # These are packed as places, counted from one, so that traced weights need one lookup for each batch.
            in_bases.append((encoding.columns[term].tolist(), places + 1))
        else:
            table = expand(take(weights, places), [functions[variable] for variable in term])
            tables.append(TableFactors(encoding.columns[None, term].astype(np.int32), table[None]))
    after_zero = xp.pad(weights, (1, 0))
    batches = pack_bases(in_bases, dict(zip(encoding.columns.tolist(), functions, strict=True)))
    return *tables, *(
        replace(batch, weights=take(after_zero, batch.weights.astype(np.int64))) for batch in batches
    )


def _tables(encoding: Encoding, layout: Layout, chosen: Chosen, weights: Any) -> Iterator[TableFactors]:
    """Terms whose columns have the same bases are transformed together."""
    by_bases = defaultdict(list)
    for index in chosen:
        by_bases[tuple(layout.basis.columns[variable] for variable in layout.terms[index])].append(index)
    xp, first = namespace(weights), starts(layout.block_sizes)
    for bases, indices in by_bases.items():
        matrices = [basis.matrix[0] for basis in bases]
        sizes, shape = zip(*(matrix.shape for matrix in matrices), strict=True)
        places = _weight_places(shape, full=layout.parameterization == "full")[..., None]
        grids = xp.where(places >= 0, take(weights, places.clip(0) + first[indices]), 0) / prod(sizes) ** 0.5
        variables = encoding.columns[[layout.terms[index] for index in indices]].astype(np.int32)
        yield TableFactors(variables, xp.moveaxis(expand(grids, matrices), -1, 0))


@cache
def _weight_places(shape: tuple[int, ...], *, full: bool) -> Int[np.ndarray, " *shape"]:
    """For each of a table's coefficients in its columns' bases, the place of its weight in the block, or -1."""
    places, axes = np.full(shape, -1), tuple(range(len(shape)))
    for part in sub_terms(axes) if full else [axes]:
        cells = places[tuple(slice(1, None) if axis in part else 0 for axis in axes)]
        cells[...] = places.max() + 1 + np.arange(cells.size).reshape(cells.shape)
    return places


def _agreements(
    encoding: Encoding, layout: Layout, chosen: Chosen, weights: Any
) -> Iterator[AgreementFactors]:
    basis, sizes, (term, features, _) = layout.basis, encoding.variables.sizes, layout.monomials
    cells = term * basis.channels + features[:, 0] // basis.width
    by_label = sum_by(
        cells, layout.weight_entries.apply(weights, len(term)), len(layout.terms) * basis.channels
    )
    labels = np.zeros((len(sizes), max(sizes)), np.int32)
    for column, indicators in zip(encoding.columns, basis.columns, strict=True):
        assert isinstance(indicators, Indicators)
        labels[column] = pad(np.array(indicators.labels), max(sizes))
    for order in np.unique(layout.orders[chosen]):
        indices = chosen[layout.orders[chosen] == order]
        variables = encoding.columns[[layout.terms[index] for index in indices]].astype(np.int32)
        yield AgreementFactors(variables, by_label.reshape(-1, basis.channels)[indices], labels)
