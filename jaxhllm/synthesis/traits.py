"""What a fit notes about its table for the sake of synthetic rows, beside the model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Self

from jaxhllm.data.table import Dataset
from jaxhllm.factors.terms import Term
from jaxhllm.synthesis.functions import Function, find_functions
from jaxhllm.synthesis.gaps import GapRate, find_gap_rates
from jaxhllm.synthesis.raking import CrossTable, cell_count, find_cross_tables
from jaxhllm.synthesis.rules import Rule, find_rules


@dataclass(frozen=True)
class Traits:
    """Saved files have the names of these fields and of their records, so none can change."""

    rules: tuple[Rule, ...] = ()
    functions: tuple[Function, ...] = ()
    gap_rates: tuple[GapRate, ...] = ()
    cross_tables: tuple[CrossTable, ...] = ()

    @classmethod
    def of(cls, dataset: Dataset, terms: Iterable[Term], *, rakes: bool = False) -> Self:
        """A model with no terms between its columns gets no rules, since its rows are meant to have no links."""
        terms = [term for term in terms if max(term) < len(dataset.variables)]
        return cls(
            find_rules(dataset, terms),
            find_functions(dataset) if terms else (),
            find_gap_rates(dataset),
            find_cross_tables(dataset, terms) if rakes else (),
        )

    def fit(self, sizes: Sequence[int]) -> bool:
        """Whether they refer only to columns and cells that these variables have."""
        columns = [
            column for part in (*self.rules, *self.functions, *self.cross_tables) for column in part.columns
        ]
        columns += [leaf.column for leaf in self.gap_rates]
        columns += [column for leaf in self.gap_rates for column, _ in leaf.conditions]
        return (
            all(column in range(len(sizes)) for column in columns)
            and all(
                0 <= min(rule.cells) <= max(rule.cells) < prod(sizes[column] for column in rule.columns)
                for rule in self.rules
            )
            and all(len(table.counts) == cell_count(table.columns, sizes) for table in self.cross_tables)
            and all(
                list(map(len, function.values)) == [len(function.weights)] * len(function.columns)
                for function in self.functions
            )
        )
