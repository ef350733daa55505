"""Metrics for masks, instances and boxes. Only the scorers import scikit-learn."""

import lazy_loader

# Each name in the stub is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
