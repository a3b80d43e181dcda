"""A scheduler's cache state against a real shard, over the real socket."""

import asyncio
import secrets
from concurrent.futures import Future

import pytest
from msgspec.structs import replace

from kvgrid_cache.client import link as link_module
from kvgrid_cache.client.leases import LeaseTable
from kvgrid_cache.client.link import ShardLink
from kvgrid_cache.client.params import CacheParams, Shape
from kvgrid_cache.client.request_state import Answer, RequestState
from kvgrid_cache.client.restore_queue import RestoreQueue
from kvgrid_cache.client.session import Session
from kvgrid_cache.client.spanned_link import Part
from kvgrid_cache.client.write_slots import WriteSlotPool
from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.shard.node import Shard, ShardConfig
from kvgrid_cache.shard.server import EngineServer
from kvgrid_cache.types.protocol import Split, socket_address
from tests.support import SIZE, eventually, get, keys_of, payload, put, stage_request

KEYS = keys_of("prompt", 4)


class Node:
    """A shard, and the frontend and scheduler of one engine."""

    async def start(self, directory):
        self.config = ShardConfig(secrets.token_hex(), "node", (str(directory),), 64 * SIZE, 256 * SIZE, 4)
        await self.start_shard()
        address, self.number = socket_address(self.config.app, "node"), secrets.randbits(62)
        self.frontend = ShardLink(address, self.number)
        self.running = asyncio.create_task(self.frontend.run())
        self.session = Session([Part(address, 0)], self.number)
        self.leases = LeaseTable(self.session, Shape(SIZE, 256), deadline_s=5)
        self.queue = RestoreQueue()
        self.write_slots = WriteSlotPool(self.session, SIZE, chunks_per_step=8)
        await eventually(lambda: self.frontend.usable and self.status("write_slots") == 2)

    async def start_shard(self):
        self.shard = Shard(self.config, EmbeddedFeed(), connect=None)
        await self.shard.serve({})

    def status(self, name):
        return self.shard.status()[name]

    async def params(self, keys, first=0):
        staged = await self.frontend.stage(stage_request(keys, first=first, pipelined=True))
        return CacheParams(bytes(32), bytes(8), keys, staged)

    def begin(self, params, keys=None):
        with self.session.lock:
            return RequestState(params, lambda: keys or params.keys, self.leases, self.queue, self.write_slots)

    def lookup(self, request, position):
        with self.session.lock:
            return request.lookup(position)

    async def store(self, request):
        depths, stored = list(range(len(request.keys()))), []
        with self.session.lock:
            request.running()
        while depths:
            with self.session.lock:
                plan = request.stores.begin_store(depths)
                keys = [request.keys()[depth] for depth in plan.positions]
                for key, offset in zip(keys, plan.offsets, strict=True):
                    self.shard.store.dram.arena.view(offset, SIZE)[:] = payload(key)
                if keys:
                    self.write_slots.end(keys, success=True)
            depths, stored = plan.deferred, stored + plan.positions
            await asyncio.sleep(0.005)
        with self.session.lock:
            request.close()
            self.write_slots.flush(done := Future())
        assert await asyncio.wrap_future(done)
        return stored

    def disconnect(self):
        self.running.cancel()
        self.session.close()


@pytest.fixture
async def node(tmp_path):
    node = Node()
    await node.start(tmp_path)
    yield node
    node.disconnect()
    await node.shard.close()


async def test_an_engine_stores_only_what_the_shard_lacks(node):
    await put(node.shard.store, KEYS[:2])
    assert await node.store(node.begin(await node.params(KEYS))) == [2, 3]
    assert len((await get(node.shard.store, KEYS)).offsets) == 4


async def test_the_front_of_a_split_is_stored_in_the_arena_like_anything_computed(node):
    await put(node.shard.store, KEYS)
    await node.shard.flush()
    node.shard.store.dram.discard_all()
    params = await node.params(KEYS, first=3)
    assert await node.store(node.begin(replace(params, staged=replace(params.staged, split=Split(1, 3, 5))))) == [1, 2]


async def test_two_requests_that_arrived_together_store_their_prefix_once(node):
    first, second = node.begin(await node.params(KEYS)), node.begin(await node.params(KEYS))
    assert (await node.store(first), await node.store(second)) == ([0, 1, 2, 3], [])


async def test_a_newcomer_does_not_take_the_slots_that_came_for_an_earlier_request(node):
    prompts = [await node.params(keys_of(name, 6)) for name in "ab"]
    with node.session.lock:  # as in a step: no slot can arrive meanwhile
        earlier = node.begin(prompts[0])
        deferred = earlier.stores.begin_store(range(6)).deferred
    assert deferred == [2, 3, 4, 5]
    await eventually(lambda: len(node.write_slots.stock) >= 6)
    with node.session.lock:
        newcomer = node.begin(prompts[1])
        newcomer.stores.begin_store(range(6))
        assert earlier.stores.begin_store(deferred).positions == deferred
        for request in (earlier, newcomer):
            request.close()
    assert node.write_slots.stock.deferred == 0


