"""The interaction graph."""

# Without this, `inspect.signature` fails on names that only the type checker imports.
from __future__ import annotations

import textwrap
from collections.abc import Hashable, Iterable
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jaxhllm.data.variables import Variables
from jaxhllm.factors.terms import Term
from jaxhllm.model.model import Model
from jaxhllm.model.signs import signs
from jaxhllm.model.strengths import strengths as term_strengths
from jaxhllm.plots import canvas
from jaxhllm.plots.canvas import AS_TEXT, FONT_SIZE, GREY, order_colour
from jaxhllm.plots.dendrogram import topology_of
from jaxhllm.plots.placement import RING_NODES, Points, arrange, route, separate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_COLUMNS = 700
_MOST_UNJOINED = 60
_LABEL_WIDTH = 20
# In points.
_WIDEST, _THINNEST = 6.0, 0.6
_LABEL_MARGIN = np.array([14.0, 10.0])
_FACTOR_BOX = 14.0
_KEY_HEIGHT = 36.0

Strengths = dict[Term, float]


def graph(
    model: Any,
    *,
    columns: Iterable[Hashable] | None = None,
    max_pairs: int = 250,
    max_higher: int = 30,
    ax: Axes | None = None,
) -> Axes:
    """Draw pairs as lines, and each higher-order term as a square joined to its columns. Width is strength.

    An ordered pair with a negative sign is dashed. The picture says how many terms it leaves out.

    Args:
        model: A `Model`, a Gaussian tree or a `Topology`.
        columns: Draw only these, and the terms among them.
        max_pairs: Draw only this many of the strongest pairs.
        max_higher: Draw only this many of the strongest higher-order terms.
        ax: The Axes to draw on. By default a new figure is made.

    Returns:
        The Axes.

    >>> import jaxhllm as hllm
    >>> ax = graph(hllm.fit(hllm.datasets.anes96(), lam=0.05))
    >>> "vote" in [text.get_text() for text in ax.texts]
    True
    """
    variables, observed, strengths = _parts(model)
    chosen = set(range(len(variables)) if columns is None else map(variables.position, columns))
    if not chosen or min(max_pairs, max_higher) < 0:
        raise ValueError("There is nothing to draw. Name at least one column, and give limits of 0 or more.")
    strengths = {term: value for term, value in strengths.items() if chosen.issuperset(term)}
    shown, notes = _strongest(strengths, max_pairs, max_higher)
    joined = sorted({variable for term in shown for variable in term})
    if len(joined) > MAX_COLUMNS:
        raise ValueError(
            f"The graph would have {len(joined)} columns, and the limit is {MAX_COLUMNS}. "
            "Lower max_pairs and max_higher, or choose columns."
        )
    unjoined = sorted(chosen.difference(joined))
    if len(unjoined) > _MOST_UNJOINED:
        notes.append(f"{len(unjoined)} columns with none of these terms are left out")
        unjoined = []

    nodes = {variable: node for node, variable in enumerate(joined + unjoined)}
    falling = {tuple(nodes[variable] for variable in pair) for pair in _falling(model) & shown.keys()}
    shown = {tuple(nodes[variable] for variable in term): value for term, value in shown.items()}
    texts = [textwrap.fill(canvas.label(name), _LABEL_WIDTH) for name in variables.named(nodes)]
    # At low resolutions, text comes out a little wider than it measures.
    boxes = canvas.text_sizes(texts) * (1.04, 1) + _LABEL_MARGIN
    if ax is None:
        ax = canvas.new_axes(*_figure_size(boxes, len(joined)))
        ax.figure.set_layout_engine("none")  # pyright: ignore[reportAttributeAccessIssue]
        ax.set_position((0.01, 0.01, 0.98, 0.98))

    # On Axes that are too small, everything shrinks until it fits. Coordinates are points before shrinking.
    unit, scale = arrange(_ties(shown, len(joined))), 1.0
    while (points := _positions(unit, boxes, shown, canvas.size_of(ax) / scale - (0, _KEY_HEIGHT))) is None:
        scale *= 0.9
    width, height = canvas.size_of(ax) / scale
    ax.set(xlim=(0, width), ylim=(-_KEY_HEIGHT, height - _KEY_HEIGHT))
    ax.set_axis_off()
    _draw_terms(ax, shown, falling, points, boxes, scale)
    hidden = [variable >= observed for variable in nodes]
    for node, text in enumerate(texts):
        _draw_column(ax, text, points[node], node < len(joined), hidden[node], scale)
    _draw_key(ax, shown, bool(falling), notes, scale)
    return ax


