"""Finds the one message worth showing in the tracebacks of a failed deployment."""

import re
from pathlib import Path

_EXCEPTION_LINE = re.compile(r"^(?:[\w.]+\.)?(?P<name>\w*(?:Error|Exception)): ", re.MULTILINE)
_ENGINE_EXCEPTION = re.compile(r"EngineCore.*\] (\w*(?:Error|Exception): .+)")
_MAX_RAW_CHARACTERS = 500


def failure_cause(traceback: str, run_directory: Path) -> str:
    """The last exception's message, on one line. If vLLM's engine failed to start, the reason from its log."""
    exceptions = list(_EXCEPTION_LINE.finditer(traceback))
    if not exceptions:
        return f"Deploying failed: {traceback.strip()[-_MAX_RAW_CHARACTERS:]}"
    last = exceptions[-1]
    # A SetupError is written for the user, and needs no type name before it.
    start = last.end() if last["name"] == "SetupError" else last.start()
    cause = " ".join(traceback[start:].split())

    if "Engine core initialization failed" in cause:  # only the engine's own process knows why
        engine_cause = _first_engine_exception(run_directory)
        if engine_cause is not None:
            context, _, _ = cause.partition("Engine core")
            return context + engine_cause
    return cause


def _first_engine_exception(run_directory: Path) -> str | None:
    logs = run_directory.glob("ray/session_latest/logs/worker-*")
    for log in sorted(logs, key=lambda log: log.stat().st_mtime, reverse=True):  # an earlier reload may have failed too
        found = _ENGINE_EXCEPTION.search(log.read_text(errors="replace"))
        if found:
            return found[1]
    return None
