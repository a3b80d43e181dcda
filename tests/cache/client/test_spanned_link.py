"""An engine on two nodes against two real shards. It reaches the second through a bridge."""

import asyncio
import secrets
from concurrent.futures import Future

import pytest

from kvgrid_cache.client.bridge import ShardBridge, connect_to_shard
from kvgrid_cache.client.session import Session
from kvgrid_cache.client.spanned_link import Part, SpannedLink, part_engine, place_on
from kvgrid_cache.client.write_slots import WriteSlotPool
from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.shard.node import Shard, ShardConfig
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.keys import NO_PARENT, part_key
from kvgrid_cache.types.protocol import Commit, Grant, Ping, Release, Shortfall, StagePiece, Stored, socket_address
from tests.support import SIZE, chunk_of, eventually, keys_of, payload, put, stage_request

KEYS = keys_of("prompt", 4)
SIZES = (SIZE, 2 * SIZE)
WHOLE = sum(SIZES)
ENGINE = 7


class TwoNodes:
    async def start(self, directory):
        app = secrets.token_hex()
        self.configs = [ShardConfig(app, node, (str(directory / node),), 64 * SIZE, 256 * SIZE, 2) for node in "ab"]
        self.shards = [await self.start_shard(node) for node in range(2)]
        self.bridge = ShardBridge(socket_address(app, "b"))
        self.bridge_address = await self.bridge.start("127.0.0.1")
        self.parts = [Part(socket_address(app, "a"), SIZES[0], 0), Part(self.bridge_address, SIZES[1], 1)]
        self.link = SpannedLink(self.parts, ENGINE)
        self.running = asyncio.create_task(self.link.run())
        await eventually(lambda: self.link.usable)

    async def start_shard(self, node):
        shard = Shard(self.configs[node], EmbeddedFeed(), connect=None)
        await shard.serve({})
        return shard

    async def put(self, node, keys):
        await put(self.shards[node].store, [part_key(key, node) for key in keys], SIZES[node])

    def counts(self, name):
        return [shard.status()[name] for shard in self.shards]


@pytest.fixture
async def nodes(tmp_path):
    nodes = TwoNodes()
    await nodes.start(tmp_path)
    yield nodes
    nodes.running.cancel()
    for part in (nodes.bridge, *nodes.shards):
        await part.close()


async def test_a_chunk_is_leased_only_if_every_node_has_its_part_and_counts_for_the_farthest_tier(nodes):
    await nodes.put(0, KEYS)
    await nodes.put(1, KEYS[:3])
    await nodes.shards[1].flush()
    nodes.shards[1].store.dram.discard_all(lambda chunk: chunk.depth == 1)

    staged = await nodes.link.stage(stage_request(KEYS, WHOLE))
    assert (staged.tiers, staged.matched_length) == ([Tier.DRAM, Tier.DISK, Tier.DRAM, None], 3)
    assert (staged.positions, staged.arena) == ([0, 1, 2], nodes.link.arena.id)
    for node, shard in enumerate(nodes.shards):
        arena = shard.store.dram.arena
        for key, offset in zip(KEYS, staged.offsets, strict=False):
            arena_id, start = place_on(node, offset)
            assert arena_id == arena.ref.id
            assert bytes(arena.view(start, SIZES[node])) == payload(part_key(key, node), SIZES[node])
    nodes.link.send(staged.arena, Release(staged.lease))
    await eventually(lambda: nodes.counts("leases") == [0, 0])


async def test_a_lease_that_only_one_node_could_fill_is_released_at_once(nodes):
    await nodes.put(1, KEYS)
    staged = await nodes.link.stage(stage_request(KEYS, WHOLE))
    assert (staged.tiers, staged.offsets) == ([None] * 4, [])
    assert await nodes.link.call_while_alive(Ping(), 5)
    assert nodes.counts("leases") == [0, 0]


async def test_a_piece_ends_where_its_shortest_part_does(nodes):
    for node in range(2):
        await nodes.put(node, KEYS)
        await nodes.shards[node].flush()
    nodes.shards[1].store.dram.discard_all()
    staged = await nodes.link.stage(stage_request(KEYS, WHOLE, pipelined=True))
    assert (staged.offsets, staged.pipeline.plan.end, staged.pipeline.window) == ([], 4, 8)
    await nodes.shards[0].forget([KEYS[3]])
    piece = await nodes.link.stage_piece(StagePiece(1, staged.lease, [1, 2, 3], deadline_s=20, is_due=True))
    assert (len(piece.offsets), piece.shortfall) == (2, Shortfall.LOST)
    for lease in (1, staged.lease):
        nodes.link.send(staged.arena, Release(lease))
    await eventually(
        lambda: nodes.counts("pinned_slots") == [len(shard.store.restorer) for shard in nodes.shards] == [0, 0]
    )


