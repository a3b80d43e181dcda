"""Which replica a gateway tries next, and what it sends there, over real sockets."""

import asyncio
from contextlib import aclosing
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from kvgrid.config.settings import Limits, ModelSettings
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.replica_set import ReplicaSet
from kvgrid.gateway.waiting_room import WaitingRoom
from kvgrid.messages import RANK_HEADER, Call, Head, TokenisedPrompt, settings_digest
from kvgrid.relay.server import RelayServer
from kvgrid.replica.api import Identity
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.mirror import Mirror
from kvgrid_router import roster
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.loads import LoadBook
from kvgrid_router.router import Router

CALL = Call("POST", "/v1/completions", [], b"{}", "acme")
TOKENISED = TokenisedPrompt([b"ids"], b"short", b"namespace", 1, 10, [b"key"], None)
MODEL = ModelSettings(model="m", engine_args={"data_parallel_size": 2})
OK = Head(200, [])


class Model:
    """A backend and its replicas, which are named "00", "01" and so on, and are tried in that order.

    A replica is "well", "dead" (it takes no connection), "failing" (before its first byte), "breaking" (after its first
    byte), "endless" (it stays silent after its first byte) or "prefilling" (it never has a first token).
    """

    def __init__(self):
        router = Router("least_loaded", Mirror(EmbeddedFeed()), LoadBook(), always_restore=False)
        self.metrics = Mock()
        self.backend = Backend(MODEL, ReplicaSet("d", Mock()), Mock(), router, None, self.metrics)
        self.servers = []
        self.requests = []
        """Each request that a replica got."""
        self.requested = asyncio.Event()

    @property
    def roster(self):
        return roster.get_roster("d")

    async def add(self, *states, **metadata):
        for state in states:
            name = f"{len(self.servers):02}"
            server = RelayServer(lambda call, answer, state=state: self._answer(state, call, answer))
            self.servers.append(server)
            endpoint = await server.start("127.0.0.1")
            if state == "dead":
                server._server.close()
            published = {name: {"endpoint": endpoint, "settings_digest": settings_digest(MODEL)} | metadata}
            candidates = [*self.roster.candidates, Candidate(name, "node")]
            roster.set_roster("d", roster.Roster(candidates, self.roster.metadata | published))

    async def fetch(self, call=CALL):
        return await self.backend.fetch(call, Prompt(10))

    def relay(self, **options):
        return aclosing(self.backend.relay(CALL, Prompt(10), **options))

    @property
    def reached(self):
        return [request.state for request in self.requests]

    @property
    def load(self):
        return sum(load.active for load in self.backend.router.loads.own().values())

    async def _answer(self, state, call, answer):
        self.requests.append(SimpleNamespace(state=state, call=call, answer=answer))
        self.requested.set()
        if state in ("well", "breaking", "endless"):
            answer.first_token()
            answer.first_token()  # of a second sample
            answer.start(OK)
            await answer.write(b"answer")
        if state in ("endless", "prefilling"):
            await answer.ended.wait()
        answer.end(complete=state == "well")


@pytest.fixture
async def model(monkeypatch):
    model = Model()
    monkeypatch.setitem(roster._rosters, "d", roster.Roster([], {}))
    yield model
    await model.backend._relay.close()
    for server in model.servers:
        server._server.close()
        await server._background.close()


async def test_a_request_passes_any_number_of_dead_replicas(model):
    await model.add(*["dead"] * 16, "well")
    for _ in range(8):
        assert await model.fetch() == (OK, b"answer")


async def test_a_request_that_breaks_replicas_reaches_only_four(model):
    await model.add(*["failing"] * 8)
    with pytest.raises(Refusal, match="No replica of m could answer"):
        await model.fetch()
    assert len(model.reached) == 4


def ranks_reached(model):
    return [[value for name, value in request.call.headers if name == RANK_HEADER] for request in model.requests]


async def test_each_rank_is_a_candidate_on_its_own_node_and_is_named_to_its_replica(model):
    await model.add("well", rank_nodes=["a", "b"])
    assert model.backend.replicas.ranks == [Candidate("00.0", "a"), Candidate("00.1", "b")]
    assert [model.backend.replicas.has(name) for name in ("00", "00.1", "00.2")] == [True, True, False]
    model.backend.router.policy = "round_robin"
    for _ in range(3):
        await model.fetch()
    assert ranks_reached(model) == [[b"0"], [b"1"], [b"0"]]


