"""How often summary and compare_groups reject a true hypothesis, and how many of the terms that are kept are false.

python -m benchmarks statistics.findings [--tables 400] [--only selection|groups|errors] [LINE ...]

Every table has 1,000 rows and six columns of three uneven levels. The first three form a chain, in which each depends
on the one before it, the next two a weak pair, and the last is alone. In the line "independent", no column depends on
another. For `compare_groups`, two groups differ in the frequencies of the first column and the last.
"""

import argparse
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import jaxhllm as hllm

ROWS, NAMES, LEVELS = 1000, list("abcdef"), np.array(["x", "y", "z"])
TRUE = {("a", "b"): 0.3, ("b", "c"): 0.3, ("d", "e"): 0.12}
LEVEL = 0.05
LINES = ["plain", "independent", "ordinal", "missing", "weighted", "clustered", "pseudo"]


def draw(line: str, seed: int, *, groups: bool = False) -> tuple[pd.DataFrame, dict[str, Any]]:
    """A table, and the keywords that describe it."""
    random, cells = np.random.default_rng(seed), {}
    group = np.arange(ROWS) % 2
    clusters = np.arange(ROWS) % 100 if line == "clustered" else np.arange(ROWS)
    for name in NAMES:
        shared, single = random.choice(3, (2, ROWS), p=random.dirichlet(np.full(3, 20.0)))
        cells[name] = np.where(random.random(ROWS) < 0.5, shared[clusters], single)
        if groups and name in "af":
            cells[name] = np.where(random.random(ROWS) < 0.2 * group, 0, cells[name])
        for (parent, child), share in TRUE.items():
            if child == name and line != "independent":
                cells[name] = np.where(random.random(ROWS) < share, cells[parent], cells[name])
    table = pd.DataFrame({name: LEVELS[codes] for name, codes in cells.items()})
    if line == "missing":
        table = table.mask(random.random(table.shape) < 0.15)
    keywords = {
        "ordinal": {"ordinal": dict.fromkeys(NAMES, LEVELS.tolist())},
        "weighted": {"weights": random.lognormal(0, 0.8, ROWS)},
        "clustered": {"clusters": clusters},
        "pseudo": {} if groups else {"loss": "pseudo"},
    }
    return table.assign(group=group) if groups else table, keywords.get(line, {})


def true_terms(line: str) -> set[tuple[str, str]]:
    return set() if line == "independent" else set(TRUE)


def rejected(p_values: list[float]) -> str:
    return f"{np.mean(np.array(p_values) < LEVEL):.1%} of {len(p_values):,}"


def selected(line: str, seed: int) -> tuple[pd.DataFrame, set[tuple]]:
    """The summary of the default fit's false terms, and the terms that pass at a false discovery rate."""
    table, keywords = draw(line, seed)
    design = {key: keywords[key] for key in keywords.keys() & {"weights", "clusters"}}
    model = hllm.fit(table, **keywords)
    terms = hllm.summary(model, table, **design).terms
    # The goal does not change which lam is chosen, so that work is done once.
    pruned = hllm.fit(table, goal="structure", alpha=LEVEL, correction="fdr", **model.options, **design)
    return terms[~terms["term"].isin(true_terms(line))], set(pruned.terms)


def selection(line: str, tables: int) -> Iterator[str]:
    summaries, found = zip(*(selected(line, seed) for seed in range(tables)), strict=True)
    false = pd.concat(summaries)
    covered = (false["odds_ratio_lower"] <= 1) & (false["odds_ratio_upper"] >= 1)
    yield f"summary rejects {rejected(false['p_value'].tolist())}, its intervals cover {covered.mean():.1%}"
    shares = [len(terms - true_terms(line)) / max(len(terms), 1) for terms in found]
    recall = np.mean([len(terms & set(TRUE)) / len(TRUE) for terms in found])
    yield f"false discovery rate {np.mean(shares):.1%}, recall {recall:.1%}"


def groups(line: str, tables: int) -> Iterator[str]:
    drawn = (draw(line, seed, groups=True) for seed in range(tables))
    found = [hllm.compare_groups(table, "group", **keywords) for table, keywords in drawn]
    yield f"compare_groups rejects {rejected([each.p_value for each in found])}"
    yield f"its terms {rejected([p_value for each in found for p_value in each.terms['p_value']])}"


def errors(line: str, tables: int) -> Iterator[str]:
    """Of a false term that is added to the true ones in a pseudo-likelihood."""
    p_values = []
    for seed in range(tables):
        table, keywords = draw(line, seed)
        effects = hllm.fit_terms(table, [*TRUE, ("a", "c")], **keywords | {"loss": "pseudo"}).effects()
        p_values += effects.loc[effects["term"] == ("a", "c"), "p_value"].tolist()
    yield f"Wald rejects {rejected(p_values)}"


if __name__ == "__main__":
    checks = {check.__name__: check for check in (selection, groups, errors)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", nargs="*", choices=LINES)
    parser.add_argument("--tables", type=int, default=400)
    parser.add_argument("--only", choices=checks)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", hllm.ConvergenceWarning)
    for name in arguments.lines or LINES:
        for check in [arguments.only] if arguments.only else checks:
            print(f"{name}: {', '.join(checks[check](name, arguments.tables))}", flush=True)
