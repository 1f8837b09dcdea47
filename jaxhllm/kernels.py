"""The library's building blocks, as pure jitted functions. docs/reference/jax.md describes them."""

from jaxhllm.factors.tensors import AgreementFactors, TableFactors, pack_tables
from jaxhllm.losses.kernels import energy, log_partition, pseudo_log_likelihood
from jaxhllm.penalties.groups import Groups
from jaxhllm.penalties.kernels import project_cone, project_cones, prox

__all__ = [
    "AgreementFactors",
    "Groups",
    "TableFactors",
    "energy",
    "log_partition",
    "pack_tables",
    "project_cone",
    "project_cones",
    "prox",
    "pseudo_log_likelihood",
]
