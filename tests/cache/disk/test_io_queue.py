import asyncio
import threading

from kvgrid_cache.disk.io_queue import IoQueue
from tests.support import eventually


async def test_a_read_overtakes_the_writes_queued_before_it():
    queue, order, gate = IoQueue(threads=1), [], threading.Event()
    jobs = [queue.read(gate.wait), queue.write(lambda: order.append("write")), queue.read(lambda: order.append("read"))]
    running = asyncio.gather(*jobs)
    await asyncio.sleep(0)
    gate.set()
    await running
    queue.close()
    assert order == ["read", "write"]


async def test_writes_get_a_share_of_a_drive_that_reads_saturate():
    queue, order, gate = IoQueue(threads=1), [], threading.Event()
    jobs = [queue.read(gate.wait), *(queue.write(lambda: order.append("w")) for _ in range(2))]
    running = asyncio.gather(*jobs, *(queue.read(lambda: order.append("r")) for _ in range(40)))
    await asyncio.sleep(0)
    gate.set()
    await running
    queue.close()
    assert [len(reads) for reads in "".join(order).split("w")] in ([14, 15, 11], [15, 15, 10])


async def test_stalled_writes_leave_threads_for_reads():
    queue, gate = IoQueue(threads=4), threading.Event()
    writes = asyncio.gather(*(queue.write(gate.wait) for _ in range(8)))
    await asyncio.sleep(0.05)
    assert await queue.read(lambda: "read") == "read"
    gate.set()
    await writes
    queue.close()


async def test_cancelling_withdraws_a_waiting_job_and_outlasts_a_running_one():
    queue, begun, gate, ran = IoQueue(threads=1), threading.Event(), threading.Event(), []
    running = asyncio.create_task(queue.read(lambda: begun.set() or gate.wait()))
    waiting = asyncio.create_task(queue.read(lambda: ran.append(True)))
    await eventually(begun.is_set)
    for task in (running, waiting):
        task.cancel()
    await eventually(waiting.done)
    assert not running.done()
    gate.set()
    await eventually(running.cancelled)
    assert await queue.read(lambda: ran) == []
    queue.close()
