"""Tiny random-weight models, written without importing PyTorch or Transformers."""

import hashlib
import json
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.numpy import save_file

TOKENIZER_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"

LLAMA_CONFIG: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 256,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    # Large enough that wrong KV moves the logprobs; the usual 0.02 hides it.
    "initializer_range": 0.1,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": True,
    "vocab_size": 49152,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}

LATENT_CONFIG: dict[str, Any] = LLAMA_CONFIG | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 2,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    # vLLM's CPU backend for latent attention takes only a latent of 512 + 64.
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "tie_word_embeddings": False,
}

# Tool calls use the tags that vLLM's `hermes` parser reads.
CHAT_TEMPLATE = r"""
{%- if persona -%}
    {{ "<|im_start|>system\nAnswer as " ~ persona ~ ".<|im_end|>\n" }}
{%- endif -%}
{%- if tools -%}
    {{ "<|im_start|>system\nTools on offer:" }}
    {%- for tool in tools -%}
        {{ "\n" ~ (tool | tojson) }}
    {%- endfor -%}
    {{ "<|im_end|>\n" }}
{%- endif -%}
{%- for message in messages -%}
    {{ "<|im_start|>" ~ message.role ~ "\n" ~ (message.content or "") }}
    {%- for call in message.tool_calls or [] -%}
        {{ "<tool_call>" ~ ({"name": call.function.name, "arguments": call.function.arguments} | tojson) }}
        {{- "</tool_call>" }}
    {%- endfor -%}
    {{ "<|im_end|>\n" }}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{ "<|im_start|>assistant\n" }}
{%- endif -%}
""".strip()


def make_tiny_llama(directory: Path, *, seed: int = 0, **config_overrides: Any) -> Path:
    """Writes a two-layer Llama with SmolLM2's tokenizer into `directory`, and returns that directory."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    config = LLAMA_CONFIG | config_overrides
    (directory / "config.json").write_text(json.dumps(config, indent=2))
    save_file(_llama_weights(config, seed), directory / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(directory, config["max_position_embeddings"])
    return directory


def make_tiny_latent(directory: Path) -> Path:
    """A dense DeepSeek-V3, whose weights are the same bytes with every version of PyTorch and Transformers."""
    make_tiny_llama(directory, **LATENT_CONFIG)
    weights = _llama_weights(LATENT_CONFIG, seed=0)
    weights = {name: weight for name, weight in weights.items() if ".self_attn." not in name}
    save_file(weights | _latent_attention(LATENT_CONFIG), directory / "model.safetensors", metadata={"format": "pt"})
    return directory


def write_tokenizer(directory: Path, max_length: int, chat_template: str = CHAT_TEMPLATE) -> None:
    shutil.copyfile(_tokenizer_file("tokenizer.json"), directory / "tokenizer.json")
    tokenizer_config = json.loads(_tokenizer_file("tokenizer_config.json").read_text())
    tokenizer_config |= {"chat_template": chat_template, "model_max_length": max_length}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2))


def _tokenizer_file(name: str) -> Path:
    """Prefers the local copy, so that tests use the network once at most."""
    try:
        return Path(hf_hub_download(TOKENIZER_REPO, name, local_files_only=True))
    except LocalEntryNotFoundError:
        return Path(hf_hub_download(TOKENIZER_REPO, name))


def _llama_weights(config: dict[str, Any], seed: int) -> dict[str, np.ndarray]:
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_size = config.get("head_dim", hidden // heads)
    query_width, key_width = heads * head_size, config["num_key_value_heads"] * head_size
    projections = {
        "self_attn.q_proj": (query_width, hidden),
        "self_attn.k_proj": (key_width, hidden),
        "self_attn.v_proj": (key_width, hidden),
        "self_attn.o_proj": (hidden, query_width),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    matrices, norms = {"model.embed_tokens": (config["vocab_size"], hidden)}, ["model.norm"]
    for layer in range(config["num_hidden_layers"]):
        matrices |= {f"model.layers.{layer}.{name}": shape for name, shape in projections.items()}
        norms += [f"model.layers.{layer}.input_layernorm", f"model.layers.{layer}.post_attention_layernorm"]
    if not config["tie_word_embeddings"]:
        matrices["lm_head"] = (config["vocab_size"], hidden)

    deviation = config["initializer_range"]
    weights = {name: _uniform(f"{seed}/{name}", shape, deviation) for name, shape in matrices.items()}
    weights |= {name: np.ones(hidden, np.float32) for name in norms}
    return {f"{name}.weight": weight for name, weight in weights.items()}


def _latent_attention(config: dict[str, Any]) -> dict[str, np.ndarray]:
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    query_rank = config["q_lora_rank"]
    latent = config["kv_lora_rank"]
    projections = {
        "q_a_proj": (query_rank, hidden),
        "q_b_proj": (heads * (config["qk_nope_head_dim"] + config["qk_rope_head_dim"]), query_rank),
        "kv_a_proj_with_mqa": (latent + config["qk_rope_head_dim"], hidden),
        "kv_b_proj": (heads * (config["qk_nope_head_dim"] + config["v_head_dim"]), latent),
        "o_proj": (hidden, heads * config["v_head_dim"]),
    }
    weights = {}
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.self_attn"
        for name, shape in projections.items():
            weights[f"{prefix}.{name}.weight"] = _uniform(f"{prefix}.{name}", shape, config["initializer_range"])
        weights[f"{prefix}.q_a_layernorm.weight"] = np.ones(query_rank, np.float32)
        weights[f"{prefix}.kv_a_layernorm.weight"] = np.ones(latent, np.float32)
    return weights


def _uniform(seed: str, shape: tuple[int, ...], deviation: float) -> np.ndarray:
    """Random numbers that are the same bytes on every machine, because a released cache is keyed by their digest.

    NumPy's generators would not do: their output may change with NumPy's version and with the C library's logarithm.
    """
    integers = np.frombuffer(hashlib.shake_128(seed.encode()).digest(2 * math.prod(shape)), "<i2")
    step = np.float32(deviation * math.sqrt(3) / 2**15)
    return (integers.astype(np.float32) * step).reshape(shape)
