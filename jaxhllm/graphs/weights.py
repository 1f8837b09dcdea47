"""A model's edges as a matrix."""

from typing import Any

import numpy as np
import pandas as pd

from jaxhllm.factors.components import components
from jaxhllm.model.model import Model
from jaxhllm.model.signs import signs


def adjacency(model: Model) -> pd.DataFrame:
    """The weight of each pair of columns: for binary ones, the log odds ratio given all others, as in IsingFit.

    It is positive where the columns' second levels go together. With more levels it is the root mean square of
    the pair's contrasts, on the same scale, and negative where `model.signs` is. Higher terms are averaged over.

    Args:
        model: Any fitted `Model`.

    Returns:
        A symmetric DataFrame, with a row and a column for each variable.

    >>> from jaxhllm import fit_terms
    >>> model = fit_terms([[0, 0], [0, 1], [1, 0], [1, 1]], [(0, 1)], counts=[10, 20, 20, 10])
    >>> adjacency(model).round(3).to_numpy().tolist()
    [[0.0, -1.386], [-1.386, 0.0]]
    """
    weights, directions = np.zeros((len(model.nodes),) * 2), signs(model.nodes, model.factors)
    for term, component in components(model.factors, model.nodes.sizes).items():
        if len(term) == 2 and (degrees := np.prod(np.subtract((table := component.table()).shape, 1))):
            weight = 4 * table[1, 1] if degrees == 1 else 2 * np.linalg.norm(table) / np.sqrt(degrees)
            weights[term] = weights[term[::-1]] = -weight if degrees > 1 and directions[term] < 0 else weight
    names: Any = pd.Index(model.nodes.names, tupleize_cols=False)
    return pd.DataFrame(weights, names, names)
