"""Real bytes, from the workers' pages into a shard and back. `ByteRig` fails a step that reads a wrong one."""

import pytest

from kvgrid.engine.connector.options import hashed_layout
from kvgrid_cache.types.chunk import Tier

pytestmark = pytest.mark.e2e

PROMPT = list(range(100, 200))
"""Three chunks of 32 tokens, and 4 tokens more."""
ANSWER_TOKEN = 7

# Each KV group is its block size, its window, and how many layers it has on each pipeline stage.
PLAIN = [(16, None, [2])]
SHORT_WINDOWS = [(8, 16, [2]), (32, None, [3]), (4, 16, [1]), (2, 4, [2])]
"""As in DeepSeek V4."""
SMALL_FULL_BLOCKS = [(16, 64, [1]), (8, None, [1])]
"""As in Gemma 4."""
TWO_FULL_GROUPS = [(16, 8, [1]), (4, None, [1]), (16, None, [1])]
UNEVEN_STAGES = [(16, None, [1, 3, 0]), (8, 24, [2, 0, 1])]
LAYOUTS = {
    "short windows": SHORT_WINDOWS,
    "small full blocks": SMALL_FULL_BLOCKS,
    "small full blocks and a short window": [(16, 16, [1]), (8, None, [1])],
    "two full groups": TWO_FULL_GROUPS,
    "uneven stages": UNEVEN_STAGES,
}


@pytest.mark.parametrize("groups", LAYOUTS.values(), ids=LAYOUTS)
async def test_a_prompt_resumes_at_its_last_chunk_end(start_engine, groups):
    engine = await start_engine(groups, ranks=2, step_tokens=40)
    assert (await engine.control.layout())["regular"]
    prompt = PROMPT + [5] * 20
    assert await engine.ask(prompt) == 120
    await engine.clear_hbm()
    assert await engine.ask(prompt + [6] * 20) == 140 - 96
    await engine.clear_hbm()
    assert await engine.ask(prompt + [6] * 30) == 150 - 128
    assert (await engine.control.status())["dropped_stores"] == 0


async def test_short_windows_take_only_the_slots_that_a_hit_reads(start_engine):
    engine = await start_engine(SHORT_WINDOWS)
    await engine.ask(PROMPT)
    assert engine.geometry.chunk_bytes == 3 * 256  # one block of the largest group
    assert len(engine.shard.store.dram.published) == 2 + 3 + 4 + 2


async def test_a_load_may_begin_within_a_chunk(start_engine):
    engine = await start_engine(SMALL_FULL_BLOCKS)
    await engine.ask(PROMPT)
    await engine.clear_hbm()
    await engine.run(PROMPT[:50], None)
    assert await engine.run(PROMPT, await engine.stage(PROMPT, first=1)) == 4
    assert engine.manager.load_meter.totals.bytes == (2 + 3) * engine.geometry.chunk_bytes


async def test_an_answer_is_stored_although_its_small_blocks_fill_before_their_chunk(start_engine):
    engine = await start_engine([(4, None, [1]), (16, None, [1])])
    await engine.ask(PROMPT[:20], max_tokens=60)
    await engine.clear_hbm()
    assert await engine.ask(PROMPT[:20] + [ANSWER_TOKEN] * 60) == 80 - 64


async def test_a_hit_that_would_end_within_a_chunk_is_refused(start_engine):
    from msgspec.structs import replace

    engine = await start_engine([(16, 8, [1]), (4, None, [1])])
    await engine.run(PROMPT, None)
    await engine.ask(PROMPT)  # after a hit in HBM, the window's last chunk lacks its first block
    await engine.clear_hbm()
    params = await engine.stage(PROMPT)
    keys = [*params.keys[:-2], bytes(32), bytes(32)]  # the engine trusts the shard only under its own keys
    assert await engine.run(PROMPT, replace(params, keys=keys, stores=False)) == 100
    await engine.clear_hbm()
    assert await engine.ask(PROMPT) == 4


async def test_a_chunk_is_in_hbm_until_the_last_of_its_small_blocks_leaves(start_engine):
    engine = await start_engine(SMALL_FULL_BLOCKS)
    keys = engine.geometry.groups.routing_keys(engine.keys(PROMPT))
    request = engine.add(PROMPT, await engine.stage(PROMPT))
    await engine.finish(request)
    assert (await engine.control.poll()).changes == [[key, True] for key in keys]
    await engine.control.evict(request.block_hashes[11:])
    assert (await engine.control.poll()).changes == [[keys[2], False]]
    await engine.control.evict(request.block_hashes)
    assert not engine.scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block


