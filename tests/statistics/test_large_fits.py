"""Standard errors where Newton's method does not reach, against those of the exact routes."""

import numpy as np
import pytest

import jaxhllm as hllm
from jaxhllm.statistics import choices, scores

CHAIN = [(0, 1), (1, 2), (2, 3)]


@pytest.fixture(scope="module")
def cells():
    return np.cumsum(np.random.default_rng(0).choice(3, (1500, 4), p=[0.5, 0.3, 0.2]), axis=1) % 3


@pytest.fixture(scope="module")
def with_gaps(cells):
    return np.where(np.random.default_rng(1).random(cells.shape) < 0.2, np.nan, cells)


@pytest.mark.parametrize("listed", [True, False])
def test_a_pseudo_likelihood_with_gaps_has_nearly_the_errors_of_the_exact_one(with_gaps, listed, monkeypatch):
    exact = hllm.fit_terms(with_gaps, CHAIN, loss="exact").effects()
    if not listed:
        monkeypatch.setattr(scores, "_MAX_COMPLETIONS", 0)
        monkeypatch.setattr(choices, "_MAX_ENTRIES", 2**16)
    pseudo = hllm.fit_terms(with_gaps, CHAIN, loss="pseudo").effects()
    np.testing.assert_allclose(pseudo["standard_error"], exact["standard_error"], rtol=0.12)
    assert (abs(pseudo["estimate"] - exact["estimate"]) < exact["standard_error"]).all()


@pytest.mark.parametrize("gaps", [False, True])
def test_a_sample_of_the_states_gives_the_errors_of_all(cells, with_gaps, gaps, monkeypatch):
    table, options = with_gaps if gaps else cells, {"ordinal": [0, 1, 2, 3], "degree": 1}
    exact = hllm.fit_terms(table, CHAIN, **options).effects()
    monkeypatch.setattr(choices, "_MAX_ENTRIES", 0)
    sampled = hllm.fit_terms(table, CHAIN, **options).effects()
    np.testing.assert_allclose(sampled["standard_error"], exact["standard_error"], rtol=0.01, atol=1e-6)


def test_an_empty_cell_leaves_only_its_own_effects_open(with_gaps):
    table = with_gaps[~((with_gaps[:, 0] == 2) & (with_gaps[:, 1] == 2))]
    with pytest.warns(hllm.ConvergenceWarning):
        effects = hllm.fit_terms(table, CHAIN, loss="pseudo").effects(coding="reference")
    assert effects.loc[effects["standard_error"].isna(), ["term", "levels"]].to_numpy().tolist() == [
        [(0, 1), (2, 2)]
    ]


@pytest.mark.parametrize("gaps", [False, True])
def test_a_triangle_with_positive_margins_and_no_maximum_is_found(cells, with_gaps, gaps, monkeypatch):
    # Of the first three columns' margin, cut in two, two opposite corners are emptied.
    halves = cells[:, :3] > 0
    kept, terms = halves.any(axis=1) & ~halves.all(axis=1), [*CHAIN, (0, 2)]
    with pytest.warns(hllm.ConvergenceWarning):
        exact = hllm.fit_terms(cells[kept], terms).effects(coding="reference")
    monkeypatch.setattr(choices, "_MAX_ENTRIES", 0)
    with pytest.warns(hllm.ConvergenceWarning, match=r"margin of \(0, 1, 2\)"):
        model = hllm.fit_terms(
            (with_gaps if gaps else cells)[kept], terms, loss="pseudo" if gaps else "exact"
        )
    large = model.effects(coding="reference")
    assert 0 < exact["standard_error"].isna().sum() < len(exact)
    assert large["standard_error"].isna().tolist() == exact["standard_error"].isna().tolist()
