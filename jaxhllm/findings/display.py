"""A table of findings as text and as HTML."""

from collections.abc import Sequence
from html import escape
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd

from jaxhllm.findings.sizes import interval_text, rounded
from jaxhllm.model.display import term_label

_MOST_TERMS, _MOST_SENTENCES, _WIDTH = 40, 10, 110
_SMALLEST_P_VALUE = 1e-300
_SIZES = ["odds_ratio", "odds_ratio_lower", "odds_ratio_upper", "contrast", "sentence"]


def as_frame(rows: list[dict[str, Any]], p_values: Sequence[str]) -> pd.DataFrame:
    """The clearest term comes first."""
    frame = pd.DataFrame(rows, columns=["term", "order", "statistic", "df", *p_values, *_SIZES])
    frame = frame.astype(dict.fromkeys(["statistic", *p_values, *_SIZES[:3]], float))
    return frame.sort_values(["p_value", "statistic"], ascending=[True, False], ignore_index=True)


def as_text(heading: Sequence[str], terms: pd.DataFrame, method: str) -> str:
    cells = _cells(terms)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    table = [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, figures, widths[1:], strict=True)])
        for label, *figures in cells
    ]
    parts = [
        [_wrapped(line) for line in heading],
        table + _rest(terms) if len(terms) else [],
        [_wrapped(sentence) for sentence in terms["sentence"][:_MOST_SENTENCES]],
        [fill(method, _WIDTH)],
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def as_html(heading: Sequence[str], terms: pd.DataFrame, method: str) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        sides = ["left", *["right"] * (len(cells) - 2), "left"]
        parts = (
            f"<{tag} style='text-align:{side}'>{escape(cell)}</{tag}>"
            for side, cell in zip(sides, cells, strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    names, *cells = _cells(terms)
    rows = "".join(row("td", [*own, text]) for own, text in zip(cells, terms["sentence"], strict=False))
    table = f"<table>{row('th', [*names, 'in words'])}{rows}</table>" if rows else ""
    above, below = ("<br>".join(map(escape, lines)) for lines in (heading, [*_rest(terms), method]))
    # The classes stop MathJax from typesetting a name such as $a_1$.
    return f"<div class='tex2jax_ignore mathjax_ignore'><p>{above}</p>{table}<p>{below}</p></div>"


def _cells(terms: pd.DataFrame) -> list[list[str]]:
    p_values = [name for name in terms.columns if name.startswith("p_")]
    cells = [["term", "statistic", "df", *p_values, "odds ratio", "interval"]]
    for row in terms[:_MOST_TERMS].to_dict("records"):
        ratio, lower, upper = (row[name] for name in _SIZES[:3])
        size = ["" if np.isnan(ratio) else rounded(ratio), interval_text(ratio, lower, upper)]
        figures = [f"{row['statistic']:.2f}", f"{row['df']:.4g}", *(_p_text(row[name]) for name in p_values)]
        cells.append([term_label(row["term"]), *figures, *size])
    return cells


def _p_text(p_value: float) -> str:
    return f"<{_SMALLEST_P_VALUE}" if p_value < _SMALLEST_P_VALUE else f"{p_value:.2g}"


def p_equals(p_value: float) -> str:
    return f"p < {_SMALLEST_P_VALUE}" if p_value < _SMALLEST_P_VALUE else f"p = {_p_text(p_value)}"


def _rest(terms: pd.DataFrame) -> list[str]:
    hidden = len(terms) - _MOST_TERMS
    return [f"... and {hidden:,} weaker terms; .terms has them all"] if hidden > 0 else []


def _wrapped(line: str) -> str:
    return fill(line, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
