"""Real shards and real sockets. A relay between them plays a network that stalls, resets or damages a stream."""

import asyncio
import random
import socket
import struct
import threading
from contextlib import closing, suppress

import psutil
import pytest

from kvgrid_cache.pool import peer, tcp_server, tcp_stream, tcp_transport
from kvgrid_cache.pool.tcp_stream import HOLDER, READER, Piece, Stream
from kvgrid_cache.pool.tcp_transport import TcpTransport
from kvgrid_cache.pool.transport import RayTransport
from kvgrid_cache.shard import pool_member
from kvgrid_cache.types.protocol import Shortfall
from tests.support import MIB, SIZE, eventually, get, keys_of, payload, put

KEYS = keys_of("prefix", 4)
HANDSHAKE_BYTES = 64
MIDWAY = HANDSHAKE_BYTES + SIZE + 100


class Relay:
    """Passes bytes on. Once a connection has brought `after` bytes from the holder, it suffers `fault`."""

    def __init__(self):
        self.fault = None
        self.after = MIDWAY
        self.struck = asyncio.Event()
        self.resume = asyncio.Event()
        self.connections = 0
        self.open = 0
        self.seen = b""
        self.holder = None

    async def carry(self, from_reader, to_reader):
        self.connections += 1
        self.open += 1
        from_holder, to_holder = await asyncio.open_connection(self.holder.host, self.holder.port)
        requests = asyncio.create_task(self._copy(from_reader, to_holder))
        with suppress(OSError), closing(to_reader), closing(to_holder):
            await self._copy(from_holder, to_reader, limit=self.after if self.fault else None)
            if self.fault:
                self.struck.set()
                await self.fault(self, from_holder, to_reader)
                await self._copy(from_holder, to_reader)
        requests.cancel()
        self.open -= 1

    async def _copy(self, source, target, limit=None):
        with suppress(OSError):
            while limit != 0 and (data := await source.read(limit or MIB)):
                self.seen += data
                target.write(data)
                await target.drain()
                limit = limit and limit - len(data)
        if limit != 0:
            target.close()


async def stall(relay, from_holder, to_reader):
    await relay.resume.wait()


async def truncate(relay, from_holder, to_reader):
    to_reader.close()


async def reset(relay, from_holder, to_reader):
    to_reader.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    to_reader.transport.abort()


async def flip(relay, from_holder, to_reader):
    (byte,) = await from_holder.readexactly(1)
    to_reader.write(bytes([byte ^ 1]))


async def insert(relay, from_holder, to_reader):
    to_reader.write(b"garbage")


def change_offers(monkeypatch, change):
    offer = TcpTransport.offer
    monkeypatch.setattr(TcpTransport, "offer", lambda *arguments: change(offer(*arguments)))


@pytest.fixture
async def relay(monkeypatch):
    relay = Relay()
    server = await asyncio.start_server(relay.carry, "127.0.0.1", 0)

    def divert(endpoint):
        relay.holder = endpoint
        return endpoint._replace(port=server.sockets[0].getsockname()[1])

    change_offers(monkeypatch, divert)
    yield relay
    relay.resume.set()
    server.close()


@pytest.fixture
async def reader(pool, monkeypatch):
    """A store whose one peer has KEYS in its DRAM."""
    monkeypatch.setattr(peer, "_REPORT_FINISHED_AFTER_S", 0)
    holder, reader = await pool.start("holder", "reader", disk=0)
    await put(holder, KEYS)
    await pool.settle()
    return reader


def link(pool):
    (status,) = pool.shards["reader"].status()["peers"]
    return status


def endpoint_of(pool):
    return pool.shards["holder"].pool.transports.by_name["tcp"].offer([], None)


async def hits(reader, keys=KEYS, **options):
    """`get` checks every byte."""
    reader.dram.discard_all()
    return len((await get(reader, keys, **options)).offsets)


