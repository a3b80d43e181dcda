"""Tiny random-weight models of the families whose KV cache is not laid out like Llama's.

`shapes` replace members of a model's config, since a GPU's kernels do not take every size.
"""

import base64
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.models import CHAT_TEMPLATE, LLAMA_CONFIG, write_tokenizer

_COMMON = {key: value for key, value in LLAMA_CONFIG.items() if key not in ("architectures", "model_type")}
# A special token that SmolLM2 already has, so the vocabulary keeps its size.
_IMAGE_TOKEN = "<file_sep>"
_IMAGE_SIZE, _PATCH_SIZE = 80, 8
# vLLM keeps an image in its place among the text only if it finds a loop over `message.content`.
_CONTENT_PARTS = """}}
    {%- if message.content is string -%}
        {{ message.content }}
    {%- elif message.content -%}
        {%- for part in message.content -%}
            {{ part.text if part.type == "text" else "IMAGE" }}
        {%- endfor -%}
    {%- endif -%}""".replace("IMAGE", _IMAGE_TOKEN)


def make_sliding_window(directory: Path) -> Path:
    """Gemma-3 with three KV groups, two of which slide over 96 tokens."""
    model = _model(
        "gemma3_text",
        num_hidden_layers=3,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        sliding_window=96,
        head_dim=32,
        query_pre_attn_scalar=32,
        hidden_act=None,
        tie_word_embeddings=False,
    )
    return _save(model, directory)


def make_two_block_sizes(directory: Path, **shapes: Any) -> Path:
    """Gemma 4. A token of its full-attention layer takes half the bytes, so that layer's blocks hold twice as many."""
    model = _model(
        "gemma4_text",
        shapes,
        num_hidden_layers=3,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        sliding_window=96,
        num_key_value_heads=4,
        head_dim=32,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        global_head_dim=64,
        hidden_size_per_layer_input=0,
        hidden_act=None,
        tie_word_embeddings=False,
    )
    for name, parameter in model.named_parameters():
        if name.endswith("q_norm.weight"):  # Gemma 4 does not scale its scores, and each query would see one key only.
            parameter.data.fill_(0.25 * (32 / shapes.get("head_dim", 32)) ** 0.5)
    return _save(model, directory)


def make_chunked_attention(directory: Path, **shapes: Any) -> Path:
    """Llama 4. Two of its three layers attend only within runs of 192 tokens, and one layer has experts."""
    model = _model(
        "llama4_text",
        shapes,
        num_hidden_layers=3,
        no_rope_layers=[1, 1, 0],
        attention_chunk_size=192,
        head_dim=32,
        intermediate_size_mlp=256,
        intermediate_size=64,
        num_local_experts=4,
        interleave_moe_layer_step=2,
        tie_word_embeddings=False,
    )
    return _save(model, directory)


