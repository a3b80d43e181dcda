"""Changes how the scheduler's process hashes a request's blocks."""

from collections.abc import Callable
from typing import Any

from vllm.utils.hashing import sha256_cbor
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine import core
from vllm.v1.request import Request
from vllm.v1.token_buffer import token_slice

from kvgrid.engine.hashing import FEW_BLOCKS, plain_block_hashes, with_lookahead

BlockHasher = Callable[[Request], list[bytes]]
"""Returns the hashes of the full blocks that a request has gained since the last call."""


def hash_adapters_by_salt(flag: str) -> None:
    """Takes an adapter's name and path out of the block hashes of a request whose salt holds its content's digest.

    The path differs between replicas, so they could share no chunk. Such a request has `flag` set to True in its
    `kv_transfer_params`.
    """
    by_name_and_path = kv_cache_utils._gen_lora_extra_hash_keys

    def adapter_keys(request: Request) -> Any:
        params = request.kv_transfer_params or {}
        if params.get(flag) is True:
            return []
        return by_name_and_path(request)

    kv_cache_utils._gen_lora_extra_hash_keys = adapter_keys


def hash_text_quickly() -> None:
    """Call it in the scheduler's process, before vLLM makes its block hasher.

    Keys need `sha256_cbor`, since its hashes are the same in every process. vLLM's own code for it is
    slower than for its default, and every prompt pays that before its first token.
    """
    core.get_request_block_hasher = quick_block_hasher


def quick_block_hasher(
    block_tokens: int, hash_function: Callable[[object], bytes], num_hash_lookahead_tokens: int = 0
) -> BlockHasher:
    """Gives the same hashes as vLLM's `get_request_block_hasher`, to which it leaves all but long, plain text."""
    lookahead = num_hash_lookahead_tokens
    by_vllm: BlockHasher = kv_cache_utils.get_request_block_hasher(block_tokens, hash_function, lookahead)
    if hash_function is not sha256_cbor:
        return by_vllm

    def extra_keys(request: Request, start: int) -> object:
        keys, _ = kv_cache_utils.generate_block_hash_extra_keys(request, start, start + block_tokens, 0)
        return keys

    def new_hashes(request: Request) -> list[bytes]:
        start = len(request.block_hashes) * block_tokens
        end = (request.num_tokens - lookahead) // block_tokens * block_tokens
        if end <= start:
            return []
        if end - start < FEW_BLOCKS * block_tokens:
            return by_vllm(request)
        if request.mm_features or extra_keys(request, end - block_tokens) is not None:
            return by_vllm(request)
        tokens = token_slice(request._all_token_ids, start, end + lookahead)
        if start > 0:
            return plain_block_hashes(request.block_hashes[-1], tokens, block_tokens, lookahead)
        # The first block is not plain: its extra keys hold the salt.
        rest = tokens[block_tokens:]
        extra = with_lookahead(extra_keys(request, 0), rest[:lookahead])
        first = kv_cache_utils.hash_block_tokens(hash_function, None, tokens[:block_tokens], extra)
        return [first, *plain_block_hashes(first, rest, block_tokens, lookahead)]

    return new_hashes
