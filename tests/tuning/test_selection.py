import numpy as np
import pandas as pd
import pytest

import jaxhllm as hllm
from jaxhllm.data.survey import observations_of, read_survey
from jaxhllm.tuning.splits import Folds
from tests.oracles import expand, noisy_xor, random_counts

pytestmark = pytest.mark.usefixtures("optimized")
EVERYTHING = expand(random_counts((2, 3, 2, 3, 2), seed=2, rows=20_600, spread=0.4)).sample(
    frac=1, random_state=0
)
TRAIN, TEST = EVERYTHING.iloc[:600], EVERYTHING.iloc[600:]
XOR_TERMS = [("x0", "x1"), ("x0", "x2"), ("x1", "x2"), ("x0", "x1", "x2")]


@pytest.fixture(scope="module")
def best_test_score():
    return max(model.log_prob(TEST).mean() for model in hllm.fit_path(TRAIN, lam_ratio=1e-3))


@pytest.mark.parametrize(
    ("options", "method", "regret"),
    [({}, "cv", 0.01), ({"select": "holdout"}, "holdout", 0.03), ({"validation": TEST}, "validation", 0.003)],
)
def test_held_out_scores_choose_a_good_lam_and_stop(options, method, regret, best_test_score):
    model = hllm.fit(TRAIN, **options)
    tried = model.report.selection
    assert tried.method == method
    assert model.lam == tried.lams[np.argmin(tried.scores)]
    assert len(tried.lams) - np.argmin(tried.scores) <= 3
    assert model.log_prob(TEST).mean() > best_test_score - regret
    assert model.report.objective == pytest.approx(
        hllm.fit(TRAIN, **model.options).report.objective, rel=1e-10
    )


def test_validation_scores_are_the_models_own():
    model = hllm.fit(TRAIN, validation=TEST)
    assert min(model.report.selection.scores) == pytest.approx(-model.log_prob(TEST).mean(), rel=1e-6)
    assert model.report.observations == 600


def test_bic_is_the_reports_and_extended_bic_is_stricter():
    bic, ebic = (hllm.fit(TRAIN, select=select) for select in ("bic", "ebic"))
    main_effects = 7 * np.log(600)
    assert 1200 * min(bic.report.selection.scores) + main_effects == pytest.approx(bic.report.bic, rel=1e-6)
    assert ebic.lam >= bic.lam
    assert ebic.report.selection.scores[2] > bic.report.selection.scores[2]


@pytest.mark.parametrize("options", [{}, {"select": "bic"}, {"goal": "structure"}])
def test_counts_and_raw_rows_give_the_same_choice(options):
    counted = hllm.fit(TRAIN.value_counts().reset_index(), counts="count", **options)
    assert counted.report == hllm.fit(TRAIN.iloc[::-1], **options).report


def test_folds_split_observations_but_never_a_weighted_row():
    for counts, largest_piece in [([7.0, 3, 0, 5], 1), ([1.5, 2.25, 0.5, 9.5], 9.5 * 4 / 13.75)]:
        dataset = read_survey([[0, 0], [0, 1], [1, 1], [0, 0]], counts)
        observations = observations_of(dataset, np.array([0, 1, 2, 0]), 3)
        parts = Folds.split(observations, observations.total, seed=0).tests
        np.testing.assert_allclose(np.sum(parts, axis=0), np.bincount([0, 1, 2, 0], dataset.counts))
        assert np.max(parts) == pytest.approx(largest_piece)


def test_folds_share_one_compiled_solve(compilations):
    hllm.fit(TRAIN.iloc[:203, :4], select="cv")
    assert sum("find_optimum" in name for name in compilations) == 1


