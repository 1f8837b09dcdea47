"""Time `fit(table)` with no options, and score it on held-out rows.

    python -m benchmarks hierarchical.defaults DATA_FOLDER [TABLE ...]

A fifth of the rows is set aside, and its complete rows are scored. Each table has a fresh process. Its seconds run
from the start of that process to the end of the fit, and its memory is the peak until then.
"""

import sys
import time
from pathlib import Path

import jaxhllm as hllm
from benchmarks.harness import in_fresh_process, peak_gigabytes, read, serve

TABLES = ["votes", "sachs", "bfi", "splice", "adult.train", "mushroom"]


def fit_and_score(folder: str, name: str, started: str) -> str:
    table = read(Path(folder), name).astype("category").sample(frac=1, random_state=0)
    train, test = table.iloc[len(table) // 5 :], table.iloc[: len(table) // 5].dropna()
    model = hllm.fit(train)
    cost = f"{time.time() - float(started):5.1f} s {peak_gigabytes():4.1f} GB"
    scores = (model.log_prob if model.report.loss == "exact" else model.pseudo_log_prob)(test)
    return f"{cost} {len(model.terms):5} terms, {model.report.loss}, {scores.mean():.3f} ± {scores.sem():.3f}"


if __name__ == "__main__":
    serve(fit_and_score)
    folder, *names = sys.argv[1:]
    for name in names or TABLES:
        print(f"{name:12}", in_fresh_process(__spec__.name, folder, name, str(time.time()))[0], flush=True)
