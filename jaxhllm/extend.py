"""What a new loss, penalty or solver is built from. docs/architecture.md has an example of each."""

from jaxhllm.factors.term_arrays import TermArray
from jaxhllm.losses.base import Loss, NodewiseLoss
from jaxhllm.losses.conditionals import Conditionals
from jaxhllm.penalties.groups import Groups
from jaxhllm.penalties.terms import Hierarchical, Penalty
from jaxhllm.solvers.interface import Point, Solver, Trial, proximal_step
from jaxhllm.tuning.choose import Choice, choose, patience

__all__ = [
    "Choice",
    "Conditionals",
    "Groups",
    "Hierarchical",
    "Loss",
    "NodewiseLoss",
    "Penalty",
    "Point",
    "Solver",
    "TermArray",
    "Trial",
    "choose",
    "patience",
    "proximal_step",
]
