"""`max_ongoing_requests`, with requests that come over the real relay from two gateways."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from kvgrid.messages import Call, Head, Share, with_share
from kvgrid.relay.client import RelayClient
from kvgrid.relay.server import RelayServer
from kvgrid.replica.request_slots import RequestSlots


class Replica:
    """Holds each request until the test finishes it. A request's body is its name."""

    def __init__(self):
        self.slots = RequestSlots(limit=1)
        self.server = RelayServer(self.slots.guard(self._answer))
        self.gateways = [RelayClient(), RelayClient()]
        self.started = []
        self._ends = {}

    async def _answer(self, call, answer):
        name = call.body.decode()
        self.started.append(name)
        self._ends[name] = asyncio.Event()
        await self._ends[name].wait()
        if name == "failing":
            return
        answer.start(Head(200, []))
        answer.end(complete=True)

    async def send(self, name, tenant="a", priority=0):
        call = with_share(Call("POST", "/v1/completions", [], name.encode(), "shared"), Share(tenant, priority))
        before = self.server.running
        reply = await self.gateways[before % 2].open(self.endpoint, call, lambda: None)
        await self.until_holding(before + 1)
        return reply

    async def finish(self, name):
        before = self.server.running
        self._ends[name].set()
        await self.until_holding(before - 1)

    async def until_holding(self, requests):
        async with asyncio.timeout(10):
            while self.server.running != requests:
                await asyncio.sleep(0.001)
        for _ in range(5):  # a request that has a slot starts within a few turns of the loop
            await asyncio.sleep(0)


@pytest.fixture
async def replica():
    replica = Replica()
    replica.endpoint = await replica.server.start("127.0.0.1")
    async with AsyncExitStack() as stack:
        stack.push_async_callback(replica.server._background.close)
        stack.callback(replica.server._server.close)
        for gateway in replica.gateways:
            stack.push_async_callback(gateway.close)
        yield replica


async def test_requests_beyond_the_limit_wait_and_are_then_answered(replica):
    replica.slots.configure(2)
    replies = [await replica.send(name) for name in ("failing", "b", "c", "d")]
    assert replica.started == ["failing", "b"]
    await replica.finish("failing")
    assert replica.started == ["failing", "b", "c"]
    await replica.finish("c")
    assert (await replies[2].head()).status == 200


async def test_the_limit_changes_while_requests_run(replica):
    replies = [await replica.send(name) for name in "abc"]
    replica.slots.configure(None)
    await replica.until_holding(3)
    assert replica.started == ["a", "b", "c"]
    replica.slots.configure(2)
    replies.append(await replica.send("d"))
    await replica.finish("a")
    assert "d" not in replica.started
    await replica.finish("b")
    assert "d" in replica.started


async def test_a_request_whose_client_goes_while_it_waits_never_runs_and_keeps_no_slot(replica):
    _, gone, _ = replies = [await replica.send(name) for name in ("first", "gone", "last")]
    gone.close()
    await replica.until_holding(len(replies) - 1)
    await replica.finish("first")
    assert replica.started == ["first", "last"]


async def test_a_higher_priority_goes_first_and_equal_tenants_take_turns(replica):
    replies = [await replica.send(f"flood{number}", "flood") for number in range(4)]
    replies += [await replica.send("quiet", "quiet"), await replica.send("urgent", "urgent", priority=1)]
    for _ in replies:
        await replica.finish(replica.started[-1])
    assert replica.started == ["flood0", "urgent", "flood1", "quiet", "flood2", "flood3"]
