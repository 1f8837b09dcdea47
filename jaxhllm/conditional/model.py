"""The model of a `HierarchicalCRF` on the host: its file, and its answers for many rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxhllm._util.arrays import pad
from jaxhllm._util.compiling import jit
from jaxhllm._util.floats import working_in
from jaxhllm.data.table import Dataset
from jaxhllm.io.archive import Archive, require
from jaxhllm.model.conditional import ConditionalModel
from jaxhllm.model.model import Model
from jaxhllm.model.report import Report
from jaxhllm.model.storage import model_parts, read_parts

# Rows are queried in padded chunks of one size, so that any number of them shares one compiled program.
_CHUNK_ROWS = 128


def constant_model(dataset: Dataset, lam: float) -> ConditionalModel:
    """The model of labels that have one level each, in which there is nothing to fit."""
    assert dataset.features is not None
    report = Report(
        lam=lam, objective=0.0, converged=True, loss="exact", observations=float(dataset.counts.sum())
    )
    slopes = np.zeros((dataset.features.shape[1], len(dataset.variables), 1))
    return ConditionalModel(Model(dataset.variables, (), report), slopes, ())


def conditional_parts(model: ConditionalModel) -> tuple[dict[str, Any], dict[str, Any]]:
    """The sections and arrays of a file: those of the intercept as a `Model`, and the slopes."""
    sections, arrays = model_parts(model.variables, model.intercept.factors, model.intercept.report)
    arrays |= {f"term_slopes/{index}": slopes for index, slopes in enumerate(model.term_slopes)}
    return sections | {"term_slopes": len(model.term_slopes)}, arrays | {"main_slopes": model.main_slopes}


def read_conditional(archive: Archive) -> ConditionalModel:
    sections, mains = dict(archive.sections), archive.array("main_slopes")
    terms = tuple(archive.array(f"term_slopes/{index}") for index in range(sections.pop("term_slopes")))
    model = Model(*read_parts(archive._replace(sections=sections)))
    shapes = [(len(model.variables), max(model.variables.sizes))]
    shapes += [weights.shape for weights in jax.tree.leaves(model)] if terms else []
    require(
        [slopes.shape for slopes in (mains, *terms)] == [(len(mains), *shape) for shape in shapes]
        and all(np.isfinite(slopes).all() for slopes in (mains, *terms)),
        "its slopes do not fit its labels",
    )
    return ConditionalModel(model, mains, terms)


def for_each_row(
    query: Callable[..., Array],
    model: ConditionalModel,
    features: Float[np.ndarray, "rows covariates"],
    *more: np.ndarray,
) -> np.ndarray:
    """Call a method of the model with each row's features and its entries of `more`. It is compiled only once."""
    answers = []
    with working_in():
        for start in range(0, len(features), _CHUNK_ROWS):
            chunk = (pad(values[start : start + _CHUNK_ROWS], _CHUNK_ROWS) for values in (features, *more))
            answers.append(_on_chunk(query, model, *chunk))
    return np.concatenate(answers)[: len(features)]


@partial(jit, static_argnums=0)
def _on_chunk(query: Callable[..., Array], model: ConditionalModel, *rows: Array) -> Array:
    return jax.vmap(partial(query, model))(*rows)
