"""A config of Ray Serve LLM, through the real `kvgrid convert` and `kvgrid doctor`, and then served."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.e2e.harness import BIN, assert_same, kvgrid_up, tiers, tokens

pytestmark = [pytest.mark.e2e, pytest.mark.long]

SMALL = ["--dram", "16MiB", "--disk", "64MiB"]
BEYOND_THE_MODELS_LENGTH = 1 << 17


def kvgrid(*arguments):
    return subprocess.run([BIN / "kvgrid", *arguments], capture_output=True, text=True)


def write_ray_config(path, model):
    llm_config = {
        "model_loading_config": {"model_id": "tiny", "model_source": str(model)},
        "engine_kwargs": {
            "max_model_len": BEYOND_THE_MODELS_LENGTH,  # so replica and gateway both need the model's variable
            "swap_space": 4,
            "kv_transfer_config": {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"},
        },
        "runtime_env": {"env_vars": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", "LMCACHE_CHUNK_SIZE": "128"}},
        "deployment_config": {"max_ongoing_requests": 2, "autoscaling_config": {"min_replicas": 1, "max_replicas": 1}},
    }
    application = {
        "name": "llm",
        "import_path": "ray.serve.llm:build_openai_app",
        "args": {"llm_configs": [llm_config]},
    }
    path.write_text(yaml.safe_dump({"applications": [application]}))


def test_a_converted_config_passes_doctor_and_serves_from_the_cache_within_its_limit(tiny_model, tmp_path):
    write_ray_config(tmp_path / "ray.yaml", tiny_model)
    config = tmp_path / "kvgrid.yaml"
    converted = kvgrid("convert", tmp_path / "ray.yaml", "-o", config)
    assert converted.returncode == 0 and "swap_space: vLLM" in converted.stderr, converted.stderr
    checked = kvgrid("doctor", config, "--cache-dir", tmp_path / "cache", *SMALL)
    assert checked.returncode == 0 and "engine_args for this model" in checked.stdout, checked.stdout

    grid = kvgrid_up(None, tmp_path / "cache", config, *SMALL, "--restore", "always", engine_flags=[])
    try:
        grid.ready()
        assert [model["id"] for model in grid.http.get("/v1/models").json()["data"]] == ["tiny"]

        prompt = tokens(3 * 128 + 5)
        computed = grid.complete(prompt)
        grid.clear("hbm", "dram")
        restored = grid.complete(prompt)
        assert (restored["model"], restored["kvgrid"]["cached"]) == ("tiny", tiers(disk=3 * 128))
        assert_same(restored, computed)

        running = set()
        with ThreadPoolExecutor(5) as pool:
            answers = [pool.submit(grid.complete, tokens(8), max_tokens=150, ignore_eos=True) for _ in range(5)]
            while not all(answer.done() for answer in answers):
                running.add(grid.status()["replicas"][0]["requests_running"])
        assert [answer.result()["usage"]["completion_tokens"] for answer in answers] == [150] * 5
        assert max(running) == 2
        grid.assert_idle()
    finally:
        grid.stop()


def test_doctor_judges_flags_against_a_local_model_and_needs_no_download_for_another(tiny_model, tmp_path):
    local = {"model": str(tiny_model), "engine_args": {"max_model_len": BEYOND_THE_MODELS_LENGTH}}
    remote = {"model": "org/absent", "engine_args": {"max_modle_len": 8, "tokenizer": "org/absent"}}
    (tmp_path / "c.yaml").write_text(json.dumps({"models": [local, remote]}))
    findings = json.loads(kvgrid("doctor", tmp_path / "c.yaml", "--json", "--no-machine").stdout)["findings"]
    too_long, typo = [finding["message"] for finding in findings if finding["status"] != "ok"]
    assert f"({BEYOND_THE_MODELS_LENGTH}) is greater than" in too_long
    assert "did you mean --max-model-len?" in typo
