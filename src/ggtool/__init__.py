"""Graft, quantize and serve ternary language models.

The interface is the `ggtool` command. `__version__` is the only public Python name.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
