"""The hierarchical conditional random field, as a layer of a network."""

from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from typing import Any, Self, override

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxhllm._util.arrays import dot, ragged, safe_sqrt, sum_by
from jaxhllm._util.checks import check_choice, check_count
from jaxhllm.data.variables import Variables
from jaxhllm.factors.encoding import find_columns
from jaxhllm.factors.layout import Parameterization
from jaxhllm.factors.tensors import Factors
from jaxhllm.factors.terms import Term, closure
from jaxhllm.factors.weights import term_factors
from jaxhllm.hierarchical.options import Options
from jaxhllm.inference.engine import Method
from jaxhllm.losses.conditionals import padded_logits
from jaxhllm.model.conditional import AbstractConditional, Features, Inference
from jaxhllm.model.model import Model
from jaxhllm.nn.structure import Sizes, Structure, variables_of
from jaxhllm.penalties.terms import Penalty, PenaltyName


class CRF(AbstractConditional):
    """A log-linear model of several labels, whose main effects are linear in the features.

    It needs no data to be made, and its only leaves are its weights. Each method takes one example, so `vmap`
    makes a batch. The terms start at zero, where the labels are independent. `optim.adam` trains it.

    Args:
        sizes: The number of levels of each label. A mapping names the labels, and may list their levels too.
        in_features: The length of one example's features.
        max_order: The most labels in a term. By default the layer starts with all pairs, and may grow to any order.
        terms: Those to start with, in place of all up to `max_order`. Their sub-terms are added.
        feature_terms: Whether the terms too are linear in the features.
        method: "auto" is exact where that is quick, and otherwise trains by the pseudo-likelihood and samples.
            "exact" and "approximate" insist on one way.
        parameterization, penalty, order_factor, ridge: As in `jaxhllm.fit`. The layer has no rows to
            standardise by.
        dtype: That of the weights. By default it is JAX's default float.
        key: A JAX random key, for the first slopes.

    >>> head = CRF(sizes=[2, 2, 3], in_features=4, max_order=2, key=jax.random.key(0))
    >>> head.terms, head.marginals(jnp.zeros(4)).shape
    ([(0, 1), (0, 2), (1, 2)], (3, 3))
    >>> round(float(jnp.exp(-head.log_prob(jnp.zeros(4), jnp.array([1, -1, 2])))), 3)
    6.0
    """

    slopes: Float[Array, "levels features"]
    """Of the main effects, with a row for each level of each label in turn."""
    bias: Float[Array, " levels"]
    weights: Float[Array, " weights"]
    """Of the terms, in a basis in which each term's share has the norm of its table."""
    structure: Structure = eqx.field(static=True)

    __hash__ = object.__hash__

    def __init__(
        self,
        sizes: Sizes,
        in_features: int,
        *,
        max_order: int | None = None,
        terms: Iterable[Sequence[Hashable]] | None = None,
        feature_terms: bool = False,
        method: Method = "auto",
        parameterization: Parameterization = "full",
        penalty: PenaltyName | Penalty = "hierarchical",
        order_factor: float = 2.0,
        ridge: float = 0.0,
        dtype: Any = None,
        key: PRNGKeyArray,
    ) -> None:
        check_count("in_features", in_features, least=0)
        check_choice("method", method, Method)
        check_choice("parameterization", parameterization, ["full", "contrast", "weighted_ising", "ising"])
        options = Options(
            parameterization=parameterization,
            penalty=penalty,
            max_order=max_order,
            order_factor=order_factor,
            ridge=ridge,
        )
        variables, copies = variables_of(sizes), 1 + in_features * feature_terms
        top = min(max_order or len(variables), len(variables))
        empty = Structure(variables, (), top, copies, parameterization, options.penalty_object(), method)
        if terms is None:
            self.structure = empty.with_all_terms(top if max_order else 2)
        else:
            self.structure = empty.with_terms(_positions(variables, terms))
            if self.structure.terms and len(self.structure.terms[-1]) > top:
                raise ValueError(
                    f"terms has one of more than max_order={max_order} labels. Leave one of them out."
                )
        levels, limit, dtype = sum(variables.sizes), max(2 * in_features, 1) ** -0.5, dtype or float
        self.slopes = jax.random.uniform(key, (levels, in_features), dtype, -limit, limit)
        self.bias = jnp.zeros(levels, dtype)
        self.weights = jnp.zeros(len(self.structure.layout.block), dtype)

    @property
    def variables(self) -> Variables:
        return self.structure.variables

    @property
    def in_features(self) -> int:
        return self.slopes.shape[1]

    @property
    def inference(self) -> Inference:
        return self.structure.inference

    @property
    def terms(self) -> list[tuple[Hashable, ...]]:
        """The candidates, zero or not: by order, then by the labels' positions."""
        return list(map(self.variables.named, self.structure.terms))

    @property
    def active_terms(self) -> list[tuple[Hashable, ...]]:
        """The terms that are not zero, and their sub-terms. This cannot be traced."""
        active = active_in(self)
        return [self.variables.named(term) for term in self.structure.terms if term in active]

    def term_norms(self) -> Float[Array, " terms"]:
        """The size of each candidate's weights, in the order of `terms`."""
        return safe_sqrt(sum_by(self.structure.layout.block, self.weights**2, len(self.structure.terms)))

    def penalty(self) -> Float[Array, ""]:
        """The penalty on the terms at lam = 1. Under `optim.adam`, which applies it, leave it out of the loss."""
        structure, norms = self.structure, self.term_norms()
        if not structure.terms:
            return jnp.zeros((), self.weights.dtype)
        each = structure.penalty.sparse * structure.groups.norms(norms) + structure.penalty.ridge * norms**2
        return jnp.sum(structure.term_weights(structure.layout.array) * each).astype(norms.dtype)

    def with_terms(self, terms: Iterable[Sequence[Hashable]]) -> Self:
        """The layer with other candidates. Those that it had keep their weights. This cannot be traced.

        Args:
            terms: Tuples of labels. Their sub-terms are added.

        Returns:
            A new layer. `head.with_terms(head.active_terms)` is the same distribution, and may be far quicker.

        >>> CRF([2, 2, 2], 4, key=jax.random.key(0)).with_terms([(0, 2)]).terms
        [(0, 2)]
        """
        return self.with_structure(self.structure.with_terms(_positions(self.variables, terms)))

    def with_structure(self, structure: Structure) -> Self:
        """It also serves the trees of the layer's shape in which an optimiser keeps its moments."""
        layer, old = copy(self), self.structure
        weights = jax.tree.map(lambda values: jnp.asarray(structure.carried_over(values, old)), self.weights)
        object.__setattr__(layer, "weights", weights)
        object.__setattr__(layer, "structure", structure)
        return layer

    @override
    def model(self, features: Features) -> Model:
        """The distribution of one example's labels.

        Args:
            features: Those of one example.

        Returns:
            A `Model` with a column for each label, and all the usual queries. Its terms are the active ones, or
            all candidates where the weights are traced.

        >>> CRF({"a": ["no", "yes"], "b": 2}, 1, key=jax.random.key(0)).model([0.0]).marginal("a").to_dict()
        {'no': 0.5, 'yes': 0.5}
        """
        if isinstance(self.weights, Tracer):
            return super().model(features)
        with jax.ensure_compile_time_eval():
            sparse = self.with_structure(self.structure.with_terms(active_in(self)))
        return AbstractConditional.model(sparse, features)

    @override
    def _main_effects(self, features: Any) -> Float[Array, "labels levels"]:
        sizes, effects = self.variables.sizes, dot(self.slopes, features) + self.bias
        if min(sizes) < max(sizes):
            label, level = ragged(np.array(sizes))
            effects = sum_by(label * max(sizes) + level, effects, len(sizes) * max(sizes))
        return effects.reshape(len(sizes), -1)

    @override
    def _factors(self, features: Any) -> Sequence[Factors]:
        return term_factors(
            self.structure.encoding, self.structure.layout.one_copy, self._weights_at(features)
        )

    @override
    def _state_energies(self, features: Array) -> Float[Array, " states"]:
        encoding = self.structure.encoding
        energies = self.structure.state_kernel.energies(self._coefficients(features))
        return energies.reshape(encoding.basis.sizes).transpose(np.argsort(encoding.columns)).ravel()

    @override
    def _logits(
        self, features: Array, codes: Int[Array, "labels rows"]
    ) -> Float[Array, "labels levels rows"]:
        kernel, columns = self.structure.field_kernel, self.structure.encoding.columns
        odds = kernel.log_odds(kernel.operands(self._coefficients(features)), codes[columns])
        logits = padded_logits(odds, max(self.variables.sizes))
        if np.array_equal(columns, np.arange(len(codes))):
            return logits
        return jnp.zeros((len(codes), *logits.shape[1:]), logits.dtype).at[columns].set(logits)

    def _weights_at(self, features: Any) -> Float[Array, " weights"]:
        if self.structure.copies == 1:
            return self.weights
        copies = self.weights.reshape(-1, self.structure.copies)
        return copies[:, 0] + dot(copies[:, 1:], features)

    def _coefficients(self, features: Array) -> Float[Array, " coefficients"]:
        """The terms as a polynomial, with no main effects, as the kernels of `fit` take them."""
        layout = self.structure.layout.one_copy
        monomials = layout.weight_entries.apply(self._weights_at(features), len(layout.monomials.term))
        return jnp.pad(monomials, (layout.basis.features, 0))


def is_crf(node: Any) -> bool:
    return isinstance(node, CRF)


def active_in(layer: CRF) -> set[Term]:
    structure = layer.structure
    nonzero = np.unique(structure.layout.block[np.asarray(layer.weights) != 0])
    return closure(structure.terms[index] for index in nonzero.tolist())


def _positions(variables: Variables, terms: Iterable[Sequence[Hashable]]) -> list[Term]:
    return [tuple(sorted(find_columns(variables, term))) for term in terms]
