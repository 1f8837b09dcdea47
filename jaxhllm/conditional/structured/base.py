"""What all structured estimators share: their options, the choice of lam, the report, and saving."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal

import numpy as np

from jaxhllm._util.checks import check_choice, check_count, check_number
from jaxhllm._util.messages import warn
from jaxhllm.conditional.saving import read_parameters, write_estimator
from jaxhllm.conditional.structured.blocks import frank_wolfe, n_slack
from jaxhllm.conditional.structured.networks import Vector
from jaxhllm.conditional.structured.one_slack import one_slack
from jaxhllm.conditional.structured.smooth import factored_dual
from jaxhllm.conditional.structured.tasks import PerExample, Task
from jaxhllm.conditional.structured.training import Solver, Trainer
from jaxhllm.estimators.base import Estimator, check_is_fitted
from jaxhllm.io.archive import Archive, FilePath, require, require_known, saving
from jaxhllm.io.codecs import decode, encode
from jaxhllm.model.report import ConvergenceWarning, Report

SolverName = Literal["factored_dual", "n_slack", "one_slack", "frank_wolfe"]
_SOLVERS = {solver.__name__: solver for solver in (factored_dual, n_slack, one_slack, frank_wolfe)}


@dataclass(kw_only=True, repr=False, eq=False)
class Structured(Estimator, ABC):
    """Minimises the mean loss of an example, plus `lam / 2` times the squared weights.

    `ChainCRF` and `ChainSVM` document the options.
    """

    lam: float | None = None
    max_steps: int = 5000
    folds: int = 5
    seed: int | None = 0

    # The name of the loss in the report, and where the search for lam starts.
    _loss, _first_lam = "exact", 0.03

    @property
    def lam_(self) -> float:
        """The penalty that was used."""
        return self.report_.lam

    @property
    def gap_(self) -> float:
        """The duality gap: the objective is within this of its minimum."""
        return float(dict(self.report_.details)["gap"])

    def save(self, file: FilePath) -> None:
        """Write the estimator to the path `file`, which `load` opens. An existing file survives a failed write.

        >>> from jaxhllm.conditional import ChainCRF
        >>> X, y = [[[1.0], [0.0], [0.0]], [[-1.0], [0.0]]], [["a", "a", "a"], ["b", "b"]]
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ChainCRF(lam=0.1).fit(X, y).save(f"{folder}/chain.hllm")
        """
        check_is_fitted(self)
        with saving():
            sections, arrays = self._parts()
        write_estimator(file, self, sections, arrays)

    @abstractmethod
    def _solver(self) -> tuple[Solver, float]:
        """The solver and its tolerance, whose default depends on the loss."""

    @abstractmethod
    def _held_out_losses(self, task: Any, weights: Vector) -> PerExample: ...

    def _trainer(self) -> Trainer:
        """Check the options, before any work is done."""
        check_count("max_steps", self.max_steps)
        check_count("folds", self.folds, least=2)
        if self.seed is not None:
            check_count("seed", self.seed, least=0)
        if self.lam is not None:
            check_number("lam", self.lam, positive=True)
        solver, tolerance = self._solver()
        return Trainer(solver, check_number("tolerance", tolerance, positive=True), self.max_steps)

    def _train(self, trainer: Trainer, task: Task, labels: int, max_rounds: int | None) -> None:
        """Set the weights and the report. The examples have so many `labels`. `max_rounds` is for hidden states."""
        task = task if task.counts.all() else task.take(np.flatnonzero(task.counts))
        if self.lam is None:
            lam, start, selection = trainer.choose_lam(
                task, self._held_out_losses, self._first_lam, labels=labels, folds=self.folds, seed=self.seed
            )
        else:
            lam, start, selection = float(self.lam), np.zeros(task.size), None
        if max_rounds is None:
            bounds = trainer.solve(task, lam, start)
            objectives, settled = [bounds.objective], True
        else:
            bounds, objectives, settled = trainer.concave_convex(task, lam, start, max_rounds)
        self.weights_, self.objectives_ = bounds.weights, tuple(objectives)
        self.report_ = Report(
            learner=type(self).__name__,
            details=(("gap", bounds.gap),),
            lam=lam,
            objective=objectives[-1],
            converged=bounds.converged and bounds.consistent and settled,
            steps=bounds.passes,
            loss=self._loss,
            penalty="ridge",
            solver=trainer.solver.__name__,
            observations=float(task.counts.sum()),
            selection=selection,
        )
        if problem := bounds.problem:
            warn(problem, ConvergenceWarning)
        elif not settled:
            warn(
                f"The hidden variables still changed in round {max_rounds}. Raise max_rounds.",
                ConvergenceWarning,
            )

    def _parts(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The sections and the arrays of a saved file."""
        sections = {"report": encode(self.report_, Report), "objectives": encode(self.objectives_)}
        return sections, {"weights": self.weights_}

    def _restore(self, archive: Archive) -> None:
        read_parameters(archive, self)
        self.report_: Report = decode(archive.sections["report"], Report)
        self.objectives_: tuple[float, ...] = decode(archive.sections["objectives"])
        self.weights_: Vector = archive.array("weights")
        require(isinstance(self.report_, Report), "it has no report")
        require(
            self.weights_.ndim == 1 and np.isfinite(self.weights_).all(),
            "its weights are not all real numbers",
        )


@dataclass(kw_only=True, repr=False, eq=False)
class MaxMargin(Structured):
    solver: SolverName = "factored_dual"
    tolerance: float = 0.01
    max_rounds: int = 50

    _loss, _first_lam = "hinge", 0.3

    def _solver(self) -> tuple[Solver, float]:
        check_choice("solver", self.solver, SolverName)
        check_count("max_rounds", self.max_rounds)
        return _SOLVERS[self.solver], self.tolerance

    def _held_out_losses(self, task: Task, weights: Vector) -> PerExample:
        return task.errors(weights)


def restore(archive: Archive) -> Structured:
    estimator = resolve_name(f"jaxhllm.conditional:{archive.kind}")()
    estimator._restore(archive)
    require_known(archive.sections, ["parameters", *estimator._parts()[0]], "the section")
    return estimator
