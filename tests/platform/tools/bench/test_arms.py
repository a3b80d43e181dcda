import json
from contextlib import nullcontext

import pytest

from kvgrid.tools.bench.arms import Arms
from kvgrid.tools.bench.client import Target
from kvgrid.tools.bench.study import load_study
from kvgrid_cache.types.errors import SetupError


def arms(**options):
    return Arms(load_study(None, {"workload": "chat", "dram": "8GiB", "disk": "64GiB", "hbm_tokens": 1600} | options))


def test_all_arms_get_the_same_budgets_and_engine_flags(monkeypatch):
    monkeypatch.setattr("kvgrid.tools.bench.arms.visible_gpus", lambda: ["0", "1", "2", "3"])
    setups = arms(replicas=2, nodes=4, engine_args=["-tp=2"])
    dram, nvme, pooled, baseline = (setups.settings(arm, ["d"]) for arm in ("dram", "nvme", "pooled", "round-robin"))
    budgets = [(settings.cache.dram >> 30, settings.cache.disk >> 30) for settings in (dram, nvme, pooled)]
    assert budgets == [(8, 0), (8, 64), (2, 16)]
    assert (baseline.cache, baseline.routing, pooled.routing) == (pooled.cache, "round_robin", "cache_aware")
    flags = nvme.models[0].engine_args
    assert "--num-gpu-blocks-override=101" in flags
    assert [launch.command[-len(flags) :] for launch in setups.plain("hbm", ["d"])] == [flags, flags]
    launches = setups.plain("vllm-fs", ["d"])
    assert [launch.environment["CUDA_VISIBLE_DEVICES"] for launch in launches] == ["0,1", "2,3"]
    tiers = json.loads(launches[0].command[-1].partition("=")[2])["kv_connector_extra_config"]
    assert (tiers["cpu_bytes_to_use"], tiers["secondary_tiers"]) == (4 << 30, [{"type": "fs", "root_dir": "d"}])


def test_the_shared_arm_has_a_shared_tier_in_place_of_drives(tmp_path):
    setups = arms(arms="shared", shared_dir=str(tmp_path))
    with setups._empty_shared_tier("shared") as shared:
        cache = setups.settings("shared", ["d"], shared).cache
        assert (cache.dram >> 30, cache.disk, cache.shared_size >> 30) == (8, 0, 64)
        assert [str(path) for path in tmp_path.iterdir()] == [cache.shared]
    assert not list(tmp_path.iterdir())
    with pytest.raises(SetupError, match="shared_dir is for the shared arm"):
        arms(arms="nvme", shared_dir=str(tmp_path))


@pytest.mark.parametrize(
    ("names", "message"),
    [("hbm,vllm-fs", "needs a GPU"), ("hbm,round-robin", "--replicas 2"), ("hbm,nvm", "arms.1: Input should be")],
)
def test_an_arm_that_cannot_run_is_refused_before_the_first_starts(complaint, names, message):
    assert message in complaint("bench", "chat", "--arms", names, "--model", "./absent")


def test_an_arm_that_fails_stops_none_of_the_others(kvgrid, fake_server, monkeypatch, tmp_path):
    def running(self, arm, logs):
        if arm == "dram":
            raise SetupError("No room.")
        return nullcontext(Target(arm, [fake_server.url], 0))

    monkeypatch.setattr(Arms, "check", lambda _: None)
    monkeypatch.setattr(Arms, "running", running)
    message, printed = kvgrid("bench", "unique", "--arms", "hbm,dram,nvme", "--requests", 2, "--out", "out")
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert ([run["arm"] for run in report["runs"]], report["failed_arms"]) == (["hbm", "nvme"], {"dram": "No room."})
    assert "The dram arm failed" in message and "nvme against hbm" in printed
