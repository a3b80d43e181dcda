"""Paces, the model folder, and what `kvgrid up` and `kvgrid bench` make of them."""

import json
import shlex

import pytest
from tokenizers import Tokenizer

from kvgrid.paced.catalogue import named_pace
from kvgrid.paced.folder import write_model
from kvgrid.paced.pace import read_pace
from kvgrid.paced.settings import describe_simulation
from kvgrid.paced.steps import StepCounts, StepFile, read_steps
from kvgrid.paced.tokenizer import ANSWER_TOKEN_ID, END_TOKEN_ID
from kvgrid.paced.words import WORDS
from kvgrid.tools.bench.arms import Arms
from kvgrid.tools.bench.study import load_study
from kvgrid.tools.up.overrides import override
from kvgrid_cache.types.errors import SetupError

H200 = named_pace("h200:llama-8b")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("paced")
    write_model(H200, path)
    return path


def served(folder, arguments=None, drive_rate=None, **cache):
    return override(arguments or {}, {}, cache, {"model": str(folder)}, [], drive_rate=drive_rate)


@pytest.mark.parametrize(("tokens", "measured_s"), [(32_768, 1.25), (98_304, 6.22)])
def test_the_fitted_pace_gives_the_prefill_times_measured_on_an_h200(tokens, measured_s):
    steps = [H200.step_s + H200.request_s(context, 8192) for context in range(0, tokens, 8192)]
    assert sum(steps) == pytest.approx(measured_s, rel=0.03)


def test_several_gpus_act_as_one():
    one = named_pace("h100:llama-8b")
    four = named_pace("H100x4:llama-8b")
    assert one.request_s(50_000, 100) == pytest.approx(4 * four.request_s(50_000, 100))
    assert (one.scale, named_pace("h100x4:llama-70b").scale) == (1024, 2560)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("h200", "is not a pace"),
        ("h200x3:llama-8b", "Unknown GPU 'h200x3'"),
        ("h200:lama-8b", "did you mean 'llama-8b'"),
        ("h100:llama-70b", "does not fit"),
    ],
)
def test_a_bad_pace_is_explained_and_writes_nothing(complaint, tmp_path, name, message):
    assert message in complaint("paced", name, "model")
    assert not list(tmp_path.iterdir())


def test_the_command_writes_a_folder_once_and_prints_how_to_serve_it(kvgrid, tmp_path):
    status, printed = kvgrid("paced", "h200:llama-8b", "a model")
    assert status == 0 and read_pace(str(tmp_path / "a model")) == H200
    assert {"KVGRID_PORTABLE_CPU=1", str(tmp_path / "a model")} <= set(shlex.split(printed))
    before = {path: path.stat().st_ino for path in (tmp_path / "a model").iterdir()}
    kvgrid("paced", "h200:llama-8b", "a model")
    assert {path: path.stat().st_ino for path in (tmp_path / "a model").iterdir()} == before


def test_a_real_model_is_not_overwritten(complaint, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "holds another model" in complaint("paced", "h200:llama-8b", ".")
    assert (tmp_path / "config.json").read_text() == "{}"


def test_a_pace_that_was_edited_badly_is_named(folder, tmp_path):
    config = json.loads((folder / "config.json").read_text())
    config["kvgrid_pace"]["step_s"] = -1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=r"invalid kvgrid_pace.*step_s"):
        read_pace(str(tmp_path))


