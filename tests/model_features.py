"""Tiny random-weight models for FP8 KV and for speculative decoding, written without importing PyTorch."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.models import LLAMA_CONFIG, make_tiny_llama

KEY_SCALE = 0.03
VALUE_SCALE = 0.005
"""Small enough that the largest values saturate, so a scale that is ignored moves the logprobs."""
_EMBEDDING_RMS = LLAMA_CONFIG["initializer_range"]


def make_fp8_scales(directory: Path) -> Path:
    """A Llama whose checkpoint holds static scales for an FP8 KV cache, in the format of compressed-tensors."""
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
    quantization = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": scheme}
    make_tiny_llama(directory, quantization_config=quantization | {"config_groups": {}})
    weights = _load(directory)
    for layer in range(LLAMA_CONFIG["num_hidden_layers"]):
        weights[f"model.layers.{layer}.self_attn.k_scale"] = np.array([KEY_SCALE], np.float32)
        weights[f"model.layers.{layer}.self_attn.v_scale"] = np.array([VALUE_SCALE], np.float32)
    return _save(weights, directory)


def make_target(directory: Path) -> Path:
    """A Llama whose embeddings all have the same length, so that `make_eagle` can imitate it."""
    make_tiny_llama(directory, tie_word_embeddings=False)
    weights = _load(directory)
    embeddings = weights["model.embed_tokens.weight"]
    rms = np.sqrt(np.square(embeddings).mean(1, keepdims=True))
    weights["model.embed_tokens.weight"] = embeddings / rms * np.float32(_EMBEDDING_RMS)
    return _save(weights, directory)


def make_draft(directory: Path, target: Path) -> Path:
    """A draft model that guesses most of the tokens of `make_target`, but not all: one of its matrices is weaker."""
    shutil.copytree(target, directory)
    weights = _load(directory)
    weights["model.layers.1.mlp.down_proj.weight"] *= np.float32(0.8)
    return _save(weights, directory)


def make_eagle(directory: Path, target: Path) -> Path:
    """An EAGLE drafter that guesses most of the tokens of `make_target`, but only if its own KV is right.

    Random weights would never guess right, and then no test could see wrong KV. So this drafter is a copy of the
    target that ignores the target's hidden states. It reads every token but the first, each one position early.
    """
    directory.mkdir(parents=True, exist_ok=True)
    config = json.loads((target / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config, indent=2))
    weights = {name.removeprefix("model."): weight for name, weight in _load(target).items() if ".layers." in name}
    weights["fc.weight"] = np.eye(config["hidden_size"], 2 * config["hidden_size"], dtype=np.float32)
    # EAGLE's first layer has no input norm. For embeddings of one length, that norm is a constant factor.
    del weights["layers.0.input_layernorm.weight"]
    for projection in ("q_proj", "k_proj", "v_proj"):
        name = f"layers.0.self_attn.{projection}.weight"
        weights[name] = weights[name] / np.float32(_EMBEDDING_RMS)
    return _save(weights, directory)


def _load(directory: Path) -> dict[str, np.ndarray]:
    return {name: weight.copy() for name, weight in load_file(directory / "model.safetensors").items()}


def _save(weights: dict[str, np.ndarray], directory: Path) -> Path:
    save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})
    return directory
