"""Prefixes that move through a small arena in pieces. `ByteRig` fails a step that reads a wrong byte."""

import asyncio
import random
from unittest.mock import Mock

import pytest

from kvgrid.engine.connector import late_stores
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.policy.quotas import Quota
from kvgrid_cache.shard import write_behind
from kvgrid_cache.shard.node import Shard
from kvgrid_cache.types.errors import CorruptChunk
from kvgrid_cache.types.keys import tenant_tag
from kvgrid_cache.types.rates import PrefillCost
from tests.platform.engine.connector.test_round_trips import PLAIN, SHORT_WINDOWS, SMALL_FULL_BLOCKS
from tests.support import eventually

pytestmark = pytest.mark.e2e

CHUNK = 32
TAIL = 4
PATIENT = late_stores.Limits(hold_s=60, stall_s=60, grace_s=1)


def prompt_of(chunks, seed=0):
    return random.Random(seed).choices(range(100, 1000), k=chunks * CHUNK + TAIL)


class Drive:
    """Lets a test hold back the reads of some chunks, or all writes, and damage chunks."""

    def __init__(self, disk):
        self.held_back = set()
        self.corrupt = set()
        self.write_s = 0
        self._disk = disk
        self._read = disk.read
        self._persist = disk.persist
        self._writing = asyncio.Lock()
        disk.read = self.read
        disk.persist = self.persist

    async def read(self, key, *arguments):
        while key in self.held_back:
            await asyncio.sleep(0.001)
        if key in self.corrupt:
            self.corrupt.remove(key)
            await self._disk.forget([key])
            raise CorruptChunk("damaged by the test")
        return await self._read(key, *arguments)

    async def persist(self, *arguments):
        async with self._writing:
            await asyncio.sleep(self.write_s)
        return await self._persist(*arguments)


@pytest.fixture
def start(start_engine, monkeypatch):
    monkeypatch.setattr(late_stores, "_PACED", PATIENT)
    monkeypatch.setattr(late_stores, "_UNPACED", PATIENT._replace(grace_s=0))

    async def start(groups=PLAIN, dram_slots=16, stored=(), hbm_blocks=512, **options):
        """The prompts in `stored` are on the drive alone."""
        options |= {"hbm_blocks": hbm_blocks, "context_tokens": min(1100, 16 * (hbm_blocks - 1))}
        engine = await start_engine(groups, has_disk=True, dram_slots=dram_slots, **options)
        engine.drive = Drive(engine.shard.store.disk)
        for prompt in stored:
            await engine.ask(prompt)
            await leave_on_disk(engine)
        return engine

    return start


async def leave_on_disk(engine):
    await engine.clear_hbm()
    for shard in (engine.shard, *getattr(engine, "other_shards", ())):
        await shard.flush()
        shard.store.dram.discard_all()


async def answer(engine, prompt, **options):
    request = engine.add(prompt, await engine.stage(prompt, **options))
    await engine.finish(request)
    return engine.counts(request)


async def fill(engine):
    """Returns a request that takes all the blocks of an engine that has 40."""
    request = engine.add([5] * 500, None, max_tokens=120)
    await engine.step()
    return request


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        (PLAIN, {"batches_in_flight": 2, "ranks": 2}),
        pytest.param(PLAIN, {"ranks": 2, "nodes": 2}, marks=pytest.mark.long),
        pytest.param(SMALL_FULL_BLOCKS, {}, marks=pytest.mark.long),
        (SHORT_WINDOWS, {"hbm_blocks": 2000}),
    ],
    ids=["asynchronous", "two nodes", "small full blocks", "short windows"],
)
async def test_a_prefix_of_four_times_the_arena_is_stored_and_restored_whole(start, groups, options):
    prompt = prompt_of(32)
    engine = await start(groups, dram_slots=16 if groups is SMALL_FULL_BLOCKS else 8, stored=[prompt], **options)
    assert await answer(engine, prompt) == ({"disk": 32 * CHUNK}, {"new": TAIL})
    assert (await engine.control.status())["dropped_stores"] == 0
    await engine.assert_idle()


