"""Fits reach the optimum of the stated objective, whatever the options and the kernel."""

import os
import subprocess
import sys
from itertools import combinations

import jax
import numpy as np
import pandas as pd
import pytest

import jaxhllm as hllm
from jaxhllm.factors.tensors import unpack_tables
from tests.oracles import convex_optimum, expand, noisy_xor, pseudo_from_joint, random_counts

TABLE = random_counts((3, 2, 4, 2), seed=1)
PARAMETERIZATIONS = ["full", "contrast", "weighted_ising", "ising"]


def fit(table=TABLE, lam=0.004, **options):
    return hllm.fit(table, lam=lam, counts="count", **options)


@pytest.mark.parametrize("parameterization", PARAMETERIZATIONS)
@pytest.mark.parametrize("loss", ["exact", "pseudo"])
def test_objective_matches_cvxpy(loss, parameterization):
    for lam in (0.03, 0.0005):
        model = fit(lam=lam, loss=loss, parameterization=parameterization)
        best = convex_optimum(TABLE, lam, loss=loss, parameterization=parameterization)
        assert model.report.objective == pytest.approx(best, rel=1e-7)
        assert (model.report.converged, model.report.proved, model.report.loss) == (True, "all terms", loss)
    assert len(model.terms[-1]) > 2


@pytest.mark.parametrize("parameterization", PARAMETERIZATIONS)
def test_the_kernel_for_wide_tables_matches_cvxpy(parameterization):
    # Naming devices selects matrix products over rows, however few the states are.
    model = fit(lam=0.002, loss="pseudo", parameterization=parameterization, devices=jax.devices()[:1])
    best = convex_optimum(TABLE, 0.002, loss="pseudo", parameterization=parameterization)
    assert model.report.objective == pytest.approx(best, rel=1e-7)


def test_the_wide_kernel_with_very_unequal_levels():
    table = random_counts((21, 2, 3, 2), seed=2, rows=20_000)
    model = fit(table, loss="pseudo", lam=0.001, devices=jax.devices()[:1])
    assert model.report.objective == pytest.approx(convex_optimum(table, 0.001, loss="pseudo"), rel=1e-7)
    assert len(model.terms[-1]) > 2


def test_few_pairs_go_through_tiles_to_the_same_optimum():
    # Two dependent columns among 400 that are far too weak to enter.
    bits = np.random.default_rng(0).integers(2, size=(500, 400))
    bits[:400, 1] = bits[:400, 0]
    model, alone = (hllm.fit(own, lam=0.25, loss="pseudo", max_order=2) for own in (bits, bits[:, :2]))
    shares = bits[:, 2:].mean(axis=0)
    entropy = -np.sum(shares * np.log(shares) + (1 - shares) * np.log(1 - shares))
    assert model.terms == alone.terms == [(0, 1)]
    assert model.report.objective == pytest.approx(alone.report.objective + entropy, abs=1e-6)


@pytest.mark.parametrize("penalty", ["group", "ridge"])
@pytest.mark.parametrize("max_order", [2, 3])
def test_baselines_match_cvxpy(penalty, max_order):
    options = {"loss": "exact", "penalty": penalty, "max_order": max_order}
    assert fit(**options).report.objective == pytest.approx(convex_optimum(TABLE, 0.004, **options), rel=1e-7)


@pytest.mark.parametrize("solver", ["spg", "accelerated", "quasi_newton", "two_metric"])
def test_all_solvers_find_the_same_model(solver):
    model = fit(solver=solver, loss="exact")
    assert model.report.objective == pytest.approx(convex_optimum(TABLE, 0.004, loss="exact"), rel=1e-7)
    assert (model.terms, model.report.solver) == (fit(loss="exact").terms, solver)


