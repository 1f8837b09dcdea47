"""The order factor of a fit that is given no lam.

The lam that is best for the pairs often lies below the noise in the gradients of the triples. Thousands of weights
would then enter that add nothing to the score. So once the higher terms are as large as is useful, their threshold
stays where it is, and the factor rises as lam falls.
"""

from math import ceil, sqrt

import numpy as np

from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.entering import steepest_triples
from jaxhllm.hierarchical.iterate import Iterate
from jaxhllm.hierarchical.limits import useful_size
from jaxhllm.hierarchical.scores import appearances

LEAST_FACTOR = 3.0
# A term's size is its number of weights. The kernel of fields spends as much on the term itself as on this many more.
_SIZE_OF_A_TERM = 7
# A triple always enters if its gradient is this many times the noise.
_CLEAR = 4.0
# The gradient of a large triple varies little under noise. So one that is this many times the noise may enter
# past the useful size, if it is no more than so many times that size.
_PROBABLE, _LARGEST = 1.2, 32


def noise_level(design: Design, observations: float, order: int) -> float:
    """The expected norm of a term's gradient among independent columns whose features have the full variance."""
    return appearances(design, [tuple(range(order))])[0] / sqrt(observations)


def order_factor(last: Iterate, lam: float, observations: float) -> float:
    """The factor for the fit at `lam`, judged from the gradients at the fit before it."""
    design, noise = last.design, noise_level(last.design, observations, 3)
    highest = min(_CLEAR * noise, last.lam * design.penalty.order_factor)
    if LEAST_FACTOR * lam >= highest or design.max_order < 3:
        return LEAST_FACTOR
    threshold = min(_steepest_that_does_not_fit(last, LEAST_FACTOR * lam, noise), highest)
    return max(LEAST_FACTOR, float(np.ceil(10 * threshold / lam) / 10))


def _steepest_that_does_not_fit(last: Iterate, least: float, noise: float) -> float:
    """Triples fill the useful size in the order of their gradients' norms. This is the first norm left out, or zero."""
    design, limit = last.design, useful_size(last.design)
    extra = 1 if design.uses_states else _SIZE_OF_A_TERM
    active = [term for term in last.active - design.constraints.forced if len(term) > 2]
    free = limit - np.sum(design.encoding.degrees_of_freedom(active) + extra)
    triples, norms = steepest_triples(last, least, ceil(limit / extra))
    sizes = design.encoding.degrees_of_freedom(triples) + extra
    ends = np.cumsum(sizes)
    may_overhang = (ends - sizes < free) & (norms > _PROBABLE * noise) & (sizes < _LARGEST * limit)
    return norms[(ends > free) & ~may_overhang].max(initial=0)
