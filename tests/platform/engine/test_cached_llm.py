"""What vLLM's own `add_request` is given once a prompt has passed its admission."""

from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

from kvgrid.engine.admission import current_admission
from kvgrid.engine.connector.options import ADAPTER_FIELD, PARAMS_FIELD
from kvgrid.engine.prompts import AdmittedPrompt
from kvgrid.engine.rank import current_rank
from kvgrid.messages import Geometry, Share
from kvgrid_cache.client.params import CacheParams
from kvgrid_cache.types.keys import engine_salt

CACHE_PARAMS = CacheParams(b"namespace", b"tenant", [], None)


@pytest.fixture
def add_request(portable_cpu, monkeypatch):
    """Returns what the admission saw of the prompt, and what vLLM got."""
    from vllm import SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    from kvgrid.engine.adapters import Adapter
    from kvgrid.engine.cached_llm import CachedLLM
    from kvgrid.engine.patches.fair_scheduler import FairScheduler

    def start_no_engine(llm):
        llm.model_config = SimpleNamespace(model="none", max_model_len=64, get_hidden_size=lambda: 64)
        llm.vllm_config = SimpleNamespace(
            cache_config=SimpleNamespace(enable_prefix_caching=True),
            parallel_config=SimpleNamespace(nnodes=1),
            scheduler_config=SimpleNamespace(scheduler_cls=FairScheduler),
        )
        llm.engine_core = Mock(core_engines=["only"], get_engine_ranks=lambda: [0])
        llm.output_processor = SimpleNamespace(add_request=None, process_outputs=None)
        llm.renderer = SimpleNamespace(_process_multimodal_async=None)

    async def echo(llm, request_id, prompt, params, lora_request, session_id, data_parallel_rank=None):
        given = SimpleNamespace(salt=prompt["cache_salt"], lora=lora_request, rank=data_parallel_rank)
        given.extra_args = getattr(params, "extra_args", None)
        given.session_id = session_id
        return given

    monkeypatch.setattr(AsyncLLM, "__init__", start_no_engine)
    monkeypatch.setattr(AsyncLLM, "__del__", lambda _: None)
    monkeypatch.setattr(AsyncLLM, "add_request", echo)

    async def add_request(lora=None, extra_args=None, has_own_connector=False, stores=True, params=None, **options):
        incoming = []

        async def admit(prompt):
            incoming.append(prompt)
            return AdmittedPrompt(tokens=prompt.tokens, cache_params=None if prompt.bypass else CACHE_PARAMS)

        llm = CachedLLM()
        llm.has_own_connector = has_own_connector
        llm.adapters = {"known": Adapter("/copy", "digest")}
        current_admission.set(SimpleNamespace(tenant="acme", share=Share("team", 2), stores=stores, admit=admit))
        prompt = {"type": "token", "prompt_token_ids": [5, 6], "cache_salt": "mine"}
        params = params or SamplingParams(extra_args=extra_args)
        return incoming, await llm.add_request("r", prompt, params, lora_request=lora, **options)

    return add_request


def adapter(name):
    from vllm.lora.request import LoRARequest

    return LoRARequest(name, 1, "/original")


async def test_a_prompt_gets_its_tenants_salt_and_its_cache_params(add_request):
    (incoming,), given = await add_request(extra_args={"other": 1})
    assert (incoming.tokens, incoming.bypass, given.salt) == (2, None, engine_salt("acme", "mine"))
    assert incoming.compute_front is not None
    transfer = {PARAMS_FIELD: msgspec.msgpack.encode(CACHE_PARAMS), ADAPTER_FIELD: False}
    assert given.extra_args == {"other": 1, "kv_transfer_params": transfer}


async def test_a_prompt_goes_to_the_rank_that_has_its_lease_whatever_vllm_was_told(add_request):
    assert (await add_request(data_parallel_rank=3))[1].rank == 3
    current_rank.set(0)
    assert (await add_request(data_parallel_rank=3))[1].rank == 0


async def test_a_known_adapter_is_read_from_its_copy_and_enters_the_salt(add_request):
    (incoming,), given = await add_request(adapter("known"))
    assert (given.lora.lora_path, given.salt) == ("/copy", engine_salt("acme", "mine", "digest"))
    assert given.extra_args["kv_transfer_params"][ADAPTER_FIELD] is True
    assert incoming.compute_front is None


async def test_an_unknown_adapter_bypasses_and_a_clients_transfer_params_never_get_through(add_request):
    (incoming,), given = await add_request(adapter("unknown"), {"kv_transfer_params": {PARAMS_FIELD: b"forged"}})
    assert "lora_modules" in incoming.bypass
    assert given.extra_args is None


async def test_the_replicas_own_keys_look_ahead_if_the_engines_do(add_request):
    from kvgrid.engine.hashing import block_hashes, chunk_keys

    geometry = Geometry(b"namespace", 1, 1, 1, lookahead_tokens=1)
    (incoming,), given = await add_request()
    (key,) = incoming.derive_keys(geometry)
    assert [key] == chunk_keys(block_hashes([5, 6], 1, given.salt, lookahead=1), geometry)


@pytest.mark.parametrize("stores", [True, False])
async def test_vllms_own_connector_is_told_of_a_request_that_must_not_be_stored(add_request, stores):
    _, given = await add_request(adapter("unknown"), has_own_connector=True, stores=stores)
    assert given.extra_args == (None if stores else {"kv_transfer_params": {"max_offload_tokens": 0}})


@pytest.mark.parametrize("is_pooling", [False, True])
async def test_any_kind_of_prompt_takes_its_tenants_share_and_salt_into_the_engine(add_request, is_pooling):
    from vllm import PoolingParams

    from kvgrid.engine.patches.fair_scheduler import session_with_share

    _, given = await add_request(params=PoolingParams() if is_pooling else None, session_id="the client's")
    assert given.session_id == session_with_share(Share("team", 2), "the client's")
    assert given.salt == engine_salt("acme", "mine")
