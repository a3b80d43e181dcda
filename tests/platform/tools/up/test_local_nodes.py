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


def test_two_local_nodes_start_on_loopback(short_path):
    result = subprocess.run([sys.executable, "-c", SCRIPT, short_path], capture_output=True, text=True, timeout=300)
    assert result.stdout.split() == ["127.0.0.1"] * 2, result.stderr
