"""Fit given terms with no penalty."""

from collections.abc import Iterable

from jaxhllm._util.floats import working_in
from jaxhllm.factors.terms import Term, closure
from jaxhllm.hierarchical.design import Design
from jaxhllm.hierarchical.export import to_model
from jaxhllm.hierarchical.limits import check_terms
from jaxhllm.hierarchical.working_set import initial_state, optimize_terms
from jaxhllm.model.model import Model


def fit_unpenalised(design: Design, terms: Iterable[Term]) -> Model:
    """Minimise the loss alone over these terms and their sub-terms. Whether a minimum exists is not checked."""
    terms = list(terms)
    check_terms(design, terms)
    with working_in(design.options.dtype):
        (optimum,) = optimize_terms(initial_state(design), closure(terms), [0.0]).iterates
        # The goodness of fit is left out: it depends on whether a minimum exists.
        return to_model(optimum, given_terms=True, with_goodness=False)
