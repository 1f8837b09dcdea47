"""The interaction graph."""

# Without this, `inspect.signature` fails on names that only the type checker imports.
from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jaxhllm._util.checks import check_number
from jaxhllm.data.variables import Variables, listed
from jaxhllm.factors.terms import Term
from jaxhllm.model.model import Model
from jaxhllm.model.signs import signs
from jaxhllm.model.strengths import strengths as term_strengths
from jaxhllm.plots import canvas
from jaxhllm.plots.canvas import AS_TEXT, FONT_SIZE, GREY, SIGN_COLOURS, order_colour
from jaxhllm.plots.dendrogram import topology_of
from jaxhllm.plots.placement import RING_NODES, Points, arrange, route, separate, within_square

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_COLUMNS, MAX_GROUPS = 700, 12
_MOST_UNJOINED = 60
_LABEL_WIDTH = 20
# In points.
_WIDEST, _THINNEST = 6.0, 0.6
_LABEL_MARGIN = np.array([14.0, 10.0])
_FACTOR_BOX = 14.0
_KEY_HEIGHT = 36.0
# In line widths. Long dashes keep a wide line as heavy as a solid one.
_DASHES = (0, (3, 0.8))

Strengths = dict[Term, float]


def graph(
    model: Any,
    *,
    columns: Iterable[Hashable] | None = None,
    max_pairs: int = 250,
    max_higher: int = 30,
    layout: Mapping[Hashable, Sequence[float]] | None = None,
    strongest: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw pairs as lines, and each higher-order term as a square joined to its columns. Width is strength.

    A pair is blue if its columns rise together, orange and dashed if one falls as the other rises, and grey if it has
    no sign. The picture says how many terms it leaves out.

    Args:
        model: A `Model`, a Gaussian tree or a `Topology`.
        columns: Draw only these, and the terms among them.
        max_pairs: Draw only this many of the strongest pairs.
        max_higher: Draw only this many of the strongest higher-order terms.
        layout: The place of each column, from `layout` or of your own, in any units.
        strongest: The strength that gets the widest line. By default it is that of the strongest term.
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
    linked = {variable for term in shown for variable in term}
    joined = sorted(linked | {variable for variable in chosen if variables.names[variable] in (layout or ())})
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
    found = signs(model.nodes, model.factors) if isinstance(model, Model) else {}
    signed = {tuple(nodes[variable] for variable in pair): found[pair] for pair in shown if found.get(pair)}
    shown = {tuple(nodes[variable] for variable in term): value for term, value in shown.items()}
    texts, levels, boxes = _labels(model, variables, list(nodes))
    if ax is None:
        ax = canvas.new_axes(*_figure_size(boxes, len(joined)))
        ax.figure.set_layout_engine("none")  # pyright: ignore[reportAttributeAccessIssue]
        ax.set_position((0.01, 0.01, 0.98, 0.98))

    # On Axes that are too small, everything shrinks until it fits. Coordinates are points before shrinking.
    unit = arrange(_ties(shown, len(joined))) if layout is None else _places(layout, variables.named(joined))
    scale = 1.0
    while (points := _positions(unit, boxes, shown, canvas.size_of(ax) / scale - (0, _KEY_HEIGHT))) is None:
        scale *= 0.9
    width, height = canvas.size_of(ax) / scale
    ax.set(xlim=(0, width), ylim=(-_KEY_HEIGHT, height - _KEY_HEIGHT))
    ax.set_axis_off()
    strongest = (
        max(shown.values(), default=0)
        if strongest is None
        else check_number("strongest", strongest, positive=True)
    )
    colours = {
        term: order_colour(len(term)) if len(term) > 2 else SIGN_COLOURS[signed.get(term, 0)]
        for term in shown
    }
    _draw_terms(
        ax, {term: value / (strongest or 1) for term, value in shown.items()}, colours, points, boxes, scale
    )
    with_sign = {node for pair in signed for node in pair}
    for variable, node in nodes.items():
        level = levels[node] if node in with_sign else ""
        _draw_column(ax, texts[node], level, points[node], variable in linked, variable >= observed, scale)
    _draw_key(ax, colours, strongest, bool(signed), notes, scale)
    return ax


def layout(*models: Any, max_pairs: int = 250, max_higher: int = 30) -> dict[Hashable, tuple[float, float]]:
    """Places for the columns that suit all these models, so that their graphs can be compared.

    Args:
        *models: Anything that `graph` draws. Columns are matched by name.
        max_pairs, max_higher: As in `graph`.

    Returns:
        For each column that has a term in some model, its place within [-1, 1]².

    >>> import jaxhllm as hllm
    >>> sorted(layout(hllm.graphs.chow_liu(hllm.datasets.anes96()[["party", "vote"]])))
    ['party', 'vote']
    """
    nodes: dict[Hashable, int] = {}
    terms: Strengths = defaultdict(float)
    for variables, _, strengths in map(_parts, models):
        for term, strength in _strongest(strengths, max_pairs, max_higher)[0].items():
            places = [nodes.setdefault(name, len(nodes)) for name in variables.named(term)]
            terms[tuple(sorted(places))] += strength
    return {
        name: (x, y) for name, (x, y) in zip(nodes, arrange(_ties(terms, len(nodes))).tolist(), strict=True)
    }


def groups(models: Any, *, axes: Sequence[Axes] | None = None, **options: Any) -> list[Axes]:
    """Draw the graphs of several groups side by side, with one layout and one scale of widths.

    Args:
        models: The result of `compare_groups`, or a dict from each group's name to its model.
        axes: An Axes for each group, all of one size. By default a new figure is made.
        **options: Those of `graph`.

    Returns:
        The Axes of each group.

    >>> import jaxhllm as hllm
    >>> table = hllm.datasets.anes96()
    >>> models = {age: hllm.graphs.chow_liu(rows[["party", "vote"]]) for age, rows in table.groupby("age")}
    >>> [ax.get_title() for ax in groups(models)]
    ['35 to 54', '55 and over', 'under 35']
    """
    by = f"{canvas.label(models.by)}: " if hasattr(models, "by") else ""
    models = getattr(models, "models", models)
    if not isinstance(models, Mapping) or not 0 < len(models) <= MAX_GROUPS:
        raise ValueError(
            f"Pass the result of compare_groups, or a dict of models, for up to {MAX_GROUPS} groups."
        )
    limits = {key: options[key] for key in ("max_pairs", "max_higher") if key in options}
    parts = [_parts(model) for model in models.values()]
    strongest = max(max(strengths.values(), default=0) for _, _, strengths in parts)
    options = {"layout": layout(*models.values(), **limits), "strongest": strongest or None} | options
    if axes is None:
        variables = parts[0][0]
        order = sorted(
            range(len(variables)), key=lambda variable: variables.names[variable] not in options["layout"]
        )
        boxes = _labels(
            next(iter(models.values())), variables, order[: len(options["layout"]) + _MOST_UNJOINED]
        )[2]
        axes = canvas.new_panels(len(models), *_figure_size(boxes, len(options["layout"])))
    if len(axes) != len(models):
        raise ValueError(f"There are {len(models)} groups and {len(axes)} Axes. Give one for each.")
    for ax, (name, model) in zip(axes, models.items(), strict=True):
        graph(model, ax=ax, **options).set_title(by + canvas.label(name), size=FONT_SIZE + 2, **AS_TEXT)
    return list(axes)


def _parts(model: Any) -> tuple[Variables, int, Strengths]:
    """The nodes, how many of them are columns, and the terms. An edge of length `d` has the strength `exp(-d)`."""
    if isinstance(model, Model):
        return model.nodes, len(model.variables), term_strengths(model.nodes, model.factors)
    shape = topology_of(model)
    strengths = dict(zip(map(tuple, shape.pairs.tolist()), np.exp(-shape.lengths).tolist(), strict=True))
    return Variables(shape.names, ()), shape.observed, strengths


def _labels(model: Any, variables: Variables, nodes: list[int]) -> tuple[list[str], list[str], Points]:
    """Each node's name, the level that its signs refer to where a reader could not guess it, and the room for both."""
    texts = [textwrap.fill(canvas.label(name), _LABEL_WIDTH) for name in variables.named(nodes)]
    levels = [_upper_level(variables, node) if isinstance(model, Model) else "" for node in nodes]
    sizes, below = canvas.text_sizes(texts), canvas.text_sizes(levels, FONT_SIZE - 2)
    sizes[:, 0] = np.maximum(sizes[:, 0], below[:, 0])
    sizes[:, 1] += 2 * below[:, 1] * (below[:, 0] > 0)
    # At low resolutions, text comes out a little wider than it measures.
    return texts, levels, sizes * (1.04, 1) + _LABEL_MARGIN


def _upper_level(variables: Variables, variable: int) -> str:
    levels = [level for level in variables.levels[variable] if level is not None]
    is_plain = (
        len(levels) != 2 or levels == [0, 1] or [str(level).lower() for level in levels] == ["no", "yes"]
    )
    return (
        ""
        if is_plain or variables.kind(variable) != "nominal"
        else f"+ {canvas.label(levels[1])[:_LABEL_WIDTH]}"
    )


def _places(layout: Mapping[Hashable, Sequence[float]], names: Sequence[Hashable]) -> Points:
    """The layout's places for these columns, with all of its own scaled to [-1, 1]²."""
    if lacking := [name for name in names if name not in layout]:
        raise ValueError(
            f"The layout has no place for {listed(lacking)}. Make it with plots.layout from all the models."
        )
    if any(np.shape(place) != (2,) or not np.isfinite(place).all() for place in layout.values()):
        raise ValueError("Each place of a layout must be two finite numbers, as in {'age': (0.5, -1)}.")
    places = dict(
        zip(layout, within_square(np.array(list(layout.values()), float).reshape(-1, 2)), strict=True)
    )
    return np.array([places[name] for name in names]).reshape(-1, 2)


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
    ax: Axes, shown: Strengths, colours: Mapping[Term, str], points: Points, boxes: Points, scale: float
) -> None:
    """The strengths are shares of that of the widest line."""
    from matplotlib.collections import LineCollection
    from matplotlib.colors import to_rgba

    higher = [term for term in shown if len(term) > 2]
    lines = [(term, term) for term in reversed(shown) if len(term) == 2]
    lines += [(term, (factor, node)) for factor, term in enumerate(higher, len(boxes)) for node in term]
    factors = points[len(boxes) :]
    obstacles = np.vstack([boxes - 2, np.full_like(factors, _FACTOR_BOX - 4)])
    shares = np.array([shown[term] for term, _ in lines]).clip(max=1)
    faded = [
        to_rgba(colours[term], float(_opacity(share + 0.5 * (len(term) > 2))))
        for (term, _), share in zip(lines, shares, strict=True)
    ]
    segments = [route(start, end, points, obstacles) for _, (start, end) in lines]
    styles = [_DASHES if colours[term] == SIGN_COLOURS[-1] else "-" for term, _ in lines] or "-"
    ax.add_collection(
        LineCollection(
            segments, linewidths=_width(shares, scale), linestyles=styles, colors=faded, zorder=0.9
        )
    )
    fills = [order_colour(len(term)) for term in higher]
    ax.scatter(*factors.T, s=(8 * scale) ** 2, c=fills, marker="s", edgecolors="white", linewidths=0.6)


