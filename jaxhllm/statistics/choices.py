"""Both likelihoods as multinomial logit models with an explicit design matrix, for their second derivatives.

The exact likelihood is one choice among all states. The pseudo-likelihood has, for each row and column,
a choice among that column's levels. SciPy is imported where it is used.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from itertools import combinations_with_replacement
from math import prod
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm._util.arrays import chunks
from jaxhllm.factors.components import Component
from jaxhllm.factors.kronecker import along_axes
from jaxhllm.factors.terms import Term
from jaxhllm.model.coding import Coding
from jaxhllm.statistics.design_matrix import Features, by_product_of, features
from jaxhllm.statistics.sample import Sample, all_states, energies, state_numbers

MAX_PARAMETERS = 4096
# Limits on the nonzero entries of the design matrix, and on the products in one information matrix.
_MAX_ENTRIES, _MAX_PRODUCTS = 2**25, 2**36
# A product in a sparse matrix costs about this many in a dense one.
_SPARSE_COST = 100


@dataclass(frozen=True, eq=False)
class Choices:
    """Groups of options. Within a group, the log-probability of an option is linear in the parameters.

    An *option* is one outcome of a multinomial choice, and its *energy* is its log-probability plus a constant.
    """

    parameters: Int[np.ndarray, " used"]
    """The parameters that these options depend on."""
    build_features: Callable[[], Features]
    counts: Float[np.ndarray, "groups options"]
    allowed: Bool[np.ndarray, "groups options"]

    @property
    def features(self) -> Features:
        return self.build_features()

    def energies(self, parameters: Float[np.ndarray, " parameters"]) -> Float[np.ndarray, "groups options"]:
        return (self.features @ parameters[self.parameters]).reshape(self.counts.shape)

    def changes(self, direction: Float[np.ndarray, " parameters"]) -> Float[np.ndarray, "groups options"]:
        """How much a direction adds to each energy, beyond what it adds to an observed option's."""
        energies = self.energies(direction)
        return energies - np.take_along_axis(energies, self.counts.argmax(axis=1)[:, None], axis=1)

    def log_probs(self, energies: Float[np.ndarray, "groups options"]) -> Float[np.ndarray, "groups options"]:
        energies = np.where(self.allowed, energies, -np.inf)
        energies -= energies.max(axis=1, keepdims=True)
        return energies - np.log(np.exp(energies).sum(axis=1, keepdims=True))

    def expected(self, energies: Float[np.ndarray, "groups options"]) -> Float[np.ndarray, "groups options"]:
        return self.counts.sum(axis=1, keepdims=True) * np.exp(self.log_probs(energies))

    def fitted(self, parameters: Float[np.ndarray, " parameters"]) -> Float[np.ndarray, "groups options"]:
        return self.expected(self.energies(parameters))

    def sums(self, weights: Float[np.ndarray, "groups options"]) -> Features:
        """Each group's weighted sum of features."""
        from scipy.sparse import csr_array

        starts = np.arange(0, weights.size + 1, weights.shape[1])
        return csr_array((weights.ravel(), np.arange(weights.size), starts)) @ self.features

    def total(self, weights: Float[np.ndarray, "groups options"]) -> Float[np.ndarray, " used"]:
        """The weighted sum of the features over all groups."""
        return self.features.T @ weights.ravel()

    def scatter(self, weights: Float[np.ndarray, "groups options"]) -> Float[np.ndarray, "used used"]:
        """The weighted sum of squares and products of the features about each group's mean."""
        return gram(self.features, weights.ravel()) - gram(self.sums(weights), 1 / weights.sum(axis=1))

    def only(self, allowed: Bool[np.ndarray, "groups options"]) -> Self:
        """The same choices, with every other option given a probability of zero."""
        return replace(self, allowed=allowed)


