"""Information distances, which add up along the paths of a latent tree."""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm._util.arrays import chunks, ragged
from jaxhllm.graphs.pairs import PairTables
from jaxhllm.model.topology import SMALLEST_CORRELATION, canonical_correlations

Square = Float[np.ndarray, "nodes nodes"]

# A correlation under this many standard errors is raised to it, since the logarithm of noise could be anything.
_SMALLEST_CORRELATION = 0.3
# The expected number of independent pairs of columns that the test of dependence takes to be related.
_FALSE_LINKS = 0.05
# A pair's distance is not measured if it has fewer observations than this, and under a hundredth of all.
_FEWEST_SHARED = 10


@dataclass(frozen=True, eq=False)
class Distances:
    """Minus the logarithm of a correlation, or of the geometric mean of several, for each pair of nodes."""

    matrix: Square
    observations: float | None
    """None for distances in any unit that are taken to be exact."""
    components: Int[np.ndarray, " nodes"]
    """Nodes in different components show no sign of dependence."""
    shares: Square | float = 1.0
    """Each pair's number of observations, as a share of `observations`."""

    @property
    def connected(self) -> Bool[np.ndarray, "nodes nodes"]:
        """Whether each pair is in one component."""
        return self.components[:, None] == self.components


def correlations(tables: PairTables) -> Float[np.ndarray, "variables variables rank"]:
    """The canonical correlations of every pair, largest first, as many as all varying columns can have."""
    seen = tables.seen_levels
    found = np.zeros((len(seen), len(seen), int(min(seen[seen > 1], default=2)) - 1))
    for a, b in combinations_with_replacement(np.unique(tables.sizes[seen > 1]), 2):
        rows, columns = (np.flatnonzero((tables.sizes == size) & (seen > 1)) for size in (a, b))
        right = (tables.first[columns, None] + np.arange(b))[None, :, None, :]
        for chunk in chunks(len(rows), len(columns) * a * b):
            left = (tables.first[rows[chunk], None] + np.arange(a))[:, None, :, None]
            values = canonical_correlations(tables.counts[left, right])[..., : found.shape[2]]
            found[np.ix_(rows[chunk], columns)] = values
            found[np.ix_(columns, rows[chunk])] = values.swapaxes(0, 1)
    return found


def between_tables(tables: PairTables, values: Float[np.ndarray, "variables variables rank"]) -> Distances:
    """The distances for these canonical correlations, of which a pair has one fewer than hidden nodes have states."""
    degrees = tables.seen_levels - 1
    # Take the smaller test statistic: the deviance is inflated by sparse cells, and Pearson's by rare levels.
    statistics = tables.totals * np.minimum(2 * tables.mutual_information(), _contingency(tables))
    return _distances(values, tables.totals, statistics, np.outer(degrees, degrees))


def _contingency(tables: PairTables) -> Square:
    """Pearson's chi-squared over the number of observations."""
    margins, column_of_level = np.add.reduceat(tables.counts, tables.first, axis=1), ragged(tables.sizes)[0]
    parts = []
    for rows in chunks(len(column_of_level), len(column_of_level)):
        expected = np.maximum(margins[rows][:, column_of_level] * margins[:, column_of_level[rows]].T, 1e-300)
        parts.append(np.add.reduceat(tables.counts[rows] ** 2 / expected, tables.first, axis=1))
    return np.add.reduceat(np.concatenate(parts), tables.first, axis=0) - 1


def between_numbers(values: Square, totals: Square) -> Distances:
    """The distances for Pearson's correlations. `totals` has the number of observations behind each."""
    deviances = -np.maximum(totals - 2.5, 0) * np.log1p(-np.minimum(values**2, 1 - 1e-15))
    return _distances(np.abs(values)[..., None], totals, deviances, np.ones(totals.shape, int))


def _distances(
    values: Float[np.ndarray, "nodes nodes rank"],
    totals: Square,
    deviances: Square,
    freedom: Int[np.ndarray, "nodes nodes"],
) -> Distances:
    """Pairs whose deviance is significant are related, and related pairs make the components."""
    from scipy.sparse.csgraph import connected_components, shortest_path
    from scipy.special import chdtri

    floors = np.clip(_SMALLEST_CORRELATION / np.sqrt(np.maximum(totals, 1)), SMALLEST_CORRELATION, 1)
    matrix = -np.log(np.clip(values, floors[..., None], 1)).mean(axis=2) + 0.0
    np.fill_diagonal(matrix, 0)
    degrees, places = np.unique(freedom, return_inverse=True)
    critical = chdtri(np.maximum(degrees, 1), 2 * _FALSE_LINKS / max(len(matrix) * (len(matrix) - 1), 2))
    known = totals >= min(_FEWEST_SHARED, totals.max() / 100)
    related = (deviances > critical[places]) & known
    if not known.all():
        # An unmeasured distance is that of the shortest path through related pairs, which is an upper bound.
        matrix = np.where(known, matrix, shortest_path(related * (matrix + 1e-6), directed=False))
        matrix = np.minimum(matrix, matrix[np.isfinite(matrix)].max())
    observations = float(np.median(totals[related])) if related.any() else float(totals.max())
    shares = known * totals / observations if observations else 1.0
    return Distances(matrix, observations, connected_components(related, directed=False)[1], shares)
