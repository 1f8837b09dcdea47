"""Padded factor tensors: batches of terms of one order, each with its table of log-potentials."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from math import prod

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import PRECISION, AnyArray, dot, namespace, take

# Factors that are not kept as tables are written as one only up to this size.
_MOST_TALLY_CELLS, _MOST_CELLS = 2**24, 2**26


class TableFactors(eqx.Module):
    """One table per factor. An axis may be longer than its variable has levels; the rest is ignored.

    Args:
        variables: The variables of each factor.
        tables: Its log-potentials, with an axis for each of them.

    >>> agree = TableFactors(np.array([[0, 1]]), np.eye(2)[None])
    >>> agree.log_potentials(np.array([[[0, 0], [0, 1]]])).tolist()
    [[1.0, 0.0]]
    """

    variables: Int[AnyArray, "factors order"]
    tables: Float[AnyArray, "factors ..."]

    def log_potentials(self, codes: Int[AnyArray, "factors order rows"]) -> Float[Array, "factors rows"]:
        """Each factor's value where its variables take these levels."""
        count, *shape = self.tables.shape
        cells = jnp.arange(count, dtype=jnp.int32)[:, None]
        for axis, length in enumerate(shape):
            cells = cells * length + jnp.minimum(codes[:, axis], length - 1)
        return jnp.asarray(self.tables).reshape(-1).at[cells].get(mode="clip")

    def dense(self) -> TableFactors:
        """The same factors as tables, which these are already."""
        return self

    def table(self, index: int, sizes: Sequence[int]) -> Float[AnyArray, " *levels"]:
        """One factor's table without its padding, given the sizes of its variables."""
        return self.tables[index][tuple(map(slice, sizes))]


class AgreementFactors(eqx.Module):
    """Ising tables: a factor takes a label's weight where all its variables have that label, else zero.

    Args:
        variables: The variables of each factor.
        weights: Its weight for each label.
        labels: The label of each level of every variable of the model.

    >>> AgreementFactors(np.array([[0, 1]]), np.array([[2, 3]]), np.array([[0, 1], [0, 1]])).table(0, (2, 2)).tolist()
    [[2, 0], [0, 3]]
    """

    variables: Int[AnyArray, "factors order"]
    weights: Float[AnyArray, "factors labels"]
    labels: Int[AnyArray, "variables levels"]

    def log_potentials(self, codes: Int[AnyArray, "factors order rows"]) -> Float[Array, "factors rows"]:
        """Each factor's value where its variables take these levels."""
        labels = jnp.asarray(self.labels).at[self.variables[:, :, None], codes].get(mode="clip")
        agree = jnp.all(labels == labels[:, :1], axis=1)
        return jnp.where(agree, jnp.take_along_axis(self.weights, labels[:, 0], axis=1, mode="clip"), 0.0)

    def dense(self) -> TableFactors:
        """The same factors as tables. NumPy arrays give NumPy tables."""
        count, order = self.variables.shape
        labels = self.labels[self.variables]
        tables = self.weights[np.arange(count)[:, None], labels[:, 0]]
        first = labels[:, 0]
        for axis in range(1, order):
            first = first[..., None]
            tables = tables[..., None] * (first == labels[:, axis].reshape(count, *[1] * axis, -1))
        return TableFactors(self.variables, tables)

    def table(self, index: int, sizes: Sequence[int]) -> Float[AnyArray, " *levels"]:
        one = slice(index, index + 1)
        return AgreementFactors(self.variables[one], self.weights[one], self.labels).dense().table(0, sizes)