def _draw_column(
    ax: Axes, text: str, level: str, point: np.ndarray, joined: bool, hidden: bool, scale: float
) -> None:
    box = {"boxstyle": "round,pad=0.3", "fc": "white", "ec": "#374151" if joined else "#d1d5db", "lw": 0.7}
    box |= {"fc": "#e5e7eb", "ls": "--"} if hidden else {}
    (x, y), colour = point, "black" if joined else GREY
    ax.text(x, y, text, ha="center", va="center", size=FONT_SIZE * scale, color=colour, bbox=box, **AS_TEXT)
    if level:
        below, box = y - canvas.text_sizes([text])[0, 1] / 2 - 4, {"fc": "white", "ec": "none", "pad": 0.6}
        ax.text(
            x,
            below,
            level,
            ha="center",
            va="top",
            size=(FONT_SIZE - 2) * scale,
            color="#374151",
            bbox=box,
            **AS_TEXT,
        )


def _draw_key(
    ax: Axes, colours: Mapping[Term, str], strongest: float, has_signs: bool, notes: list[str], scale: float
) -> None:
    line, keys = canvas.pyplot().Line2D, []
    for share, prefix in [(1, "strength "), (0.25, "")] if colours and strongest else []:
        style = {"lw": _width(share, scale), "alpha": _opacity(share), "solid_capstyle": "butt"}
        keys.append(line([], [], color=GREY, label=f"{prefix}{share * strongest:.2g}", **style))
    for sign, name in [(1, "positive"), (-1, "negative"), (0, "no sign")] if has_signs else []:
        if SIGN_COLOURS[sign] in colours.values():
            keys.append(
                line([], [], color=SIGN_COLOURS[sign], label=name, ls=_DASHES if sign < 0 else "-", lw=2)
            )
    for order in sorted({len(term) for term in colours} - {2}):
        style = {"marker": "s", "markersize": 7 * scale, "lw": 0.8}
        keys.append(line([], [], color=order_colour(order), label=f"order {order}", **style))
    font = (FONT_SIZE - 1) * scale
    if keys:
        ax.legend(
            handles=keys,
            loc="lower left",
            ncols=len(keys),
            frameon=False,
            fontsize=font,
            borderaxespad=0,
            handlelength=1.6,
            columnspacing=1,
            handletextpad=0.5,
        )
    if notes:
        ax.text(3, -12, "; ".join(notes), size=font, color=GREY, va="center")
