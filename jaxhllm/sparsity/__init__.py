"""Structured sparsity for any smooth loss. docs/reference/prediction.md describes it."""

import lazy_loader

# The public names are listed in __init__.pyi. Only the estimators import scikit-learn.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
