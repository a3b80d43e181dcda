"""vLLM's own scheduler with kvgrid's connector, and a real shard, in this process. No model runs, and no bytes move.

This module imports vLLM, so tests get it through the `start_scheduler` fixture.
"""

import asyncio
import copy
import itertools
from concurrent.futures import Future
from functools import cache, partial
from types import SimpleNamespace

import msgspec
import torch
from msgspec.structs import replace
from vllm import AsyncEngineArgs, SamplingParams
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.utils.hashing import sha256_cbor
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequestType, core
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, KVCacheTensor, ManagerConfig
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.structured_output import StructuredOutputManager

from kvgrid.config.settings import ModelSettings
from kvgrid.engine.connector.control import ControlClient
from kvgrid.engine.connector.options import (
    OPTIONS_FIELD,
    PARAMS_FIELD,
    ConnectorOptions,
    SlotLayout,
    SlotPart,
    groups_of,
)
from kvgrid.engine.connector.spec import _PageFormat
from kvgrid.engine.connector.transfer_config import transfer_config
from kvgrid.engine.hashing import block_hashes, chunk_keys
from kvgrid.engine.patches.fair_scheduler import scheduler_class, session_with_share
from kvgrid.engine.prefill_meter import PrefillMeter
from kvgrid.engine.prefill_watcher import PrefillWatcher, current_prompt
from kvgrid.engine.prompts import AdmittedPrompt
from kvgrid.engine.token_counts import count_tokens
from kvgrid.messages import Geometry, Share
from kvgrid_cache.client.link import ShardLink
from kvgrid_cache.client.params import CacheParams
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.shard.node import Shard, ShardConfig
from kvgrid_cache.types.keys import tenant_tag
from kvgrid_cache.types.protocol import socket_address

BLOCK_TOKENS = 16
CHUNK_TOKENS = 32
SALT = "salt"
ANSWER_TOKEN = 7
SLOT_BYTES = 4096
"""The arena rounds these small chunks up to one page."""
_ENGINE = 1
_TIER_BYTES = 4 << 20
_PAGE = AttentionSpec(block_size=BLOCK_TOKENS, num_kv_heads=1, head_size=16, dtype=torch.float32)


@cache
def _config(model):
    arguments = AsyncEngineArgs(
        model=str(model),
        skip_tokenizer_init=True,
        max_model_len=512,
        max_num_seqs=4,
        block_size=BLOCK_TOKENS,
        async_scheduling=False,
        prefix_caching_hash_algo="sha256_cbor",
        kv_transfer_config=transfer_config(_options("\0none")),
    )
    config = arguments.create_engine_config()
    config.cache_config.kv_cache_layout = "LBHNC"
    return config


def _options(address):
    return ConnectorOptions(address, _ENGINE, 5.0, CHUNK_TOKENS, tokens_per_step=512, arena_wait_s=0)


def _kv_cache_config(window_tokens, hbm_blocks):
    managers = {"full": ManagerConfig(FullAttentionManager, FullAttentionManager.Params())}
    if window_tokens:
        managers["window"] = ManagerConfig(SlidingWindowManager, SlidingWindowManager.Params(window_tokens))
    groups = [KVCacheGroup({layer: _PAGE}, manager, BLOCK_TOKENS) for layer, manager in managers.items()]
    layer_bytes = hbm_blocks * _PAGE.page_size_bytes
    tensors = [KVCacheTensor(layer_bytes, [layer], layer_bytes, _PAGE.page_size_bytes) for layer in managers]
    return KVCacheConfig(
        hbm_blocks, tensors, groups, hash_block_size=BLOCK_TOKENS, cache_hit_alignment_tokens=BLOCK_TOKENS
    )


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


