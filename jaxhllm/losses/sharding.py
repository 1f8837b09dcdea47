"""Run work on rows over several devices, each of which sees only its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

AXIS = "shards"


def last_axis(ndim: int) -> PartitionSpec:
    return PartitionSpec(*[None] * (ndim - 1), AXIS)


def over_shards(
    work: Callable[[Any, Any], Any], shared: Any, per_row: Any, mesh: Mesh | None, *, summed: bool
) -> Any:
    """`work(shared, per_row)`, where the arrays of `per_row` have rows on their last axis.

    Each device takes a part of the rows, padded with zeros. The results are summed, or else joined by row.
    """
    if mesh is None:
        return work(shared, per_row)

    def padded(values: jax.Array) -> jax.Array:
        return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % mesh.size)])

    def on_device(shared: Any, per_row: Any) -> Any:
        result = work(shared, per_row)
        return jax.lax.psum(result, AXIS) if summed else jax.lax.all_gather(result, AXIS, tiled=True)

    specs = PartitionSpec(), jax.tree.map(lambda values: last_axis(values.ndim), per_row)
    sharded = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=specs,
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    return sharded(shared, jax.tree.map(padded, per_row))
