"""Several learners on the same rows, scored on the same others."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Literal, Unpack

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxhllm import graphs
from jaxhllm._util.checks import check_choice, check_count
from jaxhllm._util.progress import Progress
from jaxhllm.data.declarations import KindKeywords
from jaxhllm.data.table import CountsLike, MissingPolicy, TableLike
from jaxhllm.data.variables import MISSING, Variables, listed
from jaxhllm.graphs.edges import GraphData
from jaxhllm.hierarchical.learner.fit import fit
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import plan
from jaxhllm.model.model import Model
from jaxhllm.tuning.splits import Folds, read_validation

# It takes a table, and `counts` and `missing` as keywords.
Learner = Callable[..., Model]
ScoreName = Literal["auto", "log_prob", "pseudo_log_prob"]

_USUAL = ("chow_liu", "greedy", "nodewise", "separators", "induction", "hierarchical")
_NAMES = (*_USUAL, "camel", "piecewise")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare`."""

    scores: pd.DataFrame
    """A row for each learner, best first: its mean score in nats, how far that is `behind` the best, the
    `standard_error` of that difference, and its mean number of `terms` and `seconds`."""
    models: dict[str, Model]
    """Fitted to the training rows of the first split."""

    @property
    def best(self) -> str:
        """The label of the learner with the highest score."""
        return self.scores.index[0]

    def __repr__(self) -> str:
        return self.scores.round({"seconds": 2, "terms": 1}).round(4).to_string()


def compare(
    table: TableLike,
    learners: Iterable[str] | Mapping[str, Learner] = _USUAL,
    *,
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    validation: TableLike = None,
    folds: int = 5,
    cross_validate: bool = False,
    score: ScoreName = "auto",
    seed: int = 0,
    progress: bool | None = None,
    **kinds: Unpack[KindKeywords],
) -> Comparison:
    """Fit each learner to the same rows, and score them all on held-out ones.

    Args:
        table, counts, missing: As in `hllm.fit`.
        learners: Names, or a dict from labels to functions such as `partial(greedy, rule="and")`.
        validation: A table to score on. Without one, a part of `table` is held out.
        folds: The number of parts.
        cross_validate: Whether to score each part in turn, and not just one.
        score: "log_prob" or "pseudo_log_prob". The default is the first, unless a model is too wide for that
            to be exact.
        seed: For the split, and for the learners that are given by name.
        progress: Whether to show a progress bar. By default it appears after a few seconds.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        The `scores` of the learners, best first, and their `models`.

    >>> from functools import partial
    >>> learners = {"tree": graphs.chow_liu, "flat": partial(graphs.chow_liu, smoothing=1e4)}
    >>> compare([[0, 0], [1, 1]] * 50, learners).best
    'tree'
    """
    check_choice("score", score, ScoreName)
    check_count("folds", folds, least=2)
    chosen = _find_learners(learners, seed)
    data = GraphData.read(table, counts, missing, kinds, loss="pseudo", seed=seed)
    variables = data.design.encoding.variables
    if validation is None:
        codes, split = _split(data, folds, "cv" if cross_validate else "holdout")
        test_codes, scored = codes, split.scored
    elif cross_validate:
        raise ValueError(
            "validation and cross_validate are two ways to hold rows out. Pass only one of them."
        )
    else:
        held_out = read_validation(validation, counts, variables, missing)
        codes, split = data.dataset.codes, Folds.validation(data.dataset.counts, held_out.counts)
        test_codes, weights = held_out.codes, held_out.counts
        # Fractional counts are weights, whose effective number is Kish's.
        scored = weights.sum() ** 2 / (weights @ weights) if (weights % 1).any() else weights.sum()

    models, seconds = {name: [] for name in chosen}, dict.fromkeys(chosen, 0.0)
    with Progress(len(chosen) * len(split.trains), shown=progress) as bar:
        for train in split.trains:
            training = _declared(variables, codes[train > 0])
            for name, learner in chosen.items():
                start = perf_counter()
                models[name].append(learner(training, counts=train[train > 0], missing=missing))
                seconds[name] += (perf_counter() - start) / len(split.trains)
                bar.advance()

    if score == "auto":
        incomplete = (test_codes[np.any(split.tests, axis=0)] == MISSING).any()
        exact = incomplete or all(_is_narrow(model) for fits in models.values() for model in fits)
        score = "log_prob" if exact else "pseudo_log_prob"
    tests = [_declared(variables, test_codes[test > 0]) for test in split.tests]
    by_row = {
        name: np.concatenate([getattr(model, score)(test) for model, test in zip(fits, tests, strict=True)])
        for name, fits in models.items()
    }
    scores = _summary(
        pd.DataFrame(by_row), np.hstack([test[test > 0] for test in split.tests]), scored, score
    )
    scores["terms"] = [np.mean([len(model.terms) for model in models[name]]) for name in scores.index]
    scores["seconds"] = pd.Series(seconds)
    return Comparison(scores, {name: _for_raw_rows(fits[0], variables) for name, fits in models.items()})


