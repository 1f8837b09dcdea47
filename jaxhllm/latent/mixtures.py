"""Mixtures of trees (Meilă and Jordan, 2000), and latent classes: their case with no edges."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import log
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxhllm.data.table import CountsLike, MissingPolicy, TableLike
from jaxhllm.data.variables import MISSING, Variables, listed
from jaxhllm.factors.tensors import pack_tables, unpack_tables
from jaxhllm.graphs.pairs import PairTables, pair_tables
from jaxhllm.graphs.spanning import rooted
from jaxhllm.graphs.trees import best_edges
from jaxhllm.hierarchical.options import check_choice
from jaxhllm.inference.circuit import Circuit, LookUps
from jaxhllm.inference.elimination import log_sum
from jaxhllm.latent.discrete import DiscreteRows, read_rows
from jaxhllm.latent.em import MAX_STEPS, RESTARTS, TOLERANCE, Maximum, Points, Settings, maximise
from jaxhllm.latent.network import Cells, Network
from jaxhllm.latent.scoring import Score, Select, Sizes, best_of, candidates, cheeseman_stutz, report, search
from jaxhllm.latent.spectral import spectral_tables, usable_columns
from jaxhllm.model.model import Model
from jaxhllm.model.nodes import fresh_names, hidden_of, with_hidden
from jaxhllm.model.report import Report

Start = Literal["auto", "spectral", "random"]
Shares = Float[np.ndarray, "components rows"]

MAX_COMPONENTS = 500
_SIZES = (1, 2, 3, 4, 6, 8, 11, 16, 22, 32, 45, 64)
# The steps of EM after each choice of trees. The worse half of the starts is dropped after each of the last.
_SCHEDULE = (1, 4, 4, 7, 7)
_SETTLED_STEPS = 13
# A row with a smaller share in a component has no say in its tree.
_NEGLIGIBLE = 1e-3


class _Fit(NamedTuple):
    tables: dict[tuple[int, ...], np.ndarray]
    """The first axis of each is the component."""
    maximum: Maximum
    score: Score


def classes(
    table: TableLike,
    *,
    components: Sizes = None,
    select: Select = "cs",
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    smoothing: float = 1.0,
    restarts: int = 2 * RESTARTS,
    seed: int | None = 0,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
) -> Model:
    """A latent class model: the columns are independent given one hidden variable, "component".

    `components` is its number of levels, or several numbers for `select` to choose from. By default the
    Cheeseman-Stutz score searches for it. The largest class is 0.

    >>> import jaxhllm as hllm
    >>> model = classes(hllm.datasets.anes96(), components=2)
    >>> model.marginal("component").round(1).tolist()
    [0.6, 0.4]
    """
    settings = Settings(restarts=restarts, seed=seed, tolerance=tolerance, max_steps=max_steps)
    dataset, rows = read_rows(table, counts, missing, smoothing)
    fits = _choose(lambda size: _fit_classes(rows, size, settings), components, select)
    return _model("latent_classes", dataset.variables, fits, select, dataset.incomplete, missing)


def mixture(
    table: TableLike,
    *,
    components: Sizes = None,
    select: Select = "cs",
    start: Start = "auto",
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    smoothing: float = 1.0,
    restarts: int = RESTARTS,
    seed: int | None = 0,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
) -> Model:
    """A mixture in which each level of the hidden variable "component" has its own tree over the columns.

    The options are those of `classes`. Where three columns have more levels than there are components, a
    spectral estimate joins the random starts. `start` keeps to one kind.

    >>> import jaxhllm as hllm
    >>> model = mixture(hllm.datasets.anes96(), components=2)
    >>> [len(tree.terms) for tree in component_models(model)]
    [8, 8]
    """
    check_choice("start", start, Start)
    settings = Settings(restarts=restarts, seed=seed, tolerance=tolerance, max_steps=max_steps)
    dataset, rows = read_rows(table, counts, missing, smoothing)
    if start == "spectral":
        most = max(candidates("components", components, 1) or [2])
        if len(usable := usable_columns(rows, most)) < 3:
            few = dataset.variables.named(np.setdiff1d(np.arange(len(rows.sizes)), usable))
            raise ValueError(
                f"The spectral start needs three columns with more than {most} levels, and column(s) "
                f"{listed(few)} have no more. Use start='auto'."
            )
    fits = _choose(lambda size: _fit_trees(rows, size, start, settings), components, select)
    return _model("tree_mixture", dataset.variables, fits, select, dataset.incomplete, missing)


def component_models(model: Model) -> list[Model]:
    """The model of the columns within each component of a mixture or of a latent class model."""
    hidden, switch = hidden_of(model.nodes), len(model.variables)
    if len(hidden) != 1:
        raise ValueError(
            f"The model has {len(hidden)} hidden variables. Pass one from latent.mixture or classes."
        )
    tables, found = list(unpack_tables(model.factors, model.nodes.sizes)), []
    record = Report(learner="component", objective=np.nan, converged=True, loss="exact", observations=0.0)
    for level in range(hidden.sizes[0]):
        own = [(s[:-1], table[..., level]) if s[-1] == switch else (s, table) for s, table in tables]
        found.append(
            Model(model.variables, pack_tables((s, table) for s, table in own if s and table.any()), record)
        )
    return found


def _choose(fit: Callable[[int], _Fit], components: Sizes, select: Select) -> dict[int, _Fit]:
    check_choice("select", select, Select)
    if sizes := candidates("components", components, 1):
        if sizes[-1] > MAX_COMPONENTS:
            raise ValueError(f"components={sizes[-1]} is above the limit of {MAX_COMPONENTS}. Ask for fewer.")
        return search(fit, sizes, select, len(sizes))
    fits = search(fit, _SIZES, select, 2)
    # The steps grow, so the gaps on either side of the best size are halved until they are small beside it.
    while True:
        best = best_of(fits, select)
        beside = (
            max([n for n in fits if n < best], default=best),
            min([n for n in fits if n > best], default=best),
        )
        if not (between := [(n + best) // 2 for n in beside if abs(n - best) > max(1, best // 6)]):
            return fits
        fits |= {size: fit(size) for size in between}


def _model(
    learner: str, columns: Variables, fits: dict[int, _Fit], select: Select, incomplete: float, missing: str
) -> Model:
    best = fits[size := best_of(fits, select)]
    order, switch = np.argsort(-best.tables[()].round(9), kind="stable"), len(columns)
    nodes = with_hidden(columns, Variables(fresh_names(["component"], columns.names), (tuple(range(size)),)))
    factors = pack_tables(((switch, *scope), table[order]) for scope, table in best.tables.items())
    fields = {"incomplete": incomplete, "missing": missing, **best.maximum.record}
    return Model(nodes, factors, report(learner, best.score, {"components": size}, fits, **fields))


def _class_network(rows: DiscreteRows, size: int) -> Network:
    switch = len(rows.sizes)
    return Network((*rows.sizes, size), [(switch,), *((switch, column) for column in range(switch))])


def _fit_classes(rows: DiscreteRows, size: int, settings: Settings) -> _Fit:
    network, rng = _class_network(rows, size), np.random.default_rng(settings.seed)
    starts = [_class_start(rows, network, rng) for _ in range(settings.restarts if size > 1 else 1)]
    maximum, score = rows.fit_network(network, np.array(starts), settings)
    return _Fit({scope[1:]: table for scope, table in network.tables(maximum.point)}, maximum, score)


def _class_start(rows: DiscreteRows, network: Network, rng: np.random.Generator) -> Cells:
    """Each class is the margins, drawn towards one row. The rows are picked to be far apart, as in k-means++."""
    seeds, gaps = [], np.full(len(rows.counts), np.inf)
    for _ in range(network.sizes[-1]):
        weights = rows.counts * (gaps + 1e-9 if seeds else 1)
        seeds.append(rows.values[rng.choice(len(weights), p=weights / weights.sum())])
        gaps = np.minimum(gaps, (rows.values != seeds[-1]).sum(axis=1))
    tables = [np.ones(len(seeds))]
    for margin, levels in zip(rows.margins, np.transpose(seeds), strict=True):
        own = levels[:, None] == np.arange(len(margin))
        tables.append((margin / margin.sum() * rng.uniform(0.8, 1.2, own.shape) + 0.3 * own).ravel())
    return network.estimate(np.concatenate(tables), 1e-6)


class _Trees:
    """A mixture with one choice of trees, whose tables are fitted by EM."""

    def __init__(
        self, rows: DiscreteRows, tables: Sequence[PairTables], totals: Float[np.ndarray, " components"]
    ) -> None:
        self.rows, self.parts, counts = rows, [], [totals]
        for own in tables:
            parents = rooted(best_edges(own), len(rows.sizes))[1].tolist()
            scopes = [(child,) if parent < 0 else (parent, child) for child, parent in enumerate(parents)]
            counts += [
                (own.margin(*scope) if len(scope) == 1 else own.table(*scope)).ravel() for scope in scopes
            ]
            self.parts.append(Network(rows.sizes, scopes))
        scopes = [(len(rows.sizes),), *(scope for part in self.parts for scope in part.scopes)]
        self.network = Network((*rows.sizes, len(tables)), scopes)
        kind = Circuit if rows.values.min() == MISSING else LookUps
        self.circuits = [kind(part.graph(), rows.values) for part in self.parts]
        self.bounds = np.cumsum([len(tables), *(part.lengths.sum() for part in self.parts[:-1])])
        self.maximum = Maximum(
            self.network.estimate(np.concatenate(counts), rows.smoothing), -np.inf, 0, False
        )

    def expect(self, logs: Cells) -> tuple[float, Shares, Cells]:
        """The log-likelihood, each row's share in each component, and the expected counts."""
        weights, *own = np.split(logs, self.bounds)
        runs = [circuit.run(cells[None]) for circuit, cells in zip(self.circuits, own, strict=True)]
        joint = weights[:, None] + np.concatenate([log_weights for log_weights, _ in runs])
        shares = np.exp(joint - (totals := log_sum(joint)))
        counts = shares * self.rows.counts
        cells = [expected(own)[0] for (_, expected), own in zip(runs, counts, strict=True)]
        return float(totals @ self.rows.counts), shares, np.concatenate([counts.sum(axis=1), *cells])

    def improved(self, settings: Settings, steps: int) -> "_Trees":
        def update(points: Points) -> tuple[Float[np.ndarray, " 1"], Points]:
            total, _, counts = self.expect(points[0])
            prior = self.rows.smoothing * points @ self.network.spread
            return total + prior, self.network.estimate(counts, self.rows.smoothing)[None]

        settings = replace(settings, max_steps=min(steps, settings.max_steps))
        self.maximum = maximise(update, self.network.project, self.maximum.point[None], settings)
        return self

    def regrown(self) -> "_Trees":
        return _grown(self.rows, self.expect(self.maximum.point)[1])


