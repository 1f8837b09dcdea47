"""What the estimators share with scikit-learn. They import it through here, as it is an optional extra."""

from numbers import Integral
from typing import Any

import numpy as np

try:
    from sklearn import base, model_selection
    from sklearn.utils import multiclass, validation
except ImportError as error:
    raise ImportError("Estimators need scikit-learn. Install it: pip install 'jaxhllm[sklearn]'") from error

__all__ = ["base", "folds", "multiclass", "validation"]


def folds(cv: Any, X: Any, classes: np.ndarray | None = None) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training and held-out rows of each fold. A count gives shuffled folds, the same on every call."""
    if isinstance(cv, Integral):
        most = X.shape[0] if classes is None else np.unique(classes, return_counts=True)[1].min()
        if most < 2:
            raise ValueError(
                "Choosing lam needs two rows of each class, but there is only 1 sample. Pass lam."
            )
        splitter = model_selection.KFold if classes is None else model_selection.StratifiedKFold
        cv = splitter(min(int(cv), most), shuffle=True, random_state=0)
    checked: Any = model_selection.check_cv(cv)
    return list(checked.split(X, classes))
