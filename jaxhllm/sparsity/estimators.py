"""Structured linear and logistic regression as scikit-learn estimators."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Float

from jaxhllm._util.checks import check_number
from jaxhllm.data.matrices import Matrix, read_weights
from jaxhllm.estimators.base import ClassifierMixin, RegressorMixin, Tags
from jaxhllm.losses.logistic import logistic_loss
from jaxhllm.penalties.groups import Groups
from jaxhllm.sparsity.groups import GroupsLike
from jaxhllm.sparsity.linear import (
    MAX_STEPS,
    Lams,
    LinearPath,
    LinearProblem,
    LinearSolverName,
    intersected_path,
    warn_unless_converged,
)
from jaxhllm.sparsity.penalized import Form
from jaxhllm.sparsity.regression import LossName, PerRow, Regression
from jaxhllm.sparsity.tuning import CrossValidated
from jaxhllm.tuning.choose import Choice
from jaxhllm.tuning.path import check_lams

# Held-out losses only have to rank the lams.
_FOLD_TOLERANCE = 1e-5
# A few columns in large units can use up the whole grid, so it is extended by a power of ten at a time.
_EXTENSION, _MOST_EXTENSIONS = np.geomspace(1, 0.1, 13)[1:], 8
# It ends once this share of the possible nonzeros has entered, and its last lam gains less than this share.
_FILLED, _LEAST_GAIN = 1 / 3, 1e-4


@dataclass(kw_only=True, repr=False, eq=False)
class _Linear(CrossValidated):
    lams: Sequence[float] | int = 50
    fit_intercept: bool = True
    solver: LinearSolverName = "auto"
    tolerance: float = 1e-9
    max_steps: int = MAX_STEPS

    _loss: ClassVar[LossName]
    _accepts_sparse = True

    def _families(self) -> Sequence[GroupsLike]:
        """The sets of groups that are each fitted. Only `IntersectedLasso` has more than one."""
        return [getattr(self, "groups", None)]

    def _path(self, problems: list[LinearProblem], lams: Lams) -> LinearPath:
        return problems[0].path(lams, gaps=len(lams) == 1)

    def _fit(self, X: Matrix, y: np.ndarray, sample_weight: Any) -> Self:
        data = Regression.read(X, y, read_weights(sample_weight, len(y)), self._loss, self.fit_intercept)
        check_number("tolerance", self.tolerance, positive=True)
        families = [self._checked_groups(groups) for groups in self._families()]
        self.lam_ = self._choose_lam(data, families) if self.lam is None else check_number("lam", self.lam)
        path = self._path(self._problems(data, families, self.tolerance), np.array([self.lam_]))
        warn_unless_converged(path)
        self.coef_, self.intercept_ = path.coefs[0], float(path.intercepts[0])
        self.objective_, self.gap_ = float(path.objectives[0]), float(path.gaps[0])
        self.n_iter_ = int(path.steps[0])
        return self

    def _problems(self, data: Regression, families: list[Groups], tolerance: float) -> list[LinearProblem]:
        form: Any = getattr(self, "form", "plain")
        return [
            LinearProblem(data, groups, form, self.solver, tolerance, self.max_steps) for groups in families
        ]

    def _choose_lam(self, data: Regression, families: list[Groups]) -> float:
        folds, choice = self._split(data.weights, data.y if data.logistic else None), Choice(None)
        if isinstance(self.lams, int | np.integer):
            grids = [problem.grid(self.lams) for problem in self._problems(data, families, self.tolerance)]
            lams, extensions = min(grids, key=max), _MOST_EXTENSIONS * (self.lams > 1)
        else:
            lams, extensions = check_lams(self.lams), 0
        # Each fold counts by its weight, so that the mean over folds is the mean over held-out rows.
        mean_weight = np.mean([test.sum() for _, test in folds])
        for _ in range(1 + extensions):
            losses, filled = zip(
                *(self._score_fold(data, families, *fold, lams) for fold in folds), strict=True
            )
            choice = self._record(choice, lams, np.transpose(losses) / mean_weight)
            gaining = choice.scores[-1] < (1 - _LEAST_GAIN) * min(choice.scores[:-1], default=0)
            if np.mean(filled) >= _FILLED and not gaining:
                break
            lams = lams[-1] * _EXTENSION
        return choice.best

    def _score_fold(
        self, data: Regression, families: list[Groups], train: PerRow, test: PerRow, lams: Lams
    ) -> tuple[list[float], float]:
        """The held-out loss at each lam, and the share of the possible nonzeros that the last fit has."""
        fold = Regression.read(data.X, data.y, train, self._loss, data.intercept)
        path = self._path(self._problems(fold, families, max(self.tolerance, _FOLD_TOLERANCE)), lams)
        losses = map(replace(data, weights=test).loss, (data.X @ path.coefs.T + path.intercepts).T)
        return list(losses), np.count_nonzero(path.coefs[-1]) / min(np.count_nonzero(train), data.X.shape[1])


@dataclass(repr=False, eq=False)
class _Grouped(_Linear):
    groups: GroupsLike = None
    _: KW_ONLY
    form: Form = "plain"


class StructuredLasso(RegressorMixin, _Grouped):
    """Minimises the mean of `(y - X @ coef_ - intercept_)**2 / 2`, plus `lam` times the sum of the groups' norms.

    Zeros are unions of groups. Columns are not standardised. The fitted `objective_` is within `gap_` of the
    minimum. Cross-validation chooses `lam_` among `lams_`, by `cv_losses_`.

    Args:
        groups: As in `as_groups`, by index or by a frame's column names. Without groups this is the lasso.
        lam: The strength of the penalty. None chooses it.
        lams: The lams to choose among, or the length of a grid that is extended as far as needed.
        folds: A number of folds, or a scikit-learn splitter.
        seed: It shuffles the folds.
        fit_intercept: Whether to fit one. It is not penalised.
        form, solver, tolerance, max_steps: As in `linear_path`.

    >>> X, y = [[1, 0], [-1, 0], [0, 1], [0, -1]], [4, -4, 1, -1]
    >>> StructuredLasso([[0, 1], [1]], lam=1.0).fit(X, y).coef_.round(6).tolist()
    [2.0, 0.0]
    """

    _loss = "squared"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Set `coef_` and `intercept_`.

        Args:
            X: A dense or sparse table of numbers.
            y: A number for each row.
            sample_weight: The weight of each row.

        Returns:
            This estimator.

        >>> StructuredLasso(lam=1.0).fit([[1.0], [-1.0]], [3.0, -3.0]).coef_.round(6).tolist()
        [2.0]
        """
        X = self._training_features(X)
        return self._fit(X, self._target(y, X.shape[0]), sample_weight)

    def predict(self, X: Any) -> PerRow:
        """Predict `y`.

        Args:
            X: Rows with the columns of the fit.

        Returns:
            `X @ coef_ + intercept_`.

        >>> StructuredLasso(lam=1.0).fit([[1.0], [-1.0]], [3.0, -3.0]).predict([[2.0]]).round(6).tolist()
        [4.0]
        """
        return self._features(X) @ self.coef_ + self.intercept_


