"""Node-wise logistic regression with a group lasso: the method of IsingFit and mgm."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from math import log
from typing import Any, Unpack

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxhllm._util.checks import check_choice, check_number
from jaxhllm.data.declarations import KindKeywords
from jaxhllm.data.table import CountsLike, MissingPolicy, TableLike
from jaxhllm.data.variables import find_column
from jaxhllm.factors.tensors import pack_tables
from jaxhllm.factors.terms import Term
from jaxhllm.graphs.edges import Cases, GraphData, Rule, checked, joined
from jaxhllm.graphs.regressions import Features, Fits, Regressions
from jaxhllm.graphs.retesting import retested
from jaxhllm.graphs.stepwise import Indices
from jaxhllm.losses.catalog import LossName
from jaxhllm.losses.logistic import multinomial_loss
from jaxhllm.model.model import Model
from jaxhllm.solvers.host import NewtonStep, newton
from jaxhllm.statistics.error_rates import Correction, ErrorRate
from jaxhllm.tuning.choose import Choice
from jaxhllm.tuning.path import Grid, warm_start

# IsingFit's and mgm's weight on the number of possible neighbours.
_GAMMA = 0.25
# glmnet's path: 100 lams, from the first at which a neighbour enters down to 1e-4 of it.
_LAM_RATIOS = np.geomspace(1, 1e-4, 100)
# A path ends once its extended BIC has not improved for `_PATIENCE` lams, and is above its best by more than
# it charges for `_MARGIN_EDGES` edges.
_PATIENCE, _MARGIN_EDGES = 10, 4
# A path that only proposes edges, to the tests or to the draws of missing cells, takes one lam in so many.
_PROPOSING_STRIDE = 5
# This leaves an objective right to about six digits.
_TOLERANCE = 5e-4
# Newton's method for the intercepts stops at a step below the first, since the error is then about its square.
# Steps are cut to the second, so that no probability underflows and makes the Hessian singular.
_SETTLED, _LONGEST_STEP = 1e-4, 10.0


@dataclass(frozen=True, eq=False)
class NodewisePath:
    """The regressions along their lams. Each table has a row for each step and a column for each response."""

    lams: pd.DataFrame
    """The lam of each fit."""
    objectives: pd.DataFrame
    """The mean loss plus the penalty."""
    losses: pd.DataFrame
    """The mean of `-log p(response given the rest)`, in nats."""
    converged: pd.DataFrame
    """Whether each fit reached its tolerance."""
    norms: Float[np.ndarray, "steps responses predictors"]
    """The size of each standardised coefficient, or of each group of them."""

    def neighbours(self, column: Hashable, step: int) -> list[Hashable]:
        """The predictors that one regression keeps.

        Args:
            column: The name of its response.
            step: The position of its lam on the path.

        Returns:
            Their names.

        >>> nodewise_path([[a, a, b] for a in (0, 1) for b in (0, 1)] * 20, lams=[0.4]).neighbours(1, step=0)
        [0]
        """
        names = self.lams.columns
        return list(names[self.norms[step, names.get_loc(find_column(column, names))] > 0])


def nodewise(
    table: TableLike,
    *,
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    rule: Rule = "and",
    gamma: float = _GAMMA,
    lam: float | None = None,
    retest: bool = True,
    alpha: float | None = None,
    correction: Correction | None = None,
    refit: bool = False,
    loss: LossName = "auto",
    seed: int = 0,
    **kinds: Unpack[KindKeywords],
) -> Model:
    """Regress each column on the others with a lasso, and join two columns if both, or either, keep the other.

    Args:
        table, counts, missing: As in `hllm.fit`.
        rule: "and" keeps an edge that both ends chose, and "or" one that either did.
        gamma: The weight of the extended BIC, by which each regression chooses its lam. Zero is BIC.
        lam: One lam for all regressions instead.
        retest: Whether, without `lam`, each edge must then pass a test given the others. Pairs of ordered columns
            that show a trend are tested too, and the edges that pass are fitted again. False gives IsingFit's network.
        alpha, correction: The error rate of those tests, as in `hllm.fit`.
        refit: Whether to fit the edges again without the lasso, if they are not tested. If not, each is the mean of
            its two estimates.
        loss: That of the refit: "auto", "exact" or "pseudo".
        seed: For the draws of missing cells.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        The pairwise `Model`.

    >>> nodewise([[a, a, b] for a in (0, 1) for b in (0, 1)] * 20).terms
    [(0, 1)]
    """
    check_choice("rule", rule, Rule)
    gamma = check_number("gamma", gamma)
    lam = None if lam is None else check_number("lam", lam, positive=True)
    error_rate = ErrorRate.of(alpha, correction)
    data = GraphData.read(table, counts, missing, kinds, loss=loss, seed=seed)
    retest = retest and lam is None
    stride = _PROPOSING_STRIDE if retest else 1
    cases, chosen = data.learn(
        lambda cases: _Chosen(cases, gamma, lam, stride), lambda chosen: chosen.edges(rule)
    )
    details = {"rule": rule, **({"gamma": gamma} if lam is None else {"lam": lam})}
    edges = chosen.edges(rule)
    if retest:
        edges = retested(data, cases, edges, error_rate, trends=True)
        return data.fitted(cases, edges, "nodewise", **details, **error_rate.keywords())
    if refit:
        return data.fitted(cases, edges, "nodewise", **details)
    return checked(_averaged(data, cases, chosen, edges, details))


def _averaged(
    data: GraphData, cases: Cases, chosen: _Chosen, kept: set[Term], details: dict[str, Any]
) -> Model:
    """The model in which each edge is the mean of its two regressions' estimates."""
    edges = {edge: chosen.table(*edge) for edge in sorted(kept)}
    mains, objective = _main_effects(
        cases, edges, data.design.data.pseudo_count / data.design.data.observations
    )
    columns, variables = data.design.encoding.columns.tolist(), data.design.encoding.variables
    tables = {(column,): np.zeros(size) for column, size in enumerate(variables.sizes)}
    tables |= {(column,): main for column, main in zip(columns, mains, strict=True)}
    pairs = (((columns[a], columns[b]), table) for (a, b), table in edges.items())
    report = data.report(
        learner="nodewise",
        details=tuple(details.items()),
        lam=details.get("lam", 0.0),
        objective=objective,
        converged=chosen.converged,
        loss="pseudo",
    )
    return Model(variables, pack_tables([*tables.items(), *pairs]), report)


