import shutil
import traceback
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from kvgrid.config.settings import CacheSettings, ModelSettings
from kvgrid.weights import UnknownWeights
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.groups import Groups
from kvgrid_cache.types.handshake import Endpoint
from tests.models import make_tiny_llama

OWN_CONNECTOR = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}


async def test_expandable_segments_stay_on_and_the_kv_cache_gets_its_own_allocator(engine_config, monkeypatch):
    from vllm.platforms import current_platform

    monkeypatch.setattr(current_platform, "is_cumem_allocator_available", lambda: True, raising=False)
    assert not (await engine_config()).model_config.enable_cumem_allocator
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:512,expandable_segments:True")
    assert (await engine_config()).model_config.enable_cumem_allocator
    with pytest.raises(ValueError, match="incompatible with PYTORCH_CUDA_ALLOC_CONF"):
        await engine_config(enable_cumem_allocator=False)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"regular": False}, "kvgrid cannot cache KV groups"),
        ({"kinds": ["NewManager"]}, "not proved correct for vLLM's NewManager"),
        ({"slot": [16, 16, 1 << 20, 1]}, "cache.dram must hold at least 4 chunks, and one takes 16.0 MiB"),
    ],
)
async def test_a_started_engine_gets_a_geometry_or_a_reason_to_bypass(
    engine_config, tiny_llama, monkeypatch, changes, reason
):
    from kvgrid.engine import launcher

    layout = {"regular": True, "kinds": [], "slot": [16, 16, 32, 2], "windows": [None, 1], "kv_dtype": "float32"}
    rank = Mock(control=Mock(layout=AsyncMock(return_value=layout | changes)))
    llm = Mock(vllm_config=await engine_config(), ranks=[rank])
    llm.vllm_config.cache_config.num_gpu_blocks = 300
    monkeypatch.setattr(launcher.CachedLLM, "from_vllm_config", lambda *_, **__: llm)
    monkeypatch.setattr(launcher, "_start_app", AsyncMock())
    cache = CacheSettings(dram=48 << 20, disk=0)
    engine = await launcher.launch(ModelSettings(model=str(tiny_llama)), cache, "\0none", 1)
    if reason:
        assert reason in engine.bypass
        assert engine.geometry is engine.hbm_bytes is None
    else:
        assert engine.bypass is None
        assert engine.geometry[1:7] == (16, 256, 1024, Groups((None, 1)), 0, 1)
        assert "the file model.safetensors" in dict(engine.geometry.identity)
        assert engine.hbm_bytes == 300 * 32 * 2
    llm.shutdown.assert_not_called()


@pytest.fixture
def launch_on_two_nodes(portable_cpu, tiny_llama, monkeypatch):
    """Runs `launch` with stand-ins for the engine and for its second node, whose model lies in `folder`."""
    from vllm import AsyncEngineArgs

    from kvgrid.engine import launcher
    from kvgrid.engine.checkpoints import EngineWeights

    layout = {"regular": True, "kinds": [], "slot": [16, 16, 32, 1], "windows": [None], "kv_dtype": "float32"}

    async def launch(folder=tiny_llama, digest=None, second_layout=layout):
        def start(config, **_):
            config.cache_config.num_gpu_blocks = 300
            ranks = [Mock(control=Mock(layout=AsyncMock(return_value=each))) for each in (layout, second_layout)]
            return Mock(vllm_config=config, ranks=ranks)

        weights = EngineWeights(AsyncEngineArgs(model=str(folder)).create_engine_config())
        follower = AsyncMock(shard_socket="\0second", bridge=Endpoint("10.0.0.2", 1, b"secret"))
        follower.model_digest.return_value = digest or weights.model_digest(weights.digests(None))
        monkeypatch.setattr(launcher.CachedLLM, "from_vllm_config", start)
        monkeypatch.setattr(launcher, "_start_app", AsyncMock())
        model = ModelSettings(model=str(tiny_llama), engine_args={"data_parallel_size": 2, "nnodes": 2})
        return await launcher.launch(model, CacheSettings(disk=0), "\0first", 5, [follower]), follower

    return launch


@pytest.mark.e2e
async def test_each_rank_has_its_own_number_and_its_own_nodes_shard(launch_on_two_nodes, tiny_llama, tmp_path):
    engine, follower = await launch_on_two_nodes(shutil.copytree(tiny_llama, tmp_path / "copy"))
    assert engine.bypass is None
    assert engine.places == [(0, 5, [("\0first", 512, 0)]), (1, 6, [(follower.bridge, 512, 0)])]
    (order,) = follower.start.call_args.args
    assert (order.options.address, order.arguments["node_rank"]) == ("\0second", 1)
    assert order.arguments["master_port"] == engine.llm.vllm_config.parallel_config.master_port


