"""The preconditioner of the smooth problems, which halves the passes that they take."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxhllm.conditional.structured.networks import Networks, Vector
from jaxhllm.inference.batches import States

# Dense features are decorrelated if states times columns cubed is at most this, about a second. Others are scaled.
_MOST_WORK = 2**31
# A state's curvature comes from the rows that have it. These shares of the mean are added, so that none is zero.
_POOLED_ROWS, _POOLED_CELLS = 0.2, 0.02

Linear = Callable[[Vector], Vector]


class Preconditioner:
    """A block-diagonal guess at the Hessian, from the second moments of the features in each true state."""

    def __init__(
        self, networks: Networks, truth: States, shares: Float[np.ndarray, " examples"], mean_truth: Vector
    ) -> None:
        layout, features, shares = networks.layout, networks.features, np.repeat(shares, networks.rows)
        truth, states = truth.reshape(len(shares), -1), np.arange(layout.states)
        # Moving all states' slopes alike changes no loss, so a solver is kept out of those flat directions.
        self._centring = np.array(
            [np.pad(np.eye(size) - 1 / size, (0, len(states) - size)) for size in layout.sizes]
        )
        full = not sparse.issparse(features) and layout.slopes * layout.columns**2 <= _MOST_WORK

        def moments_of(rows: np.ndarray) -> np.ndarray:
            chosen = features[rows]
            return (chosen.T * shares[rows]) @ chosen if full else shares[rows] @ chosen**2

        moments = np.array(
            [[moments_of(np.flatnonzero(label == state)) for state in states] for label in truth.T]
        )
        moments += _POOLED_ROWS * moments.mean(axis=1, keepdims=True)
        variances, self._axes = np.linalg.eigh(moments) if full else (moments, None)
        # The curvature of a table's cell is about its frequency in the true labellings.
        frequencies = mean_truth.copy()
        for cells in layout.tables(layout.cell_weights):
            frequencies[cells] += _POOLED_CELLS * mean_truth[cells].mean()
        self._variances, self._cells = np.maximum(variances, 0).mT.copy(), frequencies[layout.slopes :]

    def root(self, lam: float, curvature: float) -> tuple[Linear, Linear]:
        """`R` and its transpose, as functions, where `R @ R.T` is the inverse of `lam + curvature * moments`."""
        of_slopes = (lam + curvature * self._variances) ** -0.5
        of_cells = (lam + curvature * self._cells) ** -0.5

        def split(vector: Vector) -> tuple[Float[np.ndarray, "nodes columns states"], Vector]:
            slopes, cells = np.split(vector, [of_slopes.size])
            return slopes.reshape(-1, *self._centring.shape[:2]).swapaxes(0, 1), cells

        def to_weights(vector: Vector) -> Vector:
            slopes, cells = split(vector)
            slopes = _rotated(self._axes, of_slopes * slopes) @ self._centring
            return np.append(slopes.swapaxes(0, 1), of_cells * cells)

        def of_gradient(vector: Vector) -> Vector:
            # A gradient is centred already.
            slopes, cells = split(vector)
            slopes = of_slopes * _rotated(None if self._axes is None else self._axes.mT, slopes)
            return np.append(slopes.swapaxes(0, 1), of_cells * cells)

        return to_weights, of_gradient


def _rotated(
    axes: Float[np.ndarray, "nodes states columns columns"] | None,
    slopes: Float[np.ndarray, "nodes columns states"],
) -> Float[np.ndarray, "nodes columns states"]:
    return slopes if axes is None else (axes @ np.ascontiguousarray(slopes.mT)[..., None])[..., 0].mT
