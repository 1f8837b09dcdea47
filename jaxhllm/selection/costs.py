"""A rough cost of one solver step, by which the choice of lam keeps within a time that people will wait.

Costs are counted, in nanoseconds of a typical processor, and never timed: the result must not depend on the
machine.
"""

from jaxhllm.factors.terms import in_order
from jaxhllm.hierarchical.controller import Controller

# For a weight; for a feature of a row, and its product with each other feature; and for a row of each feature
# of a higher-order monomial.
_WEIGHT, _FEATURE, _PAIR, _MONOMIAL = 500, 3, 0.01, 0.2
# Higher-order terms may cost this much a step for each unit of effort, or this many times what the pairs cost.
_AFFORDABLE, _AFFORDABLE_RATIO = 9e6, 3


def too_dear(lanes: Controller) -> bool:
    return _higher_order_cost(lanes) > _budget(lanes)


def _higher_order_cost(lanes: Controller) -> float:
    design, layout = lanes.design, lanes.design.layout(in_order(lanes.active))
    higher = layout.orders > 2
    products = (
        0 if design.uses_states else (higher * layout.orders)[layout.monomials.term].sum() * design.copies
    )
    return _WEIGHT * layout.block_sizes[higher].sum() + _MONOMIAL * products * _rows(lanes)


def _budget(lanes: Controller) -> float:
    design, basis = lanes.design, lanes.design.basis
    each = basis.features * (_FEATURE + _PAIR * basis.width * design.copies)
    pairs = _FEATURE * design.grid_work if design.uses_states else each * _rows(lanes)
    return max(design.options.effort * _AFFORDABLE, _AFFORDABLE_RATIO * pairs)


def _rows(lanes: Controller) -> int:
    return len(lanes.scans[0].problem.rows.counts)
