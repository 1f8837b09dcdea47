"""Most of the suite's time is compiling, so programs are kept: in memory, and on disk for the other processes."""

import os
import tempfile
from pathlib import Path

import jax
import pytest

from jaxhllm._util.compiling import program_counts

# Linux ends a process that wants over 65,530 memory maps, and a solver's program takes about 500.
MOST_MAPS, MAPS = 25_000, Path("/proc/self/maps")


def pytest_configure(config):
    # Most programs here are large and run on tiny arrays, so optimising them would take longer than running them.
    jax.config.update("jax_disable_most_optimizations", True)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="programs-")
        config.add_cleanup(folder.cleanup)
        for option, value in [
            ("jax_compilation_cache_dir", folder.name),
            ("jax_persistent_cache_min_compile_time_secs", 0.0),
        ]:
            jax.config.update(option, value)
            # Workers, notebooks and commands inherit these.
            os.environ[option.upper()] = str(value)
    # Each parallel worker gets its own cores, since XLA's idle threads spin on those of the others.
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores, workers = sorted(os.sched_getaffinity(0)), config.workerinput["workercount"]
        worker = int(config.workerinput["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[worker % len(cores) :: workers])


def forget_programs():
    jax.clear_caches()
    program_counts.clear()


@pytest.fixture(scope="module")
def optimized():
    """Programs as users get them, for tests that run them for long."""
    jax.config.update("jax_disable_most_optimizations", False)
    forget_programs()
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """The names of the programs that a test compiles or reads from disk. It starts with none in memory."""
    names = []

    def listen(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    forget_programs()
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="module", autouse=True)
def _limit_memory_maps():
    yield
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > MOST_MAPS:
        forget_programs()
