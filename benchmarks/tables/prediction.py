"""Predict each column of a raw table from the rest, beside a linear model and gradient boosting for each column.

    python -m benchmarks tables.prediction [--ours] [PACKAGE/ITEM ...]

A fifth of the rows is held out. The figures are the mean R² of the numeric columns and the mean log loss of the others.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxhllm as hllm
from benchmarks.harness import timed
from benchmarks.tables.raw import load

TABLES = ["AER/CPS1988", "modeldata/credit_data", "Ecdat/HI", "ggplot2/diamonds"]


def split(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Held-out rows with a label that the training rows lack are left out, since no learner can score them."""
    table = table.drop(columns="rownames", errors="ignore").sample(frac=1, random_state=0)
    train, test = table.iloc[len(table) // 5 :], table.iloc[: len(table) // 5]
    for name in table.columns[table.nunique() <= 15]:
        test = test[test[name].isin(train[name]) | test[name].isna()]
    return train, test


def score(truth: pd.Series, answer: pd.DataFrame | np.ndarray) -> float:
    """The log loss of a frame of probabilities, or the R² of numbers."""
    if isinstance(answer, pd.DataFrame):
        return -np.log(answer.to_numpy()[np.arange(len(truth)), answer.columns.get_indexer(truth)]).mean()
    return r2_score(truth, answer)


def ours(model: hllm.Model, test: pd.DataFrame, name: str) -> pd.DataFrame | np.ndarray:
    numeric = model.kinds[name] == "numeric"
    return model.predict(test, name).to_numpy() if numeric else model.predict_proba(test, name)


def baseline(
    boosting: bool, numeric: list[str], train: pd.DataFrame, test: pd.DataFrame, name: str
) -> pd.DataFrame | np.ndarray:
    numbers = [column for column in numeric if column != name]
    labels = [column for column in train if column not in (*numeric, name)]
    as_text = dict.fromkeys(labels, str)
    scaling = "passthrough" if boosting else make_pipeline(SimpleImputer(), StandardScaler())
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    if name in numeric:
        learner = HistGradientBoostingRegressor(random_state=0) if boosting else Ridge()
    elif boosting:
        # Stopping early needs two rows of every label, and without it a small table is overfitted.
        stops = bool(train[name].value_counts().min() > 1)
        learner = HistGradientBoostingClassifier(early_stopping=stops, l2_regularization=1, random_state=0)
    else:
        learner = LogisticRegression(max_iter=300)
    fitted = make_pipeline(make_column_transformer((scaling, numbers), (encoder, labels)), learner)
    fitted.fit(train.astype(as_text), train[name])
    if name in numeric:
        return fitted.predict(test.astype(as_text))
    return pd.DataFrame(fitted.predict_proba(test.astype(as_text)), columns=fitted.classes_)


def compare(table: str, only_ours: bool) -> None:
    train, test = split(load(table))
    model, seconds = timed(hllm.fit, train)
    numeric = [name for name, kind in model.kinds.items() if kind == "numeric"]
    train, scores = train[list(model.kinds)], {}
    for name in model.kinds:
        known, asked = train.dropna(subset=name), test.dropna(subset=name)
        answers = {"ours": ours(model, asked, name)}
        if not only_ours:
            answers["linear"] = baseline(False, numeric, known, asked, name)
            answers["boosting"] = baseline(True, numeric, known, asked, name)
        scores[name] = {learner: score(asked[name], answer) for learner, answer in answers.items()}
    by_column = pd.DataFrame(scores)
    print(f"{table}: fitted in {seconds:.1f} s\n{by_column.round(3).to_string()}")
    means = {"R²": by_column[numeric].mean(axis=1), "log loss": by_column.drop(columns=numeric).mean(axis=1)}
    print(pd.DataFrame(means).round(3), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=TABLES)
    parser.add_argument("--ours", action="store_true", help="leave out the baselines")
    options = parser.parse_args()
    for name in options.names:
        compare(name, options.ours)
