"""Stands in for a model's attention: it writes made-up KV into a rank's real pages, and checks what it would read.

Each 32-bit word depends on the whole prefix up to its token, on the layer, on the rank's shard and on its place within
the token's KV. So a word from any other token, prompt, layer, group or rank differs, and no word is zero.
"""

import zlib
from array import array

import numpy as np
import torch
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.kv_cache_interface import group_kernel_blocks

from tests.large_models.outcomes import Page

NULL_BLOCK = 0


def prefix_digests(token_ids):
    """For each token, a digest of the prefix that ends with it."""
    digests = []
    digest = 0
    for token_id in token_ids:
        digest = zlib.crc32(array("I", [token_id]), digest)
        digests.append(digest)
    return np.array(digests, np.uint32)


def layers_of(worker):
    groups = enumerate(worker.kv_cache_config.kv_cache_groups)
    return [
        (RecurrentLayer if is_mamba_group(group) else AttentionLayer)(worker, number, name)
        for number, group in groups
        for name in group.layer_names
    ]


class Layer:
    """One layer on one worker. Its pages hold entries: the KV of a token or of a few, or a recurrent state."""

    def __init__(self, worker, group, name):
        self.worker = worker.rank
        self.group = group
        self.name = name
        kv_group = worker.kv_cache_config.kv_cache_groups[group]
        self._spec = kv_group.kv_cache_specs[name]
        self._params = kv_group.manager_config.params
        self._block_tokens = kv_group.block_size
        config = worker.vllm_config
        is_draft = config.compilation_config.static_forward_context[name].is_draft_layer
        self._lookahead = config.num_hash_lookahead_tokens if is_draft else 0

        pages = group_kernel_blocks(worker.kv_caches[name], worker.kv_cache_config.num_blocks)
        if pages.dim() == 4:
            pages = pages.unsqueeze(1)
        self.words = pages.view(torch.int32).numpy().view(np.uint32)
        """By block, kernel block, head, entry and word."""
        _, self._kernel_blocks, heads, self._kernel_entries, words = self.words.shape
        self._multipliers = np.arange(1, 2 * heads * words, 2, dtype=np.uint32).reshape(heads, words)

        # Ranks beyond the number of KV heads hold copies, as all ranks do of latent attention.
        ranks = config.parallel_config.tensor_parallel_size
        shards = min(getattr(self._spec, "max_tp_shards", None) or ranks, ranks)
        shard = worker.rank_in_stage * shards // ranks
        self._seed = np.uint32(zlib.crc32(f"{name} {group} {shard}".encode()))

    def _write(self, table, entries, digests):
        blocks, kernel_blocks, places = self._locate(table, entries)
        real = blocks != NULL_BLOCK
        self.words[blocks[real], kernel_blocks[real], :, places[real]] = self._content(digests[real])

    def _check(self, table, entries, digests):
        """The pages that hold these entries, each with whether it is right."""
        blocks, kernel_blocks, places = self._locate(table, entries)
        is_right = (self.words[blocks, kernel_blocks, :, places] == self._content(digests)).all(axis=(1, 2))
        indices = entries // (self._kernel_blocks * self._kernel_entries)
        wrong = set(indices[~is_right].tolist())
        return {Page(self.worker, self.group, self.name, index): index not in wrong for index in set(indices.tolist())}

    def _locate(self, table, entries):
        indices, in_block = np.divmod(entries, self._kernel_blocks * self._kernel_entries)
        return np.array(table)[indices], *np.divmod(in_block, self._kernel_entries)

    def _content(self, digests):
        return ((digests ^ self._seed) | 1)[:, None, None] * self._multipliers


class AttentionLayer(Layer):
    """Has an entry for each token, or for each run of tokens if the layer compresses them."""

    def compute(self, table, digests, start, end):
        self._write(table, *self._entries(digests, start, end))

    def check(self, table, digests, next_token):
        """Checks all that attention may read for the token at this position. Sparse attention may choose any of it."""
        first = 0
        if window := getattr(self._params, "sliding_window", None):
            first = max(0, next_token - window + 1)
        if chunk := getattr(self._params, "attention_chunk_size", None):
            first = next_token - next_token % chunk
        return self._check(table, *self._entries(digests, first, next_token))

    def _entries(self, digests, start, end):
        tokens_per_entry = self._spec.tokens_per_state
        entries = np.arange(start // tokens_per_entry, end // tokens_per_entry)
        last_tokens = (entries + 1) * tokens_per_entry - 1
        return entries, digests[last_tokens + self._lookahead]


class RecurrentLayer(Layer):
    """Leaves its state in the block of a step's last token."""

    def compute(self, table, digests, start, end):
        ends = [end]
        last_boundary = (end - 1) // self._block_tokens * self._block_tokens
        if self._params.num_prefill_checkpoint_blocks and last_boundary > start:
            ends.append(last_boundary)  # such a kernel also saves the state at the last boundary that it passes
        self._write(table, *self._states(digests, ends))

    def check(self, table, digests, next_token):
        return self._check(table, *self._states(digests, [next_token]))

    def _states(self, digests, ends):
        last_tokens = np.array(ends) - 1
        return last_tokens // self._block_tokens, digests[last_tokens]
