"""Imports point one way, and importing changes nothing."""

import ast
import subprocess
import sys
from pathlib import Path

import jaxhllm

LAYERS = [
    {"_util", "datasets"},
    {"io"},
    {"data"},
    {"factors"},
    {"solvers", "losses", "penalties", "inference"},
    {"synthesis"},
    {"model", "kernels"},
    {"tuning"},
    {"hierarchical"},
    {"nn"},
    {"statistics", "optim", "extend", "density"},
    {"hierarchical.learner"},
    {"estimators.base"},
    {"findings", "graphs", "sparsity", "conditional"},
    {"latent"},
    {"estimators", "plots"},
    {"cli"},
    {"__init__", "__main__"},
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}


def part_of(module):
    first, *rest = module.split(".")
    return f"{first}.{rest[0]}" if rest and f"{first}.{rest[0]}" in HEIGHT else first


def test_imports_point_down():
    root, upward = Path(jaxhllm.__file__).parent, []
    for file in root.rglob("*.py"):
        part = part_of(".".join(file.relative_to(root).with_suffix("").parts))
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("jaxhllm."):
                other = part_of(node.module.removeprefix("jaxhllm."))
                upward += (
                    [(file.name, node.module)] if other != part and HEIGHT[other] >= HEIGHT[part] else []
                )
    assert upward == []


def test_a_fit_changes_no_setting_and_loads_nothing_heavy():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxhllm
jaxhllm.fit([[0, 0], [1, 1], [0, 1]], lam=0.1)
assert dict(jax.config.values) == before
assert not {"matplotlib", "sklearn", "networkx", "scipy.optimize"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
