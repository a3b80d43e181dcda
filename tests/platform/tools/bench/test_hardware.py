from types import SimpleNamespace

import pynvml

from kvgrid.tools.bench import hardware


def test_energy_is_summed_over_the_gpus_in_use(monkeypatch):
    nvml = SimpleNamespace(
        NVMLError=pynvml.NVMLError,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetTotalEnergyConsumption=lambda handle: 1000 * handle,
    )
    monkeypatch.setattr(hardware, "pynvml", nvml)
    monkeypatch.setattr(hardware, "visible_gpus", lambda: ["3", "4", "5"])
    assert (hardware.Gpus(2).joules(), hardware.Gpus(0).joules()) == (7, None)
