"""Choose among drawn rows, so that their one-way and two-way tables agree with the training rows'.

A pseudo-likelihood does not tie a model's margins to the data, and a basis of a few curves smooths its pairs. Raking
gives the drawn rows chances that bring each cell within a standard error of its training count, and no nearer.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.data.table import Dataset
from jaxhllm.factors.terms import Term
from jaxhllm.inference.exact import Codes

# The pairs with the strongest links are kept, up to this many, and this many cells in all.
_MOST_PAIRS, _MOST_CELLS = 300, 2**16
# Rows are raked if there are this many, and if a table's chi-square is this many standard deviations too large.
_FEWEST_ROWS, _LEAST_MISFIT = 500, 4.0
# The chances are worked out on at most this many rows, in this many rounds.
_MOST_ROWS, _ROUNDS = 40_000, 10
# One cell of a pair changes a row's log-odds by at most this.
_LARGEST_CHANGE = 2.0
# A chance moves less than its odds do, so each step is this much longer than plain proportional fitting's.
_STEP = 1.5


@dataclass(frozen=True)
class CrossTable:
    columns: Term
    counts: tuple[float, ...]
    """Flattened. Each column has a gap as its first level."""


def find_cross_tables(dataset: Dataset, terms: Iterable[Term]) -> tuple[CrossTable, ...]:
    """Those of all columns, and of the strongest pairs among the terms."""
    sizes, codes = dataset.variables.sizes, np.asfortranarray(dataset.codes)

    def counts(term: Term) -> Float[np.ndarray, " cells"]:
        return np.bincount(_cells(codes, term, sizes), dataset.counts, cell_count(term, sizes))

    def weakness(pair: Term) -> float:
        """Akaike's criterion against independence."""
        table = counts(pair).reshape(sizes[pair[0]] + 1, -1)
        expected, seen = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum(), table > 0
        return np.count_nonzero(seen) - table[seen] @ np.log(table[seen] / expected[seen])

    pairs = [term for term in terms if len(term) == 2 and cell_count(term, sizes) <= _MOST_CELLS // 8]
    pairs = sorted(pairs, key=weakness)[:_MOST_PAIRS]
    pairs = pairs[: np.cumsum([cell_count(pair, sizes) for pair in pairs]).searchsorted(_MOST_CELLS, "right")]
    kept = [*pairs, *((column,) for column in range(len(sizes)))]
    return tuple(CrossTable(term, tuple(counts(term).tolist())) for term in kept)


def cell_count(term: Term, sizes: Sequence[int]) -> int:
    return prod(sizes[column] + 1 for column in term)


def differ(codes: Codes, tables: Sequence[CrossTable], sizes: Sequence[int]) -> bool:
    """Whether these rows can be told from the training rows by one of the tables."""
    for table in tables if len(codes) >= _FEWEST_ROWS else ():
        real = np.array(table.counts)
        drawn = np.bincount(_cells(codes[:_MOST_ROWS], table.columns, sizes), minlength=len(real))
        both, share = real + drawn, drawn.sum() / (real.sum() + drawn.sum())
        used = both * min(share, 1 - share) >= 2
        squares = (drawn - share * both)[used] ** 2 / (both[used] * share * (1 - share))
        if squares.sum() - len(squares) > _LEAST_MISFIT * np.sqrt(2 * len(squares) + 8):
            return True
    return False


def better_half(
    codes: Codes, tables: Sequence[CrossTable], sizes: Sequence[int], rng: np.random.Generator
) -> Int[np.ndarray, " half"]:
    """Which half of the rows to keep. Each row has its own odds of being among them (Rosén's Pareto sampling)."""
    codes, logits, half = np.asfortranarray(codes), np.zeros(len(codes)), len(codes) // 2
    for table, changes in zip(tables, _changes(codes[:_MOST_ROWS], tables, sizes), strict=True):
        logits += changes[_cells(codes, table.columns, sizes)]
    return np.sort(np.argpartition(rng.logistic(size=len(logits)) - logits, half)[:half])


def _changes(
    codes: Codes, tables: Sequence[CrossTable], sizes: Sequence[int]
) -> list[Float[np.ndarray, " cells"]]:
    """What each cell adds to the log-odds of its rows, by iterative proportional fitting."""
    parts = [
        (_cells(codes, table.columns, sizes), np.array(table.counts), np.zeros(len(table.counts)))
        for table in tables
    ]
    # The margins have the last word, since half of the rows may be too few to mend all pairs.
    margins = [part for part, table in zip(parts, tables, strict=True) if len(table.columns) == 1]
    turns = [(part, len(table.columns) > 1) for part, table in zip(parts, tables, strict=True)] * _ROUNDS
    odds = np.ones(len(codes))
    for (cells, real, own), is_pair in turns + [(part, False) for part in margins] * _ROUNDS:
        scale = real.sum() / (len(codes) / 2)
        unchanged = (scale * np.bincount(cells, odds / (1 + odds), len(real))).clip(1e-9) * np.exp(
            -own / _STEP
        )
        # The standard error is that of the training rows or of the kept ones, whichever are fewer.
        slack = np.sqrt(real.clip(1) * max(scale, 1)) * is_pair
        wanted = np.clip(unchanged, real - slack, real + slack + 1e-9)
        largest = _LARGEST_CHANGE if is_pair else 4 * _LARGEST_CHANGE
        new = np.clip(_STEP * np.log(wanted / unchanged), -largest, largest)
        odds *= np.exp(new - own)[cells]
        own[:] = new
    return [own for _, _, own in parts]


def _cells(codes: Codes, term: Term, sizes: Sequence[int]) -> Int[np.ndarray, " rows"]:
    shape = [sizes[column] + 1 for column in term]
    return np.ravel_multi_index(tuple(codes[:, column] + 1 for column in term), shape)
