import json
import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.e2e, pytest.mark.long]

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "torch_dtype": "bfloat16",
}
# Python imports this at start-up. It notes every look-up of a name and every connection to an IP address.
WATCH_NETWORK = """
import os, sys

def watch(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        open(os.path.expanduser("~/used-the-network"), "w").close()
        raise OSError("no network")

sys.addaudithook(watch)
"""


def run(tmp_path, files, *flags):
    """Runs the command on a folder with these files, with an empty home and no compiler on its PATH."""
    for name in ("model", "home", "site"):
        (tmp_path / name).mkdir()
    for name, content in files.items():
        (tmp_path / "model" / name).write_text(json.dumps(content))
    (tmp_path / "site/sitecustomize.py").write_text(WATCH_NETWORK)
    python_path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    environment = {"HOME": str(tmp_path / "home"), "PATH": "", "PYTHONPATH": python_path}
    command = [sys.executable, "-m", "kvgrid.engine.without_gpu", str(tmp_path / "model"), *flags]
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


def test_a_config_alone_gives_the_layout_and_nothing_is_left_or_fetched(tmp_path):
    sidecar = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    done = run(tmp_path, {"config.json": CONFIG, "hf_quant_config.json": sidecar}, "--chunk-tokens", "512", "-tp", "2")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["attention"], report["hidden_size"], report["kv_dtype"]) == ("GQA", 256, "fp8_e4m3")
    assert report["bytes_per_token"] == {"full": 1024, "window": 0, "recurrent": 0}
    (group,) = report["groups"]
    assert (group["layers"], group["chunk_tokens"], group["chunk_bytes"]) == (4, 512, 512 * 1024)
    assert [path for path in (tmp_path / "home").rglob("*") if path.is_file()] == []


def test_the_last_line_names_why_a_model_cannot_be_built(tmp_path):
    done = run(tmp_path, {"config.json": CONFIG}, "-tp", "3")
    assert (done.returncode, done.stdout) == (1, "")
    assert "must be divisible by tensor parallel size (3)" in done.stderr.splitlines()[-1]
