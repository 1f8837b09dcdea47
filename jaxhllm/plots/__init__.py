"""Pictures of models. Each function draws on `ax`, or on a new figure, and returns the Axes.

They need matplotlib, which is imported only when one is called.
"""

from jaxhllm.plots.charts import frequencies, path, selection
from jaxhllm.plots.dendrogram import tree
from jaxhllm.plots.heatmap import term
from jaxhllm.plots.network import graph

__all__ = ["frequencies", "graph", "path", "selection", "term", "tree"]
