import msgspec
import pytest

from kvgrid.tools.bench.study import PRESETS, SavedStudy, load_study
from kvgrid.tools.bench.workloads import Workload


@pytest.mark.parametrize("preset", [path.stem for path in PRESETS.iterdir()])
def test_every_preset_has_requests_for_its_context(preset):
    study = load_study(preset, {"sessions": 2, "concurrency": 2, "back_to_back": 1})
    schedule = Workload(study).schedule(study.loads[0], study.context_tokens)
    assert all(next(lane.requests).prompt_tokens for lane in schedule.lanes)


def test_the_agents_preset_leaves_the_baseline_room_for_its_requests_twice_over():
    study = load_study("agents-cpu", {})
    assert study.hbm_tokens >= 2 * max(study.concurrency) * study.context_tokens


def test_options_override_a_preset_file(tmp_path):
    (tmp_path / "s.yaml").write_text("workload: chat\narms: [hbm]\nscale: 1/4\nengine_args: {dtype: half}")
    study = load_study(str(tmp_path / "s.yaml"), {"url": "u", "concurrency": "2, 4", "engine_args": ["-tp=2"]})
    assert (study.arms, study.scale, study.loads, study.engine_args) == ([], 0.25, [2, 4], ["--dtype=half", "-tp=2"])


def test_a_saved_study_has_every_member_that_its_type_names():
    saved = load_study("agents-paced", {}).without_secrets()
    assert msgspec.convert(saved, SavedStudy).keys() == SavedStudy.__annotations__.keys()


def test_a_saved_study_has_no_password_in_its_url():
    study = load_study(None, {"workload": "chat", "url": "http://me:sesame@127.0.0.1:8000"})
    assert study.without_secrets()["url"] == "http://127.0.0.1:8000"
