"""Models of labels given features."""

import lazy_loader

# The public names are listed in __init__.pyi. The estimators need scikit-learn, and the losses do not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
