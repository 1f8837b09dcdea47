"""Other ways to learn the graph. Each takes the table that `fit` takes, and returns the same `Model`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
