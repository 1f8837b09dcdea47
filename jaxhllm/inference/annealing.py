"""Weighted Gibbs chains, by annealed importance sampling (Neal, 2001).

Chains begin as exact draws from a *base* distribution of independent variables, and move to the model's in small
steps. Their weights make up for what the steps leave undone, so separate modes get their true shares even where
no chain can cross between them.
"""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Real

from jaxhllm._util.arrays import ragged, starts
from jaxhllm.data.variables import MISSING
from jaxhllm.inference.blocks import Block, find_blocks
from jaxhllm.inference.elimination import log_sum, possible_draws
from jaxhllm.inference.gibbs import Chains, schedule, sweep
from jaxhllm.inference.graph import FactorGraph

# There are as many chains as keep a sweep within this many table look-ups.
_LOOK_UPS = 2**22
# Drawing a variable takes as long as this many look-ups for each of its levels.
_DRAW_LOOK_UPS = 32
_FEWEST_CHAINS, _MOST_CHAINS = 128, 1024
# The share of the base distribution that is spread evenly, so that it misses no level.
_EVEN_SHARE = 0.05
# If a smaller share of the chains is effective, annealing is done again with four times the steps.
_ENOUGH_SHARE, _SLOWER = 0.25, 4
# In the pilot, a variable is stuck if its chains' means vary by this share of its variance within a chain.
_STUCK = 0.5


class ChainMoments:
    """The running mean and variance of some quantities within each chain, which is their last axis."""

    def __init__(self) -> None:
        self._count, self._sums, self._squares = 0, np.zeros(()), np.zeros(())

    def add(self, values: Real[np.ndarray, "... chains"]) -> None:
        self._count += 1
        self._sums, self._squares = self._sums + values, self._squares + values**2

    @property
    def means(self) -> Float[np.ndarray, "... chains"]:
        return self._sums / self._count

    @property
    def ratios(self) -> Float[np.ndarray, " ..."]:
        """The variance between the chains' means, over the variance within a chain."""
        # The floor keeps rounding in a constant from looking like chains that differ.
        within = (self._squares / self._count - self.means**2).mean(axis=-1) + 1e-6
        return self.means.var(axis=-1, ddof=1) / within


def effective_share(shares: Float[np.ndarray, "rows chains"]) -> Float[np.ndarray, " rows"]:
    """The number of equally weighted chains that these are worth, over their number."""
    return 1 / (shares.shape[1] * (shares**2).sum(axis=1))


