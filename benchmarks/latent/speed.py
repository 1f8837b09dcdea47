"""Latent classes beside StepMix.

python -m benchmarks latent.speed DATA STEPMIX_PYTHON

StepMix gets a single start, which is its default. Ours is a first call, with its default of eight.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jaxhllm as hllm
from benchmarks.entries import inputs
from benchmarks.harness import read, timed


def compare(name: str, table: pd.DataFrame, classes: int, python: str) -> None:
    model, ours = timed(hllm.latent.classes, table, components=classes)
    with tempfile.TemporaryDirectory() as folder:
        np.save(file := Path(folder, "codes.npy"), model.encode(table).astype(int))
        output = subprocess.check_output(
            [python, Path(__file__).with_name("peers.py"), file, str(classes), "1"]
        )
    theirs, log_likelihood = map(float, output.split()[-2:])
    print(
        f"{name}, {classes} classes: {ours:.2f} s, log-likelihood {model.report.log_likelihood:,.1f}; "
        f"StepMix {theirs:.2f} s, {log_likelihood:,.1f}; {theirs / ours:.1f} times ours",
        flush=True,
    )


if __name__ == "__main__":
    compare("50,000 x 25", inputs.table((50_000, 25)), 6, sys.argv[2])
    for name, classes in [("nltcs.train", 4), ("sachs", 6)]:
        compare(name, read(Path(sys.argv[1]), name), classes, sys.argv[2])
