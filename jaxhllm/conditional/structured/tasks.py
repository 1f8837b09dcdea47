"""Training sets as the solvers see them.

An example's *plane* for a labelling is `loss - weights @ slope`, where the slope is the truth's joint features
less the labelling's. Its hinge loss is its highest plane.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxhllm.conditional.structured.conditioning import Conditioning
from jaxhllm.conditional.structured.networks import Networks, States, Vector

PerExample = Float[np.ndarray, " examples"]


class Task(Protocol):
    @property
    def counts(self) -> PerExample:
        """How much each example counts. Means are weighted by it."""
        ...

    @property
    def size(self) -> int:
        """The number of weights."""
        ...

    @property
    def power(self) -> float:
        """About the squared length of one label's features. A good lam grows in step with it."""
        ...

    def take(self, examples: Int[np.ndarray, " chosen"]) -> Self: ...

    def planes(self, weights: Vector) -> tuple[sparse.csr_array, PerExample]:
        """The slope and the loss of each example's highest plane."""
        ...

    def mean_plane(self, weights: Vector) -> tuple[Vector, float]: ...

    def errors(self, weights: Vector) -> PerExample:
        """The loss of each example's prediction."""
        ...

    def completed(self, weights: Vector) -> Self:
        """The same examples, with the hidden part of each truth set to its best value."""
        ...


@dataclass(frozen=True, eq=False)
class NetworkTask:
    """Networks and their true states. The loss is the number of nodes with a wrong label."""

    networks: Networks
    truth: States
    counts: PerExample
    hidden_states: int = 1
    """A state's label is `state // hidden_states`."""

    @property
    def size(self) -> int:
        return self.networks.template.size

    @property
    def power(self) -> float:
        shares = np.repeat(self._shares, self.networks.rows)
        return float((shares @ self.networks.features**2).sum() / shares.sum())

    def take(self, examples: Int[np.ndarray, " chosen"]) -> Self:
        truth = self.truth[self.networks.nodes_of(examples)]
        return replace(self, networks=self.networks.take(examples), truth=truth, counts=self.counts[examples])

    def planes(self, weights: Vector) -> tuple[sparse.csr_array, PerExample]:
        rivals = self._rivals(weights)
        return self.networks.differences(self.truth, rivals), self._losses(rivals)

    def mean_plane(self, weights: Vector) -> tuple[Vector, float]:
        rivals = self._rivals(weights)
        slope = self._mean_truth - self.networks.mean_features(rivals, self._shares)
        return slope, float(self._shares @ self._losses(rivals))

    def soft_plane(self, weights: Vector, margin: float) -> tuple[float, Vector, float]:
        """Give labellings the log-probability `margin * loss - weights @ slope`, up to a constant.

        Returns the means of that constant, of the expected slope and of the expected loss. With no margin the
        first is minus the log-likelihood.
        """
        scores, tables = self.networks.potentials(weights)
        if margin:
            # Every labelling loses the same by this as by adding the margin to all wrong states.
            scores.ravel()[self._right_cells] -= margin
        totals, marginals, sums = self.networks.marginals(scores, tables, self._shares)
        nodes = self._shares @ self.networks.lengths
        return (
            float(self._shares @ totals + margin * nodes - weights @ self._mean_truth),
            self._mean_truth - self.networks.expected_features(marginals, sums),
            float(nodes - marginals.ravel()[self._right_cells].sum()),
        )

    def errors(self, weights: Vector) -> PerExample:
        return self._losses(self.networks.best(*self.networks.potentials(weights)))

    def surprises(self, weights: Vector) -> PerExample:
        """Minus the log-likelihood of each example."""
        scores, tables = self.networks.potentials(weights)
        energies = self.networks.energies(scores, tables, self.truth)
        return self.networks.marginals(scores, tables, self._shares)[0] - energies

    def completed(self, weights: Vector) -> Self:
        scores, tables = self.networks.potentials(weights)
        allowed = np.full(scores.shape, -np.inf)
        allowed.ravel()[self._right_cells] = scores.ravel()[self._right_cells]
        return replace(self, truth=self.networks.best(allowed, tables))

    def _rivals(self, weights: Vector) -> States:
        """Loss-augmented inference."""
        scores, tables = self.networks.potentials(weights)
        scores.ravel()[self._right_cells] -= 1
        return self.networks.best(scores, tables)

    def _losses(self, states: States) -> PerExample:
        return self.networks.per_example(states // self.hidden_states != self.truth // self.hidden_states)

    @cached_property
    def _shares(self) -> PerExample:
        return self.counts / self.counts.sum()

    @cached_property
    def _right_cells(self) -> Int[np.ndarray, "nodes hidden"]:
        """Where the states with the true label are, among the flattened scores."""
        first = np.arange(len(self.truth)) * self.networks.template.states + self.truth
        return (first - self.truth % self.hidden_states)[:, None] + np.arange(self.hidden_states)

    @cached_property
    def _mean_truth(self) -> Vector:
        return self.networks.mean_features(self.truth, self._shares)

    @cached_property
    def conditioning(self) -> Conditioning:
        return Conditioning(self.networks, self.truth, self._shares, self._mean_truth)
