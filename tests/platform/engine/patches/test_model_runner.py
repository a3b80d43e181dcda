import sys
from types import SimpleNamespace

from tests.platform.engine.patches.source import calls_in_method


def test_each_known_runner_zeroes_blocks_in_the_method_that_is_fenced(portable_cpu):
    from kvgrid.engine.patches.model_runner import RUNNERS

    for module, name in RUNNERS.items():
        assert "self.kv_block_zeroer.zero_block_ids" in calls_in_method(module, name, "update_requests")
        assert "self.update_requests" in calls_in_method(module, name, "execute_model")


def test_stores_finish_before_the_runner_updates_its_requests(portable_cpu, monkeypatch):
    from kvgrid.engine.patches import model_runner

    events = []

    class Runner:
        def update_requests(self, step):
            events.append("zeroed")

    monkeypatch.setattr(model_runner, "RUNNERS", {"a_runner": "Runner"})
    assert not model_runner.fence_block_reuse(events.append)
    monkeypatch.setitem(sys.modules, "a_runner", SimpleNamespace(Runner=Runner))
    assert model_runner.fence_block_reuse(events.append)
    Runner().update_requests(SimpleNamespace(kv_connector_metadata="stores"))
    assert events == ["stores", "zeroed"]
