"""The distribution of greatest entropy with given marginals and moments."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, Literal

import numpy as np
from scipy.sparse import block_diag, csr_array, eye_array, vstack

from jaxhllm._util.checks import check_choice, check_number
from jaxhllm._util.messages import warn
from jaxhllm.data.variables import MISSING, Variables
from jaxhllm.factors.constraints import as_factors
from jaxhllm.factors.tensors import Factors, pack_tables
from jaxhllm.factors.terms import Term
from jaxhllm.graphs.clusters import Clusters
from jaxhllm.graphs.dual import Dual, DualFit
from jaxhllm.graphs.junction import JunctionTree
from jaxhllm.graphs.pairs import count_cells
from jaxhllm.graphs.targets import ROUNDING, Levels, Marginals, Target, check_overlaps, read_targets
from jaxhllm.inference import exact
from jaxhllm.inference.engine import Engine
from jaxhllm.inference.graph import FactorGraph
from jaxhllm.model.model import Model
from jaxhllm.model.report import ConvergenceWarning, Report

Method = Literal["exact", "piecewise", "camel", "bethe"]

# The most cells in all cliques, and in the targets' cliques added up. Twenty binary columns with all pairs just fit.
MAX_EXACT_CELLS, MAX_EXACT_WORK = 2**21 + 2**10, 2**26
_TOLERANCE = 1e-9
# No entropy is negative, so a dual objective below this proves that the targets cannot be met.
_IMPOSSIBLE = -1e-6
_MOST_BETHE_ROUNDS, _BETHE_SETTLED = 500, 1e-7
# An approximate fit is checked by draws. This many estimate a share to 0.02, so a miss of 0.1 is no accident.
_DRAWS, _SWEEPS, _FAR = 1000, 50, 0.1


def maximum_entropy(
    marginals: Marginals = (),
    *,
    moments: Mapping[Any, float] | None = None,
    levels: Levels = None,
    slack: float = 0.0,
    method: Method = "exact",
) -> Model:
    """The model of greatest entropy among those with these marginals and moments.

    Args:
        marginals: Series or cross-tabulations of counts or shares, whose axes name their columns, or a dict from
            tuples of names to arrays.
        moments: The means of products of columns with numeric levels, such as `{("a",): 0.1, ("a", "b"): 0.3}`.
        levels: For columns that are in no marginal: one list for all, or a dict by name.
        slack: How far each share or moment may be from its target.
        method: "exact", or one of "piecewise", "camel" and "bethe", which take any graph, but are approximate and
            warn if they are far off.

    Returns:
        A `Model`, whose `report.objective` is its entropy.

    >>> die = maximum_entropy(moments={"face": 4.5}, levels=range(1, 7))
    >>> die.marginal("face").round(3).tolist()
    [0.054, 0.079, 0.114, 0.165, 0.24, 0.347]
    """
    check_choice("method", method, Method)
    slack = check_number("slack", slack)
    variables, targets = read_targets(marginals, {} if moments is None else moments, levels)
    check_overlaps(targets, variables, slack)
    return match(variables, targets, slack, method)


def match(variables: Variables, targets: list[Target], slack: float, method: Method) -> Model:
    """The model of greatest entropy that meets the targets, exactly or by a local form."""
    problem = _Problem(variables.sizes, targets, slack, method)
    found = problem.solve()
    if found.objective < _IMPOSSIBLE or found.error > ROUNDING:
        # The targets may only have been rounded.
        problem = _Problem(variables.sizes, targets, slack + ROUNDING, method)
        found = problem.solve()
    if found.objective < _IMPOSSIBLE:
        raise ValueError(_contradiction(variables.sizes, targets, slack + ROUNDING, method))
    if method == "piecewise":
        found = problem.solve(agreeing=False)
    elif method == "bethe":
        found = problem.with_bethe_entropy(found)
    if found.error > ROUNDING:
        warn(
            f"The marginals and moments were met only to within {found.error:.1e}, and may contradict each other. "
            "Check them, or pass a slack.",
            ConvergenceWarning,
        )
    report = Report(
        learner="maximum_entropy",
        details=(("method", method), ("slack", slack)),
        lam=slack,
        objective=found.objective,
        converged=found.error <= ROUNDING,
        optimality=found.error,
        steps=found.steps,
        loss=method,
        observations=0.0,
    )
    model = Model(variables, problem.factors(found), report)
    if method != "exact":
        _warn_if_far(model, targets, slack, method)
    return model


def far_miss(model: Model, targets: list[Target], slack: float = 0.0) -> tuple[Target, float] | None:
    """The target that draws from the model miss most, and by what share of its range, unless all are near."""
    sizes = model.variables.sizes
    engine = Engine(FactorGraph.of(model.factors, sizes), sweeps=_SWEEPS)
    codes = engine.draws(np.full((1, len(sizes)), MISSING), _DRAWS).values.T

    def miss(target: Target) -> float:
        shares = count_cells(codes, np.full(_DRAWS, 1 / _DRAWS), target.scope, sizes)
        if target.values is None:
            return np.abs(shares - target.means).max() - slack
        return (abs(target.values @ shares - target.means[0]) - slack) / (np.ptp(target.values) or 1)

    worst = max(targets, key=miss)
    return (worst, miss(worst)) if miss(worst) > _FAR else None


def _warn_if_far(model: Model, targets: list[Target], slack: float, method: Method) -> None:
    """Local tables can meet every target while the joint distribution is far from them."""
    sizes = model.variables.sizes
    if exact.impossible(FactorGraph.of(model.factors, sizes), np.full((1, len(sizes)), MISSING))[0]:
        raise ValueError(_contradiction(sizes, targets, 0.0, "exact"))
    if missed := far_miss(model, targets, slack):
        warn(
            f"The {method!r} approximation is poor here: the model misses {missed[0].name} by about "
            f"{missed[1]:.0%} of its range. Use method='exact', or fit_terms if you have rows.",
            UserWarning,
        )


def _contradiction(sizes: Sequence[int], targets: list[Target], slack: float, method: Method) -> str:
    """Name targets that cannot hold together, found by leaving out ever smaller runs of them."""
    length = len(targets)
    while length > 1:
        length = (length + 1) // 2
        for first in reversed(range(0, len(targets), length)):
            rest = targets[:first] + targets[first + length :]
            if rest and _Problem(sizes, rest, slack, method).solve().objective < _IMPOSSIBLE:
                targets = rest
    names = ", ".join(target.name for target in targets[:12])
    more = f" and {len(targets) - 12} more" if len(targets) > 12 else ""
    return (
        f"These contradict each other, since no distribution has them all: {names}{more}. "
        "Correct or drop one of them, or allow for error with a larger slack."
    )


def affordable(sizes: Sequence[int], scopes: list[Term], share: float = 1.0) -> JunctionTree | None:
    """The cliques for an exact fit, if it takes at most this share of the limits."""
    junction = JunctionTree.of(sizes, scopes, int(share * MAX_EXACT_CELLS))
    if junction is None or sum(map(junction.cells_around, scopes)) > share * MAX_EXACT_WORK:
        return None
    return junction


class _Problem:
    """The dual of a fit, as `independent` and as `agreeing`, in which overlapping clusters share their marginals.

    In an exact fit they do so anyway, and the two are the same.
    """

    def __init__(self, sizes: Sequence[int], targets: list[Target], slack: float, method: Method) -> None:
        self.sizes, self.targets, self.slack = sizes, targets, slack
        scopes = [target.scope for target in targets]
        clusters = Clusters(sizes, scopes)
        if method != "exact":
            normalise = clusters.normalise_separately
        elif junction := affordable(sizes, scopes):
            normalise = clusters.joint_normaliser(junction.order)
        else:
            raise ValueError(
                f"These {len(sizes)} columns are too densely linked for an exact fit, whose limit is about that of all "
                "pairs of twenty binary columns. Use fewer marginals, or method='bethe' if the dependences are weak."
            )
        # A marginal has a feature for each cell of its scope. A moment has one feature, with a value in each cell.
        blocks = [
            eye_array(len(target.means)) if target.values is None else csr_array(target.values[None])
            for target in targets
        ]
        self.values: Any = block_diag(blocks, format="csr")
        features, means = self.values @ clusters.margins(scopes), np.concatenate([t.means for t in targets])
        is_share = np.concatenate([np.full(len(target.means), target.values is None) for target in targets])
        # An empty cell would need an infinite weight, so it is ruled out instead.
        self.empty = is_share & (means == 0) & (slack == 0)
        offsets, kept = np.where(self.empty @ features > 0, -np.inf, 0.0), np.flatnonzero(~self.empty)
        dual = Dual(normalise, features[kept], means[kept], np.full(len(kept), slack), offsets)
        self.independent = self.agreeing = dual
        if method != "exact":
            # Each cell of a separator is one more feature: the difference of its two marginals, with a target of zero.
            self.separators, other_ends = clusters.separators()
            features = vstack([dual.features, self.separators - other_ends], "csr")
            padding = (0, other_ends.shape[0])
            self.agreeing = Dual(
                normalise, features, np.pad(dual.targets, padding), np.pad(dual.slacks, padding), offsets
            )

    def solve(self, *, agreeing: bool = True) -> DualFit:
        dual = self.agreeing if agreeing else self.independent
        return dual.solve(np.zeros(len(dual.targets)), _TOLERANCE, floor=_IMPOSSIBLE)

    def with_bethe_entropy(self, found: DualFit) -> DualFit:
        """Subtract the separators' entropies, by solving again with their tangents until they settle."""
        change, steps = np.inf, found.steps
        for _ in range(_MOST_BETHE_ROUNDS):
            shares = self.separators @ found.marginals
            offsets = self.agreeing.offsets + self.separators.T @ np.log(np.maximum(shares, _TOLERANCE**2))
            found = replace(self.agreeing, offsets=offsets).solve(found.weights, _TOLERANCE)
            change = np.abs(self.separators @ found.marginals - shares).max(initial=0)
            steps += found.steps
            if change < _BETHE_SETTLED:
                break
        return replace(found, error=max(found.error, float(change)), steps=steps)

    def factors(self, found: DualFit) -> tuple[Factors, ...]:
        """The model: a table for each scope, and the empty cells as impossible."""
        weights = np.zeros(len(self.empty))
        weights[~self.empty] = found.weights[: np.count_nonzero(~self.empty)]
        energies, empty = self.values.T @ weights, self.values.T @ self.empty.astype(float)
        tables: dict[Term, np.ndarray] = {(column,): np.zeros(size) for column, size in enumerate(self.sizes)}
        impossible, first = [], 0
        for target in self.targets:
            shape = [self.sizes[column] for column in target.scope]
            span, first = slice(first, first + prod(shape)), first + prod(shape)
            # Slack can leave a target with no weight, and so with no term.
            if energies[span].any() or not self.slack:
                tables[target.scope] = tables.get(target.scope, 0) + energies[span].reshape(shape)
            cells = np.argwhere(empty[span].reshape(shape)).tolist()
            impossible += [dict(zip(target.scope, cell, strict=True)) for cell in cells]
        return *pack_tables(tables.items()), *as_factors(impossible, range(len(self.sizes)))
