from itertools import combinations, pairwise

import cvxpy as cp
import jax
import numpy as np
import pandas as pd
import pytest

import jaxhllm as hllm
from jaxhllm.data.ordering import Order
from jaxhllm.factors.standardized import Standardized
from jaxhllm.hierarchical.design import Design
from tests.oracles import random_counts

COUNTS = random_counts((5, 4, 3), seed=3)
NAMES = list(COUNTS.columns[:3])


def stated_features(codes, counts, degree):
    """The manual's basis, built in another way. A nominal column keeps one redundant indicator."""
    shares = np.bincount(codes, counts) / counts.sum()
    if degree is None:
        features = np.eye(len(shares)) - shares
    else:
        powers = np.vander(np.arange(len(shares)), degree + 1, increasing=True)
        orthonormal = np.linalg.qr(powers * np.sqrt(shares)[:, None])[0][:, 1:] / np.sqrt(shares)[:, None]
        features = orthonormal / np.arange(1, degree + 1) ** 1.25
    return features / np.sqrt(max(np.sum(shares @ features**2), 0.5))


def stated_optimum(loss, degrees, lam):
    codes, counts = COUNTS[NAMES].to_numpy().T, COUNTS["count"].to_numpy()
    sizes = codes.max(axis=1) + 1
    features = [
        stated_features(column, counts, degree) for column, degree in zip(codes, degrees, strict=True)
    ]
    states = np.indices(sizes).reshape(3, -1)
    energy, weights = sum(cp.Variable(size)[column] for size, column in zip(sizes, states, strict=True)), {}
    for term in [*combinations(range(3), 2), (0, 1, 2)]:
        products = np.ones((states.shape[1], 1))
        for axis in term:
            products = np.einsum("sa,sb->sab", products, features[axis][states[axis]]).reshape(
                len(products), -1
            )
        weights[term] = cp.Variable(products.shape[1])
        energy += products @ weights[term]
    shares = np.bincount(np.ravel_multi_index(codes, sizes), counts, states.shape[1]) / counts.sum()
    value, grid = cp.log_sum_exp(energy) - shares @ energy, np.arange(states.shape[1]).reshape(sizes)
    if loss == "pseudo":
        lines = [np.moveaxis(grid, axis, -1).reshape(-1, size) for axis, size in enumerate(sizes)]
        value = sum(shares[line].sum(axis=1) @ cp.log_sum_exp(energy[line], axis=1) for line in lines)
        value -= 3 * shares @ energy
    triple = weights.pop((0, 1, 2))
    penalty = 2 * cp.norm(triple) + sum(cp.norm(cp.hstack([pair, triple])) for pair in weights.values())
    return cp.Problem(cp.Minimize(value + lam * penalty)).solve(solver=cp.CLARABEL)


@pytest.mark.parametrize(("loss", "wide"), [("exact", False), ("pseudo", False), ("pseudo", True)])
def test_the_standardized_objective_matches_cvxpy(loss, wide):
    degree, devices = {NAMES[0]: 2, NAMES[1]: 1}, jax.devices()[:1] if wide else None
    model = hllm.fit(
        COUNTS, counts="count", lam=0.005, loss=loss, ordinal=NAMES[:2], degree=degree, devices=devices
    )
    assert len(model.terms) == 4
    assert model.report.objective == pytest.approx(stated_optimum(loss, (2, 1, None), 0.005), rel=1e-7)
    for name in NAMES if loss == "exact" else ():
        observed = COUNTS.groupby(name)["count"].sum()
        np.testing.assert_allclose(model.marginal(name), observed / observed.sum(), atol=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_features_are_centred_and_uncorrelated_with_a_total_variance_of_one(seed):
    random = np.random.default_rng(seed)
    shares = random.dirichlet(np.ones(12))
    order = Order(np.sort(random.normal(size=12)), random.random(12) < 0.2)
    for basis in (Standardized.nominal(shares), Standardized.ordered(order, shares, 6)):
        (matrix,) = basis.matrix
        moments = matrix.T @ (shares[:, None] * matrix)
        np.testing.assert_allclose(moments, np.diag(moments.diagonal()), atol=1e-12)
        assert moments.trace() == pytest.approx(2)
    assert Standardized.nominal(np.array([0.01, 0.99])).matrix.max() < 2


def test_the_degree_grows_for_a_wave_and_a_spike_gets_a_feature():
    random = np.random.default_rng(0)
    x, noise, other, amount = random.normal(size=(4, 3000))
    spiked = np.exp(amount) * (random.random(3000) < 0.6)
    table = pd.DataFrame({"x": x, "wave": np.sin(3 * x) + noise, "other": other, "spiked": spiked})
    design = Design.read(table, None)
    assert design.options.degree["x"] > 4
    assert design.options.degree["other"] == design.options.degree["spiked"] == 3
    assert design.encoding.basis.widths[design.encoding.find(["spiked"])] == 4


def test_structure_finds_a_chain_a_u_and_a_slope_that_depends_on_a_group():
    random = np.random.default_rng(1)
    a, u, b, c, *chain = random.normal(size=(7, 1000))
    group = random.integers(3, size=1000)
    for before, after in pairwise(chain):
        after[:] = 0.8 * before + 0.6 * after
    columns = {"a": a, "u": a**2 / 2 + u, "b": b, "c": np.exp(0.6 * (group - 1) * b + c), "g": group}
    model = hllm.fit(pd.DataFrame(columns | dict(zip("xyz", chain, strict=True))), goal="structure")
    assert model.terms == list(map(tuple, ["au", "bc", "bg", "cg", "xy", "yz", "bcg"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degree": 2}, "there is none"),
        ({"degree": {NAMES[0]: 1}}, "which is nominal"),
        ({"degree": 0, "ordinal": NAMES}, "degree"),
        ({"degree": 1, "ordinal": NAMES, "parameterization": "full"}, "takes no account of order"),
    ],
)
def test_a_degree_that_cannot_apply_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        hllm.fit(COUNTS, counts="count", lam=0.1, **options)


def test_degrees_do_not_depend_on_the_order_of_many_rows():
    x, noise = np.random.default_rng(0).normal(size=(2, 24_000))
    table = pd.DataFrame({"x": x, "y": np.arange(24_000) % 2 * np.sin(4 * x) + noise})
    forwards, backwards = (Design.read(rows, None).options.degree for rows in (table, table[::-1]))
    assert forwards == backwards
    assert forwards["x"] > 3


def test_jit_does_not_hand_back_the_bins_of_another_model():
    x = np.arange(60) + 0.1
    tables = [pd.DataFrame({"x": x + shift * (x == 5.1), "high": x > 30}) for shift in (0, 0.8)]
    first, second = (hllm.graphs.chow_liu(table) for table in tables)
    assert first.levels == second.levels
    copied = jax.jit(lambda model: jax.tree.map(lambda weights: weights * 1, model))
    copied(first)
    np.testing.assert_allclose(
        copied(second).predict(tables[1], "x"), second.predict(tables[1], "x"), rtol=1e-4
    )
