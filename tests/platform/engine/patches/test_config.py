import copy

import pytest

from tests.platform.engine.patches.source import calls_in


@pytest.mark.parametrize("asked", [False, True])
async def test_the_connector_is_a_consumer_that_takes_embeddings_only_if_asked(engine_config, asked):
    from vllm.config import KVTransferConfig, MultiModalConfig

    def embeddings(config):
        config.model_config.multimodal_config = media = MultiModalConfig(enable_mm_embeds=asked)
        config._resolve_mm_embedding_inputs()
        return media.enable_mm_embeds, media.allow_missing_mm_embeddings

    config = copy.deepcopy(await engine_config())
    assert embeddings(config) == (asked, False)
    assert config.kv_transfer_config.is_kv_consumer  # or the scheduler would not defer freeing blocks
    config.kv_transfer_config = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
    assert embeddings(config) == (True, True)


def test_vllm_decides_on_embeddings_in_the_method_that_is_hooked(portable_cpu):
    from vllm.config import VllmConfig

    assert "self._resolve_mm_embedding_inputs" in calls_in(VllmConfig.__post_init__)