@pytest.mark.parametrize("seed", range(6))
def test_random_tables_lams_and_order_factors(seed):
    rng = np.random.default_rng(seed)
    table = random_counts((2,) * 5, seed, rows=int(rng.choice([60, 5000])), spread=rng.uniform(0.3, 1.2))
    lam, factor = 10 ** rng.uniform(-3.3, -1.3), rng.choice([1.0, 2.0, 3.0])
    model = fit(table, lam, order_factor=factor)
    assert model.report.objective == pytest.approx(
        convex_optimum(table, lam, loss="exact", order_factor=factor), rel=1e-6
    )
    assert all(
        face in model.terms
        for term in model.terms
        if len(term) > 2
        for face in combinations(term, len(term) - 1)
    )


@pytest.mark.parametrize("loss", ["exact", "pseudo"])
def test_the_models_own_tables_give_its_objective(loss):
    model = fit(loss=loss)
    log_joint = model.log_prob(TABLE).to_numpy()
    assert np.exp(log_joint).sum() == pytest.approx(1)
    np.testing.assert_allclose(
        model.pseudo_log_prob(TABLE), pseudo_from_joint(log_joint.reshape(3, 2, 4, 2)).ravel()
    )
    tables = {term: table for term, table in unpack_tables(model.factors, (3, 2, 4, 2)) if len(term) > 1}
    penalty = sum(
        2 ** (len(term) - 2)
        * np.sqrt(sum(np.sum(table**2) for other, table in tables.items() if set(term) <= set(other)))
        for term in tables
    )
    scores = log_joint if loss == "exact" else model.pseudo_log_prob(TABLE)
    assert model.report.objective == pytest.approx(
        0.004 * penalty - np.average(scores, weights=TABLE["count"])
    )


def test_every_term_is_printed_with_its_strength():
    model = fit()
    assert list(model.strengths) == model.terms
    assert f"{model.strengths['a', 'c']:.4f}  a : c" in repr(model)


@pytest.mark.parametrize("columns", [8, 100])
def test_the_default_search_finds_a_pure_triple(columns):
    model = hllm.fit(noisy_xor(columns), lam=0.03 if columns == 8 else 0.08)
    assert model.terms == [("x0", "x1"), ("x0", "x2"), ("x1", "x2"), ("x0", "x1", "x2")]
    assert model.report.search == ("global" if columns == 8 else "extended")


def test_what_each_search_finds_and_proves():
    table = noisy_xor(8)
    boundary, extended = (hllm.fit(table, lam=0.03, search=search) for search in ("boundary", "extended"))
    assert boundary.terms == []
    assert "sub-terms are all active" in boundary.report.proved
    assert extended.terms[-1] == ("x0", "x1", "x2")
    assert extended.report.objective == pytest.approx(hllm.fit(table, lam=0.03).report.objective)
    assert extended.report.objective < boundary.report.objective


def test_there_is_no_cap_on_the_order():
    # Every state with an even sum over six of the columns occurs equally often, so no other term has any strength.
    states = np.indices((2,) * 8).reshape(8, -1).T
    bits = states[states[:, :6].sum(axis=1) % 2 == 0].repeat(30, axis=0)
    # The term's 64 weights are ±t, and lie in groups whose factors add up to 179. So 1 - tanh(t) = 179 * 8 * lam.
    odd = 179 * 8 * 1e-4 / 2
    information = np.log(2) + odd * np.log(odd) + (1 - odd) * np.log(1 - odd)
    strength = hllm.fit(bits, lam=1e-4).strengths[0, 1, 2, 3, 4, 5]
    assert strength == pytest.approx(np.sqrt(2 * information), abs=1e-5)
    assert hllm.fit(bits, lam=1e-4, max_order=5).terms == []


def test_a_wide_global_search_agrees_with_the_search_over_all_states():
    table = expand(random_counts((2,) * 9, seed=3, spread=0.3))
    options = {"lam": 0.006, "loss": "pseudo", "max_order": 4, "search": "global"}
    wide, narrow = hllm.fit(table, devices=jax.devices()[:1], **options), hllm.fit(table, **options)
    assert wide.report.proved == "all terms up to order 4"
    assert wide.report.objective == pytest.approx(narrow.report.objective, rel=1e-10)
    assert wide.terms == narrow.terms
    assert len(wide.terms[-1]) == 4


