"""Ten density-estimation sets, with one call for all, by the pessimistic end of the bracket on log Z.

python -m benchmarks hierarchical.density DATA_FOLDER density|prediction [SET ...]
"""

import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd

import jaxhllm as hllm
from benchmarks.harness import in_fresh_process, read, serve

# The lowest test negative log-likelihood that we found for any kind of model. docs/benchmarks.md has the sources.
PUBLISHED = {
    "nltcs": 5.99,
    "msnbc": 6.04,
    "plants": 12.26,
    "baudio": 39.02,
    "jester": 51.94,
    "dna": 79.06,
    "kosarek": 10.56,
    "msweb": 9.62,
    "book": 33.75,
    "bbc": 240.31,
}


def learn(folder: str, goal: Any, name: str) -> tuple[float, float, float, str]:
    # Some columns are constant in the training rows, so both levels are declared.
    train, test = (
        read(Path(folder), f"{name}.{part}").astype(pd.CategoricalDtype([0, 1])) for part in ("train", "test")
    )
    model = hllm.fit(train, goal=goal)
    seconds, constant = time.process_time(), model.log_partition()
    mean_energy = model.log_prob(test).mean() + constant
    if constant.approximate and "upper" not in constant.attrs:
        raise ValueError(f"The fit of {name} has no bracket on log Z, so it has no pessimistic score.")
    lower, upper = (constant.attrs.get(end, constant) - mean_energy for end in ("lower", "upper"))
    return (
        lower,
        upper,
        seconds,
        f"{len(model.terms)} terms, {len(model.hidden)} hidden, {model.report.likelihood}",
    )


if __name__ == "__main__":
    serve(learn)
    for name in sys.argv[3:] or PUBLISHED:
        (lower, upper, seconds, notes), _, gigabytes = in_fresh_process(__spec__.name, *sys.argv[1:3], name)
        print(
            f"{name:8} {upper:.3f} (at best {lower:.3f})  published {PUBLISHED[name]:.2f}  "
            f"{upper / PUBLISHED[name] - 1:+.2%}  {seconds:4.0f} CPU s  {gigabytes:.1f} GB  {notes}",
            flush=True,
        )