@dataclass(frozen=True, eq=False)
class States(Choices):
    """The exact likelihood of full tables, by Kronecker products instead of the design matrix.

    A parameter's feature says that some columns have certain levels, none of them a first level. So it can be
    stored in the grid of states, at the cell that has those levels and the first level of every other column.
    The product of two features is again such a cell, so one pass over the grid gives all second moments.
    """

    matrices: list[Float[np.ndarray, "1 levels levels"]]
    """For each column, from the grid of parameters to the grid of energies."""
    products: Int[np.ndarray, "used used"]
    """The cell of the product of two parameters' features, or -1 where it is zero."""

    def energies(self, parameters: Float[np.ndarray, " parameters"]) -> Float[np.ndarray, "groups options"]:
        grid = np.zeros(self.counts.shape)
        grid[0, self.products.diagonal()] = parameters
        return along_axes(self.matrices, grid)

    def total(self, weights: Float[np.ndarray, "groups options"]) -> Float[np.ndarray, " used"]:
        return self._margins(weights)[self.products.diagonal()]

    def scatter(self, weights: Float[np.ndarray, "groups options"]) -> Float[np.ndarray, "used used"]:
        moments = self._margins(weights)[self.products]
        return moments - np.outer(moments.diagonal(), moments.diagonal() / weights.sum())

    def _margins(self, weights: Float[np.ndarray, "groups options"]) -> Float[np.ndarray, " cells+1"]:
        return np.append(along_axes([matrix.swapaxes(1, 2) for matrix in self.matrices], weights), 0.0)

    @classmethod
    def of(cls, block: Choices, coding: Coding, sizes: Sequence[int]) -> Self:
        levels = np.zeros((len(sizes), coding.count), np.int32)
        for term, numbers in coding.numbers.items():
            levels[list(term), coding.owned[term].start : coding.owned[term].stop] = np.nonzero(numbers >= 0)
        products, clash = np.zeros((coding.count,) * 2, np.int32), np.zeros((coding.count,) * 2, bool)
        for codes, size in zip(levels, sizes, strict=True):
            products = products * size + np.maximum.outer(codes, codes)
            clash |= np.outer(codes > 0, codes > 0) & (codes[:, None] != codes)
        matrices = [np.maximum(np.eye(size), np.arange(size) == 0)[None] for size in sizes]
        return cls(**vars(block), matrices=matrices, products=np.where(clash, -1, products))


@dataclass(frozen=True, eq=False)
class Regression(Choices):
    """One column given the others, where some terms are in a basis, without the design matrix.

    Each feature of a term is a function of the column's level times a predictor from the rest of the row. So the
    work for a row does not multiply by the column's many levels.
    """

    functions: Float[np.ndarray, "levels width"]
    predictors: Float[np.ndarray, "rows predictors"]
    order: Int[np.ndarray, " used"]
    """Where each parameter lies in a list of the main effect's, followed by each function's for every predictor."""

    def energies(self, parameters: Float[np.ndarray, " parameters"]) -> Float[np.ndarray, "groups options"]:
        listed = np.empty(len(self.order))
        listed[self.order] = parameters[self.parameters]
        mains, slopes = np.split(listed, [len(self.functions) - 1])
        slopes = slopes.reshape(self.functions.shape[1], self.predictors.shape[1])
        return np.append(0, mains) + self.predictors @ slopes.T @ self.functions.T

    def sums(self, weights: Float[np.ndarray, "groups options"]) -> Features:
        from scipy.sparse import csr_array

        return csr_array(self._sums(weights, slice(None))[:, self.order])

    def total(self, weights: Float[np.ndarray, "groups options"]) -> Float[np.ndarray, " used"]:
        return np.append(weights[:, 1:].sum(axis=0), (weights @ self.functions).T @ self.predictors)[
            self.order
        ]

    def scatter(self, weights: Float[np.ndarray, "groups options"]) -> Float[np.ndarray, "used used"]:
        functions, predictors = self.functions, self.predictors
        width, count = functions.shape[1], predictors.shape[1]
        squares = np.zeros((width, count, width, count))
        for one, other in combinations_with_replacement(range(width), 2):
            if (product := functions[:, one] * functions[:, other]).any():
                squares[one, :, other] = squares[other, :, one] = (
                    predictors.T * (weights @ product) @ predictors
                )
        mixed = row_products(functions, weights.T @ predictors)[1:]
        moments = np.block(
            [
                [np.diag(weights[:, 1:].sum(axis=0)), mixed],
                [mixed.T, squares.reshape(width * count, width * count)],
            ]
        )
        for rows in chunks(len(weights), 16 * len(moments)):
            means = self._sums(weights, rows) / np.sqrt(weights[rows].sum(axis=1, keepdims=True))
            moments -= means.T @ means
        return moments[np.ix_(self.order, self.order)]

    def _sums(
        self, weights: Float[np.ndarray, "groups options"], rows: slice
    ) -> Float[np.ndarray, "rows used"]:
        return np.hstack(
            [weights[rows, 1:], row_products(weights[rows] @ self.functions, self.predictors[rows])]
        )

    @classmethod
    def of(cls, block: Choices, sample: Sample, coding: Coding, column: int, terms: list[Term]) -> Self:
        functions = coding.bases.get(column, np.eye(sample.variables.sizes[column])[:, 1:])
        predictors, numbers = (
            [np.zeros((len(sample.counts), 0))],
            [np.zeros((functions.shape[1], 0), np.int32)],
        )
        for term in (term for term in terms if len(term) > 1 and coding.owned[term]):
            matrices = dict(zip(term, coding.matrices(term), strict=True))
            others = (matrices[other][sample.codes[other], 1:] for other in term if other != column)
            predictors.append(reduce(row_products, others))
            inner = np.moveaxis(coding.numbers[term][(slice(1, None),) * len(term)], term.index(column), 0)
            numbers.append(inner.reshape(len(inner), -1))
        listed = np.append(coding.owned[column,], np.hstack(numbers))
        return cls(
            **vars(block), functions=functions, predictors=np.hstack(predictors), order=np.argsort(listed)
        )


