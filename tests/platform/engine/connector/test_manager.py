"""The scheduler's half of the connector, driven by vLLM's own scheduler against a real shard."""

import asyncio
import random
from collections import Counter
from itertools import takewhile

import pytest
from msgspec.structs import replace

from kvgrid_cache.types.chunk import Tier
from tests.support import eventually

PROMPT = list(range(100, 200))
"""Three chunks of 32 tokens, and 4 tokens more."""


@pytest.fixture
async def rig(start_scheduler):
    return await start_scheduler()


@pytest.fixture
async def warm_rig(rig):
    """The arena holds `PROMPT`, and the engine does not."""
    await rig.run(PROMPT, await rig.stage(PROMPT))
    await rig.clear_hbm()
    return rig


async def tiers(rig, token_ids):
    """Where the shard holds each chunk. Staging from the prompt's end leases nothing."""
    return (await rig.stage(token_ids, first=len(token_ids) // 32)).staged.tiers


async def test_a_cold_prompt_loses_no_step_and_is_stored_with_its_answer(rig):
    request = rig.add(PROMPT, await rig.stage(PROMPT), max_tokens=30)
    assert await rig.step() == 100
    await rig.finish(request)
    assert await tiers(rig, list(request.all_token_ids)) == [Tier.DRAM] * 4


async def test_a_hit_is_loaded_from_the_leased_slots_and_not_stored_again(warm_rig):
    cache_params = await warm_rig.stage(PROMPT)
    warm_rig.add(PROMPT, cache_params)
    assert await warm_rig.step() == 0
    (load,) = warm_rig.loads.values()
    assert tuple(load.src_spec.places) == (cache_params.staged.arena, cache_params.staged.offsets)
    warm_rig.finish_transfers()
    assert await warm_rig.step() + await warm_rig.step() == 4
    await warm_rig.step()
    assert not warm_rig.stores


async def test_a_slot_leased_under_another_prompts_key_is_no_hit(warm_rig):
    same_first_chunk = PROMPT[:32] + [5] * 68
    assert await warm_rig.run(same_first_chunk, await warm_rig.stage(PROMPT)) == 68


async def test_a_request_without_cache_params_neither_loads_nor_stores(warm_rig):
    longer = PROMPT + [5] * 32
    assert await warm_rig.run(longer, None) == 132
    assert await tiers(warm_rig, longer) == [Tier.DRAM] * 3 + [None]


async def test_a_request_whose_input_comes_as_a_stream_does_not_use_the_cache(warm_rig):
    request = warm_rig.request(PROMPT, await warm_rig.stage(PROMPT))
    request.resumable = True
    warm_rig.manager.admit(request)
    assert not warm_rig.manager.open_requests


async def test_a_request_that_may_not_store_still_hits(warm_rig):
    longer = PROMPT + [5] * 32
    assert await warm_rig.run(longer, await warm_rig.stage(longer, stores=False)) == 36
    assert await tiers(warm_rig, longer) == [Tier.DRAM] * 3 + [None]


async def test_a_failed_load_is_computed(warm_rig):
    assert await warm_rig.run(PROMPT, await warm_rig.stage(PROMPT), success=False) == 100


@pytest.mark.parametrize("fault", ["the copy fails", "the shard did not answer"])
async def test_a_store_that_cannot_be_made_is_counted_and_never_served(rig, fault):
    cache_params = await rig.stage(PROMPT)
    if fault == "the copy fails":
        await rig.run(PROMPT, cache_params, success=False)
    else:
        await rig.run(PROMPT, replace(cache_params, staged=None))
    assert await tiers(rig, PROMPT) == [None] * 3
    assert (await rig.control.status())["dropped_stores"] == 3


async def test_a_lease_that_ends_during_its_load_is_held_until_the_load_is_done(warm_rig):
    cache_params = await warm_rig.stage(PROMPT)
    request = warm_rig.add(PROMPT, cache_params)
    await warm_rig.step()
    await warm_rig.control.end_lease(cache_params.staged.lease, cache_params.staged.arena)
    status = await warm_rig.control.status()
    assert (status["open_requests"], status["leases"], status["transfers_in_flight"]) == (1, 1, 1)
    assert warm_rig.shard.status()["leases"] == 1
    assert await warm_rig.finish(request) == 4
    assert not any((await warm_rig.control.status()).values())
    await eventually(lambda: warm_rig.shard.status()["leases"] == 0)


async def test_chunks_that_left_hbm_after_staging_are_staged_by_the_scheduler(warm_rig):
    believed_in_hbm = await warm_rig.stage(PROMPT, first=3)
    assert await warm_rig.run(PROMPT, believed_in_hbm) == 4
    status = await warm_rig.control.status()
    assert (status["late_lookups"], status["leases"]) == (1, 0)


async def test_a_preempted_request_restores_what_it_had_stored(start_scheduler):
    rig = await start_scheduler(hbm_blocks=15)
    prompts = [[token] * 112 for token in (5, 6)]  # together they fill all blocks but the null block
    first, second = [rig.add(prompt, await rig.stage(prompt), max_tokens=2) for prompt in prompts]
    await rig.step()
    rig.finish_transfers()
    await rig.step()
    assert (first.num_preemptions, second.num_preemptions) == (0, 1)
    await rig.control.evict(second.block_hashes)
    assert await rig.finish(second) == 113 - 96


async def test_a_poll_waits_for_chunks_to_enter_or_leave_hbm(rig):
    keys = rig.keys(PROMPT)
    poll = asyncio.ensure_future(rig.control.poll())
    await rig.step()
    assert not poll.done()
    request = rig.add(PROMPT, await rig.stage(PROMPT))
    await rig.finish(request)
    assert (await poll).changes == [[key, True] for key in keys]
    await rig.control.evict(request.block_hashes[4:])
    assert (await rig.control.poll()).changes == [[keys[2], False]]


async def test_the_layout_has_exactly_the_members_that_releases_have_hashed(start_scheduler):
    rig = await start_scheduler(window_tokens=48)
    assert await rig.control.layout() == {
        "regular": True,
        "kinds": ["AttentionSpec", "FullAttentionManager", "SlidingWindowManager"],
        "slot": [16, 2, 2048, 1],
        "windows": [None, 2],
        "layers": [["full"], ["window"]],
        "kv_dtype": "float32",
        "order": "LBHNC",
        "pages": ["pages"],
    }


async def test_a_model_with_a_window_resumes_where_its_last_prompt_ended(start_scheduler):
    rig = await start_scheduler(window_tokens=48)
    await rig.run(PROMPT, await rig.stage(PROMPT))
    await rig.clear_hbm()
    follow_up = PROMPT + [5] * 10
    assert await rig.run(follow_up, await rig.stage(follow_up)) == 14


async def test_a_windows_chunk_is_not_stored_while_the_engine_lacks_one_of_its_blocks(start_scheduler):
    rig = await start_scheduler(window_tokens=48)
    await rig.run(PROMPT, None)
    # A hit in HBM at token 96 needs blocks 3 to 5 of the window. The chunk at depth 1 also has block 2.
    assert await rig.run(PROMPT, await rig.stage(PROMPT)) == 4
    held = await tiers(rig, PROMPT)
    assert held[0::2] == [Tier.DRAM] * 3
    assert held[1::2] == [None, None, Tier.DRAM]


async def test_a_cold_run_on_a_tiny_hbm_loses_nothing(start_scheduler):
    """HBM keeps parts of chunks, and evicts what a waiting request counted on. Some requests store nothing."""
    rig = await start_scheduler(hbm_blocks=20)
    rng = random.Random(1)
    conversations = [[rng.randrange(100, 200) for _ in range(220)] for _ in range(5)]
    in_hbm = {}
    missed = Counter()
    for _ in range(12):
        in_hbm.update(rig.manager.hbm.take_changes())
        requests = []
        for number in rng.sample(range(5), 3):
            prompt = conversations[number][: rng.randrange(40, 220)]
            first = len(list(takewhile(in_hbm.get, rig.keys(prompt))))
            requests.append(rig.add(prompt, await rig.stage(prompt, first, stores=number > 1)))
        for request in requests:
            await rig.finish(request)
            missed.update(rig.counts(request)[1])
    await rig.assert_idle()
    assert set(missed) == {"new", "evicted"}
