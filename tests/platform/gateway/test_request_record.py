"""What is logged and counted for a request, however it ends, with real sockets to stand-ins for replicas."""

import asyncio
import json
import logging
from http import HTTPStatus
from unittest.mock import Mock

import msgspec
import pytest
from fastapi import FastAPI, Request
from starlette.responses import Response

from kvgrid.config.settings import ModelSettings, Settings
from kvgrid.gateway.access import Access
from kvgrid.gateway.admin.routes import CacheRoutes
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.relay_response import RelayResponse
from kvgrid.gateway.replica_set import ReplicaSet
from kvgrid.gateway.request_record import RecordRequests, RequestRecord
from kvgrid.gateway.tenant_limits import TenantLimits
from kvgrid.gateway.usage.book import UsageBook
from kvgrid.gateway.usage.ledger_store import LedgerStore
from kvgrid.messages import Call, Head, settings_digest
from kvgrid.relay import channel, client
from kvgrid.relay.channel import Usage
from kvgrid.relay.server import Answer, RelayServer
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.mirror import Mirror
from kvgrid_router import roster
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.loads import LoadBook
from kvgrid_router.router import Router
from tests.usage_support import FakeHead, finished_request

MODEL = ModelSettings(model="m")
CALL = Call("POST", "/v1/completions", [], b"{}", "acme")
TENANTS = {"acme": {"api_keys": "acme-key"}, "beta": {"api_keys": "beta-key", "shares_with": "acme"}}
TENANTS["acme"]["requests_per_minute"] = 1


def used(output_tokens):
    return Usage(cached={"dram": 256}, missed={"evicted": 44}, output_tokens=output_tokens)


