"""The objective when the columns are labels, modelled given numeric features.

The params are the main effects, their slopes on the features, and the weights. Where the terms too depend on
the features, each weight has one copy for the intercept and one for each feature, all in the term's block.
"""

from dataclasses import fields, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhllm._util.arrays import NOWHERE, AnyArray, for_each, namespace, pad_indices
from jaxhllm.factors.layout import Layout
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.objective import Objective, Strengths
from jaxhllm.losses.interface import Padding


class ConditionalObjective(Objective):
    slope_curvatures: Float[AnyArray, "features covariates"]

    @classmethod
    def of(cls, design: Design, layout: Layout, padding: Padding) -> Self:
        plain, basis, data = Objective.of(design, layout.one_copy, padding), layout.basis, design.data
        length = layout.mains + (len(plain.block) - layout.one_copy.mains) * layout.copies
        variances = basis.moments(data.frequencies, 2) - basis.moments(data.frequencies, 1) ** 2
        squares = np.average(np.asarray(data.rows.covariates) ** 2, axis=1, weights=data.rows.counts)
        changes = {
            "kernel": replace(plain.kernel, copies=layout.copies),
            "block": pad_indices(np.append(np.full(layout.mains, NOWHERE), layout.block), length),
            "slope_curvatures": np.outer(np.maximum(variances, 1e-6), np.where(squares > 0, squares, 1)),
        }
        return cls(**{field.name: getattr(plain, field.name) for field in fields(plain)} | changes)

    def split(self, params: Float[AnyArray, " params"]) -> tuple[Any, Any]:
        """The slopes, of shape (features, covariates), and for each copy the params of `layout.one_copy`."""
        xp, count = namespace(params), len(self.main_frequencies)
        mains, slopes, weights = xp.split(params, [count, count + self.slope_curvatures.size])
        mains = xp.pad(mains[None], ((0, self.kernel.copies - 1), (0, 0)))
        return slopes.reshape(self.slope_curvatures.shape), xp.hstack(
            [mains, weights.reshape(-1, self.kernel.copies).T]
        )

    def coefficients(self, params: Float[AnyArray, " params"]) -> Any:
        xp, (slopes, copies) = namespace(params), self.split(params)
        # Only the intercept is centred: a shift of the slopes would change their penalty.
        first, others = super().coefficients(copies[0]), copies[1:]
        others = for_each(self.uncentred_coefficients, others) if len(others) else others
        return xp.concatenate([slopes.ravel(), first, others.ravel()])

    def free_scales(self, strengths: Strengths) -> Float[Array, " free"]:
        slopes = jax.lax.rsqrt(self.slope_curvatures + 2 * strengths.features)
        return jnp.concatenate([super().free_scales(strengths), slopes.ravel()])

    def free_ridge(self, strengths: Strengths) -> Float[Array, " free"]:
        slopes = jnp.broadcast_to(strengths.features, self.slope_curvatures.shape).ravel()
        return jnp.concatenate([jnp.zeros(len(self.main_frequencies), slopes.dtype), slopes])
