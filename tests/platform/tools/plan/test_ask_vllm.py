"""A script stands in for vLLM's process, except in the tests marked `long`."""

import json
import sys
from pathlib import Path

import psutil
import pytest

from kvgrid import cli
from kvgrid.tools.plan import ask_vllm
from tests.trace_samples import lines, row

CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": 4}
CONFIG |= {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
GUESSED_BYTES = 2048
FP8_KV = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
RECORD_THE_CALL = """
import json, os, sys
folder, *flags = sys.argv[1:]
call = {"flags": flags, "folder": folder, "files": sorted(os.listdir(folder))}
with open(RECORD, "w") as file:
    json.dump(call | {"offline": os.environ["HF_HUB_OFFLINE"], "import_path": sys.path}, file)
"""


def group(kind, chunk_bytes, window_tokens=None, manager=""):
    sizes = {"window_tokens": window_tokens, "chunk_tokens": chunk_bytes and 256, "chunk_bytes": chunk_bytes}
    return {"kind": kind, "manager": manager} | sizes


def answer(*groups, **members):
    """The code that prints a report of one full-attention group of 100 bytes a token, and of these groups."""
    report = {"bypass": None, "attention": "MLA", "hidden_size": 512, "kv_dtype": "bfloat16"}
    report |= {"groups": [group("full", 25_600), *groups]}
    return f"print({json.dumps(report | members)!r})"


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    """Replaces vLLM's process by this code. Returns a function that says how the process was called."""

    def install(code):
        record = tmp_path / "call.json"
        script = f"RECORD = {str(record)!r}{RECORD_THE_CALL}{code}"
        monkeypatch.setattr(ask_vllm, "_COMMAND", (sys.executable, "-S", "-c", script))
        return lambda: json.loads(record.read_text()) if record.exists() else None

    return install


@pytest.fixture
def arguments(tmp_path):
    """The trace has a prompt of 1,024 tokens, and one of 2,048 that continues it."""
    (tmp_path / "trace").write_text(lines(row(0, [1, 2], 1024), row(1000, [1, 2, 3, 4], 2048)))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return ("plan", "--trace", "trace", "--model", ".")


@pytest.fixture
def plan(kvgrid, arguments):
    return lambda *options: json.loads(kvgrid(*arguments, "--json", *options)[1])


@pytest.fixture
def text(kvgrid, arguments):
    return lambda *options: " ".join(kvgrid(*arguments, *options)[1].split())


def test_vllms_layout_replaces_the_guess(plan, text, stand_in):
    stand_in(answer(group("window", 2560, 128), group("window", 5120, 512), group("window", None, 4096)))
    assert plan()["model"] == {
        "bytes_per_token": 130,
        "attention": "MLA",
        "kv_dtype": "bfloat16",
        "hidden_size": 512,
        "full_bytes_per_token": 100,
        "window_bytes_per_token": 30,
        "window_tokens": 512,
        "state_bytes": 0,
        "bypassed": False,
        "bypass": None,
        "notes": [],
        "guess": None,
    }
    assert "vLLM's own layout" in text()


@pytest.mark.parametrize("options", [(), ("--chunk-tokens", 16)], ids=["large blocks", "small blocks"])
def test_windows_and_states_take_whole_chunks_at_the_ends_of_prompts(plan, stand_in, options):
    stand_in(answer(group("window", 1000, 8), group("window", 30_000, 300), group("recurrent", 500_000)))
    result = plan(*options)
    assert result["model"]["state_bytes"] == 500_000
    assert result["working_set_bytes"] == 2048 * 100 + 2 * (1000 + 2 * 30_000 + 500_000)


def test_chunked_attention_is_stored_for_every_token(plan, stand_in):
    stand_in(answer(group("window", 76_800, 512, "ChunkedLocalAttentionManager")))
    result = plan()
    assert (result["model"]["full_bytes_per_token"], result["model"]["window_tokens"]) == (400, None)
    assert result["working_set_bytes"] == 2048 * 400


def test_the_advice_gives_the_reason_for_a_bypass(plan, stand_in):
    stand_in(answer(bypass="kvgrid cannot cache this"))
    result = plan()
    assert result["model"]["bypassed"] and not result["advice"]["offloading_pays"]
    assert "without its tiers (kvgrid cannot cache this)" in result["advice"]["verdict"]


def test_vllm_gets_the_options(plan, stand_in):
    call = stand_in(answer(kv_dtype="fp8_ds_mla"))
    model = plan("--kv-dtype", "fp8", "--tensor-parallel", 2, "--chunk-tokens", 512, "--", "-pp", 3)["model"]
    assert (model["kv_dtype"], model["guess"]) == ("fp8", None)
    flags = "--chunk-tokens 512 --tensor-parallel-size 2 --kv-cache-dtype fp8 -pp 3 --no-trust-remote-code"
    assert call()["flags"] == flags.split()


def test_vllm_gets_only_the_config_files_and_no_way_to_the_models_code(plan, stand_in, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(FP8_KV))
    (tmp_path / "modeling.py").touch()
    call = stand_in(answer())
    plan()
    assert (call()["files"], call()["offline"]) == (["config.json", "hf_quant_config.json"], "1")
    assert "" not in call()["import_path"]
    assert not Path(call()["folder"]).exists()


def test_the_wait_is_announced_on_stderr(kvgrid, arguments, stand_in, capsys):
    stand_in(answer())
    cli.app([*arguments, "--json"], standalone_mode=False)
    printed = capsys.readouterr()
    assert "Asking vLLM" in printed.err and "--guess" in printed.err
    assert json.loads(printed.out)["model"]["guess"] is None


@pytest.mark.parametrize(
    ("code", "options", "reason"),
    [
        ("sys.exit(f'Traceback\\nCannot build {folder}: KeyError: 1')", (), "vLLM could not build it: KeyError: 1."),
        ("sys.exit('x' * 5000)", (), f"vLLM could not build it: {'x' * 300} [...]."),
        ("sys.exit(1)", (), "vLLM could not build it: it gave no reason."),
        ("sys.exit('Pass trust_remote_code=True')", (), "vLLM needs the model's own code"),
        ("os.kill(os.getpid(), 9)", (), "vLLM was ended by signal 9."),
        ("print('INFO')", (), "vLLM's answer is not JSON."),
        (answer(kv_dtype="fp8_ds_mla"), ("--kv-dtype", "bfloat16"), "as fp8_ds_mla, and not as bfloat16."),
        ("sys.exit(1)", ("--", "-pp", 2), "A guess ignores the flags after --."),
    ],
    ids=["error", "long error", "silent error", "remote code", "killed", "not JSON", "another dtype", "flags"],
)
def test_if_vllm_fails_it_guesses_and_says_why(plan, stand_in, code, options, reason):
    stand_in(code)
    model = plan(*options)["model"]
    assert model["bytes_per_token"] == GUESSED_BYTES
    assert reason in model["guess"]["reason"]


def test_a_vllm_that_hangs_is_ended(plan, stand_in, monkeypatch):
    monkeypatch.setattr(ask_vllm, "TIMEOUT_S", 0.1)
    stand_in("import signal; signal.pause()")
    children = psutil.Process().children()
    assert plan()["model"]["guess"]["reason"] == "vLLM did not answer within 0.1 s."
    assert set(psutil.Process().children()) <= set(children)


def test_guess_starts_no_vllm_and_both_outputs_name_the_unknown_keys(plan, text, stand_in, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"cla_share_factor": 2}))
    call = stand_in(answer())
    guess = plan("--guess")["model"]["guess"]
    assert guess == {"reason": "--guess keeps kvgrid plan from asking vLLM.", "unknown_keys": ["cla_share_factor"]}
    printed = text("--guess")
    assert f"is a guess from the model's config. {guess['reason']}" in printed
    assert "may change the size: cla_share_factor." in printed
    assert call() is None