def row_products(
    left: Float[np.ndarray, "rows a"], right: Float[np.ndarray, "rows b"]
) -> Float[np.ndarray, "rows a*b"]:
    """Each row's Kronecker product."""
    return (left[:, :, None] * right[:, None]).reshape(len(left), -1)


def choices(sample: Sample, coding: Coding) -> list[Choices]:
    """The likelihood of complete rows. Incomplete ones are left out."""
    sizes, rows = sample.variables.sizes, np.arange(len(sample.counts))
    if sample.loss == "exact":
        states, complete = all_states(sizes), sample.codes.min(axis=0) >= 0
        counts = np.bincount(
            state_numbers(sample.codes, sizes)[complete], sample.counts[complete], prod(sizes)
        )
        block = _among(sample, coding, list(coding.numbers), list(states[:, None]), counts[None])
        return [block if coding.ising or coding.bases else States.of(block, coding, sizes)]
    blocks = []
    for column, terms in _terms_by_column(sizes, coding).items():
        counts = np.zeros((len(rows), sizes[column]))
        counts[rows, sample.codes[column]] = sample.counts
        block = _among(sample, coding, terms, _with_each_level(sample, column), counts)
        blocks.append(Regression.of(block, sample, coding, column, terms) if coding.bases else block)
    return blocks


def fitted_counts(
    sample: Sample, blocks: Sequence[Choices], tables: Mapping[Term, Component]
) -> list[np.ndarray]:
    """The counts that a model with these tables of log-potentials expects for each block of `choices`."""
    sizes = sample.variables.sizes
    if sample.loss == "exact":
        return [blocks[0].expected(energies(tables.items(), all_states(sizes))[None])]
    varying = (column for column, size in enumerate(sizes) if size > 1)
    return [
        block.expected(
            energies((item for item in tables.items() if column in item[0]), _with_each_level(sample, column))
        )
        for block, column in zip(blocks, varying, strict=True)
    ]


def affordable(sample: Sample, coding: Coding) -> bool:
    """Whether the information matrix is small enough to be formed and factorised at every step."""
    sizes, loss = sample.variables.sizes, sample.loss
    if coding.count > MAX_PARAMETERS or (loss == "exact" and prod(sizes) * len(sizes) > _MAX_ENTRIES):
        return False
    if coding.bases and loss != "exact":
        used = np.array(
            [
                sum(len(coding.owned[term]) for term in terms)
                for terms in _terms_by_column(sizes, coding).values()
            ],
            float,
        )
        return len(sample.counts) * max(used.sum() / _MAX_ENTRIES, used @ used / _MAX_PRODUCTS) <= 1
    by_kronecker = loss == "exact" and not (coding.ising or coding.bases) and sample.complete
    return by_kronecker or features_fit(sizes, len(sample.counts), coding, loss)


