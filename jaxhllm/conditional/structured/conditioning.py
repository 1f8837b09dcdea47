"""The preconditioner of the smooth problems, which halves the passes that they take."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxhllm.conditional.structured.networks import Networks, States, Vector

# Dense columns are decorrelated for each state if that takes at most this many states times columns cubed.
_MOST_WORK = 2**31
# A state's curvature comes mostly from the rows that have it, and for these shares from all rows and all cells.
_POOLED_ROWS, _POOLED_CELLS = 0.2, 0.02

Linear = Callable[[Vector], Vector]


class Conditioning:
    """A block-diagonal guess at the Hessian, from the second moments of the features in each true state."""

    def __init__(
        self, networks: Networks, truth: States, shares: Float[np.ndarray, " examples"], mean_truth: Vector
    ) -> None:
        template, features, shares = networks.template, networks.features, np.repeat(shares, networks.rows)
        truth, states = truth.reshape(len(shares), -1), np.arange(template.states)
        # Moving all states' slopes alike changes no loss, so a solver is kept out of those flat directions.
        self._centring = np.array(
            [np.pad(np.eye(size) - 1 / size, (0, len(states) - size)) for size in template.sizes]
        )
        full = not sparse.issparse(features) and template.slopes * template.columns**2 <= _MOST_WORK

        def moments_of(rows: np.ndarray) -> np.ndarray:
            own = features[rows]
            return (own.T * shares[rows]) @ own if full else shares[rows] @ own**2

        moments = np.array(
            [[moments_of(np.flatnonzero(own == state)) for state in states] for own in truth.T]
        )
        moments += _POOLED_ROWS * moments.mean(axis=1, keepdims=True)
        variances, self._axes = np.linalg.eigh(moments) if full else (moments, None)
        self._variances, self._cells = np.maximum(variances, 0).mT.copy(), mean_truth.copy()
        for cells in template.cells:
            self._cells[cells] += _POOLED_CELLS * mean_truth[cells].mean()
        self._cells = self._cells[template.slopes :]

    def root(self, lam: float, curvature: float) -> tuple[Linear, Linear]:
        """`R` and its transpose, as functions, where `R @ R.T` is the inverse of `lam + curvature * moments`."""
        of_slopes, of_cells = ((lam + curvature * own) ** -0.5 for own in (self._variances, self._cells))

        def split(vector: Vector) -> tuple[Float[np.ndarray, "nodes columns states"], Vector]:
            slopes, cells = np.split(vector, [of_slopes.size])
            return slopes.reshape(-1, *self._centring.shape[:2]).swapaxes(0, 1), cells

        def to_weights(vector: Vector) -> Vector:
            slopes, cells = split(vector)
            slopes = _turned(self._axes, of_slopes * slopes) @ self._centring
            return np.append(slopes.swapaxes(0, 1), of_cells * cells)

        def of_gradient(vector: Vector) -> Vector:
            # A gradient is centred already.
            slopes, cells = split(vector)
            slopes = of_slopes * _turned(None if self._axes is None else self._axes.mT, slopes)
            return np.append(slopes.swapaxes(0, 1), of_cells * cells)

        return to_weights, of_gradient


def _turned(
    axes: Float[np.ndarray, "nodes states columns columns"] | None,
    slopes: Float[np.ndarray, "nodes columns states"],
) -> Float[np.ndarray, "nodes columns states"]:
    return slopes if axes is None else (axes @ np.ascontiguousarray(slopes.mT)[..., None])[..., 0].mT
