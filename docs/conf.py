"""Sphinx settings. Build the manual with `sphinx-build -W docs docs/_build`; the tests run its examples."""

import re
from importlib.metadata import version as installed_version

from sphinx.application import Sphinx

project, release = "jaxhllm", installed_version("jaxhllm")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme, html_show_copyright = "furo", False
myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 4
default_role = "code"
autodoc_member_order, autodoc_typehints = "bysource", "none"
autodoc_default_options = {"members": True, "inherited-members": "tuple, Sequence, float, BaseException"}


def mark_formulas(app: Sphinx, what: str, name: str, obj: object, options: object, lines: list[str]) -> None:
    """Docstrings indent their formulas, as Markdown does. reStructuredText also wants `::` above them."""
    lines[:] = re.sub(r"\n\n(?= {4})", "\n\n::\n\n", "\n".join(lines)).split("\n")


def skip_foreign(app: Sphinx, what: str, name: str, obj: object, skip: bool, options: object) -> bool:
    """Estimators inherit methods from scikit-learn, which has its own manual."""
    return skip or (getattr(obj, "__module__", None) or "").startswith("sklearn")


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", mark_formulas)
    app.connect("autodoc-skip-member", skip_foreign)
