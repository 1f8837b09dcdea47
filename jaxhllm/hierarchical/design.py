"""Everything about a fit that stays the same while its terms and lam change."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, Unpack

import numpy as np
from jaxtyping import Float

from jaxhllm.data.observations import Observations
from jaxhllm.data.survey import observations_of
from jaxhllm.data.table import CountsLike, Dataset, TableLike
from jaxhllm.factors.constraints import Constraints
from jaxhllm.factors.degrees import find_degrees
from jaxhllm.factors.encoding import Encoding
from jaxhllm.factors.layout import Layout
from jaxhllm.factors.term_arrays import TermArray, among
from jaxhllm.factors.terms import Term
from jaxhllm.hierarchical.devices import Devices
from jaxhllm.hierarchical.keywords import FitKeywords
from jaxhllm.hierarchical.options import Options
from jaxhllm.hierarchical.tally import TallyBasis
from jaxhllm.hierarchical.training_data import PSEUDO_COUNT, TrainingData, encode_rows, level_counts
from jaxhllm.losses.base import Loss, NodewiseLoss
from jaxhllm.losses.catalog import choose_kernel, choose_loss
from jaxhllm.losses.fields import FieldKernel
from jaxhllm.losses.states import StateKernel
from jaxhllm.penalties.terms import Penalty


@dataclass(frozen=True, eq=False)
class Design:
    """A table's encoding, rows and constraints, with the loss and the penalty to minimise on them.

    >>> design = Design.read([[0, 0], [1, 1], [1, 1]], None, penalty="group", max_order=2)
    >>> design.data.rows.counts.tolist(), design.loss.name, design.penalty.name
    ([1.0, 2.0], 'exact', 'group')
    """

    encoding: Encoding
    data: TrainingData
    constraints: Constraints
    loss: Loss
    penalty: Penalty
    options: Options

    @classmethod
    def read(cls, table: TableLike, counts: CountsLike, **options: Unpack[FitKeywords]) -> Self:
        """From a user's table and keywords."""
        return cls.of(Options.of(options).read_rows(table, counts), **options)

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        *,
        feature_terms: bool = False,
        by_shape: bool = False,
        **options: Unpack[FitKeywords],
    ) -> Self:
        """If the dataset has features, the main effects depend on them, and with `feature_terms` the terms too."""
        checked = Options.of(options)
        devices = Devices(checked.devices, pooled=dataset.pooled)
        if checked.missing == "use" and devices.across_processes and devices.total(dataset.incomplete):
            dataset, devices = devices.pooled(dataset), Devices(checked.devices, pooled=True)
        dataset = devices.with_common_levels(dataset)
        by_level = devices.total(level_counts(dataset.codes.T, dataset.counts, max(dataset.variables.sizes)))
        checked = _resolved(checked, dataset, by_level, devices)
        assert checked.parameterization != "auto"
        assert not isinstance(checked.degree, int)
        degrees = {dataset.variables.position(name): value for name, value in (checked.degree or {}).items()}
        encoding = Encoding.of(
            dataset.variables, by_level, checked.parameterization, checked.tally, degrees, by_shape=by_shape
        )
        if dataset.features is not None:
            checked.check_with_features(feature_terms=feature_terms)
            covariates = dataset.features.shape[1]
            encoding = replace(encoding, covariates=covariates, copies=1 + covariates * feature_terms)
        constraints = Constraints.of(encoding, checked.forced, checked.forbidden, checked.impossible)

        rows, places = encode_rows(dataset, encoding, constraints)
        loss = choose_loss(checked.loss, encoding.basis, rows, encoding.copies)
        pseudo_count = PSEUDO_COUNT * float(
            min(1.0, *devices.gather(dataset.counts[dataset.counts > 0].min()))
        )
        by_level = by_level[encoding.columns]
        unseen = (by_level == 0) & (np.arange(by_level.shape[1]) < np.array(encoding.basis.sizes)[:, None])
        by_level = by_level + pseudo_count * unseen
        rows = replace(rows, pseudo_count=np.array(pseudo_count) if unseen.any() else None, mesh=devices.mesh)
        data = TrainingData(
            rows=loss.prepared(encoding.basis, rows),
            places=places,
            usable=dataset.usable,
            observations=float(devices.total(dataset.counts.sum())),
            incomplete=dataset.incomplete,
            design_df=dataset.survey and dataset.survey.degrees_of_freedom,
            pseudo_count=pseudo_count,
            frequencies=by_level / by_level.sum(axis=1, keepdims=True),
            padded_length=devices.padded_length(len(rows.counts)),
            devices=devices,
        )
        return cls(encoding, data, constraints, loss, checked.penalty_object(), checked)

    def rebuilt(self, dataset: Dataset, **changes: Unpack[FitKeywords]) -> Design:
        """The design of a dataset under the same options, but for these changes."""
        keywords: dict[str, Any] = {**vars(self.options), **changes}
        return Design.of(dataset, **keywords)

    def with_order_factor(self, factor: float) -> Design:
        options = replace(self.options, order_factor=factor)
        return replace(self, options=options, penalty=options.penalty_object())

    @cached_property
    def max_order(self) -> int:
        columns = len(self.encoding.columns)
        return min(self.options.max_order or columns, columns)

    @cached_property
    def kernel(self) -> type[StateKernel | FieldKernel]:
        return choose_kernel(self.loss, self.encoding.basis, self.data.rows, self.data.padded_length)

    @property
    def uses_states(self) -> bool:
        """Whether the loss is computed from the energies of all states."""
        return issubclass(self.kernel, StateKernel)

    @cached_property
    def imputes(self) -> bool:
        """Whether missing cells must be filled in before the loss can be computed."""
        return self.data.rows.completions is None and self.data.rows.has_gaps

    @cached_property
    def tally(self) -> TallyBasis | None:
        basis, rows = self.encoding.basis, self.data.rows
        if basis.tally is None:
            return None
        by_tally = np.bincount(basis.on(rows.codes).sum(axis=0), rows.counts, basis.tallied + 1)
        return TallyBasis.of(self.data.devices.total(by_tally), nodewise=isinstance(self.loss, NodewiseLoss))

    def layout(self, terms: Iterable[Term]) -> Layout:
        """Where the params of these terms lie. The extra ones are a tally's, or the slopes on the covariates."""
        encoding = self.encoding
        extras = (
            encoding.basis.features * (encoding.covariates or 0) if self.tally is None else self.tally.size
        )
        return Layout(encoding.basis, encoding.parameterization, list(terms), extras, encoding.copies)

    def term_weights(self, terms: TermArray) -> Float[np.ndarray, " terms"]:
        """What lam is multiplied by for each term. A forced term is as free as a main effect."""
        forced = among(terms.keys, self.encoding.term_array(self.constraints.forced).keys)
        return (
            self.penalty.weights(terms.orders, np.maximum(self.encoding.degrees_of_freedom(terms), 1))
            * ~forced
        )


def _resolved(options: Options, dataset: Dataset, by_level: np.ndarray, devices: Devices) -> Options:
    """With the parameterization named, and the degree of each ordered column listed.

    "auto" is the paper's full tables, unless some column has an order for the basis to use.
    """
    ordered = dataset.features is None and set(dataset.variables.kinds) != {"nominal"}
    if options.parameterization == "auto":
        options = replace(options, parameterization="standardized" if ordered or options.degree else "full")
    if options.parameterization != "standardized":
        return options
    degrees = find_degrees(dataset, by_level, options.degree, devices.total)
    return replace(
        options, degree=dict(zip(dataset.variables.named(degrees), degrees.values(), strict=True)) or None
    )


def observations_in(design: Design, dataset: Dataset) -> Observations:
    """The dataset's observations, each with its place among the design's distinct rows."""
    return observations_of(dataset, design.data.places, len(design.data.rows.counts))
