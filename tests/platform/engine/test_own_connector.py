"""A real engine with vLLM's own offloading, between a gateway's renderer and a replica's own code, with no Ray."""

import asyncio
import json
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from kvgrid.cluster.loop_budget import LoopBudget
from kvgrid.config.settings import CacheSettings, Limits, ModelSettings
from kvgrid.engine.fair.turns import Turns
from kvgrid.engine.token_cache import TokenCache
from kvgrid.gateway.body import inspect_body
from kvgrid.gateway.rendering import CallRenderer
from kvgrid.gateway.replica_set import ReplicaSet
from kvgrid.messages import Call
from kvgrid.paced.catalogue import named_pace
from kvgrid.paced.folder import write_model
from kvgrid.replica.deployment import Replica
from kvgrid.replica.ranks import Ranks
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_router.roster import Roster, set_roster

pytestmark = [pytest.mark.e2e, pytest.mark.long]
DRAM_TIER = {
    "spec_name": "PacedDramSpec",
    "spec_module_path": "kvgrid.engine.paced.vllm_tiers",
    "cpu_bytes_to_use": 1 << 30,
    "block_size": 256,
}
CONNECTOR = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": DRAM_TIER}


@pytest.fixture
async def served(portable_cpu, tmp_path, monkeypatch):
    """vLLM's DRAM tier needs a GPU, so the engine is a paced one."""
    from kvgrid.engine.launcher import launch
    from kvgrid.engine.patches.token_ids import accept_token_ids
    from kvgrid.engine.render.renderer import Renderer

    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    monkeypatch.setattr("kvgrid.engine.own_connector._other_than_dram", lambda _: None)  # the paced spec is no user's
    write_model(named_pace("h200:llama-8b"), tmp_path)
    flags = {"kv_transfer_config": CONNECTOR, "max_model_len": 2048, "disable_log_stats": True}
    model = ModelSettings(model=str(tmp_path), engine_args=flags)
    engine = await launch(model, CacheSettings(), "\0none", 1)
    async with engine.resources:
        accept_token_ids(engine.app.state)
        ranks = Ranks("r", engine, ["n"], CacheSettings(), Mock(open=EmbeddedFeed), None)
        replica = object.__new__(Replica)  # its constructor needs Serve
        vars(replica).update(_id="r", _engine=engine, _ranks=ranks, _metrics=Mock(), _requests_served=0)
        vars(replica).update(_endpoint=None, _settings_digest="", _turns=Turns(), _loop_budget=LoopBudget())
        monkeypatch.setattr(Replica, "__del__", lambda _: None)
        set_roster("own connector", Roster([], {"r": replica.record_replica_metadata()}))
        renderer = CallRenderer(await Renderer.start(model, TokenCache(0)), ReplicaSet("own connector", Mock()))
        yield SimpleNamespace(replica=replica, renderer=renderer, llm=engine.llm, cache=ranks.all[0].cache)
        await ranks.close()


async def ask(served, stores=True):
    """Returns the keys that the router saw, and the answer's `kvgrid` member."""
    body = inspect_body(json.dumps({"prompt": [5] * 600, "max_tokens": 4}).encode(), Limits())
    call = Call("POST", "/v1/completions", [(b"content-type", b"application/json")], body.content, "acme")
    call, prompt = await served.renderer.render(call._replace(stores=stores), body, None)
    answer = Mock(write=AsyncMock(), ended=asyncio.Event())
    await served.replica._answer(call, answer)
    return prompt.keys, json.loads(answer.write.call_args.args[0])["kvgrid"]


async def test_vllm_restores_from_its_own_tier_and_the_index_hears_of_the_prefix_until_a_purge(served):
    keys, first = await ask(served)
    assert "--kv-transfer-config" in first["bypass"]
    assert (len(keys), served.cache.hbm) == (2, set(keys))
    assert (await ask(served))[1]["cached"]["hbm"] == 592

    while not await served.llm.reset_prefix_cache():  # vLLM refuses while a store holds a block
        await asyncio.sleep(0.01)
    _, restored = await ask(served)
    assert (restored["cached"]["dram"], restored["missed"]) == (512, {"bypassed": 88})

    await served.replica.clear_hbm()
    assert served.cache.hbm == set()
    assert (await ask(served, stores=False))[1]["missed"] == {"bypassed": 600}

    assert await served.llm.reset_prefix_cache()
    assert (await ask(served))[1]["missed"] == {"bypassed": 600}
