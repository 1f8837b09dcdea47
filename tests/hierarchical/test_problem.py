"""`Problem` and `solve` under the caller's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhllm as hllm
from tests.oracles import convex_optimum, noisy_xor, random_counts

pytestmark = pytest.mark.usefixtures("x64")

TABLE = random_counts((3, 2, 2, 2), seed=1, rows=800)
HELD_OUT = TABLE.assign(count=np.random.default_rng(0).poisson(TABLE["count"] + 2))
KERNELS = {
    "exact": {"loss": "exact"},
    "pseudo": {"loss": "pseudo"},
    "wide": {"loss": "pseudo", "devices": jax.devices()[:1]},
}


def problems(**options):
    problem = hllm.Problem(TABLE, counts="count", max_order=3, **options)
    return problem, problem.with_data(HELD_OUT, counts="count")


def central_difference(function, x, direction=1.0, step=1e-4):
    return float(function(x + step * direction) - function(x - step * direction)) / (2 * step)


@pytest.mark.parametrize("x64_on", [False, True], ids=["float32", "float64"])
@pytest.mark.parametrize("loss", ["exact", "pseudo"])
def test_solve_under_jit_vmap_and_scan(x64_on, loss):
    lams = [0.5, 0.03, 0.003]
    best = [convex_optimum(TABLE, lam, loss=loss, max_order=3) for lam in lams]
    with jax.enable_x64(x64_on):
        problem, _ = problems(loss=loss)
        swept = jax.jit(jax.vmap(hllm.solve, in_axes=(None, 0)))(problem, jnp.array(lams))

        def warm(start, lam):
            solution = hllm.solve(problem, lam, start=start)
            return solution.params, solution

        _, scanned = jax.lax.scan(warm, problem.initial_params(), jnp.array(lams))
    for solutions in (swept, scanned):
        assert solutions.params.dtype == (np.float64 if x64_on else np.float32)
        assert solutions.converged.all()
        np.testing.assert_allclose(solutions.objective, best, rtol=1e-7 if x64_on else 2e-6)


@pytest.mark.parametrize(
    "options",
    [*KERNELS.values(), {"penalty": "ridge"}, {"penalty": "group", "parameterization": "ising"}],
    ids=[*KERNELS, "ridge", "group"],
)
def test_gradient_in_lam_matches_central_differences(options):
    problem, held_out = problems(**options)

    def score(log_lam):
        return held_out.mean_loss(hllm.solve(problem, jnp.exp(log_lam), tolerance=1e-11).params)

    for log_lam in np.log([0.03, 0.003]):
        assert jax.grad(score)(log_lam) == pytest.approx(central_difference(score, log_lam), rel=1e-5)


def test_gradient_in_term_weights_and_row_weights():
    problem, held_out = problems()
    rng = np.random.default_rng(0)

    def score(weights):
        by_order, by_term, by_row = jnp.split(weights, [2, 2 + len(problem.terms)])
        solution = hllm.solve(
            problem.with_weights(by_row),
            0.004,
            term_weights=by_order[problem.orders - 2] * by_term,
            tolerance=1e-11,
        )
        return held_out.mean_loss(solution.params) + solution.objective

    weights = np.concatenate([rng.uniform(0.7, 1.3, 2 + len(problem.terms)), TABLE["count"] + 1.0])
    gradient = jax.jit(jax.grad(score))(weights)
    for part in (slice(0, 2), slice(2, 12), slice(12, None)):
        direction = np.zeros(len(weights))
        direction[part] = rng.normal(size=direction[part].shape)
        assert gradient @ direction == pytest.approx(central_difference(score, weights, direction), rel=1e-5)
    assert jax.jvp(score, (weights,), (direction,))[1] == pytest.approx(float(gradient @ direction))


def test_a_zero_pair_under_a_triple_still_moves():
    cells = np.array([[a, b, c] for a in (0, 1) for b in (0, 1) for c in (0, 1)])
    counts = np.where(cells.sum(axis=1) % 2, 10.0, 90.0)
    problem = hllm.Problem(cells, counts=counts, parameterization="contrast")
    assert np.abs(problem.term_norms(hllm.solve(problem, 0.01, tolerance=1e-13).params)[:3]).max() < 1e-12
    held_out = problem.with_data(cells, np.arange(8.0) ** 2)

    def score(weights):
        return held_out.mean_loss(hllm.solve(problem.with_weights(weights), 0.01, tolerance=1e-12).params)

    direction = 1.0 * (cells[:, 0] == cells[:, 1])
    assert jax.grad(score)(counts) @ direction == pytest.approx(
        central_difference(score, counts, direction, 1e-2), rel=1e-5
    )


@pytest.mark.parametrize("x64_on", [False, True], ids=["float32", "float64"])
def test_gradients_are_finite_at_zero_and_above_the_largest_lam(x64_on):
    with jax.enable_x64(x64_on):
        problem = hllm.Problem(TABLE.assign(count=TABLE["count"] + 1), counts="count", max_order=3)
        held_out = problem.with_data(HELD_OUT, counts="count")
        gradients = jax.vmap(jax.grad(lambda lam: held_out.mean_loss(hllm.solve(problem, lam).params)))(
            jnp.array([0.0, 0.003, 5.0])
        )
    assert np.isfinite(gradients).all()
    assert gradients[1] != 0
    assert gradients[2] == 0


def test_row_weights_equal_counts_and_a_mask_equals_forbidding():
    problem, held_out = problems()
    np.testing.assert_allclose(
        hllm.solve(problem.with_weights(HELD_OUT["count"].to_numpy()), 0.01).objective,
        hllm.solve(held_out, 0.01).objective,
    )
    masked = hllm.solve(problem, 0.002, mask=np.array([term != ("a", "c") for term in problem.terms]))
    forbidden = hllm.fit(TABLE, counts="count", lam=0.002, max_order=3, forbidden=[("a", "c")])
    assert masked.objective == pytest.approx(forbidden.report.objective, rel=1e-10)
    model = hllm.as_model(problem, masked)
    assert model.terms == forbidden.terms
    assert held_out.mean_loss(masked.params) == pytest.approx(
        -np.average(model.log_prob(TABLE), weights=HELD_OUT["count"])
    )


def test_a_traced_negative_lam_gives_nan():
    solution = jax.jit(hllm.solve)(problems()[0], -0.01)
    assert np.isnan(solution.objective)
    assert not solution.converged


def test_problems_that_cannot_be_built_are_refused():
    with pytest.raises(ValueError, match="Lower max_order"):
        hllm.Problem(noisy_xor(100, rows=50), max_order=4)
    with pytest.raises(ValueError, match="one for each"):
        problems()[0].with_weights(np.ones(3))


OPTIMIZERS = {
    "sgd": lambda problem: optax.chain(optax.sgd(0.5), hllm.optim.hierarchical_prox(problem, 0.01, 0.5)),
    "momentum": lambda problem: optax.chain(
        optax.ema(0.9), optax.sgd(2.0), hllm.optim.hierarchical_prox(problem, 0.01, 2.0)
    ),
    "adam": lambda problem: hllm.optim.proximal_adam(problem, 0.01, 0.05),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("penalty", ["hierarchical", "ridge"])
def test_optax_reaches_the_batch_optimum_with_exact_zeros(name, penalty):
    problem, _ = problems(penalty=penalty)
    optimizer, start = OPTIMIZERS[name](problem), problem.initial_params() + 0.1

    def step(_, carry):
        params, state = carry
        updates, state = optimizer.update(jax.grad(problem.mean_loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    params, _ = jax.lax.fori_loop(0, 10_000, step, (start, optimizer.init(start)))
    norms, batch = problem.term_norms(params), problem.term_norms(hllm.solve(problem, 0.01).params)
    np.testing.assert_allclose(norms, batch, atol=1e-5)
    np.testing.assert_array_equal(norms == 0, batch == 0)
    assert (batch == 0).any() == (penalty == "hierarchical")


@pytest.mark.parametrize("name", ["sgd", "adam"])
@pytest.mark.parametrize("wrapper", ["masked", "multi_transform"])
def test_optax_inside_a_larger_pytree_takes_the_same_steps(name, wrapper):
    problem, _ = problems()
    alone, start = OPTIMIZERS[name](problem), problem.initial_params() + 0.1
    if wrapper == "masked":
        rest = optax.masked(optax.sgd(0.25), {"head": False, "net": True})
        wrapped = optax.chain(optax.masked(alone, {"head": True, "net": False}), rest)
    else:
        rules = {"penalised": alone, "plain": optax.sgd(0.25), "unused": alone}
        wrapped = optax.multi_transform(rules, {"head": "penalised", "net": "plain"})

    def trained(optimizer, loss, params):
        def step(_, carry):
            updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, 5, step, (params, optimizer.init(params)))[0]

    both = {"head": start, "net": jnp.ones((2, 3))}
    together = trained(
        wrapped, lambda params: problem.mean_loss(params["head"]) + jnp.sum(params["net"] ** 2), both
    )
    np.testing.assert_allclose(together["head"], trained(alone, problem.mean_loss, start), atol=1e-12)
    np.testing.assert_allclose(together["net"], 0.5**5)
    with pytest.raises(ValueError, match=r"shape \(2, 3\).*optax.masked"):
        alone.init(both)
