"""Log-linear models as scikit-learn estimators."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm._util.checks import check_choice
from jaxhllm.data.columns import are_codes
from jaxhllm.data.declarations import Declarations
from jaxhllm.data.frames import as_frame, has_no_names
from jaxhllm.data.matrices import check_shape, column_names, read_weights
from jaxhllm.data.table import TableLike
from jaxhllm.data.variables import factorize
from jaxhllm.estimators.base import ClassifierMixin, DensityMixin, Estimator, Tags, check_is_fitted
from jaxhllm.hierarchical.learner.fit import fit

UnknownPolicy = Literal["rare", "error"]
# A level that training never showed counts as this much of one observation.
_UNSEEN_COUNT = 0.5


@dataclass(kw_only=True, repr=False, eq=False)
class _LogLinear(Estimator):
    lam: float | None = None
    goal: str = "prediction"
    loss: str = "auto"
    parameterization: str = "auto"
    degree: Any = None
    penalty: str = "hierarchical"
    max_order: int | None = None
    ridge: float = 0.0
    tally: Hashable = None
    effort: float = 1.0
    missing: str = "use"
    ordinal: Any = None
    nominal: Any = None
    numeric: Any = None
    ignore: Any = None
    seed: int = 0
    unknown: UnknownPolicy = "rare"

    _accepts_sparse = True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = tags.input_tags.allow_nan = True
        return tags

    def _fit(self, X: TableLike, table: pd.DataFrame, counts: Any, *, labels: int) -> Self:
        """Fit a table that has the columns of `X`, and then `labels` more that are no features."""
        options, count = self.get_params(), table.shape[1] - labels
        check_choice("unknown", options.pop("unknown"), UnknownPolicy)
        declarations, features = Declarations.of(self), list(table.columns[:count])
        if labels or has_no_names(X):
            keywords = declarations.by_column(features)[0]
            default = "nominal" if has_no_names(X) and are_codes(table.iloc[:, :count]) else None
            nominal = [
                name for place, name in enumerate(features) if keywords.get(place, default) == "nominal"
            ]
            options["nominal"] = [*nominal, *table.columns[count:]]
        # A label is predicted from its conditional, which the pseudo-likelihood has fitted already.
        self.model_ = fit(table, counts=counts, progress=False, refit=False if labels else None, **options)
        # The variables of a cross-table are on its axes.
        names = self.model_.variables.names
        features = features if set(names) <= set(table.columns) else list(names)
        self._remember_columns(len(features), tuple(features))
        return self

    def _known_cells(self, X: TableLike, *, labels: int) -> tuple[pd.DataFrame, Int[np.ndarray, " rows"]]:
        """The rows with gaps in place of levels that training never showed, and how many each row had."""
        check_is_fitted(self)
        frame, variables = _read_frame(X).copy(deep=False), self.model_.variables
        if column_names(X) is None:
            self._check_width(frame.shape[1])
            frame.columns = frame.columns if self._feature_names is None else self._feature_names
        unseen = np.zeros(len(frame), int)
        for variable, place in enumerate(variables.places_in(frame.columns)[: len(variables) - labels]):
            if place is None or self.unknown == "error" or variables.kind(variable) == "numeric":
                continue
            name = frame.columns[place]
            codes, found = factorize(frame[name], name)
            unknown = [
                code for code, label in enumerate(found) if variables.find_code(variable, label) is None
            ]
            if unknown:
                frame[name] = frame[name].astype(object).mask(np.isin(codes, unknown))
                unseen += np.isin(codes, unknown)
        return frame, unseen


class LogLinearModel(DensityMixin, _LogLinear):
    """A density estimator for any table. After `fit`, `model_` is the fitted `Model`.

    Args:
        lam, goal, loss, parameterization, degree, penalty, max_order, ridge, tally, effort, missing, seed: As
            in `hllm.fit`.
        ordinal, nominal, numeric, ignore: Columns whose kinds are not left to their types, as in `hllm.fit`.
        unknown: What to do with a level that the training rows lack, as a test fold may have. With "rare"
            the cell is summed out, and costs the log-probability of half an observation. With "error" it is
            refused.

    >>> rows = [[0, 0]] * 4 + [[1, 1]] * 4 + [[0, 1], [1, 0]]
    >>> LogLinearModel(lam=0.01).fit(rows).model_.terms
    [(0, 1)]
    """

    def fit(self, X: TableLike, y: Any = None, sample_weight: Any = None) -> Self:
        """Set `model_`.

        Args:
            X: A table, as `hllm.fit` takes it.
            y: Ignored.
            sample_weight: The count of each row.

        Returns:
            This estimator.
        """
        frame = _read_frame(X)
        # Only a frame without weights may be a cross-table. With counts, a table is always read as rows.
        may_be_counts = sample_weight is None and not isinstance(X, np.ndarray | list)
        return self._fit(
            X, frame, None if may_be_counts else read_weights(sample_weight, len(frame)), labels=0
        )

    def score_samples(self, X: TableLike) -> Float[np.ndarray, " rows"]:
        """Score each row.

        Args:
            X: Rows with the columns of the fit.

        Returns:
            The log-probabilities, in nats.
        """
        frame, unseen = self._known_cells(X, labels=0)
        rarity = np.log(_UNSEEN_COUNT / (self.model_.report.observations + _UNSEEN_COUNT))
        return self.model_.log_prob(frame, seed=self.seed).to_numpy() + unseen * rarity

    def score(self, X: TableLike, y: Any = None, sample_weight: Any = None) -> float:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Score all rows together.

        Args:
            X: Rows with the columns of the fit.
            y: Ignored.
            sample_weight: The count of each row.

        Returns:
            The mean log-probability, so that higher is better.
        """
        return float(np.average(self.score_samples(X), weights=sample_weight))

    def sample(self, n_samples: int = 1, random_state: Any = None) -> pd.DataFrame:
        """Draw from the model.

        Args:
            n_samples: How many rows.
            random_state: A seed, a NumPy generator, or None for fresh rows.

        Returns:
            The rows.
        """
        check_is_fitted(self)
        return self.model_.sample(n_samples, seed=int(np.random.default_rng(random_state).integers(2**31)))


