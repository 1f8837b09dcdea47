"""The hierarchical penalty for optax: training by minibatches, or inside a larger network, with exact zeros."""

from jaxhllm.optim.growth import grow
from jaxhllm.optim.networks import adam
from jaxhllm.optim.problems import hierarchical_prox, proximal_adam

__all__ = ["adam", "grow", "hierarchical_prox", "proximal_adam"]
