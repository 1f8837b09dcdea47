"""The model as a pytree under the caller's jit, vmap and grad."""

from itertools import combinations

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhllm.inference.joint import merged
from tests.inference.test_inference import (
    build,
    conditional,
    dense_model,
    energies,
    entropy_of,
    gappy_rows,
    margin,
    random_model,
    random_tables,
)

MODEL, ENERGY = random_model(0)
SIZES = (2, 3, 2)
TABLES = random_tables(SIZES, [(0, 1), (1, 2)], 0)
SMALL = build(SIZES, TABLES, names="abc")


@pytest.fixture(autouse=True)
def strict_ranks():
    with jax.numpy_rank_promotion("raise"):
        yield


def test_queries_under_jit_match_enumeration(x64):
    codes, _ = gappy_rows(MODEL, 8, 0)
    given = np.array([-1, 2, 1, -1, -1, -1, -1])
    joint, _ = conditional(ENERGY, given)

    @jax.jit
    def answers(model, codes, given):
        own = model.traceable
        scores = own.log_prob(codes, incomplete=True)
        return (
            scores,
            own.marginal([4, 0], given),
            own.marginals(given),
            own.entropy(given),
            own.most_probable(given),
        )

    scores, pair, singles, entropy, mode = answers(MODEL, codes, given)
    np.testing.assert_allclose(np.exp(scores), [conditional(ENERGY, row)[1] for row in codes])
    np.testing.assert_allclose(pair, margin(joint, [4, 0]))
    for variable, shares in enumerate(np.asarray(singles)):
        expected = margin(joint, [variable])
        np.testing.assert_allclose(shares, np.pad(expected, (0, 4 - len(expected))), atol=1e-14)
    assert entropy == pytest.approx(entropy_of(joint))
    assert tuple(mode) == np.unravel_index(joint.argmax(), joint.shape)


def test_gradients_match_finite_differences_beside_impossible_cells(x64):
    codes = MODEL.encode(MODEL.sample(20, seed=0))
    given = np.array([-1, 2, -1, -1, -1, -1, -1])

    def score(model):
        own = model.traceable
        return own.log_prob(codes).mean() + own.entropy() + own.marginal(2, given)[0]

    rng, both = np.random.default_rng(0), jax.jit(jax.value_and_grad(score))
    direction = jax.tree.map(lambda weights: rng.normal(size=weights.shape), MODEL)
    slope = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, both(MODEL)[1], direction)))
    above, below = (both(jax.tree.map(lambda w, d: w + h * d, MODEL, direction))[0] for h in (1e-6, -1e-6))  # noqa: B023
    assert float(slope) == pytest.approx(float(above - below) / 2e-6, rel=1e-6)


def test_a_network_supplies_a_table_for_each_row(x64):
    rng = np.random.default_rng(0)
    layer, features = rng.normal(size=(3, 2, 4)), rng.normal(size=(5, 4))
    codes = SMALL.encode(SMALL.sample(5, seed=0))

    def score(layer, model, features, row):
        return model.with_table(("b", "a"), layer @ features).traceable.log_prob(row)

    scores, slopes = jax.jit(jax.vmap(jax.value_and_grad(score), (None, None, 0, 0)))(
        layer, SMALL, features, codes
    )
    for x, row, value, slope in zip(features, codes, scores, slopes, strict=True):
        tables = [(term, (layer @ x).T if term == (0, 1) else table) for term, table in TABLES]
        joint, _ = conditional(energies(SIZES, tables), [])
        assert value == pytest.approx(np.log(joint[tuple(row)]))
        residual = np.outer(np.eye(3)[row[1]], np.eye(2)[row[0]]) - margin(joint, [1, 0])
        np.testing.assert_allclose(slope, residual[:, :, None] * x, atol=1e-12)


def test_tables_are_added_or_replaced_on_the_host():
    extra = np.array([[0, 1], [2, 0]])
    assert SMALL.with_table(("c", "a"), extra).terms == [("a", "b"), ("a", "c"), ("b", "c")]
    joint, _ = conditional(energies(SIZES, [*TABLES, ((2, 0), extra), ((1,), np.arange(3))]), [])
    changed = SMALL.with_table(("c", "a"), extra).with_table("b", [0, 1, 2], add=True)
    np.testing.assert_allclose(changed.marginal(list("abc")), joint.ravel())
    without_ising = MODEL.with_table((0, 1, 2), np.zeros((2, 3, 2)))
    assert [type(batch).__name__ for batch in without_ising.factors].count("AgreementFactors") == 0
    assert without_ising.marginal([0, 1])[1, 2] == 0
    with pytest.raises(ValueError, match=r"shape \(2, 2\), but the levels call for \(2, 3\)"):
        SMALL.with_table(("a", "b"), extra)


@pytest.mark.parametrize("sweeps", [None, 30])
def test_samples_under_jit_follow_the_distribution(sweeps):
    given = np.array([-1, -1, 1, -1, -1, -1, -1])
    sample = jax.jit(lambda model, key, given: model.traceable.sample(key, 20_000, given, sweeps=sweeps))
    counts, (joint, _) = np.zeros(ENERGY.shape), conditional(ENERGY, given)
    np.add.at(counts, tuple(np.asarray(sample(MODEL, jax.random.key(0), given)).T), 1)
    assert counts[joint == 0].sum() == 0
    np.testing.assert_allclose(margin(counts, [0, 1, 4]) / 20_000, margin(joint, [0, 1, 4]), atol=0.012)
    assert (sample(MODEL, jax.random.key(0), np.array([1, 2, 1, -1, -1, -1, -1])) == -1).all()


