import asyncio

from kvgrid_cache.pool.batching import Batcher, BatchItem, ByteBudget, take_from_all
from kvgrid_cache.tasks import Background
from tests.support import MIB


async def test_a_restore_that_fits_in_the_window_still_goes_in_several_batches():
    lengths = []

    async def send(batch):
        lengths.append(len(batch))
        return batch

    batcher = Batcher(send, [ByteBudget(100 << 30)], Background())
    await asyncio.gather(*(batcher.submit(BatchItem(32 * MIB)) for _ in range(16)))
    assert lengths == [8, 4, 2, 2]


async def test_a_cancelled_wait_for_one_budget_gives_back_the_others():
    free = ByteBudget(10)
    full = ByteBudget(10)
    await full.take(10)
    taking = asyncio.create_task(take_from_all([free, full], 5))
    await asyncio.sleep(0)
    assert free.used == 5
    taking.cancel()
    await asyncio.wait([taking])
    assert (free.used, full.used) == (0, 10)
