"""The keywords that several entries share, declared once for type checkers, editors and `help`.

An entry ends its signature with `**options: Unpack[FitKeywords]`, and is decorated with `lists_keywords`.
docs/reference/fitting.md says what each keyword means.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, get_args

from jaxhllm._util.floats import FloatName
from jaxhllm.data.declarations import KindKeywords
from jaxhllm.data.table import MissingPolicy
from jaxhllm.factors.layout import Parameterization
from jaxhllm.hierarchical.options import Options, SearchName
from jaxhllm.losses.base import Loss
from jaxhllm.losses.catalog import LossName
from jaxhllm.penalties.terms import Penalty, PenaltyName
from jaxhllm.solvers.catalog import SolverName
from jaxhllm.solvers.interface import Solver


class ModelKeywords(KindKeywords, total=False):
    """Those that apply whether the terms are given or searched for."""

    loss: LossName | Loss
    parameterization: Parameterization | Literal["auto"]
    degree: int | Mapping[Hashable, int] | None
    impossible: Sequence[Mapping[Hashable, Hashable]]
    missing: MissingPolicy
    seed: int
    solver: SolverName | Solver
    tolerance: float | None
    max_steps: int
    dtype: FloatName
    devices: Sequence[Any] | None


class FitKeywords(ModelKeywords, total=False):
    """With those of the penalty and the search."""

    penalty: PenaltyName | Penalty
    max_order: int | None
    order_factor: float
    ridge: float
    tally: Hashable
    forced: Sequence[Sequence[Hashable]]
    forbidden: Sequence[Sequence[Hashable]]
    search: SearchName
    effort: float


def lists_keywords[Entry: Callable](entry: Entry) -> Entry:
    """Make `help` and notebooks show each keyword of `**options`, with its default."""
    signature = inspect.signature(entry)
    *named, options = signature.parameters.values()
    (keywords,) = get_args(options.annotation)
    shared = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=getattr(Options, name), annotation=hint
        )
        for name, hint in keywords.__annotations__.items()
    ]
    entry.__signature__ = signature.replace(parameters=[*named, *shared])  # pyright: ignore
    return entry
