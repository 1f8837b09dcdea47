"""Two ways from additive distances to a tree: neighbour joining and recursive grouping.

Both make every given node a leaf, and number their hidden nodes after them. A node that belongs inside the
tree gets an edge of no length, which contraction removes.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm.latent.information import Square

Edge = tuple[int, int, float]
Vector = Float[np.ndarray, " nodes"]

# Exact distances are scaled to this diameter, and treated as if they came from this many observations.
_EXACT_DIAMETER, _EXACT_OBSERVATIONS = 3.0, 1e12
# A third node is a *witness* for a pair if its correlation with one of them is over this many standard errors.
_WEAKEST_WITNESS = 2.5
# If no pair passes the test for siblings, those whose statistic is within this factor of the best are accepted.
_LENIENCE = 1.5
# A loading of one would give its node an infinite weight.
_HIGHEST_LOADING = 0.99


def neighbour_joining(matrix: Square) -> list[Edge]:
    """Saitou and Nei's (1987) tree, with negative lengths set to zero.

    >>> neighbour_joining(np.array([[0, 3, 4], [3, 0, 5], [4, 5, 0.0]]))
    [(0, 3, 1.0), (1, 3, 2.0), (3, 2, 3.0)]
    """
    matrix, nodes, edges = matrix.copy(), list(range(len(matrix))), []
    for new, size in enumerate(range(len(matrix), 2, -1), len(matrix)):
        a, b, length_a, length_b = _closest_neighbours(matrix[:size, :size])
        edges += [(nodes[a], new, length_a), (nodes[b], new, length_b)]
        _join_rows(matrix[:size, :size], a, b)
        nodes[a], nodes[b] = new, nodes[-1]
        nodes.pop()
    return [*edges, (nodes[0], nodes[1], max(float(matrix[0, 1]), 0.0))] if len(nodes) == 2 else edges


def _closest_neighbours(matrix: Square) -> tuple[int, int, float, float]:
    """The two nodes to join, and their distances to their new parent."""
    means = matrix.sum(axis=1) / (len(matrix) - 2)
    costs = matrix - means
    np.fill_diagonal(costs, np.inf)
    least = costs.min(axis=1) - means
    # Ties go to the lowest index, whatever the rounding.
    rounding = 1e-11 * np.abs(means).max()
    first = int(np.argmax(least <= least.min() + rounding))
    a, b = sorted((first, int(np.argmax(costs[first] <= costs[first].min() + rounding))))
    distance = max(float(matrix[a, b]), 0.0)
    length = min(max(float(distance + means[a] - means[b]) / 2, 0.0), distance)
    return a, b, length, distance - length


def _join_rows(matrix: Square, a: int, b: int) -> None:
    """The parent of two nodes takes the row of `a`, and the last row moves into that of `b`."""
    matrix[a] = matrix[:, a] = (matrix[a] + matrix[b] - matrix[a, b]) / 2
    matrix[b], matrix[:, b] = matrix[-1].copy(), matrix[-1].copy()
    matrix[a, a] = matrix[b, b] = 0


def recursive_grouping(matrix: Square, observations: float | None, loadings: Vector) -> list[Edge]:
    """Choi, Tan, Anandkumar and Willsky's (2011) tree, with a statistical test in place of their thresholds.

    Two nodes are siblings if their distances to all witnesses differ by a constant, so that their
    correlations are in proportion. The test is on correlations, whose errors are all of one size. A node's
    loading is its correlation with the best measurement of it, and 1 for an observed node.
    """
    unit = 1.0
    if observations is None:
        unit, observations = (matrix.max() or 1.0) / _EXACT_DIAMETER, _EXACT_OBSERVATIONS
        loadings = np.ones(len(matrix))
    measured = np.exp(-matrix / unit) * np.outer(loadings, loadings)
    nodes, new, edges = list(range(len(matrix))), len(matrix), []
    while len(nodes) > 2:
        families, measured, loadings = _group_siblings(measured, loadings, observations)
        parents = []
        for family, lengths in families:
            if len(family) == 1:
                parents.append(nodes[family[0]])
            else:
                edges += [
                    (nodes[child], new, unit * length) for child, length in zip(family, lengths, strict=True)
                ]
                parents.append(new)
                new += 1
        nodes = parents
    if len(nodes) == 2:
        edges.append((nodes[0], nodes[1], max(float(np.log(loadings.prod() / measured[0, 1])), 0.0) * unit))
    return edges


def _group_siblings(
    measured: Square, loadings: Vector, observations: float
) -> tuple[list[tuple[list[int], list[float]]], Square, Vector]:
    """One round: each family with its members' distances to their parent, and the parents' correlations and loadings.

    A node with no sibling is its own parent.
    """
    np.fill_diagonal(measured, 0)
    pairs = _test_siblings(measured, observations)
    families = _families(pairs, (measured**2).sum(axis=1) + 1e-300)
    mixing, of_parents, found = np.zeros((len(families), len(measured))), np.zeros(len(families)), []
    for row, family in enumerate(families):
        if len(family) == 1:
            on_parent, mixing[row, family], of_parents[row] = loadings[family], 1, loadings[family[0]]
        else:
            on_parent = _loadings_on_parent(pairs, measured, family)
            mixing[row, family], of_parents[row] = _best_measurement(on_parent)
        found.append((family.tolist(), np.maximum(np.log(loadings[family] / on_parent), 0).tolist()))
    return found, mixing @ measured @ mixing.T, of_parents


def _best_measurement(loadings: Vector) -> tuple[Vector, float]:
    """The weighted sum of some children that measures their parent with the least noise, and its loading."""
    weights = loadings / (1 - np.minimum(loadings, _HIGHEST_LOADING) ** 2)
    signal = weights @ loadings
    loading = float(np.sqrt(signal / (1 + signal)))
    return weights * loading / signal, loading


class _SiblingTests(NamedTuple):
    """The test for siblings: a pair's two rows of correlations with its witnesses should have rank one."""

    misfit: Square
    """The residual of the best fit of rank one, over its critical value. Siblings have under 1."""
    tested: Bool[np.ndarray, "nodes nodes"]
    """Whether the pair has enough witnesses for the test."""
    shared: Square
    """The inner product of the two rows."""
    signal: Square
    """The squared length of the first row, less the residual."""