async def test_the_layout_says_which_stage_holds_which_layers(start_engine):
    engine = await start_engine(UNEVEN_STAGES, ranks=2)
    layout = await engine.control.layout()
    assert [stage["layers"] for stage in layout["stages"]] == [
        [["0.0.0"], ["1.0.0", "1.0.1"]],
        [["0.1.0", "0.1.1", "0.1.2"], []],
        [[], ["1.2.0"]],
    ]
    assert [stage["block_bytes"] for stage in layout["stages"]] == [512, 768, 256]
    assert engine.geometry.chunk_bytes == 2 * 2 * (512 + 768 + 256)


async def test_a_slot_that_one_worker_would_not_fill_is_irregular(start_engine):
    engine = await start_engine(UNEVEN_STAGES, ranks=2)
    formats = engine.page_formats()
    formats[1, 1].part = formats[1, 1].part._replace(start=formats[1, 0].part.start + 8)
    engine.connector.set_xfer_handshake_metadata_pp_aware(formats)
    assert not (await engine.control.layout())["regular"]


async def test_blocks_are_not_reused_under_a_late_store_while_several_batches_are_in_flight(start_engine):
    engine = await start_engine([(16, None, [1, 2])], hbm_blocks=14, batches_in_flight=2)
    prompts = [[token] * 130 for token in (4, 5, 6)]
    requests = [engine.add(prompt, await engine.stage(prompt)) for prompt in prompts]
    await engine.finish(requests[-1])
    await engine.clear_hbm()
    assert [await engine.ask(prompt) for prompt in prompts] == [2, 2, 2]


@pytest.mark.parametrize(("lookahead_tokens", "batches_in_flight"), [(0, 1), (0, 2), (1, 2)])
async def test_no_chunk_is_stored_with_a_rejected_draft(start_engine, lookahead_tokens, batches_in_flight):
    engine = await start_engine(PLAIN, drafts=3, lookahead_tokens=lookahead_tokens, batches_in_flight=batches_in_flight)
    # These requests go on past a chunk's end, end with it, or are aborted near it.
    prompts = [[token] * 26 for token in range(10, 28)]
    for prompt in prompts[:3]:
        await engine.ask(prompt, max_tokens=12)
    for prompt in prompts[3:9]:
        await engine.ask(prompt, max_tokens=6)
    for prompt in prompts[9:]:
        request = engine.add(prompt, await engine.stage(prompt), max_tokens=20)
        while request.num_tokens < 32:
            await engine.step()
        await engine.abort(request)
    await engine.clear_hbm()
    computed = [await engine.ask(prompt + [ANSWER_TOKEN] * 10) for prompt in prompts]
    assert computed[:9] == [4] * 3 + [36] * 6
    assert 4 in computed[9:]


@pytest.mark.parametrize("groups", [PLAIN, SHORT_WINDOWS], ids=["plain", "short windows"])
async def test_with_lookahead_a_chunk_hits_only_before_the_same_next_token(start_engine, groups):
    engine = await start_engine(groups, drafts=2, lookahead_tokens=1)
    await engine.ask(PROMPT)
    await engine.clear_hbm()
    assert await engine.ask(PROMPT[:97] + [5] * 3) == 4
    await engine.clear_hbm()
    assert await engine.ask(PROMPT[:96] + [5] * 4) > 32


@pytest.mark.parametrize("groups", [PLAIN, SHORT_WINDOWS], ids=["plain", "short windows"])
async def test_ranks_with_the_same_kv_store_one_copy(start_engine, monkeypatch, groups):
    monkeypatch.setattr("vllm.config.ModelConfig.use_mla", True)
    engine = await start_engine(groups, ranks=2, has_shared_kv=True)
    assert (await engine.control.layout())["regular"]
    assert engine.geometry.chunk_bytes == engine.manager.layout.rank_bytes
    await engine.ask(PROMPT)
    await engine.clear_hbm()
    assert await engine.ask(PROMPT) == 4


async def test_one_copy_is_loaded_from_chunks_that_hold_every_ranks(start_engine, monkeypatch):
    every_rank = await start_engine(PLAIN, ranks=2, has_shared_kv=True, has_disk=True)
    layout = await every_rank.control.layout()
    assert layout["slot"] == [16, 2, 512, 2]  # as release f25a8d7 lays it out
    await every_rank.ask(PROMPT)
    await every_rank.shard.flush()

    monkeypatch.setattr("vllm.config.ModelConfig.use_mla", True)  # only now does vLLM say that the ranks share it
    one_copy = await start_engine(PLAIN, ranks=2, has_shared_kv=True, has_disk=True)
    assert hashed_layout(await one_copy.control.layout()) == layout
    assert one_copy.geometry.chunk_bytes * 2 == every_rank.geometry.chunk_bytes
    params = await one_copy.stage(PROMPT)
    assert params.staged.tiers == [Tier.DISK] * 3
    assert await one_copy.run(PROMPT, params) == 4