class SchedulerRig:
    """Plays the replica and the workers around a scheduler."""

    fair_scheduling = True

    def __init__(self, app, cache_directory=None, dram_slots=None):
        self._app = app
        self._directories = (str(cache_directory),) if cache_directory else ()
        self._dram_bytes = dram_slots * SLOT_BYTES if dram_slots else _TIER_BYTES
        self._request_numbers = itertools.count()
        self.loads = {}
        self.stores = {}
        """The transfers that the workers have been given and have not finished, by job id."""
        self._finished = KVConnectorOutput()
        self.prompts = {}
        self._watcher = PrefillWatcher([PrefillMeter(hidden_size=64)])

    async def start(self, model, window_tokens=None, hbm_blocks=64):
        config = await self._start_shard(model, hbm_blocks)
        self._start_scheduler(config, _kv_cache_config(window_tokens, hbm_blocks))
        layout = self.manager.layout
        layers = [group.layer_names for group in self.scheduler.kv_cache_config.kv_cache_groups]
        page_format = _PageFormat(["pages"], layers, layout, SlotPart(0, layout.chunk_bytes), usable=True)
        await self._shake_hands({(0, 0): page_format})

    async def _start_shard(self, model, hbm_blocks):
        """Returns the config of an engine that uses this shard."""
        address = socket_address(self._app, "node")
        disk_bytes = len(self._directories) * _TIER_BYTES
        shard_config = ShardConfig(self._app, "node", self._directories, self._dram_bytes, disk_bytes, 1)
        self.shard = Shard(shard_config, EmbeddedFeed(), connect=None)
        await self.shard.serve({})
        self.link = ShardLink(address, _ENGINE)
        self._link_task = asyncio.create_task(self.link.run())

        config = copy.deepcopy(_config(model))
        config.cache_config.num_gpu_blocks = hbm_blocks
        config.kv_transfer_config.kv_connector_extra_config[OPTIONS_FIELD] = list(_options(address))
        return config

    def _start_scheduler(self, config, kv_cache_config):
        model = ModelSettings(model="rig", fair_scheduling=self.fair_scheduling)
        config.scheduler_config.scheduler_cls = scheduler_class(config, model)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=kv_cache_config,
            structured_output_manager=StructuredOutputManager(config),
            block_size=kv_cache_config.cache_hit_alignment_tokens,
            hash_block_size=kv_cache_config.hash_block_size,
        )
        self.connector = self.scheduler.get_kv_connector()
        self.manager = self.connector.scheduler.manager

    async def _shake_hands(self, page_formats):
        self.connector.set_xfer_handshake_metadata_pp_aware(page_formats)
        self.control = ControlClient(_call_utility)
        layout = await self.control.layout()
        slot = SlotLayout(*layout["slot"])
        self.geometry = Geometry(bytes(32), slot.block_tokens, slot.chunk_tokens, slot.chunk_bytes, groups_of(layout))
        kv_cache_utils.init_none_hash(sha256_cbor)
        lookahead_tokens = self.scheduler.num_hash_lookahead_tokens
        self._hasher = core.get_request_block_hasher(slot.block_tokens, sha256_cbor, lookahead_tokens)
        await until(lambda: self.link.usable and self.shard.status()["write_slots"] > 0)
        answered = Future()  # the shard answers in order, so by then the scheduler has its write slots
        with self.manager.lock:
            self.manager.write_slots.flush(answered)
        assert await asyncio.wrap_future(answered)

    async def stop(self):
        self._link_task.cancel()
        self.manager.shutdown()
        await self.shard.close()

    def keys(self, token_ids):
        return chunk_keys(block_hashes(token_ids, BLOCK_TOKENS, SALT), self.geometry)

    async def stage(self, token_ids, first=0, stores=True, deadline_s=60, **options):
        keys = self.keys(token_ids)
        request = self.geometry.stage_request(keys, len(token_ids), first, deadline_s)
        staged = await self.link.stage(replace(request, **options))
        return CacheParams(self.geometry.namespace, tenant_tag("acme"), keys, staged, stores=stores)

    def request(self, token_ids, cache_params, max_tokens=1):
        transfer = {PARAMS_FIELD: msgspec.msgpack.encode(cache_params)} if cache_params else None
        params = SamplingParams(max_tokens=max_tokens, extra_args={"kv_transfer_params": transfer})
        name = f"request-{next(self._request_numbers)}"
        return Request(name, list(token_ids), params, None, cache_salt=SALT, block_hasher=self._hasher)

    def add(self, token_ids, cache_params, max_tokens=1, tenant="acme"):
        request = self.request(token_ids, cache_params, max_tokens)
        request.session_id = session_with_share(Share(tenant), None)
        self.prompts[request.request_id] = AdmittedPrompt(tokens=len(token_ids), cache_params=cache_params)
        scope = current_prompt.set(self.prompts[request.request_id])
        self._watcher.on_request(request.request_id)
        current_prompt.reset(scope)
        self.scheduler.add_request(request)
        return request

    async def step(self):
        """Runs one step, and returns how many tokens it computed. Its transfers stay under way."""
        await asyncio.sleep(0.001)  # the shard shares this thread
        step = self.scheduler.schedule()
        self.loads |= step.kv_connector_metadata.load_jobs
        self.stores |= step.kv_connector_metadata.store_jobs
        names = list(step.num_scheduled_tokens)
        output = ModelRunnerOutput(req_ids=names, sampled_token_ids=[[ANSWER_TOKEN] for _ in names])
        output.kv_connector_output = self._finished
        self._finished = KVConnectorOutput()
        self.update_from_output(step, output)
        return step.total_num_scheduled_tokens

    def update_from_output(self, step, output):
        """Gives the scheduler's outputs to the replica's own code."""
        for outputs in self.scheduler.update_from_output(step, output).values():
            received = MsgpackDecoder(EngineCoreOutputs).decode(MsgpackEncoder().encode(outputs))
            self._watcher.on_outputs(received.outputs)
            assert not any(each.kv_transfer_params for each in received.outputs)

    def counts(self, request):
        """The hits by tier and the misses by reason, as the request's answer would give them."""
        cached, missed = count_tokens(self.prompts[request.request_id], self.geometry)
        return dict(cached), dict(missed)

    def finish_transfers(self, success=True):
        """The next step reports them, as a worker's output would."""
        reports = OffloadingWorkerMetadata()
        for job_id in self.loads | self.stores:
            reports.mark_completed(job_id, success)
        loaded = {job.req_id for job in self.loads.values()}
        failed = set() if success else loaded
        self._finished = KVConnectorOutput(
            finished_recving=loaded, failed_recving=failed, kv_connector_worker_meta=reports
        )
        self.loads = {}
        self.stores = {}

    async def run(self, token_ids, cache_params, max_tokens=1, success=True):
        """Runs a request until the shard has what it stored. Returns how many tokens the engine computed."""
        request = self.add(token_ids, cache_params, max_tokens)
        computed = await self.finish(request, success)
        await self._end_restore(cache_params)
        return computed

    async def _end_restore(self, cache_params):
        staged = cache_params and cache_params.staged
        if staged and staged.needs_release:
            await self.control.end_lease(staged.lease, staged.arena)

    async def step_until(self, condition):
        async with asyncio.timeout(20):
            while not condition():
                await self.step()
                self.finish_transfers()

    async def assert_idle(self):
        """Ends all restores first, as the replica would."""
        for prompt in self.prompts.values():
            await self._end_restore(prompt.cache_params)
        await self.step_until(lambda: not self.scheduler.has_requests())
        await until(lambda: not (self.shard.status()["pinned_slots"] or len(self.shard.store.restorer)))
        await until(lambda: not len(self.manager.leases))
        status = await self.control.status()
        assert not (status["open_requests"] or status["transfers_in_flight"] or status["blocks_in_use"])

    async def finish(self, request, success=True):
        computed = 0
        async with asyncio.timeout(20):
            while not request.is_finished():
                computed += await self.step()
                self.finish_transfers(success)
            flush = asyncio.ensure_future(self.control.flush())
            while not flush.done():
                await self.step()
                self.finish_transfers(success)
        assert await flush
        return computed

    async def clear_hbm(self):
        assert self.scheduler.reset_prefix_cache()
        await self.control.forget_hbm()


async def _call_utility(method, *arguments):
    """Goes through vLLM's own dispatch and encoding, as a call between two processes does."""
    loop = asyncio.get_running_loop()
    reply = loop.create_future()
    engine_core = object.__new__(core.EngineCoreProc)
    engine_core.shutdown_state = core.EngineShutdownState.RUNNING
    engine_core.output_queue = SimpleNamespace(put_nowait=partial(loop.call_soon_threadsafe, reply.set_result))
    arguments = MsgpackDecoder().decode(MsgpackEncoder().encode(arguments))
    engine_core._handle_client_request(EngineCoreRequestType.UTILITY, (0, 1, method, arguments))
    _, outputs = await reply
    answer = MsgpackDecoder(EngineCoreOutputs).decode(MsgpackEncoder().encode(outputs)).utility_output
    assert answer.failure_message is None
    return answer.result.result
