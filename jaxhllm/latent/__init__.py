"""Learners for graphs with hidden variables. Each takes the table that `fit` takes."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