async def test_chunks_are_cut_across_streams_that_are_reused_and_never_carry_the_secret(
    pool, reader, relay, monkeypatch
):
    monkeypatch.setattr(tcp_transport, "_MIN_STRIPE_BYTES", 1)
    odd = keys_of("odd", 3)
    await put(pool.shards["holder"].store, odd, SIZE - 7)
    await pool.settle()
    assert await hits(reader, odd, size=SIZE - 7) == 3
    assert await hits(reader, KEYS[:1]) == 1
    assert (link(pool)["transport"], link(pool)["transport_error"], relay.connections) == ("tcp", None, 4)
    assert relay.holder.secret not in relay.seen
    assert str(relay.holder.secret) not in repr(relay.holder)


async def test_writes_to_another_node_go_by_tcp(pool, monkeypatch):
    monkeypatch.delattr(RayTransport, "offer")
    (writer,) = await pool.start("writer", disk=0)
    await pool.start("home")
    await put(writer, KEYS)
    await pool.empty_dram()
    assert pool.on_disk()["home"] == set(KEYS)
    assert await hits(writer) == 4


@pytest.mark.parametrize("after", [20, MIDWAY], ids=["in the handshake", "in a chunk"])
@pytest.mark.parametrize("fault", [stall, truncate, reset, insert])
async def test_a_broken_stream_falls_back_to_ray_and_says_so(pool, reader, relay, monkeypatch, fault, after):
    if fault is stall:
        monkeypatch.setattr(tcp_transport, "_STALL_S" if after == MIDWAY else "_CONNECT_S", 0.02)
    relay.fault = fault
    relay.after = after
    assert await hits(reader) == 4
    assert link(pool)["transport"] == "ray"
    assert link(pool)["transport_error"].startswith("TCP to 127.0.0.1:")
    assert (link(pool)["corrupt_chunks"], link(pool)["failing"]) == (0, False)
    await eventually(pool.idle)


async def test_tcp_is_avoided_for_a_while_and_then_used_again(pool, reader, relay):
    relay.fault = reset
    await hits(reader)
    relay.fault = None
    assert (await hits(reader), link(pool)["transport"], relay.connections) == (4, "ray", 1)
    pool.shards["reader"].pool.peers.peer("holder")._routes["tcp"].avoid_until = 0
    assert await pool.shards["reader"].pool.peers.peer("holder").read(bytes(32), 1, memoryview(bytearray(1))) is None
    assert link(pool)["transport_error"], "a miss does not show that TCP works"
    assert (await hits(reader), link(pool)["transport"], link(pool)["transport_error"]) == (4, "tcp", None)


async def test_whole_chunks_on_several_streams_are_hashed_once_as_they_arrive(pool, reader, relay, monkeypatch):
    monkeypatch.setattr(tcp_transport, "_MIN_STRIPE_BYTES", 1)
    monkeypatch.setattr(tcp_stream, "_HASH_STEP_BYTES", 1000)
    monkeypatch.delattr(peer, "payload_checksum")
    assert (await hits(reader), link(pool)["transport"], relay.connections) == (4, "tcp", 4)


@pytest.mark.parametrize("count", [3, 4], ids=["hashed afterwards", "hashed on arrival"])
async def test_a_flipped_bit_is_a_miss(pool, reader, relay, count):
    relay.fault = flip
    staged = await get(reader, KEYS[:count])
    assert (len(staged.offsets), staged.shortfall) == (1, Shortfall.CORRUPT)
    await eventually(pool.idle)
    relay.fault = None
    assert await hits(reader) == 4


async def test_a_fetch_that_is_given_up_frees_its_slots_and_late_bytes_do_not_reach_them(
    pool, reader, relay, monkeypatch
):
    monkeypatch.setattr(tcp_transport, "_STALL_S", 600)
    monkeypatch.setattr(tcp_transport, "PEER_TIMEOUT_S", 600)
    relay.fault = stall
    fetching = asyncio.create_task(get(reader, KEYS))
    await relay.struck.wait()
    fetching.cancel()
    await eventually(pool.idle)
    arena = reader.dram.arena.view(0, reader.dram.arena.ref.size)
    arena[:] = bytes(len(arena))
    relay.resume.set()
    await eventually(lambda: not relay.open)
    assert arena == bytes(len(arena))
    relay.fault = None
    assert (await hits(reader), link(pool)["transport"], link(pool)["corrupt_chunks"]) == (4, "tcp", 0)


