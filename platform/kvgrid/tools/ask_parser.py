"""Has vLLM judge models' flags, in a process of its own that needs no GPU and downloads nothing."""

import os
import re
import subprocess
import sys

import msgspec

from kvgrid.engine.argument_report import ANSWER_MARK, Objection, Question
from kvgrid.engine.environment import prepare_process
from kvgrid_cache.types.errors import SetupError

TIMEOUT_S = 600
_COMMAND = (sys.executable, "-m", "kvgrid.engine.argument_check")


def ask_parser(questions: list[Question]) -> list[list[Objection]]:
    """The objections to each question. Raises `SetupError` if vLLM does not answer.

    Importing vLLM takes tens of seconds, so it is asked only if there is a flag to judge.
    """
    if not any(question.flags for question in questions):
        return [[] for _ in questions]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    prepare_process(on_gpu=False, environment=environment)
    if sys.stderr.isatty():
        print("Asking vLLM about the engine arguments, which takes about half a minute.", file=sys.stderr)
    try:
        result = subprocess.run(
            _COMMAND, input=msgspec.json.encode(questions), env=environment, capture_output=True, timeout=TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"vLLM's parser did not answer within {TIMEOUT_S} s.") from None
    answer = re.search(f"^{ANSWER_MARK}(.*)$".encode(), result.stdout, re.MULTILINE)
    if answer is None:
        last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SetupError(f"vLLM's parser did not answer: {last_line or f'exit status {result.returncode}'}")
    return msgspec.json.decode(answer[1], type=list[list[Objection]])
