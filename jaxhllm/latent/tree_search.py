"""The search for a latent tree: its shape, and the number of states of its hidden nodes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from jaxhllm._util.checks import check_choice, check_count, check_number
from jaxhllm.graphs.spanning import best_edges
from jaxhllm.latent.continuous import GaussianRows
from jaxhllm.latent.discrete import DiscreteFit, DiscreteRows
from jaxhllm.latent.grouping import Method, learn, spanning
from jaxhllm.latent.information import Distances
from jaxhllm.latent.scoring import Select, choose_size, edge_evidence
from jaxhllm.latent.skeleton import Skeleton
from jaxhllm.model.topology import Topology
from jaxhllm.solvers.em import EMOptions
from jaxhllm.tuning.choose import Choice

TreeMethod = Literal["clnj", "clrg", "nj", "rg", "regclnj", "regclrg"]
type Fits = Choice[dict[int, DiscreteFit]]

# Unless the user asks for more, hidden nodes get at most this many states.
_MOST_STATES = 10
# A difference in log-evidence of this many nats is a Bayes factor of 20, which counts as strong evidence.
_STRONG_EVIDENCE = 3.0
# In a table with more cells, fits to a rough tolerance tell the candidates apart, and the best is refitted.
_MANY_CELLS, _ROUGH_TOLERANCE = 2**20, 1e-4
# A row with a large count is split into copies that draw their hidden nodes separately, up to this many in all.
_DRAWS = 20_000
# The fits of one neighbourhood only rank proposals, so they stop early.
_LOCAL_TOLERANCE, _LOCAL_STEPS = 1e-5, 100


class _Proposal(NamedTuple):
    """A latent subtree for a node and its neighbours, and by how much it lowers BIC."""

    gain: float
    nodes: list[int]
    fit: Any


@dataclass(frozen=True, kw_only=True)
class TreeSearch:
    """The options of `tree` that decide the shape, and the search that they describe."""

    method: TreeMethod
    shortest: float | None
    max_hidden: int | None
    options: EMOptions

    def __post_init__(self) -> None:
        check_choice("method", self.method, TreeMethod)
        if self.shortest is not None:
            check_number("shortest", self.shortest)
        if self.max_hidden is not None:
            check_count("max_hidden", self.max_hidden, 0)
            if not self.method.startswith("reg"):
                raise ValueError(
                    f"method={self.method!r} cannot keep to max_hidden. Use 'regclnj' or 'regclrg'."
                )

    def skeleton(self, rows: DiscreteRows | GaussianRows, distances: Distances) -> Skeleton:
        if self.method.startswith("reg"):
            return self._regularised(rows, spanning(distances))
        return learn(distances, cast(Method, self.method), shortest=self.shortest)

    def ranking_options(self, rows: DiscreteRows) -> EMOptions:
        """Those of fits that are only compared with each other."""
        if rows.values.size <= _MANY_CELLS:
            return self.options
        return replace(self.options, restarts=1, tolerance=max(self.options.tolerance, _ROUGH_TOLERANCE))

    def fit(
        self, rows: DiscreteRows, names: Sequence[Hashable], sizes: list[int] | None, select: Select
    ) -> tuple[Fits, dict[str, Any]]:
        """The tree for each number of states that was tried, and details for the report."""
        choice, details = self._fit_states(rows, names, sizes, select), {"method": self.method}
        chow_liu = rows.fit(_chow_liu(rows).topology(names), self.options)
        if chow_liu.score.loss(select) >= choice.state[choice.best].score.loss(select) - _STRONG_EVIDENCE:
            return choice, details

        # The distances are far from additive, as where columns differ in their levels. Grow the Chow-Liu tree.
        def grow(size: int) -> DiscreteFit:
            topology = self._regularised(rows.with_states(size), _chow_liu(rows)).topology(names)
            grown = rows.with_states(size).fit(topology, self.options)
            return min(chow_liu, grown, key=lambda fit: fit.score.loss(select))

        details["grown_from"] = "chow_liu"
        return choose_size(grow, sizes or sorted({2, choice.best}), select), details

    def _fit_states(
        self, rows: DiscreteRows, names: Sequence[Hashable], sizes: list[int] | None, select: Select
    ) -> Fits:
        """Fit each number of states on two shapes: that of the distances of its rank, and the best so far.

        Distances of full rank are exact for a true tree, but those of a lower rank have far less noise.
        """
        tried = sizes or range(2, int(np.clip(max(rows.seen_levels), 2, _MOST_STATES)) + 1)
        options = self.ranking_options(rows) if len(tried) > 1 else self.options
        topologies: dict[int, Topology] = {}
        full_rank, best_rank = rows.correlations.shape[2] + 1, 2

        def fit(size: int) -> DiscreteFit:
            nonlocal best_rank
            sized, fits = rows.with_states(size), {}
            for rank in sorted({best_rank, min(size, full_rank)}):
                if rank not in topologies:
                    topologies[rank] = self.skeleton(sized, rows.distances(rank)).topology(names)
                fits[rank] = sized.fit(topologies[rank], options)
            best_rank = min(fits, key=lambda rank: fits[rank].score.loss(select))
            return fits[best_rank]

        choice = choose_size(fit, tried, select, stop_early=not sizes)
        if options != self.options:
            refitted = rows.with_states(choice.best).fit(choice.state[choice.best].topology, self.options)
            return replace(choice, state=choice.state | {choice.best: refitted})
        return choice

    def _regularised(self, rows: DiscreteRows | GaussianRows, skeleton: Skeleton) -> Skeleton:
        """Add only the hidden nodes that improve BIC (Choi et al., 2011, section 7.4).

        In a tree of the columns, replace the star whose latent subtree gains most, until none gains. New hidden
        nodes are drawn for every row, and are from then on treated as observed.
        """
        options = replace(self.options, restarts=1, tolerance=_LOCAL_TOLERANCE, max_steps=_LOCAL_STEPS)
        rng = np.random.default_rng(options.seed)
        copies = np.ceil(rows.counts * min(1, _DRAWS / rows.counts.sum())).astype(int)
        counts = (rows.counts / copies).repeat(copies)
        completed: Any = replace(rows, values=rows.values.repeat(copies, axis=0), counts=counts)

        def propose(centre: int) -> _Proposal:
            nodes = [centre, *sorted(skeleton.neighbours[centre])]
            if len(nodes) < 3:
                return _Proposal(0.0, nodes, None)
            local = completed.select(nodes)
            distances = replace(local.distances(), components=np.zeros(len(nodes), int))
            star = Skeleton(
                len(nodes), ((0, node, distances.matrix[0, node]) for node in range(1, len(nodes)))
            )
            subtree = learn(distances, "nj" if self.method.endswith("nj") else "rg", shortest=self.shortest)
            before, after = (local.fit(tree.topology(), options) for tree in (star, subtree))
            return _Proposal(round(before.score.bic - after.score.bic, 6), nodes, after)

        proposals = {centre: propose(centre) for centre in range(skeleton.observed)}
        while proposals:
            gain, nodes, fit = proposals.pop(max(proposals, key=lambda centre: proposals[centre].gain))
            if gain <= 0:
                break
            hidden = skeleton.next_node - skeleton.observed + len(fit.topology.hidden)
            if self.max_hidden is None or hidden <= self.max_hidden:
                completed = completed.completed(nodes, fit, rng)
                edges = zip(*fit.topology.pairs.T.tolist(), fit.topology.lengths.tolist(), strict=True)
                skeleton.replace(nodes, list(edges))
                proposals |= {node: propose(node) for node in nodes if node in proposals}
        # No edge is shorter than -1, so this only drops the hidden nodes that have under three neighbours.
        skeleton.contract(dict.fromkeys(skeleton.neighbours, -1.0))
        return skeleton


def _chow_liu(rows: DiscreteRows) -> Skeleton:
    """The Chow-Liu tree, without the edges that could be chance.

    The chi-squared test that finds the components has no power on sparse tables, so the evidence can overrule it.
    """
    distances, threshold = rows.distances(2), _STRONG_EVIDENCE + 2 * np.log(len(rows.sizes))
    components = distances.components
    edges = (
        (a, b, distances.matrix.item(a, b))
        for a, b in best_edges(rows.tables).tolist()
        if components[a] == components[b] or edge_evidence(rows.tables.table(a, b)) > threshold
    )
    return Skeleton(len(rows.sizes), edges)
