"""What each command of the command line does."""

import inspect
import sys
from argparse import Namespace
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxhllm as hllm
from jaxhllm import plots
from jaxhllm.data.bins import Bins
from jaxhllm.data.columns import COUNTS
from jaxhllm.data.counts import is_count_name, is_r_table, likely_counts, split_counts, without_totals
from jaxhllm.data.cross_tables import cross_table
from jaxhllm.data.files import PARQUET, read_file
from jaxhllm.data.prepare import DEFAULT_BINS, Cuts, bin_columns
from jaxhllm.data.spelling import Lookup
from jaxhllm.data.variables import find_column, listed
from jaxhllm.io.archive import replacing
from jaxhllm.io.csv import write_csv
from jaxhllm.io.loading import load
from jaxhllm.model.display import as_text
from jaxhllm.model.model import Model
from jaxhllm.plots.canvas import pyplot

_PICTURE_FORMATS = (".png", ".svg", ".pdf")
_DESIGN = ("weights", "strata", "clusters")


def fit(options: Namespace) -> None:
    """Learn a model, save and draw it if asked, and print its terms."""
    if options.plot and Path(options.plot).suffix.lower() not in _PICTURE_FORMATS:
        raise ValueError(f"--plot {options.plot} needs a name that ends in {listed(_PICTURE_FORMATS)}.")
    if options.plot or options.report:
        pyplot().switch_backend("agg")
    if options.by and not options.report:
        raise ValueError("--by adds a comparison to the report. Name its file with --report.")
    if options.report and options.goal == "density":
        raise ValueError(
            "--report tests terms, and --goal density adds hidden columns. Leave one of them out."
        )
    name = options.learner or "hierarchical"
    learner = hllm.fit if name == "hierarchical" else getattr(hllm.graphs, name)
    chosen = _given_options(
        options,
        "lam",
        "goal",
        "alpha",
        "correction",
        "loss",
        "max_order",
        "degree",
        "missing",
        "seed",
        *_DESIGN,
    )
    if learner is not hllm.fit:
        taken = inspect.signature(learner).parameters
        if others := [option for option in chosen if option not in (*taken, "seed")]:
            raise ValueError(
                f"--{others[0].replace('_', '-')} does not apply to --learner {name}. Leave it out."
            )
        chosen = {option: value for option, value in chosen.items() if option in taken}
    elif options.report and options.lam is None:
        # A model that is tuned to predict has false higher terms, which would stand in for the true ones below them.
        chosen.setdefault("goal", "structure")
    table, counts = _training_rows(options)
    design = _design(options, table)
    if options.by:
        find_column(options.by, table.index.names if isinstance(table, pd.Series) else table.columns)
    model = learner(table, counts=counts, **chosen | design, **_kinds(options, table))
    # Files come first, so that a reader who closes the pipe does not lose them.
    if options.save:
        model.save(options.save)
    if options.plot:
        plots.graph(model)
        pyplot().savefig(options.plot, dpi=150)
    if options.report:
        title = f"Which columns of {Path(options.data).name} interact"
        plots.report(model, table, options.report, by=options.by, title=title, counts=counts, **design)
    print(as_text(model.variables, model.strengths, model.report, most=None))


def impute(options: Namespace) -> None:
    """Write several completions of a table one below the other, each row with the number of its completion."""
    table, counts = _training_rows(options, keeps_ignored=True)
    keywords = _design(options, table) | _kinds(options, table)
    imputations = hllm.multiple_impute(table, options.m, counts=counts, seed=options.seed, **keywords)
    numbered = (
        _beside(frame, pd.Series(number, frame.index, name="imputation"))
        for number, frame in enumerate(imputations, 1)
    )
    stacked = pd.concat(numbered)
    # A first column that the reader took for the rows' names is data too.
    _write(stacked.reset_index(drop=not any(stacked.index.names)), options.output)


def compare(options: Namespace) -> None:
    """Print the held-out scores of several learners."""
    table, counts = _training_rows(options)
    chosen = _given_options(options, "learners", "cross_validate", "missing", "seed")
    print(hllm.graphs.compare(table, counts=counts, **chosen, **_kinds(options, table)))


