"""Estimates from annealed chains, with standard errors from the spread between independent chains."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import starts
from jaxhllm.inference.annealing import ChainMoments, Run, Sampler, effective_share
from jaxhllm.inference.elimination import log_sum
from jaxhllm.inference.exact import Codes
from jaxhllm.inference.graph import FactorGraph

# Chains count as mixed below the customary R-hat, and if their weights leave at least a tenth of them effective.
_LARGEST_R_HAT, _SMALLEST_EFFECTIVE_SHARE = 1.1, 0.1
# The fewest chains for a row: enough for a standard error, or for draws and modes only enough to compare them.
_FOR_ERRORS, _FOR_STATES = 32, 8
# Chains that need more sweeps than this to forget their state also move in blocks. Those are made of the variables
# that need more than the second number.
_SLOW_CHAIN, _SLOW_VARIABLE = 20, 3


@dataclass(frozen=True)
class Mixing:
    """The worst diagnostics of any row's chains. The defaults are the best possible."""

    r_hat: float = 1.0
    """The standard deviation of a column or the energy over all chains, relative to that within one."""
    effective_share: float = 1.0
    """The effective number of chains under their weights, as a share of all."""

    @property
    def mixed(self) -> bool:
        return self.r_hat <= _LARGEST_R_HAT and self.effective_share >= _SMALLEST_EFFECTIVE_SHARE

    @classmethod
    def worst(cls, checks: Iterable[Mixing]) -> Mixing:
        checks = [cls(), *checks]
        return cls(max(check.r_hat for check in checks), min(check.effective_share for check in checks))


@dataclass(frozen=True, eq=False)
class Answer:
    values: np.ndarray
    errors: np.ndarray | None = None
    """Standard errors, where the values are numbers."""
    mixing: Mixing | None = None
    """None if the answer is exact."""


Batches = Iterator[tuple[Int[np.ndarray, "variables rows chains"], Mixing]]


class Estimator(Protocol):
    """The queries of `Engine`, by sampling, for rows that are possible."""

    def log_weights(self, codes: Codes) -> Answer:
        """For each row, the log of the sum of `exp(energy)` over its completions."""
        ...

    def marginals(self, codes: Codes, keep: Sequence[int]) -> Answer:
        """For each row, the joint distribution of the variables in `keep`."""
        ...

    def entropies(self, codes: Codes) -> Answer:
        """For each row, the joint entropy of its missing cells."""
        ...

    def draws(self, codes: Codes, repeats: Int[np.ndarray, " rows"]) -> Answer:
        """Each row, `repeats` times over, with its missing cells drawn."""
        ...

    def modes(self, codes: Codes) -> Answer:
        """The best completion of each row that simulated annealing finds."""
        ...

    def means(self, codes: Codes, values: Sequence[Float[np.ndarray, " levels"]]) -> Answer:
        """For each missing cell, the mean of its variable's `values` given the row's observed cells."""
        ...


class TableEstimator(Sampler):
    """An `Estimator` for a graph of tables."""

    def __init__(self, graph: FactorGraph, sweeps: int, rng: np.random.Generator) -> None:
        super().__init__(graph, sweeps, rng)
        self._begun: dict[bytes, tuple[np.ndarray, Batches]] = {}

    def log_weights(self, codes: Codes) -> Answer:
        values, errors, checks = np.zeros(len(codes)), np.zeros(len(codes)), []
        for rows, run in self.runs(codes, _FOR_ERRORS):
            values[rows], shares = _normalised(run)
            errors[rows] = standard_error(shares - 1 / shares.shape[1])
            checks.append(Mixing(effective_share=float(effective_share(shares).min())))
        return Answer(values, errors, Mixing.worst(checks))

    def marginals(self, codes: Codes, keep: Sequence[int]) -> Answer:
        shape = [self.graph.sizes[variable] for variable in keep]
        (values, errors), checks = np.zeros((2, len(codes), prod(shape))), []
        for rows, run in self.runs(codes, _FOR_ERRORS):
            observed = _observe(run, keep)
            checks.append(observed.mixing)
            for row, cells, shares in zip(
                rows, observed.cells.transpose(1, 2, 0), observed.shares, strict=True
            ):
                values[row], errors[row] = frequencies(cells, shares, prod(shape))
        return Answer(values, errors, Mixing.worst(checks))

    def entropies(self, codes: Codes) -> Answer:
        values, errors, checks = np.zeros(len(codes)), np.zeros(len(codes)), []
        for rows, run in self.runs(codes, _FOR_ERRORS):
            (logs, shares), observed = _normalised(run), _observe(run)
            energy = (observed.shares * observed.energies).sum(axis=1)
            values[rows] = logs - energy
            errors[rows] = standard_error(
                shares - 1 / shares.shape[1] - observed.shares * (observed.energies - energy[:, None])
            )
            checks += [observed.mixing, Mixing(effective_share=float(effective_share(shares).min()))]
        return Answer(values, errors, Mixing.worst(checks))

    def draws(self, codes: Codes, repeats: Int[np.ndarray, " rows"]) -> Answer:
        filled, first, checks = np.repeat(codes, repeats, axis=0), starts(repeats), []
        for rows, batches in self._sources(codes):
            done = 0
            while done < repeats[rows].max():
                states, mixing = next(batches)
                for place, row in enumerate(rows):
                    drawn = states[:, place, : max(repeats[row] - done, 0)].T
                    filled[first[row] + done + np.arange(len(drawn))] = drawn
                done += states.shape[2]
                checks.append(mixing)
        return Answer(filled, None, Mixing.worst(checks))

    def _sources(self, codes: Codes) -> Iterator[tuple[np.ndarray, Batches]]:
        """The batches of some rows at a time. Those of a single row go on in later calls, which then anneal nothing."""
        fresh = ((rows, _independent_batches(run)) for rows, run in self.runs(codes, _FOR_STATES))
        if len(codes) > 1:
            return fresh
        if (key := codes.tobytes()) not in self._begun:
            self._begun[key] = next(fresh)
        return iter([self._begun[key]])

    def modes(self, codes: Codes) -> Answer:
        filled, checks = codes.copy(), []
        for rows, run in self.runs(codes, _FOR_STATES):
            checks.append(Mixing(effective_share=float(effective_share(run.shares).min())))
            for power in [*np.geomspace(1, 30, self.sweeps), *np.geomspace(30, 1e6, 10)]:
                run.advance(power)
            filled[rows] = run.states[:, np.arange(len(rows)), run.energy.argmax(axis=1)].T
        return Answer(filled, None, Mixing.worst(checks))

    def means(self, codes: Codes, values: Sequence[Float[np.ndarray, " levels"]]) -> Answer:
        means, checks = np.zeros(codes.shape), []
        for rows, run in self.runs(codes, _FOR_STATES):
            shares = run.shares
            checks.append(Mixing(effective_share=float(effective_share(shares).min())))
            for _ in range(self.sweeps):
                run.advance()
                drawn = [value[states] for value, states in zip(values, run.states, strict=True)]
                means[rows] += np.sum(shares * drawn, axis=2).T / self.sweeps
        return Answer(means, None, Mixing.worst(checks))


