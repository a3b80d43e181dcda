"""Asks the installed kvgrid for the digests that name stored chunks.

When an internal name changes, change the calls here. The inputs and the recorded results must stay as they are.
"""

from contextlib import ExitStack
from types import SimpleNamespace
from typing import NamedTuple

from kvgrid.config.settings import ModelSettings
from kvgrid.messages import Geometry
from kvgrid.weights import digest_files, model_files
from kvgrid_cache.types.groups import Groups
from kvgrid_cache.types.keys import engine_salt, model_tag, namespace_digest, tenant_tag

CBOR_BOUNDARIES = [0, 23, 24, 255, 256, 65535, 65536, 2**32 - 1]
"""CBOR, which vLLM hashes, writes an integer in 1, 2, 3 or 5 bytes."""
_MODEL_FILES = [
    *("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "extra.pt", "consolidated.pth", "model.gguf", "modeling_custom.py"),
    *("hf_quant_config.json", "quantize_config.json", "preprocessor_config.json", "adapter_config.json"),
    *("config.json", "generation_config.json", "tokenizer.json", "README.md", "original/consolidated.00.pth"),
]


def _counting(count):
    return [position * 7919 % 150_000 for position in range(count)]


class Prompt(NamedTuple):
    """A prompt, who sends it, and the shape of the engine's chunks."""

    token_ids: list = _counting(520)
    tenant: str = "default"
    cache_salt: str | None = None
    adapter: str | None = None
    windows: tuple = (None,)
    block_tokens: int = 16
    chunk_tokens: int = 256
    images: tuple = ()
    """The start, end and name of each."""


PROMPTS = {
    "plain": Prompt(),
    "one token short of a chunk": Prompt(_counting(511)),
    "whole chunks": Prompt(_counting(512)),
    "long": Prompt(_counting(5000)),
    "tenant": Prompt(tenant="acme"),
    "cache salt": Prompt(cache_salt="pepper"),
    "tenant and cache salt beyond ASCII": Prompt(tenant="bücher", cache_salt='盐 "\\'),
    "adapter": Prompt(adapter="ad" * 32),
    "adapter, tenant and cache salt": Prompt(tenant="acme", cache_salt="pepper", adapter="ad" * 32),
    "three KV groups": Prompt(windows=(2, 2, None), chunk_tokens=64),
    "recurrent state": Prompt(_counting(1100), windows=(1, None), block_tokens=528, chunk_tokens=528),
    "images": Prompt(images=((0, 100, "1a" * 32), (104, 400, "2b" * 32))),
    "every size of token id": Prompt(CBOR_BOUNDARIES * 64),
    **{f"token id {token}": Prompt([token] * 256) for token in CBOR_BOUNDARIES},
    # The length of a block is a CBOR integer too.
    **{f"blocks of {size}": Prompt(block_tokens=size, chunk_tokens=256) for size in (1, 32, 256)},
}
ENGINE_ARGS = {
    "default": {},
    "bfloat16": {"dtype": "bfloat16"},
    "tensor parallel": {"tensor_parallel_size": 2},
    "dummy weights": {"load_format": "dummy", "seed": 1},
    "length-dependent RoPE": {
        "max_model_len": 4096,
        "hf_overrides": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    },
}


def chunk_keys(prompt, namespace):
    from kvgrid.engine import hashing

    salt = engine_salt(prompt.tenant, prompt.cache_salt, prompt.adapter)
    media = [hashing.Media(*image) for image in prompt.images]
    hashes = hashing.block_hashes(prompt.token_ids, prompt.block_tokens, salt, media=media)
    geometry = Geometry(bytes.fromhex(namespace), prompt.block_tokens, prompt.chunk_tokens, 1, Groups(prompt.windows))
    return [key.hex() for key in hashing.chunk_keys(hashes, geometry)]


def namespace(model, layout, engine_args):
    """`layout` is what the connector of a running engine reports."""
    from vllm import AsyncEngineArgs

    from kvgrid.engine.arguments import parse_arguments
    from kvgrid.engine.identity import cache_identity

    settings = ModelSettings(model=str(model), engine_args=engine_args)
    config = AsyncEngineArgs.from_cli_args(parse_arguments(settings)).create_engine_config()
    return namespace_digest(cache_identity(config, layout, weights_digest(model))).hex()


def weights_digest(model, cache_dir=None):
    return digest_files(model_files(ModelSettings(model=str(model))), cache_dir)


def adapter_digest(folder):
    from kvgrid.engine.adapters import copy_adapters

    module = SimpleNamespace(name="adapter", path=str(folder))
    config = SimpleNamespace(lora_dtype="torch.float32", enable_tower_connector_lora=False, target_modules=None)
    with ExitStack() as resources:
        return copy_adapters([module], config, resources)["adapter"].digest


def tags(namespace):
    """A stored chunk carries these, so that a tenant or a model can be purged."""
    return {"tenant": tenant_tag("acme").hex(), "model": model_tag(bytes.fromhex(namespace)).hex()}


def write_model_files(folder):
    """Every kind of file that is part of the weights digest, and some that are not."""
    return _write_files(folder, _MODEL_FILES)


def write_adapter_files(folder):
    return _write_files(folder, ["adapter_config.json", "adapter_model.safetensors", "README.md"])


def _write_files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the content of {name}")
    return folder
