import jax
import pytest


@pytest.fixture(scope="module", autouse=True)
def _quick_compiling():
    """These programs are large and run on tiny arrays, so optimising them takes longer than running them."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
