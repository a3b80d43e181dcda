import asyncio
import time

import pytest

from kvgrid_cache.disk import simulated_speed
from kvgrid_cache.disk.simulated_speed import SimulatedSpeed
from kvgrid_cache.policy.timeline import Timeline, sleep_until


def test_jobs_queue_and_idle_time_is_not_saved_up():
    now = [10.0]
    timeline = Timeline(lambda: now[0])
    assert [timeline.reserve(2), timeline.reserve(3)] == [12, 15]
    now[0] = 100
    assert timeline.reserve(1) == 101
    assert timeline.reserve(1, not_before=200) == 201


def test_sleeping_never_ends_early_and_accepts_a_past_moment():
    sleep_until(0)
    moment = time.monotonic() + 0.01
    sleep_until(moment)
    assert time.monotonic() >= moment


@pytest.fixture
def reserved(monkeypatch):
    """The seconds that each read has taken of the simulated drive."""
    seconds = []

    class Recorded(Timeline):
        def reserve(self, job_s):
            seconds.append(job_s)
            return super().reserve(job_s)

    monkeypatch.setattr(simulated_speed, "Timeline", Recorded)
    return seconds


async def test_concurrent_reads_share_the_drives_speed(reserved):
    speed = SimulatedSpeed(1_000_000)
    began = time.monotonic()
    results = await asyncio.gather(*(speed.read(1000, lambda n=n: asyncio.sleep(0, n)) for n in range(40)))
    assert results == list(range(40))
    assert reserved == [0.001] * 40
    assert time.monotonic() - began >= 0.039  # a lower bound holds on a machine of any speed


async def test_reads_cancelled_outside_the_drives_queue_cost_it_nothing(reserved):
    speed = SimulatedSpeed(1)
    reads = [asyncio.create_task(speed.read(1000, lambda: asyncio.sleep(0))) for _ in range(100)]
    await asyncio.sleep(0)
    for read in reads:
        read.cancel()
    await asyncio.gather(*reads, return_exceptions=True)
    assert len(reserved) == 16
