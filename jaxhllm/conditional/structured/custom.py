"""The structural SVM on any output space, from the user's own features and oracle."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Int
from scipy import sparse

from jaxhllm.conditional.structured.base import MaxMargin, SolverName
from jaxhllm.conditional.structured.examples import as_list, require_same_count
from jaxhllm.conditional.structured.networks import Vector
from jaxhllm.conditional.structured.tasks import PerExample
from jaxhllm.conditional.structured.training import Solver
from jaxhllm.data.matrices import read_weights
from jaxhllm.data.observations import Observations
from jaxhllm.estimators.base import check_is_fitted

# The most examples that a batched function is given at once.
_BATCH = 256
_UNEQUAL_FEATURES = "features must return the same number of values for every input and output."


@dataclass(kw_only=True, repr=False, eq=False)
class StructuredSVM(MaxMargin):
    """A structural SVM for inputs and outputs of any type. The score of `y` is `weights @ features(x, y)`.

    Args:
        features: `features(x, y)` returns a vector, which may be sparse.
        loss: `loss(truth, y)` is the margin that is asked for.
        oracle: `oracle(weights, x, truth)` returns the output with the highest loss plus score, or with the highest
            score if `truth` is None.
        complete: Makes it a latent SVM. Outputs then have a hidden part, which the loss ignores in the truth, and
            `complete(weights, x, truth)` returns the truth with its best hidden part.
        batched: Whether these functions take lists of inputs and outputs, and return a result for each.
        solver: "n_slack", "one_slack" or "frank_wolfe".
        lam, tolerance, max_steps, max_rounds, folds, seed: As in `ChainSVM`.

    >>> def oracle(weights, x, truth):
    ...     return max((-1, 1), key=lambda y: y * weights @ x + (truth is not None and y != truth))
    >>> svm = StructuredSVM(features=lambda x, y: y * x, loss=lambda truth, y: y != truth, oracle=oracle, lam=0.1)
    >>> svm.fit(np.array([[2.0, 1.0], [-1.0, 1.0]]), [1, -1]).predict(np.array([[-3.0, 0.0]]))
    [-1]
    """

    features: Callable[..., Any] | None = None
    loss: Callable[..., Any] | None = None
    oracle: Callable[..., Any] | None = None
    complete: Callable[..., Any] | None = None
    batched: bool = False
    solver: SolverName = "n_slack"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for a margin.

        Args:
            X, y: A list of inputs, and a list of their true outputs.
            sample_weight: A weight for each example.

        Returns:
            The estimator.

        >>> def oracle(weights, x, truth):
        ...     return max((-1, 1), key=lambda y: y * weights @ x + (truth is not None and y != truth))
        >>> svm = StructuredSVM(features=np.multiply, loss=np.not_equal, oracle=oracle, lam=0.1)
        >>> X, y = np.array([[1.0], [-1.0]]), [1, -1]
        >>> svm.fit(X, y).weights_.round(2).tolist()
        [0.5]
        """
        trainer, task = self._trainer(), self._task(X, y, sample_weight)
        if task.losses(task.truths).any():
            raise ValueError(
                "loss(y, y) is not zero for every example. Pass a loss that is zero at the truth."
            )
        self._train(trainer, task, len(task.counts), self.max_rounds if self.complete else None)
        return self

    def predict(self, X: Any) -> list[Any]:
        """The output with the highest score.

        Args:
            X: A list of inputs.

        Returns:
            A list with the oracle's output for each.

        >>> def oracle(weights, x, truth):
        ...     return max((-1, 1), key=lambda y: y * weights @ x + (truth is not None and y != truth))
        >>> svm = StructuredSVM(features=np.multiply, loss=np.not_equal, oracle=oracle, lam=0.1)
        >>> X, y = np.array([[1.0], [-1.0]]), [1, -1]
        >>> svm.fit(X, y).predict(-X)
        [-1, 1]
        """
        check_is_fitted(self)
        return self._call("oracle", (self.weights_,), as_list(X, "X"), None)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """How good `predict` is. Higher is better.

        Args:
            X, y, sample_weight: As in `fit`.

        Returns:
            Minus the mean loss of the predictions.

        >>> def oracle(weights, x, truth):
        ...     return max((-1, 1), key=lambda y: y * weights @ x + (truth is not None and y != truth))
        >>> svm = StructuredSVM(features=np.multiply, loss=np.not_equal, oracle=oracle, lam=0.1)
        >>> X, y = np.array([[1.0], [-1.0]]), [1, -1]
        >>> svm.fit(X, y).score(X, [1, 1])
        -0.5
        """
        check_is_fitted(self)
        task = self._task(X, y, sample_weight)
        return -float(np.average(task.errors(self.weights_), weights=task.counts))

    def _solver(self) -> tuple[Solver, float]:
        if self.solver == "factored_dual":
            raise ValueError(
                "solver='factored_dual' needs marginals, which an oracle does not give. Use 'n_slack', "
                "'one_slack' or 'frank_wolfe'."
            )
        return super()._solver()

    def _task(self, X: Any, y: Any, sample_weight: Any) -> _OracleTask:
        inputs, truths = as_list(X, "X"), as_list(y, "y")
        require_same_count(len(inputs), len(truths))
        return _OracleTask(self, inputs, truths, read_weights(sample_weight, len(inputs)))

    def _call(
        self, name: str, shared: tuple[Vector, ...], firsts: list[Any], seconds: list[Any] | None
    ) -> list[Any]:
        """Call one of the user's functions for each example, with the `shared` arguments and then the example's two."""
        function = getattr(self, name)
        if not callable(function):
            raise ValueError(
                f"{name} must be a function, but is {function!r}. A saved file holds no code, so after loading "
                f"one, call set_params({name}=...)."
            )
        # An oracle that changed the weights in place would corrupt the solver.
        shared = tuple(weights.copy() for weights in shared)
        if not self.batched:
            return [
                function(*shared, *pair) for pair in zip(firsts, seconds or [None] * len(firsts), strict=True)
            ]
        results = []
        for batch in _batches(len(firsts)):
            found: Any = function(*shared, firsts[batch], seconds and seconds[batch])
            results += list(np.asarray(found) if isinstance(found, jax.Array) else found)
        if len(results) != len(firsts):
            raise ValueError(
                f"With batched=True, {name} must return one result for each example that it is given."
            )
        return results


