"""The one fitted object that every discrete learner returns."""

from collections.abc import Hashable
from functools import partial

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxhllm.data.table import TableLike, as_frame, require_complete
from jaxhllm.data.variables import Variables
from jaxhllm.factors.components import components
from jaxhllm.factors.tensors import Factors, potentials
from jaxhllm.factors.terms import closure, in_order
from jaxhllm.losses.kernels import energy, log_partition, pseudo_log_likelihood
from jaxhllm.model.display import as_html, as_text
from jaxhllm.model.report import Report
from jaxhllm.model.scoring import score_rows


class Model(eqx.Module):
    """A probability model of categorical variables: `log p(x)` is the sum of its factors, less a constant."""

    variables: Variables = eqx.field(static=True)
    factors: tuple[Factors, ...]
    report: Report = eqx.field(static=True)

    @property
    def lam(self) -> float:
        return self.report.lam

    @property
    def levels(self) -> dict[Hashable, tuple[Hashable, ...]]:
        """Each column's levels."""
        return dict(zip(self.variables.names, self.variables.levels, strict=True))

    @property
    def terms(self) -> list[tuple[Hashable, ...]]:
        """The terms with a factor, and their sub-terms: by order, then by column position."""
        scopes = (
            tuple(sorted(scope)) for batch in potentials(self.factors) for scope in batch.variables.tolist()
        )
        return [self.variables.named(term) for term in in_order(closure(scopes))]

    @property
    def strengths(self) -> dict[tuple[Hashable, ...], float]:
        """For each active term, the norm of its sum-to-zero component in the energy."""
        norms = {
            term: np.linalg.norm(table) for term, table in components(self.factors, self.variables.sizes)
        }
        return {self.variables.named(term): float(norms[term]) for term in in_order(norms) if len(term) > 1}

    def log_prob(self, rows: TableLike) -> pd.Series | Float[np.ndarray, " rows"]:
        """The log-probability of each row, in nats. A DataFrame gives a Series with its index."""
        energies = score_rows(energy, self.factors, self._encode(rows), self.variables.sizes)
        with jax.enable_x64(True):
            return _per_row(
                energies - float(log_partition(self.factors, self.variables.sizes)), rows, "log_prob"
            )

    def pseudo_log_prob(self, rows: TableLike) -> pd.Series | Float[np.ndarray, " rows"]:
        """For each row, the sum over columns of `log p(column given all others)`. It works at any size."""
        sizes = self.variables.sizes
        scores = score_rows(
            partial(pseudo_log_likelihood, sizes=sizes), self.factors, self._encode(rows), sizes
        )
        return _per_row(scores, rows, "pseudo_log_prob")

    def _encode(self, rows: TableLike) -> Int[np.ndarray, "rows variables"]:
        codes = self.variables.encode(as_frame(rows))
        require_complete(codes, self.variables)
        return codes

    def __repr__(self) -> str:
        return as_text(self.variables, self.strengths, self.report)

    def _repr_html_(self) -> str:
        return as_html(self.variables, self.strengths, self.report)


def _per_row(values: np.ndarray, rows: TableLike, name: str) -> pd.Series | np.ndarray:
    return pd.Series(values, index=rows.index, name=name) if isinstance(rows, pd.DataFrame) else values
