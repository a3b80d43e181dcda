import subprocess
import sys

import pytest

pytestmark = pytest.mark.e2e

# In a process of its own, since `Processes.stop` ends every descendant.
SCRIPT = """
import re, sys, pathlib
from kvgrid.tools.up.processes import Processes
from kvgrid.tools.up.services import ray_environment, start_ray
directory = pathlib.Path(sys.argv[1])
processes = Processes(directory)
try:
    start_ray(processes, ray_environment(directory), 2, None)
    print(*re.findall(r"Local node IP.*?(\\d+\\.[\\d.]+)", processes.output("ray-0") + processes.output("ray-1")))
finally:
    processes.stop()
"""


@pytest.mark.long
def test_two_local_nodes_start_on_loopback(short_path):
    result = subprocess.run([sys.executable, "-c", SCRIPT, short_path], capture_output=True, text=True, timeout=300)
    assert result.stdout.split() == ["127.0.0.1"] * 2, result.stderr


RESTART_SCRIPT = """
import sys, pathlib, psutil
from kvgrid.tools.up.processes import Processes
from kvgrid.tools.up.restarts import Restarts
from kvgrid.tools.up.services import ray_environment, restartable, start_ray
from tests.support import wait_for
directory = pathlib.Path(sys.argv[1])
processes = Processes(directory)

def raylets():
    restarts.poll()
    processes.reap_orphans()
    found = set()
    for process in psutil.Process().children(recursive=True):
        try:
            if process.name() == "raylet":
                found.add(process)
        except psutil.NoSuchProcess:
            pass
    return found

try:
    start_ray(processes, ray_environment(directory), 2, None)
    restarts = Restarts(processes, restartable(2, False), print)
    for starts, victim_of in ((2, psutil.Process.parent), (3, lambda raylet: raylet)):
        (old,) = [raylet for raylet in raylets() if "--head" not in raylet.parent().cmdline()]
        victim_of(old).kill()
        wait_for(lambda: old not in raylets() and processes.output("ray-1").count("Ray runtime started") == starts, 120)
        assert len(raylets()) == 2
finally:
    processes.stop()
"""


@pytest.mark.long
def test_a_node_is_started_again_whichever_of_its_processes_dies(short_path):
    command = [sys.executable, "-c", RESTART_SCRIPT, short_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("ray-1 has stopped") == 2