class Gateway(logging.Handler):
    """A gateway's HTTP application, and a queue of the lines that it logs. Its replicas are tried in order."""

    def __init__(self, tenants=TENANTS):
        super().__init__()
        self.lines = asyncio.Queue()
        self.servers = []
        self.settled = []
        self.received = []
        self.answering = asyncio.Event()
        self.leave = asyncio.Event()
        router = Router("least_loaded", Mirror(EmbeddedFeed()), LoadBook(), always_restore=False)
        self.backend = Backend(MODEL, ReplicaSet("d", Mock()), Mock(), router, None, Mock())
        self.book = UsageBook(LedgerStore(FakeHead(), "app"), "gateway", Mock())
        settings = Settings(models=[MODEL], admin_key="admin-key", tenants=tenants)

        self.limits = TenantLimits(settings)

        async def refuse(request, refusal):
            return refusal.response()

        self.app = FastAPI(openapi_url=None, exception_handlers={Refusal: refuse})
        self.app.add_middleware(RecordRequests, on_started=self.book.follow)
        self.app.add_api_route("/v1/{secret}", self.generate)
        self.app.add_api_route("/health", lambda: Response())
        routes = CacheRoutes(Mock(), Access(settings, {}, loopback=True), settings, Mock(), self.book, Mock())
        self.app.add_api_route("/cache/usage", routes.usage)

    def emit(self, record):
        if record.getMessage().startswith("{"):
            self.lines.put_nowait(json.loads(record.getMessage()))

    async def generate(self, request: Request):
        record = RequestRecord.of(request)
        record.tenant = "acme"
        record.on_finished(lambda record: self.settled.append(record.used_tokens))
        if request.path_params["secret"] == "flood":
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, "a message with the client's text")
        if request.path_params["secret"] == "limited":
            self.limits.admit("acme", None)
        return RelayResponse(self.backend.relay(CALL, Prompt(10), record=record), 1 << 20, Mock(), [(b"x-a", b"b")])

    async def add(self, *handlers):
        for handler in handlers:
            name = f"{len(self.servers):02}"
            self.servers.append(RelayServer(lambda call, answer, handler=handler: handler(answer)))
            metadata = {
                "endpoint": await self.servers[-1].start("127.0.0.1"),
                "settings_digest": settings_digest(MODEL),
            }
            old = roster.get_roster("d")
            roster.set_roster(
                "d", roster.Roster([*old.candidates, Candidate(name, "n")], old.metadata | {name: metadata})
            )

    async def get(self, path="/v1/hidden", **headers):
        async def receive():
            await self.leave.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            self.received.append(message)
            self.answering.set()

        raw = [(name.replace("_", "-").encode(), value.encode("latin-1")) for name, value in headers.items()]
        await self.app(
            {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": raw}, receive, send
        )

    async def line(self, *members):
        line = await asyncio.wait_for(self.lines.get(), 10)
        return tuple(line[name] for name in members) if members else line

    async def counted(self):
        tally = (await self.book.total()).tenants.get("acme", {}).get("m")
        return (tally.requests, tally.prompt_tokens, tally.output_tokens) if tally else None


@pytest.fixture
async def gateway(monkeypatch, caplog):
    monkeypatch.setitem(roster._rosters, "d", roster.Roster([], {}))
    caplog.set_level(logging.INFO, "ray.serve")
    gateway = Gateway()
    logging.getLogger("ray.serve").addHandler(gateway)
    yield gateway
    logging.getLogger("ray.serve").removeHandler(gateway)
    await gateway.backend._relay.close()
    for server in gateway.servers:
        server._server.close()
        await server._background.close()


async def begin(answer, status=200):
    answer.read_usage = lambda: used(1)
    answer.first_token()
    answer.start(Head(status, []))
    await answer.write(b"data")


async def well(answer):
    await begin(answer)
    answer.read_usage = lambda: used(7)
    answer.end(complete=True)


async def failing(answer):
    answer.read_usage = lambda: used(100)


async def test_an_answer_is_logged_and_counted_once_though_it_was_retried(gateway):
    await gateway.add(failing, well)
    await gateway.get(x_request_id="req-1")
    line = await gateway.line()
    assert 0 <= line.pop("sent_s") <= line.pop("ttft_s") <= line.pop("total_s") < line.pop("at")
    assert line == {
        "event": "request",
        "request_id": "req-1",
        "method": "GET",
        "route": "/v1/{secret}",
        "tenant": "acme",
        "model": "m",
        "replica": "01",
        "tries": 2,
        "status": 200,
        "outcome": "completed",
        "counted": True,
        "prompt_tokens": 300,
        "cached_tokens": 256,
        "output_tokens": 7,
        "cached": {"dram": 256},
        "missed": {"evicted": 44},
    }
    assert (await gateway.counted(), gateway.settled, gateway.lines.empty()) == ((1, 300, 7), [307], True)
    assert gateway.received[0]["headers"] == [(b"x-a", b"b")]


@pytest.mark.parametrize(("streams", "status"), [(True, 200), (False, 499)])
async def test_a_cancelled_request_counts_what_the_engine_made_until_it_stopped(gateway, streams, status):
    async def endless(answer):
        if streams:
            await begin(answer)
            await gateway.answering.wait()
        gateway.leave.set()
        await answer.ended.wait()
        answer.read_usage = lambda: used(9)

    await gateway.add(endless)
    await gateway.get()
    assert await gateway.line("status", "outcome", "output_tokens") == (status, "cancelled", 9)
    assert (await gateway.counted(), gateway.settled) == ((1, 300, 9), [309])
    assert not any(link.result().replies for link in gateway.backend._relay._links.values())


async def test_a_cancelled_request_does_not_wait_for_ever_for_its_usage(gateway, monkeypatch):
    monkeypatch.setattr(client, "SETTLE_S", 0.01)
    monkeypatch.setattr(Answer, "close", lambda self: None)  # as in a replica of an older release

    async def endless(answer):
        gateway.leave.set()
        await answer.ended.wait()

    await gateway.add(endless)
    await gateway.get()
    assert await gateway.line("outcome", "counted") == ("cancelled", False)


async def test_a_stream_whose_replica_dies_counts_as_of_the_last_heartbeat(gateway, monkeypatch):
    monkeypatch.setattr(channel, "HEARTBEAT_S", 0.005)

    async def dying(answer):
        await begin(answer)
        await gateway.answering.wait()
        (link,) = gateway.backend._relay._links.values()
        while link.result().replies[0].usage is None:
            await asyncio.sleep(0.005)
        answer.read_usage = lambda: used(50)
        next(iter(gateway.servers[0]._channels)).abort()

    await gateway.add(dying)
    with pytest.raises(ConnectionError):
        await gateway.get()
    assert await gateway.line("status", "outcome") == (200, "failed")
    assert await gateway.counted() == (1, 300, 1)


async def test_errors_and_refusals_are_logged_without_text_and_cost_nothing(gateway):
    async def invalid(answer):
        await begin(answer, status=400)
        answer.end(complete=True)

    await gateway.add(*[failing] * 4)
    await gateway.get()
    assert await gateway.line("status", "outcome", "tries") == (503, "failed", 4)
    roster.set_roster("d", roster.Roster([], {}))
    await gateway.add(invalid)
    await gateway.get()
    assert await gateway.line("status", "outcome", "prompt_tokens") == (400, "refused", 0)
    await gateway.get("/health")
    await gateway.get("/v1/flood")
    line = await gateway.line()
    assert (line["status"], line["tenant"]) == (429, "acme") and "text" not in str(line) and "flood" not in str(line)
    await gateway.get("/a path with text")
    assert await gateway.line("status", "route") == (404, None)
    assert (await gateway.counted(), gateway.settled) == (None, [0, 0, 0])


async def test_a_refusal_by_a_tenants_own_limit_is_told_from_one_by_a_full_queue(gateway):
    await gateway.add(well)
    for path in ("/v1/limited", "/v1/limited", "/v1/flood"):
        await gateway.get(path)
    assert [await gateway.line("outcome") for _ in range(3)] == [("completed",), ("rate_limited",), ("refused",)]
    gateway.book._metrics.rate_limited.assert_called_once_with("acme")


@pytest.mark.parametrize(
    ("given", "logged"),
    [("a:b/c=1_2.3", "a:b/c=1_2.3"), ('"} \x1b\xff', "%22%7D%20%1B%FF"), ("x" * 9000, "x" * 128), ("", None)],
    ids=["plain", "escaped", "cut", "made"],
)
async def test_a_requests_id_is_bounded_and_escaped(gateway, given, logged):
    await gateway.get("/none", x_request_id=given)
    (request_id,) = await gateway.line("request_id")
    assert request_id == logged if logged else len(request_id) == 36


async def test_a_tenant_reads_its_own_usage_and_the_admin_everyones(gateway):
    for tenant in ("acme", "beta", "beta", "former"):
        finished_request(gateway.book, used(1), tenant)

    async def read(gateway=gateway, **headers):
        await gateway.get("/cache/usage", **headers)
        head, body = gateway.received[-2:]
        tenants = json.loads(body["body"]).get("tenants")
        return head["status"] if tenants is None else {name: usage["requests"] for name, usage in tenants.items()}

    assert await read(x_api_key="admin-key") == {"acme": 1, "beta": 2, "default": 0, "former": 1}
    assert await read(x_api_key="beta-key") == {"beta": 2}
    assert await read(x_api_key="acme-key") == {"acme": 1}
    assert await read(x_api_key="admin-key", x_kvgrid_tenant="beta") == {"beta": 2}
    assert await read(x_api_key="acme-key", x_kvgrid_tenant="beta") == 403
    assert await read(x_api_key="admin-key", x_kvgrid_tenant="nobody") == 404
    assert [await read(), await read(x_api_key="wrong"), await read(Gateway(tenants={}))] == [401] * 3


def test_an_older_release_reads_the_messages_that_now_carry_more():
    class OldOpen(channel.Message, tag=0):
        call: Call

    class OldEnd(channel.Message, tag=6):
        complete: bool

    def convert(message, kind):
        return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kind)

    assert convert(channel.Open(1, CALL, wants_progress=True), OldOpen) == OldOpen(1, CALL)
    assert convert(channel.End(1, True, used(1)), OldEnd) == OldEnd(1, True)
    assert convert(OldOpen(1, CALL), channel.Open).wants_progress is False
    assert convert(OldEnd(1, True), channel.End).usage is None
