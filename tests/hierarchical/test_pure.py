"""Problems and models as values: pure, stackable, and traced once for each shape."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxhllm as hllm
from tests.hierarchical.test_problem import HELD_OUT, TABLE, central_difference, problems
from tests.oracles import noisy_xor

pytestmark = pytest.mark.usefixtures("x64")


def test_the_gradient_of_a_query_in_lam_and_a_stack_of_models():
    problem, _ = problems()

    def model_at(lam):
        return problem.model(hllm.solve(problem, lam, tolerance=1e-11).params)

    def query(model):
        return (
            model.traceable.marginal(["a", "b"], np.array([-1, -1, 1, -1]))[2, 1] + model.traceable.entropy()
        )

    both = jax.jit(jax.value_and_grad(lambda lam: query(model_at(lam))))
    assert both(0.01)[1] == pytest.approx(
        central_difference(lambda lam: both(lam)[0], 0.01, step=1e-6), rel=1e-5
    )
    stack = jax.jit(jax.vmap(problem.model))(
        jnp.stack([hllm.solve(problem, lam).params for lam in (0.1, 0.01)])
    )
    second = jax.tree.map(lambda weights: np.asarray(weights)[1], stack)
    fitted = hllm.fit(TABLE, counts="count", max_order=3, lam=0.01)
    np.testing.assert_allclose(second.log_prob(TABLE), fitted.log_prob(TABLE), atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"parameterization": "weighted_ising"},
        {"tally": 1, "impossible": [{"a": 0, "b": 0}]},
        {"ordinal": ["a"], "degree": 1},
        {"features": np.random.default_rng(0).normal(size=(16, 2)), "feature_terms": True},
    ],
    ids=["ising", "tally", "ordinal", "features"],
)
def test_the_model_of_any_params_has_the_problems_loss(options):
    table = TABLE.query("a > 0").drop(columns="count").astype({"a": pd.CategoricalDtype([0, 1, 2])})
    problem = hllm.Problem(table, max_order=3, **options)
    params, codes = (
        np.random.default_rng(0).normal(size=problem.initial_params().shape),
        problem.encode(table),
    )

    @jax.jit
    def losses(params, codes):
        model, features = problem.model(params), options.get("features")
        scores = (
            model.traceable.log_prob(codes) if features is None else jax.vmap(model.log_prob)(features, codes)
        )
        return -scores.mean(), problem.with_codes(codes, features=features).mean_loss(params)

    np.testing.assert_allclose(losses(params, codes), problem.mean_loss(params))
    assert np.isnan(losses(params, codes - 1)[1])


def test_twenty_problems_or_models_of_one_shape_are_traced_once():
    traces = []

    @jax.jit
    def model_of(problem):
        traces.append("problem")
        return problem.model(problem.initial_params()), problem.mean_loss(problem.initial_params())

    @jax.jit
    def score(model, codes):
        traces.append("model")
        return model.traceable.energy(codes)

    for seed in range(20):
        random = np.random.default_rng(seed)
        table = (random.random((400, 8)) < random.uniform(0.2, 0.8, 8)).astype(int)
        model, loss = model_of(hllm.Problem(table, max_order=2))
        assert model.marginal(3)[1] == pytest.approx(table[:, 3].mean())
        assert -model.log_prob(table).mean() == pytest.approx(float(loss))
        report = hllm.Report(objective=seed, converged=True, loss="exact", observations=400)
        score(hllm.Model(model.variables, jax.device_get(model.factors), report), table)
    assert traces == ["problem", "model"]


def test_a_report_stays_only_with_the_weights_that_it_describes():
    problem, held_out = problems()
    first, second = (hllm.as_model(held_out, hllm.solve(held_out, lam)) for lam in (0.002, 0.0021))
    assert first.report.observations == HELD_OUT["count"].sum()
    assert jax.tree.map(lambda weights: weights, first).report == first.report
    doubled = jax.jit(lambda model: jax.tree.map(lambda weights: 2 * weights, model))
    for changed in (doubled(first), doubled(second), first.with_table("b", np.ones(2), add=True)):
        assert not changed.report.converged
        assert "optimal" not in repr(changed)
    assert "optimal" in repr(first)
    assert len({first, first}) == 1
    assert jax.jit(problem.mean_loss)(problem.initial_params()) == problem.mean_loss(problem.initial_params())


def test_the_pseudo_likelihood_takes_missing_cells():
    whole = noisy_xor(4, rows=3000)
    gappy = whole.mask(np.random.default_rng(0).random(whole.shape) < 0.2)
    problem = hllm.Problem(gappy, max_order=3, loss="pseudo")
    solution = hllm.solve(problem, 0.001)
    # Filling the gaps at random would make the parity hold in under three rows in four.
    parity = hllm.as_model(problem, solution).marginal(["x0", "x1", "x2"])
    held = (whole["x0"] ^ whole["x1"] == whole["x2"]).mean()
    assert parity[[a ^ b == c for a, b, c in parity.index]].sum() == pytest.approx(held, abs=0.03)
    loss = problem.mean_loss(solution.params)
    assert problem.with_data(gappy).mean_loss(solution.params) == pytest.approx(float(loss), abs=0.05)
    assert problem.with_weights(np.ones(3000)).mean_loss(solution.params) == pytest.approx(float(loss))
