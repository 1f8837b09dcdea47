"""Compare synthetic rows with the real rows that they stand for."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import combinations
from math import comb

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxhllm.data.counted_rows import read_rows
from jaxhllm.data.counts import CountsLike, are_whole
from jaxhllm.data.declarations import NO_DECLARATIONS
from jaxhllm.data.frames import TableLike, as_frame
from jaxhllm.data.scales import Scale
from jaxhllm.data.table import Dataset, read_table
from jaxhllm.data.variables import Variables, listed
from jaxhllm.findings.likeness import Cells, chance_above, detector_auc, nearest_distances, total_variation

_FEWEST_ROWS = 10
# Larger tables are compared on this many of their rows, drawn at random.
_MOST_ROWS, _MOST_DETECTED, _MOST_NEIGHBOURS = 200_000, 20_000, 2_000
# Of more pairs or triples than this, as many are drawn at random.
_MOST_SETS = 2_000
_ORDERS = {"margins": 1, "pairs": 2, "triples": 3}


@dataclass(frozen=True, eq=False, repr=False)
class SyntheticComparison:
    """What `compare_synthetic` found. It prints as a short table."""

    margins: pd.DataFrame
    """For each column, the total variation distance from the training rows, largest first.

    It has the `columns`, the distance of the `synthetic` rows, and that of any `held_out` rows.
    """
    pairs: pd.DataFrame
    """The same for the cross-table of each pair of columns."""
    triples: pd.DataFrame
    """The same for triples."""
    auc: float
    """Of a boosted detector of synthetic rows among real ones. It is 0.5 if they cannot be told apart."""
    nearness: pd.DataFrame
    """The `median` distance to the nearest training row, and the share of `copies`, for each kind of row."""
    nearer: float | None
    """How often a synthetic row is nearer to the training rows than a held-out one is. Fresh rows get 0.5."""

    def __repr__(self) -> str:
        distances = {
            f"mean distance of {name}": table.drop(columns="columns").mean()
            for name in _ORDERS
            if len(table := getattr(self, name))
        }
        nearness = {
            "median distance to a training row": self.nearness["median"],
            "copies of a training row": self.nearness["copies"],
        }
        lines = [
            pd.DataFrame(distances | nearness).T.to_string(float_format="{:.3f}".format),
            f"A detector tells synthetic rows from real ones with an AUC of {self.auc:.3f} (0.5 is best).",
            "Pass held_out to see how near fresh real rows come to the training rows."
            if self.nearer is None
            else f"A synthetic row is nearer to the training rows than a held-out one in {self.nearer:.1%} of "
            "cases (fresh rows get 50%).",
            "None of this is a guarantee of privacy.",
        ]
        return "\n".join(lines)


def compare_synthetic(
    table: TableLike,
    synthetic: TableLike,
    held_out: TableLike = None,
    *,
    counts: CountsLike = None,
    seed: int = 0,
) -> SyntheticComparison:
    """Measure how well synthetic rows pass for real ones, and how near they come to the training rows.

    The rows may come from any generator. A gap counts as a value of its own. It needs scikit-learn.

    Args:
        table: The real rows that the generator was trained on. Columns that `synthetic` lacks are left out.
        synthetic: The synthetic rows.
        held_out: Real rows that the generator never saw. They show what figures fresh real rows get, and the
            detector then works on them. Without them, copies of the training rows would pass for perfect.
        counts: The name of the column that says how often each real row occurs, or those numbers for `table`.
        seed: For the detector, and for the rows that stand for a large table.

    Returns:
        The distances of margins, pairs and triples, the detector's AUC, and the nearness to training rows.

    >>> import jaxhllm as hllm
    >>> table = hllm.datasets.anes96()[["party", "vote"]].sample(frac=1, random_state=0)
    >>> synthetic = hllm.graphs.chow_liu(table[:700]).sample(244, seed=0)
    >>> compare_synthetic(table[:700], synthetic, table[700:]).auc < 0.6
    True
    """
    rng = np.random.default_rng(seed)
    frames = {"table": _listed_rows(table, counts, rng), "synthetic": _shuffled(as_frame(synthetic), rng)}
    if held_out is not None:
        frames["held_out"] = _listed_rows(held_out, None if np.ndim(counts) else counts, rng)
    together = _stacked(frames)
    dataset = read_table(together, np.ones(len(together)), missing="level", few_bins=True)
    ends = np.cumsum([len(frame) for frame in frames.values()])[:-1]
    codes = dict(zip(frames, np.split(dataset.codes, ends), strict=True))
    cells = dict(zip(frames, np.split(_cells(dataset, together), ends), strict=True))
    nominal = np.array(dataset.variables.kinds) == "nominal"

    real = cells.get("held_out", cells["table"])
    size = min(len(real), len(cells["synthetic"]), _MOST_DETECTED)
    nearest = {
        name: nearest_distances(cells[name][:_MOST_NEIGHBOURS], cells["table"], nominal)
        for name in list(frames)[1:]
    }
    nearness = {
        name: {"median": np.median(own), "copies": np.mean(own == 0)} for name, own in nearest.items()
    }
    return SyntheticComparison(
        **{name: _distances(dataset.variables, codes, order, rng) for name, order in _ORDERS.items()},
        auc=detector_auc(real[:size], cells["synthetic"][:size], nominal, seed),
        nearness=pd.DataFrame(nearness).T,
        nearer=None if held_out is None else chance_above(nearest["held_out"], nearest["synthetic"]),
    )


def _listed_rows(table: TableLike, counts: CountsLike, rng: np.random.Generator) -> pd.DataFrame:
    """One row for each observation, in a random order."""
    frame, amounts, _, _ = read_rows(table, counts, None, NO_DECLARATIONS)
    if not are_whole(amounts):
        raise ValueError(
            "The counts are not whole numbers. Compare with rows that were drawn by those weights."
        )
    ends = np.cumsum(amounts.round().astype(np.int64))
    return frame.iloc[
        ends.searchsorted(rng.choice(ends[-1], min(ends[-1], _MOST_ROWS), replace=False), "right")
    ]


def _shuffled(frame: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    return frame.iloc[rng.permutation(len(frame))[:_MOST_ROWS]]


def _stacked(frames: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """The synthetic rows' columns of all frames, one below the other."""
    names: tuple[Hashable, ...] = tuple(frames["synthetic"].columns)
    parts = []
    for argument, frame in frames.items():
        places = Variables(names, ()).places_in(frame.columns)
        if absent := [name for name, place in zip(names, places, strict=True) if place is None]:
            raise ValueError(
                f"{argument} lacks the column(s) {listed(absent)}, which the synthetic rows have."
            )
        if len(frame) < _FEWEST_ROWS:
            raise ValueError(
                f"{argument} has {len(frame)} row(s). A comparison needs at least {_FEWEST_ROWS}."
            )
        parts.append(frame.iloc[:, np.array(places, int)].set_axis(frames["synthetic"].columns, axis=1))
    together = pd.concat(parts, ignore_index=True)
    for name in names:
        # A file has as text what a frame has as dates, and the two must not count as different labels.
        if together[name].dtype == object and (
            dates := [part[name] for part in parts if part[name].dtype.kind in "mM"]
        ):
            together[name] = _as_dates(together[name], dates[0])
    return together


