"""Layers for networks. docs/reference/jax.md describes them."""

from jaxhllm.model.conditional import ConditionalModel
from jaxhllm.nn.crf import CRF

__all__ = ["CRF", "ConditionalModel"]
