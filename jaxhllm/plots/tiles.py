"""The mosaic plot."""

# Without this, `inspect.signature` fails on names that only the type checker imports.
from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm.data.declarations import Declarations, KindKeywords
from jaxhllm.data.observations import renumbered
from jaxhllm.data.survey import ColumnLike, read_survey
from jaxhllm.data.table import CountsLike, Dataset, TableLike
from jaxhllm.data.variables import MISSING, Variables
from jaxhllm.factors.tensors import expand
from jaxhllm.model.model import Model
from jaxhllm.model.queries import Columns, distinct_positions
from jaxhllm.plots import canvas
from jaxhllm.plots.canvas import AS_TEXT, FONT_SIZE, GREY, LINE_HEIGHT, SHADES
from jaxhllm.plots.placement import spaced
from jaxhllm.statistics.design_effects import margin_design_effect
from jaxhllm.statistics.sample import margin_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_COLUMNS = 4
# A numeric column is cut into this many parts. Any other keeps this many levels, by the number of columns.
_PARTS, _MOST_LEVELS = 4, {1: 12, 2: 12, 3: 7, 4: 4}
# As shares of the picture: between the levels of the first two columns, and of the others.
_OUTER_GAP, _INNER_GAP = 0.025, 0.006
# Where counts stand for more incomplete observations than this, several share a draw.
_MOST_DRAWS = 2**18
_CUTS = (-4, -2, 2, 4)
_SHADE_NAMES = ("below -4", "-4 to -2", "-2 to 2", "2 to 4", "above 4")
_SIDES = ("top", "left", "bottom", "right")


def mosaic(
    table: TableLike,
    columns: Columns | None = None,
    *,
    model: Model | None = None,
    counts: CountsLike = None,
    weights: ColumnLike = None,
    strata: ColumnLike = None,
    clusters: ColumnLike = None,
    ax: Axes | None = None,
    **kinds: Unpack[KindKeywords],
) -> Axes:
    """Draw each cell as a tile whose area is its count, shaded by its Pearson residual.

    Blue tiles hold more observations than expected, and orange ones fewer. A model fills the gaps with draws.
    Without one, rows with gaps are left out. A survey's residuals are divided by the root of its design effect.

    Args:
        table: The rows, in any form that `fit` takes.
        columns: Up to four, which split the picture across and down in turn. By default they are all.
        model: What gives the expected counts. By default the columns are taken as independent.
        counts: As in `fit`, and so are `weights`, `strata` and `clusters`.
        ax: The Axes to draw on. By default a new figure is made.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, where there is no model.

    Returns:
        The Axes.

    >>> import jaxhllm as hllm
    >>> len(mosaic(hllm.datasets.anes96(), ["party", "vote"]).collections[0].get_paths())
    6
    """
    dataset = read_survey(
        table,
        counts,
        model and model.variables,
        weights=weights,
        strata=strata,
        clusters=clusters,
        missing="drop" if model and model.report.missing == "drop" else "use",
        declarations=Declarations.of(kinds),
    )
    return draw_mosaic(dataset, columns, model, ax)


