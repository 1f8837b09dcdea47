"""Estimators of Markov networks, by margin and by likelihood. Subclasses say what an example looks like."""

import warnings
from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm._util.checks import check_count
from jaxhllm.conditional.labels import classes_of, find_labels, for_each_label
from jaxhllm.conditional.saving import require_scaling
from jaxhllm.conditional.scaling import Scaling
from jaxhllm.conditional.structured.base import MaxMargin, Structured
from jaxhllm.conditional.structured.coding import Coding
from jaxhllm.conditional.structured.examples import Examples, stack_labels
from jaxhllm.conditional.structured.networks import Networks, Vector
from jaxhllm.conditional.structured.smooth import likelihood
from jaxhllm.conditional.structured.tasks import NetworkTask, PerExample
from jaxhllm.conditional.structured.training import Solver
from jaxhllm.data.matrices import read_weights
from jaxhllm.data.variables import Variables
from jaxhllm.estimators.base import check_is_fitted
from jaxhllm.factors.tensors import pack_tables
from jaxhllm.inference.batches import States
from jaxhllm.io.archive import Archive, require
from jaxhllm.io.codecs import decode, encode
from jaxhllm.model.model import Model
from jaxhllm.model.saved_variables import decode_variables, encode_variables


@dataclass(kw_only=True, repr=False, eq=False)
class NetworkEstimator(Structured):
    intercept: bool = True
    standardize: bool = True

    _accepts_sparse = True

    def predict(self, X: Any) -> Any:
        """The labels with the highest joint score.

        Args:
            X: Examples, as in `fit`.

        Returns:
            Each example's labels, in the form of the `y` that was fitted.

        >>> from jaxhllm.conditional import ChainCRF
        >>> X, y = [[[1.0], [0.0], [0.0]], [[-1.0], [0.0]]], [["a", "a", "a"], ["b", "b"]]
        >>> ChainCRF(lam=0.1).fit(X, y).predict(X)[1].tolist()
        ['b', 'b']
        """
        networks = self._networks(X)
        states = networks.graphs.modes(*networks.potentials(self.weights_))
        return self._as_labels(states // self._coding.hidden_states, networks, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of `predict`.

        Args:
            X, y, sample_weight: As in `fit`.

        Returns:
            The share of all labels that are right.

        >>> from jaxhllm.conditional import ChainCRF
        >>> X, y = [[[1.0], [0.0], [0.0]], [[-1.0], [0.0]]], [["a", "a", "a"], ["b", "b"]]
        >>> ChainCRF(lam=0.1).fit(X, y).score(X, [["a", "a", "a"], ["b", "a"]])
        0.8
        """
        task = self._task(X, y, sample_weight)
        return 1 - float(
            task.counts @ task.errors(self.weights_) / (task.counts @ task.networks.graphs.lengths)
        )

    @property
    def classes_(self) -> Any:
        """The labels, in the order of the states. With several labels, a list with an array for each."""
        return self._for_each_label(classes_of(self._fitted.labels))

    @property
    def coef_(self) -> Any:
        """The slope of each state's score on each feature, in the features' original units."""
        features = self._fitted.features
        return self._for_each_label([slopes[:, :features] / self._scaling.scale for slopes in self._slopes])

    @property
    def intercept_(self) -> Any:
        """Each state's score where all features are zero."""
        features, shifts = self._fitted.features, self._scaling.centre / self._scaling.scale
        return self._for_each_label(
            [self._indicator(slopes, 0) - slopes[:, :features] @ shifts for slopes in self._slopes]
        )

    @property
    def tables_(self) -> dict[Hashable, np.ndarray]:
        """The scores of each kind of factor, with an axis for each of its nodes."""
        layout = self._fitted.layout
        tables = layout.tables(self.weights_[layout.cell_weights])
        return {name: table for (name, _), table in zip(self._coding.kinds, tables, strict=True)}

    @abstractmethod
    def _read(self, X: Any, coding: Coding | None) -> Examples:
        """The examples, for a fit or for an estimator with this coding."""

    def _read_labels(self, y: Any, examples: Examples) -> pd.DataFrame:
        return stack_labels(y, examples.rows)

    def _structure(
        self, examples: Examples, labels: Variables, y: Any, counts: np.ndarray
    ) -> tuple[Examples, dict[str, Any]]:
        """The examples with all their factors, and the fields of the coding that depend on their form."""
        kinds = tuple((name, (0,) * scopes.shape[1]) for name, scopes in examples.factors.items())
        return examples, {"kinds": kinds, "indicators": int(self.intercept)}

    def _as_labels(self, codes: States, networks: Networks, X: Any) -> Any:
        return self._by_example(self.classes_[codes], networks)

    def _by_example(self, values: np.ndarray, networks: Networks) -> Any:
        return np.split(values, np.cumsum(networks.rows)[:-1])

    def _for_each_label(self, values: list[Any]) -> Any:
        return for_each_label(values, self._coding.form or "vector")

    def _fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        hidden_states: int = 1,
        hidden: Any = None,
        max_rounds: int = 1,
    ) -> Self:
        trainer, examples = self._trainer(), self._read(X, None)
        frame, counts = self._read_labels(y, examples), read_weights(sample_weight, len(examples.rows))
        labels, features = find_labels(frame), examples.features.shape[1]
        examples, fields = self._structure(examples, labels, y, counts)
        coding = Coding(
            labels=labels, features=features, names=examples.names, hidden_states=hidden_states, **fields
        )
        scaling = Scaling.identity(features)
        if self.standardize:
            # With no intercept to take it up, a shift of the features would change the model.
            weights = np.repeat(counts, examples.rows)
            scaling = Scaling.except_indicators(examples.features, weights, centred=bool(self.intercept))
        networks, truth = coding.networks(examples, scaling), coding.states(frame)
        if hidden is not None:
            truth += _check_hidden(self._read_labels(hidden, examples), len(truth), hidden_states)
        elif hidden_states > 1:
            truth += _clusters(networks, truth, features, hidden_states, self.seed)
        networks, places = networks.without_empty_columns()
        task = NetworkTask(networks, truth, counts, hidden_states)
        self._train(trainer, task, len(truth), max_rounds if hidden_states > 1 else None)
        self.weights_ = np.bincount(places, self.weights_, coding.layout.size)
        self._set_coding(coding, scaling)
        return self

    def _set_coding(self, coding: Coding, scaling: Scaling) -> None:
        self._coding, self._scaling = coding, scaling
        self._remember_columns(coding.features, coding.names)

    @property
    def _fitted(self) -> Coding:
        check_is_fitted(self)
        return self._coding

    @property
    def _slopes(self) -> list[Float[np.ndarray, "states columns"]]:
        """For each label, its states' weights on the scaled features and then on the indicators."""
        layout = self._fitted.layout
        slopes = self.weights_[: layout.slopes].reshape(layout.columns, len(layout.sizes), layout.states)
        return [slopes[:, label, :size].T for label, size in enumerate(layout.sizes)]

    def _indicator(self, slopes: Float[np.ndarray, "states columns"], index: int) -> np.ndarray:
        coding = self._coding
        return slopes[:, coding.features + index].copy() if coding.indicators else np.zeros(len(slopes))

    def _networks(self, X: Any) -> Networks:
        return self._encoded(self._read(X, self._fitted))

    def _encoded(self, examples: Examples) -> Networks:
        self._check_width(examples.features.shape[1])
        return self._coding.networks(examples, self._scaling)

    def _task(self, X: Any, y: Any, sample_weight: Any = None) -> NetworkTask:
        examples = self._read(X, coding := self._fitted)
        networks, truth = self._encoded(examples), coding.states(self._read_labels(y, examples))
        return NetworkTask(
            networks, truth, read_weights(sample_weight, len(examples.rows)), coding.hidden_states
        )

    def _parts(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        sections, arrays = super()._parts()
        sections["coding"] = encode(replace(self._coding, labels=None), Coding)
        return sections | {"labels": encode_variables(self._coding.labels)}, arrays | self._scaling._asdict()

    def _restore(self, archive: Archive) -> None:
        super()._restore(archive)
        coding = decode(archive.sections["coding"], Coding)
        # The first files had the labels inside the coding, without their dtypes.
        coding = replace(coding, labels=coding.labels or decode_variables(archive.sections["labels"]))
        require(len(self.weights_) == coding.layout.size, "its weights do not fit its labels and features")
        self._set_coding(
            coding, require_scaling(archive.array("centre"), archive.array("scale"), coding.features)
        )


@dataclass(kw_only=True, repr=False, eq=False)
class NetworkSVM(MaxMargin, NetworkEstimator):
    hidden_states: int = 1

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, hidden: Any = None) -> Self:
        """Train for a margin.

        Args:
            X, y: The examples and their labels, in the form that the class describes.
            sample_weight: A weight for each example.
            hidden: In the form of `y`, a hidden state for each node to start from, in place of k-means.

        Returns:
            The estimator.

        >>> from jaxhllm.conditional import ChainSVM
        >>> X, y = [[[1.0], [0.0], [0.0]], [[-1.0], [0.0]]], [["a", "a", "a"], ["b", "b"]]
        >>> ChainSVM(lam=0.1).fit(X, y).report_.converged
        True
        """
        check_count("hidden_states", self.hidden_states)
        return self._fit(X, y, sample_weight, self.hidden_states, hidden, self.max_rounds)

    def predict_hidden(self, X: Any) -> Any:
        """The hidden states of the labelling that `predict` returns.

        Args:
            X: Examples, as in `fit`.

        Returns:
            For each example, a number below `hidden_states` for each node.

        >>> from jaxhllm.conditional import ChainSVM
        >>> X, y = [[[1.0], [0.0], [0.0]], [[-1.0], [0.0]]], [["a", "a", "a"], ["b", "b"]]
        >>> ChainSVM(lam=0.1, hidden_states=2).fit(X, y).predict_hidden(X)[0].shape
        (3,)
        """
        networks = self._networks(X)
        states = networks.graphs.modes(*networks.potentials(self.weights_))
        return self._by_example(states % self._coding.hidden_states, networks)


