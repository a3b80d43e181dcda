import json

import pytest

from kvgrid.tools.plan.guess import guess_kv_shape
from kvgrid.tools.plan.model_files import read_model_files
from kvgrid_cache.types.errors import SetupError

CONFIG = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
FP8_KV = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(FP8_KV))
    return tmp_path


def dtype_and_size(model):
    shape = guess_kv_shape(read_model_files(str(model)).whole_config, "")
    return shape.kv_dtype, shape.bytes_per_token


def test_the_quantisation_file_beside_the_config_counts(folder):
    assert dtype_and_size(folder) == dtype_and_size(folder / "config.json") == ("fp8", 1024)


def test_it_does_not_count_for_a_config_of_another_name(folder):
    assert dtype_and_size((folder / "config.json").rename(folder / "other.json")) == ("bfloat16", 2048)


def test_the_configs_own_quantisation_comes_first(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": {"quant_method": "fp8"}}))
    assert dtype_and_size(folder) == ("bfloat16", 2048)


def test_a_hugging_face_name_brings_both_files_and_no_others(folder, monkeypatch):
    def download(name, allow_patterns):
        assert (name, allow_patterns) == ("org/model", ["config.json", "hf_quant_config.json"])
        return str(folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert dtype_and_size("org/model") == ("fp8", 1024)


def test_a_damaged_quantisation_file_is_named(folder):
    (folder / "hf_quant_config.json").write_text("{")
    with pytest.raises(SetupError, match=r"hf_quant_config\.json is not valid JSON"):
        read_model_files(str(folder))
