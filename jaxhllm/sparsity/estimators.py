"""Structured linear and logistic regression as scikit-learn estimators."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Float

from jaxhllm.hierarchical.options import check_number
from jaxhllm.sparsity.inputs import GroupsLike, as_groups, check_lams
from jaxhllm.sparsity.linear import (
    MAX_STEPS,
    Follower,
    LinearPath,
    LinearSolverName,
    checked_data,
    intersected_path,
    warn_unless_converged,
)
from jaxhllm.sparsity.newton import Data, LossName
from jaxhllm.sparsity.optimum import Form
from jaxhllm.sparsity.scikit import base, folds, multiclass, validation

Lams = Float[np.ndarray, " lams"]

# Held-out losses only have to rank the lams.
_FOLD_TOLERANCE = 1e-5


class _Linear(base.BaseEstimator):
    _loss: ClassVar[LossName]

    def __init__(
        self,
        groups: GroupsLike = None,
        *,
        lam: float | None = None,
        lams: Sequence[float] | int = 50,
        cv: Any = 5,
        form: Form = "plain",
        fit_intercept: bool = True,
        solver: LinearSolverName = "auto",
        tol: float = 1e-8,
        max_iter: int = MAX_STEPS,
    ) -> None:
        self.groups = groups
        self.lam = lam
        self.lams = lams
        self.cv = cv
        self.form: Form = form
        self.fit_intercept = fit_intercept
        self.solver: LinearSolverName = solver
        self.tol = tol
        self.max_iter = max_iter

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit(self, X: Any, y: np.ndarray, sample_weight: Any) -> Self:
        data = checked_data(X, y, sample_weight, self._loss, self.fit_intercept)
        if self.lam is None:
            self.lams_ = self._grid(data, self.lams) if isinstance(self.lams, int) else check_lams(self.lams)
            self.cv_losses_ = self._held_out_losses(data, self.lams_)
            self.lam_ = float(self.lams_[self.cv_losses_.mean(axis=1).argmin()])
        else:
            self.lam_ = check_number("lam", self.lam)
        path = self._path(data, np.array([self.lam_]), self.tol)
        warn_unless_converged(path)
        self.coef_, self.intercept_ = path.coefs[0], float(path.intercepts[0])
        self.objective_, self.gap_ = float(path.objectives[0]), float(path.gaps[0])
        self.n_iter_ = max(int(path.steps[0]), 1)
        return self

    def _follower(self, data: Data, groups: GroupsLike, tolerance: float) -> Follower:
        return Follower(
            data, as_groups(groups, data.X.shape[1]), self.form, self.solver, tolerance, self.max_iter
        )

    def _grid(self, data: Data, count: int) -> Lams:
        return self._follower(data, self.groups, self.tol).grid(count)

    def _path(self, data: Data, lams: Lams, tolerance: float) -> LinearPath:
        return self._follower(data, self.groups, tolerance).path(lams, gaps=len(lams) == 1)

    def _held_out_losses(self, data: Data, lams: Lams) -> Float[np.ndarray, "lams folds"]:
        """Folds are row weights, so they share the data and the compiled programs."""
        losses, sizes = [], []
        counted = np.flatnonzero(data.weights) if np.isscalar(self.cv) else np.arange(len(data.y))
        for rows in folds(self.cv, counted, data.y[counted] if data.logistic else None):
            train, test = (data.weights * np.bincount(counted[part], minlength=len(data.y)) for part in rows)
            fold = checked_data(data.X, data.y, train, self._loss, data.intercept)
            path = self._path(fold, lams, max(self.tol, _FOLD_TOLERANCE))
            scored = replace(data, weights=test)
            losses.append([scored.loss(column) for column in (data.X @ path.coefs.T + path.intercepts).T])
            sizes.append(test.sum())
        # Each fold counts by its weight, so the mean over folds is the mean over held-out rows.
        return np.transpose(losses) / np.mean(sizes)

    def _checked(self, X: Any, y: Any, **options: Any) -> Any:
        return validation.validate_data(self, X, y, accept_sparse="csc", dtype=np.float64, **options)

    def _predictions(self, X: Any) -> Float[np.ndarray, " rows"]:
        validation.check_is_fitted(self)
        X = validation.validate_data(self, X, accept_sparse=("csr", "csc"), reset=False)
        return X @ self.coef_ + self.intercept_


class StructuredLasso(base.RegressorMixin, _Linear):
    """Minimises the mean of `(y - X @ coef_ - intercept_)**2 / 2`, plus `lam` times the sum of the groups' norms.

    `groups` lists column indices and may overlap. Zeros are unions of groups. A column in no group is not
    penalised, and without groups this is the lasso. Columns are not standardised. With `lam=None`, `cv`
    folds choose `lam_` among `lams`, which are values or a count. `objective_` is within `gap_` of the minimum.

    >>> X, y = [[1, 0], [-1, 0], [0, 1], [0, -1]], [4, -4, 1, -1]
    >>> StructuredLasso([[0, 1], [1]], lam=1.0).fit(X, y).coef_.round(6).tolist()
    [2.0, 0.0]
    """

    _loss = "squared"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = self._checked(X, y, y_numeric=True)
        return self._fit(X, y, sample_weight)

    def predict(self, X: Any) -> Float[np.ndarray, " rows"]:
        return self._predictions(X)


class IntersectedLasso(StructuredLasso):
    """Least squares on the columns that a `StructuredLasso` keeps under every one of several families of groups.

    `groups` is the list of families, such as `direction_groups(shape)`. It recovers runs and convex shapes
    from fewer rows than one fit under all the groups. `objective_` is the loss of the least-squares fit.
    """

    def _families(self) -> list[GroupsLike]:
        families = [None] if self.groups is None else self.groups
        if not isinstance(families, Sequence) or not families:
            raise ValueError(
                "IntersectedLasso takes a list of families of groups, such as direction_groups(shape)."
            )
        return list(families)  # pyright: ignore[reportReturnType]

    def _grid(self, data: Data, count: int) -> Lams:
        return min((self._follower(data, own, self.tol).grid(count) for own in self._families()), key=max)

    def _path(self, data: Data, lams: Lams, tolerance: float) -> LinearPath:
        return intersected_path([self._follower(data, own, tolerance) for own in self._families()], lams)


class StructuredLogistic(base.ClassifierMixin, _Linear):
    """`StructuredLasso` for two classes, with the mean logistic loss. `coef_` is a vector, for `classes_[1]`.

    >>> X, y = [[0, 1], [1, 1], [2, 0], [3, 1]], ["no", "no", "yes", "yes"]
    >>> StructuredLogistic([[0, 1], [1]], lam=0.1).fit(X, y).predict([[3, 0]]).tolist()
    ['yes']
    """

    _loss = "logistic"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = self._checked(X, y)
        multiclass.check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) > 2:
            raise ValueError(
                f"Only binary classification is supported, but y has {len(classes)} classes. "
                "Wrap this estimator in sklearn.multiclass.OneVsRestClassifier."
            )
        self._fit(X, codes, sample_weight)
        self.classes_ = classes
        return self

    def decision_function(self, X: Any) -> Float[np.ndarray, " rows"]:
        """The log-odds of `classes_[1]`."""
        return self._predictions(X)

    def predict_log_proba(self, X: Any) -> Float[np.ndarray, "rows 2"]:
        return -np.logaddexp(0, np.outer(self.decision_function(X), [1, -1]))

    def predict_proba(self, X: Any) -> Float[np.ndarray, "rows 2"]:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        positive = self.decision_function(X) > 0
        return self.classes_[positive.astype(int)]


class L1Logistic(StructuredLogistic):
    """Logistic regression with the penalty `lam * sum(abs(coef_))` and a free intercept. `X` may be sparse.

    scikit-learn's `C` is `1 / (rows * lam)`. With `solver="accelerated"`, FISTA minimises each Newton model.

    >>> X, y = [[0, 1], [1, 1], [2, 0], [3, 1]], [0, 0, 1, 1]
    >>> (L1Logistic(lam=0.1).fit(X, y).coef_ != 0).tolist()
    [True, False]
    """

    def __init__(
        self,
        *,
        lam: float | None = None,
        lams: Sequence[float] | int = 50,
        cv: Any = 5,
        fit_intercept: bool = True,
        solver: LinearSolverName = "auto",
        tol: float = 1e-8,
        max_iter: int = MAX_STEPS,
    ) -> None:
        super().__init__(
            lam=lam, lams=lams, cv=cv, fit_intercept=fit_intercept, solver=solver, tol=tol, max_iter=max_iter
        )