def features_fit(sizes: Sequence[int], rows: int, coding: Coding, loss: str) -> bool:
    """Whether the design matrix is small enough to be built and multiplied by itself."""
    blocks = (
        [(prod(sizes), list(coding.numbers))]
        if loss == "exact"
        else [(rows * sizes[column], terms) for column, terms in _terms_by_column(sizes, coding).items()]
    )
    entries = products = 0.0
    for options, terms in blocks:
        nonzero = sum(
            np.mean(numbers >= 0) * len(numbers)
            for numbers in (by_product_of(coding, term) for term in terms)
        )
        entries += options * (1 + nonzero)
        products += options * min(sum(len(coding.owned[t]) for t in terms) ** 2, _SPARSE_COST * nonzero**2)
    return bool(entries <= _MAX_ENTRIES and products <= _MAX_PRODUCTS)


def log_likelihood(blocks: Sequence[Choices], parameters: Float[np.ndarray, " parameters"]) -> float:
    return sum(
        float(block.counts[block.counts > 0] @ block.log_probs(block.energies(parameters))[block.counts > 0])
        for block in blocks
    )


def information(
    blocks: Sequence[Choices], weights: Sequence[np.ndarray], count: int
) -> Float[np.ndarray, "parameters parameters"]:
    """The weighted scatter of features within groups. With fitted counts, this is Fisher's information."""
    matrix = np.zeros((count, count))
    for block, block_weights in zip(blocks, weights, strict=True):
        matrix[np.ix_(block.parameters, block.parameters)] += block.scatter(block_weights.astype(float))
    return matrix


def gram(features: Features, weights: Float[np.ndarray, " rows"]) -> Float[np.ndarray, "used used"]:
    """`features.T @ diag(weights) @ features`, by whichever of sparse and dense products is quicker."""
    if not weights.all():
        features, weights = features[weights > 0], weights[weights > 0]
    if isinstance(features, np.ndarray):
        return features.T @ (features * weights[:, None])
    rows, width = features.shape
    if _SPARSE_COST * features.nnz**2 < (rows * width) ** 2:
        return (features.T @ features.multiply(weights[:, None]).tocsr()).toarray()
    matrix = np.zeros((width, width))
    for chunk in chunks(rows, width):
        dense = features[chunk].toarray()
        dense *= np.sqrt(weights[chunk, None])
        matrix += dense.T @ dense
    return matrix


def determined(
    blocks: Sequence[Choices], count: int
) -> tuple[Int[np.ndarray, " rank"], Float[np.ndarray, "parameters directions"]]:
    """As many parameters as the allowed options determine, and the directions that change no probability."""
    return split_rank(information(blocks, [block.allowed for block in blocks], count))


def split_rank(
    scatter: Float[np.ndarray, "parameters parameters"],
) -> tuple[Int[np.ndarray, " rank"], Float[np.ndarray, "parameters directions"]]:
    """Independent columns of a scatter matrix with unit weights, and a basis of its null space."""
    from scipy.linalg import lapack, solve_triangular

    tolerance = 1e-8 + 1e-11 * scatter.diagonal().max(initial=0)
    if scatter.diagonal().max(initial=0) <= tolerance:
        return np.zeros(0, np.int64), np.eye(len(scatter))
    upper, pivots, rank, _ = lapack.dpstrf(scatter, tol=tolerance)  # pyright: ignore[reportAttributeAccessIssue]
    free, rest = pivots[:rank] - 1, pivots[rank:] - 1
    null = np.zeros((len(scatter), len(rest)))
    null[free] = -solve_triangular(upper[:rank, :rank], upper[:rank, rank:])
    null[rest, np.arange(len(rest))] = 1
    return np.sort(free), null


def _terms_by_column(sizes: Sequence[int], coding: Coding) -> dict[int, list[Term]]:
    """For each column that varies, its main effect and its terms."""
    terms = {column: [] for column, size in enumerate(sizes) if size > 1}
    for term in coding.numbers:
        for column in terms.keys() & term:
            terms[column].append(term)
    return terms


def _with_each_level(sample: Sample, column: int) -> list[np.ndarray]:
    """Codes that broadcast to rows by levels: each row, with this column set to each of its levels."""
    codes = list(sample.codes[:, :, None])
    codes[column] = np.arange(sample.variables.sizes[column])[None]
    return codes


def _among(
    sample: Sample, coding: Coding, terms: list[Term], codes: list[np.ndarray], counts: np.ndarray
) -> Choices:
    used = np.array([number for term in terms for number in coding.owned[term]], np.int64)
    allowed = np.broadcast_to(sample.possible(codes), counts.shape)
    return Choices(used, cache(partial(features, coding, terms, codes, counts.shape)), counts, allowed)
