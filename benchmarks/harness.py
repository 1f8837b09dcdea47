"""What the benchmarks share: reading a public table, and timing work in a fresh process."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

_FLAG = "--in-this-process"


def read(folder: Path, name: str, rows: int | None = None) -> pd.DataFrame:
    """`name.csv` or `name.csv.gz`. docs/benchmarks.md says where each table comes from."""
    file = next(file for suffix in (".csv", ".csv.gz") if (file := folder / f"{name}{suffix}").exists())
    return pd.read_csv(file, nrows=rows, keep_default_na=False, na_values=[""])


def in_fresh_process(module: str, *arguments: str, timeout: float | None = None) -> tuple[Any, float, float]:
    """What the module's `serve` returns, with the seconds and peak gigabytes, imports and compiling included."""
    environment, start = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}, time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-m", module, _FLAG, *arguments], env=environment, timeout=timeout
    )
    result, gigabytes = json.loads(output.splitlines()[-1])
    return result, time.perf_counter() - start, gigabytes


def serve(work: Callable[..., Any]) -> None:
    """If this process was started by `in_fresh_process`, do the work and exit."""
    if sys.argv[1:2] == [_FLAG]:
        result = work(*sys.argv[2:])
        print(json.dumps([result, peak_gigabytes()]))
        sys.exit()


def peak_gigabytes(who: int = resource.RUSAGE_SELF) -> float:
    return resource.getrusage(who).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - start
