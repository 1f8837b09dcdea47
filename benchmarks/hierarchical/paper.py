"""The experiments of Schmidt and Murphy's paper and slides: held-out scores, and recovery of a known model.

python -m benchmarks hierarchical.paper DATA_FOLDER [EXPERIMENT ...]

Each experiment prints its table. The whole run also draws docs/images/paper.png.
"""

import sys
from collections.abc import Iterator
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd

import jaxhllm as hllm
from benchmarks.harness import read, timed

MODELS = {
    "pairwise ridge": {"max_order": 2, "penalty": "ridge"},
    "pairwise group": {"max_order": 2, "penalty": "group"},
    "three-way ridge": {"max_order": 3, "penalty": "ridge"},
    "three-way group": {"max_order": 3, "penalty": "group"},
    "hierarchical": {},
}
TRUE_TERMS = [(1, 2), (3, 4, 5), (6, 7, 8, 9)]
SAMPLE_SIZES, TRIALS = (1_000, 5_000, 20_000, 100_000), 10
FIGURE = Path(__file__).parents[2] / "docs" / "images" / "paper.png"


def compare(table: pd.DataFrame, training: int, splits: int, models: dict, **options: object) -> pd.DataFrame:
    """The total test loss of each model on each split. Each chooses its lam within the training rows."""
    table, totals = table.astype("category"), []
    for split in range(splits):
        chosen = np.random.default_rng(split).permutation(len(table)) < training
        fits = {name: hllm.fit(table[chosen], **own, **options) for name, own in models.items()}
        score = hllm.Model.log_prob if options["loss"] == "exact" else hllm.Model.pseudo_log_prob
        totals.append({name: -score(model, table[~chosen]).sum() for name, model in fits.items()})
        print(f"split {split}: highest order {len(fits['hierarchical'].terms[-1])}", flush=True)
    totals = pd.DataFrame(totals)
    gaps = totals.sub(totals["hierarchical"], axis=0)
    print(
        pd.DataFrame(
            {"mean": totals.mean(), "gap": gaps.mean(), "least": gaps.min(), "most": gaps.max()}
        ).round()
    )
    return gaps


def sachs(folder: Path) -> pd.DataFrame:
    return compare(read(folder, "sachs"), 2700, 5, MODELS, loss="exact")


def sachs_ising(folder: Path) -> pd.DataFrame:
    return compare(read(folder, "sachs"), 2700, 5, MODELS, loss="exact", parameterization="weighted_ising")


def yeast(folder: Path) -> pd.DataFrame:
    return compare(read(folder, "yeast.labels"), 1208, 5, MODELS, loss="exact")


def recovery(folder: Path) -> pd.DataFrame:
    """The false terms, by order, of the first model on the path that holds the true ones."""
    states, found = np.array(list(product((0, 1), repeat=10))), []
    true = {part for term in TRUE_TERMS for order in (2, 3, 4) for part in combinations(term, order)}
    for trial, rows in product(range(TRIALS), SAMPLE_SIZES):
        rng = np.random.default_rng(trial)
        weights = np.exp(
            sum(rng.normal(size=[2] * len(term))[tuple(states[:, term].T)] for term in TRUE_TERMS)
        )
        path = _path(states, rng.multinomial(rows, weights / weights.sum()))
        terms = next((terms for terms in path if true <= terms), None)
        orders = np.bincount([min(len(term), 5) for term in (terms or true) - true], minlength=6)[2:]
        found.append([rows, terms is not None, *(orders if terms else [np.nan] * 4)])
    found = pd.DataFrame(found, columns=["rows", "found", "order 2", "order 3", "order 4", "higher"])
    print(pd.concat([found.groupby("rows")["found"].sum(), _medians(found)], axis=1))
    return found


def _path(states: np.ndarray, counts: np.ndarray) -> Iterator[set]:
    """In stretches, so that the dense end is fitted only where it is needed."""
    for lams in np.geomspace(0.3, 3e-5, 120).reshape(-1, 10):
        yield from (
            set(model.terms) for model in hllm.fit_path(states, counts=counts, lams=lams, tolerance=1e-6)
        )


def _medians(found: pd.DataFrame) -> pd.DataFrame:
    return found.drop(columns="found").groupby("rows").median()


def draw(results: dict[str, pd.DataFrame]) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(results), figsize=(15, 3.6), layout="constrained")
    for axis, (name, result) in zip(axes, results.items(), strict=True):
        axis.set_title(name.replace("_", ", "))
        if name == "recovery":
            _medians(result).plot(ax=axis, logx=True, marker="o", ylabel="false terms (median)")
        else:
            axis.plot(result.columns, result.T, "o", color="tab:blue", alpha=0.5)
            axis.tick_params(axis="x", rotation=60)
    axes[0].set_ylabel("test loss above hierarchical, nats")
    figure.savefig(FIGURE, dpi=80)


if __name__ == "__main__":
    experiments = {each.__name__: each for each in (sachs, sachs_ising, yeast, recovery)}
    results = {}
    for name in sys.argv[2:] or experiments:
        print(name, flush=True)
        results[name], seconds = timed(experiments[name], Path(sys.argv[1]))
        print(f"{seconds:.0f} s\n")
    if not sys.argv[2:]:
        draw(results)
