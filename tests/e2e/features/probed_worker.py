"""The worker of these tests' engines. It spoils or omits restored pages, or saves a drafter's KV, if a file says so."""

import json
import os
from pathlib import Path

import numpy as np
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from kvgrid.engine.portable_cpu.worker import PortableWorker

_ELSEWHERE = np.zeros(1 << 20, np.uint8)
"""The connector copies the pages that are to be left out to here. No page is larger."""


def _directory():
    return Path(os.environ["KVT_FAULTS"])


def _orders():
    try:
        return json.loads((_directory() / "probe.json").read_text())
    except FileNotFoundError:
        return {}


class ProbedWorker(PortableWorker):
    """A request is new in its first step, which comes after its restore has ended."""

    def initialize_from_config(self, *arguments):
        super().initialize_from_config(*arguments)
        connector = get_kv_transfer_group().connector_worker.worker
        submit_load = connector.submit_load

        def load_all_but_the_ordered(job_id, src_spec, device_ptrs, **options):
            if part := _orders().get("leave_out"):
                self._leave_out(device_ptrs, **part)
            return submit_load(job_id, src_spec, device_ptrs, **options)

        connector.submit_load = load_all_but_the_ordered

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

    def _leave_out(self, pointers, rank=None, group=None, page_of=None):
        """Keeps a load from the pages of one worker or KV group, or from one page of the "target" or the "drafter".

        Those pages keep whatever they held before, as they would if the connector had forgotten them.
        """
        if rank not in (None, self.rank):
            return
        layers = self.compilation_config.static_forward_context
        for loaded in iter_pointer_groups(pointers, blocks_per_chunk=1):
            if group not in (None, loaded.group_idx):
                continue
            names = self.model_runner.kv_cache_config.kv_cache_groups[loaded.group_idx].layer_names
            addresses = pointers.ptrs[loaded.dev_ptr_offset :][: loaded.n_data_refs * loaded.group_size]
            for name, pages in zip(names, addresses.reshape(-1, loaded.group_size), strict=True):
                if page_of is None:
                    pages[:] = _ELSEWHERE.ctypes.data
                elif layers[name].is_draft_layer == (page_of == "drafter"):
                    pages[-1] = _ELSEWHERE.ctypes.data
                    return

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
