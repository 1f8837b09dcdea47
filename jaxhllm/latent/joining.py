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

# Exact distances are scaled to this diameter, and treated as if they came from so many observations.
_EXACT_DIAMETER, _EXACT_OBSERVATIONS = 3.0, 1e12
# In standard errors. A witness must have at least this correlation with one of a pair.
_WEAKEST_WITNESS = 2.5
# If no pair passes for siblings, those within this factor of the best do.
_LENIENCE = 1.5
_HIGHEST_LOADING = 0.99


def neighbour_joining(matrix: Square) -> list[Edge]:
    """Saitou and Nei's (1987) tree, with negative lengths set to zero.

    >>> neighbour_joining(np.array([[0, 3, 4], [3, 0, 5], [4, 5, 0.0]]))
    [(0, 3, 1.0), (1, 3, 2.0), (3, 2, 3.0)]
    """
    matrix, nodes, edges = matrix.copy(), list(range(len(matrix))), []
    for new, size in enumerate(range(len(matrix), 2, -1), len(matrix)):
        live = matrix[:size, :size]
        reach = live.sum(axis=1) / (size - 2)
        costs = live - reach
        np.fill_diagonal(costs, np.inf)
        least = costs.min(axis=1) - reach
        # Ties go to the lowest index, whatever the rounding.
        slack = 1e-11 * np.abs(reach).max()
        first = int(np.argmax(least <= least.min() + slack))
        a, b = sorted((first, int(np.argmax(costs[first] <= costs[first].min() + slack))))
        span = max(float(live[a, b]), 0.0)
        length = min(max(float(span + reach[a] - reach[b]) / 2, 0.0), span)
        edges += [(nodes[a], new, length), (nodes[b], new, span - length)]
        live[a] = live[:, a] = (live[a] + live[b] - live[a, b]) / 2
        live[b], live[:, b] = live[-1].copy(), live[-1].copy()
        live[a, a] = live[b, b] = 0
        nodes[a], nodes[b] = new, nodes[-1]
        nodes.pop()
    return [*edges, (nodes[0], nodes[1], max(float(matrix[0, 1]), 0.0))] if len(nodes) == 2 else edges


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
        np.fill_diagonal(measured, 0)
        pairs = _compare(measured, observations)
        families = _families(pairs, (measured**2).sum(axis=1) + 1e-300)
        mixing, parents = np.zeros((len(families), len(nodes))), []
        for row, family in enumerate(families):
            if len(family) == 1:
                mixing[row, family] = 1
                parents.append((nodes[family[0]], loadings[family[0]]))
                continue
            own = _loadings_on_parent(pairs, measured, family)
            lengths = np.maximum(np.log(loadings[family] / own), 0) * unit
            edges += [
                (nodes[child], new, float(length)) for child, length in zip(family, lengths, strict=True)
            ]
            # The parent is measured by the sum of its children that has the least noise.
            weights = own / (1 - np.minimum(own, _HIGHEST_LOADING) ** 2)
            loading = np.sqrt(weights @ own / (1 + weights @ own))
            mixing[row, family] = weights * loading / (weights @ own)
            parents.append((new, loading))
            new += 1
        nodes, loadings = [node for node, _ in parents], np.array([loading for _, loading in parents])
        measured = mixing @ measured @ mixing.T
    if len(nodes) == 2:
        edges.append((nodes[0], nodes[1], max(float(np.log(loadings.prod() / measured[0, 1])), 0.0) * unit))
    return edges


class _Pairs(NamedTuple):
    """Each pair's two rows of correlations with its witnesses, against their best fit of rank one."""

    misfit: Square
    """The residual over its critical value."""
    tested: Bool[np.ndarray, "nodes nodes"]
    shared: Square
    """The product of the two rows."""
    signal: Square
    """The squared length of the first row, less the residual."""


def _compare(measured: Square, observations: float) -> _Pairs:
    from scipy.special import chdtri

    count, squares = len(measured), measured**2
    weak = 1.0 * (squares < _WEAKEST_WITNESS**2 / observations)
    np.fill_diagonal(weak, 0)
    shared, own = measured @ measured, squares.sum(axis=1)[:, None] - squares
    signal = np.maximum(own - _residuals(own, shared), 0)
    faint = measured * weak
    products, own = shared - faint @ faint, own - faint**2 @ weak
    freedom = np.rint(count - 3 - weak @ weak).astype(int)
    # The noise in the difference of two rows is less, the more they correlate.
    noise = np.maximum(1 - measured * 2 * products / np.maximum(own + own.T, 1e-300), 0.01) / observations
    critical = chdtri(np.arange(1, count + 1), min(0.01, 1 / count**2))[np.maximum(freedom, 1) - 1]
    misfit = _residuals(own, products) / (noise * critical)
    # With no second witness, or no link between the two, the test has no power.
    tested = (freedom >= 1) & (weak == 0) & ~np.eye(count, dtype=bool)
    tested &= tested.T
    if not tested.any():
        tested.flat[(measured - np.eye(count)).argmax()] = True
    return _Pairs(np.maximum(misfit, misfit.T), tested | tested.T, shared, signal)


def _residuals(own: Square, shared: Square) -> Square:
    """The smaller eigenvalue of each pair's matrix of products."""
    larger = (own + own.T) / 2 + np.hypot((own - own.T) / 2, shared)
    return np.maximum(own * own.T - shared**2, 0) / np.maximum(larger, 1e-300)


def _families(pairs: _Pairs, strengths: Vector) -> list[Int[np.ndarray, " members"]]:
    """A faint node passes with almost any other. So the clearest go first, each to the family that suits it."""
    count = len(strengths)
    if count == 3:
        return [np.arange(3)]
    limit = max(1, _LENIENCE * pairs.misfit[pairs.tested].min())
    families: list[list[int]] = []
    misfits, weights = np.zeros((2, count, count))
    for node in np.argsort(-(strengths / strengths.max()).round(9), kind="stable").tolist():
        own = weights[: len(families), node]
        means = np.append(np.divide(misfits[: len(own), node], own, where=own > 0, out=own + np.inf), limit)
        if (best := int(means.argmin())) == len(families):
            families.append([])
        families[best].append(node)
        misfits[best] += strengths[node] * pairs.tested[node] * pairs.misfit[node]
        weights[best] += strengths[node] * pairs.tested[node]
    return [np.array(family) for family in sorted(map(sorted, families))]


def _loadings_on_parent(pairs: _Pairs, measured: Square, family: Int[np.ndarray, " members"]) -> Vector:
    """Each member's correlation with the parent, from all triples of it, a sibling and a witness."""
    block = np.ix_(family, family)
    signal = (pairs.signal[block] * (1 - np.eye(len(family)))).sum(axis=0)
    squares = (measured[block] * pairs.shared[block]).sum(axis=1) / np.maximum(signal, 1e-300)
    return np.sqrt(np.clip(squares, np.maximum(measured[block].max(axis=1) ** 2, 1e-300), 1))