def test_float32_weights_stay_float32(x64):
    model = jax.tree.map(lambda weights: weights.astype(np.float32), MODEL)
    codes = MODEL.encode(MODEL.sample(3, seed=0))

    def answers(model):
        own = model.traceable
        return own.log_prob(codes), own.marginal(0), own.marginals(), own.entropy()

    assert {answer.dtype.name for answer in jax.eval_shape(answers, model)} == {"float32"}


def test_bad_codes_give_nan_and_bad_shapes_an_error():
    codes = jnp.array([[0, 2, 1], [0, 3, 1], [0, -1, 1]])
    scores = jax.jit(lambda codes: (SMALL.traceable.log_prob(codes), SMALL.traceable.pseudo_log_prob(codes)))(
        codes
    )
    row = SMALL.decode(codes[:1])
    np.testing.assert_allclose(scores[0], [SMALL.log_prob(row)[0], np.nan, np.nan], rtol=1e-5)
    np.testing.assert_allclose(scores[1], [SMALL.pseudo_log_prob(row)[0], np.nan, np.nan], rtol=1e-5)
    with pytest.raises(ValueError, match=r"3 codes on its last axis.*model\.encode"):
        SMALL.traceable.log_prob(np.zeros((2, 4), int))


def test_known_evidence_narrows_a_wide_model():
    model, _ = dense_model(40)
    with pytest.raises(ValueError, match="too densely linked"):
        jax.jit(lambda model: model.traceable.log_partition())(model)
    given = np.r_[-1, -1, np.ones(38, int)]
    shares = jax.jit(lambda model: model.traceable.marginal(0, given))(model)
    np.testing.assert_allclose(shares, model.marginal(0, dict.fromkeys(range(2, 40), 1)), rtol=1e-5)


def test_a_dense_model_survives_masks_in_float32():
    sizes = (2, 3, 1, 2, 2, 4, 2, 2)
    tables = random_tables(sizes, [*combinations(range(8), 2), *combinations(range(8), 3)], 0, 0.2)
    mask = np.array([[0, -1e9, 0], [-np.inf, 0, 0]])

    def total(mask):
        return build(sizes, tables).with_table((0, 1), mask, add=True).traceable.log_partition()

    energy = energies(sizes, [*tables, ((0, 1), mask)])
    value, slope = jax.jit(jax.value_and_grad(total))(mask)
    assert float(value) == pytest.approx(np.logaddexp.reduce(energy, axis=None), abs=1e-5)
    np.testing.assert_allclose(slope, margin(conditional(energy, [])[0], [0, 1]), atol=1e-6)
    assert len(merged(build(sizes, tables)._graph()).starts) == 1


def test_a_model_trains_inside_a_module():
    class Network(eqx.Module):
        head: eqx.Module

    target = build(SIZES, random_tables(SIZES, [(0, 1), (1, 2)], 1), names="abc")
    states = np.indices(SIZES).reshape(3, -1).T
    shares, traces = target.marginal(list("abc")).to_numpy(), []

    @eqx.filter_jit
    def step(network):
        traces.append(1)
        slopes = eqx.filter_grad(lambda network: network.head.traceable.log_prob(states) @ shares)(network)
        return eqx.apply_updates(network, slopes)

    network = Network(jax.device_put(SMALL))
    for _ in range(500):
        network = step(network)
    np.testing.assert_allclose(network.head.marginal(list("abc")), shares, atol=1e-4)
    assert len(traces) == 1


def test_a_static_mask_narrows_a_wide_model_for_traced_rows(x64):
    model, _ = dense_model(40)
    rows = np.random.default_rng(0).integers(2, size=(3, 40))

    @jax.jit
    def answers(model, rows):
        rest = model.traceable.observing(np.arange(40) >= 2)
        return rest.conditional_log_prob(rows), jax.vmap(lambda row: rest.marginal([0, 1], row))(rows)

    rows[2, 5] = -1
    scores, shares = answers(model, rows)
    for row, score, table in zip(rows[:2], scores, shares, strict=False):
        expected = model.marginal([0, 1], dict(list(enumerate(row))[2:]))
        np.testing.assert_allclose(table.ravel(), expected)
        assert np.exp(score) == pytest.approx(expected[row[0], row[1]])
    assert np.isnan(scores[2])
    assert np.isnan(shares[2]).all()


def test_chains_go_on_from_given_states():
    sticky = build((2, 2, 2), [((0, 1), 30 * np.eye(2)), ((1, 2), np.eye(2))])
    start = np.repeat([[1, 1, 0], [0, 0, -1], [0, 2, 0]], 2000, axis=0)
    ends = jax.jit(lambda start: sticky.traceable.sample(jax.random.key(0), 6000, sweeps=5, start=start))(
        start
    )
    np.testing.assert_array_equal(ends[:4000, :2], start[:4000, :2])
    assert np.mean(ends[:4000, 1] == ends[:4000, 2]) == pytest.approx(np.e / (1 + np.e), abs=0.03)
    assert (ends[4000:] == -1).all()
