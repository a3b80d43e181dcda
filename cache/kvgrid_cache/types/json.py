"""The type of JSON whose members kvgrid does not decide."""

from typing import Any

JsonObject = dict[str, Any]
"""A JSON object that is open-ended, such as a client's request body. One of known shape gets a TypedDict instead."""
