"""vLLM's engine client, with every prompt passing through the cache on its way in."""

import copy
import secrets
from contextvars import ContextVar
from typing import Any

import msgspec
from vllm import SamplingParams
from vllm.inputs.engine import EngineInput, tokens_input
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from kvgrid.engine.adapters import Adapter
from kvgrid.engine.admission import current_admission
from kvgrid.engine.bypass import prompt_bypass
from kvgrid.engine.connector.control import ControlClient
from kvgrid.engine.connector.options import ADAPTER_FIELD, PARAMS_FIELD
from kvgrid.engine.hashing import Media, block_hashes, chunk_keys
from kvgrid.engine.patches.fair_scheduler import is_fair, session_with_share
from kvgrid.engine.patches.media import name_in_block_hashes, name_media_by_content
from kvgrid.engine.patches.outputs import watch_outputs
from kvgrid.engine.patches.ranks import cache_resetter, utility_caller
from kvgrid.engine.prefill_meter import PrefillMeter
from kvgrid.engine.prefill_watcher import PrefillWatcher, current_prompt
from kvgrid.engine.prompts import AdmittedPrompt, IncomingPrompt
from kvgrid.engine.rank import EngineRank, current_rank
from kvgrid.messages import Geometry, Share
from kvgrid.paced.pace import read_pace
from kvgrid_cache.client.params import CacheParams
from kvgrid_cache.types.keys import DEFAULT_TENANT, engine_salt

_UNKNOWN_ADAPTER = "kvgrid caches only the adapters that lora_modules names"
_ADAPTER_ON_NODES = "kvgrid cannot cache adapters in an engine that spans nodes"
_front_share: ContextVar[Share | None] = ContextVar("kvgrid_front_share", default=None)
"""The front of a split restore has no admission, but it takes its turn as its request would."""


