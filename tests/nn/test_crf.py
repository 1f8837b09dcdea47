"""The CRF layer's queries, against enumeration."""

from itertools import combinations, pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

import jaxhllm as hllm
from jaxhllm.factors.tensors import unpack_tables
from jaxhllm.model.conditional import _key
from tests.oracles import states_of

pytestmark = pytest.mark.usefixtures("x64")

KEY, FEATURES = jax.random.key(0), np.array([0.5, -1.0])
HEADS = {
    "enumeration": {"sizes": (2, 3, 1, 2), "max_order": 3, "feature_terms": True},
    "products": {"sizes": (2,) * 7, "parameterization": "weighted_ising"},
    "elimination": {"sizes": (3, *[2] * 11), "terms": list(pairwise(range(12)))},
}


@pytest.fixture(autouse=True)
def strict_ranks():
    with jax.numpy_rank_promotion("raise"):
        yield


def random_head(scale=1.0, **options):
    random = np.random.default_rng(0)
    head = hllm.nn.CRF(in_features=2, key=KEY, **options)
    return jax.tree.map(lambda leaf: jnp.asarray(scale * random.normal(size=leaf.shape), leaf.dtype), head)


def log_joint(head):
    """By adding up the tables at every state, on the host."""
    sizes = head.variables.sizes
    states, tables = states_of(sizes), unpack_tables(head.model(FEATURES).factors, sizes)
    return states, log_softmax(sum(table[tuple(states[:, term].T)].astype(float) for term, table in tables))


def marginals_of(states, logs):
    return np.array([np.bincount(column, np.exp(log_softmax(logs)), states.max() + 1) for column in states.T])


def pseudo_of(states, logs, labels):
    differ = states != labels
    own = logs[~differ.any(axis=1)][0]
    return [own - logsumexp(logs[differ.sum(axis=1) == column]) for column in differ.T]


@pytest.mark.parametrize("name", HEADS)
def test_queries_match_enumeration(name):
    head = random_head(**HEADS[name])
    assert head.inference == name.replace("products", "enumeration")
    states, logs = log_joint(head)
    gappy = np.where(np.arange(states.shape[1]) % 2, -1, states[-2])
    agree = ((states == gappy) | (gappy < 0)).all(axis=1)

    @jax.jit
    def answers(head, rows):
        scores = jax.vmap(head.log_prob, (None, 0))(FEATURES, rows)
        return scores, head.marginals(FEATURES, rows[1]), head.mode(FEATURES)

    scores, marginals, mode = answers(head, np.stack([states[-2], gappy, 0 * gappy - 1, gappy + 3]))
    np.testing.assert_allclose(scores, [logs[-2], logsumexp(logs[agree]), 0, np.nan], atol=1e-12)
    np.testing.assert_allclose(marginals, marginals_of(states, np.where(agree, logs, -np.inf)), atol=1e-12)
    np.testing.assert_array_equal(mode, states[logs.argmax()])
    pseudo = jax.jit(lambda head: head.pseudo_log_prob(FEATURES, states[-2]))(head)
    assert pseudo == pytest.approx(sum(pseudo_of(states, logs, states[-2])))


def test_the_penalty_is_the_papers():
    head = random_head(sizes=(2, 3, 2), max_order=3)
    squares = {
        term: np.sum(table**2) for term, table in unpack_tables(head.model(FEATURES).factors, (2, 3, 2))
    }
    groups = (sum(squares[outer] for outer in squares if set(term) <= set(outer)) for term in head.terms)
    expected = sum(
        2 ** (len(term) - 2) * np.sqrt(group) for term, group in zip(head.terms, groups, strict=True)
    )
    assert jax.jit(head.penalty)() == pytest.approx(expected)
    assert not jax.jit(jax.grad(hllm.nn.CRF.penalty))(jax.tree.map(np.zeros_like, head)).weights.any()


@pytest.mark.parametrize("method", ["exact", "approximate"])
def test_draws_and_estimates_follow_the_distribution(method):
    head = random_head(sizes=(2, 3, 2), max_order=3, method=method)
    states, logs = log_joint(head)
    keys, gappy = jax.random.split(KEY, 4000), np.array([1, -1, 0])

    def share(head):
        return head.marginals(FEATURES, chains=4000)[0, 1]

    @jax.jit
    def answers(head):
        draws = jax.vmap(head.sample, (None, 0))(FEATURES, keys)
        scores = jax.vmap(lambda key: head.pseudo_log_prob(FEATURES, gappy, key=key))(keys)
        return draws, head.mode(FEATURES, chains=16), jax.value_and_grad(share)(head), scores.mean()

    draws, mode, (value, slope), score = answers(head)
    counts = np.bincount(np.ravel_multi_index(np.transpose(draws), (2, 3, 2)), minlength=12)
    np.testing.assert_allclose(counts / 4000, np.exp(logs), atol=0.03)
    np.testing.assert_array_equal(mode, states[logs.argmax()])
    assert value == pytest.approx(marginals_of(states, logs)[0, 1], abs=0.02)
    # The derivative in a level's bias is the covariance with that level's indicator.
    covariance = np.cov(states[:, 0] == 1, states[:, 2] == 1, aweights=np.exp(logs), ddof=0)[0, 1]
    assert slope.bias[-1] == pytest.approx(covariance, abs=0.01)
    completions = np.flatnonzero((states[:, 0] == 1) & (states[:, 2] == 0))
    observed = [sum(pseudo_of(states, logs, states[row])[::2]) for row in completions]
    assert score == pytest.approx(np.average(observed, weights=np.exp(logs[completions])), abs=0.05)


