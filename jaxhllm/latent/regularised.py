"""Chow-Liu grouping that adds only the hidden nodes that BIC pays for (Choi et al., 2011, section 7.4)."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxhllm.latent.continuous import GaussianRows
from jaxhllm.latent.discrete import DiscreteRows
from jaxhllm.latent.em import Settings
from jaxhllm.latent.grouping import Method, learn
from jaxhllm.latent.skeleton import Skeleton

Rows = DiscreteRows | GaussianRows

# Rows that stand for several observations are split into about this many in all, each with its own draws.
_DRAWS = 20_000
_LOCAL_TOLERANCE, _LOCAL_STEPS = 1e-5, 100


class _Proposal(NamedTuple):
    gain: float
    nodes: list[int]
    fit: Any


def regularised(
    rows: Rows,
    skeleton: Skeleton,
    method: Method,
    settings: Settings,
    *,
    shortest: float | None,
    max_hidden: float,
) -> Skeleton:
    """In a tree of the columns, replace the star whose latent subtree gains most, until none gains.

    New hidden nodes are drawn for every row, and are from then on treated as observed.
    """
    local = replace(settings, restarts=1, tolerance=_LOCAL_TOLERANCE, max_steps=_LOCAL_STEPS)
    rng, completed = np.random.default_rng(settings.seed), _split(rows)

    def propose(centre: int) -> _Proposal:
        nodes = [centre, *sorted(skeleton.near[centre])]
        if len(nodes) < 3:
            return _Proposal(0.0, nodes, None)
        own = completed.select(nodes)
        within = replace(own.distances(), parts=np.zeros(len(nodes), int))
        star = Skeleton(len(nodes), ((0, node, within.matrix[0, node]) for node in range(1, len(nodes))))
        subtree = learn(within, "nj" if method.endswith("nj") else "rg", shortest=shortest)
        before, after = (own.fit(tree.topology(), local) for tree in (star, subtree))
        return _Proposal(before.score.bic - after.score.bic, nodes, after)

    proposals = {centre: propose(centre) for centre in range(skeleton.observed)}
    while proposals:
        centre = max(proposals, key=lambda centre: round(proposals[centre].gain, 6))
        gain, nodes, fit = proposals.pop(centre)
        if gain <= 1e-6:
            break
        if skeleton.unused - skeleton.observed + len(fit.topology.hidden) > max_hidden:
            continue
        completed = completed.completed(nodes, fit, rng)
        edges = zip(*fit.topology.pairs.T.tolist(), fit.topology.lengths.tolist(), strict=True)
        skeleton.replace(nodes, list(edges))
        proposals |= {node: propose(node) for node in nodes if node in proposals}
    skeleton.contract(dict.fromkeys(skeleton.near, -1.0))
    return skeleton


def _split(rows: Rows) -> Any:
    pieces = np.ceil(rows.counts * min(1, _DRAWS / rows.counts.sum())).astype(int)
    return replace(
        rows, values=rows.values.repeat(pieces, axis=0), counts=(rows.counts / pieces).repeat(pieces)
    )
