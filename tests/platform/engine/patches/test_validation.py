from collections.abc import Iterator

import pytest
from fastapi import FastAPI
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator


def test_a_flood_of_bad_items_makes_as_many_errors_as_one_does(portable_cpu):
    from openai.types.responses import ResponseReasoningItem
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.entrypoints.serve.tokenize.protocol import TokenizeRequest

    from kvgrid.engine.patches.validation import fail_fast_in_routes

    app = FastAPI()
    for number, schema in enumerate([ChatCompletionRequest, ResponsesRequest, TokenizeRequest]):

        def handle(request: schema): ...

        app.add_api_route(f"/{number}", handle, methods=["POST"])
    fields = [route.dependant.body_params[0] for route in app.routes[-3:]]

    def error_counts(items):
        bias = {str(number): "much" for number in range(items)}
        bad = {"messages": [{"role": 5}] * items, "input": [{"role": 5}] * items, "logit_bias": bias}
        return [len(field.validate(dict(bad))[1]) for field in fields]

    def valid_requests():
        chat = [{"role": "user", "content": "Hello", "extra": 1}]
        good = {"messages": chat, "input": chat, "request_id": "r", "top_k": "3"}
        return [field.validate(dict(good))[0].model_dump() for field in fields]

    valid_before = valid_requests()
    fail_fast_in_routes(app)
    assert min(error_counts(1)) > 0
    assert (error_counts(100), valid_requests()) == (error_counts(1), valid_before)
    with pytest.raises(ValidationError, match="1 validation error"):  # vLLM's validators construct it directly
        ResponseReasoningItem(id="r", type="reasoning", summary=[0] * 100)


ITEMS = [
    {"role": "user", "content": "Hello"},
    {"role": "user", "content": [{"type": "input_text", "text": "Hello"}], "type": "message"},
    {"role": "assistant", "content": "Hi", "type": "message", "id": "m"},
    {"role": "assistant", "content": [], "type": "message", "id": "m", "status": "completed"},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "Snow"},
    {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": ""},
    {"type": "reasoning", "id": "r", "summary": []},
    {"type": "item_reference", "id": "i"},
    {"type": None, "id": "i"},
    {"id": "i"},
]


def comparable(value):
    """Pydantic validates an iterable only when it is read."""
    if isinstance(value, BaseModel):
        return type(value), comparable(dict(value))
    if isinstance(value, dict):
        return {key: comparable(member) for key, member in value.items()}
    if isinstance(value, list | Iterator):
        return type(value), [comparable(item) for item in value]
    return value


def test_an_input_item_is_tried_only_as_its_own_type_and_becomes_what_it_did(portable_cpu):
    from vllm.entrypoints.openai.responses.protocol import ResponseInputOutputItem

    from kvgrid.engine.patches.validation import _failing_fast

    schema = TypeAdapter(list[ResponseInputOutputItem]).core_schema
    plain = SchemaValidator(schema, _use_prebuilt=False)
    changed = _failing_fast(plain)
    assert comparable(changed.validate_python(ITEMS)) == comparable(plain.validate_python(ITEMS))
    for item, most_errors in [({"type": "function_call"}, 10), ({"role": 5}, 20), ({"type": []}, 1000), (5, 1000)]:
        with pytest.raises(ValidationError) as raised:
            changed.validate_python([item])
        assert raised.value.error_count() < most_errors
