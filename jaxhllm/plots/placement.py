"""Where a graph's nodes go. Nothing here is random, and lengths are in points."""

import numpy as np
from jaxtyping import Float

from jaxhllm.model.exchange import import_networkx

# How strongly each pair of nodes is tied: the summed strengths of the terms that hold both.
Ties = Float[np.ndarray, "nodes nodes"]
Points = Float[np.ndarray, "nodes 2"]

# Up to this many nodes go on a ring, where no edge passes behind a node.
RING_NODES = 16
# `separate` looks for free places on a grid with this many cells each way, about one every two points.
_GRID_CELLS = 260
# How far a line's middle may swing aside, as a share of its length. The gentlest come first.
_BENDS = np.array([0, 0.05, -0.05, 0.1, -0.1, 0.16, -0.16, 0.24, -0.24])
_LINE_POINTS = 40


def arrange(ties: Ties) -> Points:
    """Spread nodes evenly within [-1, 1]², with strongly tied ones near each other."""
    if len(ties) < 2:
        return np.zeros((len(ties), 2))
    ties = ties / (ties.max() or 1)
    return within_square(_on_a_ring(ties) if len(ties) <= RING_NODES else _on_a_disc(ties))


def within_square(points: Points) -> Points:
    """The points, stretched to fill [-1, 1]²."""
    low, high = points.min(axis=0, initial=np.inf), points.max(axis=0, initial=-np.inf)
    return (2 * points - low - high) / np.maximum(high - low, 1e-6)


def separate(targets: Points, boxes: Points, size: Float[np.ndarray, " 2"]) -> Points | None:
    """Give each box in turn the free place nearest its target. None if they do not all fit in `size`."""
    xs, ys = (np.linspace(0, length, _GRID_CELLS) for length in size)
    placed = np.empty_like(targets)
    for index, (target, box) in enumerate(zip(targets, boxes, strict=True)):
        # Two boxes overlap if their centres are closer than this in both directions.
        reach = (boxes[:index] + box) / 2
        inside = np.clip(target, box / 2, size - box / 2)
        if (box <= size).all() and not (abs(placed[:index] - inside) < reach).all(axis=1).any():
            placed[index] = inside
            continue
        # The product counts, for each cell of the grid, the boxes that it is too close to both ways.
        across = (abs(xs[:, None] - placed[:index, 0]) < reach[:, 0]).astype(np.float32)
        along = (abs(ys[:, None] - placed[:index, 1]) < reach[:, 1]).astype(np.float32)
        free = (across @ along.T == 0) & np.outer(
            abs(xs - size[0] / 2) <= (size[0] - box[0]) / 2, abs(ys - size[1] / 2) <= (size[1] - box[1]) / 2
        )
        if not free.any():
            return None
        distances = np.where(free, np.add.outer((xs - target[0]) ** 2, (ys - target[1]) ** 2), np.inf)
        column, row = divmod(distances.argmin(), _GRID_CELLS)
        placed[index] = xs[column], ys[row]
    return placed


def spaced(
    targets: Float[np.ndarray, " labels"], extents: Float[np.ndarray, " labels"]
) -> Float[np.ndarray, " labels"]:
    """The nearest places within (0, 1) at which labels of these extents keep their order and do not overlap."""
    from scipy.optimize import isotonic_regression

    packed = np.cumsum(extents) - extents / 2
    return np.clip(isotonic_regression(targets - packed).x, 0, max(1 - extents.sum(), 0)) + packed


def route(start: int, end: int, points: Points, boxes: Points) -> Float[np.ndarray, "steps 2"]:
    """A line between two nodes. It bends round the others, since it would seem to end at one that hid it."""
    steps, chord = np.linspace(0, 1, _LINE_POINTS)[:, None], points[end] - points[start]
    aside = _BENDS[:, None, None] * 4 * steps * (1 - steps) * np.array([-chord[1], chord[0]])
    curves = points[start] + steps * chord + aside
    low, high = curves.min(axis=(0, 1)), curves.max(axis=(0, 1))
    near = ((points + boxes / 2 > low) & (points - boxes / 2 < high)).all(axis=1)
    near[[start, end]] = False
    across, along = (abs(curves[..., i, None] - points[near, i]) < boxes[near, i] / 2 for i in (0, 1))
    # Take the gentlest curve with the fewest points behind other nodes, among those inside the picture.
    hidden = (across & along).sum(axis=(1, 2))
    within = (curves >= (points - boxes / 2).min(axis=0)) & (curves <= (points + boxes / 2).max(axis=0))
    return curves[np.where(within.all(axis=(1, 2)), hidden, np.inf).argmin()]


def _on_a_ring(ties: Ties) -> Points:
    """The nodes go round in the order of a clustering's leaves, which keeps tied ones side by side."""
    from scipy.cluster.hierarchy import leaves_list, linkage

    count = len(ties)
    order = leaves_list(linkage(1 - ties[np.triu_indices(count, 1)], "average", optimal_ordering=True))
    angles = 2 * np.pi * np.argsort(order) / count - (np.pi / 2 if count == 2 else 0)
    return np.column_stack([np.sin(angles), np.cos(angles)])


def _on_a_disc(ties: Ties) -> Points:
    """Moving a layout onto even places opens up its crowded core. Exchanging places then shortens the ties."""
    from scipy.optimize import linear_sum_assignment, quadratic_assignment
    from scipy.spatial.distance import cdist

    places = _sunflower(len(ties))
    nearest = np.eye(len(ties))[linear_sum_assignment(-_layout(ties) @ places.T)[1]]
    # Unsquared, the many weak ties of a dense graph would pull the few strong ones apart.
    return places[
        quadratic_assignment(ties**2, cdist(places, places) ** 1.5, options={"P0": nearest}).col_ind
    ]


def _layout(ties: Ties) -> Points:
    """Kamada and Kawai's layout, in which a stronger tie is a shorter edge."""
    from scipy.sparse.csgraph import shortest_path

    networkx = import_networkx()
    # The floor keeps the weakest ties from flinging their nodes far out.
    distances = shortest_path((ties > 0) / np.sqrt(np.maximum(ties, 0.02)), directed=False)
    # Parts that are not joined at all lie a little further apart than any that are.
    distances = np.minimum(distances, 1.2 * distances[np.isfinite(distances)].max() + 1)
    # Starting from classical scaling, the layout neither folds over itself nor needs a seed.
    centred = distances**2 - (distances**2).mean(axis=0)
    values, vectors = np.linalg.eigh((centred - centred.mean(axis=1, keepdims=True)) / -2)
    start = vectors[:, -2:] * np.sqrt(abs(values[-2:])) + 0.01 * _sunflower(len(ties))
    lengths = {node: dict(enumerate(row)) for node, row in enumerate(distances.tolist())}
    points = networkx.kamada_kawai_layout(networkx.empty_graph(len(ties)), lengths, dict(enumerate(start)))
    return np.array(list(points.values()))


def _sunflower(count: int) -> Points:
    """Places that fill the unit disc evenly."""
    angles = np.pi * (3 - np.sqrt(5)) * np.arange(count)
    radii = np.sqrt((np.arange(count) + 0.5) / count)
    return radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
