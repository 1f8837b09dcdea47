"""64 lams as a path, as a sweep, and as a sweep under `vmap` in batches of 8.

python -m benchmarks hierarchical.sweeps DATA_FOLDER [WAY ...]
"""

import sys
from pathlib import Path

import numpy as np

import jaxhllm as hllm
from benchmarks.harness import in_fresh_process, read, serve, timed

# Each table with its loss and its smallest lam.
TABLES = {"sachs": ("exact", 0.004), "nltcs.train": ("pseudo", 0.004), "dna.train": ("pseudo", 0.03)}
WAYS = {"path": (hllm.fit_path, {}), "sweep": (hllm.sweep, {}), "vmap": (hllm.sweep, {"lanes": 8})}


def twice(folder: str, name: str, way: str) -> tuple[list[float], float, float]:
    table, (loss, smallest), (follow, options) = read(Path(folder), name), TABLES[name], WAYS[way]
    lams = np.geomspace(0.128, smallest, 64)
    (models, first), (_, again) = (timed(follow, table, lams=lams, loss=loss, **options) for _ in range(2))
    return [model.report.objective for model in models], first, again


if __name__ == "__main__":
    serve(twice)
    for name in TABLES:
        path = None
        for way in sys.argv[2:] or WAYS:
            objectives, first, again = in_fresh_process(__spec__.name, sys.argv[1], name, way)[0]
            path = path or objectives
            gap = np.abs(np.divide(objectives, path) - 1).max()
            print(
                f"{name:12} {way:6} first call {first:5.1f} s, again {again:5.1f} s, gap {gap:.0e}",
                flush=True,
            )