async def test_a_client_may_ask_for_a_rank_that_exists(model):
    await model.add("well", rank_nodes=["a", "a"])
    for _ in range(2):
        await model.fetch(CALL._replace(headers=[(RANK_HEADER, b"1")]))
    async with model.relay(only="00.1") as parts:
        await anext(parts)
    assert ranks_reached(model) == [[b"1"]] * 3
    for value in (b"2", b"-1", b"one", b""):
        with pytest.raises(Refusal, match="x-data-parallel-rank must be a number from 0 to 1"):
            await model.fetch(CALL._replace(headers=[(RANK_HEADER, value)]))


async def test_a_replicas_ranks_fail_together(model):
    await model.add("failing", "well", rank_nodes=["a", "a"])
    assert await model.fetch() == (OK, b"answer")
    assert model.reached == ["failing", "well"]


async def test_a_request_for_one_replica_goes_to_no_other(model):
    await model.add("dead", "well")
    with pytest.raises(Refusal):
        await anext(model.backend.relay(CALL, Prompt(10), only="00"))
    assert not model.reached


async def test_a_failure_before_the_first_byte_is_hidden_from_the_client(model):
    await model.add("failing", "failing", "well")
    assert await model.fetch() == (OK, b"answer")
    assert (model.reached, model.load) == (["failing", "failing", "well"], 0)


async def test_a_failure_after_the_first_byte_ends_the_answer_with_an_error(model):
    await model.add("breaking", "well")
    async with model.relay() as parts:
        assert [await anext(parts), await anext(parts)] == [OK, b"answer"]
        with pytest.raises(ConnectionError):
            await anext(parts)
    assert (model.reached, model.load) == (["breaking"], 0)


async def test_the_permit_is_released_at_the_first_token_and_the_load_when_the_client_goes(model):
    await model.add("endless")
    room = WaitingRoom(Limits())
    permit = room.enter("acme", since=0, body_bytes=0)
    async with model.relay(permit=permit) as parts:
        await anext(parts)
        assert (len(room), model.load) == (0, 1)
    assert model.load == 0
    await asyncio.wait_for(model.requests[0].answer.ended.wait(), 10)
    model.metrics.first_token.assert_called_once()


async def test_the_permit_of_a_refused_request_is_released(model):
    await model.add(*["failing"] * 4)
    room = WaitingRoom(Limits())
    permit = room.enter("acme", since=0, body_bytes=0)
    with pytest.raises(Refusal):
        await anext(model.backend.relay(CALL, Prompt(10), permit=permit))
    assert (len(room), model.load) == (0, 0)


async def test_the_permit_outlasts_a_retry_and_is_released_when_the_request_is_cancelled(model):
    await model.add("dead", "prefilling")
    room = WaitingRoom(Limits())
    permit = room.enter("acme", since=0, body_bytes=0)
    waiting = asyncio.ensure_future(anext(model.backend.relay(CALL, Prompt(10), permit=permit)))
    await model.requested.wait()
    assert (len(room), model.load) == (1, 1)
    waiting.cancel()
    await asyncio.wait([waiting])
    assert (len(room), model.load) == (0, 0)


async def test_only_a_replica_with_the_gateways_settings_gets_token_ids_in_place_of_the_prompt(model):
    await model.add("failing", "failing", "well")
    model.roster.metadata["01"]["settings_digest"] = settings_digest(ModelSettings(model="another"))
    await model.fetch(CALL._replace(tokenised=TOKENISED))
    shortened = CALL._replace(body=b"short", tokenised=TOKENISED._replace(short_body=None))
    assert [request.call for request in model.requests] == [shortened, CALL, shortened]


async def test_a_replica_of_a_release_without_the_relay_is_passed_over(model):
    await model.add("failing", "well")
    model.roster.metadata["00"] = {}
    assert await model.fetch() == (OK, b"answer")
    assert model.reached == ["well"]


@pytest.mark.parametrize(("policy", "shown_body"), [("least_loaded", b""), ("prefix_affinity", CALL.body)])
async def test_serve_chooses_if_the_router_does_not_and_only_rays_router_is_shown_the_body(model, policy, shown_body):
    await model.add("well")
    model.roster.candidates.clear()
    model.backend.router.policy = policy
    choose = AsyncMock(return_value=Identity("00", model.roster.metadata["00"]))
    model.backend.replicas.let_serve_choose = choose
    assert await model.fetch(CALL._replace(tokenised=TOKENISED)) == (OK, b"answer")
    assert choose.call_args.args[0] == CALL._replace(body=shown_body)
    assert model.requests[0].call.tokenised.keys == TOKENISED.keys
