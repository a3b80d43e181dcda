import os
import signal
from unittest.mock import Mock

import pytest
from redis import Redis

from kvgrid.tools.doctor.redis_check import check_redis
from kvgrid.tools.up import processes as processes_module
from kvgrid.tools.up.processes import Processes
from kvgrid.tools.up.restarts import Restarts
from kvgrid.tools.up.services import restartable, start_redis
from tests.support import wait_for


@pytest.fixture
def processes(short_path, monkeypatch):
    monkeypatch.setattr(processes_module, "_libc", Mock())  # or pytest would adopt the orphans of later tests
    processes = Processes(short_path)
    yield processes
    processes.ask_to_stop(30)


def test_a_killed_redis_is_reported_once_and_comes_back_at_its_address(processes, short_path):
    warnings = []
    url = start_redis(processes, short_path)
    restarts = Restarts(processes, restartable(1, has_private_redis=True), warnings.append)
    restarts.poll()
    with Redis.from_url(url) as client:
        os.kill(client.info()["process_id"], signal.SIGKILL)
    wait_for(lambda: processes.exit_reason("redis"))
    restarts.poll()
    wait_for(lambda: check_redis(url).status == "ok")
    restarts.poll()
    assert warnings == [
        "redis has stopped: it got signal 9 (Killed). Stored responses are lost, and the index will be rebuilt. "
        "Starting it again."
    ]


def test_a_process_that_keeps_dying_waits_longer_each_time_until_it_has_lived_a_minute():
    now = 0
    started_at = []
    processes = Mock(restart=lambda _: started_at.append(now), exit_reason=lambda _: None if 200 < now < 400 else "no")
    restarts = Restarts(processes, {"ray-1": ""}, lambda _: None, lambda: now)
    while now <= 400:
        restarts.poll()
        now += 1
    assert started_at == [0, 2, 5, 10, 19, 36, 69, 130, 191, 252, 400]


def test_every_node_but_the_head_is_restarted_and_no_redis_of_the_user():
    assert list(restartable(3, has_private_redis=False)) == ["ray-1", "ray-2"]
