"""What a fit with no lam chooses, and that it can be had again."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest

import jaxhllm as hllm
from jaxhllm.factors.terms import all_terms
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.search import Search
from jaxhllm.hierarchical.working_set import initial_state, optimize
from tests.oracles import expand, random_counts

pytestmark = pytest.mark.usefixtures("optimized")


def measurements(seed, rows=300, labels="abc"):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(rows, 6)).cumsum(axis=1), columns=list("uvwxyz"))
    return table.assign(group=random.choice(list(labels), rows)).mask(random.random((rows, 7)) < 0.02)


def test_three_programs_serve_two_tables_and_options_give_the_model_again(compilations, tmp_path):
    hllm.fit(measurements(0))
    assert len(compilations) == 3
    table = measurements(1, 320, "abcd")
    model = hllm.fit(table)
    assert len(compilations) == 3

    model.save(tmp_path / "model.hllm")
    again = hllm.fit(table, **hllm.load(tmp_path / "model.hllm").options)
    assert (again.report.selection, again.terms) == (None, model.terms)
    assert again.report.objective == pytest.approx(model.report.objective, rel=1e-7)


def test_the_order_factor_rises_where_higher_terms_would_be_many_and_the_fit_stays_optimal():
    counted = random_counts((4, 4, 4, 3), seed=2, rows=3000, spread=0.5)
    small, large = (hllm.fit(counted, counts="count", effort=effort) for effort in (0.005, 5))
    assert small.options["order_factor"] > large.options["order_factor"] == 3
    assert small.options["order_factor"] * small.lam > 3 * large.lam
    assert (small.report.converged, small.report.proved) == (True, "all terms")
    again = hllm.fit(counted, **small.options)
    assert again.terms == small.terms
    assert again.report.objective == pytest.approx(small.report.objective, rel=1e-10)


def test_what_the_caller_sets_is_kept():
    table = expand(random_counts((4, 4, 4, 3), seed=2, rows=300))
    assert hllm.fit(table, order_factor=1.5).options["order_factor"] == 1.5
    assert hllm.fit(table, parameterization="full").report.parameterization == "full"


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("parameterization", ["full", "standardized"])
def test_half_the_pairs_give_the_gradients_of_all_triples(parameterization):
    table = np.random.default_rng(0).integers([4, 3, 3, 2, 2, 2], size=(200, 6))
    design = Design.read(
        table, None, loss="pseudo", parameterization=parameterization, max_order=3, devices=jax.devices()[:1]
    )
    (iterate,) = optimize(initial_state(design), [0.1]).iterates
    on_grid = replace(iterate, search=Search(design, "global", True, 3), _gradients={})
    terms = design.encoding.term_array(all_terms(6, 3))
    assert not iterate.search.on_grid
    np.testing.assert_allclose(
        iterate.gradients(3).norms(terms), on_grid.gradients(3).norms(terms), rtol=1e-6
    )


def test_extending_only_the_strongest_terms_between_checks_gives_the_same_optimum(monkeypatch):
    table, guesses, strongest = measurements(0).dropna(), [], Search.strongest
    options = {"lam": 0.02, "loss": "pseudo", "parameterization": "standardized", "search": "extended"}
    expected = hllm.fit(table, **options)

    def recorded(*arguments):
        guesses.append(strongest(*arguments))
        return guesses[-1]

    monkeypatch.setattr(Search, "strongest", recorded)
    monkeypatch.setattr("jaxhllm.hierarchical.search._GUESS", 0)
    monkeypatch.setattr("jaxhllm.hierarchical.search._GUESS_EVALUATIONS", 1)
    model = hllm.fit(table, **options)
    assert 0 < len(guesses[-1]) < len(model.terms)
    assert max(map(len, model.terms)) > 2
    assert model.terms == expected.terms
    assert model.report.objective == pytest.approx(expected.report.objective, rel=1e-6)


def test_the_default_search_says_that_it_extends_no_large_term():
    table = pd.DataFrame(np.random.default_rng(0).integers(200, size=(5000, 3))).astype("category")
    search = Search.of(Design.read(table, None, parameterization="standardized"))
    assert search.parents({(0, 1), (1, 2)}, search.complete_order).orders.max() == 1
    assert search.proved.endswith("an active term of up to 256 weights")


def test_gaps_in_a_validation_table_do_not_shape_the_last_fit():
    table = expand(random_counts((4, 4, 4, 3), seed=2, rows=300))
    model = hllm.fit(table, validation=table[::3].mask(np.eye(100, 4, dtype=bool)))
    assert model.report.proved == "all terms"
    assert model.report.deviance == pytest.approx(hllm.fit(table, **model.options).report.deviance)
