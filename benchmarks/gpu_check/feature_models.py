"""A generated model for each cached feature that fits one GPU.

Attention and recurrent layers have the head sizes of published models, since a GPU's kernels take few others. All
else is tiny. A rehearsal serves the same weights.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.models import GPU_FLAGS, write_llama, write_tokenizer
from kvgrid.engine.without_gpu.report import GroupKind
from tests import model_families, model_features
from tests.models import LLAMA_CONFIG

_DRAFT_TOKENS = 3
_HEADS_OF_128 = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
_GEMMA_4_HEADS = {"num_attention_heads": 8, "head_dim": 256, "global_head_dim": 512}
# These are one rank's heads of DeepSeek V3 on eight GPUs. With larger weights, each query would see one key only.
_DEEPSEEK_HEADS = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "initializer_range": 0.04,
}
_GRANITE_HEADS = {"num_attention_heads": 2, "mamba_expand": 2, "mamba_d_state": 128}
_QWEN_3_5_HEADS = _HEADS_OF_128 | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
# vLLM would choose FlashInfer for these, which first has to compile its kernels.
_TRITON_EXPERTS = ("--moe-backend=triton",)
_TRITON_DELTA_NET = ("--gdn-prefill-backend=triton",)

_Writer = Callable[[Path], list[str]]
"""Writes a model into a folder, and returns the flags that turn its feature on."""


class Feature(NamedTuple):
    """One stage's model."""

    description: str
    write: _Writer
    kind: GroupKind = "full"
    """What its KV groups hold besides full attention."""
    has_drafter: bool = False
    gpu_flags: tuple[str, ...] = ()
    runs_on_cpu: bool = True


def write_model(feature: Feature, folder: Path, on_gpu: bool) -> list[str]:
    """Returns the engine's flags. A drafter of its own goes into a subfolder."""
    flags = [*feature.write(folder), "--async-scheduling"]
    if on_gpu:
        return [*flags, "--dtype=bfloat16", *GPU_FLAGS, *feature.gpu_flags]
    return [*flags, "--dtype=float32"]


def _fp8(folder: Path) -> list[str]:
    model_features.add_fp8_scales(write_llama(folder, _HEADS_OF_128))
    return ["--kv-cache-dtype=fp8"]


def _target(folder: Path) -> Path:
    write_llama(folder, _HEADS_OF_128)
    model_features.equalise_embeddings(folder)
    model_features.keep_four_words(folder)
    return folder


def _drafter(method: str, make: Callable[[Path, Path], Path], folder: Path) -> list[str]:
    return _speculating(method, model=str(make(folder / "draft", _target(folder))))


def _mtp(folder: Path) -> list[str]:
    model_features.add_mtp_layer(_target(folder))
    return _speculating("mtp")


def _ngram(folder: Path) -> list[str]:
    _target(folder)
    return _speculating("ngram", prompt_lookup_min=1, prompt_lookup_max=3)


def _speculating(method: str, **options: object) -> list[str]:
    config = {"method": method, "num_speculative_tokens": _DRAFT_TOKENS, **options}
    return [f"--speculative-config={json.dumps(config)}", "--per-request-spec-decode-metrics=detailed"]


def _family(make: Callable[..., Path], **shapes: object) -> _Writer:
    def write(folder: Path) -> list[str]:
        write_tokenizer(folder, LLAMA_CONFIG["max_position_embeddings"])
        make(folder, **shapes)
        return []

    return write


FEATURES = {
    "fp8": Feature("A Llama with FP8 KV, whose checkpoint has the scales.", _fp8),
    "two-block-sizes": Feature(
        "A Gemma 4, whose sliding windows have smaller blocks than its full attention.",
        _family(model_families.make_two_block_sizes, **_GEMMA_4_HEADS),
        kind="window",
    ),
    "latent": Feature("A dense DeepSeek V3.", _family(model_families.make_latent, **_DEEPSEEK_HEADS)),
    "sparse": Feature(
        "A dense DeepSeek V3.2, whose indexer picks 512 tokens.",
        _family(model_families.make_sparse, **_DEEPSEEK_HEADS, hidden_size=512, tie_word_embeddings=False),
        runs_on_cpu=False,
    ),
    "mtp": Feature("A MiMo that drafts with its MTP layer.", _mtp, has_drafter=True),
    "eagle3": Feature(
        "A Llama with an EAGLE-3 drafter.", partial(_drafter, "eagle3", model_features.make_eagle3), has_drafter=True
    ),
    "delta-net": Feature(
        "A dense Qwen3.5, with a Gated DeltaNet layer.",
        _family(model_families.make_delta_net, **_QWEN_3_5_HEADS),
        kind="recurrent",
        gpu_flags=_TRITON_DELTA_NET,
    ),
    "chunked": Feature(
        "A Llama 4, with chunked attention and experts.",
        _family(
            model_families.make_chunked_attention, **_HEADS_OF_128, intermediate_size=128, attention_chunk_size=320
        ),
        kind="window",
        gpu_flags=_TRITON_EXPERTS,
    ),
    "experts": Feature(
        "A Qwen3 with four experts a layer.",
        _family(model_families.make_experts, **_HEADS_OF_128, moe_intermediate_size=128),
        gpu_flags=_TRITON_EXPERTS,
    ),
    "eagle": Feature(
        "A Llama with an EAGLE drafter.", partial(_drafter, "eagle", model_features.make_eagle), has_drafter=True
    ),
    "draft-model": Feature(
        "A Llama with a draft model.", partial(_drafter, "draft_model", model_features.make_draft), has_drafter=True
    ),
    "ngram": Feature("A Llama that drafts from n-grams.", _ngram, has_drafter=True),
    "mamba": Feature(
        "A dense Granite 4, with a Mamba-2 layer.",
        _family(model_families.make_mamba, **_GRANITE_HEADS),
        kind="recurrent",
    ),
}
"""By the name of the stage, in order of importance."""
