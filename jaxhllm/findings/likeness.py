"""Three measures of how alike two sets of rows are: their cross-tables, a detector, and nearest neighbours."""

from collections.abc import Sequence
from math import prod

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.stats import rankdata

from jaxhllm._util.arrays import chunks
from jaxhllm.data.distinct import distinct_rows

Cells = Float[np.ndarray, "rows columns"]

_FOLDS = 5
# The detector takes at most this many labels in a column. Any more are told apart by their order.
_MOST_CATEGORIES = 255


def total_variation(
    left: Int[np.ndarray, "rows columns"], right: Int[np.ndarray, "others columns"], sizes: Sequence[int]
) -> float:
    """The share of the rows that would have to change cells, for the two cross-tables to agree.

    >>> total_variation(np.array([[0], [1]]), np.array([[0], [0]]), [2])
    0.5
    """
    rows = np.vstack([left, right])
    few = prod(sizes) <= len(rows)
    cells = np.ravel_multi_index(tuple(rows.T), sizes) if few else distinct_rows(rows, sizes)[1]
    shares = np.repeat([1 / len(left), -1 / len(right)], [len(left), len(right)])
    return float(np.abs(np.bincount(cells, shares)).sum() / 2)


def chance_above(high: Float[np.ndarray, " rows"], low: Float[np.ndarray, " others"]) -> float:
    """How often one of `high` exceeds one of `low`, with ties as a half: the area under the ROC curve.

    >>> chance_above(np.array([1, 3]), np.array([1, 2]))
    0.625
    """
    ranks = rankdata(np.append(high, low))[: len(high)]
    return float((ranks.mean() - (len(high) + 1) / 2) / len(low))


def detector_auc(real: Cells, synthetic: Cells, nominal: Bool[np.ndarray, " columns"], seed: int) -> float:
    """The mean AUC of gradient boosting on the folds that it was not trained on."""
    try:
        from sklearn.ensemble import HistGradientBoostingClassifier
    except ImportError as error:
        raise ImportError("The detector needs scikit-learn. Install it: pip install scikit-learn") from error

    rows, is_real = np.vstack([real, synthetic]), np.repeat([True, False], [len(real), len(synthetic)])
    categorical = nominal & (np.nan_to_num(rows).max(axis=0) < _MOST_CATEGORIES)
    folds, areas = np.arange(len(rows)) % _FOLDS, []
    for fold in range(_FOLDS):
        detector = HistGradientBoostingClassifier(categorical_features=categorical, random_state=seed)  # pyright: ignore
        scores = detector.fit(rows[folds != fold], is_real[folds != fold]).decision_function(
            rows[folds == fold]
        )
        areas.append(chance_above(scores[is_real[folds == fold]], scores[~is_real[folds == fold]]))
    return float(np.mean(areas))


def nearest_distances(
    rows: Cells, others: Cells, nominal: Bool[np.ndarray, " columns"]
) -> Float[np.ndarray, " rows"]:
    """Gower's distance from each row to the nearest of the others. Numbers lie between 0 and 1.

    Two labels that differ are 1 apart, as are a gap and a value.

    >>> nearest_distances(np.array([[0.5, 7]]), np.array([[0.25, 7], [0.5, 2]]), np.array([False, True])).tolist()
    [0.125]
    """
    # Gaps get a value that is at least 1 from all others, so that one cap serves every kind of cell.
    rows, others = (np.nan_to_num(part, nan=-1).astype(np.float32) for part in (rows, others))
    nearest, columns = np.empty(len(rows)), np.ascontiguousarray(others.T)
    for part in chunks(len(rows), 32 * len(others)):
        totals = np.zeros((len(rows[part]), len(others)), np.float32)
        for own, other, is_nominal in zip(rows[part].T[..., None], columns, nominal, strict=True):
            totals += own != other if is_nominal else np.minimum(np.abs(own - other), 1)
        nearest[part] = totals.min(axis=1)
    return nearest / len(nominal)