def _grown(rows: DiscreteRows, shares: Shares) -> _Trees:
    """Each component's Chow-Liu tree, for the rows weighted by their shares in it."""
    counted = (shares > _NEGLIGIBLE * shares.max(axis=1, keepdims=True)) & (shares > 0)
    tables = [
        pair_tables(rows.values[kept], rows.sizes, (own * rows.counts)[kept])
        for own, kept in zip(shares, counted, strict=True)
    ]
    return _Trees(rows, tables, shares @ rows.counts)


def _tree_starts(rows: DiscreteRows, size: int, start: Start, settings: Settings) -> list[_Trees]:
    rng, starts = np.random.default_rng(settings.seed), []
    if size == 1:
        return [_grown(rows, np.ones((1, len(rows.counts))))]
    if start != "random" and len(usable_columns(rows, size)) >= 3:
        tables = spectral_tables(rows, size, rng)
        starts.append(_Trees(rows, tables, np.array([own.margin(0).sum() for own in tables])))
    for number in range(0 if starts and start == "spectral" else settings.restarts):
        if number % 2:
            # Components may differ only in their trees, which classes cannot see.
            shares = rng.dirichlet(np.ones(size), len(rows.counts)).T
        else:
            quick = replace(settings, restarts=1, seed=int(rng.integers(2**63)), max_steps=_SETTLED_STEPS)
            tables = _fit_classes(rows, size, quick).tables
            logs = tables.pop(())[:, None]
            for (column,), table in tables.items():
                logs = logs + np.pad(table, [(0, 0), (0, 1)])[:, rows.values[:, column]]
            shares = np.exp(logs - log_sum(logs))
        starts.append(_grown(rows, shares))
    return starts


