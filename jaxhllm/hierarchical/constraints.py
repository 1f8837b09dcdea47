"""Users' terms and cells, by name, as positions in a table."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxhllm.data.table import Dataset
from jaxhllm.data.variables import Variables
from jaxhllm.factors.tensors import ImpossibleCells

# From a variable's position to a level's code.
Cell = dict[int, int]


def find_columns(variables: Variables, term: Any) -> list[int]:
    if isinstance(term, str) or not isinstance(term, Iterable):
        raise ValueError(
            f"The term {term!r} must be a tuple of column names. Pass a list such as [('a', 'b')]."
        )
    positions = [variables.position(name) for name in term]
    if len(set(positions)) < len(positions):
        raise ValueError(f"The term {term!r} names a column twice. Name each once.")
    return positions


def find_cells(variables: Variables, cells: Iterable[Any]) -> list[Cell]:
    cells = [cells] if isinstance(cells, Mapping) else list(cells)
    if not all(isinstance(cell, Mapping) and cell for cell in cells):
        raise ValueError(f"impossible={cells!r} must be a list of cells, such as [{{'a': 0, 'b': 1}}].")
    return [
        {
            variables.position(name): variables.code(variables.position(name), label)
            for name, label in cell.items()
        }
        for cell in cells
    ]


def check_possible(dataset: Dataset, cells: Iterable[Cell]) -> None:
    for cell in cells:
        count = dataset.counts[(dataset.codes[:, list(cell)] == list(cell.values())).all(axis=1)].sum()
        if count > 0:
            names, levels = dataset.variables.names, dataset.variables.levels
            named = {names[variable]: levels[variable][level] for variable, level in cell.items()}
            raise ValueError(
                f"The cell {named} is declared impossible, but {count:g} observation(s) lie in it. "
                "Drop those rows, or allow the cell."
            )


def as_factors(cells: Iterable[Cell], columns: Sequence[int]) -> tuple[ImpossibleCells, ...]:
    """The cells, with variables numbered by their place in `columns`. Other variables must be constant."""
    position, by_order = {column: index for index, column in enumerate(columns)}, defaultdict(set)
    for cell in cells:
        kept = sorted((position[variable], level) for variable, level in cell.items() if variable in position)
        by_order[len(kept)].add(tuple(kept))
    batches = (np.array(sorted(by_order[order]), np.int32) for order in sorted(by_order) if order)
    return tuple(ImpossibleCells(batch[:, :, 0], batch[:, :, 1]) for batch in batches)
