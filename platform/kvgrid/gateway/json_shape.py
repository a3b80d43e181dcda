"""Refuses JSON that is too deep, or that would take too much memory, before it is parsed.

It reads the text and not the parsed value, in which a duplicate key hides the value before it.
"""

import asyncio
import codecs
import json
from collections.abc import Iterator
from http import HTTPStatus
from itertools import accumulate

from kvgrid.config.settings import Limits
from kvgrid.gateway.errors import Refusal

_SLICE_BYTES = 256 << 10
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
"""As signed bytes, these are 1 and -1."""
_VALUES_PER_BRACKET = 2
"""A comma or a quotation mark counts as one value. Each value then stands for about 40 bytes of Python objects."""


class _Shape:
    """The depth and the number of values of a JSON text, which it is given slice by slice."""

    def __init__(self) -> None:
        self.values = 0
        self.max_depth = 0
        self._depth = 0
        self._in_string = False
        self._open_escape = b""
        """The backslash with which the last slice ended."""

    def add(self, text: bytes) -> None:
        parts = self._without_escapes(text).translate(None, _NOT_PUNCTUATION).split(b'"')
        outside_strings = b"".join(parts[int(self._in_string) :: 2])
        quotes = len(parts) - 1
        self._in_string ^= quotes % 2 == 1

        steps = outside_strings.translate(_DEPTH_STEPS, b",")
        commas = len(outside_strings) - len(steps)
        self.values += commas + quotes + _VALUES_PER_BRACKET * len(steps)
        depths = list(accumulate(memoryview(steps).cast("b"), initial=self._depth))
        self.max_depth = max(self.max_depth, max(depths))
        self._depth = depths[-1]

    def _without_escapes(self, text: bytes) -> bytes:
        """Removes each escaped quotation mark, so that all others begin or end a string."""
        text = self._open_escape + text
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if text.endswith(b"\\") else b""
        return text


async def check_shape(content: bytes, limits: Limits) -> None:
    """Raises `Refusal` as soon as a limit is passed. Other requests run between the slices of a long body."""
    shape = _Shape()
    for number, text in enumerate(_utf8_slices(content)):
        if number:
            await asyncio.sleep(0)
        shape.add(text)
        if shape.max_depth > limits.json_depth:
            message = f"The JSON is nested deeper than limits.json_depth, {limits.json_depth}."
            raise Refusal(HTTPStatus.BAD_REQUEST, message)
        if shape.values > limits.json_values:
            message = f"The JSON has more values than limits.json_values, {limits.json_values:,}."
            raise Refusal(HTTPStatus.BAD_REQUEST, message)


def _utf8_slices(content: bytes) -> Iterator[bytes]:
    """vLLM's parser also reads UTF-16 and UTF-32, where any character may hold the byte of a quotation mark."""
    slices = (content[start : start + _SLICE_BYTES] for start in range(0, len(content), _SLICE_BYTES))
    encoding = json.detect_encoding(content)
    if encoding.startswith("utf-8"):
        return slices
    return (text.encode() for text in codecs.iterdecode(slices, encoding, errors="replace"))
