"""What a table's joint distribution needs beyond an ordinary fit. Nothing here is compiled."""

from collections import Counter
from collections.abc import Hashable

from jaxhllm.data.variables import Variables
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.options import Options
from jaxhllm.model.report import Selection

# A tally counts a label that at least so many columns have, and at least half of all.
_FEWEST_TALLIED = 8
# A default fit tries the stage from this many columns, if they have this many nats of information on each other.
_WIDE, _WIDE_INFORMATION = 50, 2.0


def shared_label(variables: Variables) -> Hashable:
    """The label for a tally, or None. Of labels that equally many columns have, it is the rarest.

    Only columns that vary count, and no numeric one.
    """
    varying = [name for name, size in zip(variables.names, variables.sizes, strict=True) if size > 1]
    columns, shares = Counter(), Counter()
    for name in set(varying) - set(variables.bins):
        for label, share in zip(
            variables.levels[variables.position(name)], variables.frequencies[name], strict=True
        ):
            columns[label] += label is not None
            shares[label] += share
    best = max(
        columns, key=lambda label: (columns[label], -round(shares[label], 9), repr(label)), default=None
    )
    return best if columns[best] >= max(_FEWEST_TALLIED, len(varying) / 2) else None


def obstacle(design: Design) -> str | None:
    """The option, if any, that the likelihood stage cannot honour."""
    options = design.options
    found = {
        "impossible cells": bool(design.constraints.cells),
        f"parameterization={design.encoding.parameterization!r}": design.encoding.parameterization
        != "standardized",
        "another penalty than the hierarchical one": options.penalty != Options.penalty,
        "a loss of your own": not isinstance(options.loss, str),
        "several processes": design.data.devices.spans_processes,
    }
    return next((name for name, present in found.items() if present), None)


def is_worth_trying(design: Design, selection: Selection) -> bool:
    """Whether a default fit tries the stage. The small errors of a pseudo-likelihood add up over many columns.

    The first score is that of independent columns, so what it lost is the sum of each column's information on the rest.
    """
    if design.options.loss != "auto" or design.loss.name != "pseudo" or obstacle(design):
        return False
    information = selection.scores[0] - min(selection.scores)
    return len(design.encoding.columns) >= _WIDE and information >= _WIDE_INFORMATION