async def test_a_prefix_of_four_times_its_tenants_quota_is_stored_and_restored_whole(start):
    engine = await start(dram_slots=64)
    tenant = tenant_tag("acme")
    engine.shard.store.set_quotas({tenant: Quota(dram=4 * 4096, disk=None)})
    prompt = prompt_of(16)
    await answer(engine, prompt, tenant=tenant)
    await leave_on_disk(engine)
    assert await answer(engine, prompt, tenant=tenant) == ({"disk": 16 * CHUNK}, {"new": TAIL})
    assert len(engine.shard.store.dram.published) == 4


async def test_loads_whose_windows_exceed_their_tenants_quota_wait_for_each_other(start):
    prompts = [prompt_of(4, seed) for seed in range(6)]
    engine = await start(dram_slots=64, stored=prompts)
    tenant = tenant_tag("acme")
    engine.shard.store.set_quotas({tenant: Quota(dram=4 * 4096, disk=None)})
    requests = [engine.add(prompt, await engine.stage(prompt, tenant=tenant)) for prompt in prompts]
    await engine.step_until(lambda: all(request.is_finished() for request in requests))
    assert [engine.counts(request)[0] for request in requests] == [{"disk": 4 * CHUNK}] * 6


async def test_a_prompt_that_ends_before_its_slots_have_come_is_stored_whole(start):
    engine = await start(dram_slots=64, step_tokens=128)
    prompt = prompt_of(32)
    request = engine.add(prompt, await engine.stage(prompt))
    with engine.manager.lock:  # no slot can arrive meanwhile
        await engine.step_until(request.is_finished)
    await engine.finish(request)
    assert set(engine.shard.store.dram.published) == set(engine.keys(prompt))


async def test_a_drive_that_is_slower_than_the_prefill_gets_the_whole_prefix_and_sheds_none(start, monkeypatch):
    monkeypatch.setattr(write_behind, "_SHED_AFTER_S", 0)
    engine = await start(dram_slots=8)
    engine.drive.write_s = 0.003
    prompt = prompt_of(32)
    request = engine.add(prompt, await engine.stage(prompt))
    await engine.step_until(request.is_finished)
    assert (await engine.control.status())["blocks_in_use"]
    await engine.step_until(lambda: engine.shard.store.writes.shed() or not engine.scheduler.has_requests())
    await engine.finish(request)
    await leave_on_disk(engine)
    assert await engine.ask(prompt) == TAIL


@pytest.mark.parametrize("cause", ["no slot comes", "a request waits", "a request grows", "a clear"])
async def test_a_dead_drive_keeps_no_block_from_the_engine(start, monkeypatch, cause):
    limits = late_stores.Limits(60, 0.05 if cause == "no slot comes" else 60, 0 if cause == "a request waits" else 60)
    monkeypatch.setattr(late_stores, "_PACED", limits)
    engine = await start(dram_slots=8, hbm_blocks=70)
    engine.drive.write_s = 60
    prompt = prompt_of(32)
    await engine.step_until(engine.add(prompt, await engine.stage(prompt)).is_finished)
    if cause == "a clear":
        await engine.control.give_up_transfers()
    elif cause != "no slot comes":
        other = engine.add([5] * (500 if cause == "a request waits" else 60), None, max_tokens=8)
        await engine.step_until(other.is_finished)
        assert not other.num_preemptions
    await engine.step_until(lambda: not engine.scheduler.has_requests())
    status = await engine.control.status()
    assert status["blocks_in_use"] == 0
    assert status["dropped_stores"] >= 32 - 3  # so many wait for the drive


