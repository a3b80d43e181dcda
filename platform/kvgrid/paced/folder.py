"""Writes the paced model: a Llama of one tiny layer, whose config carries the pace."""

import json
import os
from pathlib import Path

import msgspec
import numpy as np
from safetensors.numpy import save

from kvgrid.paced.pace import CONFIG_KEY, Pace, read_pace
from kvgrid.paced.tokenizer import CHAT_TEMPLATE, END_TOKEN, END_TOKEN_ID, VOCABULARY_SIZE, make_tokenizer
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_WIDTH = 16
_MAX_POSITIONS = 1 << 20
_PROJECTIONS = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
)
_NORMS = ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm")


def write_model(pace: Pace, folder: Path) -> None:
    """Leaves files that are already right untouched, since another engine may be reading them."""
    files = {
        "config.json": json.dumps(_config(pace), indent=2).encode(),
        "model.safetensors": _weights(),
        "tokenizer.json": make_tokenizer().to_str().encode(),
        "tokenizer_config.json": json.dumps(_tokenizer_config(), indent=2).encode(),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any((folder / name).exists() for name in files) and read_pace(str(folder)) is None:
            raise SetupError(f"{folder} holds another model. Name a new folder for the paced one.")
        for name, content in files.items():
            _replace_if_different(folder / name, content)
    except OSError as error:
        raise SetupError(f"Cannot write the paced model to {folder}: {error.strerror}.") from None


def _replace_if_different(path: Path, content: bytes) -> None:
    if path.exists() and path.read_bytes() == content:
        return
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(content)
    draft.replace(path)


def _config(pace: Pace) -> JsonObject:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": _MAX_POSITIONS,
        "vocab_size": VOCABULARY_SIZE,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": END_TOKEN_ID,
        CONFIG_KEY: msgspec.to_builtins(pace),
    }


def _tokenizer_config() -> JsonObject:
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END_TOKEN,
        "model_max_length": _MAX_POSITIONS,
        "chat_template": CHAT_TEMPLATE,
    }


def _weights() -> bytes:
    """All zeros: vLLM loads them, and never computes with them."""
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (VOCABULARY_SIZE, _WIDTH)}
    shapes |= {f"layers.0.{name}": (_WIDTH, _WIDTH) for name in _PROJECTIONS}
    shapes |= dict.fromkeys(_NORMS, (_WIDTH,))
    tensors = {f"model.{name}.weight": np.zeros(shape, np.float32) for name, shape in shapes.items()}
    return bytes(save(tensors))
