"""The likelihood stage: train the weights of the terms that were found, and keep them if held-out rows gain."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxhllm._util.floats import working_in
from jaxhllm._util.messages import warn
from jaxhllm.data.variables import MISSING, Variables
from jaxhllm.density.energy import Weights
from jaxhllm.density.packing import Packing
from jaxhllm.density.schedule import Schedule
from jaxhllm.density.trainer import BLOCK, Penalties, Trainer
from jaxhllm.density.training import Setting, State
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.training_data import Counts
from jaxhllm.inference import exact
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import Budget
from jaxhllm.model.answers import MixingWarning
from jaxhllm.model.model import Model
from jaxhllm.model.nodes import fresh_names, with_hidden
from jaxhllm.model.report import Bracket, LikelihoodStage

# Elimination takes the place of annealing up to this many cells, which take it about as long.
_NARROW = Budget(2**24)
# A model with more pairs than this times its columns is seldom that narrow.
_MOST_PAIRS_OF_NARROW = 16
# A link is dropped if it moves its hidden column's log-odds by less.
_LEAST_LINK = 0.02
_WITH_HIDDEN = Penalties(terms=2.0)
# Where rules are so sharp that chains cannot move, a start at half the weights does better. Each start has its pace.
_STARTS = {1.0: 1.0, 0.5: 2.0}
# The pace of training that goes on from a candidate, and how often one penalty is changed at most.
_LATER_PACE, _MOST_CHANGES = 0.7, 2
# A bracket whose upper end is more than this many nats above its estimate shows a mode that few chains reach.
_WIDE_BRACKET = 1.0
# Noise alone can widen a bracket by about two nats. A mode is trained away if it adds more than this.
_SPURIOUS = 3.0
# That starts at this pace, which is doubled each time that the mode survives, this many times at most.
_REPAIR_PACE, _MOST_REPAIRS = 0.05, 4
# The report's figures that no longer hold once the weights have changed.
_OUTDATED = ("log_likelihood", "parameters", "aic", "bic", "deviance", "pearson", "df", "p_value")


class Fold(NamedTuple):
    """The counts of the rows that are trained on, at this lam, and of those that are scored."""

    lam: float
    train: Counts
    test: Counts


class Losses(NamedTuple):
    """The negative log-likelihoods of held-out rows."""

    values: Float[np.ndarray, " scored"]
    counts: Counts

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.counts))

    def error(self, other: Losses) -> float:
        """The standard error of the difference between their means."""
        differences = self.values - other.values - self.mean + other.mean
        return float(np.sqrt(self.counts @ differences**2) / self.counts.sum())


@dataclass(frozen=True)
class _Candidate:
    penalties: Penalties
    setting: Setting
    state: State
    losses: Losses


def with_likelihood(
    design: Design,
    model: Model,
    trial: tuple[Fold, Model] | None,
    on_block: Callable[[], None],
    *,
    thorough: bool,
) -> Model:
    """The model with weights from the likelihood, unless a fold says that its own are as good.

    The `trial` has that fold and its model. A `thorough` stage needs one, and also tries hidden columns and other
    penalties.
    """
    packing, (whole, *parts) = Packing.of(design, model.factors, *([trial[1].factors] if trial else []))
    counts, schedule = np.asarray(design.data.rows.counts), Schedule.of(packing, thorough=thorough)
    stage, best = LikelihoodStage(kept=True), None
    with working_in("float32"):
        trainer = Trainer(packing, counts, on_block)
        weights, constant = trainer.start(whole, schedule.hidden, linked=False).weights, None
        if trial is not None:
            search = _Trial(Trainer(packing, trial[0].train, on_block), schedule, trial[0])
            before, best = search.losses(search.start(parts[0], 1.0).weights), search.best(parts[0])
            stage = _compared(before, best.losses, schedule)
            if not stage.kept:
                # The fit on all rows can have a mode far from any row, even where that of the fold has none.
                constant = _bracket(trainer, weights, schedule.last_annealing)
                again = _compared(
                    search.losses(weights, max(constant.estimate, constant.upper - _WIDE_BRACKET)),
                    best.losses,
                    schedule,
                )
                stage = again if again.kept else stage
        if stage.kept:
            if thorough and best is not None:
                trained = _continued(trainer, schedule, best, whole, model.lam)
                stage = replace(stage, penalties=tuple(best.penalties._asdict().items()))
            else:
                trained = _refitted(trainer, schedule, whole, model.lam)
            weights, constant = _without_spurious_modes(trainer, schedule, *trained)
        assert constant is not None
        changes: dict[str, Any] = {}
        if stage.kept:
            model = _as_model(packing, jax.device_get(weights), model)
            changes = dict.fromkeys(_OUTDATED) | {
                "proved": f"{model.report.proved}, before the likelihood stage"
            }
        report = replace(
            model.report,
            likelihood=stage,
            log_partition=_shifted(constant, trainer, weights, model),
            **changes,
        )
    return Model(model.nodes, model.factors, report)


def _compared(before: Losses, after: Losses, schedule: Schedule) -> LikelihoodStage:
    kept = before.mean - after.mean > schedule.least_gain + before.error(after)
    return LikelihoodStage(kept=kept, before=before.mean, after=after.mean)


def _continued(
    trainer: Trainer, schedule: Schedule, best: _Candidate, whole: Weights, lam: float
) -> tuple[State, Setting]:
    """The best candidate, trained on all rows. Terms that only all rows together found join in."""
    counts, weights = (
        np.asarray(trainer.packing.design.data.rows.counts),
        _pruned(trainer.packing, best.state.average),
    )
    moving = weights._replace(
        pairs=abs(weights.pairs) + abs(whole.pairs), higher=abs(weights.higher) + abs(whole.higher)
    )
    setting = trainer.setting(moving, counts, lam, best.penalties)
    state = best.state._replace(weights=weights, average=weights)
    return trainer.train(state, setting, counts, schedule.last_steps, _LATER_PACE), setting


def _refitted(trainer: Trainer, schedule: Schedule, weights: Weights, lam: float) -> tuple[State, Setting]:
    """From the start that ends best on the training rows. So it needs no fold, and `model.options` can repeat it."""
    counts = np.asarray(trainer.packing.design.data.rows.counts)
    trial = _Trial(trainer, replace(schedule, steps=schedule.last_steps), Fold(lam, counts, counts))
    best = trial.best(weights)
    return best.state, best.setting


def _without_spurious_modes(
    trainer: Trainer, schedule: Schedule, state: State, setting: Setting
) -> tuple[Weights, Bracket]:
    """The last weights and their bracket. A mode grows wherever no chain has been, so chains are sent into it."""
    counts = np.asarray(trainer.packing.design.data.rows.counts)
    constant = _bracket(trainer, state.average, schedule.last_annealing)
    paces = [_REPAIR_PACE * 2**repair for repair in range(_MOST_REPAIRS)]
    while (excess := constant.upper - constant.estimate) > _SPURIOUS:
        if not paces:
            warn(
                f"The model keeps a mode far from its rows, so its log-probabilities may be {excess:.0f} nats too "
                "high. report.log_partition has the bounds. goal='density' or a larger lam can remove it.",
                MixingWarning,
            )
            break
        state = trainer.train(trainer.at_suspects(state), setting, counts, BLOCK, paces.pop(0))
        constant = _bracket(trainer, state.average, schedule.last_annealing)
    return state.average, constant


@dataclass(frozen=True)
class _Trial:
    """Candidates are trained on a fold's rows, and scored on the others."""

    trainer: Trainer
    schedule: Schedule
    fold: Fold

    def losses(self, weights: Weights, constant: float | None = None) -> Losses:
        if constant is None:
            constant = _bracket(self.trainer, weights, self.schedule.annealing).estimate
        energies, counts = self.trainer.energies(weights, self.fold.test)
        return Losses(constant - energies, counts)

    def start(self, weights: Weights, share: float, *, linked: bool = False) -> State:
        """This share of the way from independent columns to these weights."""
        between = jax.tree.map(
            lambda own, other: share * own + (1 - share) * other, weights, self.trainer.packing.independent
        )
        return self.trainer.start(between, self.schedule.hidden, linked=linked)

    def best(self, weights: Weights) -> _Candidate:
        schedule, found = self.schedule, []
        for share, pace in _STARTS.items():
            found.append(
                self._trained(self.start(weights, share), weights, Penalties(), schedule.steps, pace)
            )
        if schedule.hidden:
            # Terms that are in place already would leave the hidden columns nothing to explain.
            state = self.start(weights, 0.0, linked=True)
            found.append(self._trained(state, weights, _WITH_HIDDEN, schedule.hidden_steps, 1.0))
        best = min(found, key=lambda candidate: candidate.losses.mean)
        for name, factors in schedule.changes:
            if name != "links" or np.any(best.state.weights.links):
                best = self._varied(best, weights, name, factors)
        return best

    def _varied(self, best: _Candidate, found: Weights, name: str, factors: tuple[float, ...]) -> _Candidate:
        """Multiply one penalty by the first of these factors that helps, for as long as it does."""
        first = best
        for factor in factors:
            for _ in range(_MOST_CHANGES):
                penalties = best.penalties._replace(**{name: factor * getattr(best.penalties, name)})
                other = self._trained(best.state, found, penalties, self.schedule.steps, _LATER_PACE)
                if other.losses.mean >= best.losses.mean:
                    break
                best = other
            if best is not first:
                break
        return best

    def _trained(
        self, state: State, found: Weights, penalties: Penalties, steps: int, pace: float
    ) -> _Candidate:
        """The terms that move are those of `found`, and the state's own links."""
        trainer, fold = self.trainer, self.fold
        setting = trainer.setting(
            found._replace(links=np.asarray(state.weights.links)), fold.train, fold.lam, penalties
        )
        state = trainer.train(state, setting, fold.train, steps, pace)
        return _Candidate(penalties, setting, state, self.losses(state.average))