async def test_a_flood_leaves_another_tenants_write_slots_alone(node):
    flood_params = await node.params(keys_of("flood", 40))
    light_params = replace(await node.params(keys_of("light", 4)), tenant=b"light...")
    flood = node.begin(flood_params)
    await eventually(lambda: len(node.write_slots.stock) == 16)
    with node.session.lock:  # as in a step: no slot can arrive meanwhile
        flood.running()
        flood.stores.begin_store(range(2))
        light = node.begin(light_params)
        light.running()
        assert flood.stores.begin_store(range(2, 40)).deferred
        assert light.stores.begin_store(range(4)).positions == [0, 1, 2, 3]


async def test_slots_asked_for_a_long_prompt_go_back_when_it_is_abandoned(node):
    request = node.begin(await node.params(keys_of("long", 20)))
    await eventually(lambda: node.status("write_slots") == 16)
    with node.session.lock:
        request.close()
        node.write_slots.rebalance()
    await eventually(lambda: node.status("write_slots") == 2)


async def test_a_lease_outlasts_its_request_until_the_copy_from_it_is_done(node):
    await put(node.shard.store, KEYS)
    params = await node.params(KEYS)
    request = node.begin(params)
    assert [node.lookup(request, depth) for depth in range(4)] == [Answer.HIT] * 4
    restore = request.begin_load(range(4))
    (copy,) = restore.next_copies()
    assert copy.places.offsets == params.staged.offsets
    node.leases.end(params.staged.lease, params.staged.arena)
    await asyncio.sleep(0.1)
    assert node.status("leases") == 1
    restore.end_copy(copy, success=True)
    await eventually(lambda: node.status("leases") == 0)
    late = node.begin(params)
    with node.session.lock:
        restore = late.begin_load(range(4))
        assert not restore.next_copies()
    await eventually(lambda: not restore.is_waiting_for_shard)
    assert (restore.next_copies(), restore.has_ended, restore.first_missing) == ([], True, 0)


async def test_a_slot_is_no_hit_under_a_key_that_is_not_the_engines_own(node):
    await put(node.shard.store, KEYS)
    assert node.begin(await node.params(KEYS), keys_of("something else", 4)).lookup(0) is Answer.MISS


@pytest.mark.parametrize("cause", ["preempted", "evicted from HBM"])
async def test_a_prefix_that_was_not_leased_is_staged_while_the_scheduler_goes_on(node, cause):
    params = await node.params(KEYS) if cause == "preempted" else None
    await put(node.shard.store, KEYS)
    request = node.begin(params or await node.params(KEYS, first=4), [*KEYS, bytes(32)])
    if cause == "preempted":
        assert node.lookup(request, 0) is Answer.MISS
        request.preempted()
    assert node.lookup(request, 0) is Answer.WAIT
    await eventually(lambda: node.lookup(request, 3) is Answer.HIT)
    request.preempted()  # a reset of the engine's cache reports it late
    assert node.lookup(request, 4) is Answer.MISS
    request.running()
    await eventually(lambda: node.status("leases") == 0)


async def test_a_prefix_is_staged_again_when_the_engine_evicts_more_of_it(node):
    """vLLM evicts a prefix from its end, for as long as the request waits for blocks."""
    await put(node.shard.store, KEYS)
    request = node.begin(await node.params(KEYS, first=4), [*KEYS, bytes(32)])
    for left_in_hbm in (3, 1):
        assert node.lookup(request, left_in_hbm) is Answer.WAIT
        await eventually(lambda: node.lookup(request, 3) is Answer.HIT)
        assert {node.lookup(request, depth) for depth in range(left_in_hbm, 4)} == {Answer.HIT}
        assert node.lookup(request, 4) is Answer.MISS
    assert node.leases.restages == 2
    request.running()
    await eventually(lambda: node.status("leases") == 0)


async def test_a_restarted_shard_voids_old_offsets_and_is_used_again(node):
    await put(node.shard.store, KEYS)
    request = node.begin(await node.params(KEYS))
    await node.shard.flush()
    await node.shard.close()
    await node.start_shard()
    await eventually(lambda: node.frontend.usable and node.status("write_slots") == 2)
    assert node.lookup(request, 0) is Answer.MISS
    assert request.begin_load([0]) is None
    assert node.begin(await node.params(KEYS)).lookup(0) is Answer.HIT


async def test_slots_come_back_only_when_no_process_maps_the_arena_for_their_engine(node):
    ref = node.shard.store.dram.arena.ref
    worker = Arena.attach(ref, node.number)
    still_mapped = worker.view(0, 1)
    worker.close()
    node.disconnect()
    await asyncio.sleep(1.2)
    assert node.status("write_slots") == 2
    del still_mapped
    await eventually(lambda: node.status("engines") == node.shard.store.dram.in_use == 0)
    with pytest.raises(OSError, match="fenced"):
        Arena.attach(ref, node.number)


async def test_a_silent_shard_costs_one_bounded_wait_and_is_used_again_when_it_speaks(node, monkeypatch):
    monkeypatch.setattr(link_module, "_STALLED_AFTER_S", 0.5)
    await put(node.shard.store, KEYS)
    held_back, handle = [], EngineServer._handle
    with monkeypatch.context() as patch:
        patch.setattr(EngineServer, "_handle", lambda *arguments: held_back.append(arguments))
        assert (await node.params(KEYS)).staged is None
        assert not node.frontend.usable
        await asyncio.sleep(0.05)
    for arguments in held_back:
        handle(*arguments)
    await eventually(lambda: node.frontend.usable and node.status("leases") == 0)
    assert len((await node.params(KEYS)).staged.offsets) == 4
