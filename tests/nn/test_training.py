"""Training and growing CRF layers inside other trees."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhllm as hllm
from tests.conditional.test_crf import FEW, SIZES, conditional_optimum

pytestmark = pytest.mark.usefixtures("x64")

KEY = jax.random.key(0)


def mean_loss(head, X, Y):
    return -jax.vmap(head.log_prob)(X, Y).mean()


def trained(loss, optimizer, network, state, steps):
    def step(_, carry):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (network, state))


def parity(rows=600):
    """Label 2 is nearly the XOR of the first two, so no pair of them depends. Label 3 follows the feature."""
    random = np.random.default_rng(0)
    X, (a, b) = random.normal(size=(rows, 1)), random.integers(2, size=(2, rows))
    return X, np.stack(
        [a, b, a ^ b ^ (random.random(rows) < 0.1), X[:, 0] > random.logistic(size=rows)], axis=1
    )


@pytest.mark.parametrize("feature_terms", [False, True])
def test_adam_reaches_the_convex_optimum_and_leaves_the_rest_to_optax(feature_terms):
    head = hllm.nn.CRF(
        SIZES, 2, max_order=3, parameterization="contrast", feature_terms=feature_terms, key=KEY
    )
    network, schedule = {"heads": [head], "other": jnp.ones(3)}, optax.cosine_decay_schedule(0.1, 4000)

    def loss(network):
        return mean_loss(network["heads"][0], *FEW) + jnp.sum(jnp.sin(1e-3 * network["other"]))

    optimizer, plain = hllm.optim.adam(schedule, 0.04), optax.adam(schedule)
    network, _ = trained(loss, optimizer, network, optimizer.init(network), 4000)
    (head,) = network["heads"]
    objective = jax.jit(lambda head: mean_loss(head, *FEW) + 0.04 * head.penalty())(head)
    assert objective == pytest.approx(conditional_optimum(*FEW, 0.04, 0, "exact", feature_terms), rel=1e-6)
    assert 0 < len(head.active_terms) < len(head.terms)
    alone, _ = trained(
        lambda x: jnp.sum(jnp.sin(1e-3 * x)), plain, jnp.ones(3), plain.init(jnp.ones(3)), 4000
    )
    np.testing.assert_allclose(network["other"], alone, rtol=1e-10)


def test_growth_finds_a_pure_triple_and_keeps_the_state():
    (X, Y), lam = parity(), 0.02
    # Two layers of one structure must not be mixed up, in the network or in the optimiser's state.
    network = [hllm.nn.CRF([2] * 4, 1, terms=[(0, 3)], key=KEY)] * 2
    optimizer = optax.chain(optax.clip_by_global_norm(10.0), hllm.optim.adam(0.05, lam), optax.trace(0.0))

    def loss(network):
        return mean_loss(network[0], X, Y) + 0.01 * mean_loss(network[1], X, Y)

    network, state = trained(loss, optimizer, network, optimizer.init(network), 100)
    grown, kept = hllm.optim.grow(loss, network, state, lam=lam)
    assert (0, 1, 2) in grown[0].terms
    assert grown[1].terms == [(0, 3)]
    place, before, after = grown[0].terms.index((0, 3)), state[1].layers[0].adam, kept[1].layers[0].adam
    assert (after.step, after.square[place]) == (100, before.square[0])
    assert kept[2].trace[0].weights[place] == state[2].trace[0].weights[0]
    assert eqx.tree_equal(kept[1].plain, state[1].plain)

    grown, kept = trained(loss, optimizer, grown, kept, 1500)
    problem = hllm.Problem(Y, features=X, feature_ridge=0)
    best = hllm.solve(problem, lam)
    objective = jax.jit(lambda head: mean_loss(head, X, Y) + lam * head.penalty())(grown[0])
    assert objective == pytest.approx(float(best.objective), rel=1e-6)
    assert grown[0].active_terms == hllm.as_model(problem, best).intercept.terms
    assert hllm.optim.grow(loss, grown, kept, lam=lam, prune=True)[0][0].terms == grown[0].active_terms
    with pytest.raises(ValueError, match=r"optim\.grow"):
        optimizer.update(grown, state, grown)


def test_minibatches_leave_the_zeros_of_the_optimum():
    (X, Y), lam = parity(), 0.01
    head, optimizer = hllm.nn.CRF([2] * 4, 1, max_order=4, key=KEY), hllm.optim.adam(0.02, lam)

    def step(carry, batch):
        updates, state = optimizer.update(jax.grad(mean_loss)(carry[0], *batch), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    random = np.random.default_rng(0)
    rows = np.concatenate([random.permutation(600) for _ in range(40)]).reshape(-1, 20)
    (head, _), _ = jax.lax.scan(step, (head, optimizer.init(head)), (X[rows], Y[rows]))
    problem = hllm.Problem(Y, features=X, feature_ridge=0)
    assert head.active_terms == hllm.as_model(problem, hllm.solve(problem, lam)).intercept.terms
    assert len(head.active_terms) < len(head.terms)


@pytest.fixture
def nnx(monkeypatch):
    """Flax 0.12.12 imports a private table that JAX 0.12.2 no longer has. It only asks which types are in it."""

    class Registered:
        def __contains__(self, kind):
            return jax.tree_util.is_tree_node(kind)

    if not hasattr(jax._src.tree_util, "_registry"):
        monkeypatch.setattr(jax._src.tree_util, "_registry", Registered(), raising=False)
    from flax import nnx

    return nnx


def test_the_layer_trains_and_grows_in_flax_nnx(nnx):
    class Network(nnx.Module):
        def __init__(self, rngs):
            self.body = nnx.Linear(1, 3, param_dtype=float, rngs=rngs)
            self.head = nnx.Param(hllm.nn.CRF([2] * 4, 3, terms=[], key=rngs.params()))

    def loss(network, X, Y):
        return mean_loss(network.head.get_value(), network.body(X), Y)

    @nnx.jit
    def step(network, optimizer, X, Y):
        optimizer.update(network, nnx.grad(loss)(network, X, Y))

    X, Y = parity()
    network = Network(nnx.Rngs(0))
    optimizer = nnx.Optimizer(network, hllm.optim.adam(0.05, 0.03), wrt=nnx.Param)
    for epoch in range(8):
        if epoch == 2:
            network, optimizer = hllm.optim.grow(loss, network, optimizer, X, Y, lam=0.03)
        for rows in np.split(np.arange(600), 6):
            step(network, optimizer, X[rows], Y[rows])
    assert (0, 1, 2) in network.head.active_terms
    assert loss(network, X, Y) < 3 * np.log(2) + 0.5