def _as_dates(column: pd.Series, like: pd.Series) -> pd.Series:
    scale, known = Scale.of(pd.Index(like.dropna())), column.dropna()
    if scale is None:
        return column
    # Each kind of label is read by itself, so that text is parsed in its own format.
    kinds = known.groupby(known.map(lambda label: isinstance(label, str)))
    return pd.concat(
        [pd.Series(scale.values(scale.numbers(list(own))), own.index) for _, own in kinds]
    ).reindex(column.index)


def _cells(dataset: Dataset, frame: pd.DataFrame) -> Cells:
    """The codes of nominal columns, and for the others each value's quantile, with NaN for a gap."""
    variables, cells = dataset.variables, dataset.codes.astype(float)
    for place, (name, column) in enumerate(variables.select(frame).items()):
        if variables.kind(place) != "nominal":
            known = column.notna().to_numpy()
            if name in variables.bins:
                cells[known, place] = variables.bins[name].scale.numbers(column[known])
            cells[:, place] = pd.Series(cells[:, place]).where(known).rank(pct=True)
    return cells


def _distances(
    variables: Variables,
    codes: dict[str, Int[np.ndarray, "rows columns"]],
    order: int,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Chance alone makes a distance larger for fewer rows, so equally many synthetic and held-out rows are used."""
    if comb(len(variables), order) <= _MOST_SETS:
        sets = list(combinations(range(len(variables)), order))
    else:
        sets = sorted(
            {tuple(sorted(rng.permutation(len(variables))[:order].tolist())) for _ in range(_MOST_SETS)}
        )
    others = list(codes)[1:]
    size = min(len(codes[name]) for name in others)
    distances = {
        name: [
            total_variation(
                codes["table"][:, own], codes[name][:size, own], [variables.sizes[one] for one in own]
            )
            for own in sets
        ]
        for name in others
    }
    table = pd.DataFrame({"columns": [variables.named(own) for own in sets]} | distances)
    return table.sort_values("synthetic", ascending=False, ignore_index=True)
