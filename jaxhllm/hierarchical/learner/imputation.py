"""Multiple imputation: each completion of a table is drawn from the fit to a resample of its own."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, Unpack

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxhllm._util.arrays import ragged
from jaxhllm._util.checks import check_count
from jaxhllm._util.floats import working_in
from jaxhllm._util.progress import Progress
from jaxhllm.data.columns import COUNTS
from jaxhllm.data.counted_rows import column_that_holds, read_rows
from jaxhllm.data.counts import amounts, are_whole, row_values
from jaxhllm.data.declarations import Declarations, KindKeywords
from jaxhllm.data.design_columns import with_design_columns
from jaxhllm.data.distinct import distinct_rows
from jaxhllm.data.frames import as_frame, with_columns
from jaxhllm.data.imputations import Imputations
from jaxhllm.data.observations import Observations
from jaxhllm.data.survey import ColumnLike
from jaxhllm.data.table import CountsLike, Dataset, TableLike
from jaxhllm.data.variables import MISSING, Variables, distinct_labels
from jaxhllm.factors.constraints import as_factors
from jaxhllm.factors.tensors import ImpossibleCells
from jaxhllm.hierarchical.keywords import FitKeywords, lists_keywords
from jaxhllm.hierarchical.learner.relaxed import RelaxedFit
from jaxhllm.hierarchical.options import Options
from jaxhllm.hierarchical.state import FitState
from jaxhllm.inference.exact import Codes
from jaxhllm.losses.exact import list_completions
from jaxhllm.losses.fields import FieldKernel
from jaxhllm.losses.imputation import draw_states, resample
from jaxhllm.losses.states import StateKernel
from jaxhllm.model.imputation import complete_columns

MAX_IMPUTATIONS = 10_000
# Where counts stand for more incomplete observations than this, several share a draw.
_MOST_DRAWS = 2**20
# Draws that start from the same chain of EM go on for this many sweeps.
_SWEEPS_APART = 4


@lists_keywords
def multiple_impute(
    table: TableLike,
    m: int = 20,
    *,
    counts: CountsLike = None,
    weights: ColumnLike = None,
    strata: ColumnLike = None,
    clusters: ColumnLike = None,
    progress: bool | None = None,
    **options: Unpack[FitKeywords],
) -> Imputations:
    """Complete a table `m` times over, so that the completions differ by all that is unknown about the gaps.

    Each is drawn from a fit to its own bootstrap resample, with its own terms and weights. The cells must be
    missing at random, given the table's other columns.

    Args:
        table: The rows, in any form that `fit` takes.
        m: How many completions to draw.
        counts: A column's name, or one number for each row. An incomplete row is split among its completions.
        weights: Sampling weights, as in `fit`.
        strata: The stratum of each row.
        clusters: The cluster of each row.
        progress: Whether to show a progress bar.
        **options: `seed`, and the other keywords of docs/reference/fitting.md. `forced` names terms that every fit
            must have.

    Returns:
        A sequence of pandas DataFrames, in which observed cells and columns that are left out are as they were.
        `fit_terms` takes it in place of a table, and pools its fits by Rubin's rules.

    >>> import jaxhllm as hllm
    >>> table = hllm.datasets.anes96()[["party", "vote"]]
    >>> imputations = multiple_impute(table.assign(vote=table["vote"].where(table.index % 3 > 0)), m=5)
    >>> len(imputations), imputations[0].isna().any(axis=None).item()
    (5, False)
    """
    settings = Options.of(options)
    check_count("m", m)
    if m > MAX_IMPUTATIONS:
        raise ValueError(f"m={m} is over the limit of {MAX_IMPUTATIONS:,}. Twenty to a hundred are usual.")
    if settings.missing != "use":
        raise ValueError(f"missing={settings.missing!r} leaves no gaps to impute. Leave that option out.")
    design = {"weights": weights, "strata": strata, "clusters": clusters}
    dataset = settings.read(table, counts, **design)
    frame, counts = _rows_with_counts(table, counts, dataset, settings)
    given = {key: row_values(frame, key, value) for key, value in design.items() if value is not None}
    sampling = {
        key: column.to_numpy() if column.name is None else column.name for key, column in given.items()
    }
    declared = {key: getattr(settings, key) for key in (*KindKeywords.__annotations__, "impossible")}
    if isinstance(settings.impossible, Mapping):
        declared["impossible"] = [settings.impossible]
    rows, random = _Rows.of(frame, counts, dataset), np.random.default_rng(settings.seed)
    imputations = Imputations((), sampling | ({} if counts is None else {"counts": counts}), declared)
    if not rows.gaps.any():
        return replace(imputations, frames=tuple(frame.copy() for _ in range(m)))

    completions = []
    with working_in(settings.dtype), Progress(m, shown=progress) as bar:
        dataset = with_design_columns(replace(dataset, codes=rows.codes))
        for draws in _draws(
            RelaxedFit.of(dataset, options, len(rows.variables)), m, dataset, rows.drawn, random
        ):
            completions.append(rows.completed(draws, random))
            bar.advance()
    frames, sources = zip(*completions, strict=True)
    return replace(imputations, frames=frames, sources=() if counts is None else sources)


def _rows_with_counts(
    table: TableLike, counts: CountsLike, dataset: Dataset, settings: Options
) -> tuple[pd.DataFrame, Hashable]:
    """A frame with the dataset's rows, and the name of its column of counts if it has any."""
    frame, variables = as_frame(table), dataset.variables
    if None in variables.places_in(frame.columns) or len(frame) != len(dataset.counts):
        frame, counts = read_rows(table, counts, None, Declarations.of(settings))[:2]
    elif counts is None:
        counts = next((name for name, reason in variables.ignored.items() if reason == COUNTS), None)
    if counts is None:
        return frame, None
    column = row_values(frame, "counts", column_that_holds(frame, counts) if np.ndim(counts) else counts)
    name = "count" if column.name is None else column.name
    while column.name is None and name in frame.columns:
        name = f"{name}_"
    frame = frame.copy()
    frame[name] = column.astype(int) if column.name is None and are_whole(column.to_numpy()) else column
    return frame, name


