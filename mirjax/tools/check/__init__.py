"""`mirjax doctor --check`: compares what a model computes here with what transformers computes."""

from mirjax.tools.check.comparison import Comparison, compare, torch_python

__all__ = ["Comparison", "compare", "torch_python"]
