"""How often the learners of edges recover a planted graph exactly.

python -m benchmarks graphs.recovery [PICTURE.png]
"""

import sys
from collections import defaultdict
from unittest.mock import patch

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxhllm as hllm
from benchmarks.graphs.planted import edges_of, sample
from jaxhllm.graphs.edges import GraphData

COLUMNS, REPEATS = 36, 10
ROWS = {"chain": (125, 250, 500, 1000), "grid": (500, 1000, 2000, 4000), "star": (125, 250, 500, 1000)}
# The lasso of the paper has lam = c sqrt(log(columns) / rows), with c tuned. Here the best c is picked afterwards.
CONSTANTS = np.geomspace(4, 0.5, 10)


def edges_alone(
    data: GraphData, cases: object, edges: set, *_: object, **__: object
) -> list[tuple[int, ...]]:
    """In place of the fit of their weights, which takes most of the time."""
    return sorted(map(data.design.encoding.in_table, edges))


def some_threshold_recovers(table: pd.DataFrame, edges: list[tuple[int, int]]) -> bool:
    """By bisection, since a larger threshold only removes edges."""
    low, high = 1e-3, 0.1
    while high > 1.02 * low:
        found = set(hllm.graphs.separators(table, threshold=(middle := (low * high) ** 0.5), among="all"))
        if (missed := bool(set(edges) - found)) == bool(found - set(edges)):
            return not missed
        low, high = (low, middle) if missed else (middle, high)
    return False


@patch.object(GraphData, "fitted", edges_alone)
def successes(shape: str, rows: int) -> dict[str, float]:
    edges, found = edges_of(shape, COLUMNS), defaultdict(list)
    truth = np.zeros((COLUMNS, COLUMNS), bool)
    truth[tuple(np.transpose(edges))] = True
    for seed in range(REPEATS):
        table = sample(edges, COLUMNS, rows, seed)
        for learner in ("greedy", "nodewise", "separators"):
            found[learner].append(getattr(hllm.graphs, learner)(table) == edges)
        found["separators, best threshold"].append(some_threshold_recovers(table, edges))
        kept = hllm.graphs.nodewise_path(table, lams=CONSTANTS * np.sqrt(np.log(COLUMNS) / rows)).norms > 0
        joined = np.concatenate([kept & kept.swapaxes(1, 2), kept | kept.swapaxes(1, 2)])
        found["lasso, best constant and rule"].append((np.triu(joined) == truth).all(axis=(1, 2)))
    return {name: float(np.mean(each, axis=0).max()) for name, each in found.items()}


def draw(results: dict[str, pd.DataFrame], file: str) -> None:
    figure, axes = plt.subplots(1, 3, figsize=(9, 2.9), sharey=True, layout="constrained")
    for (shape, shares), ax in zip(results.items(), axes, strict=True):
        shares.plot(
            ax=ax, logx=True, style=["o-", "s-", "D-", "x:", "^:"], legend=False, title=shape, xlabel="rows"
        )
        ax.set_xticks(ROWS[shape], [f"{rows:,}" for rows in ROWS[shape]])
        ax.minorticks_off()
    axes[0].set_ylabel("share recovered exactly")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    results = {
        shape: pd.DataFrame([successes(shape, rows) for rows in own], own) for shape, own in ROWS.items()
    }
    print(pd.concat(results).to_string())
    if len(sys.argv) > 1:
        draw(results, sys.argv[1])
