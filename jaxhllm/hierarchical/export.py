"""From a layout's params to the factors of a model."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from math import prod

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.arrays import pad, starts
from jaxhllm.factors.basis import helmert
from jaxhllm.factors.layout import Layout
from jaxhllm.factors.tensors import AgreementFactors, Factors, pack_tables
from jaxhllm.factors.terms import sub_terms
from jaxhllm.hierarchical.conditioning import centring
from jaxhllm.hierarchical.design import Design


def to_factors(design: Design, layout: Layout, params: Float[np.ndarray, " params"]) -> tuple[Factors, ...]:
    """A table of main effects for every column, and the weights of every nonzero term."""
    basis = layout.basis
    coefficients = layout.entries.apply(params, basis.features + len(layout.monomials.term))
    mains = coefficients[: basis.features] + centring(layout, design.frequencies).apply(
        coefficients, basis.features
    )
    effects = (
        (mains[:, None] * basis.values)
        .reshape(basis.channels, basis.width, basis.values.shape[1])
        .sum(axis=0)
    )
    tables = [np.zeros(size) for size in design.variables.sizes]
    for column, first, width in zip(design.columns, basis.first, basis.widths, strict=True):
        tables[column] += effects[first : first + width, : len(tables[column])].sum(axis=0)
    main_tables = [((column,), table) for column, table in enumerate(tables)]

    nonzero = np.flatnonzero(layout.block_norms(params))
    if basis.labels is None:
        return pack_tables([*main_tables, *_tables(design, layout, nonzero, params[layout.mains :])])
    return *pack_tables(main_tables), *_agreements(design, layout, nonzero, coefficients[basis.features :])


def _tables(
    design: Design, layout: Layout, chosen: Int[np.ndarray, " terms"], weights: Float[np.ndarray, " weights"]
) -> Iterator[tuple[list[int], np.ndarray]]:
    by_shape = defaultdict(list)
    for index in chosen:
        by_shape[tuple(layout.basis.sizes[variable] for variable in layout.terms[index])].append(index)
    first = starts(layout.block_sizes)
    for shape, indices in by_shape.items():
        cells = _weight_cells(shape, full=layout.parameterization == "full")
        tables = np.zeros((len(indices), prod(shape)))
        tables[:, cells] = weights[first[indices, None] + np.arange(len(cells))] / np.sqrt(prod(shape))
        tables = tables.reshape(-1, *shape)
        for size in shape:
            tables = np.tensordot(tables, helmert(size), axes=(1, 1))
        yield from zip(
            design.columns[[layout.terms[index] for index in indices]].tolist(), tables, strict=True
        )


@cache
def _weight_cells(shape: tuple[int, ...], *, full: bool) -> Int[np.ndarray, " weights"]:
    """Where a block's weights lie among its table's Helmert coefficients."""
    grid, axes = np.arange(prod(shape)).reshape(shape), tuple(range(len(shape)))
    parts = sub_terms(axes) if full else [axes]
    return np.concatenate(
        [grid[tuple(slice(1, None) if axis in part else 0 for axis in axes)].ravel() for part in parts]
    )


def _agreements(
    design: Design,
    layout: Layout,
    chosen: Int[np.ndarray, " terms"],
    coefficients: Float[np.ndarray, " monomials"],
) -> Iterator[AgreementFactors]:
    basis, sizes = layout.basis, design.variables.sizes
    weights = np.zeros((len(layout.terms), basis.channels))
    weights[layout.monomials.term, layout.monomials.features[:, 0] // basis.width] = coefficients
    labels = np.zeros((len(sizes), max(sizes)), np.int32)
    for column, channels in zip(design.columns, basis.labels or (), strict=True):
        labels[column] = pad(np.array(channels), max(sizes))
    for order in np.unique(layout.orders[chosen]):
        indices = chosen[layout.orders[chosen] == order]
        variables = design.columns[[layout.terms[index] for index in indices]].astype(np.int32)
        yield AgreementFactors(variables, weights[indices], labels)
