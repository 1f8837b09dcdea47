"""The commands and options of the command line."""

import argparse
import os
from typing import Any, NoReturn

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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxhllm: error: {' '.join(message.splitlines())}. See '{self.prog} --help'.\n")


def new_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxhllm", description="Learn which columns of a table interact, and query them.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        if name not in ("fit", "compare", "impute"):
            added.add_argument("model", type=os.path.expanduser, help="a file from 'jaxhllm fit --save'")
        return added

    learners = ", ".join(_LEARNERS)
    fit = command("fit", "learn a model from a table, and print its terms")
    _add_table(fit)
    fit.add_argument("--learner", choices=_LEARNERS, metavar="NAME", help=f"{learners} (default: the first)")
    fit.add_argument("--lam", type=float, help="the penalty's strength (default: by held-out score)")
    fit.add_argument(
        "--goal",
        choices=["prediction", "structure", "density"],
        help="structure keeps few false terms; density takes minutes to find the best joint distribution",
    )
    fit.add_argument("--alpha", type=float, help="the error rate that --goal structure allows")
    fit.add_argument("--correction", choices=["bonferroni", "fdr"], help="which error rate that is")
    fit.add_argument("--loss", choices=["auto", "exact", "pseudo"], help="which likelihood to maximise")
    fit.add_argument("--max-order", type=int, metavar="N", help="the most columns in one term")
    fit.add_argument("--degree", type=int, metavar="N", help="of the polynomials in each ordered column")

    impute = command("impute", "complete a table's gaps several times over, as CSV")
    _add_table(impute)
    impute.add_argument("-m", type=int, default=20, help="how many completions to draw (default: 20)")
    _add_file(impute, "--output", "write to this file instead")

    for sampled in (fit, impute):
        survey = sampled.add_argument_group("for a survey")
        survey.add_argument("--weights", metavar="COLUMN", help="the column of sampling weights")
        survey.add_argument("--strata", metavar="COLUMN", help="the column that names each row's stratum")
        survey.add_argument("--clusters", metavar="COLUMN", help="the column that names each row's cluster")

    compare = command("compare", "fit several learners to a table, and score them on held-out rows")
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
    for learning in (fit, compare, impute):
        learning.add_argument("--seed", type=int, default=0, help="for splits and draws (default: 0)")
        learning.add_argument(
            "--cross-table", metavar="NAME", help="the cells are counts, and NAME's levels head the columns"
        )
        kinds = learning.add_argument_group("for columns whose types mislead")
        _add_list(kinds, "--ordinal", "COLUMN[=LEVELS]", "ordered levels: grade or grade=low,mid,high")
        _add_list(kinds, "--nominal", "COLUMN", "unrelated labels, even if they are numbers")
        _add_list(kinds, "--numeric", "COLUMN", "measurements, even if they have few values")
        _add_list(kinds, "--ignore", "COLUMN", "leave these columns out", "--drop")
        _add_list(kinds, "--bin", "COLUMN[=BINS]", "cut numbers into levels: age, age=3 or age=35,55")
    _add_file(fit, "--save", "save the model")
    _add_file(fit, "--plot", "draw the terms, as .png, .svg or .pdf")
    _add_file(fit, "--report", "write the findings and pictures as one HTML page (default goal: structure)")
    fit.add_argument(
        "--by", metavar="COLUMN", help="in the report, compare the groups that this column names"
    )

    score = command("score", "print the mean log-probability of a table's rows")
    _add_table(score)
    score.add_argument("--weights", metavar="COLUMN", help="the column of sampling weights")
    score.add_argument("--pseudo", action="store_true", help="use the pseudo-log-likelihood")
    _add_file(score, "--output", "write each row with its score, as CSV ('-' prints them)")

    sample = command("sample", "draw rows from a model, as CSV")
    sample.add_argument("-n", "--rows", type=int, default=1000, help="how many (default: 1000)")
    sample.add_argument("--seed", type=int, help="the same seed gives the same rows (default: fresh ones)")
    sample.add_argument("--gaps", action="store_true", help="leave cells empty, as the fitted table did")
    sample.add_argument(
        "--no-rules", dest="rules", action="store_false", help="let rows break the table's hard rules"
    )

    query = command("query", "print the joint probabilities of some columns, as CSV")
    query.add_argument("columns", nargs="*", metavar="column", help="the columns to tabulate")
    query.add_argument("--most-probable", action="store_true", help="print the most probable row instead")

    for asking in (sample, query):
        _add_list(asking, "--given", "COLUMN=LEVEL", "condition on these values, or on a range: age=30..40")
        _add_file(asking, "--output", "write to this file instead")
    return parser


def _add_table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=os.path.expanduser, help="a CSV, Parquet or Excel file")
    parser.add_argument("--sheet", metavar="NAME", help="the sheet of a workbook (default: its first)")
    parser.add_argument("--counts", metavar="COLUMN", help="the column that says how often each row occurs")
    doubts = parser.add_argument_group("for a file that is ambiguous")
    _add_list(doubts, "--na", "LABEL", "the labels that mean a missing value ('' for none)")
    doubts.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    doubts.add_argument("--header", type=int, metavar="LINE", help="the line of the column names, from 1")
    doubts.add_argument("--encoding", default="utf-8-sig", help="such as cp1252 (default: UTF-8)")


def _add_list(parser: Any, flag: str, metavar: str, summary: str, *aliases: str) -> None:
    parser.add_argument(flag, *aliases, action="extend", nargs="+", metavar=metavar, help=summary)


def _add_file(parser: argparse.ArgumentParser, flag: str, summary: str) -> None:
    parser.add_argument(flag, type=os.path.expanduser, metavar="FILE", help=summary)
