"""kvgrid's quick block hashes are vLLM's own, in the gateway and in the engine."""

import random
from array import array

import pytest

from kvgrid.engine.token_cache import TokenCache

pytestmark = pytest.mark.e2e
CBOR_EDGES = [0, 23, 24, 255, 256, 65535, 65536, (1 << 19) + 1, (1 << 31) - 1]


def request_with(hasher, token_ids, **options):
    from vllm import SamplingParams
    from vllm.v1.request import Request

    return Request("r", token_ids, SamplingParams(), None, block_hasher=hasher, **options)


@pytest.fixture
def hashers(portable_cpu):
    from vllm.utils.hashing import sha256_cbor
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash

    from kvgrid.engine.patches.block_hashes import quick_block_hasher

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONHASHSEED", raising=False)
        init_none_hash(sha256_cbor)
    return lambda size, ahead=0: [
        make(size, sha256_cbor, ahead) for make in (get_request_block_hasher, quick_block_hasher)
    ]


@pytest.mark.parametrize("block_tokens", [1, 16, 23, 24, 256, 528])
def test_the_gateway_and_the_engine_hash_a_prompt_as_vllm_does(hashers, block_tokens):
    from kvgrid.engine.hashing import block_hashes

    rng = random.Random(block_tokens)
    memo = TokenCache(1 << 20).memo("tenant")
    for length in (block_tokens, block_tokens * 2 + 1, block_tokens * 131 - 1):
        token_ids = [rng.choice([*CBOR_EDGES, rng.randrange(200_000)]) for _ in range(length)]
        by_vllm, quick = (request_with(each, token_ids, cache_salt="salt") for each in hashers(block_tokens))
        assert len(by_vllm.block_hashes) == length // block_tokens
        assert quick.block_hashes == by_vllm.block_hashes
        for _ in range(2):
            assert block_hashes(array("I", token_ids), block_tokens, "salt", memo) == by_vllm.block_hashes


@pytest.mark.parametrize("kind", ["plain", "no salt", "adapter", "look-ahead"])
@pytest.mark.parametrize("prompt_tokens", [3, 16, 40, 300])
def test_the_engine_hashes_generated_tokens_as_vllm_does(hashers, kind, prompt_tokens):
    from vllm.lora.request import LoRARequest

    options = {"cache_salt": None if kind == "no salt" else "salt"}
    options["lora_request"] = LoRARequest("adapter", 1, "/adapter") if kind == "adapter" else None
    requests = [request_with(each, [7] * prompt_tokens, **options) for each in hashers(16, kind == "look-ahead")]
    for request in requests:
        for token_id in range(240, 290):
            request.append_output_token_ids(token_id)
        request.append_output_token_ids(list(range(400)))
    assert requests[0].block_hashes == requests[1].block_hashes != []


@pytest.mark.parametrize(("block_tokens", "lookahead"), [(16, 1), (16, 3), (2, 5), (32, 23)])
def test_hashes_that_look_ahead_are_vllms_on_and_around_every_boundary(hashers, block_tokens, lookahead):
    from kvgrid.engine.hashing import block_hashes

    rng = random.Random(lookahead)
    tokens = [rng.choice([*CBOR_EDGES, rng.randrange(200_000)]) for _ in range(130 * block_tokens)]
    memo = TokenCache(1 << 20).memo("tenant")
    for blocks in (1, 16, 64, 65, 128):
        for beyond in {-1, 0, lookahead - 1, lookahead, lookahead + 1}:
            token_ids = tokens[: blocks * block_tokens + beyond]
            pair = hashers(block_tokens, lookahead)
            by_vllm, quick = (request_with(each, token_ids, cache_salt="salt").block_hashes for each in pair)
            assert len(by_vllm) == max(0, len(token_ids) - lookahead) // block_tokens
            assert quick == by_vllm
            assert block_hashes(token_ids, block_tokens, "salt", lookahead=lookahead) == by_vllm
            assert block_hashes(array("I", token_ids), block_tokens, "salt", memo, lookahead=lookahead) == by_vllm


def test_a_remembered_run_is_not_reused_before_another_next_token(hashers):
    from kvgrid.engine.hashing import block_hashes

    memo = TokenCache(1 << 20).memo("tenant")
    for next_token in (1, 2):
        token_ids = [7] * 64 * 16 + [next_token]
        by_vllm = request_with(hashers(16, 1)[0], token_ids, cache_salt="salt").block_hashes
        assert block_hashes(token_ids, 16, "salt", memo, lookahead=1) == by_vllm


@pytest.mark.parametrize("lookahead", [0, 1, 3])
@pytest.mark.parametrize("start", [0, 15, 16, 17, 18, 19, 1024])
def test_an_image_enters_the_hashes_of_the_blocks_that_reach_it(hashers, lookahead, start):
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

    from kvgrid.engine.hashing import Media, block_hashes

    media = [Media(start, start + 16, "first"), Media(start + 17, start + 48, "second")]
    features = [
        MultiModalFeatureSpec(None, "image", item.name, PlaceholderRange(item.start, item.end - item.start))
        for item in media
    ]
    token_ids = list(range(start + 400))
    pair = hashers(16, lookahead)
    by_vllm, quick = (request_with(each, token_ids, cache_salt="s", mm_features=features).block_hashes for each in pair)
    assert block_hashes(token_ids, 16, "s", media=media, lookahead=lookahead) == quick == by_vllm