async def test_a_slot_stays_in_use_while_a_thread_can_write_to_it(pool, reader, monkeypatch):
    reading = threading.Event()
    interrupted = asyncio.Event()
    may_end = threading.Event()
    monkeypatch.setattr(Stream, "read", lambda *_: (reading.set(), may_end.wait()))
    with monkeypatch.context() as patch:
        patch.setattr(Stream, "interrupt", lambda _: interrupted.set())
        fetching = asyncio.create_task(get(reader, KEYS))
        try:
            await eventually(reading.is_set)
            fetching.cancel()
            await interrupted.wait()
            await asyncio.sleep(0.02)
            assert reader.dram.in_use == 4
        finally:
            may_end.set()
    await eventually(pool.idle)


async def test_a_stream_that_outlasts_the_holders_promise_is_ended(pool, reader, relay, monkeypatch):
    monkeypatch.setattr(tcp_transport, "_STALL_S", 600)
    monkeypatch.setattr(tcp_transport, "PEER_TIMEOUT_S", 0.02)
    relay.fault = stall
    assert (await hits(reader), link(pool)["transport"]) == (4, "ray")


async def test_a_holder_with_another_secret_is_not_believed(pool, reader, monkeypatch):
    change_offers(monkeypatch, lambda endpoint: endpoint._replace(secret=bytes(32)))
    assert (await hits(reader), link(pool)["transport"]) == (4, "ray")
    assert "does not know the secret" in link(pool)["transport_error"]