async def test_a_queue_behind_a_full_engine_leases_only_its_front_and_restores_everything(start):
    prompts = [prompt_of(8, seed) for seed in range(12)]
    engine = await start(dram_slots=32, hbm_blocks=40, stored=prompts)
    running = await fill(engine)
    requests = [engine.add(prompt, await engine.stage(prompt)) for prompt in prompts]
    await engine.step()
    dram = engine.shard.store.dram
    await eventually(lambda: len(dram.published) == 16 and engine.shard.status()["pinned_slots"] == 8)
    assert set(dram.published) == {*engine.keys(prompts[0]), *engine.keys(prompts[1])}
    await engine.abort(running)
    await engine.finish(requests[-1])
    assert [engine.counts(request) for request in requests] == [({"disk": 8 * CHUNK}, {"new": TAIL})] * 12
    assert engine.shard.store.disk.meter.totals.transfers == 12 * 8
    await engine.assert_idle()


async def test_the_write_slots_of_a_waiting_prompt_leave_room_for_the_load_that_it_waits_for(start):
    prompt = prompt_of(16)
    engine = await start(dram_slots=12, hbm_blocks=40, stored=[prompt])
    running = await fill(engine)
    cold_prompts = [prompt_of(8, seed) for seed in (1, 2)]
    waiting = [engine.add(each, await engine.stage(each)) for each in (prompt, *cold_prompts)]
    await eventually(lambda: engine.shard.status()["write_slots"] == 6)
    await engine.abort(running)
    await engine.finish(waiting[-1])
    assert engine.counts(waiting[0])[0] == {"disk": 16 * CHUNK}


async def test_a_hit_in_dram_that_had_to_wait_is_loaded_in_the_step_that_gives_it_blocks(start):
    from vllm.v1.request import RequestStatus

    prompts = [prompt_of(8, seed) for seed in range(3)]
    engine = await start(dram_slots=32, hbm_blocks=40)
    for prompt in prompts:
        await engine.ask(prompt)
    await engine.shard.flush()
    await engine.clear_hbm()
    running = await fill(engine)
    requests = [engine.add(prompt, await engine.stage(prompt)) for prompt in prompts]
    await engine.step()
    await eventually(lambda: engine.shard.status()["pinned_slots"] == 8)
    engine.scheduler.finish_requests(requests[0].request_id, RequestStatus.FINISHED_ABORTED)
    await engine.step()
    await eventually(lambda: not any(lease.call for lease in engine.manager.leases._leases.values()))
    engine.shard.store.dram.discard_all(lambda chunk: chunk.key in engine.keys(prompts[2])[5:])

    engine.scheduler.finish_requests(running.request_id, RequestStatus.FINISHED_ABORTED)
    await engine.step()
    assert engine.manager.load_meter.backlog_bytes == 8 * engine.geometry.chunk_bytes
    await engine.finish(requests[2])
    assert engine.counts(requests[1])[0] == {"dram": 8 * CHUNK}
    assert engine.counts(requests[2])[0] == {"dram": 5 * CHUNK, "disk": 3 * CHUNK}


@pytest.mark.parametrize("has_to_wait", [False, True])
async def test_a_request_that_has_to_wait_restores_what_it_would_else_have_computed(start, has_to_wait):
    prompt = prompt_of(8)
    engine = await start(hbm_blocks=40, stored=[prompt])
    meter = engine.shard.store.disk.meter
    with meter.transfer(engine.geometry.chunk_bytes):
        await asyncio.sleep(0.01)
    running = await fill(engine) if has_to_wait else None
    a_tenth_of_the_read = PrefillCost(0.001 / CHUNK, 10**9)
    request = engine.add(prompt, await engine.stage(prompt, prefill=a_tenth_of_the_read, concurrent_requests=1000))
    await engine.step()
    if running:
        await engine.abort(running)
    await engine.finish(request)
    restored = ({"disk": 8 * CHUNK}, {"new": TAIL})
    computed = ({}, {"cheaper_to_recompute": 8 * CHUNK, "new": TAIL})
    assert engine.counts(request) == (restored if has_to_wait else computed)


