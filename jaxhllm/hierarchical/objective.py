"""The objective over one list of terms, as arrays that compiled code can take."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm._util.arrays import NOWHERE, AnyArray, namespace, pad, pad_indices, safe_sqrt, sum_by, take
from jaxhllm.factors.layout import Entries, Layout
from jaxhllm.hierarchical.conditioning import block_scales, centring, curvatures, main_scales
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.tally import TallyBasis
from jaxhllm.losses.fields import FieldKernel
from jaxhllm.losses.interface import Padding, ValueAndGrad
from jaxhllm.losses.rows import Rows
from jaxhllm.losses.states import StateKernel
from jaxhllm.penalties.groups import Groups


class Strengths(NamedTuple):
    """What multiplies each part of the penalty."""

    terms: Float[Array, " terms"]
    features: Float[Array, " ..."]
    """The ridge on a conditional model's slopes: one number, or one for each feature."""


class Objective(eqx.Module):
    """Every axis is padded to the length that `padding` gives it, so that many lists share one program."""

    kernel: StateKernel | FieldKernel
    entries: Entries
    """From params to coefficients."""
    centring: Entries | None
    """From coefficients to what is added to them. Standardized features are centred already."""
    block: Int[AnyArray, " params"]
    """The term of each param. *Free* params, which come first, have none."""
    groups: Groups
    orders: Int[AnyArray, " terms"]
    term_weights: Float[AnyArray, " terms"]
    curvatures: Float[AnyArray, " terms"]
    main_frequencies: Float[AnyArray, " mains"]
    tally: TallyBasis | None
    ridge: Float[AnyArray, ""] | None
    """What a term's strength is multiplied by to give the ridge on its weights."""
    coefficient_count: int = eqx.field(static=True)
    sparse: bool = eqx.field(static=True)

    @classmethod
    def of(cls, design: Design, layout: Layout, padding: Padding) -> Self:
        frequencies = design.data.frequencies
        shifts = None if layout.basis.is_standardized else centring(layout, frequencies)
        terms = padding("terms", len(layout.terms))
        groups = design.penalty.groups(layout.array)
        memberships = padding("memberships", len(groups.group))
        block = np.append(np.full(layout.mains, NOWHERE), layout.block)
        return cls(
            kernel=design.kernel.of(design.loss, layout, padding),
            entries=_padded(layout.entries, padding("entries", len(layout.entries.source))),
            centring=shifts and _padded(shifts, padding("centring", len(shifts.source))),
            block=pad_indices(block, padding("params", len(block))),
            groups=Groups(
                pad_indices(groups.group, memberships),
                pad_indices(groups.member, memberships),
                pad(np.asarray(groups.weights, float), memberships, 1),
                terms,
            ),
            orders=pad(layout.orders, terms, 2),
            term_weights=pad(design.term_weights(layout.array), terms),
            curvatures=pad(curvatures(layout, frequencies, design.loss), terms, 1),
            main_frequencies=pad(frequencies[frequencies > 0], padding("mains", sum(layout.basis.sizes))),
            coefficient_count=padding("coefficients", layout.coefficient_count),
            tally=design.tally,
            ridge=np.array(design.penalty.ridge, float) if design.penalty.ridge else None,
            sparse=design.penalty.sparse,
        )

    def uncentred_coefficients(self, params: Float[AnyArray, " params"]) -> Any:
        return self.entries.apply(params, self.coefficient_count)

    def coefficients(self, params: Float[AnyArray, " params"]) -> Any:
        """The energy as a polynomial, and then the increments of any tally. It is linear in the params."""
        polynomial = self.uncentred_coefficients(params)
        if self.centring is not None:
            polynomial = polynomial + self.centring.apply(polynomial, self.coefficient_count)
        if self.tally is None:
            return polynomial
        return namespace(polynomial).concatenate([polynomial, self.increments(params)])

    def increments(self, params: Float[AnyArray, " params"]) -> Float[AnyArray, " tallied"]:
        """What the energy gains as each further variable of the tally turns on."""
        assert self.tally is not None
        return (self.tally.increments * self.tally_params(params)[None]).sum(axis=1).astype(params.dtype)

    def tally_params(self, params: Float[AnyArray, " params"]) -> Float[AnyArray, " tally_params"]:
        return params[len(self.main_frequencies) :][: 0 if self.tally is None else self.tally.size]

    def smooth_part(self, rows: Rows, strengths: Strengths | None = None, dtype: Any = None) -> ValueAndGrad:
        """The loss, with any ridge of these strengths. The work on the rows is done in `dtype`, if given."""
        of_coefficients = self.kernel.on(rows)
        ridge = None if strengths is None else self.ridge_weights(strengths)

        def value_and_grad(params: Array) -> tuple[Array, Array]:
            coefficients, backward = jax.vjp(
                lambda params: self.coefficients(params).astype(dtype or params.dtype), params
            )
            value, gradient = of_coefficients(coefficients)
            (gradient,) = backward(gradient)
            if ridge is None:
                return value, gradient
            return value + jnp.sum(ridge * params**2).astype(value.dtype), gradient + 2 * ridge * params

        return value_and_grad

    def ridge_weights(self, strengths: Strengths) -> Float[Array, " params"] | None:
        """What multiplies the square of each param."""
        free = self.free_ridge(strengths)
        if self.ridge is None and free is None:
            return None
        free = jnp.zeros_like(self.main_frequencies) if free is None else free
        return self.spread(strengths.terms * (0 if self.ridge is None else self.ridge), free)

    def free_ridge(self, strengths: Strengths) -> Float[Array, " free"] | None:
        """What multiplies the square of each free param."""
        if self.tally is None:
            return None
        return jnp.append(0 * self.main_frequencies, 0 * self.tally.curvatures + self.tally.ridge)

    def radii(self, strengths: Strengths) -> Float[Array, " terms"]:
        """What multiplies the norm of each term's group."""
        return strengths.terms * self.sparse

    def term_scales(self, strengths: Strengths) -> Float[Array, " terms"]:
        return block_scales(self.curvatures, self.orders, strengths.terms, self.ridge, sparse=self.sparse)

    def free_scales(self, strengths: Strengths) -> Float[Array, " free"]:
        """The units of the params that lie in no block."""
        scales = main_scales(self.main_frequencies)
        if self.tally is None:
            return scales
        return jnp.append(scales, main_scales(self.tally.curvatures + self.tally.ridge))

    def independence(self) -> Float[AnyArray, " params"]:
        """The params of the model with main effects alone."""
        xp = namespace(self.main_frequencies)
        mains = xp.log(xp.where(self.main_frequencies > 0, self.main_frequencies, 1))
        return xp.pad(mains, (0, len(self.block) - len(mains)))

    def block_norms(self, params: Float[AnyArray, " params"]) -> Float[Array, " terms"]:
        return safe_sqrt(sum_by(self.block, params**2, self.groups.count))

    def group_norms(self, params: Float[AnyArray, " params"]) -> Float[Array, " terms"]:
        """They are smooth wherever they are not zero, even in a block that is."""
        squares = sum_by(self.block, params**2, self.groups.count)
        return safe_sqrt(self.groups.sum_by_group(self.groups.weights**2 * take(squares, self.groups.member)))

    def spread(
        self, per_term: Float[AnyArray, " terms"], free: Float[Array, " free"]
    ) -> Float[Array, " params"]:
        """One number for each param: its term's, or for a free param its entry of `free`. Padding gets zero."""
        free = jnp.pad(free, (0, len(self.block) - len(free)))
        return jnp.where(self.block < len(per_term), take(per_term, self.block), free)


def _padded(entries: Entries, length: int) -> Entries:
    return Entries(
        pad_indices(entries.source, length), pad_indices(entries.target, length), pad(entries.scale, length)
    )
