"""Pictures of models. Each function draws on `ax`, or on a new figure, and returns the Axes.

They need matplotlib, which is imported only when one is called.
"""

from jaxhllm.plots.charts import frequencies, path, selection
from jaxhllm.plots.dendrogram import tree
from jaxhllm.plots.heatmap import term
from jaxhllm.plots.intervals import forest
from jaxhllm.plots.network import graph, groups, layout
from jaxhllm.plots.page import report
from jaxhllm.plots.tiles import mosaic

__all__ = [
    "forest",
    "frequencies",
    "graph",
    "groups",
    "layout",
    "mosaic",
    "path",
    "report",
    "selection",
    "term",
    "tree",
]
