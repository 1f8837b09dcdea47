"""Bootstrap confidence intervals for a marginal, which include the uncertainty of selecting the terms."""

from dataclasses import replace
from typing import Unpack

import numpy as np
import pandas as pd

from jaxhllm._util.checks import check_confidence, check_count
from jaxhllm._util.floats import working_in
from jaxhllm._util.progress import Progress
from jaxhllm.data.survey import ColumnLike
from jaxhllm.data.table import CountsLike, TableLike
from jaxhllm.hierarchical.export import to_model
from jaxhllm.hierarchical.iterate import Iterate
from jaxhllm.hierarchical.keywords import FitKeywords, lists_keywords
from jaxhllm.hierarchical.learner.relaxed import RelaxedFit
from jaxhllm.hierarchical.options import Options
from jaxhllm.hierarchical.training_data import level_counts
from jaxhllm.model.evidence import Given
from jaxhllm.model.intervals import with_intervals
from jaxhllm.model.model import Model
from jaxhllm.model.queries import Columns


@lists_keywords
def bootstrap_marginal(
    table: TableLike,
    columns: Columns,
    given: Given = None,
    *,
    confidence: float = 0.95,
    resamples: int = 50,
    counts: CountsLike = None,
    weights: ColumnLike = None,
    strata: ColumnLike = None,
    clusters: ColumnLike = None,
    progress: bool | None = None,
    **options: Unpack[FitKeywords],
) -> pd.DataFrame:
    """The joint distribution of some columns with intervals, where the terms are not known beforehand.

    A penalty biases probabilities towards independence, so an interval around them would miss the truth too
    often. The estimate therefore comes from a relaxed fit, which takes nearly all the penalty off the terms
    that are significant or that the table has enough rows to estimate. The standard error is the standard
    deviation of such estimates over bootstrap resamples.

    Args:
        table: The rows, in any form that `fit` takes.
        columns: A name or a list of names.
        given: What to condition on, as in `Model.marginal`.
        confidence: The coverage of the intervals.
        resamples: How many resamples to fit.
        counts: As in `fit`, and so are `weights`, `strata`, `clusters` and `progress`.
        **options: The keywords of docs/reference/fitting.md.

    Returns:
        The `probability`, `standard_error`, `lower` and `upper` of each cell.

    >>> import jaxhllm as hllm
    >>> votes = bootstrap_marginal(hllm.datasets.anes96()[["party", "vote"]], "vote", {"party": "Republican"})
    >>> votes.columns.tolist()
    ['probability', 'standard_error', 'lower', 'upper']
    """
    settings = Options.of(options)
    check_confidence(confidence)
    check_count("resamples", resamples, least=2)
    dataset = settings.read(table, counts, weights=weights, strata=strata, clusters=clusters)
    # A model without terms refuses a wrong name or level before any work is done.
    Model(dataset.variables, ()).marginal(columns, given)
    replicates = []
    with working_in(settings.dtype), Progress(resamples, shown=progress) as bar:
        full_fit = RelaxedFit.of(dataset, options)
        for state in full_fit.resamples(resamples, np.random.default_rng(settings.seed)):
            # A state can hold several fits side by side, but here it has one.
            model = _model_with_own_frequencies(state.iterates[0])
            # If the marginal is sampled, new seeds put its Monte Carlo error into the standard error.
            replicates.append(model.marginal(columns, given, seed=len(replicates) + 1).to_numpy())
            bar.advance()
        marginal = _model_with_own_frequencies(full_fit.state.iterates[0]).marginal(columns, given)
    # The variance is uncertain because both the resamples and the sampling units are limited in number. Each
    # adds 2 / df to its relative variance, so the reciprocals add up to that of the t distribution's df.
    df = 1 / (1 / (resamples - 1) + 1 / full_fit.observations.degrees_of_freedom)
    return with_intervals(marginal, np.array(replicates).std(axis=0, ddof=1), df, confidence)


def _model_with_own_frequencies(optimum: Iterate) -> Model:
    """The fitted model, with the level frequencies of its own resample in place of the whole table's.

    A model too densely linked for exact queries is sampled, and the sampler may hold each column's margin at
    these frequencies. If all resamples shared the table's, their marginals would vary too little.
    """
    model = to_model(optimum, with_goodness=False)
    rows, encoding = optimum.problem.rows, optimum.design.encoding
    totals = level_counts(np.asarray(rows.codes), np.asarray(rows.counts), max(model.variables.sizes))
    # `encoding.columns` gives each fitted column's position in the table. Any others keep their frequencies.
    frequencies = {
        model.variables.names[column]: total[: model.variables.sizes[column]] / total.sum()
        for column, total in zip(encoding.columns.tolist(), totals, strict=False)
    }
    variables = replace(model.variables, frequencies={**model.variables.frequencies, **frequencies})
    return Model(variables, model.factors, model.report)
