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


class Conditioning:
    """A block-diagonal guess at the Hessian, from the second moments of the features in each true state."""

    def __init__(
        self, networks: Networks, truth: States, shares: Float[np.ndarray, " examples"], mean_truth: Vector
    ) -> None:
        template, features, shares = networks.template, networks.features, np.repeat(shares, networks.rows)
        truth, states = truth.reshape(len(shares), -1), np.arange(template.states)
        self._real = (states < np.array(template.sizes)[:, None])[:, :, None]
        full = not sparse.issparse(features) and self._real.size * template.columns**3 <= _MOST_WORK

        def moments_of(rows: np.ndarray) -> np.ndarray:
            own = features[rows]
            return (own.T * shares[rows]) @ own if full else shares[rows] @ own**2

        moments = np.array(
            [[moments_of(np.flatnonzero(own == state)) for state in states] for own in truth.T]
        )
        moments += _POOLED_ROWS * moments.mean(axis=1, keepdims=True)
        variances, self._axes = np.linalg.eigh(moments) if full else (moments, None)
        self._variances, self._cells = np.maximum(variances, 0), mean_truth.copy()
        for cells in template.cells:
            self._cells[cells] += _POOLED_CELLS * mean_truth[cells].mean()
        self._cells = self._cells[template.slopes :]

    def inverse(self, lam: float, curvature: float) -> Callable[[Vector], Vector]:
        """The inverse of `lam + curvature * moments`."""
        of_slopes, of_cells = (1 / (lam + curvature * own) for own in (self._variances, self._cells))

        def apply(vector: Vector) -> Vector:
            slopes, cells = np.split(vector, [of_slopes.size])
            slopes = self._centred(slopes.reshape(-1, *of_slopes.shape[:2]).transpose(1, 2, 0))
            if self._axes is None:
                slopes = of_slopes * slopes
            else:
                along = of_slopes * (slopes[..., None, :] @ self._axes)[..., 0, :]
                slopes = (self._axes @ along[..., None])[..., 0]
            return np.append(self._centred(slopes).transpose(2, 0, 1), of_cells * cells)

        return apply

    def _centred(self, slopes: Float[np.ndarray, "nodes states columns"]) -> np.ndarray:
        """Moving all states' slopes alike changes no loss, so a solver is kept out of those flat directions."""
        return self._real * (slopes - slopes.mean(axis=1, keepdims=True, where=self._real))
