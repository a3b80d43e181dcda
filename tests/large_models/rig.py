"""A large model's engine on faked H100s, a real shard with a disk, and the replica's part between them.

Import this module only after `h100.pretend()`.
"""

import asyncio
import itertools
import secrets
from concurrent.futures import Future

import msgspec
from vllm import SamplingParams
from vllm.v1.request import Request

from kvgrid.config.settings import CacheSettings, ModelSettings
from kvgrid.engine.connector.control import ControlClient
from kvgrid.engine.connector.options import PARAMS_FIELD, ConnectorOptions, SlotLayout, groups_of
from kvgrid.engine.hashing import block_hashes, chunk_keys
from kvgrid.engine.without_gpu.engine import start_engine
from kvgrid.messages import Geometry
from kvgrid_cache.client.link import ShardLink
from kvgrid_cache.client.params import CacheParams
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.shard.node import Shard, ShardConfig
from kvgrid_cache.types.keys import tenant_tag
from kvgrid_cache.types.protocol import socket_address
from tests.large_models.executor import PageExecutor
from tests.large_models.outcomes import Outcome

_ENGINE = 1
_SALT = "salt"
_DEADLINE_S = 120
_TOKENS_PER_STEP = 8192
_SPARE_BYTES = 64 << 20


class Rig:
    """Call `start` before the first request, and `stop` after the last."""

    def __init__(self, folder, flags, cache_directory):
        self._app = secrets.token_hex()
        self._directory = cache_directory
        self._numbers = itertools.count()
        self._address = socket_address(self._app, "node")
        chunk_tokens = CacheSettings().chunk_tokens
        options = ConnectorOptions(self._address, _ENGINE, _DEADLINE_S, chunk_tokens, _TOKENS_PER_STEP, arena_wait_s=0)
        self.engine = start_engine(ModelSettings(model=str(folder), engine_args=list(flags)), options, PageExecutor)
        self.core = self.engine.core
        self.executor = self.core.model_executor
        self._manager = self.core.scheduler.get_kv_connector().scheduler.manager
        self._control = ControlClient(self._call_utility)
        slot = SlotLayout(*self.engine.layout["slot"])
        self.geometry = Geometry(
            namespace=bytes(32),
            block_tokens=slot.block_tokens,
            chunk_tokens=slot.chunk_tokens,
            chunk_bytes=slot.chunk_bytes,
            groups=groups_of(self.engine.layout),
            lookahead_tokens=self.core.vllm_config.num_hash_lookahead_tokens,
        )

    async def start(self, dram_chunks, disk_chunks):
        dram_bytes = dram_chunks * self.geometry.chunk_bytes + _SPARE_BYTES
        disk_bytes = disk_chunks * self.geometry.chunk_bytes + _SPARE_BYTES
        self._shard_config = ShardConfig(self._app, "node", (str(self._directory),), dram_bytes, disk_bytes, 2)
        self._link = ShardLink(self._address, _ENGINE)
        self._link_task = asyncio.create_task(self._link.run())
        await self._start_shard()

    async def stop(self):
        self._link_task.cancel()
        await self.shard.close()

    async def wipe_engine(self):
        assert self.core.scheduler.reset_prefix_cache()
        await self._control.forget_hbm()
        self.executor.wipe()

    async def wipe_all_but_disk(self):
        """A new shard has a new arena, so no byte of the old one can pass for a restored one."""
        await self.wipe_engine()
        await self.shard.close()
        await self._start_shard()

    def keys(self, token_ids):
        """As a gateway derives them. The engine hashes the tokens itself, and hits only where the two agree."""
        hashes = block_hashes(token_ids, self.geometry.block_tokens, _SALT, lookahead=self.geometry.lookahead_tokens)
        return chunk_keys(hashes, self.geometry)

    async def run(self, token_ids, max_tokens=1, stores=True):
        (outcome,) = await self.run_together([token_ids], max_tokens, stores)
        return outcome

    async def run_together(self, prompts, max_tokens=1, stores=True):
        """Runs requests until all that they stored is on disk."""
        added = [await self._add(token_ids, max_tokens, stores) for token_ids in prompts]
        leases = {request: staged for request, staged in added if staged.needs_release}
        async with asyncio.timeout(_DEADLINE_S):
            while leases or not all(request.is_finished() for request, _ in added):
                await self._step()
                for request in [request for request in leases if request.num_output_tokens]:
                    staged = leases.pop(request)
                    await self._control.end_lease(staged.lease, staged.arena)
            flush = asyncio.ensure_future(self._control.flush())
            while not flush.done() or self.core.scheduler.has_requests() or self.core.batch_queue:
                await self._step()
        assert await flush
        await self.shard.flush()
        return [self._outcome(request, staged) for request, staged in added]

    async def _start_shard(self):
        self.shard = Shard(self._shard_config, EmbeddedFeed(), connect=None)
        await self.shard.serve({})
        async with asyncio.timeout(_DEADLINE_S):
            while not self._all_have(self.shard.store.dram.arena.ref) or not self.shard.status()["write_slots"]:
                await asyncio.sleep(0.01)

    def _all_have(self, arena):
        mapped = [worker.connector.connector_worker.worker._arena for worker in self.executor.workers]
        known = [self._link.arena, self._manager.session.arena, *(each and each.ref for each in mapped)]
        return all(each == arena for each in known)

    async def _add(self, token_ids, max_tokens, stores):
        keys = self.keys(token_ids)
        staged = await self._link.stage(self.geometry.stage_request(keys, len(token_ids), deadline_s=_DEADLINE_S))
        cache_params = CacheParams(self.geometry.namespace, tenant_tag("acme"), keys, staged, stores=stores)
        transfer = {PARAMS_FIELD: msgspec.msgpack.encode(cache_params)}
        params = SamplingParams(max_tokens=max_tokens, extra_args={"kv_transfer_params": transfer})
        name = f"request-{next(self._numbers)}"
        request = Request(name, token_ids, params, None, cache_salt=_SALT, block_hasher=self.core.request_block_hasher)
        self.core.add_request(request)
        return request, staged

    async def _step(self):
        await asyncio.sleep(0.001)  # the shard shares this thread
        while (
            self._manager.write_slots.stock.is_refilling
        ):  # a real step takes long enough for the shard to grant slots
            await asyncio.sleep(0.001)
        _, has_computed = self.core.step_fn()
        self.core.post_step(has_computed)

    async def _call_utility(self, method, *arguments):
        result = getattr(self.core, method)(*arguments)
        return await asyncio.wrap_future(result) if isinstance(result, Future) else result

    def _outcome(self, request, staged):
        reading = self.executor.readings.pop(request.request_id)
        tiers = sorted({tier.value for tier in staged.tiers if tier})
        return Outcome(
            prompt_tokens=request.num_prompt_tokens,
            hit_tokens=reading.hits[0],
            loads=reading.loads,
            tiers=tiers,
            pages=reading.pages,
            wrong=reading.wrong,
        )