class CachedLLM(AsyncLLM):
    """Holds each prompt back until its admission has the shard's plan, and then gives it to the engine.

    vLLM's HTTP handlers use it as they would an `AsyncLLM`, on the replica's event loop. `launch` sets `caching`,
    `adapters` and `has_own_connector` before the first request.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        pace = read_pace(self.model_config.model)  # a paced engine prefills as the model that it stands for does
        hidden_size = pace.hidden_size if pace else self.model_config.get_hidden_size()
        keeps_prefixes = bool(self.vllm_config.cache_config.enable_prefix_caching)
        self.ranks = [
            EngineRank(
                control=ControlClient(utility_caller(self.engine_core, rank)),
                prefill_meter=PrefillMeter(hidden_size),
                keeps_prefixes=keeps_prefixes,
                reset_hbm=cache_resetter(self.engine_core, rank),
            )
            for rank in range(len(self.engine_core.get_engine_ranks()))
        ]
        spans_nodes = self.vllm_config.parallel_config.nnodes > 1
        self._adapter_bypass = _ADAPTER_ON_NODES if spans_nodes else _UNKNOWN_ADAPTER
        self.caching = "proved"
        self.adapters: dict[str, Adapter] = {}
        self.has_own_connector = False
        self._prefill_watcher = PrefillWatcher([rank.prefill_meter for rank in self.ranks])
        watch_outputs(self.output_processor, self._prefill_watcher.on_request, self._prefill_watcher.on_outputs)
        name_media_by_content(self.renderer, _current_tenant)

    async def add_request(self, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        if (rank := current_rank.get()) is not None:  # no other rank may get this rank's lease
            kwargs["data_parallel_rank"] = rank
        admission = current_admission.get()
        share = admission.share if admission else _front_share.get() or Share(DEFAULT_TENANT)
        if is_fair(self.vllm_config):
            kwargs["session_id"] = session_with_share(share, kwargs.get("session_id"))
        if admission is None or not isinstance(prompt, dict):
            return await super().add_request(request_id, prompt, params, *args, **kwargs)
        if not isinstance(params, SamplingParams):  # a pooling model's prefixes in HBM are also kept apart by tenant
            salt = engine_salt(admission.tenant, prompt.get("cache_salt"), None)
            return await super().add_request(request_id, {**prompt, "cache_salt": salt}, params, *args, **kwargs)

        lora = kwargs.get("lora_request")
        adapter_digest = None
        if lora is not None and lora.lora_name in self.adapters:
            adapter_digest = self.adapters[lora.lora_name].digest
            lora = self._from_private_copy(lora)
            kwargs["lora_request"] = lora
        has_unknown_adapter = lora is not None and adapter_digest is None
        salt = engine_salt(admission.tenant, prompt.get("cache_salt"), adapter_digest)
        token_ids = prompt.get("prompt_token_ids") or []
        media = self._media(prompt, lora)

        def derive_keys(geometry: Geometry) -> list[bytes]:
            try:
                hashes = block_hashes(token_ids, geometry.block_tokens, salt, None, media, geometry.lookahead_tokens)
            except OverflowError:  # an id beyond 32 bits, which vLLM refuses in its own words
                self.renderer.validate_token_ids(token_ids)
                raise
            return chunk_keys(hashes, geometry)

        async def compute_front(tokens: int, cache_params: CacheParams) -> range:
            _front_share.set(share)
            return await self._compute_front(token_ids[:tokens], salt, cache_params, kwargs.get("priority", 0))

        incoming = IncomingPrompt(
            tokens=len(token_ids),
            max_output_tokens=params.max_tokens or self.model_config.max_model_len,
            samples=params.n,
            bypass=self._adapter_bypass if has_unknown_adapter else prompt_bypass(prompt, self.caching),
            may_hit=not params.skip_reading_prefix_cache,
            derive_keys=derive_keys,
            compute_front=None if lora or media else compute_front,
        )
        admitted = await admission.admit(incoming)

        params = _with_cache_params(params, admitted.cache_params, has_adapter=adapter_digest is not None)
        if self.has_own_connector and not admission.stores:
            params.extra_args = (params.extra_args or {}) | {"kv_transfer_params": {"max_offload_tokens": 0}}
        scope = current_prompt.set(admitted)
        try:
            return await super().add_request(request_id, {**prompt, "cache_salt": salt}, params, *args, **kwargs)
        finally:
            current_prompt.reset(scope)

    async def add_lora(self, lora_request: LoRARequest) -> Any:
        if lora_request.lora_name in self.adapters:
            lora_request = self._from_private_copy(lora_request)
        return await super().add_lora(lora_request)

    async def dismiss(self, prompts: list[AdmittedPrompt]) -> None:
        """Stops whatever finished or abandoned prompts still have in the engine."""
        request_ids = [request_id for prompt in prompts for request_id in prompt.request_ids]
        for request_id in request_ids:
            self._prefill_watcher.forget(request_id)
        running = [request_id for request_id in request_ids if self.output_processor.has_request(request_id)]
        if running and not self.errored:
            await self.abort(running, internal=True)

    def _from_private_copy(self, lora: LoRARequest) -> LoRARequest:
        return msgspec.structs.replace(lora, lora_path=self.adapters[lora.lora_name].folder)

    def _media(self, prompt: EngineInput, lora: LoRARequest | None) -> list[Media]:
        media = []
        for kind, names in prompt.get("mm_hashes", {}).items():
            for name, place in zip(names, prompt["mm_placeholders"][kind], strict=True):
                hashed_name = name_in_block_hashes(self.input_processor, name, lora)
                media.append(Media(start=place.offset, end=place.offset + place.length, name=hashed_name))
        return sorted(media)

    async def _compute_front(self, token_ids: list[int], salt: str, cache_params: CacheParams, priority: int) -> range:
        """Runs the front of a split restore as a request for one token, and returns the tokens that it computed.

        Run it as a task of its own, because it changes the context's admission.
        """
        front = AdmittedPrompt(tokens=len(token_ids))
        current_admission.set(None)
        current_prompt.set(front)
        prompt = tokens_input(token_ids, cache_salt=salt)
        params = SamplingParams(max_tokens=1, temperature=0, extra_args=_connector_arguments(cache_params))
        try:
            async for _ in self.generate(prompt, params, f"front-{secrets.token_hex(8)}", priority=priority):
                pass
        finally:
            await self.dismiss([front])
        first_computed = front.hits.hbm if front.hits else 0
        return range(first_computed, len(token_ids))


def _current_tenant() -> str:
    admission = current_admission.get()
    return admission.tenant if admission else ""


def _with_cache_params(params: SamplingParams, cache_params: CacheParams | None, has_adapter: bool) -> SamplingParams:
    """A copy of `params` whose `kv_transfer_params` are kvgrid's, or absent. A client's own never get through."""
    extra_args = dict(params.extra_args or {})
    extra_args.pop("kv_transfer_params", None)
    if cache_params is not None:
        extra_args |= _connector_arguments(cache_params, has_adapter)
    params = copy.copy(params)
    params.extra_args = extra_args or None
    return params


def _connector_arguments(cache_params: CacheParams, has_adapter: bool = False) -> dict[str, object]:
    """The `extra_args` that carry a request's cache parameters to the connector."""
    return {"kv_transfer_params": {PARAMS_FIELD: msgspec.msgpack.encode(cache_params), ADAPTER_FIELD: has_adapter}}
