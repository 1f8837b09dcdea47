"""Effects with their intervals."""

# Without this, `inspect.signature` fails on names that only the type checker imports.
from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxhllm._util.checks import check_count
from jaxhllm.findings.sizes import interval_text, rounded
from jaxhllm.model.model import Model
from jaxhllm.plots import canvas
from jaxhllm.plots.canvas import AS_TEXT, FONT_SIZE, GREY, SIGN_COLOURS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RATIOS, _ESTIMATES = ["odds_ratio", "odds_ratio_lower", "odds_ratio_upper"], ["estimate", "lower", "upper"]
# In points.
_ROW, _PLOT_WIDTH = 26, 400
# An interval ends in an arrow where it reaches this many times further from zero than the furthest estimate.
_FURTHEST = 2.5


def forest(effects: Any, *, most: int = 30, ax: Axes | None = None) -> Axes:
    """Draw each effect with its interval. Those whose interval excludes no effect are filled, in their sign's colour.

    Args:
        effects: The result of `summary` or `compare_groups`, a model from `fit_terms`, or any rows of
            `model.effects()`.
        most: Draw only this many: the first, or of a model the clearest.
        ax: The Axes to draw on. By default a new figure is made.

    Returns:
        The Axes.

    >>> import jaxhllm as hllm
    >>> forest(hllm.fit_terms(hllm.datasets.anes96()[["age", "vote"]], [("age", "vote")])).get_xscale()
    'log'
    """
    check_count("most", most)
    table = _table(effects, most)
    is_ratio = set(_RATIOS) <= set(table.columns)
    names, total = _RATIOS if is_ratio else _ESTIMATES, len(table)
    table = table.dropna(subset=names[1:]).iloc[:most]
    values = table[names].to_numpy(float)
    terms = [canvas.term_text(term) for term in table["term"]]
    details = _details(table)
    widest = canvas.text_sizes([*terms, *details], FONT_SIZE - 1)[:, 0].max(initial=0)
    ax = ax or canvas.new_axes(_PLOT_WIDTH + widest, _ROW * max(len(table), 2) + 60)

    with np.errstate(divide="ignore"):
        logs = np.log(values) if is_ratio else values
    low, high = _limits(logs)
    shown = np.exp(logs.clip(low, high)) if is_ratio else logs.clip(low, high)
    for row, (estimate, lower, upper) in enumerate(shown):
        sign = int(logs[row, 1] > 0) - int(logs[row, 2] < 0)
        colour = SIGN_COLOURS[sign]
        ax.plot([lower, upper], [row, row], color=colour, lw=1.6, solid_capstyle="butt")
        ax.plot(estimate, row, "o", color=colour, mfc=colour if sign else "white", ms=5.5, clip_on=False)
        for end, marker, cut in ((lower, "<", logs[row, 1] < low), (upper, ">", logs[row, 2] > high)):
            if cut:
                ax.plot(end, row, marker, color=colour, ms=5, clip_on=False)
        beside = {
            "xycoords": ax.get_yaxis_transform(),
            "textcoords": "offset points",
            "va": "center",
        } | AS_TEXT
        ax.annotate(
            terms[row], (0, row), (-8, 4.5 * bool(details[row])), ha="right", size=FONT_SIZE - 1, **beside
        )
        ax.annotate(details[row], (0, row), (-8, -5.5), ha="right", size=FONT_SIZE - 2, color=GREY, **beside)
        ax.annotate(_figures(*values[row], is_ratio=is_ratio), (1, row), (8, 0), size=FONT_SIZE - 1, **beside)

    ax.axvline(int(is_ratio), color="black", lw=0.7, zorder=1)
    if is_ratio:
        canvas.log_axis(ax, np.exp(high - low))
    label = (
        "ratio of odds ratios between groups"
        if hasattr(effects, "by")
        else "odds ratio"
        if is_ratio
        else "effect"
    )
    label += f" ({len(table)} of {total} effects)" * (len(table) < total)
    ax.set(xlim=np.exp([low, high]) if is_ratio else (low, high), xlabel=label if total else "No effects")
    ax.set(ylim=(max(len(table), 1) - 0.4, -0.6), yticks=[])
    ax.tick_params(labelsize=FONT_SIZE - 1)
    ax.grid(axis="x", color="#e5e7eb", lw=0.6)
    ax.spines[["top", "right", "left"]].set_visible(False)
    return ax


def _table(effects: Any, most: int) -> pd.DataFrame:
    """Those that are to be drawn come first."""
    if isinstance(effects, Model):
        table = effects.effects(coding="reference", points=2).query("order > 1")
        if "p_value" in table:
            rest = table["p_value"].rank(method="first", na_option="bottom") > most
            table = pd.concat([table[~rest], table[rest]])
    else:
        table = effects if isinstance(effects, pd.DataFrame) else getattr(effects, "terms", None)
    if not isinstance(table, pd.DataFrame) or not any(
        {"term", *names} <= set(table.columns) for names in (_RATIOS, _ESTIMATES)
    ):
        raise ValueError(
            "A forest plot needs effects with intervals. Pass hllm.summary(model, table), a model from fit_terms, "
            "or a DataFrame with the columns term, estimate, lower and upper."
        )
    return table


def _details(table: pd.DataFrame) -> list[str]:
    """What each effect compares."""
    if "contrast" in table:
        return [canvas.label(text) if text else "" for text in table["contrast"]]
    cells = table["levels"] if "levels" in table else [()] * len(table)
    return [canvas.label(", ".join(map(str, cell))) if cell else "" for cell in cells]


def _figures(estimate: float, lower: float, upper: float, *, is_ratio: bool) -> str:
    if not is_ratio:
        return f"{estimate:.2f} ({lower:.2f} to {upper:.2f})"
    ends = interval_text(estimate, lower, upper)
    return ends if np.isnan(estimate) else f"{rounded(estimate)} ({ends})"


def _limits(logs: Float[np.ndarray, "effects 3"]) -> tuple[float, float]:
    """One endless interval must not squeeze all the others."""
    finite = np.where(np.isfinite(logs), logs, 0)
    # An effect that has only one bound is placed by that.
    finite[:, 0] = np.where(np.isnan(logs[:, 0]), finite[:, 1:].sum(axis=1), finite[:, 0])
    reach = _FURTHEST * max(
        np.abs(finite[:, 0]).max(initial=0), np.median(np.ptp(finite, axis=1)) if len(logs) else 0
    )
    low, high = max(finite.min(initial=0), -reach), min(finite.max(initial=0), reach)
    margin = 0.05 * (high - low) or 1.0
    return low - margin, high + margin
