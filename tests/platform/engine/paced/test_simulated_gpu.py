from functools import partial
from types import SimpleNamespace

import pytest

from kvgrid.engine.paced import gpu as module
from kvgrid.paced.catalogue import named_pace
from kvgrid_cache.policy.timeline import Timeline

ONE_SECOND_OF_PCIE = 55e9 / 1024
"""In the tiny model's bytes."""


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(module, "Timeline", partial(Timeline, lambda: clock.now))
    monkeypatch.setattr(module, "sleep_until", lambda moment: setattr(clock, "now", max(clock.now, moment)))
    return clock


@pytest.fixture
def gpu(clock):
    return module.SimulatedGpu(named_pace("h200:llama-8b"))


def test_a_copy_waits_for_the_step_and_its_own_direction_and_takes_the_real_bytes_time(gpu, clock):
    gpu.run_step(2, continues=False)
    copies = [gpu.copy(ONE_SECOND_OF_PCIE, load) for load in (True, True, False)]
    clock.now = 102.9
    assert [copy.query() for copy in copies] == [False, False, False]
    clock.now = 103
    assert [copy.query() for copy in copies] == [True, False, True]
    copies[1].synchronize()
    assert clock.now == 104


def test_a_step_is_late_only_if_the_gpu_waited_for_the_cpu(gpu, clock):
    assert gpu.run_step(1, continues=False) == 101  # it had nothing to do
    assert gpu.run_step(1, continues=True) == 102  # scheduled ahead
    clock.now = 102.5
    assert gpu.run_step(1, continues=True) == 103.5
    gpu.copy(ONE_SECOND_OF_PCIE, load=False).synchronize()
    assert gpu.run_step(1, continues=True) == 105.5  # it waited for the copy
    assert (gpu.counts.steps, gpu.counts.late_steps, gpu.counts.late_s, gpu.counts.busy_s) == (4, 1, 0.5, 4)