def test_an_approximate_layer_estimates_the_log_probability_and_trains_by_the_pseudo_likelihood():
    head = random_head(sizes=(2, 3, 2), max_order=3, method="approximate")
    (states, logs), labels = log_joint(head), np.array([1, 2, 0])

    @jax.jit
    def answers(head):
        rows = np.array([labels, [1, -1, 0], [1, 3, 0]])
        scores = jax.vmap(lambda row: head.log_prob(FEATURES, row, chains=2000))(rows)
        return scores, jax.value_and_grad(hllm.nn.CRF.log_prob)(head, FEATURES, labels)

    scores, (value, slope) = answers(head)
    agree = (states[:, 0] == 1) & (states[:, 2] == 0)
    np.testing.assert_allclose(scores, [logs[agree][2], logsumexp(logs[agree]), np.nan], atol=0.03)
    assert value == pytest.approx(sum(pseudo_of(states, logs, labels)))
    assert abs(value - logs[agree][2]) > 0.2
    shifted = eqx.tree_at(lambda head: head.weights, head, head.weights + 1e-6)
    rise = sum(pseudo_of(*log_joint(shifted), labels)) - float(value)
    assert slope.weights.sum() == pytest.approx(rise / 1e-6, rel=1e-4)


def test_examples_with_one_hot_features_do_not_share_their_draws():
    keys = jax.jit(jax.vmap(lambda features: jax.random.key_data(_key(None, features))))(np.eye(50))
    assert len(np.unique(keys, axis=0)) == 50


def test_a_fraction_is_no_given_label():
    head, given = hllm.nn.CRF([2, 2], 2, terms=[], key=KEY), np.array([[0.7, np.nan], [1.0, np.nan]])
    fraction, whole = jax.vmap(head.marginals, (None, 0))(FEATURES, given)
    assert np.isnan(fraction).all()
    assert whole[0].tolist() == [0, 1]


def test_a_wide_layer_falls_back_and_is_exact_again_once_sparse():
    head = hllm.nn.CRF([2] * 24, 2, key=KEY)
    assert not head.exact
    labels = np.arange(24) % 2
    sparse = head.with_terms(head.active_terms)
    assert (sparse.exact, sparse.terms) == (True, [])
    # With no terms the pseudo-likelihood is the likelihood.
    expected = head.model(FEATURES).log_prob(labels[None])[0]
    assert jax.jit(lambda head: head.log_prob(FEATURES, labels))(head) == pytest.approx(expected)
    # One chain of one sweep is far from the mode, and the climb must do the rest.
    mode = head.model(FEATURES).most_probable()
    np.testing.assert_array_equal(head.mode(0.01 * FEATURES, chains=1, sweeps=1), mode)
    with pytest.raises(ValueError, match="too densely for method='exact'"):
        hllm.nn.CRF([2] * 24, 2, method="exact", key=KEY)


@pytest.mark.parametrize("labels", [6, 9])
def test_large_weights_stay_finite_and_right_in_float32(labels):
    with jax.enable_x64(False):
        head = random_head(20.0, sizes=[2] * labels, terms=combinations(range(labels), 3))
        states, logs = log_joint(head)
        rows = np.stack([states[logs.argmin()], np.where(np.arange(labels) < 2, -1, states[logs.argmin()])])

        def total(head):
            scores = jax.vmap(head.log_prob, (None, 0))(FEATURES, rows)
            others = head.pseudo_log_prob(FEATURES, rows[0]) + head.marginals(FEATURES)[0, 0] + head.penalty()
            return scores.sum() + others, scores

        gradient, scores = jax.jit(jax.grad(total, has_aux=True))(head)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(
        scores, [logs.min(), logsumexp(logs[(states == rows[1])[:, 2:].all(axis=1)])], 1e-5
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_labels_may_be_named_and_the_weights_saved(tmp_path):
    sizes = {"mood": ["low", "high"], "tempo": 3, "loud": [False, True]}
    head = random_head(sizes=sizes, terms=[("loud", "mood")])
    model = head.model(FEATURES)
    assert head.terms == model.terms == [("mood", "loud")]
    assert model.marginal("mood").index.tolist() == ["low", "high"]
    assert "optimal" not in repr(model)
    eqx.tree_serialise_leaves(tmp_path / "head", head)
    blank = hllm.nn.CRF(sizes, 2, terms=head.terms, key=KEY)
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(tmp_path / "head", blank), head)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hllm.nn.CRF(6, 2, key=KEY), "list each label's number"),
        (lambda: hllm.nn.CRF([2, 0], 2, key=KEY), r"sizes\[1\]=0"),
        (lambda: hllm.nn.CRF([2, 2], 2, terms=[(0, 2)], key=KEY), "no column 2"),
        (lambda: hllm.nn.CRF([2] * 500, 2, max_order=4, key=KEY), "optim.grow"),
        (lambda: hllm.nn.CRF([2, 2], 2, key=KEY).mode(np.zeros((5, 2))), "jax.vmap"),
        (lambda: hllm.nn.CRF([2, 2], 2, key=KEY).log_prob(FEATURES, np.zeros(3, int)), "each of 2 labels"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
