"""The pseudo-log-likelihood of any number of rows, with bounded memory and few compilations."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import pad
from jaxhllm._util.floats import working_in
from jaxhllm.data.distinct import distinct_rows
from jaxhllm.data.variables import MISSING, Variables, listed
from jaxhllm.factors.tensors import Factors
from jaxhllm.inference.elimination import add, conditioned, log_sum
from jaxhllm.inference.engine import SWEEPS
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.hidden import HiddenEngine, engine_for
from jaxhllm.inference.planning import Plan
from jaxhllm.losses.kernels import pseudo_log_likelihood
from jaxhllm.model.nodes import columns_of

# Table look-ups per call. Their results then stay in the cache.
_LOOK_UPS = 2**20
# NumPy does this many look-ups in the time that it takes to compile the kernel.
_WORTH_COMPILING = 2**28


def pseudo_log_prob(
    factors: Sequence[Factors], variables: Variables, codes: Int[np.ndarray, "rows variables"]
) -> Float[np.ndarray, " rows"]:
    columns = len(columns_of(variables))
    incomplete = np.flatnonzero((codes[:, :columns] == MISSING).any(axis=0))
    if len(incomplete):
        raise ValueError(
            f"Column(s) {listed(variables.named(incomplete))} have missing values, and a pseudo-likelihood "
            "conditions each cell on all the others. Use log_prob, which sums over missing cells, "
            "or drop those rows with rows.dropna()."
        )
    sizes = variables.sizes
    graph, (codes, places) = FactorGraph.of(jax.device_get(factors), sizes), distinct_rows(codes, sizes)
    if isinstance(engine := engine_for(graph, columns, "exact", 0, SWEEPS), HiddenEngine):
        return engine.pseudo_log_probs(codes)[places]
    look_ups = np.count_nonzero(graph.strides) * max(sizes) + (len(sizes) ** 2 // 8 if graph.tally else 1)
    if look_ups * len(codes) < _WORTH_COMPILING or len(graph.support.starts) or graph.basis_terms:
        return _on_host(graph, codes)[places]
    length = 1 << int(np.clip(_LOOK_UPS // look_ups, 16, 4096)).bit_length()
    with working_in():
        # As a plain tuple the factors' variables are traced, so models of one shape share a program.
        factors = jax.device_put(tuple(factors))
        chunks = [
            pseudo_log_likelihood(factors, pad(codes[start : start + length], length), sizes)
            for start in range(0, len(codes), length)
        ]
        return np.concatenate(chunks, dtype=float)[places]


def _on_host(graph: FactorGraph, codes: Int[np.ndarray, "rows variables"]) -> Float[np.ndarray, " rows"]:
    scores = np.zeros(len(codes))
    step = max(
        1,
        _LOOK_UPS
        // max(size * len(factors) + 1 for size, factors in zip(graph.sizes, graph.factors_of, strict=True)),
    )
    step = min(step, 1 + _LOOK_UPS // graph.basis_terms.widest) if graph.basis_terms else step
    for first in range(0, len(codes), step):
        columns = np.ascontiguousarray(codes[first : first + step].T)
        for variable, size in enumerate(graph.sizes):
            if tables := conditioned(graph, Plan((variable,), 1, size), columns):
                logits = add(tables).values
                observed = np.take_along_axis(logits, columns[None, variable], axis=0)[0]
                scores[first : first + step] += observed - np.nan_to_num(log_sum(logits), neginf=0.0)
    return scores
