"""The models that the stages serve. All are generated, so nothing is downloaded."""

import json
from pathlib import Path
from typing import NamedTuple

from safetensors.numpy import save_file

from benchmarks.gpu_check.options import Options
from kvgrid.paced.catalogue import named_pace
from kvgrid.paced.folder import write_model
from kvgrid.paced.tokenizer import END_TOKEN, END_TOKEN_ID, VOCABULARY_SIZE, make_tokenizer
from kvgrid_cache.types.json import JsonObject
from tests.models import LLAMA_CONFIG, _llama_weights

PACE = named_pace("h200:llama-8b")
"""The rehearsal's GPU and model. The timed model on a real GPU has the same bytes of KV a token."""
_SIMULATED_DRIVE_RATE = "2.2GB"
_TINY_LLAMA = LLAMA_CONFIG | {
    "tie_word_embeddings": False,
    "vocab_size": VOCABULARY_SIZE,
    "bos_token_id": None,
    "eos_token_id": END_TOKEN_ID,
    "pad_token_id": None,
}
_LLAMA_8B = _TINY_LLAMA | {
    "dtype": "bfloat16",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}
# Its pages are as large as Llama 8B's. float16 runs the same kernels as bfloat16, with an eighth of the rounding.
_TINY_LLAMA_ON_GPU = _TINY_LLAMA | {
    "dtype": "float16",
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
# CUDA graphs without torch.compile, which costs minutes at each start.
_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "max_cudagraph_capture_size": 64}
GPU_FLAGS = [f"--compilation-config={json.dumps(_GRAPHS)}"]


class Model(NamedTuple):
    """A model folder, and how to serve it."""

    description: str
    folder: Path
    flags: list[str]
    paced: bool = False

    def study_keys(self) -> JsonObject:
        """The options of `kvgrid bench` that select it."""
        if self.paced:
            return {"pace": PACE.name, "drive_rate": _SIMULATED_DRIVE_RATE, "engine_args": self.flags}
        return {"model": str(self.folder), "engine_args": self.flags}


def timed_model(options: Options, folder: Path) -> Model:
    """Dummy weights take as long as real ones, and load at once. They are too small to expose wrong KV."""
    if options.on_gpu:
        _write_config_and_tokenizer(folder, _LLAMA_8B)
        flags = ["--load-format=dummy", *GPU_FLAGS, *options.engine_flags]
        return Model("Llama 8B's layers, with dummy weights.", folder, flags)
    write_model(PACE, folder)
    description = f"Simulated: the paced engine {PACE.name}, and a drive of {_SIMULATED_DRIVE_RATE}/s."
    return Model(description, folder, options.engine_flags, paced=True)


def sensitive_model(options: Options, folder: Path) -> Model:
    """A tiny Llama whose random weights are large enough that wrong KV moves its logprobs."""
    config = _TINY_LLAMA_ON_GPU if options.on_gpu else _TINY_LLAMA
    write_llama(folder, config)
    # Asked for by name, async scheduling fails the start where it cannot be had. By default it would just be off.
    flags = ["--async-scheduling", f"--dtype={config['dtype']}", *(GPU_FLAGS if options.on_gpu else [])]
    description = f"A Llama of {config['num_hidden_layers']} layers with random weights, in {config['dtype']}."
    return Model(description, folder, flags + options.engine_flags)


def write_llama(folder: Path, shapes: JsonObject) -> Path:
    config = _TINY_LLAMA | shapes
    _write_config_and_tokenizer(folder, config)
    save_file(_llama_weights(config, seed=0), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _write_config_and_tokenizer(folder: Path, config: JsonObject) -> None:
    write_tokenizer(folder, config["max_position_embeddings"])
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def write_tokenizer(folder: Path, max_length: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    make_tokenizer().save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END_TOKEN,
        "model_max_length": max_length,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