class BasisFactors(eqx.Module):
    """A factor is a small tensor of weights, with each axis multiplied by the basis of its variable.

    Make them with `pack_bases`. All batches of one model have the same `bases` and `bounds`.

    Args:
        variables: The variables of each factor.
        weights: Its weight for each product of one basis function of each variable, padded with zeros.
        bases: The basis functions of every variable of the model, one after another, at each level.
        bounds: Where each variable's functions begin, and where the last one's end.

    >>> line = np.array([[-1.0], [0.0], [1.0]])
    >>> (linear,) = pack_bases([((0, 1), np.array([[2.0]]))], [line, line])
    >>> linear.table(0, (3, 3))[2].tolist()
    [-2.0, 0.0, 2.0]
    """

    variables: Int[AnyArray, "factors order"]
    weights: Float[AnyArray, "factors ..."]
    bases: Float[AnyArray, "functions levels"]
    bounds: Int[AnyArray, " variables+1"]

    def log_potentials(self, codes: Int[AnyArray, "factors order rows"]) -> Float[Array, "factors rows"]:
        """Each factor's value where its variables take these levels."""
        values = jnp.asarray(self.weights)[..., None]
        for axis in reversed(range(self.variables.shape[1])):
            at_codes = jnp.take_along_axis(self._matrices(axis), codes[:, axis, None], axis=2, mode="clip")
            values = jnp.einsum("f...wr,fwr->f...r", values, at_codes, precision=PRECISION)
        return values

    def dense(self) -> TableFactors:
        """The same factors as tables."""
        tables = self.weights
        for axis in range(self.variables.shape[1]):
            tables = jnp.einsum("fw...,fwl->f...l", tables, self._matrices(axis), precision=PRECISION)
        return TableFactors(self.variables, tables)

    def table(self, index: int, sizes: Sequence[int]) -> Float[AnyArray, " *levels"]:
        matrices = map(self.matrix, self.variables[index].tolist(), sizes, strict=True)
        return expand(self.own_weights(index), list(matrices))

    def matrix(self, variable: int, size: int) -> Float[AnyArray, "levels width"]:
        """One variable's basis."""
        return self.bases[self.bounds[variable] : self.bounds[variable + 1], :size].T

    def own_weights(self, index: int) -> Float[AnyArray, " *widths"]:
        """One factor's weights, with no axis longer than its variable's basis."""
        return self.weights[index][tuple(map(slice, np.diff(self.bounds)[self.variables[index]]))]

    def _matrices(self, axis: int) -> Float[AnyArray, "factors width levels"]:
        variables = self.variables[:, axis, None]
        functions = take(self.bounds, variables) + np.arange(self.weights.shape[1 + axis])[None]
        own = functions < take(self.bounds, variables + 1)
        return (take(self.bases, functions) * own[..., None]).astype(self.weights.dtype)


class ImpossibleCells(eqx.Module):
    """Each factor is minus infinity where its variables take its levels, and zero elsewhere."""

    variables: Int[AnyArray, "factors order"]
    levels: Int[AnyArray, "factors order"]

    def log_potentials(self, codes: Int[AnyArray, "factors order rows"]) -> Float[Array, "factors rows"]:
        """Each factor's value where its variables take these levels."""
        return jnp.where(jnp.all(codes == self.levels[:, :, None], axis=1), -jnp.inf, 0.0)

    def table(self, index: int, sizes: Sequence[int]) -> Float[np.ndarray, " *levels"]:
        table = np.zeros(sizes)
        table[tuple(self.levels[index])] = -np.inf
        return table


class TallyFactors(eqx.Module):
    """Each factor takes its weight for the number of its variables that are at its levels.

    >>> either = TallyFactors(np.array([[0, 1]]), np.array([[1, 1]]), np.array([[0.0, 2.0, 3.0]]))
    >>> either.table(0, (2, 2)).tolist()
    [[0.0, 2.0], [2.0, 3.0]]
    """

    variables: Int[AnyArray, "factors order"]
    levels: Int[AnyArray, "factors order"]
    weights: Float[AnyArray, "factors order+1"]

    def log_potentials(self, codes: Int[AnyArray, "factors order rows"]) -> Float[Array, "factors rows"]:
        """Each factor's value where its variables take these levels."""
        tallies = (codes == self.levels[:, :, None]).sum(axis=1)
        return namespace(self.weights, codes).take_along_axis(self.weights, tallies, axis=1)

    def table(self, index: int, sizes: Sequence[int]) -> Float[AnyArray, " *levels"]:
        if prod(sizes) > _MOST_TALLY_CELLS:
            raise ValueError(
                f"The tally of {len(sizes)} columns is too large to write as a table, which this needs. "
                "Fit without tally=."
            )
        on = (
            np.arange(size) == level
            for size, level in zip(sizes, np.asarray(self.levels)[index], strict=True)
        )
        return self.weights[index][reduce(np.add.outer, on, np.zeros((), np.int16))]


Potentials = TableFactors | AgreementFactors | BasisFactors
Factors = Potentials | TallyFactors | ImpossibleCells


def potentials(factors: Iterable[Factors]) -> list[Potentials]:
    """The main effects and the terms."""
    return [batch for batch in factors if isinstance(batch, Potentials)]


def tallies(factors: Iterable[Factors]) -> list[TallyFactors]:
    return [batch for batch in factors if isinstance(batch, TallyFactors)]


def constraints(factors: Iterable[Factors]) -> list[ImpossibleCells]:
    return [batch for batch in factors if isinstance(batch, ImpossibleCells)]


def pack_tables(tables: Iterable[tuple[Sequence[int], np.ndarray]]) -> tuple[TableFactors, ...]:
    """Batch `(variables, table)` pairs. Tables share a batch only if their axes have similar lengths.

    Args:
        tables: Pairs of some variables and their table of log-potentials.

    Returns:
        The batches, lowest order first. A table's axes may be reordered, together with its variables.

    >>> (pairs,) = pack_tables([((0, 1), np.ones((2, 3))), ((1, 2), np.ones((3, 2)))])
    >>> pairs.variables.tolist(), pairs.tables.shape
    ([[1, 0], [1, 2]], (2, 3, 2))
    """
    batches = defaultdict(list)
    for variables, table in tables:
        axes = sorted(range(table.ndim), key=lambda axis: -table.shape[axis])
        size_class = tuple(max(table.shape[axis] - 1, 1).bit_length() for axis in axes)
        batches[size_class].append(([variables[axis] for axis in axes], table.transpose(axes)))
    return tuple(_stack(batches[key]) for key in sorted(batches, key=lambda key: (len(key), key)))


