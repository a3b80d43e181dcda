"""Renders and tokenises a request in the gateway, with the code that the replica's vLLM would use."""

import json
import logging
from argparse import Namespace
from array import array
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

from pydantic import BaseModel
from vllm import AsyncEngineArgs
from vllm.config import VllmConfig
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.launchers.render.app_state import init_render_app_state
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.exceptions import VLLMValidationError
from vllm.renderers.base import BaseRenderer
from vllm.renderers.chat_utils.chat_message import has_non_text_content

from kvgrid.config.settings import ModelSettings
from kvgrid.engine.arguments import NEEDS_GPU, parse_arguments, resolve_model
from kvgrid.engine.hashing import block_hashes, chunk_keys
from kvgrid.engine.patches.long_prompts import refuse_long_texts_early
from kvgrid.engine.patches.tokenizer import plain_tokenizer, tokenise_with
from kvgrid.engine.patches.validation import fail_fast_in_models
from kvgrid.engine.render.errors import PromptTooLong
from kvgrid.engine.render.piece_tokenizer import PieceTokenizer
from kvgrid.engine.token_cache import Memo, TokenCache
from kvgrid.messages import Call, Geometry, TokenisedPrompt
from kvgrid.weights import hub_token
from kvgrid_cache.types.json import JsonObject
from kvgrid_cache.types.keys import engine_salt

_NEEDS_PROMPT_TEXT = ("echo", "suffix", "prompt_embeds", "return_token_offsets", "return_prompt_text")
_PLACEHOLDER_PROMPT = {"prompt": [0]}
"""Takes the place of a completion's prompt while vLLM validates the other fields."""
_LENGTH_PARAMETERS = ("input_text", "input_tokens")
"""vLLM's error names one of these if a prompt exceeds the context."""
_NO_CACHE = TokenCache(0)
_current_memo: ContextVar[Memo] = ContextVar("kvgrid_memo")
"""The memo of the request that this task renders. vLLM's own code lies between `Renderer` and the tokenizer."""
logger = logging.getLogger(__name__)


class _Route(NamedTuple):
    """How vLLM validates and renders the requests to one path."""

    schema: Any
    """The pydantic model of the request's body."""
    render: Callable[[BaseModel], Awaitable[Any]]


