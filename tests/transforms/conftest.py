import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """These tests compile hundreds of tiny programs. On CPU, the setting only spares LLVM's passes."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)
