"""A start for a mixture of trees from moments alone (after Anandkumar, Hsu, Huang and Kakade, 2012).

The method needs three columns, or *views*, that are independent given the component and a small set of other
columns, the *separator*. The first view, the *reference*, must depend on the component alone. A decomposition of
the views' table gives the reference's distribution in each component. Weighting the rows by the inverse of that
matrix then gives each component's tables of all pairs.
"""

from itertools import combinations
from math import prod

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.data.variables import MISSING
from jaxhllm.graphs.pairs import PairTables, count_cells, pair_tables
from jaxhllm.latent.discrete import DiscreteRows
from jaxhllm.latent.information import correlations
from jaxhllm.model.topology import canonical_correlations

Slices = Float[np.ndarray, "separator_states reference first second"]

# The search tries this many pairs of views, and as separators all sets of up to three of their five nearest columns.
_VIEWS, _NEIGHBOURS, _LARGEST_SEPARATOR = 4, 5, 3
# A separator is skipped if it leaves fewer observations than this for each cell.
_FEWEST_PER_CELL = 3
# The number of random combinations of a table's slices that are tried for the decomposition.
_COMBINATIONS = 8


def usable_columns(rows: DiscreteRows, components: int) -> Int[np.ndarray, " columns"]:
    """The rank test needs columns with more levels than there are components, and three of them."""
    return np.flatnonzero(np.array(rows.seen_levels) > components)


def spectral_tables(rows: DiscreteRows, components: int, rng: np.random.Generator) -> list[PairTables]:
    """An estimate of each component's share of the tables of all pairs."""
    columns = usable_columns(rows, components)
    values = correlations(rows.select(columns.tolist()).tables)
    # Two columns that only the component links have a table whose rank is the number of components.
    excess = values[..., components - 1] / np.maximum(values[..., components - 2], 1e-12)
    np.fill_diagonal(values[..., components - 1], 0)
    # The reference is the column that depends least on any other.
    reference = int(values[..., components - 1].max(axis=1).argmin())
    pairs = [pair for pair in combinations(range(len(columns)), 2) if reference not in pair]
    views = [
        columns[[reference, *pair]].tolist() for pair in sorted(pairs, key=lambda pair: excess[pair])[:_VIEWS]
    ]
    candidates = (slices for triple in views for slices in _separated(rows, triple))
    slices = min(candidates, key=lambda slices: _misfit(slices, components))
    return _unmixed(rows, int(columns[reference]), _emissions(slices, components, rng))


def _separated(rows: DiscreteRows, views: list[int]) -> list[Slices]:
    """The table of the three views, split by each small set of the columns nearest to the last two."""
    information = rows.tables.mutual_information()[views[1:]].max(axis=0)
    nearest = [column for column in np.argsort(-information, kind="stable").tolist() if column not in views]
    found = []
    for size in range(_LARGEST_SEPARATOR + 1):
        for separator in combinations(nearest[:_NEIGHBOURS], size):
            shape = [rows.sizes[column] for column in (*separator, *views)]
            if size == 0 or prod(shape) * _FEWEST_PER_CELL <= rows.counts.sum():
                codes = rows.values[:, [*separator, *views]]
                complete = (codes != MISSING).all(axis=1)
                table = count_cells(codes[complete].T, rows.counts[complete], range(len(shape)), shape)
                found.append(table.reshape(-1, *shape[-3:]))
    return found


def _misfit(slices: Slices, components: int) -> float:
    """How badly the separator fails: the last two views' dependence beyond this rank, over that within it.

    The numerator is at least its expectation under noise, so that large separators do not win by chance.
    """
    tables = slices.sum(axis=1)
    totals, squares = tables.sum(axis=(1, 2)), canonical_correlations(tables) ** 2
    noise = len(tables) * prod(size - components for size in tables.shape[1:])
    return max(totals @ squares[:, components - 1 :].sum(axis=1), noise) / (
        totals @ squares[:, components - 2] + 1e-12
    )


def _emissions(
    slices: Slices, components: int, rng: np.random.Generator
) -> Float[np.ndarray, "levels components"]:
    """The reference's distribution in each component: the eigenvalues that its slices share (Jennrich)."""
    from scipy.optimize import linear_sum_assignment

    found = []
    for counts in slices:
        left, values, right = np.linalg.svd(counts.sum(axis=0))
        if values[components - 1] > 1e-9 * values[0]:
            operators = left[:, :components].T @ counts @ right[:components].T / values[:components]
            # Of some random combinations of the operators, take the one whose eigenvalues are furthest apart.
            mixed = np.tensordot(
                np.linalg.qr(rng.normal(size=(len(counts), _COMBINATIONS)))[0].T, operators, 1
            )
            roots, bases = np.linalg.eig(mixed)
            basis = bases[np.diff(np.sort(np.real(roots))).min(axis=1).argmax()]
            estimate = np.einsum("ij,ljk,ki->li", np.linalg.pinv(basis), operators, basis).real
            found.append((values[components - 1] ** 2 / values[0], estimate.clip(0, 1)))
    # Each state of the separator orders the components differently, so they are matched before averaging.
    total = np.zeros((slices.shape[1], components))
    for weight, estimate in sorted(found, key=lambda pair: -pair[0]):
        total += weight * estimate[:, linear_sum_assignment(-total.T @ estimate)[1]]
    total += 1e-3 * (total.max() or 1) * rng.random(total.shape)
    return total / total.sum(axis=0)


def _unmixed(
    rows: DiscreteRows, reference: int, emissions: Float[np.ndarray, "levels components"]
) -> list[PairTables]:
    """Weigh rows by the inverse of the emissions, whose mean is 1 within one component and 0 in the others."""
    roots = np.sqrt(emissions.mean(axis=1))
    inverse, found = np.linalg.pinv(emissions / roots[:, None]) / roots, []
    for weights, emission in zip(np.pad(inverse, [(0, 0), (0, 1)]), emissions.T, strict=True):
        tables = pair_tables(rows.values, rows.sizes, rows.counts * weights[rows.values[:, reference]])
        counts, levels = np.maximum(tables.counts, 0), tables.levels(reference)
        # The weights distort the reference's tables, which are known anyway: it is independent of the rest.
        block = np.outer(emission, np.diag(counts))
        total = np.diag(counts)[tables.levels(reference - 1 if reference else 1)].sum()
        block[:, levels] = np.diag(emission * total)
        counts[levels], counts[:, levels] = block, block.T
        found.append(PairTables(counts, tables.sizes))
    return found