class Sampler:
    """A model's Gibbs sweep, always over the same number of chains so that it compiles once."""

    def __init__(self, graph: FactorGraph, sweeps: int, rng: np.random.Generator) -> None:
        self.graph, self.sweeps, self.rng = graph, sweeps, rng
        self.schedule = jax.device_put(schedule(graph))
        self.values = jax.device_put(np.asarray(graph.values, np.float32))
        look_ups = sum(colours.starts.size * colours.levels for colours in self.schedule)
        affordable = _LOOK_UPS // (look_ups + _DRAW_LOOK_UPS * sum(graph.sizes))
        self.chains = 2 ** int(np.log2(np.clip(affordable, _FEWEST_CHAINS, _MOST_CHAINS)))

    def runs(self, codes: Int[np.ndarray, "rows variables"], fewest: int) -> Iterator[tuple[np.ndarray, Run]]:
        """Annealed chains for some rows at a time, at least `fewest` for each, with those rows' places."""
        step = min(self.chains // fewest, 1 << (len(codes) - 1).bit_length())
        for first in range(0, len(codes), step):
            rows = np.arange(first, min(first + step, len(codes)))
            yield rows, Run(self, codes[np.resize(rows, step)], len(rows))


class Run:
    """Chains for each of a few rows, which keep their observed cells. Rows after `count` are padding."""

    log_weights: Float[np.ndarray, "rows chains"]
    """The mean of their exponentials estimates the sum of `exp(energy)` over a row's completions."""

    def __init__(self, sampler: Sampler, codes: Int[np.ndarray, "padded variables"], count: int) -> None:
        self.sampler, self._codes, self._count = sampler, codes, count
        self._row_of_chain = np.repeat(np.arange(len(codes)), sampler.chains // len(codes))
        self._blocks: list[Block] = []
        self._free = jax.device_put((codes == MISSING)[self._row_of_chain].T)
        # A short pilot finds the levels' rough frequencies, which make a base far closer to the model.
        pilot = max(10, sampler.sweeps // 8)
        self._anneal(np.zeros((sum(sampler.graph.sizes), len(codes))), pilot)
        self._start = np.log(self._frequencies(pilot))
        self.restart()
        if effective_share(self.shares).min() < _ENOUGH_SHARE:
            self._anneal(self._start, _SLOWER * sampler.sweeps)

    def restart(self) -> None:
        """Anneal new chains, which owe nothing to the present ones."""
        self._anneal(self._start, self.sampler.sweeps)

    def resample(self, rows: Bool[np.ndarray, " rows"]) -> None:
        """Pick these rows' chains anew by their weights, which are then equal."""
        rng, shares, picked = self.sampler.rng, self.shares, np.arange(len(self._row_of_chain))
        each = shares.shape[1]
        for row in np.flatnonzero(rows):
            # Evenly spaced targets repeat no chain more often than its weight calls for.
            own = shares[row].cumsum().searchsorted((rng.permutation(each) + rng.random()) / each)
            picked[row * each :][:each] = row * each + own.clip(max=each - 1)
            self.log_weights[row] = log_sum(self.log_weights[row]) - np.log(each)
        self._first_energy = self._first_energy[picked]
        self._chains = jax.device_put(Chains(*(np.asarray(part)[..., picked] for part in self._chains)))

    def move_in_blocks(self, slow: Bool[np.ndarray, " variables"]) -> bool:
        """From now on, also move blocks of these variables. False if that is nothing new."""
        # The chains of several rows are too few for each, and the rows' blocks would differ.
        if self._blocks or len(self._codes) > 1:
            return False
        self._blocks = find_blocks(self.sampler.graph, np.asarray(self._chains.states), slow)
        return bool(self._blocks)

    @property
    def shares(self) -> Float[np.ndarray, "rows chains"]:
        """Each chain's share of its row's weight."""
        return np.exp(self.log_weights - log_sum(self.log_weights.T)[:, None])

    @property
    def states(self) -> Int[np.ndarray, "variables rows chains"]:
        return self._by_row(np.asarray(self._chains.states))

    @property
    def energy(self) -> Float[np.ndarray, "rows chains"]:
        return self._by_row(self._first_energy + np.asarray(self._chains.energy))

    def advance(self, power: float = 1.0) -> None:
        """One sweep, on the model's distribution raised to `power`."""
        sampler = self.sampler
        uniforms = sampler.rng.random(self._free.shape, np.float32)
        arguments = self._chains, self._free, self._base, np.float32(power), uniforms
        # The same setting on every call, whatever the caller's, keeps to one compilation.
        with jax.enable_x64(False):
            self._chains = sweep(sampler.schedule, sampler.values, *arguments)
        if self._blocks and power == 1:
            states = np.array(self._chains.states)
            self._first_energy += sum(block.move(states, sampler.rng) for block in self._blocks)
            self._chains = self._chains._replace(states=jax.device_put(states))

    def _anneal(self, base: Float[np.ndarray, "all_levels padded"], steps: int) -> None:
        """Restart the chains from `base`, and move them to the model. A log-weight is the mean of `energy - base`."""
        graph = self.sampler.graph
        by_variable = np.split(base, self._first_levels[1:, 0])
        states, log_normaliser = possible_draws(
            graph, self._codes, by_variable, self._row_of_chain, self.sampler.rng
        )
        base = base[:, self._row_of_chain]
        self._first_energy = graph.energy(states.T)
        first_difference = self._first_energy - np.take_along_axis(base, states + self._first_levels, 0).sum(
            axis=0
        )
        zeros = np.zeros(len(self._row_of_chain), np.float32)
        self._base, self._chains = jax.device_put((base.astype(np.float32), Chains(states, zeros, zeros)))
        differences = np.zeros(len(zeros))
        for step in range(1, steps + 1):
            differences += np.asarray(self._chains.energy) - np.asarray(self._chains.base_energy)
            self.advance(step / steps)
        self.log_weights = self._by_row(log_normaliser + first_difference + differences / steps)

    def _frequencies(self, sweeps: int) -> Float[np.ndarray, "all_levels padded"]:
        """Each level's smoothed frequency in each row's chains, over some more sweeps."""
        sizes, rows = np.array(self.sampler.graph.sizes), len(self._codes)
        counts, moments = np.zeros(sizes.sum() * rows), ChainMoments()
        for _ in range(sweeps):
            self.advance()
            cells = (np.asarray(self._chains.states) + self._first_levels) * rows + self._row_of_chain
            counts += np.bincount(cells.ravel(), minlength=len(counts))
            moments.add(np.asarray(self._chains.states).reshape(len(sizes), rows, -1))
        shares = counts.reshape(-1, rows) * rows / (sweeps * len(self._row_of_chain))
        # A stuck variable's frequency is the chance split of the chains between modes. Summed over many
        # such variables, that small error would send every chain to one mode.
        variable = ragged(sizes)[0]
        even = np.where(moments.ratios > _STUCK, 1, _EVEN_SHARE)[variable]
        return (1 - even) * shares + even / sizes[variable, None]

    @property
    def _first_levels(self) -> Int[np.ndarray, "variables 1"]:
        return starts(np.array(self.sampler.graph.sizes))[:, None]

    def _by_row(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(*values.shape[:-1], len(self._codes), -1)[..., : self._count, :]
