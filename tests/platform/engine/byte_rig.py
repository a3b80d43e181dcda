"""A `SchedulerRig` with the connector's real workers and real pages, and a stand-in for the model.

The stand-in writes a digest of the prefix, the layer and the rank for each token. Before that it checks every token
that attention would read, so a wrong hit fails the step that uses it.

This module imports vLLM, so tests get it through the `start_engine` fixture.
"""

import asyncio
import copy
import dataclasses
import itertools
import math
import random
import zlib
from collections import deque

import numpy as np
import torch
from vllm.config import SpeculativeConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, KVCacheLayerConfig, ManagerConfig
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import RequestStatus
from vllm.v1.worker.utils import allocate_kv_cache

from kvgrid.engine.connector.copiers import CpuCopier, StartedCopy
from kvgrid.engine.connector.spec import ArenaConnector
from kvgrid.engine.hashing import chunk_keys
from tests.platform.engine.scheduler_rig import ANSWER_TOKEN, SchedulerRig, until

_PAGE_VALUES = 32
"""The same for every block size, as vLLM requires of layers that overlay each other."""
_REJECTED_DRAFT = -1
_MAX_ANSWER_TOKENS = 128


class _LateCopy:
    """Lands when it is waited for, or else at the third poll."""

    def __init__(self, plan, load):
        self._pending = [(plan, load)]
        self._polls = 0

    def query(self):
        self._polls += 1
        if self._polls == 3:
            self.synchronize()
        return not self._pending

    def synchronize(self):
        while self._pending:
            CpuCopier().copy(*self._pending.pop())


class LateCopier(CpuCopier):
    """Copies some steps after it was asked to, as a GPU may."""

    def copy(self, plan, load):
        return StartedCopy(_LateCopy(plan, load), accepted=True)


class _Worker:
    """One rank of one pipeline stage."""

    def __init__(self, config, kv_cache_config, number):
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = number
        self.stage, self.rank = divmod(number, config.parallel_config.tensor_parallel_size)
        self.groups = kv_cache_config.kv_cache_groups
        layout = config.cache_config.get_resolved_kv_cache_layout()
        tensors = allocate_kv_cache(kv_cache_config, torch.device("cpu"), layout)
        self.pages = {layer: tensor.view(torch.int32).numpy() for layer, tensor in tensors.items()}
        """By layer, as [block, head, token, value]."""
        self.connector = ArenaConnector(config, KVConnectorRole.WORKER, kv_cache_config)
        self.connector.register_kv_caches(tensors)

    def transfer(self, step):
        """What vLLM's model runner does after a forward pass."""
        self.connector.bind_connector_metadata(step.kv_connector_metadata)
        self.connector.start_load_kv(None)
        self.connector.wait_for_save()
        results = self.connector.get_transfer_results(step.finished_req_ids)
        return KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=self.connector.build_connector_worker_meta(),
        )


