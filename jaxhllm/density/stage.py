"""The likelihood stage: train the weights of the terms that were found, and keep them if held-out rows gain."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxhllm._util.floats import working_in
from jaxhllm.data.variables import MISSING, Variables
from jaxhllm.density.energy import Weights
from jaxhllm.density.packing import Packing
from jaxhllm.density.schedule import Schedule
from jaxhllm.density.trainer import Penalties, Trainer
from jaxhllm.density.training import State
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.training_data import Counts
from jaxhllm.inference import exact
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.inference.planning import Budget
from jaxhllm.model.model import Model
from jaxhllm.model.nodes import fresh_names, with_hidden
from jaxhllm.model.report import Bracket, LikelihoodStage

# Elimination takes the place of annealing up to this many cells, which take it about as long.
_NARROW = Budget(2**24)
# A model with more terms than this times its columns is not worth planning an elimination for.
_MOST_TERMS_OF_NARROW = 64
# A link is dropped if it moves its hidden column's log-odds by less, at any level.
_LEAST_LINK = 0.02
_WITH_HIDDEN = Penalties(terms=2.0)


class Fold(NamedTuple):
    """A model of some of the rows, with the counts of those and of the others."""

    model: Model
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
    state: State
    weights: Weights
    losses: Losses

    @property
    def score(self) -> float:
        return self.losses.mean


def with_likelihood(
    design: Design, model: Model, fold: Fold | None, on_block: Callable[[], None], *, thorough: bool
) -> Model:
    """The model with weights from the likelihood, unless the `fold` says that its own are as good.

    A `thorough` stage also tries hidden columns and other penalties, and takes far longer.
    """
    packing, (whole, *part) = Packing.of(design, model.factors, *([fold.model.factors] if fold else []))
    counts, schedule = np.asarray(design.data.rows.counts), Schedule.of(packing, thorough=thorough)
    stage, best = LikelihoodStage(kept=True), None
    with working_in("float32"):
        if fold is not None:
            trial = _Trial(Trainer(packing, fold.train, on_block), schedule, fold)
            before = trial.losses(trial.trainer.start(part[0], schedule.hidden, linked=False).weights)
            best = trial.best(part[0])
            kept = best.score < before.mean - schedule.least_gain - before.error(best.losses)
            stage = LikelihoodStage(kept=kept, before=before.mean, after=best.score)
        trainer = Trainer(packing, counts, on_block)
        if not stage.kept:
            weights = trainer.start(whole, schedule.hidden, linked=False).weights
            constant = _bracket(trainer, weights, schedule, schedule.last_annealing)
            return _reported(model, stage, _shifted(constant, trainer, weights, model))
        if thorough and best is not None:
            weights, penalties = _pruned(packing, best.weights), best.penalties
            state = best.state._replace(weights=weights, average=weights)
            # Terms that only all rows together found join in.
            moving = weights._replace(
                pairs=abs(part[0].pairs) + abs(whole.pairs), higher=abs(part[0].higher) + abs(whole.higher)
            )
            setting = trainer.setting(moving, counts, model.lam, penalties)
            state = trainer.train(state, setting, counts, schedule.last_steps, schedule.later_pace)
        else:
            state, penalties = trainer.start(whole, 0), Penalties()
            setting = trainer.setting(state.weights, counts, model.lam, penalties)
            state = trainer.train(state, setting, counts, schedule.steps)
        weights = jax.device_get(state.average)
        constant = _bracket(trainer, weights, schedule, schedule.last_annealing)
    refitted = _as_model(packing, weights, model)
    figures = dict.fromkeys(
        ("log_likelihood", "parameters", "aic", "bic", "deviance", "pearson", "df", "p_value")
    )
    stage = replace(stage, penalties=tuple(penalties._asdict().items()))
    proved = f"{model.report.proved}, before the likelihood stage"
    return _reported(
        refitted, stage, _shifted(constant, trainer, weights, refitted), proved=proved, **figures
    )


@dataclass(frozen=True)
class _Trial:
    """Candidates are trained on a fold's rows, and scored on the others."""

    trainer: Trainer
    schedule: Schedule
    fold: Fold

    def losses(self, weights: Weights) -> Losses:
        constant = _bracket(self.trainer, weights, self.schedule, self.schedule.annealing)
        energies, counts = self.trainer.energies(weights, self.fold.test)
        return Losses(constant.estimate - energies, counts)

    def best(self, weights: Weights) -> _Candidate:
        schedule, start = self.schedule, self.trainer.start
        plain = start(weights, schedule.hidden, linked=False)
        found = [self._trained(plain, plain.weights, Penalties(), schedule.steps)]
        if schedule.hidden:
            # Terms that are in place already would leave the hidden columns nothing to explain.
            state = start(self.trainer.packing.independent, schedule.hidden)
            moving = weights._replace(links=state.weights.links)
            found.append(self._trained(state, moving, _WITH_HIDDEN, schedule.hidden_steps))
        best = min(found, key=lambda candidate: candidate.score)
        for name, factors in schedule.changes:
            if name != "links" or np.any(best.weights.links):
                best = self._varied(best, name, factors)
        return best

    def _varied(self, best: _Candidate, name: str, factors: tuple[float, ...]) -> _Candidate:
        """Multiply one penalty by the first of these factors that helps, for as long as it does."""
        first = best
        for factor in factors:
            for _ in range(self.schedule.most_changes):
                penalties = best.penalties._replace(**{name: factor * getattr(best.penalties, name)})
                other = self._trained(
                    best.state, best.weights, penalties, self.schedule.steps, self.schedule.later_pace
                )
                if other.score >= best.score:
                    break
                best = other
            if best is not first:
                break
        return best

    def _trained(
        self, state: State, moving: Weights, penalties: Penalties, steps: int, pace: float = 1.0
    ) -> _Candidate:
        trainer, fold = self.trainer, self.fold
        setting = trainer.setting(moving, fold.train, fold.lam, penalties)
        state = trainer.train(state, setting, fold.train, steps, pace)
        candidate = _Candidate(penalties, state, state.average, self.losses(state.average))
        return candidate


def _bracket(trainer: Trainer, weights: Weights, schedule: Schedule, steps: int) -> Bracket:
    """Exact where the model is narrow."""
    packing, weights = trainer.packing, jax.device_get(weights)
    if (
        len(packing.terms) <= _MOST_TERMS_OF_NARROW * len(packing.design.encoding.columns)
        or schedule.listable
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


def _reported(model: Model, stage: LikelihoodStage, constant: Bracket, **changes: object) -> Model:
    return Model(
        model.nodes, model.factors, replace(model.report, likelihood=stage, log_partition=constant, **changes)
    )