def nodewise_path(
    table: TableLike,
    *,
    counts: CountsLike = None,
    missing: MissingPolicy = "use",
    lams: Sequence[float] | None = None,
    n_lams: int = 20,
    lam_ratio: float = 0.01,
    seed: int = 0,
    **kinds: Unpack[KindKeywords],
) -> NodewisePath:
    """Every column's regression of `nodewise` along a path of lams.

    Args:
        table, counts, missing, seed: As in `nodewise`.
        lams: The lams, the same for all columns.
        n_lams, lam_ratio: Without `lams`, each column gets this many. They fall geometrically from the one at
            which its first neighbour enters to this share of it.
        **kinds: `ordinal`, `nominal`, `numeric` and `ignore`, as in `hllm.fit`.

    Returns:
        The lams, objectives and sizes of the coefficients, for each step and column.

    >>> path = nodewise_path([[a, a, b] for a in (0, 1) for b in (0, 1)] * 20, lams=[0.6, 0.4])
    >>> path.neighbours(0, step=0), path.neighbours(0, step=1)
    ([], [1])
    """
    grid = Grid.of(lams, n_lams, lam_ratio, positive=True)
    data = GraphData.read(table, counts, missing, kinds, loss="pseudo", seed=seed)
    if data.incomplete:
        cases, _ = data.learn(lambda cases: _Chosen(cases, _GAMMA, None, _PROPOSING_STRIDE).edges("or"), set)
    else:
        cases = data.cases(data.design.data.rows)

    names, in_table = data.design.encoding.variables.names, data.design.encoding.columns
    shape, batches = (grid.count, len(names)), Features(cases).batches()
    largest = np.zeros(len(names))
    for batch in batches:
        largest[in_table[batch.columns]] = _largest_lams(batch) if lams is None else 0
    used = np.broadcast_to(grid.lams(lambda: largest).reshape(grid.count, -1), shape)
    losses, penalties = np.zeros((2, *shape))
    converged = np.ones(shape, bool)
    norms = np.zeros((*shape, len(names)))
    # Warm starts need falling lams, but the result keeps the user's order.
    order = np.argsort(-used.max(axis=1), kind="stable")
    for batch in batches:
        columns = in_table[batch.columns]
        for step, (_, fits) in zip(order, _follow(batch, used[order][:, columns]), strict=True):
            losses[step, columns], penalties[step, columns] = fits.losses, fits.penalties
            converged[step, columns] = fits.converged
            # A binary response's log-odds are sqrt(2) times its weights, so this is glmnet's scale.
            norms[step, columns[:, None], in_table] = 2**0.5 * batch.norms(fits.weights)
    index: Any = pd.Index(names, tupleize_cols=False)
    frames = (pd.DataFrame(values, columns=index) for values in (used, losses + penalties, losses, converged))
    return NodewisePath(*frames, norms=norms)


