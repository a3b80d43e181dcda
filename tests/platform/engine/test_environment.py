import shutil

import pytest

from kvgrid.engine.environment import prepare_process


def prepared(on_gpu, threads=None, **environment):
    prepare_process(on_gpu, threads, environment)
    return environment


def test_the_environments_ninja_is_found_after_the_users_own_programs():
    path = prepared(True, PATH="/opt/mine")["PATH"]
    assert path.startswith("/opt/mine:")
    assert shutil.which("ninja", path=path)
    assert prepared(True, PATH=path)["PATH"] == path


@pytest.mark.parametrize(
    ("given", "root"),
    [({}, "~/.cache/vllm"), ({"XDG_CACHE_HOME": "/x"}, "/x/vllm"), ({"VLLM_CACHE_ROOT": "/mine"}, "/mine")],
)
def test_what_a_cpu_process_learns_of_a_model_is_kept_from_gpu_engines(given, root):
    on_cpu = prepared(False, **given)
    assert on_cpu["VLLM_CACHE_ROOT"] == prepared(False, **on_cpu)["VLLM_CACHE_ROOT"] == f"{root}/kvgrid-cpu"
    assert prepared(True, **given)["VLLM_CACHE_ROOT"] == prepared(True, **on_cpu)["VLLM_CACHE_ROOT"] == root


@pytest.mark.parametrize(
    ("given", "threads", "expected"),
    [
        ({}, None, None),
        ({"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}, None, None),
        ({"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}, 1, "1"),
        ({"OMP_NUM_THREADS": "1"}, None, "1"),
        ({"OMP_NUM_THREADS": "8", "PYTHONWARNINGS": "ignore"}, None, "8"),
    ],
)
def test_a_gpu_engine_gets_the_users_thread_count_and_not_the_cluster_launchers(given, threads, expected):
    assert prepared(True, threads, **given).get("OMP_NUM_THREADS") == expected


def test_the_gpu_allocators_settings_reach_only_gpu_engines():
    given = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert given.items() <= prepared(True, **given).items()
    assert "PYTORCH_CUDA_ALLOC_CONF" not in prepared(False, **given)
