"""The objective over one list of terms, as arrays that compiled code can take."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhllm.arrays import NOWHERE, AnyArray, namespace, pad, pad_indices, safe_sqrt, sum_by, take
from jaxhllm.factors.layout import Entries, Layout
from jaxhllm.hierarchical.conditioning import centring, curvatures
from jaxhllm.hierarchical.design import Design
from jaxhllm.losses.interface import Loss, Room, ValueAndGrad
from jaxhllm.losses.rows import Rows
from jaxhllm.penalties.groups import Groups


class Objective(eqx.Module):
    """Every axis is padded to the length that `room` gives it, so that many lists share one program."""

    loss: Loss
    entries: Entries
    """From params to coefficients."""
    centring: Entries
    """From coefficients to what is added to them."""
    block: Int[AnyArray, " params"]
    groups: Groups
    orders: Int[AnyArray, " terms"]
    term_weights: Float[AnyArray, " terms"]
    curvatures: Float[AnyArray, " terms"]
    main_frequencies: Float[AnyArray, " mains"]
    coefficient_count: int = eqx.field(static=True)
    ridge: bool = eqx.field(static=True)

    @classmethod
    def of(cls, design: Design, layout: Layout, room: Room) -> Self:
        frequencies = design.frequencies
        shifts = centring(layout, frequencies)
        terms = room("terms", len(layout.terms))
        each = np.arange(len(layout.terms))
        group, member = layout.inclusions if design.options.penalty == "hierarchical" else (each, each)
        memberships = room("memberships", len(group))
        block = np.append(np.full(layout.mains, NOWHERE), layout.block)
        return cls(
            loss=design.loss(layout, room),
            entries=_padded(layout.entries, room("entries", len(layout.entries.source))),
            centring=_padded(shifts, room("centring", len(shifts.source))),
            block=pad_indices(block, room("params", len(block))),
            groups=Groups(
                pad_indices(group, memberships), pad_indices(member, memberships), np.ones(memberships), terms
            ),
            orders=pad(layout.orders, terms, 2),
            term_weights=pad(design.term_weights(layout.terms), terms),
            curvatures=pad(curvatures(layout, frequencies, pseudo=design.loss_name == "pseudo"), terms, 1),
            main_frequencies=frequencies[frequencies > 0],
            coefficient_count=room("coefficients", layout.basis.features + len(layout.monomials.term)),
            ridge=design.options.penalty == "ridge",
        )

    def coefficients(self, params: Float[AnyArray, " params"]) -> Float[Array, " coefficients"]:
        """The energy as a polynomial. It is linear in the params."""
        uncentred = _apply(self.entries, params, self.coefficient_count)
        return uncentred + _apply(self.centring, uncentred, self.coefficient_count)

    def smooth_part(
        self, rows: Rows, strengths: Float[Array, " terms"] | None = None, dtype: Any = None
    ) -> ValueAndGrad:
        """The loss, with the ridge penalty if there is one. The work on the rows is done in `dtype`, if given."""
        of_coefficients = self.loss.on(rows)

        def value_and_grad(params: Array) -> tuple[Array, Array]:
            coefficients, pull_back = jax.vjp(
                lambda params: self.coefficients(params).astype(dtype or params.dtype), params
            )
            value, gradient = of_coefficients(coefficients)
            (gradient,) = pull_back(gradient)
            if strengths is None or not self.ridge:
                return value, gradient
            pulls = self.spread(strengths, 0.0) * params
            return value + jnp.sum(pulls * params).astype(value.dtype), gradient + 2 * pulls

        return value_and_grad

    def independence(self) -> Float[AnyArray, " params"]:
        """The params of the model with main effects alone."""
        xp = namespace(self.main_frequencies)
        return xp.pad(xp.log(self.main_frequencies), (0, len(self.block) - len(self.main_frequencies)))

    def block_norms(self, params: Float[AnyArray, " params"]) -> Float[Array, " terms"]:
        return safe_sqrt(sum_by(self.block, params**2, self.groups.count))

    def spread(self, per_term: Float[AnyArray, " terms"], per_main: Any) -> Float[Array, " params"]:
        """One number for each param: its term's, or its own if it is a main effect. Padding gets zero."""
        values = jnp.where(self.block < len(per_term), take(per_term, self.block), 0.0)
        return values.at[: len(self.main_frequencies)].set(per_main)


def _padded(entries: Entries, length: int) -> Entries:
    return Entries(
        pad_indices(entries.source, length), pad_indices(entries.target, length), pad(entries.scale, length)
    )


def _apply(entries: Entries, values: AnyArray, size: int) -> Array:
    return sum_by(entries.target, take(values, entries.source) * entries.scale.astype(values.dtype), size)
