"""Tiny random-weight models for FP8 KV and for speculative decoding, written without importing PyTorch."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.models import LLAMA_CONFIG, _uniform, make_tiny_llama

KEY_SCALE = 0.03
VALUE_SCALE = 0.005
"""Small enough that the largest values saturate, so a scale that is ignored moves the logprobs."""
_EMBEDDING_RMS = LLAMA_CONFIG["initializer_range"]
_FIRST_WORD = 1000
_WORD_PAIRS = 2


def make_fp8_scales(directory: Path) -> Path:
    return add_fp8_scales(make_tiny_llama(directory))


def add_fp8_scales(directory: Path) -> Path:
    """Gives a Llama's checkpoint static scales for an FP8 KV cache, in the format of compressed-tensors."""
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
    quantization = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": scheme}
    config = _config(directory) | {"quantization_config": quantization | {"config_groups": {}}}
    _save_config(config, directory)
    weights = _load(directory)
    for layer in range(config["num_hidden_layers"]):
        weights[f"model.layers.{layer}.self_attn.k_scale"] = np.array([KEY_SCALE], np.float32)
        weights[f"model.layers.{layer}.self_attn.v_scale"] = np.array([VALUE_SCALE], np.float32)
    return _save(weights, directory)


def make_target(directory: Path) -> Path:
    return equalise_embeddings(make_tiny_llama(directory, tie_word_embeddings=False))


def equalise_embeddings(directory: Path) -> Path:
    """Gives all of a Llama's embeddings the same length, so that `make_eagle` can imitate it."""
    weights = _load(directory)
    embeddings = weights["model.embed_tokens.weight"]
    rms = np.sqrt(np.square(embeddings).mean(1, keepdims=True))
    weights["model.embed_tokens.weight"] = embeddings / rms * np.float32(_EMBEDDING_RMS)
    return _save(weights, directory)


def keep_four_words(directory: Path) -> Path:
    """Leaves a Llama only four likeliest tokens, so that n-grams recur and a random drafter is often right.

    Their rows in the output layer are pairs of opposites, so one of them always beats all other tokens' logit of 0.
    """
    weights = _load(directory)
    pairs = weights["lm_head.weight"][:_WORD_PAIRS]
    weights["lm_head.weight"] = np.zeros_like(weights["lm_head.weight"])
    weights["lm_head.weight"][_FIRST_WORD : _FIRST_WORD + 2 * _WORD_PAIRS] = np.concatenate([pairs, -pairs])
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
    config = _config(target)
    _save_config(config, directory)
    weights = {name.removeprefix("model."): weight for name, weight in _load(target).items() if ".layers." in name}
    weights["fc.weight"] = np.eye(config["hidden_size"], 2 * config["hidden_size"], dtype=np.float32)
    # EAGLE's first layer has no input norm. For embeddings of one length, that norm is a constant factor.
    del weights["layers.0.input_layernorm.weight"]
    for projection in ("q_proj", "k_proj", "v_proj"):
        name = f"layers.0.self_attn.{projection}.weight"
        weights[name] = weights[name] / np.float32(_EMBEDDING_RMS)
    return _save(weights, directory)


def make_eagle3(directory: Path, target: Path) -> Path:
    """An EAGLE-3 drafter with random weights. Its KV depends on the next token and on three of the target's states."""
    config = _config(target)
    hidden = config["hidden_size"]
    members = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    _save_config(config | members | {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}, directory)
    of_target = _load(target)
    weights = _new_layer(of_target, "midlayer.")
    for projection in ("q_proj", "k_proj", "v_proj"):  # they read an embedding and a state, side by side
        name = f"midlayer.self_attn.{projection}.weight"
        weights[name] = _random(name, len(weights[name]), 2 * hidden)
    weights["fc.weight"] = _random("fc", hidden, 3 * hidden)
    weights["midlayer.hidden_norm.weight"] = np.ones(hidden, np.float32)
    weights["norm.weight"] = np.ones(hidden, np.float32)
    weights["lm_head.weight"] = of_target["lm_head.weight"]
    return _save(weights, directory)


def add_mtp_layer(directory: Path) -> Path:
    """Turns a Llama into a MiMo, which is a Qwen2 with one more layer that predicts the token after the next."""
    members = {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", "num_nextn_predict_layers": 1}
    config = _config(directory) | members
    _save_config(config, directory)
    hidden = config["hidden_size"]
    prefix = "model.mtp_layers.0."
    weights = _load(directory)
    weights |= _new_layer(weights, prefix)
    weights[f"{prefix}input_proj.weight"] = _random("input_proj", hidden, 2 * hidden)
    for norm in ("token_layernorm", "hidden_layernorm", "final_layernorm"):
        weights[f"{prefix}{norm}.weight"] = np.ones(hidden, np.float32)
    for name in list(weights):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            weights[name.removesuffix("weight") + "bias"] = np.zeros(len(weights[name]), np.float32)
    return _save(weights, directory)


def _new_layer(weights: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Has the shapes and the norms of the model's first layer, and other random matrices."""
    layer = {}
    for name, weight in weights.items():
        if name.startswith("model.layers.0."):
            new_name = name.replace("model.layers.0.", prefix)
            layer[new_name] = weight.copy() if weight.ndim == 1 else _random(new_name, *weight.shape)
    return layer


def _random(seed: str, rows: int, columns: int) -> np.ndarray:
    return _uniform(seed, (rows, columns), LLAMA_CONFIG["initializer_range"])


def _config(directory: Path) -> dict[str, Any]:
    return json.loads((directory / "config.json").read_text())


def _save_config(config: dict[str, Any], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config, indent=2))


def _load(directory: Path) -> dict[str, np.ndarray]:
    return {name: weight.copy() for name, weight in load_file(directory / "model.safetensors").items()}


def _save(weights: dict[str, np.ndarray], directory: Path) -> Path:
    save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})
    return directory
