"""The path, the curve that chose lam, and how often terms are selected."""

# Without this, `inspect.signature` fails on names that only the type checker imports.
from __future__ import annotations

from collections.abc import Sequence
from math import ceil
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxhllm.data.variables import listed
from jaxhllm.model.model import Model
from jaxhllm.plots import canvas
from jaxhllm.plots.canvas import AS_TEXT, FONT_SIZE, GREY, LINE_HEIGHT, order_colour
from jaxhllm.plots.placement import spaced

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SCORES = {
    "cv": "cross-validated loss",
    "holdout": "held-out loss",
    "validation": "validation loss",
    "bic": "BIC",
    "ebic": "extended BIC",
}
_MOST_NAMED_BARS = 60
# In points.
_ROW = FONT_SIZE * LINE_HEIGHT + 1


def path(path: Sequence[Model], *, labels: int = 12, ax: Axes | None = None) -> Axes:
    """Draw each term's strength as lam falls.

    Args:
        path: The result of `fit_path` or `sweep`.
        labels: How many of the terms that end strongest to name. A quarter of the names are kept for
            higher-order terms, which are often weaker than all the pairs.
        ax: The Axes to draw on. By default a new figure is made.

    Returns:
        The Axes.

    >>> import jaxhllm as hllm
    >>> path(hllm.fit_path(hllm.datasets.anes96(), lams=[0.2, 0.1, 0.05])).get_ylabel()
    'strength'
    """
    if isinstance(path, Model) or len(path) == 0:
        raise ValueError("This plot needs one model for each lam. Pass the result of hllm.fit_path.")
    models = sorted(path, key=lambda model: -model.lam)
    lams, found = np.array([model.lam for model in models]), [model.strengths for model in models]
    terms = list(dict.fromkeys(term for strengths in found for term in strengths))
    terms.sort(key=lambda term: -round(found[-1].get(term, 0.0), 9))
    curves = {term: [strengths.get(term, 0.0) for strengths in found] for term in terms}
    higher = [term for term in terms if len(term) > 2][: labels // 4]

    ax = ax or canvas.new_axes(540, 320)
    from matplotlib.collections import LineCollection

    labels = max(min(labels, int(canvas.size_of(ax)[1] / _ROW) - 1), 0)
    named = list(dict.fromkeys(higher + terms))[:labels]
    rest = sorted((term for term in terms if term not in named), key=len)
    lines = [np.column_stack([lams, curves[term]]) for term in rest]
    colours = [order_colour(len(term)) for term in rest]
    ax.add_collection(LineCollection(lines, colors=colours, lw=0.7, alpha=0.35 if len(rest) < 200 else 0.15))
    for term in named:
        ax.plot(lams, curves[term], color=order_colour(len(term)), lw=1.5, marker=".", markersize=4)
    top = 1.05 * (max(map(max, curves.values()), default=0) or 1)
    ax.set(ylim=(0, top), ylabel="strength")
    _lam_axis(ax, lams)

    named.sort(key=lambda term: curves[term][-1])
    heights = spaced(
        np.array([curves[term][-1] / top for term in named]),
        np.full(len(named), _ROW / canvas.size_of(ax)[1]),
    )
    for term, height in zip(named, heights, strict=True):
        ax.annotate(
            canvas.term_text(term),
            (lams[-1], curves[term][-1]),
            (1.04, height),
            textcoords="axes fraction",
            arrowprops={"arrowstyle": "-", "color": GREY, "lw": 0.4, "relpos": (0, 0.5), "patchA": None},
            color=order_colour(len(term)),
            size=FONT_SIZE - 1,
            va="center",
            **AS_TEXT,
        )
    canvas.order_legend(ax, map(len, terms))
    return ax


def selection(model: Model, *, ax: Axes | None = None) -> Axes:
    """Draw the score of every lam that was tried, and mark the one that was chosen.

    The bars are one standard error of each score's difference from the best.

    Args:
        model: A model that chose its own lam.
        ax: The Axes to draw on. By default a new figure is made.

    Returns:
        The Axes.

    >>> import jaxhllm as hllm
    >>> selection(hllm.fit(hllm.datasets.anes96()[["party", "vote"]])).get_xlabel()
    'lam'
    """
    tried = model.report.selection
    if tried is None:
        raise ValueError("This model's lam was given, so there is no curve. Call hllm.fit without lam.")
    lams, scores, errors = (np.array(values, float) for values in (tried.lams, tried.scores, tried.errors))
    finite = np.isfinite(scores)
    ax = ax or canvas.new_axes(430, 290)
    bars = np.where(np.isfinite(errors), errors, 0)[finite]
    ax.errorbar(
        lams[finite], scores[finite], bars if bars.any() else None, color=order_colour(2), fmt="o-", ms=4
    )
    # A refit has a lam of zero, which was not among those tried.
    chosen = model.lam or lams[np.where(finite, scores, np.inf).argmin()]
    ax.axvline(chosen, color=GREY, linestyle="--", lw=1, label=f"chosen: lam = {chosen:.3g}")
    ax.set_ylabel(f"{_SCORES.get(tried.method, tried.method)} (nats per observation)")
    ax.ticklabel_format(axis="y", useOffset=False)
    _lam_axis(ax, np.append(lams, chosen))
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, fontsize=FONT_SIZE)
    return ax


