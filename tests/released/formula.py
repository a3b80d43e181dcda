"""The keys of format 1, worked out without kvgrid or vLLM, for models whose weights differ from machine to machine."""

import hashlib
import json

import cbor2

_NO_PARENT_SEED = "vllm-none-hash"


def _json_digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).digest()


def _cbor_digest(value):
    return hashlib.sha256(cbor2.dumps(value, canonical=True)).digest()


def file_digests(folder, names):
    return {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names}


def adapter_digest(folder):
    """For an engine in float32 with vLLM's default LoRA settings."""
    files = file_digests(folder, ["adapter_config.json", "adapter_model.safetensors"])
    return hashlib.sha256(json.dumps([files, ["torch.float32", False, None]]).encode()).hexdigest()


def pin_name(identity, folder, token_ids, adapter=None):
    """The name of the default tenant's pin, which is the start of the key of the prompt's last chunk.

    `identity` is what the release hashed into its namespace. The weights in `folder` take the place of its own.
    """
    namespace = _json_digest([1, identity | {"weights": file_digests(folder, identity["weights"])}])
    salt = _json_digest(["default", None, adapter_digest(adapter)] if adapter else ["default", None]).hex()
    block_tokens, blocks_per_chunk, *_ = identity["layout"]["slot"]
    end = len(token_ids) - len(token_ids) % (block_tokens * blocks_per_chunk)
    block_hash = _cbor_digest(_NO_PARENT_SEED)
    for start in range(0, end, block_tokens):
        extra = None if start else [["cache_salt", salt]]
        block_hash = _cbor_digest([block_hash, token_ids[start : start + block_tokens], extra])
    last_group = len(identity["layout"]["windows"]) - 1
    return hashlib.sha256(namespace + block_hash + last_group.to_bytes(4, "big")).hexdigest()[:16]
