"""Learn which categorical variables interact, at any order, and query the resulting probability model."""

from jaxhllm import datasets, kernels
from jaxhllm.hierarchical.fit import fit, fit_path
from jaxhllm.hierarchical.problem import Problem, Solution, solve
from jaxhllm.model.model import Model
from jaxhllm.model.path import Path
from jaxhllm.model.report import ConvergenceWarning, Report

__all__ = [
    "ConvergenceWarning",
    "Model",
    "Path",
    "Problem",
    "Report",
    "Solution",
    "datasets",
    "fit",
    "fit_path",
    "kernels",
    "solve",
]