def score(options: Namespace) -> None:
    """Print the mean log-probability of a file's rows, or write each row with its own."""
    model = _load_model(options.model)
    table = _read(options, levels=model.levels)
    others = [name for name, reason in model.report.ignored.items() if reason != COUNTS]
    column = _counts(options, table, [*model.kinds, *others])
    rows, counts = without_totals(*split_counts(table, column))
    weights = counts * _weights(options, table)
    if not weights.any():
        raise ValueError(f"{options.data} has no observations to score.")
    counted = weights > 0
    rows = bin_columns(rows.loc[counted], like=model)
    scores = model.pseudo_log_prob(rows) if options.pseudo else model.log_prob(rows)
    _say_if_approximate(scores)
    if options.output:
        _write(_beside(table.loc[counted], scores), options.output)
    if options.output != "-":
        mean = np.average(scores, weights=weights[counted])
        print(
            f"{mean:.6f} mean {scores.name} over {counts[counted].sum():.10g} observations"
            + (" (approximate)" if scores.attrs.get("approximate") else "")
        )


def sample(options: Namespace) -> None:
    """Write rows drawn from a model."""
    model = _load_model(options.model)
    given = _given(options.given or (), model)
    rows = model.sample(options.rows, seed=options.seed, given=given, rules=options.rules, gaps=options.gaps)
    _say_if_approximate(rows)
    _write(rows, options.output)


def query(options: Namespace) -> None:
    """Write the joint distribution of some columns, or the most probable row."""
    if bool(options.columns) == options.most_probable:
        raise ValueError("Either name the columns to tabulate, or pass --most-probable.")
    model = _load_model(options.model)
    given = _given(options.given or (), model)
    if options.most_probable:
        answer = model.most_probable(given=given)
        table = answer.to_frame().T
    else:
        answer = model.marginal(options.columns, given=given)
        table = _beside(answer.index.to_frame(index=False), answer)
    _say_if_approximate(answer)
    _write(table, options.output)


def _given_options(options: Namespace, *names: str) -> dict[str, Any]:
    """Those of these options that the user gave, so that the library's defaults hold for the rest."""
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def _design(options: Namespace, table: pd.DataFrame | pd.Series) -> dict[str, Any]:
    """The columns of a survey's design, as the table spells them."""
    return {key: find_column(name, table.columns) for key, name in _given_options(options, *_DESIGN).items()}


def _training_rows(
    options: Namespace, *, keeps_ignored: bool = False
) -> tuple[pd.DataFrame | pd.Series, Any]:
    """The table to learn from, and its `counts`."""
    if options.cross_table is not None:
        if _given_options(options, "counts", "bin", *_DESIGN):
            raise ValueError(
                "--cross-table counts the cells. Leave out --counts, --bin and any survey design."
            )
        table = _read(options, drop=options.ignore or (), row_names=True, cross_table=True)
        return cross_table(table, options.cross_table), None
    dropped = () if keeps_ignored else options.ignore or ()
    table = _read(options, drop=dropped)
    declared = [_assignment(text, table.columns)[0] for text in options.ordinal or ()]
    counts = _counts(options, table, [*declared, *(options.nominal or ()), *(options.numeric or ())])
    bins = dict(_bins(request, table.columns) for request in options.bin or ())
    if bins:
        # Bins are of equal size in the population that the rows stand for.
        table = bin_columns(
            table, bins=bins, counts=split_counts(table, counts)[1] * _weights(options, table)
        )
    # Their cells went unread, but the model lists them as left out.
    table = table.assign(**dict.fromkeys(dropped, np.nan))
    return table, np.ones(len(table)) if options.counts == "" else options.counts and counts


def _kinds(options: Namespace, table: pd.DataFrame | pd.Series) -> dict[str, Any]:
    """The keywords that overrule the types of the table's columns."""
    is_counts = isinstance(table, pd.Series)
    kinds = _given_options(options, "nominal", "numeric", *() if is_counts else ["ignore"])
    orders = (
        _assignment(text, table.index.names if is_counts else table.columns) for text in options.ordinal or ()
    )
    return kinds | {"ordinal": {name: levels.split(",") if levels else None for name, levels in orders}}


def _read(options: Namespace, **extra: Any) -> pd.DataFrame:
    return read_file(
        options.data,
        na=options.na,
        decimal=options.decimal,
        header=options.header,
        encoding=options.encoding,
        sheet=options.sheet,
        **extra,
    )


