"""A term of ordered columns, as curves or as a surface over their own units."""

# Without this, `inspect.signature` fails on names that only the type checker imports.
from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm.data.variables import Variables
from jaxhllm.factors.components import Component
from jaxhllm.plots import canvas
from jaxhllm.plots.canvas import AS_TEXT, FONT_SIZE, GREY

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_MOST_CURVES, _MOST_PANELS, _PANELS_ACROSS, _MOST_TICKS = 8, 12, 3, 25
# A further ordered column gets a panel at each of these quantiles.
_QUANTILES = (0.1, 0.5, 0.9)
# An axis is logarithmic if its top is this many times as far from the median as its bottom is.
_SKEWED = 6
_UNITS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
# In points.
_PANEL, _MARGIN = np.array([270.0, 220.0]), np.array([170.0, 70.0])


class _Column(NamedTuple):
    """A column along an axis."""

    title: str
    codes: Int[np.ndarray, " shown"]
    places: Any
    """Its bins' means, as numbers or dates, or else the numbers of its levels."""
    texts: list[str]
    shares: Float[np.ndarray, " shown"]
    kind: str

    @classmethod
    def of(cls, variables: Variables, position: int) -> Self:
        name, size, kind = variables.names[position], variables.sizes[position], variables.kind(position)
        title, shares = canvas.label(name), variables.frequencies.get(name, np.ones(size))
        if (bins := variables.bins.get(name)) is None:
            texts = list(map(canvas.label, variables.levels[position]))
            return cls(title, np.arange(size), np.arange(size), texts, shares, kind)
        codes, means = np.arange(len(bins)), bins.scale.means(bins.means)
        texts = [
            canvas.label(f"{value:.4g}" if isinstance(value, float) else value)
            for value in bins.nearest(bins.means)
        ]
        if isinstance(means, pd.TimedeltaIndex):
            seconds = means.total_seconds()
            unit = next(
                (unit for unit, length in _UNITS.items() if np.abs(seconds).max() > 2 * length), "seconds"
            )
            title, means = f"{title} ({unit})", seconds / _UNITS[unit]
        places = (means.tz_localize(None) if isinstance(means, pd.DatetimeIndex) else means).to_numpy()
        return cls(title, codes, places, texts, shares[codes], kind)

    @property
    def edges(self) -> Any:
        if self.kind != "numeric":
            return np.arange(len(self.places) + 1) - 0.5
        return np.concatenate(
            [self.places[:1], self.places[:-1] + np.diff(self.places) / 2, self.places[-1:]]
        )

    def at_quantiles(self, quantiles: Sequence[float]) -> Int[np.ndarray, " chosen"]:
        return np.unique(np.searchsorted(np.cumsum(self.shares) / self.shares.sum(), quantiles))

    def panels(self, most: int) -> Int[np.ndarray, " chosen"]:
        """The levels that get a panel: a few typical ones if they are ordered, and else the commonest."""
        if self.kind != "nominal" and len(self.codes) > most // 2:
            return self.at_quantiles({1: [0.5], 2: _QUANTILES[::2]}.get(most, _QUANTILES))
        return np.sort(np.argsort(-self.shares, kind="stable")[:most])


