"""The dense energy, its chains and its annealing, against enumeration."""

from itertools import combinations, product

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import jaxhllm as hllm
from jaxhllm.data.variables import Variables
from jaxhllm.density.packing import Packing
from jaxhllm.density.schedule import Schedule
from jaxhllm.density.stage import _without_spurious_modes
from jaxhllm.density.trainer import Penalties, Trainer
from jaxhllm.factors.tensors import pack_bases, pack_tables
from jaxhllm.hierarchical.design import Design
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.model.nodes import with_hidden

pytestmark = pytest.mark.usefixtures("optimized")
HIDDEN = 2


@pytest.fixture(scope="module")
def parts():
    """A table with an ordered column, gaps and a tally, and random weights up to a triple."""
    rng = np.random.default_rng(0)
    cause = rng.normal(size=(600, 1))
    table = pd.DataFrame(1 * (cause + rng.normal(size=(600, 4)) > 0), columns=list("abcd"))
    table["grade"] = pd.Categorical(np.digitize(cause[:, 0], [-1, -0.3, 0.3, 1]) + 2, ordered=True)
    table.loc[:99, "a"] = np.nan
    design = Design.read(table, None, parameterization="standardized", degree=2, tally=1, loss="pseudo")
    functions = dict(zip(design.encoding.columns.tolist(), design.encoding.basis.matrices, strict=True))
    terms = [(0, 1), (0, 4), (1, 4), (2, 3), (0, 1, 4)]
    blocks = [(term, 0.4 * rng.normal(size=[2 if column == 4 else 1 for column in term])) for term in terms]
    factors = (
        *pack_tables(([column], rng.normal(size=size)) for column, size in enumerate((2, 2, 2, 2, 5))),
        *pack_bases(blocks, {column: matrix[0, :, 1:] for column, matrix in functions.items()}),
    )
    packing, (weights,) = Packing.of(design, factors)
    trainer = Trainer(packing, design.data.rows.counts, lambda: None)
    state = trainer.start(weights, HIDDEN)
    return table, factors, weights, trainer, state


def energies(factors, hidden):
    sizes = (2, 2, 2, 2, 5) + (2,) * hidden
    states = np.array(list(product(*map(range, sizes))))
    return logsumexp(FactorGraph.of(factors, sizes).energy(states).reshape(80, -1), axis=1)


def strong(state):
    rng, weights = np.random.default_rng(1), jax.device_get(state.weights)
    tally = rng.normal(size=len(weights.tally)).astype(np.float32) / 2
    return weights._replace(links=20 * weights.links, tally=tally)


def test_packing_keeps_the_distribution(parts):
    _, factors, weights, trainer, _ = parts
    assert np.ptp(energies(trainer.packing.factors(weights), 0) - energies(factors, 0)) < 1e-9


def test_the_bracket_holds_the_exact_constant(parts):
    *_, trainer, state = parts
    weights = strong(state)
    exact = logsumexp(energies(trainer.packing.factors(weights), HIDDEN))
    short, long = (trainer.bracket(weights, steps) for steps in (100, 3000))
    assert short.lower < exact < short.upper
    assert long.lower < exact < long.upper
    assert long.upper - long.lower < min(0.1, short.upper - short.lower)


def test_rows_are_scored_with_hidden_columns_and_gaps_summed_out(parts):
    table, *_, trainer, state = parts
    weights, design = strong(state), trainer.packing.design
    model = as_model(trainer, weights)
    values, counts = trainer.energies(weights, design.data.rows.counts)
    expected = model.log_prob(table).mean() + model.log_partition()
    assert np.average(values, weights=counts) == pytest.approx(expected, abs=0.03)


def test_training_reaches_the_exact_optimum(parts):
    table, *_, trainer, state = parts
    counts, start = trainer.packing.design.data.rows.counts, jax.device_get(state.weights)
    start = start._replace(links=0 * start.links, tally=0 * start.tally)
    setting = trainer.setting(start, counts, 0.0, Penalties())
    setting = setting._replace(
        rates=setting.rates._replace(tally=0 * setting.rates.tally, higher=5 * setting.rates.higher)
    )
    trained = trainer.train(state._replace(weights=start), setting, counts, 4000).average
    terms = [("a", "b", "grade"), ("c", "d")]
    best = hllm.fit_terms(table, terms, degree=2, loss="exact")
    found = as_model(trainer, jax.device_get(trained))
    assert found.log_prob(table).mean() == pytest.approx(best.log_prob(table).mean(), abs=0.01)


def as_model(trainer, weights):
    hidden = Variables(("h1", "h2"), ((0, 1),) * HIDDEN)
    return hllm.Model(
        with_hidden(trainer.packing.design.encoding.variables, hidden), trainer.packing.factors(weights)
    )


def test_a_mode_that_no_row_is_near_is_found_and_trained_away():
    """Rows have a few of 40 columns on. Weak, positive pairs add up to a far heavier mode with all of them on."""
    columns = 40
    table = 1 * (np.random.default_rng(0).random((2000, columns)) < 0.035)
    design = Design.read(table, None, parameterization="standardized", loss="pseudo")
    mains = [([column], np.array([0.0, -3.6])) for column in range(columns)]
    pairs = [(list(pair), np.diag([0.0, 0.25])) for pair in combinations(range(columns), 2)]
    packing, (weights,) = Packing.of(design, pack_tables(mains + pairs))
    counts = np.asarray(design.data.rows.counts)
    trainer = Trainer(packing, counts, lambda: None)

    def all_off_and_all_on(weights):
        graph = FactorGraph.of(packing.factors(jax.device_get(weights)), (2,) * columns)
        return graph.energy(np.repeat([[0], [1]], columns, axis=1))

    state = trainer.start(weights, 0)
    off, on = all_off_and_all_on(state.weights)
    assert on - off == pytest.approx(780 * 0.25 - 40 * 3.6, abs=1e-2)
    assert trainer.bracket(state.weights, 300).upper > on - 1

    setting = trainer.setting(weights, counts, 0.01, Penalties())
    schedule = Schedule.of(packing, thorough=False)
    frozen = setting._replace(rates=jax.tree.map(lambda rate: 0 * rate, setting.rates))
    with pytest.warns(hllm.MixingWarning, match="mode far from its rows"):
        _without_spurious_modes(trainer, schedule, state, frozen)
    weights, constant = _without_spurious_modes(trainer, schedule, state, setting)
    off, on = all_off_and_all_on(weights)
    assert on < off - 5
    assert off < constant.lower < constant.upper < constant.lower + 0.2