def _counts(options: Namespace, table: pd.DataFrame, variables: Sequence[Hashable]) -> Hashable:
    """The column of counts, or None. Taking a contingency table's cells for observations would be wrong."""
    if options.counts is not None:
        return find_column(options.counts, table.columns) if options.counts else None
    design = _design(options, table).values()
    known = Lookup(variables)
    cells = table.drop(
        columns=[*design, *(name for name in table if is_count_name(name) and known.find(name) is not None)]
    )
    if (column := likely_counts(cells)) is not None and not is_r_table(cells, column):
        raise ValueError(
            f"Column {column!r} seems to hold counts. Pass --counts {column}, or --counts '' if not."
        )
    return column


def _weights(options: Namespace, table: pd.DataFrame) -> np.ndarray:
    """Each row's sampling weight, or ones."""
    name = getattr(options, "weights", None)
    return split_counts(table, name and find_column(name, table.columns))[1]


def _write(table: pd.DataFrame, file: str | None) -> None:
    if file in (None, "-"):
        write_csv(table, sys.stdout)
    elif Path(file).suffix.lower() in PARQUET:
        bins = {name: str for name, dtype in table.dtypes.items() if isinstance(dtype, pd.IntervalDtype)}
        with replacing(file) as stream:
            table.astype(bins).rename(columns=str).to_parquet(stream, index=False)
    else:
        with open(file, "w", encoding="utf-8", newline="") as stream:
            write_csv(table, stream)


def _beside(table: pd.DataFrame, answer: pd.Series) -> pd.DataFrame:
    """The table with the answer and any standard errors as new columns, under names that it lacks."""
    table = table.copy(deep=False)
    for name, values in (
        (answer.name, answer.to_numpy()),
        ("standard_error", answer.attrs.get("standard_error")),
    ):
        while name in table.columns:
            name = f"{name}_"
        if values is not None:
            table[name] = values
    return table


def _say_if_approximate(answer: pd.Series | pd.DataFrame) -> None:
    if answer.attrs.get("approximate"):
        print("jaxhllm: note: The model is too wide to be exact, so this is approximate.", file=sys.stderr)


def _assignment(text: str, columns: Any) -> tuple[Hashable, str]:
    """The two sides of COLUMN=VALUE, either of which may hold an equals sign of its own."""
    lookup = Lookup(columns)
    ends = (end for end in range(len(text), 0, -1) if text[end : end + 1] in ("=", ""))
    name = next((text[:end] for end in ends if lookup.find(text[:end]) is not None), text.partition("=")[0])
    return find_column(name, columns), text[len(name) + 1 :]


def _bins(request: str, columns: Any) -> tuple[Hashable, Cuts]:
    """The column and bins of one --bin, such as age, age=3 or age=35,55."""
    name, wanted = _assignment(request, columns)
    try:
        if not wanted or wanted.isdigit():
            return name, int(wanted or DEFAULT_BINS)
        return name, [float(cut) for cut in wanted.rstrip(",").split(",")]
    except ValueError:
        raise ValueError(f"--bin {request} needs a number of bins, or cut points such as 35,55.") from None


def _given(assignments: Iterable[str], model: Model) -> dict[Hashable, Any]:
    """The levels of --given, by column."""
    given = {}
    for text in assignments:
        name, level = _assignment(text, model.variables.names)
        # Nothing after the equals sign means the level for missing cells, if the column has one.
        gap = text.endswith("=") and None in model.levels[name]
        if not (level or gap) or given.setdefault(name, level or None) != (level or None):
            raise ValueError(f"--given needs exactly one level for column {name!r}, as in {name}=LEVEL.")
    # A number stands for its bin.
    given = bin_columns(pd.DataFrame([given]), like=model).iloc[0].to_dict()
    for name, bins in model.variables.bins.items():
        if len(ends := str(given.get(name)).split("..")) == 2:
            given[name] = _range(name, ends, bins)
    return given


def _range(name: Hashable, ends: list[str], bins: Bins) -> pd.Interval:
    """The closed interval of LOW..HIGH. An end that is left out is that of the column."""
    try:
        numbers = [
            bins.scale.numbers([end]) if end else own
            for end, own in zip(ends, (bins.least[:1], bins.greatest[-1:]), strict=True)
        ]
        low, high = (bins.scale.means(number.astype(float))[0] for number in numbers)
        return pd.Interval(low, high, "both")
    except ValueError:
        raise ValueError(
            f"--given {name}={'..'.join(ends)} is no range of that column. Give LOW..HIGH."
        ) from None


def _load_model(file: str) -> Model:
    model = load(file)
    if not isinstance(model, Model):
        raise ValueError(f"{file!r} holds a {type(model).__name__}. Open it in Python, with jaxhllm.load.")
    return model