class LogLinearClassifier(ClassifierMixin, _LogLinear):
    """Predicts `y` from a joint model of `X` and `y`. Missing cells and unseen levels are summed out.

    It takes the parameters of `LogLinearModel`. In the fitted `model_`, the classes are the last column.

    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["even", "odd", "odd", "even"]
    >>> LogLinearClassifier(lam=0.01).fit(X, y).predict([[1, 0]]).tolist()
    ['odd']
    """

    def fit(self, X: TableLike, y: Any, sample_weight: Any = None) -> Self:
        """Set `model_` and `classes_`.

        Args:
            X: A table, as `hllm.fit` takes it.
            y: The class of each row.
            sample_weight: The count of each row.

        Returns:
            This estimator.
        """
        frame, name = _read_frame(X), getattr(y, "name", None) or "y"
        self.classes_, codes = self._classes(y, len(frame))
        while name in frame.columns:
            name = f"{name}_"
        table = frame.copy(deep=False)
        table[name] = pd.Categorical.from_codes(codes, pd.Index(self.classes_))
        return self._fit(X, table, read_weights(sample_weight, len(table)), labels=1)

    def predict_proba(self, X: TableLike) -> Float[np.ndarray, "rows classes"]:
        """Predict the probability of each class.

        Args:
            X: Rows with the columns of the fit.

        Returns:
            A column for each of `classes_`.
        """
        frame, _ = self._known_cells(X, labels=1)
        return self.model_.predict_proba(frame, self.model_.variables.names[-1], seed=self.seed).to_numpy()

    def predict(self, X: TableLike) -> np.ndarray:
        """Predict `y`.

        Args:
            X: Rows with the columns of the fit.

        Returns:
            The most probable class of each row.
        """
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]


def _read_frame(X: TableLike) -> pd.DataFrame:
    """`X` as a frame, refusing what scikit-learn refuses, in its words."""
    if isinstance(X, np.ndarray) and X.dtype.kind == "c":
        raise ValueError("Complex data not supported. Use text, real numbers or booleans.")
    if hasattr(X, "shape"):
        check_shape(X.shape, "X")
    return as_frame(X)
