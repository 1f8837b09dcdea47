"""A table arranged for fitting: everything that stays the same while the terms and lam change."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
from jaxtyping import Float, Int

from jaxhllm.data.distinct import distinct_rows
from jaxhllm.data.table import Dataset
from jaxhllm.data.variables import Variables, listed, sorted_labels
from jaxhllm.factors.basis import Basis
from jaxhllm.factors.layout import Layout
from jaxhllm.factors.terms import Term, inclusions
from jaxhllm.hierarchical.options import Options
from jaxhllm.losses.fields import FieldLoss
from jaxhllm.losses.interface import Room
from jaxhllm.losses.kernels import MAX_STATES
from jaxhllm.losses.rows import Rows
from jaxhllm.losses.states import StateLoss

# What a level with no rows counts for, in units of the smallest count or of one row, whichever is less.
PSEUDO_COUNT = 0.5
# Up to this many states, loss="auto" is the exact loss.
QUICK_STATES = 2**18
# The side of the matrix of pairs is limited so that one copy of it takes at most 1 GB.
MAX_PAIR_CELLS = 2**27
# The pseudo-likelihood goes through all states if there are at most this many for each conditional.
_STATES_PER_CONDITIONAL = 8


@dataclass(frozen=True, eq=False)
class Design:
    """Distinct rows, with the columns that vary in a canonical order.

    Columns are sorted by what they hold, so the arithmetic is the same however the table was arranged.
    Terms inside the learner count positions in this order.
    """

    variables: Variables
    options: Options
    columns: Int[np.ndarray, " varying"]
    """The table's position of each varying column."""
    basis: Basis
    rows: Rows
    row_places: Int[np.ndarray, " table_rows"]
    """Which distinct row each of the table's rows is."""
    level_counts: Float[np.ndarray, "varying levels"]
    """With the pseudo-count where a level has no rows."""
    pseudo_count: float

    @classmethod
    def of(cls, dataset: Dataset, options: Options) -> Self:
        variables, counts = dataset.variables, dataset.counts
        sizes = variables.sizes
        level_counts = np.array([np.bincount(codes, counts, max(sizes)) for codes in dataset.codes.T])
        varying = [column for column, size in enumerate(sizes) if size > 1]
        varying.sort(
            key=lambda column: (-sizes[column], *level_counts[column], repr(variables.names[column]))
        )
        columns = np.array(varying, np.int64)
        basis = Basis(
            tuple(sizes[column] for column in varying), _label_channels(variables, varying, options)
        )
        _check_size(basis, options)

        level_counts = level_counts[columns]
        unseen = (level_counts == 0) & (np.arange(max(sizes)) < np.array(basis.sizes)[:, None])
        pseudo_count = PSEUDO_COUNT * min(1.0, counts[counts > 0].min())
        rows, places = merged_rows(dataset, columns, np.array(pseudo_count) if unseen.any() else None)
        return cls(
            variables,
            options,
            columns,
            basis,
            rows,
            places,
            level_counts + pseudo_count * unseen,
            pseudo_count,
        )

    @cached_property
    def loss_name(self) -> Literal["exact", "pseudo"]:
        if self.options.loss != "auto":
            return self.options.loss
        return "exact" if self.grid_work <= QUICK_STATES else "pseudo"

    @property
    def grid_work(self) -> int:
        """The size of the arrays that a loss over all states goes through."""
        return self.basis.states * self.basis.channels

    @cached_property
    def max_order(self) -> int:
        return min(self.options.max_order or len(self.columns), len(self.columns))

    @cached_property
    def frequencies(self) -> Float[np.ndarray, "varying levels"]:
        return self.level_counts / self.level_counts.sum(axis=1, keepdims=True)

    @cached_property
    def uses_states(self) -> bool:
        """Whether the loss is computed from the energies of all states."""
        conditionals = sum(self.basis.sizes) * max(len(self.rows.counts), 256)
        affordable = self.grid_work <= min(max(_STATES_PER_CONDITIONAL * conditionals, 1), MAX_STATES)
        return self.loss_name == "exact" or affordable

    def loss(self, layout: Layout, room: Room) -> StateLoss | FieldLoss:
        if self.uses_states:
            return StateLoss.of(layout, room, pseudo=self.loss_name == "pseudo")
        return FieldLoss.of(layout, room)

    def layout(self, terms: Iterable[Term]) -> Layout:
        return Layout(self.basis, self.options.parameterization, list(terms))

    def order_weights(self, orders: Int[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        """What lam is multiplied by for a term of each order."""
        return float(self.options.order_factor) ** (orders - 2)

    def penalty(self, terms: Sequence[Term], norms: Float[np.ndarray, " terms"]) -> float:
        """The penalty at lam = 1, from the norms of these terms' weights."""
        squares = norms**2
        if self.options.penalty == "hierarchical":
            inner, outer = inclusions(terms)
            squares = np.bincount(inner, squares[outer], len(terms))
        weights = self.order_weights(np.array([len(term) for term in terms]))
        return float(weights @ (squares if self.options.penalty == "ridge" else np.sqrt(squares)))

    def in_table(self, term: Term) -> Term:
        """A term as positions in the user's table."""
        return tuple(sorted(self.columns[list(term)].tolist()))

    def find(self, names: Iterable[Hashable]) -> Term:
        """A term from its columns' names. Constant columns are left out of it."""
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise ValueError(f"The term {names!r} must be a tuple of column names, such as ('a', 'b').")
        positions = [self.variables.position(name) for name in names]
        return tuple(np.flatnonzero(np.isin(self.columns, positions)).tolist())


def merged_rows(
    dataset: Dataset, columns: np.ndarray, pseudo_count: np.ndarray | None
) -> tuple[Rows, np.ndarray]:
    """The distinct rows of some columns, and the place of each row among them."""
    sizes = [dataset.variables.sizes[column] for column in columns]
    codes, places = distinct_rows(dataset.codes.T[columns].T, sizes)
    return Rows(codes.T, np.bincount(places, dataset.counts), pseudo_count), places


def _label_channels(
    variables: Variables, columns: list[int], options: Options
) -> tuple[tuple[int, ...], ...] | None:
    """For Ising tables, a number for each label, the same in every column that has it."""
    if "ising" not in options.parameterization:
        return None
    uses: Counter[Hashable] = Counter(label for levels in variables.levels for label in levels)
    for column in sorted(columns):
        if len(columns) > 1 and all(uses[label] == 1 for label in variables.levels[column]):
            raise ValueError(
                f"Column {variables.names[column]!r} shares none of its labels ({listed(variables.levels[column])}) "
                f"with another column, so parameterization={options.parameterization!r} gives it no terms. "
                "Use parameterization='full', or recode the columns to common labels."
            )
    labels = sorted_labels({label for column in columns for label in variables.levels[column]})
    channel = {label: number for number, label in enumerate(labels)}
    return tuple(tuple(channel[label] for label in variables.levels[column]) for column in columns)


def _check_size(basis: Basis, options: Options) -> None:
    if options.loss == "exact" and basis.states * basis.channels > MAX_STATES:
        each = "" if basis.channels == 1 else f" for each of {basis.channels} labels"
        raise ValueError(
            f"loss='exact' would sum over {approximately(basis.states)} joint states of {len(basis.sizes)} "
            f"columns{each}, and the limit is {MAX_STATES:,}. Use loss='pseudo'."
        )
    if basis.features * basis.width > MAX_PAIR_CELLS:
        raise ValueError(
            f"The pairs of these {len(basis.sizes):,} columns, with {sum(basis.sizes):,} levels in all, have "
            f"{basis.features * basis.width:,} cells, and the limit is {MAX_PAIR_CELLS:,}. "
            "Use fewer columns, or merge rare levels."
        )


def approximately(count: float) -> str:
    """A count for a message. It may be too large for a float."""
    return f"{int(count):,}" if count < 1e15 else f"over 1e{len(str(int(min(count, 1e300)))) - 1}"
