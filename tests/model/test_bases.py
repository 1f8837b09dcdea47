"""A model whose terms are weights in a basis answers as the same model in full tables does."""

from dataclasses import replace
from itertools import combinations

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import jaxhllm as hllm
from jaxhllm.data.variables import Variables
from jaxhllm.factors.tensors import ImpossibleCells, TallyFactors, pack_bases, pack_tables
from jaxhllm.losses import kernels
from jaxhllm.model.report import Report

REPORT = Report(objective=0.0, converged=True, loss="exact", observations=100)
SIZES, WIDTHS = (6, 2, 9, 3, 5), (2, 1, 4, 2, 3)


@pytest.fixture(scope="module")
def models():
    """The bases are not centred, and each term takes some first columns of them."""
    rng = np.random.default_rng(0)
    bases = [rng.normal(size=shape) for shape in zip(SIZES, WIDTHS, strict=True)]
    scopes = [*combinations(range(4), 2), (4, 0), (2, 0, 1), (1, 3, 4), (0, 2, 3, 4)]
    terms = [(term, rng.normal(0, 0.3, [rng.integers(WIDTHS[i]) + 1 for i in term])) for term in scopes]
    tables = [((i,), rng.normal(size=size)) for i, size in enumerate(SIZES)] + [((1, 3), np.eye(2, 3))]
    shares = {name: rng.dirichlet(np.full(size, 5)) for name, size in zip("abcde", SIZES, strict=True)}
    variables = Variables(tuple("abcde"), tuple(tuple(range(size)) for size in SIZES), frequencies=shares)
    full = []
    for term, table in terms:
        for i in term:
            table = np.tensordot(table, bases[i][:, : len(table)], (0, 1))
        full.append((term, table))
    return (
        hllm.Model(variables, [*pack_tables(tables), *pack_bases(terms, bases)], REPORT),
        hllm.Model(variables, pack_tables(tables + full), REPORT),
    )


@pytest.fixture(scope="module")
def rows(models):
    complete = models[1].sample(60, seed=0)
    return complete, complete.mask(np.random.default_rng(0).random(complete.shape) < 0.4)


@pytest.mark.parametrize(
    "query",
    [
        lambda model, complete, gappy: model.log_prob(gappy),
        lambda model, complete, gappy: model.log_prob(gappy[:1]),
        lambda model, complete, gappy: model.pseudo_log_prob(complete),
        lambda model, complete, gappy: model.predict_proba(gappy, "c"),
        lambda model, complete, gappy: model.impute(gappy),
        lambda model, complete, gappy: model.marginal(["e", "a"], {"c": 3}),
        lambda model, complete, gappy: model.most_probable({"a": 1}).astype(int),
        lambda model, complete, gappy: model.entropy({"b": 0}),
        lambda model, complete, gappy: pd.Series(model.strengths),
        lambda model, complete, gappy: model.effects()["estimate"],
        lambda model, complete, gappy: model.effects(coding="reference")["estimate"],
        lambda model, complete, gappy: hllm.graphs.adjacency(model),
        lambda model, complete, gappy: model.with_table(["a", "e"], np.eye(6, 5)).marginal("e"),
    ],
)
def test_queries_agree_with_full_tables(models, rows, query):
    found, expected = (query(model, *rows) for model in models)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_compiled_kernels_agree_with_full_tables(models, rows, x64):
    codes = models[0].encode(rows[0])
    found = jax.jit(lambda model: model.traceable.log_prob(codes))(models[0])
    np.testing.assert_allclose(found, models[1].log_prob(rows[0]))
    factors = tuple(models[0].factors)
    np.testing.assert_allclose(kernels.energy(factors, codes) - kernels.log_partition(factors, SIZES), found)


@pytest.mark.parametrize(
    ("query", "tolerance"),
    [
        (lambda model, gappy, **how: model.predict_proba(gappy[:4], "c", **how), 0.03),
        (lambda model, gappy, **how: model.marginal(["e", "b", "a"], {"b": 1, "c": 3}, **how), 0.02),
        (lambda model, gappy, **how: model.entropy({"b": 0}, **how), 0.4),
        (lambda model, gappy, **how: model.most_probable({"a": 1}, **how).astype(int), 0),
        (lambda model, gappy, **how: model.sample(5000, seed=0, given={"d": 0}, **how).mean(), 0.15),
    ],
)
def test_estimates_agree_with_exact_answers(models, rows, query, tolerance):
    found, expected = query(models[0], rows[1], method="approximate"), query(models[1], rows[1])
    np.testing.assert_allclose(found, expected, atol=tolerance)


