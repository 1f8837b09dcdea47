"""The distribution of each variable given all the others."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhllm._util.arrays import AnyArray, namespace, take
from jaxhllm.factors.tensors import Factors, ImpossibleCells, TableFactors, TallyFactors

# For each bucket of variables, the log-odds of each later level against level 0.
type LogOdds = Sequence[Float[Array, "variables levels-1 rows"]]

# A variable joins a bucket of wider ones only while that at most doubles the bucket's work.
_MOST_PADDING = 2


def buckets(sizes: tuple[int, ...], costs: Sequence[int] | None = None) -> list[slice]:
    """Runs of variables that can be padded to the same number of levels. Sizes must be descending.

    `costs` is the work on one level of each variable, which is padded to the largest too.
    """
    found, start, each = [], 0, np.ones(len(sizes), int) if costs is None else np.array(costs)
    for end in range(1, len(sizes) + 1):
        members, work = sizes[start : end + 1], each[start : end + 1]
        # Many binary variables get a bucket to themselves, since their loss has a faster form.
        binary_from_here = members[-1] == 2 < members[0] and len(sizes) - end > len(members)
        wasteful = members[0] * work.max() * len(members) > _MOST_PADDING * (work @ members)
        if end == len(sizes) or binary_from_here or wasteful:
            found.append(slice(start, end))
            start = end
    return found


class Conditionals(NamedTuple):
    """The distributions of some columns given the rest of each row, beside what was observed."""

    log_odds: Float[Array, "variables levels-1 rows"]
    """Of each later level against level 0."""
    targets: Float[Array, "variables levels-1 rows"]
    """Whether the row has each later level. Where a level has no rows at all, a small share is moved to it."""
    possible: Bool[AnyArray, "variables levels #rows"]
    """False for levels that a column lacks or the rest of the row rules out. Their log-odds mean nothing."""

    @classmethod
    def of(
        cls,
        log_odds: Float[Array, "variables levels-1 rows"],
        codes: Int[Array, "variables rows"],
        possible: Bool[AnyArray, "variables most_levels #rows"],
        unseen: Float[Array, "variables most_levels"] | None = None,
    ) -> Self:
        """A share `unseen` of each row is read as having that level in place of the observed one."""
        levels = log_odds.shape[1] + 1
        possible = possible[:, :levels]
        targets = (codes[:, None] == np.arange(1, levels, dtype=codes.dtype)[None, :, None]).astype(
            log_odds.dtype
        )
        if unseen is not None:
            moved = unseen.astype(log_odds.dtype)[:, :levels, None] * possible
            targets = targets * (1 - jnp.sum(moved, axis=1, keepdims=True)) + moved[:, 1:]
        return cls(log_odds, targets, possible)

    @property
    def logits(self) -> Float[Array, "variables levels rows"]:
        """The log-odds, with a zero for level 0."""
        return jnp.pad(self.log_odds, ((0, 0), (1, 0), (0, 0)))

    @property
    def observed(self) -> Float[Array, "variables levels rows"]:
        """The targets, with level 0."""
        return jnp.concatenate([1 - self.targets.sum(axis=1, keepdims=True), self.targets], axis=1)


def padded_logits(log_odds: LogOdds, levels: int) -> Float[Array, "variables levels rows"]:
    """The log-odds of all buckets in one array, with a zero for level 0."""
    return jnp.concatenate(
        [jnp.pad(odds, ((0, 0), (1, levels - 1 - odds.shape[1]), (0, 0))) for odds in log_odds]
    )


def conditional_logits(
    factors: Sequence[Factors], codes: Int[Array, "variables rows"], levels: int
) -> Float[Array, "variables levels rows"]:
    """The energy with one variable set to each level, up to a constant for each variable and row."""
    logits = jnp.zeros((len(codes), levels, codes.shape[1]))
    for batch in factors:
        if isinstance(batch, TallyFactors):
            logits = logits.at[batch.variables].add(_tally_logits(batch, codes, levels))
            continue
        for axis in range(batch.variables.shape[1]):
            values = _at_each_level(batch, take(codes, batch.variables), axis, levels)
            logits = logits.at[batch.variables[:, axis], : values.shape[1]].add(values)
    return logits


def _tally_logits(
    batch: TallyFactors, codes: Array, levels: int
) -> Float[Array, "factors order levels rows"]:
    on = take(codes, batch.variables) == batch.levels[:, :, None]
    others = jnp.sum(on, axis=1, keepdims=True) - on
    increments = jax.vmap(take)(jnp.diff(batch.weights), others)
    return increments[:, :, None] * (batch.levels[:, :, None] == np.arange(levels)[None, None])[..., None]


def _at_each_level(
    batch: Factors, codes: Array, axis: int, levels: int
) -> Float[Array, "factors levels rows"]:
    count = min(batch.tables.shape[1 + axis], levels) if isinstance(batch, TableFactors) else levels
    at_level = jax.vmap(lambda level: batch.log_potentials(codes.at[:, axis].set(level)), out_axes=1)
    return at_level(jnp.arange(count, dtype=codes.dtype))


def possible_levels(
    sizes: Sequence[int] | AnyArray,
    impossible: Sequence[ImpossibleCells],
    codes: Int[Array, "variables rows"],
    most: int | None = None,
) -> Bool[AnyArray, "variables levels #rows"]:
    """The levels that each variable has, less those that the rest of the row rules out. The observed level stays.

    Traced sizes need `most`, the number of levels to pad to.
    """
    levels = np.arange(most or int(max((2, *sizes))))[None, :, None]
    exists = levels < namespace(sizes).asarray(sizes)[:, None, None]
    if not impossible:
        return exists
    return exists & ((conditional_logits(impossible, codes, levels.size) == 0) | (codes[:, None] == levels))
