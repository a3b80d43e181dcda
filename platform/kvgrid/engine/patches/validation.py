"""Makes vLLM's validation of a request stop at the first bad item of each list or mapping.

Pydantic reports every bad item, once for each branch of a union. A megabyte of malformed messages then makes a million
errors, of which vLLM shows ten. Its option `fail_fast` prevents that, but only a class's author can set it.
"""

from collections.abc import Iterable
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic_core import SchemaValidator

from kvgrid.engine.patches.wide_unions import by_type

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
_changed_models: set[type[BaseModel]] = set()


def fail_fast_in_models(models: Iterable[type[BaseModel]]) -> None:
    """It also changes the models within these, since vLLM's validators construct some of them directly."""
    for model in models:
        if model not in _changed_models:
            _changed_models.add(model)
            model.model_rebuild()  # OpenAI's models are built at their first use
            model.__pydantic_validator__ = _failing_fast(model.__pydantic_validator__)


def fail_fast_in_routes(app: FastAPI) -> None:
    """FastAPI has a validator of its own for each route's body."""
    for route in app.routes:
        if isinstance(route, APIRoute):
            for field in route.dependant.body_params:
                adapter = field._type_adapter
                adapter.validator = _failing_fast(adapter.validator)


def _failing_fast(validator: Any) -> SchemaValidator:
    schema, config, *_ = validator.__reduce__()[1]
    definitions = {each["ref"]: each for each in schema.get("definitions", ())}
    models = []

    def changed(node: Any) -> Any:
        """A copy, since other classes share these schemas."""
        if type(node) in (list, tuple):
            return type(node)(map(changed, node))
        if type(node) is not dict:
            return node
        copy = {key: changed(value) for key, value in node.items()}
        if node.get("type") in _COLLECTIONS:
            copy["fail_fast"] = True
        elif node.get("type") == "model":
            models.append(node["cls"])
        elif node.get("type") == "union":
            return by_type(copy, definitions)
        return copy

    new_validator = SchemaValidator(changed(schema), config, _use_prebuilt=False)
    fail_fast_in_models(models)
    return new_validator
