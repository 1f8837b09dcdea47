"""Users' marginals and moments, as means that a distribution must have."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from math import prod
from numbers import Real
from typing import Any, Unpack

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxhllm._util.checks import check_choice
from jaxhllm._util.messages import approximately
from jaxhllm.data.counts import is_total
from jaxhllm.data.declarations import Declarations, KindKeywords
from jaxhllm.data.table import CountsLike, MissingPolicy, TableLike, read_table, require_complete
from jaxhllm.data.variables import Variables, listed, plain, sorted_labels
from jaxhllm.factors.encoding import find_columns
from jaxhllm.factors.terms import Term
from jaxhllm.graphs.pairs import count_cells
from jaxhllm.hierarchical.limits import MAX_CELLS
from jaxhllm.model.answers import cells

# Series and cross-tabulations with named axes, or a mapping from tuples of names to arrays.
Marginals = Iterable[pd.Series | pd.DataFrame] | Mapping[Any, Any] | pd.Series | pd.DataFrame
# The levels of each named column, or one list for all.
Levels = Mapping[Hashable, Sequence[Hashable]] | Sequence[Hashable] | None

# Shares that differ by no more than this were rounded, and do not contradict each other.
ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Target:
    """A marginal gives the share of each cell of its scope. A moment gives the mean of a table of `values`."""

    name: str
    scope: Term
    means: Float[np.ndarray, " features"]
    values: Float[np.ndarray, " cells"] | None = None


def marginals(
    table: TableLike,
    terms: Iterable[Sequence[Hashable]] | int = 2,
    *,
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    **kinds: Unpack[KindKeywords],
) -> list[pd.Series]:
    """Count the cells of some marginal tables, in the form that `maximum_entropy` takes.

    Args:
        table, counts, missing: As in `hllm.fit`. The rows that count must be complete.
        terms: Tuples of column names, or an order for all terms of that order.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        For each term, a Series of counts indexed by its levels.

    >>> marginals([[0, 0], [0, 1], [0, 1]], [(1,)])[0].to_dict()
    {0: 1.0, 1: 2.0}
    """
    check_choice("missing", missing, MissingPolicy)
    dataset = read_table(table, counts, missing=missing, declarations=Declarations.of(kinds), few_bins=True)
    variables, counted = dataset.variables, dataset.counts > 0
    codes, weights = dataset.codes[counted].T, dataset.counts[counted]
    require_complete(codes.T, variables)
    return [
        pd.Series(count_cells(codes, weights, scope, variables.sizes), cells(variables, scope), name="count")
        for scope in find_scopes(variables, terms)
    ]


def find_scopes(variables: Variables, terms: Iterable[Sequence[Hashable]] | int) -> list[Term]:
    if isinstance(terms, int) and terms > 0:
        listing = combinations(range(len(variables)), min(terms, len(variables)))
    elif isinstance(terms, Iterable) and not isinstance(terms, str):
        listing = (tuple(find_columns(variables, term)) for term in terms)
    else:
        raise ValueError(f"terms={terms!r} must be an order, or a list of tuples such as [('a', 'b')].")
    scopes, total = [], 0
    for scope in filter(None, listing):
        scopes.append(scope)
        _check_cells(total := total + prod(variables.sizes[column] for column in scope))
    return scopes


def read_targets(
    given: Marginals, moments: Mapping[Any, float], levels: Levels
) -> tuple[Variables, list[Target]]:
    """The columns come in the order of `levels`, and then in the order in which they are first named."""
    if isinstance(given, Mapping):
        given = [_labelled(_names(key), table, levels) for key, table in given.items()]
    tables = [
        _as_series(table) for table in ([given] if isinstance(given, pd.Series | pd.DataFrame) else given)
    ]
    if not isinstance(moments, Mapping):
        raise ValueError(f"moments={moments!r} must be a dict, such as {{('a', 'b'): 0.3}}.")
    if not (tables or moments):
        raise ValueError("There is nothing to fit. Pass marginals, moments or both.")
    variables = _find_variables(tables, [name for key in moments for name in _names(key)], levels)
    targets = [_marginal(table, variables) for table in tables]
    return variables, targets + [_moment(_names(key), mean, variables) for key, mean in moments.items()]


def check_overlaps(targets: Sequence[Target], variables: Variables, slack: float) -> None:
    """Refuse marginals that disagree about a column, or a pair of them, and name the two that do so most."""
    tables: dict[Term, list[tuple[Target, np.ndarray]]] = defaultdict(list)
    for target in (target for target in targets if target.values is None):
        table = target.means.reshape([variables.sizes[column] for column in target.scope])
        for shared in (*combinations(target.scope, 1), *combinations(target.scope, 2)):
            others = tuple(axis for axis, column in enumerate(target.scope) if column not in shared)
            tables[shared].append((target, table.sum(axis=others)))
    most, message = slack + ROUNDING, ""
    for shared, sharing in tables.items():
        shares = np.array([table for _, table in sharing])
        worst = np.unravel_index(np.ptp(shares, axis=0).argmax(), shares.shape[1:])
        values = shares[:, *worst]
        a, b = sorted((values.argmin(), values.argmax()))
        first, second = sharing[a][0], sharing[b][0]
        # The slack in each of their cells that would let the two agree.
        needed = np.ptp(values) * shares[0].size / (first.means.size + second.means.size)
        if needed > most:
            cell = {
                variables.names[i]: variables.levels[i][code] for i, code in zip(shared, worst, strict=True)
            }
            most = needed
            message = (
                f"These contradict each other: {first.name} and {second.name} give {cell} the shares "
                f"{values[a]:.6g} and {values[b]:.6g}. Correct or drop one of them, or allow for error with a "
                f"slack above {needed:.2g}."
            )
    if message:
        raise ValueError(message)


def _names(key: Any) -> tuple[Hashable, ...]:
    return key if isinstance(key, tuple) else (key,)


def _declared(name: Hashable, levels: Levels) -> Sequence[Hashable] | None:
    return levels.get(name) if isinstance(levels, Mapping) else levels


def _labelled(names: tuple[Hashable, ...], table: Any, levels: Levels) -> pd.Series:
    if isinstance(table, pd.DataFrame):
        table = table.stack(list(range(table.columns.nlevels)))
    if isinstance(table, Mapping):
        table = pd.Series(table)
    if isinstance(table, pd.Series):
        named = set(table.index.names) == set(names) or table.index.nlevels != len(names)
        return table if named else table.rename_axis(list(names))
    array = np.asarray(table)
    declared = [_declared(name, levels) for name in names]
    axes = [
        range(size) if labels is None else labels for labels, size in zip(declared, array.shape, strict=False)
    ]
    if array.ndim != len(names) or array.shape != tuple(map(len, axes)):
        raise ValueError(
            f"The marginal of {names!r} has shape {array.shape}. Give an axis for each column, as long as its levels."
        )
    return pd.Series(array.ravel(), pd.MultiIndex.from_product([list(axis) for axis in axes], names=names))


def _as_series(table: Any) -> pd.Series:
    if isinstance(table, pd.DataFrame) and None not in (*table.index.names, *table.columns.names):
        table = table.stack(list(range(table.columns.nlevels)))
    if (
        not isinstance(table, pd.Series)
        or None in table.index.names
        or len(set(table.index.names)) < table.index.nlevels
    ):
        raise ValueError(
            "A marginal must be a Series or a cross-tabulation whose axes name its columns, once each. Make it with "
            "table.value_counts(['a', 'b']), pd.crosstab or graphs.marginals."
        )
    return table


def _find_variables(tables: list[pd.Series], others: list[Hashable], levels: Levels) -> Variables:
    found: dict[Hashable, dict[Hashable, None]] = (
        {name: {} for name in levels} if isinstance(levels, Mapping) else {}
    )
    ordered = set()
    for table in tables:
        for place, name in enumerate(table.index.names):
            labels = table.index.get_level_values(place)
            if isinstance(labels, pd.CategoricalIndex):
                ordered.add(name)
                found.setdefault(name, {}).update(dict.fromkeys(map(plain, labels.categories)))
            found.setdefault(name, {}).update(
                {None if pd.isna(label) else plain(label): None for label in labels.unique()}
            )
    for name in others:
        found.setdefault(name, {})
    every = []
    for name, labels in found.items():
        declared = _declared(name, levels)
        listing = (
            (list(labels) if name in ordered else sorted_labels(labels))
            if declared is None
            else list(map(plain, declared))
        )
        if not listing or len(set(listing)) < len(listing):
            raise ValueError(
                f"The levels of {name!r} are unknown or repeated. Pass levels=, such as [-1, 1]."
            )
        every.append(tuple(listing))
    return Variables(tuple(map(plain, found)), tuple(every))


def _marginal(table: pd.Series, variables: Variables) -> Target:
    name = f"the marginal of {tuple(table.index.names)!r}"
    scope = tuple(sorted(find_columns(variables, table.index.names)))
    _check_cells(prod(variables.sizes[column] for column in scope))
    values = pd.to_numeric(table, errors="coerce").to_numpy(float, na_value=np.nan)
    if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise ValueError(
            f"In {name}, every cell must be a count or share, and not all zero. Fill gaps with 0."
        )
    involved = Variables(variables.named(scope), tuple(variables.levels[column] for column in scope))
    codes = involved.encode(table.index.to_frame(index=False)).T
    for labels, column in zip(involved.levels, codes, strict=True):
        for label, share in zip(labels, np.bincount(column, values, len(labels)) / values.sum(), strict=True):
            if is_total(label) and abs(share - 0.5) < 1e-3:
                raise ValueError(f"In {name}, {label!r} seems to hold totals. Leave the totals out.")
    return Target(
        name, scope, count_cells(codes, values / values.sum(), tuple(range(len(scope))), involved.sizes)
    )


def _moment(names: tuple[Hashable, ...], mean: Any, variables: Variables) -> Target:
    name, columns = f"the moment {names!r}", [variables.position(name) for name in names]
    scope = tuple(sorted(set(columns)))
    if text := [
        column for column in scope if not all(isinstance(label, Real) for label in variables.levels[column])
    ]:
        raise ValueError(
            f"For {name}, the levels of {listed(variables.named(text))} must be numbers. Use a marginal."
        )
    _check_cells(prod(variables.sizes[column] for column in scope))
    powers = (np.array(variables.levels[column], float) ** columns.count(column) for column in scope)
    values = reduce(np.multiply.outer, powers, np.ones(())).ravel()
    if not (scope and isinstance(mean, Real) and values.min() <= float(mean) <= values.max()):
        raise ValueError(
            f"For {name}, {mean!r} is impossible. Give a mean from {values.min():g} to {values.max():g}."
        )
    return Target(name, scope, np.array([mean], float), values)


def _check_cells(count: int) -> None:
    if count > MAX_CELLS:
        raise ValueError(
            f"The tables have {approximately(count)} cells or more, and the limit is {MAX_CELLS:,}. Use fewer."
        )
