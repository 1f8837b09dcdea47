"""What the pictures share: their figure, their colours, and users' names as plain text."""

# Without this, `inspect.signature` fails on names that only the type checker imports.
from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jaxhllm.model.display import term_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

POINTS_PER_INCH = 72
FONT_SIZE = 9
LINE_HEIGHT = 1.25
GREY = "#6b7280"
# Without these, matplotlib would typeset a name such as $a_1$, or fail on one such as $^$.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_ORDER_COLOURS = ("#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#d55e00")
SIGN_COLOURS = {1: "#0072b2", -1: "#d55e00", 0: GREY}
# From clearly negative to clearly positive.
SHADES = (SIGN_COLOURS[-1], "#f3c29c", "#e5e7eb", "#a3cce6", SIGN_COLOURS[1])
_LONGEST_LABEL = 60
_LONGEST_TERM = 64
# In points.
_BETWEEN_PANELS = 30


def pyplot() -> ModuleType:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Install it with: pip install matplotlib") from error
    return pyplot


def new_axes(width: float, height: float) -> Axes:
    """Axes on a figure of this size in points."""
    inches = (width / POINTS_PER_INCH, height / POINTS_PER_INCH)
    return pyplot().subplots(figsize=inches, layout="constrained")[1]


def new_panels(count: int, width: float, height: float) -> list[Axes]:
    """So many Axes of this size in points, each with room for a title. They do not move once they are drawn on."""
    across = 2 if count == 4 else min(count, 3)
    down, (full_width, full_height) = -(-count // across), (width + _BETWEEN_PANELS, height + _BETWEEN_PANELS)
    size = np.array([across * full_width, down * full_height] * 2)
    figure = pyplot().figure(figsize=size[:2] / POINTS_PER_INCH)
    corners = (
        (_BETWEEN_PANELS / 2 + panel % across * full_width, (down - 1 - panel // across) * full_height + 3)
        for panel in range(count)
    )
    return [figure.add_axes(tuple((*corner, width, height) / size)) for corner in corners]


def size_of(ax: Axes) -> Float[np.ndarray, " 2"]:
    """The width and height in points."""
    return np.array(ax.get_window_extent().size) * POINTS_PER_INCH / ax.figure.dpi


def order_colour(order: int) -> str:
    return _ORDER_COLOURS[(order - 2) % len(_ORDER_COLOURS)]


def signed_colours(limit: float) -> dict[str, Any]:
    """The keywords that shade an image from orange at `-limit` to blue at `limit`."""
    from matplotlib.colors import LinearSegmentedColormap

    return {"cmap": LinearSegmentedColormap.from_list("signs", SHADES, 255), "vmin": -limit, "vmax": limit}


def order_legend(ax: Axes, orders: Iterable[int], **style: Any) -> None:
    """A key to the colours, above the Axes, where it hides nothing."""
    keys = [
        pyplot().Line2D([], [], color=order_colour(order), label=f"order {order}", **style)
        for order in sorted(set(orders))
    ]
    if keys:
        ax.legend(
            handles=keys, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=FONT_SIZE
        )


def log_axis(ax: Axes, span: float) -> None:
    """Make the horizontal axis logarithmic, with plain numbers that suit this ratio of its ends."""
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

    ax.set_xscale("log")
    ax.xaxis.set_major_locator(
        MaxNLocator(6) if span < 5 else LogLocator(subs=(1, 2, 5) if span < 500 else (1,))
    )
    ax.xaxis.set_major_formatter("{x:.4g}")
    ax.xaxis.set_minor_formatter(NullFormatter())


def label(value: Hashable) -> str:
    """A name or level on one line."""
    text = str(value)
    return _shortened(text if text.isprintable() and text.strip() else repr(text), _LONGEST_LABEL)


def term_text(term: Sequence[Hashable]) -> str:
    return term_label(tuple(_shortened(str(name), max(_LONGEST_TERM // len(term), 12)) for name in term))


def text_sizes(texts: Iterable[str], font_size: float = FONT_SIZE) -> Float[np.ndarray, "texts 2"]:
    """Each text's width and height in points."""
    pyplot()
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    font = FontProperties(size=font_size)
    sizes = [
        (
            max(text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] for line in lines),
            len(lines) * font_size * LINE_HEIGHT,
        )
        for lines in (text.split("\n") for text in texts)
    ]
    return np.array(sizes).reshape(-1, 2)


def _shortened(text: str, length: int) -> str:
    # Names that share a stem differ at the end, so the cut is in the middle.
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-(length // 2 - 1) :]}"
