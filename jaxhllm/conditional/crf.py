"""The hierarchical conditional random field, as a scikit-learn estimator."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import pad
from jaxhllm._util.checks import check_count, check_number
from jaxhllm._util.floats import working_in
from jaxhllm.conditional.folds import sampling_units
from jaxhllm.conditional.labels import (
    MultiLabelClassifier,
    as_row,
    classes_of,
    for_each_label,
    form_of,
    in_form,
    require_discrete,
)
from jaxhllm.conditional.model import conditional_parts, constant_model, for_each_row, read_conditional
from jaxhllm.conditional.saving import read_parameters, require_scaling, write_estimator
from jaxhllm.conditional.scaling import Scaling
from jaxhllm.conditional.tuning import tune
from jaxhllm.data.declarations import Declarations
from jaxhllm.data.matrices import read_weights
from jaxhllm.data.survey import read_survey
from jaxhllm.data.table import Dataset, with_features
from jaxhllm.data.variables import MAX_NOMINAL_NUMBERS
from jaxhllm.estimators.base import check_is_fitted
from jaxhllm.factors.layout import Parameterization
from jaxhllm.hierarchical.capacity import FEW_ROWS
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.export import to_conditional_model
from jaxhllm.hierarchical.learner.convergence import warn_unless_converged
from jaxhllm.hierarchical.working_set import initial_state, optimize
from jaxhllm.io.archive import Archive, FilePath, require_known, saving
from jaxhllm.io.codecs import decode, encode
from jaxhllm.losses.catalog import LossName
from jaxhllm.model.conditional import ConditionalModel
from jaxhllm.model.model import Model
from jaxhllm.model.report import Report, Selection
from jaxhllm.tuning.splits import Folds

# Two penalties are chosen on the same folds, so as many are scored as hold this many rows: more than `fit` needs.
_ENOUGH_SCORED = 500
# Short tables with fewer features are padded to this many, so that they share their compiled programs.
_FEW_FEATURES = 32


@dataclass(kw_only=True, repr=False, eq=False)
class HierarchicalCRF(MultiLabelClassifier):
    """Predict several labels at once, and learn how they interact given the features.

    `log p(y | x)` is a hierarchical log-linear model of the labels whose main effects are linear in the
    standardised features.

    Args:
        lam: The penalty on terms. None chooses it by held-out likelihood.
        feature_ridge: The ridge on the slopes of the main effects. None chooses it too.
        feature_terms: Whether the terms' tables are also linear in the features.
        max_order, loss, parameterization, folds, seed: As in `jaxhllm.fit`.

    >>> random = np.random.default_rng(0)
    >>> X = random.normal(size=(200, 2))
    >>> first = X[:, 0] + random.normal(size=200) > 0
    >>> Y = np.stack([first, first ^ (random.random(200) < 0.1)], axis=1).astype(int)
    >>> crf = HierarchicalCRF(lam=0.02, feature_ridge=0.01).fit(X, Y)
    >>> crf.terms_, crf.predict([[2.0, 0.0], [-2.0, 0.0]]).tolist()
    ([(0, 1)], [[1, 1], [0, 0]])
    """

    lam: float | None = None
    feature_ridge: float | None = None
    feature_terms: bool = False
    max_order: int | None = None
    loss: LossName = "auto"
    parameterization: Parameterization = "full"
    folds: int = 5
    seed: int = 0

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the terms and their weights.

        Args:
            X: A row of numbers for each observation.
            y: A column for each label, with any levels, or a vector for a single label.
            sample_weight: A weight for each row.

        Returns:
            The estimator.
        """
        lam = None if self.lam is None else check_number("lam", self.lam)
        ridge = None if self.feature_ridge is None else check_number("feature_ridge", self.feature_ridge)
        check_count("folds", self.folds, least=2)
        features = self._training_features(X)
        labels, weights = self._label_table(y, len(features)), read_weights(sample_weight, len(features))
        for _, column in labels.items():
            require_discrete(column, MAX_NOMINAL_NUMBERS)
        dataset = with_features(
            read_survey(labels, weights, declarations=Declarations(nominal=list(labels))), features
        )
        scaling = Scaling.standard(features, dataset.counts)
        dataset = replace(dataset, features=(features - scaling.centre) / scaling.scale)
        if max(dataset.variables.sizes) == 1:
            self.model_, ridge, selection = constant_model(dataset, lam or 0.0), ridge or 0.0, None
        else:
            with working_in():
                self.model_, ridge, selection = self._optimize(dataset, lam, ridge)
        self.mean_, self.scale_ = scaling
        warn_unless_converged([self.model_.intercept])
        self._describe(ridge, selection, form_of(y))
        return self

    def predict(self, X: Any) -> Any:
        """The jointly most probable labels.

        Args:
            X: Rows of features.

        Returns:
            Each row's labels, in the form of the `y` that was fitted.
        """
        return in_form(self._predict(X), self._form, X)

    def predict_proba(self, X: Any) -> Any:
        """The marginal probabilities of the labels.

        Args:
            X: Rows of features.

        Returns:
            For each label, an array with the probability of each of its `classes_` in each row.
        """
        features = self._standardised(X)
        shares = for_each_row(ConditionalModel.marginals, self.model_, features)
        sizes = self.model_.intercept.variables.sizes
        return for_each_label([shares[:, label, :size] for label, size in enumerate(sizes)], self._form)

    def log_prob(self, X: Any, y: Any) -> Float[np.ndarray, " rows"]:
        """The log-likelihood of labels. It raises a ValueError unless `exact_`.

        Args:
            X, y: As in `fit`.

        Returns:
            `log p(y | x)` of each row.
        """
        features, codes = self._rows(X, y)
        if not self.exact_:
            raise ValueError("The labels are too densely linked for an exact log_prob. Use pseudo_log_prob.")
        return for_each_row(ConditionalModel.log_prob, self.model_, features, codes)

    def pseudo_log_prob(self, X: Any, y: Any) -> Float[np.ndarray, " rows"]:
        """The pseudo-log-likelihood of labels, which works for any number of them.

        Args:
            X, y: As in `fit`.

        Returns:
            For each row, the sum over labels of `log p(label | x, all other labels)`.
        """
        return for_each_row(ConditionalModel.pseudo_log_prob, self.model_, *self._rows(X, y))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of `predict`.

        Args:
            X, y, sample_weight: As in `fit`.

        Returns:
            The share of rows whose labels are all right.
        """
        predicted = self._predict(X)
        true = self._label_table(y, len(predicted))
        if set(true.columns) != set(predicted.columns):
            raise ValueError(f"y must have {len(predicted)} rows, and the labels {list(predicted.columns)}.")
        right = predicted.to_numpy(object) == true[predicted.columns].to_numpy(object)
        return float(np.average(right.all(axis=1), weights=sample_weight))

    def model_at(self, x: Any) -> Model:
        """The distribution of one row's labels.

        Args:
            x: One row of features.

        Returns:
            A `Model` with a column for each label, and all the usual queries.
        """
        model = self.model_.model(self._standardised(as_row(x))[0])
        return Model(model.variables, model.factors, self.model_.intercept.report)

    def save(self, file: FilePath) -> None:
        """Write the estimator to the path `file`, which `load` opens. An existing file survives a failed write."""
        check_is_fitted(self)
        fitted = {
            "feature_ridge": self.feature_ridge_,
            "feature_names": tuple(self._feature_names or ()),
            "form": self._form,
            "selection": self.report_.selection,
        }
        with saving():
            sections, arrays = conditional_parts(self.model_)
            sections["fitted"] = {name: encode(value, Report) for name, value in fitted.items()}
        write_estimator(file, self, sections, arrays | {"mean": self.mean_, "scale": self.scale_})

    def _optimize(
        self, dataset: Dataset, lam: float | None, ridge: float | None
    ) -> tuple[ConditionalModel, float, Selection | None]:
        assert dataset.features is not None
        rows, features = dataset.features.shape
        if rows <= FEW_ROWS and features <= _FEW_FEATURES and not self.feature_terms:
            dataset = replace(dataset, features=pad(dataset.features.T, _FEW_FEATURES).T)
        design = Design.of(
            dataset,
            feature_terms=self.feature_terms,
            max_order=self.max_order,
            loss=self.loss,
            parameterization=self.parameterization,
            seed=self.seed,
        )
        if lam is None or ridge is None:
            units = sampling_units(dataset.features, dataset.codes, dataset.counts)
            merged = units.merged(design.data.places, len(design.data.rows.counts))
            folds = Folds.split(merged, self.folds, self.seed, "auto", _ENOUGH_SCORED)
            optimum, ridge, selection = tune(initial_state(design, folds.counts), folds, lam, ridge)
        else:
            state, selection = replace(initial_state(design), feature_ridge=ridge), None
            (optimum,) = optimize(state, [lam]).iterates
        model = to_conditional_model(optimum, ridge)
        return replace(model, main_slopes=model.main_slopes[:features]), ridge, selection

    def _describe(self, ridge: float, selection: Selection | None, form: str) -> None:
        """Set the attributes that follow from the fitted model."""
        intercept = self.model_.intercept
        self.lam_, self.feature_ridge_, self.terms_ = intercept.lam, ridge, intercept.terms
        self.report_, self._form = replace(intercept.report, selection=selection), form
        self.classes_ = for_each_label(classes_of(intercept.variables), form)
        self.exact_ = self.model_.exact

    def _standardised(self, X: Any) -> Float[np.ndarray, "rows covariates"]:
        return (self._features(X) - self.mean_) / self.scale_

    def _predict(self, X: Any) -> Any:
        features = self._standardised(X)
        return self.model_.intercept.decode(for_each_row(ConditionalModel.mode, self.model_, features))

    def _rows(
        self, X: Any, y: Any
    ) -> tuple[Float[np.ndarray, "rows covariates"], Int[np.ndarray, "rows labels"]]:
        features = self._standardised(X)
        return features, self.model_.intercept.encode(self._label_table(y, len(features)))


def restore(archive: Archive) -> HierarchicalCRF:
    crf, sections = HierarchicalCRF(), dict(archive.sections)
    read_parameters(archive, crf)
    del sections["parameters"]
    fitted = {name: decode(value, Report) for name, value in sections.pop("fitted").items()}
    require_known(fitted, ("feature_ridge", "feature_names", "form", "selection"), "a fit with the property")
    crf.model_ = read_conditional(archive._replace(sections=sections))
    crf._remember_columns(len(crf.model_.main_slopes), fitted["feature_names"])
    crf.mean_, crf.scale_ = require_scaling(archive.array("mean"), archive.array("scale"), crf.n_features_in_)
    crf._describe(fitted["feature_ridge"], fitted["selection"], fitted["form"])
    return crf
