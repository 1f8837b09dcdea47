"""Where a graph's nodes go. Nothing here is random, and lengths are in points."""

from itertools import combinations

import numpy as np
from jaxtyping import Float

Ties = Float[np.ndarray, "nodes nodes"]
Points = Float[np.ndarray, "nodes 2"]

# Up to this many nodes go on a ring, where no edge passes behind a node.
RING_NODES = 16
_STRESS_STEPS = 150
_GRID_CELLS = 260
# How far a line's middle may swing aside, as a share of its length. The gentlest come first.
_BENDS = np.array([0, 0.05, -0.05, 0.1, -0.1, 0.16, -0.16, 0.24, -0.24])
_LINE_POINTS = 40


def arrange(ties: Ties) -> Points:
    """Spread nodes evenly within [-1, 1]², with strongly tied ones near each other."""
    if len(ties) < 2:
        return np.zeros((len(ties), 2))
    ties = ties / (ties.max() or 1)
    points = _ring(ties) if len(ties) <= RING_NODES else _untangled(_evened(_embedded(ties)), ties)
    low, high = points.min(axis=0), points.max(axis=0)
    return (2 * points - low - high) / np.maximum(high - low, 1e-6)


def separate(targets: Points, boxes: Points, room: Float[np.ndarray, " 2"]) -> Points | None:
    """Give each box in turn the free place nearest its target. None if they do not all fit in the room."""
    xs, ys = (np.linspace(0, length, _GRID_CELLS) for length in room)
    placed = np.empty_like(targets)
    for index, (target, box) in enumerate(zip(targets, boxes, strict=True)):
        reach = (boxes[:index] + box) / 2
        inside = np.clip(target, box / 2, room - box / 2)
        if (box <= room).all() and not (abs(placed[:index] - inside) < reach).all(axis=1).any():
            placed[index] = inside
            continue
        across = (abs(xs[:, None] - placed[:index, 0]) < reach[:, 0]).astype(np.float32)
        along = (abs(ys[:, None] - placed[:index, 1]) < reach[:, 1]).astype(np.float32)
        free = (across @ along.T == 0) & np.outer(
            abs(xs - room[0] / 2) <= (room[0] - box[0]) / 2, abs(ys - room[1] / 2) <= (room[1] - box[1]) / 2
        )
        if not free.any():
            return None
        distances = np.where(free, np.add.outer((xs - target[0]) ** 2, (ys - target[1]) ** 2), np.inf)
        column, row = divmod(distances.argmin(), _GRID_CELLS)
        placed[index] = xs[column], ys[row]
    return placed


def route(start: int, end: int, points: Points, boxes: Points) -> Float[np.ndarray, "steps 2"]:
    """A line between two nodes. It bends round the others, since it would seem to end at one that hid it."""
    steps, chord = np.linspace(0, 1, _LINE_POINTS)[:, None], points[end] - points[start]
    aside = _BENDS[:, None, None] * 4 * steps * (1 - steps) * np.array([-chord[1], chord[0]])
    curves = points[start] + steps * chord + aside
    low, high = curves.min(axis=(0, 1)), curves.max(axis=(0, 1))
    near = ((points + boxes / 2 > low) & (points - boxes / 2 < high)).all(axis=1)
    near[[start, end]] = False
    across, along = (abs(curves[..., i, None] - points[near, i]) < boxes[near, i] / 2 for i in (0, 1))
    hidden = (across & along).sum(axis=(1, 2))
    within = (curves >= (points - boxes / 2).min(axis=0)) & (curves <= (points + boxes / 2).max(axis=0))
    return curves[np.where(within.all(axis=(1, 2)), hidden, np.inf).argmin()]


def _ring(ties: Ties) -> Points:
    """Reverse and rotate stretches of the ring for as long as that shortens the ties."""
    count = len(ties)
    angles = 2 * np.pi * np.arange(count) / count - (np.pi / 2 if count == 2 else 0)
    places = np.column_stack([np.sin(angles), np.cos(angles)])
    lengths, order = _distances(places), np.arange(count)
    while True:
        orders = [order]
        for start, stop in combinations(range(count + 1), 2):
            part = order[start:stop]
            for moved in (part[::-1], np.roll(part, 1), np.roll(part, -1)):
                orders.append(np.concatenate([order[:start], moved, order[stop:]]))
        tried = np.array(orders)
        best = (ties[tried[:, :, None], tried[:, None]] * lengths).sum(axis=(1, 2)).round(9).argmin()
        if best == 0:
            return places[np.argsort(order)]
        order = tried[best]


def _embedded(ties: Ties) -> Points:
    """Points whose distances match the lengths of shortest paths: stress majorisation."""
    from scipy.sparse.csgraph import shortest_path

    wanted = shortest_path((ties > 0) / np.sqrt(np.maximum(ties, 0.02)), directed=False)
    wanted = np.minimum(wanted, 1.2 * wanted[np.isfinite(wanted)].max() + 1)
    centring = np.eye(len(ties)) - 1 / len(ties)
    values, vectors = np.linalg.eigh(centring @ wanted**2 @ centring / -2)
    # The offsets part nodes that symmetry would leave on one spot.
    points = vectors[:, :-3:-1] * np.sqrt(abs(values[:-3:-1])) + 0.01 * _sunflower(len(ties))
    weights = np.divide(1, wanted**2, out=np.zeros_like(wanted), where=wanted > 0)
    inverse = np.linalg.pinv(np.diag(weights.sum(axis=1)) - weights, hermitian=True)
    for _ in range(_STRESS_STEPS):
        pull = weights * wanted / np.maximum(_distances(points), 1e-9)
        points = inverse @ (pull.sum(axis=1)[:, None] * points - pull @ points)
    return points


def _evened(points: Points) -> Points:
    """Move points as little as possible onto evenly spread places, which opens up the crowded core."""
    from scipy.optimize import linear_sum_assignment

    places = _sunflower(len(points))
    return places[linear_sum_assignment(-points @ places.T)[1]]


def _untangled(points: Points, ties: Ties) -> Points:
    """Swap nodes for as long as that shortens the ties."""
    points, lengths = points.copy(), _distances(points) ** 1.5
    # What each node's ties would cost if it stood in each other node's place.
    costs = ties @ lengths
    for _ in range(2 * len(points)):
        change = costs + costs.T - np.add.outer(costs.diagonal(), costs.diagonal()) + 2 * ties * lengths
        pair = list(divmod(change.argmin(), len(points)))
        if change.min() > -1e-9:
            break
        costs += np.outer(ties[pair[1]] - ties[pair[0]], lengths[pair[0]] - lengths[pair[1]])
        points[pair], lengths[pair] = points[pair[::-1]], lengths[pair[::-1]]
        lengths[:, pair], costs[:, pair] = lengths[:, pair[::-1]], costs[:, pair[::-1]]
    return points


def _sunflower(count: int) -> Points:
    turns = np.pi * (3 - np.sqrt(5)) * np.arange(count)
    radii = np.sqrt((np.arange(count) + 0.5) / count)
    return radii[:, None] * np.column_stack([np.cos(turns), np.sin(turns)])


def _distances(points: Points) -> Ties:
    from scipy.spatial.distance import cdist

    return cdist(points, points)
