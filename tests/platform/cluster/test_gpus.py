import threading
from unittest.mock import Mock

import pynvml
import pytest

from kvgrid.cluster import gpus
from kvgrid.cluster.gpus import visible_gpus


@pytest.mark.parametrize(
    ("installed", "variable", "expected"),
    [(2, None, ["0", "1"]), (2, "1,GPU-7f", ["1", "GPU-7f"]), (2, "", []), (2, "-1", []), (0, None, []), (0, "0", [])],
)
def test_the_variable_chooses_among_the_machines_gpus(monkeypatch, installed, variable, expected):
    nvml = Mock(**{"nvmlDeviceGetCount.return_value": installed})
    for name in ("nvmlInit", "nvmlDeviceGetCount", "nvmlShutdown"):
        monkeypatch.setattr(pynvml, name, getattr(nvml, name))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert visible_gpus() == expected
    assert nvml.nvmlInit.call_count == nvml.nvmlShutdown.call_count


def test_a_machine_with_no_driver_has_no_gpus_whatever_the_variable_says(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert visible_gpus() == []


def test_a_driver_that_hangs_counts_as_none(monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(gpus, "_ask_nvml", answered.wait)
    monkeypatch.setattr(gpus, "_DRIVER_TIMEOUT_S", 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_gpus() == []
    answered.set()
