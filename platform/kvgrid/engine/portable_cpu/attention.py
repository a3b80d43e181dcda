"""Causal paged attention, full, chunked or sliding-window, over a cache of [block, head, token, key + value]."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout, KVCacheSpec

from kvgrid.engine.portable_cpu import fp8

BLOCK_SIZE = 16
QUERY_TILE = 256
"""Queries that need a mask go this many at a time, which keeps the mask small and skips most keys it would hide."""


class PagedBackend(AttentionBackend):
    """Describes this attention to vLLM. Its name and layout are part of the cache's namespace."""

    forward_includes_kv_cache_update = False
    supported_dtypes = (torch.float32, torch.bfloat16, torch.float16)
    supported_kv_cache_dtypes = ("auto", "bfloat16", "float16", *fp8.FORMATS)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[MultipleOf]:
        return [MultipleOf(BLOCK_SIZE)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """The size that GPU engines use, so that prefixes are cached at the same points."""
        return BLOCK_SIZE

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @staticmethod
    def get_impl_cls() -> type["PagedAttention"]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type["BatchBuilder"]:
        return BatchBuilder


@dataclass
class Batch:
    """The sequences of one step. It has no slots, because vLLM's chunked attention adds a member to it."""

    query_starts: Tensor
    lengths: Tensor
    block_tables: Tensor


class BatchBuilder(AttentionMetadataBuilder):
    """Picks what `PagedAttention` needs from vLLM's common metadata."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # Abstract in the base class.
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        common = common_attn_metadata
        return Batch(common.query_start_loc, common.seq_lens[: common.num_reqs], common.block_table_tensor)


class PagedAttention(AttentionImpl):
    """Computes one layer's attention, a sequence at a time, with PyTorch's `scaled_dot_product_attention`."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **unused: object,
    ) -> None:
        if alibi_slopes is not None or logits_soft_cap or sinks is not None:
            raise NotImplementedError("The portable CPU platform has no ALiBi, attention soft cap or attention sinks")
        if attn_type != AttentionType.DECODER:
            raise NotImplementedError("The portable CPU platform runs decoder-only models")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads  # vLLM reads it when it describes the layer
        self.head_size = head_size
        self.scale = scale
        self.window = sliding_window
        self._codec = fp8.Fp8Codec(kv_cache_dtype) if kv_cache_dtype in fp8.FORMATS else None

    def do_kv_cache_update(
        self, layer: AttentionLayer, key: Tensor, value: Tensor, cache: Tensor, slots: Tensor
    ) -> None:
        if not cache.numel():  # Memory profiling runs before the cache exists.
            return
        block_size = cache.shape[2]
        slots = slots.clamp_min(0)  # Padding has slot -1. Send it to the null block, which no sequence reads.
        tokens = torch.cat([key, value], -1)[: len(slots)]
        if self._codec is not None:
            tokens = self._codec.encode(layer, tokens)
        cache[slots // block_size, :, slots % block_size] = tokens

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        batch: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if batch is None:
            return output.zero_()
        starts = batch.query_starts.tolist()
        for row, length in enumerate(batch.lengths.tolist()):
            start = starts[row]
            end = starts[row + 1]
            window = self.window or length
            # Blocks behind the window may already be freed, so they are never read.
            first_query = length - (end - start)
            first = max(0, first_query - window + 1)
            cached = _read(cache, batch.block_tables[row], first, length)
            if self._codec is not None:
                cached = self._codec.decode(layer, cached, query.dtype)
            keys, values = cached.split(self.head_size, -1)
            queries = query[start:end].transpose(0, 1)[None]
            output[start:end] = self._attend(queries, keys, values, window)[0].transpose(0, 1)
        return output

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        """All are [1, head, token, channel], and the queries belong to the last tokens."""
        count = queries.shape[2]
        length = keys.shape[2]
        if count == 1:
            # One token sees every key, so heads that share keys can pose as tokens and read them once.
            grouped = queries.reshape(1, keys.shape[1], -1, self.head_size)
            return scaled_dot_product_attention(grouped, keys, values, scale=self.scale).flatten(1, 2)[:, :, None]
        if count == length <= window:
            return scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=self.scale, enable_gqa=True
            )

        tiles = []
        start = length - count
        for tile in queries.split(QUERY_TILE, 2):
            first = max(0, start - window + 1)
            end = start + tile.shape[2]
            mask = _band_mask(end - start, end - first, window, tile.dtype)
            attended = scaled_dot_product_attention(
                tile, keys[:, :, first:end], values[:, :, first:end], attn_mask=mask, scale=self.scale, enable_gqa=True
            )
            tiles.append(attended)
            start = end
        return torch.cat(tiles, 2)


def _read(cache: Tensor, block_table: Tensor, first: int, end: int) -> Tensor:
    """Copies out a sequence's tokens from `first` up to `end`, as [1, head, token, key + value]."""
    _, heads, block_size, width = cache.shape
    blocks = block_table[first // block_size : (end - 1) // block_size + 1]
    if cache.is_contiguous():  # Then one copy can both gather the blocks and put the heads first.
        rows = blocks * heads + torch.arange(heads)[:, None]
        tokens = cache.view(-1, block_size * width).index_select(0, rows.flatten()).view(heads, -1, width)
    else:
        tokens = cache.index_select(0, blocks).transpose(0, 1).flatten(1, 2)
    return tokens[None].narrow(2, first % block_size, end - first)


def _band_mask(count: int, length: int, window: int, dtype: torch.dtype) -> Tensor:
    """An additive mask that shows each of the last `count` tokens itself and the `window - 1` tokens before it."""
    mask = torch.zeros(count, length, dtype=dtype)
    # Only the two ends of a row can be hidden, and neither is wider than `count` columns.
    hidden = torch.full((count, count), -torch.inf, dtype=dtype)
    mask[:, -count:] += hidden.triu(1)
    mask[:, :count] += hidden.tril(length - count - window)
    return mask
