"""A model as text and as a notebook table."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from html import escape
from numbers import Real

from jaxhllm.data.columns import COUNTS
from jaxhllm.data.variables import Variables
from jaxhllm.model.report import NO_FIT, Report

_MOST_TERMS, _MOST_COLUMNS = 40, 40
_METHODS = {
    "cv": "cross-validation",
    "holdout": "held-out rows",
    "validation": "a validation table",
    "bic": "BIC",
    "ebic": "extended BIC",
}
_MISSING = {"use": "were used", "level": "were used, with 'missing' as a level", "drop": "were dropped"}

Strengths = Mapping[tuple[Hashable, ...], float]


def term_label(term: tuple[Hashable, ...]) -> str:
    """The columns' names joined by colons. A name that could be misread is quoted.

    >>> term_label(("age", "a:b"))
    "age : 'a:b'"
    """
    return " : ".join(
        repr(text) if ":" in text or not text.isprintable() else text for text in map(str, term)
    )


def as_text(
    variables: Variables, strengths: Strengths, report: Report, *, most: int | None = _MOST_TERMS
) -> str:
    heading, rows, footing = _parts(variables, strengths, report, most)
    table = [f"{strength:>9}  {label}" for label, strength in [("term", "strength"), *rows]] if rows else []
    return "\n".join([*heading, *table, *footing])


def as_html(variables: Variables, strengths: Strengths, report: Report) -> str:
    heading, rows, footing = _parts(variables, strengths, report, _MOST_TERMS)
    cells = "".join(
        f"<tr><td style='text-align:left'>{escape(label)}</td><td>{value}</td></tr>" for label, value in rows
    )
    table = (
        f"<table><tr><th style='text-align:left'>term</th><th>strength</th></tr>{cells}</table>"
        if rows
        else ""
    )
    above, below = ("<br>".join(map(escape, lines)) for lines in (heading, footing))
    # The classes stop MathJax from typesetting a name such as $a_1$.
    return f"<div class='tex2jax_ignore mathjax_ignore'><p>{above}</p>{table}<p>{below}</p></div>"


def _parts(
    variables: Variables, strengths: Strengths, report: Report, most: int | None
) -> tuple[list[str], list[tuple[str, str]], list[str]]:
    orders = Counter(len(term) for term in strengths)
    by_order = ", ".join(f"{count} of order {order}" for order, count in sorted(orders.items()))
    heading = [
        f"Log-linear model of {len(variables)} columns with {len(strengths)} term{'s' * (len(strengths) != 1)}"
        + (f" ({by_order})" if orders else ""),
        *_columns(variables, report),
        _method(report),
        *_findings(report, has_bins=bool(variables.bins)),
    ]
    strongest = sorted(strengths, key=lambda term: -round(strengths[term], 6))
    rows = [(term_label(term), f"{strengths[term]:.4f}") for term in strongest[:most]]
    hidden = len(strongest) - len(rows)
    return heading, rows, [f"... and {hidden} weaker terms; model.strengths has them all"] if hidden else []


def _columns(variables: Variables, report: Report) -> Iterator[str]:
    """What was made of the table."""
    size = f"{report.observations:,.10g} observations" if report.observations else ""
    ignored = {name: reason for name, reason in variables.ignored.items() if reason != COUNTS}
    size += "".join(f", counted by {_name(name)}" for name in variables.ignored.keys() - ignored.keys())
    if set(variables.kinds) == {"nominal"}:
        yield ", ".join(filter(None, [size, "all columns nominal"]))
    else:
        yield from filter(None, [size])
        for kind in ("numeric", "ordinal", "nominal"):
            places = [place for place, own in enumerate(variables.kinds) if own == kind]
            yield from _listing(kind, [_column(variables, place) for place in places])
    merged = [f"{_name(name)} ({len(rare.labels):,} labels)" for name, rare in variables.rare.items()]
    yield from _listing("rare labels share a level", merged)
    yield from _listing("left out", [f"{_name(name)} ({reason})" for name, reason in ignored.items()])


def _column(variables: Variables, place: int) -> str:
    """A column's name, with what its kind alone would leave a reader to guess."""
    name, levels = (
        _name(variables.names[place]),
        [level for level in variables.levels[place] if level is not None],
    )
    if variables.kind(place) == "ordinal" and len(levels) > 1 and isinstance(levels[0], str):
        return f"{name} ({_name(levels[0])} to {_name(levels[-1])})"
    if (
        variables.kind(place) == "nominal"
        and len(levels) > 2
        and all(isinstance(level, Real) for level in levels)
    ):
        return f"{name} ({len(levels)} numbers as labels)"
    return name


def _listing(title: str, items: list[str]) -> Iterator[str]:
    if items:
        more = f" and {len(items) - _MOST_COLUMNS:,} more" * (len(items) > _MOST_COLUMNS)
        yield f"{title}: {', '.join(items[:_MOST_COLUMNS])}{more}"


def _name(name: Hashable) -> str:
    text = str(name)
    return repr(text) if "," in text or not text.isprintable() else text


def _method(report: Report) -> str:
    if report.learner == NO_FIT.learner:
        return "with weights that were set or transformed, so no fit vouches for them"
    loss = f"{report.loss} loss, objective {report.objective:.6f}"
    settings = ", ".join(
        f"{name} {value if isinstance(value, str) else format(value, '.6g')}"
        for name, value in report.details
    )
    if report.learner == "hierarchical":
        proved = f"optimal over {report.proved}" if report.converged else "NOT CONVERGED"
        return ", ".join(filter(None, [f"lam {report.lam:.4g}", settings, loss, proved]))
    learner = report.learner + (f" ({settings})" if settings else "")
    return f"by {learner}, {loss}" + ("" if report.converged else ", NOT CONVERGED")


def _findings(report: Report, *, has_bins: bool) -> Iterator[str]:
    """What a reader of the terms should also know about the fit."""
    if tried := report.selection:
        chosen = f"chosen from {len(tried.lams)} values by {_METHODS.get(tried.method, tried.method)}"
        best = tried.lams[tried.scores.index(min(tried.scores))]
        refitted = report.learner == "hierarchical" and report.lam not in tried.lams
        yield (
            f"terms were sought at lam {best:.4g}, {chosen}, and then refitted"
            if refitted
            else f"lam {chosen}"
        )
    if stage := report.likelihood:
        outcome = "weights trained by likelihood" if stage.kept else "training by likelihood was not kept"
        yield outcome + (
            ""
            if stage.before is None
            else f": held-out loss {stage.before:.3f} before, {stage.after:.3f} after"
        )
    if (constant := report.log_partition) and constant.lower < constant.upper:
        yield f"log Z between {constant.lower:.2f} and {constant.upper:.2f}, by annealing forwards and in reverse"
    if report.design_df is not None:
        yield f"{report.observations:,.10g} weighted observations, with {report.design_df:,} design degrees of freedom"
    if report.incomplete:
        yield f"{report.incomplete:,.10g} observations with missing cells {_MISSING[report.missing]}"
    # Without a test, the deviance of a table of many bins tells a reader nothing.
    if report.deviance is not None and report.df is not None and not (has_bins and report.lam):
        if report.p_value is None:
            test = report.test and f", no p-value: {report.test}"
        else:
            test = f", p = {report.p_value:.3g}" + (report.test and f" ({report.test})")
        yield f"deviance {report.deviance:.4f} on {report.df} degrees of freedom{test}"
    if report.maximum_exists is False:
        yield "The likelihood has no maximum: some effects grow without bound"