@pytest.mark.e2e
async def test_nodes_that_differ_bypass_the_cache(launch_on_two_nodes, tiny_llama, tmp_path):
    other = shutil.copytree(tiny_llama, tmp_path / "other")
    weights = bytearray((other / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (other / "model.safetensors").write_bytes(weights)
    other_config = make_tiny_llama(tmp_path / "config", rms_norm_eps=0.5)
    for options, reason in [
        ({"folder": other}, "different weights or configs"),
        ({"folder": other_config}, "different weights or configs"),
        ({"digest": UnknownWeights("no files")}, "on 10.0.0.2, no files"),
        ({"second_layout": {}}, "laid out their KV caches differently"),
    ]:
        engine, _ = await launch_on_two_nodes(**options)
        assert reason in engine.bypass
        assert (engine.geometry, len(engine.places)) == (None, 2)


async def test_a_dense_models_ranks_may_not_span_nodes(engine_config):
    with pytest.raises(ValueError, match="Use `replicas: 2`"):
        await engine_config(data_parallel_size=2, tensor_parallel_size=2, nnodes=4)


@pytest.mark.parametrize(
    ("flags", "is_plain"),
    [
        ({}, True),
        ({"nnodes": 2, "data_parallel_size_local": 2}, True),
        ({"data_parallel_size_local": 2}, False),
        ({"data_parallel_backend": "ray"}, False),
        ({"data_parallel_rank": 0}, False),
        ({"data_parallel_hybrid_lb": True}, False),
        ({"enable_elastic_ep": True}, False),
    ],
)
def test_only_ranks_that_the_replica_has_for_good_are_routed_to(portable_cpu, tiny_llama, flags, is_plain):
    from vllm import AsyncEngineArgs

    from kvgrid.engine.bypass import has_plain_ranks

    assert has_plain_ranks(AsyncEngineArgs(model=str(tiny_llama), data_parallel_size=4, **flags)) is is_plain


async def test_the_geometry_has_vllms_lookahead_and_the_draft_weights(engine_config, tiny_llama, monkeypatch):
    from kvgrid.engine import launcher
    from kvgrid.engine.checkpoints import WeightDigests

    layout = {"regular": True, "kinds": [], "slot": [16, 16, 64, 1], "windows": [None], "kv_dtype": "float32"}
    llm = Mock(vllm_config=await engine_config())
    model = ModelSettings(model=str(tiny_llama))
    llm.vllm_config.num_hash_lookahead_tokens = 2
    monkeypatch.setattr(launcher, "cache_identity", lambda config, layout, *weights: {"weights": weights})

    async def geometry(draft):
        weights = Mock(digests=lambda _: WeightDigests({}, {"model.safetensors": draft}))
        return await launcher._geometry(llm, layout, model, CacheSettings(disk=0), weights)

    first = await geometry("one")
    assert first.lookahead_tokens == 2
    assert first.namespace != (await geometry("other")).namespace


async def test_one_copy_of_shared_kv_keeps_the_namespace_of_a_copy_for_each_rank(engine_config):
    from kvgrid.engine import launcher
    from kvgrid.engine.checkpoints import WeightDigests

    llm = Mock(vllm_config=await engine_config())
    weights = Mock(digests=lambda _: WeightDigests({}, {}))

    async def geometry(slot):
        layout = {"regular": True, "kinds": [], "slot": slot, "windows": [None], "kv_dtype": "float32"}
        return await launcher._geometry(llm, layout, ModelSettings(model="m"), CacheSettings(disk=0), weights)

    shared = await geometry([16, 16, 64, 2, 1, 2])
    assert (shared.groups.shared_by, shared.chunk_bytes) == (2, 1024)
    assert shared.namespace == (await geometry([16, 16, 64, 2])).namespace


@pytest.fixture
def launch_no_engine(portable_cpu, tiny_llama, monkeypatch):
    """Runs `launch` with a stand-in for an engine whose own cache holds 1,000 tokens."""
    from kvgrid.engine import launcher

    def start(config, **_):
        config.cache_config.kv_cache_size_tokens = 1000
        return Mock(vllm_config=config)

    async def launch(caching="proved", **flags):
        model = ModelSettings(model=str(tiny_llama), caching=caching, engine_args=flags)
        return await launcher.launch(model, CacheSettings(disk=0), "\0none", 1)

    monkeypatch.setattr(launcher.CachedLLM, "from_vllm_config", start)
    monkeypatch.setattr(launcher, "_start_app", AsyncMock())
    return launch


@pytest.mark.e2e
async def test_an_engine_that_bypasses_is_routed_by_prefix_if_it_keeps_prefixes(launch_no_engine):
    engine = await launch_no_engine("none")
    assert (engine.geometry, engine.routing.geometry.chunk_tokens, engine.routing.capacity) == (None, 256, 3)
    other_model = await launch_no_engine("none", served_model_name="other")
    assert other_model.routing.geometry.namespace != engine.routing.geometry.namespace
    assert (await launch_no_engine("none", enable_prefix_caching=False)).routing is None


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("caching", "flags", "connector", "reason"),
    [
        ("proved", {"kv_offloading_size": 1}, "OffloadingConnector", "--kv-offloading-size gives the engine vLLM's"),
        ("none", {"kv_offloading_size": 1}, "OffloadingConnector", "`caching` is none"),
        ("proved", {"kv_transfer_config": OWN_CONNECTOR}, "OffloadingConnector", "--kv-transfer-config gives"),
    ],
)
async def test_vllms_own_connector_takes_the_place_of_kvgrids(launch_no_engine, caching, flags, connector, reason):
    engine = await launch_no_engine(caching, **flags)
    assert engine.llm.vllm_config.kv_transfer_config.kv_connector == connector
    assert reason in engine.bypass
    assert engine.llm.has_own_connector
    assert engine.routing.capacity > 3


@pytest.mark.e2e
async def test_vllms_own_connector_lets_no_client_send_embeddings(launch_no_engine):
    config = (await launch_no_engine(kv_transfer_config=OWN_CONNECTOR)).llm.vllm_config
    config.model_config.multimodal_config = media = SimpleNamespace(enable_mm_embeds=False, language_model_only=False)
    config._resolve_mm_embedding_inputs()
    assert not media.enable_mm_embeds


@pytest.mark.e2e
async def test_an_offloading_backend_with_no_size_is_refused(launch_no_engine):
    with pytest.raises(ValueError, match="no effect without --kv-offloading-size"):
        await launch_no_engine(kv_offloading_backend="lmcache")


def test_false_turns_off_a_switch_that_is_on_by_default(portable_cpu):
    from kvgrid.engine.arguments import parse_arguments

    flags = {"enable_prefix_caching": False, "enable_chunked_prefill": False, "disable_log_stats": False}
    arguments = parse_arguments(ModelSettings(model="m", engine_args=flags))
    assert {name: getattr(arguments, name) for name in flags} == flags


@pytest.mark.parametrize(
    ("arguments", "transfer", "named"),
    [
        ({"kv_offloading_size": 1, "kv_offloading_backend": "lmcache"}, None, "lmcache"),
        ({"kv_offloading_size": 1}, None, "VLLM_USE_SIMPLE_KV_OFFLOAD"),
        ({}, {"kv_connector": "ExampleConnector"}, "ExampleConnector"),
        ({}, {"kv_connector": "SimpleCPUOffloadConnector"}, "SimpleCPUOffloadConnector"),
        ({}, {"kv_connector": None}, "no kv_connector"),
        ({}, {"kv_connector_module_path": "mine"}, "kv_connector_module_path"),
        ({}, {"kv_connector_extra_config": {"spec_name": "TieringOffloadingSpec"}}, "TieringOffloadingSpec"),
        ({}, {"kv_connector_extra_config": {"spec_module_path": "mine"}}, "spec_module_path"),
        ({}, {"kv_connector_extra_config": {"secondary_tiers": [{"type": "fs"}]}}, "secondary_tiers"),
    ],
)
def test_a_connector_that_could_leak_or_keep_a_tenants_kv_is_refused(
    portable_cpu, monkeypatch, arguments, transfer, named
):
    from vllm import AsyncEngineArgs
    from vllm.config import KVTransferConfig

    from kvgrid.engine.own_connector import adopt_own_connector

    monkeypatch.setenv("VLLM_USE_SIMPLE_KV_OFFLOAD", "1")
    config = transfer and KVTransferConfig(**OWN_CONNECTOR | transfer)
    with pytest.raises(ValueError, match=f"{named} cannot be used.*between tenants"):
        adopt_own_connector(AsyncEngineArgs(kv_transfer_config=config, **arguments))


def test_a_stores_error_is_named_without_its_text(portable_cpu):
    from kvgrid.engine.arguments import resolve_model

    failing = Mock(side_effect=ConnectionError("https://store/config.json?" + "Signature=secret"))
    with pytest.raises(SetupError, match=r"s3://bucket/model \(ConnectionError\)") as raised:
        resolve_model(Mock(model="s3://bucket/model", create_model_config=failing))
    assert "secret" not in "".join(traceback.format_exception(raised.value))
