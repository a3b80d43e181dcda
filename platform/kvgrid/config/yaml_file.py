"""Reads the YAML files that users write."""

import re
from pathlib import Path
from typing import Any

import yaml

from kvgrid_cache.types.errors import SetupError

_FALSE_SPACE = "[\u00a0\u202f\u200b]"
"""Text that is pasted from a web page may have these. To YAML they are letters."""
_MISPLACED_FALSE_SPACE = re.compile(f"(^-?|[: ]){_FALSE_SPACE}|{_FALSE_SPACE}$")


class _StrictLoader(yaml.SafeLoader):
    """Refuses what PyYAML would silently misread: a key that a mapping gives twice, and a space that is none."""

    def scan_plain(self) -> yaml.ScalarToken:
        token: yaml.ScalarToken = super().scan_plain()
        if _MISPLACED_FALSE_SPACE.search(token.value):
            problem = "a no-break or zero-width space stands here or just below; type an ordinary space"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)
        return token

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """It sees the keys as they were written, before `<<` brings in others that they may override."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def read_yaml(path: Path) -> Any:
    """Returns whatever the file holds, unchecked. Raises `SetupError` unless that is at most one YAML document."""
    documents = read_documents(path)
    if len(documents) > 1:
        raise SetupError(f"{path} holds {len(documents)} YAML documents, and must hold one.")
    return documents[0] if documents else None


def read_documents(path: Path) -> list[Any]:
    """The file's documents that are not empty. Raises `SetupError` if it cannot be read or parsed."""
    try:
        return parse_documents(path.read_bytes(), str(path))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None


def parse_documents(text: bytes | str, name: str) -> list[Any]:
    """`name` says in an error where the text is from."""
    try:
        return [document for document in yaml.load_all(text, _StrictLoader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "it has a tab; use spaces" if "character '\\t'" in str(error.problem) else error.problem
        raise SetupError(f"{name}{line} is not valid YAML: {problem}.") from None
    except yaml.YAMLError:
        raise SetupError(f"{name} is not text in UTF-8, or in UTF-16 with a byte order mark.") from None
    except ValueError as error:
        raise SetupError(f"{name} has a value that looks like a date or a number, and is none: {error}.") from None