def _parts(model: Any) -> tuple[Variables, int, Strengths]:
    """The nodes, how many of them are columns, and the terms. An edge of length `d` has the strength `exp(-d)`."""
    if isinstance(model, Model):
        return model.nodes, len(model.variables), term_strengths(model.nodes, model.factors)
    shape = topology_of(model)
    strengths = dict(zip(map(tuple, shape.pairs.tolist()), np.exp(-shape.lengths).tolist(), strict=True))
    return Variables(shape.names, ()), shape.observed, strengths


def _falling(model: Any) -> set[Term]:
    """The pairs with an ordered column in which one falls as the other rises. Two labels' order is arbitrary."""
    if not isinstance(model, Model) or set(model.nodes.kinds) == {"nominal"}:
        return set()
    found = signs(model.nodes, model.factors)
    return {pair for pair in found if found[pair] < 0 and set(map(model.nodes.kind, pair)) != {"nominal"}}


def _strongest(strengths: Strengths, max_pairs: int, max_higher: int) -> tuple[Strengths, list[str]]:
    """The terms to draw, strongest first within each kind, and what the reader must be told."""
    ranked = sorted(strengths, key=lambda term: -round(strengths[term], 9))
    pairs, higher = [term for term in ranked if len(term) == 2], [term for term in ranked if len(term) > 2]
    cuts = [
        f"{most} of {len(terms)} {kind}"
        for terms, most, kind in [(pairs, max_pairs, "pairs"), (higher, max_higher, "higher-order terms")]
        if len(terms) > most
    ]
    notes = [f"The strongest {' and '.join(cuts)}"] if cuts else [] if ranked else ["No interactions"]
    return {term: strengths[term] for term in pairs[:max_pairs] + higher[:max_higher]}, notes


def _ties(shown: Strengths, nodes: int) -> Float[np.ndarray, "nodes nodes"]:
    """The summed strength of the terms that hold each pair of nodes."""
    ties = np.zeros((nodes, nodes))
    for term, strength in shown.items():
        for pair in combinations(term, 2):
            ties[pair] += strength + 1e-9
    return ties + ties.T


def _figure_size(boxes: Points, joined: int) -> tuple[float, float]:
    """In points. A ring needs about 14 times the area of its names, and a filled disc 7 times."""
    areas = boxes.prod(axis=1)
    side = np.sqrt((14 if joined <= RING_NODES else 7) * areas[:joined].sum())
    height = max(side / 1.1, 260) if joined else 30
    width = max(1.25 * height, 440)
    return width, height + 1.2 * areas[joined:].sum() / width + _KEY_HEIGHT


def _positions(unit: Points, boxes: Points, shown: Strengths, size: np.ndarray) -> Points | None:
    """The places of the joined columns, of the others in rows below, and of the squares. None if too many."""
    joined, (width, height) = len(unit), size
    rows, left, bottom, row_height = [], 0.0, 0.0, boxes[joined:, 1].max(initial=0)
    for box_width in boxes[joined:, 0]:
        if left + box_width > width:
            left, bottom = 0.0, bottom - row_height
        rows.append((left + box_width / 2, bottom))
        left += box_width + 1e-6
    floor = row_height - bottom
    below = np.array(rows).reshape(-1, 2) + np.array([0, floor - row_height / 2])

    space = np.array([width, height - floor])
    if 2.5 * boxes[:joined].prod(axis=1).sum() > space.prod() or (space <= 0).any():
        return None
    spread = space / 2 + unit * (space - boxes[:joined].max(axis=0, initial=0)) / 2
    factors = [spread[list(term)].mean(axis=0) for term in shown if len(term) > 2]
    all_boxes = np.vstack([boxes[:joined], np.full((len(factors), 2), _FACTOR_BOX)])
    placed = separate(np.vstack([spread, *factors]), all_boxes, space)
    if placed is None:
        return None
    placed[:, 1] += floor
    return np.vstack([placed[:joined], below, placed[joined:]])


