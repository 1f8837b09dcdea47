"""The features of a `Coding`'s parameters at some states, as a sparse matrix."""

from functools import reduce
from math import prod
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import chunks
from jaxhllm.factors.terms import Term
from jaxhllm.model.coding import Coding

# A sparse array of SciPy, with a row for each option and a column for each parameter.
Features = Any


def features(coding: Coding, terms: list[Term], codes: list[np.ndarray], shape: tuple[int, ...]) -> Features:
    """The design matrix of these terms. Each column's `codes` broadcast to `shape`: groups by options."""
    from scipy.sparse import csr_array

    used = [number for term in terms for number in coding.owned[term]]
    places = np.full(coding.count + 1, -1, np.int32)
    places[used] = np.arange(len(used))
    by_product = [places[by_product_of(coding, term)] for term in terms]
    columns, values, lengths = [], [], []
    # Chunks run along the first axis that can be long, so options stay in order.
    axis = int(shape[0] == 1)
    for chunk in chunks(shape[axis], sum(map(len, by_product)) * shape[1 - axis]):
        index = (slice(None),) * axis + (chunk,)
        part = [column[index] if column.shape[axis] > 1 else column for column in codes]
        numbers, products = _entries(coding, terms, by_product, part, np.broadcast_to(0, shape)[index].shape)
        columns.append(numbers[numbers >= 0])
        values.append(np.ones(len(columns[-1])) if products is None else products[numbers >= 0])
        lengths.append(np.count_nonzero(numbers >= 0, axis=1))
    starts = np.concatenate([[0], *lengths]).cumsum().astype(np.int32)
    return csr_array((np.concatenate(values), np.concatenate(columns), starts), (prod(shape), len(used)))


def by_product_of(coding: Coding, term: Term) -> Int[np.ndarray, "products ..."]:
    """A term's numbers for each product of its basis functions, as a table of the columns without a basis."""
    axes = [axis for axis, column in enumerate(term) if coding.in_basis(term) and column in coding.bases]
    numbers = np.moveaxis(coding.numbers[term], axes, range(len(axes)))[(slice(1, None),) * len(axes)]
    return numbers.reshape(-1, *numbers.shape[len(axes) :])


def _entries(
    coding: Coding,
    terms: list[Term],
    by_product: list[np.ndarray],
    codes: list[np.ndarray],
    shape: tuple[int, ...],
) -> tuple[Int[np.ndarray, "options entries"], Float[np.ndarray, "options entries"] | None]:
    """The parameters that each option may have, or -1, and their features unless those are all one."""
    numbers = np.empty((sum(map(len, by_product)), *shape), np.int32)
    values, first = np.ones(numbers.shape) if coding.bases else None, 0
    for term, table in zip(terms, by_product, strict=True):
        rows, first = slice(first, first + len(table)), first + len(table)
        smooth = [column for column in term if coding.in_basis(term) and column in coding.bases]
        others = tuple(codes[column] for column in term if column not in smooth)
        numbers[rows] = table[:, *others] if others else table[:, None, None]
        if values is not None and smooth:
            functions = (coding.bases[column].T[:, codes[column]] for column in smooth)
            values[rows] = reduce(lambda left, right: np.concatenate(left[:, None] * right), functions)
    return (
        np.ascontiguousarray(numbers.reshape(len(numbers), -1).T),
        None if values is None else values.reshape(len(values), -1).T,
    )
