"""The command line: run one command and report its errors. JAX and pandas load only when a command runs."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from jaxhllm.cli.arguments import new_parser

_INTERRUPTED, _PIPE_CLOSED = 130, 141
_CACHE_BYTES = 256 << 20


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    options = new_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # What is piped or redirected must read back, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        _check_outputs(options)
        _keep_compiled_programs()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _report("warning", message)
            getattr(import_module("jaxhllm.cli.commands"), options.command)(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more on exit, which would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        _report("error", f"{error.filename}: {error.strerror}." if error.filename else error)
    except MemoryError:
        _report("error", "There is not enough memory. Use fewer rows or columns, or a lower --max-order.")
    except (ValueError, ImportError) as error:
        _report("error", error)
    else:
        return 0
    return 1


def _keep_compiled_programs() -> None:
    """Turn on JAX's disk cache, unless the user has set one up or a program that already uses JAX called `main`."""
    if "jax" in sys.modules or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    # Without a folder that it can write to, the command only compiles afresh.
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxhllm"
        # JAX runs what it finds there, so nobody else may write to it.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))


def _report(kind: str, message: object) -> None:
    print(f"jaxhllm: {kind}:", *str(message).splitlines(), file=sys.stderr)


def _check_outputs(options: argparse.Namespace) -> None:
    """Refuse an output that cannot be written, or would destroy another file of this run, before any work."""
    taken = [Path(file) for name in ("data", "model") if (file := getattr(options, name, None))]
    for option in ("save", "plot", "report", "output"):
        file = getattr(options, option, None)
        if file is None or (option, file) == ("output", "-"):
            continue
        path = Path(file)
        if any(_same_file(path, other) for other in taken):
            cause = "is a file that this command also reads or writes"
        elif path.is_dir() or not os.path.basename(file):
            cause = "is a folder"
        elif option == "output" and path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
            cause = "is a workbook, and only CSV and Parquet are written"
        elif not path.parent.is_dir():
            cause = "is in a folder that does not exist"
        elif not os.access(path if path.exists() else path.parent, os.W_OK):
            cause = "cannot be written"
        else:
            taken.append(path)
            continue
        raise ValueError(f"--{option} {file} {cause}. Choose another file.")


def _same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()
