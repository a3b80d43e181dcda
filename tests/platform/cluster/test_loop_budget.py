import asyncio
from itertools import pairwise

from kvgrid.cluster.loop_budget import LoopBudget


async def test_a_burst_leaves_the_loop_free_between_its_requests_and_its_tail_is_shed():
    now = 0.0
    budget = LoopBudget(lambda: now)
    begun = []

    async def request(number):
        nonlocal now
        if await budget.wait(timeout_s=1):
            begun.append(number)
            now += 1 / 32

    burst = asyncio.gather(*map(request, range(400)))
    seen_at = [now]
    while not burst.done():
        await asyncio.sleep(0)  # one step of a health check
        seen_at.append(now)
    assert max(later - earlier for earlier, later in pairwise(seen_at)) == 2 / 32
    assert begun == list(range(36))
    assert await budget.wait(timeout_s=0)


async def test_cheap_requests_all_begin_in_the_round_in_which_they_arrive():
    budget = LoopBudget(lambda: 0.0)
    requests = [asyncio.create_task(budget.wait()) for _ in range(100)]
    await asyncio.sleep(0)
    assert all(request.result() for request in requests)