class Renderer:
    """Turns one model's requests into token ids and chunk keys. The gateway calls it on its event loop."""

    def __init__(self, render: ServingRender, arguments: Namespace, names: Sequence[str], cache: TokenCache) -> None:
        self._names = names
        self._cache = cache
        self.context_tokens: int = render.online_renderer.model_config.max_model_len
        """A replica may have lowered its own to fit the GPU."""
        self.reuses_tokens = _tokenise_by_pieces(render.online_renderer.renderer)
        """Whether this model's tokenizer lets a follow-up turn reuse the token ids of earlier turns."""
        self.cors_options = {
            "allow_origins": arguments.allowed_origins,
            "allow_credentials": arguments.allow_credentials,
            "allow_methods": arguments.allowed_methods,
            "allow_headers": arguments.allowed_headers,
        }
        """Those of the replica's `CORSMiddleware`."""
        self._routes = {
            "/v1/chat/completions": _Route(ChatCompletionRequest, render.render_chat_request),
            "/v1/completions": _Route(CompletionRequest, render.render_completion_request),
            "/v1/responses": _Route(ResponsesRequest, render.render_responses_request),
            "/v1/messages": _Route(AnthropicMessagesRequest, render.render_messages_request),
        }
        fail_fast_in_models(route.schema for route in self._routes.values())
        refuse_long_texts_early(render.online_renderer.renderer)

    @classmethod
    async def start(cls, settings: ModelSettings, cache: TokenCache) -> "Renderer":
        """Start one at a time, since each model's token is in the process's environment meanwhile."""
        with hub_token(settings):
            arguments = parse_arguments(settings)
            return cls(await _start_vllm_renderer(arguments), arguments, settings.names, cache)

    async def tokenise(
        self, call: Call, fields: JsonObject, geometry: Geometry, adapter: str | None
    ) -> TokenisedPrompt | None:
        """None if the request has no prompt, has media, or vLLM objects to it. It is then left to the replica.

        `fields` is the parsed body, which vLLM may change. `adapter` is the digest of the LoRA adapter that it names.
        Raises `PromptTooLong` if no replica could take the prompt.
        """
        route = self._routes.get(call.path)
        if route is None:
            return None
        needs_text = _needs_text(route, fields)
        render_fields = fields
        if adapter:
            render_fields = fields | {"model": self._names[0]}  # this renderer knows no adapters
        short_body = None
        given_ids = None
        if route.schema is CompletionRequest and not needs_text:
            short_body = json.dumps(fields | _PLACEHOLDER_PROMPT).encode()
            given_ids = self._given_token_ids(render_fields)
        if given_ids is not None:
            render_fields = render_fields | _PLACEHOLDER_PROMPT

        try:
            request = route.schema.model_validate(render_fields)
            salt = engine_salt(call.tenant, request.cache_salt, adapter)
            cache = self._cache if call.stores else _NO_CACHE
            memo = cache.memo(call.tenant, self._names[0], salt, geometry.block_tokens, geometry.lookahead_tokens)
            prompts = await _render(route, request, memo) if given_ids is None else [given_ids]
            if prompts is None:
                return None
            hashes = block_hashes(prompts[0], geometry.block_tokens, salt, memo, lookahead=geometry.lookahead_tokens)
        except Exception as error:
            if isinstance(error, VLLMValidationError) and error.parameter in _LENGTH_PARAMETERS:
                raise PromptTooLong(str(error), error.parameter) from None
            logger.debug("Leaving a request to the replica: %s", type(error).__name__)
            return None
        return TokenisedPrompt(
            token_ids=[] if needs_text else [prompt.tobytes() for prompt in prompts],
            short_body=short_body,
            namespace=geometry.namespace,
            prompts=len(prompts),
            tokens=len(prompts[0]),
            keys=chunk_keys(hashes, geometry),
            adapter=adapter,
            block_hashes=hashes,
        )

    def _given_token_ids(self, fields: JsonObject) -> "array[int] | None":
        """A completion's prompt, if it is one list of ids that fits the model. Such a prompt needs no rendering."""
        prompt = fields.get("prompt")
        if not isinstance(prompt, list) or not 0 < len(prompt) < self.context_tokens:
            return None
        if fields.get("model") not in (None, *self._names):
            return None
        try:
            return array("I", prompt)
        except (TypeError, OverflowError):
            return None


async def _start_vllm_renderer(arguments: Namespace) -> ServingRender:
    engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
    for name in NEEDS_GPU:
        setattr(engine_arguments, name, False)
    model = resolve_model(engine_arguments)
    model.quantization = None  # this process runs no kernels, and may have no GPU to check them against
    outputs = engine_arguments.create_structured_outputs_config()
    state = SimpleNamespace()
    await init_render_app_state(VllmConfig(model_config=model, structured_outputs_config=outputs), state, arguments)
    return state.serving_render


def _needs_text(route: _Route, fields: JsonObject) -> bool:
    """Whether the replica's vLLM must get the request's own prompt, because token ids cannot stand for it."""
    # Only the replica knows the length to truncate to, since vLLM may lower it to fit the GPU.
    if fields.get("truncate_prompt_tokens") is not None or fields.get("truncation") == "auto":
        return True
    if any(fields.get(name) for name in _NEEDS_PROMPT_TEXT):
        return True
    # Ids cannot stand for embeddings, and vLLM can no longer tell that a chat has some once it has validated it.
    return route.schema is ChatCompletionRequest and bool(has_non_text_content(fields.get("messages")))


async def _render(route: _Route, request: BaseModel, memo: Memo) -> "list[array[int]] | None":
    """Each prompt's token ids. None if a prompt has media."""
    _current_memo.set(memo)
    result = await route.render(request)
    prompts = result if isinstance(result, list) else [result]
    if any(prompt.features for prompt in prompts):
        return None
    return [array("I", prompt.token_ids) for prompt in prompts]


def _tokenise_by_pieces(renderer: BaseRenderer) -> bool:
    """Makes vLLM's renderer use a `PieceTokenizer`, and says whether its tokenizer allows that."""
    tokenizer = plain_tokenizer(renderer)
    if tokenizer is None:
        return False
    pieces = PieceTokenizer.of(tokenizer)
    if pieces is None:
        return False
    tokenise_with(renderer, lambda text: pieces.encode(text, _current_memo.get()))
    return True
