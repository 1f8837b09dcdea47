"""Run the manual's examples, and write what they print and draw back into its pages.

    python docs/examples.py [PAGE ...]

A `text` block right after a `python` block holds what that prints. A picture right after either is its last figure.
"""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_EXAMPLE = re.compile(
    r"```python\n(?P<code>.*?)```\n(?:\n```text\n(?P<output>.*?)```\n)?(?:\n!\[[^]]*\]\((?P<picture>[^)]+)\))?",
    re.DOTALL,
)


def run(page: Path, *, draw: bool = False) -> str:
    """The page with today's outputs. Its examples share their names, and run in an empty folder."""
    names = {"__name__": page.stem}

    def with_output(example: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(example["code"], names)
        if draw and example["picture"] and plt.get_fignums():
            plt.savefig(page.parent / example["picture"], dpi=110)
        plt.close("all")
        if example["output"] is None:
            return example[0]
        output = "".join(f"{line.rstrip()}\n" for line in printed.getvalue().splitlines())
        start, end = (place - example.start() for place in example.span("output"))
        return example[0][:start] + output + example[0][end:]

    plt.switch_backend("agg")
    wide = pd.option_context("display.width", 120, "display.max_columns", 20)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), wide:
        return _EXAMPLE.sub(with_output, page.read_text("utf-8"))


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        page.write_text(run(page, draw=True), "utf-8")
