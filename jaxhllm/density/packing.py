"""From a model's factors to the dense energy, and back."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import AnyArray, pad, ragged, starts
from jaxhllm.density.energy import Group, PerLevel, Structure, Weights
from jaxhllm.factors.components import components
from jaxhllm.factors.encoding import Encoding
from jaxhllm.factors.tensors import Factors, TallyFactors, expand, pack_bases, pack_tables, tallies
from jaxhllm.factors.terms import Term, in_order
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.tally import TallyBasis
from jaxhllm.losses.base import NodewiseLoss

_TILE = 16
# The log-potential of a level that is only padding.
_NEVER = -1e4


@dataclass(frozen=True, eq=False)
class Packing:
    """Where the weights of some terms lie. Columns are numbered as in the design's encoding."""

    design: Design
    terms: Sequence[Term]

    @classmethod
    def of(cls, design: Design, *models: Sequence[Factors]) -> tuple[Packing, list[Weights]]:
        """For the terms of some models in the design's basis. Each model's weights come with no hidden column."""
        parts = [_in_basis(design.encoding, factors) for factors in models]
        packing = cls(design, in_order({term for _, blocks in parts for term in blocks}))
        return packing, [
            packing._weights(*own, tallies(factors)) for own, factors in zip(parts, models, strict=True)
        ]

    @cached_property
    def structure(self) -> Structure:
        return Structure(tuple(map(self._group, self._members)), self._monomials, self._tally_basis)

    @cached_property
    def owners(self) -> Int[np.ndarray, " features"]:
        """The column of each feature, or -1 where it is padding."""
        owners = np.full(self._padded_widths.sum(), -1)
        for column, features in enumerate(self._features):
            owners[features] = column
        return owners

    @cached_property
    def term_of_higher(self) -> Int[np.ndarray, " higher"]:
        """For each weight above the pairs, its term's number among those terms."""
        return ragged(self.design.encoding.degrees_of_freedom(self._higher_terms))[0]

    @cached_property
    def thresholds(self) -> tuple[float, Float[np.ndarray, " higher"]]:
        """What lam is multiplied by for a pair, and for the term of each higher weight, under the likelihood.

        A pseudo-likelihood counts a term once for each of its columns.
        """
        design, terms = self.design, self.design.encoding.term_array(self._higher_terms)
        repeats = (2, terms.orders) if isinstance(design.loss, NodewiseLoss) else (1, 1)
        return 1 / repeats[0], (design.term_weights(terms) / repeats[1])[self.term_of_higher]

    @property
    def tally_prior(self) -> Float[np.ndarray, "params params"]:
        """The Hessian of the prior on the tally's params."""
        tally = self._tally_coordinates
        return (
            np.zeros((0, 0))
            if tally is None
            else np.diag(2 * tally.ridge / (tally.curvatures + 2 * tally.ridge))
        )

    @cached_property
    def independent(self) -> Weights:
        """Those of independent columns."""
        shares = zip(self.design.data.frequencies, self.design.encoding.basis.sizes, strict=True)
        return self._weights(
            {column: np.log(row[:size]) for column, (row, size) in enumerate(shares)}, {}, []
        )

    @property
    def spans(self) -> Float[np.ndarray, " features"]:
        """How far each feature's values lie apart at most."""
        return np.concatenate([np.ptp(group.bases, axis=1).ravel() for group in self.structure.groups])

    def by_group(self, table: Float[np.ndarray, "columns levels"]) -> PerLevel:
        sizes = self.design.encoding.basis.sizes
        return tuple(table[members, : sizes[members[0]]] for members in self._members)

    def features_at(self, rows: Int[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows features"]:
        bases = (basis for group in self.structure.groups for basis in group.bases)
        return np.hstack([basis[codes] for basis, codes in zip(bases, rows.T, strict=True)])

    def factors(self, weights: Weights) -> tuple[Factors, ...]:
        """The factors of the terms that are not zero. The hidden columns follow the table's own."""
        encoding, basis = self.design.encoding, self.design.encoding.basis
        columns = [
            *encoding.columns.tolist(),
            *range(len(encoding.variables), len(encoding.variables) + len(weights.biases)),
        ]
        functions = [matrix[0, :, 1:] for matrix in basis.matrices] + [np.array([[0.0], [1.0]])] * len(
            weights.biases
        )
        mains = [row for table in weights.mains for row in table] + [[0.0, bias] for bias in weights.biases]
        tables = [
            ([column], np.zeros(1)) for column, size in enumerate(encoding.variables.sizes) if size == 1
        ]
        tables += [
            ([column], np.array(row[: len(matrix)], float))
            for column, row, matrix in zip(columns, mains, functions, strict=True)
        ]
        in_bases = []
        for term, block in self._blocks(weights):
            scope, matrices = (
                [columns[variable] for variable in term],
                [functions[variable] for variable in term],
            )
            if any(matrix.shape[1] < len(matrix) - 1 for matrix in matrices):
                in_bases.append((scope, np.asarray(block, float)))
            else:
                tables.append((scope, np.asarray(expand(block.astype(float), matrices))))
        bases = pack_bases(in_bases, dict(zip(columns, functions, strict=True)))
        return *pack_tables(tables), *bases, *self._tally(weights)

    def _blocks(self, weights: Weights) -> Iterator[tuple[Term, AnyArray]]:
        first, widths = 0, self.design.encoding.basis.widths
        for term in self.terms:
            if len(term) == 2:
                block = weights.pairs[*(self._features[column] for column in term)]
            else:
                block = weights.higher[first : first + widths[list(term)].prod()].reshape(widths[list(term)])
                first += block.size
            if block.any():
                yield term, block
        for index, links in enumerate(weights.links):
            for column in np.unique(self.owners[links != 0]).tolist():
                yield (column, len(widths) + index), links[self._features[column], None]

    def _tally(self, weights: Weights) -> Iterator[TallyFactors]:
        if (levels := self.design.encoding.basis.tally) is not None:
            counted = np.array(levels) >= 0
            yield TallyFactors(
                self.design.encoding.columns[None, counted].astype(np.int32),
                np.array(levels, np.int32)[None, counted],
                (self._tally_basis @ weights.tally.astype(float))[None],
            )

    def _weights(
        self, mains: dict[int, np.ndarray], blocks: dict[Term, np.ndarray], counted: list[TallyFactors]
    ) -> Weights:
        features = len(self.owners)
        pairs = np.zeros((features, features))
        for term, block in blocks.items():
            if len(term) == 2:
                pairs[*(self._features[column] for column in term)] = block
        sizes = self.design.encoding.degrees_of_freedom(self._higher_terms)
        parts = zip(self._higher_terms, sizes, strict=True)
        higher = np.concatenate(
            [np.zeros(0), *(blocks.get(term, np.zeros(size)).ravel() for term, size in parts)]
        )
        tally, slope = np.zeros(self._tally_basis.shape[1]), 0.0
        for batch in counted:
            # The basis leaves a constant increment to the main effects.
            matrix = np.column_stack(
                [np.diff(self._tally_basis, axis=0), np.ones(len(self._tally_basis) - 1)]
            )
            *tally, slope = np.linalg.lstsq(matrix, np.diff(np.asarray(batch.weights)[0]))[0]
        tables = []
        for members, group in zip(self._members, self.structure.groups, strict=True):
            levels = group.log_shares.shape[1]
            table = np.array([pad(mains[column], levels, _NEVER) for column in members])
            tables.append(table + slope * (np.arange(levels) == group.tallied[:, None]))
        return Weights(
            tuple(tables), pairs + pairs.T, higher, np.array(tally), np.zeros((0, features)), np.zeros(0)
        )

    @cached_property
    def _higher_terms(self) -> list[Term]:
        return [term for term in self.terms if len(term) > 2]

    @cached_property
    def _members(self) -> list[list[int]]:
        """The columns of each group. The encoding has sorted them by their numbers of levels."""
        sizes = self.design.encoding.basis.sizes
        return [list(run) for _, run in groupby(range(len(sizes)), lambda c: (sizes[c] - 1).bit_length())]

    @cached_property
    def _padded_widths(self) -> Int[np.ndarray, " columns"]:
        widths = self.design.encoding.basis.widths
        return np.concatenate([np.full(len(members), widths[members].max()) for members in self._members])

    @cached_property
    def _features(self) -> list[slice]:
        firsts, widths = starts(self._padded_widths).tolist(), self.design.encoding.basis.widths.tolist()
        return [slice(first, first + width) for first, width in zip(firsts, widths, strict=True)]

    @cached_property
    def _monomials(self) -> Int[np.ndarray, "order higher"]:
        order, one = max([3, *map(len, self.terms)]), len(self.owners)
        monomials = [
            (*features, *[one] * (order - len(term)))
            for term in self._higher_terms
            for features in product(*(range(one)[self._features[column]] for column in term))
        ]
        return np.array(monomials, np.int32).reshape(-1, order).T

    @cached_property
    def _entries(self) -> list[dict[tuple[int, ...], dict[int, int]]]:
        """For each column and each product of other columns' features, the weight of each of its own features."""
        entries: list = [defaultdict(dict) for _ in self._features]
        for place, monomial in enumerate(self._monomials.T.tolist()):
            for axis, feature in enumerate(monomial):
                if feature < len(self.owners):
                    column = self.owners[feature]
                    others = (*monomial[:axis], *monomial[axis + 1 :])
                    entries[column][others][feature - self._features[column].start] = place
        return entries

    def _group(self, members: list[int]) -> Group:
        basis, (order, higher) = self.design.encoding.basis, self._monomials.shape
        levels, width = basis.sizes[members[0]], self._padded_widths[members[0]]
        bases, log_shares = np.zeros((len(members), levels, width)), np.full((len(members), levels), _NEVER)
        first_tiles = np.cumsum([0, *(-(-len(self._entries[column]) // _TILE) for column in members)])
        others = np.zeros((first_tiles[-1] * _TILE, order - 1), np.int32)
        places = np.full((len(others), width), higher, np.int32)
        for member, column in enumerate(members):
            size = basis.sizes[column]
            bases[member, :size, : basis.widths[column]] = basis.matrices[column][0, :, 1:]
            log_shares[member, :size] = np.log(self.design.data.frequencies[column, :size])
            for entry, (factors, own) in enumerate(
                self._entries[column].items(), int(first_tiles[member]) * _TILE
            ):
                others[entry], places[entry, list(own)] = factors, list(own.values())
        tallied = np.array([basis.tally[column] if basis.tally else -1 for column in members], np.int32)
        tiled = (part.reshape(-1, _TILE, part.shape[1]).transpose(0, 2, 1) for part in (others, places))
        return Group(bases, log_shares, tallied, first_tiles.astype(np.int32), *tiled)

    @cached_property
    def _rows_by_tally(self) -> Float[np.ndarray, " tallied+1"]:
        basis, rows = self.design.encoding.basis, self.design.data.rows
        return np.bincount(basis.on(np.asarray(rows.codes)).sum(axis=0), rows.counts, basis.tallied + 1)

    @cached_property
    def _tally_coordinates(self) -> TallyBasis | None:
        return self.design.tally and TallyBasis.of(self._rows_by_tally, nodewise=False)

    @cached_property
    def _tally_basis(self) -> Float[np.ndarray, "tallied+1 params"]:
        """Potentials that are uncorrelated in the training rows, and have a variance of up to one there."""
        if (tally := self._tally_coordinates) is None:
            return np.zeros((1, 0))
        potentials = np.pad(np.cumsum(tally.increments, axis=0), [(1, 0), (0, 0)])
        potentials -= np.average(potentials, axis=0, weights=self._rows_by_tally)
        return potentials / np.sqrt(tally.curvatures + 2 * tally.ridge)


def _in_basis(
    encoding: Encoding, factors: Sequence[Factors]
) -> tuple[dict[int, np.ndarray], dict[Term, np.ndarray]]:
    """Each column's main effect, and each term's weights for its columns' features."""
    blocks, mains = {}, {}
    place = {column: index for index, column in enumerate(encoding.columns.tolist())}
    inverses = [np.linalg.pinv(matrix[0]) for matrix in encoding.basis.matrices]
    # These are the shares under which each column's features have a mean of zero.
    shares = [
        inverses[place[column]][0] if column in place else np.ones(1)
        for column in range(len(encoding.variables))
    ]
    for scope, part in components(factors, encoding.variables.sizes, shares).items():
        if not all(column in place for column in scope):
            continue
        term = [place[column] for column in scope]
        if len(term) == 1:
            mains[term[0]] = part.table()
            continue
        matrices = [inverses[variable][1:] for variable in term]
        if part.matrices is not None:
            matrices = [left @ right for left, right in zip(matrices, part.matrices, strict=True)]
        blocks[tuple(sorted(term))] = np.asarray(expand(part.weights, matrices)).transpose(
            np.argsort(term).tolist()
        )
    return mains, blocks