async def test_a_closed_port_falls_back_to_ray(pool, reader, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        change_offers(monkeypatch, lambda endpoint: endpoint._replace(port=unused.getsockname()[1]))
        assert (await hits(reader), link(pool)["transport"]) == (4, "ray")


async def test_a_holder_that_cannot_listen_says_why(pool, reader, monkeypatch):
    def refuse(*_, **__):
        raise OSError("no ports left")

    monkeypatch.setattr(socket, "create_server", refuse)
    assert (await hits(reader), link(pool)["transport"]) == (4, "ray")
    assert link(pool)["transport_error"] == "the peer cannot listen on 127.0.0.1: no ports left"


async def test_a_holder_with_only_ray_objects_as_in_the_last_release_serves_and_is_served(pool):
    (old,) = await pool.start("old", disk=0, transport="ray")
    (new,) = await pool.start("reader", disk=0)
    await put(old, KEYS)
    await put(new, keys_of("new", 2))
    await pool.settle()
    assert len((await get(old, keys_of("new", 2))).offsets) == 2
    assert (await hits(new), link(pool)["transport_error"]) == (4, "the peer has no tcp")


async def test_a_restarted_holder_is_reached_at_its_new_port(pool, reader):
    await hits(reader)
    await pool.empty_dram()
    await pool.stop("holder")
    (holder,) = await pool.start("holder", disk=0)
    await put(holder, KEYS)
    await pool.settle()
    assert (await hits(reader), link(pool)["transport"], link(pool)["transport_error"]) == (4, "tcp", None)


@pytest.mark.parametrize(
    "garbage", [b"", b"GET / HTTP/1.1\r\n\r\n", bytes(HANDSHAKE_BYTES), random.Random(0).randbytes(200)]
)
async def test_a_client_without_the_secret_gets_no_byte_of_the_arena(pool, reader, monkeypatch, garbage):
    if len(garbage) < HANDSHAKE_BYTES:
        monkeypatch.setattr(tcp_server, "HANDSHAKE_S", 0.02)
    endpoint = endpoint_of(pool)
    answers, requests = await asyncio.open_connection(endpoint.host, endpoint.port)
    with closing(requests), suppress(ConnectionResetError):
        requests.write(garbage + struct.pack("<8xHQQ", 1, 0, SIZE))
        if len(garbage) >= HANDSHAKE_BYTES:
            requests.write_eof()
        assert len(await answers.read()) <= HANDSHAKE_BYTES
    monkeypatch.setattr(tcp_server, "HANDSHAKE_S", 10)
    assert (await hits(reader), link(pool)["transport"]) == (4, "tcp")


async def test_silent_clients_do_not_keep_a_shard_out(pool, reader, monkeypatch):
    monkeypatch.setattr(tcp_server, "_MAX_HANDSHAKES", 1)
    monkeypatch.setattr(tcp_server, "HANDSHAKE_S", 600)
    endpoint = endpoint_of(pool)
    with socket.create_connection((endpoint.host, endpoint.port)):
        assert (await hits(reader), link(pool)["transport"]) == (4, "tcp")


async def test_a_fetched_slots_padding_keeps_nothing_of_its_last_chunk(pool, reader):
    buffer = memoryview(bytearray(b"x" * (SIZE + 7)))
    await pool.shards["reader"].pool.peers.peer("holder").read(KEYS[0], SIZE, buffer)
    assert buffer == payload(KEYS[0]) + bytes(7)


async def test_a_range_outside_the_arena_ends_the_connection(pool, reader):
    endpoint = endpoint_of(pool)
    holder = pool.shards["holder"].store.dram
    buffer = memoryview(bytearray(SIZE))
    with closing(Stream(socket.socket())) as stream:
        await stream.connect(endpoint)
        await stream.authenticate(endpoint.secret, READER, HOLDER, silence_s=10)
        await asyncio.to_thread(stream.read, [Piece(holder.published[KEYS[0]].offset, buffer)])
        assert buffer == payload(KEYS[0])
        with pytest.raises(ConnectionResetError):
            await asyncio.to_thread(stream.read, [Piece(holder.arena.ref.size - 1, buffer)])


async def test_the_port_opens_on_demand_on_rays_address_and_idle_streams_close(pool, monkeypatch):
    def sockets():
        return {each for each in psutil.Process().net_connections("tcp") if "127.0.0.7" in (*each.laddr, *each.raddr)}

    monkeypatch.setattr(pool_member.ray, "is_initialized", lambda: True)
    monkeypatch.setattr(pool_member.ray.util, "get_node_ip_address", lambda: "127.0.0.7")
    monkeypatch.setattr(tcp_transport, "_IDLE_S", 0)
    holder, reader = await pool.start("holder", "reader", disk=0)
    await put(holder, KEYS)
    await pool.settle()
    assert not sockets()
    assert (await hits(reader), link(pool)["transport"]) == (4, "tcp")
    await eventually(lambda: [each.status for each in sockets()] == ["LISTEN"])
    await pool.stop("holder")
    assert not sockets()


async def test_a_cluster_with_tls_sends_no_chunk_in_clear_text(pool, monkeypatch):
    monkeypatch.setenv("RAY_USE_TLS", "1")
    await pool.start("holder", disk=0)
    assert pool.shards["holder"].status()["transports"] == ["ray"]


async def test_the_limit_on_ray_objects_holds_after_a_fallback_and_does_not_hold_tcp_back(pool, monkeypatch):
    keys = keys_of("long", 24)
    holder, reader = await pool.start("holder", "reader", disk=0, in_flight_bytes=4 * SIZE)
    await put(holder, keys)
    await pool.settle()
    held = {"tcp": [], "ray": []}
    for transport in (TcpTransport, RayTransport):

        async def watch(self, *arguments, receive=transport.receive):
            held[self.name].append(holder.dram.in_use)
            await receive(self, *arguments)

        monkeypatch.setattr(transport, "receive", watch)
    assert await hits(reader, keys) == 24
    await eventually(pool.idle)
    del pool.shards["holder"].pool.transports.by_name["tcp"]
    assert await hits(reader, keys) == 24
    assert max(held["ray"]) <= 4 < max(held["tcp"])
