"""The inverse Hessian of the pseudo-likelihood, in the weights that first-order steps move too slowly.

Where columns nearly determine each other, their terms grow large and their conditionals sharp. The objective then has
hundreds of long, flat valleys. They lie among those terms and the main effects, since the penalty curves all small
terms well. The Hessian there is estimated from a sample of rows. Its errors cost steps, and never change the optimum.
"""

from math import ceil, sqrt

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxhllm._util.arrays import starts
from jaxhllm.factors.layout import Layout
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.objective import Objective
from jaxhllm.losses.fields import FieldKernel
from jaxhllm.losses.imputation import conditional_log_probs
from jaxhllm.losses.pseudo import Pseudo
from jaxhllm.losses.rows import Rows
from jaxhllm.losses.tiles import products
from jaxhllm.solvers.catalog import check_solver
from jaxhllm.solvers.preconditioner import TILE, Preconditioner, no_preconditioner
from jaxhllm.solvers.two_metric import TwoMetric

# The fewest and the most params that it has room for.
_SIZES = 2**10, 2**12
# Each column's conditional takes time as the square of its params.
_PARAMS_PER_VARIABLE = 192
# The sample has this many rows for each param of one column's conditional, within these numbers.
_ROWS_PER_PARAM, _SAMPLED_ROWS = 6, (2**11, 2**13)
# Every param gets the curvature of this many sampled rows, for the directions that the sample misses.
_DAMPING_ROWS = 0.3
_LEAST_LOG_PROB = -30


def first_preconditioner(design: Design, objective: Objective) -> Preconditioner | None:
    """One that covers nothing yet, or None if there will be none."""
    if not (
        jax.default_backend() == "cpu"
        and isinstance(objective.kernel, FieldKernel)
        and isinstance(design.loss, Pseudo)
        and design.encoding.basis.is_standardized
        and design.encoding.covariates is None
        and design.data.devices.mesh is None
        and design.penalty.sparse
        and isinstance(check_solver(design.options.solver), TwoMetric)
    ):
        return None
    return no_preconditioner(
        affordable_size(design.data.padded_length, len(objective.block), len(design.encoding.columns))
    )


def affordable_size(rows: int, params: int, variables: int) -> int:
    """The size at which a preconditioner adds little to a step, and takes few steps' time to make."""
    wanted = np.clip(min(sqrt(rows * params), _PARAMS_PER_VARIABLE * variables), *_SIZES)
    return TILE * ceil(min(wanted, params) / TILE)


def preconditioner_at(
    params: Float[np.ndarray, " padded"],
    lam: float,
    objective: Objective,
    layout: Layout,
    rows: Rows,
    size: int,
) -> Preconditioner:
    """It covers the weights that the penalty curves least, and the main effects of their columns."""
    assert isinstance(objective.kernel, FieldKernel)
    basis, random = layout.basis, np.random.default_rng(0)
    sizes, ridges = np.array(basis.sizes), _penalty_curvatures(params, lam, objective, layout)
    owners = np.append(basis.owners, -1)[layout.monomials.features]
    affordable = min(affordable_size(int(np.count_nonzero(rows.counts)), layout.size, len(sizes)), size)
    weights, variables = _least_curved(ridges, owners, sizes, affordable)
    if not len(weights):
        return no_preconditioner(size)
    mains = np.flatnonzero(np.isin(np.arange(len(sizes)).repeat(sizes), variables))
    coordinates = np.append(mains, layout.mains + weights).astype(np.int32)

    busiest = np.bincount(owners[weights].ravel() + 1)[1:].max()
    count, totals = int(np.clip(_ROWS_PER_PARAM * busiest, *_SAMPLED_ROWS)), np.cumsum(rows.counts)
    codes = np.asarray(rows.codes)[:, np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1])]
    log_probs = conditional_log_probs(objective.kernel, objective.coefficients(params), codes, rows)
    values = basis.values.astype(np.float32)
    features = np.vstack(
        [np.take_along_axis(values, codes[basis.owners], axis=1), np.ones(count, np.float32)]
    )
    hessian = np.zeros((len(coordinates),) * 2, np.float32)
    for variable, first in zip(variables, starts(sizes[variables]), strict=True):
        # A conditional's Hessian is the covariance of its features, which is half their mean squared difference.
        one, other, scale = _two_levels(log_probs[variable][: sizes[variable]], random)
        levels, own = np.arange(int(sizes[variable])), basis.owners == variable
        differences = features.copy()
        differences[:-1][own] = (values[own][:, one] - values[own][:, other]) * scale
        touched = np.flatnonzero((owners[weights] == variable).any(axis=1))
        of_mains = (levels[:, None] == one) * scale - (levels[:, None] == other) * scale
        stacked = np.vstack([of_mains, products(differences, layout.monomials.features[weights[touched]].T)])
        places = np.append(first + levels, len(mains) + touched)
        hessian[np.ix_(places, places)] += stacked @ stacked.T / count
    damping = _DAMPING_ROWS / count
    diagonal = np.append(np.minimum(objective.main_frequencies[mains], damping), ridges[weights] + damping)
    np.fill_diagonal(hessian, hessian.diagonal() + diagonal)
    return Preconditioner.of(coordinates, hessian, size)


def _penalty_curvatures(
    params: Float[np.ndarray, " padded"], lam: float, objective: Objective, layout: Layout
) -> Float[np.ndarray, " weights"]:
    """Infinite in a group that is zero."""
    (group, member), terms = layout.array.inclusions, len(layout.terms)
    norms = np.sqrt(np.bincount(group, layout.block_norms(params)[member] ** 2, terms))
    curvatures = np.divide(
        lam * objective.term_weights[:terms], norms, np.full(terms, np.inf), where=norms > 0
    )
    return np.bincount(member, curvatures[group], terms)[layout.block]


def _least_curved(
    ridges: Float[np.ndarray, " weights"],
    owners: Int[np.ndarray, "weights depth"],
    sizes: Int[np.ndarray, " variables"],
    size: int,
) -> tuple[Int[np.ndarray, " chosen"], Int[np.ndarray, " touched"]]:
    """As many weights as fit in `size` together with the levels of their variables, and those variables."""
    order = np.argsort(ridges, kind="stable")[: min(size, np.isfinite(ridges).sum())]
    variables, first = np.unique(owners[order], return_index=True)
    variables, first = variables[variables >= 0], first[variables >= 0] // owners.shape[1]
    count = np.searchsorted(np.cumsum(1 + np.bincount(first, sizes[variables], len(order))), size, "right")
    return order[:count], variables[first < count]


def _two_levels(
    log_probs: Float[np.ndarray, "levels rows"], random: np.random.Generator
) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    """Two different levels for each row, and the root of half the chance that a second draw would differ."""
    masses, rows = np.exp(np.maximum(log_probs, _LEAST_LOG_PROB)), log_probs.shape[1]

    def draw() -> Int[np.ndarray, " rows"]:
        totals = masses.cumsum(axis=0)
        return (totals < random.random(rows, np.float32) * totals[-1]).sum(axis=0)

    one = draw()
    masses[one, np.arange(rows)] = 0
    return one, draw(), np.sqrt(masses.sum(axis=0) / 2)
