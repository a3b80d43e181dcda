import subprocess
import sys

PROGRAM = """
import ctypes
from kvgrid.engine.without_gpu.driver_stub import load_driver_stub

load_driver_stub()
driver = ctypes.CDLL("libcuda.so.1")
version = ctypes.c_int()
print(driver.cuDriverGetVersion(ctypes.byref(version)), version.value, driver.cuInit(0), hasattr(driver, "cuMemMap"))
"""


def test_the_loader_takes_the_stub_for_the_driver_and_it_reports_no_device():
    printed = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["0", "13000", "100", "False"]
