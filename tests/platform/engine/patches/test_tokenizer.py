import shutil
from contextvars import ContextVar

import pytest


@pytest.fixture
def renderer(portable_cpu, tiny_llama, tmp_path):
    """Its tokenizer has two words, since vLLM takes seconds to copy a real one."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import TokenizersBackend
    from vllm.config import ModelConfig, VllmConfig
    from vllm.renderers import renderer_from_config

    tokenizer = Tokenizer(models.WordLevel({"the": 0, "of": 1}, unk_token="the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    TokenizersBackend(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    shutil.copy(tiny_llama / "config.json", tmp_path)
    model = ModelConfig(str(tmp_path), max_model_len=64)
    renderer = renderer_from_config(VllmConfig(model_config=model))
    yield renderer
    renderer.shutdown()


async def test_vllms_renderer_uses_the_given_function_in_the_requests_context_unless_it_truncates(renderer):
    from vllm.renderers.params import TokenizeParams

    from kvgrid.engine.patches.tokenizer import plain_tokenizer, tokenise_with

    async def token_ids(**options):
        prompt = await renderer.tokenize_prompt_async({"prompt": " the of"}, TokenizeParams(64, **options))
        return prompt["prompt_token_ids"]

    by_vllm = await token_ids()
    assert plain_tokenizer(renderer).encode(" the of", add_special_tokens=False).ids == by_vllm
    given = ContextVar("given")
    tokenise_with(renderer, lambda text: given.get())
    given.set([1, 2, 3])
    assert await token_ids() == [1, 2, 3]
    assert await token_ids(truncate_prompt_tokens=2) == by_vllm
