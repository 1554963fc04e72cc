import pytest


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    from support.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def server(folder):
    """A small Llama, whose template knows no tools. It is in float32, which a GPU's kernels decline."""
    from infiniops_jax.llama import LLM
    from support.servers import SMALL, serving

    with serving(LLM(folder, implementation="cpu", **SMALL)) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def reciting(tmp_path_factory):
    """A model that says what `teach` tells it to, and whose template asks for tool calls."""
    from support.servers import reciter, serving

    with serving(reciter(tmp_path_factory.mktemp("reciter"))) as endpoint:
        yield endpoint
