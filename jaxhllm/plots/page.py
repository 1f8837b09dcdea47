"""A whole analysis as one HTML page, which needs no other file and runs no script."""

# Without this, `inspect.signature` fails on names that only the type checker imports.
from __future__ import annotations

import io
import os
from base64 import b64encode
from collections.abc import Hashable, Iterator
from dataclasses import replace
from html import escape
from typing import TYPE_CHECKING, Any

import pandas as pd

from jaxhllm._util.checks import check_count
from jaxhllm.data.imputations import SAMPLING
from jaxhllm.data.survey import ColumnLike
from jaxhllm.data.table import CountsLike, Dataset, TableLike
from jaxhllm.findings.groups import Comparison, compare_groups
from jaxhllm.findings.rows import fitted_rows
from jaxhllm.findings.summary import Summary, summary
from jaxhllm.hierarchical.learner.stability import bootstrap_terms
from jaxhllm.io.archive import replacing
from jaxhllm.model.model import Model
from jaxhllm.plots import canvas
from jaxhllm.plots.charts import frequencies
from jaxhllm.plots.intervals import forest
from jaxhllm.plots.network import MAX_GROUPS, graph, groups
from jaxhllm.plots.tiles import draw_mosaic

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOSAICS, _MOST_EFFECTS, _MOST_DIFFERENCES, _MOST_BARS, _MOST_LEVELS = 2, 20, 10, 40, 12
# With its text left as text, a picture shows any script that the reader's fonts have.
_SVG: Any = {"svg.fonttype": "none", "svg.hashsalt": "jaxhllm"}
_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #111827; background: white; max-width: 66rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d1d5db }
section > div { overflow-x: auto }
table { border-collapse: collapse; font-size: 0.85rem; font-variant-numeric: tabular-nums }
th, td { padding: 0.3rem 0.5rem; border-bottom: 1px solid #e5e7eb; vertical-align: top; text-align: left }
[style*=right] { white-space: nowrap }
figure { margin: 1.5rem 0; break-inside: avoid }
img { max-width: 100% }
figcaption, table + p { color: #4b5563; font-size: 0.875rem; max-width: 50rem }
</style>"""


def report(
    model: Model,
    table: TableLike,
    file: str | os.PathLike,
    *,
    by: Hashable = None,
    title: str = "Which columns interact",
    resamples: int = 20,
    counts: CountsLike = None,
    weights: ColumnLike = None,
    strata: ColumnLike = None,
    clusters: ColumnLike = None,
) -> None:
    """Write a model's summary and pictures as one HTML page that can be sent to a colleague.

    Args:
        model: Anything that `summary` takes. One from `goal="structure"` or `fit_terms` reads best.
        table: The rows that it was fitted to.
        file: Where to write. An existing file survives a failure.
        by: A column of the model, between whose levels the interactions are compared.
        title: The page's heading.
        resamples: On how many halves of the rows `fit`'s choice of terms is repeated. Zero leaves that out.
        counts: As in `summary`, and so are `weights`, `strata` and `clusters`.

    >>> import tempfile
    >>> import jaxhllm as hllm
    >>> table = hllm.datasets.anes96()[["age", "vote"]]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report(hllm.fit_terms(table, [("age", "vote")]), table, f"{folder}/voters.html")
    """
    check_count("resamples", resamples, least=0)
    canvas.pyplot()
    sampling = {"counts": counts, "weights": weights, "strata": strata, "clusters": clusters}
    found, dataset = summary(model, table, **sampling), fitted_rows(model, table, **sampling)
    options = {key: value for key, value in model.options.items() if key not in (*SAMPLING, "refit")}
    sections = {"The network": _network(model), "What was found": _findings(found)}
    if by is not None:
        by = model.variables.names[model.variables.position(by)]
        sections["Differences between groups"] = _differences(compare_groups(dataset, by))
    sections["The clearest terms, cell by cell"] = _mosaics(found, dataset)
    if resamples and options.get("lam") and model.report.learner == "hierarchical":
        sections["How stable the terms are"] = _stability(dataset, resamples, options)
    sections["The columns"] = _columns(found)
    parts = [_HEAD, f"<title>{escape(title)}</title>", f"<h1>{escape(title)}</h1>"]
    for heading, contents in sections.items():
        if body := "\n".join(contents):
            parts.append(f"<section><h2>{heading}</h2>\n{body}</section>")
    with replacing(file) as stream:
        stream.write("\n".join([*parts, "</html>\n"]).encode("utf-8", "replace"))


def _network(model: Model) -> Iterator[str]:
    yield _figure(
        graph(model),
        "A line joins two columns that are related even when all the others are held fixed, and is wider the "
        "stronger that is. A square joins three or more, where the relation of two depends on the others. "
        "Blue joins columns that rise together, and orange ones that go opposite ways. A label under a name is "
        "the one that counts as higher.",
    )


def _findings(found: Summary) -> Iterator[str]:
    yield found._repr_html_()
    if len(found.terms):
        yield _figure(
            forest(found, most=_MOST_EFFECTS),
            "Odds ratios with their 95% intervals, where 1 means no relation. For three columns it is a ratio of two "
            "odds ratios. An open circle marks an interval that includes 1.",
        )


def _differences(comparison: Comparison) -> Iterator[str]:
    yield replace(comparison, terms=comparison.terms[:_MOST_DIFFERENCES])._repr_html_()
    if len(comparison.terms):
        yield _figure(
            forest(comparison, most=_MOST_DIFFERENCES),
            "How many times larger an odds ratio is in one group than in another, where 1 means no difference. Each "
            "interval stands alone, so among many terms some will exclude 1 by chance.",
        )
    if len(comparison.groups) <= MAX_GROUPS:
        yield _figure(
            groups(comparison)[0],
            "Each group's own network. A smaller group shows fewer lines, so only the tests say what differs.",
        )


def _mosaics(found: Summary, dataset: Dataset) -> Iterator[str]:
    for term in [term for term in found.terms["term"] if len(term) <= 3][:_MOSAICS]:
        # A term can be fitted through other terms although no row has all its columns.
        if dataset.counts @ (dataset.codes[:, [*map(dataset.variables.position, term)]].min(axis=1) >= 0):
            yield _figure(
                draw_mosaic(dataset, list(term), found.model, None, independent=True),
                f"{canvas.term_text(term)}. A tile's area is its number of rows. Blue tiles are more common than if "
                "these columns were unrelated, and orange ones less. The other columns are not held fixed here.",
            )


def _stability(dataset: Dataset, resamples: int, options: dict[str, Any]) -> Iterator[str]:
    shares = bootstrap_terms(dataset, resamples=resamples, **options)
    if len(shares):
        shown = f" The {_MOST_BARS} most frequent of {len(shares):,} terms are shown." * (
            len(shares) > _MOST_BARS
        )
        yield _figure(
            frequencies(shares[:_MOST_BARS]),
            f"How often each term was found again in {resamples} random halves of the rows. A term with a short bar "
            f"may well be absent from another sample.{shown}",
        )


def _columns(found: Summary) -> Iterator[str]:
    def levels(name: Hashable) -> str:
        own = found.model.levels[name]
        if found.model.kinds[name] == "numeric":
            return f"{len(own)} bins"
        return ", ".join(map(str, own[:_MOST_LEVELS])) + f" and {len(own) - _MOST_LEVELS} more" * (
            len(own) > _MOST_LEVELS
        )

    rows = [
        (str(name), row["kind"], f"{row['missing']:,.0f}", levels(name))
        for name, row in found.columns.iterrows()
    ]
    table = pd.DataFrame(rows, columns=["column", "kind", "missing", "levels"])
    yield f"<div>{table.to_html(index=False, border=0)}</div>"


def _figure(ax: Axes, caption: str) -> str:
    """Inside an `img`, a picture can neither run nor load anything."""
    pyplot, stream = canvas.pyplot(), io.BytesIO()
    with pyplot.rc_context(_SVG):
        ax.get_figure(root=True).savefig(stream, format="svg", metadata={"Date": None})  # pyright: ignore
    pyplot.close(ax.figure)
    source = f"data:image/svg+xml;base64,{b64encode(stream.getvalue()).decode()}"
    text = escape(caption)
    return f'<figure><img src="{source}" alt="{text.partition(". ")[0]}"><figcaption>{text}</figcaption></figure>'