async def test_loads_that_take_turns_may_wait_longer_than_each_was_planned_to(start, monkeypatch):
    prompts = [prompt_of(8, seed) for seed in range(3)]
    engine = await start(stored=prompts)
    stage_piece = Mock(wraps=engine.manager.leases.stage_piece)
    monkeypatch.setattr(engine.manager.leases, "stage_piece", stage_piece)
    monkeypatch.setattr(engine.manager.leases, "deadline_s", 250)
    requests = [engine.add(prompt, await engine.stage(prompt, deadline_s=100)) for prompt in prompts]
    await engine.step_until(lambda: all(request.is_finished() for request in requests))
    deadlines = [call.args[2] for call in stage_piece.call_args_list]
    assert deadlines[:12] == [100] * 12
    assert all(200 < deadline <= 250 for deadline in deadlines[12:])


async def test_a_piece_is_copied_and_released_while_an_earlier_one_is_still_being_read(start):
    prompt = prompt_of(16)
    engine = await start(stored=[prompt])
    engine.drive.held_back = {engine.keys(prompt)[0]}
    request = engine.add(prompt, await engine.stage(prompt))
    await engine.step_until(lambda: engine.manager.load_meter.totals.transfers == 15)
    await eventually(lambda: engine.shard.status()["pinned_slots"] == 1)
    engine.drive.held_back = set()
    assert await engine.finish(request) == TAIL


async def test_a_lease_ends_with_its_copy_and_before_the_first_token(start):
    engine = await start(step_tokens=40)
    await engine.ask(prompt_of(4))
    await engine.shard.flush()
    await engine.clear_hbm()
    prompt = prompt_of(4) + [5] * 100
    request = engine.add(prompt, await engine.stage(prompt, stores=False))
    assert engine.shard.status()["leases"] == 1
    while not await engine.step():
        pass
    await eventually(lambda: engine.shard.status()["leases"] == 0)
    assert not request.num_output_tokens


@pytest.mark.parametrize(("groups", "kept"), [(PLAIN, 9), (SMALL_FULL_BLOCKS, 0)], ids=["plain", "with a window"])
@pytest.mark.parametrize("fault", ["corrupt", pytest.param("deadline", marks=pytest.mark.long)])
async def test_a_read_that_fails_in_mid_prefix_costs_the_rest_and_is_counted(start, groups, kept, fault):
    prompt = prompt_of(16)
    engine = await start(groups, stored=[prompt], batches_in_flight=2)
    key = engine.geometry.groups.routing_keys(engine.keys(prompt))[9]
    (engine.drive.corrupt if fault == "corrupt" else engine.drive.held_back).add(key)
    cached, missed = await answer(engine, prompt, deadline_s=60 if fault == "corrupt" else 1)
    assert (sum(cached.values()), missed) == (kept * CHUNK, {fault: (16 - kept) * CHUNK, "new": TAIL})
    engine.drive.held_back.clear()
    await engine.assert_idle()
    await leave_on_disk(engine)
    assert await engine.ask(prompt) == TAIL


@pytest.mark.parametrize("event", ["an abort", "a clear", "a shard restart"])
async def test_a_load_that_is_stopped_halfway_leaves_nothing_behind(start, event):
    prompt = prompt_of(16)
    engine = await start(stored=[prompt])
    engine.drive.held_back = set(engine.keys(prompt)[6:])
    request = engine.add(prompt, await engine.stage(prompt))
    await engine.step_until(lambda: engine.manager.load_meter.totals.transfers == 6)
    if event == "an abort":
        await engine.abort(request)
    elif event == "a clear":
        await engine.control.give_up_transfers()
        assert await engine.finish(request) == 10 * CHUNK + TAIL
    else:
        await engine.shard.close()
        engine.shard = Shard(engine.shard.config, EmbeddedFeed(), connect=None)
        await engine.shard.serve({})
        await eventually(lambda: engine.link.usable and engine.shard.status()["write_slots"])
        await engine.finish(request)
        assert engine.counts(request) == ({"disk": 6 * CHUNK}, {"shard_unavailable": 10 * CHUNK, "new": TAIL})
    engine.drive.held_back.clear()
    await engine.assert_idle()


