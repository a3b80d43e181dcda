import os
import subprocess
import sys
import threading
import time
from unittest.mock import patch

import pytest

from kvgrid.engine.fair.loop_load import LoopLoad, ThreadTimes, announce_loop_thread, loop_thread_times

STEP_S = 0.005


def share_of_steps(running_s, waiting_s, others_load=0.0):
    """The share of steps that a flood gets, if each of them costs the loop these times."""
    now = 0.0
    times = ThreadTimes(0.0, 0.0)
    load = LoopLoad(lambda: times, lambda: now)
    steps = 0
    for _ in range(2000):
        now += STEP_S
        times = times._replace(running_s=times.running_s + others_load * STEP_S)
        if not load.flood_must_rest():
            steps += 1
            times = ThreadTimes(times.running_s + running_s, times.waiting_s + waiting_s)
    return steps / 2000


@pytest.mark.parametrize(
    ("running_s", "waiting_s", "share"),
    [(0.003, 0, 1), (0.007, 0, 0.5), (0.003, 0.001, 0.5)],
    ids=["spare time", "a full loop", "full cores"],
)
def test_a_flood_gets_the_steps_that_the_loop_has_time_for(running_s, waiting_s, share):
    assert share_of_steps(running_s, waiting_s) == pytest.approx(share, abs=0.01)


def test_a_flood_goes_on_slowly_when_others_fill_the_loop():
    assert share_of_steps(0.001, 0, others_load=1) == pytest.approx(0.05, abs=0.005)


def test_a_child_process_reads_the_times_of_the_announced_thread():
    code = "from kvgrid.engine.fair.loop_load import loop_thread_times; print(loop_thread_times().running_s)"
    seen = []

    def run_loop():
        announce_loop_thread()
        while time.thread_time() < 0.05:
            pass
        seen.append(float(subprocess.check_output([sys.executable, "-c", code])))
        seen.append(time.thread_time())

    with patch.dict(os.environ):
        thread = threading.Thread(target=run_loop)
        thread.start()
        thread.join()
    assert 0.04 <= seen[0] <= seen[1]


def test_a_scheduler_with_no_replica_on_its_node_sees_no_load():
    with patch.dict(os.environ, clear=True):
        assert loop_thread_times() == (0, 0)