def test_the_tokenizer_takes_any_text_and_the_benchmarks_words_whole(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = 'def größe():\n\treturn "三" # 🙂'
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
    assert len(tokenizer.encode("".join(WORDS)).ids) == len(WORDS)
    assert tokenizer.decode([ANSWER_TOKEN_ID]) == " simulated"
    assert (tokenizer.encode("<|im_end|>").ids, tokenizer.get_vocab_size()) == ([END_TOKEN_ID], 49_152)


def test_budgets_quotas_and_the_drive_count_the_real_models_bytes(folder):
    arguments = {"cache": {"daily_writes": "2TiB"}, "tenants": {"a": {"dram": "8GiB", "disk": 0}}}
    settings = served(folder, arguments, "25GB/s", dram="64GiB", disk="1TiB")
    cache = settings.cache
    tenant = settings.tenants["a"]
    assert (cache.dram, cache.disk, cache.daily_writes) == (64 << 20, 1 << 30, 2 << 30)
    assert (tenant.dram, tenant.disk, cache.simulated_read_rate) == (8 << 20, 0, 25 * 10**9 // 1024)
    assert "64 GiB of DRAM and 1 TiB of disk that reads 25 GB/s" in describe_simulation(cache, H200)


def test_by_default_a_paced_server_has_its_own_directory_and_a_drive_that_is_not_free(folder):
    settings = served(folder)
    assert settings.cache.dirs[0].endswith("/.cache/kvgrid-paced")
    assert (settings.cache.dram, settings.cache.simulated_read_rate) == (128 << 20, 7 * 10**9 // 1024)
    assert (settings.models[0].names, settings.models[0].device) == (["simulated-h200-llama-8b"], "cpu")


def test_a_paced_server_keeps_out_of_a_real_models_directories(folder):
    assert served(folder, {"cache": {"dirs": "/nvme0"}}).cache.dirs == ["/nvme0/paced"]
    assert served(folder, dirs=["/nvme0", "/nvme1"]).cache.dirs == ["/nvme0/paced", "/nvme1/paced"]


def test_a_paced_model_shares_no_cache_with_a_real_one(folder):
    with pytest.raises(SetupError, match="cannot share a cache"):
        override({"models": [{"model": str(folder)}, {"model": "real"}]}, {}, {}, {}, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("up", "--drive-rate", "2GB"), "needs --pace"),
        (("up", "--pace", "h200:llama-8b", "--model", "m"), "either --model or --pace"),
        (("up", "--pace", "h200:llama-8b", "--drive-rate", "25"), "is its unit missing?"),
        (("up", "--pace", "h200:llama-8b", "--dram", "64MiB"), "must be at least 1 GiB"),
        (("bench", "chat", "--pace", "h200:llama-8b"), "pace is for arms"),
        (("bench", "chat", "--arms", "hbm", "--drive-rate", "2GB"), "needs pace"),
        (("bench", "chat", "--arms", "hbm", "--pace", "h300:llama-8b"), "Unknown GPU"),
        (("bench", "--preset", "agents-paced", "--model", "m"), "either model or pace"),
    ],
)
def test_a_mistake_ends_in_one_line(complaint, monkeypatch, tmp_path, arguments, message):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert message in complaint(*arguments)


def test_kvgrid_and_vllm_get_the_same_budget_drive_and_engine(tmp_path):
    arms = Arms(load_study("agents-paced", {"drive_rate": "2.2GB"}))
    ours = arms.settings("nvme", [str(tmp_path)])
    (launch,) = arms.plain("vllm-fs", [str(tmp_path)])
    theirs = json.loads(launch.command[-1].partition("=")[2])["kv_connector_extra_config"]
    assert (theirs["cpu_bytes_to_use"], theirs["block_size"]) == (ours.cache.dram, ours.cache.chunk_tokens)
    assert theirs["secondary_tiers"][0]["drive_rate"] == ours.cache.simulated_read_rate == 2_200_000_000
    assert {ours.models[0].model, *ours.models[0].engine_args} <= set(launch.command)


def test_the_steps_of_several_engines_add_up(tmp_path, monkeypatch):
    assert read_steps(tmp_path) == StepCounts()
    for pid in (1, 2):
        monkeypatch.setattr("kvgrid.paced.steps.os.getpid", lambda pid=pid: pid)
        StepFile(tmp_path).write(StepCounts(10, pid, 0.5, 2.0))
    assert read_steps(tmp_path).since(StepCounts(5, 1, 0.25, 1.0)) == StepCounts(15, 2, 0.75, 3.0)