def _bracket(trainer: Trainer, weights: Weights, steps: int) -> Bracket:
    """Exact where the model is narrow."""
    packing, weights = trainer.packing, jax.device_get(weights)
    if sum(len(term) == 2 for term in packing.terms) <= _MOST_PAIRS_OF_NARROW * len(
        packing.design.encoding.columns
    ):
        sizes = packing.design.encoding.variables.sizes + (2,) * len(weights.biases)
        graph = FactorGraph.of(packing.factors(weights), sizes)
        (value,), (too_wide,) = exact.log_weights(graph, np.full((1, len(sizes)), MISSING), _NARROW)
        if not too_wide:
            return Bracket(lower=float(value), estimate=float(value), upper=float(value))
    return trainer.bracket(weights, steps)


def _pruned(packing: Packing, weights: Weights) -> Weights:
    """Without the links that are only noise. Together they can shift the margins, so training must follow."""
    weights = jax.device_get(weights)
    sizes = np.zeros((len(weights.links), packing.owners.max() + 2))
    np.add.at(sizes.T, packing.owners, (np.abs(weights.links) * packing.spans).T)
    return weights._replace(links=weights.links * (sizes >= _LEAST_LINK)[:, packing.owners])


def _as_model(packing: Packing, weights: Weights, like: Model) -> Model:
    """The hidden columns that have links, with the strongest first."""
    sizes = np.linalg.norm(weights.links, axis=1)
    order = np.argsort(-sizes)[: np.count_nonzero(sizes)]
    names = fresh_names([f"h{number + 1}" for number in range(len(order))], like.variables.names)
    factors = packing.factors(weights._replace(links=weights.links[order], biases=weights.biases[order]))
    return Model(with_hidden(like.variables, Variables(names, ((0, 1),) * len(names))), factors, like.report)


def _shifted(constant: Bracket, trainer: Trainer, weights: Weights, model: Model) -> Bracket:
    """The model's energies differ from those of the dense weights by a constant, which one row shows."""
    row, energy = trainer.one_energy(weights)
    codes = np.full((1, len(model.nodes)), MISSING)
    codes[0, : len(model.variables)] = 0
    codes[0, trainer.packing.design.encoding.columns] = row
    graph = FactorGraph.of(model.factors, model.nodes.sizes)
    shift = float(exact.log_weights(graph, codes)[0][0]) - energy
    return Bracket(**{name: float(value + shift) for name, value in vars(constant).items()})
