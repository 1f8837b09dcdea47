"""From groups to the supports that they allow, and back. Zeros are always a union of groups."""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxhllm._util.checks import check_count
from jaxhllm.inference.graph import as_bits, from_bits
from jaxhllm.sparsity.groups import GroupsLike, as_groups, check_indices, members

_MOST_PATTERNS = 100_000


def hull(groups: GroupsLike, indices: Iterable[int], *, size: int | None = None) -> list[int]:
    """The smallest support that the groups allow and that holds some indices.

    Args:
        groups: As in `as_groups`.
        indices: The coordinates that must be in it.
        size: The number of coordinates. It is needed only if the last ones are in no group.

    Returns:
        Its sorted indices.

    >>> hull([[0], [0, 1], [2], [1, 2]], [0, 2])
    [0, 1, 2]
    """
    groups = as_groups(groups, size)
    chosen = np.zeros(size or int(groups.member.max()) + 1, bool)
    chosen[check_indices("indices", indices, len(chosen))] = True
    return np.flatnonzero(groups.hull(chosen)).tolist()


def allowed_supports(
    groups: GroupsLike, *, size: int | None = None, limit: int = _MOST_PATTERNS
) -> list[list[int]]:
    """Every support that the groups allow.

    Args:
        groups, size: As in `hull`.
        limit: More supports than this are refused.

    Returns:
        The supports as sorted lists of indices, smallest first.

    >>> allowed_supports([[0, 1], [1]])
    [[], [0], [0, 1]]
    """
    lists = members(as_groups(groups, size))
    everything = (1 << (size or max(map(max, lists)) + 1)) - 1
    zeros = _unions([as_bits(group) for group in lists], limit)
    return _sorted_lists(everything ^ zero for zero in zeros)


def groups_for_supports(supports: Sequence[Iterable[int]], size: int) -> list[list[int]]:
    """The fewest groups that allow some supports, their intersections and the empty one.

    Args:
        supports: Lists of indices.
        size: The number of coordinates.

    Returns:
        The groups, as lists of indices.

    >>> groups_for_supports([[0], [0, 1]], 2)
    [[1], [0, 1]]
    """
    check_count("size", size)
    everything = (1 << size) - 1
    wanted = [
        as_bits(check_indices(f"supports[{place}]", support, size).tolist())
        for place, support in enumerate(supports)
    ]
    # A set of zeros that is a union of smaller ones needs no group of its own.
    groups: list[int] = []
    for zero in sorted({everything ^ support for support in [0, *wanted]}, key=int.bit_count):
        inside = 0
        for group in groups:
            if group | zero == zero:
                inside |= group
        if inside != zero:
            groups.append(zero)
    return _sorted_lists(groups)


def _unions(sets: Sequence[int], limit: int) -> set[int]:
    check_count("limit", limit)
    unions = {0}
    for bits in sets:
        unions |= {union | bits for union in unions}
        if len(unions) > limit:
            raise ValueError(
                f"These groups allow more than {limit:,} supports. Raise limit, or test one support with hull."
            )
    return unions


def _sorted_lists(sets: Iterable[int]) -> list[list[int]]:
    return sorted((list(from_bits(bits)) for bits in sets), key=lambda indices: (len(indices), indices))