def frequencies(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw a bar for how often each term was selected. Where their names do not all fit, some are left out.

    Args:
        table: Has the columns `term` and `frequency`, as the result of `bootstrap_terms` does.
        ax: The Axes to draw on. By default a new figure is made.

    Returns:
        The Axes.

    >>> table = pd.DataFrame({"term": [("a", "b"), ("a", "c")], "order": 2, "frequency": [0.4, 1.0]})
    >>> [name.get_text() for name in frequencies(table).get_yticklabels()]
    ['a : c', 'a : b']
    """
    if not isinstance(table, pd.DataFrame) or not {"term", "frequency"} <= set(table.columns):
        found = (
            f"columns {listed(table.columns)}" if isinstance(table, pd.DataFrame) else type(table).__name__
        )
        raise ValueError(f"Pass a DataFrame with the columns 'term' and 'frequency' (got {found}).")
    terms, shares = table["term"].tolist(), table["frequency"].to_numpy(float)
    if not all(isinstance(term, tuple | list) and term for term in terms):
        raise ValueError("Each term must be a tuple of column names, such as ('a', 'b').")
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError("Frequencies must lie between 0 and 1. Divide counts by the number of resamples.")
    ranks = np.lexsort(([len(term) for term in terms], -shares))
    terms, shares = [terms[rank] for rank in ranks], shares[ranks]

    most_names = _MOST_NAMED_BARS if ax is None else canvas.size_of(ax)[1] // _ROW
    step = max(ceil(len(terms) / max(most_names, 1)), 1)
    ax = ax or canvas.new_axes(480, max(len(terms) / step, 6) * _ROW + 70)
    colours = [order_colour(len(term)) for term in terms]
    ax.barh(range(len(terms)), shares, height=0.75 if step == 1 else 1, color=colours, linewidth=0)
    names = [canvas.term_text(term) for term in terms[::step]]
    ax.set_yticks(range(0, len(terms), step), names, size=FONT_SIZE - 1, **AS_TEXT)
    ax.set(xlim=(0, 1), ylim=(max(len(terms), 1) - 0.4, -0.6), xlabel="share of resamples with the term")
    if step > 1:
        ax.set_ylabel(f"{len(terms)} terms, of which one in {step} is named", color=GREY)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="x", color="white", lw=0.6)
    canvas.order_legend(ax, map(len, terms), lw=6)
    return ax


def _lam_axis(ax: Axes, lams: Float[np.ndarray, " lams"]) -> None:
    """A logarithmic axis on which lam falls, so that models grow from left to right."""
    from matplotlib.ticker import NullFormatter

    positive = lams[lams > 0] if (lams > 0).any() else np.ones(1)
    low, high = positive.min(), positive.max()
    if lams.min() > 0:
        canvas.log_axis(ax, high / low)
    else:
        ax.set_xscale("symlog", linthresh=low, linscale=0.3)
        ax.xaxis.set_major_formatter("{x:.3g}")
        ax.xaxis.set_minor_formatter(NullFormatter())
    ax.set(xlim=(high * 1.08, low / 1.08 if lams.min() > 0 else -0.1 * low), xlabel="lam")
    ax.spines[["top", "right"]].set_visible(False)
