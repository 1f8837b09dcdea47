"""Tables of labels, in the forms that users pass and get back."""

from typing import Any

import numpy as np
import pandas as pd

from jaxhllm.data.table import as_frame
from jaxhllm.data.variables import Variables


def as_labels(Y: Any) -> pd.DataFrame:
    Y = Y.toarray() if hasattr(Y, "toarray") else Y
    return as_frame(np.asarray(Y)[:, None] if np.ndim(Y) == 1 else Y)


def form_of(Y: Any) -> str:
    return "frame" if isinstance(Y, pd.DataFrame) else "vector" if np.ndim(Y) == 1 else "matrix"


def in_form(labels: pd.DataFrame, form: str, X: Any) -> Any:
    if form == "frame":
        return labels.set_axis(X.index) if isinstance(X, pd.DataFrame) else labels
    return labels.to_numpy()[:, 0] if form == "vector" else labels.to_numpy()


def for_each_label(values: list[Any], form: str) -> Any:
    """As in scikit-learn, a single label has its value with no list around it."""
    return values[0] if form == "vector" else values


def classes_of(labels: Variables) -> list[np.ndarray]:
    return [pd.Series(levels).to_numpy() for levels in labels.levels]


def as_row(x: Any) -> Any:
    """One row of features as a table."""
    if isinstance(x, pd.DataFrame) and len(x) == 1:
        return x
    return x.to_frame().T if isinstance(x, pd.Series) else np.reshape(x, (1, -1))
