"""A network's routers and links, from the delays between a few participants.

The delays of links are independent, so the variance of an end-to-end delay is the length of a path
(Anandkumar, Hassidim and Kelner, 2011). Short quartets are merged into the graph one at a time.
"""

from collections.abc import Hashable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxhllm._util.checks import check_number
from jaxhllm.data.matrices import read_matrix
from jaxhllm.data.variables import Variables, listed, plain, sorted_labels
from jaxhllm.latent.information import Square
from jaxhllm.latent.matrices import as_matrix_frame, read_distances, resolution
from jaxhllm.latent.skeleton import Skeleton, path_lengths
from jaxhllm.model.topology import Topology

MAX_PARTICIPANTS = 300
_COLUMNS = Variables(("source", "target", "delay"), ())
# A path is explained if it is off by under 4.5 standard errors, and a link is real if it is longer than 3.5.
_MISFIT, _SHORTEST = 4.5, 3.5
# This share of the longest path is rounding error.
_ROUNDING = 1e-9
_FEWEST_PROBES = 5
# A new link is tried at this many points near each end. More links for each participant mean that the fit fails.
_MOST_POINTS, _MOST_LINKS = 16, 8


class _Point(NamedTuple):
    """A place on the link from `near` to `far`, at `offset` from `near` and `depth` from the path's participant."""

    near: int
    far: int
    offset: float
    depth: float
    distances: Float[np.ndarray, " participants"]


def from_delays(delays: Any, *, observations: float | None = None) -> Topology:
    """The graph of participants and hidden routers in which each pair's shortest path has its delay's variance.

    Args:
        delays: A table with a row for each probe and the columns "source", "target" and "delay", or a square
            matrix of variances. Pairs may be unmeasured.
        observations: For a matrix, the number of probes behind each variance. Without it they are taken to be exact
            up to their last digit.

    Returns:
        The participants and routers, with the variance of each link's delay as its length.

    >>> variances = [[0, 2, 4, 4], [2, 0, 4, 4], [4, 4, 0, 2], [4, 4, 2, 0]]
    >>> from_delays(variances).edges
    {(0, 'h1'): 1.0, (1, 'h1'): 1.0, (2, 'h2'): 1.0, (3, 'h2'): 1.0, ('h1', 'h2'): 2.0}
    """
    frame = as_matrix_frame(delays)
    if None not in _COLUMNS.places_in(frame.columns):
        if observations is not None:
            raise ValueError("observations is for a matrix of variances. Leave it out: probes are counted.")
        names, variances, errors = _summarise(frame)
    elif frame.shape[1] == len(frame):
        names, variances = read_distances(frame)
        variances = np.where(np.isfinite(variances), variances, np.nan)
        probes = np.inf if observations is None else check_number("observations", observations, positive=True)
        errors = np.hypot(np.sqrt(2 / probes) * variances, resolution(variances) / np.sqrt(12))
    else:
        raise ValueError(
            f"The table has the columns {listed(frame.columns)}. Pass one with 'source', 'target' and 'delay', "
            "or a square matrix of variances."
        )
    if len(names) > MAX_PARTICIPANTS:
        raise ValueError(
            f"There are {len(names)} participants, and the limit is {MAX_PARTICIPANTS}. Use fewer."
        )
    return _Merger(variances, errors).merge().topology(names)


def _summarise(frame: pd.DataFrame) -> tuple[tuple[Hashable, ...], Square, Square]:
    """Each pair's variance and its standard error. The two directions may differ in their mean."""
    probes = frame.iloc[:, np.array(_COLUMNS.places_in(frame.columns))].dropna()
    names = pd.Index(
        sorted_labels(map(plain, pd.unique(probes.iloc[:, :2].to_numpy().ravel()))), tupleize_cols=False
    )
    if not 2 <= (size := len(names)) <= MAX_PARTICIPANTS:
        raise ValueError(
            f"The probes that have a delay name {size} participants. Pass from 2 to {MAX_PARTICIPANTS}."
        )
    delays = read_matrix(probes.iloc[:, 2:], "The table of probes")[:, 0]
    sources, targets = (names.get_indexer(pd.Index(probes.iloc[:, end])) for end in (0, 1))
    routes = sources * size + targets
    counts = np.bincount(routes, minlength=size**2)
    squares = (delays - (np.bincount(routes, delays, size**2) / np.maximum(counts, 1))[routes]) ** 2
    freedom, second, fourth = (
        values.reshape(size, size) + values.reshape(size, size).T
        for values in (np.maximum(counts - 1, 0), *(np.bincount(routes, squares**n, size**2) for n in (1, 2)))
    )
    freedom = np.where(freedom >= _FEWEST_PROBES - 1, freedom, np.nan)
    variances = second / freedom
    np.fill_diagonal(variances, 0)
    if (unmeasured := np.isfinite(variances).sum(axis=1) < 2).any():
        raise ValueError(
            f"No route of {listed(names[unmeasured])} has {_FEWEST_PROBES} probes, so it has no variance. "
            "Give one row for each probe, not their mean."
        )
    errors = np.sqrt(np.maximum(fourth / freedom - variances**2, variances**2) / freedom)
    return tuple(names), variances, errors


