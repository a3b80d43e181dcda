"""Which weights enter the namespace of an engine with a drafter, judged on vLLM's own resolved config."""

import json
import shutil

import pytest

from kvgrid.weights import UnknownWeights
from tests.models import LLAMA_CONFIG

pytestmark = pytest.mark.e2e
MTP_CONFIG = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_nextn_predict_layers": 1,
    "dtype": "float32",
}


def checkpoint(folder, weights=b"weights", config=LLAMA_CONFIG, **changes):
    """No engine starts, so any bytes will do as weights."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "model.safetensors").write_bytes(weights)
    return folder


def config_of(target, **drafts):
    """The drafter joins a finished config, since a CPU cannot run every drafter."""
    from vllm import AsyncEngineArgs

    arguments = AsyncEngineArgs(model=str(target), skip_tokenizer_init=True)
    config = arguments.create_engine_config()
    arguments.speculative_config = drafts | {"num_speculative_tokens": 1}
    config.speculative_config = arguments.create_speculative_config(config.model_config, config.parallel_config)
    return config


def identity(target, **drafts):
    from kvgrid.engine.checkpoints import EngineWeights
    from kvgrid.engine.identity import cache_identity

    config = config_of(target, **drafts)
    return cache_identity(config, {}, *EngineWeights(config).digests(None))


@pytest.mark.parametrize("method", ["draft_model", pytest.param("eagle", marks=pytest.mark.long)])
def test_a_draft_model_is_known_by_its_weights_and_its_config_and_not_by_its_path(
    portable_cpu, tiny_llama, tmp_path, method
):
    def with_draft(name, **changes):
        return identity(tiny_llama, method=method, model=str(checkpoint(tmp_path / name, **changes)))

    first = with_draft("first")
    assert with_draft("moved") == first
    assert with_draft("retrained", weights=b"WEIGHTS") != first
    assert with_draft("reconfigured", rms_norm_eps=1e-3) != first


@pytest.mark.long
def test_mtp_is_known_by_the_targets_weights_which_are_read_once(portable_cpu, tmp_path):
    target = checkpoint(tmp_path / "target", config=MTP_CONFIG)
    first = identity(target, method="mtp")
    assert first["drafts"]["weights"] == {} != first["weights"]
    assert identity(shutil.copytree(target, tmp_path / "moved"), method="mtp") == first


def test_a_drafter_with_no_model_keeps_its_released_identity(portable_cpu, tiny_llama):
    assert identity(tiny_llama, method="ngram")["drafts"] == ["ngram", "ngram", 1]


def test_draft_weights_that_change_or_go_while_they_load_are_unknown(portable_cpu, tiny_llama, tmp_path):
    from kvgrid.engine.checkpoints import EngineWeights

    draft = checkpoint(tmp_path / "draft")
    weights = EngineWeights(config_of(tiny_llama, method="draft_model", model=str(draft)))
    (draft / "model.safetensors").write_bytes(b"other weights")
    with pytest.raises(UnknownWeights, match="for the draft model, the weight files changed"):
        weights.digests(None)
    (draft / "model.safetensors").unlink()
    with pytest.raises(UnknownWeights, match="cannot be found"):
        weights.digests(None)