@pytest.mark.parametrize("loss", ["exact", "pseudo"])
def test_a_level_may_vanish_in_a_fold_or_a_resample(loss):
    table = TRAIN.iloc[:60, :3].assign(rare=[1, 1] + [0] * 58, lone=[1] + [0] * 59)
    loose, tight = (
        hllm.fit(table, folds=10, loss=loss, tolerance=each).report.selection for each in (1e-6, 1e-9)
    )
    assert np.isfinite(tight.scores).all()
    np.testing.assert_allclose(loose.scores, tight.scores, atol=1e-4)
    frequencies = hllm.bootstrap_terms(table, lam=0.03, resamples=200, loss=loss)
    # The pair shows in just those half-samples that hold the first row.
    assert frequencies.set_index("term")["frequency"].to_dict()["rare", "lone"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("columns", [6, 40])
def test_structure_keeps_just_the_true_terms(columns):
    table = noisy_xor(columns, rows=2000)
    assert set(hllm.fit(table).terms) > set(XOR_TERMS)
    assert hllm.fit(table, goal="structure").terms == XOR_TERMS


@pytest.mark.parametrize("seed", range(4))
def test_structure_finds_nothing_among_independent_columns(seed):
    rng = np.random.default_rng(seed)
    table = np.stack([rng.choice(3, 500, p=rng.dirichlet([4, 4, 4])) for _ in range(7)], axis=1)
    assert hllm.fit(table, goal="structure").terms == []


def test_structure_keeps_a_separated_pair_and_one_of_two_substitutes():
    rng = np.random.default_rng(0)
    a = rng.integers(2, size=1000)
    table = pd.DataFrame(
        {"a": a, "copy": a, "c": a ^ (rng.random(1000) < 0.2), "d": rng.integers(2, size=1000)}
    )
    terms = hllm.fit(table, goal="structure").terms
    assert terms in ([("a", "copy"), ("a", "c")], [("a", "copy"), ("copy", "c")])


def test_refit_takes_the_penalty_off():
    penalised, refitted = (hllm.fit(TRAIN, lam=0.04, refit=refit) for refit in (False, True))
    assert refitted.terms == penalised.terms != []
    pair = list(refitted.terms[0])
    np.testing.assert_allclose(
        refitted.marginal(pair), TRAIN.value_counts(pair, normalize=True).sort_index(), atol=1e-8
    )
    assert refitted.report.deviance < penalised.report.deviance
    assert refitted.report.df == penalised.report.df


def test_bootstrap_separates_true_terms_from_noise():
    frequencies = hllm.bootstrap_terms(noisy_xor(5, rows=500), lam=0.03, resamples=30)
    assert frequencies["term"].tolist()[:4] == XOR_TERMS
    assert (frequencies["frequency"][:4] == 1).all()
    assert frequencies["frequency"][4:].between(0, 1, inclusive="neither").all()
    assert len(frequencies) > 4


def test_structure_keeps_enough_of_three_copies():
    rng = np.random.default_rng(0)
    a = rng.integers(2, size=1000)
    table = pd.DataFrame({"a": a, "b": a, "c": a, "d": rng.integers(2, size=1000)})
    terms = hllm.fit(table, goal="structure").terms
    assert len(terms) == 2
    assert set().union(*terms) == {"a", "b", "c"}


def test_alpha_and_the_false_discovery_rate_admit_more_and_are_among_the_options():
    strict = hllm.fit(TRAIN, goal="structure")
    usual, by_rate = (hllm.fit(TRAIN, goal="structure", alpha=0.2, correction=c) for c in (None, "fdr"))
    assert set(strict.terms) < set(usual.terms) <= set(by_rate.terms)
    assert (by_rate.options["alpha"], by_rate.options["correction"]) == (0.2, "fdr")
    assert hllm.fit(TRAIN, **by_rate.options).terms == by_rate.terms
    few, many = (hllm.bootstrap_terms(TRAIN, lam=0.01, resamples=2, alpha=alpha) for alpha in (1e-4, 0.5))
    assert few["frequency"].sum() < many["frequency"].sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 0.05}, "goal='structure'"),
        ({"goal": "structure", "alpha": 5}, "probability"),
        ({"goal": "structure", "correction": "holm"}, "'fdr'"),
    ],
)
def test_bad_error_rates_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        hllm.fit(TRAIN, **options)
