import asyncio

from kvgrid.engine.fair.turns import Turns
from kvgrid_cache.policy.shares import ACTIVE_S


class Loop:
    """Requests that each keep the event loop busy for five rounds, on a clock that only their work moves."""

    def __init__(self):
        self.now = 0.0
        self.turns = Turns(lambda: self.now)
        self.ended = []

    async def request(self, tenant):
        arrived_at = self.now
        await self.turns.wait(tenant)
        for _ in range(5):
            self.now += 0.0005
            await asyncio.sleep(0)
        self.ended.append(tenant)
        return self.now - arrived_at

    def burst(self, tenant, count=50):
        return [asyncio.create_task(self.request(tenant)) for _ in range(count)]


async def test_a_request_shares_the_loop_with_one_of_another_tenants_burst():
    loop = Loop()
    alone_s = await loop.request("light")
    burst = loop.burst("flood")
    await asyncio.sleep(0)
    assert await loop.request("light") <= 2.01 * alone_s
    burst[20].cancel()
    await asyncio.wait(burst)
    assert loop.ended.count("flood") == 49


async def test_a_tenant_that_is_alone_begins_all_its_requests_at_once():
    loop = Loop()
    await loop.request("light")
    loop.now += ACTIVE_S
    began_at = loop.now
    burst = loop.burst("flood")
    await asyncio.sleep(0)
    assert round((loop.now - began_at) / 0.0005) == 50
    await asyncio.wait(burst)


async def test_a_loop_that_is_never_idle_still_gives_a_hundred_turns_a_second():
    loop = Loop()
    await loop.request("light")
    burst = [asyncio.create_task(loop.turns.wait("flood")) for _ in range(100)]
    for _ in range(22):
        loop.now += 0.0501
        await asyncio.sleep(0)
    assert all(request.done() for request in burst)


async def test_a_tenants_long_prompts_leave_threads_for_the_others():
    turns = Turns()
    await turns.wait("light")
    await turns.wait("flood")
    rendering = []
    done = asyncio.Event()

    async def render(tenant):
        async with turns.rendering(tenant, 1 << 20):
            rendering.append(tenant)
            await done.wait()

    requests = [asyncio.create_task(render(tenant)) for tenant in ["flood"] * 9 + ["light"]]
    for _ in range(200):
        await asyncio.sleep(0)
    assert sorted(rendering) == ["flood", "flood", "light"]
    done.set()
    await asyncio.wait(requests)
