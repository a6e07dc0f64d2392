"""Genomic prediction at biobank scale."""

import lazy_loader

# The exports are listed in __init__.pyi. Each is imported on first use, which keeps `ooc --help` fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