@dataclass(frozen=True, eq=False)
class _Rows:
    """A user's rows, and the draws that complete them: one for each incomplete observation."""

    frame: pd.DataFrame
    counts: Hashable
    variables: Variables
    codes: Codes
    """A label that no observation has is coded as missing, but is no gap. Only a row of no weight has one."""
    gaps: Bool[np.ndarray, "rows variables"]
    drawn: Int[np.ndarray, " draws"]
    """The row of each draw."""
    shares: Float[np.ndarray, " draws"]
    """The share of its row's count that each draw stands for."""

    @classmethod
    def of(cls, frame: pd.DataFrame, counts: Hashable, dataset: Dataset) -> Self:
        variables, codes, gaps = dataset.variables, dataset.codes.copy(), dataset.codes == MISSING
        # The dataset holds other rows' codes in place of some that count for nothing.
        for variable, (name, column) in enumerate(variables.select(frame.loc[dataset.counts == 0]).items()):
            cells, labels = distinct_labels(column, name)
            found = variables.codes_of(variable, labels, required=False)[cells]
            codes[dataset.counts == 0, variable] = np.where(
                variables.frequencies[name][found] > 0, found, MISSING
            )
            gaps[dataset.counts == 0, variable] = cells == MISSING
        observations = dataset.survey or Observations.of_counts(dataset.counts)
        numbers = np.bincount(observations.row, observations.number, len(frame)).astype(np.int64).clip(1)
        numbers *= gaps.any(axis=1)
        copies = np.ceil(numbers * min(1, _MOST_DRAWS / max(numbers.sum(), 1))).astype(np.int64)
        row, place = ragged(copies)
        each = numbers[row] // copies[row] + (place < numbers[row] % copies[row])
        return cls(frame, counts, variables, codes, gaps, row, each / numbers[row])

    def completed(
        self, draws: Codes, random: np.random.Generator
    ) -> tuple[pd.DataFrame, Int[np.ndarray, " rows"]]:
        """A complete frame, and the original row of each of its rows. Equal draws of one row are merged."""
        draws = np.where(self.gaps[self.drawn], draws[:, : len(self.variables)], self.codes[self.drawn])
        frame, source, codes = self.frame, np.arange(len(self.frame)), self.codes.copy()
        codes[self.drawn] = draws
        if len(self.drawn) > self.gaps.any(axis=1).sum():
            whole = np.flatnonzero(~self.gaps.any(axis=1))
            listed = np.column_stack([np.append(whole, self.drawn), np.vstack([self.codes[whole], draws])])
            merged, places = distinct_rows(listed, (len(frame), *self.variables.sizes))
            source, codes = merged[:, 0], merged[:, 1:]
            frame = frame.iloc[source].reset_index(drop=True)
            old = amounts(frame[self.counts], "counts")
            new = old * np.bincount(places, np.append(np.ones(len(whole)), self.shares))
            frame[self.counts] = (
                pd.Series(new.round()).astype(frame[self.counts].dtype) if are_whole(old) else new
            )
        columns = complete_columns(self.variables, frame, self.gaps[source], codes, random, {})
        return with_columns(frame, frame, columns), source