def test_estimated_log_probs_have_honest_errors(models, rows):
    found = models[0].log_prob(rows[1], method="approximate")
    errors = np.array(found.attrs["standard_error"])
    assert (np.abs(found - models[1].log_prob(rows[1])) <= 4 * errors + 1e-9).all()
    assert errors.mean() < 0.1


def test_traced_chains_see_the_terms(models):
    drawn = jax.jit(lambda model: model.traceable.sample(jax.random.key(0), 2000, sweeps=40))(models[0])
    found = np.bincount(drawn[:, 0] * SIZES[2] + drawn[:, 2], minlength=SIZES[0] * SIZES[2]) / 2000
    np.testing.assert_allclose(found, models[1].marginal(["a", "c"]), atol=0.03)


def test_draws_spread_out_along_nearly_equal_measurements():
    """Six normal measurements that all correlate at 0.99, in 32 equally likely bins."""
    scores, names = norm.ppf((np.arange(32) + 0.5) / 32), tuple("abcdef")
    precision = np.linalg.inv(0.99 + 0.01 * np.eye(6))
    mains = pack_tables(((i,), (1 - precision[i, i]) * scores**2 / 2) for i in range(6))
    pairs = [(pair, -precision[pair][None, None]) for pair in combinations(range(6), 2)]
    variables = Variables(
        names, (tuple(range(32)),) * 6, frequencies=dict.fromkeys(names, np.full(32, 1 / 32))
    )
    model = hllm.Model(
        variables, [*mains, *pack_bases(pairs, [scores[:, None]] * 6)], replace(REPORT, loss="pseudo")
    )
    drawn = model.sample(1000, seed=0)
    assert drawn.attrs["approximate"]
    np.testing.assert_allclose(
        np.sort(drawn, axis=0).T, np.tile(np.arange(1000) * 32 // 1000, (6, 1)), atol=2
    )
    np.testing.assert_allclose(np.corrcoef(scores[drawn].T)[np.triu_indices(6, 1)], 0.99, atol=0.004)
    given = scores[model.sample(1000, seed=0, given={"a": 24})["b"]]
    assert (given.mean(), given.std()) == pytest.approx((0.99 * scores[24], 0.141), abs=0.03)


def test_draws_of_a_pseudo_likelihood_fit_avoid_a_mode_without_rows():
    """One term is zero but for a deep well in a corner, which a pseudo-likelihood of other rows cannot see."""
    names, last = tuple("abcd"), np.eye(32)[:, -1:]
    variables = Variables(
        names, (tuple(range(32)),) * 4, frequencies=dict.fromkeys(names, np.full(32, 1 / 32))
    )
    factors = pack_bases([((0, 1, 2, 3), np.full((1, 1, 1, 1), 30.0))], [last] * 4)
    model = hllm.Model(variables, factors, replace(REPORT, loss="pseudo"))
    assert model.marginal("a", method="exact")[31] > 0.99
    assert (model.sample(500, seed=0)["a"] == 31).mean() < 0.08


@pytest.mark.parametrize("kind", [0, 1], ids=["bases", "tables"])
def test_estimated_means_respect_a_tally_and_impossible_cells(models, kind):
    tally = TallyFactors(np.array([[0, 1, 3]]), np.array([[0, 1, 0]]), np.array([[0.0, 1, -1, 2]]))
    model = models[kind]
    model = hllm.Model(
        model.variables,
        [*model.factors, tally, ImpossibleCells(np.array([[1, 3]]), np.array([[0, 1]]))],
        REPORT,
    )
    codes, values = (
        np.array([[-1, -1, 2, -1, 0], [1, 0, -1, -1, -1]]),
        [np.arange(size) / size for size in SIZES],
    )
    found, expected = (
        model._engine(method, 0, 200).means(codes, values).values for method in ("approximate", "exact")
    )
    np.testing.assert_allclose(found[codes < 0], expected[codes < 0], atol=0.02)
    assert model.sample(300, seed=0, given={"d": 1}, method="approximate")["b"].all()
