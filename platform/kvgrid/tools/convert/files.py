"""Finds the files that a config names, and writes YAML that Kubernetes reads as Python does."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

_NOT_TEXT_TO_KUBERNETES = re.compile(r"[yYnN]|[-+.]?\d[\d_.]*[eE][-+]?\d+|0o\d+|0\d+")
"""PyYAML would write these strings without quotes."""


def find_file(name: str, folder: Path) -> Path | None:
    """Ray looks in the current directory. Failing that, this looks in `folder`, which has the user's config."""
    places = (Path(name), folder / name)
    return next((path for path in places if os.path.isfile(path)), None)  # noqa: PTH113 (`Path.is_file` can raise)


class _Dumper(yaml.SafeDumper):
    """Writes text of several lines as a block, and a value that occurs twice in full."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None
        if text.endswith("\n"):
            style = "|"
        elif "\n" in text or _NOT_TEXT_TO_KUBERNETES.fullmatch(text):
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_yaml(documents: list[Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