async def test_two_parts_on_one_shard_keep_their_leases_and_restores_apart(nodes):
    store = nodes.shards[0].store
    link = SpannedLink([part._replace(address=nodes.parts[0].address) for part in nodes.parts], ENGINE + 1)
    running = asyncio.create_task(link.run())
    await eventually(lambda: link.usable)
    for node in range(2):
        await put(store, [part_key(key, node) for key in KEYS], SIZES[node])
    await store.flush()
    staged = await link.stage(stage_request(KEYS, WHOLE, pipelined=True))
    piece = await link.stage_piece(StagePiece(1, staged.lease, [0, 1, 2, 3], deadline_s=20, is_due=True))
    assert piece.offsets == staged.offsets
    for lease in (1, staged.lease):
        link.send(staged.arena, Release(lease))
    await eventually(lambda: store.dram.in_use == len(store.restorer) == 0)
    running.cancel()


async def test_a_commit_stores_each_part_under_its_own_key_and_size(nodes):
    granted = await nodes.link.call(Grant(40, WHOLE, needed=40, used_at=1))
    assert await nodes.link.call_while_alive(Ping(), 5)
    assert nodes.counts("write_slots") == [32, 32]  # the second arena holds no more
    stored = [Stored(offset, chunk_of(KEYS, depth, WHOLE), 1) for depth, offset in enumerate(granted.offsets[:2])]
    nodes.link.send(nodes.link.arena.id, Commit(stored, unused=granted.offsets[2:]))
    assert await nodes.link.call_while_alive(Ping(), 5)
    assert nodes.counts("write_slots") == [0, 0]
    for node, shard in enumerate(nodes.shards):
        first, second = (shard.store.dram.published[part_key(key, node)].chunk for key in KEYS[:2])
        assert (first.parent, second.parent, second.size) == (NO_PARENT, first.key, SIZES[node])


async def test_when_one_shard_restarts_the_other_gets_its_slots_back_and_the_engine_goes_on(nodes):
    session = Session(nodes.parts, ENGINE)
    write_slots = WriteSlotPool(session, WHOLE, chunks_per_step=8)
    await eventually(lambda: nodes.counts("write_slots") == [1, 1])
    for node in range(2):
        await nodes.put(node, KEYS)
    before = await nodes.link.stage(stage_request(KEYS, WHOLE))

    await nodes.shards[1].flush()
    await nodes.shards[1].close()
    await eventually(lambda: nodes.link.arena is None and nodes.shards[0].status()["write_slots"] == 0)
    assert await nodes.link.stage(stage_request(KEYS, WHOLE)) is None
    nodes.link.send(before.arena, Release(before.lease))

    nodes.shards[1] = await nodes.start_shard(1)
    await eventually(lambda: nodes.link.usable and nodes.counts("write_slots") == [1, 1])
    with session.lock:
        write_slots.flush(done := Future())
    assert await asyncio.wrap_future(done)
    assert nodes.counts("leases") == [0, 0]
    assert before.arena != nodes.link.arena.id == session.arena.id
    assert len((await nodes.link.stage(stage_request(KEYS, WHOLE))).offsets) == 4
    session.close()


async def test_a_clear_that_one_shard_has_yet_to_see_voids_what_the_request_stores(nodes):
    nodes.shards[0].store.advance_epochs({"dram": 5})
    assert (await nodes.link.stage(stage_request(KEYS, WHOLE))).epoch == 0


async def test_the_bridge_lets_nobody_through_without_its_secret(nodes):
    with pytest.raises(OSError, match=r"secret|closed"):
        await connect_to_shard(nodes.bridge_address._replace(secret=b"a guess"))
    assert nodes.bridge_address.secret.hex() not in repr(nodes.parts) and "secret" not in repr(nodes.parts)


async def test_slots_that_are_given_back_while_the_bridge_is_down_reach_their_shard(nodes):
    await nodes.put(0, KEYS)
    await nodes.put(1, KEYS)
    arena = nodes.link.arena.id
    staged = await nodes.link.stage(stage_request(KEYS))
    granted = await nodes.link.call(Grant(count=3, chunk_bytes=WHOLE, needed=3, used_at=1))
    assert nodes.counts("leases") + nodes.counts("write_slots") == [1, 1, 3, 3]
    worker = Arena.attach(nodes.shards[1].store.dram.arena.ref, part_engine(ENGINE, 1))  # so the engine is not dead
    is_back = asyncio.Event()

    def on_arena(joint_arena):
        if joint_arena is None:
            nodes.link.send(arena, Release(staged.lease))
            nodes.link.send(arena, Commit(unused=granted.offsets))
        else:
            nodes.link._on_arena = None
            is_back.set()

    nodes.link._on_arena = on_arena
    nodes.link._links[1]._writer.transport.abort()
    await is_back.wait()
    await eventually(lambda: nodes.counts("leases") + nodes.counts("write_slots") == [0] * 4)
    worker.close()
