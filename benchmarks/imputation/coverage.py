"""How often intervals from 20 imputations cover the truth, with 30% of cells missing at random.

python -m benchmarks imputation.coverage [TABLES [CASE ...]]

Each table has 600 rows of four binary columns, from a model with two pairs and a weak triple. `a` is always observed.
Each other cell is missing with probability 0.25 or 0.55, by the row's `a`, which makes 30% of all cells.
"""

import sys
from itertools import product

import numpy as np
import pandas as pd

import jaxhllm as hllm

ROWS, CLUSTERS = 600, 30
TERMS = [("a", "b", "c"), ("c", "d"), ("b", "d")]
# The log odds ratios, at the first level of the other columns.
TRUTH = {
    ("a", "b"): 0.8,
    ("a", "c"): 0.0,
    ("b", "c"): -0.6,
    ("b", "d"): 0.0,
    ("c", "d"): 1.2,
    ("a", "b", "c"): 0.7,
}
STATES = pd.DataFrame(product([0, 1], repeat=4), columns=list("abcd"))
CASES = {
    "plain": "independent rows",
    "chains": "the same, by the pseudo-likelihood and Gibbs chains that wide tables get",
    "survey": "30 clusters whose margins differ, and rows with c = 1 taken at a third of the rate",
    "single": "for comparison, 20 draws from one default fit",
}


def distribution(shifts: np.ndarray) -> np.ndarray:
    """For each row of shifts in the main effects, the probability of each state."""
    energy = sum(value * STATES[list(term)].prod(axis=1).to_numpy() for term, value in TRUTH.items())
    masses = np.exp(energy + (shifts + np.array([-0.55, -0.3, -0.5, -0.6])) @ STATES.to_numpy().T)
    return masses / masses.sum(axis=1, keepdims=True)


def simulate(case: str, random: np.random.Generator) -> tuple[pd.DataFrame, dict[str, str]]:
    if case == "survey":
        shares = distribution(random.normal(0, 0.4, (CLUSTERS, 4))) * np.where(STATES["c"], 1 / 3, 1)
        cells = random.choice(shares.size, ROWS, p=shares.ravel() / shares.sum())
        table = STATES.iloc[cells % 16].reset_index(drop=True)
        table, design = (
            table.assign(weight=1 + 2 * table["c"], town=cells // 16),
            {"weights": "weight", "clusters": "town"},
        )
    else:
        table, design = (
            STATES.sample(ROWS, replace=True, weights=distribution(np.zeros((1, 4)))[0], random_state=random),
            {},
        )
    chance = np.where(table["a"], 0.55, 0.25)
    return table.assign(**{name: table[name].mask(random.random(ROWS) < chance) for name in "bcd"}), design


def population(case: str) -> hllm.Model:
    """The fit to the whole population. Mixing clusters changes the odds ratios a little."""
    shifts = np.random.default_rng(0).normal(0, 0.4 * (case == "survey"), (200_000, 4))
    return hllm.fit_terms(STATES, TERMS, counts=1e6 * distribution(shifts).mean(axis=0))


def effects(model: hllm.Model) -> pd.DataFrame:
    """The interactions, and one conditional probability."""
    found = model.effects(coding="reference").query("order > 1")
    found = found.set_index(found["term"].map(":".join))
    cell = model.marginal("d", {"b": 1}, confidence=0.95).rename(columns={"probability": "estimate"})
    return pd.concat([found, cell.iloc[[1]].set_axis(["p(d | b)"])])[["estimate", "lower", "upper"]]


def run(case: str, tables: int) -> None:
    truth, found = effects(population(case))["estimate"], []
    for seed in range(tables):
        table, design = simulate(case, np.random.default_rng(seed))
        if case == "single":
            model = hllm.fit(table)
            imputations = [model.impute(table, draw=True, seed=number) for number in range(20)]
        else:
            imputations = hllm.multiple_impute(
                table, 20, seed=seed, loss="pseudo" if case == "chains" else "auto", **design
            )
        found.append(effects(hllm.fit_terms(imputations, TERMS)))
    covered = pd.concat([(own["lower"] <= truth) & (truth <= own["upper"]) for own in found], axis=1)
    bias = sum(own["estimate"] for own in found) / tables - truth
    print(f"\n{case}: {CASES[case]}. {tables} tables. All intervals: {covered.to_numpy().mean():.1%}")
    print(pd.DataFrame({"truth": truth, "bias": bias, "coverage": covered.mean(axis=1)}).round(3), flush=True)


if __name__ == "__main__":
    tables, *cases = sys.argv[1:] or [400]
    for case in cases or CASES:
        run(case, int(tables))