class _Merger:
    """A graph that grows until its shortest paths match the `measured` variances, to within their `errors`."""

    def __init__(self, measured: Square, errors: Square) -> None:
        self.measured, self.count = measured, len(measured)
        self.rounding = _ROUNDING * (np.nanmax(measured) or 1)
        self.errors = np.fmax(errors, self.rounding)
        self.noisy = bool((self.errors > self.rounding).any())
        self.graph, self.placed = Skeleton(self.count), np.zeros(self.count, bool)
        self._route()

    def merge(self) -> Skeleton:
        """Take the shortest pair that the graph does not explain, and link two points on the way between them."""
        untried = np.isfinite(self.measured) & ~np.eye(self.count, dtype=bool)
        while (unexplained := untried & (self._residuals(self.paths) > _MISFIT)).any():
            near = unexplained & self.placed[:, None]
            lengths = np.where(near if near.any() else unexplained, self.measured, np.inf)
            a, b = map(int, np.unravel_index(np.round(lengths / self.rounding).argmin(), lengths.shape))
            untried[a, b] = untried[b, a] = False
            self.placed[[a, b]] = True
            self._link(a, b)
            self._refit()
            if len(self.graph.edges) > _MOST_LINKS * self.count:
                raise ValueError(
                    f"These variances need over {_MOST_LINKS} links for each participant, so they are not "
                    "the path lengths of a sparse network. If they were measured, pass observations=."
                )
        self._prune()
        return self.graph

    @property
    def paths(self) -> Square:
        return self.to_nodes[:, : self.count]

    def _route(self) -> None:
        """Find the shortest paths from each participant to every node."""
        self.to_nodes, self.predecessors = path_lengths(
            self.graph.edges, self.graph.next_node, range(self.count), return_predecessors=True
        )

    def _residuals(self, paths: Square) -> Square:
        return np.nan_to_num((paths - self.measured) / self.errors, nan=0.0)

    def _cost(self, paths: Square) -> float:
        """A path that is too long may yet be shortened by a link, but one that is too short is a conflict."""
        return round(float((np.minimum(self._residuals(paths), _MISFIT) ** 2).sum()), 3)

    def _link(self, a: int, b: int) -> None:
        """Add the link between a branching near `a` and one near `b` that explains the variances best."""

        def cost_and_length(ends: tuple[_Point, _Point]) -> tuple[float, float]:
            length = max(self.measured[a, b] - ends[0].depth - ends[1].depth, 0)
            through = ends[0].distances[:, None] + length + ends[1].distances
            return self._cost(np.minimum(self.paths, np.minimum(through, through.T))), length

        ends = min(product(self._branchings(a, b), self._branchings(b, a)), key=cost_and_length)
        if {ends[0].near, ends[0].far} == {ends[1].near, ends[1].far}:
            # A link parallel to an existing one would shorten no path.
            return
        length = cost_and_length(ends)[1]
        self.graph.link(self._node_at(ends[0]), self._node_at(ends[1]), float(length))

    def _branchings(self, a: int, b: int) -> list[_Point]:
        """The points where the path from `a` to `b` leaves the paths to a's nearest participants, and the furthest."""
        points = {(a, a, 0): _Point(a, a, 0.0, 0.0, self.to_nodes[:, a])}
        # The three distances of a triple tell how much of its path to the other two `a` shares.
        shared = (self.measured[a, b] + self.measured[a] - self.measured[b]) / 2
        witnesses = np.flatnonzero(np.isfinite(self.paths[a] + shared) & (shared > self.rounding))
        for witness in witnesses[self.measured[a, witnesses].argsort(kind="stable")].tolist():
            if witness not in (a, b):
                point = self._on_path(a, witness, float(min(shared[witness], self.paths[a, witness])))
                points.setdefault((point.near, point.far, round(point.offset / self.errors[a, b])), point)
        found = list(points.values())
        return [*found[:_MOST_POINTS], *sorted(found[_MOST_POINTS:], key=lambda point: -point.depth)[:1]]

    def _on_path(self, a: int, far: int, depth: float) -> _Point:
        """The point at this distance from `a`, on its shortest path to the node `far`."""
        while (near := int(self.predecessors[a, far])) != a and self.to_nodes[a, near] >= depth:
            far = near
        offset, length = float(depth - self.to_nodes[a, near]), self.graph.neighbours[near][far]
        distances = np.minimum(self.to_nodes[:, near] + offset, self.to_nodes[:, far] + length - offset)
        return _Point(near, far, offset, depth, distances)

    def _node_at(self, point: _Point) -> int:
        if point.near == point.far:
            return point.near
        new, length = self.graph.next_node, self.graph.neighbours[point.near][point.far]
        self.graph.unlink(point.near, point.far)
        self.graph.link(point.near, new, point.offset)
        self.graph.link(new, point.far, max(length - point.offset, 0.0))
        return new

    def _refit(self) -> None:
        """Fit the lengths to all paths by weighted least squares, and contract links that are mere noise."""
        while True:
            self.graph.contract(dict.fromkeys(self.graph.neighbours, _MISFIT * self.rounding))
            self._route()
            if not self.noisy or not (edges := self.graph.edges):
                return
            lengths, scores = self._least_squares(np.array([length for *_, length in edges]))
            scores[[b < self.count for _, b, _ in edges]] = np.inf
            if noise := scores.min() < _SHORTEST:
                lengths[scores.argmin()] = 0
            for (a, b, _), length in zip(edges, lengths.tolist(), strict=True):
                self.graph.set_length(a, b, length)
            if not noise:
                return self._route()

    def _least_squares(self, lengths: Float[np.ndarray, " links"]) -> tuple[np.ndarray, np.ndarray]:
        """The best lengths for the paths that are nearly explained, and each over its standard error."""
        explained = np.triu(np.isfinite(self.measured) & (self._residuals(self.paths) < 2 * _MISFIT), 1)
        design = self._incidence(explained) / self.errors[explained][:, None]
        covariance = np.linalg.pinv(design.T @ design, hermitian=True)
        gaps = (self.measured / self.errors)[explained] - design @ lengths
        best = np.maximum(lengths + covariance @ (design.T @ gaps), 0)
        return best, best / np.sqrt(np.maximum(np.diag(covariance), self.rounding**2))

    def _incidence(
        self, chosen: Bool[np.ndarray, "participants participants"]
    ) -> Float[np.ndarray, "pairs links"]:
        """Which links lie on the shortest path of each chosen pair."""
        numbers = np.zeros((self.graph.next_node,) * 2, int)
        for number, (a, b, _) in enumerate(edges := self.graph.edges):
            numbers[a, b] = numbers[b, a] = number
        design = np.zeros((chosen.sum(), len(edges)))
        sources, nodes = np.nonzero(chosen)
        # All paths are walked back together, a link at a time.
        while (walking := nodes != sources).any():
            previous = self.predecessors[sources[walking], nodes[walking]]
            design[walking, numbers[previous, nodes[walking]]] = 1
            nodes[walking] = previous
        return design

    def _prune(self) -> None:
        """Drop the links that later ones have made needless, longest first."""
        for a, b, length in sorted(self.graph.edges, key=lambda edge: -edge[2]):
            cost = self._cost(self.paths)
            self.graph.unlink(a, b)
            self._route()
            disconnected = (np.isfinite(self.to_nodes[:, a]) != np.isfinite(self.to_nodes[:, b])).any()
            if disconnected or self._cost(self.paths) > cost + self.noisy * _MISFIT**2:
                self.graph.link(a, b, length)
                self._route()
        self._refit()
