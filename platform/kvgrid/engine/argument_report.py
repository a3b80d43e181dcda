"""What a command asks vLLM's parser, and what it answers. This module does not import vLLM."""

from typing import Literal, NamedTuple

ANSWER_MARK = "kvgrid arguments: "
"""Starts the line with the answer, among all that vLLM prints."""

Kind = Literal["unknown", "abbreviated", "refused", "absent"]
"""`absent` is a file that this machine lacks. A server starts in spite of `abbreviated`."""


class Question(NamedTuple):
    """One model's part of a config."""

    model: str
    flags: list[str]
    variables: dict[str, str] = {}  # noqa: RUF012
    """Those of the model's own `runtime_env`."""
    opens_model: bool = False
    """Whether to check the flags against the model's config too. `model` must then be a folder."""


class Objection(NamedTuple):
    """One thing that vLLM has against a model's flags."""

    kind: Kind
    flag: str | None
    """Its name, as in `--max-model-len`. None if no single flag is at fault."""
    message: str