class _Chosen:
    """Each column's regression at its best lam, or at a given one."""

    def __init__(self, cases: Cases, gamma: float, lam: float | None, stride: int) -> None:
        self.features, self.converged = Features(cases), True
        self.neighbours = np.zeros((len(cases.sizes),) * 2, bool)
        self.logits: dict[int, Float[np.ndarray, "levels features"]] = {}
        for batch in self.features.batches():
            weights, converged = _by_criterion(batch, gamma, stride) if lam is None else _at_lam(batch, lam)
            self.converged &= bool(converged.all())
            self.neighbours[batch.columns] = batch.norms(weights) > 0
            for response, column in enumerate(batch.columns.tolist()):
                self.logits[column] = batch.logits(response, weights[response])

    def edges(self, rule: Rule) -> set[Term]:
        return joined(self.neighbours, rule)

    def table(self, a: int, b: int) -> Float[np.ndarray, "levels_a levels_b"]:
        """The mean of the two estimates of an edge, centred on both columns' frequencies."""

        def estimate(response: int, predictor: int) -> np.ndarray:
            table = self.logits[response][:, self.features.of(predictor)] @ self.features.contrasts[predictor]
            frequencies = self.features.cases.frequencies[response]
            return (table - frequencies @ table) * (frequencies > 0)[:, None]

        return (estimate(a, b) + estimate(b, a).T) / 2


def _group_weights(batch: Regressions) -> Float[np.ndarray, " variables"]:
    """What lam is multiplied by. For two binary columns the penalty is then glmnet's."""
    return np.sqrt(2 * batch.features.cases.degrees)


def _largest_lams(batch: Regressions) -> Float[np.ndarray, " responses"]:
    """For each response, the smallest lam at which it has no neighbour."""
    entry_lams = batch.norms(batch.first_gradients()) / np.maximum(_group_weights(batch), 1)
    # A little more, so that rounding lets no neighbour in.
    return 1.00001 * np.max(entry_lams, axis=1, where=batch.others, initial=1e-9)


def _follow(
    batch: Regressions,
    lams: Float[np.ndarray, "steps responses"],
    running: Bool[np.ndarray, " responses"] | None = None,
) -> Iterator[tuple[Indices, Fits]]:
    """Fit along falling lams from the intercepts alone, and yield the responses still running with their fits.

    The caller may end a response's path by clearing its entry in `running`.
    """
    running = np.ones(len(batch.columns), bool) if running is None else running
    last, older = batch.independent.copy(), batch.independent.copy()
    for step in range(len(lams)):
        if not len(which := np.flatnonzero(running)):
            return
        start = last[which]
        if step >= 2:
            start = warm_start(older[which], start, tuple(lams[step - 2 : step + 1, which, None, None]))
        radii, tolerance = lams[step, which, None] * _group_weights(batch), np.full(len(which), _TOLERANCE)
        fits = batch.fit(which, start, batch.others[which], radii=radii, tolerance=tolerance)
        older[which], last[which] = last[which], fits.weights
        yield which, fits


def _at_lam(batch: Regressions, lam: float) -> tuple[np.ndarray, Bool[np.ndarray, " responses"]]:
    """The weights at `lam`, and whether they converged. Warm starts lead there, at most a factor e apart."""
    largest = np.maximum(_largest_lams(batch), lam)
    *_, (_, fits) = _follow(batch, np.geomspace(largest, lam, 2 + int(log(largest.max() / lam)))[1:])
    return fits.weights, fits.converged


