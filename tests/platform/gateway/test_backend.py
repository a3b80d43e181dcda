"""Which replica a gateway tries next, over real sockets."""

from unittest.mock import Mock

import pytest

from kvgrid.config.settings import ModelSettings
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.errors import Refusal
from kvgrid.messages import Call, Head, settings_digest
from kvgrid.relay.server import RelayServer
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.mirror import Mirror
from kvgrid_router import roster
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.loads import LoadBook
from kvgrid_router.router import Router

CALL = Call("POST", "/v1/completions", [], b"{}", "acme")
MODEL = ModelSettings(model="m")


@pytest.fixture
async def fleet(monkeypatch):
    """Makes a backend whose replicas are "dead", "failing" or "well". `reached` lists those that got a request."""
    servers = []
    backend = Backend(
        "d", MODEL, Mock(), Mock(), Router("least_loaded", Mirror(EmbeddedFeed()), LoadBook(), False), None, Mock()
    )
    backend.reached = []

    async def start(state):
        async def handle(call, answer):
            backend.reached.append(state)
            if state == "well":
                answer.start(Head(200, []))
                await answer.write(b"answer")
            answer.end(complete=state == "well")

        servers.append(RelayServer(handle))
        endpoint = await servers[-1].start("127.0.0.1")
        if state == "dead":
            servers[-1]._server.close()
        return {"endpoint": endpoint, "settings_digest": settings_digest(MODEL)}

    async def make(*states):
        metadata = {f"{number:02}": await start(state) for number, state in enumerate(states)}
        candidates = [Candidate(name, "node") for name in metadata]
        monkeypatch.setitem(roster._rosters, "d", roster.Roster(candidates, metadata))
        return backend

    yield make
    await backend._relay.close()
    for server in servers:
        server._server.close()
        await server._background.close()


async def test_a_request_passes_any_number_of_dead_replicas(fleet):
    backend = await fleet(*["dead"] * 16, "well")
    for _ in range(8):
        assert await backend.fetch(CALL, Prompt(10)) == (Head(200, []), b"answer")


async def test_a_request_that_breaks_replicas_reaches_only_four(fleet):
    backend = await fleet(*["failing"] * 8)
    with pytest.raises(Refusal, match="No replica of m could answer"):
        await backend.fetch(CALL, Prompt(10))
    assert len(backend.reached) == 4


async def test_a_request_for_one_replica_goes_to_no_other(fleet):
    backend = await fleet("dead", "well")
    with pytest.raises(Refusal):
        await anext(backend.relay(CALL, Prompt(10), only="00"))
    assert not backend.reached
