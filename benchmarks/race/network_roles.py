"""The holders and readers that kvgrid races between nodes. Each runs in a worker, and none verifies a checksum."""

import ctypes
import importlib
import mmap
import os
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.race.prefix import Buffer
from benchmarks.race.worker import Ready, Setup
from kvgrid.tools.up.processes import free_port
from kvgrid_cache.pool.nixl_transport import UCX_TUNING

RAW_TCP_STREAMS = (1, 2, 8)
MOONCAKE_TUNING = {"MC_FORCE_TCP": "1", "MC_TCP_SLICE_SIZE": str(4 << 20), "MC_TCP_ENABLE_CONNECTION_POOL": "1"}
LMCACHE_TUNINGS = (UCX_TUNING, {"UCX_TCP_TX_SEG_SIZE": "2m", "UCX_TCP_RX_SEG_SIZE": "2m"})
"""UCX as kvgrid sets it up, and with large segments. Which is faster depends on the machine."""
_LMCACHE_POLL_S = 0.005
"""LMCache's own adapter polls its channel at this interval."""
_MOONCAKE_LOCAL_BUFFER_BYTES = 16 << 20
_MOONCAKE_START_S = 30


def raw_tcp_holder(setup: Setup) -> Ready:
    """A request is two bytes: which share of the prefix to send, of how many."""
    source = setup.prefix.source()
    server = socket.create_server((setup.host, 0))

    def serve() -> None:
        connection, _ = server.accept()
        while request := connection.recv(2, socket.MSG_WAITALL):
            connection.sendall(_share(source, *request))

    for _ in range(max(RAW_TCP_STREAMS)):
        threading.Thread(target=serve, daemon=True).start()
    return Ready({}, f"{setup.host}:{server.getsockname()[1]}")


def raw_tcp_reader(setup: Setup) -> Ready:
    target = setup.prefix.target()
    host, port = setup.holder.split(":")
    connections = [socket.create_connection((host, int(port))) for _ in range(max(RAW_TCP_STREAMS))]
    threads = ThreadPoolExecutor(len(connections))

    def receive(streams: int, index: int) -> None:
        share = _share(target, index, streams)
        connections[index].sendall(bytes([index, streams]))
        connections[index].recv_into(share, len(share), socket.MSG_WAITALL)

    def fetch(streams: int) -> None:
        list(threads.map(partial(receive, streams), range(streams)))

    return Ready({f"{streams} stream(s)": partial(fetch, streams) for streams in RAW_TCP_STREAMS})


def _share(buffer: Buffer, index: int, shares: int) -> memoryview:
    size = len(buffer.memory) // shares
    return buffer.memory[index * size : (index + 1) * size]


def mooncake_holder(setup: Setup) -> Ready:
    """Starts Mooncake Store's master, and a client whose segment holds the prefix."""
    assert setup.peers is not None
    port = free_port()
    options = [f"--rpc_address={setup.host}", f"--rpc_port={port}", "--default_kv_lease_ttl=60000"]
    options += ["--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"]
    subprocess.Popen([Path(setup.peers, "mooncake/mooncake_master"), *options], stdin=subprocess.DEVNULL)
    _wait_for_port(setup.host, port)
    master = f"{setup.host}:{port}"
    prefix = setup.prefix
    store = _mooncake_client(setup.host, master, segment_bytes=prefix.size * 5 // 4 + prefix.chunk_bytes)
    staging = mmap.mmap(-1, prefix.chunk_bytes)
    address = ctypes.addressof(ctypes.c_char.from_buffer(staging))
    _require_zero(store.register_buffer(address, prefix.chunk_bytes))
    for key, chunk in zip(prefix.keys, prefix.source().chunks, strict=True):
        staging[:] = chunk
        _require_zero(store.put_from(key.hex(), address, prefix.chunk_bytes))
    return Ready({}, master, keep_alive=(store, staging))


def mooncake_reader(setup: Setup) -> Ready:
    prefix = setup.prefix
    target = prefix.target()
    store = _mooncake_client(setup.host, setup.holder, segment_bytes=0)
    _require_zero(store.register_buffer(target.address, prefix.size))
    keys = [key.hex() for key in prefix.keys]
    addresses = list(range(target.address, target.address + prefix.size, prefix.chunk_bytes))
    sizes = [prefix.chunk_bytes] * prefix.count
    return Ready({"4 MiB slices": lambda: store.batch_get_into(keys, addresses, sizes)}, keep_alive=target)


def _mooncake_client(host: str, master: str, segment_bytes: int) -> Any:
    store = importlib.import_module("mooncake.store").MooncakeDistributedStore()
    name = f"{host}:{free_port()}"
    _require_zero(store.setup(name, "P2PHANDSHAKE", segment_bytes, _MOONCAKE_LOCAL_BUFFER_BYTES, "tcp", "", master))
    return store


def _require_zero(code: int) -> None:
    if code:
        raise RuntimeError(f"Mooncake returned {code}")


def _wait_for_port(host: str, port: int) -> None:
    deadline = time.monotonic() + _MOONCAKE_START_S
    while True:
        try:
            socket.create_connection((host, port)).close()
            return
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def lmcache_holder(setup: Setup) -> Ready:
    source = setup.prefix.source()
    channel = _lmcache_channel(setup, source)
    return Ready({}, channel.advertise_url, keep_alive=(source, channel))


def lmcache_reader(setup: Setup) -> Ready:
    """Drives LMCache's NIXL channel alone, with a page for each chunk, and no lookups or locks."""
    prefix = setup.prefix
    target = prefix.target()
    channel = _lmcache_channel(setup, target)
    client = channel.get_transfer_channel_client(setup.holder)
    regions = [(start, prefix.chunk_bytes) for start in range(0, prefix.size, prefix.chunk_bytes)]
    addresses = channel.get_transfer_channel_address(regions)

    def fetch() -> None:
        task = client.submit_read(addresses, addresses)
        while not client.query_read_status(task).finished:
            time.sleep(_LMCACHE_POLL_S)

    return Ready({f"NIXL with {os.environ['UCX_TCP_TX_SEG_SIZE']} segments": fetch}, keep_alive=target)


def _lmcache_channel(setup: Setup, buffer: Buffer) -> Any:
    api = importlib.import_module("lmcache.v1.distributed.internal_api")
    nixl = importlib.import_module("lmcache.v1.distributed.transfer_channel.impl.nixl_impl")
    memory = api.L1MemoryDesc(buffer.address, setup.prefix.size, setup.prefix.chunk_bytes)
    url = f"{setup.host}:{free_port()}"
    return nixl.NixlTransferChannelContext(memory, url, url)
