"""The options that define a problem, and their checks."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, get_args

import numpy as np

from jaxhllm._util.checks import check_choice, check_count, check_number
from jaxhllm._util.floats import FloatName
from jaxhllm.data.declarations import Declarations, Names
from jaxhllm.data.survey import ColumnLike, read_survey
from jaxhllm.data.table import CountsLike, Dataset, MissingPolicy, TableLike, read_table
from jaxhllm.data.variables import Variables, plain
from jaxhllm.factors.layout import Parameterization
from jaxhllm.losses.base import Loss
from jaxhllm.losses.catalog import LOSSES, LossName
from jaxhllm.penalties.terms import PENALTIES, Penalty, PenaltyName
from jaxhllm.solvers.catalog import SolverName, check_solver
from jaxhllm.solvers.interface import Solver

SearchName = Literal["auto", "boundary", "extended", "global"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """What `fit`, `fit_path` and `Problem` take as keywords. See docs/reference/fitting.md."""

    loss: LossName | Loss = "auto"
    parameterization: Parameterization | Literal["auto"] = "auto"
    degree: int | Mapping[Hashable, int] | None = None
    penalty: PenaltyName | Penalty = "hierarchical"
    max_order: int | None = None
    order_factor: float = 2.0
    ridge: float = 0.0
    tally: Hashable = None
    forced: Sequence[Sequence[Hashable]] = ()
    forbidden: Sequence[Sequence[Hashable]] = ()
    impossible: Sequence[Mapping[Hashable, Hashable]] = ()
    missing: MissingPolicy = "use"
    ordinal: Names | Mapping[Hashable, Sequence[Hashable]] = ()
    nominal: Names = ()
    numeric: Names = ()
    ignore: Names = ()
    seed: int = 0
    search: SearchName = "auto"
    effort: float = 1.0
    solver: SolverName | Solver = "auto"
    tolerance: float | None = None
    max_steps: int = 10_000
    dtype: FloatName = "auto"
    devices: Sequence[Any] | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """From a caller's keywords. None stands for the default."""
        names = [field.name for field in fields(cls)]
        for name in keywords:
            if name not in names:
                raise ValueError(
                    f"{name}= is not an option here. Besides the named ones there are {', '.join(names)}."
                )
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def __post_init__(self) -> None:
        if not isinstance(self.loss, Loss):
            check_choice("loss", self.loss, ["auto", *LOSSES])
        check_choice("parameterization", self.parameterization, ["auto", *get_args(Parameterization)])
        if self.degree is not None:
            for degree in self.degree.values() if isinstance(self.degree, Mapping) else [self.degree]:
                check_count("degree", degree)
            if self.parameterization not in ("auto", "standardized"):
                raise ValueError(
                    f"parameterization={self.parameterization!r} takes no account of order, so degree= cannot apply. "
                    "Leave one of them out."
                )
        check_choice("missing", self.missing, MissingPolicy)
        check_count("seed", self.seed, least=0)
        check_choice("search", self.search, SearchName)
        check_choice("dtype", self.dtype, FloatName)
        check_solver(self.solver)
        check_number("effort", self.effort, positive=True)
        check_count("max_steps", self.max_steps)
        if self.tolerance is not None:
            check_number("tolerance", self.tolerance, positive=True)
        penalty = self.penalty_object()
        if self.max_order is not None:
            check_count("max_order", self.max_order)
        elif penalty.needs_max_order:
            raise ValueError(f"penalty={penalty.name!r} needs a cap on the order. Pass max_order=2 or 3.")

    def read(
        self, table: TableLike, counts: CountsLike, variables: Variables | None = None, **design: ColumnLike
    ) -> Dataset:
        """The table with its sampling design. A column of strata stays a variable if a forced term names it."""
        forced = [name for term in self.forced if isinstance(term, Iterable) for name in term]
        return read_survey(
            table,
            counts,
            variables,
            missing=self.missing,
            modelled=forced,
            declarations=Declarations.of(self),
            **design,
        )

    def read_rows(self, table: TableLike, counts: CountsLike) -> Dataset:
        """The table with its counts as they are, and no sampling design."""
        return read_table(table, counts, missing=self.missing, declarations=Declarations.of(self))

    def changed(self) -> dict[str, Any]:
        """The keywords that are not at their defaults, as plain values. Where a fit runs is left out."""
        values = {name: _plain(value) for name, value in vars(self).items() if name != "devices"}
        return {name: value for name, value in values.items() if value != _plain(getattr(Options, name))}

    def penalty_object(self) -> Penalty:
        """The penalty that was given, or the named one with `order_factor` and `ridge`."""
        order_factor = check_number("order_factor", self.order_factor, positive=True)
        ridge = check_number("ridge", self.ridge)
        if isinstance(self.penalty, Penalty):
            if ridge or order_factor != Options.order_factor:
                raise ValueError(
                    "order_factor= and ridge= apply to named penalties. Give them to your penalty instead."
                )
            self.penalty.check()
            return self.penalty
        check_choice("penalty", self.penalty, PENALTIES)
        kind = PENALTIES[self.penalty]
        if ridge and not kind.sparse:
            raise ValueError("ridge= adds a ridge to a sparse penalty. With penalty='ridge', leave it out.")
        return kind(order_factor=order_factor, ridge=ridge or kind.ridge)

    def check_with_features(self, *, feature_terms: bool) -> None:
        """Refuse what a conditional model cannot have."""
        if self.parameterization == "standardized" or self.degree is not None:
            raise ValueError(
                "With features, labels have no degree and no standardized basis. Leave that out."
            )
        if self.tally is not None:
            raise ValueError("With features there can be no tally. Leave that option out.")
        if self.impossible or (feature_terms and "ising" in self.parameterization):
            raise ValueError(
                "With features, no cells can be impossible, and feature_terms needs parameterization='full' "
                "or 'contrast'. Leave that option out."
            )


def _plain(value: Any) -> Any:
    """With lists, dicts and Python's own numbers in place of arrays, indexes and the like, so that it can be saved."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return (tuple if isinstance(value, tuple) and value else list)(map(_plain, value))
    return plain(value) if isinstance(value, np.generic) else value