@dataclass(frozen=True, eq=False)
class _OracleTask:
    """A `Task` that calls the user's functions."""

    svm: StructuredSVM
    inputs: list[Any]
    truths: list[Any]
    counts: PerExample

    @property
    def size(self) -> int:
        return self._true_features.shape[1]

    @property
    def squared_norm(self) -> float:
        slopes, losses = self.planes(np.zeros(self.size))
        return float((self.counts @ slopes**2).sum() / (2 * self.counts.dot(losses) or 1))

    @property
    def units(self) -> Observations:
        return Observations.of_weights(self.counts)

    def take(self, examples: Int[np.ndarray, " chosen"]) -> Self:
        inputs = [self.inputs[index] for index in examples]
        truths = [self.truths[index] for index in examples]
        return replace(self, inputs=inputs, truths=truths, counts=self.counts[examples])

    def planes(self, weights: Vector) -> tuple[sparse.csr_array, PerExample]:
        violators = self.svm._call("oracle", (weights,), self.inputs, self.truths)
        features = self._features(violators)
        if features.shape != self._true_features.shape:
            raise ValueError(_UNEQUAL_FEATURES)
        return self._true_features - features, self.losses(violators)

    def mean_plane(self, weights: Vector) -> tuple[Vector, float]:
        (slopes, losses), shares = self.planes(weights), self.counts / self.counts.sum()
        return shares @ slopes, float(shares @ losses)

    def errors(self, weights: Vector) -> PerExample:
        return self.losses(self.svm._call("oracle", (weights,), self.inputs, None))

    def completed(self, weights: Vector) -> Self:
        return replace(self, truths=self.svm._call("complete", (weights,), self.inputs, self.truths))

    def losses(self, outputs: list[Any]) -> PerExample:
        losses = np.asarray(self.svm._call("loss", (), self.truths, outputs), float)
        if losses.ndim != 1 or not (np.isfinite(losses) & (losses >= 0)).all():
            raise ValueError("loss must return one finite number that is not negative.")
        return losses

    @cached_property
    def _true_features(self) -> Any:
        return self._features(self.truths)

    def _features(self, outputs: list[Any]) -> Any:
        batches = [
            self.svm._call("features", (), self.inputs[batch], outputs[batch])
            for batch in _batches(len(outputs))
        ]
        try:
            matrix: Any = sparse.vstack(list(map(_as_rows, batches)), "csr", float)
        except ValueError as error:
            raise ValueError(_UNEQUAL_FEATURES) from error
        if not np.isfinite(matrix.data).all():
            raise ValueError("features returned NaN or infinity. Check the inputs for gaps.")
        return matrix


def _as_rows(vectors: Sequence[Any]) -> sparse.csr_array:
    if sparse.issparse(vectors[0]):
        return sparse.csr_array(sparse.vstack([vector.reshape(1, -1) for vector in vectors]))
    return sparse.csr_array(np.asarray(vectors, float).reshape(len(vectors), -1))


def _batches(count: int) -> Iterator[slice]:
    return (slice(first, first + _BATCH) for first in range(0, count, _BATCH))
