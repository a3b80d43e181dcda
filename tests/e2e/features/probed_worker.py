"""The worker of these tests' engines. It spoils restored pages, or saves a drafter's KV, while a file says so."""

import json
import os
from pathlib import Path

import numpy as np
from vllm.distributed import get_tp_group

from kvgrid.engine.portable_cpu.worker import PortableWorker


def _directory():
    return Path(os.environ["KVT_FAULTS"])


def _orders():
    try:
        return json.loads((_directory() / "probe.json").read_text())
    except FileNotFoundError:
        return {}


class ProbedWorker(PortableWorker):
    """A request is new in its first step, which comes after its restore has ended."""

    def execute_model(self, step):
        self._new_requests = step.scheduled_new_reqs
        blank = _orders().get("blank")
        if blank and get_tp_group().is_last_rank:
            for request in self._new_requests:
                self._blank(request, **blank)
        return super().execute_model(step)

    def sample_tokens(self, *arguments):
        output = super().sample_tokens(*arguments)  # the drafter runs here
        if name := _orders().get("save_draft_kv"):
            for request in self._new_requests:
                np.save(_directory() / name, self._draft_kv(request))
        return output

    def _blank(self, request, layer, is_draft, pages):
        """Zeroes the last `pages` restored pages of one layer, on one rank."""
        for attention, block_tokens, blocks in self._layers(request):
            if f".layers.{layer}." in attention.layer_name and attention.is_draft_layer == is_draft:
                restored = blocks[: request.num_computed_tokens // block_tokens]
                attention.kv_cache[restored[-pages:]] = 0

    def _draft_kv(self, request):
        """The prompt's KV, as [layer, token, head, key + value]."""
        drafts = [(attention, blocks) for attention, _, blocks in self._layers(request) if attention.is_draft_layer]
        layers = [attention.kv_cache[blocks].transpose(1, 2).flatten(0, 1) for attention, blocks in drafts]
        return np.stack([layer[: len(request.prompt_token_ids)].numpy() for layer in layers])

    def _layers(self, request):
        groups = self.model_runner.kv_cache_config.kv_cache_groups
        for group, blocks in zip(groups, request.block_ids, strict=True):
            for name in group.layer_names:
                yield self.compilation_config.static_forward_context[name], group.block_size, blocks
