"""Who gets in, how much they may send, and what is written down."""

import json
import select
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import httpx
import psutil
import pytest

from tests.e2e.harness import Client, tokens
from tests.e2e.one_node.conftest import KEYS, LIMITS
from tests.support import wait_for

pytestmark = pytest.mark.e2e
BODY = {"model": "tiny", "prompt": "Hello", "max_tokens": 1}
WAYS_TO_RUN_CODE = (
    "/ray.serve.ASGIService/HandleRequest",
    "/ray.rpc.CoreWorkerService/PushTask",
    "/ray.rpc.InternalKVGcsService/InternalKVKeys",
    "/ray.rpc.NodeManagerService/GetNodeStats",
)


def listening(grid, kind):
    found = {}
    for process in grid.descendants():
        with suppress(psutil.NoSuchProcess):
            own = process.net_connections(kind)
            found |= {s.laddr: process.name() for s in own if s.laddr and (kind == "unix" or s.status == "LISTEN")}
    return found


def grpc_status(port, method):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary(method)(b"", timeout=4)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def http_status(port, path, body):
    try:
        return httpx.post(
            f"http://127.0.0.1:{port}{path}", json=body, timeout=4, trust_env=False, verify=False
        ).status_code
    except httpx.TransportError:
        return None


def test_no_listening_port_reaches_a_model_without_the_key(grid):
    sockets, guarded = listening(grid, "tcp"), set()
    assert {address.ip for address in sockets} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

    def knock(address, process):
        statuses = {http_status(address.port, *call) for call in [("/v1/completions", BODY), ("/api/jobs/", {})]}
        assert statuses <= {None, 401, 403, 404, 405}, process
        for method in WAYS_TO_RUN_CODE if statuses == {None} else ():
            status = grpc_status(address.port, method)
            assert status in ("UNAUTHENTICATED", "UNIMPLEMENTED", "UNAVAILABLE", "DEADLINE_EXCEEDED"), (process, method)
            guarded.add(method if status == "UNAUTHENTICATED" else None)
            if status in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                break

    with ThreadPoolExecutor(len(sockets)) as pool:
        list(pool.map(knock, sockets, sockets.values()))
    print(f"{len(sockets)} listening ports")
    assert guarded >= set(WAYS_TO_RUN_CODE)  # each was found on some port, and refused there
    assert http_status(grid.http.base_url.port, "/v1/completions", BODY) == 401
    assert Client(grid.url, "user").post("/v1/completions", BODY)["choices"]


def test_sockets_files_and_shared_memory_are_the_owners_alone(grid, cache_dir):
    paths = [
        path for path in listening(grid, "unix") if not path.startswith("@kvgrid-")
    ]  # those check their peer's user
    assert paths and all(path.startswith(str(grid.run_directory)) for path in paths)
    descriptors = Path(f"/proc/{grid.status()['shards'][0]['pid']}/fd").iterdir()
    arenas = [fd for fd in descriptors if str(fd.readlink()).startswith("/dev/shm/#")]
    assert arenas
    for path in (grid.run_directory, *cache_dir.iterdir(), *arenas):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_no_key_and_no_prompt_is_logged(grid):
    secret, client = "my-private-words", Client(grid.url, KEYS["acme"])
    chat = {"messages": [{"role": "user", "content": secret}], "max_tokens": 1}
    bodies = [
        chat,
        chat | {"temperature": -1},
        chat | {"max_tokens": 10**6},
        {"messages": secret},
        chat | {"n": secret},
    ]
    for path in ("/v1/chat/completions", "/v1/messages"):
        assert [client.http.post(path, json={"model": "tiny"} | body).is_success for body in bodies[:3]] == [1, 0, 0]
        for body in bodies[3:]:
            client.http.post(path, json=body)
    assert Client(grid.url, "a-wrong-key-77").http.post("/v1/chat/completions", json=chat).status_code == 401
    grid.flush()
    logs = [*grid.run_directory.glob("*.log"), *(grid.run_directory / "ray/session_latest/logs").rglob("*")]
    texts = {path.name: path.read_text(errors="replace") for path in logs if path.is_file()} | {"up": grid.output}
    assert "EngineCore" in "".join(texts.values())
    words = (secret, "a-wrong-key-77", *KEYS.values())
    assert not [line for text in texts.values() for line in text.splitlines() if any(word in line for word in words)]