@dataclass(kw_only=True, repr=False, eq=False)
class NetworkCRF(NetworkEstimator):
    tolerance: float = 1e-4

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train by penalised likelihood.

        Args:
            X, y: The examples and their labels, in the form that the class describes.
            sample_weight: A weight for each example.

        Returns:
            The estimator.

        >>> from jaxhllm.conditional import ChainCRF
        >>> X, y = [[[1.0], [0.0], [0.0]], [[-1.0], [0.0]]], [["a", "a", "a"], ["b", "b"]]
        >>> ChainCRF(lam=0.1).fit(X, y).transitions_.shape
        (2, 2)
        """
        return self._fit(X, y, sample_weight)

    def predict_proba(self, X: Any) -> Any:
        """The marginal probability of each of `classes_` at each node.

        Args:
            X: Examples, as in `fit`.

        Returns:
            A (nodes, classes) array for each example. A multi-label model has a (rows, classes) array for each label.

        >>> from jaxhllm.conditional import ChainCRF
        >>> X, y = [[[1.0], [0.0], [0.0]], [[-1.0], [0.0]]], [["a", "a", "a"], ["b", "b"]]
        >>> ChainCRF(lam=0.1).fit(X, y).predict_proba(X)[1].argmax(axis=1).tolist()
        [1, 1]
        """
        networks = self._networks(X)
        marginals = networks.graphs.marginals(
            *networks.potentials(self.weights_), np.ones(len(networks.rows))
        )[1]
        return self._as_marginals(marginals, networks)

    def log_prob(self, X: Any, y: Any) -> Float[np.ndarray, " examples"]:
        """The log-likelihood of labellings.

        Args:
            X, y: As in `fit`.

        Returns:
            `log p(y | x)` of each example.

        >>> from jaxhllm.conditional import ChainCRF
        >>> X, y = [[[1.0], [0.0], [0.0]], [[-1.0], [0.0]]], [["a", "a", "a"], ["b", "b"]]
        >>> (np.exp(ChainCRF(lam=0.1).fit(X, y).log_prob(X, y)) > 0.5).tolist()
        [True, True]
        """
        return -self._task(X, y).log_losses(self.weights_)

    def model_at(self, x: Any) -> Model:
        """The distribution of one example's labels.

        Args:
            x: One example.

        Returns:
            A `Model` with a column for each node, and all the usual queries.

        >>> from jaxhllm.conditional import ChainCRF
        >>> X, y = [[[1.0], [0.0], [0.0]], [[-1.0], [0.0]]], [["a", "a", "a"], ["b", "b"]]
        >>> ChainCRF(lam=0.1).fit(X, y).model_at(X[0]).terms
        [(0, 1), (1, 2)]
        """
        networks = self._networks(self._as_list(x))
        values, scores = networks.potentials(self.weights_)
        variables = self._nodes(len(scores))
        tables: list[Any] = [((node,), scores[node, :size]) for node, size in enumerate(variables.sizes)]
        for scope, _, start in networks.graphs.graph.factors:
            shape = [variables.sizes[node] for node in scope]
            tables.append((scope, values[start : start + np.prod(shape)].reshape(shape)))
        return Model(variables, pack_tables(tables), self.report_)

    def _as_marginals(self, marginals: np.ndarray, networks: Networks) -> Any:
        return self._by_example(marginals, networks)

    def _as_list(self, x: Any) -> Any:
        return [x]

    def _nodes(self, count: int) -> Variables:
        return Variables(tuple(range(count)), self._coding.labels.levels * count)

    def _solver(self) -> tuple[Solver, float]:
        return likelihood, self.tolerance

    def _held_out_losses(self, task: NetworkTask, weights: Vector) -> PerExample:
        return task.log_losses(weights)


def _check_hidden(frame: pd.DataFrame, nodes: int, hidden_states: int) -> Int[np.ndarray, " nodes"]:
    if frame.size != nodes or not frame.isin(range(hidden_states)).to_numpy().all():
        raise ValueError(f"hidden must have the form of y, with whole numbers from 0 to {hidden_states - 1}.")
    return frame.to_numpy(int).ravel()


def _clusters(networks: Networks, truth: States, features: int, count: int, seed: int | None) -> States:
    """A first hidden state for each node, from k-means on the nodes that have its label."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    truth = truth.reshape(networks.features.shape[0], -1)
    clusters = np.zeros_like(truth)
    # A label with fewer distinct rows than hidden states just leaves some unused.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for label, states in enumerate(truth.T):
            for state in np.unique(states):
                rows = np.flatnonzero(states == state)
                means = KMeans(min(count, len(rows)), n_init=3, random_state=seed)  # pyright: ignore
                clusters[rows, label] = means.fit_predict(networks.features[rows][:, :features])
    return clusters.ravel()
