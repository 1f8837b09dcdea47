"""What dropping a term would add to the deviance, judged with no refit. Pruning plans its refits by these."""

from functools import reduce

import numpy as np
from jaxtyping import Float

from jaxhllm._util.arrays import starts
from jaxhllm.factors.tensors import BasisFactors, potentials, unpack_tables
from jaxhllm.factors.terms import Term
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.factors import to_factors
from jaxhllm.hierarchical.iterate import Iterate
from jaxhllm.hierarchical.scores import appearances
from jaxhllm.statistics.sample import margin_of
from jaxhllm.statistics.sparse_tables import interaction_part

# Terms with a smooth column are judged on evenly spaced rows, up to this many.
_MOST_ROWS = 1000


def smooth_bases(design: Design, term: Term) -> list[Float[np.ndarray, "levels width"]] | None:
    """The features of the term's columns, or None if they span its whole table."""
    basis = design.encoding.basis
    smooth = basis.is_standardized and any(basis.widths[v] < basis.sizes[v] - 1 for v in term)
    return [basis.matrices[variable][0, :, 1:] for variable in term] if smooth else None


def estimates(iterate: Iterate, terms: list[Term], observations: float) -> Float[np.ndarray, " terms"]:
    """Each is the squared size of what the term's sub-terms cannot stand in for."""
    design, problem = iterate.design, iterate.problem
    tabled = [term for term in terms if smooth_bases(design, term) is None]
    factors = to_factors(design, problem.layout, problem.objective, iterate.params, tabled) if tabled else ()
    whole = [batch for batch in potentials(factors) if not isinstance(batch, BasisFactors)]
    tables = dict(unpack_tables(whole, design.encoding.variables.sizes))
    codes, counts = np.asarray(problem.rows.codes), np.asarray(problem.rows.counts)
    counts = counts * observations / counts.sum()
    found = {term: _from_margin(design, term, tables, codes, counts) for term in tabled}
    if smooth := [term for term in terms if term not in found]:
        found |= dict(zip(smooth, _from_rows(iterate, smooth, codes, counts), strict=True))
    return np.array([found[term] for term in terms]) * appearances(design, terms)


def _from_margin(
    design: Design, term: Term, tables: dict[Term, np.ndarray], codes: np.ndarray, counts: np.ndarray
) -> float:
    encoding = design.encoding
    table = tables[encoding.in_table(term)]
    weights = margin_of(codes[sorted(term, key=lambda v: encoding.columns[v])], counts, table.shape) + 0.5
    return float(np.sum(weights * interaction_part(table, weights) ** 2))


def _from_rows(iterate: Iterate, terms: list[Term], codes: np.ndarray, counts: np.ndarray) -> list[float]:
    """Measurements often nearly determine each other, and then other columns' terms can stand in as well."""
    layout, matrices = iterate.problem.layout, iterate.design.encoding.basis.matrices
    kept = np.flatnonzero(counts)[:: 1 + np.count_nonzero(counts) // _MOST_ROWS]
    roots = np.sqrt(counts[kept] / counts[kept].sum())[:, None]
    values = [matrix[0, column[kept]] for matrix, column in zip(matrices, codes, strict=True)]
    # How much of each column's first feature the others' leave unexplained.
    first = np.column_stack([value[:, 1] for value in values]) * roots
    gram = first.T @ first
    gram += 1e-6 * np.eye(len(gram))
    unexplained = 1 / (np.linalg.inv(gram).diagonal() * gram.diagonal())
    blocks = np.split(iterate.params[layout.mains :], starts(layout.block_sizes)[1:])
    weights = dict(zip(layout.terms, blocks, strict=True))

    def estimate(term: Term) -> float:
        products = reduce(
            lambda left, v: (left[:, :, None] * values[v][:, None]).reshape(len(left), -1), term, roots
        )
        own = np.indices([values[v].shape[1] for v in term]).all(axis=0).ravel()
        energy, lower = products[:, own] @ weights[term], products[:, ~own]
        left = energy - lower @ np.linalg.solve(
            lower.T @ lower + 1e-9 * np.eye(lower.shape[1]), energy @ lower
        )
        return float(counts.sum() * left @ left * np.sqrt(unexplained[list(term)].prod()))

    return [estimate(term) for term in terms]