def _width(share: np.ndarray | float, scale: float) -> np.ndarray:
    return np.maximum(_WIDEST * share, _THINNEST) * scale


def _opacity(share: np.ndarray | float) -> np.ndarray:
    return np.minimum(0.3 + share, 0.9)


def _draw_terms(
    ax: Axes, shown: Strengths, falling: set[Term], points: Points, boxes: Points, scale: float
) -> None:
    from matplotlib.collections import LineCollection
    from matplotlib.colors import to_rgba

    higher = [term for term in shown if len(term) > 2]
    lines = [(term, term) for term in reversed(shown) if len(term) == 2]
    lines += [(term, (factor, node)) for factor, term in enumerate(higher, len(boxes)) for node in term]
    factors = points[len(boxes) :]
    obstacles = np.vstack([boxes - 2, np.full_like(factors, _FACTOR_BOX - 4)])
    shares = np.array([shown[term] for term, _ in lines]) / (max(shown.values(), default=0) or 1)
    colours = [
        to_rgba(order_colour(len(term)), float(_opacity(share + 0.5 * (len(term) > 2))))
        for (term, _), share in zip(lines, shares, strict=True)
    ]
    segments = [route(start, end, points, obstacles) for _, (start, end) in lines]
    styles = ["--" if term in falling else "-" for term, _ in lines] or "-"
    ax.add_collection(
        LineCollection(
            segments, linewidths=_width(shares, scale), linestyles=styles, colors=colours, zorder=0.9
        )
    )
    fills = [order_colour(len(term)) for term in higher]
    ax.scatter(*factors.T, s=(8 * scale) ** 2, c=fills, marker="s", edgecolors="white", linewidths=0.6)


def _draw_column(ax: Axes, text: str, point: np.ndarray, joined: bool, hidden: bool, scale: float) -> None:
    box = {"boxstyle": "round,pad=0.3", "fc": "white", "ec": "#374151" if joined else "#d1d5db", "lw": 0.7}
    box |= {"fc": "#e5e7eb", "ls": "--"} if hidden else {}
    (x, y), colour = point, "black" if joined else GREY
    ax.text(x, y, text, ha="center", va="center", size=FONT_SIZE * scale, color=colour, bbox=box, **AS_TEXT)


def _draw_key(ax: Axes, shown: Strengths, has_falling: bool, notes: list[str], scale: float) -> None:
    line, strongest, keys = canvas.pyplot().Line2D, max(shown.values(), default=0), []
    for share, prefix in [(1, "strength "), (0.25, "")] if strongest else []:
        style = {"lw": _width(share, scale), "alpha": _opacity(share), "solid_capstyle": "butt"}
        keys.append(line([], [], color=order_colour(2), label=f"{prefix}{share * strongest:.2g}", **style))
    if has_falling:
        keys.append(line([], [], color=order_colour(2), label="negative", linestyle="--"))
    for order in sorted({len(term) for term in shown} - {2}):
        style = {"marker": "s", "markersize": 7 * scale, "lw": 0.8}
        keys.append(line([], [], color=order_colour(order), label=f"order {order}", **style))
    font = (FONT_SIZE - 1) * scale
    if keys:
        ax.legend(
            handles=keys, loc="lower left", ncols=len(keys), frameon=False, fontsize=font, borderaxespad=0
        )
    if notes:
        ax.text(3, -12, "; ".join(notes), size=font, color=GREY, va="center")
