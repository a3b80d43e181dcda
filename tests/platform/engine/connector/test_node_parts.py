"""Real bytes, from workers on several nodes into each node's shard and back."""

import pytest

from kvgrid.engine.connector.node_parts import NodeParts
from kvgrid.engine.connector.options import hashed_layout
from kvgrid_cache.types.keys import part_key
from tests.platform.engine.connector.test_round_trips import PLAIN, PROMPT, SHORT_WINDOWS, UNEVEN_STAGES

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize(
    ("groups", "ranks", "nodes", "sizes"),
    [
        (PLAIN, 4, 2, [2048, 2048]),
        (UNEVEN_STAGES, 2, 3, [2048, 3072, 1024]),
        (UNEVEN_STAGES, 2, 2, [3584, 2560]),
        (SHORT_WINDOWS, 2, 2, [768, 768]),
    ],
    ids=["ranks", "a stage on each node", "a stage on two nodes", "short windows"],
)
async def test_each_node_stores_and_loads_its_own_part(start_engine, groups, ranks, nodes, sizes):
    engine = await start_engine(groups, ranks=ranks, nodes=nodes)
    layout = await engine.control.layout()
    assert (layout["regular"], layout["parts"], engine.geometry.chunk_bytes) == (True, sizes, sum(sizes))
    await engine.ask(PROMPT)
    await engine.clear_hbm()
    assert await engine.ask(PROMPT) == 4
    for shard, size in zip([engine.shard, *engine.other_shards], sizes, strict=True):
        assert {slot.chunk.size for slot in shard.store.dram.published.values()} == {size}


async def test_a_chunk_that_one_node_has_lost_is_computed_and_stored_again(start_engine):
    engine = await start_engine(PLAIN, ranks=2, nodes=2)
    await engine.ask(PROMPT)
    await engine.clear_hbm()
    assert (await engine.other_shards[0].forget([part_key(engine.keys(PROMPT)[1], 1)])).chunks == 1
    assert await engine.ask(PROMPT) == 100 - 32
    await engine.clear_hbm()
    assert await engine.ask(PROMPT) == 4


async def test_the_check_fails_if_a_nodes_workers_swap_their_places(start_engine):
    engine = await start_engine(PLAIN, ranks=4, nodes=2)
    await engine.ask(PROMPT)
    await engine.clear_hbm()
    third, fourth = (worker.connector.connector_worker.worker for worker in engine._workers[2:])
    third.part, fourth.part = fourth.part, third.part
    with pytest.raises(AssertionError, match="on rank 2 has wrong KV"):
        await engine.ask(PROMPT)


async def test_ranks_with_the_same_kv_have_the_keys_and_the_layout_of_one_node(start_engine, monkeypatch):
    monkeypatch.setattr("vllm.config.ModelConfig.use_mla", True)
    on_one_node = await start_engine(PLAIN, ranks=4, has_shared_kv=True)
    layout = hashed_layout(await on_one_node.control.layout())
    engine = await start_engine(PLAIN, ranks=4, nodes=2, has_shared_kv=True)
    assert hashed_layout(await engine.control.layout()) == layout
    await engine.ask(PROMPT)
    await engine.clear_hbm()
    assert await engine.ask(PROMPT) == 4
    assert set(engine.other_shards[0].store.dram.published) == set(engine.keys(PROMPT))


async def test_nodes_whose_pages_differ_or_overlap_are_irregular(start_engine, monkeypatch):
    engine = await start_engine(PLAIN, ranks=4, nodes=2)
    formats = engine.page_formats()
    formats[0, 3].description = ["another backend"]
    engine.connector.set_xfer_handshake_metadata_pp_aware(formats)
    assert not (await engine.control.layout())["regular"]

    monkeypatch.setattr(NodeParts, "part", lambda parts, _: parts.layout.part(0, parts.stage_block_bytes))
    engine = await start_engine(PLAIN, ranks=4, nodes=2)
    assert not (await engine.control.layout())["regular"]
