"""Placing rows on devices, and agreeing on one design among processes that each hold some of the rows."""

import pickle
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxhllm._util.arrays import pad
from jaxhllm._util.compiling import round_length
from jaxhllm.data.observations import Observations
from jaxhllm.data.table import Dataset
from jaxhllm.data.variables import MISSING, Variables, listed, sorted_labels
from jaxhllm.losses.rows import Rows
from jaxhllm.losses.sharding import AXIS, last_axis

# Beside a fit to more rows than this, one more compilation is nothing.
_MANY_ROWS = 2**16


class Devices:
    """The devices that share a fit. With none given, everything runs on JAX's default device."""

    def __init__(self, devices: Sequence[Any] | None, *, pooled: bool = False) -> None:
        given = [] if devices is None else list(devices)
        if devices is not None and not (given and all(isinstance(device, jax.Device) for device in given)):
            raise ValueError(
                f"devices={devices!r} is not a list of JAX devices. Pass jax.devices(), or a part of it."
            )
        self.mesh = Mesh(np.array(given), (AXIS,)) if given else None
        self.count = max(len(given), 1)
        self.spans_processes = len({device.process_index for device in given}) > 1
        # With pooled rows every host does the same work as a single one would, and only the devices divide them.
        self.across_processes = self.spans_processes and not pooled

    def gather[Value](self, value: Value) -> list[Value]:
        """Every process's value. They must all call this at the same point."""
        if not self.across_processes:
            return [value]
        from jax.experimental.multihost_utils import process_allgather

        mine = np.frombuffer(pickle.dumps(value), np.uint8)
        longest = int(process_allgather(np.int32(len(mine))).max())
        return [pickle.loads(part.tobytes()) for part in process_allgather(pad(mine, longest))]

    def total(self, value: Any) -> Any:
        """The sum of every process's array."""
        return np.sum(self.gather(value), axis=0)

    def with_common_levels(self, dataset: Dataset) -> Dataset:
        """This process's rows, with the first process's order of columns and the levels of all."""
        if not self.across_processes:
            return dataset
        every, incomplete = zip(*self.gather((dataset.variables, dataset.incomplete)), strict=True)
        names = every[0].names
        if any(set(other.names) != set(names) for other in every):
            raise ValueError(
                f"Every process must pass the same columns, but only some have all of {listed(names)}."
            )
        if unshared := [name for name in names if not _can_be_shared(name, every)]:
            raise ValueError(
                f"Each process finds its own bins or order for {listed(unshared)}, or merges its own rare levels. "
                "Cut numbers at given points with hllm.bin_columns, give levels as a Categorical, or pass nominal=."
            )
        levels = ([other.levels[other.position(name)] for other in every] for name in names)
        variables = Variables(
            names,
            tuple(
                seen[0] if len(set(seen)) == 1 else tuple(sorted_labels(set().union(*seen)))
                for seen in levels
            ),
            kinds=every[0].kinds,
            ignored=every[0].ignored,
            dtypes={
                name: dtype
                for name, dtype in every[0].dtypes.items()
                if all(part.dtypes.get(name) == dtype for part in every)
            },
        )
        codes = np.empty_like(dataset.codes)
        for variable, name in enumerate(names):
            old = dataset.variables.position(name)
            recoded = [*map(variables.levels[variable].index, dataset.variables.levels[old]), MISSING]
            codes[:, variable] = np.array(recoded)[dataset.codes[:, old]]
        # Each process scaled its weights to a mean of one, so they must be put back on a common scale.
        scales, totals = zip(*self.gather((dataset.scale, dataset.counts.sum())), strict=True)
        counts = dataset.counts * (dataset.scale / np.average(scales, weights=totals))
        return replace(dataset, variables=variables, codes=codes, counts=counts, incomplete=sum(incomplete))

    def pooled(self, dataset: Dataset) -> Dataset:
        """The rows of all processes, for work that a host cannot do on a part: folds, and imputation."""
        if not self.across_processes:
            return dataset
        own = self.with_common_levels(dataset)
        parts = self.gather((own.codes, own.counts, np.broadcast_to(own.usable, len(own.counts))))
        codes, counts, usable = map(np.concatenate, zip(*parts, strict=True))
        survey = own.survey
        if any(self.gather(survey is not None and (survey.cluster is not None or survey.stratum.any()))):
            raise ValueError(
                "Processes cannot pool strata or clusters. Pass lam and complete rows, or use one."
            )
        survey = Observations.of_weights(counts) if any(self.gather(survey is not None)) else None
        return replace(own, codes=codes, counts=counts, usable=usable, survey=survey, pooled=True)

    def padded_length(self, rows: int) -> int:
        """A round number of rows that holds any process's, and of which every device has an equal share."""
        share = len(self.mesh.local_devices) if self.mesh and self.across_processes else self.count
        if len(set(self.gather(share))) > 1:
            raise ValueError("Every process must bring the same number of devices.")
        length = max(self.gather(rows))
        return share * -(-(length if length > _MANY_ROWS else round_length(length)) // share)

    def placed(self, rows: Rows, counts: Sequence[np.ndarray]) -> list[Rows]:
        """The rows under each of these counts, with the large arrays put on their devices once and for all."""

        def place(values: Any) -> jax.Array:
            if self.mesh is None:
                return jax.device_put(values)
            sharding = NamedSharding(self.mesh, last_axis(values.ndim))
            if self.across_processes:
                return jax.make_array_from_process_local_data(sharding, values)
            return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

        codes, covariates = jax.tree.map(place, (rows.codes, rows.covariates))
        rows = replace(rows, codes=codes, covariates=covariates)
        return [replace(rows, counts=place(part) if self.across_processes else part) for part in counts]


def padded_rows(rows: Rows, length: int) -> Rows:
    """Filled up to `length` with copies of the last row that have no count."""
    if length == len(rows.counts):
        return rows
    source = np.minimum(np.arange(length), len(rows.counts) - 1)
    covariates = None if rows.covariates is None else rows.covariates[:, source]
    return replace(
        rows, codes=rows.codes[:, source], counts=pad(np.asarray(rows.counts), length), covariates=covariates
    )


def _can_be_shared(name: Hashable, every: Sequence[Variables]) -> bool:
    """Whether a column is nominal with all its labels in every process, or ordinal with the same levels."""
    kinds = {part.kind(part.position(name)) for part in every}
    if kinds == {"ordinal"}:
        return len({part.levels[part.position(name)] for part in every}) == 1
    return kinds == {"nominal"} and not any(name in part.rare for part in every)
