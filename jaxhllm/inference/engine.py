"""Answer each row exactly where its evidence leaves the model narrow enough, and otherwise by sampling."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from numbers import Integral
from typing import Literal, get_args

import numpy as np
from jaxtyping import Int

from jaxhllm.data.distinct import distinct_rows
from jaxhllm.data.variables import MISSING
from jaxhllm.inference import approximate, exact
from jaxhllm.inference.annealing import Sampler
from jaxhllm.inference.approximate import Answer
from jaxhllm.inference.exact import Codes, TooWide
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import MAX_CELLS

Method = Literal["auto", "exact", "approximate"]

SWEEPS = 200
_FEWEST_SWEEPS = 10


class Engine:
    """The queries of one call, on codes. Apart from `log_weights`, they need rows that are possible."""

    def __init__(
        self, graph: FactorGraph, method: Method = "auto", seed: int | None = 0, sweeps: int = SWEEPS
    ) -> None:
        if method not in get_args(Method):
            raise ValueError(f"method={method!r} is unknown. Use 'auto', 'exact' or 'approximate'.")
        if not isinstance(sweeps, Integral) or sweeps < _FEWEST_SWEEPS:
            raise ValueError(
                f"sweeps={sweeps!r} is not usable. Pass a whole number of at least {_FEWEST_SWEEPS}."
            )
        self.graph, self._method, self._sweeps, self._rng = graph, method, sweeps, np.random.default_rng(seed)

    def log_weights(self, codes: Codes) -> Answer:
        """For each row, the log of the sum of `exp(energy)` over its completions."""
        codes, places = distinct_rows(codes, self.graph.sizes)
        if self._method == "approximate":
            values, left = self.graph.energy(codes), (codes == MISSING).any(axis=1)
        else:
            values, left = exact.log_weights(self.graph, codes)
        if left.any():
            values[ruled_out := exact.impossible(self.graph, codes)] = -np.inf
            left &= ~ruled_out
        return self._finish(values, left, places, lambda: approximate.log_weights(self._sampler, codes[left]))

    def marginals(self, codes: Codes, keep: Sequence[int]) -> Answer:
        """For each row, the joint distribution of the variables in `keep`, flattened."""
        codes, places = distinct_rows(codes, self.graph.sizes)
        if self._method == "approximate":
            cells = prod(self.graph.sizes[variable] for variable in keep)
            values, left = np.zeros((len(codes), cells)), np.ones(len(codes), bool)
        else:
            values, left = exact.marginals(self.graph, codes, keep)
        return self._finish(
            values, left, places, lambda: approximate.marginals(self._sampler, codes[left], keep)
        )

    def entropies(self, codes: Codes) -> Answer:
        """For each row, the joint entropy of its missing cells."""
        if self._method == "approximate":
            values, left = np.zeros(len(codes)), np.ones(len(codes), bool)
        else:
            values, left = exact.entropies(self.graph, codes)
        return self._finish(
            values, left, slice(None), lambda: approximate.entropies(self._sampler, codes[left])
        )

    def modes(self, codes: Codes) -> Answer:
        """The most probable completion of each row."""
        codes, places = distinct_rows(codes, self.graph.sizes)
        values, left = self._completions(codes, np.ones(len(codes), int), None)
        return self._finish(values, left, places, lambda: approximate.modes(self._sampler, codes[left]))

    def draws(self, codes: Codes, each: int = 1) -> Answer:
        """`each` independent completions of every row."""
        codes, places = distinct_rows(codes, self.graph.sizes)
        repeats = np.bincount(places) * each
        values, left = self._completions(codes, repeats, self._rng)
        places = np.argsort(np.argsort(np.repeat(places, each), kind="stable"))
        return self._finish(
            values,
            np.repeat(left, repeats),
            places,
            lambda: approximate.draws(self._sampler, codes[left], repeats[left]),
        )

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.graph, self._sweeps, self._rng)

    def _completions(
        self, codes: Codes, repeats: Int[np.ndarray, " rows"], rng: np.random.Generator | None
    ) -> tuple[Int[np.ndarray, "draws variables"], TooWide]:
        if self._method == "approximate":
            return np.repeat(codes, repeats, axis=0), (codes == MISSING).any(axis=1)
        return exact.completions(self.graph, codes, repeats, rng)

    def _finish(
        self, values: np.ndarray, left: TooWide, places: np.ndarray | slice, estimate: Callable[[], Answer]
    ) -> Answer:
        """Estimate the values that are left, and put all back in the caller's order."""
        if not left.any():
            return Answer(values[places])
        if self._method == "exact":
            raise ValueError(
                f"An exact answer needs tables of more than {MAX_CELLS:,} cells, because the unknown columns "
                "are too densely linked. Use method='auto' for an estimate with a standard error."
            )
        estimated = estimate()
        values[left] = estimated.values
        if estimated.errors is None:
            return Answer(values[places], None, estimated.mixing)
        errors = np.zeros(values.shape)
        errors[left] = estimated.errors
        return Answer(values[places], errors[places], estimated.mixing)