def unpack_tables(
    factors: Sequence[Factors], sizes: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Each factor's variables in ascending order, and its table without padding."""
    for batch in jax.device_get(list(factors)):
        for index, variables in enumerate(batch.variables.tolist()):
            table = batch.table(index, [sizes[variable] for variable in variables])
            yield tuple(sorted(variables)), table.transpose(np.argsort(variables))


def pack_bases(
    terms: Iterable[tuple[Sequence[int], np.ndarray]], bases: Sequence[np.ndarray] | Mapping[int, np.ndarray]
) -> tuple[BasisFactors, ...]:
    """Batch `(variables, weights)` pairs. One call must make all of a model's.

    Args:
        terms: Pairs of some variables and their weights. An axis of length `w` weighs the first `w` columns
            of its variable's basis.
        bases: By variable, a matrix with a row for each level. Only those that the terms have are read.

    Returns:
        The batches, lowest order first.

    >>> (pairs,) = pack_bases([((0, 1), np.ones((1, 2)))], [np.ones((64, 4)), np.ones((32, 4))])
    >>> pairs.weights.shape, pairs.bases.shape
    ((1, 2, 1), (3, 64))
    """
    terms, widths = list(terms), defaultdict(int)
    for variables, weights in terms:
        for variable, width in zip(map(int, variables), weights.shape, strict=True):
            widths[variable] = max(widths[variable], width)
    if not terms:
        return ()
    counts = [widths.get(variable, 0) for variable in range(max(widths) + 1)]
    bounds = np.cumsum([0, *counts], dtype=np.int32)
    functions = np.zeros((bounds[-1], max(len(bases[variable]) for variable in widths)))
    for variable, width in widths.items():
        matrix = bases[variable]
        functions[bounds[variable] : bounds[variable + 1], : len(matrix)] = matrix[:, :width].T
    return tuple(
        BasisFactors(batch.variables, batch.tables, functions, bounds) for batch in pack_tables(terms)
    )


def unpack_bases(
    factors: Sequence[Factors], sizes: Sequence[int]
) -> tuple[list[tuple[tuple[int, ...], AnyArray]], list[Float[np.ndarray, "levels width"]]]:
    """The inverse of `pack_bases`, with each factor's variables in ascending order. Other factors are left out."""
    batches = [batch for batch in factors if isinstance(batch, BasisFactors)]
    matrices, terms = [np.zeros((size, 0)) for size in sizes], []
    for batch in batches:
        if not np.array_equal(batch.bases, batches[0].bases):
            raise ValueError("These factors have different bases. Make them all in one call of pack_bases.")
        for index, variables in enumerate(batch.variables.tolist()):
            weights = batch.own_weights(index).transpose(np.argsort(variables).tolist())
            terms.append((tuple(sorted(variables)), weights))
    for batch in batches[:1]:
        for variable in range(len(batch.bounds) - 1):
            if batch.bounds[variable] < batch.bounds[variable + 1]:
                matrices[variable] = np.asarray(batch.matrix(variable, sizes[variable]))
    return terms, matrices


def expand(weights: Float[AnyArray, " ..."], matrices: Sequence[Float[AnyArray, "levels width"]]) -> AnyArray:
    """The table of some weights: each of their first axes is multiplied by its matrix. Later axes stay."""
    xp, shape = namespace(weights, *matrices), [len(matrix) for matrix in matrices]
    if prod(shape) > _MOST_CELLS:
        raise ValueError(
            f"A term of {len(shape)} columns has {prod(shape):,} cells, too many to write as a table, which "
            "this needs. Fit with a lower max_order."
        )
    multiply, table = np.matmul if xp is np else dot, weights
    for axis, matrix in enumerate(matrices):
        width = weights.shape[axis]
        stacked = table.reshape(prod(shape[:axis]), width, -1)
        table = multiply(matrix[None, :, :width].astype(weights.dtype), stacked)
    return table.reshape(*shape, *weights.shape[len(shape) :])


def _stack(batch: list[tuple[list[int], np.ndarray]]) -> TableFactors:
    tables = np.zeros((len(batch), *map(max, zip(*(table.shape for _, table in batch), strict=True))))
    for index, (_, table) in enumerate(batch):
        tables[(index, *map(slice, table.shape))] = table
    return TableFactors(np.array([variables for variables, _ in batch], np.int32), tables)
