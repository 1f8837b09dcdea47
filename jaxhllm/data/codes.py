"""Whether whole numbers are codes, such as those of regions, and no measurement.

Other columns depend smoothly on a measurement, so their means are alike at neighbouring values. At neighbouring
codes they differ as much as at any two. The test is von Neumann's ratio of those two variances.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhllm.data.identifiers import is_code_name, is_measure_name
from jaxhllm.data.ordering import find_spikes, probes, smoothed_frequencies
from jaxhllm.data.scales import Numbers
from jaxhllm.data.variables import MANY_LEVELS, MOST_UNDECLARED_LEVELS, Variables

# The observations that each code has on average, among up to `MANY_LEVELS` codes and among more.
_FEWEST_FOR_FEW, _FEWEST_FOR_MANY = 3, 10
# Frequencies are smooth if the correlation of neighbours is this many standard errors above zero.
_SMOOTH = 2.2
# The ratio is 1 for shuffled codes, and near 0 for a measurement.
_LEAST_RATIO = 0.5
# In standard errors. Each column is tested against up to some hundred functions of others.
_SIGNIFICANT, _TREND = 4.5, 3.5
# Functions are clipped here, so that one row with a rare level decides nothing.
_LARGEST_PROBE = 2.5
# A column is tested against this many of its nearest neighbours in the table.
_MOST_COLUMNS = 40
# One value in so many, at each end, is in a tail. Between those, codes lack this many times what chance explains.
_TAIL_PARTS, _UNEXPLAINED = 10, 4
# Of those codes, less than this share occur only once.
_MOST_SINGLE = 0.25


def may_be_codes(name: Hashable, numbers: Numbers, observations: Float[np.ndarray, " values"]) -> bool:
    """Whether a column's name, distinct whole numbers and their frequencies leave it open that they are codes."""
    count = len(numbers)
    each = _FEWEST_FOR_FEW if count <= MANY_LEVELS else _FEWEST_FOR_MANY
    if count > min(MOST_UNDECLARED_LEVELS, observations.sum() / each):
        return False
    if is_code_name(name):
        return True
    order = np.argsort(numbers)
    numbers, logs = numbers[order], np.log(observations[order]) - np.log(observations).mean()
    # A measurement's frequencies rise and fall smoothly.
    if (
        is_measure_name(name)
        or numbers[0] < -1
        or logs[1:] @ logs[:-1] > _SMOOTH / np.sqrt(count) * (logs @ logs + 1e-9)
    ):
        return False
    # Codes are dealt out nearly in turn, or have a fixed length. A few may be any numbers without a long tail.
    in_turn = np.ptp(numbers[1:-1]) <= 2 * count * np.gcd.reduce(np.diff(numbers).astype(np.int64))
    fixed_length = numbers[-1] < 10 ** len(str(int(numbers[0])))
    no_tail = count <= MANY_LEVELS and np.median(numbers) - numbers[0] > np.ptp(numbers) / 5
    return bool(in_turn or fixed_length or no_tail)


def skips_numbers(numbers: Numbers, observations: Float[np.ndarray, " values"]) -> bool:
    """Whether more numbers are absent from the middle of the range than a sample of a measurement would lack."""
    order = np.argsort(numbers)
    end = len(order) // _TAIL_PARTS
    middle = order[end : len(order) - end]
    steps = np.diff(numbers[middle]).astype(np.int64)
    absent = steps.sum() // np.gcd.reduce(steps) - len(steps)
    # Chao's estimate of how many values a sample lacks, from those that it has once and twice.
    once, twice = (np.count_nonzero(observations[middle].round() == times) for times in (1, 2))
    # A measurement with heaps skips numbers too, but has many values only once.
    return bool(once < _MOST_SINGLE * len(middle) and absent > _UNEXPLAINED * (1 + once**2 / (2 * twice + 2)))


def find_codes(
    variables: Variables,
    codes: Int[np.ndarray, "rows variables"],
    observations: Float[np.ndarray, " rows"],
    ranks: Mapping[int, Int[np.ndarray, " rows"]],
    skipping: Collection[int],
) -> Iterator[int]:
    """Those of some columns that hold codes. `ranks` has each cell's place among its column's values, or -1.

    The `skipping` ones are codes too if nothing depends on them, since their bins would hold values that never occur.
    """
    columns, functions = codes.T, {}
    for column, cells in ranks.items():
        values, cells = cells.max() + 1, cells.astype(np.intp) + 1
        counts = np.bincount(cells, observations, values + 1)[1:]
        # A spike, such as a count's zeros, differs from its neighbours in a measurement too.
        ordinary = ~find_spikes(counts / max(counts.sum(), 1)) & (counts >= _FEWEST_FOR_FEW)
        parts = [np.zeros((4, 0))]
        nearest = np.argsort(abs(np.arange(len(variables)) - column), kind="stable")
        for other in nearest[1 : _MOST_COLUMNS + 1].tolist():
            size = variables.sizes[other]
            if other not in functions:
                shares = smoothed_frequencies(variables.frequencies[variables.names[other]])
                functions[other] = probes(variables, other, shares).clip(-_LARGEST_PROBE, _LARGEST_PROBE)
            table = np.bincount(
                cells * (size + 1) + columns[other] + 1, observations, (values + 1) * (size + 1)
            )
            parts.append(_variances(table.reshape(values + 1, -1)[1:, 1:][ordinary], functions[other]))
        rough, if_shuffled, error, trend = np.hstack(parts)
        related: Bool[np.ndarray, " probes"] = np.maximum(rough, if_shuffled) > _SIGNIFICANT * error
        uneven = rough[related].sum() > _LEAST_RATIO * if_shuffled[related].sum()
        unrelated = not (related.any() or (trend > _TREND).any())
        if ((rough > _SIGNIFICANT * error).any() and uneven) or (unrelated and column in skipping):
            yield column


def _variances(
    table: Float[np.ndarray, "values levels"], functions: Float[np.ndarray, "levels probes"]
) -> Float[np.ndarray, "4 probes"]:
    """The squared differences of each function's neighbouring means, less noise.

    Then what they would be if the values were shuffled, their standard error, and the z-score of a linear trend.
    """
    table = table[table.any(axis=1)]
    counts, total = table.sum(axis=1), table.sum()
    if len(counts) < 3 or total < 2 * len(counts):
        return np.zeros((4, 0))
    means, df = table @ functions / counts[:, None], len(counts) - 1
    noise = (table.sum(axis=0) @ functions**2 - counts @ means**2).clip(min=0) / (total - len(counts))
    spread = (counts @ (means - counts @ means / total) ** 2 - df * noise) / (total - counts @ counts / total)
    precisions = 1 / (1 / counts[:-1] + 1 / counts[1:])
    rough = precisions @ np.diff(means, axis=0) ** 2 - df * noise
    places = np.arange(len(counts)) - counts @ np.arange(len(counts)) / total
    trend = np.abs(counts * places @ means) / np.sqrt(counts @ places**2 * noise + 1e-6)
    # The floor keeps rounding from counting as evidence where a function is constant.
    return np.array([rough, 2 * precisions.sum() * spread, np.sqrt(3 * df) * noise + 1e-6, trend])
