"""What the order of levels is worth, and whether the terms among measurements are found.

python -m benchmarks tables.order DATA_FOLDER
"""

import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxhllm as hllm
from benchmarks.harness import read

PLANTED = {
    ("a", "u"),
    ("b", "c"),
    ("b", "g"),
    ("c", "g"),
    ("b", "c", "g"),
    *pairwise(["x0", "x1", "x2", "x3"]),
}


def held_out(table: pd.DataFrame, **options: Any) -> pd.Series:
    train, test = table.iloc[len(table) // 5 :], table.iloc[: len(table) // 5].dropna()
    return hllm.fit(train, **options).pseudo_log_prob(test)


def codes(rows: int, random: np.random.Generator) -> pd.DataFrame:
    """A column of 40 shuffled whole numbers, each with effects of its own on two others."""
    code, effects = random.integers(40, size=rows), random.normal(size=(40, 4))
    answer = np.argmax(effects[code, :3] + random.gumbel(size=(rows, 3)), axis=1)
    measured = effects[code, 3] + random.normal(size=rows)
    return pd.DataFrame({"code": code, "answer": np.array(list("abc"))[answer], "measured": measured})


def planted(rows: int, random: np.random.Generator) -> pd.DataFrame:
    """A U-shaped pair, a slope that depends on a group, and a chain whose neighbours correlate at 0.8."""
    a, u, b, c, *chain = random.normal(size=(8, rows))
    group = random.integers(3, size=rows)
    for before, after in pairwise(chain):
        after[:] = 0.8 * before + 0.6 * after
    columns = {"a": a, "u": a**2 / 2 + u, "b": b, "c": np.exp(0.6 * (group - 1) * b + c)}
    columns |= {"g": np.array(list("xyz"))[group]} | {f"x{place}": x for place, x in enumerate(chain)}
    return pd.DataFrame(columns)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    items = read(Path(sys.argv[1]), "bfi").sample(frac=1, random_state=0)
    gains = held_out(items, ordinal=list(items)) - held_out(items)
    print(f"bfi: ordinal gains {gains.mean():.3f} ± {gains.sem():.3f} nats a row over nominal", flush=True)
    table = codes(4000, random)
    print(
        f"40 codes: {held_out(table).mean():.4f} as numbers, {held_out(table.astype({'code': str})).mean():.4f} as text"
    )
    for rows in (500, 2000, 10_000):
        found = [set(hllm.fit(planted(rows, random), goal="structure").terms) for _ in range(3)]
        right, total = sum(len(terms & PLANTED) for terms in found), sum(map(len, found))
        print(
            f"{rows} rows: precision {right / total:.2f}, recall {right / (3 * len(PLANTED)):.2f}", flush=True
        )
