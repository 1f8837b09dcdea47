"""The command line's arguments and errors. JAX and pandas load only when a command runs."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

_INTERRUPTED, _PIPE_CLOSED = 130, 141
_LEARNERS = (
    "hierarchical",
    "chow_liu",
    "greedy",
    "nodewise",
    "separators",
    "induction",
    "camel",
    "piecewise",
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # What is piped or redirected must read back, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        _check_outputs(options)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _report("warning", message)
            getattr(import_module("jaxhllm.commands"), options.command)(options)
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


def _report(kind: str, message: object) -> None:
    print(f"jaxhllm: {kind}:", *str(message).splitlines(), file=sys.stderr)


def _check_outputs(options: argparse.Namespace) -> None:
    """Refuse an output that cannot be written, or would destroy another file of this run, before any work."""
    taken = [Path(file) for name in ("data", "model") if (file := getattr(options, name, None))]
    for option in ("save", "plot", "output"):
        file = getattr(options, option, None)
        if file is None or (option, file) == ("output", "-"):
            continue
        path = Path(file)
        if any(_same_file(path, other) for other in taken):
            cause = "is a file that this command also reads or writes"
        elif path.is_dir() or not os.path.basename(file):
            cause = "is a folder"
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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _report("error", f"{message}. See '{self.prog} --help'.")
        self.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxhllm", description="Learn which categorical columns interact, and query them.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        if name not in ("fit", "compare"):
            added.add_argument("model", type=os.path.expanduser, help="a file from 'jaxhllm fit --save'")
        return added

    learners = ", ".join(_LEARNERS)
    fit = command("fit", "learn a model from a CSV file, and print its terms")
    _add_table(fit)
    fit.add_argument("--learner", choices=_LEARNERS, metavar="NAME", help=f"{learners} (default: the first)")
    fit.add_argument("--lam", type=float, help="the penalty's strength (default: by held-out score)")
    fit.add_argument("--goal", choices=["prediction", "structure"], help="structure keeps few false terms")
    fit.add_argument("--loss", choices=["auto", "exact", "pseudo"], help="which likelihood to maximise")
    fit.add_argument("--max-order", type=int, metavar="N", help="the most columns in one term")

    compare = command("compare", "fit several learners to a CSV file, and score them on held-out rows")
    _add_table(compare)
    compare.add_argument(
        "--learners", nargs="+", choices=_LEARNERS, metavar="NAME", help=f"any of {learners}"
    )
    compare.add_argument(
        "--cross-validate", action="store_true", help="score all five folds, and not just one"
    )

    for learning in (fit, compare):
        learning.add_argument(
            "--missing", choices=["use", "level", "drop", "refuse"], help="for incomplete rows"
        )
        learning.add_argument("--seed", type=int, default=0, help="for the held-out split (default: 0)")
        _add_list(learning, "--drop", "COLUMN", "leave these columns out")
        _add_list(learning, "--bin", "COLUMN[=BINS]", "cut numbers into levels: age, age=3 or age=35,55")
    _add_file(fit, "--save", "save the model")
    _add_file(fit, "--plot", "draw the terms, as .png, .svg or .pdf")

    score = command("score", "print the mean log-probability of a CSV file's rows")
    _add_table(score)
    score.add_argument("--pseudo", action="store_true", help="use the pseudo-log-likelihood")
    _add_file(score, "--output", "write each row with its score, as CSV ('-' prints them)")

    sample = command("sample", "draw rows from a model, as CSV")
    sample.add_argument("-n", "--rows", type=int, default=1000, help="how many (default: 1000)")
    sample.add_argument("--seed", type=int, default=0, help="the same seed gives the same rows (default: 0)")

    query = command("query", "print the joint probabilities of some columns, as CSV")
    query.add_argument("columns", nargs="*", metavar="column", help="the columns to tabulate")
    query.add_argument("--most-probable", action="store_true", help="print the most probable row instead")

    for asking in (sample, query):
        _add_list(asking, "--given", "COLUMN=LEVEL", "condition on these values")
        _add_file(asking, "--output", "write to this file instead")
    return parser


def _add_table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=os.path.expanduser, help="a CSV file, which may be compressed")
    parser.add_argument("--counts", metavar="COLUMN", help="the column that says how often each row occurs")
    doubts = parser.add_argument_group("for a file that is ambiguous")
    _add_list(doubts, "--na", "LABEL", "the labels that mean a missing value ('' for none)")
    doubts.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    doubts.add_argument("--header", type=int, metavar="LINE", help="the line of the column names, from 1")
    doubts.add_argument("--encoding", default="utf-8-sig", help="such as cp1252 (default: UTF-8)")


def _add_list(parser: Any, flag: str, metavar: str, summary: str) -> None:
    parser.add_argument(flag, action="extend", nargs="+", metavar=metavar, help=summary)


def _add_file(parser: argparse.ArgumentParser, flag: str, summary: str) -> None:
    parser.add_argument(flag, type=os.path.expanduser, metavar="FILE", help=summary)
