"""Decodes the JSON of a trace, with errors that name the file and the line."""

import re
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from kvgrid.tools.traces.files import TraceError

T = TypeVar("T")


class JsonText(NamedTuple):
    """Lines of a trace file that hold one JSON value. It decodes them, and names the line of an error."""

    path: Path
    line_numbers: list[int]
    content: bytes

    @classmethod
    def from_lines(cls, path: Path, lines: list[tuple[int, str]]) -> "JsonText":
        line_numbers = [number for number, _ in lines]
        content = "".join(line for _, line in lines).encode()
        return cls(path, line_numbers, content)

    def error(self, problem: str, offset: int = 0) -> TraceError:
        """An error that names the line with the byte at `offset`."""
        lines_before = self.content.count(b"\n", 0, offset)
        index = min(lines_before, len(self.line_numbers) - 1)
        return TraceError(self.path, self.line_numbers[index], problem)

    def decode(self, schema: type[T]) -> T:
        try:
            return decode_json(self.content, schema)
        except msgspec.ValidationError as error:
            raise self.error(describe_error(error)) from None
        except (msgspec.DecodeError, RecursionError) as error:
            position = re.search(r"byte (\d+)", str(error))
            offset = int(position[1]) if position else len(self.content)
            raise self.error(f"not valid JSON: {describe_error(error)}", offset) from None


def decode_json(content: bytes | msgspec.Raw, schema: type[T]) -> T:
    """It takes `12.0` and `"12"` for 12, since pandas and databases export whole numbers so."""
    return msgspec.json.decode(content, type=schema, strict=False)


def describe_error(error: Exception) -> str:
    """Rewords one of msgspec's messages, so that it reads well after a colon."""
    message = str(error).replace("JSON is malformed: ", "").replace(" - at `$.", " for `")
    return message[:1].lower() + message[1:]


def members_of(line: str) -> dict[str, msgspec.Raw] | None:
    """The members of the JSON object on this line, not decoded. None if the line is not a whole object."""
    try:
        return msgspec.json.decode(line, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return None