def draw(variables: Variables, positions: Sequence[int], component: Component, ax: Axes | None) -> Axes:
    """The component has an axis for each of these columns, of which at least one is ordered."""
    columns = [_Column.of(variables, position) for position in positions]
    ordered = [axis for axis, column in enumerate(columns) if column.kind != "nominal"]
    # As in a table, the first of two ordered columns runs up and the second across.
    axes = [*ordered[1::-1], *(axis for axis in range(len(columns)) if axis not in ordered[:2])]
    across, *others = columns = [columns[axis] for axis in axes]
    split, chosen = others[1:], []
    for place, column in enumerate(split):
        room = _MOST_PANELS // prod(map(len, chosen)) // (2 if place + 1 < len(split) else 1)
        chosen.append(column.panels(max(room, 1)))
    table = component.transpose(axes).select([column.codes for column in columns[:2]] + chosen).table()
    table = table.reshape(len(across.codes), len(others[0].codes) if others else 1, -1)
    headings = [
        "\n".join(f"{column.title} = {column.texts[code]}" for column, code in zip(split, codes, strict=True))
        for codes in product(*chosen)
    ]

    wide = len(chosen[-1]) if len(chosen) > 1 and len(chosen[-1]) <= 4 else min(len(headings), _PANELS_ACROSS)
    wide = 2 if len(headings) == 4 else wide
    high = -(-len(headings) // wide)
    ax = ax or canvas.new_axes(*_PANEL * (wide, high) * (1.3 if len(headings) == 1 else 1) + _MARGIN)
    panels = [ax] if len(headings) == 1 else _panels(ax, len(headings), wide, high)
    as_curves = not others or (others[0].kind == "nominal" and len(others[0].codes) <= _MOST_CURVES)
    limit = np.abs(table).max() or 1
    for place, (panel, heading) in enumerate(zip(panels, headings, strict=True)):
        if as_curves:
            _curves(panel, across, table[..., place], limit)
        else:
            colours = canvas.signed_colours(limit)
            panel.pcolormesh(across.edges, others[0].edges, table[..., place].T, **colours)
            _scale(panel, panel.yaxis, others[0])
        _scale(panel, panel.xaxis, across)
        panel.set_title(heading, size=FONT_SIZE, **AS_TEXT)
        panel.set_xlabel(across.title * (place + wide >= len(panels)), **AS_TEXT)
        panel.set_ylabel(("log-potential" if as_curves else others[0].title) * (place % wide == 0), **AS_TEXT)
        panel.tick_params(
            labelsize=FONT_SIZE, labelleft=place % wide == 0, labelbottom=place + wide >= len(panels)
        )
    if not as_curves:
        ax.figure.colorbar(
            panels[0].collections[0], ax=ax, label="log-potential", aspect=25
        ).outline.set_visible(False)
    elif others:
        _key(ax, panels[0], others[0])
    return ax


def _panels(ax: Axes, count: int, wide: int, high: int) -> list[Axes]:
    ax.set_axis_off()
    width, height = 1 / (wide - 0.06), 1 / (high - 0.2)
    corners = ((place % wide * width, (high - 1 - place // wide) * height) for place in range(count))
    return [ax.inset_axes((left, bottom, 0.94 * width, 0.8 * height)) for left, bottom in corners]


def _curves(ax: Axes, across: _Column, table: Float[np.ndarray, "places curves"], limit: float) -> None:
    for place, curve in enumerate(table.T):
        style = {"marker": "o", "markersize": 2.5, "linestyle": "-" if place < 6 else "--"}
        ax.plot(across.places, curve, color=canvas.order_colour(2 + place), **style)
    ax.axhline(0, color=GREY, linewidth=0.5, zorder=0)
    ax.set_ylim(-1.05 * limit, 1.05 * limit)
    ax.spines[["top", "right"]].set_visible(False)


def _key(ax: Axes, panel: Axes, column: _Column) -> None:
    lines, place = panel.lines[: len(column.texts)], {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    # Given to `legend`, a label that begins with an underscore would be left out.
    key = ax.legend(lines, ["."] * len(lines), title=column.title, frameon=False, fontsize=FONT_SIZE, **place)
    for text, label in zip([key.get_title(), *key.get_texts()], [column.title, *column.texts], strict=True):
        text.set(text=label, **AS_TEXT)


def _scale(ax: Axes, axis: Axis, column: _Column) -> None:
    """Ticks in the column's own units."""
    from matplotlib import dates, ticker

    places, is_across = column.places, axis is ax.xaxis
    if column.kind != "numeric":
        step = -(-len(places) // _MOST_TICKS)
        turned = is_across and canvas.text_sizes(column.texts[::step])[:, 0].sum() > 0.8 * _PANEL[0]
        axis.set_ticks(places[::step], column.texts[::step], rotation=90 * turned, **AS_TEXT)
    elif places.dtype.kind == "M":
        axis.set_major_locator(locator := dates.AutoDateLocator(minticks=2, maxticks=7))
        axis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif places[0] >= 0 and len(places) > 2:
        median = places[max(column.at_quantiles([0.5])[0], 1)]
        if places[-1] - median > _SKEWED * (median - places[0]):
            # Near zero the axis stays linear, so that it has a place for a spike of zeros.
            linear = 10 ** np.floor(np.log10(places[places > 0][0]))
            (ax.set_xscale if is_across else ax.set_yscale)("symlog", linthresh=linear, linscale=0.3)
            multiples = (1, 2, 5) if places[-1] < 150 * max(places[0], linear) else (1,)
            ticks = np.outer(linear * 10.0 ** np.arange(np.log10(places[-1] / linear) + 1), multiples).ravel()
            axis.set_major_locator(ticker.FixedLocator([0, *ticks.tolist()]))
            axis.set_major_formatter("{x:,.10g}")
            axis.set_minor_locator(ticker.NullLocator())
            (ax.set_xlim if is_across else ax.set_ylim)(places[0], places[-1])