class ByteRig(SchedulerRig):
    """Plays the replica and the model around a scheduler and its workers."""

    async def start(
        self,
        model,
        groups,
        ranks=1,
        hbm_blocks=512,
        step_tokens=512,
        drafts=0,
        lookahead_tokens=0,
        batches_in_flight=1,
        has_shared_kv=False,
        context_tokens=208,
    ):
        """Each of `groups` is its block size, its window or None, and how many layers it has on each stage."""
        config = await self._start_shard(model, hbm_blocks)
        stage_count = len(groups[0][2])
        config.parallel_config.tensor_parallel_size = ranks
        config.parallel_config.pipeline_parallel_size = stage_count
        config.parallel_config.world_size = ranks * stage_count
        config.parallel_config.distributed_executor_backend = "mp"
        config.cache_config.num_gpu_blocks_override = hbm_blocks
        config.cache_config.block_size = min(block_tokens for block_tokens, _, _ in groups)
        config.model_config.max_model_len = config.model_config.original_max_model_len = context_tokens
        config.scheduler_config.max_num_batched_tokens = config.scheduler_config.max_num_scheduled_tokens = step_tokens
        config.scheduler_config.async_scheduling = batches_in_flight > 1
        config.num_hash_lookahead_tokens = lookahead_tokens
        if drafts:
            config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=drafts)
        worker_configs = _plan_kv_caches(config, groups, ranks, has_shared_kv)
        self._workers = [
            _Worker(self._config_of(number, config), kv_config, number)
            for number, kv_config in enumerate(worker_configs)
        ]
        self._start_scheduler(config, kv_cache_utils.generate_scheduler_kv_cache_config(worker_configs))
        await self._shake_hands(self.page_formats())
        await until(lambda: all(worker.connector.connector_worker.worker._arena for worker in self._workers))

        self._has_shared_kv = has_shared_kv
        self._drafts = drafts
        self._lookahead_tokens = lookahead_tokens
        self._batches_in_flight = batches_in_flight
        self._in_flight = deque()
        self._aggregator = KVOutputAggregator(len(self._workers))
        self._random = random.Random(0)
        self._known_tokens = {}
        """By request, how many tokens the workers know. The scheduler may not have heard of the last ones."""

    async def stop(self):
        for worker in self._workers:
            worker.connector.shutdown()
        await super().stop()

    def page_formats(self):
        return {(worker.stage, worker.rank): worker.connector.get_handshake_metadata() for worker in self._workers}

    def keys(self, token_ids):
        return chunk_keys(self.request(token_ids, None).block_hashes, self.geometry)

    async def ask(self, token_ids, max_tokens=1):
        """Runs a request to its end. Returns how many of its tokens the engine computed, with drafts."""
        return await self.run(token_ids, await self.stage(token_ids), max_tokens)

    async def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
        await self.finish(request)

    async def step(self):
        step = self.scheduler.schedule()
        await asyncio.sleep(0 if step.num_scheduled_tokens else 0.001)  # the shard shares this thread
        copies = []
        for worker in self._workers:
            copies.append(copy.copy(step))
            copies[-1].kv_connector_metadata = copy.deepcopy(step.kv_connector_metadata)
            worker.connector.handle_preemptions(copies[-1].kv_connector_metadata)
        names = list(step.num_scheduled_tokens)
        sampled = [self._forward(step, name) for name in names]
        outputs = [
            ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, kv_connector_output=worker.transfer(its_step))
            for worker, its_step in zip(self._workers, copies, strict=True)
        ]
        self._in_flight.append((step, self._aggregator.aggregate(outputs)))
        if len(self._in_flight) == self._batches_in_flight:
            self.update_from_output(*self._in_flight.popleft())
        if self._drafts and self._batches_in_flight == 1:
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, [[ANSWER_TOKEN] * self._drafts for _ in names]))
        return step.total_num_scheduled_tokens

    def finish_transfers(self, success=True):
        """The workers report their own."""

    async def clear_hbm(self):
        while self.scheduler.has_requests() or any(step.num_scheduled_tokens for step, _ in self._in_flight):
            await self.step()
        await super().clear_hbm()
        for worker in self._workers:
            for pages in worker.pages.values():
                pages[:] = 0

    def _config_of(self, worker, config):
        return config

    def _forward(self, step, name):
        """Returns the sampled tokens."""
        request = self.scheduler.requests[name]
        scheduled = step.num_scheduled_tokens[name]
        drafts = len(step.scheduled_spec_decode_tokens.get(name, ()))
        accepted = self._random.randint(0, drafts)
        known = self._known_tokens.get(name, request.num_prompt_tokens)
        start = min(request.num_computed_tokens - scheduled, known - 1)  # the scheduler may count rejected drafts
        accepted_end = start + scheduled - drafts + accepted

        tokens = [*request.prompt_token_ids, *[ANSWER_TOKEN] * _MAX_ANSWER_TOKENS]
        digests = itertools.accumulate(tokens, lambda digest, token: zlib.crc32(token.to_bytes(4), digest))
        values = np.array(list(digests), np.uint32).view(np.int32)[self._lookahead_tokens :][: start + scheduled]
        values[accepted_end:] = _REJECTED_DRAFT
        block_ids = self.scheduler.kv_cache_manager.get_block_ids(name)
        for worker in self._workers:
            for group, blocks in zip(worker.groups, block_ids, strict=True):
                self._attend(worker, group, np.array(blocks), values, start)

        if accepted_end < known:
            return []
        self._known_tokens[name] = accepted_end + 1
        return [ANSWER_TOKEN] * (accepted + 1)

    def _attend(self, worker, group, blocks, values, start):
        window = getattr(group.manager_config.params, "sliding_window", None)
        first = max(0, start - window + 1) if window else 0
        tokens = np.arange(first, len(values))
        block, offset = np.divmod(tokens, group.block_size)
        is_new = tokens >= start
        shard = 0 if self._has_shared_kv else worker.rank
        for layer in group.layer_names:
            expected = values[first:, None] ^ (zlib.crc32(f"{layer} {shard}".encode()) >> 1)
            pages = worker.pages[layer]
            pages[blocks[block[is_new]], 0, offset[is_new]] = expected[is_new]
            wrong = tokens[(pages[blocks[block], 0, offset] != expected).any(axis=1)]
            assert not len(wrong), f"{layer} on rank {worker.rank} has wrong KV for tokens {wrong.tolist()}"


def _plan_kv_caches(config, groups, ranks, has_shared_kv):
    """Has vLLM lay out each worker's KV cache, as its engine core does."""
    stages = [{} for _ in groups[0][2]]
    kv_groups = []
    for number, (block_tokens, window, layer_counts) in enumerate(groups):
        manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        if window:
            manager = ManagerConfig(SlidingWindowManager, SlidingWindowManager.Params(window))
        head_size = _PAGE_VALUES // block_tokens
        page = AttentionSpec(block_size=block_tokens, num_kv_heads=1, head_size=head_size, dtype=torch.float32)
        page = dataclasses.replace(page, max_tp_shards=1 if has_shared_kv else None)
        layers = {}
        for stage, count in enumerate(layer_counts):
            on_stage = {f"{number}.{stage}.{layer}": KVCacheLayerConfig(manager, page) for layer in range(count)}
            stages[stage] |= on_stage
            layers |= on_stage
        kv_groups.append(KVCacheGroup.from_layers(layers))
    by_worker = [stage for stage in stages for _ in range(ranks)]
    configs = kv_cache_planning.get_kv_cache_configs(config, by_worker, [0] * len(by_worker), kv_groups)
    block_sizes = [group.block_size for group in kv_groups]
    for kv_config in configs:
        kv_config.hash_block_size = math.gcd(*block_sizes)
        kv_config.cache_hit_alignment_tokens = math.lcm(*block_sizes)
        kv_config.pipeline_stages = kv_cache_planning.get_pipeline_stages(config, configs)
    return configs
