"""What a replica adds to vLLM's HTTP application, so that it answers every route that a gateway relays."""

from http import HTTPStatus

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse
from vllm.entrypoints.anthropic.api_router import translate_error_response
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from kvgrid.engine.patches.counting import add_input_tokens_route, count_messages_without_media_cache


def add_routes(app: FastAPI) -> None:
    """Call it once the application's state is set up, and before the first request."""
    if getattr(app.state, "openai_serving_responses", None) is not None:  # a pooling model has none
        add_input_tokens_route(app)
        count_messages_without_media_cache(app)
    app.add_api_route("/v1/{route:path}", _refuse_route, methods=["POST"])  # it is the last, so it gets the others


async def _refuse_route(request: Request) -> JSONResponse:
    """vLLM has only the routes that its model can serve, and would say no more than "Not Found"."""
    models = request.app.state.openai_serving_models
    is_pooling = models.model_config.runner_type == "pooling"
    kind = "a pooling model" if is_pooling else "not a pooling model"
    path = request.scope["path"]
    message = f"The model `{models.model_name()}` does not serve {path}: it is {kind}."
    refusal = create_error_response(message, "NotFoundError", HTTPStatus.NOT_FOUND, param="model")
    if path.startswith("/v1/messages"):
        response: JSONResponse = translate_error_response(refusal)
        return response
    return JSONResponse(refusal.model_dump(), HTTPStatus.NOT_FOUND)
