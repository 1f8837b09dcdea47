"""One term's table."""

# Without this, `inspect.signature` fails on names that only the type checker imports.
from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import product
from math import ceil, prod
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxhllm.factors.components import Component, components
from jaxhllm.model.model import Model
from jaxhllm.model.queries import distinct_positions
from jaxhllm.plots import canvas, curves
from jaxhllm.plots.canvas import AS_TEXT, FONT_SIZE, LINE_HEIGHT

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# In points.
_CELL = np.array([50.0, 28.0])
_SMALLEST_NUMBERED_CELL = np.array([30.0, 12.0])
_LARGEST_TABLE = np.array([900.0, 700.0])
_BESIDE_COLOUR_BAR = 0.8


def term(model: Model, term: Sequence[Hashable] | Hashable, *, ax: Axes | None = None) -> Axes:
    """Draw a term's sum-to-zero table of log-potentials. Blue cells are favoured, and orange ones avoided.

    A term with a numeric column, or with an ordinal one of limited degree, is drawn over that column's own units:
    as a curve for each level of a nominal partner, or as a surface. Further columns get panels.

    Args:
        model: A fitted model.
        term: Its columns. The first runs down and the second across. Further ones split the table into
            blocks, across and down in turn. One name alone gives that column's main effect.
        ax: The Axes to draw on. By default a new figure is made.

    Returns:
        The Axes.

    >>> import jaxhllm as hllm
    >>> ax = term(hllm.fit(hllm.datasets.anes96(), lam=0.05), ("party", "vote"))
    >>> ax.get_ylabel(), ax.get_xlabel()
    ('party', 'vote')
    """
    variables = model.nodes
    positions = distinct_positions(variables, term)
    component, kinds = _component(model, positions), {variables.kind(position) for position in positions}
    if "numeric" in kinds or ("ordinal" in kinds and component.matrices):
        return curves.draw(variables, positions, component, ax)
    table = component.table()
    titles = [canvas.label(name) for name in variables.named(positions)]
    levels = [[canvas.label(level) for level in variables.levels[position]] for position in positions]
    if table.ndim == 1:
        table, titles, levels = table[:, None], [*titles, ""], [*levels, [""]]

    down, across = list(range(3, table.ndim, 2)), list(range(2, table.ndim, 2))
    grid = _with_gaps(table, down, across)
    tops, sides = (_headings(titles, levels, axes) for axes in (across, down))
    if ax is None:
        widths = [canvas.text_sizes(texts)[:, 0].max() for texts in (levels[0], levels[1], tops, sides)]
        block = max(table.shape[1] * _CELL[0], widths[2] + 8)
        wanted = np.array([len(tops) * (block + _CELL[0]) - _CELL[0], max(len(grid), 4) * _CELL[1]])
        margins = (widths[0] + widths[3] + 120, widths[1] * (widths[1] > 40) + 14 * len(across) + 60)
        size = np.minimum(wanted, _LARGEST_TABLE)
        ax = canvas.new_axes(*size + margins)
    else:
        size = canvas.size_of(ax) * (_BESIDE_COLOUR_BAR, 1)

    limit = np.abs(table).max() or 1
    image = ax.imshow(grid, aspect="auto", interpolation="nearest", **canvas.signed_colours(limit))
    ax.figure.colorbar(image, ax=ax, label="log-potential", aspect=25).outline.set_visible(False)
    ax.spines[:].set_visible(False)
    ax.grid(False)
    ax.set_ylabel(titles[0], **AS_TEXT)
    ax.set_xlabel(titles[1], **AS_TEXT)

    rows, columns = table.shape[:2]
    cell = size / grid.shape[::-1]
    _ticks(ax.yaxis, _cell_places(rows, len(sides)), levels[0] * len(sides), cell[1])
    _ticks(ax.xaxis, _cell_places(columns, len(tops)), levels[1] * len(tops), cell[0])
    if across:
        _ticks(
            ax.secondary_xaxis("top").xaxis, _block_places(columns, len(tops)), tops, cell[0] * (columns + 1)
        )
    if down:
        _ticks(
            ax.secondary_yaxis("right").yaxis, _block_places(rows, len(sides)), sides, cell[1] * (rows + 1)
        )
    if (cell >= _SMALLEST_NUMBERED_CELL).all():
        _write_numbers(ax, grid, limit)
    return ax


def _component(model: Model, positions: list[int]) -> Component:
    """The sum-to-zero component, with its axes in the order asked for."""
    for found, component in components(model.factors, model.nodes.sizes).items():
        if list(found) == sorted(positions):
            return component.transpose([found.index(position) for position in positions])
    raise ValueError(
        f"{model.nodes.named(positions)} is not a term of this model. Choose one from model.terms."
    )


def _with_gaps(
    table: Float[np.ndarray, " *levels"], down: list[int], across: list[int]
) -> Float[np.ndarray, "rows columns"]:
    """The table laid flat, with an empty row and column between its blocks."""
    padded = np.pad(table, [(0, 1), (0, 1)] + [(0, 0)] * (table.ndim - 2), constant_values=np.nan)
    rows = prod(padded.shape[axis] for axis in [*down, 0])
    return padded.transpose([*down, 0, *across, 1]).reshape(rows, -1)[:-1, :-1]


def _headings(titles: list[str], levels: list[list[str]], axes: list[int]) -> list[str]:
    lines = [[f"{titles[axis]} = {level}" for level in levels[axis]] for axis in axes]
    return ["\n".join(heading) for heading in product(*lines)]


def _cell_places(cells: int, blocks: int) -> Float[np.ndarray, " ticks"]:
    return np.add.outer((cells + 1) * np.arange(blocks), np.arange(cells)).ravel()


def _block_places(cells: int, blocks: int) -> Float[np.ndarray, " blocks"]:
    return (cells + 1) * np.arange(blocks) + (cells - 1) / 2


def _ticks(axis: Axis, places: Float[np.ndarray, " ticks"], texts: list[str], spacing: float) -> None:
    """Labels that are `spacing` points apart. They turn upright if too wide, and thin out if still too close."""
    width, height = canvas.text_sizes(set(texts)).max(axis=0)
    turned = axis.axis_name == "x" and width + 3 > spacing  # pyright: ignore[reportAttributeAccessIssue]
    step = ceil(max(height, FONT_SIZE * LINE_HEIGHT) / spacing)
    axis.set_ticks(places[::step], texts[::step], size=FONT_SIZE, rotation=90 * turned, **AS_TEXT)
    axis.set_tick_params(length=0)
    if axis.axes:
        axis.axes.spines[:].set_visible(False)


def _write_numbers(ax: Axes, grid: Float[np.ndarray, "rows columns"], limit: float) -> None:
    decimals = int(np.clip(1 - np.floor(np.log10(limit)) + (limit >= 1), 0, 4))
    for row, column in np.argwhere(np.isfinite(grid)).tolist():
        value = grid[row, column]
        colour = "white" if abs(value) > 0.8 * limit else "black"
        ax.text(column, row, f"{value:z.{decimals}f}", ha="center", va="center", size=FONT_SIZE - 1, c=colour)