def _find_learners(learners: Iterable[str] | Mapping[str, Learner], seed: int) -> dict[str, Learner]:
    if isinstance(learners, Mapping):
        if learners and all(map(callable, learners.values())):
            return {str(label): learner for label, learner in learners.items()}  # pyright: ignore[reportReturnType]
    elif (names := [learners] if isinstance(learners, str) else list(learners)) and set(names) <= set(_NAMES):
        functions = {name: fit if name == "hierarchical" else getattr(graphs, name) for name in names}
        return {
            name: learner if name == "chow_liu" else partial(learner, seed=seed)
            for name, learner in functions.items()
        }
    raise ValueError(
        f"learners={learners!r} is not usable. Pass a list of {listed(_NAMES)}, or a dict from labels to functions."
    )


def _split(data: GraphData, folds: int, select: str) -> tuple[Int[np.ndarray, "rows variables"], Folds]:
    """Rows, and the folds of them that `fit` would make."""
    design, units = data.design, data.units
    if units.total < folds:
        raise ValueError(f"{units.total} row(s) cannot be split into {folds} folds. Pass a validation table.")
    # Weighted observations each keep a row, or the learners would take the sums of their weights for counts.
    codes = np.zeros((len(units.row), len(design.encoding.variables)), np.int16)
    codes[:, design.encoding.columns] = np.asarray(design.data.rows.codes).T[units.row]
    unmerged = replace(units, rows=len(codes), row=np.arange(len(codes)))
    return codes, Folds.split(unmerged, folds, design.options.seed, select)


def _declared(variables: Variables, codes: Int[np.ndarray, "rows variables"]) -> pd.DataFrame:
    """The rows as categoricals, so that every split has the same bins, and a level that it has lost is still known."""
    columns = {}
    for name, levels, kind, cells in zip(
        variables.names, variables.levels, variables.kinds, codes.T, strict=True
    ):
        labels = pd.Index([label for label in levels if label is not None], tupleize_cols=False)
        columns[name] = pd.Categorical.from_codes(
            np.where(cells < len(labels), cells, MISSING), labels, kind != "nominal"
        )
    return pd.DataFrame(columns)


def _for_raw_rows(model: Model, variables: Variables) -> Model:
    """A model of `_declared` rows, for rows with the table's own numbers and labels."""
    if not isinstance(model, Model) or model.variables.levels != variables.levels:
        return model
    own = replace(variables, frequencies=model.variables.frequencies)
    return Model(own, model.factors, model.report, model.nodes)


def _is_narrow(model: Model) -> bool:
    sizes = model.nodes.sizes
    return plan(FactorGraph.of(model.factors, sizes), (1 << len(sizes)) - 1) is not None


def _summary(by_row: pd.DataFrame, weights: np.ndarray, observations: float, score: str) -> pd.DataFrame:
    shares = weights / weights.sum()
    means = (shares @ by_row).sort_values(ascending=False, kind="stable")
    with np.errstate(invalid="ignore"):
        differences = by_row.rsub(by_row[means.index[0]], axis=0)
        variances = shares @ (differences - shares @ differences) ** 2
    errors = np.sqrt(variances / max(observations - 1, 1))
    figures = {score: means, "behind": means.iloc[0] - means, "standard_error": errors}
    return pd.DataFrame(figures, means.index).rename_axis("learner")
