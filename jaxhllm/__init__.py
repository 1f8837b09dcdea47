"""Learn which categorical variables interact, at any order, and query the resulting probability model."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported when it is first used, so that
# `jaxhllm --help` does not wait for JAX, and a fit does not wait for matplotlib or scikit-learn.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