def _draws(
    fit: RelaxedFit,
    count: int,
    dataset: Dataset,
    rows: Int[np.ndarray, " draws"],
    random: np.random.Generator,
) -> Iterator[Codes]:
    """These rows, completed under the fit to each of so many resamples."""
    design, variables = fit.state.design, dataset.variables
    # A level that was declared, but that no row has, is never drawn.
    unseen = [
        {column: code}
        for column, name in enumerate(variables.names)
        for code in np.flatnonzero(variables.frequencies[name] == 0).tolist()
    ]
    columns, sizes = design.encoding.columns, design.encoding.basis.sizes
    impossible = as_factors(design.constraints.cells + unseen, columns.tolist())
    # The other gaps lie in constant columns.
    varying = np.flatnonzero((dataset.codes[rows][:, columns] == MISSING).any(axis=1))
    places, distinct = design.data.places[rows[varying]], np.asarray(design.data.rows.codes)
    listed = None if design.imputes else list_completions(distinct, sizes, impossible)
    for state in fit.resamples(count, random):
        codes, (kernel, coefficients, _) = dataset.codes[rows].clip(0), state.iterates[0].parts
        if listed is None:
            drawn = _continued_chains(state, places, impossible, random)
            codes[np.ix_(varying, columns)] = drawn.T
        elif len(varying):
            assert isinstance(kernel, StateKernel)
            drawn = np.unravel_index(draw_states(kernel, coefficients, listed, places, random), sizes)
            codes[np.ix_(varying, columns)] = np.transpose(drawn)
        yield codes


def _continued_chains(
    state: FitState,
    rows: Int[np.ndarray, " draws"],
    impossible: Sequence[ImpossibleCells],
    random: np.random.Generator,
) -> Int[np.ndarray, "variables draws"]:
    """Completions of these distinct rows, by Gibbs chains that start where those of EM ended."""
    (kernel, coefficients, chains), distinct = (
        state.iterates[0].parts,
        np.asarray(state.design.data.rows.codes),
    )
    assert isinstance(kernel, FieldKernel)
    assert state.imputer is not None
    # The chains of one distinct row stand together, and its draws take them in turn.
    _, first, chains_of = np.unique(state.imputer.source, return_index=True, return_counts=True)
    turn = pd.Series(rows).groupby(rows).cumcount().to_numpy()
    starts = np.asarray(chains.codes)[:, first[rows] + turn % chains_of[rows]]
    missing = distinct[:, rows] == MISSING
    sweeps = 1 if (turn < chains_of[rows]).all() else _SWEEPS_APART
    steps = sweeps * int(missing.sum(axis=0).max())
    among = replace(chains, impossible=impossible)
    return resample(kernel, coefficients.astype(np.float32), starts, missing, among, random, steps)[0]
