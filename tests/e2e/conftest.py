import pytest

from tests.e2e.harness import plain_vllm
from tests.models import make_tiny_llama


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def plain(tiny_model):
    """Plain vLLM on the same model and flags: the reference for answers and logprobs."""
    server = plain_vllm(tiny_model).ready()
    yield server
    server.stop()
