"""Models of labels given features."""

from jaxhllm.conditional.crf import HierarchicalCRF

__all__ = ["HierarchicalCRF"]