def draw_mosaic(
    dataset: Dataset,
    columns: Columns | None,
    model: Model | None,
    ax: Axes | None,
    *,
    independent: bool = False,
) -> Axes:
    """With `independent`, the model only fills the gaps."""
    independent = independent or model is None
    variables = dataset.variables
    keep = distinct_positions(variables, variables.names if columns is None else columns)
    if len(keep) > MAX_COLUMNS:
        raise ValueError(
            f"A mosaic of {len(keep)} columns cannot be read. Name up to {MAX_COLUMNS} in columns=."
        )
    observed, expected, levels = _counts(dataset, keep, model, independent=independent)
    with np.errstate(divide="ignore", invalid="ignore"):
        residuals = np.where(observed == expected, 0, (observed - expected) / np.sqrt(expected))

    ax = ax or canvas.new_axes(560, 400)
    from matplotlib.collections import PolyCollection
    from matplotlib.patches import Patch

    boxes = _tiles(observed)
    (left, top), (right, bottom) = boxes[-1].reshape(-1, 2, 2).transpose(1, 2, 0)
    corners = np.transpose([[left, top], [right, top], [right, bottom], [left, bottom]], (2, 0, 1))
    shades = np.take(SHADES, np.searchsorted(_CUTS, residuals.ravel()))
    ax.add_collection(
        PolyCollection(list(corners), facecolors=shades, edgecolors="#374151", lw=0.4, clip_on=False)
    )
    if (empty := observed.ravel() == 0).any():
        ax.scatter(
            *corners[empty].mean(axis=1).T, s=14, c=shades[empty], edgecolors="#374151", lw=0.5, clip_on=False
        )
    ax.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    for depth, name in enumerate(variables.named(keep)):
        _label_side(ax, depth, name, levels[depth], boxes[depth])

    against = "independence" if independent else "the model"
    keys = [
        Patch(fc=shade, ec="#374151", lw=0.4, label=name)
        for shade, name in zip(SHADES, _SHADE_NAMES, strict=True)
    ]
    title = f"Pearson residual\nfrom {against}"
    if incomplete := np.average(dataset.codes[:, keep].min(axis=1) == MISSING, weights=dataset.counts):
        title += f"\n({incomplete:.1%} of rows\nhave gaps)"
    beside = canvas.text_sizes(levels[-1])[:, 0].max() + 25 if len(keep) == MAX_COLUMNS else 0
    anchor = (1.01 + beside / (0.6 * canvas.size_of(ax)[0]), 0.5)
    small = {"fontsize": FONT_SIZE - 1, "title_fontsize": FONT_SIZE - 1, "alignment": "left"}
    ax.legend(
        handles=keys[::-1], title=title, loc="center left", bbox_to_anchor=anchor, frameon=False, **small
    )
    return ax


def _counts(
    dataset: Dataset, keep: list[int], model: Model | None, *, independent: bool
) -> tuple[np.ndarray, np.ndarray, list[list[str]]]:
    """The observed and expected counts, as simple random sampling would weigh them, and the labels of their levels."""
    variables, codes = dataset.variables, dataset.codes.T[keep]
    sizes = [variables.sizes[column] for column in keep]
    observed = margin_of(codes, dataset.counts, sizes)
    if not (total := observed.sum()):
        raise ValueError(
            "No row has all of these columns, so there is nothing to draw. Choose fewer columns."
        )
    effect = 1.0
    if model is not None and (gaps := (codes.min(axis=0) == MISSING) & (dataset.counts > 0)).any():
        # Rows without gaps are no fair sample where the chance of a gap depends on other cells.
        drawn, counts = _completed(model, dataset.codes[gaps], dataset.counts[gaps])
        observed = observed + margin_of(drawn.T[keep], counts, sizes)
        # Drawn cells repeat the model, so they are no evidence against independence.
        effect, total = observed.sum() / total if independent else 1.0, observed.sum()
    margins = [
        np.moveaxis(observed, axis, 0).reshape(size, -1).sum(axis=1) / total
        for axis, size in enumerate(observed.shape)
    ]
    if model is None or independent:
        shares = prod(np.ix_(*margins))
    else:
        shares = model.marginal(list(variables.named(keep))).to_numpy().reshape(observed.shape)
    merged = [
        _merged(variables, column, margin, len(keep)) for column, margin in zip(keep, margins, strict=True)
    ]
    matrices = [1.0 * (np.arange(len(names))[:, None] == groups) for groups, names in merged]
    if dataset.survey is not None:
        grouped = [np.append(groups, MISSING)[own] for (groups, _), own in zip(merged, codes, strict=True)]
        effect *= margin_design_effect(dataset.survey, np.array(grouped)).mean
    observed, expected = (
        np.asarray(expand(part / effect, matrices)) for part in (observed, total * np.asarray(shares))
    )
    return observed, expected, [names for _, names in merged]


def _completed(
    model: Model, codes: Int[np.ndarray, "rows variables"], counts: Float[np.ndarray, " rows"]
) -> tuple[Int[np.ndarray, "draws variables"], Float[np.ndarray, " draws"]]:
    """A completion for each observation of these rows, and the count that each stands for."""
    copies = np.ceil(counts * min(1, _MOST_DRAWS / counts.sum())).astype(np.int64)
    rows = model.variables.decode(np.repeat(codes, copies, axis=0))
    return model.encode(model.impute(rows, draw=True, seed=0)), np.repeat(counts / copies, copies)