def test_a_fit_in_mixed_precision_keeps_its_accuracy():
    table = pd.concat(
        [
            expand(random_counts((2,) * 6, seed, rows=3000))
            .sample(frac=1, random_state=seed, ignore_index=True)
            .add_suffix(str(seed))
            for seed in range(5)
        ],
        axis=1,
    )
    quick, tight = (hllm.fit(table, lam=0.02, tolerance=tolerance) for tolerance in (None, 1e-8))
    assert quick.report.objective == pytest.approx(tight.report.objective, rel=1e-7)


def test_rows_counts_and_orders_do_not_matter():
    model, rows = fit(), expand(TABLE)
    shuffled = rows.sample(frac=1, random_state=0)[["c", "a", "d", "b"]]
    relabelled = rows.assign(a=pd.Categorical(rows["a"], categories=[2, 0, 1]))
    for other in (
        hllm.fit(shuffled, lam=0.004),
        hllm.fit(relabelled, lam=0.004),
        fit(TABLE.assign(count=TABLE["count"] * 1e6)),
    ):
        assert set(map(frozenset, other.terms)) == set(map(frozenset, model.terms))
        np.testing.assert_allclose(other.log_prob(TABLE), model.log_prob(TABLE), atol=1e-5)
    assert hllm.fit(shuffled, lam=0.004).report == model.report


def test_flipping_binary_columns_gives_the_same_terms():
    table = expand(random_counts((2,) * 5, seed=4))
    assert hllm.fit(table, lam=0.003).terms == hllm.fit(1 - table, lam=0.003).terms


def test_output_does_not_depend_on_the_hash_seed():
    script = "import jaxhllm as h; m = h.fit(h.datasets.anes96().iloc[:, :5]); print(m, m.report, m.sample(3, seed=0))"
    runs = [
        subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | {"PYTHONHASHSEED": seed},
            capture_output=True,
            check=True,
        )
        for seed in ("1", "2")
    ]
    assert b"vote : party" in runs[0].stdout
    assert runs[0].stdout == runs[1].stdout


def test_a_fit_that_stops_early_says_so():
    with pytest.warns(hllm.ConvergenceWarning, match="did not converge") as caught:
        model = fit(max_steps=3)
    assert caught[0].filename == __file__
    assert (model.report.converged, model.report.proved) == (False, "no terms")
    assert "NOT CONVERGED" in repr(model)


def test_the_callers_precision_is_left_alone_and_does_not_matter():
    assert not jax.config.jax_enable_x64
    single = fit()
    assert not jax.config.jax_enable_x64
    with jax.enable_x64(True):
        assert fit().report == single.report


def test_more_states_than_a_float_can_count():
    table = np.random.default_rng(0).integers(2, size=(60, 1100))
    table[:, 1] = table[:, 0]
    assert hllm.fit(table, select="holdout", max_order=2).strengths[0, 1] > 0
    assert hllm.sweep(table, lams=[0.9], max_order=2)[0].terms == [(0, 1)]
    for options in ({"loss": "exact"}, {"search": "global"}, {"lam": 0}):
        with pytest.raises(ValueError, match="over 1e"):
            hllm.fit(table, **{"lam": 0.5} | options)


def test_levels_with_no_rows_add_no_degrees_of_freedom():
    declared = TABLE.assign(a=pd.Categorical(TABLE["a"], categories=range(5)))
    model = fit(declared, lam=0.03, max_order=2)
    parameters = 7 + sum((TABLE[a].max() * TABLE[b].max()) for a, b in model.terms)
    assert (model.report.parameters, model.report.df) == (parameters, 47 - parameters)


def test_strata_stay_a_variable_in_a_forced_term():
    assert ("a", "d") in fit(strata="d", forced=[("a", "d")]).terms
