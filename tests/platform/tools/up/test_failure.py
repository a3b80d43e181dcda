import pytest

from kvgrid.tools.up.failure import failure_cause


@pytest.mark.parametrize(
    ("traceback", "cause"),
    [
        ("KeyError: 'a'\n\nDuring handling...\nValueError: too\n   long\n", "ValueError: too long"),
        ("Traceback\nkvgrid_cache.types.errors.SetupError: No room.\n", "No room."),
        ("Killed\n", "Deploying failed: Killed"),
    ],
)
def test_the_last_exception_is_the_cause(tmp_path, traceback, cause):
    assert failure_cause(traceback, tmp_path) == cause


def test_an_engine_that_did_not_start_is_explained_from_its_own_log(tmp_path):
    traceback = "SetupError: llama: Engine core initialization failed. See above."
    assert failure_cause(traceback, tmp_path) == "llama: Engine core initialization failed. See above."

    logs = tmp_path / "ray/session_latest/logs"
    logs.mkdir(parents=True)
    lines = ["(EngineCore pid=1) [core.py:1] ValueError: no memory", "(EngineCore pid=1) [core.py:2] OSError: later"]
    (logs / "worker-1.err").write_text("\n".join(lines))
    assert failure_cause(traceback, tmp_path) == "llama: ValueError: no memory"
