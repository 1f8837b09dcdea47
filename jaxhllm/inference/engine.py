"""Answer each row exactly where its evidence leaves the model narrow enough, and otherwise by sampling."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Literal

import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.checks import check_choice, check_count
from jaxhllm.data.distinct import distinct_rows
from jaxhllm.data.variables import MISSING
from jaxhllm.inference import exact
from jaxhllm.inference.approximate import Answer, Estimator, TableEstimator
from jaxhllm.inference.basis_estimates import BasisEstimator
from jaxhllm.inference.elimination import log_sum
from jaxhllm.inference.exact import Codes, TooWide
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import ANY_TOTAL, MAX_CELLS, Budget, plan
from jaxhllm.inference.population import Margins

Method = Literal["auto", "exact", "approximate"]

# The Gibbs sweeps of each stage of an estimate. With under ten, the checks of mixing would mean nothing.
SWEEPS, _FEWEST_SWEEPS = 200, 10
# Terms in a basis are sampled in about a second, so elimination gets no more time than that, and little memory.
_BASIS_BUDGET = Budget(2**23, 2**25)
# A pseudo-likelihood fit can have modes where there were no rows. Elimination would find them, so it gets only a few
# unknown cells, unless the model's distribution functions are known to be within this of the training rows'.
_FEW_CELLS_BUDGET, _LARGEST_GAP = Budget(2**16, 2**25), 0.1

Likelihoods = Mapping[int, Float[np.ndarray, " levels"]] | None


class Engine:
    """The queries of one call, on codes. Apart from `log_weights`, they need rows that are possible.

    The training rows' `margins` help to start chains. `likelihoods` is evidence
    that holds for all rows: its probability at each level of some variables.
    """

    def __init__(
        self,
        graph: FactorGraph,
        method: Method = "auto",
        seed: int | None = 0,
        sweeps: int = SWEEPS,
        margins: Margins | None = None,
        likelihoods: Likelihoods = None,
    ) -> None:
        check_choice("method", method, Method)
        check_count("sweeps", sweeps, _FEWEST_SWEEPS)
        self._method, self._sweeps, self.rng = method, sweeps, np.random.default_rng(seed)
        self._prior, self._margins, self._likelihoods = graph, margins, likelihoods or {}
        self.graph = graph.with_likelihoods(self._likelihoods)
        self._budget = _BASIS_BUDGET if graph.basis_terms and method == "auto" else ANY_TOTAL

    def log_weights(self, codes: Codes) -> Answer:
        """For each row, the log of the sum of `exp(energy)` over its completions."""
        codes, places = distinct_rows(codes, self.graph.sizes)
        if self._method == "approximate":
            values, unanswered = self.graph.energy(codes), (codes == MISSING).any(axis=1)
        else:
            values, unanswered = exact.log_weights(self.graph, codes, self._budget)
        if unanswered.any():
            values[ruled_out := exact.impossible(self.graph, codes)] = -np.inf
            unanswered &= ~ruled_out
        return self._finish(
            values, unanswered, places, lambda: self._estimator.log_weights(codes[unanswered])
        )

    def log_partition(self, known: Answer | None) -> Answer:
        """The log-weight of a blank row. An estimate that is `known` stands in for a new one."""
        blank = np.full((1, len(self.graph.sizes)), MISSING, np.int16)
        if known is None or self._method != "auto":
            return self.log_weights(blank)
        values, unanswered = exact.log_weights(self.graph, blank, self._budget)
        return known if unanswered.any() else Answer(values)

    def marginals(self, codes: Codes, keep: Sequence[int]) -> Answer:
        """For each row, the joint distribution of the variables in `keep`, flattened."""
        codes, places = distinct_rows(codes, self.graph.sizes)
        if self._method == "approximate":
            cells = prod(self.graph.sizes[variable] for variable in keep)
            values, unanswered = np.zeros((len(codes), cells)), np.ones(len(codes), bool)
        else:
            values, unanswered = exact.marginals(self.graph, codes, keep, self._budget_for(codes))
        return self._finish(
            values, unanswered, places, lambda: self._estimator.marginals(codes[unanswered], keep)
        )

    def means(self, codes: Codes, values: Sequence[Float[np.ndarray, " levels"]]) -> Answer:
        """For each missing cell, the mean of its variable's `values` given the row's observed cells."""
        codes, places = distinct_rows(codes, self.graph.sizes)
        if self._method == "approximate":
            means, unanswered = np.zeros(codes.shape), (codes == MISSING).any(axis=1)
        else:
            means, unanswered = exact.means(self.graph, codes, values, self._budget_for(codes))
        return self._finish(
            means, unanswered, places, lambda: self._estimator.means(codes[unanswered], values)
        )

    def entropies(self, codes: Codes) -> Answer:
        """For each row, the joint entropy of its missing cells."""
        if self._method == "approximate":
            values, unanswered = np.zeros(len(codes)), np.ones(len(codes), bool)
        else:
            values, unanswered = exact.entropies(self.graph, codes, self._budget)
        return self._finish(
            values, unanswered, slice(None), lambda: self._estimator.entropies(codes[unanswered])
        )

    def modes(self, codes: Codes) -> Answer:
        """The most probable completion of each row."""
        codes, places = distinct_rows(codes, self.graph.sizes)
        values, unanswered = self._completions(codes, np.ones(len(codes), int), None)
        return self._finish(values, unanswered, places, lambda: self._estimator.modes(codes[unanswered]))

    def draws(self, codes: Codes, copies: int = 1) -> Answer:
        """Independent completions of the rows, with `copies` of each row in turn."""
        codes, places = distinct_rows(codes, self.graph.sizes)
        repeats = np.bincount(places) * copies
        values, unanswered = self._completions(codes, repeats, self.rng)
        # The draws are grouped by distinct row, and each goes to the next copy of that row.
        places = np.argsort(np.argsort(np.repeat(places, copies), kind="stable"))
        return self._finish(
            values,
            np.repeat(unanswered, repeats),
            places,
            lambda: self._estimator.draws(codes[unanswered], repeats[unanswered]),
        )

    def _budget_for(self, codes: Codes) -> Budget:
        doubtful = self.graph.basis_terms and self._margins and self._margins.held
        if (
            doubtful
            and np.count_nonzero(codes == MISSING, axis=1).max(initial=0) > 2
            and not self._keeps_margins
        ):
            return _FEW_CELLS_BUDGET
        return self._budget

    @cached_property
    def _keeps_margins(self) -> bool:
        """Whether the model is narrow, and its own margins are close to the training rows'."""
        if self._margins is None or (whole := plan(self._prior, limit=self._budget.each)) is None:
            return False
        beliefs = exact.log_beliefs(self._prior, whole, np.full((1, len(self.graph.sizes)), MISSING))
        return all(
            np.abs(np.cumsum(np.exp(logs - log_sum(logs))[:, 0] - shares)).max() <= _LARGEST_GAP
            for logs, shares in zip(beliefs, self._margins.shares, strict=True)
        )

    @cached_property
    def _estimator(self) -> Estimator:
        if self.graph.basis_terms:
            return BasisEstimator(self._prior, self._margins, self._likelihoods, self._sweeps, self.rng)
        return TableEstimator(self.graph, self._sweeps, self.rng)

    def _completions(
        self, codes: Codes, repeats: Int[np.ndarray, " rows"], rng: np.random.Generator | None
    ) -> tuple[Int[np.ndarray, "draws variables"], TooWide]:
        if self._method == "approximate":
            return np.repeat(codes, repeats, axis=0), (codes == MISSING).any(axis=1)
        return exact.completions(self.graph, codes, repeats, rng, self._budget_for(codes))

    def _finish(
        self,
        values: np.ndarray,
        unanswered: TooWide,
        places: np.ndarray | slice,
        estimate: Callable[[], Answer],
    ) -> Answer:
        """Estimate the values that have no exact answer yet, and put all back in the caller's order."""
        if not unanswered.any():
            return Answer(values[places])
        if self._method == "exact":
            raise ValueError(
                f"An exact answer needs tables of more than {MAX_CELLS:,} cells, because the unknown columns "
                "are too densely linked. Use method='auto' for an estimate with a standard error."
            )
        estimated = estimate()
        values[unanswered] = estimated.values
        if estimated.errors is None:
            return Answer(values[places], None, estimated.mixing)
        errors = np.zeros(values.shape)
        errors[unanswered] = estimated.errors
        return Answer(values[places], errors[places], estimated.mixing)