def make_experts(directory: Path, **shapes: Any) -> Path:
    """Qwen3 with four experts a layer, of which each token takes two."""
    model = _model("qwen3_moe", shapes, head_dim=32, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    return _save(model, directory)


def make_latent(directory: Path, **shapes: Any) -> Path:
    """A dense DeepSeek-V3. vLLM's CPU backend for MLA takes only a latent of 512 + 64."""
    model = _model(
        "deepseek_v3",
        shapes,
        first_k_dense_replace=_COMMON["num_hidden_layers"],
        num_key_value_heads=_COMMON["num_attention_heads"],
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=32,
        v_head_dim=32,
        q_lora_rank=64,
        tie_word_embeddings=False,
    )
    return _save(model, directory)


def make_sparse(directory: Path, **shapes: Any) -> Path:
    """A dense DeepSeek-V3.2, whose attention reads only the 512 tokens that its indexer picks. It needs a GPU."""
    layers = _COMMON["num_hidden_layers"]
    return _save(_model("deepseek_v32", shapes, first_k_dense_replace=layers, index_topk=512), directory)


def make_mamba(directory: Path, **shapes: Any) -> Path:
    """A dense Granite 4: one Mamba-2 layer, then one of attention."""
    model = _model(
        "granitemoehybrid",
        shapes,
        layer_types=["mamba", "attention"],
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=256,
        attention_multiplier=32**-0.5,
        position_embedding_type="rope",
        mamba_n_heads=4,
        mamba_expand=1,
        mamba_d_state=16,
        mamba_chunk_size=64,
    )
    return _save(_lengthen_memory(model), directory)


def make_delta_net(directory: Path, **shapes: Any) -> Path:
    """A dense Qwen3.5: one Gated DeltaNet layer, then one of attention."""
    model = _model(
        "qwen3_5_text",
        shapes,
        layer_types=["linear_attention", "full_attention"],
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
    )
    return _save(_lengthen_memory(model), directory)


def make_vision(directory: Path) -> Path:
    """LLaVA, in which an image takes 100 tokens."""
    import torch
    import transformers

    directory.mkdir(parents=True, exist_ok=True)
    template = CHAT_TEMPLATE.replace('~ (message.content or "") }}', _CONTENT_PARTS)
    write_tokenizer(directory, _COMMON["max_position_embeddings"], template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        directory, extra_special_tokens={"image_token": _IMAGE_TOKEN}
    )
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": _IMAGE_SIZE}, crop_size=_IMAGE_SIZE),
        tokenizer,
        patch_size=_PATCH_SIZE,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    ).save_pretrained(directory)

    clip = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=LLAMA_CONFIG | {"tie_word_embeddings": False},
        vision_config=transformers.CLIPVisionConfig(image_size=_IMAGE_SIZE, patch_size=_PATCH_SIZE, **clip),
        image_token_index=tokenizer.image_token_id,
        image_seq_length=(_IMAGE_SIZE // _PATCH_SIZE) ** 2,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(directory)
    # vLLM wants the names in published checkpoints, which have a level that Transformers 5 leaves out.
    file = directory / "model.safetensors"
    weights = {name.replace("vision_tower.", "vision_tower.vision_model."): w for name, w in load_file(file).items()}
    save_file(weights, file, metadata={"format": "pt"})
    return directory


def image_url(seed: int) -> str:
    from PIL import Image

    png = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)).save(png, "PNG")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def make_adapter(directory: Path, base_model_dir: Path, seed: int) -> Path:
    """A LoRA adapter in PEFT's format, for the language model of `make_vision`."""
    text = json.loads((base_model_dir / "config.json").read_text())["text_config"]
    rank, random, weights = 8, np.random.default_rng(seed), {}
    heads = {"q_proj": text["num_attention_heads"]} | dict.fromkeys(["k_proj", "v_proj"], text["num_key_value_heads"])
    for layer in range(text["num_hidden_layers"]):
        for name, count in heads.items():
            prefix = f"base_model.model.model.language_model.layers.{layer}.self_attn.{name}"
            for half, shape in (("A", (rank, text["hidden_size"])), ("B", (count * text["head_dim"], rank))):
                weights[f"{prefix}.lora_{half}.weight"] = random.standard_normal(shape, np.float32) * np.float32(0.15)

    directory.mkdir(parents=True, exist_ok=True)
    save_file(weights, directory / "adapter_model.safetensors", metadata={"format": "pt"})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(heads), "bias": "none"}
    (directory / "adapter_config.json").write_text(json.dumps(config, indent=2))
    return directory


def _model(model_type: str, shapes: dict[str, Any] | None = None, **overrides: Any) -> Any:
    """An override of None drops a common setting."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {key: value for key, value in (_COMMON | overrides | (shapes or {})).items() if value is not None}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))


def _lengthen_memory(model: Any) -> Any:
    """As initialised, a recurrent state forgets within a few tokens, and a wrong one would go unnoticed."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-5)
        elif name.endswith("dt_bias"):
            parameter.data.fill_(-1)
        elif name.endswith("conv1d.weight"):
            parameter.data.normal_(0, 0.5)
    return model


def _save(model: Any, directory: Path) -> Path:
    """A directory that has a tokenizer keeps it, and nothing is downloaded then."""
    model.save_pretrained(directory)
    if not (directory / "tokenizer.json").exists():
        write_tokenizer(directory, _COMMON["max_position_embeddings"])
    return directory
