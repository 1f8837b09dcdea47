"""Estimators for sequences and graphs, in which every node has a row of features and a label."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxhllm.conditional.structured.coding import Coding
from jaxhllm.conditional.structured.examples import Examples, as_list, stack_factors, stack_features
from jaxhllm.conditional.structured.network_estimators import NetworkCRF, NetworkEstimator, NetworkSVM
from jaxhllm.data.variables import Variables


class _Chains(NetworkEstimator):
    @property
    def transitions_(self) -> Float[np.ndarray, "states states"]:
        """The score of a state, by row, being followed by another, by column."""
        return self.tables_["transitions"]

    @property
    def start_(self) -> Float[np.ndarray, " states"]:
        """What each state adds to its score at the first position."""
        return self._indicator(self._slopes[0], 1)

    @property
    def end_(self) -> Float[np.ndarray, " states"]:
        """What each state adds to its score at the last position."""
        return self._indicator(self._slopes[0], 2)

    def _read(self, X: Any, coding: Coding | None) -> Examples:
        examples = stack_features(as_list(X, "X"), coding.names if coding else None)
        earlier = np.delete(np.arange(examples.rows.sum()), np.cumsum(examples.rows) - 1)
        return examples._replace(factors={"transitions": np.column_stack([earlier, earlier + 1])})

    def _layout(
        self, examples: Examples, labels: Variables, y: Any, counts: np.ndarray
    ) -> tuple[Examples, dict[str, Any]]:
        return examples, super()._layout(examples, labels, y, counts)[1] | {
            "indicators": 3 * bool(self.intercept)
        }


@dataclass(kw_only=True, repr=False, eq=False)
class _Graphs(NetworkEstimator):
    directed: bool = True
    """If false, a factor's score does not depend on the order of its nodes."""

    def _read(self, X: Any, coding: Coding | None) -> Examples:
        graphs = as_list(X, "X")
        for index, graph in enumerate(graphs):
            if not isinstance(graph, tuple | list) or len(graph) != 2:
                raise ValueError(
                    f"Example {index} is not a pair. Pass each as (features, edges) or (features, factors)."
                )
        examples = stack_features([features for features, _ in graphs], coding.names if coding else None)
        return examples._replace(factors=stack_factors([factors for _, factors in graphs], examples.rows))

    def _layout(
        self, examples: Examples, labels: Variables, y: Any, counts: np.ndarray
    ) -> tuple[Examples, dict[str, Any]]:
        return examples, super()._layout(examples, labels, y, counts)[1] | {"symmetric": not self.directed}


@dataclass(kw_only=True, repr=False, eq=False)
class ChainCRF(_Chains, NetworkCRF):
    """A linear-chain conditional random field, trained by penalised maximum likelihood.

    `X` is a list of (length, features) arrays, sparse matrices or DataFrames, and `y` a list of label sequences.
    With `lam=None` the penalty is chosen by held-out likelihood.

    >>> X = [[[1.0], [0.0], [0.0]], [[-1.0], [0.0]]]
    >>> crf = ChainCRF(lam=0.1).fit(X, [["a", "a", "a"], ["b", "b"]])
    >>> crf.predict([[[-2.0], [0.0], [-0.5]]])[0].tolist()
    ['b', 'b', 'b']
    """


@dataclass(kw_only=True, repr=False, eq=False)
class ChainSVM(_Chains, NetworkSVM):
    """The model of `ChainCRF`, trained for a margin of one for each wrong label.

    With `hidden_states` above one, each label has that many variants, and it is a latent structural SVM.

    >>> X = [[[1.0], [0.0], [0.0]], [[-1.0], [0.0]]]
    >>> svm = ChainSVM(lam=0.1).fit(X, [["a", "a", "a"], ["b", "b"]])
    >>> svm.predict(X)[1].tolist(), svm.gap_ <= 0.01 * svm.report_.objective
    (['b', 'b'], True)
    """


@dataclass(kw_only=True, repr=False, eq=False)
class GraphCRF(_Graphs, NetworkCRF):
    """A conditional random field in which each example has its own tree or factor graph.

    An example is `(features, factors)`. The factors are tuples of node numbers, and those of one order share a
    table. In a dict of such lists, each name has its own table. With `directed=False` tables are symmetric.

    >>> star = [(0, 1), (0, 2)]
    >>> X = [([[1.0], [0.0], [0.0]], star), ([[-1.0], [0.0], [0.0]], star)]
    >>> GraphCRF(lam=0.1).fit(X, [[1, 1, 1], [0, 0, 0]]).predict([([[0.0], [-1.0]], [(1, 0)])])[0].tolist()
    [0, 0]
    """


@dataclass(kw_only=True, repr=False, eq=False)
class GraphSVM(_Graphs, NetworkSVM):
    """The model of `GraphCRF`, trained for a margin: a max-margin Markov network.

    >>> factors = {"ring": [(0, 1), (1, 2), (2, 0)]}
    >>> X = [([[1.0], [0.0], [0.0]], factors), ([[-1.0], [0.0], [0.0]], factors)]
    >>> svm = GraphSVM(lam=0.1, directed=False).fit(X, [[1, 1, 1], [0, 0, 0]])
    >>> svm.predict(X)[0].tolist(), svm.tables_["ring"].shape
    ([1, 1, 1], (2, 2))
    """
