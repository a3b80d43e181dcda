"""Lets vLLM's application count a request's input tokens, as the request itself would be billed."""

import copy
from dataclasses import replace
from functools import partial

from fastapi import Depends, FastAPI
from starlette.responses import JSONResponse
from vllm.config import ModelConfig
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm.renderers.inputs.preprocess import extract_prompt_len
from vllm.renderers.params import TokenizeParams


def count_messages_without_media_cache(app: FastAPI) -> None:
    """vLLM's count_tokens notes each image as sent to the engine, and the next request with that image then fails."""
    handler = app.state.anthropic_serving_messages
    counter = copy.copy(handler)
    counter.online_renderer = copy.copy(handler.online_renderer)
    counter.online_renderer.render_chat = partial(handler.online_renderer.render_chat, skip_mm_cache=True)
    handler.count_tokens = counter.count_tokens


def add_input_tokens_route(app: FastAPI) -> None:
    """vLLM has no /v1/responses/input_tokens. This one renders with the handler of /v1/responses."""
    handler = app.state.openai_serving_responses
    max_tokens = app.state.anthropic_serving_messages.max_tokenize_tokens

    class CountedRequest(ResponsesRequest):
        """May be longer than the model's context, as in vLLM's count_tokens. Agents count to find that out."""

        def build_tok_params(self, model_config: ModelConfig) -> TokenizeParams:
            params = super().build_tok_params(model_config)
            if params.truncate_prompt_tokens is not None:
                return params
            return replace(params, max_total_tokens=max_tokens, max_output_tokens=0)

    async def input_tokens(request: CountedRequest) -> JSONResponse:
        result = await handler._check_model(request) or await handler.online_renderer.render_responses(
            request, tool_server=handler.tool_server, skip_mm_cache=True
        )
        if isinstance(result, ErrorResponse):
            return JSONResponse(result.model_dump(mode="json", by_alias=True), result.error.code)
        tokens = extract_prompt_len(handler.model_config, result.engine_input)
        return JSONResponse({"object": "response.input_tokens", "input_tokens": tokens})

    dependencies = [Depends(validate_json_request)]
    app.add_api_route("/v1/responses/input_tokens", input_tokens, methods=["POST"], dependencies=dependencies)
