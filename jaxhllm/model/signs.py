"""The direction of each pair of ordered columns."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxhllm.data.variables import Variables
from jaxhllm.factors.components import components
from jaxhllm.factors.tensors import Factors
from jaxhllm.factors.terms import Term, in_order
from jaxhllm.model.structure import training_frequencies

# A curve counts as monotone if a monotone one explains this share of its variance.
_MONOTONE = 0.9
# A pair whose log-potentials are smaller than this is only there because a higher term is.
_NOTHING = 1e-9


def signs(nodes: Variables, factors: Sequence[Factors]) -> dict[Term, int]:
    """For each active pair 1 or -1 if it is monotone, and 0 if it is not or if a column has no order.

    A pair's table is closest to a product of two curves, one for each column. It is monotone if both curves are.
    """
    shares = [
        training_frequencies(nodes, factors).get(name, np.full(size, 1 / size))
        for name, size in zip(nodes.names, nodes.sizes, strict=True)
    ]
    in_line = [_ordered_levels(nodes, variable, share) for variable, share in enumerate(shares)]
    found = {}
    for pair, component in components(factors, nodes.sizes, shares).items():
        if len(pair) == 2:
            levels = [in_line[variable] for variable in pair]
            weights = (shares[variable][codes] for variable, codes in zip(pair, levels, strict=True))
            found[pair] = (
                _sign(component.select(levels).table(), *weights) if min(map(len, levels)) > 1 else 0
            )
    return {pair: found[pair] for pair in in_order(found)}


def _ordered_levels(nodes: Variables, variable: int, shares: Float[np.ndarray, " levels"]) -> np.ndarray:
    """The codes of the levels that occur and have a place in an order. Any two levels have one."""
    placed = np.array([level is not None for level in nodes.levels[variable]])
    has_order = nodes.kind(variable) != "nominal" or placed.sum() == 2
    return np.flatnonzero(placed & (shares > 0) & has_order)


def _sign(
    table: Float[np.ndarray, "a b"], down: Float[np.ndarray, " a"], across: Float[np.ndarray, " b"]
) -> int:
    table = table - np.average(table, 0, down)
    table = table - np.average(table, 1, across)[:, None]
    left, sizes, right = np.linalg.svd(table * np.sqrt(np.outer(down, across)), full_matrices=False)
    if sizes[0] < _NOTHING:
        return 0
    return _direction(left[:, 0] / np.sqrt(down), down) * _direction(right[0] / np.sqrt(across), across)


def _direction(curve: Float[np.ndarray, " levels"], weights: Float[np.ndarray, " levels"]) -> int:
    """Of a curve with a weighted mean of zero and a weighted sum of squares of one."""
    if len(curve) == 2:
        return 1 if curve[1] > curve[0] else -1
    from scipy.optimize import isotonic_regression

    for sign in (1, -1):
        if weights @ isotonic_regression(sign * curve, weights=weights).x ** 2 >= _MONOTONE:
            return sign
    return 0