def test_a_config_without_architectures_starts_no_vllm(plan, stand_in, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"architectures": None}))
    call = stand_in(answer())
    assert "no `architectures`" in plan()["model"]["guess"]["reason"]
    assert call() is None


def test_if_the_guess_fails_too_the_error_has_both_causes(complaint, arguments, stand_in, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"compress_ratios": [4]}))
    stand_in("sys.exit('KeyError: 1')")
    message = complaint(*arguments)
    assert "compress_ratios" in message and "KeyError: 1" in message


def test_a_mistake_in_the_traffic_is_found_before_vllm_starts(complaint, arguments, stand_in):
    call = stand_in(answer())
    assert "Give one with --requests" in complaint("plan", "--preset", "agents-cpu", "--model", ".")
    assert call() is None


@pytest.mark.e2e
@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "kv_dtype", "size"),
    [((), "fp8", 1024), (("--kv-dtype", "bfloat16", "--tensor-parallel", 4), "bfloat16", 4096)],
)
def test_the_real_vllm_reads_the_quantisation_file_and_the_options(plan, tmp_path, options, kv_dtype, size):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(FP8_KV))
    model = plan(*options)["model"]
    assert (model["guess"], model["kv_dtype"], model["bytes_per_token"]) == (None, kv_dtype, size)


@pytest.mark.e2e
@pytest.mark.long
def test_the_real_vllm_does_not_run_a_models_own_code(plan, tmp_path):
    own_code = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | own_code))
    (tmp_path / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "torch.py").write_text((tmp_path / "novel.py").read_text())
    model = plan()["model"]
    assert "needs the model's own code" in model["guess"]["reason"]
    assert model["bytes_per_token"] == GUESSED_BYTES
    assert not (tmp_path / "ran").exists()
