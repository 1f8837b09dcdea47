"""Time the main workloads and run the tests on whatever device JAX finds, within ten minutes. It needs no data.

    python -m benchmarks hierarchical.devices [WORKLOAD ...] [tests] [--minutes 10]

It prints the table of docs/benchmarks.md. Each workload has a fresh process, with no disk cache. Beside an accelerator
the longest also runs on two of the machine's cores. The tests get the time that is left.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxhllm as hllm
from benchmarks.harness import timed
from benchmarks.hierarchical.planted import planted

# Those that work the device hardest come first, in case time runs out.
FIRST_TESTS = ["hierarchical", "nn", "losses", "solvers", "model", "inference", "conditional"]
# The workloads may take this share of the time.
WORKLOADS_SHARE = 0.55

# A job's name, and a function that runs it and returns a figure by which two devices can be compared.
type Jobs = Iterator[tuple[str, Callable[[], float]]]


def last_objective(path: hllm.Path) -> float:
    assert all(model.report.converged for model in path)
    return path[-1].report.objective


def sweeps(name: str, table: np.ndarray, smallest: float) -> Jobs:
    lams = np.geomspace(0.2, smallest, 64)
    yield f"{name}: one lam", lambda: last_objective(hllm.sweep(table, lams=lams[-1:]))
    yield f"{name}: `sweep` of 64", lambda: last_objective(hllm.sweep(table, lams=lams))


def solve() -> Jobs:
    problem = hllm.Problem(planted(5000, 16)[0], max_order=3)
    swept, lams = jax.jit(jax.vmap(hllm.solve, in_axes=(None, 0))), np.geomspace(0.2, 0.004, 64)

    def run(lams: np.ndarray) -> float:
        solution = jax.device_get(swept(problem, lams))
        assert solution.converged.all()
        return float(solution.objective[-1])

    yield "`vmap(solve)`, float32: one lam", lambda: run(lams[-1:])
    yield "`vmap(solve)`, float32: 64 lams", lambda: run(lams)


def exact() -> Jobs:
    yield from sweeps("5,000 x 16, exact", planted(5000, 16)[0], 0.004)


def pseudo() -> Jobs:
    yield from sweeps("10,000 x 100, pseudo", planted(10_000, 100)[0], 0.03)


def default() -> Jobs:
    table = planted(10_000, 100)[0]
    yield "10,000 x 100: `fit` with no options", lambda: hllm.fit(table).report.objective


def long() -> Jobs:
    table, terms = planted(1_000_000, 100)

    def run() -> float:
        path = hllm.fit_path(table, lams=np.geomspace(0.4, 0.01, 6))
        assert len(terms & set(path[-1].terms)) > 0.95 * len(terms)
        return last_objective(path)

    yield "1,000,000 x 100: path of 6", run


def layer() -> Jobs:
    labels = planted(256 * 200, 14)[0].reshape(200, 256, 14)
    features = np.random.default_rng(0).standard_normal((200, 256, 64), np.float32)
    head, optimizer = (
        hllm.nn.CRF([2] * 14, 64, max_order=3, key=jax.random.key(0)),
        hllm.optim.adam(0.02, 0.01),
    )

    def step(carry: tuple, batch: tuple) -> tuple[tuple, jax.Array]:
        loss, gradient = jax.value_and_grad(lambda head: -jax.vmap(head.log_prob)(*batch).mean())(carry[0])
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), loss

    train = jax.jit(lambda head, *batches: jax.lax.scan(step, (head, optimizer.init(head)), batches)[1][-1])
    yield "`nn.CRF`, 14 labels: 200 steps of 256", lambda: float(train(head, features, labels))


WORKLOADS = {work.__name__: work for work in (long, solve, exact, pseudo, default, layer)}


@contextmanager
def counting() -> Iterator[dict[str, int]]:
    """Count compilations, and the arrays that go to the device and back. JAX logs those from C++."""
    counts, stderr = {"compilations": 0}, os.dup(2)

    def listen(event: str, duration: float, **_: Any) -> None:
        counts["compilations"] += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(listen)
    with tempfile.TemporaryFile() as log:
        # Unlike its context, the setting reaches other threads.
        jax.config.update("jax_transfer_guard", "log_explicit")
        os.dup2(log.fileno(), 2)
        try:
            yield counts
        finally:
            jax.config.update("jax_transfer_guard", "allow")
            os.dup2(stderr, 2)
            jax.monitoring.unregister_event_duration_listener(listen)
        log.seek(0)
        text = log.read()
        counts |= {
            "sent": text.count(b"host-to-device transfer"),
            "fetched": text.count(b"device-to-host transfer"),
        }


def measure(name: str) -> None:
    """Print a line of JSON for each job, as soon as it is done."""
    jax.devices()
    for job, run in WORKLOADS[name]():
        with counting() as counts:
            _, first = timed(run)
        objective, warm = timed(run)
        print(
            json.dumps({"job": job, "first": first, "warm": warm, "objective": objective} | counts),
            flush=True,
        )


def in_time(command: list[str], deadline: float, **environment: str) -> tuple[list[str], bool]:
    """The lines that a command printed until it ended or was interrupted, and whether it succeeded."""
    # Several processes share the device, so none may take its memory in advance.
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *command], stdout=output, env=os.environ | environment)
        for stop, until in ((signal.SIGINT, deadline - 15), (signal.SIGTERM, deadline)):
            try:
                process.wait(max(until - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.send_signal(stop)
        output.seek(0)
        return output.read().splitlines(), process.poll() == 0


def print_workload(name: str, deadline: float, *, on_cpu: bool = False) -> bool:
    command = ["-m", __spec__.name, "--measure", name, *["--two-cores"] * on_cpu]
    lines, succeeded = in_time(
        command, deadline, JAX_ENABLE_COMPILATION_CACHE="false", **{"JAX_PLATFORMS": "cpu"} if on_cpu else {}
    )
    for row in map(json.loads, lines):
        print(
            f"| {row['job']}{', on two cores' * on_cpu} | {row['first']:.1f} | {row['warm']:.2f} "
            f"| {row['compilations']} | {row['sent']:,} | {row['fetched']:,} | {row['objective']:.6f} |",
            flush=True,
        )
    if not succeeded:
        print(f"| {name}: failed, or ran out of time |", flush=True)
    return succeeded


def print_tests(deadline: float) -> bool:
    options = ["-q", "--tb=short", "-n", "auto", "--dist", "worksteal", "--continue-on-collection-errors"]
    others = {path.relative_to("tests").parts[0] for path in Path("tests").rglob("test_*.py")} - {
        *FIRST_TESTS
    }
    tests = [f"tests/{name}" for name in (*FIRST_TESTS, *sorted(others))]
    lines, succeeded = in_time(["-m", "pytest", *options, *tests, "jaxhllm"], deadline)
    print("", *lines[-1:] if succeeded else lines, sep="\n")
    return succeeded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(WORKLOADS)} and tests; by default all")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--measure", choices=WORKLOADS, help=argparse.SUPPRESS)
    parser.add_argument("--two-cores", action="store_true", help=argparse.SUPPRESS)
    arguments, start = parser.parse_args(), time.monotonic()
    if arguments.two_cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    if arguments.measure:
        return measure(arguments.measure)
    parts, seconds = arguments.parts or [*WORKLOADS, "tests"], 60 * arguments.minutes
    if unknown := set(parts) - {*WORKLOADS, "tests"}:
        parser.error(f"there is no workload {unknown.pop()!r}")
    (device,), _ = in_time(["-c", "import jax; print(jax.devices()[0].device_kind)"], start + seconds)
    print(f"{device}, JAX {jax.__version__}, Python {platform.python_version()}\n")
    print("| Job | First call, s | Warm, s | Compilations | Arrays sent | Arrays fetched | Objective |")
    print("|---" * 7 + "|", flush=True)
    deadline = start + seconds * (WORKLOADS_SHARE if "tests" in parts else 1)
    results = [print_workload(name, deadline) for name in parts if name in WORKLOADS]
    if "long" in parts and device != "cpu":
        results.append(print_workload("long", deadline, on_cpu=True))
    if "tests" in parts:
        results.append(print_tests(start + seconds))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
