"""The notebooks run. They do so in this process, where libraries are loaded and programs compiled already."""

import ast
import contextlib
import json

import matplotlib.pyplot as plt
import pytest

from docs.examples import ROOT

pytestmark = pytest.mark.usefixtures("optimized")


def run_cell(source, names):
    """As a notebook does, it also renders the cell's last value and its figures."""
    statements = ast.parse(source).body
    last = statements.pop().value if isinstance(statements[-1], ast.Expr) else ast.Constant(None)
    exec(compile(ast.Module(statements), "<cell>", "exec"), names)
    value = eval(ast.unparse(last), names)
    print(repr(value), getattr(value, "_repr_html_", str)())
    for number in plt.get_fignums():
        plt.figure(number).draw_without_rendering()
    plt.close("all")


@pytest.mark.parametrize(
    "notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda notebook: notebook.name
)
def test_a_notebook_runs(notebook, tmp_path):
    cells, names = json.loads(notebook.read_text("utf-8"))["cells"], {"__name__": notebook.stem}
    plt.switch_backend("agg")
    with contextlib.chdir(tmp_path):
        for cell in cells:
            if cell["cell_type"] == "code":
                run_cell("".join(cell["source"]), names)