@pytest.mark.parametrize(
    ("content", "status", "limit"),
    [
        (b" " * (2 << 20), 413, "limits.body"),
        ([b" " * (1 << 19)] * 3, 413, "limits.body"),
        (b'{"prompt": "a", "x": %s}' % (b"[" * 200 + b"]" * 200), 400, "limits.json_depth"),
        (b'{"prompt": "a", "x": %s, "x": 1}' % (b"[" * 200 + b"]" * 200), 400, "limits.json_depth"),
        (b"[" * 500_000, 400, "limits.json_depth"),
    ],
    ids=["large", "large and chunked", "deep", "deep and hidden", "bottomless"],
)
def test_a_body_beyond_a_limit_is_refused_in_openais_shape(grid, content, status, limit):
    response = grid.http.post("/v1/completions", content=content if isinstance(content, bytes) else iter(content))
    error = response.json()["error"]
    assert (response.status_code, error["code"], limit in error["message"]) == (status, status, True)


def start_request(grid, key, body, sent):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", grid.http.base_url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-api-key: {key}\r\ncontent-type: application/json\r\n"
    connection.sendall(f"{head}connection: close\r\ncontent-length: {len(body)}\r\n\r\n{body[:sent]}".encode())
    return connection


def test_stalled_uploads_give_way_to_their_own_tenants_requests(grid):
    with ExitStack() as stalled:
        uploads = [
            stalled.enter_context(start_request(grid, KEYS["rival"], json.dumps(BODY), sent=5))
            for _ in range(LIMITS["queued_requests"] + 1)
        ]
        dropped = select.select(uploads, [], [], 60)[0][0]
        assert dropped.recv(4096).startswith(b"HTTP/1.1 429")
        assert Client(grid.url, KEYS["rival"]).post("/v1/completions", BODY)["choices"]


def test_a_full_queue_gives_its_tenant_a_429_and_nobody_else(grid):
    def send(name):
        return Client(grid.url, KEYS[name]).http.post("/v1/completions", json=BODY)

    replicas = [psutil.Process(replica["pid"]) for replica in grid.status()["replicas"]]
    with ExitStack() as waiting, ExitStack() as frozen:
        for replica in replicas:
            replica.suspend()
            frozen.callback(replica.resume)
        requests = [
            waiting.enter_context(start_request(grid, KEYS["rival"], json.dumps(BODY), sent=None))
            for _ in range(LIMITS["queued_requests"] + 1)
        ]
        assert select.select(requests, [], [], 20)[0]  # one is refused, so the others have filled the queue
        refused = send("rival")
        assert (refused.status_code, refused.headers["retry-after"], refused.json()["error"]["code"]) == (429, "1", 429)
        other = Client(grid.url, KEYS["acme"]).http.post("/v1/completions", content=b"[" * 200)
        assert other.status_code == 400  # it was let in
    wait_for(lambda: send("rival").status_code == 200)


def test_a_client_that_stops_reading_costs_no_more_than_the_limit(grid):
    fields = {"prompt": tokens(5), "max_tokens": 4000, "ignore_eos": True, "n": 8, "logprobs": 20, "stream": True}
    before = sum(replica["requests_served"] for replica in grid.status()["replicas"])
    with start_request(grid, "user", json.dumps(fields), sent=None) as connection:
        wait_for(lambda: sum(replica["requests_served"] for replica in grid.status()["replicas"]) > before)
        grid.assert_idle()
        received = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    assert 128 << 10 < len(received) < 260 << 10
    assert b"limits.stream" in received[-300:]
