"""Lets pydantic skip the branches of a wide union that an object's `type` rules out.

An input item of the Responses API is one of about 80 classes, and pydantic tries them all. A long conversation then
holds up the event loop for seconds. The branches that remain include all that could succeed, so the same one wins.
"""

from collections.abc import Mapping
from typing import Any

Schema = dict[str, Any]
"""A core schema of pydantic's."""
_MIN_BRANCHES = 24
_NO_TYPE = "(no type)"
_ANY_TYPE = "(any type)"


def by_type(union: Schema, definitions: Mapping[str, Schema]) -> Schema:
    """A schema that accepts what `union` does. `definitions` has the schemas that it may refer to."""
    if len(union["choices"]) < _MIN_BRANCHES or "ref" in union:
        return union
    branches = [(choice, _types_of(choice, definitions)) for choice in union["choices"]]
    narrowed = {_ANY_TYPE: union}
    for name in {name for _, names in branches for name in names or ()}:
        narrowed[name] = union | {"choices": [choice for choice, names in branches if names is None or name in names]}

    def tag(item: object) -> str:
        name = item.get("type", _NO_TYPE) if type(item) is dict else None
        return name if type(name) is str and name in narrowed else _ANY_TYPE

    return {"type": "tagged-union", "discriminator": tag, "choices": narrowed}


def _types_of(schema: Any, definitions: Mapping[str, Schema]) -> set[str] | None:
    """The values of `type` with which an object could pass this schema. None unless that is plain to see."""
    match schema:
        case {"type": "definition-ref", "schema_ref": str(reference)}:
            return _types_of(definitions.get(reference), definitions)
        case {"type": "tagged-union", "choices": choices} if _ANY_TYPE in choices:  # `by_type` has made it
            return _types_of(choices[_ANY_TYPE], definitions)
        case {"type": "union", "choices": choices}:
            found = [_types_of(choice, definitions) for choice in choices]
            return None if None in found else {name for names in found for name in names or ()}
        case {"type": "model", "schema": inner} if not schema.get("custom_init"):
            return _types_of(inner, definitions)
        case {"type": "typed-dict" | "model-fields", "fields": {"type": field}} if "validation_alias" not in field:
            names = _literals(field["schema"])
            return names if names is None or field.get("required", True) else names | {_NO_TYPE}
    return None


def _literals(schema: Schema) -> set[str] | None:
    match schema:
        case {"type": "literal", "expected": expected}:
            return {value for value in expected if isinstance(value, str)}
        case {"type": "nullable", "schema": inner}:
            return _literals(inner)
        case {"type": "default", "schema": inner}:
            names = _literals(inner)
            return None if names is None else names | {_NO_TYPE}
    return None
