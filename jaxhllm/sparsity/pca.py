"""Structured sparse PCA as a scikit-learn transformer."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float

from jaxhllm._util.checks import check_count, check_number
from jaxhllm._util.messages import warn
from jaxhllm.data.matrices import read_matrix
from jaxhllm.estimators.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, check_is_fitted
from jaxhllm.model.report import ConvergenceWarning
from jaxhllm.penalties.groups import Groups
from jaxhllm.sparsity.dictionary import Dictionary, learn_dictionary
from jaxhllm.sparsity.groups import GroupsLike
from jaxhllm.sparsity.tuning import CrossValidated
from jaxhllm.sparsity.working_set import without_negligible_weights
from jaxhllm.tuning.choose import Choice
from jaxhllm.tuning.path import check_lams

type Table = Float[np.ndarray, "rows columns"]

# The default lams, as multiples of the one at which the first principal component gains what its penalty costs.
_LAM_SHARES = 2.0 ** np.arange(2, -9, -1)
# Held-out errors only have to rank the lams.
_FOLD_TOLERANCE = 1e-4
# With more columns, shortening a table would cost more than it saves.
_MOST_SHORTENED = 256


@dataclass(repr=False, eq=False)
class StructuredPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, CrossValidated):
    """Components whose zeros are unions of groups. `learn_dictionary` states the objective.

    Columns are centred unless `nonnegative` is set. The rows of `components_` have length one, or are zero
    where the penalty removed an atom. They are ordered by the size of their atoms, and are not orthogonal.

    Args:
        groups, folds: As in `StructuredLasso`.
        n_components: The number of atoms.
        lam: The strength of the penalty. None chooses it by the reconstruction of held-out rows.
        lams: The lams to choose among. By default they follow from the first principal component.
        alpha, nonnegative, classes, tolerance, max_steps, seed: As in `learn_dictionary`.

    >>> X = np.outer([1.0, -2.0, 3.0, 0.0], [0.0, 3.0, 4.0])
    >>> StructuredPCA(n_components=1, lam=1e-3).fit(X).components_.round(2).tolist()
    [[0.0, 0.6, 0.8]]
    """

    groups: GroupsLike = None
    _: KW_ONLY
    n_components: int = 2
    lams: Sequence[float] | None = None
    alpha: float = 0.5
    nonnegative: bool = False
    classes: Sequence[int] | None = None
    tolerance: float = 1e-5
    max_steps: int = 2000

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn `components_`.

        Args:
            X: A dense table of numbers.
            y: Ignored.

        Returns:
            This estimator.

        >>> X = np.outer([1.0, -2.0, 3.0, -2.0], [0.0, 3.0, 4.0])
        >>> StructuredPCA(n_components=1, lam=1e-3).fit(X).components_.shape
        (1, 3)
        """
        X = self._training_features(X)
        check_count("n_components", self.n_components)
        check_number("alpha", self.alpha, positive=True)
        groups = self._checked_groups(self.groups)
        self.mean_ = self._centre(X)
        self.lam_ = self._choose_lam(X, groups) if self.lam is None else self.lam
        found = self._learn(X - self.mean_, groups, check_number("lam", self.lam_), self.tolerance)
        if not found.converged:
            warn(
                f"The components still moved after {self.max_steps} steps. Raise max_steps or tolerance.",
                ConvergenceWarning,
            )
        self.components_ = _normalized(np.asarray(found.atoms))
        self.objective_, self.n_iter_ = float(found.objective), int(found.steps)
        self._n_features_out = self.n_components
        return self

    def transform(self, X: Any) -> Float[np.ndarray, "rows components"]:
        """Code rows by least squares, at or above zero if `nonnegative` is set.

        Args:
            X: Rows with the columns of the fit.

        Returns:
            A column for each component.

        >>> X = np.outer([1.0, -2.0, 3.0, -2.0], [0.0, 3.0, 4.0])
        >>> StructuredPCA(n_components=1, lam=1e-3).fit(X).transform([[0.0, 3.0, 4.0]]).round(2).tolist()
        [[5.0]]
        """
        return self._encode(self._features(X) - self.mean_, self.components_)

    def inverse_transform(self, X: Any) -> Table:
        """Reconstruct rows.

        Args:
            X: Codes, as `transform` gives them.

        Returns:
            The rows that they stand for.

        >>> X = np.outer([1.0, -2.0, 3.0, -2.0], [0.0, 3.0, 4.0])
        >>> StructuredPCA(n_components=1, lam=1e-3).fit(X).inverse_transform([[5.0]]).round(1).tolist()
        [[0.0, 3.0, 4.0]]
        """
        check_is_fitted(self)
        return read_matrix(X) @ self.components_ + self.mean_

    def score(self, X: Any, y: Any = None) -> float:
        """How well the components reconstruct some rows.

        Args:
            X: Rows with the columns of the fit.
            y: Ignored.

        Returns:
            Minus the mean squared error, so that higher is better.

        >>> X = np.outer([1.0, -2.0, 3.0, -2.0], [0.0, 3.0, 4.0])
        >>> round(StructuredPCA(n_components=1, lam=1e-3).fit(X).score([[3.0, 3.0, 4.0]]), 2)
        -3.0
        """
        return -self._error(self._features(X) - self.mean_, self.components_)

    def _centre(self, X: Table) -> Float[np.ndarray, " columns"]:
        return np.zeros(X.shape[1]) if self.nonnegative else X.mean(axis=0)

    def _encode(self, X: Table, atoms: Any) -> Float[np.ndarray, "rows components"]:
        from scipy.optimize import nnls

        return (
            np.array([nnls(atoms.T, row)[0] for row in X]) if self.nonnegative else X @ np.linalg.pinv(atoms)
        )

    def _error(self, X: Table, atoms: Any) -> float:
        return float(np.mean((X - self._encode(X, atoms) @ atoms) ** 2))

    def _learn(self, X: Table, groups: Groups, lam: float, tolerance: float) -> Dictionary:
        options = {
            name: getattr(self, name) for name in ("alpha", "nonnegative", "classes", "seed", "max_steps")
        }
        # The loss is a mean over the cells, which the shorter table has fewer of.
        share = len(short := self._shortened(X)) / len(X)
        with jax.enable_x64(True):
            found = learn_dictionary(
                short, groups, lam / share, atoms=self.n_components, tolerance=tolerance, **options
            )
        found = jax.device_get(found)
        return replace(found, objective=found.objective * share)

    def _shortened(self, X: Table) -> Table:
        """A square root of `X.T @ X`. It has the same atoms as `X`, since codes of either sign can be rotated."""
        if self.nonnegative or X.shape[1] > min(len(X) / 2, _MOST_SHORTENED):
            return X
        values, vectors = np.linalg.eigh(X.T @ X)
        return np.sqrt(np.maximum(values, 0))[:, None] * vectors.T

    def _choose_lam(self, X: Table, groups: Groups) -> float:
        folds, groups = self._split(np.ones(len(X))), without_negligible_weights(groups)
        if self.lams is None:
            _, values, directions = np.linalg.svd(X - self.mean_, full_matrices=False)
            norm = np.sum(groups.norms(directions[0]) ** self.alpha) ** (1 / self.alpha)
            lams = _LAM_SHARES * values[0] / (2 * X.size * (norm or 1))
        else:
            lams = check_lams(self.lams)
        errors, tolerance = [], max(self.tolerance, _FOLD_TOLERANCE)
        for train, test in folds:
            centred = X - self._centre(X[train > 0])
            rows = centred * np.sqrt(train / train.mean())[:, None]
            fits = (self._learn(rows, groups, lam, tolerance) for lam in lams)
            errors.append([self._error(centred[test > 0], found.atoms) for found in fits])
        return self._record(Choice(None), lams, np.transpose(errors)).best


def _normalized(atoms: Float[np.ndarray, "atoms columns"]) -> Float[np.ndarray, "atoms columns"]:
    """The longest first, each of length one and with its largest entry positive."""
    lengths = np.linalg.norm(atoms, axis=1)
    signs = np.sign(atoms[np.arange(len(atoms)), np.abs(atoms).argmax(axis=1)])
    scaled = atoms * (signs / np.where(lengths > 0, lengths, 1))[:, None]
    return np.where(scaled != 0, scaled, 0.0)[np.argsort(-lengths, kind="stable")]
