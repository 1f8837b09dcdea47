"""Synthetic rows: draws from a model, which keep the rules and cross-tables of its table and, if asked, its gaps."""

from dataclasses import replace
from operator import getitem

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxhllm._util.messages import warn
from jaxhllm.data.variables import MISSING, Variables
from jaxhllm.inference.approximate import Answer
from jaxhllm.inference.exact import Codes
from jaxhllm.model.answers import labelled, with_values
from jaxhllm.model.evidence import Evidence
from jaxhllm.model.queries import check_draws
from jaxhllm.model.report import Report
from jaxhllm.synthesis import raking
from jaxhllm.synthesis.functions import draw_values, rules_under
from jaxhllm.synthesis.gaps import with_gaps
from jaxhllm.synthesis.rules import Rule, as_costs, repair
from jaxhllm.synthesis.traits import Traits

# Rows that cannot be repaired are drawn again, with some to spare, at most this many times.
_ROUNDS, _SPARE = 4, 100


def sample(
    given: Evidence, count: int, report: Report, *, rules: bool, gaps: bool, hidden: bool
) -> pd.DataFrame:
    check_draws(count, len(given.variables))
    if gaps and report.traits is None and report.incomplete and report.missing == "use":
        raise ValueError(
            "This model has no record of where its table had gaps. Fit it with hllm.fit, or leave out gaps."
        )
    traits, variables, rng = report.traits or Traits(), given.variables, given.engine.rng
    traits = traits if rules else Traits(gap_rates=traits.gap_rates)
    free = given.codes[0] == MISSING
    free[list(given.values)] = False
    stated = {one: (given.codes[0, one], given.values.get(one)) for one in np.flatnonzero(~free).tolist()}
    implied = [rule for function in traits.functions for rule in rules_under(function, variables, stated)]
    traits = replace(traits, rules=(*traits.rules, *implied))
    answer, with_missing = _raked_draws(given, int(count), traits, free)
    codes, frame = answer.values, given.decode(answer.values, draw=True, hidden=hidden)
    for function in traits.functions:
        for variable, rows, values in draw_values(function, variables, codes, stated, rng):
            name = variables.names[variable]
            frame[name] = with_values(frame[name], rows, values)
    if gaps:
        missing = with_missing == MISSING
        for variable in np.flatnonzero(missing.any(axis=0)):
            name = variables.names[variable]
            frame[name] = frame[name].mask(missing[:, variable])
    return labelled(frame, answer)


def listed_rules(variables: Variables, report: Report) -> pd.DataFrame:
    traits, rows = report.traits or Traits(), []
    for rule in traits.rules:
        levels = [variables.levels[column] for column in rule.columns]
        for cell in zip(*np.unravel_index(rule.cells, tuple(map(len, levels))), strict=True):
            rows.append((variables.named(rule.columns), tuple(map(getitem, levels, cell, strict=True)), None))
    for function in traits.functions:
        argument, *others = variables.named(function.columns)
        rows.append((tuple(others), None, argument))
    return pd.DataFrame(rows, columns=["columns", "levels", "function_of"], dtype=object)


def _raked_draws(
    given: Evidence, count: int, traits: Traits, free: Bool[np.ndarray, " variables"]
) -> tuple[Answer, Codes]:
    """The rows, and the same with gaps. Raking sees the gaps, since the training rows' tables have them too."""
    answer, sizes, rng = _draws(given, count, traits.rules), given.variables.sizes, given.engine.rng
    codes = with_gaps(answer.values, traits.gap_rates, free, rng)
    if not (free.all() and raking.differ(codes, traits.cross_tables, sizes)):
        return answer, codes
    more = _draws(given, count, traits.rules).values
    codes = np.vstack([codes, with_gaps(more, traits.gap_rates, free, rng)])
    kept = raking.better_half(codes, traits.cross_tables, sizes, rng)
    return replace(answer, values=np.vstack([answer.values, more])[kept]), codes[kept]


def _draws(given: Evidence, count: int, rules: tuple[Rule, ...]) -> Answer:
    engine, free = given.engine, given.codes[0] == MISSING
    answer = engine.draws(given.codes, count)
    # A rule about given columns alone is the caller's to break.
    if not (rules := tuple(rule for rule in rules if free[list(rule.columns)].any())):
        return answer
    codes, costs = answer.values, as_costs(rules, engine.graph.sizes)
    repair(codes, engine.graph, costs, free, engine.rng)
    broken = np.flatnonzero(costs.energy(codes) < 0)
    for _ in range(_ROUNDS):
        if len(broken):
            spare = engine.draws(given.codes, 2 * len(broken) + _SPARE).values
            repair(spare, engine.graph, costs, free, engine.rng)
            spare = spare[costs.energy(spare) == 0][: len(broken)]
            codes[broken[: len(spare)]], broken = spare, broken[len(spare) :]
    if len(broken):
        warn(
            f"{len(broken):,} of the {count:,} rows break one of model.rules, since no way was found to keep them "
            "all. What is given may never have occurred together. Pass rules=False to draw without the rules.",
            UserWarning,
        )
    return replace(answer, values=codes)
