"""vLLM's engine client, with every prompt passing through the cache on its way in."""

import copy
import secrets
from contextvars import ContextVar
from typing import Any

import msgspec
from vllm import SamplingParams
from vllm.inputs.engine import tokens_input
from vllm.v1.engine.async_llm import AsyncLLM

from kvgrid.engine.adapters import Adapter
from kvgrid.engine.admission import EnginePrompt, current_admission
from kvgrid.engine.bypass import prompt_bypass
from kvgrid.engine.connector.control import ControlClient
from kvgrid.engine.connector.options import ADAPTER_FIELD, PARAMS_FIELD
from kvgrid.engine.hashing import Media, block_hashes, chunk_keys
from kvgrid.engine.patches.media import name_media_by_content
from kvgrid.engine.prefill_meter import PrefillMeter
from kvgrid.engine.token_counts import PromptRecord
from kvgrid.messages import Geometry
from kvgrid.paced.pace import read_pace
from kvgrid_cache.client.params import CacheParams
from kvgrid_cache.types.keys import engine_salt

_UNKNOWN_ADAPTER = "kvgrid caches only the adapters that lora_modules names"
_current_prompt: ContextVar[PromptRecord | None] = ContextVar("kvgrid_prompt", default=None)


class CachedLLM(AsyncLLM):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        pace = read_pace(self.model_config.model)  # a paced engine prefills as the model that it stands for does
        self.prefill_meter = PrefillMeter(pace.hidden_size if pace else self.model_config.get_hidden_size())
        self.keeps_prefixes = bool(self.vllm_config.cache_config.enable_prefix_caching)
        self._awaiting_prefill: dict[str, PromptRecord] = {}
        self.control = ControlClient(self.engine_core.call_utility_async)
        self.caching = "proved"
        self.adapters: dict[str, Adapter] = {}
        self._observe(self.output_processor)
        name_media_by_content(self.renderer, lambda: admission.tenant if (admission := current_admission.get()) else "")

    async def add_request(self, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        admission = current_admission.get()
        if admission is None or not isinstance(prompt, dict) or not isinstance(params, SamplingParams):
            return await super().add_request(request_id, prompt, params, *args, **kwargs)
        lora, token_ids = kwargs.get("lora_request"), prompt.get("prompt_token_ids") or []
        adapter = None
        if lora is not None and lora.lora_name in self.adapters:
            adapter, lora = self.adapters[lora.lora_name].digest, self._from_copy(lora)
            kwargs["lora_request"] = lora
        salt, media = engine_salt(admission.tenant, prompt.get("cache_salt"), adapter), self._media(prompt, lora)

        def derive_keys(geometry: Geometry) -> list[bytes]:
            try:
                return chunk_keys(block_hashes(token_ids, geometry.block_tokens, salt, media=media), geometry)
            except OverflowError:  # an id beyond 32 bits, which vLLM refuses in its own words
                self.renderer.validate_token_ids(token_ids)
                raise

        async def compute_front(tokens: int, cache_params: CacheParams) -> range:
            return await self._compute_front(token_ids[:tokens], salt, cache_params, kwargs.get("priority", 0))

        record = await admission.admit(
            EnginePrompt(
                len(token_ids),
                max_output_tokens=params.max_tokens or self.model_config.max_model_len,
                samples=params.n,
                bypass=_UNKNOWN_ADAPTER if lora and not adapter else prompt_bypass(prompt, self.caching),
                reads=not params.skip_reading_prefix_cache,
                derive_keys=derive_keys,
                compute_front=None if lora or media else compute_front,
            )
        )
        extra = {name: value for name, value in (params.extra_args or {}).items() if name != "kv_transfer_params"}
        if record.cache_params is not None:
            extra |= _connector_arguments(record.cache_params, has_adapter=bool(adapter))
        params = copy.copy(params)
        params.extra_args = extra or None
        scope = _current_prompt.set(record)
        try:
            return await super().add_request(request_id, {**prompt, "cache_salt": salt}, params, *args, **kwargs)
        finally:
            _current_prompt.reset(scope)

    async def add_lora(self, lora_request: Any) -> Any:
        known = lora_request.lora_name in self.adapters
        return await super().add_lora(self._from_copy(lora_request) if known else lora_request)

    async def dismiss(self, records: list[PromptRecord]) -> None:
        """Stops whatever finished or abandoned prompts still have in the engine."""
        request_ids = [request_id for record in records for request_id in record.request_ids]
        for request_id in request_ids:
            self._awaiting_prefill.pop(request_id, None)
        running = [request_id for request_id in request_ids if self.output_processor.has_request(request_id)]
        if running and not self.errored:
            await self.abort(running, internal=True)

    def _from_copy(self, lora: Any) -> Any:
        return msgspec.structs.replace(lora, lora_path=self.adapters[lora.lora_name].folder)

    def _media(self, prompt: dict[str, Any], lora: object) -> list[Media]:
        return sorted(
            Media(place.offset, place.offset + place.length, self.input_processor._get_mm_identifier(name, lora))
            for kind, names in prompt.get("mm_hashes", {}).items()
            for name, place in zip(names, prompt["mm_placeholders"][kind], strict=True)
        )

    async def _compute_front(self, token_ids: list[int], salt: str, cache_params: CacheParams, priority: int) -> range:
        """Run it as a task of its own, because it changes the context's admission."""
        record = PromptRecord(len(token_ids), None, 1, lambda _: None)
        current_admission.set(None)
        _current_prompt.set(record)
        prompt = tokens_input(token_ids, cache_salt=salt)
        params = SamplingParams(max_tokens=1, temperature=0, extra_args=_connector_arguments(cache_params))
        try:
            async for _ in self.generate(prompt, params, f"front-{secrets.token_hex(8)}", priority=priority):
                pass
        finally:
            await self.dismiss([record])
        return range(record.hits[0] if record.hits else 0, len(token_ids))

    def _observe(self, processor: Any) -> None:
        """Reads the scheduler's own hit counts, which say more than a RequestOutput does."""
        add_request, process_outputs = processor.add_request, processor.process_outputs
        awaiting, meter = self._awaiting_prefill, self.prefill_meter

        def on_request(request: Any, *args: Any, **kwargs: Any) -> Any:
            if record := _current_prompt.get():
                record.request_ids.append(request.request_id)
                awaiting[request.request_id] = record
            return add_request(request, *args, **kwargs)

        def on_outputs(outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
            prefills = []
            for output in outputs if awaiting else ():
                if (stats := output.prefill_stats) and (record := awaiting.pop(output.request_id, None)):
                    record.prefilled(stats.num_local_cached_tokens, stats.num_external_cached_tokens)
                    prefills.append((record.submitted_at, stats.num_cached_tokens, stats.num_prompt_tokens))
                    if ahead := record.front_within(stats.num_cached_tokens):  # every API's usage comes from here
                        ahead_in_hbm = record.front_within(stats.num_local_cached_tokens)
                        local = stats.num_local_cached_tokens - ahead_in_hbm
                        external = stats.num_external_cached_tokens - (ahead - ahead_in_hbm)
                        stats.set(stats.num_prompt_tokens, local, external)
                        stats.num_cache_creation_tokens += ahead
            if prefills:
                meter.observe(prefills)
            return process_outputs(outputs, *args, **kwargs)

        processor.add_request, processor.process_outputs = on_request, on_outputs


def _connector_arguments(cache_params: CacheParams, has_adapter: bool = False) -> dict[str, object]:
    """The `extra_args` that carry a request's cache parameters to the connector."""
    return {"kv_transfer_params": {PARAMS_FIELD: msgspec.msgpack.encode(cache_params), ADAPTER_FIELD: has_adapter}}
