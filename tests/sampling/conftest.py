import pytest

from infiniops_jax.llama import LLM
from support.checkpoints import write_checkpoint

# Few rows and short steps, so that requests queue and prompts are cut into chunks.
SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "kv_cache_tokens": 2048, "implementation": "cpu"}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def llm_with(folder):
    return lambda **changes: LLM(folder, **SMALL | changes)


@pytest.fixture(scope="session")
def llm(llm_with):
    return llm_with()


@pytest.fixture(scope="session")
def processing(llm_with):
    return llm_with(logprobs_mode="processed_logprobs")
