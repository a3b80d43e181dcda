"""Renders and tokenises a request in the gateway, with the code that the replica's vLLM would use."""

import json
import logging
from array import array
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from vllm import AsyncEngineArgs
from vllm.config import VllmConfig
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.launchers.render.app_state import init_render_app_state
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.renderers.chat_utils.chat_message import has_non_text_content

from kvgrid.config.settings import ModelSettings
from kvgrid.engine.arguments import parse_arguments
from kvgrid.engine.hashing import block_hashes, chunk_keys
from kvgrid.engine.render.tokenizer_hook import current_memo, tokenise_by_pieces
from kvgrid.engine.token_cache import TokenCache
from kvgrid.messages import Call, Geometry
from kvgrid_cache.types.keys import engine_salt

_NEEDS_PROMPT_TEXT = ("echo", "suffix", "prompt_embeds", "return_token_offsets", "return_prompt_text")
_STAND_IN = {"prompt": [0]}
"""Takes the place of a completion's prompt while vLLM validates the other fields."""
_FORGETFUL = TokenCache(0)
logger = logging.getLogger(__name__)


class Tokenised(NamedTuple):
    """The first two fields are those of `Rendered`. The last three describe the first of a request's `prompts`."""

    token_ids: list[bytes]
    short_body: bytes | None
    prompts: int
    tokens: int
    block_hashes: list[bytes]
    keys: list[bytes]


class Renderer:
    def __init__(self, render: Any, names: Sequence[str], cache: TokenCache) -> None:
        self._names = names
        self._cache = cache
        self._max_model_len = render.online_renderer.model_config.max_model_len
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
        return cls(state.serving_render, settings.names, cache)

    async def tokenise(
        self, call: Call, fields: dict[str, Any], geometry: Geometry, adapter: str | None
    ) -> Tokenised | None:
        """None if the request has no prompt, has media, or vLLM objects to it. It is then left to the replica.

        `fields` is the parsed body, which vLLM may change. `adapter` is the digest of the LoRA adapter that it names.
        """
        if call.path not in self._routes:
            return None
        schema, render = self._routes[call.path]
        # Only the replica knows the length to truncate to, since vLLM may lower it to fit the GPU.
        truncates = fields.get("truncate_prompt_tokens") is not None or fields.get("truncation") == "auto"
        needs_text = truncates or any(fields.get(name) for name in _NEEDS_PROMPT_TEXT)
        if schema is ChatCompletionRequest and has_non_text_content(fields.get("messages")):
            needs_text = True  # ids cannot stand for embeddings, and vLLM can no longer tell after validation
        replaces_prompt = schema is CompletionRequest and not needs_text
        short_body = json.dumps(fields | _STAND_IN).encode() if replaces_prompt else None
        if adapter:
            fields = fields | {"model": self._names[0]}
        given = self._given_token_ids(fields) if replaces_prompt else None
        try:
            request = schema.model_validate(fields if given is None else fields | _STAND_IN)
            salt = engine_salt(call.tenant, request.cache_salt, adapter)
            cache = self._cache if call.stores else _FORGETFUL
            memo = cache.memo(call.tenant, self._names[0], salt, geometry.block_tokens)
            if given is None:
                current_memo.set(memo)
                results = result if isinstance(result := await render(request), list) else [result]
                if any(prompt.features for prompt in results):
                    return None
                prompts = [array("I", prompt.token_ids) for prompt in results]
            else:
                prompts = [given]
            hashes = block_hashes(prompts[0], geometry.block_tokens, salt, memo)
        except Exception as error:
            logger.debug("Leaving a request to the replica: %s", type(error).__name__)
            return None
        token_ids = [] if needs_text else [prompt.tobytes() for prompt in prompts]
        return Tokenised(token_ids, short_body, len(prompts), len(prompts[0]), hashes, chunk_keys(hashes, geometry))

    def _given_token_ids(self, fields: dict[str, Any]) -> "array[int] | None":
        """A completion's prompt, if it is one list of ids that fits the model. Such a prompt needs no rendering."""
        prompt = fields.get("prompt")
        if not isinstance(prompt, list) or not 0 < len(prompt) < self._max_model_len:
            return None
        if fields.get("model") not in (None, *self._names):
            return None
        try:
            return array("I", prompt)
        except (TypeError, OverflowError):
            return None