def _test_siblings(measured: Square, observations: float) -> _SiblingTests:
    from scipy.special import chdtri

    count, squares = len(measured), measured**2
    weak = 1.0 * (squares < _WEAKEST_WITNESS**2 / observations)
    np.fill_diagonal(weak, 0)
    shared, norms = measured @ measured, squares.sum(axis=1)[:, None] - squares
    signal = np.maximum(norms - _residuals(norms, shared), 0)
    # Take the nodes that are no witnesses out of the sums.
    weak_part = measured * weak
    products, norms = shared - weak_part @ weak_part, norms - weak_part**2 @ weak
    freedom = np.rint(count - 3 - weak @ weak).astype(int)
    # The noise in the difference of two rows is less, the more they correlate.
    noise = np.maximum(1 - measured * 2 * products / np.maximum(norms + norms.T, 1e-300), 0.01) / observations
    critical = chdtri(np.arange(1, count + 1), min(0.01, 1 / count**2))[np.maximum(freedom, 1) - 1]
    misfit = _residuals(norms, products) / (noise * critical)
    # With no second witness, or no link between the two, the test has no power.
    tested = (freedom >= 1) & (weak == 0) & ~np.eye(count, dtype=bool)
    tested &= tested.T
    if not tested.any():
        tested.flat[(measured - np.eye(count)).argmax()] = True
    return _SiblingTests(np.maximum(misfit, misfit.T), tested | tested.T, shared, signal)


def _residuals(norms: Square, shared: Square) -> Square:
    """The smaller eigenvalue of each pair's Gram matrix, from its diagonal and its off-diagonal entry."""
    larger = (norms + norms.T) / 2 + np.hypot((norms - norms.T) / 2, shared)
    return np.maximum(norms * norms.T - shared**2, 0) / np.maximum(larger, 1e-300)


def _families(pairs: _SiblingTests, strengths: Vector) -> list[Int[np.ndarray, " members"]]:
    """Group siblings. A node joins the family with which its mean misfit is least, or starts a new one.

    A weakly correlated node passes the test with almost any other, so the strongest nodes go first.
    """
    count = len(strengths)
    if count == 3:
        return [np.arange(3)]
    limit = max(1, _LENIENCE * pairs.misfit[pairs.tested].min())
    families: list[list[int]] = []
    misfits, weights = np.zeros((2, count, count))
    for node in np.argsort(-(strengths / strengths.max()).round(9), kind="stable").tolist():
        best = _best_family(misfits[: len(families), node], weights[: len(families), node], limit)
        if best == len(families):
            families.append([])
        families[best].append(node)
        misfits[best] += strengths[node] * pairs.tested[node] * pairs.misfit[node]
        weights[best] += strengths[node] * pairs.tested[node]
    return [np.array(family) for family in sorted(map(sorted, families))]


def _best_family(misfits: Vector, weights: Vector, limit: float) -> int:
    """The family with the least mean misfit, or one past the last if all are above the limit."""
    means = np.divide(misfits, weights, where=weights > 0, out=weights + np.inf)
    return int(np.append(means, limit).argmin())


def _loadings_on_parent(
    pairs: _SiblingTests, measured: Square, family: Int[np.ndarray, " members"]
) -> Vector:
    """Each member's correlation with the parent, from all triples of it, a sibling and a witness."""
    block = np.ix_(family, family)
    signal = (pairs.signal[block] * (1 - np.eye(len(family)))).sum(axis=0)
    squares = (measured[block] * pairs.shared[block]).sum(axis=1) / np.maximum(signal, 1e-300)
    return np.sqrt(np.clip(squares, np.maximum(measured[block].max(axis=1) ** 2, 1e-300), 1))
