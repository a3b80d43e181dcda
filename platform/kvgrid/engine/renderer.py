"""Renders and tokenises a request in the gateway, with the code that the replica's vLLM would use."""

import json
import logging
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec
from vllm import AsyncEngineArgs
from vllm.config import VllmConfig
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.launchers.render.app_state import init_render_app_state
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from kvgrid.config import ModelSettings
from kvgrid.engine.arguments import parse_arguments
from kvgrid.engine.hashing import block_hashes, chunk_keys
from kvgrid.engine.token_cache import TokenCache
from kvgrid.engine.tokenizer_hook import current_memo, tokenise_by_pieces
from kvgrid.messages import Call, Geometry
from kvgrid_cache.keys import engine_salt

_NEEDS_PROMPT_TEXT = ("echo", "suffix", "prompt_embeds", "return_token_offsets", "return_prompt_text")
_FORGETFUL = TokenCache(0)
logger = logging.getLogger(__name__)


class Tokenised(NamedTuple):
    """`patch` covers all of a request's `prompts`, and the rest its first."""

    patch: bytes
    prompts: int
    tokens: int
    block_hashes: list[bytes]
    keys: list[bytes]


class Renderer:
    def __init__(self, render: Any, model: str, cache: TokenCache) -> None:
        self._model, self._cache = model, cache
        self.reuses_tokens = tokenise_by_pieces(render.online_renderer.renderer)
        self._routes = {
            "/v1/chat/completions": (ChatCompletionRequest, render.render_chat_request),
            "/v1/completions": (CompletionRequest, render.render_completion_request),
            "/v1/responses": (ResponsesRequest, render.render_responses_request),
            "/v1/messages": (AnthropicMessagesRequest, render.render_messages_request),
        }

    @classmethod
    async def start(cls, settings: ModelSettings, cache: TokenCache) -> "Renderer":
        arguments, state = parse_arguments(settings), SimpleNamespace()
        engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
        for needs_gpu in ("enable_sleep_mode", "enable_cumem_allocator", "checkpoint_prepare_on_startup"):
            setattr(engine_arguments, needs_gpu, False)
        model = engine_arguments.create_model_config()
        model.quantization = None  # this process runs no kernels, and may have no GPU to check them against
        outputs = engine_arguments.create_structured_outputs_config()
        await init_render_app_state(VllmConfig(model_config=model, structured_outputs_config=outputs), state, arguments)
        return cls(state.serving_render, settings.names[0], cache)

    async def tokenise(self, call: Call, geometry: Geometry, adapter: str | None) -> Tokenised | None:
        """None if the request has no prompt, has media, or vLLM objects to it. It is then left to the replica.

        `adapter` is the digest of the LoRA adapter that the request names.
        """
        if call.path not in self._routes:
            return None
        schema, render = self._routes[call.path]
        try:
            request = schema.model_validate(json.loads(call.body) | ({"model": self._model} if adapter else {}))
            salt, cache = (
                engine_salt(call.tenant, request.cache_salt, adapter),
                self._cache if call.stores else _FORGETFUL,
            )
            current_memo.set(memo := cache.memo(call.tenant, self._model, salt, geometry.block_tokens))
            results = result if isinstance(result := await render(request), list) else [result]
            if any(prompt.features for prompt in results):
                return None
            prompts = [prompt.token_ids for prompt in results]
            first = prompts[0]
            hashes = block_hashes(first, geometry.block_tokens, salt, memo)
        except Exception as error:
            logger.debug("Leaving a request to the replica: %s", type(error).__name__)
            return None
        # Only the replica knows the length to truncate to, since vLLM may lower it to fit the GPU.
        truncates = getattr(request, "truncate_prompt_tokens", None) or getattr(request, "truncation", None) == "auto"
        if truncates or any(getattr(request, field, None) for field in _NEEDS_PROMPT_TEXT):
            patch = b""
        elif schema is CompletionRequest:
            patch = b'"prompt":' + msgspec.json.encode(first if len(prompts) == 1 else prompts)
        else:
            patch = b'"kv_transfer_params":' + msgspec.json.encode({"prompt_token_ids": first})
        return Tokenised(patch, len(prompts), len(first), hashes, chunk_keys(hashes, geometry))
