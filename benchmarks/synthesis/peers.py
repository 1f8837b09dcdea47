"""Other generators of synthetic rows. Each takes the training rows, a number of rows and a seed."""

from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

# The least number of rows in a leaf, which is synthpop's default.
LEAF = 5
GAP = "(gap)"


def is_number(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf"


def cart(train: pd.DataFrame, count: int, seed: int) -> pd.DataFrame:
    """Sequential CART, by synthpop's method: a tree for each column given the earlier ones, and a donor from its leaf.

    A numeric column with gaps first gets a tree for whether it has a gap.
    """
    rng, columns = np.random.default_rng(seed), {}
    real, made = np.zeros((len(train), 1)), np.zeros((count, 1))

    def donors(tree: Any, target: np.ndarray, among: np.ndarray, rows: np.ndarray) -> np.ndarray:
        leaves = tree.fit(real[among], target[among]).apply(real[among])
        order, wanted = np.argsort(leaves, kind="stable"), tree.apply(made[rows])
        first, end = (leaves[order].searchsorted(wanted, side) for side in ("left", "right"))
        return np.flatnonzero(among)[order[rng.integers(first, end)]]

    options = {"min_samples_leaf": LEAF, "min_samples_split": 3 * LEAF, "random_state": seed}
    every, all_made = np.ones(len(train), bool), np.ones(count, bool)
    for name, column in train.items():
        if is_number(column):
            values, known = column.to_numpy(float), column.notna().to_numpy()
            picked = donors(DecisionTreeClassifier(**options), known, every, all_made)
            picked[known[picked]] = donors(DecisionTreeRegressor(**options), values, known, known[picked])
            features = np.column_stack([np.nan_to_num(values), known])
        else:
            codes = pd.factorize(column, use_na_sentinel=False)[0]
            picked = donors(DecisionTreeClassifier(**options), codes, every, all_made)
            features = np.eye(codes.max() + 1)[codes]
            if getattr(column.dtype, "ordered", False):
                features = column.cat.codes.to_numpy()[:, None]
        columns[name] = column.iloc[picked].array
        real, made = np.hstack([real, features]), np.hstack([made, features[picked]])
    return pd.DataFrame(columns)


def arf(train: pd.DataFrame, count: int, seed: int) -> pd.DataFrame:
    """arfpy's adversarial random forest, with its defaults. Gaps and rounding, which it lacks, are done here."""
    from arfpy.arf import arf as forest

    numbers = [name for name in train if is_number(train[name]) and train[name].nunique() > 15]
    gaps = {name: f"{name} {GAP}" for name in numbers if train[name].isna().any()}
    frame = pd.DataFrame(
        {name: train[name].fillna(train[name].median()).astype(float) for name in numbers}
        | {gap: train[name].isna().astype("category") for name, gap in gaps.items()}
        | {
            name: pd.Categorical(train[name].rank(method="dense").fillna(0))
            for name in train
            if name not in numbers
        }
    ).reset_index(drop=True)
    np.random.seed(seed)  # noqa: NPY002 - arfpy draws from the global generator.
    # arfpy 0.1.1 calls two functions as NumPy and pandas once spelled them.
    set_axis = pd.DataFrame.set_axis
    with (
        patch.object(np, "in1d", np.isin, create=True),
        patch.object(
            pd.DataFrame, "set_axis", lambda self, labels, axis=0, **_: set_axis(self, labels, axis=axis)
        ),
    ):
        # It also finds columns by position in a Series, which now works only if they are numbered.
        fitted = forest(frame.set_axis(range(frame.shape[1]), axis=1), verbose=False)
        fitted.forde()
        made = fitted.forge(count).set_axis(frame.columns, axis=1)
    for name, column in train.items():
        if name in numbers:
            decimals = next((places for places in range(8) if column.round(places).equals(column)), 8)
            # A leaf whose rows all have one value has no spread, and arfpy then draws NaN.
            made[name] = made[name].astype(float).fillna(column.mode()[0]).round(decimals)
            made[name] = made[name].mask(made[gaps[name]].astype(bool)) if name in gaps else made[name]
        else:
            labels = column.set_axis(column.rank(method="dense").fillna(0))
            made[name] = labels[~labels.index.duplicated()].loc[made[name].astype(float)].array
    return made[list(train)]