async def test_no_load_begins_between_a_refused_reset_and_the_next_try(start, monkeypatch):
    monkeypatch.setattr("kvgrid.engine.connector.control._LOAD_PAUSE_S", 60)
    prompt = prompt_of(4)
    engine = await start(stored=[prompt])
    request = engine.add(prompt, await engine.stage(prompt))
    await engine.control.give_up_transfers()
    assert not await engine.step()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    await engine.control.forget_hbm()
    assert await engine.finish(request) == TAIL


async def test_a_request_behind_anothers_load_is_not_looked_up_in_every_step(start, monkeypatch):
    monkeypatch.setattr("kvgrid.engine.connector.pipelined._LOOKUP_PAUSE_S", 60)
    prompt = prompt_of(4)
    engine = await start(stored=[prompt])
    engine.drive.held_back = set(engine.keys(prompt))
    requests = [engine.add(prompt, await engine.stage(prompt)) for _ in range(2)]
    lookup = Mock(wraps=engine.manager.lookup)
    monkeypatch.setattr(engine.manager, "lookup", lookup)
    for _ in range(10):
        await engine.step()
    assert lookup.call_count == 3 * 4
    engine.drive.held_back = set()
    assert await engine.finish(requests[1]) == 2 * TAIL


async def test_parallel_samples_load_their_prefix_once(start):
    prompt = prompt_of(32)
    engine = await start(dram_slots=8, stored=[prompt])
    params = await engine.stage(prompt)
    samples = [engine.add(prompt, params, max_tokens=2) for _ in range(3)]
    await engine.finish(samples[-1])
    assert [engine.counts(sample)[0] for sample in samples] == [{"disk": 32 * CHUNK}] + [{"hbm": 32 * CHUNK}] * 2
    assert engine.manager.load_meter.totals.bytes == 32 * engine.geometry.chunk_bytes
    await engine.assert_idle()


@pytest.mark.long
@pytest.mark.parametrize("groups", [PLAIN, SMALL_FULL_BLOCKS], ids=["plain", "with a window"])
async def test_under_preemptions_aborts_and_damage_no_byte_is_wrong_and_every_token_is_counted(start, groups):
    from vllm.v1.request import RequestStatus

    chance = random.Random(1)
    engine = await start(groups, dram_slots=12, hbm_blocks=90 if groups is PLAIN else 220, batches_in_flight=2)
    texts = [prompt_of(20, seed) for seed in range(4)]
    requests = []
    for _ in range(300):
        prompt = chance.choice(texts)[: chance.choice([70, 96, 260, 450, 644])]
        if chance.random() < 0.2:
            engine.drive.corrupt.add(chance.choice(engine.keys(prompt)))
        requests.append(engine.add(prompt, await engine.stage(prompt), max_tokens=chance.choice([1, 5, 40])))
        for _ in range(chance.randrange(12)):
            await engine.step()
        if chance.random() < 0.2:
            engine.scheduler.finish_requests(chance.choice(requests[-4:]).request_id, RequestStatus.FINISHED_ABORTED)
        await engine.step_until(lambda: engine.scheduler.get_num_unfinished_requests() < 8)
    await engine.step_until(lambda: not engine.scheduler.has_requests())
    await engine.assert_idle()
    counts = {request: engine.counts(request) for request in requests if request.num_output_tokens}
    for request, (cached, missed) in counts.items():
        assert sum(cached.values()) + sum(missed.values()) == request.num_prompt_tokens
    assert any("disk" in cached for cached, _ in counts.values())