class IntersectedLasso(StructuredLasso):
    """Least squares on the columns that a `StructuredLasso` keeps under every one of several families of groups.

    It recovers runs and convex shapes from fewer rows than one fit under all the groups. `groups` is the list
    of families, such as `direction_groups(shape)`, and the other parameters are those of `StructuredLasso`.
    `objective_` is the loss of the least-squares fit.

    >>> X, y = [[1, 0], [-1, 0], [0, 1], [0, -1]], [4, -4, 1, -1]
    >>> IntersectedLasso([[[0, 1], [1]]], lam=1.0).fit(X, y).coef_.round(6).tolist()
    [4.0, 0.0]
    """

    def _families(self) -> Sequence[GroupsLike]:
        families: Any = [None] if self.groups is None else self.groups
        if not isinstance(families, Sequence) or not families:
            raise ValueError("IntersectedLasso takes a list of families, such as direction_groups(shape).")
        return families

    def _path(self, problems: list[LinearProblem], lams: Lams) -> LinearPath:
        return intersected_path(problems, lams)


class _Logistic(ClassifierMixin, _Linear):
    _loss = "logistic"

    def __sklearn_tags__(self) -> Tags:
        tags: Any = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Set `coef_`, `intercept_` and `classes_`.

        Args:
            X: A dense or sparse table of numbers.
            y: One of two labels for each row.
            sample_weight: The weight of each row.

        Returns:
            This estimator.

        >>> L1Logistic(lam=0.25).fit([[-1.0], [1.0]], ["no", "yes"]).coef_.round(3).tolist()
        [1.099]
        """
        X = self._training_features(X)
        self.classes_, codes = self._classes(y, X.shape[0])
        if len(self.classes_) > 2:
            raise ValueError(
                f"Only binary classification is supported, but y has {len(self.classes_)} classes. "
                "Wrap this estimator in sklearn.multiclass.OneVsRestClassifier."
            )
        return self._fit(X, codes, sample_weight)

    def decision_function(self, X: Any) -> PerRow:
        """Predict log-odds.

        Args:
            X: Rows with the columns of the fit.

        Returns:
            For each row, those of `classes_[1]`.

        >>> model = L1Logistic(lam=0.25).fit([[-1.0], [1.0]], ["no", "yes"])
        >>> model.decision_function([[2.0]]).round(3).tolist()
        [2.197]
        """
        return self._features(X) @ self.coef_ + self.intercept_

    def predict_log_proba(self, X: Any) -> Float[np.ndarray, "rows 2"]:
        """The logarithm of `predict_proba`, which keeps tiny probabilities apart.

        Args:
            X: Rows with the columns of the fit.

        Returns:
            A column for each of `classes_`.

        >>> model = L1Logistic(lam=0.25).fit([[-1.0], [1.0]], ["no", "yes"])
        >>> model.predict_log_proba([[1000.0]])[0, 0].round().item()
        -1099.0
        """
        return -logistic_loss(self.decision_function(X)[:, None], np.array([0, 1]))

    def predict_proba(self, X: Any) -> Float[np.ndarray, "rows 2"]:
        """Predict the probability of each class.

        Args:
            X: Rows with the columns of the fit.

        Returns:
            A column for each of `classes_`.

        >>> model = L1Logistic(lam=0.25).fit([[-1.0], [1.0]], ["no", "yes"])
        >>> model.predict_proba([[1.0]]).round(3).tolist()
        [[0.25, 0.75]]
        """
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """Predict `y`.

        Args:
            X: Rows with the columns of the fit.

        Returns:
            The more probable class of each row.

        >>> model = L1Logistic(lam=0.25).fit([[-1.0], [1.0]], ["no", "yes"])
        >>> model.predict([[-3.0], [0.5]]).tolist()
        ['no', 'yes']
        """
        positive = self.decision_function(X) > 0
        return self.classes_[positive.astype(int)]


class StructuredLogistic(_Logistic, _Grouped):
    """`StructuredLasso` for two classes, with the mean logistic loss. `coef_` is a vector, for `classes_[1]`.

    >>> X, y = [[0, 1], [1, 1], [2, 0], [3, 1]], ["no", "no", "yes", "yes"]
    >>> StructuredLogistic([[0, 1], [1]], lam=0.1).fit(X, y).predict([[3, 0]]).tolist()
    ['yes']
    """


class L1Logistic(_Logistic):
    """Logistic regression with the penalty `lam * sum(abs(coef_))`. scikit-learn's `C` is `1 / (rows * lam)`.

    It takes the parameters of `StructuredLasso`, but for `groups` and `form`. With `solver="accelerated"`,
    FISTA minimises each Newton model.

    >>> X, y = [[0, 1], [1, 1], [2, 0], [3, 1]], [0, 0, 1, 1]
    >>> (L1Logistic(lam=0.1).fit(X, y).coef_ != 0).tolist()
    [True, False]
    """