def _fit_trees(rows: DiscreteRows, size: int, start: Start, settings: Settings) -> _Fit:
    """Alternate between EM on the tables and a new choice of trees, which is kept only if it is better."""
    runs, steps = _tree_starts(rows, size, start, settings), 0
    for stage, length in enumerate(_SCHEDULE if size > 1 else ()):
        runs = [(run.regrown() if stage else run).improved(settings, length) for run in runs]
        runs.sort(key=lambda run: -run.maximum.objective)
        runs, steps = runs[: (len(runs) + 1) // 2 if stage >= len(_SCHEDULE) - 2 else None], steps + length
    best = runs[0].improved(settings, _SETTLED_STEPS)
    while steps < settings.max_steps:
        rival = best.regrown().improved(settings, _SETTLED_STEPS)
        gain, steps = rival.maximum.objective - best.maximum.objective, steps + rival.maximum.steps
        best = rival if gain > 0 else best
        if gain <= _SETTLED_STEPS * settings.tolerance * abs(best.maximum.objective):
            break
    maximum = best.improved(settings, settings.max_steps).maximum
    total, _, counts = best.expect(maximum.point)
    # The trees were chosen too, each from p^(p - 2) with the same prior probability.
    columns = sum(levels > 1 for levels in rows.sizes)
    bound = cheeseman_stutz(best.network, maximum.point, counts, total) - size * max(columns - 2, 0) * log(
        columns or 1
    )
    weights, *cells = np.split(maximum.point, best.bounds)
    tables: dict[tuple[int, ...], Any] = defaultdict(float, {(): weights})
    for component, (part, own) in enumerate(zip(best.parts, cells, strict=True)):
        for scope, table in part.tables(own):
            alone = np.multiply.outer(np.arange(size) == component, table.transpose(np.argsort(scope)))
            tables[tuple(sorted(scope))] += alone
    score = Score(total, best.network.parameters, float(rows.counts.sum()), bound)
    return _Fit(dict(tables), maximum._replace(steps=steps + maximum.steps), score)
