"""Estimates for a graph with terms in a basis, from short chains that start in a `Population`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from math import prod

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import starts
from jaxhllm.data.variables import MISSING
from jaxhllm.inference.annealing import effective_share
from jaxhllm.inference.approximate import Answer, Mixing, frequencies, standard_error
from jaxhllm.inference.blocks import Block, States, find_blocks, persistence
from jaxhllm.inference.elimination import log_sum, possible_draws
from jaxhllm.inference.exact import Codes
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.population import Margins, Population, hold, powers
from jaxhllm.inference.single_site import Conditional, PerLevel, SingleSiteChains, Update, masses_of

# The chains of one row, and the fewest for each of many. Up to `_SHARED` rows get the full number.
_CHAINS, _FEWEST_CHAINS, _SHARED = 1024, 6, 2
# The same for the long chains of annealed importance sampling.
_WEIGHTED_CHAINS, _FEWEST_WEIGHTED = 128, 16
# At most this many cells are redrawn together, so that a batch stays in the processor's cache.
_BATCH_CELLS, _MOST_BATCH_CHAINS = 2**16, 2**14
# One row's draws come from at most this many chains at a time.
_MOST_CHAINS_FOR_DRAWS = 4096
# A variable is slow if its `persistence` over a twentieth of the sweeps is above this.
_SLOW = 0.03
# New chains take about as long as this many twentieths.
_MOST_WANDERINGS = 5
# A level's share counts as at least this, so that the base distribution misses none.
_LEAST_SHARE = 1e-7
# In a start that is impossible, a cell keeps its level unless that costs this many nats.
_LOYALTY = 20.0

Watcher = Callable[[SingleSiteChains, Update, PerLevel], None]


class BasisEstimator:
    """An `Estimator`. A quarter of `sweeps` goes to the population, and as many to each chain.

    Args:
        graph: The model, without the evidence in `likelihoods`.
        margins: Those of the training rows, if they are known.
        likelihoods: For some variables, the probability of the evidence at each level.
    """

    def __init__(
        self,
        graph: FactorGraph,
        margins: Margins | None,
        likelihoods: Mapping[int, Float[np.ndarray, " levels"]],
        sweeps: int,
        rng: np.random.Generator,
    ) -> None:
        assert graph.basis_terms is not None
        single = replace(
            graph, values=graph.values.astype(np.float32), basis_terms=graph.basis_terms.astype(np.float32)
        )
        self._prior, self._graph = single, single.with_likelihoods(likelihoods)
        self._likelihoods, self._matched, self._rng = likelihoods, margins is not None, rng
        self._holds = margins is not None and margins.held and not likelihoods
        shares = margins.shares if margins else [np.full(size, 1 / size) for size in graph.sizes]
        self._base = [np.log(share + _LEAST_SHARE).astype(np.float32) for share in shares]
        self._sweeps, self._short = sweeps, max(sweeps // 4, 5)
        self._population = cache(self._anneal_population)
        self._begun: dict[bytes, Iterator[tuple[States, Mixing]]] = {}

    def log_weights(self, codes: Codes) -> Answer:
        return self._weighted(codes, entropy=False)

    def entropies(self, codes: Codes) -> Answer:
        return self._weighted(codes, entropy=True)

    def marginals(self, codes: Codes, keep: Sequence[int]) -> Answer:
        shape = [self._graph.sizes[variable] for variable in keep]
        (values, errors), checks = np.zeros((2, len(codes), prod(shape))), []
        for rows, each in self._batches(codes, _CHAINS):
            chains = self._start(codes[rows], np.full(len(rows), each))
            smooth = len(keep) == 1 and shape[0] > 1 and chains.free[keep[0]].all()
            values[rows], errors[rows], mixing = (
                self._mean_conditional(chains, keep[0], each) if smooth else self._visits(chains, keep, each)
            )
            checks.append(mixing)
        return Answer(values, errors, Mixing.worst(checks))

    def means(self, codes: Codes, values: Sequence[Float[np.ndarray, " levels"]]) -> Answer:
        means, checks = np.zeros(codes.shape), []
        for rows, each in self._batches(codes, _CHAINS):
            means[rows], mixing = self._means(
                self._start(codes[rows], np.full(len(rows), each)), values, each
            )
            checks.append(mixing)
        return Answer(means, None, Mixing.worst(checks))

    def draws(self, codes: Codes, repeats: Int[np.ndarray, " rows"]) -> Answer:
        filled, first, checks = np.repeat(codes, repeats, axis=0), starts(repeats), []
        members = int(np.clip(repeats.max(), _CHAINS // 2, _MOST_CHAINS_FOR_DRAWS))
        # A row with many draws has chains of its own, which can then learn their blocks from each other.
        alone = (repeats > _CHAINS // 2) | (codes == MISSING).all(axis=1) | (len(codes) == 1)
        for row in np.flatnonzero(alone):
            batches, done = self._independent_batches(codes[[row]], members), 0
            if len(codes) == 1:
                # A later call for the same row goes on with these chains.
                batches = self._begun.setdefault(codes.tobytes(), batches)
            while done < repeats[row]:
                states, mixing = next(batches)
                picked = self._rng.permutation(states.shape[1])[: repeats[row] - done]
                filled[first[row] + done + np.arange(len(picked))] = states.T[picked]
                done += len(picked)
                checks.append(mixing)
        others = np.flatnonzero(~alone)
        groups = np.cumsum((repeats * self._cost(codes))[others]) // _BATCH_CELLS
        for rows in np.split(others, 1 + np.flatnonzero(np.diff(groups))) if len(others) else ():
            chains = self._start(codes[rows], repeats[rows], members)
            checks.append(self._run(chains))
            copy = np.concatenate([self._rng.permutation(count) for count in repeats[rows]])
            filled[np.repeat(first[rows], repeats[rows]) + copy] = chains.states.T
        return Answer(filled, None, Mixing.worst(checks))

    def _independent_batches(self, row: Codes, members: int) -> Iterator[tuple[States, Mixing]]:
        """The chains go on for as long as they forget each batch in time. After that, each batch has new ones."""
        chains = self._start(row, np.array([members]), members)
        mixing, before = self._run(chains), chains.states.copy()
        self._wander(chains, [])
        blocks = find_blocks(self._graph, chains.states, persistence(before, chains.states) > _SLOW)
        if blocks:
            self._wander(chains, blocks)
        yield chains.states, mixing
        # Chains with held margins only swap their blocks, so the next batch would have the same ones.
        while self._forget(chains, [] if chains.adjustments else blocks):
            yield chains.states, mixing
        while True:
            self._population.cache_clear()
            chains = self._start(row, np.array([members]), members)
            mixing = mixing if chains.adjustments else self._run(chains)
            self._wander(chains, blocks)
            yield chains.states, mixing

    def _forget(self, chains: SingleSiteChains, blocks: list[Block]) -> bool:
        """Advance until no variable resembles what it was. False if new chains would be quicker."""
        before = chains.states.copy()
        for _ in range(_MOST_WANDERINGS):
            self._wander(chains, blocks)
            if persistence(before, chains.states).max() <= _SLOW:
                return True
        return False

    def _wander(self, chains: SingleSiteChains, blocks: list[Block]) -> None:
        for _ in range(max(self._sweeps // 20, 2)):
            if blocks:
                chains.move(blocks)
            self._advance(chains)

    def modes(self, codes: Codes) -> Answer:
        filled = codes.copy()
        for rows, each in self._batches(codes, _WEIGHTED_CHAINS):
            chains = self._start(codes[rows], np.full(len(rows), each))
            for power in [*np.geomspace(1, 10, self._short).tolist(), *np.geomspace(10, 1e6, 10).tolist()]:
                for update in chains.sweep():
                    chains.redraw(update, masses_of(power * update.energies))
            best = self._graph.energy(chains.states.T).reshape(-1, each).argmax(axis=1)
            filled[rows] = chains.states.T[each * np.arange(len(rows)) + best]
        return Answer(filled, None, Mixing())

    def _mean_conditional(
        self, chains: SingleSiteChains, variable: int, each: int
    ) -> tuple[np.ndarray, np.ndarray, Mixing]:
        """One variable's conditional distribution averaged over the sweeps, which is smoother than its visits."""
        sums = np.zeros((self._graph.sizes[variable], chains.states.shape[1]))

        def watch(_: SingleSiteChains, update: Update, masses: PerLevel) -> None:
            if update.variable == variable:
                sums[...] += masses / masses.sum(axis=0)

        mixing = self._run(chains, watch)
        shares = (sums / sums.sum(axis=0)).T.reshape(-1, each, len(sums))
        return shares.mean(axis=1), shares.std(axis=1, ddof=1) / np.sqrt(each), mixing

    def _visits(
        self, chains: SingleSiteChains, keep: Sequence[int], each: int
    ) -> tuple[np.ndarray, np.ndarray, Mixing]:
        shape, cells = [self._graph.sizes[variable] for variable in keep], []

        def watch(chains: SingleSiteChains, update: Update, _: PerLevel) -> None:
            if update.variable in keep or not cells:
                cells.append(np.ravel_multi_index(tuple(chains.states[list(keep)]), shape))

        mixing = self._run(chains, watch)
        cells.append(np.ravel_multi_index(tuple(chains.states[list(keep)]), shape))
        by_row = np.transpose(cells).reshape(-1, each, len(cells))
        found = np.array([frequencies(row, np.full(each, 1 / each), prod(shape)) for row in by_row])
        return found[:, 0], found[:, 1], mixing

    def _means(
        self, chains: SingleSiteChains, values: Sequence[np.ndarray], each: int
    ) -> tuple[Float[np.ndarray, "rows variables"], Mixing]:
        sums, counts = np.zeros(chains.states.shape), np.zeros((len(values), 1))

        def watch(_: SingleSiteChains, update: Update, masses: PerLevel) -> None:
            masses = masses.astype(float)
            sums[update.variable, update.chains] += values[update.variable] @ masses / masses.sum(axis=0)
            counts[update.variable] += 1

        mixing = self._run(chains, watch)
        means = np.where(counts > 0, sums / counts.clip(1), [[value[0]] for value in values])
        return means.reshape(len(values), -1, each).mean(axis=2).T, mixing

    def _run(self, chains: SingleSiteChains, watch: Watcher | None = None) -> Mixing:
        """Let the chains settle, and then watch them. They have mixed if together they no longer drift."""
        # Chains whose margins are held go on as the population did, and have nothing to settle into.
        settling = self._short * 2 // 5
        for _ in range(0 if chains.adjustments else settling):
            self._advance(chains)
        before = chains.states.copy()
        for _ in range(self._short - settling):
            self._advance(chains, watch)
        moves, free = chains.states - before, chains.free.sum(axis=1).clip(1)
        drift = (np.abs(moves.sum(axis=1)) - 4 * np.sqrt(np.sum(moves**2.0, axis=1))).clip(0) / free
        return Mixing(float(np.sqrt(1 + np.max(drift**2 / (before.var(axis=1) + 1e-6)))))

    def _advance(self, chains: SingleSiteChains, watch: Watcher | None = None) -> None:
        for update in chains.sweep():
            if chains.adjustments:
                added = chains.adjustments[update.variable]
                hold(
                    masses := masses_of(update.energies + added[:, None]), self._base[update.variable], added
                )
            else:
                masses = masses_of(update.energies)
            if watch:
                watch(chains, update, masses)
            chains.redraw(update, masses)

    def _weighted(self, codes: Codes, *, entropy: bool) -> Answer:
        (values, errors), checks = np.zeros((2, len(codes))), []
        for rows, each in self._batches(codes, _WEIGHTED_CHAINS, _FEWEST_WEIGHTED):
            logs, energies = (part.reshape(-1, each) for part in self._anneal(codes[rows], each))
            total = log_sum(logs.T)
            shares = np.exp(logs - total[:, None])
            values[rows], influences = total - np.log(each), shares - 1 / each
            if entropy:
                mean = np.sum(shares * energies, axis=1)
                values[rows] -= mean
                influences -= shares * (energies - mean[:, None])
            errors[rows] = standard_error(influences)
            checks.append(Mixing(effective_share=float(effective_share(shares).min())))
        return Answer(values, errors, Mixing.worst(checks))

    def _anneal(
        self, codes: Codes, each: int
    ) -> tuple[Float[np.ndarray, " chains"], Float[np.ndarray, " chains"]]:
        """Annealed importance sampling: each chain's log-weight and last energy.

        Where nothing is given, the main effects are adjusted on the way as the population's were.
        """
        steps, row = self._sweeps * (1 + (len(codes) == 1)), np.repeat(np.arange(len(codes)), each)
        base, first = np.concatenate(self._base), starts(np.array(self._graph.sizes))
        fields = np.outer(1 - powers(steps), base)
        if (codes == MISSING).all() and not self._likelihoods:
            fields += self._population(_CHAINS // 2).path(steps)
        states, logs = possible_draws(
            self._graph, codes, [part[:, None] for part in self._base], row, self._rng
        )
        chains = SingleSiteChains(self._conditionals, states, (codes == MISSING)[row].T, self._rng)
        energy, last_power, last_field = self._graph.energy(states.T).astype(float), 0.0, base
        for power, field in zip(powers(steps).tolist(), fields.astype(np.float32), strict=True):
            logs += (power - last_power) * energy + (field - last_field)[chains.states + first[:, None]].sum(
                axis=0, dtype=float
            )
            for update in chains.sweep():
                variable, free, energies = update
                old, places = chains.states[variable, free].copy(), np.arange(energies.shape[1])
                own = field[first[variable] :][: len(energies), None]
                chains.redraw(update, masses_of(power * energies + own))
                energy[free] += energies[chains.states[variable, free], places] - energies[old, places]
            last_power, last_field = power, field
        return logs, energy

    def _start(self, codes: Codes, copies: Int[np.ndarray, " rows"], members: int = 0) -> SingleSiteChains:
        members = members or int(np.clip(copies.max(), _CHAINS // 2, _CHAINS))
        states = self._population(members).near(codes, copies, self._likelihoods, self._rng)
        rows = np.repeat(codes, copies, axis=0)
        if len(self._graph.support.starts):
            states = self._made_possible(states, rows)
        chains = SingleSiteChains(self._conditionals, states, rows.T == MISSING, self._rng)
        if self._holds and chains.free.all() and len(rows) >= _CHAINS // 4:
            last = self._population(members).adjustments[-1].copy()
            chains.adjustments = np.split(last, np.cumsum(self._graph.sizes)[:-1])
        return chains

    def _made_possible(self, states: States, rows: Codes) -> States:
        base = [
            logs[:, None] + _LOYALTY * (np.arange(len(logs))[:, None] == codes)
            for logs, codes in zip(self._base, states, strict=True)
        ]
        return possible_draws(self._graph, rows, base, np.arange(len(rows)), self._rng)[0]

    def _batches(
        self, codes: Codes, chains: int, fewest: int = _FEWEST_CHAINS
    ) -> Iterator[tuple[Int[np.ndarray, " rows"], int]]:
        """Some rows at a time, and the number of chains for each row."""
        each = int(np.clip(_SHARED * chains // len(codes), fewest, chains))
        batches = np.cumsum(each * self._cost(codes)) // _BATCH_CELLS
        for rows in np.split(np.arange(len(codes)), 1 + np.flatnonzero(np.diff(batches))):
            yield rows, each

    def _cost(self, codes: Codes) -> Int[np.ndarray, " rows"]:
        return np.count_nonzero(codes == MISSING, axis=1).clip(_BATCH_CELLS // _MOST_BATCH_CHAINS)

    def _anneal_population(self, members: int) -> Population:
        conditionals = _conditionals_of(self._prior) if self._likelihoods else self._conditionals
        return Population.of(conditionals, self._base, members, self._short, self._rng, matched=self._matched)

    @cached_property
    def _conditionals(self) -> list[Conditional]:
        return _conditionals_of(self._graph)


def _conditionals_of(graph: FactorGraph) -> list[Conditional]:
    return [Conditional.of(graph, variable) for variable in range(len(graph.sizes))]