def _by_criterion(
    batch: Regressions, gamma: float, stride: int
) -> tuple[np.ndarray, Bool[np.ndarray, " responses"]]:
    """The weights of each regression at its lam of least extended BIC, and whether they converged."""
    prices = batch.prices(gamma * log(max(np.count_nonzero(batch.features.cases.degrees) - 1, 1)))
    margins = _MARGIN_EDGES * np.min(prices, axis=1, where=batch.others, initial=np.inf)
    choices = [
        Choice((weights, True)).after(0, (weights, True), entropy)
        for weights, entropy in zip(batch.independent, batch.entropies, strict=True)
    ]
    running, lams = batch.others.any(axis=1), _LAM_RATIOS[stride::stride, None] * _largest_lams(batch)
    for step, (which, fits) in enumerate(_follow(batch, lams, running), 1):
        charges = np.sum(prices[which], axis=1, where=batch.norms(fits.weights) > 0)
        scores = fits.losses + charges
        for response, weights, converged, score in zip(
            which, fits.weights, fits.converged, scores, strict=True
        ):
            choice = choices[response] = choices[response].after(step, (weights.copy(), converged), score)
            running[response] = stride * choice.since_best < _PATIENCE or choice.excess <= margins[response]
        # As in glmnet, a path also ends once it explains nearly all: its weights are on their way to infinity.
        running[which] &= fits.losses > 1e-3 * batch.entropies[which]
        # Once BIC's charge alone exceeds the loss with no neighbours, no fit can beat the empty model.
        running[which] &= charges < batch.entropies[which]
    weights, converged = zip(*(choice.best_state for choice in choices), strict=True)
    return np.array(weights), np.array(converged)


def _main_effects(
    cases: Cases, edges: dict[Term, np.ndarray], unseen_share: float
) -> tuple[list[Float[np.ndarray, " levels"]], float]:
    """The main effects that maximise the pseudo-likelihood beside these edges, and the loss that is left.

    The regressions' intercepts will not do: they belong to weights that were since averaged or dropped.
    A level with no rows gets the share `unseen_share`.
    """
    incident: list[list[tuple[int, np.ndarray]]] = [[] for _ in cases.sizes]
    for (a, b), table in edges.items():
        incident[a].append((b, table))
        incident[b].append((a, table.T))
    mains, loss = [], 0.0
    for codes, frequencies, tables in zip(cases.codes, cases.frequencies, incident, strict=True):
        fields = np.zeros((len(frequencies), len(codes)))
        for other, table in tables:
            fields += table.take(cases.codes[other], axis=1)
        # At the optimum, each level's mean probability given the other columns equals its frequency.
        wanted = np.where(frequencies > 0, frequencies, unseen_share)
        targets = np.arange(len(frequencies))[:, None] == codes
        mains.append(_intercepts(fields, targets, cases.shares, wanted / wanted.sum()))
        loss += cases.shares @ multinomial_loss(fields + mains[-1][:, None], targets)[0]
    return mains, float(loss)


def _intercepts(
    fields: Float[np.ndarray, "levels rows"],
    targets: Bool[np.ndarray, "levels rows"],
    shares: Float[np.ndarray, " rows"],
    wanted: Float[np.ndarray, " levels"],
) -> Float[np.ndarray, " levels"]:
    """What to add to the logits `fields`, so that each level's mean probability is the one wanted."""
    surplus, probabilities = targets @ shares - wanted, np.empty(fields.shape)

    def objective(intercepts: np.ndarray) -> float:
        # Newton's method proposes from the point that it evaluated last, so the probabilities are kept.
        losses, probabilities[:] = multinomial_loss(fields + intercepts[:, None], targets)
        return shares @ losses + surplus @ intercepts

    def propose(intercepts: np.ndarray, _: float) -> NewtonStep:
        fitted = probabilities @ shares
        # Adding one number to all intercepts changes nothing, so the last term gives that direction a curvature.
        hessian = np.diag(fitted) - (probabilities * shares) @ probabilities.T + np.outer(wanted, wanted)
        step = np.linalg.solve(hessian, wanted - fitted)
        size = np.abs(step).max()
        return NewtonStep(step / max(size / _LONGEST_STEP, 1), "converged" if size < _SETTLED else None)

    return newton(objective, propose, np.log(wanted)).x
