"""test_hashing.py checks that the quick hashes are vLLM's own for every shape of prompt."""

import pytest


@pytest.fixture
def hashes(portable_cpu, monkeypatch):
    """Hashes 20 blocks with the hasher that the engine core would make."""
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256_cbor
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.engine import core
    from vllm.v1.request import Request

    monkeypatch.setattr(core, "get_request_block_hasher", core.get_request_block_hasher)
    monkeypatch.setattr(kv_cache_utils, "_gen_lora_extra_hash_keys", kv_cache_utils._gen_lora_extra_hash_keys)
    kv_cache_utils.init_none_hash(sha256_cbor)

    def hashes(lora=None, transfer=None, lookahead=0):
        params = SamplingParams(extra_args={"kv_transfer_params": transfer})
        hasher = core.get_request_block_hasher(16, sha256_cbor, lookahead)
        tokens = list(range(320))
        return Request("r", tokens, params, None, lora_request=lora, cache_salt="s", block_hasher=hasher).block_hashes

    return hashes


def test_an_adapter_leaves_the_hashes_only_if_the_salt_stands_for_it(hashes):
    from vllm.lora.request import LoRARequest

    from kvgrid.engine.patches.block_hashes import hash_adapters_by_salt

    hash_adapters_by_salt("in_salt")
    lora = LoRARequest("adapter", 1, "/adapter")
    assert hashes(lora, {"in_salt": True}) == hashes() != hashes(lora)


@pytest.mark.parametrize("lookahead", [0, 1])
def test_long_text_gets_vllms_hashes_and_only_its_first_block_goes_through_vllms_code(hashes, monkeypatch, lookahead):
    from vllm.v1.core import kv_cache_utils

    from kvgrid.engine.patches.block_hashes import hash_text_quickly

    by_vllm = hashes(lookahead=lookahead)
    hash_block = kv_cache_utils.hash_block_tokens
    blocks = []
    monkeypatch.setattr(kv_cache_utils, "hash_block_tokens", lambda *args: blocks.append(args) or hash_block(*args))
    hash_text_quickly()
    assert hashes(lookahead=lookahead) == by_vllm
    assert len(blocks) == 1
