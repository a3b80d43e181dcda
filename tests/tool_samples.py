"""Requests that define one tool, in each API, and the same with their keys in another order."""

SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"type": "string", "enum": ["kelvin", "celsius"]},
        "city": {"type": "string", "description": "Zürich, say"},
    },
    "required": ["unit", "city"],
}
FUNCTION = {"name": "weather", "description": "Today's weather", "parameters": SCHEMA}
ANTHROPIC_TOOL = {"name": "weather", "description": "Today's weather", "input_schema": SCHEMA}


def requests_with_tools(text):
    """By path."""
    messages = [{"role": "user", "content": text}]
    return {
        "/v1/chat/completions": {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}]},
        "/v1/responses": {"input": messages, "tools": [{"type": "function", **FUNCTION}]},
        "/v1/messages": {"messages": messages, "tools": [ANTHROPIC_TOOL], "max_tokens": 4},
    }


def with_keys_reversed(value):
    if isinstance(value, dict):
        return {name: with_keys_reversed(value[name]) for name in reversed(value)}
    if isinstance(value, list):
        return [with_keys_reversed(item) for item in value]
    return value
