"""Latent trees and graphs from a matrix of distances."""

import os
from collections.abc import Hashable, Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxhllm._util.checks import check_choice, check_number
from jaxhllm.data.csv_file import read_csv
from jaxhllm.data.frames import as_frame
from jaxhllm.data.variables import Variables, listed, plain
from jaxhllm.latent.grouping import Method, check_radius, learn, radii
from jaxhllm.latent.information import Distances, Square
from jaxhllm.model.topology import Topology

MAX_NODES = 8000
# A matrix may be asymmetric, and its diagonal nonzero, by this share of its largest entry.
_ROUNDING = 1e-6
# Entries count as rounded if they lie on a grid whose step is under this share of the largest, or are float32.
_COARSEST, _SINGLE_PRECISION = 0.005, 2e-7
# Rounding can make an edge of this many steps of the grid.
_STEPS = 1.5


def from_distances(
    distances: Any,
    *,
    method: Method = "clnj",
    observations: float | None = None,
    shortest: float | None = None,
    radius: float | Literal["auto"] | None = None,
) -> Topology:
    """The tree whose paths have these lengths.

    Args:
        distances: A square DataFrame, array or CSV file, or the vector that SciPy's `pdist` gives. They are in any
            unit, and are taken to be exact up to their last digit.
        method: "clnj", "clrg", "nj" or "rg", as in `tree`.
        observations: If these are estimated information distances, the number of rows behind them. Edges that
            are mere noise are then contracted.
        shortest: Edges to hidden nodes are contracted up to this length.
        radius: Allows cycles, in a graph that is a tree within this distance of each node. "auto" takes the
            radius whose paths fit best.

    Returns:
        The nodes, the edges and their lengths.

    >>> from_distances([[0, 3, 4], [3, 0, 5], [4, 5, 0]]).to_newick()
    '(0:1,1:2,2:3)h1;'
    """
    check_choice("method", method, Method)
    names, matrix = read_distances(distances)
    if np.isnan(matrix).any():
        a, b = np.argwhere(np.isnan(matrix))[0]
        raise ValueError(f"The distance between {names[a]!r} and {names[b]!r} is missing. Fill it in.")
    if observations is not None:
        observations = check_number("observations", observations, positive=True)
        if len(apart := matrix[np.isfinite(matrix) & (matrix > 0)]) and apart.min() > np.log1p(observations):
            raise ValueError(
                f"The least distance is {apart.min():g}, and {observations:g} observations cannot measure a "
                "correlation that small. Pass -log(abs(correlations)), or leave observations out."
            )
    shortest = None if shortest is None else check_number("shortest", shortest)
    between = _with_components(matrix, observations)
    if radius is not None and not method.startswith("cl"):
        raise ValueError(f"method={method!r} makes only trees. With a radius, use 'clnj' or 'clrg'.")
    tried = radii(between) if radius == "auto" else [np.inf if radius is None else check_radius(radius)]

    def misfit(graph: Topology) -> float:
        errors = np.abs(graph.distances().to_numpy()[between.connected] - matrix[between.connected])
        return round(errors.mean() / (between.matrix.max() or 1), 11)

    step = resolution(matrix) if observations is None and shortest is None else 0.0

    def build(radius: float) -> Topology:
        graph = learn(between, method, shortest=shortest, radius=radius).topology(names)
        if step and misfit(graph):
            return learn(between, method, shortest=_STEPS * step, radius=radius).topology(names)
        return graph

    return min(map(build, tried), key=misfit) if len(tried) > 1 else build(tried[0])


def resolution(matrix: Square) -> float:
    """The step to which the entries seem to have been rounded, or zero if that is very fine or very coarse.

    >>> resolution(np.array([[0, 4.25], [4.25, 0]])), resolution(np.array([[0, 4], [4, 0]]))
    (0.01, 0.0)
    """
    values = matrix[np.isfinite(matrix) & (matrix > 0)]
    if not len(values):
        return 0.0
    powers, single = np.floor(np.log10(values)), _SINGLE_PRECISION * float(values.max())
    mantissas = values / 10**powers
    for decimals in range(9):
        if np.allclose(mantissas, mantissas.round(decimals), rtol=1e-13, atol=0):
            step = float(10 ** (powers.max() - decimals))
            return max(step, single) if step <= _COARSEST * values.max() else 0.0
    return single if (values == values.astype(np.float32)).all() else 0.0


def as_matrix_frame(table: Any) -> pd.DataFrame:
    """A DataFrame. A first column may name the rows of a square matrix, and SciPy's `pdist` gives a vector."""
    if isinstance(table, np.ndarray) and table.ndim == 1:
        from scipy.spatial.distance import squareform

        table = squareform(table)
    frame = read_csv(table, row_names=True) if isinstance(table, str | os.PathLike) else as_frame(table)
    named = frame.shape[1] == len(frame) + 1 and None not in _places(frame.columns[1:], frame.iloc[:, 0])
    return frame.set_index(frame.columns[0]) if named else frame


def _places(names: Iterable[Hashable], labels: Any) -> list[int | None]:
    return Variables(tuple(map(plain, names)), ()).places_in(pd.Index(labels))


def read_distances(distances: Any) -> tuple[tuple[Hashable, ...], Square]:
    """The names and the symmetric matrix. Either triangle may be blank, and NaN marks a pair that both lack."""
    frame = as_matrix_frame(distances)
    if not 0 < len(frame) == frame.shape[1] <= MAX_NODES:
        raise ValueError(
            f"The matrix has shape {frame.shape}. Give a row and a column for each of 1 to {MAX_NODES:,} nodes."
        )
    names = tuple(map(plain, frame.columns))
    places = _places(names, frame.index)
    if None not in places:
        frame = frame.iloc[np.array(places)]
    elif not frame.index.equals(pd.RangeIndex(len(frame))):
        lacking = [name for name, place in zip(names, places, strict=True) if place is None]
        raise ValueError(
            f"The matrix has no row for {listed(lacking)}. Give rows and columns the same names."
        )
    try:
        matrix = frame.astype("Float64").to_numpy(float, na_value=np.nan, copy=True)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The distances must be numbers ({error}).") from error
    matrix = np.where(np.isnan(matrix), matrix.T, matrix)
    tolerance = _ROUNDING * matrix[np.isfinite(matrix)].max(initial=0)
    for wrong, fault in [
        (matrix < -tolerance, "is negative"),
        (np.diag(np.diag(matrix) > tolerance), "is not zero"),
        (~np.isclose(matrix, matrix.T, rtol=0, atol=tolerance, equal_nan=True), "differs from the one back"),
    ]:
        if wrong.any():
            a, b = np.argwhere(wrong)[0]
            raise ValueError(
                f"The distance from {names[a]!r} to {names[b]!r}, {matrix[a, b]:g}, {fault}. Pass a symmetric "
                "matrix of distances, not of similarities."
            )
    np.fill_diagonal(matrix, 0)
    return names, np.maximum(matrix + matrix.T, 0) / 2


def _with_components(matrix: Square, observations: float | None) -> Distances:
    """An infinite distance separates two components. Within a component it is replaced by the shortest path."""
    from scipy.sparse.csgraph import connected_components, csgraph_from_dense, shortest_path

    finite = np.isfinite(matrix)
    if finite.all():
        return Distances(matrix, observations, np.zeros(len(matrix), int))
    around = shortest_path(csgraph_from_dense(matrix, null_value=np.inf))
    filled = np.where(finite, matrix, np.nan_to_num(around, posinf=0.0))
    return Distances(filled, observations, connected_components(finite, directed=False)[1])
