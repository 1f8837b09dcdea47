"""Whether an unpenalised likelihood has a maximum, and which cells keep a fitted count if it has none.

There is none exactly when some direction lowers the energy of empty cells, raises none, and leaves the
observed ones alone. The cells that no such direction lowers are the *face*. The likelihood restricted to
the face has a maximum, which is the limit of every maximising sequence. All this depends only on which
counts are zero.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm.factors.constraints import Cell
from jaxhllm.factors.terms import Term
from jaxhllm.hierarchical.design import Design
from jaxhllm.model.coding import Coding
from jaxhllm.statistics.choices import (
    Choices,
    affordable,
    choices,
    determined,
    features_fit,
    information,
    split_rank,
)
from jaxhllm.statistics.design_matrix import Features
from jaxhllm.statistics.newton import maximise
from jaxhllm.statistics.sample import Sample

# With more unknowns than the first, Newton's method narrows the linear program; the second is its limit.
_FEW_UNKNOWNS, _MAX_UNKNOWNS = 64, 512
# Each round of the linear program takes in this many of the constraints that its solution breaks.
_NEW_CONSTRAINTS = 256
# A change of energy below this is rounding error, for a direction with entries of order one.
_FLAT = 1e-6
# The log-probability that stands for zero in a limiting fit.
_VANISHED = -50.0

Direction = Float[np.ndarray, " parameters"]


@dataclass(frozen=True, eq=False)
class Face:
    """The likelihood restricted to the cells whose fitted counts stay positive."""

    blocks: list[Choices]
    """With only the options of the face allowed."""
    free: Int[np.ndarray, " rank"]
    """As many parameters as the face determines. The others are held fixed."""
    undetermined: Float[np.ndarray, "parameters directions"]
    """The directions that change no probability on the face."""
    recessions: list[tuple[Direction, list[np.ndarray]]]
    """Directions of recession, along which the likelihood rises for ever, each with the options that it empties."""
    decided: bool
    """False if the face may be smaller still."""
    start: Float[np.ndarray, " parameters"] | None = None
    """A good first guess of the maximum, if the search came by one."""

    @property
    def maximum_exists(self) -> bool | None:
        return False if self.recessions else (self.decided or None)

    def limit(self, parameters: Float[np.ndarray, " parameters"]) -> Float[np.ndarray, " parameters"]:
        """Finite parameters with the same fit on the face, and next to no probability off it."""
        for direction, removed in reversed(self.recessions):
            length = max(
                ((block.changes(parameters)[mask] - _VANISHED) / -block.changes(direction)[mask]).max(
                    initial=0
                )
                for block, mask in zip(self.blocks, removed, strict=True)
            )
            parameters = parameters + length * direction
        return parameters


def maximum_exists(design: Design, terms: Iterable[Term]) -> bool | None:
    """Whether the design's loss has a minimum over these terms, or None if that cannot be decided.

    Terms count positions as `design.encoding.find` does. Levels with no rows are left out of the question.
    """
    sample = Sample.of(design)
    coding = sample.coding(map(design.encoding.in_table, terms), design.options.parameterization)
    if sample.complete and affordable(sample, coding):
        return find_face(sample, coding, choices(sample, coding)).maximum_exists
    return False if zero_margin(sample, coding) else None


def zero_margin(sample: Sample, coding: Coding, *, gaps: bool = True) -> Cell | None:
    """A cell of a term that the model would give a probability of zero, though it is not impossible.

    Without `gaps`, incomplete rows that might lie in the cell do not count, so the answer is only a hint.
    """
    for term, empty in _empty_cells(sample, coding, gaps=gaps):
        for codes in np.argwhere(empty).tolist():
            cell = dict(zip(term, codes, strict=True))
            # Several impossible cells can cover it together, so it must not meet any that shares a column.
            meeting = ([cell[i] == other[i] for i in cell.keys() & other] for other in sample.impossible)
            if not any(agreements and all(agreements) for agreements in meeting):
                return cell
    return None


def find_face(sample: Sample, coding: Coding, blocks: list[Choices]) -> Face:
    """Remove the cells under zero margins, then find the rest by ranks and a linear program."""
    blocks, recessions = _restricted(blocks, _lower_empty_cells(sample, coding))
    face = Face(blocks, *determined(blocks, coding.count), recessions, decided=True)
    kept = [block.counts > 0 for block in blocks]
    if all(np.array_equal(mask, block.allowed) for mask, block in zip(kept, blocks, strict=True)):
        return face
    basis, guess = _flat_directions(face, kept), np.zeros(coding.count)
    small = features_fit(sample.variables.sizes, len(sample.counts), coding, sample.loss)
    if basis.shape[1] > (_FEW_UNKNOWNS if small else 0):
        ones = [replace(block, counts=1.0 * (block.counts > 0)) for block in blocks]
        ascent = maximise(ones, guess, face.free, least_gain=1e-9)
        if ascent.converged:
            return replace(face, start=ascent.x)
        kept = [(block.counts > 0) | (block.fitted(ascent.x) > _FLAT) for block in ones]
        basis = _flat_directions(face, kept)
        guess = basis @ (basis.T @ ascent.x)
    if basis.shape[1] == 0:
        return face
    open_options = [block.allowed & ~mask for block, mask in zip(blocks, kept, strict=True)]
    direction = guess if _changes(blocks, open_options, guess).max() < -1 else None
    if direction is None and small and basis.shape[1] <= _MAX_UNKNOWNS:
        direction = _lower_most(blocks, open_options, basis)
    if direction is None:
        return replace(face, decided=False)
    blocks, more = _restricted(blocks, direction)
    return Face(blocks, *determined(blocks, coding.count), recessions + more, decided=True) if more else face


def _empty_cells(
    sample: Sample, coding: Coding, *, gaps: bool = True
) -> Iterator[tuple[Term, Bool[np.ndarray, "*levels"]]]:
    """For each term, the cells without observations whose energy can be lowered by itself."""
    for term, numbers in coding.numbers.items():
        if coding.in_basis(term):
            continue
        margin = sample.margin(term, gaps=gaps)
        if coding.ising:
            shared = np.unique(numbers, return_inverse=True)[1].reshape(numbers.shape)
            margin = np.bincount(shared.ravel(), margin.ravel())[shared]
        if not margin.all():
            yield term, margin == 0


def open_directions(sample: Sample, coding: Coding) -> Float[np.ndarray, "parameters directions"]:
    """For each cell of a term in which no row is seen, the direction that changes its energy alone."""
    directions = [
        _direction(coding, term, 1.0 * (np.arange(empty.size) == cell).reshape(empty.shape))
        for term, empty in _empty_cells(sample, coding, gaps=False)
        for cell in np.flatnonzero(empty)
    ]
    return np.reshape(directions, (len(directions), coding.count)).T


def _lower_empty_cells(sample: Sample, coding: Coding) -> Direction:
    """The parameters of an energy that is minus the number of zero margins that a state lies under."""
    directions = (_direction(coding, term, -1.0 * empty) for term, empty in _empty_cells(sample, coding))
    return sum(directions, np.zeros(coding.count))


def _direction(coding: Coding, term: Term, table: Float[np.ndarray, "*levels"]) -> Direction:
    """The parameters of the energy that is this table, up to a constant."""
    direction, numbers = np.zeros(coding.count + 1), coding.numbers[term]
    if coding.ising:
        direction[numbers] = table - table[numbers < 0].max()
        return direction[:-1]
    for _ in term:
        table = np.moveaxis(np.concatenate([table[:1], table[1:] - table[:1]]), 0, -1)
    for cell in np.argwhere(table):
        if part := tuple(np.array(term)[cell > 0].tolist()):
            direction[coding.numbers[part][tuple(cell[cell > 0])]] += table[tuple(cell)]
    return direction[:-1]


def _restricted(
    blocks: list[Choices], direction: Direction
) -> tuple[list[Choices], list[tuple[Direction, list[np.ndarray]]]]:
    """The blocks without the options that this direction lowers, and the direction if it lowers any."""
    removed = [block.allowed & (block.changes(direction) < -_FLAT) for block in blocks]
    if not any(mask.any() for mask in removed):
        return blocks, []
    return [block.only(block.allowed & ~mask) for block, mask in zip(blocks, removed, strict=True)], [
        (direction, removed)
    ]


def _flat_directions(face: Face, kept: Sequence[np.ndarray]) -> Float[np.ndarray, "parameters unknowns"]:
    """An orthonormal basis of the directions of the free parameters that leave the kept options alone."""
    count = len(face.undetermined)
    if all(mask.sum() == len(mask) for mask in kept):
        return np.eye(count)[:, face.free]
    null = split_rank(information(face.blocks, kept, count)[np.ix_(face.free, face.free)])[1]
    basis = np.zeros((count, null.shape[1]))
    basis[face.free] = np.linalg.qr(null)[0]
    return basis


def _changes(
    blocks: Sequence[Choices], options: Sequence[np.ndarray], direction: Direction
) -> Float[np.ndarray, " options"]:
    return np.concatenate(
        [block.changes(direction)[mask] for block, mask in zip(blocks, options, strict=True)]
    )


def _lower_most(
    blocks: Sequence[Choices], options: Sequence[np.ndarray], basis: Float[np.ndarray, "parameters unknowns"]
) -> Direction | None:
    """A direction in the basis that raises none of these options, and lowers all that any such one does.

    Each program lowers the sum of those not yet lowered. Constraints join it only once they are broken.
    """
    from scipy.optimize import linprog
    from scipy.sparse import csr_array, vstack

    differences = []
    for block, mask in zip(blocks, options, strict=True):
        groups, places = np.nonzero(mask)
        first = groups * mask.shape[1]
        local = block.features[first + places] - block.features[first + block.counts.argmax(axis=1)[groups]]
        columns = block.parameters[local.indices]
        differences.append(csr_array((local.data, columns, local.indptr), (len(groups), len(basis))))
    slopes: Features = vstack(differences, format="csr")

    total, constraints = np.zeros(len(basis)), np.zeros(0, np.int64)
    while (level := slopes @ total > -_FLAT).any():
        cost = (level / level.sum()) @ slopes @ basis
        bound = slopes[constraints] @ basis
        solution = linprog(cost / max(np.abs(cost).max(), _FLAT), bound, np.zeros(len(bound)), bounds=(-1, 1))
        if not solution.success:
            return None
        changes = slopes @ (basis @ solution.x)
        broken = np.setdiff1d(np.flatnonzero(changes > _FLAT / 100), constraints)
        if len(broken):
            constraints = np.append(constraints, broken[np.argsort(-changes[broken])[:_NEW_CONSTRAINTS]])
        elif changes[level].min() < -10 * _FLAT:
            total += basis @ solution.x
        else:
            break
    return total
