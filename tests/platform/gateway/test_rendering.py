import json
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from kvgrid.config.settings import Limits
from kvgrid.engine.render.errors import PromptTooLong
from kvgrid.gateway.body import inspect_body
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.rendering import CallRenderer
from kvgrid.gateway.token_counting import COUNT_TOKENS_PATH, count_in_gateway
from kvgrid.messages import Call, Geometry, TokenisedPrompt
from kvgrid_cache.types.groups import Groups
from kvgrid_router.cost import Prompt

GEOMETRY = Geometry(b"namespace", 16, 32, 1000, Groups((1, None, None)))
KEYS = [b"a0", b"a1", b"a2", b"b0", b"b1", b"b2"]
TOKENISED = TokenisedPrompt([b"ids"], None, b"namespace", 1, 70, KEYS, None, [b"hash"])


async def render(fields, geometry=GEOMETRY, tenant="acme", session=None, routing_geometry=None):
    vllm = Mock(
        tokenise=AsyncMock(side_effect=lambda call, fields, geometry, adapter: TOKENISED._replace(adapter=adapter))
    )
    adapters = {"cached": "digest", "bypassing": None}
    replicas = SimpleNamespace(geometry=geometry, routing_geometry=routing_geometry, adapters=adapters)
    body = inspect_body(json.dumps(fields).encode(), Limits())
    return await CallRenderer(vllm, replicas).render(Call("POST", "/", [], body.content, tenant), body, session)


@pytest.mark.parametrize(("model", "adapter"), [("m", None), ("cached", "digest")])
async def test_the_router_sees_one_key_for_each_depth_and_the_bytes_of_all_full_attention_groups(model, adapter):
    call, prompt = await render({"model": model})
    assert call.tokenised == TOKENISED._replace(adapter=adapter)
    assert prompt == Prompt(70, [b"a1", b"b1"], chunk_tokens=32, chunk_bytes=2000, block_hashes=[b"hash"])


@pytest.mark.parametrize(
    ("fields", "geometry"), [({"model": "bypassing"}, GEOMETRY), ([1], GEOMETRY), ({"a": 1}, None)]
)
async def test_a_request_with_no_keys_is_left_to_the_replica_and_routed_by_its_length(fields, geometry):
    call, prompt = await render(fields, geometry)
    assert (call.tokenised, prompt) == (None, Prompt(len(call.body) // 4))


async def test_tenants_share_neither_sessions_nor_chats_with_media():
    fields = {"messages": [{"content": [{"type": "image"}]}], "prompt_cache_key": "chat"}
    first = await render(fields)
    other = await render(fields, tenant="other")
    assert first.call.tokenised is None
    assert first.prompt.block_hashes != other.prompt.block_hashes
    assert first.prompt.session != other.prompt.session
    assert (await render(fields, session="header")).prompt.session != first.prompt.session


@pytest.mark.parametrize(("model", "adapter"), [("m", None), ("bypassing", "bypassing")])
async def test_a_model_that_bypasses_the_cache_is_still_routed_by_its_keys(model, adapter):
    call, prompt = await render({"model": model}, None, routing_geometry=Geometry(b"routing", 16, 32, 0))
    assert call.tokenised.adapter == adapter
    assert prompt == Prompt(70, KEYS, chunk_tokens=32, chunk_bytes=0, block_hashes=[b"hash"])


async def test_a_long_prompt_beyond_the_context_is_refused_here_but_may_be_counted_by_a_replica():
    vllm = Mock(tokenise=AsyncMock(side_effect=PromptTooLong("Too long.", "input_tokens")), context_tokens=50_000)
    renderer = CallRenderer(vllm, SimpleNamespace(geometry=GEOMETRY, adapters={}))
    call = Call("POST", COUNT_TOKENS_PATH, [], b"", "acme")
    short, long = (inspect_body(b'{"prompt": "%s"}' % (b"a" * size), Limits()) for size in (10, 100_000))
    assert (await renderer.render(call, short, None)).call == call
    with pytest.raises(Refusal) as refusal:
        await renderer.render(call, long, None)
    assert (refusal.value.details["message"], refusal.value.details["param"]) == ("Too long.", "input_tokens")
    assert await count_in_gateway(renderer, call, long) is None
