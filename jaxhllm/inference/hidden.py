"""Queries about the columns of a model whose later variables are hidden, and must be summed over."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm._util.arrays import chunks, ragged, starts
from jaxhllm.data.distinct import distinct_rows
from jaxhllm.data.variables import MISSING
from jaxhllm.inference import exact
from jaxhllm.inference.approximate import Answer, Mixing
from jaxhllm.inference.elimination import draw, log_sum
from jaxhllm.inference.engine import SWEEPS, Engine, Likelihoods, Method
from jaxhllm.inference.exact import Codes
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import Plan, plan
from jaxhllm.inference.population import Margins

# The completions that are tried to prove modes may have this many cells over all rows, which takes a few seconds.
_SEARCH_CELLS = 2**24
# An entropy is exact for up to this many states. For more, it is estimated from this many draws for each sweep.
_MOST_LISTED_STATES, _DRAWS_PER_SWEEP = 2**20, 50
# A gain of fewer nats is rounding error.
_NO_GAIN = 1e-9


def engine_for(
    graph: FactorGraph,
    columns: int,
    method: Method,
    seed: int | None,
    sweeps: int,
    margins: Margins | None = None,
    likelihoods: Likelihoods = None,
) -> Engine:
    """The engine for a model in which the variables after the first `columns` are hidden."""
    if columns == len(graph.sizes):
        return Engine(graph, method, seed, sweeps, margins, likelihoods)
    only_tables = not (len(graph.support.starts) or graph.basis_terms)
    graph = graph.with_likelihoods(likelihoods or {})
    if columns + 1 == len(graph.sizes) and method != "approximate" and only_tables:
        mixture = MixtureEngine(graph, columns, method, seed, sweeps)
        if mixture.is_narrower:
            return mixture
    return HiddenEngine(graph, columns, method, seed, sweeps)


class HiddenEngine(Engine):
    """Weights, marginals and draws cover all variables. Modes and entropies are those of the columns."""

    def __init__(
        self,
        graph: FactorGraph,
        columns: int,
        method: Method = "auto",
        seed: int | None = 0,
        sweeps: int = SWEEPS,
    ) -> None:
        super().__init__(graph, method, seed, sweeps)
        self.columns = columns
        self._sizes = np.array(graph.sizes)
        self._first = starts(self._sizes)

    def conditionals(self, codes: Codes, variables: Sequence[int]) -> Answer:
        """For each row, the distribution of each of these variables given its other cells, side by side."""
        codes, places = distinct_rows(codes, self.graph.sizes)
        if self._method == "approximate" or not self._is_narrow:
            parts = [
                self.marginals(np.where(np.arange(codes.shape[1]) == variable, MISSING, codes), [variable])
                for variable in variables
            ]
            values = np.hstack([part.values for part in parts])[places]
            if not (checks := [part.mixing for part in parts if part.mixing]):
                return Answer(values)
            errors = np.hstack([0 * part.values if part.errors is None else part.errors for part in parts])
            return Answer(values, errors[places], Mixing.worst(checks))
        shares = np.empty((len(codes), self._sizes[list(variables)].sum()))
        for rows in self._chunks(len(codes)):
            logs = self._log_beliefs(codes[rows])
            normalised = [logs[variable] - log_sum(logs[variable]) for variable in variables]
            shares[rows] = np.exp(np.concatenate(normalised)).T
        return Answer(shares[places])

    def pseudo_log_probs(self, codes: Codes) -> Float[np.ndarray, " rows"]:
        """For each row with all its columns, the sum of their log-probabilities given the other columns."""
        scores = np.zeros(len(codes))
        for rows in self._chunks(len(codes)):
            shares = self.conditionals(codes[rows], range(self.columns)).values
            with np.errstate(divide="ignore"):
                scores[rows] = np.log(self._at_codes(shares, codes[rows])).sum(axis=1)
        return scores

    def entropies(self, codes: Codes) -> Answer:
        """The entropy of one row's missing columns: by listing their states if they are few, and else from draws."""
        (row,) = codes
        free = np.flatnonzero(row[: self.columns] == MISSING).tolist()
        if not free:
            return Answer(np.zeros(1))
        if self._method != "approximate" and prod(self._sizes[free].tolist()) <= _MOST_LISTED_STATES:
            listed = self.marginals(codes, free)
            if listed.mixing is None:
                shares = listed.values[listed.values > 0]
                return Answer(-(shares @ np.log(shares))[None])
        self._refuse_if_exact("An exact entropy must list all states of the columns that are not given")
        drawn = self.draws(codes, _DRAWS_PER_SWEEP * self._sweeps)
        drawn.values[:, self.columns :] = row[self.columns :]
        parts = drawn, self.log_weights(codes), self.log_weights(drawn.values)
        surprises = parts[1].values - parts[2].values
        variance = surprises.var(ddof=1) / len(surprises) + np.square(
            0.0 if parts[1].errors is None else parts[1].errors[0]
        )
        mixing = Mixing.worst(part.mixing for part in parts if part.mixing)
        return Answer(surprises.mean()[None], np.sqrt(variance)[None], mixing)

    def modes(self, codes: Codes) -> Answer:
        """The most probable completion of each row's columns, with the hidden variables summed over.

        Elimination cannot mix sums and maxima cheaply. So a local search finds a good completion, and then all
        others are tried whose levels are each at least as probable as it. No completion is more probable than any
        one of its levels, so that proves the mode.
        """
        codes, places = distinct_rows(codes, self.graph.sizes)
        best, proved = codes.copy(), np.ones(len(codes), bool)
        incomplete = np.flatnonzero((codes[:, : self.columns] == MISSING).any(axis=1))
        for chunk in self._chunks(len(incomplete)):
            rows = incomplete[chunk]
            best[rows], proved[rows] = self._modes(codes[rows], _SEARCH_CELLS * len(rows) // len(incomplete))
        if proved.all():
            return Answer(best[places])
        self._refuse_if_exact("An exact mode must try too many states of the missing columns")
        return Answer(best[places], None, Mixing())

    def _modes(self, codes: Codes, budget: int) -> tuple[Codes, Bool[np.ndarray, " rows"]]:
        """The best completions found, and whether each was proved within the `budget` of cells."""
        gaps = codes[:, : self.columns] == MISSING
        shares = self.conditionals(codes, range(self.columns))
        by_level = self._padded(shares.values)
        # Start from the better of two guesses: each column's mode, and the joint mode with the hidden variables.
        guesses = np.stack([codes, codes])
        for guess, levels in zip(guesses, (by_level.argmax(axis=2), self._joint_modes(codes)), strict=True):
            guess[:, : self.columns][gaps] = levels[:, : self.columns][gaps]
        better = np.argmax([self.log_weights(guess).values for guess in guesses], axis=0)
        best = self._local_search(guesses[better, np.arange(len(codes))], gaps)
        if shares.mixing is not None:
            return best, np.zeros(len(codes), bool)

        # Count each row's completions from the candidate levels. The rows with the fewest use the budget first.
        reached = np.exp(self.log_weights(best).values - self.log_weights(codes).values - _NO_GAIN)
        candidates = (by_level >= reached[:, None, None]) & (by_level > 0)
        choices = np.where(gaps, np.maximum(candidates.sum(axis=2), 1), 1)
        states = np.exp(np.minimum(np.log(choices).sum(axis=1), np.log(budget + 2.0))).round().astype(int)
        cheapest = np.argsort(states, kind="stable")
        proved = states == 1
        proved[cheapest[np.cumsum(np.where(proved, 0, states)[cheapest]) * codes.shape[1] <= budget]] = True
        searched = np.flatnonzero(proved & (states > 1))
        group, rest = ragged(states[searched])
        row = searched[group]
        # A completion's number is read digit by digit, as a choice of candidate level for each column.
        tried, ranked = best[row], np.argsort(~candidates, axis=2, kind="stable")
        for column in np.flatnonzero((choices[searched] > 1).any(axis=0)):
            rest, choice = np.divmod(rest, choices[row, column])
            tried[:, column] = np.where(gaps[row, column], ranked[row, column, choice], tried[:, column])
        if len(tried):
            order = np.lexsort((-self.log_weights(tried).values.round(9), group))
            best[searched] = tried[order[starts(states[searched])]]
        return best, proved

    def _local_search(self, states: Codes, gaps: Bool[np.ndarray, "rows columns"]) -> Codes:
        """Make the best change of one cell in each row for as long as that raises its probability."""
        rows = np.arange(len(states))
        while len(rows) and self._is_narrow and self._method != "approximate":
            shares = self.conditionals(states[rows], range(self.columns)).values
            by_level = self._padded(shares)
            ratios = np.where(gaps[rows], self._at_codes(shares, states[rows]) / by_level.max(axis=2), 1.0)
            moves = np.flatnonzero(ratios.min(axis=1) < 1 - _NO_GAIN)
            rows, columns = rows[moves], ratios[moves].argmin(axis=1)
            states[rows, columns] = by_level[moves, columns].argmax(axis=1)
        return states

    def _joint_modes(self, codes: Codes) -> Codes:
        return super().modes(codes).values

    def _log_beliefs(self, codes: Codes) -> list[Float[np.ndarray, "levels rows"]]:
        assert self._plan is not None
        return exact.log_beliefs(self.graph, self._plan, codes)

    @cached_property
    def _plan(self) -> Plan | None:
        return plan(self.graph)

    @property
    def _is_narrow(self) -> bool:
        return self._plan is not None

    def _chunks(self, rows: int) -> Iterator[slice]:
        return chunks(rows, len(self._sizes) * int(self._sizes.max()) // 2)

    def _at_codes(
        self, shares: Float[np.ndarray, "rows all_levels"], codes: Codes
    ) -> Float[np.ndarray, "rows columns"]:
        """The probability of the level that each cell has."""
        return np.take_along_axis(shares, (self._first + codes)[:, : self.columns], axis=1)

    def _padded(
        self, shares: Float[np.ndarray, "rows all_levels"]
    ) -> Float[np.ndarray, "rows columns levels"]:
        sizes = self._sizes[: self.columns]
        padded = np.zeros((len(shares), self.columns, sizes.max()))
        padded[:, *ragged(sizes)] = shares
        return padded

    def _refuse_if_exact(self, reason: str) -> None:
        if self._method == "exact":
            raise ValueError(
                f"{reason}, since hidden variables link them. Use method='auto' for an estimate."
            )


class MixtureEngine(HiddenEngine):
    """Answers for each level, or component, of the one hidden variable, without the factors that are zero there.

    The trees of a mixture together can be far too densely linked for elimination, while each is narrow.
    """

    @property
    def is_narrower(self) -> bool:
        """Whether the components lack some factors, and each can be eliminated."""
        return any(len(part.graph.starts) < len(self.graph.starts) for part in self._components) and all(
            part._is_narrow for part in self._components
        )

    def log_weights(self, codes: Codes) -> Answer:
        return Answer(log_sum(self._level_weights(codes)))

    def log_partition(self, known: Answer | None) -> Answer:
        return super().log_partition(None)

    def marginals(self, codes: Codes, keep: Sequence[int]) -> Answer:
        weights = self._level_weights(codes)
        parts = zip(np.exp(weights - log_sum(weights)), self._components, self._at_levels(codes), strict=True)
        total = np.zeros(())
        for shares, part, fixed in parts:
            total = total + shares[:, None] * part.marginals(fixed, keep).values
        return Answer(total)

    def means(self, codes: Codes, values: Sequence[Float[np.ndarray, " levels"]]) -> Answer:
        shares = self.conditionals(codes, range(len(values))).values
        return Answer(np.add.reduceat(shares * np.concatenate(values), self._first, axis=1))

    def draws(self, codes: Codes, copies: int = 1) -> Answer:
        weights, filled = (
            np.repeat(self._level_weights(codes), copies, axis=1),
            np.repeat(codes, copies, axis=0),
        )
        filled[:, -1] = draw(weights, self.rng.random(len(filled)))
        for level in np.unique(filled[:, -1]):
            rows = filled[:, -1] == level
            filled[rows] = self._components[level].draws(filled[rows]).values
        return Answer(filled)

    def _joint_modes(self, codes: Codes) -> Codes:
        parts = zip(self._components, self._at_levels(codes), strict=True)
        modes = np.stack([part._joint_modes(fixed) for part, fixed in parts])
        energies = np.stack(
            [part.graph.energy(mode) for part, mode in zip(self._components, modes, strict=True)]
        )
        return modes[np.where(self._allowed(codes), energies, -np.inf).argmax(axis=0), np.arange(len(codes))]

    def _log_beliefs(self, codes: Codes) -> list[Float[np.ndarray, "levels rows"]]:
        totals, of_component = [np.full((size, len(codes)), -np.inf) for size in self.graph.sizes[:-1]], []
        parts = zip(self._components, self._at_levels(codes), self._allowed(codes), strict=True)
        for level, (part, fixed, allowed) in enumerate(parts):
            *logs, hidden = part._log_beliefs(fixed)
            of_component.append(hidden[level])
            for total, more in zip(totals, logs, strict=True):
                np.logaddexp(total, more, out=total, where=allowed)
        return [*totals, np.array(of_component)]

    @property
    def _is_narrow(self) -> bool:
        return True

    @cached_property
    def _components(self) -> list[HiddenEngine]:
        graph, parts = self.graph, []
        lengths = np.diff(graph.starts, append=len(graph.values))
        factor, cell = ragged(lengths)
        # Find the level of the hidden variable in each cell of each factor.
        strides = np.where(graph.variables == self.columns, graph.strides, 0).max(axis=1)
        # An axis may be padded, so its length is how far it is to the next longer stride.
        spans = np.where(graph.strides > strides[:, None], graph.strides, lengths[:, None]).min(axis=1)
        levels = cell % spans[factor] // np.maximum(strides, 1)[factor]
        for level in range(graph.sizes[-1]):
            matters = (graph.values != 0) & ((levels == level) | (strides == 0)[factor])
            seed = int(self.rng.integers(2**63))
            parts.append(HiddenEngine(graph.select(np.unique(factor[matters])), self.columns, "exact", seed))
        return parts

    def _at_levels(self, codes: Codes) -> Iterator[Codes]:
        """The rows with the hidden variable set to each level in turn."""
        for level in range(self.graph.sizes[-1]):
            fixed = codes.copy()
            fixed[:, -1] = level
            yield fixed

    def _allowed(self, codes: Codes) -> Bool[np.ndarray, "levels rows"]:
        levels: Int[np.ndarray, "levels 1"] = np.arange(self.graph.sizes[-1])[:, None]
        return (codes[:, -1] == MISSING) | (codes[:, -1] == levels)

    def _level_weights(self, codes: Codes) -> Float[np.ndarray, "levels rows"]:
        codes, places = distinct_rows(codes, self.graph.sizes)
        parts = zip(self._components, self._at_levels(codes), strict=True)
        weights = [exact.log_weights(part.graph, fixed)[0] for part, fixed in parts]
        return np.where(self._allowed(codes), weights, -np.inf)[:, places]
