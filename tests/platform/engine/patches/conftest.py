import shutil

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
