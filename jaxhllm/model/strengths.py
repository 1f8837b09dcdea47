"""How strong each term is, with its cells weighed by how often they occur. docs/method.md has the definition."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod

import jax
import numpy as np
from jaxtyping import Float

from jaxhllm._util.arrays import chunks
from jaxhllm.data.variables import MISSING, Variables
from jaxhllm.factors.components import Component, Shares, components
from jaxhllm.factors.tensors import Factors, expand
from jaxhllm.factors.terms import Term, in_order
from jaxhllm.inference.exact import log_beliefs
from jaxhllm.inference.graph import FactorGraph, as_bits
from jaxhllm.inference.hidden import engine_for
from jaxhllm.inference.planning import plan
from jaxhllm.model.nodes import columns_of
from jaxhllm.model.structure import training_frequencies

# Margins are matched to this share of the observations, which is finer than strengths are printed.
_TOLERANCE = 1e-7
# Only a table with nearly empty cells needs more rounds, and by now its strength hardly moves.
_MOST_ROUNDS = 100
# Log-potentials are clipped here, so that their exponentials stay finite.
_LARGEST_LOG = 300.0
# A term in a basis has its levels merged above the first number of cells. Where more than the second are left,
# or where it is this weak, its strength is its root mean square.
_FEW_CELLS, _MOST_CELLS, _WEAK = 2**12, 2**14, 0.02
# Shares are only weights, so a short run of the sampler is enough for a wide model that lacks them.
_DRAWS, _SWEEPS = 1024, 10
# Eliminating more cells than this takes longer than that run.
_EXACT_CELLS = 2**22


def strengths(nodes: Variables, factors: Sequence[Factors]) -> dict[Term, float]:
    """For each active term, the root of twice the information that its own component adds, in nats.

    For a weak term that is the component's root mean square over the cells as they occur. Unlike the root
    mean square it stays finite where a cell is empty, and is then small if that cell's levels are rare.
    """
    shares, found, by_shape = level_shares(nodes, factors), {}, defaultdict(list)
    for term, component in components(factors, nodes.sizes, shares).items():
        if len(term) > 1:
            own = [shares[variable] for variable in term]
            size = _root_mean_square(component, own) if component.matrices else np.inf
            if size < _WEAK or (merged := _merged(component, own, size)) is None:
                found[term] = size
            else:
                by_shape[tuple(map(len, merged[1]))].append((term, *merged))
    for shape, members in by_shape.items():
        for part in chunks(len(members), 32 * prod(shape)):
            terms, parts, margins = zip(*members[part], strict=True)
            # The terms go on the last axis, where NumPy adds up the short ones fastest.
            logs, independent = np.stack([one.table() for one in parts], axis=-1), np.ones(len(terms))
            for margin in zip(*margins, strict=True):
                independent = independent[..., None, :] * np.transpose(margin)
            found |= zip(terms, np.sqrt(2 * _information(logs, independent)).tolist(), strict=True)
    return {term: found[term] for term in in_order(found)}


def _root_mean_square(component: Component, shares: Shares) -> float:
    grams = [
        matrix.T * share @ matrix for matrix, share in zip(component.matrices or [], shares, strict=True)
    ]
    return float(np.sqrt(max(np.vdot(component.weights, expand(component.weights, grams)), 0)))


def _merged(component: Component, shares: Shares, size: float) -> tuple[Component, Shares] | None:
    """A term in a basis on fewer cells, with the same root mean square. None if too many cells are left.

    Neighbouring levels are averaged where the basis is narrow, since it is then a smooth function of them.
    """
    if component.matrices is None or prod(map(len, shares)) <= _FEW_CELLS:
        return component, shares
    lengths, fewest = list(map(len, shares)), [2 * width for width in component.weights.shape]
    while prod(lengths) > _FEW_CELLS and (excess := np.divide(lengths, fewest)).max() >= 1.5:
        lengths[int(excess.argmax())] = -(-lengths[int(excess.argmax())] // 2)
    if prod(lengths) > _MOST_CELLS:
        return None
    matrices, totals = [], []
    for matrix, share, length in zip(component.matrices, shares, lengths, strict=True):
        firsts = np.arange(length) * len(share) // length
        totals.append(np.add.reduceat(share, firsts))
        matrices.append(np.add.reduceat(matrix * share[:, None], firsts) / totals[-1].clip(1e-300)[:, None])
    scale = size / max(_root_mean_square(Component(component.weights, matrices), totals), 1e-300)
    return Component(scale * component.weights, matrices), totals


def _information(
    logs: Float[np.ndarray, "*levels terms"], independent: Float[np.ndarray, "*levels terms"]
) -> Float[np.ndarray, " terms"]:
    """The KL divergence from `independent` of the table with its margins and the interaction of `logs`."""
    axes = tuple(range(logs.ndim - 1))
    joint = independent * np.exp(np.clip(logs, -_LARGEST_LOG, _LARGEST_LOG))
    margins = [independent.sum(axis, keepdims=True) for axis in axes]
    # Iterative proportional fitting changes a table's margins and leaves its highest interaction alone.
    moving = np.arange(logs.shape[-1])
    for _ in range(_MOST_ROUNDS):
        tables, error = joint.take(moving, axis=-1), np.zeros(len(moving))
        for axis, margin in enumerate(margins):
            wanted, sums = margin.take(moving, axis=-1), tables.sum(axis, keepdims=True)
            error += np.abs(wanted - sums).sum(axes)
            tables *= wanted / np.where(sums > 0, sums, 1.0)
        joint[..., moving] = tables
        if not len(moving := moving[error > _TOLERANCE]):
            break
    ratios = np.divide(joint, independent, out=np.ones_like(joint), where=joint > 0)
    return np.maximum((joint * np.log(ratios) - joint + independent).sum(axes), 0.0)


def level_shares(nodes: Variables, factors: Sequence[Factors]) -> list[Float[np.ndarray, " levels"]]:
    """How often each level occurs: in the training rows where that is known, and otherwise under the model."""
    known = training_frequencies(nodes, factors)
    if all(name in known for name in nodes.names):
        return [known[name] for name in nodes.names]
    graph, blank = FactorGraph.of(jax.device_get(factors), nodes.sizes), np.full((1, len(nodes)), MISSING)
    if (whole := plan(graph, as_bits(range(len(nodes))), limit=_EXACT_CELLS)) is not None:
        weights = [np.exp(logs[:, 0] - logs.max()) for logs in log_beliefs(graph, whole, blank)]
    else:
        # A mixture of trees is wide as a whole, but its engine draws from one tree at a time.
        columns = len(columns_of(nodes))
        method = "auto" if columns < len(nodes) else "approximate"
        drawn = engine_for(graph, columns, method, 0, _SWEEPS).draws(blank, _DRAWS).values
        weights = [
            np.bincount(codes, minlength=size) for codes, size in zip(drawn.T, nodes.sizes, strict=True)
        ]
    return [known.get(name, part / part.sum()) for name, part in zip(nodes.names, weights, strict=True)]
