"""Learn which categorical variables interact, at any order, and query the resulting probability model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Each name is imported when it is first used, so that `jaxhllm --help` does not wait for JAX.
_HOMES = {
    "ConvergenceWarning": "model.report",
    "LogLinearModel": "estimator",
    "Model": "model.model",
    "Path": "model.path",
    "Problem": "hierarchical.problem",
    "Report": "model.report",
    "Solution": "hierarchical.optimum",
    "bin_columns": "data.prepare",
    "fit": "selection.fit",
    "fit_path": "hierarchical.path",
    "merge_rare": "data.prepare",
    "solve": "hierarchical.problem",
    "sweep": "hierarchical.path",
}
_MODULES = ["datasets", "kernels", "plots"]

if TYPE_CHECKING:
    pass


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_MODULES])