@dataclass(frozen=True, eq=False)
class _Observed:
    """What `_observe` recorded. `energies` has each chain's mean, and `shares` its share of the weight."""

    cells: Int[np.ndarray, "sweeps rows chains"]
    energies: Float[np.ndarray, "rows chains"]
    shares: Float[np.ndarray, "rows chains"]
    r_hats: Float[np.ndarray, " rows"]
    thinning: int
    """After this many sweeps a chain's state is about independent of the last. It is `sweeps` if none will do."""

    @property
    def mixing(self) -> Mixing:
        return Mixing(float(self.r_hats.max()), float(effective_share(self.shares).min()))


def _observe(run: Run, keep: Sequence[int] = ()) -> _Observed:
    """Continue the chains, and record the cell of `keep` that each is in, and whether they have mixed."""
    sweeps, origin = run.sampler.sweeps, run.energy.mean(axis=1, keepdims=True)
    cells, moments = np.zeros((sweeps, *run.energy.shape), np.int64), ChainMoments()
    for sweep in range(sweeps):
        run.advance()
        states = run.states
        for variable in keep:
            cells[sweep] = cells[sweep] * run.sampler.graph.sizes[variable] + states[variable]
        moments.add(np.concatenate([states, (run.energy - origin)[None]]))
    ratios = moments.ratios.max(axis=0)
    slow = moments.ratios[:-1, 0] * sweeps > _SLOW_VARIABLE
    if ratios.max() * sweeps > _SLOW_CHAIN and run.move_in_blocks(slow):
        for _ in range(sweeps // 8):
            run.advance()
        return _observe(run, keep)
    r_hats, shares = np.sqrt(1 + ratios), run.shares
    # Uneven weights only add noise where the chains have mixed anyway.
    shares[(r_hats <= _LARGEST_R_HAT) & (effective_share(shares) < 0.5)] = 1 / shares.shape[1]
    thinning = int(np.clip(np.ceil(ratios.max() * sweeps), 1, sweeps))
    return _Observed(cells, moments.means[-1] + origin, shares, r_hats, thinning)


def _independent_batches(run: Run) -> Batches:
    """States of equal weight, without end. Chains that cannot forget a batch are annealed anew for the next."""
    observed, sweeps = _observe(run), run.sampler.sweeps
    # Chains that have mixed are alike, and picking by weight would only repeat some of them.
    unmixed = observed.r_hats > _LARGEST_R_HAT
    while True:
        if unmixed.any():
            run.resample(unmixed)
            # Copies of one chain must part, or the draws would repeat each other.
            for _ in range(max(sweeps // 20, 2)):
                run.advance()
        yield run.states, observed.mixing
        while observed.thinning < sweeps:
            for _ in range(observed.thinning):
                run.advance()
            yield run.states, observed.mixing
        run.restart()


def frequencies(
    cells: Int[np.ndarray, "chains sweeps"], shares: Float[np.ndarray, " chains"], size: int
) -> tuple[Float[np.ndarray, " size"], Float[np.ndarray, " size"]]:
    """The weighted share of time in each cell, and its error, without a table for every chain."""
    chains, sweeps = cells.shape
    visits, counts = np.unique(np.arange(chains)[:, None] * size + cells, return_counts=True)
    chain, cell = np.divmod(visits, size)
    parts = shares[chain] * counts / sweeps
    means, squares, products = (
        np.bincount(cell, terms, size) for terms in (parts, parts**2, parts * shares[chain])
    )
    variances = np.maximum(0, squares - 2 * means * products + means**2 * (shares**2).sum())
    # A cell that was never visited is not known to be empty: it could have had a visit or two.
    return means, np.sqrt(variances * chains / (chains - 1) + (2 * (shares**2).sum() / sweeps) ** 2)


def _normalised(run: Run) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, "rows chains"]]:
    """The log of each row's mean weight, and each chain's share of the weight."""
    return log_sum(run.log_weights.T) - np.log(run.log_weights.shape[1]), run.shares


def standard_error(influences: Float[np.ndarray, "rows chains"]) -> Float[np.ndarray, " rows"]:
    """The standard error of an estimate, from each chain's influence on it."""
    chains = influences.shape[1]
    return np.sqrt((influences**2).sum(axis=1) * chains / (chains - 1))