def _merged(
    variables: Variables, column: int, shares: Float[np.ndarray, " levels"], columns: int
) -> tuple[Int[np.ndarray, " levels"], list[str]]:
    """A group for each level, or -1 for one with no rows, and the groups' labels."""
    levels, kind = variables.levels[column], variables.kind(column)
    most, seen = _PARTS if kind == "numeric" else _MOST_LEVELS[columns], np.flatnonzero(shares)
    places = np.arange(len(seen))
    if len(seen) > most and kind == "nominal":
        places = np.where(
            np.isin(places, np.argsort(-shares[seen], kind="stable")[: most - 1]), places, len(seen)
        )
    elif len(seen) > most:
        places = (most * (np.cumsum(shares[seen]) - shares[seen] / 2)).astype(int)
        places[[levels[code] is None for code in seen]] = most
    groups = np.full(len(levels), MISSING)
    groups[seen] = renumbered(places)
    members = [
        [levels[code] for code in np.flatnonzero(groups == group)] for group in range(groups.max() + 1)
    ]
    return groups, [canvas.label(_name(own, kind)) for own in members]


def _name(levels: Sequence[Hashable], kind: str) -> Hashable:
    first, last = levels[0], levels[-1]
    if isinstance(first, pd.Interval) and isinstance(last, pd.Interval):
        ends = (
            f"{end:.4g}" if isinstance(end, float) else str(end).removesuffix(" 00:00:00")
            for end in (first.left, last.right)
        )
        return " to ".join(dict.fromkeys(ends))
    if len(levels) == 1:
        return "(missing)" if first is None else first
    return f"({len(levels)} others)" if kind == "nominal" else f"{first} to {last}"


def _tiles(observed: np.ndarray) -> list[Float[np.ndarray, "*levels 2 2"]]:
    """After each column's split, the two opposite corners of every part."""
    box, boxes = np.array([[0.0, 0.0], [1.0, 1.0]]), []
    # The gaps shift the tiles, and take nothing from them, so that all areas stay in proportion to the counts.
    shifts, sizes = np.zeros((2, 2)), [*observed.shape, 1, 1, 1]
    for depth, size in enumerate(observed.shape):
        totals = observed.sum(axis=tuple(range(depth + 1, observed.ndim))) + 1e-12
        shares = totals / totals.sum(axis=-1, keepdims=True)
        edges = np.stack([shares.cumsum(axis=-1) - shares, shares.cumsum(axis=-1)], axis=-1)
        box, shifts = (np.repeat(part[..., None, :, :], size, axis=-3) for part in (box, shifts))
        axis, inner = depth % 2, _INNER_GAP * (sizes[depth + 2] - 1)
        step = inner + (_OUTER_GAP if depth < 2 else _INNER_GAP)
        box[..., axis] = box[..., :1, axis] + edges * (box[..., 1:, axis] - box[..., :1, axis])
        shifts[..., axis] = shifts[..., :1, axis] + np.arange(size)[:, None] * step + [0, inner]
        boxes.append(box + shifts)
    return [part / boxes[-1].reshape(-1, 2).max(axis=0) for part in boxes]


def _label_side(ax: Axes, depth: int, name: Hashable, levels: list[str], boxes: np.ndarray) -> None:
    """A column's levels stand beside the tiles that touch its side of the picture."""
    side, across = _SIDES[depth], depth % 2 == 0
    touching = boxes[[np.s_[:], np.s_[0, :], np.s_[:, -1, :], np.s_[-1, :, -1, :]][depth]]
    centres = touching[..., depth % 2].mean(axis=-1).ravel()
    texts = levels * (len(centres) // len(levels))
    # The layout will take some of the Axes for the labels and the key.
    length, size = canvas.size_of(ax)[depth % 2] * (0.8 if across else 0.9), FONT_SIZE - 1
    widths = canvas.text_sizes(texts, size)[:, 0] + 4
    upright = across and widths.sum() > 0.9 * length
    extents = widths if across and not upright else np.full(len(texts), size * LINE_HEIGHT)
    shrink = min(1.0, length / extents.sum())
    axis = ax.secondary_xaxis(side) if across else ax.secondary_yaxis(side)  # pyright: ignore[reportArgumentType]
    places = spaced(centres, shrink * extents / length)
    axis.set_ticks(places, texts, size=size * shrink, rotation=90 * upright, **AS_TEXT)
    axis.tick_params(length=0, labelcolor="#1f2937")
    axis.spines[:].set_visible(False)
    (axis.set_xlabel if across else axis.set_ylabel)(
        canvas.label(name), size=FONT_SIZE, weight="bold", color=GREY, **AS_TEXT
    )
